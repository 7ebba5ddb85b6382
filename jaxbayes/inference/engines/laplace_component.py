"""A normal estimate under a mixture's Laplace component, whose posterior is two truncated normals."""

import jax
import jax.numpy as jnp

from jaxbayes import distributions, likelihoods
from jaxbayes.inference.engines.quadrature import QuadraturePosterior
from jaxbayes.numerics.elementary import expm1, log
from jaxbayes.numerics.tails import Sides, log_sum, log_tilted_tail


class LaplaceComponent(QuadraturePosterior):
    """A closed form gives the marginal, which a fit needs often, and tails too small for quadrature."""

    data: likelihoods.Normal
    prior: distributions.Laplace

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
        own, other = log_tilted_tail(z, rate), log_tilted_tail(-z, rate)
        beyond = log_tilted_tail(z - start, rate) - rate * start
        between = Sides.of(-expm1(jnp.where(start > 0, beyond - own, 0)), jnp.ones_like(z)).below + own
        return beyond, *(log_sum(jnp.stack(jnp.broadcast_arrays(other, x))) for x in (between, own))  # type: ignore[return-value]

    def _sides(self, value: jax.Array) -> Sides:
        offset, pinned = value - self.prior.loc, self._pinned()
        beyond, rest, total = self._log_mass(offset)
        below, above = (jnp.where(offset < 0, *pair) - total for pair in ((beyond, rest), (rest, beyond)))
        sides = zip(self.prior._sides(value), (below, jnp.full_like(below, -jnp.inf), above), strict=True)
        return Sides(*(jnp.where(self.data.absent, *pair) for pair in sides)).pinned(
            pinned.rows, pinned.value - value
        )
