"""Rows without noise, which inform a fit as rows with very little do.

That limit does not exist if the prior can shrink onto them and gain likelihood without bound. They then
take part only if the other rows rule out so narrow a prior.
"""

from typing import Any

import jax
import numpy as np

from jaxbayes import distributions, likelihoods
from jaxbayes.core import xp
from jaxbayes.core.layout import flatten
from jaxbayes.core.precision import epsilon, uncompiled
from jaxbayes.core.records import is_traced
from jaxbayes.inference.request import Request
from jaxbayes.numerics.covariance import independent
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.linear import diagonal, matmul, solve_positive
from jaxbayes.numerics.median import weighted_median

_NORMAL = (distributions.Normal, distributions.Conjugate)


def noise_floor(request: Request) -> jax.Array | None:
    """The variance for `with_noise_floor`: zero to leave the rows out, and None if there are none."""
    data = request.data
    if not isinstance(data, likelihoods.Normal | likelihoods.MultivariateNormal):
        return None
    noise = data.se if isinstance(data, likelihoods.Normal) else data.covariance
    with jax.core.eval_context():
        if not is_traced(noise) and (noise.diagonal(0, -2, -1) if data.event_shape else noise).all():
            return None
    return (_vector_floor if data.event_shape else _scalar_floor)(request)


@uncompiled
def _scalar_floor(request: Request) -> jax.Array:
    request = xp.stop_gradient(request)
    data, weights = flatten((request.data, request.weights), request.data.batch_shape)
    counts = data.usable * (xp.ones_like(data.se) if weights is None else weights)
    data, exact = data.only(counts > 0), data.exact * counts
    variance = _smallest_variance(data.estimate, data.se**2, exact, counts > exact)
    tiny, small, fixed = epsilon(variance) * variance, epsilon(variance) ** 0.5 * variance, set(request.fixed)
    if request.is_learned or fixed & {"scale", "dispersion"}:
        return tiny

    # As the spread s falls, each exact row at the prior's mean multiplies the likelihood by 1 / s.
    variances, is_normal = data.with_noise_floor(small).se ** 2, request.kind in _NORMAL
    if fixed & {"loc", "mean"} and not isinstance(request.given, distributions.Transformed):
        centres = request.given.parameters().get("loc", request.given.mean)
        residuals = data.estimate - xp.broadcast_to(centres, request.data.batch_shape).ravel()
        ties, rank = xp.sum(exact * (residuals == 0)), xp.zeros((), int)
    else:
        known = () if request.covariates is None else (request.covariates.reshape(len(counts), -1),)
        columns = xp.column_stack([*known, data.estimate])
        residuals, spanning = _residuals(columns, counts / variances), _spanning(columns, exact)
        ties = xp.where(spanning[-1], 0, exact.sum()) if is_normal else _commonest(data.estimate, exact)
        rank = 1 + spanning[:-1].sum()
    # One exact row elsewhere rules out a narrow normal. Under a Cauchy's tails it cancels only one tie.
    excess = xp.where(is_normal & (ties < exact.sum()), 0, 2 * ties - exact.sum())
    # So does each coefficient that is integrated out, and the default hyperprior.
    is_default = request.method == "bayes" and request.hyperprior.name not in (None, "flat")
    has_limit = excess <= rank * (request.method != "ml") + is_default
    spread = xp.sum(counts * residuals**2) / counts.sum()
    narrow, wide = (xp.sum(counts * (xp.log(v) + residuals**2 / v)) for v in (variances, variances + spread))
    return xp.where(has_limit, tiny, xp.where((wide < narrow) & (is_normal | (excess <= 1)), small, 0))


@uncompiled
def _vector_floor(request: Request) -> jax.Array:
    """The rows that are exact wherever any row is must vary in every direction among those outcomes."""
    data, weights = flatten(xp.stop_gradient((request.data, request.weights)), request.data.batch_shape)
    variances = diagonal(data.covariance)
    weights = data.usable * (xp.ones(len(variances), variances.dtype) if weights is None else weights)
    seen = data.observed & (weights > 0)[:, None]
    exact = seen & (variances == 0)
    floor = jax.vmap(_smallest_variance, 1)(data.estimate, variances, exact * weights[:, None], seen & ~exact)
    outcomes = exact.any(axis=0)
    spanning = _spanning(xp.where(exact, data.estimate, 0), weights * (exact == outcomes).all(axis=1))
    return xp.where(request.is_learned | (spanning == outcomes).all(), epsilon(floor) ** 0.5 * floor, 0)


def _smallest_variance(values: jax.Array, variances: jax.Array, counts: jax.Array, noisy: Any) -> jax.Array:
    """The least among the noisy rows' variances and the squared range of the exact values, or else 1."""
    width = xp.where(counts > 0, values, -np.inf).max() - xp.where(counts > 0, values, np.inf).min()
    least = xp.minimum(xp.where(noisy, variances, np.inf).min(), xp.where(width > 0, width**2, np.inf))
    return xp.where(least < np.inf, least, 1)


def _centred(columns: jax.Array, weights: jax.Array) -> jax.Array:
    """Less their weighted means, and zero in the rows without weight. A constant leaves no rounding."""
    used = (weights > 0)[:, None]
    steps = xp.where(used, columns - xp.where(used, columns, -np.inf).max(axis=0), 0)
    return steps - used * ratio(matmul(weights, steps), weights.sum(), 0)


def _spanning(columns: jax.Array, counts: jax.Array) -> jax.Array:
    """Which columns, on the rows that count, are not linear in a constant and the earlier ones."""
    centred = _centred(columns, counts)
    return independent(matmul(centred.T, centred))


def _residuals(columns: jax.Array, weights: jax.Array) -> jax.Array:
    """Those of the last column's weighted regression on a constant and the others."""
    centred = _centred(columns, weights)
    if columns.shape[1] == 1:
        return centred[:, 0]
    products = matmul(centred[:, :-1].T * weights, centred)
    return centred[:, -1] - matmul(
        centred[:, :-1], solve_positive(products[:, :-1], products[:, -1:])[0][:, 0]
    )


def _commonest(values: jax.Array, counts: jax.Array) -> jax.Array:
    """How many rows share the weighted median, which is the commonest value if any has a majority."""
    heights = values - values.min()
    return xp.sum(counts * (heights == weighted_median(heights, counts)))
