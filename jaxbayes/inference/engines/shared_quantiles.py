"""Quantiles of many host rows under one prior without atoms, which are smooth in a row's two statistics."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxbayes.core.layout import flatten, select_rows
from jaxbayes.likelihoods import Binomial, Gamma, NegativeBinomial, Normal, Poisson, Variance
from jaxbayes.numerics.chebyshev import interpolate

type _Fill = Callable[[np.ndarray], np.ndarray]
"""From some rows' places to their quantiles, of shape (probabilities, rows)."""
type _Quantiles = Callable[[Any], np.ndarray]
"""The same from the rows' data."""

_FROM_STATISTICS: dict[type, Any] = {kind: kind for kind in (Binomial, Poisson, NegativeBinomial, Gamma)}
"""For each likelihood that suits, the one with the same posterior that takes a total and a weight."""
_FROM_STATISTICS[Variance] = Gamma

_NODES = 20
_TOLERANCE = 1e-9  # in the log or the logit, or in sds
_END = 800.0  # a finite log or logit that gives an end of the support


def interpolated_quantiles(posterior: Any, probabilities: np.ndarray) -> np.ndarray | None:
    """With the probabilities on a new first axis. None if the rows differ in more than two numbers."""
    prior, shape = posterior.prior, posterior.batch_shape
    if type(posterior.data) not in (Normal, *_FROM_STATISTICS) or math.prod(prior.batch_shape) > 1:
        return None
    bare = posterior.replace(prior=flatten(prior, prior.batch_shape, keep_shared=True))._inputs()
    data = flatten(posterior.data, shape)

    def quantiles(rows: Any) -> np.ndarray:
        return bare.replace(data=rows)._quantiles(probabilities[:, None] + np.zeros(rows.batch_shape))

    if isinstance(data, Normal):
        found = _by_kinds(data, quantiles, *_of_estimates(data, posterior, bare, quantiles))
    else:
        found = quantiles_of_totals(data, quantiles)
    return found.reshape(len(probabilities), *shape)


def quantiles_of_totals(data: Any, quantiles: _Quantiles) -> np.ndarray:
    """`quantiles(data)` for flat rows: their log or logit is interpolated in the log weight and the rate."""
    (total, weight), support, build = data.statistics(), data.support, _FROM_STATISTICS[type(data)]

    def on_line(log_weight: np.ndarray, rate: np.ndarray) -> np.ndarray:
        nodes = build(rate * np.exp(log_weight), np.exp(log_weight))
        return np.clip(support.to_line(quantiles(nodes)), -_END, _END)

    def fill(rows: np.ndarray) -> np.ndarray:
        rates = total[rows] / weight[rows]
        return support.from_line(interpolate(on_line, np.log(weight[rows]), rates, _NODES, _TOLERANCE))

    # Where events are rare, nearly all rows have none, and the others' quantiles are far from theirs.
    is_lowest, is_highest = total == 0, total == support.high * weight
    kinds = [data.usable & kind for kind in (is_lowest, is_highest, ~is_lowest & ~is_highest)]
    return _by_kinds(data, quantiles, kinds, fill)


def _by_kinds(data: Any, quantiles: _Quantiles, kinds: list[np.ndarray], fill: _Fill) -> np.ndarray:
    """`fill` for each kind of row, and `quantiles` for the others. Rows without data share theirs."""
    parts = [(kind, fill) for kind in kinds] + [
        (~np.any(kinds, axis=0) & ~data.absent, lambda rows: quantiles(select_rows(data, rows))),
        (data.absent, lambda rows: quantiles(select_rows(data, rows[:1]))),
    ]
    found = [(rows, function(rows)) for kind, function in parts if (rows := np.flatnonzero(kind)).size]
    results = np.empty((len(found[0][1]), *data.batch_shape))
    for rows, values in found:
        results[:, rows] = values
    return results


def _of_estimates(
    data: Any, posterior: Any, bare: Any, quantiles: _Quantiles
) -> tuple[list[np.ndarray], _Fill]:
    """In sds from the posterior mean, as a function of the log se and of about the log of the z-score."""
    mean, sd = posterior.mean.ravel(), posterior.sd.ravel()

    def fill(rows: np.ndarray) -> np.ndarray:
        estimate, se = data.estimate[rows], data.se[rows]
        centre = np.median(estimate)

        def standardised(log_se: np.ndarray, distance: np.ndarray) -> np.ndarray:
            nodes = Normal(centre + np.exp(log_se) * np.sinh(distance), np.exp(log_se))
            moments = bare.replace(data=nodes).completed()
            return (quantiles(nodes) - moments.mean) / moments.sd

        distances = np.arcsinh((estimate - centre) / se)
        return mean[rows] + sd[rows] * interpolate(standardised, np.log(se), distances, _NODES, _TOLERANCE)

    return [data.fittable & (sd > 0) & (sd < np.inf)], fill
