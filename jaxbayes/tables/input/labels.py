"""Labels as typed, and the indices that stand for them."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from jaxbayes.tables.input.columns import Columns
from jaxbayes.tables.input.spelling import as_saved, spelt


def index_labels(labels: pl.Series) -> tuple[pl.Series, np.ndarray]:
    """The distinct labels in order of first appearance, and each row's position among them."""
    first_rows, positions = index_rows([labels])
    return labels.gather(first_rows), positions


def index_components(columns: Columns, role: str, known: list[str] | None) -> tuple[pl.Series, np.ndarray]:
    """`index_labels` for the components of a vector, which a saved fit already knows."""
    cells = columns.frame[role]
    if known is None:
        return index_labels(cells)
    positions = as_saved(cells, known).replace_strict(
        known, range(len(known)), default=None, return_dtype=pl.Int32
    )
    columns.refuse(role, positions.is_null(), f"the saved fit has no {role} {{value}}")
    labels = pl.Series(role, known)
    if cells.dtype.is_numeric():
        typed = spelt(labels).cast(cells.dtype, strict=False)
        if not typed.has_nulls() and typed.is_unique().all() and spelt(typed).equals(spelt(labels)):
            labels = typed
    return labels, positions.to_numpy()


def index_rows(keys: Sequence[pl.Series]) -> tuple[np.ndarray, np.ndarray]:
    """The first row with each combination of labels, and each row's position among the combinations."""
    frame = pl.DataFrame({str(position): key for position, key in enumerate(keys)})
    first_seen = (
        frame.with_row_index().select(pl.col("index").min().over(frame.columns)).to_series().to_numpy()
    )
    is_first = first_seen == np.arange(frame.height, dtype=first_seen.dtype)
    return np.flatnonzero(is_first), (np.cumsum(is_first, dtype=np.int32) - 1)[first_seen]


def each_with(groups: pl.DataFrame, components: pl.Series) -> pl.DataFrame:
    """Each group's labels, repeated for every component of its vector."""
    return groups.join(components.to_frame(), how="cross", maintain_order="left_right")
