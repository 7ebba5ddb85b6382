"""Which rows a saved fit has counted already. It knows each slice's by a digest of their numbers."""

from collections.abc import Iterable, Mapping

import numpy as np
import polars as pl

from jaxbayes.numerics.digest import row_hashes
from jaxbayes.tables.input.columns import ROW, Columns
from jaxbayes.tables.input.spelling import as_saved
from jaxbayes.tables.models.catalogue import model_of
from jaxbayes.tables.options.schema import Settings

COUNTED = "counted"
"""The column that marks those rows."""
_SUMS = ["count", "first", "second"]

Digests = dict[str, list[int]]
"""For each slice, or for "" without `--by`: the number of rows with data, and two sums of their hashes."""


def digests(columns: Columns, settings: Settings) -> Digests:
    """They ignore the order and rows without data, and count each row as often as its frequency."""
    sums = _terms(columns, settings).drop(ROW).group_by("by", maintain_order=True).sum()
    return {name: [value % 2**32 for value in values] for name, *values in sums.iter_rows()}


def _terms(columns: Columns, settings: Settings) -> pl.DataFrame:
    """What each row adds to the digest of its slice."""
    frame = columns.frame
    cells = frame[list(model_of(settings).numbers)].to_numpy()
    counts = (np.isfinite(cells).all(axis=1) & cells.any(axis=1)).astype(np.uint32)
    if "frequency" in frame.columns:
        counts *= frame["frequency"].cast(pl.UInt32, strict=False).fill_null(0).to_numpy()
    terms = np.column_stack([counts, row_hashes(cells) * counts[:, None]]).astype(np.int64)
    return frame.select(pl.col(ROW).abs(), by=_slice(frame)).hstack(pl.DataFrame(terms, _SUMS, orient="row"))


def counted_slices(known: Digests, batches: Iterable[Columns], settings: Settings) -> dict[str, int]:
    """The slices that start with the rows that were fitted, and the last of those. A file may have grown."""
    ends: dict[str, int] = {}
    # Each slice's sums start at minus its digest, so they are zero where the fitted rows end.
    starts = [(0, name, *(-x for x in digest)) for name, digest in known.items() if digest[0]]
    sums = pl.DataFrame(starts, [ROW, "by", *_SUMS], orient="row")
    for columns in batches if starts else ():
        terms = _terms(_with_saved_names(columns, known), settings).join(
            sums, "by", "semi", maintain_order="left"
        )
        running = pl.concat([sums, terms], how="vertical_relaxed").with_columns(
            pl.col(_SUMS).cum_sum().over("by")
        )
        found = running.filter(pl.all_horizontal(pl.col(_SUMS) % 2**32 == 0))
        ends |= dict(found["by", ROW].iter_rows())
        sums = running.unique("by", keep="last").filter(pl.col("count") <= 0)
        if sums.is_empty():
            break
    return ends


def marked(columns: Columns, ends: Mapping[str, int]) -> Columns:
    """The rows, with the column that says if they are among those that `counted_slices` found."""
    frame = _with_saved_names(columns, ends).frame
    end = _slice(frame).replace_strict(ends, default=0, return_dtype=pl.Int64) if ends else 0
    is_counted = frame.select(pl.col(ROW).abs() <= end).to_series()
    return columns._replace(frame=columns.frame.with_columns(is_counted.alias(COUNTED)))


def parts(columns: Columns) -> list[Columns]:
    """The counted rows and then the others, which must not be pooled with them yet."""
    frames = (columns.frame.filter(pl.col(COUNTED) == is_counted) for is_counted in (True, False))
    return [columns._replace(frame=frame) for frame in frames if frame.height]


def refuse_both(in_data: Iterable[str], in_history: Iterable[str], settings: Settings) -> None:
    """Raise if the fitted rows are given twice."""
    if both := {*in_data} & {*in_history}:
        where = f" for {settings.by} {min(both)!r}" if settings.by else ""
        raise ValueError(
            f"the data and the history both hold the rows that were fitted{where}, which would count twice; "
            "leave out --history, or if the data are new after all, put both in one table"
        )


def _slice(frame: pl.DataFrame) -> pl.Expr:
    return pl.col("by").cast(pl.String) if "by" in frame.columns else pl.lit("")


def _with_saved_names(columns: Columns, names: Iterable[str]) -> Columns:
    if "by" not in columns.frame.columns or not names:
        return columns
    return columns._replace(frame=columns.frame.with_columns(by=as_saved(columns.frame["by"], names)))
