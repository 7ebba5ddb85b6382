"""From a formula's terms and some columns to a model matrix, with R's contrasts and names."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbayes.inference.marginal.covariates import declared_levels, is_categorical
from jaxbayes.inference.mixed.formula import Formula, Term, Variable, unitless

INTERCEPT = "(Intercept)"
MAX_COLUMNS = 500


class Labels(NamedTuple):
    """Each row's place among the levels, of which the first is the reference."""

    codes: np.ndarray
    levels: Sequence[str]

    @classmethod
    def sorted(cls, codes: np.ndarray, levels: Sequence[str], declared: Sequence[str] = ()) -> Labels:
        """Labels in the declared order, or else in R's: numbers by value, and words alphabetically."""
        try:
            keys: list[Any] = [(float(level), level) for level in levels]
        except ValueError:
            keys = [(level.casefold(), level.swapcase()) for level in levels]
        places = {x: place for place, level in enumerate(declared) for x in (_plain(level), level)}
        if places.keys() >= {*levels}:
            keys = [places[level] for level in levels]
        order = sorted(range(len(levels)), key=keys.__getitem__)
        return cls(np.argsort(order).astype(np.int32)[codes], [levels[place] for place in order])

    def among(self, known: Sequence[str]) -> np.ndarray:
        """The codes for other levels, with -1 for a label that they lack."""
        places = {level: place for place, level in enumerate(known)}
        return np.array([places.get(level, -1) for level in self.levels], np.int32)[self.codes]


class Predictors(NamedTuple):
    """The columns that a formula reads, by name."""

    values: Mapping[str, np.ndarray | Labels]
    labels: Mapping[str, Labels]
    rows: int

    @classmethod
    def of(cls, formula: Formula, columns: Any, rows: int | None = None) -> Predictors:
        """From a mapping or a data frame. Strings are categories."""

        def column(name: str) -> Any:
            try:
                return columns[name]
            except Exception:  # each library has an error of its own
                raise ValueError(f"the formula needs a column {name!r} among the covariates") from None

        labels = {name: _labels(name, column(name)) for name in formula.label_columns}
        values = {name: _numbers_or_labels(name, column(name)) for name in formula.value_columns}
        rows = len(labels[formula.label_columns[0]].codes) if rows is None else rows
        for name, found in (*labels.items(), *values.items()):
            if (shape := np.shape(found.codes if isinstance(found, Labels) else found)) != (rows,):
                raise ValueError(f"covariate {name!r} must have the shape ({rows},), but has {shape}")
        return cls(values, labels, rows)

    def evaluated(self, variable: Variable) -> np.ndarray | Labels:
        """The variable's column, with its function applied."""
        if variable.function == "factor":
            return self.labels[variable.column]
        found = self.values[variable.column]
        if variable.function and isinstance(found, Labels):
            raise ValueError(f"{variable} needs numbers, but column {variable.column!r} holds words")
        return found if isinstance(found, Labels) else transformed(variable, found)

    def offset(self, formula: Formula) -> Any:
        """The sum of the offsets."""
        return sum(transformed(x, _numbers(self.values[x.column], x)) for x in formula.offsets)


def transformed(variable: Variable, values: np.ndarray) -> np.ndarray:
    """Apply a variable's function. NaN stays, and any other value must give a finite result."""
    with np.errstate(all="ignore"):
        result = {"log": np.log, "sqrt": np.sqrt}.get(variable.function, lambda x: x)(values)
        result = result if variable.power == 1 else result**variable.power
    if (bad := np.flatnonzero(~np.isfinite(result) & ~np.isnan(values))).size:
        raise ValueError(f"{variable} must be finite, but {variable.column} has the value {values[bad[0]]:g}")
    return result


class Matrix(NamedTuple):
    """Named columns, and the term that each belongs to."""

    columns: list[np.ndarray]
    names: list[str]
    terms: list[Term]


def model_matrix(
    terms: Sequence[Term], variables: Mapping[Variable, np.ndarray | Labels], rows: int
) -> Matrix:
    """Treatment contrasts: a factor drops its first level if an earlier term holds the rest of its term."""
    matrix, earlier = Matrix([], [], []), list[set[Variable]]()
    for term in terms:
        parts = []
        for variable in term:
            if isinstance(found := variables[variable], Labels):
                first = any({*term} - {variable} <= held for held in earlier)
                parts.append([(f"{variable}{x}", code) for code, x in enumerate(found.levels)][first:])
            else:
                parts.append([(str(variable), -1)])
        if len(matrix.names) + math.prod(map(len, parts)) > MAX_COLUMNS:
            name = ":".join(map(str, term))
            raise ValueError(
                f"{name} makes over {MAX_COLUMNS} coefficients; give a factor of many levels as (1 | name)"
            )
        for choice in itertools.product(*reversed(parts)):  # the first variable varies fastest
            factors = zip((variables[x] for x in term), reversed(choice), strict=True)
            columns = [x.codes == code if isinstance(x, Labels) else x for x, (_, code) in factors]
            first_column, *others = columns or [np.broadcast_to(1.0, rows)]
            matrix.columns.append(math.prod(others, start=first_column))
            matrix.names.append(":".join(name for name, _ in reversed(choice)) or INTERCEPT)
            matrix.terms.append(term)
        # All the levels of one factor add up to an intercept.
        if len(term) != 1 or isinstance(variables[term[0]], Labels) or earlier:
            earlier.append({*term})
    return matrix


def _numbers(found: np.ndarray | Labels, variable: Variable) -> np.ndarray:
    if isinstance(found, Labels):
        raise ValueError(f"an offset needs numbers, but column {variable.column!r} holds words")
    return found


def _concrete(name: str, column: Any) -> np.ndarray:
    try:
        return np.asarray(column)
    except TypeError:
        raise ValueError(
            f"a formula's columns set the design, so {name!r} cannot be traced; close over a concrete array"
        ) from None


def _labels(name: str, column: Any) -> Labels:
    values = _concrete(name, column)
    is_gap = np.array([x is None or x != x for x in values]) if values.dtype == object else values != values
    if is_gap.any():
        raise ValueError(f"covariate {name!r} has no label in row {is_gap.argmax()}")
    distinct, codes = np.unique(values.astype(str) if values.dtype == object else values, return_inverse=True)
    spell = _plain if values.dtype.kind in "fbM" else str
    return Labels.sorted(codes, [spell(str(x)) for x in distinct], declared_levels(column))


def _plain(label: str) -> str:
    """A float, a truth value or an instant, spelt alike whatever type held it."""
    if instant := re.fullmatch(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(\.\d*[1-9])?\.?0*", label):
        return f"{instant[1]} {instant[2]}{instant[3] or ''}".removesuffix(" 00:00:00")
    return label.upper() if label in ("True", "False") else label.removesuffix(".0")


def _numbers_or_labels(name: str, column: Any) -> np.ndarray | Labels:
    values = _concrete(name, column)
    if values.dtype.kind in "Mm" and not is_categorical(column):
        raise ValueError(unitless(name))
    has_words = values.dtype == object and any(isinstance(x, str) for x in values)
    if has_words or values.dtype.kind in "USb" or is_categorical(column):
        return _labels(name, column)
    return values.astype(float)
