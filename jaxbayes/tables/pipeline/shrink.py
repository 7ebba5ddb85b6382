"""`shrink`: the command line as a function."""

import dataclasses
import functools
import html
from collections.abc import Callable, Iterator
from typing import Any

import polars as pl

from jaxbayes.tables.estimators import slices
from jaxbayes.tables.estimators.result import with_s_values
from jaxbayes.tables.input.columns import Table
from jaxbayes.tables.models.catalogue import checked_settings, model_of
from jaxbayes.tables.options.keywords import as_keywords, errors_in_keywords, takes_settings
from jaxbayes.tables.options.schema import Settings
from jaxbayes.tables.output import decisions
from jaxbayes.tables.output.passthrough import with_new_rows
from jaxbayes.tables.output.ratios import on_users_scale
from jaxbayes.tables.output.summary import Tally, summarise
from jaxbayes.tables.pipeline import prediction, stages
from jaxbayes.tables.pipeline.frames import Restore, adopt, as_polars, with_declared_categories
from jaxbayes.tables.pipeline.saved import SavedTableFit, table_document
from jaxbayes.tables.roles.assign import assign_roles
from jaxbayes.tables.roles.by_name import taken_by_name


@dataclasses.dataclass(frozen=True, repr=False)
class Shrunk:
    """What `shrink` returns. It unpacks as `table, fit`."""

    table: Any
    """One row per group or hit, or with `per_row` the input's rows, in the kind of table that was given."""
    fit: Any
    """A `Fit`, `MixedFit`, `CredibilityFit` or `RegressionFit`. With `by`, a dict of them."""
    _later: dict[str, Callable[[], Any]]
    """How to make each of the properties, which a caller may never need."""

    @functools.cached_property
    def summary(self) -> str:
        """What the command line prints above the rows."""
        return self._later["summary"]()

    @functools.cached_property
    def document(self) -> dict[str, Any]:
        """What `save` writes."""
        return self._later["document"]()

    @functools.cached_property
    def groups(self) -> pl.DataFrame:
        """A row for every group, in Polars, whatever `table` is."""
        return self._later["groups"]()

    @functools.cached_property
    def totals(self) -> pl.DataFrame | None:
        """What `total` asked for, in Polars: a row for each total, slice and component."""
        return self._later["totals"]()

    @takes_settings(applying=True)
    def apply(self, table: Any, *, history: Any = None, **changes: Any) -> Any:
        """The posteriors of new rows, as a loaded fit's `apply` gives them."""
        return SavedTableFit(self.document).apply(table, history=history, **changes)

    def __getstate__(self) -> dict[str, Any]:
        return {"table": self.table, "fit": self.fit} | {name: getattr(self, name) for name in self._later}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _later=dict.fromkeys(state.keys() - {"table", "fit"}))

    def __iter__(self) -> Iterator[Any]:
        return iter((self.table, self.fit))

    def __repr__(self) -> str:
        return f"{self.summary}\n\n{self.table}"

    def _repr_html_(self) -> str:
        rows = getattr(self.table, "_repr_html_", None)
        shown = rows() if rows else f"<pre>{html.escape(str(self.table))}</pre>"
        return f"<pre>{html.escape(self.summary)}</pre>{shown}"


@takes_settings()
def shrink(table: Any, model: str, **settings: Any) -> Shrunk:
    """Fit a prior to a pandas, Polars or Arrow table, and give each group its posterior.

    The arguments are those of `jaxbayes fit`. `columns` maps a role to a column's name, or to a
    number for all rows. `hyperprior` may also be anything that `fit` takes.

    Args:
        table: a row for each group, or several.
        model: the sampling model, such as `normal`, `binomial`, `poisson` or `credibility`.

    Example:
        >>> import polars as pl
        >>> hits = pl.DataFrame({"group": ["a", "b", "c"], "successes": [1, 30, 9], "trials": 40})
        >>> jb.shrink(hits, "binomial", method="ml").table["posterior_mean"].round(3).to_list()
        [0.039, 0.731, 0.23]
    """
    with errors_in_keywords():
        checked = checked_settings(settings | {"model": model})
        adopted, restore = adopt(table, checked)
        return analyse(adopted, checked, restore, as_keywords)


def analyse(
    table: Table, settings: Settings, restore: Restore = as_polars, reword: Callable[[str], str] = str
) -> Shrunk:
    """Fit the model and tabulate its estimates."""
    settings, model, notes = with_declared_categories(settings, table), model_of(settings), table.notes
    columns, estimator = model.review(assign_roles(table, settings), settings), stages.estimator_for(settings)
    found = (
        estimator.analyse(columns, settings)
        if settings.by is None
        else slices.analyse(columns, settings, estimator)
    )
    document = functools.partial(table_document, found, columns, settings)
    result = with_s_values(stages.finished(found.scored, columns, settings))
    new = prediction.new_groups(SavedTableFit(document()), columns, settings) if settings.predict else None
    if new is not None:
        result = with_new_rows(result, on_users_scale(new, settings))

    listed, on_hits = (result, "") if settings.hits is None else decisions.only_hits([result], settings)
    totals = None if found.scored.totals is None else on_users_scale(found.scored.totals, settings)

    def summary() -> str:
        tally, description = Tally(notes=dict.fromkeys([*notes, *columns.notes])), found.describe()
        tally.by_name, tally.hits = taken_by_name(columns.names, settings), on_hits
        tally.add_notes(found.scored)
        tally.add_groups(found.scored.table, columns.names, model)
        if model.likelihood and (pooled := columns.frame.height - found.scored.table.height):
            tally.notes[f"{pooled:,} of the input's rows repeat a group, and were pooled with it."] = None
        added = [
            *([] if new is None else prediction.lines(new, settings)),
            *decisions.lines(totals, settings),
        ]
        return reword(summarise(description._replace(lines=[*description.lines, *added]), tally))

    def groups() -> pl.DataFrame:
        by_group = settings.replace(per_row=False)
        return as_polars(
            stages.finished(found.scored, columns, by_group) if settings.per_row else result, columns
        )

    later: dict[str, Any] = {
        "document": document,
        "summary": summary,
        "groups": groups,
        "totals": lambda: totals,
    }
    return Shrunk(restore(listed, columns), found.fit, later)
