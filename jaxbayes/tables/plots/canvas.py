"""All that needs matplotlib, which is an extra."""

from typing import Any

lazy from matplotlib import pyplot

from jaxbayes.tables.plots.panels import Panel
from jaxbayes.tables.plots.views import View, plain

try:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogFormatter, LogLocator
    from matplotlib.transforms import offset_copy
except ModuleNotFoundError:
    raise ModuleNotFoundError("plots need matplotlib: pip install matplotlib") from None


def new_figure(may_be_shown: bool) -> Any:
    """Only pyplot's figures open a window."""
    return pyplot.figure() if may_be_shown else Figure()


class _PlainNumbers(LogFormatter):  # type: ignore[misc, unused-ignore]
    """Ratios span a decade or so, where labels such as 3×10⁰ run into each other."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and f"{x:g}"


def draw(axes: Any, panel: Panel, view: View, prefix: str) -> None:
    """One panel, with its title and legend."""
    panel.draw(axes, view)
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":
            axis.set(major_formatter="{x:,.7g}", minor_formatter=_PlainNumbers())
            if 10 < max(limits := axis.get_view_interval()) / min(limits) < 1000:
                axis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter="")
    axes.set_title(plain(prefix) + panel.title, loc="left", fontsize="medium", fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    place: dict[str, Any] = {"loc": panel.legend}
    if panel.legend is None:
        below = offset_copy(axes.transAxes, axes.figure, y=-34, units="points")
        place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below, "ncols": 3}
    axes.legend(**place, fontsize="small", edgecolor="none", framealpha=0.7)
