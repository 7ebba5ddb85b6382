"""The weighted cross products of a mixed model, which are all that its likelihood needs of the rows."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.inference.mixed.pattern import Pattern
from jaxbayes.numerics.linear import matmul, solve_positive
from jaxbayes.numerics.sparse import segment_sum

_BLOCK = 2**16


class NormalRows(NamedTuple):
    """A response with its weights, and the working matrices. The rows lie on the last axis."""

    response: jax.Array
    weights: jax.Array
    fixed: Any
    slopes: tuple[Any, ...]


class Statistics(NamedTuple):
    """Sufficient statistics, where F = [X, y - X β₀] and each factor's Z is in its own unit."""

    blocks: list[jax.Array]
    """For each factor, ZᵀWZ of each level."""
    cells: dict[tuple[int, int], jax.Array]
    """The same for each pair of levels of two factors."""
    totals: list[jax.Array]
    """ZᵀWF, of shape (levels, terms, coefficients + 1)."""
    gram: jax.Array
    """FᵀWF."""
    least_squares: jax.Array
    """β₀, the least-squares coefficients. Subtracting their fit first avoids cancellation."""
    units: list[jax.Array]
    rows: jax.Array
    """How many rows have weight."""


def cross_products(pattern: Pattern, rows: NormalRows, units: list[jax.Array]) -> Statistics:
    """The statistics of the rows, with each factor's Z multiplied by its unit."""
    response, weights, fixed, slopes = rows
    own = weighted_products(fixed, weights)
    start = xp.stop_gradient(solve_fixed(own, matmul(fixed, weights * response)[:, None])[0][:, 0])
    residuals = response - matmul(start, fixed)
    edge = matmul(fixed, weights * residuals)
    corner = matmul(weights * residuals, residuals)
    gram = xp.concatenate([xp.concatenate([own, edge[:, None]], axis=1), xp.append(edge, corner)[None]])

    blocks, totals = [], []
    for z, codes, (levels, _), unit in zip(slopes, pattern.design.codes, pattern.shapes, units, strict=True):
        blocks.append(unit**2 * sums(weights, z, z, codes, levels))
        totals.append(unit * sums(weights, z, [*fixed, residuals], codes, levels))
    cells = {
        (j, k): units[j] * units[k] * sums(weights, slopes[j], slopes[k], found.of_row, len(found.first))
        for (j, k), found in pattern.cells.items()
    }
    return Statistics(blocks, cells, totals, gram, start, units, (weights > 0).sum().astype(weights.dtype))


def sums(weights: Any, left: Any, right: Any, index: np.ndarray, count: int) -> jax.Array:
    """For each index, Σ weight · left rightᵀ over its rows."""
    index = index if xp.any_jax([weights]) else index.astype(np.intp, copy=False)
    rows = [
        [segment_sum(weighted * b, index, count) for b in right] for a in left for weighted in [weights * a]
    ]
    return xp.stack([xp.stack(row, axis=-1) for row in rows], axis=1)


def solve_fixed(matrix: jax.Array, right: jax.Array) -> tuple[jax.Array, Any]:
    """`solve_positive`, for a model that may have no fixed term."""
    return solve_positive(matrix, right) if len(matrix) else (right, 0.0)


def weighted_products(matrix: np.ndarray, weights: Any) -> Any:
    """XᵀWX. The host sums it in blocks, which spares a copy of the matrix."""
    step = len(weights) if xp.any_jax([weights]) else _BLOCK
    parts = (slice(start, start + step) for start in range(0, len(weights), step))
    return sum(matmul(matrix[:, rows] * weights[rows], matrix[:, rows].T) for rows in parts)
