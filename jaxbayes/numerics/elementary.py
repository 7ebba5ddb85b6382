"""Elementary functions where JAX's own are slow, inexact or unsafe to differentiate."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.precision import epsilon


def polynomial(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    """Estrin's scheme, constant term first. Its chain of dependent steps is shorter than Horner's."""
    terms: list[Any] = list(coefficients)
    while len(terms) > 1:
        terms = [
            terms[k] + terms[k + 1] * x if k + 1 < len(terms) else terms[k] for k in range(0, len(terms), 2)
        ]
        x = x * x
    return terms[0]


def share_derivatives(function: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """An elementwise function whose derivatives are traced once and serve every direction.

    Otherwise each entry of a Hessian gets its own copy of the differentiated code to compile. The function
    is written with `xp`, and takes host arrays uncompiled.
    """
    shared = jax.custom_jvp(jax.jit(function))

    @functools.cache
    def derivative() -> Callable[[jax.Array], jax.Array]:
        return share_derivatives(lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1])

    shared.defjvps(lambda tangent, _, x: tangent * derivative()(x))
    return xp.either(function, shared)


def _atanh_excess(square: jax.Array) -> jax.Array:
    """(atanh(s) - s) / s³ from s², for |s| < 0.18."""
    terms = 10 if square.dtype == jnp.float64 else 5
    return polynomial([1 / (2 * k + 3) for k in range(terms)], square)


@jax.custom_jvp
def _reciprocal(x: jax.Array) -> jax.Array:
    """1 / x, with derivatives that cost no further division."""
    return 1 / x


_reciprocal.defjvps(lambda tangent, value, _: -(tangent * value) * value)
reciprocal = xp.either(lambda x: np.divide(1, x), _reciprocal)


@share_derivatives
def _small_log1p_remainder(x: jax.Array) -> jax.Array:
    inverse = reciprocal(2 + x)
    s = x * inverse
    return inverse * (1 - 2 * s * inverse * _atanh_excess(s * s))


def log1p_remainder(x: jax.Array, one_plus_x: jax.Array) -> jax.Array:
    """(x - log(1 + x)) / x², which is smooth through zero, where it is one half.

    The caller supplies 1 + x as well, since forming it here would lose it when it is tiny.
    """
    near = abs(x) < 0.29
    inverse = reciprocal(xp.where(near, 1, x))
    return xp.where(
        near, _small_log1p_remainder(xp.where(near, x, 0)), (1 - xp.log(one_plus_x) * inverse) * inverse
    )


@share_derivatives
def log1p_quotient(x: jax.Array) -> jax.Array:
    """log(1 + x) / x, which is smooth through zero."""
    near = abs(x) < epsilon(x) ** 0.2
    series = polynomial([(-1) ** k / (k + 1) for k in range(7)], xp.where(near, x, 0))
    return xp.where(near, series, xp.log1p(x) * reciprocal(xp.where(near, 1, x)))


@jax.custom_jvp
def _safe_sqrt(x: jax.Array) -> jax.Array:
    """A square root whose gradient is zero, not infinite, at zero."""
    return jnp.sqrt(x)


_safe_sqrt.defjvps(lambda tangent, root, _: tangent * ratio(0.5, root, 0))
safe_sqrt = xp.either(np.sqrt, _safe_sqrt)


def ratio(numerator: jax.Array | float, denominator: jax.Array, otherwise: float) -> jax.Array:
    """The quotient where the denominator is positive, with finite gradients elsewhere."""
    undefined = denominator <= 0
    if isinstance(undefined, np.ndarray) and not undefined.any():  # masks are most of NumPy's work
        return numerator / denominator
    return xp.where(undefined, otherwise, numerator / xp.where(undefined, 1, denominator))


@jax.custom_jvp
def _softplus(x: jax.Array) -> jax.Array:
    """log(1 + exp(x)), with derivatives that keep both tails. JAX's second one is 0 at 40."""
    return jnp.where(x > 0, x, 0) + xp.log1p(jnp.exp(jnp.where(x > 0, -x, x)))


@jax.custom_jvp
def _sigmoid(x: jax.Array) -> jax.Array:
    return jax.nn.sigmoid(x)


_softplus.defjvps(lambda tangent, _, x: tangent * _sigmoid(x))
softplus = xp.either(lambda x: np.logaddexp(0, x), _softplus)
_sigmoid.defjvps(lambda tangent, value, x: tangent * value * _sigmoid(-x))


@jax.custom_jvp
def minus_log1mexp(x: jax.Array) -> jax.Array:
    """-log(1 - exp(x)) for negative x, with derivatives that keep both tails."""
    return -jnp.where(x > -1, xp.log(-jnp.expm1(x)), xp.log1p(-jnp.exp(x)))


minus_log1mexp.defjvps(lambda tangent, _, x: -tangent * jnp.exp(x) * reciprocal(jnp.expm1(x)))


def log_sum_exp(logs: jax.Array, axis: int | tuple[int, ...] | None = None) -> jax.Array:
    """log Σ exp(logs). Where all are -inf, so is the result, and its gradient is zero."""
    peak = xp.stop_gradient(logs.max(axis=axis, keepdims=True))
    empty = peak == -np.inf
    total = xp.exp(logs - xp.where(empty, 0, peak)).sum(axis=axis, keepdims=True)
    return xp.squeeze(peak + xp.log(xp.where(empty, 1, total)), axis)


def softmax(logs: jax.Array, axis: int | tuple[int, ...] = -1) -> jax.Array:
    """exp(logs), scaled to sum to one."""
    weights = xp.exp(logs - xp.stop_gradient(logs.max(axis=axis, keepdims=True)))
    return weights / weights.sum(axis=axis, keepdims=True)
