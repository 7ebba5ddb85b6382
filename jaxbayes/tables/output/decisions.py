"""Hits and totals, as the result and the summary show them."""

from collections.abc import Iterable

import polars as pl

from jaxbayes.tables.estimators.result import is_hit
from jaxbayes.tables.models.catalogue import model_of
from jaxbayes.tables.options.schema import Settings
from jaxbayes.tables.wording import numbers, percent

_SHOWN_TOTALS = 20


def only_hits(parts: Iterable[pl.DataFrame], settings: Settings) -> tuple[pl.DataFrame, str]:
    """The hits among a result's rows, surest first, and what the summary says of them."""
    kept, count = [], 0
    for table in parts:
        count += table.height
        kept.append(table.filter(is_hit(settings)) if "s_value" in table.columns else table.clear())
    hits = pl.concat(kept, how="diagonal")
    side = settings.side if settings.side in ("above", "below") else "above or below"
    note = (
        f"{hits.height:,} of {count:,} rows have an s-value of at most {settings.hits:g} "
        f"for lying {side} {_reference(settings)}."
    )
    return hits.sort({"log_lfsr"} & {*hits.columns} or pl.lit(0), maintain_order=True), note


def lines(totals: pl.DataFrame | None, settings: Settings) -> list[tuple[str, str]]:
    """The summary's, for the first totals."""
    if totals is None:
        return []
    found, labels = [], totals.columns[: totals.get_column_index("posterior_mean")]
    for row in totals.head(_SHOWN_TOTALS).fill_null(float("nan")).iter_rows(named=True):
        mean, sd, low, high = (numbers(row[x]) for x in ("posterior_mean", "posterior_sd", "lower", "upper"))
        text = f"{mean}, sd {sd}, {percent(settings.level)} interval {low} to {high}"
        if "exceeds" in row:
            text += f", above {settings.threshold:g} with probability {row['exceeds']:.3f}"
        found.append(("Total", f"{', '.join(str(row[name]) for name in labels)}: {text}"))
    more = totals.height - len(found)
    return found + [("", f"... and {more:,} more; in Python, `totals` has them all")] * (more > 0)


def _reference(settings: Settings) -> str:
    if settings.against_mean or (
        settings.threshold is None and not model_of(settings).has_error_rates(settings)
    ):
        return "the population's mean"
    return f"{float(bool(settings.log)) if settings.threshold is None else settings.threshold:g}"
