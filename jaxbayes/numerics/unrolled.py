"""Small matrices as lists of their entries.

XLA fuses arithmetic on entries into a few loops over the batch. It would store a whole batch of
matrices after each operation on them.
"""

import functools
import itertools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp

Entries = list[list[jax.Array]]


def entries(matrix: jax.Array) -> Entries:
    """The entries of a batch of matrices, row by row."""
    return [[matrix[..., i, j] for j in range(matrix.shape[-1])] for i in range(matrix.shape[-2])]


def eliminate(rows: Entries, floors: Sequence[jax.Array] | None = None) -> list[jax.Array]:
    """Reduce a symmetric matrix, and any columns after it, to a triangle. Gives 1 / each pivot.

    It works in place. A pivot at or below its floor is skipped.
    """
    inverses = []
    for k, top in enumerate(rows):
        inverses.append(1 / top[k] if floors is None else jnp.where(top[k] > floors[k], 1 / top[k], 0))
        for i in range(k + 1, len(rows)):
            rows[i][i:] = [x - top[i] * inverses[k] * y for x, y in zip(rows[i][i:], top[i:], strict=True)]
    return inverses


def solve(matrix: Entries, vector: Sequence[jax.Array]) -> list[jax.Array]:
    """matrix⁻¹ vector, for a positive definite matrix."""
    rows = [[*row, x] for row, x in zip(matrix, vector, strict=True)]
    solution: list[jax.Array] = []
    for k, inverse in reversed(list(enumerate(eliminate(rows)))):
        known = sum(x * y for x, y in zip(rows[k][k + 1 : -1], solution, strict=True))
        solution.insert(0, (rows[k][-1] - known) * inverse)
    return solution


def is_no_covariance(matrix: jax.Array, slack: float) -> jax.Array:
    """Whether a matrix is lopsided or indefinite, beyond `slack` in its correlations. NaN passes.

    It serves NumPy arrays too.
    """
    rows, tiny = entries(matrix), jnp.finfo(matrix.dtype).tiny
    faults = [
        (rows[i][j] - rows[j][i]) ** 2 > slack**2 * rows[i][i] * rows[j][j]
        for i, j in itertools.combinations(range(len(rows)), 2)
    ]
    for k, row in enumerate(rows):
        row[k] = row[k] * (1 + slack) + 4 * tiny
    eliminate(rows)
    return functools.reduce(operator.or_, faults + [row[k] < 0 for k, row in enumerate(rows)])
