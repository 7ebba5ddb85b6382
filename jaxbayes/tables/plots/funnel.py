"""The funnel plot: raw estimates against their precision, between the limits that the fit predicts."""

from typing import Any

import numpy as np

from jaxbayes import likelihoods
from jaxbayes.tables.plots import curves
from jaxbayes.tables.plots.views import BLACK, BLUE, GREY, MOST_LABELS, MOST_POINTS, ORANGE, View, name_points
from jaxbayes.tables.wording import percent

_HEIGHTS = 40
_OUTER = 0.998  # about three sds


def has_funnel(view: View) -> bool:
    """In a mixed model, a raw effect's error follows from its weight only if its factor has one term."""
    return curves.has_funnel(view.fit) if view.factor is None else len(view.fit.terms[view.factor]) == 1


def draw_funnel(axes: Any, view: View) -> None:
    """With covariates, each estimate is moved to their average."""
    known, axis, fit = view.informative, view.axis, view.fit
    raw, weight, centres = view.rows[known]["raw", "weight", "prior_mean"].to_numpy().T
    tails = (1 + np.array([-_OUTER, -view.level, view.level, _OUTER])) / 2
    if view.factor or isinstance(fit.data, likelihoods.Normal):
        height = weight**-0.5 * (float(fit.residual_sd) if view.factor else 1)
        heights = np.linspace(1e-6, 1.08, _HEIGHTS) * (height.max() or 1)
        axes.set(ylim=(heights[-1], 0), ylabel="standard error" + " of the log" * axis.is_ratio)
        centre, limits, noise = (
            curves.funnel_of_effects(fit.covariances[view.factor].item() ** 0.5, heights, tails)
            if view.factor
            else curves.funnel(fit, heights**-2, tails)
        )
    else:
        height, heights = weight, np.geomspace(weight.min() / 1.15, weight.max() * 1.15, _HEIGHTS)
        weights = np.maximum(heights.round(), 1) if isinstance(fit.data, likelihoods.Binomial) else heights
        model: Any = curves.model_of_fit(fit)
        axes.set(yscale="log", ylim=heights[[0, -1]], ylabel=model.numbers[1])
        centre, limits, noise = curves.funnel(fit, weights, tails)
        limits, noise = _smoothed(limits), _smoothed(noise)
    _draw_limits(axes, view, heights, axis.from_fit(limits), axis.from_fit(noise))
    axes.axvline(axis.from_fit(centre), color=ORANGE, linewidth=1, zorder=3)

    if is_adjusted := view.factor is None and fit.basis is not None:
        raw = axis.from_fit(axis.to_fit(raw) - axis.to_fit(centres) + centre)
    size = np.clip(50 / len(raw) ** 0.5, 1.5, 5)
    style = {"markersize": size, "markeredgewidth": 0, "rasterized": len(raw) > MOST_POINTS}
    axes.plot(raw, height, "o", color=BLACK, alpha=0.7 if len(raw) <= MOST_POINTS else 0.4, **style)
    axes.set(xscale=view.scale, xlabel="raw estimate" + " at average covariates" * is_adjusted)

    low, high = (np.interp(height, heights, x) for x in limits[1:3])
    excess = abs(axis.to_fit(raw) - (low + high) / 2) / np.maximum((high - low) / 2, 1e-150)
    outliers = np.flatnonzero(excess > 1)
    outliers = outliers[np.argsort(-excess[outliers])[:MOST_LABELS]]
    name_points(axes, raw, height, outliers, view.names(known[outliers]))


def _smoothed(lines: Any) -> Any:
    """The draws of counts differ from height to height. This keeps each line's ends, and its trend."""
    padded = np.pad(lines, ((0, 0), (3, 3)), "reflect", reflect_type="odd")
    return np.array([np.convolve(x, np.array([1, 2, 3, 4, 3, 2, 1]) / 16, "valid") for x in padded])


def _draw_limits(axes: Any, view: View, heights: Any, limits: Any, noise: Any) -> None:
    """The edges lie above the points, which would hide them if they are many."""
    for ends, share, alpha in ((limits[1:3], view.level, 0.16), (limits[::3], _OUTER, 0.08)):
        label = f"{percent(share)} predicted"
        axes.fill_betweenx(heights, *ends, color=BLUE, alpha=alpha, linewidth=0, label=label)
        axes.plot(ends.T, heights, color=BLUE, linewidth=0.6, zorder=3)
    lines = axes.plot(noise[1:3].T, heights, "--", color=GREY, linewidth=1, zorder=3)
    lines[0].set_label(f"{percent(view.level)} from noise alone")
