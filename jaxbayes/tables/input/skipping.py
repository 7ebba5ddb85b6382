"""The rows that `--skip-footer` and `--skip-where` leave out."""

from collections.abc import Iterable, Iterator, Sequence

import polars as pl

from jaxbayes.tables.input import cells
from jaxbayes.tables.input.columns import Table
from jaxbayes.tables.input.header import find, not_found
from jaxbayes.tables.input.totals import TOTAL_WORD
from jaxbayes.tables.options.job import Job


def without_last_lines(blocks: Iterable[str], count: int, blanks: str, footer: list[str]) -> Iterator[str]:
    """The blocks, but for their last lines, which go to `footer`. Blank lines at the end do not count."""
    held = ""
    for block in blocks:
        text = held + block
        above, *last = f"\n{text.rstrip(blanks)}".rsplit("\n", count)
        held, footer[:] = text[len(above) :], last
        if above:
            yield text[: len(above)]


def notes_on_footer(footer: Sequence[Sequence[str | None]], name: str, job: Job) -> list[str]:
    """What the summary says about a file's footer, so that a count that is too high is seen."""
    rows = [filled for row in footer if (filled := [cell for cell in row if cell and cell.strip()])]
    if not rows:
        return []
    last = pl.Series(rows[-1])
    if (
        job.history
        and len(last) > 1
        and cells.holds_numbers(last)
        and not last.str.contains(TOTAL_WORD).any()
    ):
        raise ValueError(
            f"--skip-footer applies to the data and the history, but the last row of {name} holds data; "
            "remove the other file's footer instead"
        )
    return [f"--skip-footer left out the end of {name}, from {' '.join(rows[0])[:60]!r} on."]


def without_matches(table: Table, rows: pl.LazyFrame, name: str, job: Job) -> pl.LazyFrame:
    """The rows that `--skip-where` names become blank, so that the others keep their numbers."""
    for condition in job.skip_where:
        column, _, pattern = condition.partition("=")
        if (position := find(table.header, column)) is not None:
            text = pl.nth(position).cast(pl.String).fill_null("").str.strip_chars()
            wanted = ".*".join(map(pl.escape_regex, pattern.strip().split("*")))
            rows = rows.with_columns(pl.when(~text.str.contains(f"(?is)^{wanted}$")).then(pl.all()))
        elif name == job.data and not job.history:
            raise not_found(table, column, "name the right one with --skip-where NAME=TEXT")
    return rows
