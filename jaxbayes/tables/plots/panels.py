"""Each panel of a figure. Beyond a few thousand groups they show densities and bands, not each group."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from jaxbayes.tables.plots import curves
from jaxbayes.tables.plots.intervals import draw_intervals
from jaxbayes.tables.plots.views import BLUE, GREY, MOST_POINTS, ORANGE, View, finite

_STEPS_PER_BIN = 8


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
    edges, fine = possible.edges(bins), possible.edges(bins * _STEPS_PER_BIN)
    known = view.rows.filter(pl.col("raw").is_finite())
    counts = known["frequency"].to_numpy() if "frequency" in known.columns else np.ones(len(raw))
    shares = np.histogram(raw, edges, weights=counts)[0] / max(counts.sum(), 1)
    axes.stairs(shares, edges, fill=True, color=GREY, alpha=0.45, label="raw estimates")
    # The mass in a sliding bin is on the bars' scale, and needs no density, which a point mass lacks.
    below = curves.prior_cdf(view.fit.prior, view.axis.to_fit(fine), view.component)
    half = _STEPS_PER_BIN // 2
    masses = below[2 * half :] - below[: -2 * half]
    top = max(shares.max(), min(masses.max(), 2 * shares.max())) or 1  # a spike must not flatten the bars
    peak = f" (up to {masses.max():.2f})" if masses.max() > top else ""
    axes.plot(fine[half:-half], masses, color=ORANGE, label=f"fitted prior{peak}")
    view.raw_axis(axes)
    axes.set(ylabel="share in a bin", ylim=(0, 1.2 * top))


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
        rug = np.full_like(found.residuals, 0.03)
        axes.plot(found.residuals, rug, "|", color=GREY, transform=axes.get_xaxis_transform(), label="values")
        axes.set(
            xlabel="a value's distance from its group's estimate", ylabel="how far it moves the estimate"
        )


PANELS: dict[str, tuple[str, Callable[[Any, View], None], str]] = {
    "shrinkage": ("Raw against shrunk", _shrinkage, "upper left"),
    "intervals": ("Ranked intervals", draw_intervals, "best"),
    "prior": ("The prior over the data", _prior, "upper right"),
    "influence": ("Influence", _influence, "upper left"),
}
