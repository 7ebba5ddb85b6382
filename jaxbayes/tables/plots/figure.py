"""A figure of a result: which panels it has, and where they go."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import polars as pl

from jaxbayes.core.layout import per_event
from jaxbayes.credibility import RegressionFit
from jaxbayes.inference.mixed.matrices import INTERCEPT
from jaxbayes.inference.mixed.result import MixedFit
from jaxbayes.inference.result import Fit, require_single_fit
from jaxbayes.tables.input.conversion import library, to_polars
from jaxbayes.tables.output.summary import short_label
from jaxbayes.tables.pipeline.frames import columns_of
from jaxbayes.tables.pipeline.shrink import Shrunk
from jaxbayes.tables.plots import curves
from jaxbayes.tables.plots.panels import DEFAULT_PANELS, PANELS
from jaxbayes.tables.plots.views import View, plain
from jaxbayes.tables.wording import choose
lazy from jaxbayes.tables.plots import canvas

MAX_COMPONENTS = 12
_DEFAULT_COMPONENTS = 4
_RANKS = ("rank", "rank_lower", "rank_upper")
_DRAWN = ("raw", "weight", "prior_mean", "posterior_mean", "lower", "upper")


def plot(
    table: Any,
    fit: Any = None,
    panels: str | Sequence[str] | None = None,
    *,
    level: float = 0.95,
    components: Sequence[Any] | None = None,
    figure: Any = None,
) -> Any:
    """Draw what `shrink` returned, and give back the matplotlib figure.

    Args:
        table: the whole result; or its table, or some of the groups in that; or a fit of arrays.
        fit: the fit beside such a table.
        panels: any of `shrinkage`, `intervals`, `prior` and `check`, which are the default, and of
            `influence`, `forest`, `funnel` and `ranks`.
        level: of the intervals and bands that the table does not hold.
        components: for vectors, the categories, outcomes or terms to draw, each in a row of panels;
            with `by`, the slices. The default is the first four.
        figure: an empty figure to draw on, in place of a new one from pyplot.

    Example:
        >>> from matplotlib.figure import Figure
        >>> fitted = jb.fit(likelihoods.Normal([-3, 0, 3], 1), dist.Normal, method="ml")
        >>> len(jb.plot(fitted, panels=["shrinkage", "intervals"], figure=Figure()).axes)
        2
    """
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, but got {level}")
    if isinstance(table, Shrunk | Fit):
        panels = panels or fit
    elif fit is None:
        raise TypeError("plot takes a fit of one prior, or what shrink returned, or its table and its fit")
    asked = [panels] if isinstance(panels, str) else panels or []
    if isinstance(table, Shrunk):
        table, fit = table.groups, table.fit
    elif isinstance(table, Fit):
        require_single_fit(table, "plot")
        table = _table_of(fit := jax.device_get(table), level, "ranks" in asked)
    if "rank" not in (rows := _rows(table)).columns and "ranks" in asked:
        raise ValueError("the ranks panel needs the columns that shrink gives with ranks=True")
    views, heading = (_slice_views if isinstance(fit, dict) else _views)(rows, fit, components)
    available = [name for name, panel in PANELS.items() if all(map(panel.suits, views.values()))]
    names = asked or [name for name in DEFAULT_PANELS if name in available]
    chosen = [PANELS[choose(name, available, "panel for this result")] for name in names]

    if figure is None:
        figure = canvas.new_figure(may_be_shown=True)
    shape = (len(chosen) // 2, 2) if len(views) == 1 and not len(chosen) % 2 else (len(views), len(chosen))
    size = np.max([panel.size(view) for panel in chosen for view in views.values()], axis=0)
    figure.set(layout_engine="constrained", size_inches=size * shape[::-1])
    grid = iter(figure.subplots(*shape, squeeze=False).flat)
    for prefix, view in views.items():
        for panel in chosen:
            canvas.draw(next(grid), panel, view._replace(level=level), prefix)
    if heading:
        figure.suptitle(plain(heading))
    return figure


def save(result: Shrunk, path: Path, panels: Sequence[str], level: float) -> None:
    """Draw into a file, without a window."""
    plot(result, panels=panels, level=level, figure=canvas.new_figure(may_be_shown=False)).savefig(
        path, dpi=160
    )


def _table_of(fit: Fit, level: float, with_ranks: bool) -> pl.DataFrame:
    """What `shrink` would give for a fit of arrays, with the rows numbered from 0."""
    posterior, shape = fit.posterior(), fit.data.batch_shape + fit.data.event_shape
    raw, weight = curves.raw_and_weight(fit)
    cells = dict(
        zip(_DRAWN[2:], (posterior.prior_mean, posterior.mean, *posterior.interval(level)), strict=True)
    )
    if with_ranks:
        cells |= dict(zip(_RANKS, (posterior.ranks.mean, *posterior.ranks.interval(level)), strict=True))
    if fit.weights is not None:
        cells["frequency"] = per_event(fit.weights, len(fit.data.event_shape))
    row, component = np.indices(raw.shape).reshape(2, -1)
    labels = {"row": row} | ({"component": component} if fit.data.event_shape else {})
    columns = {name: np.broadcast_to(x, shape).ravel() for name, x in cells.items()}
    return pl.DataFrame(labels | {"raw": raw.ravel(), "weight": weight.ravel()} | columns, nan_to_null=True)


def _rows(table: Any) -> pl.DataFrame:
    """The labels and the numbers to draw. Labels that were moved to a pandas index come back from it."""
    header, columns = columns_of(table)
    if header[:1] == ["raw"] and library(table) == "pandas":
        header, columns = columns_of(table.reset_index())
    if not {*_DRAWN} <= {*header} or not len(columns[0]):
        raise ValueError("table must hold rows of what shrink returned, with all their columns")
    needed = {*header[: header.index("raw")], *_DRAWN, *_RANKS, "frequency", "log_mean"}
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
        view = View.of(own, own.select(labels[:-1]), fit, known.index(name))
        if isinstance(fit, MixedFit) and (term := own["term"][0]) in fit.terms[factor := own["factor"][0]]:
            view = view._replace(factor=factor, component=fit.terms[factor].index(term))
        views[_prefix(key.name, name)] = view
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
