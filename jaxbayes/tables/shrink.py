"""`shrink`: the command line as a function."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxbayes.tables import credibility, posteriors, slices
from jaxbayes.tables.columns import Table, assign_roles
from jaxbayes.tables.frames import adopt
from jaxbayes.tables.groups import without_idle_df
from jaxbayes.tables.result import Analysis, counted, in_users_names, with_ranks
from jaxbayes.tables.saved import SavedTableFit, table_document
from jaxbayes.tables.settings import Settings, Structure


@dataclasses.dataclass(frozen=True, repr=False)
class Shrunk:
    """What `shrink` returns. It unpacks as `table, fit`."""

    table: Any
    """One row per group, in the same kind of table that was given."""
    fit: Any
    """A `Fit`, or a `CredibilityFit` or `RegressionFit`. With `by`, a dict of them."""
    _document: Callable[[], dict[str, Any]]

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
        fits = counted(len(self.fit), "fit") if isinstance(self.fit, dict) else repr(self.fit)
        return f"{fits}\n{self.table}"


def shrink(
    table: Any,
    model: str,
    *,
    prior: str | None = None,
    method: str | None = None,
    columns: Mapping[str, str | float] | None = None,
    level: float = 0.95,
    threshold: float | None = None,
    by: str | None = None,
    nest: str | Sequence[str] = (),
    covariates: str | Sequence[str] = (),
    categorical: str | Sequence[str] = (),
    hyperprior: Any = None,
    hyperprior_scale: float | None = None,
    null_penalty: float | None = None,
    mode: float | None = None,
    fit_mode: bool = False,
    intercept: str | None = None,
    at: Mapping[str, float] | None = None,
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
    adopted, restore = adopt(table)
    analysis, names = analyse(
        adopted, Settings.checked(model, prior, method, columns, level, by, **structure)
    )
    return Shrunk(restore(in_users_names(analysis.scored.table, names)), analysis.fit, analysis.document)


def analyse(table: Table, settings: Settings) -> tuple[Analysis, dict[str, str]]:
    """Fit the model and tabulate its estimates. Also gives the user's name for each role."""
    columns, settings = without_idle_df(assign_roles(table, settings), settings)
    run = credibility.analyse if settings.model == "credibility" else posteriors.analyse
    found = run(columns, settings) if settings.by is None else slices.analyse(columns, settings, run)
    scored = found.scored._replace(table=with_ranks(found.scored.table))
    return found._replace(
        scored=scored, document=lambda: table_document(found, columns, settings)
    ), columns.names
