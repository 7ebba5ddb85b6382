"""Reshaping and padding records row by row."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core.devices import broadcast_beside
from jaxbayes.core.records import batch_shape, is_traced, map_numbers


def _event_shape(array: Any, event_ndim: int) -> tuple[int, ...]:
    return ((1,) * event_ndim + np.shape(array))[np.ndim(array) :]


def per_event(values: jax.Array, event_ndim: int) -> jax.Array:
    """One value per row, shaped to broadcast against rows that have event axes."""
    return values[(..., *[None] * event_ndim)]


def align[T](tree: T, ndim: int, after: int = 0) -> T:
    """Give every array `ndim` row axes, by inserting axes of length one after the first `after`.

    An axis that vmap then puts in front lines up across all the arrays.
    """

    def expand(array: Any, event_ndim: int) -> Any:
        missing = ndim + event_ndim - len(shape := np.shape(array))
        return array.reshape(shape[:after] + (1,) * missing + shape[after:]) if missing else array

    return map_numbers(expand, tree)


def flatten[T](tree: T, shape: tuple[int, ...], *, keep_shared: bool = False) -> T:
    """Broadcast every array to rows of the given shape, and lay those along one axis.

    With `keep_shared`, an array that is the same for all rows gets an axis of length one instead.
    """

    def spread(array: Any, event_ndim: int) -> Any:
        event = _event_shape(array, event_ndim)
        if keep_shared and np.size(array) == math.prod(event):
            return array.reshape((1, *event))
        if np.shape(array) != shape + event:
            on_device = isinstance(array, jax.Array)
            array = (
                broadcast_beside(tree, array, shape, event)
                if on_device
                else np.broadcast_to(array, shape + event)
            )
        return array if len(shape) == 1 else array.reshape((math.prod(shape), *event))

    return map_numbers(spread, tree)


def select_rows[T](tree: T, index: Any) -> T:
    """The rows at a NumPy index, which may be traced. What rows share is still held once."""
    shape = batch_shape(tree)
    parts = index if isinstance(index, tuple) else (index,)
    library = jnp if is_traced(parts) else np
    if library is np:  # which, unlike JAX, refuses an index that is out of range
        parts = tuple(
            np.asarray(x) if isinstance(x, jax.Array) or (isinstance(x, list) and x) else x for x in parts
        )
    selected = library.broadcast_to(0, shape)[parts].shape

    def select(array: Any, event_ndim: int, share: bool) -> Any:
        event = _event_shape(array, event_ndim)
        own = np.shape(array)[: max(np.ndim(array) - event_ndim, 0)]
        if share and math.prod(own) == 1:
            return array.reshape((1,) * len(selected) + event)
        array = array if library is np else jnp.asarray(array)
        if own == shape:
            return array[(*parts, *[slice(None)] * event_ndim)]
        places = library.broadcast_to(np.arange(math.prod(own)).reshape(own), shape)[parts]
        for axis in range(places.ndim) if share and library is np and places.size else ():
            if (places == (first := places.take([0], axis))).all():
                places = first
        return array.reshape(-1, *event)[places]

    found = map_numbers(functools.partial(select, share=True), tree, integers=True)
    if batch_shape(found) == selected:
        return found
    return map_numbers(functools.partial(select, share=False), tree, integers=True)  # a repeated row


def pad[T](tree: T, length: int, fill: float = np.nan) -> T:
    """Extend flat host arrays to `length` rows. Rows of NaN carry no information."""

    def extend(array: Any, _: int) -> Any:
        if len(array) == length:
            return array
        return np.concatenate([array, np.full((length - len(array), *array.shape[1:]), fill)])

    return map_numbers(extend, tree)
