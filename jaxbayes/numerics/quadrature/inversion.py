"""The rule for quantiles. One sweep serves them all: each is then found within the panel that holds it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.core.blocks import block_size, map_blocks
from jaxbayes.core.loops import select
from jaxbayes.core.precision import epsilon
from jaxbayes.numerics.elementary import log
from jaxbayes.numerics.quadrature.integrand import Integrand, Lift, Sums
from jaxbayes.numerics.quadrature.panels import PLACES, POWER, WEIGHTS, Panel
from jaxbayes.numerics.quadrature.sweep import Trail, sweep_with_trail
from jaxbayes.numerics.roots import locate_root

# A last node of weight zero gives the density at the end.
_PLACES, _WEIGHTS = np.vstack([PLACES, [1]]), np.vstack([WEIGHTS, [0]])


def invert(integrand: Integrand, lift: Lift, derivatives: int) -> Sums:
    """The quantiles of every row of a block, as the values. They have no derivatives."""
    assert integrand.probabilities is not None
    sums, trail = sweep_with_trail(integrand, lift, derivatives)
    count = len(integrand.probabilities)
    solve = jax.vmap(functools.partial(_quantile, integrand, sums, trail))
    size = block_size(count, integrand.rows * max(f.landmarks().centre.shape[0] for f in integrand.factors))
    return sums._replace(values=map_blocks(solve, integrand.probabilities, count, size))


def _quantile(integrand: Integrand, sums: Sums, trail: Trail, probability: jax.Array) -> jax.Array:
    """Mass is counted from the nearer end of the line, so that a small tail keeps its digits."""
    origin, total = sums.origin, sums.values
    side = jnp.broadcast_to(jnp.where(probability < 0.5, -1, 1).astype(total.dtype), total.shape)
    tail = jnp.minimum(probability, 1 - probability) * total
    panel, before, within = _holding(trail, side, tail)
    # Places in the panel run from 0 at its base to 1, and the tail reaches it at one of those.
    edge = (panel.span * side > 0).astype(total.dtype)
    least = epsilon(total) ** 0.4 * panel.crowded

    def depth(mass: jax.Array) -> jax.Array:
        """Close to a straight line in the tail of a normal."""
        return jnp.sqrt(0.2 - log(mass / total))

    def mismatch(place: jax.Array) -> tuple[jax.Array, jax.Array]:
        inside = jnp.clip(place, least, 1)
        offsets, stretches = panel.nodes(edge + (inside - edge) * _PLACES.astype(edge.dtype), np.ones(1))
        logs = integrand.total(lambda factor: factor.log_ratio_between_kinks(origin, panel.base, offsets))
        heights = jnp.exp(logs) * (stretches / sums.unit)
        mass = before + abs(inside - edge) * jnp.sum(heights * _WEIGHTS.astype(edge.dtype), axis=0)
        slope = heights[-1:] / (2 * mass * depth(mass))
        return (2 * edge - 1) * (depth(mass) - depth(tail)) + slope * (place - inside), slope

    inner, outer = depth(before + within), depth(before)
    share = jnp.clip((depth(tail) - inner) / (outer - inner), 0.02, 0.98)
    share = jnp.where(edge > 0, share, 1 - share)
    start = jnp.where(panel.crowded, jnp.exp(log(share) / POWER), share)
    place = jnp.clip(locate_root(mismatch, start, 0.5, tolerance=epsilon(total) ** 0.39), 0, 1)
    point = origin + (panel.base + panel.nodes(place, np.ones(1))[0])
    return jnp.where(trail.lost < 1e-5 * tail, point, jnp.nan)[0]


def _holding(trail: Trail, side: jax.Array, tail: jax.Array) -> tuple[Panel, jax.Array, jax.Array]:
    """The panel in which the mass from one end reaches `tail`, the mass before it, and its own."""

    def visit(
        step: jax.Array, found: tuple[Panel, jax.Array, jax.Array]
    ) -> tuple[Panel, jax.Array, jax.Array]:
        """Go inwards over the panels on the tail's side of the origin, then outwards over the others."""
        inwards = step < trail.length
        index = jnp.where(inwards, trail.length - 1 - step, step - trail.length)
        panel, mass = jax.tree.map(lambda x: x[index], (trail.panels, trail.masses))
        in_turn = (index >= trail.first) & (((panel.base + panel.span / 2) * side > 0) == inwards)
        passed = found[1] + found[2]
        return select(in_turn & (mass > 0) & (passed < tail), (panel, passed, mass), found)

    zero = jnp.zeros_like(tail)
    return lax.fori_loop(0, 2 * trail.length, visit, (Panel(zero, zero, zero > 0), zero, zero))
