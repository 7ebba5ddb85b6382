"""Sums by index, and sparse matrices whose pattern is known on the host."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.programs import jit_on_device, static_in

_WIDTH = 8


def _sum_by_index(values: np.ndarray, index: np.ndarray, count: int) -> np.ndarray:
    shape = values.shape[1:]
    columns = [np.bincount(index, x, count) for x in values.reshape(len(values), math.prod(shape)).T]
    sums = columns[0] if len(columns) == 1 else np.array(columns).T.copy()
    return sums.reshape(count, *shape).astype(values.dtype, copy=False)


segment_sum: Callable[..., Any] = xp.either(_sum_by_index, jax.ops.segment_sum)
"""`segment_sum(values, index, count)` adds up the entries of the first axis that share an index."""


class Strips(NamedTuple):
    """A pattern with each row's entries in strips of eight. A product then gathers, and scatters little."""

    entries: np.ndarray
    """For each slot, of shape (8, strips): which of the values it holds, or their number if it is empty."""
    columns: Any
    rows: Any
    """The row of each strip."""
    height: int

    @classmethod
    def of(cls, rows: np.ndarray, columns: np.ndarray, height: int) -> Strips:
        """From the row and the column of each entry."""
        counts = np.bincount(rows, minlength=height)
        strips = -(-counts // _WIDTH)
        padding = _WIDTH * strips - counts
        entries = np.full(_WIDTH * strips.sum(), len(rows), np.int32)
        entries[np.arange(len(rows)) + np.repeat(np.cumsum(padding) - padding, counts)] = sorting_order(rows)
        entries = np.ascontiguousarray(entries.reshape(-1, _WIDTH).T)
        owners = np.repeat(np.arange(height, dtype=np.int32), strips)
        return cls(entries, np.append(columns, np.int32(0))[entries], owners, height)

    def on_device(self) -> Strips:
        """The same pattern on the device, where its products are compiled."""
        return self._replace(columns=jax.device_put(self.columns), rows=jax.device_put(self.rows))

    def matrix(self, values: jax.Array) -> Sparse:
        """The matrix that has these values at the pattern's entries."""
        padded = xp.concatenate([values, xp.zeros_like(values, shape=1)])
        return Sparse(padded[self.entries], self.columns, self.rows, self.height)


class Sparse(NamedTuple):
    """A matrix in `Strips`."""

    values: Any
    columns: Any
    rows: Any
    height: int

    def __matmul__(self, right: jax.Array) -> jax.Array:
        return _product(self.values, self.columns, self.rows, right, height=self.height)


@static_in(jit_on_device, "height")
def _product(values: Any, columns: Any, rows: Any, right: Any, height: int) -> jax.Array:
    strips = sum(
        values[slot][:, None] * xp.take(right, columns[slot], 0, mode="clip") for slot in range(_WIDTH)
    )
    return segment_sum(strips, rows, height)


def sorting_order(keys: np.ndarray) -> np.ndarray:
    """A stable argsort of non-negative integers. It is far quicker with their places in the low bits."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        return np.argsort(keys, stable=True)
    packed = keys.astype(np.int64) << bits
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= (1 << bits) - 1
    return packed


def distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each key's place among the sorted distinct keys, and where each of those first occurs."""
    order = sorting_order(keys)
    keys = keys[order]
    is_new, places = np.append(True, keys[1:] != keys[:-1]), np.empty(len(keys), np.int32)
    places[order] = np.cumsum(is_new, dtype=np.int32) - 1
    return places, order[is_new]
