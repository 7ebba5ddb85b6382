"""Tail probabilities, and the error rates that follow from them."""

import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.scipy import special

from jaxbayes.core import xp
from jaxbayes.numerics.elementary import polynomial

_MILLS_SERIES = [(-1) ** k * math.prod(range(1, 2 * k, 2)) for k in range(8)]


def _each(function: Callable[[float], float], x: Any) -> Any:
    x = np.asarray(x)
    return np.fromiter(map(function, x.ravel().tolist()), np.result_type(x, 1.0), x.size).reshape(x.shape)


def _host_ndtri(p: Any) -> Any:
    distinct, places = np.unique(p, return_inverse=True)  # most rows share their probability
    inside = (distinct > 0) & (distinct < 1)
    values = _each(statistics.NormalDist().inv_cdf, np.where(inside, distinct, 0.5))
    values = np.select([inside, distinct == 0, distinct == 1], [values, -np.inf, np.inf], np.nan)
    return values[places].reshape(np.shape(p))


# NumPy lacks these, and SciPy is no dependency.
erfc = xp.either(lambda x: _each(math.erfc, x), lax.erfc)
ndtr = xp.either(lambda z: erfc(-z * math.sqrt(0.5)) / 2, special.ndtr)
ndtri = xp.either(_host_ndtri, special.ndtri)


class Sides(NamedTuple):
    """The logs of the probabilities of lying below a value, exactly at it, and above it."""

    below: jax.Array
    at: jax.Array
    above: jax.Array

    @property
    def cdf(self) -> jax.Array:
        """The probability of lying below the value or at it."""
        return xp.exp(self.below) + xp.exp(self.at)

    def pinned(self, rows: jax.Array, offset: jax.Array) -> Sides:
        """The same, but some rows are certain to lie at this offset from the value."""
        certain = offset < 0, offset == 0, offset > 0
        return Sides(
            *(
                xp.where(rows, xp.where(c, xp.zeros_like(x), -np.inf), x)
                for c, x in zip(certain, self, strict=True)
            )
        )

    @classmethod
    def of(cls, below: jax.Array, above: jax.Array) -> Sides:
        """From the two probabilities of a distribution that has a density."""
        logs = (xp.where(p <= 0, -np.inf, xp.log(xp.where(p <= 0, 1, p))) for p in (below, 0 * below, above))
        return cls(*logs)


def _normal_tail(size: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """log Φ(-size) and log Φ(size), for a size of at least 0. Where it is far, the first omits -size² / 2."""
    far = size > (36 if size.dtype == np.float64 else 8)
    large = xp.where(far, size, 36)
    tail = erfc(xp.where(far, 0, size) * math.sqrt(0.5)) / 2
    mills = polynomial(_MILLS_SERIES, 1 / large**2) / (large * math.sqrt(2 * math.pi))
    return xp.log(xp.where(far, mills, tail)), xp.where(far, 0, xp.log1p(-tail)), far


def tail_pair(cut: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Φ(-cut) and Φ(-cut - step) in a unit that keeps the first from underflow, and the log of that unit."""
    far = cut > (36 if cut.dtype == np.float64 else 8)
    large, small = xp.where(far, cut, 36), xp.where(far, 0, cut)
    first, second = (polynomial(_MILLS_SERIES, 1 / x**2) / x for x in (large, large + step))
    return (
        xp.where(far, first, erfc(small * math.sqrt(0.5)) / 2),
        xp.where(far, second * xp.exp(-step * (large + step / 2)), erfc((small + step) * math.sqrt(0.5)) / 2),
        xp.where(far, -(large**2 + math.log(2 * math.pi)) / 2, 0),
    )


def normal_sides(z: jax.Array) -> Sides:
    """Those of a standard normal at z. Both tails are computed alike, and neither underflows."""
    small, rest, far = _normal_tail(xp.where(z < 0, -z, z))
    small = small - xp.where(far, z**2 / 2, 0)
    return Sides(xp.where(z < 0, small, rest), xp.full_like(z, -np.inf), xp.where(z < 0, rest, small))


def log_tilted_tail(z: jax.Array, rate: jax.Array) -> jax.Array:
    """The log of the integral of φ(t - z) exp(-rate t) over positive t."""
    cut = rate - z
    small, rest, far = _normal_tail(xp.where(cut < 0, -cut, cut))
    return xp.where(cut < 0, rest, small) + xp.where(far & (cut > 0), -(z**2) / 2, rate * (rate / 2 - z))


def overshoot(cut: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean and variance of the amount by which a standard normal exceeds a cut, given that it does."""
    far = cut > 4
    near = xp.where(far, 0, cut)
    hazard = xp.exp(-(near**2) / 2 - normal_sides(near).above) / math.sqrt(2 * math.pi)
    # Further out that cancels, and the tails of Laplace's continued fraction give the moments.
    large = xp.where(far, cut, 4)
    inverse, top, bottom = 1 / large**2, xp.zeros_like(cut), xp.ones_like(cut)
    for k in range(36, 1, -1):
        top, bottom = k * inverse * bottom, bottom + top
    second = large * top / bottom
    first = 1 / (large + second)
    return xp.where(far, first, hazard - near), xp.where(
        far, first * (second - first), 1 - hazard * (hazard - near)
    )


def running_mean(rates: jax.Array) -> jax.Array:
    """For each rate, the mean of all those that are no larger. NaN takes no part."""
    order = xp.argsort(rates.ravel())
    rising, places = rates.ravel()[order], xp.cumsum(xp.ones_like(order))
    means = xp.cumsum(rising) / places.astype(rates.dtype)
    # Equal rates share the mean of the last of them.
    last = xp.append(rising[1:] != rising[:-1], True)
    means = means[_cummin(xp.where(last, places - 1, rates.size)[::-1])[::-1]]
    return _unsorted(means, order).reshape(rates.shape)


def _host_unsorted(values: Any, order: Any) -> Any:
    placed = np.empty_like(values)
    placed[order] = values
    return placed


_cummin: Callable[[Any], Any] = xp.either(np.minimum.accumulate, lax.cummin)
_unsorted: Callable[[Any, Any], Any] = xp.either(
    _host_unsorted, lambda x, order: xp.zeros_like(x).at[order].set(x, unique_indices=True)
)
