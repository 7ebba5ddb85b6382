"""Intervals in order, of values or of ranks. However many groups there are, those at each end are named."""

from typing import Any

import numpy as np
import polars as pl

from jaxbayes.tables.output.summary import short_label
from jaxbayes.tables.plots.views import BLUE, GREY, LONG_LABEL, ORANGE, View, plain

_MOST_NAMED, _MOST_RANKED = 30, 200
_NAMED_AT_AN_END = 3, 10


def draw_ranks(axes: Any, view: View) -> None:
    """The same panel for the ranks, with the first at the top. Of many, a log scale keeps the best apart."""
    rows = view.rows.with_columns(
        raw=pl.col("raw").rank(descending=True),
        posterior_mean="rank",
        lower="rank_lower",
        upper="rank_upper",
        prior_mean=None,
    )
    scale = "log" if rows.height > _MOST_RANKED else "linear"
    view = view._replace(rows=rows, span=(1, rows.height), scale=scale, label_width=LONG_LABEL)
    draw_intervals(axes, view, _NAMED_AT_AN_END[1])
    axes.invert_yaxis()
    axes.set_xlabel("rank (1 is the largest)")
    if scale == "linear":
        axes.locator_params("x", integer=True)


def draw_intervals(axes: Any, view: View, least_named: int = _NAMED_AT_AN_END[0]) -> None:
    """Each group's interval, or bands and the outliers if there are too many."""
    means = view.rows["posterior_mean"]
    order = means.arg_sort(nulls_last=True)
    if len(order) > _MOST_NAMED:
        order = order.filter(means[order].is_finite())
    rows = view.rows.select("raw", "posterior_mean", "lower", "upper")[order].with_row_index("rank", 1)
    count = rows.height
    if count <= _MOST_NAMED:
        _draw_groups(axes, rows, view)
        axes.set_yticks(rows["rank"], view.names(order))
    else:
        low, high = _count_outliers(rows["posterior_mean"].to_numpy(), view.scale)
        below, above = np.clip([low, high], least_named, _NAMED_AT_AN_END[1]).tolist()
        if count <= _MOST_RANKED:
            _draw_groups(axes, rows, view)
        else:
            low, high = np.clip([low, high], [below, above], _MOST_RANKED // 2).tolist()
            _draw_groups(axes, pl.concat([rows.head(low), rows.tail(high)]), view)
            _draw_bands(axes, rows[below:-above])
        _name_ends(axes, view.names(order.head(below)), view.names(order.tail(above)), count)
    if view.centre is not None:
        axes.axvline(view.centre, color=ORANGE, linewidth=1)
    axes.tick_params("y", labelsize="small")
    axes.set(xscale=view.scale, xlabel="estimate", ylabel=plain(short_label(" / ".join(view.labels.columns))))


def _count_outliers(means: np.ndarray, scale: str) -> tuple[int, int]:
    """How many lie below and above Tukey's fences."""
    values = np.log(means) if scale == "log" else means
    lower, upper = np.quantile(values, [0.25, 0.75])
    reach = 1.5 * (upper - lower)
    return int(np.sum(values < lower - reach)), int(np.sum(values > upper + reach))


def _draw_groups(axes: Any, rows: pl.DataFrame, view: View) -> None:
    rank, raw, mean, lower, upper = rows.to_numpy().T
    size = np.clip(80 / max(len(rank), 1) ** 0.5, 4, 20)
    axes.hlines(rank, lower, upper, BLUE, alpha=0.45, linewidth=size / 8, label="interval")
    axes.scatter(mean, rank, size, BLUE, zorder=3, label="posterior mean")
    shown = (raw >= np.fmin(lower, view.span[0])) & (raw <= np.fmax(upper, view.span[1]))
    axes.scatter(np.where(shown, raw, np.nan), rank, size, GREY, marker="x", linewidths=0.8, label="raw")


def _draw_bands(axes: Any, rows: pl.DataFrame) -> None:
    band = pl.int_range(pl.len()) * min(50, rows.height // 20) // rows.height
    bands = rows.group_by(band, maintain_order=True).agg(
        place=pl.col("rank").mean(),
        lower=pl.col("lower").median(),
        upper=pl.col("upper").median(),
        lowest=pl.col("lower").quantile(0.05),
        highest=pl.col("upper").quantile(0.95),
    )
    for ends, alpha, label in (
        (("lowest", "highest"), 0.15, "5th to 95th percentile"),
        (("lower", "upper"), 0.35, "median interval"),
    ):
        axes.fill_betweenx(*bands["place", *ends], color=BLUE, alpha=alpha, linewidth=0, label=label)
    axes.plot(*rows[np.linspace(0, rows.height - 1, 500).astype(int)]["posterior_mean", "rank"], color=BLUE)


def _name_ends(axes: Any, lowest: list[str], highest: list[str], count: int) -> None:
    """The named ranks are as far apart as in a full panel, and the others share what height is left."""
    ranks = np.array([0, len(lowest) + 1, count - len(highest), count + 1])
    heights = np.array([0, len(lowest) + 1, _MOST_NAMED - len(highest), _MOST_NAMED + 1])
    scale = (lambda y: np.interp(y, ranks, heights), lambda y: np.interp(y, heights, ranks))
    axes.set_yscale("function", functions=scale)
    axes.set_ylim(0, count + 1)
    axes.set_yticks(
        [*range(1, ranks[1]), ranks[1:3].mean(), *range(ranks[2] + 1, count + 1)],
        [*lowest, f"({count - len(lowest) - len(highest):,} more)", *highest],
    )
