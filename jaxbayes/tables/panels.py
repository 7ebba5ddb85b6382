"""Each panel of a figure. Beyond a few thousand groups they show densities and bands, not each group."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxbayes.tables import curves
from jaxbayes.tables.summary import short_label

_MOST_NAMED, _MOST_RANKED, _MOST_POINTS = 30, 200, 2000
_TAIL = 0.002
_STEPS_PER_BIN = 8
_BLUE, _ORANGE, _GREY = "#1f5fa8", "#d9730d", "#8c8c8c"


class View(NamedTuple):
    """The rows that one set of panels shows: all of them, or those of one component of a vector."""

    rows: pl.DataFrame
    labels: pl.DataFrame
    fit: Any
    component: int
    span: tuple[float, float]
    scale: str

    @classmethod
    def of(cls, rows: pl.DataFrame, labels: pl.DataFrame, fit: Any, component: int) -> "View":
        values = _finite(rows["raw"].append(rows["posterior_mean"]))
        tail = _TAIL if rows.height > _MOST_POINTS else 0
        shares = [tail, 0.1, 0.5, 0.9, 1 - tail]
        low, lower, middle, upper, high = np.quantile(values if values.size else [0.0], shares)
        if low > 0 and min(high / middle, middle / low) > 5:  # such as variances
            return cls(rows, labels, fit, component, (low / 1.3, high * 1.3), "log")
        if fence := 10 * (upper - lower):  # one wild value must not squash the rest
            kept = values[(values >= lower - fence) & (values <= upper + fence)]
            low, high = max(low, kept.min()), min(high, kept.max())
        margin = 0.06 * (high - low) or 0.1 * abs(middle) or 1.0
        return cls(rows, labels, fit, component, (low - margin, high + margin), "linear")

    def edges(self, bins: int) -> np.ndarray:
        return (np.geomspace if self.scale == "log" else np.linspace)(*self.span, bins + 1)

    def raw_axis(self, axes: Any) -> None:
        outside = self.rows.height - self.rows["raw"].is_between(*self.span).sum()
        note = f" ({outside:,} absent or off the scale)" if outside else ""
        axes.set(xscale=self.scale, xlim=self.span, xlabel=f"raw estimate{note}")


def _shrinkage(axes: Any, view: View) -> None:
    raw, mean = view.rows["raw"].to_numpy(), view.rows["posterior_mean"].to_numpy()
    if len(raw) <= _MOST_POINTS:
        size = np.clip(2000 / len(raw), 5, 30)
        axes.scatter(raw, mean, size, _BLUE, alpha=0.7, linewidths=0, zorder=3, label="a group")
    elif (counts := np.histogram2d(raw, mean, [view.edges(120)] * 2)[0].T).any():
        cells = axes.pcolormesh(
            *[view.edges(120)] * 2,
            np.ma.masked_equal(counts, 0),
            norm="log",
            cmap="viridis_r",
            rasterized=True,
        )
        axes.figure.colorbar(cells, label="groups")
    axes.plot(view.span, view.span, "--", color=_GREY, linewidth=1, label="no shrinkage")
    if (centre := _common_centre(view)) is not None:
        axes.axhline(centre, color=_ORANGE, linewidth=1, label="prior mean")
    view.raw_axis(axes)
    axes.set(yscale=view.scale, ylim=view.span, ylabel="posterior mean")


def _intervals(axes: Any, view: View) -> None:
    order = view.rows["posterior_mean"].arg_sort(nulls_last=True)
    raw, mean, lower, upper = view.rows[order].select("raw", "posterior_mean", "lower", "upper").to_numpy().T
    rank = np.arange(1, len(mean) + 1)
    if len(rank) <= _MOST_RANKED:
        size = np.clip(80 / len(rank) ** 0.5, 4, 20)
        axes.hlines(rank, lower, upper, _BLUE, alpha=0.45, linewidth=size / 8, label="interval")
        axes.scatter(mean, rank, size, _BLUE, zorder=3, label="posterior mean")
        raw = np.where((raw >= view.span[0]) & (raw <= view.span[1]), raw, np.nan)
        axes.scatter(raw, rank, size, _GREY, marker="x", linewidths=0.8, label="raw")
    else:
        bands = (
            pl.DataFrame({"rank": rank, "lower": lower, "upper": upper}, nan_to_null=True)
            .group_by((pl.col("rank") - 1) * min(50, len(rank) // 20) // len(rank), maintain_order=True)
            .agg(
                place=pl.col("rank").mean(),
                lower=pl.col("lower").median(),
                upper=pl.col("upper").median(),
                lowest=pl.col("lower").quantile(0.05),
                highest=pl.col("upper").quantile(0.95),
            )
        )
        for ends, alpha, label in (
            (("lowest", "highest"), 0.15, "5th to 95th percentile"),
            (("lower", "upper"), 0.35, "median interval"),
        ):
            axes.fill_betweenx(*bands["place", *ends], color=_BLUE, alpha=alpha, linewidth=0, label=label)
        some = np.linspace(_TAIL, 1 - _TAIL, 500) * (len(rank) - 1)
        axes.plot(mean[some.astype(int)], rank[some.astype(int)], color=_BLUE, label="posterior mean")
    if (centre := _common_centre(view)) is not None:
        axes.axvline(centre, color=_ORANGE, linewidth=1)
    if len(rank) <= _MOST_NAMED:
        names = [" / ".join(map(str, row)) for row in view.labels[order].iter_rows()]
        axes.set_yticks(rank, [plain(short_label(name)) for name in names], fontsize="small")
        axes.set_ylabel(plain(short_label(" / ".join(view.labels.columns))))
    else:
        axes.set_ylabel("rank")
        axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(xscale=view.scale, xlabel="estimate")


def _prior(axes: Any, view: View) -> None:
    raw = _finite(view.rows["raw"])
    bins = int(np.clip(3 * len(raw) ** 0.4, 16, 80))
    possible = view._replace(span=tuple(np.clip(view.span, *view.fit.data.support)))
    edges, fine = possible.edges(bins), possible.edges(bins * _STEPS_PER_BIN)
    known = view.rows.filter(pl.col("raw").is_finite())
    counts = known["frequency"].to_numpy() if "frequency" in known.columns else np.ones(len(raw))
    shares = np.histogram(raw, edges, weights=counts)[0] / max(counts.sum(), 1)
    axes.stairs(shares, edges, fill=True, color=_GREY, alpha=0.45, label="raw estimates")
    # The mass in a sliding bin is on the bars' scale, and needs no density, which a point mass lacks.
    below = curves.prior_cdf(view.fit.prior, fine, view.component)
    half = _STEPS_PER_BIN // 2
    masses = below[2 * half :] - below[: -2 * half]
    top = max(shares.max(), min(masses.max(), 2 * shares.max())) or 1  # a spike must not flatten the bars
    peak = f" (up to {masses.max():.2f})" if masses.max() > top else ""
    axes.plot(fine[half:-half], masses, color=_ORANGE, label=f"fitted prior{peak}")
    view.raw_axis(axes)
    axes.set(ylabel="share in a bin", ylim=(0, 1.2 * top))


def _influence(axes: Any, view: View) -> None:
    found = curves.influence(view.fit, view.rows["weight"].to_numpy(), view.edges(curves.POINTS - 1))
    for (label, values), style in zip(found.lines.items(), (":", "-", "--"), strict=False):
        axes.plot(found.points, values, style, color=_BLUE, label=label)
    if found.residuals is None:
        axes.plot(view.span, view.span, color=_GREY, linewidth=0.8, label="no shrinkage")
        axes.set(xscale=view.scale, yscale=view.scale, xlabel="raw estimate", ylabel="posterior mean")
    else:
        rug = np.full_like(found.residuals, 0.03)
        axes.plot(
            found.residuals, rug, "|", color=_GREY, transform=axes.get_xaxis_transform(), label="values"
        )
        axes.set(
            xlabel="a value's distance from its group's estimate", ylabel="how far it moves the estimate"
        )


PANELS: dict[str, tuple[str, Callable[[Any, View], None], str]] = {
    "shrinkage": ("Raw against shrunk", _shrinkage, "upper left"),
    "intervals": ("Ranked intervals", _intervals, "lower right"),
    "prior": ("The prior over the data", _prior, "upper right"),
    "influence": ("Influence", _influence, "upper left"),
}


def _common_centre(view: View) -> float | None:
    """A two-stage fit shrinks each row towards a slightly different point, so take the middle one."""
    centres = _finite(view.rows["prior_mean"].unique())
    if len(centres) == 1 or (len(centres) and curves.has_one_prior(view.fit)):
        return float(np.median(centres))
    return None


def _finite(column: pl.Series) -> np.ndarray:
    values = column.cast(pl.Float64).to_numpy()
    return values[np.isfinite(values)]


def plain(text: str) -> str:
    """Matplotlib would read what lies between two dollar signs as a formula."""
    return text.replace("$", r"\$")
