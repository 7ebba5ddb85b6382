"""Fewer rows with the same likelihood, for many Poisson counts.

Given its count c, a row's likelihood under any prior is smooth in its log exposure, on the scale 1/√(1 + c).
The rows in a small share of that scale are replaced by two, which keep their first three moments.
"""

import numpy as np

from jaxbayes.core.programs import FEW_ROWS
from jaxbayes.core.records import on_host
from jaxbayes.core.rows import Rows
from jaxbayes.likelihoods import Poisson

_SHARE = 0.05  # the error of a sum falls as its fourth power, and here is about 1e-9 for each row


def condensed(rows: Rows) -> Rows:
    """These rows, or at most half as many that stand for them in a fit."""
    if type(rows.columns) is not Poisson or len(rows) <= 2 * FEW_ROWS or not on_host(rows):
        return rows
    if not (kept := np.asarray(rows.counts) > 0).any():
        return rows
    columns = rows.columns.count, rows.columns.exposure, rows.counts
    count, exposure, weights = (np.broadcast_to(x, len(rows))[kept].astype(float) for x in columns)
    places = np.log(exposure)
    bins = np.floor(places * np.sqrt(1 + count) / _SHARE)
    bins = bins - bins.min()
    if (count != np.floor(count)).any() or (count.max() + 1) * (bins.max() + 1) > 2**53:
        return rows
    _, first, member = np.unique(count * (bins.max() + 1) + bins, return_index=True, return_inverse=True)
    if 4 * len(first) > len(rows):
        return rows
    offsets, shares = _two_point_rule(places - places[first][member], weights, member)
    used = shares > 0
    found = np.broadcast_to(count[first], used.shape), exposure[first] * np.exp(offsets), shares
    count, exposure, weights = (x[used].astype(rows.dtype) for x in found)
    return Rows(Poisson.unchecked(count=count, exposure=exposure), weights)  # type: ignore[arg-type]


def _two_point_rule(x: np.ndarray, weights: np.ndarray, member: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gauss's nodes and weights for each group's x, of shape (2, groups). Equal values need only one."""
    total = np.bincount(member, weights)
    mean = np.bincount(member, weights * x) / total
    deviations = x - mean[member]
    squares = weights * deviations**2
    variance, third = np.bincount(member, squares) / total, np.bincount(member, squares * deviations) / total
    varies = variance > 0
    middle = third / np.where(varies, 2 * variance, 1)
    reach = np.sqrt(variance + middle**2)
    upper = np.where(varies, (1 - middle / np.where(varies, reach, 1)) / 2, 0)
    return mean + middle + np.outer([-1, 1], reach), total * np.stack([1 - upper, upper])
