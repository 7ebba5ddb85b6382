"""What the summary says about a fit that has a likelihood."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import polars as pl

from jaxbayes import likelihoods
from jaxbayes.numerics.status import Status
from jaxbayes.tables.columns import holds_numbers
from jaxbayes.tables.priors import in_words
from jaxbayes.tables.result import Description, counted, numbers
from jaxbayes.tables.settings import HYPERPRIORS, LEARNED, NOISES, Settings

Lines = Iterator[tuple[str, str]]

_METHODS = {
    "ml": "marginal maximum likelihood",
    "reml": "restricted maximum likelihood",
    "moments": "log moments",
}
_LINKS = {"normal": "mean", "poisson": "log of the mean", "binomial": "logit of the mean"}
_SPREADS = {"beta": "1 / sqrt(alpha + beta)", "gamma": "1 / sqrt(shape)"}
_SINGULAR = (
    "The covariance is singular: in some direction the groups differ no more than their noise explains."
)
_EXPLAINED = "The covariates and the noise explain all the differences, so each group gets its prior mean."


def describe(fit: Any, data: likelihoods.Likelihood, settings: Settings) -> Description:
    """The prior, how it was found, and what the sd includes."""
    lines = [
        ("Model", f"{settings.model}, {counted(data.batch_shape[0], 'group')}"),
        *_noise(data, settings),
        *(_two_stage if settings.method == "bayes" else _plug_in)(fit, settings),
    ]
    description = Description(lines, fit.status, list(_notes(fit)))
    if settings.structure.covariates:
        return description._replace(at_boundary=_EXPLAINED)
    return description._replace(at_boundary=_SINGULAR) if _is_singular(fit) else description


def _notes(fit: Any) -> Iterator[str]:
    if fit.weights is not None and (fit.weights != 1).any():
        yield f"Each group counts as often as its frequency says: {fit.weights.sum():,.0f} in all."


def _learned(prior: Any, settings: Settings) -> str:
    used = counted(int(np.count_nonzero(prior.weights)), "component")
    if settings.prior == "nonparametric":
        return f"mean = {numbers(prior.mean)}, sd = {numbers(prior.sd)}, in {used}"
    null = f"{100 * prior.weights[0]:.4g}% exactly at {numbers(np.ravel(prior.mean)[0])}"
    return f"{null}, and sd = {numbers(prior.sd)} overall, in {used}"


def _is_singular(fit: Any) -> bool:
    return bool(fit.status & Status.BOUNDARY and np.any(fit.prior.variance))


def _plug_in(fit: Any, settings: Settings) -> Lines:
    if settings.structure.covariates:
        shape = ", ".join(f"{_spread(settings)} = {numbers(x)}" for x in fit.params.values() if not x.ndim)
    elif fit.status & Status.BOUNDARY and not _is_singular(fit):
        shape = f"a point mass at {numbers(fit.prior.mean)}"
    elif settings.prior in LEARNED:
        shape = _learned(fit.prior, settings)
    else:
        shape = in_words(fit.prior)
    yield "Prior", f"{settings.prior}: {shape}"
    yield from _coefficients(fit, settings)
    yield "Fitted by", _METHODS[settings.method]
    yield "Log likelihood", f"{fit.log_likelihood:.4f}"
    yield "Status", f"{Status(int(fit.status)).words} (gradient norm {fit.gradient_norm:.0e})"
    yield "Uncertainty", f"{_errors(settings)} treat the fitted prior as known"


def _two_stage(fit: Any, settings: Settings) -> Lines:
    structure, found = settings.structure, fit.hyperposterior
    yield "Prior", f"{settings.prior}, with its parameters integrated out (bayes)"
    name = HYPERPRIORS[0] if structure.hyperprior is None else structure.hyperprior
    scale = f" of scale {numbers(structure.hyperprior_scale)}" if structure.hyperprior_scale else ""
    yield "Hyperprior", f"{name}{scale}"
    low, middle, high = found.spread.quantile((1 + settings.level * np.array([-1, 0, 1])) / 2)
    interval = f"{100 * settings.level:g}% interval {numbers(low)} to {numbers(high)}"
    yield "Posterior", f"{_spread(settings)}: median {numbers(middle)}, {interval}"
    for parameter in [x for x in ("mean", "loc", "df") if x in found.mean]:
        yield "", f"{parameter}: {numbers(found.mean[parameter])} (sd {numbers(found.sd[parameter])})"
    yield from _coefficients(fit, settings)
    improper = settings.model == "normal" or structure.covariates or name == "flat"
    remark = " (the hyperprior is improper, so this compares nothing)" if improper else ""
    yield "Log evidence", f"{fit.log_evidence:.4f}{remark}"
    yield "Status", f"{Status(int(fit.status)).words} (integration error {found.error:.0e})"
    yield "Uncertainty", f"{_errors(settings)} include the uncertainty of the prior's parameters"


def _coefficients(fit: Any, settings: Settings) -> Lines:
    if not settings.structure.covariates:
        return
    kind = "posterior sd" if settings.method == "bayes" else "standard error"
    yield "Coefficients", f"of the prior's {_LINKS[settings.model]}, each with its {kind}"
    width = max(map(len, fit.coefficient_names))
    errors = fit.standard_errors["coefficients"]
    for name, value, error in zip(fit.coefficient_names, fit.coefficients, errors, strict=True):
        yield "", f"{name:<{width}}  {numbers(value):>11}  ({numbers(error)})"
    for term in fit.basis.terms:
        if term.levels is not None:
            yield "", f"{term.name} is categorical, and its reference is {term.levels[0]!r}"
            words = [level for level in term.levels if not holds_numbers(pl.Series([level]))]
            if 0 < len(words) < len(term.levels) and term.name not in settings.structure.categorical:
                yield "", f"(some of its values are numbers, but {words[0]!r} is not)"


def _spread(settings: Settings) -> str:
    return _SPREADS.get(settings.prior, "scale")


def _errors(settings: Settings) -> str:
    return f"the sd and the {100 * settings.level:g}% intervals"


def _noise(data: likelihoods.Likelihood, settings: Settings) -> Lines:
    if settings.model == "normal" and isinstance(data, likelihoods.Location):
        yield "Noise", "student-t, with each row's df"
    elif isinstance(data, likelihoods.Location):
        structure, noise = settings.structure, jax.tree.map(np.squeeze, data.noise)
        source = "fitted" if structure.noise_scale is None else "given"
        yield "Noise", f"{structure.noise or NOISES[0]}: {in_words(noise, omit='loc')} ({source})"
