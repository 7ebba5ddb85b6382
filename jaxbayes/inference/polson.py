"""Polson's representation of the posterior mean, for priors that are scale mixtures of normals."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxbayes import distributions, likelihoods
from jaxbayes.distributions.location_scale import LocationScale
from jaxbayes.inference.engines import log_marginal
from jaxbayes.inference.modes import highest_point
from jaxbayes.inference.scores import score
from jaxbayes.numerics.blocks import map_rows
from jaxbayes.numerics.elementary import log
from jaxbayes.numerics.precision import ArrayLike, compiled, derived, public
from jaxbayes.numerics.pytree import Node, describe
from jaxbayes.numerics.quadrature import summaries
from jaxbayes.numerics.rows import align
from jaxbayes.numerics.support import REAL
from jaxbayes.numerics.unimodal import integrate_outward, reach

# G is cut off about 200 times the square of this from the centre. That changes it by a constant,
# which has no effect on the mean, and keeps it finite where E[τ²] is not.
_CUT_OFF = 1e5


class _SizeBiased(LocationScale):
    """G(z) = ∫ t g(t) dt from |z| outwards (P5G): the scale mixture with τ² p(τ) in place of p(τ)."""

    base: LocationScale

    kinks = (0.0,)
    singular: ClassVar[bool] = True

    def _log_standard(self, z: jax.Array) -> jax.Array:
        z = abs(z)
        start = self.base._log_reference(z)

        def log_ratio(step: jax.Array) -> jax.Array:
            return self.base._log_standard(z + step) - start

        end = reach(
            lambda step: log_ratio(step) + 2 * log(1 + step / (1 + z)), jnp.full_like(start, _CUT_OFF)
        )
        return start + log(
            integrate_outward(lambda step: (z + step) * jnp.exp(log_ratio(step)), end, 0.02, 128)
        )

    def _log_normaliser(self) -> Any:
        return self.base._log_normaliser()

    def _outline(self) -> tuple[Any, Any]:
        return self.base._outline()

    def _tail_exponent(self) -> Any:
        return jnp.maximum(self.base._tail_exponent() - 2, 0)


class Polson(Node):
    """The terms of Polson's representation, each computed on first use."""

    data: likelihoods.Location
    prior: LocationScale

    @derived
    def mean(self) -> jax.Array:
        """The posterior mean m - q₂′(0) / p(y) (P5). It loses digits under a very wide prior."""
        return self.prior.loc - self._shrinkage()

    @derived
    def score(self) -> jax.Array:
        """h′, which is also the slope of log p(θ̂ | a) with θ integrated out."""
        return score(self.data, self.prior)

    @derived
    def d(self) -> jax.Array:
        """D(θ̂), for which the mean is m - D h′ (P5D). A diagnostic: it can be 0/0, negative or infinite."""
        return self._shrinkage() / self.score

    @derived
    def mle(self) -> jax.Array:
        """θ̂, the global maximum of the likelihood. Where its top is flat, the middle of that."""
        data = self.data
        if isinstance(data.noise, distributions.Laplace):
            estimate = _weighted_median(data.y - data.noise.loc, 1 / data.noise.scale)
        else:
            estimate = map_rows(lambda rows: highest_point((rows.factor(REAL),))[0], data, 32)
        return jnp.where(data.usable, estimate, jnp.nan)

    @derived
    def ancillary(self) -> jax.Array:
        """a = y - θ̂, whose distribution does not depend on θ."""
        return self.data.y - self.mle[..., None]

    @compiled
    def log_conditional(self, mle: ArrayLike, theta: ArrayLike = 0.0) -> jax.Array:
        """log p(θ̂ | a, θ): the likelihood, shifted and normalised (P3)."""
        total = map_rows(
            lambda rows: summaries.moments((rows.factor(REAL),), REAL, 0).log_integral, self.data
        )
        return self.data.log_prob(self.mle - (jnp.asarray(mle) - jnp.asarray(theta))) - total

    def __repr__(self) -> str:
        return describe("Polson", {"mean": self.mean, "mle": self.mle, "d": self.d})

    def _shrinkage(self) -> jax.Array:
        """q₂′(0) / p(y), where q₂ is the marginal under G."""
        biased = _SizeBiased(self.prior.loc, self.prior.scale, self.prior._standard())
        odds = jnp.exp(log_marginal(self.data, biased) - log_marginal(self.data, self.prior))
        return self.prior.scale**2 * odds * score(self.data, biased)


@public
def polson(data: likelihoods.Location | likelihoods.Normal, prior: LocationScale) -> Polson:
    """Polson's (1991) representation, for location data and a symmetric prior.

    Example:
        >>> cauchy = likelihoods.Location([3.0], distributions.Cauchy())
        >>> print(f"{polson(cauchy, distributions.Cauchy()).mean:.6f}")
        1.500000
    """
    if isinstance(data, likelihoods.Normal):
        noise = distributions.Normal.unchecked(loc=0 * data.se[..., None], scale=data.se[..., None])
        data = likelihoods.Location.unchecked(y=data.estimate[..., None], noise=noise)
    if not isinstance(data, likelihoods.Location):
        raise ValueError(f"polson needs Location or Normal data, but got {type(data).__name__}")
    if not isinstance(prior, LocationScale) or isinstance(prior, distributions.Custom):
        raise ValueError(
            f"polson needs a scale mixture of normals as its prior, but got {type(prior).__name__}"
        )
    result = Polson(data, prior)
    return align(result, len(result.batch_shape))


def _weighted_median(values: jax.Array, weights: jax.Array) -> jax.Array:
    values, weights = jnp.broadcast_arrays(values, jnp.where(jnp.isnan(values), 0, weights))
    order = jnp.argsort(values, axis=-1)
    values, running = (
        jnp.take_along_axis(values, order, -1),
        jnp.take_along_axis(weights, order, -1).cumsum(axis=-1),
    )
    share = running / running[..., -1:]
    slack = 8 * jnp.finfo(share.dtype).eps
    low, high = (
        jnp.take_along_axis(values, jnp.argmax(share > 0.5 + s, axis=-1, keepdims=True), -1)
        for s in (-slack, slack)
    )
    return (low + high)[..., 0] / 2
