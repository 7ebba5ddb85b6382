"""The Schur complement of factors that are each nested in the next, at a cost linear in their levels.

Eliminating a level then changes only its ancestors' entries, so the Cholesky factor has the pattern of H.
"""

import functools
import itertools
from typing import Any

import jax

from jaxbayes.core import xp
from jaxbayes.inference.mixed.elimination import Blocks, Effects, InverseParts, Neighbours, by_factor, stacked
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.linear import diagonal, inverse_root
from jaxbayes.numerics.sparse import segment_sum


class Chain:
    """A `Complement`. The cells of factors j < k have an entry for each level of j."""

    def __init__(self, blocks: Blocks, *_: Any) -> None:
        self.pattern, self.count = blocks.pattern, len(blocks.pattern.shapes)
        self.whitenings, self.cells = [blocks.whitening], dict(blocks.cells)
        own = dict(enumerate(blocks.diagonal, 1))
        for j in range(self.count):
            if j:
                self.whitenings.append(inverse_root(own[j]))
                for k in self._above(j):
                    self.cells[j, k] = cov.product(self.whitenings[j], self.cells[j, k])
            for k in self._above(j):
                own[k] = own[k] - self._raised(j, k, self.cells[j, k])
            for k, other in itertools.combinations(self._above(j), 2):
                self.cells[k, other] = self.cells[k, other] - self._raised(j, k, self.cells[j, other])
        self.log_determinant = -2 * sum(xp.log(diagonal(x)).sum() for x in self.whitenings[1:])

    def up(self, rest: jax.Array) -> jax.Array:
        zeros = xp.zeros_like(rest, shape=(*self.pattern.shapes[0], rest.shape[-1]))
        parts = dict(enumerate(by_factor(self.pattern, rest), 1))
        return (zeros + self._lowered(0, parts)).reshape(-1, rest.shape[-1])

    def down(self, first: jax.Array) -> jax.Array:
        levels = first.reshape(*self.pattern.shapes[0], first.shape[-1])
        return stacked([self._raised(0, k, levels) for k in self._above(0)], first)

    def solve(self, right: jax.Array, *, roughly: bool = False) -> jax.Array:
        parts = dict(enumerate(by_factor(self.pattern, right), 1))
        for j in self._above(0):
            parts[j] = cov.product(self.whitenings[j], parts[j])
            parts |= {k: parts[k] - self._raised(j, k, parts[j]) for k in self._above(j)}
        for j in reversed(self._above(0)):
            parts[j] = cov.product(self.whitenings[j].mT, parts[j] - self._lowered(j, parts))
        return stacked(list(parts.values()), right)

    def variances(self) -> Effects:
        return [self._inverse[j, j] for j in range(self.count)]

    def neighbours(self) -> Neighbours:
        return self.variances(), {key: self._inverse[key] for key in self.cells}

    def inverse_parts(self) -> InverseParts:
        return *self.neighbours(), iter(())

    @functools.cached_property
    def _inverse(self) -> dict[tuple[int, int], jax.Array]:
        """The entries of H⁻¹ in the pattern of H, from the top down, by Takahashi's recurrence."""
        found: dict[tuple[int, int], jax.Array] = {}
        for j, whitening in reversed(list(enumerate(self.whitenings))):
            for k in self._above(j):
                terms = (
                    cov.product(self.cells[j, x], self._of_ancestors(found, j, x, k)) for x in self._above(j)
                )
                found[j, k] = -cov.product(whitening.mT, sum(terms, xp.zeros_like(self.cells[j, k])))
            pulled = sum(cov.product(self.cells[j, k], found[j, k].mT) for k in self._above(j))
            found[j, j] = cov.symmetric(cov.product(whitening.mT, whitening - pulled))
        return found

    def _of_ancestors(self, found: dict[tuple[int, int], jax.Array], j: int, k: int, other: int) -> jax.Array:
        """For each level of j, the entry between its ancestors in two factors."""
        entries = found[k, other] if k <= other else found[other, k].mT
        return entries[self.pattern.cells[j, min(k, other)].second]

    def _above(self, j: int) -> range:
        return range(j + 1, self.count)

    def _raised(self, j: int, k: int, values: jax.Array) -> jax.Array:
        """The transposed cells times values on j's levels, summed for each of k's."""
        ancestors = self.pattern.cells[j, k].second
        return segment_sum(cov.product(self.cells[j, k].mT, values), ancestors, self.pattern.shapes[k][0])

    def _lowered(self, j: int, parts: dict[int, jax.Array]) -> Any:
        """The cells times values on the ancestors' levels."""
        return sum(
            cov.product(self.cells[j, k], parts[k][self.pattern.cells[j, k].second]) for k in self._above(j)
        )
