"""One column of pandas or Arrow as a Polars series. Values that differ stay different."""

import datetime
import numbers
from typing import Any

import numpy as np
import polars as pl
lazy import pandas

_NATIVE = (str, bool, float, datetime.date, datetime.time, datetime.timedelta)


def library(value: Any) -> str | None:
    """`pandas` or `pyarrow`, if the value is theirs. Neither need be installed."""
    modules = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    return min(modules & {"pandas", "pyarrow"}, default=None)


def to_polars(column: Any) -> pl.Series:
    """The series may share the column's memory."""
    if library(column := unwrapped(column)) == "pandas":
        return _from_pandas(column)
    cells = pl.Series(column)
    return _from_objects(cells.to_list()) if cells.dtype == pl.Object else cells


def unwrapped(column: Any) -> Any:
    """The Arrow array, if pandas keeps the column in one."""
    in_arrow = library(column) == "pandas" and getattr(column.dtype, "storage", None) == "pyarrow"
    return column.array.__arrow_array__() if in_arrow else column


# Polars' own conversion needs pyarrow, which pandas does not bring, and refuses mixed objects.
def _from_pandas(column: Any) -> pl.Series:
    dtype = column.dtype
    if isinstance(dtype, pandas.CategoricalDtype):
        codes = pl.Series(column.cat.codes.to_numpy()).replace(-1, None)
        return to_polars(dtype.categories.to_series()).gather(codes)
    if isinstance(dtype, pandas.PeriodDtype | pandas.IntervalDtype):  # each is put into words only once
        codes, distinct = column.factorize()
        return pl.Series(list(map(str, distinct)), dtype=pl.String).gather(pl.Series(codes).replace(-1, None))
    if isinstance(dtype, pandas.DatetimeTZDtype):
        zone = pl.Series([datetime.datetime(2000, 1, 1, tzinfo=dtype.tz)]).dtype.time_zone  # type: ignore[attr-defined]
        return _from_pandas(column.dt.tz_convert(None)).dt.replace_time_zone("UTC").dt.convert_time_zone(zone)
    if dtype.kind in "fiub" and hasattr(dtype, "numpy_dtype"):  # a mask beside the values
        cells = pl.Series(column.to_numpy(dtype.numpy_dtype, copy=True, na_value=0))
        return cells.scatter(np.flatnonzero(column.isna()), None)
    if dtype.kind in "Mm" and column.dt.unit == "s":  # Polars has no such unit
        column = column.dt.as_unit("ms")
    if dtype.kind in "fiubMm":
        return pl.Series(column.to_numpy(), nan_to_null=True)
    return _from_objects(column.to_numpy(object, na_value=None).tolist())


def _from_objects(values: list[Any]) -> pl.Series:
    """Mixed values become text, which loses nothing. A role that needs numbers parses that strictly."""
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) <= 1 and all(issubclass(kind, _NATIVE) for kind in kinds):
        return pl.Series(values)
    text = pl.Series([x if x is None or type(x) is str else _as_text(x) for x in values], dtype=pl.String)
    if not all(issubclass(kind, numbers.Integral) for kind in kinds):
        return text
    whole = text.cast(pl.Int64, strict=False)
    return whole if whole.null_count() == text.null_count() else text


def _as_text(value: Any) -> str:
    if isinstance(value, numbers.Integral | np.bool_):
        return str(int(value))
    return str(float(value) if isinstance(value, numbers.Real) else value)
