"""A rule with a fixed number of nodes, which it moves to where a density on the line has its mass.

It is the trapezoid rule in x = Σ asinh((t - peak) / width), over the two highest peaks. Nodes
are evenly spaced across a peak of any width, and ever sparser in the tails.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.loops import select, while_loop
from jaxbayes.core.precision import epsilon
from jaxbayes.numerics.elementary import softmax
from jaxbayes.numerics.roots import locate_root

_MOST_ROUNDS = 10
_WIDTH = 3.0  # of the map, in the peak's standard deviations
_WIDEST = 1.5  # a density of a log has features on this scale, however flat its top is


class Span(NamedTuple):
    """Where the nodes go."""

    peaks: jax.Array
    widths: jax.Array
    low: jax.Array
    high: jax.Array

    def nodes(self, count: int) -> tuple[jax.Array, jax.Array]:
        """The nodes, and the log of the length that each stands for."""

        def stretch(t: jax.Array) -> jax.Array:
            return xp.arcsinh((t[..., None] - self.peaks) / self.widths).sum(axis=-1)

        x = xp.linspace(stretch(self.low), stretch(self.high), count, dtype=self.low.dtype)

        def mismatch(t: jax.Array) -> tuple[jax.Array, jax.Array]:
            return stretch(t) - x, xp.rsqrt(self.widths**2 + (t[..., None] - self.peaks) ** 2).sum(axis=-1)

        start = xp.clip(self.peaks[0] + self.widths[0] * xp.sinh(x / 2), self.low, self.high)
        t = locate_root(mismatch, start, self.widths.min())
        return t, xp.log((x[1] - x[0]) / mismatch(t)[1])


class LineRule[T](NamedTuple):
    """Nodes, with the log density at each and whatever else was found there."""

    nodes: jax.Array
    log_steps: jax.Array
    log_density: jax.Array
    found: T


def place[T](
    evaluate: Callable[[jax.Array, LineRule[T]], tuple[jax.Array, T]], span: Span, first: LineRule[T]
) -> LineRule[T]:
    """Refine the span until it settles. `evaluate` gets new nodes and the last rule, to start from."""

    def refine(state: tuple[LineRule[T], Span, jax.Array, jax.Array]) -> Any:
        rule, span, _, rounds = state
        nodes, log_steps = span.nodes(len(rule.nodes))
        log_density, found = evaluate(nodes, rule)
        rule = LineRule(nodes, log_steps, xp.where(xp.isfinite(log_density), log_density, -np.inf), found)
        better, used = _span_for(nodes, rule.log_density)
        moved = abs(better.peaks - span.peaks) / better.widths + abs(xp.log(better.widths / span.widths)) / 2
        exact = aliasing(softmax(rule.log_density + log_steps)) < epsilon(nodes) ** 0.7
        return rule, better, (used == 0) | ((used > 0.7) & (exact | (moved < 0.2).all())), rounds + 1

    start: Any = first, span, np.False_, np.int32(0)
    return while_loop(lambda state: ~state[2] & (state[3] < _MOST_ROUNDS), refine, start)[0]


def aliasing(weights: jax.Array) -> jax.Array:
    """The relative error of a trapezoid rule on the last axis, whose weights sum to one.

    It falls about geometrically with the number of nodes, so coarser rules among them predict it.
    """
    turns = 2 * np.pi * np.arange(weights.shape[-1])

    def coarser(stride: int) -> jax.Array:
        real, imaginary = (
            (weights * f(turns / stride).astype(weights.dtype)).sum(-1) for f in (np.cos, np.sin)
        )
        return xp.hypot(real, imaginary)

    return 2 * xp.maximum(coarser(2) ** 2, coarser(3) ** 4)


def tail_rate(nodes: jax.Array, log_density: jax.Array) -> tuple[jax.Array, jax.Array]:
    """How fast the log density falls at its last finite node, and the larger share beyond either end."""
    finite = xp.isfinite(log_density)
    first, last = xp.argmax(finite), len(nodes) - 1 - xp.argmax(finite[::-1])
    rate = (log_density[last - 1] - log_density[last]) / (nodes[last] - nodes[last - 1])
    return rate, xp.exp(xp.maximum(log_density[first], log_density[last]) - log_density.max())


def _span_for(t: jax.Array, g: jax.Array) -> tuple[Span, jax.Array]:
    """The span that these values of the log density call for, and the share of the nodes within it."""
    depth = -0.65 * math.log(epsilon(t))
    beside_gap = (g[:-2] == -np.inf) | (g[2:] == -np.inf)  # where the arithmetic overflowed
    g = xp.maximum(g - g.max(), -(epsilon(t) ** -1.5))
    # A parabola through each node and its neighbours locates a peak between them.
    middles, slopes = (t[1:] + t[:-1]) / 2, xp.diff(g) / xp.diff(t)
    bend = xp.maximum(-xp.diff(slopes) / xp.diff(middles), epsilon(t))
    flat = xp.full_like(t[:1], epsilon(t))
    peaks = xp.concatenate([t[:1], xp.where(beside_gap, t[1:-1], middles[:-1] + slopes[:-1] / bend), t[-1:]])
    bend = xp.concatenate([flat, xp.where(beside_gap, flat, bend), flat])
    rise = bend * (peaks - t) ** 2 / 2
    is_peak = xp.append(True, slopes > 0) & xp.append(slopes <= 0, True)
    # A peak that the nodes do not resolve may be higher than its parabola.
    doubt = 0.1 * bend * xp.diff(middles)[np.arange(-1, len(t) - 1).clip(0, len(t) - 3)] ** 2
    heights = xp.where(is_peak, g + rise, -np.inf)
    best, places = xp.argmax(heights), np.arange(len(t))
    rivals = xp.where(heights + doubt + doubt[best] > heights[best] - depth, heights, -np.inf)
    rivals = xp.where(places == best, -np.inf, rivals)
    chosen = xp.stack([best, select(rivals.max() > -np.inf, xp.argmax(rivals), best)])

    # The upper tail must also hold the mean of exp(t).
    matters = (g + xp.maximum(t - peaks[best], 0) > -depth) | (places == chosen[0]) | (places == chosen[1])
    first, last = xp.argmax(matters), len(t) - 1 - xp.argmax(matters[::-1])
    widths = _WIDTH * xp.minimum(xp.rsqrt(bend[chosen]), _WIDEST)
    span = Span(peaks[chosen], widths, t[xp.maximum(first - 1, 0)], t[xp.minimum(last + 1, len(t) - 1)])
    return span, xp.where(xp.isnan(g).any(), 0, (last - first + 1) / len(t))
