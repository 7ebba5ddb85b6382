"""`shrink`: the command line as a function."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxbayes.tables import credibility, posteriors
from jaxbayes.tables.columns import Table, assign_roles
from jaxbayes.tables.frames import adopt
from jaxbayes.tables.result import Analysis
from jaxbayes.tables.settings import Settings, Structure


class Shrunk(NamedTuple):
    """What `shrink` returns."""

    table: Any
    """One row per group, in the same kind of table that was given."""
    fit: Any
    """A `Fit`, or for the credibility model a `CredibilityFit` or a `RegressionFit`."""

    def __repr__(self) -> str:
        return f"{self.fit!r}\n{self.table}"


def shrink(
    table: Any,
    model: str,
    *,
    prior: str | None = None,
    method: str | None = None,
    columns: Mapping[str, str | float] | None = None,
    level: float = 0.95,
    nest: str | Sequence[str] = (),
    covariates: str | Sequence[str] = (),
    categorical: str | Sequence[str] = (),
    hyperprior: Any = None,
    hyperprior_scale: float | None = None,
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
    analysis = analyse(adopted, Settings.checked(model, prior, method, columns, level, **structure))
    return Shrunk(restore(analysis.table), analysis.fit)


def analyse(table: Table, settings: Settings) -> Analysis:
    """Give the columns their roles, fit the model, and tabulate its estimates."""
    run = credibility.analyse if settings.model == "credibility" else posteriors.analyse
    return run(assign_roles(table, settings), settings)
