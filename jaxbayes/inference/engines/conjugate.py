"""The closed-form engines: data with their conjugate prior, or with a point mass."""

import jax
import numpy as np

from jaxbayes import distributions, likelihoods
from jaxbayes.core import xp
from jaxbayes.core.layout import per_event
from jaxbayes.core.records import map_numbers
from jaxbayes.core.status import Status, flag
from jaxbayes.core.summaries import row_property, uses_xp
from jaxbayes.distributions import Distribution
from jaxbayes.distributions.centred import Hyper
from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.numerics.tails import Sides


class ClosedFormPosterior(Posterior):
    """A posterior that is a named distribution."""

    @row_property
    def distribution(self) -> Distribution:
        """The posterior as a named distribution."""
        return map_numbers(
            lambda x, ndim: xp.where(per_event(self.invalid, ndim), np.nan, x), self._updated()
        )

    def _updated(self) -> Distribution:
        raise NotImplementedError

    def _mean(self) -> jax.Array:
        return self._updated()._mean()

    def _variance(self) -> jax.Array:
        return self._updated()._variance()

    def _log_prob(self, value: jax.Array) -> jax.Array:
        return self._updated()._log_prob(value)

    def _cdf(self, value: jax.Array) -> jax.Array:
        return self._updated()._cdf(value)

    def _sides(self, value: jax.Array) -> Sides:
        return self._updated()._sides(value)

    def _quantile(self, probability: jax.Array) -> jax.Array:
        return self._updated()._quantile(probability)

    def _ends(self) -> tuple[jax.Array | float, jax.Array | float]:
        return self._updated()._ends()

    def _sample(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return self._updated()._sample(key, shape)


@uses_xp
class ConjugatePosterior(ClosedFormPosterior):
    """The posterior under a prior with a centre and a dispersion (F4.4 to F4.6)."""

    data: ExponentialLikelihood

    @property
    def approximate(self) -> bool:
        return self.data.approximate

    @property
    def _hyper(self) -> Hyper:
        """The prior, with harmless values where it is invalid so that gradients stay finite."""
        centre, dispersion = self.prior.hyper  # type: ignore[attr-defined]
        invalid = self.prior.invalid
        harmless = self.data.support.middle
        return Hyper(
            xp.where(self.data.per_event(invalid), harmless, centre), xp.where(invalid, 0, dispersion)
        )

    def _updated(self) -> Distribution:
        return self.data.form.from_hyper(self.data.update(self._hyper))

    def _shared_quantiles(self, probabilities: np.ndarray) -> jax.Array | None:
        if self.data.approximate or self.data.form is distributions.Normal:
            return None
        return self.distribution._shared_quantiles(probabilities)

    def _mean(self) -> jax.Array:
        return self.data.posterior_mean(self._hyper)

    def _variance(self) -> jax.Array:
        return self.data.posterior_variance(self._hyper)

    def _log_marginal(self) -> jax.Array:
        return self.data.only(self.data.usable).log_marginal(self._hyper)

    def _credibility(self) -> jax.Array:
        return self.data.credibility(self._hyper)

    def _status(self) -> jax.Array:
        return flag(self._hyper.dispersion == 0, Status.BOUNDARY) | self.data.posterior_status(self._hyper)


@uses_xp
class NormalVectorPosterior(ClosedFormPosterior):
    """The posterior of a normal vector under a normal prior with any covariance."""

    data: likelihoods.MultivariateNormal
    prior: distributions.MultivariateNormal

    @row_property
    def credibility(self) -> jax.Array:
        """The matrix Z (F2.8)."""
        data, *prior = self._valid()
        return xp.where(per_event(self.invalid, 2), np.nan, data.update(*prior).gain)

    def _valid(self) -> tuple[likelihoods.MultivariateNormal, jax.Array, jax.Array]:
        prior = map_numbers(lambda x, ndim: xp.where(per_event(self.prior.invalid, ndim), 0, x), self.prior)
        return self.data.only(~self.invalid), prior.loc, prior.covariance

    def _updated(self) -> Distribution:
        data, *prior = self._valid()
        update = data.update(*prior)
        return distributions.MultivariateNormal.unchecked(loc=update.mean, covariance=update.covariance)

    def _log_marginal(self) -> jax.Array:
        data, *prior = self._valid()
        return data.log_marginal(*prior)

    def _status(self) -> jax.Array:
        return flag((self.prior.covariance == 0).all(axis=(-2, -1)), Status.BOUNDARY)


@uses_xp
class PointPosterior(ClosedFormPosterior):
    """The data cannot move a point mass, unless they are exact."""

    prior: distributions.PointMass

    @property
    def invalid(self) -> jax.Array:
        low, high = self.data.support
        return super().invalid | (self.prior.loc < low) | (self.prior.loc > high)

    def _updated(self) -> distributions.PointMass:
        loc = self.prior.loc
        if isinstance(self.data, likelihoods.Normal):
            loc = xp.where(self.data.exact, self.data.estimate, loc)
        return distributions.PointMass.unchecked(loc=xp.broadcast_to(loc, self.batch_shape))

    def _log_marginal(self) -> jax.Array:
        return self.data.log_prob(self.prior.loc)

    def _status(self) -> jax.Array:
        return flag(True, Status.BOUNDARY)
