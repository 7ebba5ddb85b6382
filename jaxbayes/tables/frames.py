"""Taking in a pandas, Polars or Arrow table, and giving back the same kind."""

from collections.abc import Callable
from typing import Any

import polars as pl

from jaxbayes.tables.columns import Table


def adopt(table: Any) -> tuple[Table, Callable[[pl.DataFrame], Any]]:
    """The table, and a function that turns a result into its kind."""
    library = {kind.__module__.partition(".")[0] for kind in type(table).__mro__}
    if isinstance(table, pl.DataFrame):
        return _from_polars(table), lambda result: result
    if isinstance(table, pl.LazyFrame):
        return _from_polars(table.collect()), pl.DataFrame.lazy
    if "pyarrow" in library:
        return _from_polars(pl.DataFrame(table)), pl.DataFrame.to_arrow
    if "pandas" in library and table.ndim == 2:
        return _from_pandas(table), _to_pandas
    raise TypeError(f"table must be a pandas, Polars or Arrow table, but got {type(table).__name__}")


def _from_polars(frame: pl.DataFrame) -> Table:
    return Table(frame.columns, frame)


# Polars' own conversions need pyarrow, which pandas does not bring.
def _from_pandas(table: Any) -> Table:
    if any(name is not None and name not in table.columns for name in table.index.names):
        table = table.reset_index(allow_duplicates=True)  # a named index is a label
    elif table.index.names == [None] and table.index.inferred_type == "string":
        table = table.reset_index(names="", allow_duplicates=True)
    cells = {}
    for position, (_, column) in enumerate(table.items()):
        values = column.to_numpy()
        if values.dtype == object:
            values = column.to_numpy(object, na_value=None).tolist()
        cells[str(position)] = pl.Series(values, strict=False, nan_to_null=True)
    return Table([str(name) for name in table.columns], pl.DataFrame(cells))


def _to_pandas(result: pl.DataFrame) -> Any:
    import pandas

    return pandas.DataFrame({column.name: column.to_numpy() for column in result})
