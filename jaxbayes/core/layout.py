"""Reshaping and padding records row by row."""

import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core.devices import broadcast_beside
from jaxbayes.core.records import map_numbers

T = TypeVar("T")


def array_library(array: Any) -> Any:
    """`jax.numpy` for a JAX array, and NumPy for host data."""
    return jnp if isinstance(array, jax.Array) else np


def _event_shape(array: Any, event_ndim: int) -> tuple[int, ...]:
    return ((1,) * event_ndim + np.shape(array))[np.ndim(array) :]


def per_event(values: jax.Array, event_ndim: int) -> jax.Array:
    """One value per row, shaped to broadcast against rows that have event axes."""
    return values[(..., *[None] * event_ndim)]


def align(tree: T, ndim: int, after: int = 0) -> T:
    """Give every array `ndim` row axes, by inserting axes of length one after the first `after`.

    An axis that vmap then puts in front lines up across all the arrays.
    """

    def expand(array: Any, event_ndim: int) -> Any:
        missing = ndim + event_ndim - len(shape := np.shape(array))
        return array.reshape(shape[:after] + (1,) * missing + shape[after:]) if missing else array

    return map_numbers(expand, tree)


def flatten(tree: T, shape: tuple[int, ...], *, keep_shared: bool = False) -> T:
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


def padded_length(rows: int, cells_per_row: int = 1, least_cells: int = 1024) -> int:
    """One of a few lengths that hold the rows, so that similar inputs share compiled code."""
    length = 16
    while length < rows or length * cells_per_row < least_cells:
        length *= 4
    return length if length * cells_per_row <= 2**16 else rows


def pad(tree: T, length: int, fill: float = np.nan) -> T:
    """Extend flat host arrays to `length` rows. Rows of NaN carry no information."""

    def extend(array: Any, _: int) -> Any:
        if len(array) == length:
            return array
        return np.concatenate([array, np.full((length - len(array), *array.shape[1:]), fill)])

    return map_numbers(extend, tree)


def tally(values: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values among non-negative host data, and the total weight of each."""
    if values.max() <= len(values) and ((whole := values.astype(np.intp)) == values).all():
        totals = np.bincount(whole, weights)
        seen = np.flatnonzero(totals)
        return seen.astype(float), totals[seen].astype(float)
    if weights is None:
        distinct, totals = np.unique(values, return_counts=True)
        return distinct, totals.astype(float)
    distinct, positions = np.unique(values, return_inverse=True)
    return distinct, np.bincount(positions, weights)
