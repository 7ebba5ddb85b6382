"""Writing results: whole or not at all, and never over an input."""

import contextlib
import itertools
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import polars as pl
import polars.selectors as cs
from polars.io.plugins import register_io_source

from jaxbayes.tables.options.job import PARQUET
from jaxbayes.tables.output import workbooks

# What a spreadsheet would run as a formula, and the plain numbers among those.
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_NUMBER = r"^ *[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)? *$"


@contextlib.contextmanager
def staged(files: Sequence[str], inputs: Sequence[str] = ()) -> Iterator[dict[str, Path]]:
    """A scratch path for each output file. They take their real names only if the block succeeds.

    An output that cannot be written is refused on entry, before any work is done.
    """
    sources = [os.fstat(sys.stdin.fileno()) if name == "-" else os.stat(name) for name in inputs]
    with contextlib.ExitStack() as stack:
        scratch, targets = {}, {name: Path(name).resolve() for name in files}
        for name, target in targets.items():
            if target.exists() and any(os.path.samestat(target.stat(), source) for source in sources):
                raise ValueError(f"writing {name} would overwrite the input")
            if any(Path(x).is_dir() and target.is_relative_to(Path(x).resolve()) for x in inputs):
                raise ValueError(f"writing {name} would add it to the input's folder")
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


def write(parts: Iterable[pl.DataFrame], path: Path | None) -> str:
    """Write in the format that the name asks for, or CSV to standard output. Returns a remark, if any."""
    suffix = path.suffix.lower() if path else ".csv"
    if path and suffix in PARQUET:
        _write_parquet(iter(parts), path)
        return ""
    if path and suffix == ".xlsx":
        workbooks.write(map(_with_plain_text, parts), path)
        return ""
    changed = False
    with open(path, "wb") if path else contextlib.nullcontext(sys.stdout.buffer) as file:
        for position, part in enumerate(map(_with_plain_text, parts)):
            guarded = part.with_columns(_as_text(pl.col(pl.String).exclude("status")))
            guarded.columns = list(
                pl.DataFrame({"name": part.columns}).select(_as_text(pl.col("name")))["name"]
            )
            changed |= not guarded.equals(part)
            options: Any = {"include_header": not position, "separator": "\t" if suffix == ".tsv" else ","}
            if path:
                guarded.write_csv(file, **options)
            else:  # Polars would hide a broken pipe in an error of its own
                file.write(guarded.write_csv(**options).encode())
    return " Labels that a spreadsheet would run as formulas start with an apostrophe." if changed else ""


def _write_parquet(parts: Iterator[pl.DataFrame], path: Path) -> None:
    """Polars cannot append to a Parquet file, but it can draw the parts itself."""
    first, failures = next(parts), []

    def source(*_: Any) -> Iterator[pl.DataFrame]:
        try:
            yield from itertools.chain([first], parts)
        except BaseException as error:  # which Polars would reword
            failures.append(error)

    try:
        register_io_source(source, schema=first.schema).sink_parquet(path)
    except pl.exceptions.PolarsError as error:
        raise ValueError(f"cannot write {path.name}: {str(error).splitlines()[0]}") from None
    if failures:
        raise failures[0]


def _with_plain_text(table: pl.DataFrame) -> pl.DataFrame:
    """Categories are text too, and so are durations, which may start with a minus sign. Lists become JSON."""
    for column in table:
        if column.dtype.is_extension():
            raise ValueError(
                f"column {column.name!r} has a type that only Parquet can hold; write that instead"
            )
    nested = [
        pl.Series(x.name, [None if v is None else json.dumps(v, default=str) for v in x.to_list()], pl.String)
        for x in table.select(cs.nested())
    ]
    raw = [
        pl.Series(x.name, [v if v is None else v.decode(errors="backslashreplace") for v in x], pl.String)
        for x in table.select(cs.binary())
    ]
    words = cs.by_dtype(pl.Categorical, pl.Enum).cast(pl.String)
    return table.with_columns(*nested, *raw, words, cs.duration().dt.to_string())


def _as_text(cells: pl.Expr) -> pl.Expr:
    risky = cells.str.contains(_FORMULA) & ~cells.str.contains(_NUMBER)
    return pl.when(risky).then("'" + cells).otherwise(cells).name.keep()
