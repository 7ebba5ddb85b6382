"""The arithmetic of a mixture, for one block of rows. Arrays are (components, rows, *event)."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import ndtri

from jaxbayes.core.layout import per_event
from jaxbayes.core.precision import epsilon
from jaxbayes.core.records import map_numbers
from jaxbayes.distributions.base import Distribution
from jaxbayes.numerics.elementary import log
from jaxbayes.numerics.roots import implicit_root, locate_root, with_slope
from jaxbayes.numerics.support import Support
from jaxbayes.numerics.tails import Sides, log_sum

_FEW_COMPONENTS = 16


class MixtureBlock(NamedTuple):
    """Weights that sum to one, and the components. Each part holds a run of components of one kind."""

    weights: jax.Array
    parts: tuple[Any, ...]
    log_weights: jax.Array | None = None
    """Left by `reweighted`, since a weight that underflows may still hold most of a far tail."""

    def each(self, function: Callable[[Any], jax.Array]) -> jax.Array:
        """The function's value for every component."""
        values = [function(part) for part in self.parts]
        rest = jnp.broadcast_shapes(*(x.shape[1:] for x in values))
        return jnp.concatenate([jnp.broadcast_to(x, x.shape[:1] + rest) for x in values])

    def average(self, values: jax.Array) -> jax.Array:
        """The weighted mean over components. One without weight may hold anything."""
        weights, finite = per_event(self.weights, values.ndim - 2), jnp.isfinite(values)
        weights = jnp.where(finite, weights, lax.stop_gradient(weights))
        return jnp.sum(weights * jnp.where((weights > 0) | finite, values, 0), axis=0)

    def reweighted(self, log_factors: jax.Array) -> tuple["MixtureBlock", jax.Array]:
        """The weights times the factors, normalised, and the log of what they summed to."""
        peak = lax.stop_gradient(jnp.max(jnp.where(self.weights > 0, log_factors, -jnp.inf), axis=0))
        # An infinite peak leaves the components that reach it.
        regular = jnp.isfinite(peak)
        ceiling = 0.5 * jnp.log(jnp.finfo(peak.dtype).max)
        excess = jnp.minimum(jnp.where(regular, log_factors - peak, 0), ceiling)
        weights = self.weights * jnp.where(~regular & (log_factors < peak), 0, jnp.exp(excess))
        total = weights.sum(axis=0)
        logs = self._logs() + jnp.where(
            regular, log_factors - peak, jnp.where(log_factors < peak, -jnp.inf, 0)
        )
        logs = jnp.where(self._logs() > -jnp.inf, logs - log(total), -jnp.inf)
        return MixtureBlock(weights * (1 / total), self.parts, logs), peak + log(total)

    def moments(self) -> tuple[jax.Array, jax.Array]:
        """The mean, and the variance: that within components plus that between them."""
        means = self.each(lambda part: part.mean)
        rough = lax.stop_gradient(self.average(means))
        rough = jnp.where(jnp.isfinite(rough), rough, 0)
        shift = self.average(means - rough)
        spread = self.each(lambda part: part.variance) + (means - (rough + shift)) ** 2
        return rough + shift, jnp.where(jnp.isinf(shift), jnp.inf, self.average(spread))

    def log_prob(self, value: jax.Array) -> jax.Array:
        """The log density: infinite at a point mass."""
        return self.reweighted(self.each(lambda part: part.log_prob(value[None])))[1]

    def cdf(self, value: jax.Array) -> jax.Array:
        """The probability of a value at most this large."""
        return jnp.minimum(self.average(self.each(lambda part: part.cdf(value[None]))), 1)

    def sides(self, value: jax.Array) -> Sides:
        """The mass on each side of a value."""
        parts = self._replace(parts=tuple(part._sides(value[None]) for part in self.parts))
        logs = per_event(self._logs(), value.ndim - 1)
        terms = (logs + parts.each(operator.itemgetter(side)) for side in range(3))
        return Sides(*(log_sum(jnp.where(logs == -jnp.inf, logs, x)) for x in terms))

    def ends(self) -> tuple[jax.Array, jax.Array]:
        """The quantiles at 0 and 1."""
        low, high = (
            self.each(lambda part, side=side: jnp.broadcast_to(part._ends()[side], part.mean.shape))  # type: ignore[misc]
            for side in (0, 1)
        )
        live = per_event(self.weights > 0, low.ndim - 2)
        return jnp.where(live, low, jnp.inf).min(axis=0), jnp.where(live, high, -jnp.inf).max(axis=0)

    def choose(self, uniforms: jax.Array) -> jax.Array:
        """The component that each uniform, of shape (draws, rows), falls in."""
        bounds = jnp.cumsum(self.weights, axis=0)
        return jnp.sum(bounds[:-1, None] < uniforms * bounds[-1], axis=0)

    def sample(self, key: jax.Array, uniforms: jax.Array) -> jax.Array:
        """Draws of shape (draws, rows, *event). The uniforms, (draws, rows), choose the components."""
        chosen, draws, first = self.choose(uniforms), jnp.zeros((), self.weights.dtype), 0
        for part, part_key in zip(self.parts, jax.random.split(key, len(self.parts)), strict=True):
            drawn = pick(part, chosen - first)._sample(part_key, chosen.shape + part.event_shape)
            draws = jnp.where(per_event(chosen >= first, len(part.event_shape)), drawn, draws)
            first += part.batch_shape[0]
        return draws

    def quantile(self, probability: jax.Array, *, atoms: bool) -> jax.Array:
        """The inverse of `cdf`. `atoms` says whether point masses are worth looking for."""
        whole = self._replace(parts=tuple(part._marginals() for part in self.parts))
        mean, variance = whole.moments()
        if not atoms:
            return jnp.where(variance == 0, mean, whole._solve(probability, variance == 0, alike=True))
        places = whole.each(lambda part: part.mean)
        is_atom = whole.each(lambda part: part.variance) == 0
        masses = jnp.where(is_atom, per_event(self.weights, places.ndim - 2), 0)
        above, reached = lax.stop_gradient(_first_atom(whole.cdf, places, masses, probability))
        at_above = jnp.where(places == above, masses, 0)
        hit = (reached - at_above.sum(axis=0) < probability) | (variance == 0)
        # The atoms below are known now, which leaves a smooth equation.
        rest = probability - jnp.where(places < above, masses, 0).sum(axis=0)
        smooth = whole._solve(jnp.where(hit, 0.5, rest), hit, is_atom)
        shares = lax.stop_gradient(at_above / jnp.maximum(at_above.sum(axis=0), jnp.finfo(mean.dtype).tiny))
        moving = jnp.where(shares > 0, shares * (places - lax.stop_gradient(places)), 0).sum(axis=0)
        return jnp.where(variance == 0, mean, jnp.where(hit, above + moving, smooth))

    def _logs(self) -> jax.Array:
        if self.log_weights is not None:
            return self.log_weights
        return jnp.where(self.weights > 0, log(jnp.where(self.weights > 0, self.weights, 1)), -jnp.inf)

    def _solve(
        self, mass: jax.Array, skip: jax.Array, is_atom: jax.Array | bool = False, *, alike: bool = False
    ) -> jax.Array:
        """Where the components that are no atoms hold this mass, by Halley's method."""
        support = hull(self.parts)
        start, width, finest = lax.stop_gradient(self._guess(mass, support, alike))

        def total(method: Callable[[Distribution], jax.Array]) -> jax.Array:
            return self.average(jnp.where(is_atom, 0, self.each(method)))

        def below(point: jax.Array) -> jax.Array:
            return total(lambda part: part._cdf(support.from_line(point)[None]))

        def density(point: jax.Array) -> jax.Array:
            value = support.from_line(point)
            return total(lambda part: jnp.exp(part._log_prob(value[None]) + support.log_stretch(value)))

        def mismatch(point: jax.Array) -> tuple[jax.Array, jax.Array]:
            held, (slope, bend) = below(point), with_slope(density)(point)
            # The logit is nearly straight in the tails, where the cdf itself is far from it.
            held = jnp.clip(held / available, 0, 1)
            gap = log(held * (available - mass) / ((1 - held) * mass))
            rate = slope / (available * held * (1 - held))
            curvature = bend / slope - rate * (1 - 2 * held)
            return gap, rate - jnp.clip(gap * curvature / 2, -rate / 2, rate / 2)

        available = total(lambda part: jnp.ones_like(part.mean))
        tolerance = epsilon(mass) ** 0.22 * finest
        root = locate_root(mismatch, jnp.where(skip, jnp.nan, start), width, tolerance=tolerance)
        root = jnp.where(skip, 0, root)
        return support.from_line(implicit_root(lambda x: jnp.where(skip, x, below(x) - mass), root))

    def _guess(
        self, probability: jax.Array, support: Support, alike: bool
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A start on the log or logit scale, the width of the whole there, and that of its finest part."""
        mean, variance = self.moments()
        variances = self.each(lambda part: part.variance)
        live = per_event(self.weights > 0, variances.ndim - 2) & (variances > 0)
        narrowest = jnp.where(live, variances, jnp.inf).min(axis=0)
        sd = jnp.sqrt(jnp.where(variance < jnp.inf, variance, jnp.where(narrowest < jnp.inf, narrowest, 1)))
        centre = jnp.where(jnp.isfinite(mean), mean, support.middle)
        width = sd * jnp.exp(-support.log_stretch(centre))
        start = support.to_line(centre) + width * ndtri(probability)
        if alike and len(self.weights) <= _FEW_COMPONENTS:  # one of them shows the shape of the whole
            first = map_numbers(lambda x, _: x[:1], self.parts[0])
            own = support.to_line(
                mean + sd * ((first._rough_quantile(probability) - first.mean) / first.sd)[0]
            )
            start = jnp.where(jnp.isfinite(own), own, start)
        start, width = (jnp.where(jnp.isfinite(x), x, 1) for x in (start, width))
        return start, width, width * jnp.clip(jnp.sqrt(narrowest) / sd, 1e-5, 1)


def pick(part: Distribution, index: jax.Array) -> Distribution:
    """A part's components at an index of shape (draws, rows)."""
    return map_numbers(
        lambda x, event_ndim: jnp.take_along_axis(x, per_event(index, event_ndim), axis=0, mode="clip"), part
    )


def hull(parts: tuple[Distribution, ...]) -> Support:
    """The least interval that holds the support of each."""
    return Support(min(part.support.low for part in parts), max(part.support.high for part in parts))


def _first_atom(
    cdf: Callable[[jax.Array], jax.Array], places: jax.Array, masses: jax.Array, probability: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The lowest atom at which the cdf reaches the probability, and the cdf there, by bisection."""
    places, masses, probability = lax.stop_gradient((places, masses, probability))

    def between(state: tuple[jax.Array, ...]) -> jax.Array:
        return (masses > 0) & (places > state[0]) & (places < state[1])

    def halve(state: Any) -> Any:
        (low, high, reached), left = state, between(state)
        middle = jnp.where(left, places, 0).sum(axis=0) / left.sum(axis=0)
        last = jnp.where(left, places, -jnp.inf).max(axis=0)
        atom = jnp.minimum(jnp.where(left & (places >= middle), places, jnp.inf).min(axis=0), last)
        mass = lax.stop_gradient(cdf(atom))
        up = mass >= probability - 4 * epsilon(mass) * probability
        lower, raise_ = left.any(axis=0) & up, left.any(axis=0) & ~up
        return jnp.where(raise_, atom, low), jnp.where(lower, atom, high), jnp.where(lower, mass, reached)

    far = jnp.full(jnp.broadcast_shapes(masses.shape[1:], probability.shape), jnp.inf, probability.dtype)
    return lax.while_loop(lambda state: between(state).any(), halve, (-far, far, far))[1:]
