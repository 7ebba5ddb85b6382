"""Patterns of effects that are learned from the strong rows: principal components, refined by EM.

Extreme deconvolution fits a mixture of normals N(0, Uₖ) to effects that are seen through noise Vᵢ. With
P = (Uₖ + Vᵢ)⁻¹, a step adds Uₖ mean(P y yᵀ P - P) Uₖ to Uₖ, where the mean is over that component's rows.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes import likelihoods
from jaxbayes.core import xp
from jaxbayes.core.loops import while_loop
from jaxbayes.core.records import on_host
from jaxbayes.core.rows import Rows
from jaxbayes.distributions.mixture_block import MixtureBlock
from jaxbayes.inference.learned.estimates import RoughEstimates
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.linear import diagonal, matmul, matvec

_TOLERANCE = 1e-6  # the gain of a step in the mean log likelihood
_MAX_STEPS = 2000


class _DeconvolutionSearch(NamedTuple):
    weights: jax.Array
    covariances: jax.Array
    value: jax.Array
    gain: jax.Array
    steps: Any


def learned_covariances(
    rows: Rows, estimates: RoughEstimates, mode: jax.Array, strong: jax.Array, count: int
) -> jax.Array:
    """A pattern from each of `count` principal components, and one from their sum. They have no derivative.

    They come from the `strong` rows, or from all rows if those are no more than the outcomes.
    """
    rows, estimates, mode = xp.stop_gradient((rows, estimates, mode))
    data = rows.columns.replace(estimate=rows.columns.estimate - mode)
    counts = xp.where(strong, rows.counts, 0)
    counts = xp.where(counts.sum() > data.event_shape[0], counts, rows.counts)
    effects, size = xp.where(estimates.known, estimates.centre - mode, 0), xp.maximum(counts.sum(), 1)
    variances, axes = xp.eigh(matmul(effects.T * counts, effects) / size)
    variances, patterns = variances[::-1][:count], cov.outer(axes.T[::-1][:count])
    unit = estimates.typical_error() ** 2
    start = xp.concatenate([unit * patterns, (variances[:, None, None] * patterns).sum(axis=0)[None]])
    if on_host((data, counts)):
        chosen = np.flatnonzero(counts) if counts.any() else slice(1)
        data, counts = jax.tree.map(lambda x: x[chosen] if len(x) > 1 else x, (data, counts))
    found = _deconvolve(Rows(data, counts, cells=count + 1), start, size)
    # EM keeps a pattern's rank, and under a singular one the signs of all outcomes would be equally sure.
    return found + unit / xp.sqrt(size) * cov.identity_like(found)


def _deconvolve(rows: Rows, start: jax.Array, size: jax.Array) -> jax.Array:
    def advance(search: _DeconvolutionSearch) -> _DeconvolutionSearch:
        total, members, scatter = rows.sum(_expectations, search.weights, search.covariances)
        change = cov.sandwich(search.covariances, ratio(scatter, members[:, None, None], 0))
        covariances, value = cov.symmetric(search.covariances + change), total / size
        return _DeconvolutionSearch(
            members / size, covariances, value, value - search.value, search.steps + 1
        )

    far = xp.full_like(start[0, 0, 0], np.inf)
    first = _DeconvolutionSearch(xp.full_like(start[:, 0, 0], 1 / len(start)), start, -far, far, np.int32(0))
    return while_loop(lambda s: (s.gain > _TOLERANCE) & (s.steps < _MAX_STEPS), advance, first).covariances


def _expectations(
    data: likelihoods.MultivariateNormal, counts: jax.Array, weights: jax.Array, covariances: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The log likelihood, and for each component its number of rows and their sum of P y yᵀ P - P."""
    update = data.update(xp.zeros_like(diagonal(covariances[:1])), covariances[:, None], definite=True)
    shares, densities = MixtureBlock(weights[:, None], ()).reweighted(update.log_density)
    members, solved = shares.weights * counts[None], matvec(update.precision, update.residual[None])
    scatter = (members[..., None, None] * (cov.outer(solved) - update.precision)).sum(axis=1)
    return (counts * densities).sum(), members.sum(axis=1), scatter
