"""A normal estimate under a Laplace prior or component, whose posterior is two truncated normals."""

import jax

from jaxbayes import distributions, likelihoods
from jaxbayes.core import xp
from jaxbayes.core.summaries import uses_xp
from jaxbayes.inference.engines.quadrature import SpecialPairPosterior
from jaxbayes.numerics.elementary import log_sum_exp
from jaxbayes.numerics.quadrature.summaries import Integral
from jaxbayes.numerics.tails import Sides, log_tilted_tail, overshoot


@uses_xp
class LaplacePosterior(SpecialPairPosterior):
    """Closed forms give all but the quantiles, and reach tails that are too small for quadrature."""

    data: likelihoods.Normal
    prior: distributions.Laplace

    def _standardised(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The estimate's z-score, its error and the prior's scale, with harmless values where need be."""
        data, prior = self.data.only(self.data.fittable), self.prior.harmless()
        z = (data.estimate - prior.loc) / data.se
        return xp.broadcast_to(z, self.batch_shape), data.se, prior.scale

    def _integral(self, order: int, unwanted: jax.Array | None) -> Integral:
        z, se, scale = self._standardised()
        both, rate = xp.stack([z, -z]), se / scale
        logs = log_tilted_tail(both, rate[None])
        total = log_sum_exp(logs, 0)
        mean = variance = zero = xp.zeros_like(total)
        if order:
            odds = xp.exp(logs - xp.stop_gradient(logs.max(axis=0, keepdims=True)))
            above, below = odds / odds.sum(axis=0, keepdims=True)
            (up, down), (up_variance, down_variance) = overshoot(rate[None] - both)
            mean = self.prior.loc + se * (above * up - below * down)
            variance = se**2 * (
                above * up_variance + below * down_variance + above * below * (up + down) ** 2
            )
        return self._prior_if_absent(Integral(total - xp.log(2 * scale), mean, variance, zero), order)

    def _log_sides(self, value: jax.Array) -> Sides:
        (z, se, scale), offset = self._standardised(), value - self.prior.loc
        z, start, rate = xp.where(offset < 0, -z, z), abs(offset) / se, se / scale
        # The joint mass on the value's side of the loc, on the other, and beyond the value.
        # One call for all three is a third of the code to compile.
        own, other, beyond = log_tilted_tail(xp.stack([z, -z, z - start]), rate)
        beyond = beyond - rate * start
        between = Sides.of(-xp.expm1(xp.where(start > 0, beyond - own, 0)), xp.ones_like(z)).below + own
        rest, total = (log_sum_exp(xp.stack([other, x]), 0) for x in (between, own))
        below, above = (xp.where(offset < 0, a, b) - total for a, b in ((beyond, rest), (rest, beyond)))
        return self._prior_sides_if_absent(Sides(below, xp.full_like(below, -xp.inf), above), value)
