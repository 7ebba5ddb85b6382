"""The weighted median."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.core import xp


def weighted_median(values: jax.Array, counts: jax.Array) -> jax.Array:
    """The median of flat, non-negative values that each occur `counts` times, or 1 if all counts are 0."""
    half, sizes = counts.sum() / 2, abs(xp.stop_gradient(values))
    cut = _least_reaching(sizes, xp.stop_gradient(counts), xp.stop_gradient(half))
    lower, upper = (
        xp.where(side & (counts > 0), values, np.inf).min() for side in (sizes >= cut, sizes > cut)
    )
    tied = xp.where(sizes <= cut, counts, 0).sum() > half
    return xp.where(half > 0, xp.where(tied, lower, (lower + upper) / 2), 1)


def _by_sorting(values: np.ndarray, counts: np.ndarray, total: float) -> np.ndarray:
    order = np.argsort(values)
    return values[order[np.argmax(np.cumsum(counts[order]) >= total)]]


def _by_bisecting_bits(values: jax.Array, counts: jax.Array, total: jax.Array) -> jax.Array:
    """XLA's sort costs far more than this, and would gather sharded rows."""
    width = 8 * values.dtype.itemsize
    bits = lax.bitcast_convert_type(values, jnp.dtype(f"int{width}"))

    def settle_bit(index: jax.Array, known: jax.Array) -> jax.Array:
        trial = known | (jnp.ones_like(known) << (width - 2 - index).astype(known.dtype))
        return jnp.where(jnp.sum(jnp.where(bits < trial, counts, 0)) < total, trial, known)

    cut = lax.fori_loop(0, width - 1, settle_bit, jnp.zeros((), bits.dtype))
    return lax.bitcast_convert_type(cut, values.dtype)


_least_reaching = xp.either(_by_sorting, _by_bisecting_bits)
"""The least value such that the counts of it and of all below it add up to the total."""
