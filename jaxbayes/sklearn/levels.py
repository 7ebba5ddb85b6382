"""From a column of labels to the numbers of its levels."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

UNSEEN = -1
type Levels = dict[Any, int]
"""Each label's number. Python's equality makes 1 and 1.0 one label, and every missing value is None."""


def learn(column: Any, name: str) -> tuple[Levels, np.ndarray]:
    """The column's levels in order, and each row's."""
    try:
        labels, places = _distinct(column)
        levels = {label: number for number, label in enumerate(sorted(set(labels), key=_order))}
    except TypeError as error:
        raise _unsuitable(name, error) from None
    return levels, _numbered(labels, levels)[places]


def look_up(column: Any, name: str, levels: Levels) -> np.ndarray:
    """Each row's level, or `UNSEEN`."""
    try:
        labels, places = _distinct(column)
    except TypeError as error:
        raise _unsuitable(name, error) from None
    if not any(label in levels for label in labels if label is not None):
        # Codes read as text from one file and as numbers from another would all pass for new levels.
        fitted, given = _kind(levels), _kind(labels)
        if fitted and given and fitted != given:
            raise ValueError(f"column {name!r} held {fitted} in the fit, but now holds {given}")
    return _numbered(labels, levels)[places]


def _distinct(column: Any) -> tuple[list[Any], np.ndarray]:
    """Labels, and each row's place among them. A series keeps its type, so large integers stay exact."""
    if isinstance(column, pl.Series) and column.dtype != pl.Object:
        distinct = column.unique()
        places = column.replace_strict(
            distinct, pl.int_range(len(distinct), eager=True), return_dtype=pl.Int64
        ).to_numpy()
        labels = distinct.to_list()
    elif hasattr(column, "factorize"):
        places, distinct = column.factorize()
        labels = [*distinct.tolist(), *[None] * bool(places.min() < 0)]
    elif (column := np.asarray(column)).dtype.kind in "biuf":
        distinct, places = np.unique(column, return_inverse=True)
        labels = distinct.tolist()
    else:
        labels = list(dict.fromkeys(values := column.tolist()))
        places = _numbered(values, {label: place for place, label in enumerate(labels)})
    return [None if is_missing(label) else label for label in labels], places


def is_missing(label: Any) -> bool:
    """NaN and NaT differ from themselves, and comparing pandas' NA gives NA."""
    same = label == label
    return label is None or not (same is True or same is np.True_)


def _numbered(labels: list[Any], levels: Levels) -> np.ndarray:
    return np.array([levels.get(label, UNSEEN) for label in labels], np.intp)


def _order(label: Any) -> tuple[bool, bool, Any]:
    return label is None, isinstance(label, str), label


def _kind(labels: Iterable[Any]) -> str | None:
    for name, kind in ("strings", str), ("numbers", numbers.Number):
        if {isinstance(label, kind) for label in labels if label is not None} == {True}:
            return name
    return None


def _unsuitable(name: str, error: TypeError) -> TypeError:
    return TypeError(f"each label in the argument must be a string or a number; in column {name!r}: {error}")
