"""Student's t distribution, and the Cauchy."""

import math
from typing import ClassVar

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.precision import ArrayLike, as_array
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions.gamma import draw_log_gamma
from jaxbayes.distributions.location_scale import Symmetric, gamma_hyperprior, shape
from jaxbayes.distributions.shifts import Shifts
from jaxbayes.numerics.elementary import ratio, reciprocal
from jaxbayes.numerics.quadrature.scale_mixture import GammaPrecision, Mixing
from jaxbayes.numerics.special import LOG_2PI, stirling_error


def _log_product(factors: jax.Array) -> jax.Array:
    """The sum of the logs over the first axis, with one log for up to 16 terms."""
    chunks = -(-len(factors) // 16)
    size = -(-len(factors) // chunks)
    if missing := chunks * size - len(factors):
        factors = xp.pad(factors, [(0, missing), (0, 0), (0, 0)], constant_values=1)
    # The division makes XLA store the product, where it would otherwise compute it twice.
    return -xp.log(1 / math.prod(xp.split(factors, size))).sum(axis=0)


_traced_log_product = jax.custom_jvp(_log_product)
_traced_log_product.defjvps(lambda tangent, _, factors: xp.sum(tangent * reciprocal(factors), axis=0))
_sum_of_logs = xp.either(_log_product, _traced_log_product)


class _PowerTailed(Symmetric, init=False):
    @property
    def _df(self) -> jax.Array:
        raise NotImplementedError

    def mixing(self) -> Mixing:
        return GammaPrecision(self._df / 2)

    def _log_standard(self, z: jax.Array) -> jax.Array:
        return -(self._df + 1) / 2 * xp.log1p(z * z / self._df)

    def _sum_log_ratios(
        self, z: jax.Array, origin: jax.Array, step: jax.Array, present: jax.Array
    ) -> jax.Array:
        """Where the terms share their df, multiply many of them and take one log."""
        df = self._df
        if len(z) == 1 or len(df) > 1 or z.dtype != np.float64:
            return super()._sum_log_ratios(z, origin, step, present)
        return -(df[0] + 1) / 2 * _sum_of_logs((df + z * z) * (1 / (df + origin * origin)))

    def _outline(self) -> tuple[float, jax.Array]:
        return 1.0, 1 / self._df

    def _tail_exponent(self) -> jax.Array:
        return self._df + 1

    def _draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        first, second = jax.random.split(key)
        sd = xp.exp(-draw_log_gamma(second, self._df / 2, shape) / 2)
        return sd * jax.random.normal(first, shape, self.loc.dtype)

    def _standard_variance(self) -> jax.Array:
        return xp.where(self._df > 1, ratio(self._df, self._df - 2, np.inf), np.nan)


@uses_xp
class StudentT(_PowerTailed):
    """Student's t. `scale` multiplies the standard variable, and is not its sd.

    Args:
        df: the degrees of freedom.
        loc, scale: the value is loc + scale * z.

    Example:
        >>> print(dist.StudentT(4, scale=3).variance.round(3))
        18.0
    """

    df: jax.Array = shape(4.0, (0.5, 1000.0), reciprocal=True, hyperprior=gamma_hyperprior(0.1))

    documented = "df"

    def __init__(self, df: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        # Variances that do not differ give infinite df. That is the normal, as 1e18 is to rounding.
        df = as_array(df)
        self._store(df=xp.where(df == math.inf, 1e18, df), loc=loc, scale=scale)

    @property
    def _df(self) -> jax.Array:
        return self.df

    def _log_normaliser(self) -> jax.Array:
        errors = stirling_error(2 / xp.stack([self.df + 1, self.df]))
        return (self.df * xp.log1p(1 / self.df) - 1 - LOG_2PI) / 2 + errors[0] - errors[1]


@uses_xp
class Cauchy(_PowerTailed, init=False):
    """Student's t with one degree of freedom. It has no mean.

    Args:
        loc: the median.
        scale: its distance from each quartile.

    Example:
        >>> print(dist.Cauchy(1, 2).cdf(3).round(3))
        0.75
    """

    linear_in_scale: ClassVar[bool] = True

    @property
    def _df(self) -> jax.Array:
        return xp.ones_like(self.scale, shape=(1,) * np.ndim(self.scale))

    def _log_normaliser(self) -> float:
        return -math.log(math.pi)

    def _standard_cdf(self, z: jax.Array) -> jax.Array:
        return xp.arctan2(xp.ones_like(z), -z) / math.pi

    def as_shifts(self, sign: int) -> Shifts:
        # As a Student t, it shares that one's compiled code.
        df = xp.ones_like(self.scale, shape=(len(self.scale), *self._df.shape[1:]))
        return StudentT.unchecked(df=df, loc=self.loc, scale=self.scale).as_shifts(sign)
