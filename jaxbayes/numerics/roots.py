"""Elementwise root finding."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxbayes.core import xp
from jaxbayes.core.loops import while_loop
from jaxbayes.core.precision import epsilon
from jaxbayes.core.records import on_host

Elementwise = Callable[[jax.Array], jax.Array]
WithSlope = Callable[[jax.Array], tuple[jax.Array, jax.Array]]

_MAX_STEPS = 200


class _RootSearch(NamedTuple):
    point: jax.Array
    low: jax.Array
    high: jax.Array
    reach: jax.Array
    done: jax.Array
    steps: Any


def with_slope[T](function: Callable[[jax.Array], T]) -> Callable[[jax.Array], tuple[T, T]]:
    """An elementwise function together with its derivative, by JAX. Host data need a kernel around it."""
    return lambda x: jax.jvp(function, (x,), (xp.ones_like(x),))


def locate_root(
    function: WithSlope,
    start: jax.Array,
    scale: jax.Array | float,
    order: float = 2,
    tolerance: jax.Array | None = None,
) -> jax.Array:
    """Where a function crosses from negative to positive. The result is not differentiable.

    Newton steps start no longer than `scale` and are kept within the bracket found so far.
    A NaN is taken to lie beyond the root, as seen from the start. `order` is that of the
    convergence: the function may adjust its slope to make a step better than Newton's. From it
    follows the length of a step that ends the search, unless that is given as `tolerance`.
    """

    def advance(search: _RootSearch) -> _RootSearch:
        x = search.point
        value, slope = xp.stop_gradient(function(x))
        below = xp.where(xp.isnan(value), x < start, value < 0)
        low, high = xp.where(below, x, search.low), xp.where(below, search.high, x)
        newton = xp.where(value == 0, 0, abs(value) / slope)
        trusted = (value == 0) | ((slope > 0) & (newton <= search.reach) & (newton < high - low))
        length = xp.where(trusted, newton, xp.minimum(search.reach, (high - low) / 2))
        resolution = 4 * epsilon(start) * abs(x)
        done = (trusted & (length <= last_step)) | ~(length > resolution)
        return _RootSearch(
            point=xp.where(search.done, x, x + xp.where(below, length, -length)),
            low=low,
            high=high,
            reach=xp.where(trusted, search.reach, 2 * search.reach),
            done=search.done | done,
            steps=search.steps + 1,
        )

    start, scale = xp.broadcast_arrays(*xp.stop_gradient((start, xp.asarray(scale, start.dtype))))
    last_step = epsilon(start) ** (0.85 / order) * scale if tolerance is None else tolerance
    far = xp.full_like(start, np.inf)
    first = _RootSearch(start, -far, far, scale, xp.isnan(start), np.int32(0))
    return while_loop(lambda s: ~s.done.all() & (s.steps < _MAX_STEPS), advance, first).point


def find_root(function: WithSlope, start: jax.Array, scale: jax.Array | float, order: float = 2) -> jax.Array:
    """`locate_root`, differentiable in whatever the function closes over."""
    return implicit_root(lambda x: function(x)[0], start, lambda x: locate_root(function, x, scale, order))


def implicit_root(function: Elementwise, start: jax.Array, locate: Elementwise = lambda x: x) -> jax.Array:
    """The root that `locate` finds from the start, or the start itself, with its derivatives."""
    if on_host(start) and on_host(root := locate(start)):  # and so the function closes over no tracer
        return root
    return lax.custom_root(
        function, start, lambda _, x: locate(x), lambda linear, y: y / linear(xp.ones_like(y))
    )
