"""From a file to a table. Text stays text until a column is given a role."""

import contextlib
import csv
import io
import itertools
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import polars as pl

from jaxbayes.tables import pandas_metadata, workbooks
from jaxbayes.tables.columns import Table
from jaxbayes.tables.job import PARQUET, Job

BATCH_ROWS = 2**19
_LAYOUT_HINT = (
    "if there are lines above the header, use --skip-rows; if fields are split otherwise, --separator"
)
_ROW_NAMES_HINT = "if each row starts with a name, as R's write.table leaves it, use --row-names"


class Batches(NamedTuple):
    """A file, some rows at a time."""

    tables: Iterator[Table]
    rows: int

    @property
    def number(self) -> int:
        """How many tables there are."""
        return -(-self.rows // BATCH_ROWS)


def read(job: Job) -> Table:
    """All the job's data."""
    with _opened(job.data, job, io.BytesIO()) as (table, cells):
        return table._replace(cells=cells.collect())


@contextlib.contextmanager
def in_batches(name: str, job: Job, folder: Path) -> Iterator[Batches]:
    """One of the job's files. Text is first copied to the folder."""
    with open(tempfile.mkstemp(dir=folder)[0], "w+b") as copy, _opened(name, job, copy) as (table, cells):
        rows = cells.select(pl.len()).collect().item()

        def batches() -> Iterator[Table]:
            row = table.first_row
            for batch in (
                cells.collect_batches(chunk_size=BATCH_ROWS) if rows > BATCH_ROWS else [cells.collect()]
            ):
                yield table._replace(cells=batch, first_row=row)
                row += batch.height

        yield Batches(batches(), rows)


@contextlib.contextmanager
def _opened(name: str, job: Job, copy: IO[bytes]) -> Iterator[tuple[Table, pl.LazyFrame]]:
    """The table without its cells, and those, which the block may read."""
    suffix = Path(name).suffix.lower()
    if suffix == ".xlsx":
        table = workbooks.read(name, job)
        yield table, table.cells.lazy()
        return
    with contextlib.nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as file:
        try:
            if suffix in PARQUET:
                yield pandas_metadata.scan_parquet(Path(name).resolve())
            else:
                with _text(file, copy, job) as found:
                    yield found
        except UnicodeError:
            raise ValueError(
                f"{name} is not {job.encoding} text; "
                "save it as CSV or .xlsx, or name its --encoding, such as cp1252 or utf-16"
            ) from None
        except pl.exceptions.NoDataError:
            raise ValueError(f"{name} holds no rows") from None
        except pl.exceptions.PolarsError as error:
            hint = "" if suffix in PARQUET else f"; {_LAYOUT_HINT}"
            raise ValueError(f"cannot read {name}: {str(error).splitlines()[0]}{hint}") from None


@contextlib.contextmanager
def _text(file: IO[bytes], copy: IO[bytes], job: Job) -> Iterator[tuple[Table, pl.LazyFrame]]:
    """Polars reads only UTF-8, so it gets a copy in that, which starts at the header."""
    try:
        lines = io.TextIOWrapper(file, job.encoding)
    except LookupError:
        raise ValueError(f"{job.encoding!r} is not an encoding") from None
    below_title = itertools.islice(enumerate(lines, 1), job.skip_rows, None)
    header_row, header = next(((n, x) for n, x in below_title if x.lstrip("\ufeff").strip()), (0, ""))
    separator = job.separator or _separator(header)
    if job.row_names:
        header = separator + header.lstrip("\ufeff")
    copy.writelines(map(str.encode, itertools.chain([header], iter(lambda: lines.read(2**20), ""))))
    # Spreadsheets write semicolons where the comma is taken, as R's read.csv2 also assumes.
    decimal = job.decimal or (None if separator == ";" else ".")
    notes = [] if decimal else ["Fields are split by semicolons, so a comma in a number is its decimal mark."]
    try:
        copy.seek(0)
        cells = pl.scan_csv(copy, has_header=False, infer_schema=False, separator=separator)
        names = [name or "" for name in cells.head(1).collect().row(0)]
        yield Table(names, pl.DataFrame(), header_row + 1, _LAYOUT_HINT, decimal, notes), cells.slice(1)
    except pl.exceptions.PolarsError:
        copy.seek(0)
        _refuse_long_row(map(bytes.decode, copy), separator, header_row)
        raise


def _refuse_long_row(lines: Iterable[str], separator: str, header_row: int) -> None:
    """Polars does not say which row it stumbled on."""
    with contextlib.suppress(csv.Error):
        widths = map(len, csv.reader(lines, delimiter=separator))
        expected = next(widths, 0)
        for row, width in enumerate(widths, header_row + 1):
            if width > expected:
                hint = f"; {_ROW_NAMES_HINT}" if (row, width) == (header_row + 1, expected + 1) else ""
                raise ValueError(
                    f"row {row} has {width} fields, but the header in row {header_row} has {expected}; "
                    f"{_LAYOUT_HINT}{hint}"
                )


def _separator(header: str) -> str:
    try:
        return csv.Sniffer().sniff(header[:2000], ",;\t|").delimiter
    except csv.Error:
        return ","  # a header of one column, or a title
