"""The Schur complement as a dense matrix, with its Cholesky factor."""

import functools
from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.inference.mixed.elimination import (
    Blocks,
    Effects,
    InverseParts,
    Neighbours,
    by_factor,
    level_blocks,
)
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.linear import diagonal, inverse_root, matmul, matvec
from jaxbayes.numerics.sparse import Sparse, segment_sum

_ROOT_COLUMNS = 64


class Exact:
    """A `Complement`. BᵀB comes from a matrix product or from pairs of entries, whichever is quicker."""

    def __init__(self, blocks: Blocks, *_: Any) -> None:
        self.pattern = pattern = blocks.pattern
        size, self.values, self.blocks = pattern.size, blocks.coupling, blocks
        rows, columns = pattern.own_entries
        places = rows.astype(np.int64) * size + columns
        matrix = segment_sum(blocks.own, places, size * size).reshape(size, size)
        if pattern.method == "dense":
            padded = xp.append(self.values.ravel(), xp.zeros_like(self.values, shape=1))
            self.coupling: Any = padded[pattern.dense_entries]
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
        return self._variances

    def neighbours(self) -> Neighbours:
        pattern, inverse, start = self.pattern, self._inverse, 0
        if pattern.method == "dense":
            pushed = self._half_pushed[pattern.coordinates].reshape(self.values.shape) * 2
        else:
            pairs = pattern.pairs
            firsts = inverse.ravel()[pairs.place][:, None] * xp.take(self.values, pairs.first, 0)
            own = diagonal(inverse)[pattern.entries[1]][:, None] * self.values / 2
            pushed = self._half_pushed + own + segment_sum(firsts, pairs.second, len(self.values))
        places, shared = [None, *by_factor(pattern, np.arange(pattern.size)[:, None])], {}
        for (j, k), cells in pattern.cells.items():
            if j:
                shared[j, k] = inverse[places[j][cells.first], places[k][cells.second].mT]  # type: ignore[index]
                continue
            end = start + len(cells.first) * pattern.shapes[k][1]
            block = pushed[start:end].reshape(len(cells.first), pattern.shapes[k][1], -1).mT
            shared[j, k], start = -cov.product(self.blocks.whitening.mT[cells.first], block), end
        return self.variances(), shared

    def inverse_parts(self) -> InverseParts:
        starts = range(0, self.pattern.size, _ROOT_COLUMNS)
        parts = (self.inverse_root[start : start + _ROOT_COLUMNS].T.copy() for start in starts)
        own, shared = self.blocks.if_independent([0 * x for x in self.blocks.diagonal], with_cells=True)
        return own, shared, ((x, x) for x in parts)

    @functools.cached_property
    def _inverse(self) -> jax.Array:
        return matmul(self.inverse_root.T, self.inverse_root)

    @functools.cached_property
    def _half_pushed(self) -> jax.Array:
        """B S⁻¹ / 2. By pairs it is a triangular half: each entry has its later partners and half itself."""
        if self.pattern.method == "dense":
            return matmul(self.coupling, self._inverse / 2)
        pairs, own = self.pattern.pairs, diagonal(self._inverse)[self.pattern.entries[1]][:, None]
        later = self._inverse.ravel()[pairs.place][:, None] * self._partners
        return segment_sum(later, pairs.first, len(own)) + own * self.values / 2

    @functools.cached_property
    def _variances(self) -> Effects:
        pattern, pushed = self.pattern, self._half_pushed
        if pattern.method == "dense":
            shape = *pattern.shapes[0], pattern.size
            half = matvec(pushed.reshape(shape)[:, None], self.coupling.reshape(shape))
        else:
            products = self.values[:, :, None] * pushed[:, None]
            half = segment_sum(products, pattern.entries[0], pattern.shapes[0][0])
        return [self.blocks.first_variances(half + half.mT), *level_blocks(pattern, self._inverse)]

    @functools.cached_property
    def _partners(self) -> jax.Array:
        """The values of each pair's second entry."""
        return xp.take(self.values, self.pattern.pairs.second, 0)

    def _summed_over_pairs(self) -> jax.Array:
        size, pairs = self.pattern.size, self.pattern.pairs
        products = xp.einsum("et,et->e", xp.take(self.values, pairs.first, 0), self._partners)
        half = segment_sum(products, pairs.place, size * size).reshape(size, size)
        squares = segment_sum((self.values**2).sum(axis=1), self.pattern.entries[1], size)
        return half + half.T + xp.diag(squares)


def _times(matrix: Any, right: jax.Array) -> jax.Array:
    return matrix @ right if isinstance(matrix, Sparse) else matmul(matrix, right)
