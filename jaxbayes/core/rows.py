"""The rows of a fit. Only this file knows how many they are, and where."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.core import xp
from jaxbayes.core.blocks import block_size, cells_per_row, map_blocks
from jaxbayes.core.devices import Shares
from jaxbayes.core.kernels import IN_FLIGHT, block_for, fill
from jaxbayes.core.programs import FEW_ROWS, run, to_host, with_dtype
from jaxbayes.core.records import Node, on_host, static

type Kernel[R] = Callable[..., R]
"""`kernel(columns, counts, *parameters)` reduces a block of rows. It is written with `xp`."""


class Rows(Node):
    """Flat rows, and how often each counts.

    By default a kernel takes few host rows in NumPy, and many in compiled blocks of one size. One that takes
    derivatives needs `compiled=True`, and one whose parameters vary in shape `compiled=False`. Rows on a
    device or under a trace go through one loop over blocks. Sums and maxima are on the host, unless traced.
    """

    columns: Any
    """Arrays and records with the rows first. An array that all rows share may have one row."""
    counts: jax.Array
    """Zero for a row that takes no part, whose values must be harmless."""
    cells: int = static(default=1)
    """How many values a kernel works on for each row, such as nodes or components. More shorten a block."""

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the arithmetic."""
        return self.counts.dtype

    def sum[R](self, kernel: Kernel[R], *parameters: Any, compiled: bool | None = None) -> R:
        """The kernel's results, added over the blocks."""
        return self._reduce(kernel, "add", with_dtype(parameters, self.dtype), compiled)

    def max[R](self, kernel: Kernel[R], *parameters: Any, compiled: bool | None = None) -> R:
        """The greatest of the kernel's results over the blocks."""
        return self._reduce(kernel, "maximum", with_dtype(parameters, self.dtype), compiled)

    def map[R](self, kernel: Kernel[R], *parameters: Any, compiled: bool | None = None) -> R:
        """The results of a kernel that has one for each row. They stay where the rows are."""
        parameters = with_dtype(parameters, self.dtype)
        if not on_host((self, parameters)):
            return _map_on_device(self, kernel, parameters)
        start, wholes = 0, None
        for found in self._on_host(kernel, parameters, compiled):
            parts, structure = jax.tree.flatten(found)
            wholes = wholes or [np.empty_like(x, shape=(len(self), *x.shape[1:])) for x in parts]
            for whole, part in zip(wholes, parts, strict=True):
                whole[start : start + len(part)] = part[: len(self) - start]
            start += len(parts[0])
        return jax.tree.unflatten(structure, wholes or ())

    def sample(self, size: int, interest: jax.Array | None = None) -> Self:
        """Rows that stand for these, on the host unless they are traced.

        One is drawn from each of equal stretches, so that no period can follow them. Given each row's
        `interest`, the stretches are half as many, and each also keeps its row of most interest.
        """
        return to_host((_sample if on_host((self, interest)) else _sample_on_device)(self, size, interest))

    def _reduce[R](self, kernel: Kernel[R], how: str, parameters: Any, compiled: bool | None) -> R:
        if not on_host((self, parameters)):
            return to_host(_reduce_on_device(self, kernel, how, parameters))
        results = self._on_host(kernel, parameters, compiled)
        return functools.reduce(lambda a, b: jax.tree.map(getattr(np, how), a, b), results)

    def _on_host[R](self, kernel: Kernel[R], parameters: Any, compiled: bool | None) -> Iterator[R]:
        """Each block's results."""
        if not (len(self) > FEW_ROWS if compiled is None else compiled):
            yield from (with_dtype(kernel(*block, *parameters), self.dtype) for block in self._views)
            return
        leaves, structure = jax.tree.flatten(parameters)  # once, as it outlasts a short kernel
        for first in range(0, len(self._blocks), IN_FLIGHT):
            calls = ((*block, structure, leaves) for block in self._blocks[first : first + IN_FLIGHT])
            yield from jax.tree.map(np.asarray, run(_program(kernel), calls))

    @functools.cached_property
    def _views(self) -> list[tuple[Any, Any]]:
        """Blocks for NumPy."""
        size = 4 * block_size(FEW_ROWS, self.cells, host=True)
        return [self._cut(start, size) for start in range(0, max(len(self), 1), size)]

    @functools.cached_property
    def _blocks(self) -> list[tuple[Any, Any]]:
        """Blocks for a program. They move to an accelerator once, for all passes."""
        size = block_for(len(self), self._cells)
        *blocks, (columns, counts) = (self._cut(start, size) for start in range(0, len(self), size))
        columns = jax.tree.map(
            lambda x, whole: fill(x, size) if len(whole) == len(self) else x, columns, self.columns
        )
        blocks.append((columns, np.pad(counts, (0, size - len(counts)))))
        with jax.core.eval_context():
            return blocks if jax.default_backend() == "cpu" else jax.device_put(blocks)

    def _cut(self, start: int, size: int) -> tuple[Any, Any]:
        return jax.tree.map(
            lambda x: x[start : start + size] if len(x) > 1 else x, (self.columns, self.counts)
        )

    @property
    def _cells(self) -> int:
        return max(self.cells, cells_per_row(self.columns))


def _sample(rows: Rows, size: int, interest: jax.Array | None) -> Any:
    random = np.random.default_rng(0)
    if interest is None:
        multiples: Any = len(rows) / size
        chosen: Any = ((np.arange(size) + random.random(size)) * multiples).astype(np.intp)
    else:
        stretches = size // 2
        length = len(rows) // stretches
        top = interest[: stretches * length].reshape(stretches, length).argmax(axis=1)
        other = (top + random.integers(1, length, stretches, np.int32)) % length
        chosen = (xp.stack([top, other]) + length * np.arange(stretches, dtype=np.int32)[None]).ravel()
        multiples = np.repeat([1, length - 1], stretches)
    sample = jax.tree.map(lambda x: x if len(x) == 1 else x[chosen], rows)
    return sample.replace(counts=sample.counts * np.asarray(multiples, rows.dtype))


_sample_on_device = jax.jit(_sample, static_argnames="size")  # step by step, it would gather sharded rows


@functools.cache
def _program(kernel: Kernel[Any]) -> Callable[..., Any]:
    def on_block(columns: Any, counts: jax.Array, structure: Any, leaves: list[Any]) -> Any:
        return kernel(columns, counts, *jax.tree.unflatten(structure, leaves))

    on_block.__name__ = kernel.__name__
    return jax.jit(on_block, static_argnames="structure")


@functools.partial(jax.jit, static_argnames="kernel")
def _map_on_device[R](rows: Rows, kernel: Kernel[R], parameters: Any) -> R:
    shares = Shares.of(rows, len(rows))
    size = block_size(shares.length, rows._cells)

    def of_share(share: tuple[Any, jax.Array], *parameters: Any) -> R:
        evaluate = jax.checkpoint(lambda block: with_dtype(kernel(*block, *parameters), rows.dtype))
        return map_blocks(evaluate, share, shares.length, size)

    return shares.map(of_share, (rows.columns, rows.counts), whole=parameters)


@functools.partial(jax.jit, static_argnames=("kernel", "how"))
def _reduce_on_device[R](rows: Rows, kernel: Kernel[R], how: str, parameters: Any) -> R:
    shares = Shares.of(rows, len(rows))
    count, size = shares.length, block_size(shares.length, rows._cells)

    def of_share(share: Rows, *parameters: Any) -> R:
        if size == count:
            return with_dtype(kernel(share.columns, share.counts, *parameters), rows.dtype)

        @jax.checkpoint
        @jax.jit  # so that it is traced once
        def of_block(first: jax.Array) -> R:
            # Padding would copy the rows. So the last block ends at the last row, and counts no row twice.
            start = jnp.minimum(first, count - size)
            block = jax.tree.map(
                lambda x: lax.dynamic_slice_in_dim(x, start, size) if len(x) > 1 else x, share
            )
            counts = jnp.where(start + jnp.arange(size, dtype=first.dtype) >= first, block.counts, 0)
            return with_dtype(kernel(block.columns, counts, *parameters), rows.dtype)

        def advance(total: R, first: jax.Array) -> tuple[R, None]:
            combine = getattr(jnp, how)
            return jax.tree.map(
                lambda a, b: jnp.where(first == 0, b, combine(a, b)), total, of_block(first)
            ), None

        firsts = jnp.arange(0, count, size, dtype=np.int32)
        empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_block, firsts[0]))
        return lax.scan(advance, empty, firsts)[0]

    def stacked(*arguments: Any) -> R:
        return jax.tree.map(lambda x: jnp.asarray(x)[None], of_share(*arguments))

    results = shares.map(stacked, rows, whole=parameters)
    return jax.tree.map(lambda x: x.sum(axis=0) if how == "add" else x.max(axis=0), results)


def distinct(values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values among non-negative host data that count, and the total count of each."""
    is_even = counts.min() == counts.max()
    if values.max() <= len(values) and ((whole := values.astype(np.intp)) == values).all():
        totals = counts[0] * np.bincount(whole) if is_even else np.bincount(whole, counts)
        seen = np.arange(len(totals), dtype=float)
    elif is_even:  # a plain sort is several times as quick
        seen, repeats = np.unique(values, return_counts=True)
        totals = counts[0] * repeats
    else:
        seen, positions = np.unique(values, return_inverse=True)
        totals = np.bincount(positions, counts)
    return seen[totals != 0], totals[totals != 0]
