"""Giving a table's columns their roles: labels stay as typed, and numbers are parsed strictly."""

from typing import NamedTuple

import polars as pl

from jaxbayes.tables.settings import MODELS, Settings, suggestion

ROW = "row"
_MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", ".", "-"]
_SHOWN_NAMES = 12


class Table(NamedTuple):
    """Cells under a header, whose names may repeat."""

    header: list[str]
    cells: pl.DataFrame
    first_row: int = 1
    """The number by which the user knows the first row."""
    hint: str = ""
    """What else to try if a column cannot be found."""

    @classmethod
    def from_frame(cls, frame: pl.DataFrame) -> "Table":
        """A table that already has its types."""
        return cls(frame.columns, frame)


class Columns(NamedTuple):
    """One column per role, and the `ROW` that each value came from."""

    frame: pl.DataFrame
    names: dict[str, str]
    """The user's name for each role that the table fills."""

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


def assign_roles(table: Table, settings: Settings) -> Columns:
    """Find and parse the columns that the model reads. Only wholly blank rows are dropped."""
    model = MODELS[settings.model]
    series, names = {}, {}
    for role in model.roles:
        wanted = settings.columns.get(role, role)
        position = _find(table.header, str(wanted))
        if position is not None:
            series[role], names[role] = table.cells.to_series(position), table.header[position].strip()
        elif role in model.numbers and (constant := _constant(wanted)) is not None:
            series[role] = pl.repeat(constant, table.cells.height, eager=True)
        elif role in (*model.labels, *model.numbers, *settings.columns):
            raise _not_found(table, role, str(wanted))

    series[ROW] = pl.int_range(table.first_row, table.first_row + table.cells.height, eager=True)
    blank = (
        pl.DataFrame([_is_blank(column) for column in table.cells])
        .select(pl.all_horizontal(pl.all()))
        .to_series()
    )
    columns = Columns(pl.DataFrame(series).filter(~blank), names)
    if columns.frame.is_empty():
        raise ValueError("the table has a header but no rows")
    for role in series.keys() - {ROW, *model.numbers}:
        columns.refuse(role, _is_blank(columns.frame[role]), "the label is empty")
    numbers = [_parse(columns, role, settings.decimal) for role in model.numbers]
    return Columns(columns.frame.with_columns(numbers), names)


def _find(header: list[str], name: str) -> int | None:
    """The column with exactly this name, or else with this name but for case and spaces."""
    for spell in (str, lambda text: text.strip().casefold()):
        matches = [position for position, found in enumerate(header) if spell(found) == spell(name)]
        if len(matches) > 1:
            raise ValueError(f"{len(matches)} columns are named {name!r}; rename all but one")
        if matches:
            return matches[0]
    return None


def _constant(text: str | float) -> float | None:
    try:
        return float(text)
    except (TypeError, ValueError):
        return None


def _not_found(table: Table, role: str, name: str) -> ValueError:
    shown = ", ".join(repr(found[:60]) for found in table.header[:_SHOWN_NAMES])
    more = ", ..." if len(table.header) > _SHOWN_NAMES else ""
    return ValueError(
        f"there is no column {name!r}{suggestion(name, table.header)} among {shown}{more}; "
        f"name the right one with --column {role}=NAME{table.hint and '; ' + table.hint}"
    )


def _is_blank(column: pl.Series) -> pl.Series:
    return (column.str.strip_chars() == "").fill_null(True) if column.dtype == pl.String else column.is_null()


def _parse(columns: Columns, role: str, decimal: str) -> pl.Series:
    """The column as float64, with NaN for what is missing."""
    cells = columns.frame[role]
    if cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
        return cells.cast(pl.Float64).fill_null(float("nan"))
    if cells.dtype not in (pl.String, pl.Categorical, pl.Enum):
        raise ValueError(f"column {columns.names[role]!r} must hold numbers, but holds {cells.dtype}")
    text = cells.cast(pl.String).str.strip_chars()
    other_mark = "," if decimal == "." else "."
    numbers = text.str.replace(decimal, ".", literal=True).cast(pl.Float64, strict=False)
    marked = text.str.contains(other_mark, literal=True)
    if (numbers.is_null() | marked).any():
        present = ~text.str.to_lowercase().is_in(_MISSING)
        hint = f"if {other_mark!r} is the decimal mark, use --decimal {other_mark}; else remove it"
        columns.refuse(role, marked & present, f"{{value!r}} is not a number; {hint}")
        columns.refuse(role, numbers.is_null() & present, "{value!r} is not a number")
    return numbers.fill_null(float("nan"))
