"""Small matrices as lists of their entries.

XLA fuses arithmetic on entries into a few loops over the batch. It would store a whole batch of
matrices after each operation on them.
"""

from collections.abc import Callable, Sequence

import jax

Entries = list[list[jax.Array]]
Invert = Callable[[int, jax.Array], jax.Array]
"""What to take as the inverse of each pivot."""


def entries(matrix: jax.Array) -> Entries:
    """The entries of a batch of matrices, row by row."""
    return [[matrix[..., i, j] for j in range(matrix.shape[-1])] for i in range(matrix.shape[-2])]


def eliminate(rows: Entries, invert: Invert | None = None) -> list[jax.Array]:
    """Reduce a symmetric matrix, and any columns after it, to a triangle. It works in place.

    It gives the inverse of each pivot.
    """
    inverses = []
    for k, top in enumerate(rows):
        inverses.append(invert(k, top[k]) if invert else 1 / top[k])
        for i in range(k + 1, len(rows)):
            rows[i][i:] = [x - top[i] * inverses[k] * y for x, y in zip(rows[i][i:], top[i:], strict=True)]
    return inverses


def solve(
    matrix: Entries, vector: Sequence[jax.Array], invert: Invert | None = None
) -> tuple[list[jax.Array], list[jax.Array]]:
    """matrix⁻¹ vector, for a positive definite matrix, and the inverses of its pivots."""
    rows = [[*row, x] for row, x in zip(matrix, vector, strict=True)]
    solution: list[jax.Array] = []
    inverses = eliminate(rows, invert)
    for k, inverse in reversed(list(enumerate(inverses))):
        known = sum(x * y for x, y in zip(rows[k][k + 1 : -1], solution, strict=True))
        solution.insert(0, (rows[k][-1] - known) * inverse)
    return solution, inverses
