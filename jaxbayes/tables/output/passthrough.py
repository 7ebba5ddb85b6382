"""From a result under the names of roles to one in the user's terms, with the columns to keep."""

from collections.abc import Collection, Mapping, Sequence

import polars as pl

from jaxbayes.tables.input.columns import ROW_NAME, Columns


def kept_roles(names: Mapping[str, str]) -> list[str]:
    """The roles of the input's columns that go to the result as they are."""
    return [role for role in names if role == ROW_NAME or role.startswith("keep ")]


def require_constant(columns: Columns) -> None:
    """A kept column describes groups and not rows."""
    for role in kept_roles(columns.names):
        columns.require_constant(role)


def with_kept(table: pl.DataFrame, columns: Columns) -> pl.DataFrame:
    """The result, then `moderated_se` if variances were given as an se, then each group's kept columns."""
    if "moderated_variance" in table.columns and "se" in columns.frame.columns:
        table = table.with_columns(moderated_se=pl.col("moderated_variance").sqrt())
    if "group" not in table.columns or not (roles := kept_roles(columns.names)):  # an effect has no row
        return table
    require_constant(columns)
    return table.hstack(columns.of_groups(table, *roles))


def users_names(roles: Sequence[str], names: Mapping[str, str]) -> dict[str, str]:
    """The name of each column to show: labels have their own, where those clash with nothing.

    Kept columns come last.
    """
    kept = [role for role in kept_roles(names) if role != ROW_NAME and role in roles]
    shown = [role for role in roles if role not in (*kept, ROW_NAME)]
    own = {x: name for x in shown[: shown.index("raw")] if (name := names.get(x, "")) and name not in shown}
    if len(set(own.values())) < len(own):
        own = {}
    result = {ROW_NAME if x == "group" and ROW_NAME in names else x: own.get(x, x) for x in shown}
    for role in kept:
        result[role] = unlike(names[role], result.values())
    return result


def in_users_names(table: pl.DataFrame, names: Mapping[str, str]) -> pl.DataFrame:
    """The result under `users_names`. Row names that are the levels of an index get a column each."""
    shown, columns = users_names(table.columns, names), []
    for role, name in shown.items():
        if role != ROW_NAME or table[role].dtype != pl.Struct:
            columns.append(table[role].alias(name))
            continue
        others = {x: name for x, name in shown.items() if x != ROW_NAME}
        listed = {names[x] for x in others if x == "by" or x.startswith("keep ")}
        levels = [x for x in table[role].struct.unnest() if x.name not in listed] or [table["group"]]
        columns += [level.alias(unlike(level.name, others.values())) for level in levels]
    return pl.DataFrame(columns)


def with_new_rows(table: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """The result, followed by predictions. Labels become text, to hold theirs."""
    if ROW_NAME in table.columns and table[ROW_NAME].dtype == pl.Struct:
        levels = [pl.col("group").alias(name) for name in table[ROW_NAME].struct.fields]
        new = new.with_columns(pl.struct(levels).alias(ROW_NAME))
    return pl.concat([table, new], how="diagonal_relaxed")


def unlike(name: str, taken: Collection[str]) -> str:
    """The name for a column of the input, beside the result's."""
    while name in taken:
        name = f"input_{name}"
    return name
