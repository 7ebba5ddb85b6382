"""Small symmetric linear systems, and the credibility algebra built on them."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve

from jaxbayes.core.layout import array_library
from jaxbayes.core.precision import epsilon
from jaxbayes.numerics import unrolled

# Up to this size, unrolled elimination beats a LAPACK call per matrix in a batch.
UNROLLED_SIZE = 6


def matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    """A matrix product at full precision, which is not the default on accelerators."""
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


def matvec(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """A batched matrix-vector product."""
    return jnp.sum(matrix * vector[..., None, :], axis=-1)


def diagonal(matrix: jax.Array) -> jax.Array:
    """The diagonal of each matrix in a batch."""
    return jnp.diagonal(matrix, axis1=-2, axis2=-1)


def determinant_sign(matrix: jax.Array) -> jax.Array:
    """For a rule on inputs: it broadcasts against the matrices, and leaves host data on the host."""
    xp = array_library(matrix)
    known = xp.where(xp.isfinite(matrix), matrix, 0)
    return xp.linalg.slogdet(lax.stop_gradient(known) if xp is jnp else known)[0][..., None, None]


def restrict(matrix: jax.Array, keep: jax.Array) -> jax.Array:
    """The matrix with the rows and columns that are not kept replaced by the identity's."""
    identity = jnp.eye(matrix.shape[-1], dtype=matrix.dtype)
    return jnp.where(keep[..., :, None] & keep[..., None, :], matrix, identity)


def solve_positive(matrix: jax.Array, right: jax.Array) -> tuple[jax.Array, jax.Array]:
    """matrix⁻¹ right and log det matrix, for batches of positive definite matrices."""
    if matrix.shape[-1] <= UNROLLED_SIZE:
        rows = unrolled.entries(matrix[..., None, :, :])
        solution, inverses = unrolled.solve(rows, [right[..., i, :] for i in range(len(rows))])
        logs = -sum(map(jnp.log, inverses[1:]), jnp.log(inverses[0]))
        return jnp.stack(jnp.broadcast_arrays(*solution), axis=-2), logs[..., 0]
    factor = jnp.linalg.cholesky(matrix)
    batch = jnp.broadcast_shapes(matrix.shape[:-2], right.shape[:-2])
    factors, rights = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (factor, right))
    return cho_solve((factors, True), rights), 2 * jnp.log(diagonal(factor)).sum(axis=-1)


def solve_convexified(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """Solve one symmetric system, first making the matrix positive definite if it is not."""
    size = abs(diagonal(matrix))
    scale = lax.rsqrt(jnp.where(size > 0, size, 1))
    matrix, vector = matrix * scale * scale[:, None], vector * scale
    if len(vector) <= UNROLLED_SIZE:
        solution, _ = unrolled.solve(
            unrolled.entries(matrix),
            list(vector),
            lambda _, pivot: 1 / jnp.maximum(abs(pivot), epsilon(pivot)),
        )
        return scale * jnp.stack(solution)

    def shifted(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        shift = state[0]
        factor = jnp.linalg.cholesky(matrix + shift * jnp.eye(len(vector), dtype=matrix.dtype))
        return jnp.maximum(10 * shift, 1e-3), cho_solve((factor, True), vector)

    unsolved = jnp.zeros((), matrix.dtype), jnp.full_like(vector, jnp.nan)
    return scale * lax.while_loop(lambda s: jnp.isnan(s[1]).any() & (s[0] < 1e6), shifted, unsolved)[1]
