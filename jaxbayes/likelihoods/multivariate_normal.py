"""Vectors of estimates with known covariances."""

from typing import Self

import jax
import numpy as np

from jaxbayes import distributions
from jaxbayes.core import xp
from jaxbayes.core.precision import ArrayLike
from jaxbayes.core.records import events
from jaxbayes.core.rules import Rule, measurement
from jaxbayes.core.status import Status, flag
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions.multivariate_normal import covariance_rules, require_square
from jaxbayes.families.likelihood import Likelihood
from jaxbayes.numerics.covariance import identity_like, independent
from jaxbayes.numerics.gaussian import condition
from jaxbayes.numerics.linear import diagonal, restrict
from jaxbayes.numerics.support import REAL


@uses_xp
class MultivariateNormal(Likelihood):
    """estimate ~ N(mean, covariance), with outcomes on the last axis. The parameter is the mean.

    An outcome whose estimate is NaN, or whose variance is NaN or infinite, is marginalised.
    """

    estimate: jax.Array = events(1)
    covariance: jax.Array = events(2)

    support = REAL

    def __init__(self, estimate: ArrayLike, covariance: ArrayLike) -> None:
        require_square(estimate, covariance)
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
        return xp.where(seen, self.estimate, 0), xp.sqrt(
            xp.where(seen, self.covariance.diagonal(0, -2, -1), np.inf)
        )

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
