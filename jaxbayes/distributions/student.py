"""Student's t distribution, and the Cauchy."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxbayes.core.layout import array_library
from jaxbayes.core.precision import ArrayLike, as_array
from jaxbayes.core.rules import Rule, positive
from jaxbayes.distributions.gamma import draw_log_gamma
from jaxbayes.distributions.location_scale import LocationScale
from jaxbayes.distributions.shifts import Shifts
from jaxbayes.numerics.elementary import log, log1p, ratio, reciprocal
from jaxbayes.numerics.special import LOG_2PI, stirling_error
from jaxbayes.numerics.support import POSITIVE, REAL


@jax.custom_jvp
def _log_product(factors: jax.Array) -> jax.Array:
    """The sum of the logs over the first axis, with one log for up to 16 terms."""
    chunks = -(-len(factors) // 16)
    size = -(-len(factors) // chunks)
    factors = jnp.pad(factors, [(0, chunks * size - len(factors)), (0, 0), (0, 0)], constant_values=1)
    # The division makes XLA store the product, where it would otherwise compute it twice.
    return -log(1 / math.prod(jnp.split(factors, size))).sum(axis=0)


_log_product.defjvps(lambda tangent, _, factors: jnp.sum(tangent * reciprocal(factors), axis=0))


class _PowerTailed(LocationScale, init=False):
    @property
    def _df(self) -> jax.Array:
        raise NotImplementedError

    def _log_standard(self, z: jax.Array) -> jax.Array:
        return -(self._df + 1) / 2 * log1p(z * z / self._df)

    def _sum_log_ratios(
        self, z: jax.Array, origin: jax.Array, step: jax.Array, present: jax.Array
    ) -> jax.Array:
        """Where the terms share their df, multiply many of them and take one log."""
        df = self._df
        if len(z) == 1 or len(df) > 1 or z.dtype != jnp.float64:
            return super()._sum_log_ratios(z, origin, step, present)
        return -(df[0] + 1) / 2 * _log_product((df + z * z) * (1 / (df + origin * origin)))

    def _outline(self) -> tuple[float, jax.Array]:
        return 1.0, 1 / self._df

    def _tail_exponent(self) -> jax.Array:
        return self._df + 1

    def _draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        first, second = jax.random.split(key)
        return jax.random.normal(first, shape, self.loc.dtype) * jnp.exp(
            -draw_log_gamma(second, self._df / 2, shape) / 2
        )

    def _standard_variance(self) -> Any:
        return jnp.where(self._df > 1, ratio(self._df, self._df - 2, jnp.inf), jnp.nan)


class StudentT(_PowerTailed):
    """Student's t. `scale` multiplies the standard variable, and is not its sd."""

    df: jax.Array

    parameter_ranges: ClassVar = {"df": POSITIVE, "loc": REAL, "scale": POSITIVE}

    def __init__(self, df: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        # Infinite df, as from variances that do not differ, is the normal; so is this, to rounding.
        df = as_array(df)
        self._store(df=array_library(df).where(df == math.inf, 1e18, df), loc=loc, scale=scale)

    def rules(self) -> list[Rule]:
        return [*super().rules(), positive("df", self.df)]

    @property
    def _df(self) -> jax.Array:
        return self.df

    def _log_normaliser(self) -> jax.Array:
        errors = stirling_error(2 / jnp.stack([self.df + 1, self.df]))
        return (self.df * log1p(1 / self.df) - 1 - LOG_2PI) / 2 + errors[0] - errors[1]


class Cauchy(_PowerTailed, init=False):
    """Student's t with one degree of freedom. It has no mean."""

    @property
    def _df(self) -> jax.Array:
        return jnp.ones((1,) * self.scale.ndim, self.scale.dtype)

    def _log_normaliser(self) -> float:
        return -math.log(math.pi)

    def as_shifts(self, sign: int) -> Shifts:
        # As a Student t, it shares that one's compiled code.
        df = jnp.ones((len(self.scale), *self._df.shape[1:]), self.scale.dtype)
        return StudentT.unchecked(df=df, loc=self.loc, scale=self.scale).as_shifts(sign)
