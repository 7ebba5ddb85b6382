"""What every posterior offers, whichever engine computes it."""

import jax
import jax.numpy as jnp

from jaxbayes.distributions import Distribution
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics.precision import derived
from jaxbayes.numerics.pytree import describe, integers
from jaxbayes.numerics.status import Status
from jaxbayes.numerics.support import Support


class Posterior(Distribution):
    """The distribution of each row's parameter, given that row's data.

    Summaries are computed when they are first asked for. A posterior can serve as a prior.
    """

    data: Likelihood
    prior: Distribution
    fit_status: jax.Array = integers()

    @derived
    def log_marginal(self) -> jax.Array:
        """The log density of each row's data, with the parameter integrated out."""
        return jnp.where(self.invalid, jnp.nan, jnp.where(self.data.absent, 0, self._log_marginal()))

    @derived
    def credibility(self) -> jax.Array:
        """The weight that the mean gives to the row's own data, or NaN if it is not linear in them."""
        return jnp.where(self.invalid, jnp.nan, self._credibility())

    @derived
    def status(self) -> jax.Array:
        """Each row's `Status` flags, including those of the fit that gave the prior."""
        flags = self.fit_status | self.data.row_status() | self._status()
        return jnp.where(self.invalid, jnp.int32(Status.INVALID), flags)

    @property
    def distribution(self) -> Distribution:
        """The posterior as a named distribution, where it is one."""
        return self

    def log_predictive(self, new_data: Likelihood) -> jax.Array:
        """The log density of further data on the same groups (X7)."""
        from jaxbayes.inference.engines import log_marginal

        return log_marginal(new_data, self)

    @property
    def invalid(self) -> jax.Array:
        return self.data.invalid | self.prior.invalid

    @property
    def support(self) -> Support:
        return self.prior.support

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.data.event_shape

    @property
    def approximate(self) -> bool:
        """Whether the results come from quadrature, and so may miss their tolerance."""
        return False

    def __repr__(self) -> str:
        return describe("Posterior", {"mean": self.mean, "sd": self.sd, "status": self.status})

    def _log_marginal(self) -> jax.Array:
        raise NotImplementedError

    def _credibility(self) -> jax.Array:
        return jnp.array(jnp.nan)

    def _status(self) -> jax.Array:
        raise NotImplementedError
