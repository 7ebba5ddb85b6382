"""`apply` for many small slices at once: one vmapped call takes each group beside its slice's fit."""

import collections
from typing import Any

import jax
import numpy as np
import polars as pl

from jaxbayes.core.precision import public
from jaxbayes.core.programs import jit, static_in
from jaxbayes.core.records import map_numbers
from jaxbayes.inference.predictor import Predictor
from jaxbayes.likelihoods import Likelihood
from jaxbayes.saving.fits import read_fit
from jaxbayes.tables.estimators import covariates, posteriors
from jaxbayes.tables.estimators.groups import is_summable, pool_slices
from jaxbayes.tables.estimators.result import Scored
from jaxbayes.tables.input.columns import Columns
from jaxbayes.tables.input.spelling import as_saved
from jaxbayes.tables.models.catalogue import model_of
from jaxbayes.tables.options.schema import Settings
from jaxbayes.tables.roles.fitted_rows import COUNTED

_FEWEST_SLICES, _WIDEST, _ROWS_PER_CALL = 32, 64, 256


def apply_together(documents: dict[str, Any], columns: Columns, settings: Settings) -> Scored | None:
    """The rows of the slices that can share a call, if those are enough to be worth compiling it."""
    if (
        not (_suits(settings) and is_summable(columns, settings))
        or columns.frame["by"].n_unique() < _FEWEST_SLICES
    ):
        return None
    labels = columns.frame["by"].unique()
    name = pl.col("by").replace_strict(labels, as_saved(labels, documents))
    frame = columns.frame.filter(pl.col("group").n_unique().over("by") <= _WIDEST)
    if settings.is_two_stage and COUNTED in frame.columns:
        frame = frame.filter(~pl.col(COUNTED).any().over("by"))
    alike: dict[Any, dict[str, Any]] = collections.defaultdict(dict)
    for label in frame.select(name.unique(maintain_order=True)).to_series():
        if label in documents:
            fit = read_fit(documents[label], f"fits.{label}")
            leaves, structure = jax.tree.flatten(fit)
            alike[structure, *map(np.shape, leaves)][label] = fit
    fits = max(alike.values(), key=len, default={})
    if len(fits) < _FEWEST_SLICES:
        return None

    columns = columns._replace(frame=frame.filter(name.is_in(list(fits))))
    groups, pooled = pool_slices(columns, settings)
    slices = pooled.select(name.replace_strict(list(fits), range(len(fits)))).to_series().to_numpy()
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *fits.values())

    def call(rows: np.ndarray) -> dict[str, Any]:
        data = map_numbers(lambda x, _: x[rows, None], groups.data)
        return _summaries(jax.tree.map(lambda x: x[slices[rows]], stacked), data, settings.for_compiling())

    calls = -(-pooled.height // _ROWS_PER_CALL)
    parts = [call(rows) for rows in np.resize(np.arange(pooled.height), (calls, _ROWS_PER_CALL))]
    cells = jax.tree.map(lambda *blocks: np.concatenate(blocks).ravel(), *parts)
    groups = groups._replace(labels=pooled["by", "group"])
    return posteriors.score(groups, cells, covariates.frequencies(Columns(pooled, columns.names)), settings)


def _suits(settings: Settings) -> bool:
    """A two-stage prior for counts has so many nodes that the calls are a small part of its cost."""
    model = model_of(settings)
    is_quicker = model.has_plain_prior(settings) and model.batched.get(settings.method, 0) >= _WIDEST
    return is_quicker and not settings.ranks


@public
@static_in(jit, "settings")
def _summaries(fits: Predictor, data: Likelihood, settings: Settings) -> dict[str, Any]:
    return jax.vmap(lambda fit, row: posteriors.saved_summaries(fit, fit.apply(row), None, settings))(
        fits, data
    )
