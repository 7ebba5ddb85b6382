"""The precision H = I + ΛᵀZᵀWZΛ of the spherical effects b = Λ⁻¹u, with the first factor eliminated.

Where the first factor's blocks of H are L Lᵀ, B is L⁻¹ times its coupling to the rest, and S = C - BᵀB is
their Schur complement. A vector of effects is a list with an array of shape (levels, terms, columns)
for each factor.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.inference.mixed.pattern import Pattern
from jaxbayes.inference.mixed.statistics import Statistics
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.linear import diagonal, inverse_root
from jaxbayes.numerics.sparse import segment_sum

type Effects = list[jax.Array]
type Neighbours = tuple[Effects, dict[tuple[int, int], jax.Array]]
type InverseParts = tuple[Effects, dict[tuple[int, int], jax.Array], Iterator[tuple[Any, Any]]]
"""Blocks of H⁻¹ for each level and each cell. Then pairs of matrices, whose x yᵀ add the rest of S⁻¹."""


class Blocks(NamedTuple):
    """The entries of B and C."""

    pattern: Pattern
    diagonal: Effects
    """C's block for each level of each factor after the first."""
    cells: dict[tuple[int, int], jax.Array]
    whitening: jax.Array
    """L⁻¹."""

    def reduced(self, right: Effects, complement: Complement) -> jax.Array:
        """A right-hand side for S, from one for H."""
        first = cov.product(self.whitening, right[0]).reshape(-1, right[0].shape[-1])
        return stacked(right[1:], first) - complement.down(first)

    def first_variances(self, pushed: jax.Array) -> jax.Array:
        """The first factor's blocks of H⁻¹, from those of B S⁻¹ Bᵀ."""
        return cov.sandwich(self.whitening.mT, cov.identity_like(pushed) + pushed)

    @property
    def coupling(self) -> jax.Array:
        """B's values at each of the pattern's `entries`, with one for each term of the first factor."""
        terms = self.pattern.shapes[0][1]
        parts = [x.mT.reshape(-1, terms) for (j, _), x in self.cells.items() if not j]
        return parts[0] if len(parts) == 1 else xp.concatenate(parts)

    @property
    def own(self) -> jax.Array:
        """C's value at each of the pattern's `own_entries`."""
        shared = [x.ravel() for (j, _), x in self.cells.items() if j]
        return xp.concatenate([*(x.ravel() for x in self.diagonal), *shared, *shared])

    def if_independent(self, inverses: Effects, *, with_cells: bool = False) -> Neighbours:
        """The blocks of H⁻¹ for each level, and perhaps each cell, if S⁻¹ had only these diagonal blocks."""
        pushed = xp.zeros_like(self.whitening)
        shared = {key: 0 * x for key, x in self.cells.items() if key[0]}
        for k, inverse in enumerate(inverses, 1):
            cells = self.pattern.cells[0, k]
            moved = cov.product(self.cells[0, k], inverse[cells.second])
            pushed = pushed + segment_sum(cov.product(moved, self.cells[0, k].mT), cells.first, len(pushed))
            if with_cells:
                shared[0, k] = -cov.product(self.whitening.mT[cells.first], moved)
        return [self.first_variances(pushed), *inverses], shared


class Complement(Protocol):
    """A solver for S."""

    @property
    def log_determinant(self) -> Any:
        """log det S."""

    def up(self, rest: jax.Array) -> jax.Array:
        """B x."""

    def down(self, first: jax.Array) -> jax.Array:
        """Bᵀ x."""

    def solve(self, right: jax.Array, *, roughly: bool = False) -> jax.Array:
        """S⁻¹ x."""

    def variances(self) -> Effects:
        """The diagonal blocks of H⁻¹."""

    def neighbours(self) -> Neighbours:
        """The blocks of H⁻¹ for each level and for each cell."""

    def inverse_parts(self) -> InverseParts:
        """The blocks of H⁻¹, in two parts."""


type Solver = Callable[[Blocks, Effects], Complement]
"""From the blocks and each factor's Λ."""


class Precision:
    """H at one value of the covariances."""

    def __init__(self, pattern: Pattern, statistics: Statistics, roots: Effects, solver: Solver) -> None:
        self.pattern, self.roots = pattern, roots
        own = [
            cov.identity_like(x) + cov.product(x.T, cov.product(block, x))
            for x, block in zip(roots, statistics.blocks, strict=True)
        ]
        self.whitening = inverse_root(own[0])
        cells = {}
        for (j, k), values in statistics.cells.items():
            left = roots[j].T if j else cov.product(self.whitening, roots[0].T)[pattern.cells[j, k].first]
            cells[j, k] = cov.product(left, cov.product(values, roots[k]))
        self._log_first = -2 * xp.log(diagonal(self.whitening)).sum()
        self.blocks = Blocks(pattern, own[1:], cells, self.whitening)
        self.complement = solver(self.blocks, roots)

    @property
    def log_determinant(self) -> jax.Array:
        """log det H."""
        return self._log_first + self.complement.log_determinant

    def solve(self, right: Effects, *, roughly: bool = False) -> Effects:
        """H⁻¹ x."""
        rest = self.complement.solve(self.blocks.reduced(right, self.complement), roughly=roughly)
        return self.expanded(rest, cov.product(self.whitening, right[0]))

    def expanded(self, rest: jax.Array, first: Any = 0) -> Effects:
        """All the effects, by back substitution."""
        pushed = self.complement.up(rest).reshape(*self.pattern.shapes[0], rest.shape[-1])
        return [cov.product(self.whitening.mT, first - pushed), *by_factor(self.pattern, rest)]


class NoEffects:
    """The `Precision`, and its complement, where drift is the only random term."""

    log_determinant = 0.0
    complement = property(lambda self: self)

    def solve(self, right: Effects, *, roughly: bool = False) -> Effects:
        return []

    def variances(self) -> Effects:
        return []

    def neighbours(self) -> Neighbours:
        return [], {}

    def inverse_parts(self) -> InverseParts:
        return [], {}, iter(())


def by_factor(pattern: Pattern, rest: Any) -> Effects:
    """The remaining effects, factor by factor."""
    spans = zip(pattern.starts, pattern.starts[1:], pattern.shapes[1:], strict=False)
    return [rest[start:end].reshape(*shape, rest.shape[-1]) for start, end, shape in spans]


def stacked(parts: Effects, like: jax.Array) -> jax.Array:
    """The inverse of `by_factor`, with as many columns as `like`."""
    return xp.concatenate([like[:0], *(x.reshape(-1, like.shape[-1]) for x in parts)])


def level_blocks(pattern: Pattern, matrix: jax.Array) -> Effects:
    """The diagonal blocks of an m × m matrix."""
    places = by_factor(pattern, np.arange(pattern.size)[:, None])
    return [matrix[rows, rows.mT] for rows in places]
