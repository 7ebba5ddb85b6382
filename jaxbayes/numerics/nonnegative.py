"""Convex quadratic programs with lower bounds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve

from jaxbayes.core.precision import epsilon
from jaxbayes.numerics.linear import diagonal, matvec, restrict

_FEW = 60  # seldom are more free, and LAPACK factorises this many without waking threads


class _Search(NamedTuple):
    point: jax.Array
    free: jax.Array
    done: jax.Array
    steps: jax.Array


def solve_free(matrix: jax.Array, vector: jax.Array, free: jax.Array) -> jax.Array:
    """Solve a semidefinite system in its free coordinates, with zero in the others."""
    if len(vector) <= _FEW:
        return _solve(matrix, vector, free)

    def compactly() -> jax.Array:
        chosen = jnp.flatnonzero(free, size=_FEW, fill_value=0)
        solution = _solve(matrix[chosen][:, chosen], vector[chosen], jnp.arange(_FEW) < free.sum())
        return jnp.where(free, solution[jnp.cumsum(free) - 1], 0)

    return lax.cond(free.sum() <= _FEW, compactly, lambda: _solve(matrix, vector, free))


def _solve(matrix: jax.Array, vector: jax.Array, free: jax.Array) -> jax.Array:
    scale = lax.rsqrt(jnp.where(free & (diagonal(matrix) > 0), diagonal(matrix), 1))
    ridge = 32 * epsilon(matrix) * jnp.eye(len(vector), dtype=matrix.dtype)
    factor = lax.linalg.cholesky(
        restrict(matrix * scale * scale[:, None], free) + ridge, symmetrize_input=False
    )
    return scale * cho_solve((factor, True), jnp.where(free, scale * vector, 0))


def bounded_step(
    hessian: jax.Array, slope: jax.Array, lower: jax.Array, free: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The x ≥ lower that maximises slope·x - x·hessian·x / 2, and which coordinates are off their bounds.

    This is Lawson and Hanson's active-set method, which starts from a guess of those coordinates.
    It frees one at a time, so that they stay independent even if the hessian is singular.
    """
    scale = lax.rsqrt(jnp.maximum(diagonal(hessian), epsilon(slope)))
    index = jnp.arange(len(slope))

    def advance(search: _Search) -> _Search:
        point, free = search.point, search.free
        step = solve_free(hessian, slope - matvec(hessian, point), free)
        room = jnp.where(free & (step < 0), (lower - point) / step, jnp.inf)
        blocked = room.min() < 1
        free &= ~(blocked & (index == room.argmin()))
        point = jnp.where(free, jnp.maximum(point + jnp.minimum(room.min(), 1) * step, lower), lower)
        pull = jnp.where(free, 0, scale * (slope - matvec(hessian, point)))
        wanted = ~blocked & (pull.max() > 4 * epsilon(slope))
        # Rounding can fail the factorisation, or send back a coordinate that has just been freed.
        failed = ~jnp.isfinite(step).all()
        circling = blocked & (room.min() <= 0) & (search.steps > 0)
        return _Search(
            jnp.where(failed, search.point, point),
            ~failed & (free | (wanted & (index == pull.argmax()))),
            failed | circling | ~(blocked | wanted),
            search.steps + 1,
        )

    free &= lower < 0
    first = _Search(jnp.where(free, 0, lower), free, jnp.array(False), jnp.zeros((), jnp.int32))
    found = lax.while_loop(lambda s: ~s.done & (s.steps < 4 * len(slope) + 8), advance, first)
    return found.point, found.free
