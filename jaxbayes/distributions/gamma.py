"""The gamma and inverse gamma distributions."""

from typing import ClassVar

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.precision import ArrayLike, cached
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions.base import Names, positive_arguments
from jaxbayes.distributions.centred import Centred, StandardForm
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.special import log_gamma_peak
from jaxbayes.numerics.support import POSITIVE
from jaxbayes.numerics.unimodal import Unimodal


def log_gamma_density(shape: jax.Array, sign: int) -> Unimodal:
    """The density of sign * log(x), for a gamma variable x with mean one."""

    def log_kernel(z: jax.Array) -> jax.Array:
        t = z if sign > 0 else -z
        return shape * (t - xp.expm1(t))

    def slope(z: jax.Array) -> jax.Array:
        return -sign * shape * xp.expm1(sign * z)

    return Unimodal(
        log_kernel, log_gamma_peak(shape), xp.rsqrt(shape), sign * xp.log1p(1 / shape), slope=slope
    )


def _standard_form(width: jax.Array, sign: int) -> StandardForm:
    return StandardForm(lambda width, _: log_gamma_density(width**-2, sign), width, 0.0)


def draw_log_gamma(key: jax.Array, shape: jax.Array, size: tuple[int, ...]) -> jax.Array:
    """Logs of gamma variables with mean one. The variables themselves underflow at small shapes."""
    return jax.random.loggamma(key, shape, size, shape.dtype) - xp.log(shape)


def log_power_limit(exponent: jax.Array, factor: jax.Array) -> jax.Array:
    """The limit of log(factor * x ** exponent) as x falls to zero."""
    return xp.where(exponent == 0, xp.log(factor), xp.where(exponent < 0, np.inf, -np.inf))


@uses_xp
class Gamma(Centred):
    """The conjugate prior of a Poisson rate. Its centre is the mean and its dispersion 1 / rate.

    Args:
        shape, rate: the count and the exposure that the prior is worth.

    Example:
        >>> print(dist.Gamma(shape=6, rate=2).mean)
        3.0
    """

    parameter_ranges: ClassVar = {"shape": POSITIVE, "rate": POSITIVE}
    dispersion_names: ClassVar[Names] = ("dispersion", "rate")
    support = POSITIVE
    documented = "rate shape"

    def __init__(self, shape: ArrayLike, rate: ArrayLike) -> None:
        a, b = positive_arguments(shape=shape, rate=rate)
        self._store(centre=a / b, dispersion=1 / b)

    @cached
    def shape(self) -> jax.Array:
        """The shape: infinite for a point mass."""
        return ratio(self.centre, self.dispersion, np.inf)

    @cached
    def rate(self) -> jax.Array:
        """The rate: infinite for a point mass."""
        return ratio(1, self.dispersion, np.inf)

    def _unimodal(self) -> Unimodal:
        return log_gamma_density(self.centre / self.dispersion, 1)

    def _standard_form(self) -> StandardForm:
        return _standard_form(xp.sqrt(self.dispersion / self.centre), 1)

    def _log_prob_at_ends(self, value: jax.Array) -> jax.Array:
        return log_power_limit(self.centre / self.dispersion - 1, 1 / self.dispersion)

    def _draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return self._from_line(draw_log_gamma(key, self.shape, shape))

    def _variance(self) -> jax.Array:
        return self.centre * self.dispersion


@uses_xp
class InverseGamma(Centred):
    """The conjugate prior of a variance, or of the mean of gamma data.

    Its centre is scale / shape, which is 1 / E[1 / x], and its dispersion is 1 / shape. In
    limma's terms the centre is the prior variance, and the prior df is twice the shape.

    Args:
        shape, scale: the shape and the rate of the reciprocal, which is gamma.

    Example:
        >>> print(dist.InverseGamma(shape=4, scale=6).mean.round(3))
        2.0
    """

    parameter_ranges: ClassVar = {"shape": POSITIVE, "scale": POSITIVE}
    centre_names: ClassVar[Names] = ("centre",)
    dispersion_names: ClassVar[Names] = ("dispersion", "shape", "df")
    extra_weight: ClassVar[int] = 1
    support = POSITIVE
    documented = "df scale shape"

    def __init__(self, shape: ArrayLike, scale: ArrayLike) -> None:
        a, b = positive_arguments(shape=shape, scale=scale)
        self._store(centre=b / a, dispersion=1 / a)

    @cached
    def shape(self) -> jax.Array:
        """The shape: infinite for a point mass."""
        return ratio(1, self.dispersion, np.inf)

    @cached
    def scale(self) -> jax.Array:
        """The scale: infinite for a point mass."""
        return ratio(self.centre, self.dispersion, np.inf)

    @cached
    def df(self) -> jax.Array:
        """The degrees of freedom, as a scaled inverse chi-squared."""
        return 2 * self.shape

    def _unimodal(self) -> Unimodal:
        return log_gamma_density(1 / self.dispersion, -1)

    def _standard_form(self) -> StandardForm:
        return _standard_form(xp.sqrt(self.dispersion), -1)

    def _draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return self._from_line(-draw_log_gamma(key, self.shape, shape))

    def _variance(self) -> jax.Array:
        return ratio(self._mean() ** 2 * self.dispersion, 1 - 2 * self.dispersion, np.inf)
