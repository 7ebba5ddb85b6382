"""Functions that treat rows independently, compiled for blocks of two fixed sizes.

Host rows go through a program one block at a time, so no row count compiles anything of its own. JAX
arrays and tracers go through `jax.jit` whole.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core.blocks import block_size, cells_per_row
from jaxbayes.core.programs import FEW_ROWS, run
from jaxbayes.core.records import batch_shape, map_numbers, on_host

SMALL_BLOCK = 512
IN_FLIGHT = 16  # blocks whose results wait to be copied out


Blocks = Callable[[int, int], int]
"""From the number of rows and the cells in each: the size of a block."""


def block_for(count: int, cells: int) -> int:
    """The usual `Blocks`. A large one is twice what suits the cache, as a call costs 30,000 light rows."""
    if count <= FEW_ROWS:
        return block_size(SMALL_BLOCK, cells)
    return min(2 * block_size(2**22, cells), 2**22)


def light_blocks(count: int, cells: int) -> int:
    """`Blocks` for a function so quick that a call on a small block would be mostly overhead."""
    return max(block_for(count, cells), block_size(8 * SMALL_BLOCK, cells))


def kernel[**P, T](
    function: Callable[P, T], static: tuple[str, ...] = (), blocks: Blocks = block_for
) -> Callable[P, T]:
    """Always compile the function, because it is costly or takes derivatives.

    Its positional arguments are arrays and records whose rows broadcast together. Each result has a row
    for each of those. Arguments that are passed by name are `static`, or else go whole to every block.
    """
    jitted = jax.jit(function, static_argnames=static or None)

    def on_block(structure: Any, *leaves: Any, **named: Any) -> T:
        rows = jax.tree.unflatten(structure.tree, leaves)
        return jax.tree.map(
            lambda x: jnp.broadcast_to(x, (structure.size, *jnp.shape(x)[1:])), function(*rows, **named)
        )

    on_block.__name__ = function.__name__
    program = jax.jit(on_block, static_argnames=("structure", *static))

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not on_host((args, kwargs)):
            return jitted(*args, **kwargs)
        return _in_blocks(program, args, kwargs, blocks)

    return call


def rowwise[**P, T](function: Callable[P, T], static: tuple[str, ...] = ()) -> Callable[P, T]:
    """A `kernel` that is written with `xp`, and so needs no compiling for few host rows."""
    compiled = kernel(function, static)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if on_host((args, kwargs)) and math.prod(shape := batch_shape(args)) <= FEW_ROWS:
            results = function(*args, **kwargs)
            return jax.tree.map(lambda x: np.broadcast_to(x, shape + np.shape(x)[len(shape) :]), results)
        return compiled(*args, **kwargs)

    return call


@jax.tree_util.register_static
class _Structure(tuple[Any, int]):
    """How a block's leaves make up the arguments, and how many rows it has."""

    tree = property(lambda self: self[0])
    size = property(lambda self: self[1])


def _in_blocks(program: Callable[..., Any], args: Any, named: dict[str, Any], blocks: Blocks) -> Any:
    shape = batch_shape(args)
    count = math.prod(shape)
    is_large = count > FEW_ROWS

    def flat(array: Any, event_ndim: int) -> Any:
        event = ((1,) * event_ndim + np.shape(array))[np.ndim(array) :]
        # A small block repeats a shared number, so that one program serves however the numbers were given.
        if np.size(array) == math.prod(event) and (is_large or event_ndim):
            return np.reshape(array, (1, *event))
        if np.shape(array) != shape + event:
            array = np.broadcast_to(array, shape + event)
        return _Split(np.reshape(array, (count, *event)) if count else np.ones((1, *event), array.dtype))

    leaves, tree = jax.tree.flatten(map_numbers(flat, args, integers=True))
    cells = cells_per_row([leaf.array for leaf in leaves if isinstance(leaf, _Split)])
    size = blocks(count, cells)
    structure = _Structure((tree, size))

    def calls(starts: range) -> Iterator[tuple[Any, ...]]:
        for start in starts:
            yield structure, *(x.block(start, size) if isinstance(x, _Split) else x for x in leaves)

    starts, wholes = range(0, max(count, 1), size), None
    for first in range(0, len(starts), IN_FLIGHT):
        some = starts[first : first + IN_FLIGHT]
        for start, found in zip(some, run(program, calls(some), **named), strict=True):
            parts, layout = jax.tree.flatten(found)
            wholes = wholes or [np.empty((count, *x.shape[1:]), x.dtype) for x in parts]
            for whole, part in zip(wholes, parts, strict=True):
                whole[start : start + size] = np.asarray(part)[: count - start]
    return jax.tree.unflatten(layout, [x.reshape(shape + x.shape[1:]) for x in wholes or ()])


class _Split:
    """An array that has a value for each row."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def block(self, start: int, size: int) -> np.ndarray:
        return fill(self.array[start : start + size], size)


def fill(rows: np.ndarray, size: int) -> np.ndarray:
    """A block of this size. Copies of the last row fill it, as they are sure to be valid if that is."""
    if len(rows) == size:
        return rows
    block = np.empty((size, *rows.shape[1:]), rows.dtype)
    block[: len(rows)], block[len(rows) :] = rows, rows[-1]
    return block
