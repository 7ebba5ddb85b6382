"""A rule with a fixed number of nodes, which it moves to where a density on the line has its mass.

It is the trapezoid rule in x = Σ asinh((t - peak) / width), over the two highest peaks. Nodes
are evenly spaced across a peak of any width, and ever sparser in the tails.
"""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.core.loops import select
from jaxbayes.core.precision import epsilon
from jaxbayes.numerics.roots import locate_root, with_slope

T = TypeVar("T")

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
            return jnp.arcsinh((t[..., None] - self.peaks) / self.widths).sum(axis=-1)

        x = jnp.linspace(stretch(self.low), stretch(self.high), count)
        start = jnp.clip(self.peaks[0] + self.widths[0] * jnp.sinh(x / 2), self.low, self.high)
        t = locate_root(with_slope(lambda t: stretch(t) - x), start, self.widths.min())
        return t, jnp.log((x[1] - x[0]) / with_slope(stretch)(t)[1])


class Rule(NamedTuple, Generic[T]):
    """Nodes, with the log density at each and whatever else was found there."""

    nodes: jax.Array
    log_steps: jax.Array
    log_density: jax.Array
    found: T


def place(
    evaluate: Callable[[jax.Array, Rule[T]], tuple[jax.Array, T]], span: Span, first: Rule[T]
) -> Rule[T]:
    """Refine the span until it settles. `evaluate` gets new nodes and the last rule, to start from."""

    def refine(state: tuple[Rule[T], Span, jax.Array, jax.Array]) -> Any:
        rule, span, _, rounds = state
        nodes, log_steps = span.nodes(len(rule.nodes))
        log_density, found = evaluate(nodes, rule)
        rule = Rule(nodes, log_steps, jnp.where(jnp.isfinite(log_density), log_density, -jnp.inf), found)
        better, used = _survey(nodes, rule.log_density)
        moved = abs(better.peaks - span.peaks) / better.widths + abs(jnp.log(better.widths / span.widths)) / 2
        exact = aliasing(jax.nn.softmax(rule.log_density + log_steps)) < epsilon(nodes) ** 0.7
        return rule, better, (used == 0) | ((used > 0.7) & (exact | (moved < 0.2).all())), rounds + 1

    start = first, span, jnp.array(False), jnp.zeros((), jnp.int32)
    return lax.while_loop(lambda state: ~state[2] & (state[3] < _MOST_ROUNDS), refine, start)[0]


def aliasing(weights: jax.Array) -> jax.Array:
    """The relative error of a trapezoid rule on the last axis, whose weights sum to one.

    It falls about geometrically with the number of nodes, so coarser rules among them predict it.
    """
    turns = 2 * np.pi * np.arange(weights.shape[-1])

    def coarser(stride: int) -> jax.Array:
        real, imaginary = (
            (weights * f(turns / stride).astype(weights.dtype)).sum(-1) for f in (np.cos, np.sin)
        )
        return jnp.hypot(real, imaginary)

    return 2 * jnp.maximum(coarser(2) ** 2, coarser(3) ** 4)


def tail_rate(nodes: jax.Array, log_density: jax.Array) -> tuple[jax.Array, jax.Array]:
    """How fast the log density falls at its last finite node, and the larger share beyond either end."""
    finite = jnp.isfinite(log_density)
    first, last = jnp.argmax(finite), len(nodes) - 1 - jnp.argmax(finite[::-1])
    rate = (log_density[last - 1] - log_density[last]) / (nodes[last] - nodes[last - 1])
    return rate, jnp.exp(jnp.maximum(log_density[first], log_density[last]) - log_density.max())


def _survey(t: jax.Array, g: jax.Array) -> tuple[Span, jax.Array]:
    """The span that these values of the log density call for, and the share of the nodes within it."""
    depth = -0.65 * np.log(epsilon(t))
    g = jnp.maximum(g - g.max(), -(epsilon(t) ** -1.5))
    # A parabola through each node and its neighbours locates a peak between them.
    middles, slopes = (t[1:] + t[:-1]) / 2, jnp.diff(g) / jnp.diff(t)
    bend = jnp.maximum(-jnp.diff(slopes) / jnp.diff(middles), epsilon(t))
    peaks = jnp.concatenate([t[:1], middles[:-1] + slopes[:-1] / bend, t[-1:]])
    bend = jnp.pad(bend, 1, constant_values=epsilon(t))
    rise = bend * (peaks - t) ** 2 / 2
    is_peak = jnp.append(True, slopes > 0) & jnp.append(slopes <= 0, True)
    # A peak that the nodes do not resolve may be higher than its parabola.
    doubt = 0.1 * bend * jnp.pad(jnp.diff(middles), 1, mode="edge") ** 2
    heights = jnp.where(is_peak, g + rise, -jnp.inf)
    best = jnp.argmax(heights)
    rivals = jnp.where(heights + doubt + doubt[best] > heights[best] - depth, heights, -jnp.inf)
    rivals = rivals.at[best].set(-jnp.inf)
    chosen = jnp.stack([best, select(rivals.max() > -jnp.inf, jnp.argmax(rivals), best)])

    # The upper tail must also hold the mean of exp(t).
    matters = (g + jnp.maximum(t - peaks[best], 0) > -depth).at[chosen].set(True)
    first, last = jnp.argmax(matters), len(t) - 1 - jnp.argmax(matters[::-1])
    widths = _WIDTH * jnp.minimum(lax.rsqrt(bend[chosen]), _WIDEST)
    span = Span(peaks[chosen], widths, t[jnp.maximum(first - 1, 0)], t[jnp.minimum(last + 1, len(t) - 1)])
    return span, jnp.where(jnp.isnan(g).any(), 0, (last - first + 1) / len(t))
