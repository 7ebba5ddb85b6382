"""Finding the columns that a model reads, and giving them their roles."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import polars as pl

from jaxbayes.inference.marginal.covariates import declared_levels
from jaxbayes.inference.mixed.formula import unitless
from jaxbayes.tables.input import cells
from jaxbayes.tables.input.columns import CELL, ROW, ROW_NAME, Columns, Table, numbered
from jaxbayes.tables.input.footnotes import refuse_notes
from jaxbayes.tables.input.header import find, folded, not_found
from jaxbayes.tables.input.totals import refuse_totals
from jaxbayes.tables.models import stand_ins
from jaxbayes.tables.models.catalogue import model_of
from jaxbayes.tables.models.record import Model
from jaxbayes.tables.options.schema import Settings, means_none
from jaxbayes.tables.roles import by_name
from jaxbayes.tables.roles.agreement import refuse_disagreement

_COMMA_NUMBER = r"^([+-]?\d+),(\d+([eE][+-]?\d+)?)$"
_DITTO_MARKS = ['"', '""', "''", "〃", "”", "“", "„", "″", '-"-']
_NONE = "; if it means that there is none, use --missing WORD"
_INEXACT = (
    "; a bound does not determine the se, and leaving such rows out would bias the fit; use lower with upper"
)
_WITHHELD = (
    "Cells with a --missing word were left out. If they were withheld for being small, "
    "the fit lacks the lowest counts, and its estimates are too high."
)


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
    if settings.per_row and table.is_file:
        for role, place in zip(numbered(CELL, table.header), range(len(table.header)), strict=True):
            if table.header[place] or table.cells.dtypes[place] != pl.Struct:  # which only repeats an index
                series[role], names[role] = (
                    _as_kept(table.cells.to_series(place), table.decimal),
                    table.header[place],
                )
    series[ROW] = pl.int_range(table.first_row, table.first_row + table.cells.height, eager=True)
    levels = {
        x.role: table.levels.get(place) or declared_levels(series[x.role]) for x, place in found.items()
    }
    columns = Columns(pl.DataFrame(series).filter(~cells.blank_rows(table.cells)), names, levels=levels)
    if not earlier_rows:
        if columns.frame.is_empty():
            raise ValueError("the table has a header but no rows")
        _refuse_other_rows(table, table.cells.lazy() if whole is None else whole, found, settings)

    numbers = [wanted for wanted in found if wanted.kind in ("number", "either")]
    columns = _without_missing_words(columns, [wanted.role for wanted in numbers], settings.missing)
    columns = _for_formula(columns, found) if settings.formula else columns
    frame = columns.frame.with_columns(_read(columns, wanted, table.decimal) for wanted in found)
    model = model_of(settings)
    if "group" not in names:
        frame = frame.with_columns(group=pl.int_range(1 + earlier_rows, frame.height + 1 + earlier_rows))
    elif not (past or model.labels or "group" in settings.columns):
        by_name.require_meant_pooling(table, Columns(frame, names), found.values(), settings)
    for role in (
        () if saved else [x.role for x in places if x.role in (*model.numbers, *model.stand_in_roles)]
    ):
        if frame[role].is_nan().all():
            raise ValueError(f"column {names.get(role, role)!r} holds no numbers")
    for role in [x.role for x in numbers if found[x] in table.merged and not x.role.startswith("covariate")]:
        raise ValueError(f"column {names[role]!r} has merged cells; unmerge them, and give each row its own")
    columns = stand_ins.converted(model, columns._replace(frame=frame), settings)
    if not past and whole is None:  # else the groups have more rows to come
        refuse_disagreement(columns)
    return columns


def _without_missing_words(columns: Columns, roles: list[str], words: Sequence[str]) -> Columns:
    frame = columns.frame
    marks = [cells.is_among(frame[x], words) for x in roles if words and cells.may_be_numbers(frame[x].dtype)]
    if not any(mark.any() for mark in marks):
        return columns
    frame = frame.with_columns(pl.when(~mark).then(frame[mark.name]).alias(mark.name) for mark in marks)
    return columns._replace(frame=frame, notes=[_WITHHELD])


def _for_formula(columns: Columns, found: Iterable[_Wanted]) -> Columns:
    """Truth values are labels, as in R. A time has no unit, and as a label it would hide a trend."""
    frame = columns.frame
    for role, name, kind, _ in found:
        if kind == "either" and frame[role].dtype.is_temporal():
            raise ValueError(unitless(str(name)))
        if frame[role].dtype == pl.Boolean and kind in ("either", "label") and role != "by":
            frame = frame.with_columns(frame[role].cast(pl.String).str.to_uppercase())
    return columns._replace(frame=frame)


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
            if by_name.is_meant(role, table.header[place].strip(), table.cells.to_series(place), settings):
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
    model, types = model_of(settings), table.cells.dtypes
    measured = (*model.numbers, *model.stand_in_roles, "weight")
    numbers = {
        x.role: at for x, at in found.items() if x.role in measured and cells.may_be_numbers(types[at])
    }
    labels = {x.role: at for x, at in found.items() if x.kind == "label"}
    if numbers and not settings.all_rows:
        refuse_notes(table, rows, numbers.values(), labels.values())
        refuse_totals(table, rows, numbers, labels, log=False)
        # A spreadsheet adds ratios up, and a meta-analysis pools their logs.
        if settings.log and not settings.formula:
            refuse_totals(table, rows, numbers, labels, log=True)


def _wanted(header: list[str], settings: Settings, saved: bool) -> Iterator[_Wanted]:
    model = model_of(settings)

    def remedy(flag: str) -> str:
        if settings.formula and flag != "--by" and not saved:
            return "correct the formula"
        return "the saved fit needs it" if saved else f"name the right one with {flag} NAME"

    if settings.by is not None:
        yield _Wanted("by", settings.by, "label", remedy("--by"))
    for role, name in zip(numbered("nest", settings.nest), settings.nest, strict=True):
        yield _Wanted(role, name, "label", remedy("--nest"))
    for role, name in zip(numbered("factor", settings.factors), settings.factors, strict=True):
        yield _Wanted(role, name, "label", remedy("--formula"))
    for role, name in zip(numbered("covariate", settings.covariates), settings.covariates, strict=True):
        if name in settings.categorical:
            yield _Wanted(role, name, "label", remedy("--categorical"))
        else:
            is_open = "categorical" in model.options and not saved
            yield _Wanted(role, name, "either" if is_open else "number", remedy("--covariate"))
    for role, name in zip(numbered("keep", settings.keep), settings.keep, strict=True):
        yield _Wanted(role, name, "anything", "name the right one with --keep NAME")
    for role, name in zip(numbered("summand", settings.summands), settings.summands, strict=True):
        yield _Wanted(role, name, "anything", "name the right one with --total NAME")
    yield from _wanted_by_model(header, settings, saved)


def _wanted_by_model(header: list[str], settings: Settings, saved: bool) -> Iterator[_Wanted]:
    model, titles = model_of(settings), set(map(folded, header))
    required = {*model.labels, *model.numbers, *settings.columns}
    if "total" in required:
        required.add("weight")
    series = filter(model.wildcard_covers, [*settings.columns, *(x.strip().casefold() for x in header)])
    usuals = [*(role for role in model.roles if not role.endswith("*")), *series]
    ways = {role: usual for usual in usuals for role in model.given_as(usual, settings, titles)}
    for role, usual in ways.items():
        name = settings.columns.get(role, role)
        assert name is not None
        if _is_off(role, header, settings):
            if role == "weight" and "total" in required:
                raise ValueError("a total is divided by its weight, so that cannot be switched off")
            continue
        remedy = _remedy(model, role, usual) if role in required or role != usual else None
        if role in ("group", *model.labels):
            yield _Wanted(role, name, "label", remedy)
        elif settings.formula and role == "value":
            yield from [] if saved else [_Wanted(role, name, "number", "correct the formula")]
        elif not saved:
            advice = f"; {model.advice}" if model.advice and role in model.numbers else ""
            yield _Wanted(role, name, "number", remedy and remedy + advice)
        elif role == "frequency" or (settings.formula and remedy):  # new rows can do without it
            yield _Wanted(role, name, "number", None)
        elif remedy:
            blank = f"; if these rows have none yet, use {role}=NA, and --history for their earlier rows"
            yield _Wanted(role, name, "number", remedy + blank if usual in model.numbers else remedy)


def _remedy(model: Model, role: str, usual: str) -> str:
    """With the stand-ins for this role alone."""
    others = [way.roles for way in model.stand_ins if way.replaces == (usual,) and role == usual]
    instead = ", or ".join(" with ".join(f"{x}=NAME" for x in way) for way in others)
    return f"name the right one with --column {role}=NAME{instead and f', or else {instead}'}"


def _is_off(role: str, header: list[str], settings: Settings) -> bool:
    """An empty name switches a role off, and so does `none` unless a column is called that."""
    model = model_of(settings)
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
    if wanted.kind == "anything":
        return _as_kept(given, decimal)
    if wanted.kind == "number":
        return cells.parse(columns, role, decimal, _INEXACT if role == "p" else _NONE)
    if wanted.kind == "either" and cells.holds_numbers(given):
        remedy = f", unlike others there; if they are all labels, use --categorical {wanted.name}"
        return cells.parse(columns, role, decimal, remedy)
    columns.refuse(role, cells.is_blank(given), "the label is empty")
    if given.dtype == pl.String:
        columns.refuse(role, given.is_in(_DITTO_MARKS), "{value} is a ditto mark; write the label out")
    return given.cast(pl.String) if role.startswith("covariate") else given


def _as_kept(given: pl.Series, decimal: str | None) -> pl.Series:
    """As typed, but a result's decimal mark is always a point."""
    return given if decimal == "." else given.str.replace(_COMMA_NUMBER, "${1}.${2}")
