"""Mapping over long arrays in place, for work so light that a padded copy would double its cost."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

T = TypeVar("T")
R = TypeVar("R")


def map_slices(function: Callable[[T], R], rows: T, size: int) -> R:
    """`function(rows)`, `size` rows at a time on a CPU. Arrays with one row are shared by all rows."""
    count = max(len(leaf) for leaf in jax.tree.leaves(rows))
    if count <= size or jax.default_backend() != "cpu":
        return function(rows)

    def block(start: jax.Array | int) -> R:
        return function(
            jax.tree.map(lambda x: x if len(x) == 1 else lax.dynamic_slice_in_dim(x, start, size), rows)
        )

    def fill(index: jax.Array, results: R) -> R:
        start = jnp.minimum(index * size, count - size)  # the last block overlaps its neighbour
        return jax.tree.map(
            lambda x, y: lax.dynamic_update_slice_in_dim(x, y, start, 0), results, block(start)
        )

    empty = jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), jax.eval_shape(block, 0))
    return lax.fori_loop(0, -(-count // size), fill, empty)
