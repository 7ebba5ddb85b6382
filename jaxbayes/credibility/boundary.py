"""How the estimators run: as they are on host data, which they only read, and under `jit` on JAX arrays."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax import lax

from jaxbayes.core import xp
from jaxbayes.core.precision import as_array, public
from jaxbayes.core.records import map_numbers, on_host

P = ParamSpec("P")
T = TypeVar("T")

cond: Callable[..., Any] = xp.either(
    lambda holds, then, otherwise: then() if holds else otherwise(), lax.cond
)
"""`lax.cond`, for a branch that costs too much to evaluate in vain."""


def jit_on_device(*static: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`jax.jit` for JAX arrays only, with the names of the static arguments."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        jitted = jax.jit(function, static_argnames=static or None)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            return (function if on_host((args, kwargs)) else jitted)(*args, **kwargs)

        return call

    return decorate


def borrow(value: Any) -> Any:
    """`as_array` without the copy, for rows that no result keeps."""
    return value if type(value) is np.ndarray and value.dtype.kind == "f" else as_array(value)


def on_borrowed(function: Callable[..., T], rows: Any, *others: Any, **options: Any) -> T:
    """`function(rows, *others)` by the precision rule. A copy of host rows would take as long as the work."""
    function = functools.partial(function, **options)
    if not on_host((rows, others)):
        return public(function)(rows, *others)
    return public(functools.partial(function, map_numbers(lambda x, _: np.asarray(x, float), rows)))(*others)


def require_broadcast(argument: str, shape: tuple[int, ...], target: tuple[int, ...]) -> None:
    """Raise unless an array of this shape broadcasts to the target."""
    if len(shape) > len(target) or any(
        n not in (1, m) for n, m in zip(shape[::-1], target[::-1], strict=False)
    ):
        raise ValueError(f"{argument} must broadcast to shape {target}, but has shape {shape}")


def require_choice(argument: str, value: Any, choices: tuple[Any, ...]) -> None:
    """Raise unless the value is one of the choices."""
    if value not in choices:
        raise ValueError(f"{argument} must be one of {', '.join(map(str, choices))}, but got {value!r}")
