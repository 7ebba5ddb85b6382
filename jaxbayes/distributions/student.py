"""Student's t distribution, and the Cauchy."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxbayes.distributions.gamma import draw_log_gamma
from jaxbayes.distributions.location_scale import LocationScale
from jaxbayes.numerics.checks import Rule, positive
from jaxbayes.numerics.elementary import log, log1p, ratio
from jaxbayes.numerics.precision import ArrayLike
from jaxbayes.numerics.special import LOG_2PI, stirling_error
from jaxbayes.numerics.support import POSITIVE, REAL


class _PowerTailed(LocationScale, init=False):
    @property
    def _df(self) -> jax.Array:
        raise NotImplementedError

    def _log_standard(self, z: jax.Array) -> jax.Array:
        df = self._df
        peak = (df * log1p(1 / df) - 1 - LOG_2PI) / 2 + stirling_error(2 / (df + 1)) - stirling_error(2 / df)
        return peak + self._log_kernel(z)

    def _log_kernel(self, z: jax.Array) -> jax.Array:
        return -(self._df + 1) / 2 * log1p(z * z / self._df)

    def _log_ratio(self, z: jax.Array, origin: jax.Array, step: jax.Array) -> jax.Array:
        return self._log_kernel(z) - self._log_kernel(origin)

    def _sum_log_ratios(
        self, z: jax.Array, origin: jax.Array, step: jax.Array, present: jax.Array
    ) -> jax.Array:
        """Where the terms share their df, multiply many of them and take one log."""
        df, count = self._df, z.shape[0]
        if count == 1 or df.shape[0] > 1 or z.dtype != jnp.float64:
            return super()._sum_log_ratios(z, origin, step, present)
        ratios = (df + z * z) * (1 / (df + origin * origin))
        chunks = -(-count // 16)
        size = -(-count // chunks)
        ratios = jnp.pad(ratios, [(0, chunks * size - count), (0, 0), (0, 0)], constant_values=1)
        product = math.prod(jnp.split(ratios, size, axis=0))
        # The division makes XLA store the product, where it would otherwise compute it twice.
        return (df[0] + 1) / 2 * log(1 / product).sum(axis=0)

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
        self._store(df=df, loc=loc, scale=scale)

    def rules(self) -> list[Rule]:
        return [*super().rules(), positive("df", self.df)]

    @property
    def _df(self) -> jax.Array:
        return self.df


class Cauchy(_PowerTailed, init=False):
    """Student's t with one degree of freedom. It has no mean."""

    @property
    def _df(self) -> jax.Array:
        return jnp.ones((1,) * self.scale.ndim, self.scale.dtype)
