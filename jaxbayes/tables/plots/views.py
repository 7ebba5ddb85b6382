"""What the panels of a figure share: their rows, the scale of their axes, and their colours."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxbayes.tables.output.summary import short_label
from jaxbayes.tables.plots import curves

MOST_POINTS, MOST_LABELS, LONG_LABEL = 2000, 6, 44
BLUE, ORANGE, GREY, BLACK = "#1f5fa8", "#d9730d", "#8c8c8c", "#222222"
_LABEL_GAP, _LETTER = 0.05, 0.016  # as shares of the axes' height and width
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


def name_points(axes: Any, x: np.ndarray, y: np.ndarray, names: list[str]) -> None:
    """Label the first points, on their outer side if there is room, and each at a height of its own."""
    axes.autoscale_view()
    taken: list[float] = []
    for name, point in zip(names, zip(x, y, strict=True), strict=False):
        across, up = (axes.transData + axes.transAxes.inverted()).transform(point)
        heights = np.arange(_LABEL_GAP / 2, 1, _LABEL_GAP / 4)
        free = [h for h in heights if all(abs(h - other) >= _LABEL_GAP for other in taken)]
        taken.append(free[np.argmin(abs(np.array(free) - up))])
        has_room = min(across, 1 - across) > 0.04 + _LETTER * len(name)
        side = 1 if (across > 0.5) == has_room else -1
        axes.annotate(
            name,
            point,
            (across + 0.04 * side, taken[-1]),
            textcoords="axes fraction",
            horizontalalignment="left" if side > 0 else "right",
            verticalalignment="center",
            fontsize="small",
            bbox={"color": "white", "alpha": 0.7, "pad": 0},
            arrowprops={"arrowstyle": "-", "color": GREY, "linewidth": 0.6, "relpos": (side < 0, 0.5)},
        )


def finite(column: pl.Series) -> np.ndarray:
    """The values that can be drawn."""
    values = column.cast(pl.Float64).to_numpy()
    return values[np.isfinite(values)]


def plain(text: str) -> str:
    """Matplotlib would read what lies between two dollar signs as a formula."""
    return text.replace("$", r"\$")
