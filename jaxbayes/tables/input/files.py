"""From a file to a table. Text stays text until a column is given a role."""

import bz2
import contextlib
import csv
import gzip
import io
import itertools
import lzma
import os
import signal
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import polars as pl

from jaxbayes.tables.input import delimited, parquet, skipping, workbooks
from jaxbayes.tables.input.columns import Table
from jaxbayes.tables.options.job import WHITESPACE, Job, is_parquet

BATCH_ROWS = 2**19
BLOCK_CHARACTERS = 2**20
_COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".bgz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SPACED_FIELD = r'"(?:[^"\\]|\\.|"")*"|[^ \t]+'


class Batches(NamedTuple):
    """A file, some rows at a time."""

    table: Table
    """Without its cells."""
    cells: pl.LazyFrame
    rows: int

    @property
    def number(self) -> int:
        """How many tables there are."""
        return -(-self.rows // BATCH_ROWS)

    def tables(self) -> Iterator[Table]:
        """Each batch, with the number of its first row."""
        row = self.table.first_row
        for batch in (
            self.cells.collect_batches(chunk_size=BATCH_ROWS) if self.number > 1 else [self.cells.collect()]
        ):
            yield self.table._replace(cells=batch, first_row=row)
            row += batch.height


def read(job: Job) -> Table:
    """All the job's data."""
    with _opened(job.data, job, io.BytesIO()) as (table, cells):
        return table._replace(cells=skipping.without_matches(table, cells, job.data, job).collect())


@contextlib.contextmanager
def in_batches(name: str, job: Job, folder: Path) -> Iterator[Batches]:
    """One of the job's files. Text is first copied to the folder."""
    with open(tempfile.mkstemp(dir=folder)[0], "w+b") as copy, _opened(name, job, copy) as (table, cells):
        rows = cells.select(pl.len()).collect().item()
        yield Batches(table, skipping.without_matches(table, cells, name, job), rows)


@contextlib.contextmanager
def _opened(name: str, job: Job, copy: IO[bytes]) -> Iterator[tuple[Table, pl.LazyFrame]]:
    """The table without its cells, and those, which the block may read."""
    path = Path(name)
    try:
        if name != "-" and is_parquet(name):
            yield parquet.scan_parquet(path.resolve(strict=True))
        elif path.suffix.lower() == ".xlsx":
            table = workbooks.read(name, job)
            yield table, table.cells.lazy()
        else:
            with _bytes_of(name) as file:
                found = _text(name, file, copy, job)
            yield found
    except UnicodeError:
        raise ValueError(
            f"{name} is not {job.encoding} text; "
            "save it as CSV or .xlsx, or name its --encoding, such as cp1252 or utf-16"
        ) from None
    except pl.exceptions.NoDataError:
        raise ValueError(f"{name} holds no rows") from None
    except pl.exceptions.PolarsError as error:
        hint = "" if is_parquet(name) else f"; {delimited.LAYOUT_HINT}"
        raise ValueError(f"cannot read {name}: {str(error).splitlines()[0]}{hint}") from None


@contextlib.contextmanager
def _bytes_of(name: str) -> Iterator[IO[bytes]]:
    if name == "-" and os.name == "posix":  # Polars' handler would resume the wait after Ctrl-C
        signal.siginterrupt(signal.SIGINT, True)
    opener = _COMPRESSED.get(Path(name).suffix.lower(), open)
    with contextlib.nullcontext(sys.stdin.buffer) if name == "-" else opener(name, "rb") as file:
        try:
            yield file
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"cannot read {name}: {error}") from None


def _text(name: str, file: IO[bytes], copy: IO[bytes], job: Job) -> tuple[Table, pl.LazyFrame]:
    """Polars gets a copy in UTF-8 and standard CSV, from the header to the footer."""
    try:
        lines = io.TextIOWrapper(file, job.encoding)
    except LookupError:
        raise ValueError(f"{job.encoding!r} is not an encoding") from None
    below_title = itertools.islice(enumerate(lines, 1), job.skip_rows, None)
    header_row, header = next(((n, x) for n, x in below_title if x.lstrip("\ufeff").strip()), (0, ""))
    header, separator = header.lstrip("\ufeff"), job.separator or _separator(header, name)
    footer: list[str] = []
    blocks: Iterator[str]
    if separator == WHITESPACE:
        separator, blocks = "\t", map(_with_tabs, _blocks('"" ' * job.row_names + header, lines))
    else:
        blocks = _blocks(separator * job.row_names + header, lines)
    if job.skip_footer:
        blocks = skipping.without_last_lines(blocks, job.skip_footer, delimited.blanks(separator), footer)
    try:
        copy.writelines(delimited.regular_text(blocks, separator, header_row, job))
    except ValueError as error:
        if name != job.history or isinstance(error, UnicodeError):
            raise
        raise ValueError(f"in the history, {error}") from None
    copy.seek(0)
    cells = pl.scan_csv(copy, has_header=False, infer_schema=False, separator=separator)
    names = [name or "" for name in cells.head(1).collect().row(0)]
    # Spreadsheets write semicolons where the comma is taken, as R's read.csv2 also assumes.
    decimal = job.decimal or (None if separator == ";" else ".")
    notes = [] if decimal else ["Fields are split by semicolons, so a comma in a number is its decimal mark."]
    notes += skipping.notes_on_footer(list(map(delimited.Splitter(separator).alone, footer)), name, job)
    table = Table(
        names, pl.DataFrame(), header_row + 1, delimited.LAYOUT_HINT, decimal, notes, footer=job.skip_footer
    )
    return table, cells.slice(1)


def _blocks(header: str, lines: IO[str]) -> Iterator[str]:
    """Whole lines, each with its ending."""
    block = header + lines.read(BLOCK_CHARACTERS)
    while block := block + lines.readline():
        yield block if block.endswith("\n") else block + "\n"
        block = lines.read(BLOCK_CHARACTERS)


def _with_tabs(block: str) -> str:
    """One tab for each run of spaces between fields."""
    return "\n".join(pl.Series(block.split("\n")).str.extract_all(_SPACED_FIELD).list.join("\t"))


def _separator(header: str, name: str) -> str:
    if "\t" in header and {".tsv", ".tab"} & {*Path(name.lower()).suffixes}:
        return "\t"
    try:
        return csv.Sniffer().sniff(header[:2000], ",;\t|").delimiter
    except csv.Error:
        return ","  # a header of one column, or a title
