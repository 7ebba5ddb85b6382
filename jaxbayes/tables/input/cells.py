"""What a cell holds: a number, which is parsed strictly, a label, or nothing."""

import contextlib
import math
from collections.abc import Sequence

import polars as pl

from jaxbayes.tables.input.columns import Columns

UNCALCULATED = "#UNCALCULATED!"
"""Stands for a formula whose workbook holds no value for it."""
_MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", ".", "-"]
_TRUTH = {"true": 1.0, "false": 0.0}
_SAMPLED_CELLS = 1000
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}(\.\d{3})+$"
_NUMERAL = r"^[+\-−]?([.,]?\d[\d.,]*(e[+-]?\d+)?|inf|infinity)$"


def parse(columns: Columns, role: str, decimal: str | None, remedy: str) -> pl.Series:
    """The column as float64, with NaN for what is missing."""
    cells = columns.frame[role]
    if _is_numeric(cells.dtype):
        return cells.cast(pl.Float64).fill_null(math.nan)
    if not may_be_numbers(cells.dtype):
        raise ValueError(f"column {columns.names[role]!r} must hold numbers, but holds {cells.dtype}")
    if (
        decimal == "."
        and (plain := cells.cast(pl.String).cast(pl.Float64, strict=False)).count() == cells.count()
    ):
        return plain.fill_null(math.nan)
    text = cells.cast(pl.String).str.strip_chars().str.replace("\N{MINUS SIGN}", "-", literal=True)
    if decimal is None:
        points = text.str.contains(r"\.\d") & ~text.str.contains(_THOUSANDS)
        decimal = "." if points.any() and not text.str.contains(",", literal=True).any() else ","
    other_mark = "," if decimal == "." else "."
    numbers = text.str.replace(decimal, ".", literal=True).cast(pl.Float64, strict=False)
    unread = numbers.is_null() | text.str.contains(other_mark, literal=True)
    if unread.any():
        lower = text.str.to_lowercase()
        marked = lower.str.contains(other_mark, literal=True) & lower.str.contains(_NUMERAL)
        hint = f"if {other_mark!r} is the decimal mark, use --decimal {other_mark}; else remove it"
        columns.refuse(role, marked, f"{{value}} is not a number; {hint}")
        columns.refuse(
            role, unread & ~lower.is_in([*_MISSING, *_TRUTH]), f"{{value}} is not a number{remedy}"
        )
        numbers = numbers.fill_null(lower.replace_strict(_TRUTH, default=None, return_dtype=pl.Float64))
    return numbers.fill_null(math.nan)


def is_among(cells: pl.Series, words: Sequence[str]) -> pl.Series:
    """Which cells hold one of these words, in any case. A code such as -99 matches by its value too."""
    text = cells.cast(pl.String).str.strip_chars().str.to_lowercase()
    codes = [code for word in words if (code := constant(word)) is not None]
    is_code = text.cast(pl.Float64, strict=False).is_in(codes).fill_null(False) if codes else False
    return (text.is_in([word.strip().lower() for word in words]) | is_code).fill_null(False)


def may_be_numbers(kind: pl.DataType) -> bool:
    """Whether `parse` and `roughly` take a column of this type."""
    return is_text(kind) or _is_numeric(kind)


def roughly(cells: pl.Expr, kind: pl.DataType) -> pl.Expr:
    """The numbers, under either decimal mark, and null for anything else. It is for telling rows apart."""
    if is_text(kind):
        cells = cells.cast(pl.String).str.strip_chars().str.replace(",", ".", literal=True)
    return cells.cast(pl.Float64, strict=False).replace(math.nan, None)


def has_fractions(cells: pl.Series) -> bool:
    """Whether the first cells show a measurement, which is no label."""
    if not may_be_numbers(cells.dtype):
        return False
    numbers = pl.select(roughly(pl.lit(cells.head(_SAMPLED_CELLS)), cells.dtype)).to_series()
    return (numbers != numbers.floor()).any()


def constant(text: str | float) -> float | None:
    """The number that `--column` gives in place of a name, if it is one."""
    with contextlib.suppress(TypeError, ValueError):
        return math.nan if str(text).lower() in _MISSING else float(text)
    return None


def holds_numbers(cells: pl.Series) -> bool:
    """One numeral is enough, so that a typo among numbers is refused and does not make them all labels."""
    if cells.dtype != pl.String:
        return _is_numeric(cells.dtype)
    text = cells.unique().str.strip_chars().str.to_lowercase()
    return bool(text.str.contains(_NUMERAL).any() or text.is_in(_MISSING).all())


def is_missing(cells: pl.Series) -> pl.Series:
    """Which cells are empty, or say that they have no value."""
    if is_text(cells.dtype):
        return cells.cast(pl.String).str.strip_chars().str.to_lowercase().is_in(_MISSING).fill_null(True)
    return (cells.fill_nan(None) if cells.dtype.is_float() else cells).is_null()


def is_blank(cells: pl.Series) -> pl.Series:
    """Which cells are empty, or hold only spaces."""
    # Text that starts with a visible character is not blank, and comparing is quicker than stripping.
    if cells.dtype != pl.String or not ((cells < "!") | (cells > "~")).any():
        return cells.is_null()
    return (cells.str.strip_chars() == "").fill_null(True)


def blank_rows(cells: pl.DataFrame) -> pl.Series:
    """Text is slow to check, so it comes last, and only while some row may still be blank."""
    blank = pl.repeat(True, cells.height, eager=True)
    for column in sorted(cells, key=lambda column: column.dtype == pl.String):
        if blank.any():
            blank &= is_blank(column)
    return blank


def is_text(kind: pl.DataType) -> bool:
    """Whether a column of this type holds words."""
    return kind in (pl.String, pl.Categorical, pl.Enum)


def _is_numeric(kind: pl.DataType) -> bool:
    return kind.is_numeric() or kind in (pl.Boolean, pl.Null)
