"""Smooth functions at many host points, and their sums, by piecewise Chebyshev interpolation."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev

Function = Callable[[np.ndarray, np.ndarray], np.ndarray]

_PIECE, _PIECE_NODES = 0.5, 10
_BLOCK = 2**12  # points that are evaluated together
_UNTHREADED = 2**18  # products: more would wake OpenBLAS's threads, which is slow on a busy machine
_POINTS_PER_NODE = 4  # it takes about this many to repay a fit


def interpolate(
    function: Function, x: np.ndarray, y: np.ndarray, nodes: int = 32, tolerance: float = 2e-15
) -> np.ndarray:
    """`function(x, y)`, which maps flat arrays to (outputs, points), to about 50 `tolerance` (1 + |value|).

    The box that holds the points is halved until the last coefficients, of `nodes` on each axis, are
    negligible. Where that leaves few points, the function itself is evaluated.
    """
    boxes = [(v.min(), v.max()) for v in (x, y)]
    (x_nodes, x_transform), (y_nodes, y_transform) = (_rule(*box, nodes) for box in boxes)
    if len(x) <= _POINTS_PER_NODE * len(x_nodes) * len(y_nodes):
        return function(x, y)
    values = function(np.repeat(x_nodes, len(y_nodes)), np.tile(y_nodes, len(x_nodes)))
    coefficients = x_transform @ values.reshape(-1, len(x_nodes), len(y_nodes)) @ y_transform.T
    scales = tolerance * (1 + abs(values).min(axis=1))
    sizes = np.nan_to_num(abs(coefficients) / scales[:, None, None], nan=np.inf)
    sizes_by_degree = sizes.max(axis=(0, 2)), sizes.max(axis=(0, 1))
    errors = [s[-4:].max() if len(s) > 1 else 0 for s in sizes_by_degree]
    if max(errors) <= 1:
        x_count, y_count = (np.flatnonzero(s > 1).max(initial=0) + 1 for s in sizes_by_degree)
        series = functools.partial(_evaluate, coefficients[:, :x_count, :y_count], boxes)
        blocks = [series(x[i : i + _BLOCK], y[i : i + _BLOCK]) for i in range(0, len(x), _BLOCK)]
        return np.concatenate(blocks, axis=1)
    axis = int(errors[1] > errors[0])
    low, high = boxes[axis]
    lower = (x, y)[axis] <= min((low + high) / 2, np.nextafter(high, low))
    results = np.empty((len(values), len(x)))
    for half in np.flatnonzero(lower), np.flatnonzero(~lower):
        results[:, half] = interpolate(function, x[half], y[half], nodes, tolerance)
    return results


def interpolatory_rule(x: np.ndarray, weights: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Few points, and each set of weights moved to them, with the same sums of smooth functions of x.

    A function that is analytic within π of the real line keeps about 13 digits. New weights may be negative.
    """
    first = np.floor(x.min() / _PIECE)
    pieces = int(x.max() / _PIECE - first) + 1
    moments = np.zeros((len(weights), _PIECE_NODES, pieces))
    for start in range(0, len(x), 4 * _BLOCK):
        own = slice(start, start + 4 * _BLOCK)
        index = (place := x[own] / _PIECE - first).astype(np.intp)
        basis = chebyshev.chebvander(2 * (place - index) - 1, _PIECE_NODES - 1).T
        moments += [[np.bincount(index, w[own] * terms, pieces) for terms in basis] for w in weights]
    used, (nodes, transform) = np.flatnonzero(moments.any(axis=(0, 1))), _rule(0, 1, _PIECE_NODES)
    moved = transform.T @ moments[..., used]
    return ((first + used + nodes[:, None]) * _PIECE).ravel(), moved.reshape(len(weights), -1)


def _rule(low: float, high: float, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes of an interval, and the matrix that takes values there to coefficients."""
    if low == high:
        return np.array([low]), np.ones((1, 1))
    angles = np.pi * (np.arange(nodes) + 0.5) / nodes
    transform = np.linalg.inv(chebyshev.chebvander(np.cos(angles), nodes - 1))
    return low + (high - low) * np.cos(angles / 2) ** 2, transform


def _evaluate(
    coefficients: np.ndarray, boxes: list[tuple[float, float]], x: np.ndarray, y: np.ndarray
) -> np.ndarray:
    x_basis, y_basis = (
        chebyshev.chebvander((v - low) * (2 / (high - low or 1)) - 1, count - 1).T
        for v, (low, high), count in zip((x, y), boxes, coefficients.shape[1:], strict=True)
    )
    step = max(_UNTHREADED // coefficients[0].size, 1)
    pieces = (np.s_[:, i : i + step] for i in range(0, len(x), step))
    return np.hstack([np.einsum("ojp,jp->op", coefficients.mT @ x_basis[i], y_basis[i]) for i in pieces])
