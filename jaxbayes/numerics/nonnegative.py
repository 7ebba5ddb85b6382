"""Convex quadratic programs with lower bounds."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve

from jaxbayes.core import xp
from jaxbayes.core.loops import while_loop
from jaxbayes.core.precision import epsilon
from jaxbayes.numerics.linear import matmul, restrict

_FEW = 60  # more coordinates are seldom free, and LAPACK factorises this many without waking threads


class _NonnegativeSearch(NamedTuple):
    point: jax.Array
    free: jax.Array
    done: Any
    steps: Any


def bounded_step(
    hessian: jax.Array, slope: jax.Array, lower: jax.Array, free: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The x ≥ lower that maximises slope·x - x·hessian·x / 2, and which coordinates are off their bounds.

    This is Lawson and Hanson's active-set method, which starts from a guess of those coordinates.
    It frees one at a time, so that they stay independent even if the hessian is singular.
    """
    tiny, index = epsilon(slope), np.arange(len(slope), dtype=np.int32)
    scale = xp.rsqrt(xp.maximum(hessian.diagonal(), tiny))

    def advance(search: _NonnegativeSearch) -> _NonnegativeSearch:
        point, free = search.point, search.free
        step = solve_free(hessian, slope - matmul(hessian, point), free)
        room = xp.where(step < 0, (lower - point) / step, np.inf)
        length = room.min()
        blocked = length < 1
        free = free & ~(blocked & (index == room.argmin()))
        point = xp.where(free, xp.maximum(point + xp.minimum(length, 1) * step, lower), lower)
        pull = xp.where(free, 0, scale * (slope - matmul(hessian, point)))
        wanted = ~blocked & (pull.max() > 4 * tiny)
        # Rounding can fail the factorisation, or send back a coordinate that has just been freed.
        failed = ~xp.isfinite(step).all()
        circling = blocked & (length <= 0) & (search.steps > 0)
        return _NonnegativeSearch(
            xp.where(failed, search.point, point),
            ~failed & (free | (wanted & (index == pull.argmax()))),
            failed | circling | ~(blocked | wanted),
            search.steps + 1,
        )

    free = free & (lower < 0)
    first = _NonnegativeSearch(xp.where(free, 0, lower), free, np.False_, np.int32(0))
    found = while_loop(lambda s: ~s.done & (s.steps < 4 * len(slope) + 8), advance, first)
    return found.point, found.free


def _equilibrated(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The matrix scaled to a unit diagonal, with a ridge that makes it definite, and the scale."""
    scale = xp.rsqrt(xp.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
    ridge = 32 * epsilon(matrix) * np.eye(len(matrix), dtype=matrix.dtype)
    return matrix * scale[None] * scale[:, None] + ridge, scale


def _solve_on_host(matrix: Any, vector: Any, free: Any) -> Any:
    (chosen,), solution = free.nonzero(), np.zeros_like(vector)
    scaled, scale = _equilibrated(matrix.take(chosen, 0).take(chosen, 1))
    try:
        solution[chosen] = scale * np.linalg.solve(scaled, scale * vector[chosen])
    except np.linalg.LinAlgError:
        solution[chosen] = np.nan
    return solution


def _solve_on_device(matrix: jax.Array, vector: jax.Array, free: jax.Array) -> jax.Array:
    def solve(matrix: jax.Array, vector: jax.Array, free: jax.Array) -> jax.Array:
        scaled, scale = _equilibrated(restrict(matrix, free))
        factor = lax.linalg.cholesky(scaled, symmetrize_input=False)
        return scale * cho_solve((factor, True), jnp.where(free, scale * vector, 0))

    def compactly(matrix: jax.Array, vector: jax.Array, free: jax.Array) -> jax.Array:
        chosen = jnp.flatnonzero(free, size=_FEW, fill_value=0)
        solution = solve(matrix[chosen][:, chosen], vector[chosen], jnp.arange(_FEW) < free.sum())
        return jnp.where(free, solution[jnp.cumsum(free) - 1], 0)

    if len(vector) <= _FEW:
        return solve(matrix, vector, free)
    return lax.cond(free.sum() <= _FEW, compactly, solve, matrix, vector, free)


solve_free = xp.either(_solve_on_host, _solve_on_device)
"""Solve a semidefinite system in its free coordinates, with zero in the others."""
