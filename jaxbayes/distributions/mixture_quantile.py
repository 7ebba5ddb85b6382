"""The quantiles of a mixture: bisection over its point masses, and Halley's method between them."""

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
from jaxbayes.core.records import on_host
from jaxbayes.core.summaries import by_rows
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.centred import Centred
from jaxbayes.distributions.mixture_block import MixtureBlock, hull, pick
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.roots import implicit_root, locate_root
from jaxbayes.numerics.support import REAL, Support
from jaxbayes.numerics.tails import ndtri

_CHUNK, _MANY = 64, 512  # components


class _Outline(NamedTuple):
    mean: jax.Array
    variance: jax.Array
    finest: jax.Array
    """The square of the length over which the cdf is about quadratic."""


def mixture_quantile(block: MixtureBlock, probability: jax.Array, *, atoms: bool) -> jax.Array:
    """The inverse of the block's cdf. `atoms` says whether point masses are worth looking for."""
    if len(block.weights) == 1:
        return block.parts[0].quantile(probability[None])[0]
    block = block._replace(parts=tuple(part._marginals() for part in block.parts))
    places, variances = block.component_moments()
    mean, variance = block.combined(places, variances)
    # After a step h, a component of weight w and sd s leaves an error of about w (h / s)³.
    weights = per_event(block.weights, variances.ndim - 2)
    squares = xp.where(variances > 0, ratio(variances, xp.cbrt(weights) ** 2, np.inf), np.inf)
    outline = xp.stop_gradient(_Outline(mean, variance, squares.min(axis=0)))
    if not atoms:
        return xp.where(variance == 0, mean, _solve(block, probability, outline, variance == 0, None))
    is_atom = variances == 0
    masses = xp.where(is_atom, weights, 0)
    above, reached = xp.stop_gradient(_first_atom(block.cdf, places, masses, probability))
    at_above = xp.where(places == above, masses, 0)
    hit = (reached - at_above.sum(axis=0) < probability) | (variance == 0)
    # The atoms below are known now, which leaves a smooth equation.
    rest = probability - xp.where(places < above, masses, 0).sum(axis=0)
    smooth = _solve(block, xp.where(hit, 0.5, rest), outline, hit, is_atom)
    shares = xp.stop_gradient(at_above / xp.maximum(at_above.sum(axis=0), np.finfo(mean.dtype).tiny))
    moving = xp.where(shares > 0, shares * (places - xp.stop_gradient(places)), 0).sum(axis=0)
    return xp.where(variance == 0, mean, xp.where(hit, above + moving, smooth))


def _solve(
    block: MixtureBlock, mass: jax.Array, outline: _Outline, skip: jax.Array, is_atom: jax.Array | None
) -> jax.Array:
    """Where the components that are no atoms hold this mass."""
    support = hull(block.parts)
    start, width, finest = xp.stop_gradient(_guess(block, mass, outline, support, alike=is_atom is None))
    limits, nudge = _representable(support, mass.dtype), epsilon(mass) ** (1 / 3) * finest

    def total(some: MixtureBlock, values: jax.Array) -> jax.Array:
        return some.average(values if is_atom is None else xp.where(is_atom, 0, values))

    def sums(some: MixtureBlock, point: jax.Array) -> list[jax.Array]:
        """The mass below a point on the line, and the density there and a nudge further."""
        values = support.from_line(point), support.from_line(point + nudge)
        held, *logs = some.several(lambda part: _cdf_and_densities(part, values[0][None], values[1][None]))
        densities = (xp.exp(x + support.log_stretch(v)) for x, v in zip(logs, values, strict=True))
        return [total(some, x) for x in (held, *densities)]

    is_long = is_atom is None and len(block.parts) == 1 and len(block.weights) > _MANY
    chunks = _Chunks.of(block, epsilon(mass) ** 0.4 * xp.minimum(mass, 1 - mass)) if is_long else None
    available = 1.0 if is_atom is None else total(block, xp.ones_like(is_atom, mass.dtype))

    def mismatch(point: jax.Array) -> tuple[jax.Array, jax.Array]:
        inside = xp.clip(point, *limits)
        held, slope, nudged = sums(block, inside) if chunks is None else chunks.sum(sums, inside)
        # The logit is nearly straight in the tails, where the cdf itself is far from it.
        held = xp.clip(held / available, 0, 1)
        gap = xp.log(held * (available - mass) / ((1 - held) * mass))
        rate = slope / (available * held * (1 - held))
        curvature = (nudged / slope - 1) / nudge - rate * (1 - 2 * held)
        # A root beyond the limits rounds to the end of the support, so the search can stop.
        beyond = (point != inside) & ((point < inside) == (gap > 0))
        return xp.where(beyond, 0, gap), rate - xp.clip(gap * curvature / 2, -rate / 2, rate / 2)

    def excess(point: jax.Array) -> jax.Array:
        return xp.where(skip, point, total(block, block.component_cdfs(support.from_line(point))) - mass)

    root = locate_root(
        mismatch, xp.where(skip, np.nan, start), width, tolerance=epsilon(mass) ** 0.22 * finest
    )
    underflows = root < limits[0]  # the search stopped anywhere, and the cdf has no slope there
    skip = skip | underflows
    value = support.from_line(implicit_root(excess, xp.where(skip, 0, root)))
    return xp.where(underflows, support.low, value)


class _Chunks(NamedTuple):
    """Many components, heaviest first, of which only the first chunks matter. The rest have no weight."""

    weights: jax.Array
    part: Any
    needed: jax.Array

    @classmethod
    def of(cls, block: MixtureBlock, negligible: jax.Array) -> _Chunks:
        """The lightest components, up to a `negligible` weight in all, are left out."""
        weights, part, negligible = xp.stop_gradient((block.weights, block.parts[0], negligible))
        order = xp.argsort(-weights, axis=0)
        weights = xp.take_along_axis(weights, order, 0)
        count = (xp.cumsum(weights[::-1], axis=0) > negligible).sum(axis=0).max()
        size = max(int(count), 1) if on_host(count) else _CHUNK
        weights = xp.where(np.arange(len(weights))[:, None] < count, weights, 0)
        weights, order = (xp.pad(x, [(0, -len(x) % size), (0, 0)]) for x in (weights, order))
        weights, part = jax.tree.map(
            lambda x: x.reshape(-1, size, *x.shape[1:]), (weights / weights.sum(axis=0), pick(part, order))
        )
        return cls(weights, part, -(-count // size))

    def sum(self, function: Callable[..., list[jax.Array]], point: jax.Array) -> list[jax.Array]:
        """`function(chunk, point)`, which gives three arrays like the point, added over the chunks."""

        def add(state: tuple[Any, list[jax.Array]]) -> tuple[Any, list[jax.Array]]:
            weights, part = jax.tree.map(lambda x: xp.take(x, state[0], axis=0), self[:2])
            found = function(MixtureBlock(weights, (part,)), point)
            return state[0] + 1, jax.tree.map(operator.add, state[1], found)

        start = xp.zeros_like(self.needed), [xp.zeros_like(point)] * 3
        return while_loop(lambda state: state[0] < self.needed, add, start)[1]


def _guess(
    block: MixtureBlock, probability: jax.Array, outline: _Outline, support: Support, *, alike: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A start on the log or logit scale, the scale of the whole there, and that of its finest part."""
    mean, variance, finest = outline
    if support != REAL:  # where a variance barely exists, it says nothing of the width
        finest = xp.fmin(finest, xp.where(mean > 0, mean**2, np.inf))
    sd = xp.sqrt(xp.where(variance < np.inf, variance, xp.where(finest < np.inf, finest, 1)))
    centre = xp.where(xp.isfinite(mean), mean, support.middle)
    width = sd * xp.exp(-support.log_stretch(centre))
    start = support.to_line(centre) + width * ndtri(probability)
    if alike and isinstance(block.parts[0], Centred):  # the heaviest shows the shape of the whole
        heaviest = pick(block.parts[0], per_event(block.weights.argmax(axis=0)[None], mean.ndim - 1))
        own = support.to_line(mean + sd * _rough_score(heaviest, probability[None])[0])
        start = xp.where(xp.isfinite(own), own, start)
    start, width = (xp.where(xp.isfinite(x), x, 1) for x in (start, width))
    # A wide density on the log scale has an exponential tail, whose length is the width squared.
    scale = width if support == REAL else width * xp.clip(width, 1, 100)
    return start, scale, width * xp.clip(xp.sqrt(finest) / sd, 1e-5, 1)


@by_rows
def _cdf_and_densities(part: Distribution, value: jax.Array, other: jax.Array) -> tuple[jax.Array, ...]:
    """The cdf at a value, and the log density there and at another."""
    return part._cdf(value), *part._log_prob(xp.stack([value, other]))


@by_rows
def _rough_score(part: Centred, probability: jax.Array) -> jax.Array:
    return (part._rough_quantile(probability) - part._mean()) / xp.sqrt(part._variance())


def _representable(support: Support, dtype: np.dtype[Any]) -> tuple[float, float]:
    """The range of the log or logit over which a value is distinct from the ends of the support."""
    if support == REAL:
        return support
    info = np.finfo(dtype)
    low, high = (math.log(info.eps if math.isfinite(end) and end else 4 * info.tiny) for end in support)
    return low, -high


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
