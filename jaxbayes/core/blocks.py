"""Working through many rows a block at a time, so that working memory does not grow with them.

On a CPU a block's intermediate arrays stay in cache. Its size is a power of two, because XLA
vectorises a loop only if its threads get equal shares.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.core import xp
from jaxbayes.core.devices import Shares
from jaxbayes.core.layout import flatten, per_event
from jaxbayes.core.programs import FEW_ROWS
from jaxbayes.core.records import batch_shape, on_host

T = TypeVar("T")
R = TypeVar("R")


def block_size(rows: int, cells: int, *, host: bool = False) -> int:
    """How many rows of this many cells to take at once. Uncompiled code on the `host` takes few."""
    budget = FEW_ROWS if host else 2**15 if jax.default_backend() == "cpu" else 2**25
    return min(rows, 1 << max(0, (budget // cells).bit_length() - 1))


def cells_per_row(rows: Any) -> int:
    """The size of the widest of some flat rows' arrays."""
    return max([1, *(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(rows))])


def map_rows(function: Callable[[T], R], tree: T, cells: int = 1, *, keep_shared: bool = False) -> R:
    """`function(tree)`, for a function that treats the rows of a record independently.

    With `keep_shared`, an array that all rows share is passed with one row, and `cells`, the work
    for each row, counts a row's own cells too.
    """
    shape = batch_shape(tree)
    rows, shares = flatten(tree, shape, keep_shared=keep_shared), Shares.of(tree, math.prod(shape))
    size = block_size(shares.length, cells * (1 if keep_shared else cells_per_row(rows)), host=on_host(rows))
    results = shares.map(lambda own: map_blocks(function, own, shares.length, size), rows)
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), results)


def checkpoint(function: Callable[[T], R]) -> Callable[[T], R]:
    """`jax.checkpoint`, except on host data. It also stops a loop from stripping derivative rules."""
    return lambda tree: (function if on_host(tree) else jax.checkpoint(lambda x: function(x)))(tree)


def map_blocks(function: Callable[[T], R], rows: T, count: int, size: int) -> R:
    """Apply a function to `count` flat rows, `size` at a time. Arrays of another length go whole."""

    def evaluate(block: T) -> R:
        return jax.tree.map(lambda x: xp.broadcast_to(x, (size, *x.shape[1:])), function(block))

    if size == count:
        return evaluate(rows)
    if on_host(rows):
        first = evaluate(_cut(rows, count, 0, size))
        if on_host(first):  # and so the function closes over no tracer
            starts = range(size, count, size)
            rest = (
                map_blocks(function, _cut(rows, count, i, size), *[min(size, count - i)] * 2) for i in starts
            )
            return jax.tree.map(lambda *parts: np.concatenate(parts), first, *rest)
    leaves, structure = jax.tree.flatten(rows)

    def split(array: jax.Array) -> jax.Array:
        padded = jnp.pad(array, [(0, -count % size)] + [(0, 0)] * (array.ndim - 1), mode="edge")
        return padded.reshape(-1, size, *array.shape[1:])

    blocks = lax.map(
        lambda own: evaluate(jax.tree.unflatten(structure, [own.get(i, x) for i, x in enumerate(leaves)])),
        {i: split(x) for i, x in enumerate(leaves) if x.shape[:1] == (count,)},
    )
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], blocks)


def _cut(rows: T, count: int, start: int, size: int) -> T:
    return jax.tree.map(lambda x: x[start : start + size] if x.shape[:1] == (count,) else x, rows)


def sum_rows(terms: Callable[[T], R], rows: T, *, short: bool) -> R:
    """Sum the arrays in `terms(rows)` over flat rows. This has no reverse-mode derivative.

    If the code for the terms is `short`, one loop computes them all. A long loop does not vectorise.
    """
    chex.assert_equal_shape_prefix(jax.tree.leaves(rows), 1)
    return Shares.of(rows, len(jax.tree.leaves(rows)[0])).sum(
        lambda own: _sum_blocks(terms, own, short), rows
    )


def _sum_blocks(terms: Callable[[T], R], rows: T, short: bool) -> R:
    count = len(jax.tree.leaves(rows)[0])
    size = block_size(count, cells_per_row(rows))
    if size == count:
        return _sum(terms(rows), short)

    def block_terms(index: jax.Array | int) -> R:
        # The last block ends at the last row, and skips the rows that it shares with its neighbour.
        start = jnp.minimum(index * size, count - size)
        fresh = jnp.arange(size, dtype=jnp.int32) >= jnp.int32(index * size - start)
        values = terms(jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), rows))
        values = jax.tree.map(lambda x: jnp.where(per_event(fresh, x.ndim - 1), x, 0), values)
        # Only a reduction can have several outputs, and only one over pairs vectorises.
        return _sum(jax.tree.map(lambda x: x.reshape(2, -1), values), short) if short else values

    zero = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(block_terms, 0))
    total = lax.fori_loop(0, -(-count // size), lambda i, t: jax.tree.map(jnp.add, t, block_terms(i)), zero)
    return _sum(total, False)


def _sum(terms: R, together: bool) -> R:
    if not together:
        return jax.tree.map(lambda x: x.sum(axis=0), terms)
    zeros = jax.tree.map(lambda x: np.zeros((), x.dtype), terms)
    return lax.reduce(terms, zeros, lambda a, b: jax.tree.map(jnp.add, a, b), (0,))
