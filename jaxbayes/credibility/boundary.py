"""The public boundary of the estimators, which read host data without copying them."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import numpy as np

from jaxbayes.core.precision import as_array, public
from jaxbayes.core.records import map_numbers, on_host
from jaxbayes.core.shapes import explained


def borrow(value: Any) -> Any:
    """`as_array` without the copy, for rows that no result keeps."""
    return value if type(value) is np.ndarray and value.dtype.kind == "f" else as_array(value)


def on_borrowed[T](function: Callable[..., T], rows: Any, *others: Any, **options: Any) -> T:
    """`function(rows, *others)` by the precision rule, but with no copy of host rows, which saves memory."""
    function = functools.partial(function, **options)
    if not on_host((rows, others)):
        return public(function)(rows, *others)
    return public(functools.partial(function, map_numbers(lambda x, _: np.asarray(x, float), rows)))(*others)


def require_broadcast(argument: str, shape: tuple[int, ...], target: tuple[int, ...]) -> None:
    """Raise unless an array of this shape broadcasts to the target."""
    with explained(lambda: f"{argument} must broadcast to shape {target}, but has shape {shape}"):
        chex.assert_is_broadcastable(shape, target)


def require_choice(argument: str, value: object, choices: tuple[object, ...]) -> None:
    """Raise unless the value is one of the choices."""
    if value not in choices:
        raise ValueError(f"{argument} must be one of {', '.join(map(str, choices))}, but got {value!r}")
