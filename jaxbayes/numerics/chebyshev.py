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
    pending, found = [_Box(x, y, np.arange(len(x)), nodes)], []
    while pending:  # each round calls the function once, as many small calls are slow
        points = np.hstack([box.points for box in pending])
        ends = np.cumsum([box.points.shape[1] for box in pending])
        boxes, pending = zip(pending, np.split(function(*points), ends[:-1], axis=1), strict=True), []
        for box, values in boxes:
            if isinstance(outcome := box.resolve(values, tolerance), list):
                pending += outcome
            else:
                found.append((box.places, outcome))
    if len(found) == 1:
        return found[0][1]
    results = np.empty((len(found[0][1]), len(x)))
    for places, values in found:
        results[:, places] = values
    return results


class _Box:
    """Some points, with their places among all. `points` are where the function is needed for them."""

    def __init__(self, x: np.ndarray, y: np.ndarray, places: np.ndarray, nodes: int) -> None:
        self.x, self.y, self.places, self.nodes = x, y, places, nodes
        self.ranges = [(v.min(), v.max()) for v in (x, y)]
        (x_nodes, self.x_transform), (y_nodes, self.y_transform) = (
            _rule(*ends, nodes) for ends in self.ranges
        )
        grid = np.repeat(x_nodes, len(y_nodes)), np.tile(y_nodes, len(x_nodes))
        self.is_direct = len(x) <= _POINTS_PER_NODE * len(grid[0])
        self.points = np.stack((x, y) if self.is_direct else grid)

    def resolve(self, values: np.ndarray, tolerance: float) -> np.ndarray | list[_Box]:
        """From the function at the `points`, its values in the box, or else two halves of the box."""
        if self.is_direct:
            return values
        coefficients = (
            self.x_transform @ values.reshape(len(values), len(self.x_transform), -1) @ self.y_transform.T
        )
        scales = tolerance * (1 + abs(values).min(axis=1))
        sizes = np.nan_to_num(abs(coefficients) / scales[:, None, None], nan=np.inf)
        sizes_by_degree = sizes.max(axis=(0, 2)), sizes.max(axis=(0, 1))
        errors = [s[-4:].max() if len(s) > 1 else 0 for s in sizes_by_degree]
        if max(errors) > 1:
            return self._halves(int(errors[1] > errors[0]))
        x_count, y_count = (np.flatnonzero(s > 1).max(initial=0) + 1 for s in sizes_by_degree)
        series = functools.partial(_evaluate, coefficients[:, :x_count, :y_count], self.ranges)
        blocks = (np.s_[i : i + _BLOCK] for i in range(0, len(self.x), _BLOCK))
        return np.hstack([series(self.x[block], self.y[block]) for block in blocks])

    def _halves(self, axis: int) -> list[_Box]:
        low, high = self.ranges[axis]
        is_lower = (self.x, self.y)[axis] <= min((low + high) / 2, np.nextafter(high, low))
        halves = np.flatnonzero(is_lower), np.flatnonzero(~is_lower)
        return [_Box(self.x[i], self.y[i], self.places[i], self.nodes) for i in halves]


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
