"""A normal estimate under a Laplace prior or component, whose posterior is two truncated normals."""

import jax
import jax.numpy as jnp

from jaxbayes import distributions, likelihoods
from jaxbayes.core.precision import compiled
from jaxbayes.inference.engines.quadrature import QuadraturePosterior
from jaxbayes.numerics.elementary import expm1, log
from jaxbayes.numerics.quadrature.summaries import Moments
from jaxbayes.numerics.tails import Sides, log_sum, log_tilted_tail, overshoot


class LaplacePosterior(QuadraturePosterior):
    """Closed forms give all but the quantiles, and reach tails that are too small for quadrature."""

    data: likelihoods.Normal
    prior: distributions.Laplace

    @compiled
    def completed(self) -> "LaplacePosterior":
        (z, se, scale), pinned = self._standardised(), self._pinned()
        rate = se / scale
        both = jnp.stack([z, -z])
        above, below = jax.nn.softmax(log_tilted_tail(both, rate), axis=0)
        (up, down), (up_variance, down_variance) = overshoot(rate - both)
        shift = se * (above * up - below * down)
        variance = se**2 * (above * up_variance + below * down_variance + above * below * (up + down) ** 2)
        mean = self.prior.loc + jnp.where(self.data.absent, 0, shift)
        variance = jnp.where(pinned.rows, 0, jnp.where(self.data.absent, self.prior.variance, variance))
        mean = jnp.where(pinned.rows, pinned.value, mean)
        return self.replace(moments=Moments(self.marginal_alone()[0], mean, variance, jnp.zeros_like(mean)))

    @compiled
    def marginal_alone(self) -> tuple[jax.Array, jax.Array]:
        pinned = self._pinned()
        scale = self._standardised()[2]
        smooth = self._log_mass(jnp.zeros_like(scale))[2] - log(2 * scale) + self.data.log_constant
        at_point = jnp.where(
            pinned.by_prior, self.data.log_prob(pinned.value), self.prior.log_prob(pinned.value)
        )
        value = jnp.where(self.data.absent, 0, jnp.where(pinned.rows, at_point, smooth))
        return jnp.where(self.invalid, jnp.nan, value), self.fit_status

    def _standardised(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The estimate's z-score, its error and the prior's scale, with harmless values where need be."""
        data = self.data.only(self.data.fittable)
        scale = jnp.where(self.prior.scale > 0, self.prior.scale, 1)
        return (data.estimate - self.prior.loc) / data.se, data.se, scale

    def _log_mass(self, offset: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The joint mass beyond an offset from the loc, that on the loc's side of it, and their sum."""
        z, se, scale = self._standardised()
        z, start, rate = jnp.where(offset < 0, -z, z), abs(offset) / se, se / scale
        # One call for all three is a third of the code to compile.
        own, other, beyond = log_tilted_tail(
            jnp.stack(jnp.broadcast_arrays(z, -z, z - start, rate)[:3]), rate
        )
        beyond -= rate * start
        between = Sides.of(-expm1(jnp.where(start > 0, beyond - own, 0)), jnp.ones_like(z)).below + own
        return beyond, *(log_sum(jnp.stack(jnp.broadcast_arrays(other, x))) for x in (between, own))  # type: ignore[return-value]

    def _whole_log_evidence(self) -> jax.Array:
        return self.marginal_alone()[0]

    def _cdf(self, value: jax.Array) -> jax.Array:
        return self._sides(value).cdf

    def _sides(self, value: jax.Array) -> Sides:
        offset, pinned = value - self.prior.loc, self._pinned()
        beyond, rest, total = self._log_mass(offset)
        below, above = (jnp.where(offset < 0, *pair) - total for pair in ((beyond, rest), (rest, beyond)))
        sides = zip(self.prior._sides(value), (below, jnp.full_like(below, -jnp.inf), above), strict=True)
        return Sides(*(jnp.where(self.data.absent, *pair) for pair in sides)).pinned(
            pinned.rows, pinned.value - value
        )
