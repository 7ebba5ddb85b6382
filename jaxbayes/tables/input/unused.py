"""Placeholders for the columns that have no role, which may be many, and of any type.

Such a column can still show that a row is a total, or is not blank, so each gives what comes cheaply.
"""

import numbers
from typing import Any

import numpy as np
import polars as pl

from jaxbayes.tables.input.conversion import library, to_polars, unwrapped
from jaxbayes.tables.input.totals import to_search

_SAMPLED_CELLS = 100


def placeholders(columns: dict[int, Any], doubtful: np.ndarray) -> dict[int, pl.Series]:
    """`doubtful` are the rows that are blank in all the columns in use."""
    columns = {place: unwrapped(column) for place, column in columns.items()}
    texts = to_search([place for place, column in columns.items() if _holds_text(column)])
    return {
        place: to_polars(column) if place in texts or _is_cheap(column) else _presence(column, doubtful)
        for place, column in columns.items()
    }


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


def _presence(column: Any, doubtful: np.ndarray) -> pl.Series:
    """Null in the doubtful rows that have no value, and else true."""
    cells = pl.repeat(True, len(column), eager=True)
    if not doubtful.size:
        return cells
    is_pandas = library(column) == "pandas"
    gaps = column.iloc[doubtful].isna() if is_pandas else np.asarray(column.is_null())[doubtful]
    return cells.scatter(doubtful[np.asarray(gaps)], None)
