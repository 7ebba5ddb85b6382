"""Polson's representation of the posterior mean, for priors that are scale mixtures of normals."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import distributions, likelihoods
from jaxbayes.core.blocks import map_rows
from jaxbayes.core.kernels import kernel
from jaxbayes.core.layout import align, per_event
from jaxbayes.core.precision import ArrayLike, as_array, derived, public
from jaxbayes.core.records import Node, describe
from jaxbayes.core.rules import Rule, enforce
from jaxbayes.distributions.location_scale import LocationScale, Symmetric
from jaxbayes.inference.engines.choose import posterior
from jaxbayes.inference.representations.modes import highest_point
from jaxbayes.inference.representations.scores import keeps_digits, marginal_and_score, score
from jaxbayes.numerics.quadrature import summaries
from jaxbayes.numerics.quadrature.integrand import Integrand
from jaxbayes.numerics.support import REAL

# The trapezoid rule in the log of the distance past |z|, which is squeezed on the left. It ends
# near 1e12: that changes G by a constant, which has no effect on the mean, and keeps it finite.
_GRID, _SPACING = np.linspace(-3.4, 37, 203, retstep=True)
_STEPS = 1e-4 * np.exp(_GRID - np.exp(-_GRID))
_WEIGHTS = _SPACING * _STEPS * (1 + np.exp(-_GRID))
_SLOW_ROW = 4096  # cells: each quadrature node needs all of those steps, so few rows fit in a block


class _SizeBiased(Symmetric, init=False):
    """G(z) = ∫ t g(t) dt from |z| outwards (P5G): the scale mixture with τ² p(τ) in place of p(τ)."""

    base: LocationScale

    kinks = (0.0,)
    singular: ClassVar[bool] = True

    def _log_standard(self, z: jax.Array) -> jax.Array:
        steps, weights = (per_event(jnp.asarray(x, z.dtype), z.ndim) for x in (_STEPS, _WEIGHTS))
        beyond = abs(z) + steps
        return jax.nn.logsumexp(self.base._log_standard(beyond), axis=0, b=weights * beyond)

    def _log_normaliser(self) -> Any:
        return self.base._log_normaliser()

    def _outline(self) -> tuple[Any, Any]:
        return self.base._outline()

    def _tail_exponent(self) -> Any:
        return jnp.maximum(self.base._tail_exponent() - 2, 0)


def _in_short_blocks(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel with short blocks: a row costs milliseconds, so padding a long one would be slow."""
    return public(kernel(function, blocks=lambda count, _: 8 if count <= 256 else 64))


def _term(function: Callable[[Any], jax.Array]) -> derived[jax.Array]:
    return derived(function, _in_short_blocks)


class Polson(Node):
    """The terms of Polson's representation, each computed on first use."""

    data: likelihoods.Location
    prior: LocationScale

    documented = "ancillary d data log_conditional mean mle prior score"

    @_term
    def mean(self) -> jax.Array:
        """The posterior mean m - q₂′(0) / p(y) (P5). Where that cancels, it comes from `posterior`."""
        return map_rows(_mean, (self.data, self.prior), _SLOW_ROW)

    @_term
    def score(self) -> jax.Array:
        """h′, which is also the slope of log p(θ̂ | a) with θ integrated out."""
        return score(self.data, self.prior)

    @property
    def d(self) -> jax.Array:
        """D(θ̂), for which the mean is m - D h′ (P5D). A diagnostic: it can be 0/0, negative or infinite."""
        return public(lambda loc, mean, slope: (loc - mean) / slope)(self.prior.loc, self.mean, self.score)

    @_term
    def mle(self) -> jax.Array:
        """θ̂, the global maximum of the likelihood. Where its top is flat, the middle of that."""
        data = self.data
        if isinstance(data.noise, distributions.Laplace):
            estimate = _weighted_median(data.y - data.noise.loc, 1 / data.noise.scale)
        else:
            estimate = map_rows(lambda rows: highest_point((rows.factor(REAL),))[0], data, 32)
        return jnp.where(data.usable, estimate, jnp.nan)

    @property
    def ancillary(self) -> jax.Array:
        """a = y - θ̂, whose distribution does not depend on θ."""
        return public(lambda y, mle: y - mle[..., None])(self.data.y, self.mle)

    def log_conditional(self, mle: ArrayLike, theta: ArrayLike = 0.0) -> jax.Array:
        """log p(θ̂ | a, θ): the likelihood, shifted and normalised (P3)."""
        return _log_conditional(self, as_array(mle), as_array(theta))

    def __repr__(self) -> str:
        return describe("Polson", {"mean": self.mean, "mle": self.mle, "d": self.d})


@_in_short_blocks
def _log_conditional(terms: Polson, mle: jax.Array, theta: jax.Array) -> jax.Array:
    total = map_rows(lambda rows: summaries.moments(Integrand((rows.factor(REAL),))).log_integral, terms.data)
    return terms.data.log_prob(terms.mle - (mle - theta)) - total


def _mean(rows: tuple[likelihoods.Location, LocationScale]) -> jax.Array:
    found, sound, exact = _by_score(*rows)
    return jnp.where(sound, found, exact)


def _by_score(data: likelihoods.Location, prior: LocationScale) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The representation's mean, whether it keeps its digits, and the posterior's own."""
    biased = _SizeBiased.unchecked(loc=prior.loc, scale=prior.scale, base=prior._standard().harmless())
    log_biased, slope = marginal_and_score(data, biased)
    exact = posterior(data, prior)
    weight = prior.scale**2 * jnp.exp(log_biased - exact.log_marginal)
    for rule in _mixture_rules(prior):
        weight = jnp.where(rule.broken, jnp.nan, weight)
    return prior.loc - weight * slope, keeps_digits(weight, weight * slope, exact.variance), exact.mean


def _mixture_rules(prior: LocationScale) -> list[Rule]:
    power = prior.parameters().get("power")
    return [] if power is None else [Rule("power", "be at most 2 in a scale mixture", power, power > 2)]


@public
def polson(data: likelihoods.Location | likelihoods.Normal, prior: LocationScale) -> Polson:
    """Polson's (1991) representation, for location data and a symmetric prior.

    Args:
        data: `Location` data.
        prior: a symmetric `LocationScale`.

    Example:
        >>> cauchy = likelihoods.Location([3.0], dist.Cauchy())
        >>> print(f"{jb.polson(cauchy, dist.Cauchy()).mean:.6f}")
        1.500000
    """
    if isinstance(data, likelihoods.Normal):
        noise = distributions.Normal.unchecked(loc=0 * data.se[..., None], scale=data.se[..., None])
        data = likelihoods.Location.unchecked(y=data.estimate[..., None], noise=noise)
    if not isinstance(data, likelihoods.Location):
        raise ValueError(f"polson needs Location or Normal data, but got {type(data).__name__}")
    if not isinstance(prior, Symmetric | distributions.ScaleMixture):
        raise ValueError(
            f"polson needs a scale mixture of normals as its prior, but got {type(prior).__name__}"
        )
    enforce(*_mixture_rules(prior))
    result = Polson(data, prior)
    return align(result, len(result.batch_shape))


def _weighted_median(values: jax.Array, weights: jax.Array) -> jax.Array:
    values, weights = jnp.broadcast_arrays(values, jnp.where(jnp.isnan(values), 0, weights))
    order = jnp.argsort(values, axis=-1)
    values = jnp.take_along_axis(values, order, -1)
    running = jnp.take_along_axis(weights, order, -1).cumsum(axis=-1)
    share = running / running[..., -1:]
    slack = 8 * jnp.finfo(share.dtype).eps
    low, high = (
        jnp.take_along_axis(values, jnp.argmax(share > 0.5 + s, axis=-1, keepdims=True), -1)
        for s in (-slack, slack)
    )
    return (low + high)[..., 0] / 2
