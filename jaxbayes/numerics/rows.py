"""Reshaping, padding and summing records row by row."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.numerics.pytree import map_numbers

T = TypeVar("T")
R = TypeVar("R")


def array_library(array: Any) -> Any:
    """`jax.numpy` for a JAX array, and NumPy for host data."""
    return jnp if isinstance(array, jax.Array) else np


def _event_shape(array: Any, event_ndim: int) -> tuple[int, ...]:
    return np.shape(array)[np.ndim(array) - event_ndim :]


def per_event(values: jax.Array, event_ndim: int) -> jax.Array:
    """One value per row, shaped to broadcast against rows that have event axes."""
    return values[(..., *[None] * event_ndim)]


def align(tree: T, ndim: int, after: int = 0) -> T:
    """Give every array `ndim` row axes, by inserting axes of length one after the first `after`.

    An axis that vmap then puts in front lines up across all the arrays.
    """

    def expand(array: Any, event_ndim: int) -> Any:
        shape, missing = np.shape(array), ndim + event_ndim - np.ndim(array)
        return array.reshape(shape[:after] + (1,) * missing + shape[after:]) if missing else array

    return map_numbers(expand, tree)


def flatten(tree: T, shape: tuple[int, ...]) -> T:
    """Broadcast every array to rows of the given shape, and lay those along one axis."""

    def spread(array: Any, event_ndim: int) -> Any:
        event = _event_shape(array, event_ndim)
        if np.shape(array) != shape + event:
            array = array_library(array).broadcast_to(array, shape + event)
        return array if len(shape) == 1 else array.reshape((math.prod(shape), *event))

    return map_numbers(spread, tree)


def padded_length(rows: int, cells_per_row: int = 1) -> int:
    """One of a few lengths that hold the rows, so that similar inputs share compiled code."""
    length = 16
    while length < rows or length * cells_per_row < 1024:
        length *= 4
    return length if length * cells_per_row <= 2**16 else rows


def pad(tree: T, length: int, fill: float = np.nan) -> T:
    """Extend flat host arrays to `length` rows. Rows of NaN carry no information."""

    def extend(array: Any, _: int) -> Any:
        if len(array) == length:
            return array
        return np.concatenate([array, np.full((length - len(array), *array.shape[1:]), fill)])

    return map_numbers(extend, tree)


def sum_rows(terms: Callable[[T], R], rows: T) -> R:
    """Sum the arrays in `terms(rows)` over their first axis.

    On a CPU, a block at a time keeps the intermediate arrays in cache, which is ten times faster.
    """
    leaves = jax.tree.leaves(rows)
    count = len(leaves[0])
    cells = 2**15 if jax.default_backend() == "cpu" else 2**26
    block = max(1, cells * count // max(leaf.size for leaf in leaves))
    if count <= block:
        return jax.tree.map(lambda x: x.sum(axis=0), terms(rows))  # type: ignore[no-any-return]
    blocks = -(-count // block)
    block = -(-count // blocks)

    def block_terms(index: jax.Array) -> R:
        # The last block ends at the last row, and skips the rows that it shares with its neighbour.
        start = jnp.minimum(index * block, count - block)
        fresh = start + jnp.arange(block, dtype=jnp.int32) >= index * block
        values = terms(jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, block), rows))
        return jax.tree.map(lambda x: jnp.where(per_event(fresh, x.ndim - 1), x, 0), values)  # type: ignore[no-any-return]

    def add(total: R, index: jax.Array) -> tuple[R, None]:
        return jax.tree.map(jnp.add, total, block_terms(index)), None

    indices = jnp.arange(blocks, dtype=jnp.int32)
    zero = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(block_terms, indices[0]))
    return jax.tree.map(lambda x: x.sum(axis=0), lax.scan(add, zero, indices)[0])  # type: ignore[no-any-return]
