"""From a result under the names of roles to one in the user's terms, with the columns to keep."""

from collections.abc import Mapping

import polars as pl

from jaxbayes.tables.columns import ROW_NAME, Columns


def kept_roles(names: Mapping[str, str]) -> list[str]:
    """The roles of the input's columns that go to the result as they are."""
    return [role for role in names if role == ROW_NAME or role.startswith("keep ")]


def require_constant(columns: Columns) -> None:
    """A kept column describes groups and not rows."""
    for role in kept_roles(columns.names):
        columns.require_constant(role)


def with_kept(table: pl.DataFrame, columns: Columns) -> pl.DataFrame:
    """The result, followed by the kept columns of each group. Moderated errors keep their form too."""
    if "moderated_variance" in table.columns and "se" in columns.frame.columns:
        table = table.with_columns(moderated_se=pl.col("moderated_variance").sqrt())
    if not (roles := kept_roles(columns.names)):
        return table
    require_constant(columns)
    firsts = columns.frame.select(*columns.keys, *roles).unique(columns.keys, keep="first")
    return table.join(firsts, columns.keys, "left", maintain_order="left")


def in_users_names(table: pl.DataFrame, names: Mapping[str, str]) -> pl.DataFrame:
    """The labels under their own names, where those clash with nothing, and the kept columns last."""
    kept = table.select(kept_roles(names))
    table = table.drop(kept.columns)
    if ROW_NAME in kept.columns:
        table = table.with_columns(group=kept.drop_in_place(ROW_NAME))
    labels = table.columns[: table.get_column_index("raw")]
    own = {role: name for role in labels if (name := names.get(role, "")) and name not in table.columns}
    if len(set(own.values())) == len(own):
        table = table.rename(own)
    for column in kept:
        name = names[column.name]
        while name in table.columns:
            name = f"input_{name}"
        table = table.with_columns(column.alias(name))
    return table
