"""Whether a column that is only named like an optional role was meant to have it."""

import re
from collections.abc import Collection, Mapping

import polars as pl

from jaxbayes.tables.input import cells
from jaxbayes.tables.input.columns import ROW, Columns, Table
from jaxbayes.tables.input.header import folded
from jaxbayes.tables.models.catalogue import model_of
from jaxbayes.tables.options.schema import Settings

_MEANINGS = {
    "frequency": "says how many identical groups each row stands for",
    "df": "holds the degrees of freedom of each se, for Student t noise",
}
_OCCASION = re.compile(
    r"(^|_)(year|yr|quarter|month|week|day|date|time|timestamp|period|season|wave|batch|run|rep|replicate)s?($|_)"
)


def is_meant(role: str, name: str, column: pl.Series, settings: Settings) -> bool:
    """These names have other meanings, so such a column is ignored if it is empty, and else asked about."""
    meanings = _MEANINGS | ({"weight": "divides each row's residual variance"} if settings.formula else {})
    if role in meanings and not cells.is_missing(column).all():
        raise ValueError(
            f"column {name!r} is ambiguous: if it {meanings[role]}, use --column {role}={_quoted(name)}; "
            f"if it means something else, --column {role}=none"
        )
    return role not in meanings


def require_meant_pooling(table: Table, columns: Columns, used: Collection[int], settings: Settings) -> None:
    """A column called `group` may be one factor of a table's cells, and not the label of rows to pool.

    It is in doubt where its rows differ in other factors, and not just in time. `group` in lower case is more
    likely meant, the more so if the numbers are named as their roles too.
    """
    name, frame = columns.names["group"], columns.frame
    unused = [place for place, title in enumerate(table.header) if title and place not in used]
    keys = frame[columns.keys]
    if not unused or keys.n_unique() == frame.height:
        return
    others = {place: table.cells[:, place].gather(frame[ROW] - table.first_row) for place in unused}
    others = {place: x.alias(str(place)) for place, x in others.items() if _may_be_factor(x)}
    keys = keys.with_columns(
        x for place, x in others.items() if _OCCASION.search(folded(table.header[place]))
    )
    distinct = keys.n_unique()
    factors = [place for place, x in others.items() if keys.with_columns(x).n_unique() > distinct]
    numbers = columns.names.keys() & model_of(settings).numbers
    if name != "group":
        is_doubtful = bool(factors)
    elif any(folded(columns.names[role]) != role for role in numbers):
        is_doubtful = len(factors) > 1 or any(others[place].is_unique().all() for place in factors)
    else:  # only in a table with one row for each combination of several factors
        factors = [place for place in factors if others[place].n_unique() <= frame.height / 2]
        is_doubtful = len(factors) > 1 and keys.with_columns(others[x] for x in factors).is_unique().all()
    if is_doubtful:
        shown = ", ".join(repr(table.header[place]) for place in factors[:3])
        columns.refuse(
            "group",
            ~pl.struct(columns.keys).is_first_distinct(),
            f"{{value}} repeats, in rows that differ in {shown}; to pool such rows, "
            f"use --column group={_quoted(name)}; to keep them apart, --column group=none",
        )


def _may_be_factor(column: pl.Series) -> bool:
    """A measurement has fractions, and a remark has gaps."""
    is_plain = not column.dtype.is_nested() and column.dtype != pl.Object
    return is_plain and 2 * column.null_count() <= len(column) and not cells.has_fractions(column)


def taken_by_name(names: Mapping[str, str], settings: Settings) -> str:
    """The columns that have a role although `--column` did not give it to them."""
    model = model_of(settings)
    roles = [x for x in names if model.has_role(x) and x not in settings.columns]
    return ", ".join(role if names[role] == role else f"{names[role]!r} as {role}" for role in roles)


def _quoted(name: str) -> str:
    return name if name.isidentifier() else repr(name)
