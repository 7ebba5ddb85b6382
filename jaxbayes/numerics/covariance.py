"""Batches of small covariance matrices, which may be singular."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core.precision import epsilon
from jaxbayes.numerics import unrolled
from jaxbayes.numerics.linear import UNROLLED_SIZE, diagonal, solve_positive


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    """A matrix product that fuses with its neighbours, which suits many tiny matrices."""
    terms = [left[..., :, k, None] * right[..., None, k, :] for k in range(left.shape[-1])]
    return sum(terms[1:], terms[0])


def sandwich(bread: jax.Array, filling: jax.Array) -> jax.Array:
    """The covariance of bread · x, where x has covariance `filling`."""
    return symmetric(product(product(bread, filling), bread.mT))


def symmetric(matrix: jax.Array) -> jax.Array:
    """The symmetric part."""
    return (matrix + matrix.mT) / 2


def outer(vector: jax.Array) -> jax.Array:
    """v vᵀ."""
    return vector[..., :, None] * vector[..., None, :]


def identity_like(matrix: jax.Array) -> jax.Array:
    """One identity matrix of the same size and dtype."""
    return jnp.eye(matrix.shape[-1], dtype=matrix.dtype)


def diagonal_matrix(vector: jax.Array) -> jax.Array:
    """The matrices with these diagonals."""
    return vector[..., None] * identity_like(vector)


def from_triangle(entries: jax.Array, size: int) -> jax.Array:
    """The symmetric matrix with this lower triangle."""
    position = np.zeros((size, size), int)
    position[np.tril_indices(size)] = np.arange(size * (size + 1) // 2)
    return entries[..., np.maximum(position, position.T)]


def triangle(matrix: jax.Array) -> jax.Array:
    """The inverse of `from_triangle`."""
    return matrix[(..., *np.tril_indices(matrix.shape[-1]))]


def nonsingular(matrix: jax.Array) -> jax.Array:
    """A semidefinite matrix made definite, by more variance in each component that others determine.

    Such a component carries no information of its own, so conditioning gives the same answer.
    """
    variances = jax.lax.stop_gradient(diagonal(matrix))
    extra = jnp.where(independent(matrix), 0, jnp.where(variances > 0, variances, 1))
    return matrix + diagonal_matrix(extra)


def inverse(matrix: jax.Array) -> jax.Array:
    """The inverse of positive definite matrices."""
    return solve_positive(matrix, identity_like(matrix))[0]


def independent(matrix: jax.Array) -> jax.Array:
    """Which components are not linear in the earlier ones."""
    matrix, size = jax.lax.stop_gradient(matrix), matrix.shape[-1]
    floors = epsilon(matrix) ** 0.8 * diagonal(matrix)
    if size <= UNROLLED_SIZE:
        rows = unrolled.entries(matrix)
        unrolled.eliminate(rows, lambda k, pivot: jnp.where(pivot > floors[..., k], 1 / pivot, 0))
        return jnp.stack([rows[k][k] for k in range(size)], axis=-1) > floors

    def eliminate(rest: jax.Array, k: jax.Array) -> tuple[jax.Array, jax.Array]:
        pivot = rest[..., k, k]
        usable = pivot > floors[..., k]
        return rest - outer(rest[..., k]) * jnp.where(usable, 1 / pivot, 0)[..., None, None], usable

    return jnp.moveaxis(jax.lax.scan(eliminate, matrix, jnp.arange(size))[1], 0, -1)


def positive_part(matrix: jax.Array, scale: jax.Array) -> jax.Array:
    """One symmetric matrix without its negative directions, measured against the covariance `scale`.

    Unlike clipping the matrix's own eigenvalues, this does not depend on the components' units.
    """
    root = jnp.linalg.cholesky(nonsingular(scale))
    return sandwich(root, _clip_eigenvalues(sandwich(jnp.linalg.inv(root), matrix)))


def relative_eigenvalues(matrix: jax.Array, scale: jax.Array) -> jax.Array:
    """The eigenvalues of scale⁻¹ matrix, in ascending order. They have no gradient."""
    matrix, scale = jax.lax.stop_gradient((matrix, scale))
    return jnp.linalg.eigvalsh(sandwich(jnp.linalg.inv(jnp.linalg.cholesky(nonsingular(scale))), matrix))


@jax.custom_jvp
def _clip_eigenvalues(matrix: jax.Array) -> jax.Array:
    values, vectors = jnp.linalg.eigh(matrix)
    return sandwich(vectors, diagonal_matrix(jnp.maximum(values, 0)))


@_clip_eigenvalues.defjvp
def _clipped_tangent(primals: tuple[jax.Array], tangents: tuple[Any]) -> tuple[jax.Array, jax.Array]:
    # Divided differences stay finite at repeated eigenvalues, where eigh's own rule does not.
    values, vectors = jnp.linalg.eigh(primals[0])
    kept, positive = jnp.maximum(values, 0), values > 0
    same_side = positive == positive[:, None]
    gaps = jnp.where(same_side, 1, values - values[:, None])
    slopes = jnp.where(same_side, positive, (kept - kept[:, None]) / gaps)
    return _clip_eigenvalues(*primals), sandwich(vectors, slopes * sandwich(vectors.T, tangents[0]))
