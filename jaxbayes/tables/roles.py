"""Finding the columns that a model reads, and giving them their roles."""

import math
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

import polars as pl

from jaxbayes.tables import cells
from jaxbayes.tables.columns import ROW, ROW_NAME, Columns, Table, numbered
from jaxbayes.tables.settings import MODELS, Settings, suggestion

_TOTALS = ("total", "totals", "grand total", "sum", "all")
_COMMA_NUMBER = r"^([+-]?\d+),(\d+([eE][+-]?\d+)?)$"
_SHOWN_NAMES = 12


class _Wanted(NamedTuple):
    """A column to look for."""

    role: str
    name: str | float
    kind: Literal["label", "number", "either", "anything"]
    remedy: str | None
    """What to do if it is absent, or None if it may be."""


def assign_roles(table: Table, settings: Settings, *, saved: bool = False, earlier_rows: int = 0) -> Columns:
    """Labels stay as typed, numbers are parsed, and only wholly blank rows are dropped.

    The settings of a `saved` fit name all its columns, and say which covariates are categorical.
    """
    series, names, found = {}, {}, []
    for wanted in _wanted(table.header, settings, saved):
        role, position = wanted.role, _find(table.header, str(wanted.name))
        if position is not None:
            series[role], names[role] = table.cells.to_series(position), table.header[position].strip()
            found.append(wanted)
        elif wanted.kind == "number" and role in settings.columns and cells.constant(wanted.name) is not None:
            series[role] = pl.repeat(cells.constant(wanted.name), table.cells.height, eager=True)
        elif wanted.remedy is not None:
            # Once a column is found, the header was read correctly.
            raise _not_found(table._replace(hint="") if found else table, wanted)
    # R and pandas write their row names under an empty name. They may repeat, so they pool nothing.
    if "group" not in names and table.header[:1] == [""] and not cells.is_blank(table.cells[:, 0]).all():
        series[ROW_NAME], names[ROW_NAME] = table.cells.to_series(0), "group"
    series[ROW] = pl.int_range(table.first_row, table.first_row + table.cells.height, eager=True)
    columns = Columns(pl.DataFrame(series).filter(~cells.blank_rows(table.cells)), names)
    if columns.frame.is_empty() and not earlier_rows:
        raise ValueError("the table has a header but no rows")

    frame = columns.frame.with_columns(_read(columns, wanted, table.decimal) for wanted in found)
    if frame.height:
        _refuse_total(table, frame)
    if "group" not in names:
        frame = frame.with_columns(group=pl.int_range(1, frame.height + 1) + earlier_rows)
    model = MODELS[settings.model]
    for role in model.stand_ins.keys() & settings.columns.keys():
        frame = frame.with_columns(_converted(Columns(frame, names), role).alias(model.stand_ins[role]))
    for role in () if saved else [model.given_as(role, settings.columns) for role in model.numbers]:
        if frame[role].is_nan().all():
            raise ValueError(f"column {names.get(role, role)!r} holds no numbers")
    return Columns(frame, names)


def _wanted(header: list[str], settings: Settings, saved: bool) -> Iterator[_Wanted]:
    model, structure = MODELS[settings.model], settings.structure

    def remedy(flag: str) -> str:
        return "the saved fit needs it" if saved else f"name the right one with {flag} NAME"

    if settings.by is not None:
        yield _Wanted("by", settings.by, "label", remedy("--by"))
    for role, name in zip(numbered("nest", structure.nest), structure.nest, strict=True):
        yield _Wanted(role, name, "label", remedy("--nest"))
    for role, name in zip(numbered("covariate", structure.covariates), structure.covariates, strict=True):
        if name in structure.categorical:
            yield _Wanted(role, name, "label", remedy("--categorical"))
        else:
            is_open = "categorical" in model.options and not saved
            yield _Wanted(role, name, "either" if is_open else "number", remedy("--covariate"))
    for role, name in zip(numbered("keep", structure.keep), structure.keep, strict=True):
        yield _Wanted(role, name, "anything", "name the right one with --keep NAME")
    yield from _wanted_by_model(header, settings, saved)


def _wanted_by_model(header: list[str], settings: Settings, saved: bool) -> Iterator[_Wanted]:
    model = MODELS[settings.model]
    required = {*model.labels, *model.numbers, *settings.columns}
    if "total" in required:
        required.add("weight")
    series = filter(model.wildcard_covers, [*settings.columns, *(x.strip().casefold() for x in header)])
    for usual in dict.fromkeys([*(role for role in model.roles if not role.endswith("*")), *series]):
        role = model.given_as(usual, settings.columns)
        name = settings.columns.get(role, role)
        flags = " or ".join(f"{x}=NAME" for x in model.ways_to_give(usual))
        remedy = f"name the right one with --column {flags}" if role in required else None
        if role in ("group", *model.labels):
            yield _Wanted(role, name, "label", remedy)
        elif not saved:
            yield _Wanted(role, name, "number", remedy)
        elif role == "frequency":  # new rows can do without it
            yield _Wanted(role, name, "number", None)
        elif remedy:
            blank = f"; if these rows have none yet, use {role}=NA, and --history for their earlier rows"
            yield _Wanted(role, name, "number", remedy + blank if usual in model.numbers else remedy)


def _find(header: list[str], name: str) -> int | None:
    """The column with exactly this name, or else with this name but for case, spaces and underscores."""
    for spell in (str, lambda text: re.sub(r"[\s_]+", "_", text.strip().casefold())):
        matches = [position for position, found in enumerate(header) if spell(found) == spell(name)]
        if len(matches) > 1:
            raise ValueError(f"{len(matches)} columns are named {name!r}; rename all but one")
        if matches:
            return matches[0]
    return None


def _not_found(table: Table, wanted: _Wanted) -> ValueError:
    name = str(wanted.name)
    shown = ", ".join(repr(found[:60]) for found in table.header[:_SHOWN_NAMES])
    more = ", ..." if len(table.header) > _SHOWN_NAMES else ""
    hint = f"; {table.hint}" if table.hint else ""
    return ValueError(
        f"there is no column {name!r}{suggestion(name, table.header)} among {shown}{more}; "
        f"{wanted.remedy}{hint}"
    )


def _read(columns: Columns, wanted: _Wanted, decimal: str | None) -> pl.Series:
    role, given = wanted.role, columns.frame[wanted.role]
    if wanted.kind == "anything":  # but a result's decimal mark is always a point
        return given if decimal == "." else given.str.replace(_COMMA_NUMBER, "${1}.${2}")
    if wanted.kind == "number":
        return cells.parse(columns, role, decimal)
    if wanted.kind == "either" and cells.holds_numbers(given):
        remedy = f", unlike others there; if they are all labels, use --categorical {wanted.name}"
        return cells.parse(columns, role, decimal, remedy)
    columns.refuse(role, cells.is_blank(given), "the label is empty")
    return given.cast(pl.String) if role.startswith("covariate") else given


def _converted(columns: Columns, role: str) -> pl.Series:
    """A stand-in, as the numbers of the role that it stands in for."""
    frame, given = columns.frame, columns.frame[role]
    if role == "total":
        columns.refuse(role, given.is_infinite(), "the total must be finite, but is {value}")
        lost = (frame["weight"] == 0) & (given.fill_nan(0) != 0)
        columns.refuse(role, lost, "the total is {value}, but its weight is 0")
        return given / frame["weight"]
    if role == "t":
        columns.refuse(role, given * frame["estimate"] < 0, "{value} and the estimate differ in sign")
        # An estimate that was rounded to 0 no longer tells its se.
        return (frame["estimate"].replace(0, math.nan) / given).abs()
    columns.refuse(role, given < 0, f"{role} must be non-negative, but is {{value}}")
    return given.sqrt() if role == "variance" else given**2


def _refuse_total(table: Table, frame: pl.DataFrame) -> None:
    """A spreadsheet's closing total would pass for a group, and count every row twice."""
    row = frame[ROW][-1]
    if any(str(cell).strip(" :").casefold() in _TOTALS for cell in table.cells.row(row - table.first_row)):
        for column in frame.select(pl.col(pl.Float64)):
            above = column[:-1].drop_nans()
            if len(above) > 1 and column[-1] and math.isclose(column[-1], above.sum(), rel_tol=1e-4):
                raise ValueError(f"row {row} is the total of the rows above it; remove it")
