"""The fast rule for smooth integrands: the trapezoid rule on a sinh grid about the mode.

Its error is the integrand's Fourier transform at the sampling frequency. The transform falls at
least geometrically, so small amplitudes at a half and a third of that frequency bound it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.numerics.linear import matmul
from jaxbayes.numerics.quadrature.integrand import Integrand, Lift, Sums, negligible, sum_down

NODES = 60  # taken at a time; a multiple of both periods that are checked

_INDEX = np.arange(NODES)
_WAVES = (-1.0) ** _INDEX, np.cos(2 * np.pi * _INDEX / 3), np.sin(2 * np.pi * _INDEX / 3)


class _Grid(NamedTuple):
    rules: np.ndarray
    """For each chunk, the weights that give three moments and then three amplitudes."""
    layout: tuple[float, float, float]
    """The step in the sinh's argument, the distance at which the spacing starts to grow, and the edge."""


def _grid(chunks: int, knee: float, reach: float) -> _Grid:
    t, step = np.linspace(-reach, reach, chunks * NODES, retstep=True)
    points, weights = (knee * f(t).reshape(chunks, NODES) for f in (np.sinh, np.cosh))
    rules = np.stack([step * weights * x for x in (1, points, points**2, *_WAVES)], axis=1)
    return _Grid(rules, (float(step), knee, points[-1, -1]))


_NARROW, _WIDE, _SECOND_TRY = _grid(1, 3.5, 2.6), _grid(2, 11.0, 1.85), _grid(5, 12.0, 2.9)


def trapezoid(integrand: Integrand, lift: Lift, attempt: jax.Array) -> Sums:
    """Integrate every row of a block. The errors are large for the rows that the rule does not suit."""
    frozen = lax.stop_gradient(integrand)
    origin, unit = frozen.centre()
    landmarks = [factor.landmarks() for factor in frozen.factors]
    for marks in landmarks:
        unit = jnp.minimum(unit, marks.smoothness.min(axis=0, keepdims=True) / 2)
    # With few factors the tails are heavier, and the peak is less like a normal's.
    first = _NARROW if sum(marks.centre.shape[0] for marks in landmarks) > 6 else _WIDE
    spacing, knee, edge = jnp.array([first.layout, _SECOND_TRY.layout], unit.dtype)[attempt]
    table = jnp.asarray(np.concatenate([first.rules, _SECOND_TRY.rules]), unit.dtype)
    start, stop = attempt * len(first.rules), len(first.rules) + attempt * len(_SECOND_TRY.rules)

    def chunk(index: jax.Array) -> tuple[jax.Array, jax.Array]:
        rules = lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)
        points = rules[1] / rules[0]  # looked up directly, they would stop their loop from vectorising

        def height(f: Integrand, point: jax.Array) -> jax.Array:
            return jnp.exp(
                f.total(lambda factor: factor.log_ratio(origin, jnp.zeros_like(origin), unit * point))
            )

        def mass_and_checks(f: Integrand) -> tuple[jax.Array, jax.Array]:
            heights = height(f, points[:, None])
            return matmul(rules[:1], heights), matmul(rules, heights)

        if not integrand.order:
            return lift(mass_and_checks, integrand)
        # The sums are linear in the heights, so one backward pass at each node serves them all.
        heights = jax.vmap(lambda point: lift(lambda f: (height(f, point), None), integrand)[0])(points)
        sums = matmul(rules, heights.reshape(NODES, -1)).reshape(-1, *heights.shape[1:])
        return sums[: integrand.order + 1].reshape(-1, integrand.rows), sums[:, 0]

    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(chunk, start))
    values, checks = lax.fori_loop(start, stop, lambda i, total: jax.tree.map(jnp.add, total, chunk(i)), zero)
    mass, first_moment, second_moment, half, *third = (checks[k : k + 1] for k in range(6))
    variance = second_moment / mass - (first_moment / mass) ** 2
    aliasing = jnp.maximum(10 * (half / mass) ** 2, (jnp.hypot(*third) / mass) ** 3)

    def weighted(masses: jax.Array, distance: jax.Array) -> jax.Array:
        return jnp.sum(masses * (1 + distance**2 / variance), axis=0, keepdims=True) / mass

    # A small peak can be sampled too coarsely without showing in the amplitudes.
    sides = jnp.array([[-1], [1]], unit.dtype)
    centres = jnp.concatenate([jnp.where(m.width < jnp.inf, m.centre - origin, 0) for m in landmarks], axis=0)
    smoothness = jnp.concatenate([m.smoothness / unit for m in landmarks], axis=0)
    distance = centres / unit
    frequency = 2 * jnp.pi / (spacing * jnp.sqrt(knee**2 + distance**2))
    # Observations that cluster make a sharper peak than any of them does alone.
    pulls = (jax.vmap(m.weights, out_axes=1)(origin + centres) for m in landmarks)
    curvature = unit**2 * sum(sum_down(pull)[0] for pull in pulls)
    # The error is at most the integral along a line this far off the real axis, times the wave there.
    height = jnp.minimum(0.9 * smoothness, frequency / (2 * curvature))
    logs = frozen.total(lambda factor: factor.log_ratio(origin, jnp.zeros_like(origin), centres))
    aliased = 5 * smoothness * jnp.exp(logs + height * (curvature * height - frequency))
    coarse = weighted(jnp.where((abs(distance) < edge) & (smoothness < jnp.inf), aliased, 0), distance)

    extent = jnp.maximum(edge, abs(distance).max(axis=0, keepdims=True))
    ceilings = frozen.total(lambda factor: factor.ceiling(origin, sides * edge * unit, sides))
    error = aliasing + coarse + weighted(jnp.exp(ceilings) * extent, extent)
    suited = (variance > 0) & (frozen.existing_moments() == frozen.order) & (error < 50 * negligible(unit))
    error = jnp.where(suited, error, jnp.inf)
    return Sums(origin, unit, error, error, values)
