"""The rule for quantiles. One sweep serves them all: each is then found within the panel that holds it."""

import functools
from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.blocks import block_size, map_blocks
from jaxbayes.core.loops import select, while_loop
from jaxbayes.core.precision import epsilon
from jaxbayes.numerics.quadrature.integrand import Integrand, QuadratureSums, RequestedDerivatives
from jaxbayes.numerics.quadrature.panels import PLACES, POWER, WEIGHTS, Panel
from jaxbayes.numerics.quadrature.sweep import Trail, sweep
from jaxbayes.numerics.roots import locate_root

# A last node of weight zero gives the density at the end.
_PLACES, _WEIGHTS = np.vstack([PLACES, [1]]), np.vstack([WEIGHTS, [0]])


def invert(integrand: Integrand, derivatives: RequestedDerivatives) -> QuadratureSums:
    """The quantiles of every row of a block, as the values. They have no derivatives."""
    assert integrand.probabilities is not None
    sums, trail = sweep(integrand, derivatives)
    count = len(integrand.probabilities)
    solve = functools.partial(_quantiles, integrand.replace(probabilities=None, unwanted=None), sums, trail)
    size = block_size(count, integrand.rows * max(map(len, jax.tree.leaves(integrand.factors))))
    return sums._replace(values=map_blocks(solve, integrand.probabilities, count, size))


def _quantiles(
    integrand: Integrand, sums: QuadratureSums, trail: Trail, probabilities: jax.Array
) -> jax.Array:
    """Mass is counted from the nearer end of the line, so that a small tail keeps its digits."""
    tail = xp.minimum(probabilities, 1 - probabilities) * sums.values
    side = xp.where(probabilities < 0.5, -xp.ones_like(tail), 1)
    # Each probability of each row becomes a row.
    found = jax.tree.map(lambda x: x.reshape(1, -1), (*_holding(trail, side, tail), side, tail))
    own = jax.tree.map(lambda x: x if x.shape[1] == 1 else xp.tile(x, (1, len(tail))), (integrand, sums))
    return xp.where(trail.lost < 1e-5 * tail, _within(*own, *found).reshape(tail.shape), np.nan)


def _within(
    integrand: Integrand,
    sums: QuadratureSums,
    panel: Panel,
    before: jax.Array,
    within: jax.Array,
    side: jax.Array,
    tail: jax.Array,
) -> jax.Array:
    """The point in a panel at which the mass from one side reaches `tail`."""
    origin, total = sums.origin, sums.values
    # Places in the panel run from 0 at its base to 1, and the tail reaches it at one of those.
    edge = (panel.span * side > 0).astype(total.dtype)
    least = epsilon(total) ** 0.4 * panel.crowded.astype(total.dtype)

    def depth(mass: jax.Array) -> jax.Array:
        """Close to a straight line in the tail of a normal."""
        return xp.sqrt(0.2 - xp.log(mass / total))

    def mismatch(place: jax.Array) -> tuple[jax.Array, jax.Array]:
        inside = xp.clip(place, least, 1)
        offsets, stretches = panel.nodes(edge + (inside - edge) * _PLACES.astype(edge.dtype), np.ones((1, 1)))
        logs = integrand.total(lambda factor: factor.log_ratio_between_kinks(origin, panel.base, offsets))
        heights = xp.exp(logs) * (stretches / sums.unit)
        mass = before + abs(inside - edge) * xp.sum(
            heights * _WEIGHTS.astype(edge.dtype), axis=0, keepdims=True
        )
        slope = heights[-1:] / (2 * mass * depth(mass))
        return (2 * edge - 1) * (depth(mass) - depth(tail)) + slope * (place - inside), slope

    inner, outer = depth(before + within), depth(before)
    share = xp.clip((depth(tail) - inner) / (outer - inner), 0.02, 0.98)
    share = xp.where(edge > 0, share, 1 - share)
    start = xp.where(panel.crowded, xp.exp(xp.log(share) / POWER), share)
    place = xp.clip(locate_root(mismatch, start, 0.5, tolerance=epsilon(total) ** 0.39), 0, 1)
    return origin + (panel.base + panel.nodes(place, np.ones((1, 1)))[0])


def _holding(trail: Trail, side: jax.Array, tail: jax.Array) -> tuple[Panel, jax.Array, jax.Array]:
    """The panel in which the mass from one end reaches `tail`, the mass before it, and its own."""

    def visit(state: tuple[Any, Any]) -> tuple[Any, Any]:
        """Go inwards over the panels on the tail's side of the origin, then outwards over the others."""
        step, found = state
        inwards = step < trail.length
        index = xp.where(inwards, trail.length - 1 - step, step - trail.length)
        panel, mass = jax.tree.map(lambda x: x[index], (trail.panels, trail.masses))
        in_turn = (index >= trail.first) & (((panel.base + panel.span / 2) * side > 0) == inwards)
        passed = found[1] + found[2]
        return step + 1, select(in_turn & (mass > 0) & (passed < tail), (panel, passed, mass), found)

    zero = xp.zeros_like(tail)
    start = np.int32(0), (Panel(zero, zero, zero > 0), zero, zero)
    return while_loop(lambda state: state[0] < 2 * trail.length, visit, start)[1]
