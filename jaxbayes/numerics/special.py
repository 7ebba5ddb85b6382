"""Log-gamma expressions in forms that do not cancel.

Differences of `gammaln` lose seven digits at counts of 1e9, and cannot reach the limit of no
dispersion. Here Stirling's formula is taken out and cancelled by hand, as in Loader's (2000)
saddle-point form of the binomial, so that only small terms are left to add.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxbayes.core import xp
from jaxbayes.core.kernels import kernel, light_blocks
from jaxbayes.numerics.elementary import log1p_remainder, polynomial, reciprocal, share_derivatives

LOG_2PI = math.log(2 * math.pi)
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156, -3617 / 122400)


@share_derivatives
def stirling_error(inverse: jax.Array) -> jax.Array:
    """log Γ(x) - (x - ½) log x + x - ½ log 2π, as a function of 1 / x. It is smooth at zero."""
    shift = 9 if inverse.dtype == jnp.float64 else 3
    small = inverse > 1 / shift
    # Below the series' range, Γ(x) = Γ(x + shift) / (x (x + 1) ... (x + shift - 1)).
    safe = xp.where(small, inverse, 1)
    x = reciprocal(safe)
    step = reciprocal(x + shift)
    product = math.prod(((x + k) * step for k in range(2, shift)), start=(x + 1) * step)
    recurrence = (x + 0.5) * xp.log(1 + shift * safe) - xp.log(product) - shift
    argument = xp.where(small, step, inverse)
    return argument * polynomial(_STIRLING, argument * argument) + xp.where(small, recurrence, 0)


@kernel
def log_gamma_moments(inverse_shape: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean and variance of the log of a gamma variable with mean one.

    They are digamma(shape) - log(shape) and trigamma(shape).
    """

    def mean(h: jax.Array) -> jax.Array:
        return -h / 2 - h * h * jax.jvp(stirling_error, (h,), (jnp.ones_like(h),))[1]

    value, slope = jax.jvp(mean, (inverse_shape,), (jnp.ones_like(inverse_shape),))
    return value, inverse_shape - inverse_shape**2 * slope


@kernel
def log_poisson(count: jax.Array, mean: jax.Array) -> jax.Array:
    """The log Poisson probability, for any real count >= 0."""
    inverse = reciprocal(count + 1)
    quotient = mean * inverse
    excess = (mean - count - 1) * inverse
    remainder = log1p_remainder(excess, jnp.where(mean == 0, 1, quotient))
    value = (
        (xp.log(inverse) - LOG_2PI) / 2
        - stirling_error(inverse)
        - excess * (1 + count * (excess * remainder))
    )
    return jnp.where(mean == 0, jnp.where(count > 0, -jnp.inf, -mean), value)


@functools.partial(kernel, blocks=light_blocks)
def log_negative_binomial(count: jax.Array, mean: jax.Array, inverse_shape: jax.Array) -> jax.Array:
    """The log probability of a Poisson count whose mean is gamma with the given mean and shape.

    It is smooth at `inverse_shape` = 0, the Poisson. The terms are Bayes' rule at the posterior
    mean: log likelihood, plus log prior, minus log posterior.
    """
    narrowing = 1 + inverse_shape * count
    peaks = (
        stirling_error(inverse_shape * reciprocal(narrowing))
        - stirling_error(inverse_shape)
        - xp.log(narrowing) / 2
    )
    return _best_compromise(count, mean, inverse_shape) + peaks


def _compromise(
    count: jax.Array, mean: jax.Array, inverse_shape: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The damped residual, the posterior mean over the prior's, and the prior's deviance per unit."""
    damping = reciprocal(1 + inverse_shape * mean)
    residual, growth = (count - mean) * damping, (1 + inverse_shape * count) * damping
    return residual, growth, residual * residual * log1p_remainder(inverse_shape * residual, growth)


@jax.custom_jvp
def _best_compromise(count: jax.Array, mean: jax.Array, inverse_shape: jax.Array) -> jax.Array:
    """The maximum, over the Poisson's mean, of its log likelihood less the prior's deviance."""
    _, growth, deviance = _compromise(count, mean, inverse_shape)
    return log_poisson(count, mean * growth) - inverse_shape * deviance


@functools.partial(_best_compromise.defjvp, symbolic_zeros=True)
def _envelope(primals: tuple[jax.Array, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
    """At a maximum the maximiser's own movement does not count, which leaves very short derivatives."""
    count, mean, _ = primals
    residual, growth, deviance = _compromise(*primals)
    slopes: tuple[Callable[[], jax.Array], ...] = (
        lambda: jax.jvp(lambda y: log_poisson(y, mean * growth), (count,), (jnp.ones_like(count),))[1],
        lambda: jnp.where(mean == 0, -1, residual * reciprocal(jnp.where(mean == 0, 1, mean))),
        lambda: deviance,
    )
    moving = [
        (slope, t) for slope, t in zip(slopes, tangents, strict=True) if not isinstance(t, SymbolicZero)
    ]
    return _best_compromise(*primals), sum(slope() * t for slope, t in moving)  # type: ignore[return-value]


def gamma_poisson(exposure: jax.Array, mean: jax.Array, dispersion: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean and inverse shape of a count whose rate is gamma, with rate parameter 1 / dispersion."""
    return exposure * mean, dispersion * reciprocal(xp.where(mean == 0, 1, mean))


def log_gamma_poisson(
    count: jax.Array, exposure: jax.Array, mean: jax.Array, dispersion: jax.Array
) -> jax.Array:
    """The log probability of a count under `gamma_poisson`.

    A Dirichlet-multinomial probability is the product of these over its cells, divided by the one
    for their total, whose mean is one. Any common exposure will do; the total itself cancels least.
    """
    return log_negative_binomial(count, *gamma_poisson(exposure, mean, dispersion))


@kernel
def log_beta_binomial(
    successes: jax.Array, failures: jax.Array, shares: tuple[jax.Array, jax.Array], dispersion: jax.Array
) -> jax.Array:
    """The log beta-binomial probability. `shares` are the mean and its complement."""
    trials = successes + failures
    counts = jnp.stack(jnp.broadcast_arrays(successes, failures, trials))
    means = jnp.stack(jnp.broadcast_arrays(*shares, jnp.ones_like(shares[0])))
    # A loop, so that the three factors compile as one.
    factors = jax.lax.map(
        lambda pair: log_gamma_poisson(pair[0], trials, pair[1], dispersion), (counts, means)
    )
    return factors[0] + factors[1] - factors[2]


def log_gamma_peak(shape: jax.Array) -> jax.Array:
    """The log density of the log of a gamma variable, at its mode."""
    return (xp.log(shape) - LOG_2PI) / 2 - stirling_error(1 / shape)
