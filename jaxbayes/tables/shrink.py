"""`shrink`: the command line as a function."""

import dataclasses
import functools
import html
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxbayes.tables import credibility, posteriors, prediction, slices
from jaxbayes.tables.claims import taken_by_name
from jaxbayes.tables.columns import Table
from jaxbayes.tables.frames import Restore, adopt, as_polars, with_declared_categories
from jaxbayes.tables.groups import SUMMABLE, without_idle_df
from jaxbayes.tables.passthrough import with_kept, with_new_rows
from jaxbayes.tables.result import with_ranks
from jaxbayes.tables.roles import assign_roles
from jaxbayes.tables.saved import SavedTableFit, table_document
from jaxbayes.tables.settings import Settings, Structure
from jaxbayes.tables.summary import Tally, summarise


@dataclasses.dataclass(frozen=True, repr=False)
class Shrunk:
    """What `shrink` returns. It unpacks as `table, fit`."""

    table: Any
    """One row per group, in the same kind of table that was given."""
    fit: Any
    """A `Fit`, or a `CredibilityFit` or `RegressionFit`. With `by`, a dict of them."""
    _document: Callable[[], dict[str, Any]]
    _summary: Callable[[], str]

    @functools.cached_property
    def summary(self) -> str:
        """What the command line prints above the rows."""
        return self._summary()

    @functools.cached_property
    def document(self) -> dict[str, Any]:
        """What `save` writes."""
        return self._document()

    def apply(self, table: Any, **changes: Any) -> Any:
        """The posteriors of new rows, as `SavedTableFit.apply` gives them."""
        return SavedTableFit(self.document).apply(table, **changes)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.table, self.fit))

    def __repr__(self) -> str:
        return f"{self.summary}\n\n{self.table}"

    def _repr_html_(self) -> str:
        rows = getattr(self.table, "_repr_html_", None)
        shown = rows() if rows else f"<pre>{html.escape(str(self.table))}</pre>"
        return f"<pre>{html.escape(self.summary)}</pre>{shown}"


def shrink(
    table: Any,
    model: str,
    *,
    prior: str | None = None,
    method: str | None = None,
    columns: Mapping[str, str | float | None] | None = None,
    level: float = 0.95,
    threshold: float | None = None,
    by: str | None = None,
    keep: str | Sequence[str] = (),
    all_rows: bool = False,
    nest: str | Sequence[str] = (),
    covariates: str | Sequence[str] = (),
    categorical: str | Sequence[str] = (),
    trend: str | Sequence[str] = (),
    spread: str | Sequence[str] = (),
    hyperprior: Any = None,
    hyperprior_scale: float | None = None,
    null_penalty: float | None = None,
    mode: float | None = None,
    fit_mode: bool = False,
    components: str | None = None,
    principal_components: int | None = None,
    fit_correlation: bool = False,
    intercept: str | None = None,
    at: Mapping[str, float | str] | None = None,
    predict: bool = False,
    noise: str | None = None,
    noise_df: float | None = None,
    noise_scale: float | None = None,
) -> Shrunk:
    """Fit a prior to a pandas, Polars or Arrow table, and give each group its posterior.

    The arguments are those of `jaxbayes fit`. `columns` maps a role to a column's name, or to a
    number for all rows. `hyperprior` may also be anything that `fit` takes.

    Example:
        >>> import polars as pl
        >>> hits = pl.DataFrame({"group": ["a", "b", "c"], "successes": [1, 30, 9], "trials": 40})
        >>> shrink(hits, "binomial", method="ml").table["posterior_mean"].round(3).to_list()
        [0.039, 0.731, 0.23]
    """
    structure = {name: value for name, value in locals().items() if name in Structure._fields}
    # The summary and the document are made later, from copies that the caller cannot edit.
    structure["at"], columns = at and dict(at), dict(columns or {})
    settings = Settings.checked(model, prior, method, columns, level, by, **structure)
    adopted, restore = adopt(table, settings)
    return analyse(adopted._replace(all_rows=all_rows), settings, restore)


def analyse(table: Table, settings: Settings, restore: Restore = as_polars) -> Shrunk:
    """Fit the model and tabulate its estimates."""
    settings, notes = with_declared_categories(settings, table), table.notes
    columns = without_idle_df(assign_roles(table, settings), settings)
    run = credibility.analyse if settings.model == "credibility" else posteriors.analyse
    found = run(columns, settings) if settings.by is None else slices.analyse(columns, settings, run)
    document = functools.partial(table_document, found, columns, settings)
    rows = with_kept(with_ranks(found.scored.table), columns)
    new = (
        prediction.new_groups(SavedTableFit(document()), columns, settings)
        if settings.structure.predict
        else None
    )

    def summary() -> str:
        tally, description = Tally(notes=dict.fromkeys(notes)), found.describe()
        tally.by_name = taken_by_name(columns.names, settings)
        tally.add_notes(found.scored)
        tally.add_rows(rows, columns.names)
        if settings.model in SUMMABLE and (pooled := columns.frame.height - rows.height):
            tally.notes[f"{pooled:,} of the input's rows repeat a group, and were pooled with it."] = None
        if new is not None:
            description = description._replace(lines=[*description.lines, *prediction.lines(new, settings)])
        return summarise(description, tally)

    result = rows if new is None else with_new_rows(rows, new)
    return Shrunk(restore(result, columns), found.fit, document, summary)
