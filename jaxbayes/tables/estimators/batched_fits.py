"""Many small slices in one vmapped call, which spares each the cost of a call of its own."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
import polars as pl

from jaxbayes.core.precision import public
from jaxbayes.core.records import map_numbers
from jaxbayes.core.status import Status
from jaxbayes.tables.estimators import covariates, posteriors
from jaxbayes.tables.estimators.groups import is_summable, pool_slices
from jaxbayes.tables.estimators.result import Analysis, Scored
from jaxbayes.tables.input.columns import Columns
from jaxbayes.tables.input.labels import index_labels
from jaxbayes.tables.models.catalogue import model_of
from jaxbayes.tables.options.schema import Settings

_FEWEST_SLICES = 128  # fewer are fitted in turn sooner than the call compiles
_TROUBLE = Status.INVALID | Status.NO_DATA | Status.INACCURATE | Status.NOT_CONVERGED


class Batch(NamedTuple):
    """The rows of the slices that were fitted together, and each one's analysis without its rows."""

    scored: Scored
    analyses: dict[Any, Analysis]


def fit_together(columns: Columns, settings: Settings) -> Batch | None:
    """Fit the slices that can share a call. Those that are large, or meet any trouble, are left out."""
    model = model_of(settings)
    if not (model.has_plain_prior(settings) and is_summable(columns, settings)):
        return None
    if settings.ranks or settings.total:  # which would count the padding
        return None
    if settings.influence or (widest := model.batched.get(settings.method)) is None:
        return None
    small = columns.frame.filter(pl.col("group").n_unique().over("by") <= widest)
    frame = pl.concat([small.clear(), *_valid(columns._replace(frame=small), settings)])
    if frame["by"].n_unique() < _FEWEST_SLICES:
        return None
    groups, pooled = pool_slices(columns._replace(frame=frame), settings)
    labels, member = index_labels(pooled["by"])
    place = pooled.select(pl.int_range(pl.len()).over("by")).to_series().to_numpy()
    width = int(place.max()) // 4 * 4 + 4
    per_call = min((2**9 if widest < 256 else 2**14) // width, _FEWEST_SLICES)
    calls = -(-len(labels) // per_call)

    def lay_out(values: np.ndarray, fill: float) -> np.ndarray:
        cells = np.full((calls * per_call, width), fill, float)
        cells[member, place] = values
        cells[len(labels) :] = cells[0]
        return cells.reshape(calls, per_call, width)

    counts = covariates.frequencies(columns._replace(frame=pooled, names={}))
    inputs = (
        map_numbers(lambda x, _: lay_out(x, np.nan), groups.data),
        None if counts is None else lay_out(counts, 0),
    )
    results = [_fit_batch(_entry(inputs, call), settings.for_compiling()) for call in range(calls)]
    fits, cells = jax.tree.map(lambda *parts: np.concatenate(parts), *results)
    rows = {name: np.broadcast_to(x, (len(x), width))[member, place] for name, x in cells.items()}
    table = posteriors.score(groups._replace(labels=pooled["by", "group"]), rows, counts, settings).table
    good, sizes = fits.status[: len(labels)] & _TROUBLE == 0, np.bincount(member)

    def analysis(index: int) -> Analysis:
        fitted = _entry(fits, index)
        data = map_numbers(lambda x, _: x[: sizes[index]], fitted.data)
        return posteriors.conclude(Scored(table.clear()), fitted, data, settings)

    incomplete = pl.any_horizontal(pl.col(model.numbers).is_nan())
    missing = frame.filter(incomplete, pl.col("by").is_in(labels.filter(good).implode())).height
    analyses = {label: analysis(index) for index, label in enumerate(labels) if good[index]}
    return Batch(Scored(table.filter(good[member]), missing), analyses)


def _valid(columns: Columns, settings: Settings) -> list[pl.DataFrame]:
    """The rows of the slices that hold no impossible value, which are found by halving."""
    frame = columns.frame
    try:
        covariates.frequencies(columns._replace(names={}))
        pool_slices(columns, settings)
    except ValueError:
        labels = frame["by"].unique(maintain_order=True)
        first = frame["by"].is_in(labels[: len(labels) // 2].implode())
        halves = (first, ~first) if len(labels) > 1 else ()
        return [
            rows for half in halves for rows in _valid(columns._replace(frame=frame.filter(half)), settings)
        ]
    return [frame]


@public
@functools.partial(jax.jit, static_argnames="settings")
def _fit_batch(rows: tuple[Any, Any], settings: Settings) -> Any:
    def one(data: Any, counts: Any) -> Any:
        fitted = posteriors.fit_prior(data, counts, settings)
        return fitted, posteriors.fitted_summaries(fitted, fitted.posterior(), settings)

    return jax.vmap(one)(*rows)


def _entry(tree: Any, index: int) -> Any:
    return jax.tree.map(lambda x: x[index], tree)
