"""Notes under a table, which would pass for groups without data."""

from collections.abc import Collection

import numpy as np
import polars as pl

from jaxbayes.tables.input import cells
from jaxbayes.tables.input.columns import Table

_LAST_ROWS = 2**13
_SIGNS_OF_A_NOTE = (
    r"^[*†‡©]|^[-=_]{2}|^(#|[\[(]?\w[\])])\s",
    r":(\s|$)|://",
    r"\s=\s",
    r"\s\p{Ll}{3,}\.$",
    r"\s(is|are|was|were|ha(s|ve)|may|not? \w+ed|(in|ex)clud(es?|ed|ing)|refers?|as (of|at))(\s|$)",
    r"(\s+[\p{Ll}\d]\S*){3}|(\s+\S+){6}",  # longer than a name
    r"(?i)^(sources?|(foot)?notes?)$",
    r"(?i)^(n\.b|copyright|generated|exported|downloaded|(last )?updated|end of (table|report|file|data))\b",
)


def refuse_notes(table: Table, rows: pl.LazyFrame, numbers: Collection[int], labels: Collection[int]) -> None:
    """Below the last number, a row is a note if it is set apart, lacks a label, or reads like none above."""
    last = rows.tail(_LAST_ROWS).collect(engine="streaming")
    has_number = pl.any_horizontal(cells.roughly(pl.nth(x), last.dtypes[x]).is_not_null() for x in numbers)
    numbered = last.select(has_number).to_series().arg_true()
    if numbered.is_empty() or (end := numbered[-1] + 1) == last.height:
        return
    filled = ~np.column_stack([cells.is_blank(column) for column in last])
    counts, first = filled.sum(axis=1), filled.argmax(axis=1)
    is_blank, is_note = counts == 0, filled[:, list(labels)].sum(axis=1) < len(labels)
    if not is_blank[:end].any():
        is_note[1:] |= is_blank[:-1] & (counts[1:] == 1)
    for place in {0, *labels}:
        if cells.is_text(last.dtypes[place]):
            is_note |= (first == place) & _unlike_those_above(last[:, place], end)
    is_text = np.array(list(map(cells.is_text, last.dtypes)))[first]
    if (notes := np.flatnonzero((is_note & is_text & ~is_blank)[end:])).size:
        row, above = end + int(notes[0]), rows.select(pl.len()).collect().item() - last.height
        count = (table.footer + last.height if table.footer else np.flatnonzero(~is_blank)[-1] + 1) - row
        raise table.doubt(
            f"row {table.first_row + above + row} has no numbers, and {last[row, int(first[row])][:40]!r} "
            "looks like a note under the table",
            None if table.footer is None else f"--skip-footer {count}",
        )


def _unlike_those_above(column: pl.Series, end: int) -> np.ndarray:
    text = column.cast(pl.String).str.strip_chars().fill_null("")
    signs = np.array([text.str.contains(sign) for sign in _SIGNS_OF_A_NOTE])
    return signs[~signs[:, :end].any(axis=1)].sum(axis=0) > 0
