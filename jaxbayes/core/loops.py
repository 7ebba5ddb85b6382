"""Control flow that is Python's for host values, and `lax`'s for JAX arrays and tracers.

An algorithm that is written with these and with `xp` is the same eagerly and under a trace.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.core import xp
from jaxbayes.core.records import on_host


def while_loop[T](going: Callable[[T], Any], advance: Callable[[T], T], state: T) -> T:
    """`lax.while_loop`. It runs in Python for as long as the state is on the host."""
    while on_host(state) and on_host(verdict := going(state)):
        if not verdict:
            return state
        state = advance(state)
    return lax.while_loop(going, lambda old: _with_types_of(old, advance(old)), state)


def fori_loop[T](count: int, advance: Callable[[Any, T], T], state: T) -> T:
    """`lax.fori_loop` from zero. It runs in Python for as long as the state is on the host."""
    for index in range(count):
        if not on_host(state):
            return lax.fori_loop(index, count, lambda i, old: _with_types_of(old, advance(i, old)), state)
        state = advance(index, state)
    return state


def select[T](condition: Any, chosen: T, otherwise: T) -> T:
    """`where` on each pair of leaves. The condition's axes are their first ones."""
    if not isinstance(condition, jax.Array) and not getattr(condition, "ndim", 0):
        return chosen if condition else otherwise

    def where(a: Any, b: Any) -> Any:
        return xp.where(condition[(..., *[None] * (max(xp.ndim(a), xp.ndim(b)) - condition.ndim))], a, b)

    return jax.tree.map(where, chosen, otherwise)


def branch[T](condition: Any, chosen: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """`select` for one condition, which on the host evaluates only the branch that it takes."""
    if isinstance(condition, jax.Array):
        return select(condition, chosen(), otherwise())
    return chosen() if condition else otherwise()


cond: Callable[..., Any] = xp.either(
    lambda holds, then, otherwise: then() if holds else otherwise(), lax.cond
)
"""`branch`, for one that costs too much to evaluate in vain under a trace."""


def update_where[T](condition: Any, update: Callable[..., T], state: T, *arguments: Any) -> T:
    """`update(state, *arguments)` for the rows that meet a condition. The host evaluates only those."""
    if not on_host((condition, state, arguments)):
        return select(condition, update(state, *arguments), state)
    if condition.all():
        return update(state, *arguments)

    def put(whole: np.ndarray, part: np.ndarray) -> np.ndarray:
        whole = whole.copy()
        whole[condition] = part
        return whole

    own, *rest = jax.tree.map(lambda x: x[condition], (state, *arguments))
    return jax.tree.map(put, state, update(own, *rest))


def _with_types_of[T](old: T, new: T) -> T:
    return jax.tree.map(lambda a, b: jnp.asarray(b, jnp.result_type(a)), old, new)


def map_stacked[T](function: Callable[[Any], T], items: jax.Array, *closed_over: Any) -> T:
    """`lax.map`. It runs in Python if the items, and what the function closes over, are on the host."""
    if not on_host((items, closed_over)):
        return lax.map(function, jnp.asarray(items))
    return jax.tree.map(lambda *parts: np.stack(parts), *map(function, items))
