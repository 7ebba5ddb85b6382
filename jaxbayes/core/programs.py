"""`jax.jit`, for a user who waits for the compiler as well as for the result."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxbayes.core.records import on_host
from jaxbayes.core.snapshots import from_device

FEW_ROWS = 2**14
"""Up to this many host rows, compiling takes longer than running."""


def run(program: Callable[..., Any], calls: Iterable[tuple[Any, ...]], **named: Any) -> list[Any]:
    """A program's result for each tuple of host arguments, outside any trace. They may not be ready yet."""
    with jax.core.eval_context():
        return [program(*arguments, **named) for arguments in calls]


def jit[**P, T](function: Callable[P, T], static: tuple[str, ...] = ()) -> Callable[P, T]:
    """`jax.jit`, with the names of the static arguments. Host arguments give host results.

    Each shape compiles anew, so this is for arrays that do not grow with the rows.
    """
    jitted = jax.jit(function, static_argnames=static or None)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not on_host((args, kwargs)):
            return jitted(*args, **kwargs)
        return to_host(run(jitted, [args], **kwargs)[0])

    return call


def jit_on_device[**P, T](function: Callable[P, T], static: tuple[str, ...] = ()) -> Callable[P, T]:
    """`jax.jit` for JAX arrays only. The function is written with `xp`, and takes host arrays as it is."""
    jitted = jax.jit(function, static_argnames=static or None)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return (function if on_host((args, kwargs)) else jitted)(*args, **kwargs)

    return call


def static_in[**P, T](
    compiler: Callable[..., Any], *static: str
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`jit` or `jit_on_device` as a decorator that names the static arguments."""
    return lambda function: compiler(function, static)


def to_host[T](tree: T) -> T:
    """The same, with NumPy arrays for the concrete JAX arrays."""

    def fetch(leaf: Any) -> Any:
        is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        return from_device(leaf) if is_concrete else leaf

    return jax.tree.map(fetch, tree)


def with_dtype[T](tree: T, dtype: np.dtype[Any]) -> T:
    """The same, with every floating-point number in this dtype. NumPy is apt to widen float32."""

    def cast(leaf: Any) -> Any:
        if isinstance(leaf, float):
            return np.asarray(leaf, dtype)
        own = getattr(leaf, "dtype", dtype)
        return leaf.astype(dtype) if own != dtype and getattr(own, "kind", "") == "f" else leaf

    return jax.tree.map(cast, tree)
