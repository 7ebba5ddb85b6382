"""A sheet of an Excel workbook as a table."""

import collections
import datetime
import io
import itertools
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import polars as pl
lazy import openpyxl
lazy from openpyxl.utils.cell import range_boundaries

from jaxbayes.tables.input.cells import UNCALCULATED
from jaxbayes.tables.input.columns import Table
from jaxbayes.tables.input.skipping import notes_on_footer
from jaxbayes.tables.options.job import Job
from jaxbayes.tables.wording import choose, counted

_STALE = re.compile(rb'fullCalcOnLoad="(1|true)"|calcOnSave="(0|false)"')
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_HIDDEN = re.compile(rb'<(?:\w+:)?row (?=[^>]*\bhidden="(?:1|true)")[^>]*?\br="(\d+)"')


def read(name: str, job: Job) -> Table:
    """One sheet, with each cell as the text that keeps its value exactly."""
    content, decimal = Path(name).read_bytes(), job.decimal or "."
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles, which do not matter here
        try:
            sheet, names = _sheet(content, job.sheet, data_only=False)
            values = [list(row) for row in sheet.iter_rows(values_only=True)]
            if any(map(_may_be_formula, itertools.chain.from_iterable(values))):
                _fill_in_results(values, _sheet(content, sheet.title, data_only=True)[0], _is_stale(content))
            with sheet._get_source() as source:  # openpyxl's quick reader skips a sheet's layout
                markup = source.read()
        except Exception as error:  # a damaged workbook can raise nearly anything
            raise ValueError(f"cannot read {name} as a workbook: {error}") from None
    rows = enumerate(values[job.skip_rows :], job.skip_rows + 1)
    header_row, header = next(((n, row) for n, row in rows if any(row)), (0, []))
    # The first column may hold row names under an empty heading.
    named = [place for place, title in enumerate(header) if title is not None or place == 0]
    if not named:
        raise ValueError(f"sheet {sheet.title!r} of {name} holds no rows; name another with --sheet")
    merged, notes = _fill_merged(values, markup, header_row), []
    hint = "if there are rows above the header, use --skip-rows"
    if job.sheet is None and len(names) > 1:
        others = ", ".join(map(repr, names[1:]))
        hint += f"; for {others}, --sheet"
        notes.append(f"Only sheet {sheet.title!r} was read; --sheet can name {others}.")
    if job.skip_footer:
        filled = (
            n
            for n in range(len(values), 0, -1)
            if any(str(x).strip() for x in values[n - 1] if x is not None)
        )
        end = max(next(filled, 0) - job.skip_footer, header_row)
        notes += notes_on_footer([[_text(x, decimal) for x in row] for row in values[end:]], name, job)
        del values[end:]
    notes += _hide(values, markup, header_row, job)
    cells = [[_text(row[i], decimal) if i < len(row) else None for i in named] for row in values[header_row:]]
    frame = pl.DataFrame(cells, {str(place): pl.String for place in named}, orient="row")
    titles = ["" if header[i] is None else str(header[i]) for i in named]
    spanning = [place for place, column in enumerate(named) if column in merged]
    return Table(titles, frame, header_row + 1, hint, decimal, notes, job.skip_footer, merged=spanning)


def _fill_merged(values: list[list[Any]], markup: bytes, header_row: int) -> set[int]:
    """A cell that spans rows holds for each of them. Returns the columns that have one."""
    columns = set()
    for left, top, right, bottom in (range_boundaries(x.decode()) for x in _MERGED.findall(markup)):
        if (
            left == right
            and header_row < top < len(values)
            and values[top - 1][left - 1 : left] not in ([], [None])
        ):
            columns.add(left - 1)
            for row in values[top:bottom]:
                row += [None] * (left - len(row))
                row[left - 1] = values[top - 1][left - 1]
    return columns


def _hide(values: list[list[Any]], markup: bytes, header_row: int, job: Job) -> list[str]:
    """Blank the hidden rows if the job asks for it. Returns what the summary should say."""
    numbers = (int(number) for number in _HIDDEN.findall(markup))
    hidden = [number for number in numbers if header_row < number <= len(values) and any(values[number - 1])]
    for number in hidden if job.skip_hidden else ():
        values[number - 1].clear()
    outcome = "they were left out" if job.skip_hidden else "they count too, unless you add --skip-hidden"
    return (
        [f"The sheet hides {counted(len(hidden), 'row')}, from row {hidden[0]}: {outcome}."] if hidden else []
    )


def _sheet(content: bytes, name: str | None, data_only: bool) -> tuple[Any, list[str]]:
    """A sheet, with its formulas or with their results, and the names of all sheets."""
    book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=data_only)
    names = [sheet.title for sheet in sorted(book.worksheets, key=lambda x: x.sheet_state != "visible")]
    sheet = book[choose(name, names, "sheet of the workbook")]
    sheet.reset_dimensions()  # some programs state too few rows
    return sheet, names


def _may_be_formula(value: Any) -> bool:
    """Array and table formulas are objects that refer to a range."""
    return value.startswith("=") if isinstance(value, str) else hasattr(value, "ref")


def _is_stale(content: bytes) -> bool:
    """Whether the writer left the calculating to the reader. openpyxl says so of any workbook."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        parts = (archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml"))
        return any(map(_STALE.search, parts))


def _fill_in_results(values: list[list[Any]], results: Any, is_stale: bool) -> None:
    """openpyxl saves no result for a formula, and XlsxWriter saves 0 for all that it is given none for."""
    formulas = collections.defaultdict(list)
    for row, saved in zip(values, results.iter_rows(), strict=True):
        for place in [place for place, value in enumerate(row) if _may_be_formula(value)]:
            cell = saved[place]
            if cell.value != row[place]:  # else it is text
                formulas[place].append(row)
                row[place] = UNCALCULATED if cell.value is None and cell.data_type != "str" else cell.value
    for place, rows in formulas.items():
        if is_stale and all(row[place] in (0, datetime.time(), UNCALCULATED) for row in rows):
            for row in rows:
                row[place] = UNCALCULATED


def _text(value: Any, decimal: str) -> str | None:
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace(".", decimal)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return None if value is None else str(value)
