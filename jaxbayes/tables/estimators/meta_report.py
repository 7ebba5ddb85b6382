"""A meta-analysis, as lines of the summary and columns of the result."""

import math
from typing import Any

import numpy as np

from jaxbayes.inference.meta_analysis import Estimate, meta_analysis, why_no_meta_analysis
from jaxbayes.inference.result import Fit
from jaxbayes.tables.estimators.result import Lines
from jaxbayes.tables.options.schema import Settings
from jaxbayes.tables.wording import numbers, percent

_MOST_STUDIES = 10_000  # a larger table is no meta-analysis, and τ's interval takes many passes
_LEAST_P = 1e-4


def lines(fit: Fit, settings: Settings) -> Lines:
    """What the lines on the prior and its coefficients leave unsaid."""
    if settings.by or math.prod(fit.data.batch_shape) > _MOST_STUDIES or why_no_meta_analysis(fit):
        return
    report, level = meta_analysis(fit, settings.level), f"{percent(settings.level)} interval"
    scaled = None if fit.method == "bayes" else meta_analysis(fit, settings.level, knapp_hartung=True)

    def span(estimate: Estimate) -> str:
        ratio = f" (ratio {_span(np.exp(estimate))})" if settings.log else ""
        return _span(estimate) + ratio

    if scaled is not None:
        yield "Knapp-Hartung", f"standard error and {level}, by Student's t with {report.df:g} df"
        names = fit.coefficient_names if settings.covariates else ["mean"]
        for name, error, *estimate in zip(names, scaled.standard_errors, *scaled.coefficients, strict=True):
            yield (
                "",
                f"{name:<{max(map(len, names))}}  {f'({numbers(error)})':<12}  {span(Estimate(*estimate))}",
            )
        yield "Tau", f"{numbers(report.tau.value)}, {level} {_span(report.tau)} (Q-profile)"
    share, low, high = (f"{100 * x:.2f}%" for x in report.i_squared)
    p = f"p < {_LEAST_P:g}" if report.p_value < _LEAST_P else f"p = {report.p_value:.4f}"
    yield (
        "Heterogeneity",
        f"I^2 = {share} ({low} to {high}); Q = {numbers(report.q)} with {report.df:g} df, {p}",
    )
    if not settings.covariates:
        yield "Prediction", f"a new study's true effect has the {level} {span(report.prediction)}"
        if scaled is not None:
            yield "", f"or by Knapp-Hartung, {span(scaled.prediction)}"


def influence_columns(fit: Fit, settings: Settings) -> dict[str, Any]:
    """For `--influence`."""
    columns = meta_analysis(fit).influence._asdict()
    return columns | {"pooled_without": np.exp(columns["pooled_without"])} if settings.log else columns


def _span(estimate: Any) -> str:
    return f"{numbers(estimate[1])} to {numbers(estimate[2])}"
