"""Each panel of a figure. Beyond a few thousand groups they show densities and bands, not each group."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxbayes.distributions import Beta
from jaxbayes.inference.checks.check import COUNTS, check, why_unchecked
from jaxbayes.numerics.tails import ndtri
from jaxbayes.tables.plots import curves
from jaxbayes.tables.plots.forest import draw_forest, forest_height
from jaxbayes.tables.plots.funnel import draw_funnel, has_funnel
from jaxbayes.tables.plots.intervals import draw_intervals, draw_ranks
from jaxbayes.tables.plots.views import (
    BLUE,
    GREY,
    MOST_LABELS,
    MOST_POINTS,
    ORANGE,
    View,
    finite,
    name_points,
)
from jaxbayes.tables.wording import percent

_STEPS_PER_BIN = 8
_CHECK_DRAWS = 2**20


def _shrinkage(axes: Any, view: View) -> None:
    raw, mean = view.rows["raw"].to_numpy(), view.rows["posterior_mean"].to_numpy()
    if len(raw) <= MOST_POINTS:
        size = np.clip(2000 / len(raw), 5, 30)
        axes.scatter(raw, mean, size, BLUE, alpha=0.7, linewidths=0, zorder=3, label="a group")
    elif (counts := np.histogram2d(raw, mean, [view.edges(120)] * 2)[0].T).any():
        cells = axes.pcolormesh(
            *[view.edges(120)] * 2,
            np.ma.masked_equal(counts, 0),
            norm="log",
            cmap="viridis_r",
            rasterized=True,
        )
        axes.figure.colorbar(cells, label="groups")
    axes.plot(view.span, view.span, "--", color=GREY, linewidth=1, label="no shrinkage")
    _off_the_scale(axes, view)
    if view.centre is not None:
        axes.axhline(view.centre, color=ORANGE, linewidth=1, label="prior mean")
    view.raw_axis(axes)
    axes.set(yscale=view.scale, ylim=view.span, ylabel="posterior mean")


def _off_the_scale(axes: Any, view: View) -> None:
    """Such groups are marked at the edge, and the farthest at each end is named."""
    points = view.rows["raw", "posterior_mean"].to_numpy()
    pinned = np.clip(points, *view.span)
    outside = np.flatnonzero((pinned != points).any(axis=1) & ~np.isnan(points).any(axis=1))
    if not outside.size:
        return
    cells = np.searchsorted(view.edges(120), pinned[outside])
    marks = pinned[outside[np.unique(cells, axis=0, return_index=True)[1]]]
    axes.scatter(
        *marks.T, 14, ORANGE, marker="D", linewidths=0, zorder=4, clip_on=False, label="off the scale"
    )
    for sign, edge, align in ((-1, view.span[0], "left"), (1, view.span[1], "right")):
        reach = (sign * points[outside]).max(axis=1)
        if reach.max() > sign * edge:
            row = outside[reach.argmax()]
            axes.annotate(
                f"{view.names([row])[0]}: {points[row, 0]:.3g} to {points[row, 1]:.3g}",
                pinned[row],
                (-8 * sign, -8 * sign),
                textcoords="offset points",
                horizontalalignment=align,
                verticalalignment="center",
                fontsize="small",
                bbox={"color": "white", "alpha": 0.7, "pad": 0},
            )


def _prior(axes: Any, view: View) -> None:
    raw = finite(view.rows["raw"])
    bins = int(np.clip(3 * len(raw) ** 0.4, 16, 80))
    possible = view._replace(span=tuple(np.clip(view.span, *view.fit.data.support)))
    fine = possible.edges(bins * _STEPS_PER_BIN)
    edges = fine[::_STEPS_PER_BIN]
    known = view.rows.filter(pl.col("raw").is_finite())
    counts = known["frequency"].to_numpy() if "frequency" in known.columns else np.ones(len(raw))
    shares = np.histogram(raw, edges, weights=counts)[0] / max(counts.sum(), 1)
    axes.stairs(shares, edges, fill=True, color=GREY, alpha=0.45, label="raw estimates")
    # The mass in a sliding bin is on the bars' scale, and needs no density, which a point mass lacks.
    below = curves.prior_cdf(view.fit.prior, view.axis.to_fit(fine), view.component)
    half = _STEPS_PER_BIN // 2
    masses = below[2 * half :] - below[: -2 * half]
    if curves.has_check(view.fit):
        _marginal(axes, view, fine)
    top = max(shares.max(), min(masses.max(), 2 * shares.max())) or 1  # a spike must not flatten the bars
    peak = f" (up to {masses.max():.2f})" if masses.max() > top else ""
    axes.plot(fine[half:-half], masses, "--", color=ORANGE, label=f"fitted prior{peak}")
    view.raw_axis(axes)
    axes.set(ylabel="share in a bin", ylim=(0, 1.25 * top))


def _marginal(axes: Any, view: View, fine: np.ndarray) -> None:
    """The bars that the fit predicts. The ratios of counts are too uneven for a sliding bin."""
    draws = view.axis.from_fit(curves.marginal_draws(view.fit)[:, view.component])
    counts = np.histogram(draws, fine)[0] / np.sum(~np.isnan(draws))
    shares, half = np.convolve(counts, np.ones(_STEPS_PER_BIN), "valid"), _STEPS_PER_BIN // 2
    style: dict[str, Any] = {"color": BLUE, "linewidth": 1.5, "label": "what the fit predicts"}
    if isinstance(view.fit.data, COUNTS):
        axes.stairs(shares[::_STEPS_PER_BIN], fine[::_STEPS_PER_BIN], **style)
    else:
        axes.plot(fine[half:-half], shares, **style)


def _check(axes: Any, view: View) -> None:
    """A QQ plot. The k-th of n uniform quantiles is Beta(k, n + 1 - k), which gives the band."""
    found = check(view.fit, _CHECK_DRAWS, factor=view.factor)
    scores = found.scores.reshape(len(found.rows), -1)[:, view.component]
    order = np.argsort(scores)[: np.sum(~np.isnan(scores))]
    scores, ranks = scores[order], np.arange(1, len(order) + 1)
    expected: Any = ndtri((ranks - 0.5) / len(order))
    low, high = map(ndtri, Beta(ranks, ranks[::-1]).interval(view.level))
    axes.fill_between(
        expected,
        low,
        high,
        color=GREY,
        alpha=0.25,
        linewidth=0,
        label=f"{percent(view.level)} for each point",
    )
    axes.plot(expected, expected, color=GREY, linewidth=0.8)
    size = np.clip(2000 / len(order), 5, 24)
    axes.scatter(expected, scores, size, BLUE, linewidths=0, zorder=3, label="a group")
    axes.set(xlabel="normal quantile", ylabel="score, given the other groups")
    # The outliers are the unbroken run of points beyond the band at each end.
    far = np.flatnonzero(np.cumprod(scores < low) + np.cumprod((scores > high)[::-1])[::-1])
    far = far[np.argsort(-abs(scores[far]))[:MOST_LABELS]]
    name_points(axes, expected, scores, far, view.names_in_fit(found.rows[order[far]]))


def _has_check(view: View) -> bool:
    """A term without variance has no scores."""
    if view.factor is None:
        return curves.has_check(view.fit)
    return (
        not why_unchecked(view.fit, view.factor) and view.fit.effect_sds[view.factor][:, view.component].any()
    )


def _influence(axes: Any, view: View) -> None:
    found = curves.influence(
        view.fit, view.rows["weight"].to_numpy(), view.edges(curves.POINTS - 1), view.axis
    )
    for (label, values), style in zip(found.lines.items(), (":", "-", "--"), strict=False):
        axes.plot(found.points, values, style, color=BLUE, label=label)
    if found.residuals is None:
        axes.plot(view.span, view.span, color=GREY, linewidth=0.8, label="no shrinkage")
        axes.set(xscale=view.scale, yscale=view.scale, xlabel="raw estimate", ylabel="posterior mean")
    else:
        axes.margins(y=0.1)  # room for the marks
        rug = np.full_like(found.residuals, 0.03)
        axes.plot(found.residuals, rug, "|", color=GREY, transform=axes.get_xaxis_transform(), label="values")
        axes.set(
            xlabel="a value's distance from its group's estimate", ylabel="how far it moves the estimate"
        )


class Panel(NamedTuple):
    """One kind of plot."""

    title: str
    draw: Callable[[Any, View], None]
    legend: str | None
    """The corner that it goes in, or None for below the axes."""
    suits: Callable[[View], bool] = lambda view: True
    size: Callable[[View], tuple[float, float]] = lambda view: (5.2, 4.2)
    """In inches."""


def _of_fit(test: Callable[[Any], bool]) -> Callable[[View], bool]:
    return lambda view: test(view.fit)


PANELS = {
    "shrinkage": Panel("Raw against shrunk", _shrinkage, "upper left"),
    "intervals": Panel("Ranked intervals", draw_intervals, "best"),
    "prior": Panel("The fit over the data", _prior, "upper right", _of_fit(curves.has_one_prior)),
    "check": Panel("Leave-one-out check", _check, "upper left", _has_check),
    "influence": Panel("Influence", _influence, "upper left", _of_fit(curves.has_influence)),
    "forest": Panel(
        "Forest plot", draw_forest, None, _of_fit(curves.has_forest), lambda view: (7.5, forest_height(view))
    ),
    "funnel": Panel("Funnel plot", draw_funnel, None, has_funnel, lambda view: (6.2, 5.0)),
    "ranks": Panel(
        "Ranks", draw_ranks, None, lambda view: "rank" in view.rows.columns, lambda view: (6.2, 6.0)
    ),
}
DEFAULT_PANELS = ("shrinkage", "intervals", "prior", "check")
