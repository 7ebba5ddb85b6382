"""What the summary says about a mixed model, in the order in which lme4 says it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxbayes.core.status import Status
from jaxbayes.inference.checks.check import check, why_unchecked
from jaxbayes.inference.mixed.result import MixedFit
from jaxbayes.tables.estimators.result import Description, Lines, on_uncertainty
from jaxbayes.tables.options.schema import Settings
from jaxbayes.tables.wording import counted, numbers, percent

_METHODS = {
    "bayes": "integrating the variances out (bayes)",
    "ml": "maximum likelihood",
    "reml": "restricted maximum likelihood",
    "laplace": "maximum likelihood, in Laplace's approximation",
}
_LEAST_OVERDISPERSION, _ERRORS = 1.1, 3
_FOR_OVERDISPERSION = {
    "poisson": "--model negative-binomial allows for that",
    "binomial": "an effect for each row, as in (1 | row) with a column that numbers them, allows for that",
}


def uncertainty(settings: Settings, documents: Iterable[dict[str, Any]] = ()) -> tuple[str, str]:
    """What the sd and the intervals include."""
    variances = "and of the variances" if settings.method == "bayes" else "but not of the variances"
    return on_uncertainty(settings, f"include the error of the coefficients {variances}")


def describe(fit: MixedFit, settings: Settings) -> Description:
    """The variances, the coefficients, and how they were found."""
    rows = int(np.sum(fit.data.usable & fit.pattern.design.complete))
    lines = [
        ("Model", f"{settings.model}, mixed, {counted(rows, 'row')}"),
        ("Formula", fit.layout.formula.text),
        ("Fitted by", _METHODS[fit.method] + _rule(fit)),
        *_random_effects(fit, settings.level),
        *_noise(fit),
        *([("Scale", "the variances are of logs, and the table gives ratios")] if settings.log else []),
        *_coefficients(fit, settings),
        *_criteria(fit),
        ("Status", f"{Status(int(fit.status)).words} ({_solver(fit)})"),
        uncertainty(settings),
        *(() if settings.by else _check(fit)),
    ]
    notes = _on_overdispersion(fit, settings.model)
    if dropped := ", ".join(fit.layout.dropped):
        note = f"These columns have no data or are collinear with the others, and were left out: {dropped}."
        notes.insert(0, note)
    sds = "; ".join(
        f"{name}: sd {numbers(np.sqrt(x.diagonal()).squeeze())}" for name, x in fit.covariances.items()
    )
    return Description(lines, int(fit.status), notes, sds, at_boundary=" ".join(_boundaries(fit)))


def _check(fit: MixedFit) -> Lines:
    for name in fit.terms:
        if not why_unchecked(fit, name) and (findings := check(fit, factor=name).findings):
            yield "Check", f"a normal prior does not suit {name}: {'; '.join(findings)}"


def _rule(fit: MixedFit) -> str:
    if not fit.response or fit.method == "laplace":
        return ""
    return ", with exact quadrature" if fit.pattern.has_one_effect else ", with expectation propagation"


def _boundaries(fit: MixedFit) -> Iterator[str]:
    singular = [
        name for name, x in fit.covariances.items() if np.linalg.matrix_rank(_correlations(x), 1e-6) < len(x)
    ]
    if singular:
        yield f"For {' and '.join(singular)}, a variance is 0 or a correlation ±1: the data need no more."
    if abs(fit.parameters.get("correlation", 0)) == 1:
        yield "The drift never fades, so the groups' effects do not change."
    if fit.working and fit.working.separated:
        yield (
            f"The fixed terms separate {counted(int(fit.working.separated), 'row')}, as a category "
            "without events does. Firth's adjustment of those rows keeps the coefficients finite."
        )
    if fit.working and fit.working.is_at_limit:
        names = fit.parameters.keys() - {"correlation", "dispersion"}
        yield f"The {' or the '.join(names)} is at the end of its range."


def _noise(fit: MixedFit) -> Lines:
    if not (fit.response and fit.working):
        return
    yield "Link", "log" if fit.response.has_log_link else "logit"
    for name in fit.response.noise_names:
        if name in fit.parameters:
            yield name.capitalize(), numbers(fit.parameters[name])
    if _can_be_overdispersed(fit):
        ratio, error = fit.working.overdispersion
        yield "Overdispersion", f"{ratio:.2f} times the model's variance (standard error {error:.2f})"


def _can_be_overdispersed(fit: MixedFit) -> bool:
    """A single trial's variance follows from its mean."""
    return fit.working is not None and bool(np.any(getattr(fit.data, "trials", 2) > 1))


def _on_overdispersion(fit: MixedFit, model: str) -> list[str]:
    if not (fit.working and _can_be_overdispersed(fit)) or model not in _FOR_OVERDISPERSION:
        return []
    ratio, error = fit.working.overdispersion.tolist()
    if ratio < max(_LEAST_OVERDISPERSION, 1 + _ERRORS * error):
        return []
    return [
        f"The rows vary more than the {model} model allows, so its intervals are too short; "
        f"{_FOR_OVERDISPERSION[model]}."
    ]


def _random_effects(fit: MixedFit, level: float) -> Lines:
    is_bayes, (weights, covariances, noise, memory) = fit.method == "bayes", fit.variance_draws()
    shares = (1 + level * np.array([0, -1, 1])) / 2

    def quantiles(values: np.ndarray) -> np.ndarray:
        order = np.argsort(values)
        return np.interp(shares, np.cumsum(weights[order]) - weights[order] / 2, values[order])

    def cells(variances: np.ndarray) -> list[str]:
        middle, low, high = np.sqrt(quantiles(variances))
        return [numbers(middle**2), numbers(middle), *[f"{numbers(low)} to {numbers(high)}"] * is_bayes]

    interval = [f"{percent(level)} interval"] if is_bayes else []
    table = [["factor", "levels", "term", "variance", "sd", *interval, "correlations"]]
    sizes = {factor.name: factor.shape[0] for factor in fit.layout.random}
    for name, draws in covariances.items():
        correlations = _correlations(draws)
        for k, term in enumerate(fit.terms[name]):
            others = " ".join(f"{quantiles(x)[0]:.2f}" for x in correlations[:, k, :k].T)
            factor = ["", ""] if k else [name, f"{sizes[name]:,}"]
            table.append([*factor, term, *cells(draws[:, k, k]), others])
    if fit.fit_noise:
        table.append(["residual", "", "", *cells(noise), ""])
    yield from _aligned(
        "Random effects", table if any(row[-1] for row in table[1:]) else [x[:-1] for x in table]
    )
    if histories := fit.pattern.histories:
        lives = quantiles(np.minimum(histories.half_life(memory), 1e300))
        middle, low, high = (numbers(x) if x < 1e299 else "inf" for x in lives)
        correlation = f"correlation {quantiles(memory)[0]:.3f} over a gap of {histories.step:g}"
        doubt = f" ({percent(level)} interval {low} to {high})" if is_bayes else ""
        yield "Drift", f"{correlation}; half-life {middle} periods{doubt}"
    if not (fit.fit_noise or fit.response):
        yield "Residual", "each row's se is known"


def _correlations(covariances: Any) -> np.ndarray:
    sds = np.sqrt(np.diagonal(covariances, 0, -2, -1))
    sds = np.where(sds > 0, sds, 1)
    return covariances / sds[..., None] / sds[..., None, :]


def _coefficients(fit: MixedFit, settings: Settings) -> Lines:
    if not fit.coefficient_names:
        return
    error = "posterior sd" if fit.method == "bayes" else "standard error"
    interval = f"{percent(settings.level)} interval"
    table = [["term", "estimate", error, "z value", interval, *(["ratio", interval] if settings.log else [])]]
    ends = fit.coefficient_posterior.interval(settings.level)
    figures = fit.coefficient_names, fit.coefficients, fit.standard_errors["coefficients"], *ends
    for name, value, se, low, high in zip(*figures, strict=True):
        row = [name, numbers(value), numbers(se), f"{value / se:.2f}", f"{numbers(low)} to {numbers(high)}"]
        if settings.log:
            row += [numbers(np.exp(value)), f"{numbers(np.exp(low))} to {numbers(np.exp(high))}"]
        table.append(row)
    yield from _aligned("Coefficients", table)


def _criteria(fit: MixedFit) -> Lines:
    value = float(fit.log_likelihood)
    count = len(fit.coefficient_names) + len(fit.maximum.point) + fit.fit_noise
    remarks = {
        "ml": f"deviance {-2 * value:.1f}, AIC {2 * (count - value):.1f}",
        "reml": f"restricted; REML criterion {-2 * value:.1f}",
        "bayes": "restricted, at the posterior's mode",
    }
    yield "Log likelihood", f"{value:.4f} ({remarks.get(fit.method, remarks['ml'])})"


def _solver(fit: MixedFit) -> str:
    if (error := fit.sampling_error) is None:
        return "exact solver"
    return (
        f"iterative solver, with sampling errors of {100 * error.variances:.2g}% in variances, "
        f"{100 * error.sds:.2g}% in sds and {error.log_likelihood:.2g} in the log likelihood"
    )


def _aligned(title: str, table: Sequence[Sequence[str]]) -> Lines:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for place, row in enumerate(table):
        yield "" if place else title, "  ".join(map(str.ljust, row, widths, strict=True)).rstrip()
