"""A result in a few lines for the terminal."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl

from jaxbayes.core.status import Status
from jaxbayes.tables.estimators.result import Description, Scored
from jaxbayes.tables.input.columns import ROW_NAME, group_keys
from jaxbayes.tables.input.spelling import on_lookalikes
from jaxbayes.tables.models.record import Model

_SHOWN_ROWS, _SHORT_TABLE = 10, 20
_SHOWN_NOTES = 8
_LABEL_WIDTH = 24
_ROW_NOTES = {
    Status.NO_DATA: "carried no information and got the prior",
    Status.EXACT: "had se 0 and kept their estimate",
    Status.NO_MOMENT: "have no finite posterior mean or sd",
    Status.INACCURATE: "missed the tolerance of the quadrature",
    Status.OUTSIDE: "lie far outside the fitted rows and may be shrunk too far; refit with them",
    Status.INVALID: "have no estimate, as their slice has no fit",
}


@dataclasses.dataclass
class Tally:
    """What a summary needs to know about a result that passes by in parts."""

    head: pl.DataFrame = dataclasses.field(default_factory=pl.DataFrame)
    rows: int = 0
    missing_rows: int = 0
    by_name: str = ""
    """The columns that were taken by their names."""
    hits: str = ""
    """How many rows are hits, in words."""
    departed: int = 0
    """How many groups only a history holds."""
    groups: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    """How many have each status."""
    notes: dict[str, None] = dataclasses.field(default_factory=dict)

    def add_notes(self, scored: Scored) -> None:
        """Keep what was noticed while the rows were read."""
        self.missing_rows += scored.missing_rows
        self.notes |= dict.fromkeys(scored.notes)

    def add_rows(self, table: pl.DataFrame) -> None:
        """Count rows of the result as the user gets it."""
        self.head = self.head if self.rows else table.head(_SHORT_TABLE)
        self.rows += table.height

    def add_groups(self, table: pl.DataFrame, names: Mapping[str, str], model: Model) -> None:
        """Count estimates whose labels are still under their roles."""
        if not self.groups:
            names = names if "group" in model.roles else {"group": ""}  # so none is missed
            self.notes |= dict.fromkeys(_notes_on_labels(table, names))
        keys = group_keys(table[:, : table.get_column_index("raw")])
        groups = (
            table.unique(keys) if "group" in keys and len(keys) < table.get_column_index("raw") else table
        )
        self.groups.update(dict(groups["status"].value_counts().iter_rows()))


def summarise(description: Description, tally: Tally) -> str:
    """What was fitted, how the fit went, and what to watch for."""
    titled = [*description.lines, *([("Taken by name", tally.by_name)] if tally.by_name else [])]
    lines = [f"{_printable(title):<15} {_printable(text)}" for title, text in titled]
    fit_notes = {
        Status.NOT_CONVERGED: description.not_converged,
        Status.UNIDENTIFIED: "These data cannot tell how much the groups differ, so the sd means little.",
        Status.BOUNDARY: description.at_boundary,
    }
    notes = [note for flag, note in fit_notes.items() if description.status & flag][:1]
    notes += map(_printable, (*description.notes, *list(tally.notes)[:_SHOWN_NOTES]))
    if tally.missing_rows:
        notes.append(f"{tally.missing_rows:,} of the input's rows had a missing value.")
    if tally.departed:
        notes.append(f"{tally.departed:,} of the history's groups have no new rows, and are not listed.")
    for flag, note in (_ROW_NOTES | {Status.LEFT_OUT: description.left_out}).items():
        if flagged := sum(count for words, count in tally.groups.items() if flag.words in words.split("|")):
            notes.append(f"{flagged:,} of the groups {note}.")
    return "\n".join([*lines, "", *notes, tally.hits]).rstrip()


def _notes_on_labels(table: pl.DataFrame, names: Mapping[str, str]) -> Iterator[str]:
    if "group" not in names:
        labelled = "keep the names in the first column" if ROW_NAME in names else "are numbered"
        yield f"There is no group column, so the rows {labelled}; name one with --column group=NAME."
    for labels in table[:, : table.get_column_index("raw")].select(pl.col(pl.String)):
        yield from on_lookalikes(labels)


def preview(head: pl.DataFrame, rows: int) -> str:
    """The first of so many rows, or all of a few."""
    head, columns = head if rows <= _SHORT_TABLE else head.head(_SHOWN_ROWS), []
    for column in head.drop("prior_mean", strict=False):
        if column.name == "credibility" and column.is_null().all():
            continue
        cells = [_cell(value) for value in (column.name, *column)]
        justify = str.rjust if column.dtype.is_float() else str.ljust
        columns.append([justify(cell, max(map(len, cells))) for cell in cells])
    more = [f"... and {rows - head.height:,} more rows"] if rows > head.height else []
    return "\n".join(["  ".join(row).rstrip() for row in zip(*columns, strict=True)] + more)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        is_whole = (value.is_integer() or abs(value) >= 1000) and abs(value) < 1e12
        return f"{value:.0f}" if is_whole else f"{value:#.4g}".rstrip(".")
    return short_label(value)


def short_label(value: Any, width: int = _LABEL_WIDTH) -> str:
    """A label on one short line."""
    text = _printable(str(value))
    return text if len(text) <= width else text[: width - 3] + "..."


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
