"""What the panels of a figure share: their rows, the scale of their axes, and their colours."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view

from jaxbayes.tables.output.summary import short_label
from jaxbayes.tables.plots import curves

MOST_POINTS, MOST_LABELS, LONG_LABEL = 2000, 6, 44
BLUE, ORANGE, GREY, BLACK = "#1f5fa8", "#d9730d", "#8c8c8c", "#222222"
_CELLS = 100
"""Labels are placed on a grid with this many cells to a side."""
_LETTER, _LABEL_HEIGHT, _LABEL_GAP = 1.4, 6, 2  # in cells
_TAIL = 0.002


class View(NamedTuple):
    """The rows that one set of panels shows: all of them, or those of one component of a vector."""

    rows: pl.DataFrame
    labels: pl.DataFrame
    fit: Any
    component: int
    span: tuple[float, float]
    scale: str
    level: float = 0.95
    label_width: int = 24
    factor: str | None = None
    """That of a mixed model, whose term is the component."""

    @classmethod
    def of(cls, rows: pl.DataFrame, labels: pl.DataFrame, fit: Any, component: int) -> View:
        values = finite(rows["raw"].append(rows["posterior_mean"]))
        tail = _TAIL if rows.height > MOST_POINTS else 0
        shares = [tail, 0.1, 0.5, 0.9, 1 - tail]
        low, lower, middle, upper, high = np.quantile(values if values.size else [0.0], shares)
        positive = low > 0 and not (rows["posterior_mean"] <= 0).any()
        if positive and (
            "log_mean" in rows.columns or min(high / middle, middle / low) > 5
        ):  # such as variances
            return cls(rows, labels, fit, component, (low / 1.3, high * 1.3), "log")
        if fence := 10 * (upper - lower):  # one wild value must not squash the rest
            kept = values[(values >= lower - fence) & (values <= upper + fence)]
            low, high = max(low, kept.min()), min(high, kept.max())
        margin = 0.06 * (high - low) or 0.1 * abs(middle) or 1.0
        return cls(rows, labels, fit, component, (low - margin, high + margin), "linear")

    @property
    def axis(self) -> curves.Axis:
        return curves.Axis.of(self.fit, self.rows)

    @property
    def centre(self) -> float | None:
        """A two-stage fit shrinks each row towards a slightly different point, so take the middle one."""
        centres = finite(self.rows["prior_mean"].unique())
        if len(centres) == 1 or (len(centres) and curves.has_one_prior(self.fit)):
            return float(np.median(centres))
        return None

    @property
    def informative(self) -> np.ndarray:
        """The positions of the rows that have data."""
        raw, weight = self.rows["raw", "weight"].to_numpy().T
        return np.flatnonzero(np.isfinite(raw) & (weight > 0))

    def names(self, positions: Any) -> list[str]:
        """The labels of these rows, ready to draw."""
        texts = (" / ".join(map(str, row)) for row in self.labels[positions].iter_rows())
        return [plain(short_label(text, self.label_width)) for text in texts]

    def names_in_fit(self, positions: np.ndarray) -> list[str]:
        """The labels of the fit's rows; or none, if the table no longer holds these rows in their places."""
        if not positions.size or positions.max() >= self.rows.height:
            return []
        own = self.fit.own_estimates(self.factor) if self.factor else curves.raw_and_weight(self.fit)
        raw, shown = self.axis.from_fit(own[0][positions, self.component]), self.rows["raw"].to_numpy()
        return self.names(positions) if np.allclose(raw, shown[positions], atol=0, equal_nan=True) else []

    def edges(self, bins: int) -> np.ndarray:
        return (
            np.geomspace(*self.span, bins + 1) if self.scale == "log" else np.linspace(*self.span, bins + 1)
        )

    def raw_axis(self, axes: Any) -> None:
        outside = self.rows.height - self.rows["raw"].is_between(*self.span).sum()
        note = f" ({outside:,} absent or off the scale)" if outside else ""
        axes.set(xscale=self.scale, xlim=self.span, xlabel=f"raw estimate{note}")


def name_points(axes: Any, x: np.ndarray, y: np.ndarray, chosen: np.ndarray, names: list[str]) -> None:
    """Label the chosen points. Each label takes the nearest place that covers no point and no other label."""
    axes.autoscale_view()
    points = (axes.transData + axes.transAxes.inverted()).transform(np.column_stack([x, y]))
    edges = np.linspace(0, 1, _CELLS + 1)
    occupied = (np.histogram2d(points[:, 0], points[:, 1], edges)[0] > 0).astype(float)
    for name, row in zip(names, chosen, strict=False):
        width = min(round(_LETTER * (len(name) + 2)), _CELLS)
        # The cost of a label whose lower left corner is in each cell.
        covered = sliding_window_view(occupied, (width, _LABEL_HEIGHT)).sum(axis=(2, 3))
        left, bottom = np.indices(covered.shape)
        across, up = points[row] * _CELLS
        gap = np.maximum(left - across, across - left - width)
        distance = np.hypot(gap - _LABEL_GAP, bottom + _LABEL_HEIGHT / 2 - up)
        left, bottom = np.unravel_index(np.argmin(_CELLS * covered + distance), covered.shape)
        occupied[left : left + width, bottom : bottom + _LABEL_HEIGHT] = _CELLS
        axes.annotate(
            name,
            (x[row], y[row]),
            ((left + width / 2) / _CELLS, (bottom + _LABEL_HEIGHT / 2) / _CELLS),
            textcoords="axes fraction",
            horizontalalignment="center",
            verticalalignment="center",
            fontsize="small",
            bbox={"color": "white", "alpha": 0.7, "pad": 0},
            arrowprops={"arrowstyle": "-", "color": GREY, "linewidth": 0.6},
        )


def finite(column: pl.Series) -> np.ndarray:
    """The values that can be drawn."""
    values = column.cast(pl.Float64).to_numpy()
    return values[np.isfinite(values)]


def plain(text: str) -> str:
    """Matplotlib would read what lies between two dollar signs as a formula."""
    return text.replace("$", r"\$")
