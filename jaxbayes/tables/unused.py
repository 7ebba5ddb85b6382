"""Stand-ins for the columns that have no role, which may be many, and of any type.

Such a column can still show that a row is a total, or is not blank, so each gives what comes cheaply.
"""

import numbers
from typing import Any

import numpy as np
import polars as pl

from jaxbayes.tables.conversion import library, to_polars, unwrapped

_TEXT_COLUMNS, _SAMPLED_CELLS, _ROWS_AT_AN_END = 8, 100, 2**14


def stand_ins(columns: dict[int, Any], doubtful: np.ndarray) -> dict[int, pl.Series]:
    """`doubtful` are the rows that are blank in all the columns in use."""
    columns = {place: unwrapped(column) for place, column in columns.items()}
    cells = {place: to_polars(column) for place, column in columns.items() if _is_cheap(column)}
    texts = [place for place, column in columns.items() if _holds_text(column)]
    cells |= {place: _text(columns[place], doubtful) for place in {*texts[:_TEXT_COLUMNS], *texts[-1:]}}
    return cells | {place: _presence(x, doubtful) for place, x in columns.items() if place not in cells}


def _is_cheap(column: Any) -> bool:
    """Whether converting takes next to no time, and cannot fail."""
    if isinstance(column, pl.Series):
        return column.dtype != pl.Object
    if library(column) == "pyarrow":
        return str(column.type).startswith(("int", "uint", "float", "double", "bool", "date"))
    dtype = column.cat.categories.dtype if column.dtype == "category" else column.dtype
    return dtype.kind in "fiubM" and not hasattr(dtype, "subtype")


def _holds_text(column: Any) -> bool:
    """Objects are judged by a sample."""
    if isinstance(column, pl.Series):
        return False
    if library(column) == "pyarrow":
        return str(column.type).removeprefix("dictionary<values=").startswith(("string", "large_string"))
    values = column.cat.categories if column.dtype == "category" else column.array
    sample = [*values[:_SAMPLED_CELLS], *values[-_SAMPLED_CELLS:]]
    is_plain = all(isinstance(x, str | numbers.Real | None) or library(x) == "pandas" for x in sample)
    return is_plain and any(isinstance(x, str) for x in sample)


def _text(column: Any, doubtful: np.ndarray) -> pl.Series:
    """Python's strings are slow to convert, so in the middle of a long column they are all "?"."""
    if library(column) == "pyarrow" or column.dtype == "category":
        return to_polars(column)
    is_read = np.ones(len(column), bool)
    is_read[_ROWS_AT_AN_END:-_ROWS_AT_AN_END], is_read[doubtful] = False, True
    rows = np.flatnonzero(is_read)
    return pl.repeat("?", len(column), eager=True).scatter(rows, to_polars(column.iloc[rows]).cast(pl.String))


def _presence(column: Any, doubtful: np.ndarray) -> pl.Series:
    """Null in the doubtful rows that have no value, and else true."""
    cells = pl.repeat(True, len(column), eager=True)
    if not doubtful.size:
        return cells
    is_pandas = library(column) == "pandas"
    gaps = column.iloc[doubtful].isna() if is_pandas else np.asarray(column.is_null())[doubtful]
    return cells.scatter(doubtful[np.asarray(gaps)], None)
