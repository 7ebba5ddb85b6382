"""Elementwise root finding."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes.core.precision import epsilon

T = TypeVar("T")
Elementwise = Callable[[jax.Array], jax.Array]
WithSlope = Callable[[jax.Array], tuple[jax.Array, jax.Array]]

_MAX_STEPS = 200


class _Search(NamedTuple):
    point: jax.Array
    low: jax.Array
    high: jax.Array
    reach: jax.Array
    done: jax.Array
    steps: jax.Array


def with_slope(function: Callable[[jax.Array], T]) -> Callable[[jax.Array], tuple[T, T]]:
    """An elementwise function together with its derivative."""
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))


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

    def advance(search: _Search) -> _Search:
        x = search.point
        value, slope = lax.stop_gradient(function(x))
        below = jnp.where(jnp.isnan(value), x < start, value < 0)
        low, high = jnp.where(below, x, search.low), jnp.where(below, search.high, x)
        newton = jnp.where(value == 0, 0, abs(value) / slope)
        trusted = (value == 0) | ((slope > 0) & (newton <= search.reach) & (newton < high - low))
        length = jnp.where(trusted, newton, jnp.minimum(search.reach, (high - low) / 2))
        resolution = 4 * epsilon(start) * abs(x)
        done = (trusted & (length <= last_step)) | ~(length > resolution)
        return _Search(
            point=jnp.where(search.done, x, x + jnp.where(below, length, -length)),
            low=low,
            high=high,
            reach=jnp.where(trusted, search.reach, 2 * search.reach),
            done=search.done | done,
            steps=search.steps + 1,
        )

    start, scale = jnp.broadcast_arrays(*lax.stop_gradient((start, jnp.asarray(scale, start.dtype))))
    last_step = epsilon(start) ** (0.85 / order) * scale if tolerance is None else tolerance
    far = jnp.full_like(start, jnp.inf)
    first = _Search(start, -far, far, scale, jnp.isnan(start), jnp.zeros((), jnp.int32))
    return lax.while_loop(lambda s: ~s.done.all() & (s.steps < _MAX_STEPS), advance, first).point


def find_root(function: WithSlope, start: jax.Array, scale: jax.Array | float, order: float = 2) -> jax.Array:
    """`locate_root`, differentiable in whatever the function closes over."""
    return implicit_root(lambda x: function(x)[0], start, lambda x: locate_root(function, x, scale, order))


def implicit_root(function: Elementwise, start: jax.Array, locate: Elementwise = lambda x: x) -> jax.Array:
    """The root that `locate` finds from the start, or the start itself, with its derivatives."""
    return lax.custom_root(
        function, start, lambda _, x: locate(x), lambda linear, y: y / linear(jnp.ones_like(y))
    )
