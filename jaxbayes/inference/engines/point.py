"""The engine for a prior that is a point mass, which needs only the likelihood's value."""

import jax
import jax.numpy as jnp

from jaxbayes import likelihoods
from jaxbayes.core.status import Status, flag
from jaxbayes.distributions import PointMass
from jaxbayes.inference.engines.conjugate import ClosedFormPosterior


class PointPosterior(ClosedFormPosterior):
    """The data cannot move a point mass, unless they are exact."""

    prior: PointMass

    @property
    def invalid(self) -> jax.Array:
        low, high = self.data.support
        return super().invalid | (self.prior.loc < low) | (self.prior.loc > high)

    def _updated(self) -> PointMass:
        loc = self.prior.loc
        if isinstance(self.data, likelihoods.Normal):
            loc = jnp.where(self.data.exact, self.data.estimate, loc)
        return PointMass.unchecked(loc=jnp.broadcast_to(loc, self.batch_shape))

    def _mean(self) -> jax.Array:
        return self._updated()._mean()

    def _variance(self) -> jax.Array:
        return self._updated()._variance()

    def _log_marginal(self) -> jax.Array:
        return self.data.log_prob(self.prior.loc)

    def _status(self) -> jax.Array:
        return flag(True, Status.BOUNDARY)
