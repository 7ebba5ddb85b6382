"""What every model gives back: the same columns, and a description for the summary."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxbayes.core.status import Status
from jaxbayes.tables.columns import Columns
from jaxbayes.tables.settings import Settings

_SHOWN_NUMBERS = 10
_ADDED = ("exceeds", "lfsr", "lfdr", "moderated_variance", "moderated_df", "blup_se", "plugin_sd")


class Description(NamedTuple):
    """A model's part of the summary."""

    lines: Sequence[tuple[str, str]]
    status: int
    """The fit's."""
    notes: Sequence[str] = ()
    at_boundary: str = "The groups differ no more than their noise explains, so all get the same estimate."
    not_converged: str = "The fit DID NOT CONVERGE; do not rely on these numbers."
    left_out: str = "had variance 0, which maximum likelihood must leave out of the fit"


class Scored(NamedTuple):
    """Estimates, with their labels still under the names of their roles."""

    table: pl.DataFrame
    missing_rows: int = 0
    """How many of the input's rows had a missing value."""
    notes: Sequence[str] = ()


class Analysis(NamedTuple):
    """A result, with what its summary and its saved file need."""

    scored: Scored
    fit: Any
    describe: Callable[[], Description]
    document: Callable[[], Any]


Scorer = Callable[[Columns], Scored]
"""What a saved fit does with new rows."""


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


def tabulate(labels: pl.DataFrame, shape: tuple[int, ...], cells: Mapping[str, Any]) -> pl.DataFrame:
    """The labels, then the `Estimates` and whatever the model adds. Groups beyond `shape` are padding."""
    flat = {name: np.broadcast_to(values[: shape[0]], shape).ravel() for name, values in cells.items()}
    # A dict that comes out of JAX has its keys sorted.
    flat = {name: flat[name] for name in (*Estimates._fields, *_ADDED) if name in flat} | flat
    return labels.hstack(pl.DataFrame(flat | {"status": _in_words(flat["status"])}, nan_to_null=True))


def ranks(table: pl.DataFrame) -> pl.DataFrame:
    """The s-values and q-values in each slice. A posterior's own would count padding, and no frequencies."""
    counts = pl.col("frequency") if "frequency" in table.columns else pl.repeat(1.0, pl.len())
    columns = {}
    for name, rate in (("s_value", pl.col("lfsr")), ("q_value", pl.col("lfdr"))):
        total, size = (x.sort_by(rate, nulls_last=True).cum_sum() for x in (rate * counts, counts))
        means = (total / size).gather(rate.rank("max") - 1).fill_nan(rate)
        columns[name] = means.over("by") if "by" in table.columns else means
    return table.select(**columns)


def hits(table: pl.DataFrame, rate: float) -> pl.DataFrame:
    """The longest list whose expected share of wrong signs is at most the rate, surest first."""
    strength = (pl.col("posterior_mean") / pl.col("posterior_sd")).abs()  # lfsr can underflow
    return table.filter(pl.col("s_value") <= rate).sort("lfsr", -strength, maintain_order=True)


def with_ranks(table: pl.DataFrame) -> pl.DataFrame:
    """A whole result, with its s-values and q-values if it has error rates."""
    return table.hstack(ranks(table)) if "lfsr" in table.columns else table


def require_information(status: Any) -> None:
    """Raise if a fit had nothing to go on."""
    if status & Status.NO_DATA:
        raise ValueError("no row carries any information to fit a prior to")


def uncertainty(settings: Settings, *, adjusted: bool = True) -> list[tuple[str, str]]:
    """The summary's lines on what the sd and the intervals include. A saved fit may not be `adjusted`."""
    intervals = f"the {100 * settings.level:g}% intervals"
    if settings.model == "credibility":
        variances = "and of the variances" if adjusted else "but not of the variances"
        return [("Uncertainty", f"the sd and {intervals} include the error of the prior mean {variances}")]
    if settings.method == "bayes":
        return [("Uncertainty", f"the sd and {intervals} include the uncertainty of the prior's parameters")]
    return [("Uncertainty", f"the sd and {intervals} treat the fitted prior as known")]


def normal_reach(level: float) -> float:
    """How many sds a normal interval reaches to each side."""
    return -statistics.NormalDist().inv_cdf((1 - level) / 2)


def counted(count: int, noun: str) -> str:
    """Such as `1 group` or `1,200 groups`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def numbers(values: Any) -> str:
    """A number, a vector or a matrix on one short line."""
    if np.ndim(values) == 0:
        return f"{values:.7g}" if 1e5 <= abs(values) < 1e7 else f"{values:.5g}"
    shown = [numbers(value) for value in values[:_SHOWN_NUMBERS]]
    return f"({', '.join(shown)}{', ...' if len(values) > _SHOWN_NUMBERS else ''})"


def _in_words(status: np.ndarray) -> pl.Series:
    codes = pl.Series(status)
    return codes.replace_strict({code: Status(code).words for code in codes.unique()}, return_dtype=pl.String)
