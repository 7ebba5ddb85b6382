"""A normal estimate under a uniform prior or component, whose posterior is a truncated normal."""

import functools
from typing import Any

import jax
import numpy as np

from jaxbayes import distributions, likelihoods
from jaxbayes.core import xp
from jaxbayes.core.status import Status, flag
from jaxbayes.core.summaries import uses_xp
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.numerics import truncated
from jaxbayes.numerics.elementary import log_sum_exp
from jaxbayes.numerics.roots import find_root
from jaxbayes.numerics.special import LOG_2PI
from jaxbayes.numerics.tails import Sides


@uses_xp
class UniformPosterior(Posterior):
    """Closed forms give all but the quantiles."""

    data: likelihoods.Normal
    prior: distributions.Uniform

    @property
    def _rows(self) -> tuple[jax.Array, jax.Array]:
        """The estimate and its error, with harmless values where there is no such pair."""
        data = self.data.only(self.data.fittable)
        return data.estimate, data.se

    @property
    def _standardised(self) -> tuple[jax.Array, jax.Array]:
        """The prior's centre and reach, in errors from the estimate."""
        estimate, se = self._rows
        return (self.prior.loc - estimate) * (1 / se), self.prior.scale * (1 / se)

    @property
    def _pinned(self) -> tuple[jax.Array, jax.Array]:
        """Which rows have a certain value, and what it is."""
        exact = self.data.exact
        return exact | (self.prior.scale == 0), xp.where(exact, self.data.estimate, self.prior.loc)

    def _log_marginal(self) -> jax.Array:
        noisy = truncated.log_mean_density(*self._standardised) - xp.log(self._rows[1])
        exact = self.prior._log_prob(xp.where(self.data.exact, self.data.estimate, 0))
        return xp.where(self.data.exact, exact, noisy) + self.data.log_constant

    @functools.cached_property
    def _moments(self) -> tuple[jax.Array, jax.Array]:
        return truncated.moments(*self._standardised)

    def _mean(self) -> jax.Array:
        return self._pinned[1] + xp.where(self.data.fittable, self._rows[1] * self._moments[0], 0)

    def _variance(self) -> jax.Array:
        unobserved = xp.where(self.data.exact, 0, self.prior._variance())
        return xp.where(self.data.fittable, self._rows[1] ** 2 * self._moments[1], unobserved)

    def _status(self) -> jax.Array:
        return flag(self.prior.scale == 0, Status.BOUNDARY)

    def _ends(self) -> Any:
        return tuple(xp.where(*self._pinned, end) for end in self.prior._ends())

    def _log_mass(self, low: jax.Array, high: jax.Array) -> jax.Array:
        """The log of the likelihood's integral over an interval, up to a constant."""
        estimate, se = self._rows
        centre, reach = ((low + high) / 2 - estimate) * (1 / se), (high - low) * (0.5 / se)
        height = xp.where(self.data.absent, 0, truncated.log_mean_density(centre, reach))
        return xp.where(reach > 0, height + xp.log(xp.where(reach > 0, reach, 1)), -np.inf)

    def _sides(self, value: jax.Array) -> Sides:
        (low, high), (pinned, place) = self.prior.harmless()._ends(), self._pinned
        cut = xp.clip(value, low, high)
        below, above = self._log_mass(low, cut), self._log_mass(cut, high)
        total = log_sum_exp(xp.stack([below, above]), 0)
        return Sides(below - total, xp.full_like(total, -np.inf), above - total).pinned(pinned, place - value)

    def _cdf(self, value: jax.Array) -> jax.Array:
        return xp.minimum(self._sides(value).cdf, 1)

    def _log_prob(self, value: jax.Array) -> jax.Array:
        (estimate, se), (pinned, place) = self._rows, self._pinned
        gain = -(((value - estimate) / se) ** 2 + LOG_2PI) / 2 - truncated.log_mean_density(
            *self._standardised
        )
        density = self.prior._log_prob(value) + xp.where(self.data.absent, 0, gain)
        return xp.where(pinned, xp.where(value == place, xp.full_like(density, np.inf), -np.inf), density)

    def _quantile(self, probability: jax.Array) -> jax.Array:
        pinned, mean = self._pinned[0], self._mean()

        def mismatch(value: jax.Array) -> tuple[jax.Array, jax.Array]:
            excess, density = self._cdf(value) - probability, xp.exp(self._log_prob(value))
            return xp.where(pinned, value - mean, excess), xp.where(pinned, 1, density)

        sd = xp.sqrt(xp.where(pinned, 1, self._variance()))
        return find_root(mismatch, mean + 0 * probability, sd)
