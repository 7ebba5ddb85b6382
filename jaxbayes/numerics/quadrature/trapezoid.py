"""The fast rule for smooth integrands: the trapezoid rule on a sinh grid about the mode.

Its error is the integrand's Fourier transform at the sampling frequency. The transform falls at
least geometrically, so small amplitudes at a half and a third of that frequency bound it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxbayes.core import xp
from jaxbayes.core.loops import while_loop
from jaxbayes.numerics.linear import matmul
from jaxbayes.numerics.quadrature.integrand import (
    Integrand,
    Landmarks,
    QuadratureSums,
    RequestedDerivatives,
    negligible,
    sum_down,
)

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
_entry: Callable[[Any, Any], jax.Array] = xp.either(
    lambda table, index: table[index],
    lambda table, index: lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False),
)


def trapezoid(integrand: Integrand, derivatives: RequestedDerivatives, attempt: Any) -> QuadratureSums:
    """Integrate every row of a block. The errors are large for the rows that the rule does not suit."""
    frozen = xp.stop_gradient(integrand)
    origin, unit = frozen.centre()
    landmarks = [factor.landmarks() for factor in frozen.factors]
    for marks in landmarks:
        unit = xp.minimum(unit, marks.smoothness.min(axis=0, keepdims=True) / 2)
    # With few factors the tails are heavier, and the peak is less like a normal's.
    first = _NARROW if sum(marks.centre.shape[0] for marks in landmarks) > 6 else _WIDE
    spacing, knee, edge = _entry(np.array([first.layout, _SECOND_TRY.layout], unit.dtype), attempt)
    table = np.concatenate([first.rules, _SECOND_TRY.rules]).astype(unit.dtype)
    start, stop = attempt * len(first.rules), len(first.rules) + attempt * len(_SECOND_TRY.rules)

    def height(f: Integrand, point: jax.Array) -> jax.Array:
        return xp.exp(f.total(lambda factor: factor.log_ratio(origin, xp.zeros_like(origin), unit * point)))

    def chunk(rules: jax.Array) -> tuple[jax.Array, jax.Array]:
        points = rules[1] / rules[0]  # looked up directly, they would stop their loop from vectorising

        def measure(f: Integrand) -> tuple[jax.Array, jax.Array]:
            heights = height(f, points[:, None])
            checks = matmul(rules, heights)
            return matmul(rules[:1], heights) if derivatives.leaves else checks[: f.order + 1], checks

        if not (integrand.order and derivatives.leaves):
            return derivatives.of(measure, integrand)
        # The sums are linear in the heights, so one backward pass at each node serves them all.
        heights = jax.vmap(lambda point: derivatives.of(lambda f: (height(f, point), None), integrand)[0])(
            points
        )
        sums = matmul(rules, heights.reshape(NODES, -1)).reshape(-1, *heights.shape[1:])
        return sums[: integrand.order + 1].reshape(-1, integrand.rows), sums[:, 0]

    def add_chunk(state: tuple[Any, jax.Array, jax.Array]) -> tuple[Any, jax.Array, jax.Array]:
        values, checks = chunk(_entry(table, state[0]))
        return state[0] + 1, state[1] + values, state[2] + checks

    widths = integrand.measured * derivatives.width(integrand), table.shape[1]
    zeros = (xp.zeros_like(unit, shape=(width, integrand.rows)) for width in widths)
    _, values, checks = while_loop(
        lambda state: state[0] < stop, add_chunk, (start, next(zeros), next(zeros))
    )
    mass, first_moment, second_moment, half, *third = (checks[k : k + 1] for k in range(6))
    variance = second_moment / mass - (first_moment / mass) ** 2
    aliasing = xp.maximum(10 * (half / mass) ** 2, (xp.hypot(*third) / mass) ** 3)

    def weighted(masses: jax.Array, distance: jax.Array) -> jax.Array:
        return xp.sum(masses * (1 + distance**2 / variance), axis=0, keepdims=True) / mass

    # A small peak can be sampled too coarsely without showing in the amplitudes.
    sides = xp.array([[-1], [1]], unit.dtype)
    centres = xp.concatenate([xp.where(m.width < np.inf, m.centre - origin, 0) for m in landmarks], axis=0)
    smoothness = xp.concatenate([m.smoothness / unit for m in landmarks], axis=0)
    distance = centres / unit
    frequency = 2 * np.pi / (spacing * xp.sqrt(knee**2 + distance**2))
    # Observations that cluster make a sharper peak than any of them does alone.
    pulls = (Landmarks(*(x[:, None] for x in m)).weights((origin + centres)[None]) for m in landmarks)
    curvature = unit**2 * sum(sum_down(pull)[0] for pull in pulls)
    # The error is at most the integral along a line this far off the real axis, times the wave there.
    depth = xp.minimum(0.9 * smoothness, frequency / (2 * curvature))
    logs = frozen.total(lambda factor: factor.log_ratio(origin, xp.zeros_like(origin), centres))
    aliased = 5 * smoothness * xp.exp(logs + depth * (curvature * depth - frequency))
    coarse = weighted(xp.where((abs(distance) < edge) & (smoothness < np.inf), aliased, 0), distance)

    extent = xp.maximum(edge, abs(distance).max(axis=0, keepdims=True))
    ceilings = frozen.total(lambda factor: factor.ceiling(origin, sides * edge * unit, sides))
    error = aliasing + coarse + weighted(xp.exp(ceilings) * extent, extent)
    suited = (variance > 0) & (frozen.existing_moments() == frozen.order) & (error < 50 * negligible(unit))
    if integrand.order == 2:  # about a lesser mode, the variance is the small difference of two moments
        suited = suited & (error * second_moment < 400 * negligible(unit) * variance * mass)
    error = xp.where(suited, error, np.inf)
    return QuadratureSums(origin, unit, error, error, values)
