"""A standard normal variable on the interval centre ± reach. It is accurate far in a tail, and at reach 0."""

import math
from typing import Any

import jax

from jaxbayes.core import xp
from jaxbayes.numerics.special import LOG_2PI
from jaxbayes.numerics.tails import overshoot, tail_pair

_NARROW, _TERMS = 0.25, 13


def log_mean_density(centre: jax.Array, reach: jax.Array) -> jax.Array:
    """log((Φ(centre + reach) - Φ(centre - reach)) / (2 reach))."""
    size, narrow, wide = _split(centre, reach)
    (series,), (near, far, log_unit) = _series(size, reach, narrow, 1), tail_pair(size - wide, 2 * wide)
    log_unit = xp.where(narrow, -(size**2 + LOG_2PI) / 2, log_unit)
    return log_unit + xp.log(xp.where(narrow, series, (near - far) / (2 * wide)))


def moments(centre: jax.Array, reach: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean less the centre, and the variance."""
    size, narrow, wide = _split(centre, reach)
    total, first, second = _series(size, reach, narrow, 3)
    # The tail beyond the near end is a mixture of the interval and the tail beyond the far end.
    tails = tail_pair(size - wide, 2 * wide)
    odds = tails[1] / (tails[0] - tails[1])
    (near, far), (near_variance, far_variance) = overshoot(xp.stack([size - wide, size + wide]))
    apart = far + 2 * wide - near
    mean = xp.where(narrow, reach * first / total, near - odds * apart - wide)
    variance = xp.where(
        narrow,
        reach**2 * (second / total - (first / total) ** 2),
        near_variance + odds * (near_variance - far_variance - (1 + odds) * apart**2),
    )
    return xp.where(centre < 0, -mean, mean), variance


def _split(centre: jax.Array, reach: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """|centre|, whether a difference of tails would cancel, and a reach for which it does not."""
    size = xp.where(centre < 0, -centre, centre)
    narrow = reach * (1 + size) < _NARROW
    return size, narrow, xp.where(narrow, 1, reach)


def _series(size: jax.Array, reach: jax.Array, narrow: jax.Array, count: int) -> list[jax.Array]:
    """The means of tᵏ φ(size + reach t) / φ(size) over t from -1 to 1, by Hermite polynomials."""
    reach = xp.where(narrow, reach, 0)
    slope, bend = -size * reach, reach**2
    terms: list[Any] = [xp.ones_like(slope), slope]
    for n in range(1, _TERMS - 1):
        terms.append(slope * terms[n] - n * bend * terms[n - 1])
    return [
        sum(terms[n] * (1 / (math.factorial(n) * (n + k + 1))) for n in range(k % 2, _TERMS, 2))  # type: ignore[misc]
        for k in range(count)
    ]
