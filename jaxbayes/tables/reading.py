"""From a file to a table. Text stays text until a column is given a role."""

import contextlib
import csv
import io
import itertools
import sys
from pathlib import Path

import polars as pl

from jaxbayes.tables import workbooks
from jaxbayes.tables.columns import Table
from jaxbayes.tables.job import PARQUET, Job

_LAYOUT_HINT = (
    "if there are lines above the header, use --skip-rows; if fields are split otherwise, --separator"
)


def read(job: Job) -> Table:
    """The job's data."""
    content = sys.stdin.buffer.read() if job.data == "-" else Path(job.data).read_bytes()
    suffix = Path(job.data).suffix.lower()
    if suffix == ".xlsx":
        return workbooks.read(content, job)
    if job.sheet is not None:
        raise ValueError("--sheet is for .xlsx files")
    try:
        return Table.from_frame(pl.read_parquet(content)) if suffix in PARQUET else _read_text(content, job)
    except pl.exceptions.NoDataError:
        raise ValueError(f"{job.data} holds no rows") from None
    except pl.exceptions.PolarsError as error:
        hint = "" if suffix in PARQUET else f"; {_LAYOUT_HINT}"
        raise ValueError(f"cannot read {job.data}: {str(error).splitlines()[0]}{hint}") from None


def _read_text(content: bytes, job: Job) -> Table:
    try:
        lines = io.TextIOWrapper(io.BytesIO(content), job.encoding)
        nonblank = ((n, x) for n, x in enumerate(lines, 1) if x.lstrip("\ufeff").strip())
        header_row, header = next(itertools.dropwhile(lambda x: x[0] <= job.skip_rows, nonblank), (0, ""))
        text = header + lines.read()
    except UnicodeError:
        raise ValueError(
            f"{job.data} is not {job.encoding} text; "
            "save it as CSV or .xlsx, or name its --encoding, such as cp1252 or utf-16"
        ) from None
    except LookupError:
        raise ValueError(f"{job.encoding!r} is not an encoding") from None
    separator = job.separator or _separator(header)
    try:
        cells = pl.read_csv(text.encode(), has_header=False, infer_schema=False, separator=separator)
    except pl.exceptions.PolarsError:
        _refuse_long_row(text, separator, header_row)
        raise
    # Spreadsheets write semicolons where the comma is taken, as R's read.csv2 also assumes.
    decimal = job.decimal or (None if separator == ";" else ".")
    notes = [] if decimal else ["Fields are split by semicolons, so a comma in a number is its decimal mark."]
    names = [name or "" for name in cells.row(0)]
    return Table(names, cells[1:], header_row + 1, _LAYOUT_HINT, decimal, notes)


def _refuse_long_row(text: str, separator: str, header_row: int) -> None:
    """Polars does not say which row it stumbled on."""
    with contextlib.suppress(csv.Error):
        widths = map(len, csv.reader(io.StringIO(text), delimiter=separator))
        expected = next(widths, 0)
        for row, width in enumerate(widths, header_row + 1):
            if width > expected:
                raise ValueError(
                    f"row {row} has {width} fields, but the header in row {header_row} has {expected}; "
                    + _LAYOUT_HINT
                )


def _separator(header: str) -> str:
    try:
        return csv.Sniffer().sniff(header[:2000], ",;\t|").delimiter
    except csv.Error:
        return ","  # a header of one column, or a title
