"""Writing results: whole or not at all, and never over an input."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from jaxbayes.tables import workbooks
from jaxbayes.tables.job import PARQUET, Job

# What a spreadsheet would run as a formula, and the plain numbers among those.
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_NUMBER = r"^ *[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)? *$"


@contextlib.contextmanager
def staged(job: Job) -> Iterator[dict[str, Path]]:
    """A scratch path for each output file. They take their real names only if the block succeeds.

    An output that cannot be written is refused on entry, before any work is done.
    """
    sources = [os.fstat(sys.stdin.fileno()) if job.data == "-" else os.stat(job.data)]
    sources += [os.stat(job.config)] if job.config else []
    with contextlib.ExitStack() as stack:
        scratch, targets = {}, {name: Path(name).resolve() for name in job.files}
        for name, target in targets.items():
            if target.exists() and any(os.path.samestat(target.stat(), source) for source in sources):
                raise ValueError(f"writing {name} would overwrite the input")
            if not target.parent.is_dir():
                raise ValueError(f"the folder {target.parent} does not exist")
            if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
                raise ValueError(f"{name} exists, and is not a file that can be written")
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=target.parent, prefix=".jaxbayes-"))
            scratch[name] = Path(folder) / Path(name).name
        yield scratch
        for name, target in targets.items():
            if target.exists():
                shutil.copymode(target, scratch[name])
            scratch[name].replace(target)


def write(result: pl.DataFrame, path: Path | None) -> str:
    """Write in the format that the name asks for, or CSV to standard output. Returns a remark, if any."""
    suffix = path.suffix.lower() if path else ".csv"
    if path and suffix in PARQUET:
        result.write_parquet(path)
        return ""
    if path and suffix == ".xlsx":
        workbooks.write(result, path)
        return ""
    guarded = result.with_columns(_as_text(pl.col(pl.String)))
    guarded.columns = list(pl.DataFrame({"name": result.columns}).select(_as_text(pl.col("name")))["name"])
    if path:
        guarded.write_csv(path, separator="\t" if suffix == ".tsv" else ",")
    else:
        sys.stdout.buffer.write(guarded.write_csv().encode())
    remark = " Labels that a spreadsheet would run as formulas start with an apostrophe."
    return "" if guarded.equals(result) else remark


def _as_text(cells: pl.Expr) -> pl.Expr:
    risky = cells.str.contains(_FORMULA) & ~cells.str.contains(_NUMBER)
    return pl.when(risky).then("'" + cells).otherwise(cells).name.keep()
