"""A result in a few lines for the terminal."""

from typing import Any

import numpy as np
import polars as pl

from jaxbayes.numerics.status import Status
from jaxbayes.tables.shrink import Analysis

_SHOWN_ROWS = 10
_LABEL_WIDTH = 24
_METHODS = {
    "ml": "marginal maximum likelihood",
    "reml": "restricted maximum likelihood",
    "moments": "log moments",
}
_FIT_NOTES = {
    Status.NOT_CONVERGED: "The fit DID NOT CONVERGE; do not rely on these numbers.",
    Status.UNIDENTIFIED: "These data cannot tell how much the groups differ, so the sd and intervals mean little.",
    Status.BOUNDARY: "The groups differ no more than their noise explains, so all get the same estimate.",
}
_ROW_NOTES = {
    Status.NO_DATA: "carried no information and got the prior",
    Status.EXACT: "had se 0 and kept their estimate",
    Status.LEFT_OUT: "had variance 0, which maximum likelihood must leave out of the fit",
    Status.NO_MOMENT: "have an infinite posterior mean or sd",
    Status.INACCURATE: "missed the tolerance of the quadrature",
}


def summarise(analysis: Analysis) -> str:
    """The fitted prior, how the fit went, what to watch for, and the first rows."""
    fit, settings, groups = analysis.fit, analysis.settings, analysis.groups
    count = groups.data.batch_shape[0]
    status = Status(int(fit.status))
    parameters = ", ".join(f"{name} = {_numbers(value)}" for name, value in fit.prior.parameters().items())
    if status & Status.BOUNDARY:
        parameters = f"a point mass at {_numbers(fit.prior.mean)}"
    lines = [
        f"Model           {settings.model}, {count:,} group{'s' * (count != 1)}",
        f"Prior           {settings.prior}: {parameters}",
        f"Fitted by       {_METHODS[settings.method]}",
        f"Log likelihood  {fit.log_likelihood:.4f}",
        f"Status          {status.words} (gradient norm {fit.gradient_norm:.0e})",
        f"Uncertainty     the sd and the {100 * settings.level:g}% intervals treat the fitted prior as known",
    ]
    notes = [note for flag, note in _FIT_NOTES.items() if status & flag][:1]
    if groups.missing_rows:
        notes.append(f"{groups.missing_rows:,} of the input's rows had a missing value.")
    words = analysis.table["status"].gather_every(analysis.table.height // count)
    for flag, note in _ROW_NOTES.items():
        if flagged := words.str.contains(flag.words, literal=True).sum():
            notes.append(f"{flagged:,} of the groups {note}.")
    return "\n\n".join("\n".join(part) for part in (lines, notes, _first_rows(analysis.table)) if part)


def _numbers(values: Any) -> str:
    flat = [f"{value:.5g}" for value in np.ravel(values)]
    return (
        flat[0]
        if np.ndim(values) == 0
        else f"({', '.join(flat[:_SHOWN_ROWS] + ['...'] * (len(flat) > _SHOWN_ROWS))})"
    )


def _first_rows(table: pl.DataFrame) -> list[str]:
    columns = []
    for column in table.head(_SHOWN_ROWS).drop("prior_mean"):
        cells = [_cell(value) for value in (column.name, *column)]
        justify = str.rjust if column.dtype.is_float() else str.ljust
        columns.append([justify(cell, max(map(len, cells))) for cell in cells])
    more = [f"... and {table.height - _SHOWN_ROWS:,} more rows"] if table.height > _SHOWN_ROWS else []
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)] + more


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e12 else f"{value:#.4g}".rstrip(".")
    text = "".join(character if character.isprintable() else " " for character in str(value))
    return text if len(text) <= _LABEL_WIDTH else text[: _LABEL_WIDTH - 3] + "..."
