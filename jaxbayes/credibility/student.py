"""Student's t by Wallace's approximation: z = (8df + 1) / (8df + 3) √(df log(1 + t² / df)) is normal."""

import jax

from jaxbayes.core import xp
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions import Distribution
from jaxbayes.numerics.elementary import log1p_quotient, ratio
from jaxbayes.numerics.tails import Sides, ndtri, normal_sides


@uses_xp
class Student(Distribution):
    """A credibility estimate with its error. The scale is the estimate's `sd`, and is reported as that."""

    loc: jax.Array
    scale: jax.Array
    df: jax.Array

    documented = "df loc scale"

    @property
    def invalid(self) -> jax.Array:
        return xp.broadcast_to(xp.isnan(self.loc), self.batch_shape)

    def _mean(self) -> jax.Array:
        return self.loc

    def _variance(self) -> jax.Array:
        return self.scale**2

    def _sides(self, value: jax.Array) -> Sides:
        t, inverse_df = ratio(value - self.loc, self.scale, 0), 1 / self.df
        z = t * xp.sqrt(log1p_quotient(t**2 * inverse_df)) * (8 + inverse_df) / (8 + 3 * inverse_df)
        return normal_sides(z).pinned(self.scale == 0, self.loc - value)

    def _cdf(self, value: jax.Array) -> jax.Array:
        return self._sides(value).cdf

    def _quantile(self, probability: jax.Array) -> jax.Array:
        return self.loc + self.scale * student_score(ndtri(probability), 1 / self.df)


def student_score(z: jax.Array, inverse_df: jax.Array) -> jax.Array:
    """The t quantile from the normal one."""
    z = z * ((8 + 3 * inverse_df) / (8 + inverse_df))
    exponent = z**2 * inverse_df
    return z * xp.sqrt(ratio(xp.expm1(exponent), exponent, 1))
