"""Checks of what a pipeline hands to the encoder."""

from typing import Any

import numpy as np
import polars as pl
from sklearn.utils import assert_all_finite, check_array, column_or_1d
from sklearn.utils.multiclass import type_of_target

from jaxbayes.core.rules import amount, enforce
from jaxbayes.credibility.boundary import require_choice
from jaxbayes.sklearn.levels import is_missing

_TARGET_TYPES = "continuous", "binary", "multiclass"


def checked_columns(table: Any) -> list[tuple[Any, str]]:
    """With their names. A data frame's keep their own types."""
    if isinstance(table, pl.DataFrame) and all(table.shape):
        return [(column, column.name) for column in table]
    if hasattr(table, "iloc") and table.ndim == 2 and all(table.shape):
        return [(column, str(name)) for name, column in table.items()]
    # NumPy would turn a list's numbers and NaN into strings, if it holds any.
    dtype = object if isinstance(table, list | tuple) else None
    array = check_array(table, dtype=dtype, ensure_all_finite=False, input_name="X")
    return [(column, f"x{k}") for k, column in enumerate(array.T)]


def checked_target(y: Any, kind: str) -> tuple[str, Any, np.ndarray]:
    """Its type, its classes if it has any, and each row's value or the number of its class."""
    require_choice("target_type", kind, ("auto", *_TARGET_TYPES))
    if y is None:
        raise ValueError("ShrinkageEncoder requires y to be passed, but the target y is None")
    given, y = y, column_or_1d(y, warn=True)
    if y.dtype.kind in "OU" and any(map(is_missing, np.ravel(np.asarray(given, object)))):
        raise ValueError("y has missing values; leave those rows out")
    assert_all_finite(y, input_name="y")
    if kind == "auto":
        kind = type_of_target(y, input_name="y", raise_unknown=True)
    if kind == "continuous":
        return kind, None, check_array(y, dtype=float, ensure_2d=False, input_name="y")
    classes, y = np.unique(y, return_inverse=True)
    if kind == "binary" and len(classes) > 2:
        raise ValueError(f"target_type is binary, but y has {len(classes)} classes")
    return kind, classes, y


def checked_weight(weight: Any, rows: int) -> np.ndarray:
    """One for each row."""
    if weight is None:
        return np.ones(rows)
    weight = np.full(rows, weight) if np.isscalar(weight) else weight
    weight = check_array(weight, dtype=float, ensure_2d=False, input_name="sample_weight")
    if weight.shape != (rows,):
        raise ValueError(f"sample_weight must have the shape ({rows},), but has {weight.shape}")
    enforce(amount("sample_weight", weight))
    if not weight.any():
        raise ValueError("every sample_weight is zero, so there is nothing to learn from")
    return weight
