"""Small symmetric linear systems."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxbayes.core import xp
from jaxbayes.core.loops import while_loop
from jaxbayes.core.precision import epsilon
from jaxbayes.numerics import unrolled

# Up to this size, unrolled elimination beats a LAPACK call per matrix in a batch.
UNROLLED_SIZE = 6
_SMALLEST_SPLIT = 64


matmul = xp.either(np.matmul, functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST))
"""A matrix product at full precision, which is not the default on accelerators."""


def matvec(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """A batched matrix-vector product."""
    if xp.any_jax((matrix, vector)):
        return jnp.sum(matrix * vector[..., None, :], axis=-1)
    return np.einsum("...ij,...j->...i", matrix, vector)  # NumPy's sum is slow along a short axis


def diagonal(matrix: jax.Array) -> jax.Array:
    """The diagonal of each matrix in a batch."""
    return xp.diagonal(matrix, axis1=-2, axis2=-1)


def determinant_sign(matrix: jax.Array) -> jax.Array:
    """The sign of each determinant, shaped to broadcast against the matrices, for a rule on inputs."""
    return xp.slogdet(xp.stop_gradient(xp.where(xp.isfinite(matrix), matrix, 0)))[0][..., None, None]


def restrict(matrix: jax.Array, keep: jax.Array) -> jax.Array:
    """The matrix with the rows and columns that are not kept replaced by the identity's."""
    identity = np.eye(matrix.shape[-1], dtype=matrix.dtype)
    return xp.where(keep[..., :, None] & keep[..., None, :], matrix, identity)


def solve_positive(matrix: jax.Array, right: jax.Array) -> tuple[jax.Array, jax.Array]:
    """matrix⁻¹ right and log det matrix, for batches of positive definite matrices."""
    if matrix.shape[-1] <= UNROLLED_SIZE:
        rows = unrolled.entries(matrix[..., None, :, :])
        solution, inverses = unrolled.solve(rows, [right[..., i, :] for i in range(len(rows))])
        logs = -sum(map(xp.log, inverses[1:]), xp.log(inverses[0]))
        return xp.stack(xp.broadcast_arrays(*solution), axis=-2), logs[..., 0]
    return _solve_by_cholesky(matrix, right)


def inverse_root(matrix: jax.Array) -> jax.Array:
    """The inverse of the lower Cholesky factor of each positive definite matrix."""
    if (size := matrix.shape[-1]) > UNROLLED_SIZE:
        return _inverse_root(matrix)
    augmented = xp.concatenate([matrix, xp.zeros_like(matrix) + np.eye(size, dtype=matrix.dtype)], axis=-1)
    inverses = unrolled.eliminate(rows := unrolled.entries(augmented))
    scaled = [
        xp.stack(row[size:], axis=-1) * xp.sqrt(x)[..., None] for row, x in zip(rows, inverses, strict=True)
    ]
    return xp.stack(scaled, axis=-2)


def solve_consistent(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """Solve consistent systems that may be singular: with a small ridge, and one step of refinement."""
    ridged = matrix * (1 + epsilon(vector) ** 0.7 * np.eye(vector.shape[-1], dtype=vector.dtype))
    first = xp.solve(ridged, vector[..., None])[..., 0]
    return first + xp.solve(ridged, (vector - matvec(matrix, first))[..., None])[..., 0]


def solve_convexified(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """Solve a batch of symmetric systems, first making each matrix positive definite if it is not."""
    size = abs(diagonal(matrix))
    scale = xp.rsqrt(xp.where(size > 0, size, 1))
    matrix, vector = matrix * scale[..., None, :] * scale[..., None], vector * scale
    if vector.shape[-1] <= UNROLLED_SIZE:
        tiny = epsilon(matrix)
        solution, _ = unrolled.solve(
            unrolled.entries(matrix),
            [vector[..., i] for i in range(vector.shape[-1])],
            lambda _, pivot: 1 / xp.maximum(abs(pivot), tiny),
        )
        return scale * xp.stack(solution, axis=-1)

    def shifted(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        shift, found = state
        ridge = shift * np.eye(vector.shape[-1], dtype=matrix.dtype)
        trial = _solve_by_cholesky(matrix + ridge, vector[..., None])[0][..., 0]
        return xp.maximum(10 * shift, 1e-3), xp.where(xp.isnan(found), trial, found)

    unsolved = xp.zeros_like(vector, shape=()), xp.full_like(vector, np.nan)
    return scale * while_loop(lambda s: xp.isnan(s[1]).any() & (s[0] < 1e6), shifted, unsolved)[1]


def _solve_on_device(matrix: jax.Array, right: jax.Array) -> tuple[jax.Array, jax.Array]:
    factor = jnp.linalg.cholesky(matrix)
    batch = jnp.broadcast_shapes(matrix.shape[:-2], right.shape[:-2])
    factors, rights = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (factor, right))
    return cho_solve((factors, True), rights), 2 * jnp.log(diagonal(factor)).sum(axis=-1)


def _solve_on_host(matrix: Any, right: Any) -> tuple[Any, Any]:
    """NumPy raises for a whole batch, where JAX gives NaN for each matrix that is not positive definite."""
    try:
        pivots = np.linalg.cholesky(matrix).diagonal(0, -2, -1)
        return np.linalg.solve(matrix, right), 2 * np.log(pivots).sum(axis=-1)
    except np.linalg.LinAlgError:
        if matrix.ndim == 2:
            return np.full_like(right, np.nan), matrix.dtype.type(np.nan)
        rights = np.broadcast_to(right, matrix.shape[:-2] + right.shape[-2:])
        solutions, logs = zip(*map(_solve_on_host, matrix, rights, strict=True), strict=True)
        return np.array(solutions), np.array(logs)


_solve_by_cholesky = xp.either(_solve_on_host, _solve_on_device)


def _inverse_root_on_host(matrix: np.ndarray) -> np.ndarray:
    """NumPy has no triangular solver, and its general inverse is several times slower than these products."""
    result = np.zeros_like(matrix)

    def fill(matrix: np.ndarray, out: np.ndarray) -> None:
        if (size := matrix.shape[-1]) <= _SMALLEST_SPLIT:
            out[:] = np.tril(np.linalg.inv(np.linalg.cholesky(matrix)))
            return
        half = size // 2
        fill(matrix[..., :half, :half], out[..., :half, :half])
        below = matrix[..., half:, :half] @ out[..., :half, :half].mT
        fill(matrix[..., half:, half:] - below @ below.mT, out[..., half:, half:])
        out[..., half:, :half] = -(out[..., half:, half:] @ below) @ out[..., :half, :half]

    try:
        fill(matrix, result)
    except np.linalg.LinAlgError:  # JAX gives NaN, from which Newton's method steps back
        result[:] = np.nan
    return result


def _inverse_root_on_device(matrix: jax.Array) -> jax.Array:
    return solve_triangular(
        jnp.linalg.cholesky(matrix),
        jnp.zeros_like(matrix) + jnp.eye(matrix.shape[-1], dtype=matrix.dtype),
        lower=True,
    )


_inverse_root = xp.either(_inverse_root_on_host, _inverse_root_on_device)
