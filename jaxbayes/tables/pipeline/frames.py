"""Taking in a pandas, Polars or Arrow table, and giving back the same kind."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl

from jaxbayes.inference.marginal.covariates import declared_levels, is_categorical
from jaxbayes.tables.input import conversion, parquet, unused
from jaxbayes.tables.input.cells import blank_rows
from jaxbayes.tables.input.columns import Columns, Table
from jaxbayes.tables.input.header import folded
from jaxbayes.tables.models.catalogue import model_of
from jaxbayes.tables.options.schema import Settings
from jaxbayes.tables.output import per_row
from jaxbayes.tables.output.passthrough import in_users_names
lazy from jaxbayes.tables.input import pandas_index
lazy from jaxbayes.tables.output import pandas_result

Restore = Callable[[pl.DataFrame, Columns], Any]
"""From a result under the names of roles, and the rows behind it, to the user's kind of table."""


def adopt(table: Any, settings: Settings) -> tuple[Table, Restore]:
    """A table with copies of the columns that the settings may use, and the way back to its kind."""
    is_lazy, table = isinstance(table, pl.LazyFrame), _in_memory(table)
    adopted, restore = _adopted(table, settings)
    if settings.per_row:
        restore = functools.partial(per_row.beside_frame, table)
    return adopted, (lambda *result: restore(*result).lazy()) if is_lazy else restore


def _adopted(table: Any, settings: Settings) -> tuple[Table, Restore]:
    header, columns = columns_of(table)
    if isinstance(table, pl.DataFrame):
        return _table(header, columns, settings), as_polars
    if conversion.library(table) == "pyarrow":
        metadata = table.schema.pandas_metadata
        plain = _table(header, columns, settings, metadata["index_columns"] if metadata else ())
        named, cells = parquet.applied(plain, plain.cells.lazy(), metadata)
        return named._replace(cells=cells.collect()), lambda *result: as_polars(*result).to_arrow()
    levels = pandas_index.named_levels(table)
    header, columns = [*levels, *header], [*levels.values(), *columns]
    group = folded(str(settings.columns.get("group", "group")))
    if group not in map(folded, header) and (names := pandas_index.row_names(table.index)) is not None:
        header, columns = ["", *header], [names, *columns]
    return _table(header, columns, settings), pandas_result.Source(header, columns, table.index).restore


def as_polars(result: pl.DataFrame, columns: Columns) -> pl.DataFrame:
    """The `Restore` for Polars, and for files."""
    if "raw" not in result.columns:
        return per_row.beside_cells(result, columns.names)
    return in_users_names(result, columns.names)


def _in_memory(table: Any) -> Any:
    if isinstance(table, pl.LazyFrame):
        return table.collect()
    return (
        table.read_all() if conversion.library(table) == "pyarrow" and hasattr(table, "read_all") else table
    )


def columns_of(table: Any) -> tuple[list[str], list[Any]]:
    """The names, which may repeat, and each column as its own library holds it."""
    table = _in_memory(table)
    if isinstance(table, pl.DataFrame):
        return table.columns, table.get_columns()
    if conversion.library(table) == "pyarrow" and hasattr(table, "column_names"):
        return table.column_names, table.columns
    if conversion.library(table) == "pandas" and table.ndim == 2:
        return [str(name) for name in table.columns], [column for _, column in table.items()]
    raise TypeError(f"table must be a pandas, Polars or Arrow table, but got {type(table).__name__}")


def with_declared_categories(settings: Settings, table: Table) -> Settings:
    """A covariate whose type is categorical holds labels, whatever they look like."""
    alike = set(map(folded, table.categorical))
    declared = [
        name
        for name in settings.covariates
        if (name in table.categorical if name in table.header else folded(name) in alike)
    ]
    if declared and "categorical" not in model_of(settings).options:
        raise ValueError(
            f"column {declared[0]!r} is categorical, but the {settings.model} model takes only numbers "
            "as covariates; convert it, if its values are amounts"
        )
    categorical = tuple(dict.fromkeys([*settings.categorical, *declared]))
    return settings.replace(categorical=categorical)


def _table(header: list[str], columns: Sequence[Any], settings: Settings, index: Sequence[Any] = ()) -> Table:
    places, rows = range(len(header)), np.arange(len(columns[0]) if columns else 0)
    used = [place for place in places if header[place] in index or _may_be_used(header[place], settings)]
    # Any of these libraries can hold a NumPy array's own memory, and gathering copies it.
    cells = {place: conversion.to_polars(columns[place]) for place in used}
    if settings.formula is None:  # a design is a copy already
        cells = {place: column.gather(rows) for place, column in cells.items()}
    others = {place: columns[place] for place in places if place not in cells}
    cells |= unused.placeholders(others, rows[blank_rows(_frame(cells)).to_numpy()] if cells else rows)
    declared = [header[place] for place in used if is_categorical(columns[place])]
    levels = {place: declared_levels(columns[place]) for place in used}
    return Table(header, _frame(cells), categorical=declared, levels=levels, is_file=False)


def _frame(cells: dict[int, pl.Series]) -> pl.DataFrame:
    return pl.DataFrame({str(place): cells[place] for place in sorted(cells)})


def _may_be_used(name: str, settings: Settings) -> bool:
    model = model_of(settings)
    named = [
        *settings.columns.values(),
        settings.by,
        *settings.nest,
        *settings.factors,
        *settings.covariates,
        *settings.keep,
        *settings.summands,
    ]
    wanted = {folded(str(x)) for x in ("", *model.roles, *model.stand_in_roles, *named) if x is not None}
    return folded(name) in wanted or model.wildcard_covers(folded(name))
