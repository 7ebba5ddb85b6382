"""Copies of host arrays that nobody can edit, so that a result never follows its input."""

import weakref
from typing import Any

import jax
import numpy as np
import numpy.typing

_ALIGNMENT = 64  # XLA's CPU backend reads a host buffer in place if it is aligned like this
_LARGE = 4096
# Being read-only proves nothing: pandas, Polars and Arrow give such views of memory that can change.
_frozen: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


def snapshot(array: Any, dtype: numpy.typing.DTypeLike | None = None) -> np.ndarray:
    """A read-only copy. A large array is copied only once, however many calls it passes through."""
    if getattr(array, "size", 1) < _LARGE:
        copy = np.array(array, dtype)
        copy.setflags(write=False)
        return copy
    dtype = np.dtype(array.dtype if dtype is None else dtype)
    if array.dtype == dtype and id(_owner(array)) in _frozen:
        return array
    spare = np.empty(array.size * dtype.itemsize + _ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, dtype, spare, -spare.ctypes.data % _ALIGNMENT)
    copy[...] = array
    return _freeze(copy)


def from_device(array: jax.Array) -> np.ndarray:
    """A result on the host. JAX's arrays are immutable, so `snapshot` need not copy it."""
    return read_only(np.asarray(array))


def read_only(array: np.ndarray) -> np.ndarray:
    """A result that nothing else can change, marked so that `snapshot` need not copy it."""
    if array.size >= _LARGE:
        return _freeze(array)
    array.setflags(write=False)
    return array


def _freeze(array: np.ndarray) -> np.ndarray:
    owner = _frozen[id(_owner(array))] = _owner(array)
    owner.setflags(write=False)
    array.setflags(write=False)
    return array


def _owner(array: np.ndarray) -> np.ndarray:
    return array.base if isinstance(array.base, np.ndarray) else array
