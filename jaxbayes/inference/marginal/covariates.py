"""From a user's covariates to the orthonormal columns that a fit works in."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.precision import as_array, epsilon
from jaxbayes.core.records import Node, events, is_traced, static
from jaxbayes.core.rules import Rule, enforce
from jaxbayes.numerics.covariance import outer, square_root, whitening
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.linear import matmul
from jaxbayes.numerics.splines import natural_spline, spline_knots

MAX_COEFFICIENTS = 200


class Term(NamedTuple):
    """One covariate. A categorical one has levels, the first of which is the reference."""

    name: str
    levels: tuple[str, ...] | None = None
    knots: tuple[float, ...] = ()
    """If it enters as a natural cubic spline."""
    moves_spread: bool = False

    @property
    def columns(self) -> list[str]:
        """The name of each of its coefficients."""
        if self.levels is not None:
            return [f"{self.name}={level}" for level in self.levels[1:]]
        return [self.name + "'" * k for k in range(max(len(self.knots) - 1, 1))]


Terms = tuple[Term, ...]


def terms_of(covariates: Any, counts: Any, trend: Sequence[str], spread: Sequence[str]) -> Terms:
    """Of rows that count this often. `trend` and `spread` are as in `fit`."""
    columns = _named_columns(covariates, np.shape(counts), None)
    if unknown := [name for name in (*trend, *spread) if name not in columns]:
        raise ValueError(f"{unknown[0]!r} is not among the covariates, which are {', '.join(columns)}")
    return tuple(
        Term(name, _levels(x), _knots(name, x, counts) if name in trend else (), name in spread)
        for name, x in columns.items()
    )


def _knots(name: str, values: Any, counts: Any) -> tuple[float, ...]:
    if is_traced((values, counts)) or _levels(values) is not None or np.shape(values) != np.shape(counts):
        raise ValueError(f"the trend {name} needs a number for each row, and cannot be traced")
    return spline_knots(np.ravel(values), np.ravel(counts))


def encode(covariates: Any, shape: tuple[int, ...], terms: Terms) -> Any:
    """A matrix of shape (*shape, columns)."""
    columns = _named_columns(covariates, shape, terms)
    if (count := 1 + sum(len(term.columns) for term in terms)) > MAX_COEFFICIENTS:
        raise ValueError(
            f"fit takes at most {MAX_COEFFICIENTS} coefficients, but the covariates give {count:,}"
        )
    if set(columns) != {term.name for term in terms}:
        raise ValueError(
            f"the fit has the covariates {', '.join(t.name for t in terms)}, but got {', '.join(columns)}"
        )
    for term in terms:
        if not term.columns:
            raise ValueError(f"covariate {term.name} is the same in every row, like the intercept")
    blocks = []
    for name, levels, knots, _ in terms:
        values = columns[name]
        if np.shape(values) != shape:
            raise ValueError(f"covariate {name} has shape {np.shape(values)}, but the rows have {shape}")
        if levels is None:
            blocks.append(natural_spline(as_array(values), knots))
            continue
        seen, codes = np.unique(np.asarray(values, str), return_inverse=True)
        if unknown := [level for level in seen.tolist() if level not in levels]:
            raise ValueError(f"covariate {name} has the level {unknown[0]!r}, which the fit has not seen")
        blocks.append((seen[:, None] == np.array(levels[1:], str))[codes.reshape(shape)])
    return xp.concatenate(blocks, axis=-1)


def row_shape(covariates: Any) -> tuple[int, ...]:
    """The shape of the rows that some covariates describe. A matrix has a column for each covariate."""
    if isinstance(covariates, Mapping):
        return np.broadcast_shapes(*map(np.shape, covariates.values()))
    return () if covariates is None else (len(covariates),)


def _named_columns(covariates: Any, shape: tuple[int, ...], known: Terms | None) -> dict[str, Any]:
    if isinstance(covariates, Mapping) or hasattr(covariates, "columns"):
        # An Arrow table's `columns` are not their names.
        names = getattr(covariates, "column_names", None) or getattr(covariates, "columns", covariates)
        return {str(name): _numbers_or_labels(str(name), covariates[name]) for name in names}
    names = [term.name for term in known or ()]
    if is_categorical(covariates):
        name = names[0] if len(names) == 1 else "x1"
        return {name: _numbers_or_labels(name, covariates)}
    matrix = as_array(covariates)
    matrix = matrix[..., None] if np.shape(matrix) == shape else matrix
    if np.shape(matrix)[:-1] != shape or not np.size(matrix):
        raise ValueError(f"covariates of shape {np.shape(matrix)} do not match rows of shape {shape}")
    if len(names) != matrix.shape[-1]:
        names = [f"x{j + 1}" for j in range(matrix.shape[-1])]
    return {name: matrix[..., j] for j, name in enumerate(names)}


def is_categorical(column: Any) -> bool:
    """Whether a pandas, Polars or Arrow column declares its values to be categories."""
    declared = str(getattr(column, "dtype", getattr(column, "type", "")))
    return declared.startswith(("category", "Categorical", "Enum", "dictionary"))


def declared_levels(column: Any) -> list[str]:
    """The categories of a pandas `Categorical` or a Polars `Enum`, in their order."""
    is_ordered = str(getattr(column, "dtype", "")).startswith(("category", "Enum"))
    return list(map(str, column.dtype.categories)) if is_ordered else []


def _numbers_or_labels(name: str, column: Any) -> Any:
    """A gap turns a list of numbers into objects, which must not pass for labels."""
    if isinstance(column, jax.Array):
        return column
    if is_categorical(column):
        return _declared_labels(name, column)
    values = np.asarray(column)
    if values.dtype != object:
        return values
    is_label = np.array([isinstance(x, str) for x in values.flat])
    if is_label.any() and not is_label.all():
        is_number = np.array([isinstance(x, numbers.Number) and x == x for x in values.flat])
        kind, stray = ("numbers", is_label) if is_number.sum() > is_label.sum() else ("labels", ~is_label)
        row = int(stray.argmax())
        raise ValueError(f"covariate {name} holds {kind}, but row {row} has {values.flat[row]!r}")
    return values if is_label.any() else as_array(values)


def _declared_labels(name: str, column: Any) -> np.ndarray:
    # The column is asked for its gaps, as NumPy sees one in an Arrow dictionary as a value.
    if (missing := np.asarray(column.isna() if hasattr(column, "isna") else column.is_null())).any():
        raise ValueError(f"covariate {name} holds labels, but row {missing.argmax()} has none")
    return np.asarray(column).astype(str)


def _levels(values: Any) -> tuple[str, ...] | None:
    if values.dtype.kind not in "OUST":
        return None
    labels, first = np.unique(np.asarray(values, str), return_index=True)
    return tuple(labels[np.argsort(first)].tolist())


def require_known_values(matrix: Any, terms: Terms, needed: Any) -> None:
    """Raise if a row that needs its covariates lacks one."""
    if not is_traced((matrix, needed)) and not xp.isfinite(matrix).all():
        for j, name in enumerate(column_names(terms)):
            values = np.asarray(matrix[..., j])
            enforce(Rule(f"covariate {name}", "be finite", values, ~np.isfinite(values) & np.asarray(needed)))


def column_names(terms: Terms) -> list[str]:
    """The name of each column of the matrix."""
    return [name for term in terms for name in term.columns]


class Basis(Node):
    """An intercept, then the covariates centred and decorrelated over the rows that were fitted."""

    centre: jax.Array = events(1)
    rotation: jax.Array = events(2)
    """A column is zero where its covariate adds nothing to the earlier ones."""
    terms: Terms = static()

    @classmethod
    def of(cls, matrix: jax.Array, counts: jax.Array, terms: Terms = (), *, centred: bool = True) -> Basis:
        """For flat rows that count this often. Unless `centred`, the covariates keep their origin."""
        shares = ratio(counts, counts.sum(), 0)
        matrix = xp.where(counts[:, None] > 0, matrix, 0)
        rough = matmul(shares, matrix) * float(centred)
        matrix = matrix - rough
        rest = matmul(shares, matrix) * float(centred)  # what rounding left of the mean
        root = square_root(matmul(matrix.T * shares, matrix) - outer(rest), epsilon(shares) ** 0.8)
        new = root.diagonal() > 100 * epsilon(root) * abs(rough)
        rotation = whitening(xp.where(new, root, 0)).T
        return cls(rough + rest, xp.where(new, rotation, 0), terms)

    @property
    def redundant(self) -> jax.Array:
        """Which covariates add nothing to the earlier ones."""
        return self.rotation.diagonal() == 0

    @property
    def names(self) -> list[str]:
        """The name of each coefficient."""
        return ["intercept", *column_names(self.terms)]

    @property
    def spread_columns(self) -> np.ndarray:
        """Which of the covariates' columns move the spread."""
        return np.array([term.moves_spread for term in self.terms for _ in term.columns], bool)

    def spread_axes(self) -> jax.Array:
        """Orthonormal combinations of the design's columns that span those covariates, one in each row."""
        chosen = xp.inv(self.rotation).T[self.spread_columns]
        axes = matmul(whitening(square_root(matmul(chosen, chosen.T))), chosen)
        return xp.concatenate([xp.zeros_like(axes[:, :1]), axes], axis=1)

    def design(self, matrix: jax.Array) -> jax.Array:
        """The columns for these covariates."""
        slopes = matmul(matrix - self.centre, self.rotation)
        return xp.concatenate([xp.ones_like(slopes, shape=(*slopes.shape[:-1], 1)), slopes], axis=-1)

    def to_covariates(self, coefficients: jax.Array) -> jax.Array:
        """The columns' coefficients, on the last axis, as the intercept and the covariates' slopes."""
        slopes = matmul(coefficients[..., 1:], self.rotation.T)
        return xp.concatenate([coefficients[..., :1] - matmul(slopes, self.centre[:, None]), slopes], axis=-1)

    def require_independent(self, matrix: jax.Array, counts: jax.Array) -> None:
        """Raise, with their names, if covariates are collinear over the flat rows that count."""
        if is_traced((self, matrix, counts)):
            return
        if not (redundant := jax.device_get(self).redundant).any() or not counts.any():
            return
        last, names = int(np.argmax(redundant)), column_names(self.terms)
        rows = np.asarray(matrix)[np.asarray(counts) > 0, : last + 1] - np.asarray(self.centre)[: last + 1]
        sizes = np.linalg.norm(rows, axis=0)
        if np.ptp(rows[:, last]) <= 1e3 * epsilon(self.centre) * abs(self.centre[last]):
            raise ValueError(
                f"covariate {names[last]} is the same in every row that is fitted, like the intercept"
            )
        shares = np.linalg.lstsq(rows[:, :last] / sizes[:last], rows[:, last] / sizes[last])[0]
        others = ", ".join(name for name, share in zip(names, shares, strict=False) if abs(share) > 1e-4)
        raise ValueError(
            f"the covariates are collinear: {names[last]} follows from {others}; drop one of them"
        )
