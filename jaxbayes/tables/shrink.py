"""`shrink`: the command line as a function."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxbayes import distributions
from jaxbayes.inference.fit import fit
from jaxbayes.inference.posterior import Posterior
from jaxbayes.inference.result import Fit
from jaxbayes.numerics.rows import pad, padded_length
from jaxbayes.numerics.status import Status
from jaxbayes.tables.columns import Table, assign_roles
from jaxbayes.tables.frames import adopt
from jaxbayes.tables.pooling import Groups, pool
from jaxbayes.tables.settings import Settings

_PRIORS: dict[str, type[distributions.Distribution]] = {
    "beta": distributions.Beta,
    "gamma": distributions.Gamma,
    "normal": distributions.Normal,
    "dirichlet": distributions.Dirichlet,
    "inverse-gamma": distributions.InverseGamma,
}


class Shrunk(NamedTuple):
    """What `shrink` returns."""

    table: Any
    """One row per group, in the same kind of table that was given."""
    fit: Fit


class Analysis(NamedTuple):
    """A result, with what its summary needs."""

    table: pl.DataFrame
    fit: Fit
    """Its data end in empty rows, so that tables of similar sizes share compiled code."""
    groups: Groups
    settings: Settings


def shrink(
    table: Any,
    model: str,
    *,
    prior: str | None = None,
    method: str | None = None,
    columns: Mapping[str, str | float] | None = None,
    level: float = 0.95,
) -> Shrunk:
    """Fit a prior to a pandas, Polars or Arrow table, and give each group its posterior.

    The arguments are those of `jaxbayes fit`. `columns` maps a role to a column's name, or to a
    number for all rows.

    Example:
        >>> hits = pl.DataFrame({"group": ["a", "b", "c"], "successes": [1, 30, 9], "trials": 40})
        >>> shrink(hits, "binomial").table["posterior_mean"].round(3).to_list()
        [0.039, 0.731, 0.23]
    """
    adopted, restore = adopt(table)
    analysis = analyse(adopted, Settings.checked(model, prior, method, columns, level))
    return Shrunk(restore(analysis.table), analysis.fit.replace(data=analysis.groups.data))


def analyse(table: Table, settings: Settings) -> Analysis:
    """Give the columns their roles, pool the rows, fit, and tabulate the posteriors."""
    columns = assign_roles(table, settings)
    groups = pool(columns, settings.model)
    count, event_shape = groups.data.batch_shape[0], groups.data.event_shape
    data = pad(groups.data, padded_length(count, int(np.prod(event_shape))))
    fitted = fit(data, _PRIORS[settings.prior], method=settings.method)
    if fitted.status & Status.NO_DATA:
        raise ValueError("no row carries any information to fit a prior to")

    def cells(values: Any) -> np.ndarray:
        return np.broadcast_to(values[:count], (count, *event_shape)).ravel()

    posterior = fitted.posterior()
    lower, upper = posterior.interval(settings.level)
    per_group = (slice(None), *[None] * len(event_shape))
    result = pl.DataFrame(
        {
            "raw": cells(groups.raw),
            "weight": cells(groups.weight),
            "prior_mean": cells(fitted.prior.mean[None]),
            "credibility": cells(posterior.credibility[per_group]),
            "posterior_mean": cells(posterior.mean),
            "posterior_sd": cells(posterior.sd),
            "lower": cells(lower),
            "upper": cells(upper),
            "status": _in_words(cells(posterior.status[per_group])),
        }
        | {name: cells(values) for name, values in _extras(fitted, posterior).items()},
        nan_to_null=True,
    )
    taken = {*result.columns, *groups.labels.columns}
    names = {
        role: name
        for role in groups.labels.columns
        if (name := columns.names.get(role, "")) and name not in taken
    }
    if len(set(names.values())) < len(names):
        names = {}
    return Analysis(groups.labels.rename(names).hstack(result), fitted, groups, settings)


def _extras(fitted: Fit, posterior: Posterior) -> dict[str, Any]:
    """The columns that only some models have."""
    if isinstance(fitted.prior, distributions.Normal):
        return {"blup_se": fitted.blup_se}
    if isinstance(fitted.prior, distributions.InverseGamma):
        updated: Any = posterior.distribution
        return {"moderated_variance": updated.centre, "moderated_df": updated.df}
    return {}


def _in_words(status: np.ndarray) -> pl.Series:
    codes = pl.Series(status)
    return codes.replace_strict({code: Status(code).words for code in codes.unique()}, return_dtype=pl.String)
