"""The arithmetic of a mixture, for one block of rows. Arrays are (components, rows, *event).

The components are reached through `by_rows`, so on host data no program depends on their number.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.layout import per_event
from jaxbayes.core.loops import while_loop
from jaxbayes.core.precision import epsilon
from jaxbayes.core.records import map_numbers, on_host
from jaxbayes.core.summaries import by_rows
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.centred import Centred
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.roots import implicit_root, locate_root
from jaxbayes.numerics.support import REAL, Support
from jaxbayes.numerics.tails import Sides, log_sum, ndtri

_Outline = tuple[jax.Array, jax.Array, jax.Array]
"""A mixture's mean and variance, and the squared length over which its cdf is about quadratic."""


class MixtureBlock(NamedTuple):
    """Weights that sum to one, and the components. Each part holds a run of components of one kind."""

    weights: jax.Array
    parts: tuple[Any, ...]
    log_weights: jax.Array | None = None
    """Left by `reweighted`, since a weight that underflows may still hold most of a far tail."""

    def each(self, function: Callable[[Any], jax.Array]) -> jax.Array:
        """The function's value for every component."""
        values = [function(part) for part in self.parts]
        if len(values) == 1:
            return values[0]
        rest = xp.broadcast_shapes(*(x.shape[1:] for x in values))
        return xp.concatenate([xp.broadcast_to(x, x.shape[:1] + rest) for x in values])

    def several(self, function: Callable[[Any], Any]) -> list[jax.Array]:
        """`each`, for a function that gives a tuple."""
        results = self._replace(parts=tuple(map(function, self.parts)))
        return [results.each(operator.itemgetter(i)) for i in range(len(results.parts[0]))]

    def average(self, values: jax.Array) -> jax.Array:
        """The weighted mean over components. One without weight may hold anything."""
        weights, finite = per_event(self.weights, values.ndim - 2), xp.isfinite(values)
        if on_host(finite) and finite.all():
            return xp.sum(weights * values, axis=0)
        weights = xp.where(finite, weights, xp.stop_gradient(weights))
        return xp.sum(weights * xp.where((weights > 0) | finite, values, 0), axis=0)

    def reweighted(self, log_factors: jax.Array) -> tuple[MixtureBlock, jax.Array]:
        """The weights times the factors, normalised, and the log of what they summed to."""
        peak = xp.stop_gradient(xp.max(xp.where(self.weights > 0, log_factors, -np.inf), axis=0))
        # An infinite peak leaves the components that reach it.
        regular = xp.isfinite(peak)
        ceiling = 0.5 * math.log(np.finfo(peak.dtype).max)
        excess = xp.minimum(xp.where(regular, log_factors - peak, 0), ceiling)
        weights = self.weights * xp.where(~regular & (log_factors < peak), 0, xp.exp(excess))
        total = weights.sum(axis=0)
        logs = self._logs() + xp.where(regular, log_factors - peak, xp.where(log_factors < peak, -np.inf, 0))
        logs = xp.where(self._logs() > -np.inf, logs - xp.log(total), -np.inf)
        return MixtureBlock(weights * (1 / total), self.parts, logs), peak + xp.log(total)

    def moments(self) -> tuple[jax.Array, jax.Array]:
        """The mean, and the variance: that within components plus that between them."""
        return self._combined(*self.several(_moments))

    def _combined(self, means: jax.Array, variances: jax.Array) -> tuple[jax.Array, jax.Array]:
        rough = xp.stop_gradient(self.average(means))
        rough = xp.where(xp.isfinite(rough), rough, 0)
        shift = self.average(means - rough)
        spread = variances + (means - (rough + shift)) ** 2
        return rough + shift, xp.where(xp.isinf(shift), np.inf, self.average(spread))

    def log_prob(self, value: jax.Array) -> jax.Array:
        """The log density: infinite at a point mass."""
        return self.reweighted(self.each(lambda part: _log_prob(part, value[None])))[1]

    def cdf(self, value: jax.Array) -> jax.Array:
        """The probability of a value at most this large."""
        return xp.minimum(self.average(self.each(lambda part: _cdf(part, value[None]))), 1)

    def sides(self, value: jax.Array) -> Sides:
        """The mass on each side of a value."""
        logs = per_event(self._logs(), value.ndim - 1)
        terms = (logs + side for side in self.several(lambda part: _sides(part, value[None])))
        return Sides(*(log_sum(xp.where(logs == -np.inf, logs, x)) for x in terms))

    def ends(self) -> tuple[jax.Array, jax.Array]:
        """The quantiles at 0 and 1."""
        low, high = self.several(_ends)
        live = per_event(self.weights > 0, low.ndim - 2)
        return xp.where(live, low, np.inf).min(axis=0), xp.where(live, high, -np.inf).max(axis=0)

    def choose(self, uniforms: jax.Array) -> jax.Array:
        """The component that each uniform, of shape (draws, rows), falls in."""
        bounds = xp.cumsum(self.weights, axis=0)
        return xp.sum(bounds[:-1, None] < uniforms * bounds[-1], axis=0)

    def sample(self, key: jax.Array, uniforms: jax.Array) -> jax.Array:
        """Draws of shape (draws, rows, *event). The uniforms, (draws, rows), choose the components."""
        chosen, draws, first = self.choose(uniforms), xp.zeros((), self.weights.dtype), 0
        for part, part_key in zip(self.parts, jax.random.split(key, len(self.parts)), strict=True):
            drawn = pick(part, chosen - first)._sample(part_key, chosen.shape + part.event_shape)
            draws = xp.where(per_event(chosen >= first, len(part.event_shape)), drawn, draws)
            first += part.batch_shape[0]
        return draws

    def quantile(self, probability: jax.Array, *, atoms: bool) -> jax.Array:
        """The inverse of `cdf`. `atoms` says whether point masses are worth looking for."""
        if len(self.weights) == 1:
            return self.parts[0].quantile(probability[None])[0]
        whole = self._replace(parts=tuple(part._marginals() for part in self.parts))
        places, variances = whole.several(_moments)
        mean, variance = whole._combined(places, variances)
        # After a step h, a component of weight w and sd s leaves an error of about w (h / s)³.
        weights = per_event(self.weights, variances.ndim - 2)
        squares = xp.where(variances > 0, ratio(variances, xp.cbrt(weights) ** 2, np.inf), np.inf)
        outline = xp.stop_gradient((mean, variance, squares.min(axis=0)))
        if not atoms:
            return xp.where(variance == 0, mean, whole._solve(probability, outline, variance == 0, None))
        is_atom = variances == 0
        masses = xp.where(is_atom, weights, 0)
        above, reached = xp.stop_gradient(_first_atom(whole.cdf, places, masses, probability))
        at_above = xp.where(places == above, masses, 0)
        hit = (reached - at_above.sum(axis=0) < probability) | (variance == 0)
        # The atoms below are known now, which leaves a smooth equation.
        rest = probability - xp.where(places < above, masses, 0).sum(axis=0)
        smooth = whole._solve(xp.where(hit, 0.5, rest), outline, hit, is_atom)
        shares = xp.stop_gradient(at_above / xp.maximum(at_above.sum(axis=0), np.finfo(mean.dtype).tiny))
        moving = xp.where(shares > 0, shares * (places - xp.stop_gradient(places)), 0).sum(axis=0)
        return xp.where(variance == 0, mean, xp.where(hit, above + moving, smooth))

    def _logs(self) -> jax.Array:
        if self.log_weights is not None:
            return self.log_weights
        return xp.where(self.weights > 0, xp.log(xp.where(self.weights > 0, self.weights, 1)), -np.inf)

    def _solve(
        self, mass: jax.Array, outline: _Outline, skip: jax.Array, is_atom: jax.Array | None
    ) -> jax.Array:
        """Where the components that are no atoms hold this mass, by Halley's method."""
        support = hull(self.parts)
        start, width, finest = xp.stop_gradient(self._guess(mass, outline, support, alike=is_atom is None))
        limits = _representable(support, mass.dtype)
        nudge = epsilon(mass) ** (1 / 3) * finest

        def total(values: jax.Array) -> jax.Array:
            return self.average(values if is_atom is None else xp.where(is_atom, 0, values))

        def below(point: jax.Array) -> jax.Array:
            return total(self.each(lambda part: _cdf(part, support.from_line(point)[None])))

        def mismatch(point: jax.Array) -> tuple[jax.Array, jax.Array]:
            inside = xp.clip(point, *limits)
            values = support.from_line(inside), support.from_line(inside + nudge)
            held, *logs = self.several(
                lambda part: _cdf_and_densities(part, values[0][None], values[1][None])
            )
            slope, nudged = (
                total(xp.exp(x + support.log_stretch(v))) for x, v in zip(logs, values, strict=True)
            )
            # The logit is nearly straight in the tails, where the cdf itself is far from it.
            held = xp.clip(total(held) / available, 0, 1)
            gap = xp.log(held * (available - mass) / ((1 - held) * mass))
            rate = slope / (available * held * (1 - held))
            curvature = (nudged / slope - 1) / nudge - rate * (1 - 2 * held)
            # A root beyond the limits rounds to the end of the support, so the search can stop.
            beyond = (point != inside) & ((point < inside) == (gap > 0))
            return xp.where(beyond, 0, gap), rate - xp.clip(gap * curvature / 2, -rate / 2, rate / 2)

        available = 1.0 if is_atom is None else total(xp.ones_like(is_atom, mass.dtype))
        tolerance = epsilon(mass) ** 0.22 * finest
        root = locate_root(mismatch, xp.where(skip, np.nan, start), width, tolerance=tolerance)
        underflows = root < limits[0]  # the search stopped anywhere, and the cdf has no slope there
        skip = skip | underflows
        root = xp.where(skip, 0, root)
        value = support.from_line(implicit_root(lambda x: xp.where(skip, x, below(x) - mass), root))
        return xp.where(underflows, support.low, value)

    def _guess(
        self, probability: jax.Array, outline: _Outline, support: Support, *, alike: bool
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A start on the log or logit scale, the scale of the whole there, and that of its finest part."""
        mean, variance, narrowest = outline
        if support != REAL:  # where a variance barely exists, it says nothing of the width
            narrowest = xp.fmin(narrowest, xp.where(mean > 0, mean**2, np.inf))
        sd = xp.sqrt(xp.where(variance < np.inf, variance, xp.where(narrowest < np.inf, narrowest, 1)))
        centre = xp.where(xp.isfinite(mean), mean, support.middle)
        width = sd * xp.exp(-support.log_stretch(centre))
        start = support.to_line(centre) + width * ndtri(probability)
        if alike and isinstance(self.parts[0], Centred):  # the heaviest shows the shape of the whole
            heaviest = per_event(self.weights.argmax(axis=0)[None], mean.ndim - 1)
            own = support.to_line(
                mean + sd * _rough_score(pick(self.parts[0], heaviest), probability[None])[0]
            )
            start = xp.where(xp.isfinite(own), own, start)
        start, width = (xp.where(xp.isfinite(x), x, 1) for x in (start, width))
        # A wide density on the log scale has an exponential tail, whose length is the width squared.
        scale = width if support == REAL else width * xp.clip(width, 1, 100)
        return start, scale, width * xp.clip(xp.sqrt(narrowest) / sd, 1e-5, 1)


@by_rows
def _moments(part: Distribution) -> tuple[jax.Array, jax.Array]:
    return _on_cells(part, part._mean(), part._variance())


@by_rows
def _ends(part: Distribution) -> tuple[jax.Array, jax.Array]:
    return _on_cells(part, *part._ends())


@by_rows
def _cdf_and_densities(part: Distribution, value: jax.Array, other: jax.Array) -> tuple[jax.Array, ...]:
    """The cdf at a value, and the log density there and at another."""
    return part._cdf(value), *part._log_prob(xp.stack([value, other]))


@by_rows
def _rough_score(part: Centred, probability: jax.Array) -> jax.Array:
    return (part._rough_quantile(probability) - part._mean()) / xp.sqrt(part._variance())


_log_prob = by_rows(lambda part, value: part._log_prob(value))
_cdf = by_rows(lambda part, value: part._cdf(value))
_sides = by_rows(lambda part, value: part._sides(value))


def _on_cells(part: Distribution, first: Any, second: Any) -> tuple[jax.Array, jax.Array]:
    shape = part.batch_shape + part.event_shape
    return xp.broadcast_to(first, shape), xp.broadcast_to(second, shape)


def pick[D: Distribution](part: D, index: jax.Array) -> D:
    """A part's components at an index of shape (draws, rows)."""
    return map_numbers(lambda x, event_ndim: take(x, per_event(index, event_ndim), 0), part)


def take(array: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    """`take_along_axis`, where an index is clipped so that a shared parameter serves every component."""
    return xp.take_along_axis(array, xp.clip(index, 0, array.shape[axis] - 1), axis)


def _representable(support: Support, dtype: np.dtype[Any]) -> tuple[float, float]:
    """The range of the log or logit over which a value is distinct from the ends of the support."""
    if support == REAL:
        return support
    info = np.finfo(dtype)
    low, high = (math.log(info.eps if math.isfinite(end) and end else 4 * info.tiny) for end in support)
    return low, -high


def hull(parts: tuple[Distribution, ...]) -> Support:
    """The least interval that holds the support of each."""
    return Support(min(part.support.low for part in parts), max(part.support.high for part in parts))


def _first_atom(
    cdf: Callable[[jax.Array], jax.Array], places: jax.Array, masses: jax.Array, probability: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The lowest atom at which the cdf reaches the probability, and the cdf there, by bisection."""
    places, masses, probability = xp.stop_gradient((places, masses, probability))

    def between(state: tuple[jax.Array, ...]) -> jax.Array:
        return (masses > 0) & (places > state[0]) & (places < state[1])

    def halve(state: Any) -> Any:
        (low, high, reached), left = state, between(state)
        middle = xp.where(left, places, 0).sum(axis=0) / left.sum(axis=0).astype(places.dtype)
        last = xp.where(left, places, -np.inf).max(axis=0)
        atom = xp.minimum(xp.where(left & (places >= middle), places, np.inf).min(axis=0), last)
        mass = xp.stop_gradient(cdf(atom))
        up = mass >= probability - 4 * epsilon(mass) * probability
        lower, raise_ = left.any(axis=0) & up, left.any(axis=0) & ~up
        return xp.where(raise_, atom, low), xp.where(lower, atom, high), xp.where(lower, mass, reached)

    far = xp.full_like(masses[0] + places[0] + probability, np.inf)
    return while_loop(lambda state: between(state).any(), halve, (-far, far, far))[1:]
