"""Totals and ranks of rows, with the correlation that a two-stage prior's parameters cause."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.layout import flatten, per_event, select_rows
from jaxbayes.core.loops import map_stacked
from jaxbayes.core.precision import public
from jaxbayes.core.programs import FEW_ROWS
from jaxbayes.core.records import on_host
from jaxbayes.core.summaries import RowValues
from jaxbayes.decisions.knots import knots_of
from jaxbayes.decisions.leagues import FEW
from jaxbayes.decisions.ranks import Ranks
from jaxbayes.decisions.total import Total, shape_of_sum
from jaxbayes.distributions import Distribution
from jaxbayes.distributions.mixture_block import pick
from jaxbayes.inference.bayes.predictive import Predictive
from jaxbayes.numerics.elementary import ratio, safe_sqrt
from jaxbayes.numerics.linear import diagonal, matmul

_LEADING = 64  # terms of a total whose shapes count; the others' sum is taken as normal


class _Given(NamedTuple):
    """At node k, θᵢ = meanᵢ + shiftₖᵢ + loadingsₖᵢ · z + own error, for standard normals z that all share.

    Arrays are (nodes, rows, *event), and the loadings have an axis in front for z.
    """

    shifts: jax.Array
    loadings: jax.Array
    variances: jax.Array
    """Of the own errors."""


@public
def total_of(posterior: Distribution, weights: jax.Array) -> Total:
    """Exact moments at each node, and the shape that the sum has at the heaviest."""
    event, masses = posterior.event_shape, _node_weights(posterior)
    weights = weights.reshape(-1, *event)
    mean, variance = (x.reshape(weights.shape) for x in (posterior.mean, posterior.variance))
    sizes = _times(weights**2, variance)
    largest = xp.nan_to_num(ratio(sizes, sizes.sum(axis=0), 0)).reshape(len(weights), -1).max(axis=1)
    # The host need not visit a row without weight.
    used = np.flatnonzero(weights.reshape(len(weights), -1).any(axis=1)) if on_host(weights) else None
    used = np.arange(len(weights)) if used is None else used if len(used) else np.arange(1)

    shifts: Any = 0
    loadings: Any = 0
    own: Any = 0
    size = max(1, FEW_ROWS // (len(masses) * math.prod(event))) if on_host(weights) else len(used)
    for start in range(0, len(used), size):
        index = used[start : start + size]
        given, some = _given(posterior, index), weights[index]
        shifts = shifts + _times(some, given.shifts).sum(axis=1)
        loadings = loadings + _times(some, given.loadings).sum(axis=2)
        own = own + _times(some**2, given.variances).sum(axis=1)
    variances = own + (loadings**2).sum(axis=0)

    leading = xp.take(used, xp.argsort(-largest[used], stable=True)[:_LEADING])
    shape = _shape(posterior, leading, weights[leading], safe_sqrt(variances[masses.argmax()]))
    # A few nodes would show as lumps in a sum over many rows. This fills the gaps, and keeps the variance.
    blur = min(1, 4 / len(masses) ** 2)
    variances = variances + blur * xp.sum(per_event(masses, len(event)) * shifts**2, axis=0)
    means = _times(weights, mean).sum(axis=0) + math.sqrt(1 - blur) * shifts
    means, sds = (xp.moveaxis(x, 0, -1) for x in (means, safe_sqrt(variances)))
    excess = xp.where(xp.isinf(sizes).any(axis=0), np.inf, xp.zeros_like(sizes[0]))
    return Total(masses, means, sds, shape, excess)


@public
def ranks_of(posterior: Distribution) -> Ranks:
    """Among all the rows. Many rows pin down what they share, and count as independent."""
    ndim, count = len(posterior.batch_shape), math.prod(posterior.batch_shape)
    if count > FEW or _shared_prior(posterior) is None:
        return Ranks.of(posterior, ndim)
    given, roots = _given(posterior, np.arange(count)), xp.sqrt(_node_weights(posterior))
    shared = xp.concatenate([given.shifts[None], given.loadings]) * per_event(roots, given.shifts.ndim - 1)
    shared = shared.reshape(-1, count, math.prod(posterior.event_shape)).T
    own = xp.tensordot(roots**2, given.variances, 1).reshape(count, -1).T
    covariance = matmul(shared, shared.mT)
    scales = ratio(1, xp.sqrt(diagonal(covariance) + own), 0)
    correlation = xp.nan_to_num(covariance * scales[:, None] * scales[..., None])
    return Ranks.of(posterior, ndim, xp.where(np.eye(count, dtype=bool), 1, correlation))


def _shared_prior(posterior: Distribution) -> Predictive | None:
    prior = getattr(posterior, "source", None)
    if not isinstance(prior, Predictive):
        return None
    if math.prod(prior.weights.shape[:-1]) > 1:
        raise ValueError(
            "these rows come from a batch of fits; take each fit's total or ranks inside the vmap"
        )
    return prior


def _node_weights(posterior: Distribution) -> jax.Array:
    if (prior := _shared_prior(posterior)) is None:
        return xp.ones_like(posterior.mean, shape=1)
    return prior.weights.ravel() / prior.weights.sum()


def _rows_at[T](tree: T, shape: tuple[int, ...], index: Any) -> T:
    """The rows at places in the flattened shape."""
    return select_rows(tree, xp.unravel_index(index, shape)) if shape else flatten(tree, (1,))


def _given(posterior: Any, index: Any) -> _Given:
    """New rows weight the nodes each in its own way, so all are rescaled to keep their own variances."""
    shape, event_ndim = posterior.batch_shape, len(posterior.event_shape)
    variance = _rows_at(RowValues(posterior.variance, event_ndim), shape, index).values[None]
    if _shared_prior(posterior) is None:
        return _Given(xp.zeros_like(variance), xp.zeros_like(variance)[None], variance)
    rows = _rows_at(posterior._inputs(), shape, index)
    prior, (widened,) = rows.source, rows.blend().parts
    masses = per_event(_node_weights(posterior), variance.ndim - 1)
    means, variances = (xp.where(masses > 0, x, 0) for x in (widened.mean, widened.variance))
    loadings = xp.zeros_like(means)[None]
    if count := prior.coefficient_count:
        (known,) = rows.with_source(prior.with_known_coefficients()).blend().parts
        axes = xp.broadcast_to(np.eye(count, dtype=means.dtype)[:, None, None], (count, 1, prior.size, count))

        def loading(axis: jax.Array) -> jax.Array:
            return (prior.given(widened, known, axis).mean - prior.given(widened, known, -axis).mean) / 2

        loadings = xp.where(masses > 0, map_stacked(loading, axes, rows), 0)
    shifts = means - xp.sum(masses * means, axis=0)
    scale = ratio(variance, xp.sum(masses * (variances + shifts**2), axis=0), 1)
    scale = xp.where(scale < np.inf, scale, 1)
    own = xp.maximum(variances - (loadings**2).sum(axis=0), 0)
    return _Given(safe_sqrt(scale) * shifts, safe_sqrt(scale) * loadings, scale * own)


def _shape(posterior: Any, leading: jax.Array, weights: jax.Array, sd: jax.Array) -> jax.Array:
    """The knots of the standardised total at the heaviest node."""
    rows, node = _rows_at(posterior, posterior.batch_shape, leading), _node_weights(posterior).argmax()
    if _shared_prior(posterior) is not None:
        rows = pick(rows._inputs().blend().parts[0], node.reshape(1, 1))
    knots = knots_of(rows, 513 if getattr(rows, "has_atoms", False) else 65)
    knots = ratio(knots - rows.mean[..., None], rows.sd[..., None], 0).reshape(*weights.shape, -1)
    sds = ratio(_times(abs(weights), safe_sqrt(_given(posterior, leading).variances[node])), sd, 0)
    knots = _times(sds[..., None], xp.where(weights[..., None] < 0, -knots[..., ::-1], knots))
    knots, sds = knots.reshape(len(sds), -1, knots.shape[-1]), sds.reshape(len(sds), -1)
    found = map_stacked(lambda j: shape_of_sum(knots[:, j], sds[:, j]), xp.arange(sds.shape[1]), knots)
    return found.reshape(*posterior.event_shape, -1)


def _times(weights: jax.Array, values: jax.Array) -> jax.Array:
    """A row without weight may lack moments."""
    return weights * xp.where((weights == 0) & ~xp.isfinite(values), 0, values)
