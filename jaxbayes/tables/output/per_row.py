"""`--per-row`: the input's rows in order, with their groups' estimates and what those predict for them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
lazy import pandas

from jaxbayes.core.status import Status
from jaxbayes.tables.estimators.result import Scored
from jaxbayes.tables.input.columns import CELL, ROW, Columns
from jaxbayes.tables.input.conversion import library
from jaxbayes.tables.input.spelling import matched
from jaxbayes.tables.models.catalogue import model_of
from jaxbayes.tables.models.predictive import FITTED, GROUP_WEIGHT
from jaxbayes.tables.options.schema import Settings
from jaxbayes.tables.output.passthrough import unlike

_PREDICTED = ("expected", "predictive_lower", "predictive_upper")
_OF_THE_GROUP = ("raw", "weight", "frequency")


def estimates(scored: Scored, columns: Columns, settings: Settings) -> pl.DataFrame:
    """Each new row's `ROW`, its cells if they come from a file, and its results."""
    model, frame = model_of(settings), columns.frame.filter(pl.col(ROW) > 0)
    table = scored.table if scored.rows is None else scored.rows
    keys = table.columns[: table.get_column_index("raw")]
    if model.is_vector:  # a saved fit spells its components in its own way
        frame = frame.with_columns(matched(frame[keys[-1]], table[keys[-1]]))
    shown = [name for name in table.columns if name not in (*keys, *_OF_THE_GROUP, *FITTED)]
    table = table.with_columns(pl.col("weight").alias(GROUP_WEIGHT)).drop(_OF_THE_GROUP, strict=False)
    absent = [pl.lit(None, pl.Float64).alias(name) for name in FITTED if name not in table.columns]
    # The input's `lower` and `upper` have given the se, and would clash with the result's.
    rows = frame.drop(shown, strict=False).join(
        table.with_columns(absent), keys, "left", maintain_order="left"
    )
    usable = rows.filter(pl.col("status") != Status.INVALID.words)
    with np.errstate(all="ignore"):
        predicted = dict(zip(_PREDICTED, model.predict(usable, settings), strict=True))
    found = usable.select(ROW).hstack(pl.DataFrame(predicted, nan_to_null=True))
    rows = rows.join(found, ROW, "left", maintain_order="left")
    place = shown.index("status")
    order = [ROW, *_cell_roles(columns.names), *shown[:place], *_PREDICTED, *shown[place:]]
    return rows.select(order).with_columns(pl.col("status").fill_null(Status.INVALID.words))


def beside_cells(result: pl.DataFrame, names: Mapping[str, str]) -> pl.DataFrame:
    """For a file: its columns under their own names, and then the results."""
    roles = _cell_roles(names)
    result = result.drop(ROW, strict=False)
    titles = _unlike_results([names[role] for role in roles], result.drop(roles).columns)
    return result.rename(dict(zip(roles, titles, strict=True)))


def beside_frame(table: Any, result: pl.DataFrame, _: Columns) -> Any:
    """A copy of the user's frame with the results added. A blank row keeps its place, and has none."""
    places = pl.repeat(None, len(table), dtype=pl.Int64, eager=True)
    added = result.drop(ROW).select(
        pl.all().gather(places.scatter(result[ROW] - 1, np.arange(result.height)))
    )
    if isinstance(table, pl.DataFrame):
        own = table.select(pl.all().gather(np.arange(table.height)))  # which NumPy cannot edit later
        return own.rename(
            dict(zip(own.columns, _unlike_results(own.columns, added.columns), strict=True))
        ).hstack(added)
    if library(table) == "pandas":
        taken = [*added.columns, *table.columns]
        own = table.rename(
            columns={name: unlike(name, taken) for name in table.columns if name in added.columns}
        )
        values = pandas.DataFrame({x.name: x.to_numpy(writable=True) for x in added}, table.index)
        return pandas.concat([own, values], axis=1)
    own = table.rename_columns(_unlike_results(table.column_names, added.columns))
    own = own if hasattr(own, "to_batches") else type(added.to_arrow()).from_batches([own])
    for name, column in zip(added.columns, added.to_arrow().columns, strict=True):
        own = own.append_column(name, column)
    return own


def _cell_roles(names: Mapping[str, str]) -> list[str]:
    return [role for role in names if role.startswith(f"{CELL} ")]


def _unlike_results(titles: list[str], results: list[str]) -> list[str]:
    """Names that clash with no result, nor with `raw`, which marks a table of groups."""
    taken = [*results, "raw"]
    for title in titles:
        taken.append(unlike(title, taken))
    return taken[len(results) + 1 :]
