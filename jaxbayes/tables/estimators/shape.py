"""The shape k of gamma or negative binomial rows, from their marginal likelihood with the prior refitted.

Both have the variance (a m + m² / k) / weight, where a is 1 for counts. The search is in x = √(φ / φ₀),
where φ = 1 / k and φ₀ is a moment estimate of it, so that no noise is an ordinary bound.
"""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxbayes import likelihoods
from jaxbayes.core.status import NumericalWarning
from jaxbayes.inference.result import Fit
from jaxbayes.numerics import newton
from jaxbayes.tables.estimators.covariates import frequencies
from jaxbayes.tables.input.columns import Columns
from jaxbayes.tables.input.labels import index_labels
from jaxbayes.tables.models.pooling import Groups
from jaxbayes.tables.models.record import Model

_LEAST, _MOST, _START = 1e-3, 1e3, 0.9
_NODES, _SDS = 10, 4.5
_NEGLIGIBLE = 6.0
"""How far the log likelihood must fall from its maximum at the ends of the quadrature."""


class _Rows(NamedTuple):
    """Raw estimates with their weights, and the estimate of the group of each."""

    raw: np.ndarray
    weight: np.ndarray
    group_raw: np.ndarray
    frequency: np.ndarray


def fit_shape(
    model: Model,
    columns: Columns,
    groups: Groups,
    fit_prior: Callable[[likelihoods.Likelihood], Fit],
    method: str,
) -> tuple[float, list[str]]:
    """The shape, and a note if it is poorly known. `fit_prior` maximises the likelihood of pooled data.

    `bayes` takes the posterior mean of φ, under the prior 1 / (φ + φ₀). An estimate's squared
    error is linear in φ, so this carries the shape's uncertainty into the sd.
    """
    assert model.shape is not None
    is_discrete = model.shape.is_discrete
    rows, repeats, wholes = _observed(model, columns, groups)
    count = rows.frequency.sum()
    rough = _moment_estimate(rows, repeats.frequency.sum() - wholes.frequency.sum(), is_discrete)

    @functools.cache
    def log_likelihood(x: float) -> float:
        shape = 1 / (rough * x * x)

        def given_groups(part: _Rows) -> Any:
            data = model.data_of(part.raw, part.weight, shape)
            return data.log_prob(part.group_raw / model.unit(shape)) @ part.frequency

        # How a group's total is split among its rows does not depend on the group's value.
        splits = given_groups(repeats) - given_groups(wholes) if len(wholes.raw) else 0
        totals = fit_prior(model.data_of(groups.raw, groups.weight, shape)).log_likelihood
        return float(splits + totals) + (0 if is_discrete else count * math.log(shape))

    with warnings.catch_warnings(action="ignore", category=NumericalWarning):
        best, sd = _maximum(log_likelihood, count)
        low, high = (_edge(log_likelihood, best, sign * _SDS * sd) for sign in (-1, 1))
        square = _posterior_square(log_likelihood, low, high) if method == "bayes" else best**2
    if low > _LEAST:
        return 1 / (rough * square), []
    doubt = (
        "These counts may vary no more than Poisson counts" if is_discrete else "The noise may be far smaller"
    )
    return 1 / (rough * square), [
        f"{doubt}: the data set no upper limit to the shape. If you know it, give --shape."
    ]


def _observed(model: Model, columns: Columns, groups: Groups) -> tuple[_Rows, _Rows, _Rows]:
    """The rows that have data; those that split a group's positive total; and those groups."""
    value, weight = (columns.frame[role].to_numpy() for role in model.numbers)
    known = np.isfinite(value) & (weight > 0)
    group = index_labels(columns.frame["group"])[1][known]
    raw = value[known] / (weight[known] if model.shape and model.shape.is_discrete else 1)
    counts = np.ones(len(groups.raw)) if (given := frequencies(columns)) is None else given
    rows = _Rows(raw, weight[known], groups.raw[group], counts[group])
    is_split = (np.bincount(group, minlength=len(groups.raw)) > 1) & (groups.raw > 0)
    wholes = _Rows(*(x[is_split] for x in (groups.raw, groups.weight, groups.raw, counts)))
    return rows, _Rows(*(x[is_split[group]] for x in rows)), wholes


def _moment_estimate(rows: _Rows, df: float, is_discrete: bool) -> float:
    """From the scatter within groups, which has `df`, and as one more degree of freedom that of all rows."""
    raw, group_raw = rows.raw, rows.group_raw
    weight, count = rows.weight * rows.frequency, rows.frequency.sum()
    if count < 2 or not (mean := np.average(raw, weights=weight)) > 0:
        raise ValueError("the shape cannot be fitted to one row, or without any event; give --shape")
    chance = is_discrete / mean
    overall = np.sum(weight * (raw / mean - 1) ** 2) / (count - 1)
    if is_discrete:  # so that groups without events are no trouble
        within = np.sum(weight * (raw - group_raw) ** 2) / np.average(group_raw**2, weights=rows.frequency)
    else:
        within = np.sum(weight * (raw / group_raw - 1) ** 2)
        if overall < 1e-20 or (df and within < 1e-20):
            raise ValueError(
                "the values of each group are all equal, so the shape cannot be fitted; give --shape"
            )
    return float(max((within + overall) / (df + 1) - chance, chance * math.sqrt(2 / count)))


def _maximum(log_likelihood: Callable[[float], float], rows: float) -> tuple[float, float]:
    """The best x, and its standard error."""

    def expansion(points: Any) -> newton.Expansion:
        loss: Any = np.vectorize(lambda x: -log_likelihood(float(x)) / rows)
        return newton.differences(
            lambda x: loss(x[..., 0]), points, min(max(points.item() / 1000, 5e-4), 0.1)
        )

    box: Any = newton.Box(*np.array([[_LEAST], [_MOST], [0.5]]))
    start: Any = np.array([_START])
    found, hessian = newton.minimise(expansion, start, box, tolerance=2e-3)
    return found.point.item(), max(rows * hessian.item(), 1) ** -0.5


def _edge(log_likelihood: Callable[[float], float], best: float, reach: float) -> float:
    """Where the likelihood has become negligible. It can be flat on one side of the maximum."""
    while _LEAST < best + reach < _MOST and log_likelihood(best + reach) > log_likelihood(best) - _NEGLIGIBLE:
        reach *= 2
    return min(max(best + reach, _LEAST), _MOST)


def _posterior_square(log_likelihood: Callable[[float], float], low: float, high: float) -> float:
    """E[x²], by Gauss-Legendre quadrature in log(1 + x²), where the prior is flat."""
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    squares = np.expm1(np.interp(nodes, [-1, 1], np.log1p([low**2, high**2])))
    logs = np.array([log_likelihood(math.sqrt(x)) for x in squares])
    return float(np.average(squares, weights=weights * np.exp(logs - logs.max())))
