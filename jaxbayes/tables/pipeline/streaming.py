"""Applying a saved fit to a file that need not fit in memory."""

import collections
import functools
import io
import itertools
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import polars as pl

from jaxbayes.tables.estimators.groups import is_summable, pool_slices
from jaxbayes.tables.estimators.result import needs_s_values, s_values, with_s_values
from jaxbayes.tables.input import files
from jaxbayes.tables.input.columns import ROW, Columns, Table
from jaxbayes.tables.input.spelling import spelt
from jaxbayes.tables.models.catalogue import model_of
from jaxbayes.tables.options.schema import Settings
from jaxbayes.tables.output import passthrough
from jaxbayes.tables.output.decisions import only_hits
from jaxbayes.tables.output.summary import Tally
from jaxbayes.tables.pipeline import stages
from jaxbayes.tables.pipeline.frames import as_polars
from jaxbayes.tables.pipeline.saved import SavedTableFit
from jaxbayes.tables.roles import fitted_rows, history
from jaxbayes.tables.roles.agreement import with_scatter
from jaxbayes.tables.roles.assign import assign_roles
from jaxbayes.tables.roles.by_name import taken_by_name

_BAR_WIDTH = 30


def results(
    fit: SavedTableFit,
    settings: Settings,
    data: files.Batches,
    past: files.Batches | None,
    folder: Path,
    tally: Tally,
) -> Generator[pl.DataFrame]:
    """The result for the data and their history, in order and in parts. `folder` is for scratch files."""
    assign = functools.partial(assign_roles, settings=settings, saved=True)
    tally.notes |= dict.fromkeys(data.table.notes)

    def assign_and_note(table: Table, **batch: Any) -> Columns:
        columns = assign(table, **batch)
        tally.notes |= dict.fromkeys(columns.notes)
        return columns

    batches, count, score = _with_roles(data, assign_and_note), data.number, fit.scorer(settings)
    first = next(batches)
    if settings.ranks and count + (past is not None) > 1:
        raise ValueError(
            f"--ranks needs all the rows at once: at most {files.BATCH_ROWS:,} of them, and no --history"
        )
    # Whether these are the fitted rows shows only after the last, so a long file is read once more for that.
    again = _with_roles(data, assign) if count > 1 else [first]
    counted = fit.counted_slices(again, settings, has_history=past is not None)
    batches = (fitted_rows.marked(columns, counted) for columns in itertools.chain([first], batches))
    grouped = "group" in first.names
    tally.by_name = taken_by_name(first.names, settings)
    if past is not None:
        assign_past = functools.partial(
            history.past_rows, as_fitted=fit.history_settings(settings), new=first
        )
        counted_before = fit.counted_slices(_with_roles(past, assign_past), settings, has_history=True)
        fitted_rows.refuse_both(counted, counted_before, settings)
        earlier = (fitted_rows.marked(columns, counted_before) for columns in _with_roles(past, assign_past))
        batches, count = itertools.chain(batches, earlier), count + max(past.number, 1)
    regroup = count > 1 and (grouped or past is not None)
    if regroup:
        bins = _Bins(folder / "rows")
        batches = _regrouped(
            _progress(batches, count, "Grouping"), count, first, past is not None, settings, bins, tally
        )
    tallied_early = regroup and _pools_early(first, settings)

    def scored() -> Iterator[tuple[pl.DataFrame, Columns]]:
        for columns in _progress(batches, count, "Applying"):
            part = score(columns)
            tally.add_notes(part._replace(missing_rows=0) if tallied_early else part)
            tally.add_groups(part.table, first.names, model_of(settings))
            yield stages.finished(part, columns, settings), columns

    has_rates = settings.hits is not None or model_of(settings).has_error_rates(settings)
    if count > 1 and (grouped or settings.by is not None or has_rates):
        parts = _progress(_in_order(scored(), _Bins(folder / "results")), count, "Writing")
    else:
        parts = (with_s_values(table) for table, _ in scored())
    if settings.hits is not None:
        hits, tally.hits = only_hits(parts, settings)
        parts = iter([hits])
    for table in parts:
        tally.add_rows(result := as_polars(table, first))
        yield result


def _pools_early(columns: Columns, settings: Settings) -> bool:
    """Whether each batch is pooled before it goes to disk, so that a huge group need not fit in memory."""
    return is_summable(columns, settings) and not settings.per_row


def _with_roles(data: files.Batches, assign: Callable[..., Columns]) -> Iterator[Columns]:
    """The batches that have rows. `assign` is `assign_roles` or `past_rows`, with its settings."""
    rows, whole = 0, data.cells if data.number > 1 else None
    for table in data.tables():
        columns = assign(table, whole=whole, earlier_rows=rows)
        rows += columns.frame.height
        if columns.frame.height:
            yield columns


class _Bins:
    """Rows set aside on disk, each under a number, to be read back a number at a time."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder = folder
        self._sizes: dict[int, list[int]] = collections.defaultdict(list)

    def add(self, frame: pl.DataFrame, numbers: pl.Series) -> None:
        bins = frame.with_columns(numbers.alias("bin")).partition_by("bin", as_dict=True, include_key=False)
        for (number,), rows in bins.items():
            rows.write_ipc(content := io.BytesIO(), compression="lz4")
            with open(self._folder / str(number), "ab") as file:
                self._sizes[number].append(file.write(content.getbuffer()))

    def __iter__(self) -> Iterator[pl.DataFrame]:
        for number, sizes in sorted(self._sizes.items()):
            with open(self._folder / str(number), "rb") as file:
                yield pl.concat(
                    [pl.read_ipc(file.read(size)) for size in sizes], how="diagonal", rechunk=True
                )


def _regrouped(
    batches: Iterable[Columns],
    count: int,
    new: Columns,
    has_past: bool,
    settings: Settings,
    bins: _Bins,
    tally: Tally,
) -> Iterator[Columns]:
    """Batches that each hold all the rows of their groups."""
    for columns in itertools.chain.from_iterable(map(fitted_rows.parts, batches)):
        frame = columns.frame
        if _pools_early(columns, settings):
            tally.missing_rows += columns.count_incomplete(model_of(settings).numbers)
            passthrough.require_constant(columns)
            try:
                frame = with_scatter(pool_slices(columns, settings)[1], columns)
            except ValueError:
                # A slice without a fit may hold anything. In any other, the mistake is met again later.
                if settings.by is None:
                    raise
        labels = frame[sorted(new.keys)]
        if has_past:  # so that the spellings of a label meet
            labels = pl.DataFrame(list(map(spelt, labels)))
        bins.add(frame if frame[ROW][0] > 0 else history.set_aside(frame, new), labels.hash_rows() % count)
    for frame in bins:
        present, departed = history.without_departed(new._replace(frame=frame))
        tally.departed += departed
        if present.frame.height:
            yield present


def _in_order(parts: Iterable[tuple[pl.DataFrame, Columns]], bins: _Bins) -> Iterator[pl.DataFrame]:
    """The parts' rows in order of first appearance, with the same columns, and ranked among all rows."""
    blank = pl.DataFrame()
    for table, columns in parts:
        rows = (table if ROW in table.columns else columns.of_groups(table, ROW))[ROW]
        bins.add(table.with_columns(rows), rows // files.BATCH_ROWS)
        blank = table.clear() if table.width > blank.width else blank

    def ordered() -> Iterator[pl.DataFrame]:
        for table in bins:
            yield pl.concat([blank, table.sort(ROW, maintain_order=True).drop(ROW)], how="diagonal")

    if not needs_s_values(blank):
        yield from ordered()
        return
    needed = {"by", "frequency", "lfsr", "lfdr"} & {*blank.columns}
    ranked = s_values(pl.concat([table.select(*needed) for table in ordered()]))
    for table in ordered():
        yield table.hstack(ranked[: table.height])
        ranked = ranked[table.height :]


def _progress[T](items: Iterable[T], count: int, title: str) -> Iterator[T]:
    """The items, with a bar on a terminal that is wiped at the end."""
    if count < 2 or not sys.stderr.isatty():
        yield from items
        return
    try:
        for done, item in enumerate(items):
            share = min(done / count, 1)
            bar = "#" * round(_BAR_WIDTH * share)
            print(f"\r{title:<8} [{bar:<{_BAR_WIDTH}}] {share:4.0%}", end="", file=sys.stderr, flush=True)
            yield item
    finally:
        print("\r\033[K", end="", file=sys.stderr, flush=True)
