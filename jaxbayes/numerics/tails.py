"""Tail probabilities, and the error rates that follow from them."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes.numerics.elementary import log, log1p, polynomial

_MILLS_SERIES = [(-1) ** k * math.prod(range(1, 2 * k, 2)) for k in range(8)]


class Sides(NamedTuple):
    """The logs of the probabilities of lying below a value, exactly at it, and above it."""

    below: jax.Array
    at: jax.Array
    above: jax.Array

    @property
    def cdf(self) -> jax.Array:
        """The probability of lying below the value or at it."""
        return jnp.exp(self.below) + jnp.exp(self.at)

    def pinned(self, rows: jax.Array, offset: jax.Array) -> "Sides":
        """The same, but some rows are certain to lie at this offset from the value."""
        certain = offset < 0, offset == 0, offset > 0
        return Sides(
            *(jnp.where(rows, jnp.where(c, 0, -jnp.inf), x) for c, x in zip(certain, self, strict=True))
        )

    @classmethod
    def of(cls, below: jax.Array, above: jax.Array) -> "Sides":
        """From the two probabilities of a distribution that has a density."""
        logs = (jnp.where(p <= 0, -jnp.inf, log(jnp.where(p <= 0, 1, p))) for p in (below, 0 * below, above))
        return cls(*logs)


def _normal_tail(size: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """log Φ(-size) and log Φ(size), for a size of at least 0. Where it is far, the first omits -size² / 2."""
    far = size > (36 if size.dtype == jnp.float64 else 8)
    large = jnp.where(far, size, 36)
    tail = lax.erfc(jnp.where(far, 0, size) * math.sqrt(0.5)) / 2
    mills = polynomial(_MILLS_SERIES, 1 / large**2) / (large * math.sqrt(2 * math.pi))
    return log(jnp.where(far, mills, tail)), jnp.where(far, 0, log1p(-tail)), far


def normal_sides(z: jax.Array) -> Sides:
    """Those of a standard normal at z. Both tails are computed alike, and neither underflows."""
    small, rest, far = _normal_tail(jnp.where(z < 0, -z, z))
    small -= jnp.where(far, z**2 / 2, 0)
    return Sides(jnp.where(z < 0, small, rest), jnp.full_like(z, -jnp.inf), jnp.where(z < 0, rest, small))


def log_tilted_tail(z: jax.Array, rate: jax.Array) -> jax.Array:
    """The log of the integral of φ(t - z) exp(-rate t) over positive t."""
    cut = rate - z
    small, rest, far = _normal_tail(jnp.where(cut < 0, -cut, cut))
    return jnp.where(cut < 0, rest, small) + jnp.where(far & (cut > 0), -(z**2) / 2, rate * (rate / 2 - z))


def overshoot(cut: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean and variance of the amount by which a standard normal exceeds a cut, given that it does."""
    far = cut > 4
    near = jnp.where(far, 0, cut)
    hazard = jnp.exp(-(near**2) / 2 - normal_sides(near).above) / math.sqrt(2 * math.pi)
    # Further out that cancels, and the tails of Laplace's continued fraction give the moments.
    large, second = jnp.where(far, cut, 4), jnp.zeros_like(cut)
    for k in range(36, 1, -1):
        second = k / (large + second)
    first = 1 / (large + second)
    return jnp.where(far, first, hazard - near), jnp.where(
        far, first * (second - first), 1 - hazard * (hazard - near)
    )


def log_sum(logs: jax.Array) -> jax.Array:
    """The log of the sum of exponentials over the first axis. If all are zero, its gradient is too."""
    peak = lax.stop_gradient(logs.max(axis=0))
    empty = peak == -jnp.inf
    return peak + log(jnp.where(empty, 1, jnp.exp(logs - jnp.where(empty, 0, peak)).sum(axis=0)))


def running_mean(rates: jax.Array) -> jax.Array:
    """For each rate, the mean of all those that are no larger. NaN takes no part."""
    order = jnp.argsort(rates.ravel())
    rising = rates.ravel()[order]
    means = jnp.cumsum(rising) / jnp.arange(1, rates.size + 1, dtype=rates.dtype)
    # Equal rates share the mean of the last of them.
    last = jnp.append(rising[1:] != rising[:-1], True)
    means = means[lax.cummin(jnp.where(last, jnp.arange(rates.size), rates.size), reverse=True)]
    return jnp.zeros_like(means).at[order].set(means, unique_indices=True).reshape(rates.shape)
