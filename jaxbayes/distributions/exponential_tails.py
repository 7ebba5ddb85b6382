"""The Laplace, logistic and exponential power distributions."""

import math
from typing import ClassVar

import jax
from jax.scipy.special import gammaln

from jaxbayes.core import xp
from jaxbayes.core.precision import ArrayLike
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions.gamma import draw_log_gamma
from jaxbayes.distributions.location_scale import Symmetric, gamma_hyperprior, shape


def _magnitude(z: jax.Array) -> jax.Array:
    """|z|, with the slope of its right half at zero, so that smooth functions of it differentiate."""
    return xp.where(z < 0, -z, z)


def _magnitude_gain(z: jax.Array, origin: jax.Array, step: jax.Array) -> jax.Array:
    """|z| - |origin|, without cancellation far from zero."""
    side, first_side = (1 - 2 * (x < 0).astype(x.dtype) for x in (z, origin))
    return side * step + (side - first_side) * origin


@uses_xp
class Laplace(Symmetric, init=False):
    """The density exp(-|z|) / 2.

    Args:
        loc, scale: the value is loc + scale * z.

    Example:
        >>> print(dist.Laplace(0, 3).variance)
        18.0
    """

    kinks = (0.0,)
    piecewise_linear: ClassVar[bool] = True

    def _log_standard(self, z: jax.Array) -> jax.Array:
        return -_magnitude(z) - math.log(2)

    def _log_ratio(self, z: jax.Array, origin: jax.Array, step: jax.Array) -> jax.Array:
        return -_magnitude_gain(z, origin, step)

    def _outline(self) -> tuple[float, float]:
        return 1.4, 1 / 3

    def _kink_weight(self, kink: float, shift: jax.Array) -> jax.Array:
        return -(shift**2)

    def _standard_cdf(self, z: jax.Array) -> jax.Array:
        tail = xp.exp(self._log_standard(z))
        return xp.where(z < 0, tail, 1 - tail)

    def _standard_quantile(self, probability: jax.Array) -> jax.Array:
        return xp.where(probability < 0.5, xp.log(2 * probability), -xp.log(2 * (1 - probability)))

    def _standard_variance(self) -> float:
        return 2.0


@uses_xp
class Logistic(Symmetric, init=False):
    """The density exp(-z) / (1 + exp(-z))².

    Args:
        loc, scale: the value is loc + scale * z.

    Example:
        >>> print(dist.Logistic().cdf(np.log(3)).round(3))
        0.75
    """

    def _log_standard(self, z: jax.Array) -> jax.Array:
        return -_magnitude(z) - 2 * xp.log1p(xp.exp(-_magnitude(z)))

    def _log_ratio(self, z: jax.Array, origin: jax.Array, step: jax.Array) -> jax.Array:
        rounding = (1 + xp.exp(-_magnitude(z))) * (1 / (1 + xp.exp(-_magnitude(origin))))
        return -_magnitude_gain(z, origin, step) - 2 * xp.log(rounding)

    def _outline(self) -> tuple[float, float]:
        return 1.55, 1 / 7

    def _standard_cdf(self, z: jax.Array) -> jax.Array:
        tail = xp.exp(-_magnitude(z))
        return xp.where(z < 0, tail, 1) / (1 + tail)

    def _standard_quantile(self, probability: jax.Array) -> jax.Array:
        return xp.log(probability / (1 - probability))

    def _standard_variance(self) -> float:
        return math.pi**2 / 3


class ExponentialPower(Symmetric):
    """The density proportional to exp(-|z| ** power). Up to a power of 2 it is a normal scale mixture.

    Args:
        power: 1 gives a Laplace, and 2 a normal.
        loc, scale: the value is loc + scale * z.

    Example:
        >>> print(dist.ExponentialPower(2).variance.round(3))
        0.5
    """

    power: jax.Array = shape(1.5, (0.25, 10.0), reciprocal=True, hyperprior=gamma_hyperprior(1.0))

    kinks = (0.0,)
    singular: ClassVar[bool] = True

    documented = "power"

    def __init__(self, power: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        self._store(power=power, loc=loc, scale=scale)

    def _raised(self, z: jax.Array) -> jax.Array:
        return xp.where(z == 0, 0, xp.exp(self.power * xp.log(xp.where(z == 0, 1, _magnitude(z)))))

    def _log_standard(self, z: jax.Array) -> jax.Array:
        return -self._raised(z)

    def _log_normaliser(self) -> jax.Array:
        return -math.log(2) - gammaln(1 + 1 / self.power)

    def _off_pole(self, z: jax.Array) -> jax.Array:
        return z

    def _log_ratio(self, z: jax.Array, origin: jax.Array, step: jax.Array) -> jax.Array:
        near = abs(step) < abs(origin) / 2
        growth = xp.expm1(self.power * xp.log1p(xp.where(near, step, 0) / xp.where(near, origin, 1)))
        return -xp.where(near, self._raised(origin) * growth, self._raised(z) - self._raised(origin))

    def _outline(self) -> tuple[jax.Array, jax.Array]:
        return xp.clip(1.4 / self.power, 0.5, 2), xp.clip(2 - self.power, 0, 1) / 3

    def _draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        first, second = jax.random.split(key)
        log_size = (draw_log_gamma(second, 1 / self.power, shape) - xp.log(self.power)) / self.power
        return jax.random.rademacher(first, shape, self.loc.dtype) * xp.exp(log_size)

    def _standard_variance(self) -> jax.Array:
        return xp.exp(gammaln(3 / self.power) - gammaln(1 / self.power))
