"""The engine for a prior that is a point mass, which needs only the likelihood's value."""

import jax

from jaxbayes import likelihoods
from jaxbayes.core import xp
from jaxbayes.core.status import Status, flag
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions import PointMass
from jaxbayes.inference.engines.conjugate import ClosedFormPosterior


@uses_xp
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
            loc = xp.where(self.data.exact, self.data.estimate, loc)
        return PointMass.unchecked(loc=xp.broadcast_to(loc, self.batch_shape))

    def _log_marginal(self) -> jax.Array:
        return self.data.log_prob(self.prior.loc)

    def _status(self) -> jax.Array:
        return flag(True, Status.BOUNDARY)
