"""Rows that sum other rows, and would count them twice.

A word such as "Total" proves nothing, and small numbers add up by chance. So a row is refused if it holds
the sums and is marked, by such a word or by an empty cell in a factor. An unmarked row is refused only if
its sums have too many digits to be chance.
"""

import math
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence

import polars as pl

from jaxbayes.tables.input import cells
from jaxbayes.tables.input.columns import ROW, Table

_TOTAL = r"(sub[- ]?|grand )?tota(ls?|le|al|ux)|sum|(zwischen)?summe|(ins)?gesamt|ergebnis|合计|合計"
_ALL = "all|overall|both|combined|pooled|summary"
TOTAL_WORD = rf"(?i)(^|[^a-z])({_TOTAL})($|[^a-z])|^\s*({_ALL})($|[^a-z])"
_ONLY_THE_WORD = rf"(?i)^\W*({_TOTAL}|{_ALL})\W*$"
_LAST_WORD = rf"(?i)(^|[^a-z])({_TOTAL})\W*$|^\W*({_ALL})\W*$"
_GAP = r"^\s*$"
_COUNTS = ("successes", "count", "total", "control_events")
_SEARCHED_COLUMNS, _SAMPLED_MARKS, _SAMPLED_ROWS, _BATCH_ROWS = 8, 200, 2**15, 2**18
_EXACT, _ROUNDED = 1e-4, 1e-2
"""How far a sum may be off, as a share."""


def refuse_totals(
    table: Table, rows: pl.LazyFrame, numbers: Mapping[str, int], labels: Mapping[str, int], *, log: bool
) -> None:
    """`numbers` and `labels` give the places of the roles among the cells of the `rows`."""
    types = table.cells.dtypes
    texts = [x for x, kind in enumerate(types) if cells.is_text(kind) and x not in numbers.values()]
    texts = to_search(texts) + [x for x in labels.values() if x in texts]
    searched = {x for x in texts if x in labels.values() or not cells.has_fractions(table.cells[:, x])}
    others = [x for x in range(len(types)) if x not in (*numbers.values(), *labels.values())]
    gapped = [x for x in to_search(others) if _is_gapped(table.cells[:_SAMPLED_ROWS, x])]
    frame = rows.select(
        *(pl.nth(place).alias(str(place)) for place in sorted({*searched, *gapped, *labels.values()})),
        **{role: cells.roughly(pl.nth(place), types[place]) for role, place in numbers.items()},
    ).with_row_index(ROW, table.first_row)
    roles = list(numbers)
    if log:
        frame = frame.with_columns(pl.col(role).log() for role in {"estimate", "lower", "upper"} & {*roles})
    if {"lower", "upper"} <= {*roles}:  # a pooled estimate is known by its weight
        frame, roles = frame.with_columns(se=(pl.col("upper") - pl.col("lower")) / 3.92), [*roles, "se"]
    keys = {role: str(place) for role, place in labels.items()}
    counts = [role for role in numbers if role in _COUNTS]
    survey = frame.select(
        pl.len(),
        *(_holds(str(place), TOTAL_WORD).sum() for place in sorted(searched)),
        *(x for role in counts for x in (pl.sum(role).alias("sum"), pl.max(role).alias("max"))),
    )
    found = survey.collect(engine="streaming").row(0, named=True)
    # Slices and outcomes are not added up, so one of them may be the total of the others.
    apart = {keys.get("by"), keys.get("outcome")}
    for column in map(str, sorted(searched)):
        if 0 < found[column] < found["len"] and (column not in apart or found[column] == 1):
            # A name such as All Saints is part of a total, so a second search leaves such names unmarked.
            _refuse_marked(table, frame, column, (TOTAL_WORD, _LAST_WORD), roles, keys.values())
    for column in map(str, gapped):
        _refuse_marked(table, frame.head(_SAMPLED_ROWS), column, (_GAP,), roles, keys.values())
    if counts and math.isclose(found["sum"], 2 * (found["max"] or 0), rel_tol=_EXACT):
        _refuse_unmarked(table, frame, [], roles)
    if counts and "group" in keys:
        within = {column for role, column in keys.items() if role != "category"}
        _refuse_unmarked(table, frame.head(_SAMPLED_ROWS), sorted(within), roles)


def to_search(places: list[int]) -> list[int]:
    """Of a wide table's columns, those where a total is likely to be marked."""
    return places[:_SEARCHED_COLUMNS] + places[-1:]


def _is_gapped(column: pl.Series) -> bool:
    """Whether a factor, such as the year, is left out in some rows, as it is in a sum over that factor."""
    is_factor = cells.may_be_numbers(column.dtype) and not cells.has_fractions(column)
    return is_factor and 0 < cells.is_blank(column).sum() <= len(column) / 2


def _holds(column: str, words: str) -> pl.Expr:
    return pl.col(column).cast(pl.String).fill_null("").str.contains(words)


def _refuse_marked(
    table: Table,
    frame: pl.LazyFrame,
    column: str,
    marks: Sequence[str],
    numbers: list[str],
    labels: Collection[str],
) -> None:
    """Each of the `marks` is a pattern for the column's cell in a total's row."""
    seen = pl.DataFrame()
    for words in marks:
        marked = frame.filter(_holds(column, words)).head(_SAMPLED_MARKS).collect(engine="streaming")
        if marked.is_empty() or marked.equals(seen):
            return
        seen, plain = marked, frame.filter(~_holds(column, words))
        for keys, found in _with_sums(marked, plain, column, numbers, labels):
            if (totals := _totals_among(found, column, numbers, keys == ("everything",))).height:
                name, text = table.header[int(column)].strip(), str(totals[column][0] or "").strip()
                pattern = _pattern(text) if totals[column].n_unique() > 1 else text
                raise table.doubt(
                    f"row {totals[ROW][0]} is the total of other rows, which would count twice",
                    f"--skip-where {shlex.quote(f'{name}={pattern}')}",
                )


def _with_sums(
    marked: pl.DataFrame, plain: pl.LazyFrame, column: str, numbers: list[str], labels: Collection[str]
) -> Iterator[tuple[tuple[str, ...], pl.DataFrame]]:
    """The marked rows beside the sums of all rows, of those above or below, or of those that share cells."""
    others = [name for name in marked.columns if name not in (ROW, column, *numbers)]
    shared = [[name for name in others if name in labels], others, *([name] for name in others)]
    ways = [["everything"], ["above"], ["below"], *filter(None, shared)]
    marked = marked.with_row_index("above").with_columns(below=pl.col("above") + 1, everything=True)
    passed = pl.lit(marked[ROW]).search_sorted(pl.col(ROW))
    sums = {f"sum {role}": pl.sum(role) for role in numbers} | _weighted_sums(numbers)
    count = pl.any_horizontal(pl.col(numbers).is_not_null()).sum()
    parts: dict[tuple[str, ...], list[pl.DataFrame]] = {tuple(keys): [] for keys in ways}
    for batch in plain.collect_batches(chunk_size=_BATCH_ROWS):
        batch = batch.with_columns(above=passed, everything=True).with_columns(below="above")
        for keys, part in parts.items():
            part.append(batch.join(marked, keys, "semi").group_by(keys).agg(len=count, **sums))
    for keys, part in parts.items():
        yield keys, marked.join(pl.concat(part).group_by(keys).sum(), keys, "left", maintain_order="left")


def _pattern(label: str) -> str:
    """Such as `* Total` for `North Total`."""
    if (word := re.search(TOTAL_WORD, label)) is None:
        return label
    return "*" * (word.start() > 0) + word[0] + "*" * (word.end() < len(label))


def _weighting(numbers: list[str]) -> tuple[pl.Expr, pl.Expr] | None:
    """The value and the weight, in a model where a total row holds a weighted mean."""
    if {"estimate", "se"} <= {*numbers}:
        return pl.col("estimate"), pl.col("se") ** -2
    return (pl.col("value"), pl.col("weight")) if {"value", "weight"} <= {*numbers} else None


def _weighted_sums(numbers: list[str]) -> dict[str, pl.Expr]:
    if (pair := _weighting(numbers)) is None:
        return {}
    value, weight = pair
    return {"weights": weight.sum(), "weighted": (weight * value).sum()}


def _totals_among(marked: pl.DataFrame, column: str, numbers: list[str], is_grand: bool) -> pl.DataFrame:
    """The marked rows that have the sums of their rows, unless chance explains them."""

    def near(role: str, tolerance: float) -> pl.Expr:
        return (pl.col(role) - pl.col(f"sum {role}")).abs() <= tolerance * pl.col(role).abs()

    exact = {role: (near(role, _EXACT) & (pl.col(role) != 0)).fill_null(False) for role in numbers}
    some, several = pl.any_horizontal(exact.values()), pl.col("len") > 1
    every = some & pl.all_horizontal(near(role, _ROUNDED).fill_null(True) for role in numbers)
    is_plain = _holds(column, _ONLY_THE_WORD)
    clear = every & (is_plain | (pl.sum_horizontal(near(role, _ROUNDED) for role in numbers) > 1))
    if is_grand:
        clear |= some & _holds(column, rf"(?i)^\W*({_TOTAL})\W*$")
    if (pair := _weighting(numbers)) is not None:
        value, weight = pair
        # An se is printed with few digits.
        slack, reach = (0.15, pl.col("se") / 4) if "se" in numbers else (_EXACT, value.abs() * _ROUNDED)
        pooled = (weight / pl.col("weights") - 1).abs() <= slack
        clear |= pooled & ((value - pl.col("weighted") / pl.col("weights")).abs() <= reach)
    if not is_grand:  # among so many sets of rows, one may match a name by chance
        clear &= _holds(column, _LAST_WORD) | (clear.sum() > 1)
    has_word = ~_holds(column, _GAP)  # gaps are common, so they need the clearest match
    marked = marked.filter(pl.any_horizontal(pl.col(numbers) != 0))
    for matches, least_odds in (
        (clear & several, 0),
        (has_word & every & (several | (every.sum() > 1)), 20),  # the subtotal of one row is a copy of it
        (has_word & some & several, 1000),
    ):
        totals = marked.filter(matches)
        digits = totals.select(pl.when(exact[role]).then(role) for role in numbers)
        if 2 * totals.height >= marked.height > 0 and _odds(digits) >= least_odds:
            return totals
    return marked.clear()


def _refuse_unmarked(table: Table, frame: pl.LazyFrame, keys: list[str], numbers: list[str]) -> None:
    """A total under any name, of the whole table or in nearly every group, is half of each column's sum."""
    parts = [pl.col(role) for role in numbers]
    summary = [
        *(x.max() for x in parts),
        pl.all_horizontal((x.sum() / x.max() - 2).abs() <= _EXACT for x in parts).alias("is_total"),
        pl.all_horizontal((x > 0).sum() > 2 for x in parts).alias("has_parts"),
    ]
    groups = (frame.group_by(keys).agg(summary) if keys else frame.select(summary)).filter("has_parts")
    shares = groups.collect(engine="streaming")
    totals = shares.filter("is_total")
    if totals.height < 0.9 * shares.height or _odds(totals[numbers]) < 1e5:
        return
    if row := frame.join(totals.lazy(), [*keys, *numbers], "semi").select(ROW).min().collect().item():
        raise table.doubt(
            f"row {row} is the total of the other rows{' of its group' * bool(keys)}, "
            "which would count twice",
            "--skip-where NAME=TEXT",
        )


def _odds(sums: pl.DataFrame) -> float:
    """Roughly, the odds against these sums being chance. Round and repeated numbers may be by design."""
    values = {x for column in sums.head(_SAMPLED_MARKS) for x in column.drop_nulls()}
    digits = {int(f"{abs(x):.6e}"[:8].replace(".", "").rstrip("0") or 1) for x in values if math.isfinite(x)}
    return math.prod(min(x, 1 / _EXACT) for x in digits)
