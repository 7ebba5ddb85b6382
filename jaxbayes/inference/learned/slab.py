"""Fitting a point mass and a slab. A point holds the slab's weight, the log of its scale, and the mode."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes.core.programs import jit_with
from jaxbayes.distributions import Mixture, PointMass
from jaxbayes.distributions.layouts import SpikeAndSlab
from jaxbayes.distributions.mixture_block import MixtureBlock
from jaxbayes.inference.learned.weights import Rows, Solution, solve
from jaxbayes.numerics import newton

_SCANNED_SCALES = 12


@jit_with("differentiable")
def fit_slab(rows: Rows, layout: SpikeAndSlab, differentiable: bool) -> Solution:
    """Scan the scales, each with its best weight, and polish the best of them by Newton's method."""
    frozen = lax.stop_gradient(rows)
    origin, ends = frozen.mode_and_scales(layout)
    finest, top = lax.stop_gradient(ends)
    size = jnp.maximum(frozen.counts.sum(), frozen.tally(2).least)

    def prior(point: jax.Array, origin: jax.Array) -> Mixture:
        mode = origin + 10 * finest * point[2]
        slab = layout.slab.unchecked(loc=mode, scale=top * jnp.exp(point[1]))
        return Mixture.unchecked(
            weights=jnp.stack([1 - point[0], point[0]]), components=(PointMass.unchecked(loc=mode), slab)
        )

    def loss(block: Rows, counts: jax.Array, point: jax.Array, origin: jax.Array) -> jax.Array:
        mixture = prior(point, origin)
        logs = MixtureBlock(mixture.weights[:, None], ()).reweighted(block.log_likelihoods(mixture))[1]
        return -jnp.sum(counts * logs) / size

    def total(point: jax.Array, rows: Rows, origin: jax.Array) -> jax.Array:
        return rows.tally(2).sum(lambda block, counts: loss(block, counts, point, origin))

    def value(point: jax.Array) -> jax.Array:
        return total(point, frozen, lax.stop_gradient(origin))

    def expand(point: jax.Array) -> newton.Expansion:
        centre = lax.stop_gradient(origin)
        return frozen.tally(32).sum(
            lambda block, c: newton.expand(lambda x: loss(block, c, x, centre), point)
        )

    def candidate(log_scale: jax.Array) -> tuple[jax.Array, jax.Array]:
        point = jnp.array([0.5, log_scale, 0], top.dtype)
        point = point.at[0].set(solve(frozen, prior(point, origin), jnp.zeros_like(top), 1e-4).weights[1])
        return point, value(point)

    lowest = jnp.log(finest / top)
    points, values = lax.map(candidate, jnp.linspace(0, lowest + 1, _SCANNED_SCALES))
    reach = jnp.inf if layout.fit_mode else 0
    limits = [0, lowest - 5, -reach], [1, 2, reach], [1, 1, 1 + top / finest / 100]
    box = newton.Box(*(jnp.array(x, top.dtype) for x in limits))
    found = newton.minimise(expand, points[values.argmin()], box)[0]
    # A slab without weight has no scale of its own, so it keeps one that covers all the rows.
    empty = (found.point[0] == 0) & (jnp.arange(3) == 1)
    found = found._replace(point=jnp.where(empty, 0, found.point), free=found.free & ~empty)
    point = (
        newton.implicit(lambda x: total(x, rows, origin), found.point, found.free)
        if differentiable
        else found.point
    )
    unknown = jnp.full_like(top, jnp.nan)
    return Solution(
        prior(point, origin), unknown, found.gradient_norm, found.converged, jnp.isfinite(found.value)
    )
