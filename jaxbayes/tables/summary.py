"""A result in a few lines for the terminal."""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from jaxbayes.numerics.status import Status
from jaxbayes.tables.result import Analysis

_SHOWN_ROWS = 10
_LABEL_WIDTH = 24
_ROW_NOTES = {
    Status.NO_DATA: "carried no information and got the prior",
    Status.EXACT: "had se 0 and kept their estimate",
    Status.NO_MOMENT: "have no finite posterior mean or sd",
    Status.INACCURATE: "missed the tolerance of the quadrature",
}


def summarise(analysis: Analysis, file_notes: Sequence[str]) -> str:
    """What was fitted, how the fit went, what to watch for, and the first rows."""
    description = analysis.describe()
    lines = [f"{title:<15} {_printable(text)}" for title, text in description.lines]
    fit_notes = {
        Status.NOT_CONVERGED: description.not_converged,
        Status.UNIDENTIFIED: "These data cannot tell how much the groups differ, so the sd means little.",
        Status.BOUNDARY: description.at_boundary,
    }
    notes = [note for flag, note in fit_notes.items() if analysis.fit.status & flag][:1]
    notes += map(_printable, (*file_notes, *description.notes))
    notes += _lookalike_labels(analysis.table)
    if analysis.missing_rows:
        notes.append(f"{analysis.missing_rows:,} of the input's rows had a missing value.")
    words = analysis.table["status"].gather_every(analysis.table.height // analysis.groups)
    for flag, note in (_ROW_NOTES | {Status.LEFT_OUT: description.left_out}).items():
        if flagged := words.str.contains(flag.words, literal=True).sum():
            notes.append(f"{flagged:,} of the groups {note}.")
    return "\n\n".join("\n".join(part) for part in (lines, notes, _first_rows(analysis.table)) if part)


def _lookalike_labels(table: pl.DataFrame) -> Iterator[str]:
    for labels in table[:, : table.get_column_index("raw")].select(pl.col(pl.String)):
        padded = labels.filter(labels != labels.str.strip_chars()).head(1000)
        if len(padded) and len(twins := padded.filter(padded.str.strip_chars().is_in(labels.implode()))):
            yield f"The labels {twins[0]!r} and {twins[0].strip()!r} differ only in spaces, but count as two."


def _first_rows(table: pl.DataFrame) -> list[str]:
    columns = []
    for column in table.head(_SHOWN_ROWS).drop("prior_mean"):
        if column.name == "credibility" and column.is_null().all():
            continue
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
    return short_label(value)


def short_label(value: Any) -> str:
    """A label on one short line."""
    text = _printable(str(value))
    return text if len(text) <= _LABEL_WIDTH else text[: _LABEL_WIDTH - 3] + "..."


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
