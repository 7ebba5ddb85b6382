"""Working through many rows a block at a time, so that working memory does not grow with them.

On a CPU a block's intermediate arrays stay in cache. Its size is a power of two, because XLA
vectorises a loop only if its threads get equal shares.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.core import xp
from jaxbayes.core.devices import Shares
from jaxbayes.core.layout import flatten
from jaxbayes.core.programs import FEW_ROWS
from jaxbayes.core.records import batch_shape, on_host

_WORTH_PAIRING = 64  # terms


def block_size(rows: int, cells: int, *, host: bool = False) -> int:
    """How many rows of this many cells to take at once. Uncompiled code on the `host` takes few."""
    budget = FEW_ROWS if host else 2**15 if jax.default_backend() == "cpu" else 2**25
    return min(rows, 1 << max(0, (budget // cells).bit_length() - 1))


def cells_per_row(rows: Any) -> int:
    """The size of the widest of some flat rows' arrays."""
    return max([1, *(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(rows))])


def map_rows[T, R](function: Callable[[T], R], tree: T, cells: int = 1, *, keep_shared: bool = False) -> R:
    """`function(tree)`, for a function that treats the rows of a record independently.

    With `keep_shared`, an array that all rows share is passed with one row, and `cells`, the work
    for each row, counts a row's own cells too.
    """
    shape = batch_shape(tree)
    rows, shares = flatten(tree, shape, keep_shared=keep_shared), Shares.of(tree, math.prod(shape))
    size = block_size(shares.length, cells * (1 if keep_shared else cells_per_row(rows)), host=on_host(rows))
    results = shares.map(lambda own: map_blocks(function, own, shares.length, size), rows)
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), results)


def checkpoint[T, R](function: Callable[[T], R]) -> Callable[[T], R]:
    """`jax.checkpoint`, except on host data. It also stops a loop from stripping derivative rules."""
    return lambda tree: (function if on_host(tree) else jax.checkpoint(lambda x: function(x)))(tree)


def map_blocks[T, R](function: Callable[[T], R], rows: T, count: int, size: int) -> R:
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


def _cut[T](rows: T, count: int, start: int, size: int) -> T:
    return jax.tree.map(lambda x: x[start : start + size] if x.shape[:1] == (count,) else x, rows)


@jax.custom_jvp
def _add_up_together(terms: list[jax.Array]) -> list[jax.Array]:
    def reduce(arrays: list[jax.Array], axis: int) -> list[jax.Array]:
        zeros = [np.zeros((), x.dtype) for x in arrays]
        return lax.reduce(
            arrays, zeros, lambda a, b: [*map(jnp.add, a, b, strict=True)], (axis % arrays[0].ndim,)
        )

    terms = list(jnp.broadcast_arrays(*terms))
    if (count := terms[0].shape[-1]) % 2 or count < _WORTH_PAIRING:
        return reduce(terms, -1)
    # Only a reduction can have several outputs, and only one over pairs vectorises.
    return list(jnp.stack(reduce([x.reshape(*x.shape[:-1], 2, -1) for x in terms], -2)).sum(axis=-1))


@_add_up_together.defjvp
def _add_up_tangents(primals: Any, tangents: Any) -> Any:
    return _add_up_together(*primals), [x.sum(axis=-1) for x in jnp.broadcast_arrays(*tangents[0])]


def add_up(terms: list[jax.Array], *, short: bool) -> list[jax.Array]:
    """The sum of each array over its last axis.

    If the code for the terms is `short`, one compiled loop computes them all. A long loop does not vectorise.
    """
    return _add_up_together(terms) if short and not on_host(terms) else [x.sum(axis=-1) for x in terms]
