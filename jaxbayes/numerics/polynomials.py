"""Small quadrature rules for any weights, and local interpolation. All but Gauss's rule are for the host."""

import math
from typing import Any

import numpy as np

from jaxbayes.core import xp
from jaxbayes.numerics.linear import matmul

_STENCIL = 10
_MOST_COLUMNS, _MOST_ADDITIONS = 300, 600


def gauss_rule(values: Any, weights: Any, count: int) -> tuple[Any, Any]:
    """The nodes and weights that share a discrete distribution's first 2 count - 1 moments (Lanczos)."""
    mean, tiny = matmul(weights, values), np.finfo(weights.dtype).tiny
    basis = xp.sqrt(weights)[None]
    for _ in range(count - 1):
        vector = (values - mean) * basis[-1]
        for _ in range(2):
            vector = vector - matmul(matmul(basis, vector), basis)
        basis = xp.vstack([basis, vector / xp.sqrt(matmul(vector, vector) + tiny)])
    nodes, vectors = xp.eigh(matmul(basis * (values - mean)[None], basis.T))
    return mean + nodes, vectors[0] ** 2


def gauss_rule_of_logs(logs: Any, weights: Any, count: int) -> tuple[Any, Any]:
    """In a variable that is like the root of exp(logs) where that is small, and like its log where large."""
    tiny = np.finfo(weights.dtype).tiny
    limit = -0.85 * math.log(tiny)
    nodes, weights = gauss_rule(xp.arcsinh(xp.exp(xp.clip(logs, -limit, limit) / 2)), weights, count)
    return 2 * xp.log(xp.sinh(xp.maximum(nodes, math.exp(-limit / 2)))), xp.maximum(weights, tiny)


def sparse_rule(features: np.ndarray, weights: np.ndarray, tolerance: float) -> np.ndarray:
    """Mostly zero weights for the rows of `features`, with about the same total and column averages.

    Lawson and Hanson's non-negative least squares adds one row at a time.
    """
    if features.shape[1] > _MOST_COLUMNS:  # a random projection keeps the length of an error
        features = features @ np.random.default_rng(0).normal(
            0, _MOST_COLUMNS**-0.5, (features.shape[1], _MOST_COLUMNS)
        )
    features = np.column_stack([features, np.ones(len(weights))])
    target, lengths = weights @ features, np.linalg.norm(features, axis=1)
    offered = np.flatnonzero(weights * lengths > tolerance / len(weights) / 10)
    rows = features[offered] / lengths[offered, None]
    chosen, amounts, residual = np.zeros(0, int), np.zeros(0), target
    span = _Span(len(target))
    for _ in range(_MOST_ADDITIONS):
        if np.linalg.norm(residual) < tolerance or len(chosen) == len(target):
            break
        chosen, amounts = np.append(chosen, np.argmax(rows @ residual)), np.append(amounts, 0)
        while (best := span.least_squares(rows[chosen], target)).min() < 0:
            room = np.where(best < 0, amounts / np.where(best < 0, amounts - best, 1), np.inf)
            amounts = np.delete(amounts + room.min() * (best - amounts), room.argmin())
            chosen, span.size = np.delete(chosen, room.argmin()), int(room.argmin())
        amounts, residual = best, target - best @ rows[chosen]
    return np.bincount(offered[chosen], amounts, len(weights)) / lengths


class _Span:
    """Gram-Schmidt for rows that change only after the first `size`.

    A new QR at each step costs more, and its threads stall for seconds on a busy machine.
    """

    def __init__(self, columns: int) -> None:
        self.size, self.basis, self.combinations = 0, *np.zeros((2, columns, columns))

    def least_squares(self, rows: np.ndarray, target: np.ndarray) -> np.ndarray:
        """The combination of the rows that is nearest to the target."""
        for k in range(self.size, len(rows)):
            vector, combination = rows[k], np.arange(len(target)) == k
            for _ in range(2):  # the second pass restores what rounding lost
                overlaps = self.basis[:k] @ vector
                vector, combination = (
                    vector - overlaps @ self.basis[:k],
                    combination - overlaps @ self.combinations[:k],
                )
            length = np.linalg.norm(vector)
            self.basis[k], self.combinations[k] = vector / length, combination / length
        self.size = size = len(rows)
        return self.basis[:size] @ target @ self.combinations[:size, :size]


def interpolation(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The matrix that takes values at the known points to the wanted ones, through the nearest few."""
    first = np.clip(np.searchsorted(known, wanted) - _STENCIL // 2, 0, len(known) - _STENCIL)
    columns = first[:, None] + np.arange(_STENCIL)
    matrix = np.zeros((len(wanted), len(known)))
    np.put_along_axis(matrix, columns, lagrange(known[columns], wanted), axis=1)
    return matrix


def lagrange(nodes: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Lagrange's basis for the nodes, on the last axis, at each point."""
    own = np.eye(nodes.shape[-1], dtype=bool)
    gaps = np.where(own, 1, nodes[..., :, None] - nodes[..., None, :])
    return np.where(own, 1, (points[..., None, None] - nodes[..., None, :]) / gaps).prod(axis=-1)
