"""The conjugate prior of a normal vector whose covariance is unknown too (X10)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import multigammaln

from jaxbayes.core.layout import per_event
from jaxbayes.core.precision import ArrayLike, as_array, public
from jaxbayes.core.records import events
from jaxbayes.core.rules import Rule, finite, positive
from jaxbayes.core.summaries import row_method, row_property
from jaxbayes.distributions.base import Distribution, key_and_shape
from jaxbayes.distributions.multivariate_normal import (
    MultivariateNormal,
    covariance_rules,
    log_normal_vector,
    require_square,
)
from jaxbayes.distributions.student import StudentT
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.linear import determinant_sign, diagonal, matvec, solve_positive
from jaxbayes.numerics.special import LOG_2PI, log_gamma_peak


class NormalWishart(Distribution):
    """Σ ~ inverse-Wishart(df, scale), and μ given Σ ~ N(loc, Σ / weight).

    As a distribution it is that of μ, a multivariate t. The `joint` methods cover (μ, Σ).

    Args:
        loc: the mean of μ.
        weight: how many observations that mean is worth.
        df: the degrees of freedom of Σ.
        scale: the scale matrix of Σ.

    Example:
        >>> dist.NormalWishart([0, 0], weight=2, df=5, scale=[[8, 0], [0, 4]]).variance
        array([2., 1.])
    """

    loc: jax.Array = events(1)
    weight: jax.Array
    df: jax.Array
    scale: jax.Array = events(2)

    documented = "covariance df joint_log_prob joint_sample loc noise_covariance scale second_moment weight"

    def __init__(self, loc: ArrayLike, weight: ArrayLike, df: ArrayLike, scale: ArrayLike) -> None:
        require_square(loc, scale)
        self._store(loc=loc, weight=weight, df=df, scale=scale)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.loc.shape[-1:]

    def rules(self) -> list[Rule]:
        least, sign = self.event_shape[0] - 1, determinant_sign(self.scale)
        return [
            finite("loc", self.loc),
            positive("weight", self.weight),
            finite("df", self.df),
            Rule("df", f"exceed {least}", self.df, self.df <= least),
            finite("scale", self.scale),
            *covariance_rules(self.scale, "scale"),
            Rule("scale", "have a positive determinant", sign, sign <= 0),
        ]

    def parameters(self) -> dict[str, Any]:
        return {"loc": self.loc, "weight": self.weight, "df": self.df, "scale": self.scale}

    @row_property
    def noise_covariance(self) -> jax.Array:
        """E[Σ], which is infinite unless df exceeds p + 1."""
        expected = ratio(self.scale, per_event(self._t_df() - 2, 2), jnp.inf)
        return jnp.where(per_event(self.invalid, 2), jnp.nan, expected)

    @row_property
    def covariance(self) -> jax.Array:
        """The covariance of μ."""
        return self.noise_covariance / per_event(self.weight, 2)

    @row_property
    def second_moment(self) -> jax.Array:
        """E[Σ + μ μᵀ], the expected x xᵀ of an observation."""
        return self.noise_covariance + self.covariance + cov.outer(self.loc)

    def joint_log_prob(self, mean: ArrayLike, covariance: ArrayLike) -> jax.Array:
        """The log density of μ and Σ."""
        return self._joint_log_prob(
            MultivariateNormal.unchecked(loc=as_array(mean), covariance=as_array(covariance))
        )

    def joint_sample(
        self, key: jax.Array | int, shape: int | tuple[int, ...] = ()
    ) -> tuple[jax.Array, jax.Array]:
        """Draws of μ and of Σ."""
        key, draws = key_and_shape(key, shape)
        return public(lambda prior, key: prior._draw(key, draws + self.batch_shape))(self, key)

    def log_wishart_normalizer(self) -> jax.Array:
        """The log of the integral of the inverse-Wishart's kernel."""
        size = self.event_shape[0]
        log_determinant = jnp.linalg.slogdet(self.scale / 2)[1]
        return multigammaln(self.df / 2, size) - self.df / 2 * log_determinant

    @row_method
    def _joint_log_prob(self, value: MultivariateNormal) -> jax.Array:
        size, noise = self.event_shape[0], value.covariance
        solved, log_determinant = solve_positive(noise, self.scale)
        kernel = -((self.df + size + 1) * log_determinant + diagonal(solved).sum(axis=-1)) / 2
        normal = log_normal_vector(value.loc - self.loc, noise / per_event(self.weight, 2), size)
        return jnp.where(self.invalid, jnp.nan, normal + kernel - self.log_wishart_normalizer())

    def _t_df(self) -> jax.Array:
        return self.df - self.event_shape[0] + 1

    def _mean(self) -> jax.Array:
        return jnp.where(self._t_df()[..., None] > 1, self.loc, jnp.nan)

    def _variance(self) -> jax.Array:
        return diagonal(self.covariance)

    def _log_prob(self, value: jax.Array) -> jax.Array:
        size, half, residual = self.event_shape[0], self._t_df() / 2, value - self.loc
        solved, log_determinant = solve_positive(
            self.scale / per_event(2 * self.weight, 2), residual[..., None]
        )
        distance = jnp.sum(residual * solved[..., 0], axis=-1) / 2
        # log Γ(a + p/2) - log Γ(a), through the gamma's peak, which does not cancel at large a.
        more = half + size / 2
        gammas = log_gamma_peak(half) - log_gamma_peak(more) + half * jnp.log1p(size / 2 / half)
        gammas += size / 2 * (jnp.log(more) - 1)
        return gammas - (size * LOG_2PI + log_determinant) / 2 - more * jnp.log1p(distance)

    def _marginals(self) -> StudentT:
        df = self._t_df()[..., None]
        scale = jnp.sqrt(diagonal(self.scale) / (self.weight[..., None] * df))
        return StudentT.unchecked(df=df, loc=self.loc, scale=scale)

    def _cdf(self, value: jax.Array) -> jax.Array:
        return self._marginals()._cdf(value)

    def _quantile(self, probability: jax.Array) -> jax.Array:
        return self._marginals()._quantile(probability)

    def _sample(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return self._draw(key, shape[:-1])[0]

    def _draw(self, key: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
        """By Bartlett's decomposition of the Wishart."""
        size, dtype, keys = self.event_shape[0], self.loc.dtype, jax.random.split(key, 3)
        halves = (self.df[..., None] - jnp.arange(size, dtype=dtype)) / 2
        chi = jnp.sqrt(2 * jax.random.gamma(keys[0], halves, (*shape, size), dtype))
        below = jnp.tril(jax.random.normal(keys[1], (*shape, size, size), dtype), -1)
        bartlett = below + cov.diagonal_matrix(chi)
        root = cov.product(jnp.linalg.cholesky(self.scale), jnp.linalg.inv(bartlett).mT)
        offset = matvec(root, jax.random.normal(keys[2], (*shape, size), dtype))
        mean = self.loc + offset / jnp.sqrt(self.weight)[..., None]
        noise = jnp.where(per_event(self.invalid, 2), jnp.nan, cov.product(root, root.mT))
        return self._unless_invalid(mean), noise
