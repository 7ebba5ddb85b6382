"""Linear Bayes for exponential response models (X9), which is an approximation."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import loops, xp
from jaxbayes.core.blocks import block_size, map_blocks
from jaxbayes.core.precision import ArrayLike, as_array, public
from jaxbayes.core.programs import jit_on_device, static_in
from jaxbayes.core.records import on_host
from jaxbayes.core.rules import Rule, amount, enforce, finite, measurement
from jaxbayes.core.status import Status, flag
from jaxbayes.credibility.boundary import require_broadcast
from jaxbayes.distributions import MultivariateNormal
from jaxbayes.families import ExponentialFamily
from jaxbayes.inference.predictor import nan_if_invalid
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.elementary import ratio, safe_sqrt
from jaxbayes.numerics.linear import diagonal, matmul, matvec, restrict, solve_positive
from jaxbayes.numerics.support import REAL

MAX_RESPONSES = 5000
MAX_PREDICTOR_SD = 4.0
_TERMS = 200
_STEP, _REACH = 1 / 16, 20.0


class ResponseEstimate(NamedTuple):
    """The best affine estimate of the coefficients, and its error matrix over data sets.

    Attributes:
        estimate: with the coefficients on the last axis.
        mse: with them on the last two.

    Example:
        >>> prior = dist.MultivariateNormal([0], [[1]])
        >>> credibility.response_estimate(families.normal, [2, 4, 6], [[1]] * 3, prior).mse.round(3)
        array([[0.25]])
    """

    estimate: jax.Array
    mse: jax.Array


def response_estimate(
    family: ExponentialFamily,
    total: ArrayLike,
    design: ArrayLike,
    prior: MultivariateNormal,
    weight: ArrayLike = 1.0,
) -> ResponseEstimate:
    """The best affine estimate of β, where row i of the design times β is the natural parameter of total i.

    This is b + B S⁻¹ (y - E[μ]). It is the posterior mean for normal responses only. For any other
    family it is inconsistent: its error does not vanish as the data grow.

    Args:
        family: a scalar family whose natural parameter can be any real number.
        total: shape (..., responses). Leading axes are data sets, and NaN is an absent response.
        design: shape (responses, coefficients).
        prior: of the coefficients.
        weight: how many observations each total sums, such as its exposure or trials.

    Example:
        >>> prior = dist.MultivariateNormal([0], [[1]])
        >>> credibility.response_estimate(families.normal, [2, 4, 6], [[1]] * 3, prior).estimate.round(3)
        array([3.])
    """
    total, design, weight = as_array(total), as_array(design), as_array(weight)
    if not isinstance(family, ExponentialFamily):
        raise TypeError(f"family must be an ExponentialFamily, such as families.poisson, but got {family!r}")
    if family.event_ndim or family.domain != REAL:
        raise ValueError("the family must be scalar, with a natural parameter that can be any real number")
    if not isinstance(prior, MultivariateNormal) or prior.batch_shape:
        raise TypeError("prior must be one MultivariateNormal; use jax.vmap for several")
    shape = np.shape(total)[-1:] + prior.event_shape
    if np.shape(design) != shape or len(shape) != 2:
        raise ValueError(
            f"design must have shape (responses, coefficients) = {shape}, but has {np.shape(design)}"
        )
    if shape[0] > MAX_RESPONSES:
        raise ValueError(
            f"there can be {MAX_RESPONSES:,} responses at most, not {shape[0]:,}; sum equal rows first"
        )
    require_broadcast("weight", np.shape(weight), np.shape(total))
    enforce(*_rules(total, design, weight))
    result, spread = public(functools.partial(_estimate, family=family))(total, design, prior, weight)
    enforce(_too_wide(spread))
    return result


def _rules(total: ArrayLike, design: ArrayLike, weight: ArrayLike) -> list[Rule]:
    return [measurement("total", total), amount("weight", weight), finite("design", design)]


def _too_wide(spread: jax.Array) -> Rule:
    limit = MAX_PREDICTOR_SD
    return Rule("the prior sd of design times β", f"be at most {limit:g}", spread, spread > limit)


@static_in(jit_on_device, "family")
def _estimate(
    total: jax.Array,
    design: jax.Array,
    prior: MultivariateNormal,
    weight: jax.Array,
    family: ExponentialFamily,
) -> tuple[ResponseEstimate, jax.Array]:
    cross = matmul(design, prior.covariance)
    joint = matmul(cross, design.T)
    centre, spread = matmul(design, prior.loc), safe_sqrt(xp.maximum(diagonal(joint), 0))
    nodes, masses, hermite = (x.astype(design.dtype) for x in _hermite_rule())
    eta = centre[:, None] + spread[:, None] * nodes
    means, within = family.mean(eta), matmul(family.variance(eta), masses)
    mean = matmul(means, masses)

    # Mehler's formula gives the covariance of two functions of correlated normals from their
    # Hermite coefficients, which avoids a double integral for each pair of responses.
    coefficients = matmul(means - mean[:, None], hermite.T)
    highest_first = xp.flip(coefficients.T, axis=0)

    def series(rows: tuple[jax.Array, jax.Array]) -> jax.Array:
        correlation, own = rows

        def add_term(k: Any, rest: jax.Array) -> jax.Array:
            return correlation * (own[:, k, None] * highest_first[k] + rest)

        return loops.fori_loop(_TERMS, add_term, xp.zeros_like(correlation))

    count, pairs = len(joint), (ratio(joint, cov.outer(spread), 0), highest_first.T)
    between = map_blocks(series, pairs, count, block_size(count, count, host=on_host(joint)))
    slope = within[:, None] * cross  # Cov(μ, β), by Stein's lemma

    total, weight = xp.broadcast_arrays(total, weight)
    *of_rows, of_design = _rules(total, design, weight)
    invalid = (of_rows[0].broken | of_rows[1].broken | _too_wide(spread).broken).any(axis=-1)
    invalid = invalid | of_design.broken.any() | prior.invalid
    seen = xp.isfinite(total) & (weight > 0)
    total, weight = xp.where(seen, total, 0), xp.where(seen, weight, 1)
    system = restrict(between + cov.diagonal_matrix(within / weight), seen)
    gain = solve_positive(system, xp.where(seen[..., None], slope, 0))[0].mT
    estimate = prior.loc + matvec(gain, total / weight - mean)
    mse = cov.symmetric(prior.covariance - matmul(gain, slope))
    return ResponseEstimate(*nan_if_invalid(flag(invalid, Status.INVALID), (estimate, mse))), spread


@functools.cache
def _hermite_rule() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A standard normal's nodes and masses, and the masses times Hermite polynomials 1, 2 and so on."""
    nodes = np.arange(-_REACH, _REACH + _STEP / 2, _STEP)
    masses = _STEP * np.exp(-(nodes**2) / 2) / np.sqrt(2 * np.pi)
    rows = [masses, masses * nodes]
    for k in range(1, _TERMS):
        rows.append((nodes * rows[k] - np.sqrt(k) * rows[k - 1]) / np.sqrt(k + 1))
    return nodes, masses, np.array(rows[1:])
