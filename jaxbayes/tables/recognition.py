"""Which rows a saved fit has counted already. It knows each slice's by a digest of their numbers."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from jaxbayes.numerics.digest import row_hashes
from jaxbayes.saving.fields import Fields
from jaxbayes.tables.columns import Columns
from jaxbayes.tables.settings import MODELS, Settings
from jaxbayes.tables.spelling import as_saved

COUNTED = "counted"
"""The column that marks those rows."""

Digests = dict[str, list[int]]
"""For each slice, or for "" without `--by`: the number of rows with data, and two sums of their hashes."""


def digests(columns: Columns, settings: Settings) -> Digests:
    """Order and rows without data make no difference, and a frequency is so many rows."""
    frame = columns.frame
    cells = frame[list(MODELS[settings.model].numbers)].to_numpy()
    counts = (np.isfinite(cells).all(axis=1) & cells.any(axis=1)).astype(np.uint32)
    if "frequency" in frame.columns:
        counts *= frame["frequency"].cast(pl.UInt32, strict=False).fill_null(0).to_numpy()
    terms = np.column_stack([counts, row_hashes(cells) * counts[:, None]]).astype(np.uint64)
    names = frame["by"].cast(pl.String) if settings.by else pl.lit("")
    sums = pl.DataFrame(terms).with_columns(by=names).group_by("by", maintain_order=True).sum()
    return {name: [value % 2**32 for value in values] for name, *values in sums.iter_rows()}


def read_digests(document: Fields) -> Digests:
    """Those of a saved table fit, which may have none."""
    if (found := document.if_present("digests")) is None:
        return {}
    return {name: found.field(name).numbers((3,), 0).astype(int).tolist() for name in found.of_type(dict)}


def counted_slices(known: Digests, batches: Iterable[Columns], settings: Settings) -> set[str]:
    """The slices in which all these rows together are those that were fitted."""
    sums = {name: np.zeros(3, np.int64) for name in known}
    for columns in batches if known else ():
        for name, part in digests(_with_saved_names(columns, known), settings).items():
            if name in known:
                sums[name] += part
        if all(sums[name][0] > known[name][0] for name in known):
            break
    return {name for name in known if known[name][0] and (sums[name] % 2**32).tolist() == known[name]}


def marked(columns: Columns, slices: set[str]) -> Columns:
    """The rows, with the column that says if they are in one of these slices."""
    frame = _with_saved_names(columns, slices).frame
    is_counted = frame["by"].is_in(list(slices)) if slices and "by" in frame.columns else pl.lit(bool(slices))
    return columns._replace(frame=columns.frame.with_columns(is_counted.alias(COUNTED)))


def refuse_both(in_data: set[str], in_history: set[str], settings: Settings) -> None:
    """Raise if the fitted rows are given twice."""
    if both := in_data & in_history:
        where = f" for {settings.by} {min(both)!r}" if settings.by else ""
        raise ValueError(
            f"the data and the history both hold the rows that were fitted{where}, which would count twice; "
            "leave out --history, or if the data are new after all, put both in one table"
        )


def _with_saved_names(columns: Columns, names: Iterable[str]) -> Columns:
    if "by" not in columns.frame.columns or not names:
        return columns
    return columns._replace(frame=columns.frame.with_columns(by=as_saved(columns.frame["by"], names)))
