"""Gauss's rule for a posterior on a grid: the fewest nodes that many rows' posteriors need."""

import numpy as np

from jaxbayes.inference.bayes.grid import Grid

_COUNTS = (2, 4, 8, 16)
_STENCIL = 10


def gauss_rule(values: np.ndarray, weights: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes and weights that share a discrete distribution's first 2 count - 1 moments (Lanczos)."""
    mean = weights @ values
    basis = [np.sqrt(weights)]
    for _ in range(count - 1):
        vector = (values - mean) * basis[-1]
        for _ in range(2):
            vector -= np.array(basis).T @ (np.array(basis) @ vector)
        basis.append(vector / max(np.linalg.norm(vector), 1e-300))
    nodes, vectors = np.linalg.eigh((np.array(basis) * (values - mean)) @ np.array(basis).T)
    return mean + nodes, vectors[0] ** 2


def thin(grid: Grid, log_odds: np.ndarray) -> Grid:
    """The grid on fewer nodes in t, unless it needs them all.

    A row's Z has log odds t + something. `log_odds` holds the least, a typical and the largest such term.
    """
    t, masses = np.asarray(grid.t, float), np.exp(grid.log_weights.astype(float)).sum(axis=1)
    masses /= masses.sum()
    centre, rows = masses @ t, np.linspace(log_odds[0], log_odds[2], 7)[:, None]

    def moments(t: np.ndarray) -> np.ndarray:
        return np.vstack([1 / (1 + np.exp(-t - rows)), 1 / (1 + np.exp(t + rows)), np.exp(t - centre)])

    def tail(t: np.ndarray) -> np.ndarray:
        return np.exp(-2 * np.exp(centre - t))

    # Like the spread where that is small, and like its log where it is large.
    variable = np.arcsinh(np.exp((t + log_odds[1]) / 2))
    for count in _COUNTS:
        nodes, weights = gauss_rule(variable, masses, count)
        nodes = 2 * np.log(np.sinh(nodes)) - log_odds[1]
        mismatch = abs(moments(nodes) @ weights / (moments(t) @ masses) - 1).max()
        smooth = abs(tail(nodes) @ weights - tail(t) @ masses) < 1e-7
        if mismatch < 1e-6 and (count == _COUNTS[-1] or (smooth and mismatch < 1e-8)):
            break
    else:
        return grid

    stencil = _interpolation(t, nodes)
    shares = np.maximum(grid.log_weights - np.log(masses + 1e-300)[:, None], -700)
    inner, covariances, shares = (np.tensordot(stencil, x, 1) for x in (grid.inner, grid.covariances, shares))
    shares += np.log(weights / np.exp(shares).sum(axis=1))[:, None]
    fields = (np.asarray(x, grid.t.dtype) for x in (nodes, inner, covariances, shares, *grid[4:]))
    return Grid._make(fields) if np.isfinite(shares).all() else grid


def _interpolation(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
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
