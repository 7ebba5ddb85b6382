"""The rows of a fit. Only this file knows how many they are, and where."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.core import xp
from jaxbayes.core.blocks import block_size, cells_per_row
from jaxbayes.core.devices import Shares
from jaxbayes.core.kernels import fill
from jaxbayes.core.programs import FEW_ROWS, Program, to_host, with_dtype
from jaxbayes.core.records import Node, on_host

R = TypeVar("R")

Kernel = Callable[..., R]
"""`kernel(columns, counts, *parameters)` reduces a block of rows. It is written with `xp`."""


class Rows(Node):
    """Flat rows, and how often each counts.

    A kernel takes few host rows at once and uncompiled, and many in blocks of one size. Rows on a device
    or under a trace go through one loop over blocks. The results are on the host, unless they are traced.
    """

    columns: Any
    """Arrays and records with the rows first. An array that all rows share may have one row."""
    counts: jax.Array
    """Zero for a row that takes no part, whose values must be harmless."""

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the arithmetic."""
        return self.counts.dtype

    def sum(self, kernel: Kernel[R], *parameters: Any) -> R:
        """The kernel's results, added over the blocks."""
        return self._reduce(kernel, "sum", with_dtype(parameters, self.dtype))

    def max(self, kernel: Kernel[R], *parameters: Any) -> R:
        """The greatest of the kernel's results over the blocks."""
        return self._reduce(kernel, "max", with_dtype(parameters, self.dtype))

    def sample(self, size: int) -> Self:
        """Host rows that stand for these: one from each of equal stretches, where no period can follow."""
        stretch = len(self) / size
        chosen = ((np.arange(size) + np.random.default_rng(0).random(size)) * stretch).astype(np.intp)
        sample = to_host(jax.tree.map(lambda x: x if len(x) == 1 else x[chosen], self))
        return sample.replace(counts=sample.counts * self.dtype.type(stretch))

    def _reduce(self, kernel: Kernel[R], how: str, parameters: Any) -> R:
        if not on_host((self, parameters)):
            return to_host(_on_device(self, kernel, how, parameters))
        if len(self) <= FEW_ROWS:
            return with_dtype(kernel(self.columns, self.counts, *parameters), self.dtype)
        calls = ((*block, *parameters) for block in self._blocks)
        results = _program(kernel).run(calls, optimised=True)
        return jax.tree.map(lambda *parts: getattr(np, how)(np.array(parts), axis=0), *results)

    @functools.cached_property
    def _blocks(self) -> list[tuple[Any, Any]]:
        """Of many host rows. They move to the device once, for all passes."""
        count, size = len(self), block_size(2**22, cells_per_row(self.columns))

        def blocks() -> Iterator[tuple[Any, Any]]:
            for start in range(0, count, size):
                own = slice(start, start + size)
                counts = np.pad(self.counts[own], (0, max(start + size - count, 0)))
                yield jax.tree.map(lambda x: fill(x[own], size) if len(x) > 1 else x, self.columns), counts  # noqa: B023

        with jax.core.eval_context():
            return jax.device_put(list(blocks()))


@functools.cache
def _program(kernel: Kernel[Any]) -> Program:
    return Program(kernel)


@functools.partial(jax.jit, static_argnames=("kernel", "how"))
def _on_device(rows: Rows, kernel: Kernel[R], how: str, parameters: Any) -> R:
    shares = Shares.of(rows, len(rows))
    size = block_size(shares.length, cells_per_row(rows.columns))
    leaves, structure = jax.tree.flatten(rows.columns)
    shared = {i: x for i, x in enumerate(leaves) if len(x) != len(rows)}

    def evaluate(own: dict[int, jax.Array], counts: jax.Array) -> R:
        columns = jax.tree.unflatten(structure, [(shared | own)[i] for i in range(len(leaves))])
        return with_dtype(kernel(columns, counts, *parameters), rows.dtype)

    def split(array: jax.Array, mode: str) -> jax.Array:
        padding = [(0, -len(array) % size)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding, mode=mode).reshape(-1, size, *array.shape[1:])

    def of_share(share: tuple[dict[int, jax.Array], jax.Array]) -> R:
        own, counts = share
        if len(counts) == size:
            return jax.tree.map(lambda x: x[None], evaluate(own, counts))
        blocks = {i: split(x, "edge") for i, x in own.items()}, split(counts, "constant")
        return lax.map(jax.checkpoint(lambda block: evaluate(*block)), blocks)

    results = shares.map(of_share, ({i: x for i, x in enumerate(leaves) if i not in shared}, rows.counts))
    return jax.tree.map(lambda x: getattr(xp, how)(x, axis=0), results)


def distinct(values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values among non-negative host data that count, and the total count of each."""
    if values.max() <= len(values) and ((whole := values.astype(np.intp)) == values).all():
        totals = np.bincount(whole, counts)
        seen = np.arange(len(totals), dtype=float)
    else:
        seen, positions = np.unique(values, return_inverse=True)
        totals = np.bincount(positions, counts)
    return seen[totals != 0], totals[totals != 0]
