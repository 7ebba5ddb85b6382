"""The horseshoe: a normal whose sd is half-Cauchy."""

import math
from typing import ClassVar

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions.location_scale import Symmetric
from jaxbayes.numerics.elementary import polynomial, share_derivatives
from jaxbayes.numerics.quadrature.scale_mixture import HalfCauchyScale, Mixing

_SERIES_UP_TO = 4.0
_SERIES = [(-1) ** k / ((k + 1) * math.factorial(k + 1)) for k in range(30)]


def _gauss_laguerre_fraction(nodes: int) -> tuple[list[float], list[float]]:
    """x exp(x) E₁(x) = ∫ exp(-t) / (1 + t / x) dt by a Gauss rule, as two polynomials in 1 / x."""
    roots, weights = np.polynomial.laguerre.laggauss(nodes)
    numerator = weights @ np.array([np.poly(-np.delete(roots, k)) for k in range(nodes)])
    return numerator.tolist(), np.poly(-roots).tolist()


_NUMERATOR, _DENOMINATOR = _gauss_laguerre_fraction(20)


@share_derivatives
def _log_density(z: jax.Array) -> jax.Array:
    x = z * z / 2
    near = x < _SERIES_UP_TO
    small, inverse = xp.where(near, x, 1), 1 / xp.where(near, _SERIES_UP_TO, x)
    integral = small * polynomial(_SERIES, small) - np.euler_gamma - xp.log(small)
    scaled = inverse * polynomial(_NUMERATOR, inverse) / polynomial(_DENOMINATOR, inverse)
    return xp.log(xp.where(near, integral, scaled)) + xp.where(near, x, 0) - math.log(2 * math.pi**3) / 2


@uses_xp
class Horseshoe(Symmetric, init=False):
    """The density exp(z² / 2) E₁(z² / 2) / √(2π³), with a logarithmic pole and Cauchy tails.

    Args:
        loc, scale: the value is loc + scale * z.

    Example:
        >>> np.exp(dist.Horseshoe().log_prob([0.1, 1, 10])).round(3)
        array([0.603, 0.117, 0.002])
    """

    kinks = (0.0,)
    singular: ClassVar[bool] = True
    linear_in_scale: ClassVar[bool] = True

    def mixing(self) -> Mixing:
        return HalfCauchyScale()

    def _log_standard(self, z: jax.Array) -> jax.Array:
        return _log_density(z)

    def _outline(self) -> tuple[float, float]:
        return 1.0, 1.0

    def _tail_exponent(self) -> float:
        return 2.0

    def _draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        first, second = jax.random.split(key)
        sd = jax.random.cauchy(second, shape, self.loc.dtype)
        return sd * jax.random.normal(first, shape, self.loc.dtype)

    def _standard_variance(self) -> float:
        return math.nan
