"""The Schur complement as a dense matrix, with its Cholesky factor."""

import functools
from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.inference.mixed.elimination import Blocks, Effects, Expansion, level_blocks
from jaxbayes.numerics.linear import diagonal, inverse_root, matmul, matvec
from jaxbayes.numerics.sparse import Sparse, segment_sum

_ROOT_COLUMNS = 64


class Exact:
    """BᵀB comes from a matrix product or from pairs of entries, whichever the pattern says is quicker."""

    def __init__(self, blocks: Blocks, *_: Any) -> None:
        self.pattern = pattern = blocks.pattern
        size, self.values, self.blocks = pattern.size, blocks.coupling, blocks
        rows, columns = pattern.own_entries
        matrix = segment_sum(blocks.own, rows.astype(np.int64) * size + columns, size * size).reshape(
            size, size
        )
        if pattern.method == "dense":
            self.coupling: Any = xp.append(self.values.ravel(), xp.zeros_like(self.values, shape=1))[
                pattern.dense_entries
            ]
            self.transposed: Any = self.coupling.T
            matrix = matrix - matmul(self.transposed, self.coupling)
        else:
            self.coupling, self.transposed = (x.matrix(self.values.ravel()) for x in pattern.strips)
            matrix = matrix - self._summed_over_pairs()
        self.inverse_root = inverse_root(matrix)
        self.log_determinant = -2 * xp.log(diagonal(self.inverse_root)).sum()

    def up(self, rest: jax.Array) -> jax.Array:
        return _times(self.coupling, rest)

    def down(self, first: jax.Array) -> jax.Array:
        return _times(self.transposed, first)

    def solve(self, right: jax.Array, *, roughly: bool = False) -> jax.Array:
        return matmul(self.inverse_root.T, matmul(self.inverse_root, right))

    def variances(self) -> Effects:
        pattern, inverse = self.pattern, matmul(self.inverse_root.T, self.inverse_root)
        if pattern.method == "dense":
            pushed = matmul(self.coupling, self.inverse_root.T).reshape(*pattern.shapes[0], pattern.size)
            return [
                self.blocks.first_variances(matvec(pushed[:, None], pushed)),
                *level_blocks(pattern, inverse),
            ]
        (levels, columns), pairs = pattern.entries, pattern.pairs
        partners = segment_sum(
            inverse.ravel()[pairs.place][:, None] * self._seconds, pairs.first, len(levels)
        )
        partners = partners + diagonal(inverse)[columns][:, None] * self.values / 2
        half = segment_sum(self.values[:, :, None] * partners[:, None], levels, pattern.shapes[0][0])
        return [self.blocks.first_variances(half + half.mT), *level_blocks(pattern, inverse)]

    def expansion(self) -> Expansion:
        starts = range(0, self.pattern.size, _ROOT_COLUMNS)
        parts = (self.inverse_root[start : start + _ROOT_COLUMNS].T.copy() for start in starts)
        return *self.blocks.if_independent([0 * x for x in self.blocks.diagonal], with_cells=True), (
            (x, x) for x in parts
        )

    @functools.cached_property
    def _seconds(self) -> jax.Array:
        return xp.take(self.values, self.pattern.pairs.second, 0)

    def _summed_over_pairs(self) -> jax.Array:
        size, pairs = self.pattern.size, self.pattern.pairs
        products = xp.einsum("et,et->e", xp.take(self.values, pairs.first, 0), self._seconds)
        half = segment_sum(products, pairs.place, size * size).reshape(size, size)
        return (
            half + half.T + xp.diag(segment_sum((self.values**2).sum(axis=1), self.pattern.entries[1], size))
        )


def _times(matrix: Any, right: jax.Array) -> jax.Array:
    return matrix @ right if isinstance(matrix, Sparse) else matmul(matrix, right)
