"""The closed-form engine for vector data that update their own prior."""

import jax
import jax.numpy as jnp

from jaxbayes.core.layout import per_event
from jaxbayes.core.summaries import row_property
from jaxbayes.distributions import Distribution
from jaxbayes.inference.engines.conjugate import ClosedFormPosterior
from jaxbayes.likelihoods.updating import SelfUpdating


class UpdatedPosterior(ClosedFormPosterior):
    """The posterior under an `Enriched` or a `NormalWishart` prior."""

    data: SelfUpdating

    @row_property
    def credibility(self) -> jax.Array:
        """The matrix Z (F2.8)."""
        return jnp.where(per_event(self.invalid, 2), jnp.nan, self._valid().credibility(self.prior))

    def _valid(self) -> SelfUpdating:
        return self.data.only(~self.invalid)

    def _updated(self) -> Distribution:
        return self._valid().update(self.prior)

    def _mean(self) -> jax.Array:
        return self._updated()._mean()

    def _variance(self) -> jax.Array:
        return self._updated()._variance()

    def _log_marginal(self) -> jax.Array:
        return self._valid().log_marginal(self.prior)

    def _status(self) -> jax.Array:
        return self._valid().posterior_status(self.prior)
