"""What the summary says about a fit that has a likelihood."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxbayes import likelihoods
from jaxbayes.core.status import Status
from jaxbayes.distributions.centred import Centred
from jaxbayes.inference.bayes.line_predictive import LinePredictive
from jaxbayes.inference.checks.check import check, why_unchecked
from jaxbayes.inference.meta_analysis import credible_coefficients
from jaxbayes.inference.result import Fit
from jaxbayes.tables.estimators import meta_report
from jaxbayes.tables.estimators.result import Description, Lines
from jaxbayes.tables.models.catalogue import model_of
from jaxbayes.tables.models.predictive import critical_value
from jaxbayes.tables.models.priors import in_words
from jaxbayes.tables.options.schema import LEARNED, NOISES, Settings
from jaxbayes.tables.wording import counted, numbers, percent

_METHODS = {
    "bayes": "the posterior mean of the weights (bayes)",
    "ml": "marginal maximum likelihood",
    "reml": "restricted maximum likelihood",
    "moments": "log moments",
}
_SINGULAR = (
    "The covariance is singular: in some direction the groups differ no more than their noise explains."
)
_EXPLAINED = "The covariates and the noise explain all the differences, so each group gets its prior mean."


def describe(
    fit: Fit, data: likelihoods.Likelihood, settings: Settings, uncertainty: tuple[str, str]
) -> Description:
    """The prior, how it was found, and what the sd includes."""
    lines = [
        ("Model", f"{settings.model}, {counted(data.batch_shape[0], 'group')}"),
        *_scale(settings),
        *_noise(fit, data, settings),
        *(_two_stage if settings.is_two_stage else _plug_in)(fit, settings),
        uncertainty,
        *_check(fit, settings),
    ]
    description = Description(lines, int(fit.status), list(_notes(fit)))
    if settings.covariates:
        return description._replace(at_boundary=_EXPLAINED)
    return description._replace(at_boundary=_SINGULAR) if _is_singular(fit) else description


def _check(fit: Fit, settings: Settings) -> Lines:
    """The summary of many slices has no room for it."""
    if settings.by is None and not why_unchecked(fit) and (findings := check(fit).findings):
        yield "Check", f"the model does not suit these data: {'; '.join(findings)}"
        if len(model_of(settings).priors) > 1 and not settings.covariates:
            yield "", "another prior may do better: see jaxbayes compare"


def _notes(fit: Fit) -> Iterator[str]:
    if fit.conservative:
        yield "The error rates are upper bounds, as this prior may take some nulls for small effects."
    if (
        fit.noise_floor is not None
        and not np.any(fit.noise_floor)
        and np.any(fit.posterior().status & Status.EXACT)
    ):
        yield "The rows with se 0 were left out of the fit, as the prior would collapse onto them."
    if fit.weights is not None and (fit.weights != 1).any():
        yield f"Each group counts as often as its frequency says: {fit.weights.sum():,.0f} in all."


def _learned(fit: Fit, settings: Settings) -> str:
    prior: Any = fit.prior
    used = counted(int(np.count_nonzero(prior.weights)), "component")
    if settings.prior == "nonparametric":
        return f"mean = {numbers(prior.mean)}, sd = {numbers(prior.sd)}, in {used}"
    mode = (
        prior.components[0].loc if isinstance(prior.components, tuple) else np.ravel(prior.components.loc)[0]
    )
    null = f"{100 * prior.weights[0]:.4g}% exactly at {numbers(mode)}"
    if fit.testing_prior is not None:
        null += f" ({100 * fit.testing_prior.weights[0]:.4g}% for the error rates)"
    return f"{null}, and sd = {numbers(prior.sd)} overall, in {used}"


def _is_singular(fit: Fit) -> bool:
    return bool(fit.status & Status.BOUNDARY and np.any(fit.prior.variance))


def _plug_in(fit: Fit, settings: Settings) -> Lines:
    if settings.covariates:
        name, (spread,) = _spread(fit, settings, [x for x in fit.params.values() if not x.ndim])
        shape = f"{name} = {numbers(spread)}"
    elif fit.status & Status.BOUNDARY and not _is_singular(fit):
        shape = f"a point mass at {numbers(_unit(fit, settings) * fit.prior.mean)}"
    elif settings.prior in LEARNED:
        shape = _learned(fit, settings)
    else:
        shape = in_words(fit.prior)
        if isinstance(fit.prior, Centred) and not fit.prior.event_shape:
            mean, sd = (numbers(_unit(fit, settings) * x) for x in (fit.prior.mean, fit.prior.sd))
            shape += f"; so the groups have mean {mean} and sd {sd}"
    yield "Prior", f"{settings.prior}: {shape}"
    if fit.noise_correlation is not None:
        yield "Noise", f"correlation = {numbers(fit.noise_correlation)} (fitted)"
    yield from _coefficients(fit, settings)
    yield from meta_report.lines(fit, settings)
    yield "Fitted by", _METHODS[settings.method]
    if settings.method == "reml":
        yield from _restricted(fit)
    else:
        yield "Log likelihood", f"{fit.log_likelihood:.4f}"
    yield "Status", f"{Status(int(fit.status)).words} (gradient norm {fit.gradient_norm:.0e})"


def _restricted(fit: Fit) -> Lines:
    """Packages differ by the term log det(X'X) / 2, which makes the figure free of the covariates' units."""
    restricted = fit.restricted_log_likelihood
    yield "Log likelihood", f"{fit.log_likelihood:.4f} at these estimates, which do not maximise it"
    yield (
        "Restricted",
        f"{restricted:.4f}; or {restricted + fit.log_design_volume:.4f} with log det(X'X) / 2, as in metafor",
    )


def _two_stage(fit: Fit, settings: Settings) -> Lines:
    found, unit = fit.hyperposterior, _unit(fit, settings)
    yield "Prior", f"{settings.prior}, with its parameters integrated out (bayes)"
    hyperprior = fit.model.hyperprior.name if settings.hyperprior is None else settings.hyperprior
    scale = f" of scale {numbers(settings.hyperprior_scale)}" if settings.hyperprior_scale else ""
    yield "Hyperprior", f"{hyperprior}{scale}"
    spreads = found.spread.quantile((1 + settings.level * np.array([-1, 0, 1])) / 2)
    spread, (low, middle, high) = _spread(fit, settings, spreads)
    interval = f"{percent(settings.level)} interval {numbers(low)} to {numbers(high)}"
    yield "Posterior", f"{spread}: median {numbers(middle)}, {interval}"
    for name in ("mean", "centre", "loc", "df"):
        if name in found.mean and not _has_coefficients(fit, settings):
            yield (
                "Posterior",
                f"{name}: {numbers(unit * found.mean[name])} (sd {numbers(unit * found.sd[name])})",
            )
    yield from _coefficients(fit, settings)
    yield from meta_report.lines(fit, settings)
    improper = not model_of(settings).has_proper_hyperprior or settings.covariates or hyperprior == "flat"
    remark = " (the hyperprior is improper, so this compares nothing)" if improper else ""
    yield "Log evidence", f"{fit.log_evidence:.4f}{remark}"
    means = "by Laplace's approximation" if fit.data.event_shape else "by a sparse design"
    accuracy = means if np.isnan(found.error) else f"integration error below {found.error:.0e}"
    yield "Status", f"{Status(int(fit.status)).words} ({accuracy})"


def _has_coefficients(fit: Fit, settings: Settings) -> bool:
    """A normal prior's mean counts as one, since it is what a meta-analysis reports."""
    is_normal = (
        settings.prior == "normal"
        and type(fit.data) is likelihoods.Normal
        and not model_of(settings).has_noise_scale
    )
    return (is_normal and settings.by is None) or bool(settings.covariates)


def _coefficients(fit: Fit, settings: Settings) -> Lines:
    if not _has_coefficients(fit, settings):
        return
    names, key = (fit.coefficient_names, "coefficients") if settings.covariates else (["mean"], "loc")
    values, errors = np.atleast_1d(fit.params[key], fit.standard_errors[key])
    if isinstance(fit.prior, LinePredictive):
        kind, (lows, highs) = "posterior sd", credible_coefficients(fit, settings.level)
    else:
        half_width = critical_value(1 - settings.level) * errors
        kind, lows, highs = "standard error", values - half_width, values + half_width
    shift = np.log(_unit(fit, settings)) * (np.arange(len(names)) == 0)
    values, lows, highs = values + shift, lows + shift, highs + shift
    yield (
        "Coefficients",
        f"of the prior's {model_of(settings).link}, with {kind} and {percent(settings.level)} interval",
    )
    width = max(map(len, names))
    for name, *figures in zip(names, values, errors, lows, highs, strict=True):
        value, error, low, high = map(numbers, figures)
        ratio = "; ratio {0}, {2} to {3}".format(*map(numbers, np.exp(figures))) if settings.log else ""
        yield "", f"{name:<{width}}  {value:>11}  {f'({error})':<12}  {low} to {high}{ratio}"
    if settings.spread:
        yield "Spread", f"slopes of the log of its square, with {kind}"
        slopes = fit.params["spread_coefficients"], fit.standard_errors["spread_coefficients"]
        for name, value, error in zip(fit.spread_coefficient_names, *slopes, strict=True):
            yield "", f"{name:<{width}}  {numbers(value):>11}  ({numbers(error)})"
    for term in fit.basis.terms if fit.basis else ():
        if term.levels is not None:
            yield "", f"{term.name} is categorical, and its reference is {term.levels[0]!r}"
        if term.knots:
            yield "", f"{term.name} is a natural spline, with knots at {', '.join(map(numbers, term.knots))}"


def _unit(fit: Fit, settings: Settings) -> float:
    return model_of(settings).unit(fit.noise_shape)


def _spread(fit: Fit, settings: Settings, spreads: Any) -> tuple[str, np.ndarray]:
    """The prior's spread in terms that need no formula."""
    spreads, centre = np.asarray(spreads), None
    if settings.is_two_stage and not (settings.covariates or fit.data.event_shape):
        centre = fit.hyperposterior.mean.get("mean", fit.hyperposterior.mean.get("centre"))
    match settings.prior:
        case "beta" | "dirichlet":
            correlation = 1 - 1 / (1 + spreads**2)
            if centre is None:
                return "correlation within groups", correlation
            return "sd between groups", np.sqrt(centre * (1 - centre) * correlation)
        case "beta-prime" if centre is not None:
            return "sd between groups", _unit(fit, settings) * np.sqrt(centre * (1 + centre)) * spreads
        case "gamma" | "inverse-gamma":
            return "relative sd between groups", spreads
        case "normal":
            return "spread, in standard errors" if fit.data.event_shape else "scale (tau)", spreads
    return "scale", spreads


def _scale(settings: Settings) -> Lines:
    if settings.effect:
        yield "Effect", f"{settings.effect}, of treatment against control"
    if settings.log:
        yield "Scale", "the prior and any given se are of logs, and the table gives ratios"


def _noise(fit: Fit, data: likelihoods.Likelihood, settings: Settings) -> Lines:
    if fit.noise_shape is not None:
        yield "Noise", f"shape = {numbers(fit.noise_shape)} ({'given' if settings.shape else 'fitted'})"
    elif isinstance(data, likelihoods.Location) and model_of(settings).has_noise_scale:
        noise = in_words(jax.tree.map(np.squeeze, data.noise), omit="loc")
        yield (
            "Noise",
            f"{settings.noise or NOISES[0]}: {noise} ({'given' if settings.noise_scale else 'fitted'})",
        )
    elif isinstance(data, likelihoods.Location):
        yield "Noise", "student-t, with each row's df"
