"""A mixed model's matrices, in coordinates that are free of the covariates' units and origins."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxbayes.inference.mixed.formula import Block, Formula, Variable
from jaxbayes.inference.mixed.matrices import INTERCEPT, Labels, Matrix, Predictors, model_matrix
from jaxbayes.numerics.sparse import distinct

MAX_PARAMETERS = 40
_COLLINEAR = 1e-10
"""The share of a column's length that the earlier ones must leave."""
_ESTIMABLE = 1e-6
"""How far a row may be from what a dropped column was in the fit, over that column's root mean square."""
_QR_ROWS = 2**13


class Basis(NamedTuple):
    """Some columns of a model matrix, with the `transform` that makes them orthogonal, of mean square 1."""

    names: tuple[str, ...]
    transform: np.ndarray

    def working(self, matrix: Matrix) -> np.ndarray:
        """The transformed columns, with the rows on the last axis."""
        columns = [matrix.columns[matrix.names.index(name)] for name in self.names]
        if self.names == (INTERCEPT,):  # a broadcast constant takes no memory
            return np.broadcast_to(self.transform, (1, len(columns[0])))
        result = np.empty((len(columns), len(matrix.columns[0]) if matrix.columns else 0))
        for start in range(0, result.shape[1], _QR_ROWS):
            rows = slice(start, start + _QR_ROWS)
            result[:, rows] = self.transform.T @ np.array([column[rows] for column in columns], float)
        return result


class Factor(NamedTuple):
    """What is known of a grouping factor, without its rows."""

    name: str
    blocks: tuple[Block, ...]
    levels: tuple[Sequence[str], ...]
    """For each of its columns, each level's label."""
    basis: Basis
    sizes: tuple[int, ...]
    """How many of the basis' columns each block has."""

    @property
    def labels(self) -> list[str]:
        """Each level's label, such as `3:north`."""
        return list(map(":".join, zip(*self.levels, strict=True)))

    @property
    def shape(self) -> tuple[int, int]:
        """Levels and terms."""
        return len(self.levels[0]), sum(self.sizes)


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """How a fit turns columns into its matrices."""

    formula: Formula
    categories: Mapping[str, Sequence[str]]
    """The levels of each categorical variable."""
    fixed: Basis
    factors: tuple[Factor, ...]
    """The one with the most effects comes first."""
    dropped: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """The columns of categorical terms that the others determine, in terms of the working ones."""
    drift: Factor | None = None
    """The grouping of the ar1() term, if there is one."""

    @property
    def random(self) -> tuple[Factor, ...]:
        """The factors, and then the drift."""
        return (*self.factors, self.drift) if self.drift else self.factors


@dataclasses.dataclass(frozen=True, eq=False)
class Design:
    """The working matrices of some rows, which lie on the last axis."""

    layout: Layout
    fixed: np.ndarray
    slopes: tuple[np.ndarray, ...]
    codes: tuple[np.ndarray, ...]
    """Each row's level of each factor, or -1 for one that the fit never saw."""
    offset: np.ndarray | float
    complete: np.ndarray
    """Which rows have all their covariates, and are estimable. The others' matrices hold zeros."""
    inestimable: int
    """How many rows need a coefficient that was dropped."""
    histories: tuple[np.ndarray, ...]
    """For a drift, each row's group and its period, which is NaN unless the row is complete."""

    @classmethod
    def fitted(cls, formula: Formula, columns: Predictors, present: np.ndarray) -> Design:
        """The design for fitting the rows that are `present`. Raises for collinear terms."""
        variables = {variable: columns.evaluated(variable) for variable in formula.variables}
        if formula.drift and isinstance(variables[formula.drift.period], Labels):
            raise ValueError(f"the periods of ar1() must be numbers, but {formula.drift.period} holds labels")
        present = present & _complete(variables, columns.rows)
        if not present.any():
            raise ValueError("no row carries any information to fit a model to")
        for variable, found in variables.items():
            if isinstance(found, Labels) and len(found.levels) < 2:
                raise ValueError(f"{variable} has only the level {found.levels[0]!r}; leave it out")
        variables = {x: _data_first(found, present) for x, found in variables.items()}
        fixed, dropped = _basis(model_matrix(formula.fixed, variables, columns.rows), present)

        by_columns: dict[frozenset[str], list[Block]] = {}
        for block in formula.blocks:
            by_columns.setdefault(frozenset(block.factor), []).append(block)
        found_factors = [_factor(blocks, columns, variables, present) for blocks in by_columns.values()]
        found_factors.sort(key=lambda x: -np.prod(x[0].shape))
        factors, codes, drift = tuple(x for x, _ in found_factors), [x for _, x in found_factors], None
        if formula.drift:
            drift, groups = _factor([formula.drift.block], columns, variables, present)
            codes.append(groups)
        if sum(size * (size + 1) // 2 for factor in factors for size in factor.sizes) > MAX_PARAMETERS:
            raise ValueError(
                f"a formula may have {MAX_PARAMETERS} variances and covariances; use || for slopes"
            )
        categories = {str(x): found.levels for x, found in variables.items() if isinstance(found, Labels)}
        return cls._of(Layout(formula, categories, fixed, factors, dropped, drift), columns, variables, codes)

    @classmethod
    def new(cls, layout: Layout, columns: Predictors) -> Design:
        """The design of other rows, in a fit's layout."""
        variables = {x: _as_fitted(x, columns.evaluated(x), layout) for x in layout.formula.variables}
        return cls._of(layout, columns, variables, [_known_codes(x, columns) for x in layout.random])

    @classmethod
    def _of(
        cls,
        layout: Layout,
        columns: Predictors,
        variables: Mapping[Variable, np.ndarray | Labels],
        codes: Sequence[np.ndarray],
    ) -> Design:
        complete, rows = _complete(variables, columns.rows), columns.rows
        matrix, given = model_matrix(layout.formula.fixed, variables, rows), complete.sum()
        fixed = layout.fixed.working(matrix).reshape(-1, rows)
        for name, shares in layout.dropped.items():
            if name not in matrix.names:
                raise ValueError(f"the fit's formula has no column {name!r} to drop")
            gap = matrix.columns[matrix.names.index(name)] - shares @ fixed
            complete &= abs(gap) <= _ESTIMABLE * np.linalg.norm(shares)
        slopes = [x.basis.working(_slope_matrix(x.blocks, variables, rows)) for x in layout.factors]
        if not complete.all():
            fixed, *slopes = (np.where(complete, matrix, 0) for matrix in (fixed, *slopes))
        drift = layout.formula.drift
        return cls(
            layout,
            fixed,
            tuple(slopes),
            tuple(codes[: len(slopes)]),
            np.nan_to_num(columns.offset(layout.formula)),
            complete,
            int(given - complete.sum()),
            (codes[-1], np.where(complete, np.asarray(variables[drift.period]), np.nan)) if drift else (),
        )


def _data_first(found: np.ndarray | Labels, present: np.ndarray) -> np.ndarray | Labels:
    """The levels with data come first, so that one of them is the reference."""
    if not isinstance(found, Labels):
        return found
    counts = np.bincount(found.codes[present], minlength=len(found.levels))
    levels = [found.levels[place] for place in np.argsort(counts == 0, stable=True).tolist()]
    return Labels(found.among(levels), levels)


def _complete(variables: Mapping[Variable, np.ndarray | Labels], rows: int) -> np.ndarray:
    complete = np.ones(rows, bool)
    for found in variables.values():
        complete &= isinstance(found, Labels) or ~np.isnan(found)
    return complete


def _basis(matrix: Matrix, present: np.ndarray) -> tuple[Basis, dict[str, np.ndarray]]:
    """The independent columns by QR, and the dropped ones. Raises if a whole term would be dropped."""
    triangle = np.zeros((0, len(matrix.names)))
    for start in range(0, len(present) if matrix.names else 0, _QR_ROWS):
        rows = slice(start, start + _QR_ROWS)
        block = np.array([column[rows] for column in matrix.columns], float)[:, present[rows]]
        triangle = np.linalg.qr(np.vstack([triangle, block.T]), "r")
    kept: list[int] = []
    directions = np.zeros((0, len(triangle)))
    for place, column in enumerate(triangle.T):
        rest = column - directions.T @ (directions @ column)
        rest -= directions.T @ (directions @ rest)
        if (length := np.linalg.norm(rest)) > _COLLINEAR * np.linalg.norm(column):
            kept, directions = [*kept, place], np.vstack([directions, rest / length])
    for term in dict.fromkeys(matrix.terms):
        if term not in [matrix.terms[place] for place in kept]:
            raise _collinear(matrix, triangle, kept, matrix.terms.index(term))
    transform = np.linalg.inv(np.triu(directions @ triangle[:, kept])) * np.sqrt(present.sum())
    shares = (directions @ triangle).T / np.sqrt(present.sum())
    dropped = {name: shares[place] for place, name in enumerate(matrix.names) if place not in kept}
    return Basis(tuple(matrix.names[place] for place in kept), transform), dropped


def _collinear(matrix: Matrix, triangle: np.ndarray, kept: list[int], place: int) -> ValueError:
    lengths = np.linalg.norm(triangle[:, kept], axis=0)
    shares = np.linalg.lstsq(triangle[:, kept] / lengths, triangle[:, place])[0]
    others = [matrix.names[x] for x in np.array(kept, int)[abs(shares) > 1e-7 * abs(shares).max(initial=0)]]
    cause = f"is collinear with {', '.join(others[:8])}" if others else "is zero in every row that has data"
    return ValueError(f"the term {matrix.names[place]} {cause}; leave it out")


def _slope_matrix(
    blocks: Sequence[Block], variables: Mapping[Variable, np.ndarray | Labels], rows: int
) -> Matrix:
    parts = [model_matrix(block.terms, variables, rows) for block in blocks]
    return Matrix(*(list(itertools.chain(*fields)) for fields in zip(*parts, strict=True)))


def _factor(
    blocks: list[Block],
    columns: Predictors,
    variables: Mapping[Variable, np.ndarray | Labels],
    present: np.ndarray,
) -> tuple[Factor, np.ndarray]:
    """A factor and each row's level. Each block has its own basis, so that the blocks stay independent."""
    name, parts = blocks[0].name, [columns.labels[column] for column in blocks[0].factor]
    try:
        bases = [_basis(model_matrix(block.terms, variables, columns.rows), present)[0] for block in blocks]
    except ValueError as error:
        raise ValueError(f"among the effects of {name}, {error}") from None
    names, sizes = sum((basis.names for basis in bases), ()), tuple(len(basis.names) for basis in bases)
    if repeated := [x for x in names if names.count(x) > 1]:
        raise ValueError(
            f"the formula gives {name} the effect {repeated[0]} twice; "
            f"for a slope alone, write (0 + x | {name})"
        )
    transform = np.zeros((len(names), len(names)))
    for basis, end in zip(bases, np.cumsum(sizes), strict=True):
        transform[end - len(basis.names) : end, end - len(basis.names) : end] = basis.transform
    codes, rows = _combinations([part.codes for part in parts]) if len(parts) > 1 else (parts[0].codes, None)
    levels = tuple(x.levels if rows is None else [x.levels[code] for code in x.codes[rows]] for x in parts)
    return Factor(name, tuple(blocks), levels, Basis(names, transform), sizes), codes


def _combinations(columns: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each row's place among the sorted combinations of codes, and a row that has each."""
    codes = np.zeros_like(columns[0])
    for column in columns:  # an unseen label has the code -1
        codes, rows = distinct(codes.astype(np.int64) * (int(column.max()) + 2) + column + 1)
    return codes, rows


def _known_codes(factor: Factor, columns: Predictors) -> np.ndarray:
    count, both = factor.shape[0], []
    for column, labels in zip(factor.blocks[0].factor, factor.levels, strict=True):
        known = list(dict.fromkeys(labels))
        own = Labels(np.arange(count), labels).among(known)
        both.append(np.concatenate([own, columns.labels[column].among(known)]))
    codes = _combinations(both)[0]
    places = np.full(codes.max() + 1, -1, np.int32)
    places[codes[:count]] = np.arange(count)
    return places[codes[count:]]


def _as_fitted(variable: Variable, found: np.ndarray | Labels, layout: Layout) -> np.ndarray | Labels:
    known = layout.categories.get(str(variable))
    if isinstance(found, Labels) != (known is not None):
        raise ValueError(f"column {variable.column!r} held {'words' if known else 'numbers'} in the fit")
    if known is None or not isinstance(found, Labels):
        return found
    if (codes := found.among(known)).min() < 0:
        raise ValueError(f"the fit has no level {found.levels[found.codes[codes.argmin()]]!r} of {variable}")
    return Labels(codes, known)
