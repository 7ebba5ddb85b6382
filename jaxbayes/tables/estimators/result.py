"""What every model gives back: the same columns, and a description for the summary."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import polars as pl

from jaxbayes.core.status import Status
from jaxbayes.tables.input.columns import Columns
from jaxbayes.tables.options.schema import Settings
from jaxbayes.tables.wording import percent

_ADDED = (
    *("exceeds", "expected_loss", "side", "lfsr", "lfdr", "log_lfsr"),
    *("moderated_variance", "moderated_df", "blup_se", "plugin_sd"),
)


type Lines = Iterator[tuple[str, str]]
"""Lines of the summary, each with its title."""


class Description(NamedTuple):
    """A model's part of the summary."""

    lines: Sequence[tuple[str, str]]
    status: int
    """The fit's."""
    notes: Sequence[str] = ()
    in_brief: str = ""
    """For a slice, if no one line of the summary says enough."""
    at_boundary: str = "The groups differ no more than their noise explains, so all get the same estimate."
    not_converged: str = "The fit DID NOT CONVERGE; do not rely on these numbers."
    left_out: str = "had variance 0, which maximum likelihood must leave out of the fit"


class Scored(NamedTuple):
    """Estimates, with their labels still under the names of their roles."""

    table: pl.DataFrame
    missing_rows: int = 0
    """How many of the input's rows had a missing value."""
    notes: Sequence[str] = ()
    rows: pl.DataFrame | None = None
    """For `--per-row`, each `ROW`'s own estimates, where those are not its group's."""
    totals: pl.DataFrame | None = None


class Analysis(NamedTuple):
    """A result, with what its summary and its saved file need."""

    scored: Scored
    fit: Any
    describe: Callable[[], Description]
    document: Callable[[], Any]


Scorer = Callable[[Columns], Scored]
"""What a saved fit does with new rows."""


class Estimator(Protocol):
    """A module that fits some of the models. All the other stages are shared."""

    def analyse(self, columns: Columns, settings: Settings) -> Analysis:
        """Fit these rows, and give their estimates."""

    def scorer(self, document: dict[str, Any], place: str, settings: Settings) -> Scorer:
        """Read a saved fit, which lies at this `place` of its file."""

    def uncertainty(self, settings: Settings, documents: Iterable[dict[str, Any]] = ()) -> tuple[str, str]:
        """The summary's line on what the sd and the intervals include, under new fits or these saved ones."""


class Estimates(NamedTuple):
    """The columns of every result. Each broadcasts to (groups, *components)."""

    raw: Any
    weight: Any
    prior_mean: Any
    credibility: Any
    posterior_mean: Any
    posterior_sd: Any
    lower: Any
    upper: Any
    status: Any


def summaries(posterior: Any, level: float, threshold: float | None = None) -> dict[str, Any]:
    """The mean, sd and interval of a distribution or a total, and its probability above any threshold."""
    cells = {"posterior_mean": posterior.mean, "posterior_sd": posterior.sd}
    cells["lower"], cells["upper"] = posterior.interval(level)
    if threshold is not None:
        has_own = hasattr(posterior, "exceeds")  # which keeps its digits in the upper tail
        cells["exceeds"] = posterior.exceeds(threshold) if has_own else 1 - posterior.cdf(threshold)
    return cells


def tabulate(labels: pl.DataFrame, shape: tuple[int, ...], cells: Mapping[str, Any]) -> pl.DataFrame:
    """The labels, then the `Estimates` and whatever the model adds. Groups beyond `shape` are padding."""
    flat = {name: np.broadcast_to(values[: shape[0]], shape).ravel() for name, values in cells.items()}
    # A dict that comes out of JAX has its keys sorted.
    flat = {name: flat[name] for name in (*Estimates._fields, *_ADDED) if name in flat} | flat
    table = pl.DataFrame(flat | {"status": _in_words(flat["status"])}, nan_to_null=True)
    if "side" in flat:
        table = table.with_columns(pl.col("side").replace_strict({1.0: "above", -1.0: "below"}))
    return labels.hstack(table)


def s_values(table: pl.DataFrame) -> pl.DataFrame:
    """The s-values and any q-values, within each slice and with each row counted by its frequency."""
    counts = pl.col("frequency") if "frequency" in table.columns else pl.repeat(1.0, pl.len())
    columns = {}
    for name, local in (("s_value", "lfsr"), ("q_value", "lfdr"))[: 1 + ("lfdr" in table.columns)]:
        rate = pl.col(local)
        total, size = (x.sort_by(rate, nulls_last=True).cum_sum() for x in (rate * counts, counts))
        means = (total / size).gather(rate.rank("max") - 1).fill_nan(rate)
        columns[name] = means.over("by") if "by" in table.columns else means
    return table.select(**columns)


def is_hit(settings: Settings) -> pl.Expr:
    """Which rows are in the longest list whose expected share of wrong claims is at most `--hits`."""
    is_sure = pl.col("s_value") <= settings.hits
    return is_sure & (pl.col("side") == settings.side) if settings.side in ("above", "below") else is_sure


def with_s_values(table: pl.DataFrame) -> pl.DataFrame:
    """A whole result, with its s-values and q-values if it has error rates."""
    return table.hstack(s_values(table)) if needs_s_values(table) else table


def needs_s_values(table: pl.DataFrame) -> bool:
    """They compare groups, so a result for each row of the input has none."""
    return {"lfsr", "raw"} <= {*table.columns}


def require_information(status: jax.Array) -> None:
    """Raise if a fit had nothing to go on."""
    if status & Status.NO_DATA:
        raise ValueError("no row carries any information to fit a prior to")


def on_uncertainty(settings: Settings, what: str) -> tuple[str, str]:
    """The summary's line on what the sd and the intervals do."""
    return "Uncertainty", f"the sd and the {percent(settings.level)} intervals {what}"


def _in_words(status: np.ndarray) -> pl.Series:
    codes = pl.Series(status)
    return codes.replace_strict({code: Status(code).words for code in codes.unique()}, return_dtype=pl.String)
