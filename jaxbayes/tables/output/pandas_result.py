"""A result as a pandas frame. Its labels and kept columns are the input's own values, in their own types."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import polars as pl

from jaxbayes.tables.input import pandas_index
from jaxbayes.tables.input.columns import ROW, ROW_NAME, Columns
from jaxbayes.tables.output.passthrough import users_names


class Source(NamedTuple):
    """The frame that was given, with the levels of its index among its columns."""

    header: list[str]
    columns: list[Any]
    row_index: Any

    def restore(self, result: pl.DataFrame, columns: Columns) -> Any:
        """Under the input's index, unless rows were pooled or a group has a row for each term."""
        if "group" not in result.columns:  # a mixed model's effects, which belong to no row
            return pd.DataFrame(
                {
                    name: result[role].to_numpy(writable=True)
                    for role, name in users_names(result.columns, columns.names).items()
                }
            )
        frame, labels = (
            columns.frame.filter(pl.col(ROW) > 0),
            result.columns[: result.get_column_index("raw")],
        )
        given = {role: self._column(role, columns) for role in result.columns}
        is_pooled = "term" in labels or ("group" in columns.names and frame.n_unique(labels) < frame.height)
        rows = _first_rows(result, frame, columns.keys if is_pooled else labels)
        if not is_pooled and not self.row_index.is_unique:
            result, rows = self._in_given_order(result, rows)

        values, levels = {}, []
        for role, name in users_names(result.columns, columns.names).items():
            if not isinstance(given[role], pd.Series):
                values[name] = level = pd.Series(result[role].to_numpy(writable=True), copy=False)
            elif role not in (*labels, ROW_NAME):
                values[name] = level = _take(given[role], rows)
            else:
                values[name], level = _labels(given[role], result[role], frame, rows)
            if role in labels:
                levels.append(level)
        if is_pooled:
            index = pandas_index.of_labels(levels, self.row_index, [given[x] for x in labels if x != "term"])
        else:
            names = pandas_index.joined(result[labels].filter(rows < 0).get_columns())
            index = pandas_index.of_rows(self.row_index, rows, names)
        # pandas cannot merge, group or reset on a name that a column and the index share.
        index.names = [None if name in values else name for name in index.names]
        return pd.DataFrame(values, copy=False).set_axis(index)

    def _column(self, role: str, columns: Columns) -> Any:
        """The column that a label or a kept column came from."""
        if role == ROW_NAME:
            return self.columns[0]
        if role not in (*columns.keys, "category", "outcome") and not role.startswith("keep "):
            return None
        found = [
            x
            for x, name in zip(self.columns, self.header, strict=True)
            if name.strip() == columns.names.get(role)
        ]
        return found[0] if len(found) == 1 else None

    def _in_given_order(self, result: pl.DataFrame, rows: np.ndarray) -> tuple[pl.DataFrame, np.ndarray]:
        """Where an index repeats, pandas assigns by position, so even a blank row keeps its place."""
        places = np.full(len(self.row_index), -1)
        places[rows[rows >= 0]] = np.flatnonzero(rows >= 0)
        order = pl.Series(np.append(places, np.flatnonzero(rows < 0))).replace(-1, None)
        return result.select(pl.all().gather(order)), np.append(np.arange(len(places)), rows[rows < 0])


def _first_rows(result: pl.DataFrame, frame: pl.DataFrame, roles: list[str]) -> np.ndarray:
    """For each row of the result, the place of the first row of the input with these labels, or -1."""
    wanted = result[roles]
    found = frame[[*roles, ROW]].cast(wanted.schema)
    if not found[roles].equals(wanted):
        found = wanted.join(found.unique(roles, keep="first"), roles, "left", maintain_order="left")
    return found[ROW].fill_null(0).to_numpy() - 1


def _labels(column: Any, own: pl.Series, frame: pl.DataFrame, rows: np.ndarray) -> tuple[Any, Any]:
    """Labels for a column, and for an index. Beside one that the input lacks, the column holds text."""
    if (rows < 0).any() or own.name in ("category", "outcome"):
        rows = _first_rows(own.to_frame(), frame, [own.name])
    found = _take(column, rows)
    if (rows >= 0).all():
        return found, found
    text = pd.Series(own.to_numpy())
    return text, found.astype(object).where(rows >= 0, text)


def _take(column: Any, rows: np.ndarray) -> Any:
    """A gap, at -1, must not turn integers into floats."""
    values = column.array
    if (rows < 0).any() and isinstance(column.dtype, np.dtype) and column.dtype.kind in "iub":
        values = pd.array(column.to_numpy())
    return pd.Series(values.take(rows, allow_fill=True), dtype=values.dtype, copy=False)
