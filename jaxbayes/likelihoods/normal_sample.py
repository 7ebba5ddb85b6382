"""Normal vectors whose mean and covariance are both unknown (X10)."""

from typing import Self

import jax
import jax.numpy as jnp

from jaxbayes.core.layout import per_event
from jaxbayes.core.precision import ArrayLike
from jaxbayes.core.records import events
from jaxbayes.core.rules import Rule, measurement
from jaxbayes.core.status import Status, flag
from jaxbayes.distributions import Distribution, NormalWishart
from jaxbayes.likelihoods.updating import SelfUpdating
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.linear import matmul
from jaxbayes.numerics.special import LOG_2PI


class NormalSample(SelfUpdating):
    """Normal vectors with an unknown covariance. The parameter is the mean.

    The conjugate prior is `NormalWishart`.

    Args:
        observations: of shape (*groups, n, p). One with a NaN component is absent.

    Example:
        >>> data = likelihoods.NormalSample([[1, 2], [3, 2], [4, 8]])
        >>> jb.posterior(data, dist.NormalWishart([0, 0], weight=1, df=4, scale=np.eye(2))).mean.round(3)
        array([2., 3.])
    """

    observations: jax.Array = events(2)

    documented = "observations"

    def __init__(self, observations: ArrayLike) -> None:
        self._store(observations=observations)

    def rules(self) -> list[Rule]:
        return [measurement("observations", self.observations)]

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.observations.shape[-1:]

    @property
    def absent(self) -> jax.Array:
        return self._count() == 0

    def only(self, keep: jax.Array) -> Self:
        return self.replace(observations=jnp.where(per_event(keep, 2), self.observations, jnp.nan))

    def conjugate(self, prior: Distribution) -> Distribution | None:
        return prior if isinstance(prior, NormalWishart) else None

    def update(self, prior: NormalWishart) -> NormalWishart:
        count, present = self._count(), self._present()
        offsets = jnp.where(present, self.observations - prior.loc[..., None, :], 0)
        gap = ratio(offsets.sum(axis=-2), count[..., None], 0)
        residuals = jnp.where(present, offsets - gap[..., None, :], 0)
        share = count / (prior.weight + count)
        scale = (
            prior.scale
            + matmul(residuals.mT, residuals)
            + per_event(prior.weight * share, 2) * cov.outer(gap)
        )
        loc = prior.loc + share[..., None] * gap
        return NormalWishart.unchecked(loc=loc, weight=prior.weight + count, df=prior.df + count, scale=scale)

    def log_marginal(self, prior: NormalWishart) -> jax.Array:
        count, size = self._count(), self.event_shape[0]
        wishart = self.update(prior).log_wishart_normalizer() - prior.log_wishart_normalizer()
        return wishart - size / 2 * (count * LOG_2PI + jnp.log1p(count / prior.weight))

    def credibility(self, prior: NormalWishart) -> jax.Array:
        return per_event(self._count() / (prior.weight + self._count()), 2) * cov.identity_like(prior.scale)

    def posterior_status(self, prior: NormalWishart) -> jax.Array:
        return flag(prior.df + self._count() <= self.event_shape[0] + 1, Status.NO_MOMENT)

    def _present(self) -> jax.Array:
        return ~jnp.isnan(self.observations).any(axis=-1, keepdims=True)

    def _count(self) -> jax.Array:
        return self._present().sum(axis=(-2, -1)).astype(self.observations.dtype)

    def _log_prob(self, parameter: jax.Array) -> jax.Array:
        raise NotImplementedError("a NormalSample has no likelihood in its mean alone; use log_marginal")
