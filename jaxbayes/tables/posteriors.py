"""The models that have a likelihood: pool the rows, fit a prior, and tabulate the posteriors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxbayes import distributions, likelihoods
from jaxbayes.inference.fit import fit
from jaxbayes.inference.posterior import Posterior
from jaxbayes.inference.result import Fit
from jaxbayes.numerics.rows import pad, padded_length
from jaxbayes.numerics.status import Status
from jaxbayes.tables import pooling
from jaxbayes.tables.columns import Columns
from jaxbayes.tables.outcomes import pool_outcomes
from jaxbayes.tables.result import (
    Analysis,
    Description,
    Estimates,
    counted,
    numbers,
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
# By the prior's name, or by the model's and the prior's where the name alone is not enough.
_PRIORS: dict[str | tuple[str, str], type[distributions.Distribution]] = {
    "beta": distributions.Beta,
    "gamma": distributions.Gamma,
    "normal": distributions.Normal,
    "dirichlet": distributions.Dirichlet,
    "inverse-gamma": distributions.InverseGamma,
    ("multivariate", "normal"): distributions.MultivariateNormal,
}
_METHODS = {
    "ml": "marginal maximum likelihood",
    "reml": "restricted maximum likelihood",
    "moments": "log moments",
}


def analyse(columns: Columns, settings: Settings) -> Analysis:
    """Each group's posterior under a prior fitted to all of them."""
    with np.errstate(divide="ignore", invalid="ignore"):
        groups = _POOLERS[settings.model](columns)
    count, event_shape = groups.data.batch_shape[0], groups.data.event_shape
    # Empty rows at the end let tables of similar sizes share compiled code.
    data = pad(groups.data, padded_length(count, int(np.prod(event_shape))))
    prior = _PRIORS.get((settings.model, settings.prior)) or _PRIORS[settings.prior]
    fitted = fit(data, prior, method=settings.method)
    require_information(fitted.status)

    posterior = fitted.posterior()
    per_group = (slice(None), *[None] * len(event_shape))
    credibility = posterior.credibility
    estimates = Estimates(
        groups.raw,
        groups.weight,
        fitted.prior.mean[None],
        credibility[per_group] if credibility.ndim == 1 else credibility.diagonal(0, 1, 2),
        posterior.mean,
        posterior.sd,
        *posterior.interval(settings.level),
        posterior.status[per_group],
    )
    table = tabulate(columns, groups.labels, (count, *event_shape), estimates, _extras(fitted, posterior))
    return Analysis(
        table,
        fitted.replace(data=groups.data),
        count,
        groups.missing_rows,
        lambda: _describe(fitted, groups, settings),
    )


def _extras(fitted: Fit, posterior: Posterior) -> dict[str, Any]:
    """The columns that only some models have."""
    if isinstance(fitted.prior, distributions.Normal | distributions.MultivariateNormal):
        return {"blup_se": fitted.blup_se}
    if isinstance(fitted.prior, distributions.InverseGamma):
        updated: Any = posterior.distribution
        return {"moderated_variance": updated.centre, "moderated_df": updated.df}
    return {}


def _describe(fitted: Fit, groups: pooling.Groups, settings: Settings) -> Description:
    status, prior = Status(int(fitted.status)), fitted.prior
    parameters = ", ".join(f"{name} = {numbers(value)}" for name, value in prior.parameters().items())
    point_mass = status & Status.BOUNDARY and not np.any(prior.variance)
    lines = [
        ("Model", f"{settings.model}, {counted(groups.data.batch_shape[0], 'group')}"),
        (
            "Prior",
            f"{settings.prior}: {f'a point mass at {numbers(prior.mean)}' if point_mass else parameters}",
        ),
        ("Fitted by", _METHODS[settings.method]),
        ("Log likelihood", f"{fitted.log_likelihood:.4f}"),
        ("Status", f"{status.words} (gradient norm {fitted.gradient_norm:.0e})"),
        (
            "Uncertainty",
            f"the sd and the {100 * settings.level:g}% intervals treat the fitted prior as known",
        ),
    ]
    description = Description(lines, groups.notes)
    if point_mass:
        return description
    singular = (
        "The covariance is singular: in some direction the groups differ no more than their noise explains."
    )
    return description._replace(at_boundary=singular)
