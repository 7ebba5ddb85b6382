"""The forest plot: each study's interval beside its posterior's, above the pooled effect."""

from typing import Any

import numpy as np

from jaxbayes.inference.meta_analysis import meta_analysis, why_no_meta_analysis
from jaxbayes.tables.models.predictive import critical_value
from jaxbayes.tables.plots.views import BLACK, BLUE, GREY, LONG_LABEL, ORANGE, View
from jaxbayes.tables.wording import percent

_MOST_STUDIES, _SHOWN_OUTLIERS = 60, 30
_BELOW = 0.3  # how far a posterior lies under its study


def forest_height(view: View) -> float:
    """In inches."""
    return 2.3 + 0.27 * (view.rows.height if view.rows.height <= _MOST_STUDIES else _SHOWN_OUTLIERS)


def draw_forest(axes: Any, view: View) -> None:
    """All the studies in the table's order, or of many the farthest from their prior means."""
    shown = _chosen(view)
    raw, weight, mean, lower, upper = (
        view.rows[shown]["raw", "weight", "posterior_mean", "lower", "upper"].to_numpy().T
    )
    places, label = np.arange(len(shown)), f"estimate, with {percent(view.level)} interval"
    half_width = critical_value(1 - view.level) * weight**-0.5
    ends = view.axis.from_fit(view.axis.to_fit(raw) + np.array([-half_width, half_width]))
    axes.hlines(places, *ends, BLACK, linewidth=1)
    sizes = 8 + 50 * np.sqrt(np.fmin(weight / weight[weight < np.inf].max(initial=0), 1))
    axes.scatter(raw, places, sizes, BLACK, marker="s", zorder=3, label=label)
    axes.hlines(places + _BELOW, lower, upper, BLUE, linewidth=1)
    axes.scatter(mean, places + _BELOW, 10, BLUE, zorder=3, label="posterior mean")
    names = view._replace(label_width=LONG_LABEL).names(shown)
    labelled = list(zip(places, names, zip(raw, *ends, strict=True), strict=True))
    if not why_no_meta_analysis(view.fit):
        labelled += _draw_pooled(axes, view, len(shown) + 0.5)
    heights, labels, figures = zip(*labelled, strict=True)
    axes.set_yticks(heights, labels)
    column = axes.secondary_yaxis("right")
    column.set_yticks(heights, _in_figures(np.array(figures)))
    for side in (axes, column):
        side.tick_params("y", length=0, labelsize="small")
        side.spines[["left", "right"]].set_visible(False)
    axes.set(xscale="log" if view.axis.is_ratio else "linear", ylim=(heights[-1] + 0.8, -0.8))
    if (limits := axes.get_xlim())[0] < (null := view.axis.from_fit(np.zeros(()))) < limits[1]:
        axes.axvline(null, color=GREY, linewidth=0.8, zorder=0)
    total = len(view.informative)
    note = f" (the {len(shown)} most outlying of {total:,})" if len(shown) < total else ""
    axes.set_xlabel(("ratio" if view.axis.is_ratio else "effect") + note)


def _chosen(view: View) -> Any:
    known = view.informative
    if len(known) <= _MOST_STUDIES:
        return known
    raw, centre, weight = view.rows[known]["raw", "prior_mean", "weight"].to_numpy().T
    gaps = view.axis.to_fit(raw) - np.nan_to_num(
        view.axis.to_fit(centre), nan=np.median(view.axis.to_fit(raw))
    )
    # A rough spread will do to order them, and every prior has one.
    distances = abs(gaps) / np.sqrt(1 / weight + np.median(gaps**2))
    farthest = np.argpartition(-distances, _SHOWN_OUTLIERS)[:_SHOWN_OUTLIERS]
    return known[farthest[np.argsort(-raw[farthest])]]


def _draw_pooled(axes: Any, view: View, height: float) -> list[Any]:
    report = meta_analysis(view.fit, view.level)
    pooled, new = (view.axis.from_fit(np.array(x)) for x in (report.pooled, report.prediction))
    axes.fill(pooled[[1, 0, 2, 0]], height + np.array([0, -0.35, 0, 0.35]), color=ORANGE, linewidth=0)
    axes.hlines(height + 1, *new[1:], ORANGE, linewidth=2.5)
    axes.axvline(pooled[0], color=ORANGE, linewidth=0.8, linestyle=":", zorder=0)
    name = "Pooled" if view.fit.basis is None else "At average covariates"
    spread = f"τ = {report.tau.value:.2g}, I² = {report.i_squared.value:.0%}"
    return [(height, f"{name} ({spread})", pooled), (height + 1, "A new study", new)]


def _in_figures(rows: np.ndarray) -> list[str]:
    """Each value and its interval, to the decimals that a typical interval needs."""
    width = np.median(rows[:, 2] - rows[:, 1]) or 1.0
    decimals = max(0, 2 - int(np.floor(np.log10(width * 3))))
    return ["{1:z.{0}f}  [{2:z.{0}f}, {3:z.{0}f}]".format(decimals, *row).replace("-", "−") for row in rows]
