"""Vectors of estimates with known covariances."""

from typing import Self

import chex
import jax
import numpy as np

from jaxbayes import distributions
from jaxbayes.core import xp
from jaxbayes.core.precision import ArrayLike, as_array, public
from jaxbayes.core.records import events, is_traced
from jaxbayes.core.rules import Rule, enforce, measurement
from jaxbayes.core.shapes import explained
from jaxbayes.core.status import Status, flag
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions.multivariate_normal import covariance_rules, require_square
from jaxbayes.families.likelihood import Likelihood
from jaxbayes.numerics.covariance import identity_like, independent, outer
from jaxbayes.numerics.elementary import safe_sqrt
from jaxbayes.numerics.gaussian import condition
from jaxbayes.numerics.linear import diagonal, restrict
from jaxbayes.numerics.student import widening
from jaxbayes.numerics.support import REAL


@uses_xp
class MultivariateNormal(Likelihood):
    """estimate ~ N(mean, covariance). The parameter is the mean.

    An outcome whose estimate is NaN, or whose variance is NaN or infinite, is marginalised.

    Args:
        estimate: with the outcomes on the last axis.
        covariance: of its errors, with the outcomes on the last two axes.
        df: of estimated variances; it broadcasts against the estimates. Each variance is widened until
            the estimate has the p-value that Student's t gives it. The correlations are kept.

    Example:
        >>> data = likelihoods.MultivariateNormal([4, np.nan], np.eye(2))
        >>> jb.posterior(data, dist.MultivariateNormal([0, 0], [[1, 0.5], [0.5, 1]])).mean.round(3)
        array([2., 1.])
    """

    estimate: jax.Array = events(1)
    covariance: jax.Array = events(2)

    support = REAL
    documented = "covariance estimate"

    def __init__(self, estimate: ArrayLike, covariance: ArrayLike, df: ArrayLike | None = None) -> None:
        require_square(estimate, covariance)
        self._store(estimate=estimate, covariance=covariance)
        if df is not None:
            df, shape = as_array(df), self.batch_shape + self.event_shape
            with explained(lambda: f"df of shape {np.shape(df)} do not match estimates of shape {shape}"):
                chex.assert_is_broadcastable(np.shape(df), shape)
            enforce(Rule("df", "be positive", df, df <= 0))
            estimate, covariance = _widened(self, df)
            self._store(estimate=estimate, covariance=covariance)

    def rules(self) -> list[Rule]:
        seen = self.observed
        pairs = seen[..., :, None] & seen[..., None, :]
        unknown = pairs & ~xp.isfinite(self.covariance)
        return [
            measurement("estimate", self.estimate),
            Rule("covariance", "be finite between observed outcomes", self.covariance, unknown),
            *covariance_rules(xp.where(pairs, self.covariance, 0)),
        ]

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.estimate.shape[-1:]

    @property
    def observed(self) -> jax.Array:
        """Which outcomes of each row carry information."""
        return (abs(self.estimate) <= np.inf) & (self.covariance.diagonal(0, -2, -1) < np.inf)

    @property
    def absent(self) -> jax.Array:
        return ~self.observed.any(axis=-1)

    @property
    def fittable(self) -> jax.Array:
        # A direction without noise makes the likelihood unbounded as the prior shrinks onto it.
        return self.usable & independent(restrict(self.covariance, self.observed)).all(axis=-1)

    def row_status(self) -> jax.Array:
        exact = (self.observed & (diagonal(self.covariance) == 0)).any(axis=-1)
        return super().row_status() | flag(exact, Status.EXACT)

    def only(self, keep: jax.Array) -> Self:
        return self.replace(estimate=xp.where(keep[..., None], self.estimate, np.nan))

    def rough(self) -> tuple[jax.Array, jax.Array]:
        seen = self.observed
        return xp.where(seen, self.estimate, 0), xp.sqrt(xp.where(seen, diagonal(self.covariance), np.inf))

    def with_noise_correlation(self, correlation: jax.Array | None) -> Self:
        if correlation is None:
            return self
        # A batch of fits has its axes in front.
        rows = (None,) * (len(self.batch_shape) + 2 - correlation.ndim)
        variances, correlation = diagonal(self.covariance), correlation[..., *rows, :, :]
        between = outer(safe_sqrt(xp.where(variances < np.inf, variances, 0))) * correlation
        return self.replace(
            covariance=xp.where(np.eye(variances.shape[-1], dtype=bool), self.covariance, between)
        )

    def require_uncorrelated(self) -> None:
        """Raise if the errors are known to have covariances, which a fitted correlation would replace."""
        if not is_traced(self.covariance) and np.any(abs(np.triu(self.covariance, 1)) > 0):
            raise ValueError("a fitted correlation needs standard errors alone, but these have covariances")

    def with_noise_floor(self, variance: jax.Array | None) -> Self:
        if variance is None:
            return self
        added = xp.where(diagonal(self.covariance) == 0, variance, 0)
        return self.replace(covariance=self.covariance + added[..., None] * identity_like(added))

    def conjugate(self, prior: distributions.Distribution) -> distributions.Distribution | None:
        if isinstance(prior, distributions.Conjugate):
            # F4.4 with a known covariance: the prior is worth 1 / dispersion observations.
            covariance = prior.dispersion[..., None, None] * self.covariance
            return distributions.MultivariateNormal(prior.mean, covariance)
        return prior if isinstance(prior, distributions.MultivariateNormal) else None

    def update(self, loc: jax.Array, covariance: jax.Array, *, definite: bool = False) -> condition:
        """The posterior under a normal prior. An outcome without noise keeps its estimate."""
        return condition(loc, covariance, self.estimate, self.covariance, self.observed, definite=definite)

    def log_marginal(self, loc: jax.Array, covariance: jax.Array) -> jax.Array:
        """The log density of each row's observed outcomes under a normal prior."""
        return self.update(loc, covariance, definite=True).log_density

    def _log_prob(self, parameter: jax.Array) -> jax.Array:
        return self.log_marginal(parameter, xp.zeros_like(self.covariance))


@public
def _widened(data: MultivariateNormal, df: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The estimates, which are missing where the df are, and the covariances for normal noise."""
    estimate, se = data.rough()
    t = estimate / xp.where(se > 0, se, np.inf)
    factor = xp.where(df > 0, widening(t, xp.where(df > 0, df, 1)), 1)
    # Under a trace, a df that is not positive gives a covariance that is invalid.
    covariance = xp.where(
        (df <= 0)[..., None] & np.eye(t.shape[-1], dtype=bool), -1, data.covariance * outer(factor)
    )
    return xp.where(xp.isnan(df), np.nan, data.estimate), covariance
