"""A pandas index: as labels on the way in, and on the way out as what keeps estimates on their rows."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import polars as pl

from jaxbayes.tables.input.conversion import to_polars


def named_levels(table: Any) -> dict[str, Any]:
    """The levels that can play a role, as columns can."""
    return {
        str(name): pd.Series(table.index.get_level_values(depth))
        for depth, name in enumerate(table.index.names)
        if name is not None and name not in table.columns
    }


def row_names(index: Any) -> Any:
    """A column with each row's name, if the index has a name or holds text."""
    if index.nlevels == 1:
        return pd.Series(index) if index.name is not None or "string" in index.inferred_type else None
    levels = zip(index.codes, index.levels, strict=True)
    return joined([to_polars(pd.Series(pd.Categorical.from_codes(*level))) for level in levels])


def joined(labels: Sequence[pl.Series]) -> pl.Series:
    """Several labels as one text."""
    texts = [x.dt.to_string() if x.dtype == pl.Duration else x for x in labels]
    return pl.select(pl.concat_str(map(pl.lit, texts), separator=" / ", ignore_nulls=True)).to_series()


def of_rows(index: Any, rows: np.ndarray, names: pl.Series) -> Any:
    """The index at these places. A row of the result that has no place, -1, goes by the next of `names`."""
    if np.array_equal(rows, np.arange(len(index))):
        return index.copy(deep=True)
    if names.is_empty():
        return index.take(rows)
    added = _from_levels([names.to_list(), *[[""] * len(names)] * (index.nlevels - 1)])
    places = np.where(rows < 0, len(index) + np.cumsum(rows < 0) - 1, rows)
    return index.append(added).take(places).set_names(index.names)


def of_labels(labels: Sequence[Any], index: Any, given: Sequence[Any]) -> Any:
    """The index of pooled groups. `given` are the labels of the input's rows, which have the `index`."""
    pooled = _from_levels(labels)
    if (
        pooled.nlevels == index.nlevels == len(given)
        and (pooled.get_indexer_for(index) >= 0).any()
        and not _from_levels(given).equals(index)
    ):
        pooled.__class__ = _unassignable(pooled.__class__, tuple(index.names))
    return pooled


def _from_levels(levels: Sequence[Any]) -> Any:
    index = pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else pd.Index(levels[0], tupleize_cols=False)
    return index.set_names([None] * len(levels))


@functools.cache
def _unassignable(kind: Any, row_names: tuple[Hashable, ...]) -> type:
    """pandas would give group 1's estimate to row 1, and no index of its own both stops that and can `map`.

    Assigning a column calls `reindex`, so this kind of index refuses one that is named as the rows' is.
    """

    class Labels(kind):  # type: ignore[misc]
        def reindex(self, target: Any, *args: Any, **kwargs: Any) -> Any:
            is_other = isinstance(target, pd.Index) and not isinstance(target, Labels)
            if is_other and tuple(target.names) == row_names:
                raise TypeError(  # pandas would reword a ValueError
                    "this result is indexed by the labels of pooled groups, and not by rows; "
                    "merge it on its label columns, or use rows[label].map(column)"
                )
            return super().reindex(target, *args, **kwargs)

        def __reduce__(self) -> Any:
            plain = self.copy()
            plain.__class__ = kind
            return plain.__reduce__()

    Labels.__name__ = kind.__name__
    return Labels
