"""The models that have a likelihood: pool the rows, fit a prior, and tabulate the posteriors."""

from collections.abc import Callable
from typing import Any

import jax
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
from jaxbayes.tables.priors import NAMED, in_words
from jaxbayes.tables.repeats import pool_repeats
from jaxbayes.tables.result import (
    Analysis,
    Description,
    Estimates,
    counted,
    numbers,
    require_information,
    tabulate,
)
from jaxbayes.tables.settings import NOISES, Settings

_POOLERS: dict[str, Callable[[Columns], pooling.Groups]] = {
    "binomial": pooling.pool_counts(likelihoods.Binomial, "successes", "trials"),
    "poisson": pooling.pool_counts(likelihoods.Poisson, "count", "exposure"),
    "normal": pooling.pool_normal,
    "multinomial": pooling.pool_multinomial,
    "variance": pooling.pool_variance,
    "multivariate": pool_outcomes,
}
_UNLABELLED = "There is no group column, so the rows are numbered; name one with --column group=NAME."
_METHODS = {
    "ml": "marginal maximum likelihood",
    "reml": "restricted maximum likelihood",
    "moments": "log moments",
}


def analyse(columns: Columns, settings: Settings) -> Analysis:
    """Each group's posterior under a prior fitted to all of them."""
    with np.errstate(divide="ignore", invalid="ignore"):
        groups = _pool(columns, settings)
    if "group" not in columns.names:
        groups = groups._replace(notes=(*groups.notes, _UNLABELLED))
    count, event_shape = groups.data.batch_shape[0], groups.data.event_shape
    prior = NAMED.get((settings.model, settings.prior)) or NAMED[settings.prior]
    fit_noise = settings.model == "location" and settings.structure.noise_scale is None
    fitted = fit(_padded(groups.data), prior, method=settings.method, fit_noise=fit_noise)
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
    extras = _extras(fitted, posterior, settings)
    table = tabulate(columns, groups.labels, (count, *event_shape), estimates, extras)
    groups = groups._replace(data=groups.data.with_noise_scale(getattr(fitted, "noise_scale", None)))
    return Analysis(
        table,
        fitted.replace(data=groups.data),
        count,
        groups.missing_rows,
        lambda: _describe(fitted, groups, settings),
    )


def _pool(columns: Columns, settings: Settings) -> pooling.Groups:
    if settings.model == "location":
        return pool_repeats(columns, settings.structure)
    return _POOLERS[settings.model](columns)


def _padded(data: likelihoods.Likelihood) -> likelihoods.Likelihood:
    """Empty rows at the end let tables of similar sizes share compiled code."""
    count = data.batch_shape[0]
    if isinstance(data, likelihoods.Location):  # its noise is shared by all rows
        return data.replace(y=pad(data.y, padded_length(count, data.y.shape[1])))
    return pad(data, padded_length(count, int(np.prod(data.event_shape))))


def _extras(fitted: Fit, posterior: Posterior, settings: Settings) -> dict[str, Any]:
    """The columns that only some models have."""
    if settings.model in ("normal", "multivariate") and settings.prior == "normal":
        return {"blup_se": fitted.blup_se}
    if isinstance(fitted.prior, distributions.InverseGamma):
        updated: Any = posterior.distribution
        return {"moderated_variance": updated.centre, "moderated_df": updated.df}
    return {}


def _describe(fitted: Fit, groups: pooling.Groups, settings: Settings) -> Description:
    status, prior = Status(int(fitted.status)), fitted.prior
    point_mass = status & Status.BOUNDARY and not np.any(prior.variance)
    shape = f"a point mass at {numbers(prior.mean)}" if point_mass else in_words(prior)
    lines = [
        ("Model", f"{settings.model}, {counted(groups.data.batch_shape[0], 'group')}"),
        ("Prior", f"{settings.prior}: {shape}"),
        *_describe_noise(groups.data, settings),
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


def _describe_noise(data: likelihoods.Likelihood, settings: Settings) -> list[tuple[str, str]]:
    if not isinstance(data, likelihoods.Location):
        return []
    structure, noise = settings.structure, jax.tree.map(np.squeeze, data.noise)
    source = "fitted" if structure.noise_scale is None else "given"
    return [("Noise", f"{structure.noise or NOISES[0]}: {in_words(noise, omit='loc')} ({source})")]
