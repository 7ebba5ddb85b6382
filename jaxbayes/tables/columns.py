"""Giving a table's columns their roles: labels stay as typed, and numbers are parsed strictly."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl

from jaxbayes.tables.settings import MODELS, Settings, suggestion

ROW = "row"
_MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", ".", "-"]
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}(\.\d{3})+$"
_NUMERAL = r"^[+\-−]?([.,]?\d[\d.,]*(e[+-]?\d+)?|inf|infinity)$"
_TOTALS = ("total", "totals", "grand total", "sum", "all")
_SHOWN_NAMES = 12


class Table(NamedTuple):
    """Cells under a header, whose names may repeat."""

    header: list[str]
    cells: pl.DataFrame
    first_row: int = 1
    """The number by which the user knows the first row."""
    hint: str = ""
    """What else to try if a column cannot be found."""
    decimal: str | None = "."
    """None stands for a comma, or a point in a column where that cannot mark thousands."""
    notes: Sequence[str] = ()
    """What the summary should say about how the file was read."""

    @classmethod
    def from_frame(cls, frame: pl.DataFrame) -> "Table":
        """A table that already has its types."""
        return cls(frame.columns, frame)


class Columns(NamedTuple):
    """One column per role, and the `ROW` that each value came from."""

    frame: pl.DataFrame
    names: dict[str, str]
    """The user's name for each role that the table fills."""

    @property
    def keys(self) -> list[str]:
        """The labels that together name a group."""
        return group_keys(self.frame)

    def complain(self, role: str, position: int, problem: str) -> ValueError:
        """An error about one cell."""
        return ValueError(
            f"row {self.frame[ROW][position]}, column {self.names.get(role, role)!r}: {problem}"
        )

    def refuse(self, role: str, broken: pl.Series, problem: str) -> None:
        """Raise for the first broken cell. `problem` may show its `{value}`."""
        if broken.any():
            position = broken.arg_true()[0]
            raise self.complain(role, position, problem.format(value=self.frame[role][position]))


class _Wanted(NamedTuple):
    """A column to look for."""

    role: str
    name: str | float
    numeric: bool | None
    """None leaves it to the cells."""
    required: bool
    flag: str


def assign_roles(table: Table, settings: Settings, *, saved: bool = False, earlier_rows: int = 0) -> Columns:
    """Find and parse the columns that the model reads. Only wholly blank rows are dropped.

    The settings of a `saved` fit name all its columns, and say which covariates are categorical.
    """
    series, names, numeric = {}, {}, []
    for wanted in _wanted(table.header, settings, saved):
        role, position = wanted.role, _find(table.header, str(wanted.name))
        if position is not None:
            series[role], names[role] = table.cells.to_series(position), table.header[position].strip()
        elif wanted.numeric and role in settings.columns and (constant := _constant(wanted.name)) is not None:
            series[role] = pl.repeat(constant, table.cells.height, eager=True)
        elif wanted.required:
            raise _not_found(table, wanted)
        if role in series and (holds_numbers(series[role]) if wanted.numeric is None else wanted.numeric):
            numeric.append(role)
        elif role.startswith("covariate"):
            series[role] = series[role].cast(pl.String)

    series[ROW] = pl.int_range(table.first_row, table.first_row + table.cells.height, eager=True)
    columns = Columns(pl.DataFrame(series).filter(~_blank_rows(table.cells)), names)
    if columns.frame.is_empty() and not earlier_rows:
        raise ValueError("the table has a header but no rows")
    for role in [role for role in series if role not in (ROW, *numeric)]:
        columns.refuse(role, _is_blank(columns.frame[role]), "the label is empty")
    numbers = [_parse(columns, role, table.decimal) for role in numeric]
    for column in () if saved else numbers:
        if column.name in MODELS[settings.model].numbers and column.is_nan().all():
            raise ValueError(f"column {names.get(column.name, column.name)!r} holds no numbers")
    if columns.frame.height:
        _refuse_total(table, columns.frame[ROW][-1], numbers)
    if "group" not in names:
        numbers.append(pl.int_range(1, columns.frame.height + 1, eager=True).alias("group") + earlier_rows)
    return Columns(columns.frame.with_columns(numbers), names)


def group_keys(frame: pl.DataFrame) -> list[str]:
    """The roles of the labels that together name a group, outermost first."""
    return [role for role in frame.columns if role in ("by", "group") or re.fullmatch(r"nest \d+", role)]


def numbered(prefix: str, names: Sequence[str]) -> list[str]:
    """The roles of the columns that `--nest` or `--covariate` names."""
    return [f"{prefix} {position + 1}" for position in range(len(names))]


def _wanted(header: list[str], settings: Settings, saved: bool) -> Iterator[_Wanted]:
    model, structure = MODELS[settings.model], settings.structure
    if settings.by is not None:
        yield _Wanted("by", settings.by, False, True, "" if saved else "--by NAME")
    for prefix, names in (("nest", structure.nest), ("covariate", structure.covariates)):
        for role, name in zip(numbered(prefix, names), names, strict=True):
            is_label = prefix == "nest" or name in structure.categorical
            kind = False if is_label else None if "categorical" in model.options and not saved else True
            yield _Wanted(role, name, kind, True, "" if saved else f"--{prefix} NAME")
    found = [name.strip().casefold() for name in header]
    series = [role for role in (*settings.columns, *found) if model.wildcard_covers(role)]
    for role in dict.fromkeys([role for role in model.roles if not role.endswith("*")] + series):
        required = role in (*model.labels, *model.numbers, *settings.columns)
        numeric = role not in ("group", *model.labels)
        if saved and not required and role not in ("group", "frequency"):
            continue
        required &= not (saved and role == "frequency")
        yield _Wanted(role, settings.columns.get(role, role), numeric, required, f"--column {role}=NAME")


def _find(header: list[str], name: str) -> int | None:
    """The column with exactly this name, or else with this name but for case, spaces and underscores."""
    for spell in (str, lambda text: re.sub(r"[\s_]+", "_", text.strip().casefold())):
        matches = [position for position, found in enumerate(header) if spell(found) == spell(name)]
        if len(matches) > 1:
            raise ValueError(f"{len(matches)} columns are named {name!r}; rename all but one")
        if matches:
            return matches[0]
    return None


def holds_numbers(cells: pl.Series) -> bool:
    """A number with the wrong decimal mark counts, so that it is refused and not taken for a label."""
    if cells.dtype != pl.String:
        return cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null)
    text = cells.unique().str.strip_chars().str.to_lowercase()
    return bool((text.str.contains(_NUMERAL) | text.is_in(_MISSING)).all())


def _constant(text: str | float) -> float | None:
    try:
        return float(text)
    except (TypeError, ValueError):
        return None


def _not_found(table: Table, wanted: _Wanted) -> ValueError:
    name = str(wanted.name)
    shown = ", ".join(repr(found[:60]) for found in table.header[:_SHOWN_NAMES])
    more = ", ..." if len(table.header) > _SHOWN_NAMES else ""
    remedy = f"name the right one with {wanted.flag}" if wanted.flag else "the saved fit needs it"
    return ValueError(
        f"there is no column {name!r}{suggestion(name, table.header)} among {shown}{more}; "
        f"{remedy}{table.hint and '; ' + table.hint}"
    )


def _refuse_total(table: Table, last_row: int, numbers: list[pl.Series]) -> None:
    """A spreadsheet's closing total would pass for a group, and count every row twice."""
    named = any(
        str(cell).strip(" :").casefold() in _TOTALS for cell in table.cells.row(last_row - table.first_row)
    )
    for column in numbers if named else ():
        above = column[:-1].drop_nans()
        if len(above) > 1 and column[-1] and math.isclose(column[-1], above.sum(), rel_tol=1e-4):
            raise ValueError(f"row {last_row} is the total of the rows above it; remove it")


def _blank_rows(cells: pl.DataFrame) -> pl.Series:
    """Text is slow to check, so it comes last, and only while some row may still be blank."""
    blank = pl.repeat(True, cells.height, eager=True)
    for column in sorted(cells, key=lambda column: column.dtype == pl.String):
        if blank.any():
            blank &= _is_blank(column)
    return blank


def _is_blank(column: pl.Series) -> pl.Series:
    # Text that starts with a visible character is not blank, and comparing is quicker than stripping.
    if column.dtype != pl.String or not ((column < "!") | (column > "~")).any():
        return column.is_null()
    return (column.str.strip_chars() == "").fill_null(True)


def _parse(columns: Columns, role: str, decimal: str | None) -> pl.Series:
    """The column as float64, with NaN for what is missing."""
    cells = columns.frame[role]
    if cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
        return cells.cast(pl.Float64).fill_null(float("nan"))
    if cells.dtype not in (pl.String, pl.Categorical, pl.Enum):
        raise ValueError(f"column {columns.names[role]!r} must hold numbers, but holds {cells.dtype}")
    text = cells.cast(pl.String).str.strip_chars().str.replace("\N{MINUS SIGN}", "-", literal=True)
    if decimal is None:
        points = text.str.contains(r"\.\d") & ~text.str.contains(_THOUSANDS)
        decimal = "." if points.any() and not text.str.contains(",", literal=True).any() else ","
    other_mark = "," if decimal == "." else "."
    numbers = text.str.replace(decimal, ".", literal=True).cast(pl.Float64, strict=False)
    marked = text.str.contains(other_mark, literal=True)
    if (numbers.is_null() | marked).any():
        present = ~text.str.to_lowercase().is_in(_MISSING)
        hint = f"if {other_mark!r} is the decimal mark, use --decimal {other_mark}; else remove it"
        columns.refuse(role, marked & present, f"{{value!r}} is not a number; {hint}")
        columns.refuse(role, numbers.is_null() & present, "{value!r} is not a number")
    return numbers.fill_null(float("nan"))
