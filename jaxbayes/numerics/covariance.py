"""Batches of small covariance matrices, which may be singular."""

import functools
import itertools
import operator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core import loops, xp
from jaxbayes.core.precision import epsilon
from jaxbayes.core.records import on_host
from jaxbayes.numerics import unrolled
from jaxbayes.numerics.elementary import ratio, safe_sqrt
from jaxbayes.numerics.linear import UNROLLED_SIZE, diagonal, matmul, solve_positive


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    """A matrix product. XLA fuses one of many tiny matrices with its neighbours."""
    if left.shape[-1] > UNROLLED_SIZE or (left.shape[-1] > 1 and on_host((left, right))):
        return matmul(left, right)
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
    return cast(jax.Array, np.eye(matrix.shape[-1], dtype=matrix.dtype))


def diagonal_matrix(vector: jax.Array) -> jax.Array:
    """The matrices with these diagonals."""
    return vector[..., None] * identity_like(vector)[(None,) * (vector.ndim - 1)]


def from_triangle(entries: jax.Array, size: int) -> jax.Array:
    """The symmetric matrix with this lower triangle."""
    position = np.zeros((size, size), int)
    position[np.tril_indices(size)] = np.arange(size * (size + 1) // 2)
    return entries[..., np.maximum(position, position.T)]


def triangle(matrix: jax.Array) -> jax.Array:
    """The inverse of `from_triangle`."""
    return matrix[(..., *np.tril_indices(matrix.shape[-1]))]


def nonsingular(matrix: jax.Array, keep: Any = False) -> jax.Array:
    """A semidefinite matrix made definite, by more variance in each component that others determine.

    Such a component carries no information of its own, so conditioning gives the same answer.
    The components to `keep` stay as they are.
    """
    variances = xp.stop_gradient(diagonal(matrix))
    extra = xp.where(independent(matrix) | keep, 0, xp.where(variances > 0, variances, 1))
    return matrix + diagonal_matrix(extra)


def inverse(matrix: jax.Array) -> jax.Array:
    """The inverse of positive definite matrices."""
    return solve_positive(matrix, identity_like(matrix))[0]


def square_root(matrix: jax.Array, tolerance: float | None = None) -> jax.Array:
    """A Cholesky factor, with a column of zeros for each component that the earlier ones determine.

    They do so if they leave less than `tolerance` of its variance, which by default is rounding.
    """
    size = matrix.shape[-1]
    floors = (tolerance or size * epsilon(matrix)) * diagonal(matrix)

    def add_column(k: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        rest, root = state
        pivot, after = rest[..., k, k], np.arange(size, dtype=np.int32) - k
        column = ratio(rest[..., k], safe_sqrt(xp.where(pivot > floors[..., k], pivot, 0))[..., None], 0)
        column = xp.where(after < 0, 0, column)
        return rest - outer(column), xp.where(after == 0, column[..., None], root)

    return loops.fori_loop(size, add_column, (matrix, xp.zeros_like(matrix)))[1]


def whitening(root: jax.Array) -> jax.Array:
    """The inverse of a Cholesky factor, with the identity's column for each one of zeros.

    As an upper triangle it needs no pivoting, so the components' units do not matter.
    """
    filled = xp.where(diagonal(root)[..., None, :] == 0, identity_like(root), root)
    return xp.inv(filled.mT).mT


def independent(matrix: jax.Array) -> jax.Array:
    """Which components are not linear in the earlier ones."""
    matrix, size, tolerance = xp.stop_gradient(matrix), matrix.shape[-1], epsilon(matrix) ** 0.8
    if size > UNROLLED_SIZE:
        return diagonal(square_root(matrix, tolerance)) > 0
    rows, floors = unrolled.entries(matrix), tolerance * diagonal(matrix)
    unrolled.eliminate(rows, lambda k, pivot: xp.where(pivot > floors[..., k], 1 / pivot, 0))
    return xp.stack([rows[k][k] for k in range(size)], axis=-1) > floors


def is_no_covariance(matrix: jax.Array, slack: float) -> jax.Array:
    """Whether a matrix is asymmetric or indefinite, beyond `slack` in its correlations. NaN passes."""
    rows, tiny = unrolled.entries(matrix), np.finfo(matrix.dtype).tiny
    faults = [
        (rows[i][j] - rows[j][i]) ** 2 > slack**2 * rows[i][i] * rows[j][j]
        for i, j in itertools.combinations(range(len(rows)), 2)
    ]
    for k, row in enumerate(rows):
        row[k] = row[k] * (1 + slack) + 4 * tiny
    unrolled.eliminate(rows)
    return functools.reduce(operator.or_, faults + [row[k] < 0 for k, row in enumerate(rows)])


def positive_part(matrix: jax.Array, scale: jax.Array) -> jax.Array:
    """One symmetric matrix without its negative directions, measured against the covariance `scale`.

    Unlike clipping the matrix's own eigenvalues, this does not depend on the components' units.
    """
    root = square_root(nonsingular(scale))
    clip = xp.either(_clip_eigenvalues.fun, _clip_eigenvalues)
    return sandwich(root, clip(sandwich(whitening(root), matrix)))


def relative_eigenvalues(matrix: jax.Array, scale: jax.Array) -> jax.Array:
    """The eigenvalues of scale⁻¹ matrix, in ascending order. They have no gradient."""
    matrix, scale = xp.stop_gradient((matrix, scale))
    return eigh(sandwich(whitening(square_root(nonsingular(scale))), matrix))[0]


def _eigh_on_host(matrix: Any) -> tuple[Any, Any]:
    """NumPy raises where JAX gives NaN."""
    values, vectors = (
        np.linalg.eigh(matrix) if np.isfinite(matrix).all() else (matrix[0] * np.nan, matrix * np.nan)
    )
    return values, vectors


eigh = xp.either(_eigh_on_host, jnp.linalg.eigh)
"""The eigenvalues and eigenvectors of one symmetric matrix."""


@jax.custom_jvp
def _clip_eigenvalues(matrix: jax.Array) -> jax.Array:
    values, vectors = eigh(matrix)
    return sandwich(vectors, diagonal_matrix(xp.maximum(values, 0)))


@_clip_eigenvalues.defjvp
def _clipped_tangent(primals: tuple[jax.Array], tangents: tuple[Any]) -> tuple[jax.Array, jax.Array]:
    # Divided differences stay finite at repeated eigenvalues, where eigh's own rule does not.
    values, vectors = jnp.linalg.eigh(primals[0])
    kept, positive = jnp.maximum(values, 0), values > 0
    # This rule can run outside the public boundary, where a caller may forbid rank promotion.
    same_side = positive[None] == positive[:, None]
    gaps = jnp.where(same_side, 1, values[None] - values[:, None])
    slopes = jnp.where(same_side, positive[None], (kept[None] - kept[:, None]) / gaps)
    return _clip_eigenvalues(*primals), sandwich(vectors, slopes * sandwich(vectors.T, tangents[0]))
