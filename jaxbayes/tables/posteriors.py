"""The models that have a likelihood: pool the rows, fit a prior, and tabulate the posteriors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxbayes import distributions, likelihoods
from jaxbayes.inference.bayes.choose import CELLS_PER_ROW
from jaxbayes.inference.fit import fit
from jaxbayes.inference.posterior import Posterior
from jaxbayes.inference.result import Fit
from jaxbayes.numerics.pytree import map_numbers
from jaxbayes.numerics.rows import pad, padded_length
from jaxbayes.tables import covariates, pooling
from jaxbayes.tables.columns import Columns
from jaxbayes.tables.description import describe
from jaxbayes.tables.outcomes import pool_outcomes
from jaxbayes.tables.priors import NAMED, hyperprior
from jaxbayes.tables.repeats import pool_repeats
from jaxbayes.tables.result import (
    Analysis,
    Estimates,
    require_information,
    tabulate,
)
from jaxbayes.tables.settings import Settings

_POOLERS: dict[str, Callable[[Columns], pooling.Groups]] = {
    "binomial": pooling.pool_counts(likelihoods.Binomial, "successes", "trials"),
    "poisson": pooling.pool_counts(likelihoods.Poisson, "count", "exposure"),
    "normal": pooling.pool_normal,
    "multinomial": pooling.pool_multinomial,
    "variance": pooling.pool_variance,
    "multivariate": pool_outcomes,
}
_UNLABELLED = "There is no group column, so the rows are numbered; name one with --column group=NAME."


def analyse(columns: Columns, settings: Settings) -> Analysis:
    """Each group's posterior under a prior fitted to all of them."""
    with np.errstate(divide="ignore", invalid="ignore"):
        groups = _pool(columns, settings)
    if "group" not in columns.names:
        groups = groups._replace(notes=(*groups.notes, _UNLABELLED))
    count, event_shape = groups.data.batch_shape[0], groups.data.event_shape
    prior = NAMED.get((settings.model, settings.prior)) or NAMED[settings.prior]
    fit_noise = settings.model == "location" and settings.structure.noise_scale is None
    data = _padded(groups.data, settings.method)
    known = covariates.of_groups(columns, settings.structure, groups, data.batch_shape[0])
    fitted = fit(
        data,
        prior,
        method=settings.method,
        hyperprior=hyperprior(settings.structure),
        covariates=known,
        fit_noise=fit_noise,
    )
    require_information(fitted.status)

    posterior = fitted.posterior()
    per_group = (slice(None), *[None] * len(event_shape))
    credibility = posterior.credibility
    estimates = Estimates(
        groups.raw,
        groups.weight,
        posterior.prior_mean,
        credibility[per_group] if credibility.ndim == 1 else credibility.diagonal(0, 1, 2),
        posterior.mean,
        posterior.sd,
        *posterior.interval(settings.level),
        posterior.status[per_group],
    )
    extras = _extras(fitted, posterior, settings)
    table = tabulate(columns, groups.labels, (count, *event_shape), estimates, extras)
    groups = groups._replace(data=groups.data.with_noise_scale(getattr(fitted, "noise_scale", None)))
    return Analysis(
        table,
        fitted.replace(data=groups.data, prior=_first_rows(fitted.prior, count)),
        count,
        groups.missing_rows,
        lambda: describe(fitted, groups, settings),
    )


def _pool(columns: Columns, settings: Settings) -> pooling.Groups:
    if settings.model == "location":
        return pool_repeats(columns, settings.structure)
    return _POOLERS[settings.model](columns)


def _padded(data: likelihoods.Likelihood, method: str) -> likelihoods.Likelihood:
    """Empty rows at the end let tables of similar sizes share compiled code."""
    count = data.batch_shape[0]
    if isinstance(data, likelihoods.Location):  # its noise is shared by all rows
        return data.replace(y=pad(data.y, padded_length(count, data.y.shape[1])))
    cells = CELLS_PER_ROW if method == "bayes" else int(np.prod(data.event_shape))
    return pad(data, padded_length(count, cells))


def _first_rows(prior: distributions.Distribution, count: int) -> distributions.Distribution:
    """Covariates give each row a prior, the padding's too."""
    return map_numbers(lambda x, event_ndim: x[:count] if np.ndim(x) > event_ndim else x, prior)


def _extras(fitted: Fit, posterior: Posterior, settings: Settings) -> dict[str, Any]:
    """The columns that only some models have."""
    if (
        settings.model in ("normal", "multivariate")
        and settings.prior == "normal"
        and settings.method != "bayes"
    ):
        return {"blup_se": fitted.blup_se}
    if isinstance(fitted.prior, distributions.InverseGamma):
        updated: Any = posterior.distribution
        return {"moderated_variance": updated.centre, "moderated_df": updated.df}
    return {}
