"""Excel workbooks, in and out."""

import datetime
import io
import math
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import polars as pl

from jaxbayes.tables import numerals
from jaxbayes.tables.columns import Table
from jaxbayes.tables.job import Job
from jaxbayes.tables.settings import choose

MAX_ROWS = 2**20 - 1
MAX_CHARACTERS = 2**15 - 1
_INSTEAD = "write CSV or Parquet instead"


def read(name: str, job: Job) -> Table:
    """One sheet, with each cell as the text that keeps its value exactly."""
    import openpyxl

    content, decimal = Path(name).read_bytes(), job.decimal or "."
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles, which do not matter here
        try:
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            visible_first = sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible")
            names = [sheet.title for sheet in visible_first]
            sheet = book[choose(job.sheet, names, "sheet of the workbook")]
            sheet.reset_dimensions()  # some programs state too few rows
            rows = enumerate(sheet.iter_rows(min_row=job.skip_rows + 1, values_only=True), job.skip_rows + 1)
            header_row, header = next(((n, row) for n, row in rows if any(row)), (0, ()))
            # The first column may hold row names under an empty heading.
            named = [place for place, title in enumerate(header) if title is not None or place == 0]
            cells = [[_text(row[i], decimal) if i < len(row) else None for i in named] for _, row in rows]
        except Exception as error:  # a damaged workbook can raise nearly anything
            raise ValueError(f"cannot read {name} as a workbook: {error}") from None
    if not named:
        raise ValueError(f"sheet {sheet.title!r} of {name} holds no rows; name another with --sheet")
    frame = pl.DataFrame(cells, {str(place): pl.String for place in named}, orient="row")
    hint, notes = "if there are rows above the header, use --skip-rows", []
    if job.sheet is None and len(names) > 1:
        others = ", ".join(map(repr, names[1:]))
        hint += f"; for {others}, --sheet"
        notes.append(f"Only sheet {sheet.title!r} was read; --sheet can name {others}.")
    titles = ["" if header[i] is None else str(header[i]) for i in named]
    return Table(titles, frame, header_row + 1, hint, decimal, notes)


def _text(value: Any, decimal: str) -> str | None:
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace(".", decimal)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return None if value is None else str(value)


def write(parts: Iterable[pl.DataFrame], path: Path) -> None:
    """Labels become text cells, so none is run as a formula or read as a number."""
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    result = pl.DataFrame()
    for part in parts:
        if (result := pl.concat([result, part], how="diagonal")).height > MAX_ROWS:
            raise ValueError(f"a sheet holds {MAX_ROWS:,} rows, but the result has more; {_INSTEAD}")
    result, formats = numerals.typed(result)
    texts = (text for column in result.select(pl.col(pl.String)) for text in column.unique().drop_nulls())
    for text in (*result.columns, *texts):
        if len(text) > MAX_CHARACTERS or ILLEGAL_CHARACTERS_RE.search(text):
            raise ValueError(
                f"a cell cannot hold {text[:40]!r}, for its length or its characters; {_INSTEAD}"
            )
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("result")
    sheet.freeze_panes = "A2"

    def cell(value: Any, number_format: str | None = None) -> Any:
        if value is None:
            return None
        is_number = isinstance(value, float) and math.isfinite(value)
        if is_number and not number_format:
            return value
        exact = WriteOnlyCell(sheet, str(value))  # openpyxl would round a number to 16 digits
        exact.data_type = "n" if is_number else "s"
        if number_format:
            exact.number_format = number_format
        return exact

    sheet.append(list(map(cell, result.columns)))
    for row in result.iter_rows():
        sheet.append(list(map(cell, row, formats)))
    book.save(path)
