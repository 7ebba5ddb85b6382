"""The fast rule for smooth integrands: the trapezoid rule on a sinh grid about the mode.

Its error is the integrand's Fourier transform at the sampling frequency. The transform falls at
least geometrically, so small amplitudes at a half and a third of that frequency bound it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.numerics.linear import matmul
from jaxbayes.numerics.quadrature.integrand import Integrand, Lift, Sums, negligible, sum_down

NODES = 60  # taken at a time; a multiple of both periods that are checked

# Each grid: chunks of nodes, the distance in widths at which the spacing starts to grow, and the range.
_NARROW, _WIDE, _SECOND_TRY = (1, 3.5, 2.6), (2, 11.0, 1.85), (5, 12.0, 2.9)
_INDEX = np.arange(NODES)
_WAVES = np.stack([(-1.0) ** _INDEX, np.cos(2 * np.pi * _INDEX / 3), np.sin(2 * np.pi * _INDEX / 3)])


def trapezoid(integrand: Integrand, lift: Lift, attempt: jax.Array) -> Sums:
    """Integrate every row of a block. The errors are large for the rows that the rule does not suit."""
    frozen = lax.stop_gradient(integrand)
    origin, unit = frozen.centre()
    landmarks = [factor.landmarks() for factor in frozen.factors]
    for marks in landmarks:
        unit = jnp.minimum(unit, marks.smoothness.min(axis=0, keepdims=True) / 2)
    # With few factors the tails are heavier, and the peak is less like a normal's.
    first = _NARROW if sum(marks.centre.shape[0] for marks in landmarks) > 6 else _WIDE
    chunks, knee, reach = jnp.where(
        attempt == 0, jnp.array(first, unit.dtype), jnp.array(_SECOND_TRY, unit.dtype)
    )
    spacing = 2 * reach / (chunks * NODES - 1)

    def chunk(index: jax.Array) -> tuple[jax.Array, jax.Array]:
        t = spacing * (index * NODES + _INDEX).astype(unit.dtype) - reach
        points, weights = knee * jnp.sinh(t), spacing * knee * jnp.cosh(t)
        rules = weights * jnp.stack([jnp.ones_like(points), points, points**2, *_WAVES.astype(unit.dtype)])

        def measure(f: Integrand) -> tuple[jax.Array, jax.Array]:
            logs = f.total(
                lambda factor: factor.log_ratio(origin, jnp.zeros_like(origin), unit * points[:, None])
            )
            sums = matmul(rules, jnp.exp(logs))
            return sums[: f.order + 1], sums

        return lift(measure, integrand)

    zero = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(chunk, 0))
    values, checks = lax.fori_loop(
        0, chunks.astype(jnp.int32), lambda i, total: jax.tree.map(jnp.add, total, chunk(i)), zero
    )
    mass, first_moment, second_moment, half, *third = (checks[k : k + 1] for k in range(6))
    variance = second_moment / mass - (first_moment / mass) ** 2
    aliasing = jnp.maximum(10 * (half / mass) ** 2, (jnp.hypot(*third) / mass) ** 3)

    def weighted(masses: jax.Array, distance: jax.Array) -> jax.Array:
        return sum_down(masses * (1 + distance**2 / variance)) / mass

    # A small peak can be sampled too coarsely without showing in the amplitudes.
    edge = knee * jnp.sinh(reach)
    sides = jnp.array([[-1], [1]], unit.dtype)
    centres = jnp.concatenate([jnp.where(m.width < jnp.inf, m.centre - origin, 0) for m in landmarks], axis=0)
    smoothness = jnp.concatenate([m.smoothness / unit for m in landmarks], axis=0)
    distance = centres / unit
    resolution = smoothness / (spacing * jnp.sqrt(knee**2 + distance**2))
    logs = frozen.total(lambda factor: factor.log_ratio(origin, jnp.zeros_like(origin), centres))
    inside = (abs(distance) < edge) & (smoothness < jnp.inf)
    coarse = weighted(
        jnp.where(inside, 30 * smoothness * jnp.exp(logs - 2 * jnp.pi * resolution), 0), distance
    )

    extent = jnp.maximum(edge, abs(distance).max(axis=0, keepdims=True))
    ceilings = frozen.total(lambda factor: factor.ceiling(origin, sides * edge * unit, sides))
    error = aliasing + coarse + weighted(jnp.exp(ceilings) * extent, extent)
    suited = (variance > 0) & (frozen.existing_moments() == frozen.order) & (error < 50 * negligible(unit))
    error = jnp.where(suited, error, jnp.inf)
    return Sums(origin, unit, error, error, values)
