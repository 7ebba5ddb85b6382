"""What every fit asks of the rows: which of them count, and their log likelihood."""

import math
from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.devices import mesh_of
from jaxbayes.core.kernels import rowwise
from jaxbayes.core.layout import flatten
from jaxbayes.core.programs import FEW_ROWS, to_host
from jaxbayes.core.records import is_traced, on_host
from jaxbayes.core.rows import Rows
from jaxbayes.core.rules import non_negative
from jaxbayes.distributions import Distribution
from jaxbayes.inference.engines.choose import log_marginal
from jaxbayes.likelihoods import Likelihood


def frequencies(data: Likelihood, weights: jax.Array | None) -> jax.Array:
    """How often each row counts in a fit: its weight, or zero if it takes no part."""
    counts = xp.where(data.fittable, 1.0 if weights is None else weights, 0)
    return counts.astype(jax.tree.leaves(data)[0].dtype)


def log_likelihood(
    data: Likelihood, weights: jax.Array | None, prior: Distribution, *, skip: bool = False
) -> jax.Array:
    """The log marginal likelihood of the rows that take part in a fit.

    With `skip`, scalar data are NaN in the other rows, so that quadrature spends no time on those.
    """
    counts = frequencies(data, weights)
    data = data.only(counts != 0)
    rows = log_marginal(data.blanked(counts == 0) if skip else data, prior)
    if rows.shape != counts.shape:
        raise ValueError(
            f"the prior must have at most the data's shape {counts.shape}, but gives {rows.shape}"
        )
    return xp.sum(counts * xp.where(counts != 0, rows, 0))


def census(data: Likelihood, weights: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """How many rows take part in a fit, and whether any row that should is impossible."""
    return frequencies(data, weights).sum(), _is_impossible(data, weights).any()


def fitted_rows(data: Likelihood, weights: jax.Array | None) -> tuple[Rows, jax.Array, jax.Array]:
    """The rows, with harmless values where they take no part, and their `census`."""
    shape = data.batch_shape
    data, weights = flatten(near_host((data, weights)), shape, keep_shared=True)
    if on_host((data, weights)):  # most rows need no screening, which would copy them
        counts = np.ones((), jax.tree.leaves(data)[0].dtype) if weights is None else weights
        rows = Rows(data, xp.broadcast_to(counts, math.prod(shape)))
        size, unfit = rows.sum(_block_census)
        if not unfit:
            return rows, size, unfit != 0
    data, counts, impossible = _screened(data, weights)
    return Rows(data, counts), *to_host((counts.sum(), impossible.any()))


def near_host(tree: Any) -> Any:
    """The arrays on the host, if they are few or lie in its memory already."""
    if is_traced(tree) or mesh_of(tree) is not None:
        return tree
    is_few = all(np.size(leaf) <= FEW_ROWS for leaf in jax.tree.leaves(tree))
    return to_host(tree) if is_few or jax.default_backend() == "cpu" else tree


def _block_census(data: Likelihood, counts: jax.Array) -> tuple[jax.Array, jax.Array]:
    return counts.sum(), (~data.fittable | non_negative("weights", counts).broken).sum()


@rowwise
def _screened(data: Likelihood, weights: jax.Array | None) -> tuple[Likelihood, jax.Array, jax.Array]:
    counts = frequencies(data, weights)
    return data.only(counts != 0), counts, _is_impossible(data, weights)


def _is_impossible(data: Likelihood, weights: jax.Array | None) -> jax.Array:
    if weights is None:
        return data.invalid
    return (data.invalid & (weights != 0)) | non_negative("weights", weights).broken
