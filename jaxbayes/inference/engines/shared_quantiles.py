"""Quantiles of many rows under one prior, which are smooth in a row's rate and its log weight."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.likelihoods import Binomial, Gamma, NegativeBinomial, Poisson, Variance
from jaxbayes.numerics.chebyshev import interpolate

FROM_STATISTICS: dict[type, Any] = {kind: kind for kind in (Binomial, Poisson, NegativeBinomial, Gamma)}
"""For each likelihood that suits, the one with the same posterior that takes a total and a weight."""
FROM_STATISTICS[Variance] = Gamma

_NODES = 20
_TOLERANCE = 1e-9  # in the log or the logit
_END = 800.0  # a finite log or logit that gives an end of the support


def interpolated_quantiles(
    data: ExponentialLikelihood, quantiles: Callable[[Any], Any], levels: int
) -> np.ndarray:
    """`quantiles(data)`, for a costly function from flat host rows to an array of shape (levels, rows)."""
    shape, support, build = data.batch_shape, data.support, FROM_STATISTICS[type(data)]
    total, weight, usable = (np.broadcast_to(x, shape).ravel() for x in (*data.statistics(), data.usable))

    def on_line(log_weight: np.ndarray, rate: np.ndarray) -> Any:
        rows = build(rate * np.exp(log_weight), np.exp(log_weight))
        return np.clip(support.to_line(quantiles(rows)), -_END, _END)

    results = np.empty((levels, len(total)))
    # Where events are rare, nearly all rows have none, and the others' quantiles are far from theirs.
    is_lowest, is_highest = total == 0, total == support.high * weight
    for kind in is_lowest, is_highest, ~is_lowest & ~is_highest:
        if (rows := np.flatnonzero(usable & kind)).size:
            found: Any = interpolate(
                on_line, np.log(weight[rows]), total[rows] / weight[rows], _NODES, _TOLERANCE
            )
            results[:, rows] = support.from_line(found)
    if not usable.all():
        results[:, ~usable] = quantiles(build(np.zeros(1), np.zeros(1)))
    return results.reshape(levels, *shape)
