"""`--history`: earlier rows that count towards the groups of new rows."""

import polars as pl

from jaxbayes.tables.columns import ROW, Columns, Table
from jaxbayes.tables.roles import assign_roles
from jaxbayes.tables.settings import Settings


def read_history(table: Table, as_fitted: Settings, new: Columns) -> Columns:
    """Rows that can follow the new ones. Their columns have the names that the fit read."""
    try:
        past = assign_roles(table, as_fitted, saved=True)
    except ValueError as error:
        raise ValueError(f"in the history, {error}") from None
    if "group" not in past.names or "group" not in new.names:
        raise ValueError("--history needs a group column in both tables, to match their rows")
    # A label that does not fit the new rows' type belongs to none of their groups.
    frame = past.frame.cast({key: new.frame[key].dtype for key in new.keys}, strict=False)
    frame = pl.concat([new.frame.clear(), frame.with_columns(-pl.col(ROW))], how="diagonal_relaxed")
    return new._replace(frame=frame)


def without_departed(columns: Columns) -> tuple[Columns, int]:
    """The groups that have a new row, which comes first, and the number of the others."""
    if not (columns.frame[ROW] < 0).any():
        return columns, 0
    departed = pl.col(ROW).first().over(columns.keys) < 0
    count = columns.frame.filter(departed).n_unique(columns.keys)
    return columns._replace(frame=columns.frame.filter(~departed)), count
