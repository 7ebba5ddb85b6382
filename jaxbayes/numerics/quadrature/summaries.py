"""Moments, tail probabilities and quantiles from the sums that the rules give."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import logit, ndtri

from jaxbayes.numerics.precision import epsilon
from jaxbayes.numerics.programs import jit
from jaxbayes.numerics.quadrature.driver import FastRule, Integrals, integrate
from jaxbayes.numerics.quadrature.integrand import Factor, Integrand
from jaxbayes.numerics.roots import find_root, with_slope
from jaxbayes.numerics.support import REAL, Support


class Moments(NamedTuple):
    """The integral of a product of factors, and its moments once normalised; one entry per row."""

    log_integral: jax.Array
    mean: jax.Array
    variance: jax.Array
    error: jax.Array
    """The estimated relative error of the integral or of the variance, whichever is larger."""


def tolerance(like: jax.Array) -> float:
    """The largest estimated error that counts as accurate."""
    return 1e-8 if like.dtype == jnp.float64 else 1e-4


def moments(
    factors: tuple[Factor, ...], support: Support, order: int, fast_rule: FastRule | None = None
) -> Moments:
    """The integral, with the mean and variance if `order` is 2: NaN or inf where they do not exist."""
    integrand = Integrand(factors, None, order, support)
    return _moments(integrand, integrate(integrand, fast_rule))


@jit
def _moments(integrand: Integrand, sums: Integrals) -> Moments:
    support, order = integrand.support, integrand.order
    origin = integrand.moving(sums.origin)
    mass, *powers = jnp.split(sums.values, order + 1, axis=0)
    log_integral = (
        integrand.total(lambda f: f.log_normaliser()) + sums.log_reference + jnp.log(mass * sums.unit)
    )
    if not order:
        nothing = jnp.full_like(mass, jnp.nan)
        return Moments(*(x[0] for x in (log_integral, nothing, nothing, sums.mass_error)))

    existing = sums.existing_moments
    first, second = powers

    def log_marginal(tilt: jax.Array) -> jax.Array:
        """Of the integrand times exp(tilt * deviation), to second order in the tilt."""
        return jnp.log(mass + tilt * (first + tilt * second / 2)).sum()

    # Unlike a shift of the prior, a tilt about the mode neither cancels nor meets a kink.
    shift, spread = with_slope(jax.grad(log_marginal))(jnp.zeros_like(mass))
    centre, slope = with_slope(support.from_line)(origin)
    cancellation = jnp.where(existing > 1, 1 + shift**2 / abs(spread), 1)
    error = lax.stop_gradient(
        jnp.maximum(sums.mass_error, (sums.moment_error + epsilon(mass)) * cancellation)
    )
    # A tail that never became negligible would leave an artefact of where it was cut off.
    mean = jnp.where((existing > 0) & (sums.moment_error < 1e-3), centre + slope * sums.unit * shift, jnp.nan)
    variance = jnp.where(sums.moment_error < 1e-3, (slope * sums.unit) ** 2 * spread, jnp.nan)
    variance = jnp.where(existing > 1, variance, jnp.where(existing > 0, jnp.inf, jnp.nan))
    return Moments(*(x[0] for x in (log_integral, mean, variance, error)))


def cdf(factors: tuple[Factor, ...], point: jax.Array) -> jax.Array:
    """The share of each row's integral that lies below a point on the line."""
    return shares(factors, point)[0]


def shares(factors: tuple[Factor, ...], point: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The shares below and above a point, each to full precision."""
    finite = jnp.isfinite(point)
    below, above, _ = _split(factors, jnp.where(finite, point, 0))
    end = jnp.where(jnp.isnan(point), point, point > 0)
    return jnp.where(finite, below / (below + above), end), jnp.where(
        finite, above / (below + above), 1 - end
    )


def quantile(factors: tuple[Factor, ...], probability: jax.Array) -> jax.Array:
    """The inverse of `cdf`."""
    centre, width = (x[0] for x in lax.stop_gradient(Integrand(factors, probability[None], 0, REAL)).centre())

    def mismatch(point: jax.Array) -> tuple[jax.Array, jax.Array]:
        below, above, density = _split(factors, point)
        return jnp.log(below / above) - logit(probability), density / below + density / above

    return find_root(mismatch, centre + width * ndtri(lax.stop_gradient(probability)), width, order=2.5)


def _split(factors: tuple[Factor, ...], point: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The mass below a point, the mass above it, and the density there, on a common scale."""
    integrand = Integrand(factors, point[None], 0, REAL)
    sums = integrate(integrand)
    offset = point[None] - sums.origin
    density = (
        jnp.exp(integrand.total(lambda f: f.log_ratio(sums.origin, offset, jnp.zeros_like(offset))))
        / sums.unit
    )
    below, above = jnp.where(sums.mass_error < 1e3 * tolerance(point), sums.values, jnp.nan)
    return below, above, density[0]
