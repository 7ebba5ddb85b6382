"""One observation, where either the noise or the prior is normal and the other a scale mixture of normals.

Given the mixture's variance all is normal. A fixed rule over that variance is far cheaper than a search
for the posterior's modes. Quantiles are left to the general rule.
"""

from typing import Any

import jax
import numpy as np

from jaxbayes import distributions, likelihoods
from jaxbayes.core import xp
from jaxbayes.core.precision import epsilon
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions.location_scale import LocationScale
from jaxbayes.inference.engines.quadrature import SpecialPairPosterior
from jaxbayes.numerics.quadrature import scale_mixture
from jaxbayes.numerics.quadrature.summaries import Integral
from jaxbayes.numerics.tails import Sides


@uses_xp
class ScaleMixturePosterior(SpecialPairPosterior):
    """A normal estimate under a prior that has a `mixing` density, or the other way round."""

    @staticmethod
    def suits(data: likelihoods.Likelihood, prior: distributions.Distribution) -> bool:
        """Whether the pair is one of these."""
        if isinstance(data, likelihoods.Location) and data.y.shape[-1] == 1:
            return type(prior) is distributions.Normal and data.noise.mixing() is not None
        return (
            isinstance(data, likelihoods.Normal)
            and isinstance(prior, LocationScale)
            and prior.mixing() is not None
        )

    def _standardised(self) -> tuple[Any, jax.Array, jax.Array, jax.Array]:
        """The mixing density, the ratio of squared scales, the residual's z-score, and the normal's sd."""
        prior, data = self.prior.harmless(), self.data.only(self.data.fittable)
        if isinstance(data, likelihoods.Normal):
            mixture, observed, sd = prior, data.estimate, data.se
        else:
            assert isinstance(data, likelihoods.Location)
            mixture, observed = jax.tree.map(lambda x: x[..., 0], (data.noise, data.y - data.noise.loc))
            sd = prior.scale
        residual = xp.where(self.data.fittable & (self.prior.scale > 0), observed - prior.loc, 0)
        return mixture.mixing(), (mixture.scale / sd) ** 2, residual / sd, sd

    def _integral(self, order: int, unwanted: jax.Array | None) -> Integral:
        mixing, ratio, z, sd = self._standardised()
        if order:
            log_marginal, error, mixture, normal, spread = scale_mixture.shares(mixing, ratio, z)
            mean = self.prior.loc + sd * z * (
                mixture if isinstance(self.data, likelihoods.Normal) else normal
            )
            found = log_marginal - xp.log(sd), mean, sd * sd * (mixture + z * z * spread)
            error = error + epsilon(z) * z * z * normal  # the spread is a difference
        else:
            log_marginal, error = scale_mixture.log_marginal(mixing, ratio, z)
            found = (log_marginal - xp.log(sd),) * 3
        integral = Integral._make(
            [*(xp.where(error < np.inf, x, np.nan) for x in found), xp.stop_gradient(error)]
        )
        return self._prior_if_absent(integral, order)

    def _log_sides(self, value: jax.Array) -> Sides:
        if isinstance(self.data, likelihoods.Normal):  # a pole, or a far tail, would need many more nodes
            return super()._log_sides(value)
        mixing, ratio, z, sd = self._standardised()
        return self._prior_sides_if_absent(
            scale_mixture.normal_part_sides(mixing, ratio, z, (value - self.prior.loc) / sd), value
        )
