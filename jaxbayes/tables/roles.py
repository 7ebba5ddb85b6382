"""Finding the columns that a model reads, and giving them their roles."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import polars as pl

from jaxbayes.tables import cells, claims
from jaxbayes.tables.agreement import refuse_disagreement
from jaxbayes.tables.columns import ROW, ROW_NAME, Columns, Table, numbered
from jaxbayes.tables.footnotes import refuse_notes
from jaxbayes.tables.header import find, not_found
from jaxbayes.tables.settings import MODELS, Settings, means_none
from jaxbayes.tables.totals import refuse_totals

_COMMA_NUMBER = r"^([+-]?\d+),(\d+([eE][+-]?\d+)?)$"
_DITTO_MARKS = ['"', '""', "''", "〃", "”", "“", "„", "″", '-"-']


class _Wanted(NamedTuple):
    """A column to look for."""

    role: str
    name: str | float
    kind: Literal["label", "number", "either", "anything"]
    remedy: str | None
    """What to do if it is absent, or None if it may be."""


def assign_roles(
    table: Table,
    settings: Settings,
    *,
    saved: bool = False,
    past: bool = False,
    whole: pl.LazyFrame | None = None,
    earlier_rows: int = 0,
) -> Columns:
    """Labels stay as typed, numbers are parsed, and only wholly blank rows are dropped.

    The settings of a `saved` fit name all its columns, and say which covariates are categorical. Its `past`
    rows take no `--column`, so nothing is asked about their columns. If the table is a batch, `whole` has the
    cells of all batches, and `earlier_rows` counts the rows before it.
    """
    places = _locate(table, settings, saved, past)
    series = {
        wanted.role: pl.repeat(cells.constant(wanted.name), table.cells.height, eager=True)
        if place is None
        else table.cells.to_series(place)
        for wanted, place in places.items()
    }
    found = {wanted: place for wanted, place in places.items() if place is not None}
    names = {wanted.role: table.header[place].strip() for wanted, place in found.items()}
    # R and pandas write their row names under an empty name. They may repeat, so they pool nothing.
    if "group" not in names and table.header[:1] == [""] and not cells.is_blank(table.cells[:, 0]).all():
        series[ROW_NAME], names[ROW_NAME] = table.cells.to_series(0), "group"
    series[ROW] = pl.int_range(table.first_row, table.first_row + table.cells.height, eager=True)
    columns = Columns(pl.DataFrame(series).filter(~cells.blank_rows(table.cells)), names)
    if not earlier_rows:
        if columns.frame.is_empty():
            raise ValueError("the table has a header but no rows")
        _refuse_other_rows(table, table.cells.lazy() if whole is None else whole, found, settings)

    frame = columns.frame.with_columns(_read(columns, wanted, table.decimal) for wanted in found)
    model = MODELS[settings.model]
    if "group" not in names:
        frame = frame.with_columns(group=pl.int_range(1, frame.height + 1) + earlier_rows)
    elif not (past or model.labels or "group" in settings.columns):
        claims.require_meant_pooling(table, Columns(frame, names), found.values(), settings)
    for role in model.stand_ins.keys() & settings.columns.keys():
        frame = frame.with_columns(_converted(Columns(frame, names), role).alias(model.stand_ins[role]))
    for role in () if saved else [model.given_as(role, settings.columns) for role in model.numbers]:
        if frame[role].is_nan().all():
            raise ValueError(f"column {names.get(role, role)!r} holds no numbers")
    if not past and whole is None:  # else the groups have more rows to come
        refuse_disagreement(Columns(frame, names))
    return Columns(frame, names)


def _locate(table: Table, settings: Settings, saved: bool, past: bool) -> dict[_Wanted, int | None]:
    """The place of each role's column, or None for a number that holds for all rows."""
    places: dict[_Wanted, int | None] = {}
    wishes = list(_wanted(table.header, settings, saved))
    unasked = [x for x in wishes if x.remedy is None and x.role not in settings.columns]
    taken = {find(table.header, str(x.name)) for x in wishes if x not in unasked and x.kind != "anything"}
    for wanted in wishes:
        role, place = wanted.role, find(table.header, str(wanted.name))
        if place is not None and wanted in unasked:
            if place in taken or (past and role != "group"):
                continue
            if claims.is_meant(role, table.header[place].strip(), table.cells.to_series(place)):
                places[wanted] = place
        elif place is not None or (
            wanted.kind == "number" and role in settings.columns and cells.constant(wanted.name) is not None
        ):
            places[wanted] = place
        elif wanted.remedy is not None:
            # Once a column is found, the header was read correctly.
            is_read = any(place is not None for place in places.values())
            raise not_found(table._replace(hint="") if is_read else table, str(wanted.name), wanted.remedy)
    return places


def _refuse_other_rows(
    table: Table, rows: pl.LazyFrame, found: dict[_Wanted, int], settings: Settings
) -> None:
    """Raise for notes and totals."""
    model, types = MODELS[settings.model], table.cells.dtypes
    measured = (*model.numbers, *model.stand_ins, "weight")
    numbers = {
        x.role: at for x, at in found.items() if x.role in measured and cells.may_be_numbers(types[at])
    }
    labels = {x.role: at for x, at in found.items() if x.kind == "label"}
    if numbers and not table.all_rows:
        refuse_notes(table, rows, numbers.values(), labels.values())
        refuse_totals(table, rows, numbers, labels)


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
        if _is_off(role, header, settings):
            if role == "weight" and "total" in required:
                raise ValueError("a total is divided by its weight, so that cannot be switched off")
            continue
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


def _is_off(role: str, header: list[str], settings: Settings) -> bool:
    """An empty name switches a role off, and so does `none` unless a column is called that."""
    model = MODELS[settings.model]
    name = settings.columns.get(
        role, settings.columns.get("cov_*", role) if model.wildcard_covers(role) else role
    )
    if name == "" and not model.can_do_without(role):
        raise ValueError(f"the {settings.model} model cannot do without {role}; use --column {role}=NAME")
    return model.can_do_without(role) and means_none(name) and (name == "" or find(header, str(name)) is None)


def _read(columns: Columns, wanted: _Wanted, decimal: str | None) -> pl.Series:
    role, given = wanted.role, columns.frame[wanted.role]
    if given.dtype == pl.String:
        problem = "its formula was never calculated; recalculate the workbook in a spreadsheet, and save it"
        columns.refuse(role, given == cells.UNCALCULATED, problem)
    if wanted.kind == "anything":  # but a result's decimal mark is always a point
        return given if decimal == "." else given.str.replace(_COMMA_NUMBER, "${1}.${2}")
    if wanted.kind == "number":
        return cells.parse(columns, role, decimal)
    if wanted.kind == "either" and cells.holds_numbers(given):
        remedy = f", unlike others there; if they are all labels, use --categorical {wanted.name}"
        return cells.parse(columns, role, decimal, remedy)
    columns.refuse(role, cells.is_blank(given), "the label is empty")
    if given.dtype == pl.String:
        columns.refuse(role, given.is_in(_DITTO_MARKS), "{value} is a ditto mark; write the label out")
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
