"""Reading and writing tables."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import polars as pl

from jaxbayes.tables.columns import Table
from jaxbayes.tables.settings import Job

_PARQUET = (".parquet", ".pq")
_WRITABLE = (".csv", ".tsv", *_PARQUET)
_LAYOUT_HINT = "if the fields are split otherwise or the header is lower down, use --separator or --skip-rows"
# What a spreadsheet would run as a formula, and the plain numbers among those.
_FORMULA = r"^[=+\-@\t\r]"
_NUMBER = r"^[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def read(job: Job) -> Table:
    """The job's data. Text stays text until a column is given a role."""
    path = Path(job.data)
    content = sys.stdin.buffer.read() if job.data == "-" else path.read_bytes()
    try:
        if path.suffix.lower() in _PARQUET:
            return Table.from_frame(pl.read_parquet(content))
        cells = pl.read_csv(
            _as_utf8(content, job),
            has_header=False,
            infer_schema=False,
            separator=_separator(path, job.separator),
            skip_lines=job.skip_rows,
        )
    except pl.exceptions.NoDataError:
        raise ValueError(f"{job.data} holds no rows") from None
    except pl.exceptions.PolarsError as error:
        hint = "" if path.suffix.lower() in _PARQUET else f"; {_LAYOUT_HINT}"
        raise ValueError(f"cannot read {job.data}: {str(error).splitlines()[0]}{hint}") from None
    return Table(
        [name or "" for name in cells.row(0)], cells[1:], first_row=job.skip_rows + 2, hint=_LAYOUT_HINT
    )


def check_output(job: Job) -> None:
    """Refuse an output that cannot be written, before any work is done."""
    if job.out is None or job.out == "-":
        return
    out = Path(job.out)
    if out.suffix.lower() not in _WRITABLE:
        raise ValueError(f"the result's name must end in {', '.join(_WRITABLE)}, but got {job.out!r}")
    if not out.parent.is_dir():
        raise ValueError(f"the folder {out.parent} does not exist")
    source = os.fstat(sys.stdin.fileno()) if job.data == "-" else Path(job.data).stat()
    if out.exists() and os.path.samestat(out.stat(), source):
        raise ValueError(f"the result would overwrite the data in {job.out}")


def write(result: pl.DataFrame, out: str) -> str:
    """Write the whole result or none of it, and say what was written."""
    path, note = Path(out), ""
    if path.suffix.lower() not in _PARQUET:
        guarded = result.with_columns(_as_text(pl.col(pl.String)))
        guarded.columns = list(
            pl.DataFrame({"name": result.columns}).select(_as_text(pl.col("name")))["name"]
        )
        if not guarded.equals(result):
            note = " Labels that a spreadsheet would run as formulas start with an apostrophe."
        result = guarded
    if out == "-":
        sys.stdout.buffer.write(result.write_csv().encode())
    else:
        target = path.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".jaxbayes-") as folder:
            partial = Path(folder) / target.name
            if path.suffix.lower() in _PARQUET:
                result.write_parquet(partial)
            else:
                result.write_csv(partial, separator=_separator(path, None))
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
    return f"Wrote {result.height:,} rows to {'standard output' if out == '-' else out}.{note}"


def _as_text(cells: pl.Expr) -> pl.Expr:
    risky = cells.str.contains(_FORMULA) & ~cells.str.contains(_NUMBER)
    return pl.when(risky).then("'" + cells).otherwise(cells).name.keep()


def _as_utf8(content: bytes, job: Job) -> bytes:
    try:
        return content.decode(job.encoding).encode()
    except UnicodeError:
        raise ValueError(
            f"{job.data} is not {job.encoding} text; "
            "save it as CSV, or name its --encoding, such as cp1252 or utf-16"
        ) from None
    except LookupError:
        raise ValueError(f"{job.encoding!r} is not an encoding") from None


def _separator(path: Path, given: str | None) -> str:
    if given is None:
        return "\t" if path.suffix.lower() == ".tsv" else ","
    separator = "\t" if given in ("tab", r"\t") else given
    if len(separator.encode()) != 1:
        raise ValueError(f"the separator must be one ASCII character or 'tab', but got {given!r}")
    return separator
