"""Sorted values with their indices, and ranks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core import xp


def _on_host(values: Any) -> tuple[Any, Any]:
    """NumPy's `sort` is five times as quick as its `argsort`, so the values' last bits hold the indices.

    That leaves few values out of order, and a merge sort then needs little more than one pass.
    """
    mask = (1 << len(values).bit_length()) - 1
    keys = values.astype(np.float64).view(np.int64)
    keys &= ~mask
    keys |= np.arange(len(values))
    keys.view(np.float64).sort()
    keys &= mask
    nearly = values.take(keys)
    last = nearly.argsort(stable=True)
    return nearly.take(last), keys.take(last)


with_order: Callable[[jax.Array], tuple[jax.Array, jax.Array]] = xp.either(
    _on_host, lambda values: jax.lax.sort_key_val(values, jnp.arange(len(values)))
)
"""A vector of finite values in rising order, and the index of each."""


def places_of(values: jax.Array) -> jax.Array:
    """Each value's rank along the last axis, from 0."""
    return xp.argsort(xp.argsort(values, stable=True))
