"""The normal score that has the same tail probability as a Student t."""

import jax
import jax.numpy as jnp
from jax.scipy import special

from jaxbayes.core.kernels import kernel
from jaxbayes.core.precision import epsilon

_MANY = 200  # degrees of freedom, from which the expansion is good to rounding


@kernel
def widening(t: jax.Array, df: jax.Array) -> jax.Array:
    """t / z, where Φ(z) is Student's cdf at t. It is even in t, and has a limit at 0."""
    size = jnp.maximum(abs(t), epsilon(t) ** 0.2)
    few = jnp.minimum(df, _MANY)
    tail = special.betainc(few / 2, 0.5, few / (few + size**2)) / 2
    direct = (df < _MANY) & (tail > jnp.finfo(tail.dtype).tiny)
    score = -special.ndtri(jnp.where(direct, tail, 0.25))
    return size / jnp.where(direct, score, _expansion(size, jnp.clip(df, 1, 1e15)))


def _expansion(t: jax.Array, df: jax.Array) -> jax.Array:
    """z by Hill's asymptotic series, for many degrees of freedom."""
    y, b = (df - 0.5) * jnp.log1p(t**2 / df), 48 * (df - 0.5) ** 2
    correction = (((-0.4 * y - 3.3) * y - 24) * y - 85.5) / (0.8 * y**2 + 100 + b)
    return (1 + (correction + y + 3) / b) * jnp.sqrt(y)
