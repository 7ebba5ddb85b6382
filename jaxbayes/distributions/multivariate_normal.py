"""The multivariate normal distribution."""

from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.precision import ArrayLike, as_array
from jaxbayes.core.records import events, on_host
from jaxbayes.core.rules import Rule, finite
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.normal import Normal
from jaxbayes.numerics.covariance import is_no_covariance, square_root
from jaxbayes.numerics.elementary import safe_sqrt
from jaxbayes.numerics.linear import UNROLLED_SIZE, diagonal, matvec, solve_positive
from jaxbayes.numerics.special import LOG_2PI
from jaxbayes.numerics.tails import Sides


@uses_xp
class MultivariateNormal(Distribution):
    """A normal vector. The covariance may be singular, except in `log_prob`.

    Args:
        loc: the mean, with the components on the last axis.
        covariance: with the components on the last two axes.

    Example:
        >>> dist.MultivariateNormal([0, 0], [[4, 1], [1, 9]]).sd
        array([2., 3.])
    """

    loc: jax.Array = events(1)
    covariance: jax.Array = events(2)

    documented = "covariance loc"

    def __init__(self, loc: ArrayLike, covariance: ArrayLike) -> None:
        require_square(loc, covariance)
        self._store(loc=loc, covariance=covariance)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.loc.shape[-1:]

    def rules(self) -> list[Rule]:
        return [
            finite("loc", self.loc),
            finite("covariance", self.covariance),
            *covariance_rules(self.covariance),
        ]

    def parameters(self) -> dict[str, Any]:
        return {"loc": self.loc, "covariance": self.covariance}

    def _marginals(self) -> Normal:
        return Normal.unchecked(loc=self.loc, scale=safe_sqrt(xp.maximum(self._variance(), 0)))

    def _log_prob(self, value: jax.Array) -> jax.Array:
        return log_normal_vector(value - self.loc, self.covariance, self.event_shape[0])

    def _cdf(self, value: jax.Array) -> jax.Array:
        return self._marginals()._cdf(value)

    def _sides(self, value: jax.Array) -> Sides:
        return self._marginals()._sides(value)

    def _quantile(self, probability: jax.Array) -> jax.Array:
        return self._marginals()._quantile(probability)

    def _ends(self) -> tuple[jax.Array, jax.Array]:
        return self._marginals()._ends()

    def _sample(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return self.loc + matvec(square_root(self.covariance), jax.random.normal(key, shape, self.loc.dtype))

    def _mean(self) -> jax.Array:
        return self.loc

    def _variance(self) -> jax.Array:
        return diagonal(self.covariance)


def log_normal_vector(residual: jax.Array, covariance: jax.Array, dimension: jax.Array | int) -> jax.Array:
    """The log density of a normal vector with mean zero."""
    solved, log_determinant = solve_positive(covariance, residual[..., None])
    return -(xp.sum(residual * solved[..., 0], axis=-1) + log_determinant + dimension * LOG_2PI) / 2


def require_square(vector: Any, covariance: Any) -> None:
    """Raise unless the covariance has one row and one column per component of the vector."""
    vectors, matrices = (np.shape(as_array(x)) for x in (vector, covariance))
    if not vectors or matrices[-2:] != vectors[-1:] * 2:
        raise ValueError(f"vectors of shape {vectors} do not match a covariance of shape {matrices}")


def covariance_rules(covariance: Any, argument: str = "covariance") -> list[Rule]:
    """A covariance is symmetric and positive semidefinite, up to rounding. NaN is let through."""
    slack, size = 1e-4 if covariance.dtype == np.float32 else 1e-7, covariance.shape[-1]
    is_host = on_host(covariance)
    fixed: Any = np.asarray(covariance, float) if is_host else xp.stop_gradient(covariance)
    if size <= UNROLLED_SIZE:
        # Pivots cost far less than eigenvalues, which only an error's message needs.
        with np.errstate(all="ignore"):
            broken = is_no_covariance(fixed, slack)[..., None, None]
        if not is_host or not broken.any():
            return [Rule(argument, "be symmetric and positive semidefinite", covariance, broken)]
    variances = xp.diagonal(fixed, axis1=-2, axis2=-1)[..., None]
    scale = xp.where((variances > 0) & (variances < np.inf), variances, 1) ** 0.5
    correlation = xp.where(xp.isfinite(fixed), fixed, 0) / scale / scale.mT
    smallest = xp.eigvalsh(correlation)[..., :1, None]
    return [
        Rule(argument, "have no negative variance", variances, variances < 0),
        Rule(argument, "be symmetric", covariance, abs(correlation - correlation.mT) > slack),
        Rule(argument, "have no negative eigenvalue", smallest, smallest < -slack),
    ]
