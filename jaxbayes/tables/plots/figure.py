"""A figure of a result: which panels it has, and where they go."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl
lazy from matplotlib import pyplot

from jaxbayes.credibility import RegressionFit
from jaxbayes.inference.mixed.matrices import INTERCEPT
from jaxbayes.inference.mixed.result import MixedFit
from jaxbayes.inference.result import Fit
from jaxbayes.tables.input.conversion import library, to_polars
from jaxbayes.tables.output.summary import short_label
from jaxbayes.tables.pipeline.frames import columns_of
from jaxbayes.tables.pipeline.shrink import Shrunk
from jaxbayes.tables.plots import curves
from jaxbayes.tables.plots.panels import PANELS
from jaxbayes.tables.plots.views import View, plain
from jaxbayes.tables.wording import choose

try:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogFormatter
except ModuleNotFoundError:
    raise ModuleNotFoundError("plots need matplotlib: pip install matplotlib") from None

MAX_COMPONENTS = 12
_DEFAULT_COMPONENTS = 4
_DRAWN = ("raw", "weight", "prior_mean", "posterior_mean", "lower", "upper")


class _PlainNumbers(LogFormatter):  # type: ignore[misc]
    """Ratios span a decade or so, where labels such as 3×10⁰ run into each other."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and f"{x:g}"


def plot(
    table: Any,
    fit: Any = None,
    panels: str | Sequence[str] | None = None,
    *,
    components: Sequence[Any] | None = None,
    figure: Any = None,
) -> Any:
    """Draw what `shrink` returned, and give back the matplotlib figure.

    Args:
        table: the whole result; or its table, or some of the groups in that.
        fit: the fit beside such a table.
        panels: any of `shrinkage`, `intervals`, `prior` and `influence`. The default is all that
            the model has.
        components: for vectors, the categories, outcomes or terms to draw, each in a row of panels;
            with `by`, the slices. The default is the first four.
        figure: an empty figure to draw on, in place of a new one from pyplot.
    """
    if isinstance(table, Shrunk):
        table, fit, panels = table.groups, table.fit, panels or fit
    elif fit is None:
        raise TypeError("plot takes what shrink returned, or its table and its fit")
    rows = _rows(table)
    views, heading = (_slice_views if isinstance(fit, dict) else _views)(rows, fit, components)
    first = next(iter(views.values())).fit
    possible = {"prior": curves.has_one_prior(first), "influence": curves.has_influence(first)}
    available = [name for name in PANELS if possible.get(name, True)]
    asked = [panels] if isinstance(panels, str) else panels or available
    names = [choose(name, available, "panel for this model") for name in asked]

    if figure is None:
        figure = pyplot.figure()
    shape = (2, 2) if (len(views), len(names)) == (1, 4) else (len(views), len(names))
    figure.set(layout_engine="constrained", size_inches=(5.2 * shape[1], 4.2 * shape[0]))
    grid = iter(figure.subplots(*shape, squeeze=False).flat)
    for prefix, view in views.items():
        for name in names:
            axes, (title, draw, corner) = next(grid), PANELS[name]
            draw(axes, view)
            for axis in (axes.xaxis, axes.yaxis):
                if axis.get_scale() == "log":
                    axis.set(major_formatter=_PlainNumbers(), minor_formatter=_PlainNumbers())
            axes.set_title(plain(prefix) + title, loc="left", fontsize="medium", fontweight="bold")
            axes.spines[["top", "right"]].set_visible(False)
            axes.legend(loc=corner, fontsize="small", edgecolor="none", framealpha=0.7)
    if heading:
        figure.suptitle(plain(heading))
    return figure


def save(result: Shrunk, path: Path, panels: Sequence[str] = ()) -> None:
    """Draw every panel into a file, without a window."""
    plot(result, panels=panels, figure=Figure()).savefig(path, dpi=130)


def _rows(table: Any) -> pl.DataFrame:
    """The labels and the numbers to draw. Labels that were moved to a pandas index come back from it."""
    header, columns = columns_of(table)
    if header[:1] == ["raw"] and library(table) == "pandas":
        header, columns = columns_of(table.reset_index())
    if not {*_DRAWN} <= {*header} or not len(columns[0]):
        raise ValueError("table must hold rows of what shrink returned, with all their columns")
    needed = {*header[: header.index("raw")], *_DRAWN, "frequency", "log_mean"}
    rows = pl.DataFrame(
        {name: to_polars(x) for name, x in zip(header, columns, strict=True) if name in needed}
    )
    return rows.filter(pl.any_horizontal(pl.all().is_not_null()))


def _views(rows: pl.DataFrame, fit: Any, components: Sequence[Any] | None) -> tuple[dict[str, View], str]:
    """A view for each title's prefix, and a heading if some components are left out."""
    labels = rows.columns[: rows.get_column_index("raw")]
    if isinstance(fit, MixedFit):  # a row of panels for each factor's term
        effect = pl.concat_str(
            "factor", pl.when(pl.col("term") != INTERCEPT).then("term"), separator=" ", ignore_nulls=True
        )
        rows, labels = rows.with_columns(effect=effect), ["level", "effect"]
    if not _is_of_vectors(fit):
        if components is not None:
            raise ValueError("components are for a model of vectors, or a fit with by")
        return {"": View.of(rows, rows.select(labels), fit, 0)}, ""
    key = rows[labels[-1]].cast(pl.String)
    known = key.unique(maintain_order=True).to_list()
    if isinstance(fit, Fit) and (len(known),) != fit.prior.event_shape:
        raise ValueError(f"table must keep every {key.name}; choose among them with components=")
    chosen, heading = _chosen(key.name, known, components, _DEFAULT_COMPONENTS)
    views = {}
    for name in chosen:
        own = rows.filter(key == name)
        views[_prefix(key.name, name)] = View.of(own, own.select(labels[:-1]), fit, known.index(name))
    return views, heading


def _slice_views(
    rows: pl.DataFrame, fits: dict[Any, Any], asked: Sequence[Any] | None
) -> tuple[dict[str, View], str]:
    """Slices may have units of their own, so they share no panel."""
    by = rows.to_series(0)
    known = {str(label): label for label in by.unique(maintain_order=True) if label in fits}
    if not known:
        raise ValueError(f"table must start with its {by.name} column, and hold a slice that has a fit")
    count = 1 if _is_of_vectors(next(iter(fits.values()))) else _DEFAULT_COMPONENTS
    chosen, heading = _chosen(by.name, list(known), asked, count)
    views: dict[str, View] = {}
    for name in chosen:
        own, _ = _views(rows.filter(by == known[name]).drop(by.name), fits[known[name]], None)
        views |= {_prefix(by.name, name) + prefix: view for prefix, view in own.items()}
    return views, heading


def _chosen(column: str, known: list[str], asked: Sequence[Any] | None, count: int) -> tuple[list[str], str]:
    chosen = [choose(str(name), known, column) for name in asked or known[:count]]
    if len(chosen) > MAX_COMPONENTS:
        raise ValueError(f"a figure holds {MAX_COMPONENTS} components at most, not {len(chosen)}")
    partial = asked is None and len(chosen) < len(known)
    return chosen, f"The first {len(chosen)} of {len(known):,} values of {column}" if partial else ""


def _is_of_vectors(fit: Any) -> bool:
    return isinstance(fit, RegressionFit | MixedFit) or (isinstance(fit, Fit) and bool(fit.prior.event_shape))


def _prefix(column: str, label: str) -> str:
    return f"{short_label(column)} {short_label(label)}: ".removeprefix("effect ")
