"""Which effects share rows, and the quickest way to solve for them. None of this depends on the response.

The first factor's block of the precision matrix is block diagonal, and is eliminated. B couples it to the m
remaining effects, and C is their own block.
"""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import numpy as np

from jaxbayes.inference.mixed.design import Design
from jaxbayes.inference.mixed.histories import Histories
from jaxbayes.numerics.sparse import Strips, distinct, sorting_order

SOLVERS = ("exact", "iterative")
_MOST_EFFECTS, _MOST_CELLS = 10_000, 5e7  # that an exact solver may hold
_EXACT_SECONDS, _CHEAP_SECONDS = 1.0, 2e-3


class Cells(NamedTuple):
    """The pairs of levels of two factors that have rows, in order."""

    of_row: np.ndarray
    first: np.ndarray
    second: np.ndarray

    @classmethod
    def of(cls, first: np.ndarray, second: np.ndarray) -> Cells:
        """From each row's level of the two factors."""
        of_row, rows = distinct(first.astype(np.int64) * (int(second.max()) + 1) + second)
        return cls(of_row, first[rows], second[rows])


class Pairs(NamedTuple):
    """Each unordered pair of B's entries in one level of the first factor, of which BᵀB is the sum."""

    first: np.ndarray
    second: np.ndarray
    place: np.ndarray
    """Where the pair's product goes in the flattened m × m matrix."""


@dataclasses.dataclass(frozen=True, eq=False)
class Pattern:
    """The sparsity of a design.

    An entry of B is a level of the first factor with one remaining effect. It has a value for each term.
    """

    design: Design
    asked: str | None
    """One of `SOLVERS`, or None to choose."""
    is_normal: bool = True
    """Whether the rows are normal."""

    @functools.cached_property
    def histories(self) -> Histories | None:
        """The cells of the drift, if there is one."""
        design, drift = self.design, self.design.layout.drift
        return drift and Histories.of(design.histories[0], design.histories[1], drift.shape[0])

    @functools.cached_property
    def shapes(self) -> list[tuple[int, int]]:
        """Each factor's levels and terms."""
        return [factor.shape for factor in self.design.layout.factors]

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """Where each factor after the first begins among the remaining effects, and last their number."""
        return np.cumsum([0, *(levels * terms for levels, terms in self.shapes[1:])])

    @functools.cached_property
    def cells(self) -> dict[tuple[int, int], Cells]:
        """The cells of each pair of factors."""
        codes = self.design.codes
        return {(j, k): Cells.of(codes[j], codes[k]) for j, k in itertools.combinations(range(len(codes)), 2)}

    @property
    def nestings(self) -> list[tuple[int, int]]:
        """The pairs of factors whose first is nested in the second."""
        return [(j, k) for (j, k), cells in self.cells.items() if len(cells.first) == self.shapes[j][0]]

    @property
    def size(self) -> int:
        """m, the number of effects beyond the first factor's."""
        return int(self.starts[-1])

    @property
    def height(self) -> int:
        """How many effects the first factor has."""
        return self.shapes[0][0] * self.shapes[0][1] if self.shapes else 0

    @functools.cached_property
    def entries(self) -> tuple[np.ndarray, np.ndarray]:
        """The level and the column of each entry of B."""
        cells = {k: self.cells[0, k] for k in range(1, len(self.shapes))}
        levels = [
            np.broadcast_to(x.first[:, None], (len(x.first), self.shapes[k][1])) for k, x in cells.items()
        ]
        return _joined(levels), _joined([self._effects(k, x.second) for k, x in cells.items()])

    @functools.cached_property
    def own_entries(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the column of each entry of C: diagonal blocks, then cells, then their mirrors."""

        def blocks(j: int, k: int, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, ...]:
            rows, columns = self._effects(j, first), self._effects(k, second)
            return tuple(np.broadcast_arrays(rows[:, :, None], columns[:, None]))

        own = [blocks(k, k, *[np.arange(levels)] * 2) for k, (levels, _) in enumerate(self.shapes) if k]
        shared = [blocks(j, k, x.first, x.second) for (j, k), x in self.cells.items() if j]
        parts = own + shared + [part[::-1] for part in shared]
        return _joined([part[0] for part in parts]), _joined([part[1] for part in parts])

    @functools.cached_property
    def own_strips(self) -> Strips:
        """The sparse pattern of C."""
        return Strips.of(*self.own_entries, self.size).on_device()

    @property
    def coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the column of each value of B."""
        (levels, columns), terms = self.entries, self.shapes[0][1]
        return (levels[:, None] * terms + np.arange(terms, dtype=np.int32)).ravel(), np.repeat(columns, terms)

    @functools.cached_property
    def strips(self) -> tuple[Strips, Strips]:
        """The sparse patterns of B and of its transpose."""
        rows, columns = self.coordinates
        place = Strips.on_device if self.method == "iterative" else lambda strips: strips
        return place(Strips.of(rows, columns, self.height)), place(Strips.of(columns, rows, self.size))

    @functools.cached_property
    def dense_entries(self) -> np.ndarray:
        """For each place in B, which of the values it holds, or their number."""
        rows, columns = self.coordinates
        entries = np.full((self.height, self.size), len(rows))
        entries[rows, columns] = np.arange(len(rows))
        return entries

    @functools.cached_property
    def pairs(self) -> Pairs:
        """The pairs of different entries of B that share a level."""
        levels, columns = self.entries
        order = sorting_order(levels)
        later = np.cumsum(np.bincount(levels))[levels[order]] - np.arange(len(order)) - 1
        shifts = np.arange(len(order)) + 1 - np.cumsum(later) + later
        second = order[np.arange(later.sum()) + np.repeat(shifts, later)]
        rows = np.repeat(columns[order].astype(np.int64) * self.size, later)
        return Pairs(np.repeat(order, later), second, rows + columns[second])

    @functools.cached_property
    def method(self) -> str:
        """`chain` for nested factors; `dense` or `pairs` for how BᵀB is formed; or `iterative`."""
        if len(self.nestings) == len(self.cells) and not (self.size and self.asked == "iterative"):
            return "chain"
        exact = min(("dense", "pairs"), key=self._seconds.__getitem__)
        if self.asked == "exact" and self._seconds[exact] == np.inf:
            raise ValueError(
                f"the exact solver, which traced calls need, takes up to {_MOST_EFFECTS:,} effects beyond "
                f"the largest factor's and {_MOST_CELLS:.0e} pairs of them; this has {self.size:,} effects"
            )
        is_quick = self._seconds[exact] < max(_EXACT_SECONDS, 2 * self._seconds["iterative"])
        is_exact = is_quick if self.asked is None else self.asked == "exact"
        return exact if is_exact else "iterative"

    @property
    def effect_count(self) -> int:
        """The number of random effects, with one for each group of a drift."""
        return self.height + self.size + (int(self.histories.counts[0]) if self.histories else 0)

    @property
    def has_one_effect(self) -> bool:
        """Whether each row has one random effect, so that quadrature can give the exact likelihood."""
        return [terms for _, terms in self.shapes] == [1] and not self.histories

    @property
    def is_cheap(self) -> bool:
        """Whether hundreds of solutions take no time worth saving."""
        rows = 0 if self.is_normal and not self.histories else len(self.design.complete)
        solving = self._seconds[self.method] if self.shapes else 0
        return solving + 2e-8 * self.height + 2e-7 * rows < _CHEAP_SECONDS

    @functools.cached_property
    def _seconds(self) -> dict[str, float]:
        """The rough cost of one solution by each method, on two cores."""
        size, cells = float(self.size), float(self.height) * self.size
        pairs = float(np.sum(np.bincount(self.entries[0]) ** 2.0)) / 2 * self.shapes[0][1] ** 2
        inverse = 3e-11 * size**3 + 2e-8 * size**2 if size <= _MOST_EFFECTS else np.inf
        return {
            "chain": 2e-8 * len(self.cells) * self.height,
            "dense": inverse + (5e-11 * size + 5e-9) * cells if cells <= _MOST_CELLS else np.inf,
            "pairs": inverse + 2e-8 * pairs + 5e-4 if pairs <= _MOST_CELLS else np.inf,
            "iterative": 5e-7 * len(self.entries[0]) * self.shapes[0][1] + 0.05,
        }

    def _effects(self, factor: int, levels: np.ndarray) -> np.ndarray:
        terms = self.shapes[factor][1]
        return (levels[:, None] * terms + np.arange(terms) + self.starts[factor - 1]).astype(np.int32)


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    if len(parts) == 1:
        return parts[0].ravel()
    return np.concatenate([np.zeros(0, np.int32), *(part.ravel() for part in parts)])
