"""Fixed points by Anderson's acceleration: the next point is the mix of the last few steps' results whose
mixed residual is least."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.scipy.sparse.linalg import gmres

from jaxbayes.core import xp
from jaxbayes.core.loops import branch, select, while_loop
from jaxbayes.core.precision import epsilon
from jaxbayes.core.records import is_traced
from jaxbayes.numerics.linear import matmul, restrict

_MEMORY = 6
_SLOWEST = 0.05
_LARGE = 0.25  # the size of a step whose growth means overshooting


class Step[T](NamedTuple):
    """One application of a map."""

    result: T
    residual: jax.Array
    """A vector of some of the changes, in units in which they are comparable."""
    size: jax.Array
    """Of the whole change."""
    is_near: Any
    """Whether the map is about linear over this change."""


class FixedPoint[T](NamedTuple):
    """Where an iteration stopped."""

    point: T
    converged: Any


class _History(NamedTuple):
    point: Any
    results: tuple[Any, ...]
    """The newest comes first."""
    residuals: tuple[Any, ...]
    valid: Any
    """How many of them may be mixed."""
    size: Any
    pace: Any
    """The share of each step that is taken."""
    steps: Any
    best: tuple[Any, Any]
    """The point with the least step, and that step's size."""


def fixed_point[T](
    step: Callable[[T], Step[T]], trust: Callable[[T, T, T], Any], start: T, tolerance: float, most_steps: int
) -> FixedPoint[T]:
    """The first point whose step is within the tolerance, or else the one whose step was least.

    `trust` gets a point, its step's result and the mix, and says what share of the way from the second to the
    third to go. The fixed point is differentiable in what `step` closes over.
    """

    def advance(last: _History) -> _History:
        found = xp.stop_gradient(step(last.point))
        size = xp.where(xp.isfinite(found.size), found.size, np.inf)
        # After a mix that made matters much worse, go back to the last plain step.
        is_worse = (size == np.inf) | ((last.valid > 1) & (size > 4 * last.size))
        valid = xp.where(is_worse | ~found.is_near, 0, xp.minimum(last.valid + 1, _MEMORY))
        # Steps that keep failing to shrink are overshooting.
        is_stuck = (size > last.size) & (size > _LARGE) & (last.steps > _MEMORY)
        pace = xp.clip(last.pace * xp.where(is_stuck, 0.5, 1.3), _SLOWEST, 1).astype(size.dtype)
        result = select(is_worse, last.results[0], _between(last.point, found.result, pace))
        results, residuals = (
            (result, *last.results[:-1]),
            (xp.nan_to_num(found.residual), *last.residuals[:-1]),
        )
        mixed = _mixed(results, residuals, xp.maximum(valid, 1))
        share = xp.stop_gradient(trust(last.point, result, mixed))
        return _History(
            point=_between(result, mixed, share),
            results=results,
            residuals=residuals,
            valid=xp.where(share > 0, valid, xp.minimum(valid, 1)),
            size=size,
            pace=pace,
            steps=xp.where((size == np.inf) & (last.valid < 2), most_steps, last.steps + 1),
            best=select(size < last.best[1], (last.point, size), last.best),
        )

    def going(last: _History) -> Any:
        return (last.size >= tolerance) & (last.steps < most_steps)

    start = xp.stop_gradient(start)
    # Only a traced loop needs to know the residual's shape before its first step.
    like = jax.eval_shape(step, start).residual if is_traced(start) else np.zeros(())
    residuals, far = (np.zeros(like.shape, like.dtype),) * _MEMORY, np.array(np.inf, like.dtype)
    first = _History(start, (start,) * _MEMORY, residuals, 0, far, np.ones_like(far), 0, (start, far))
    point, size = while_loop(going, advance, first).best
    return FixedPoint(_implicit(step, point) if is_traced(point) else point, size < tolerance)


def _between[T](first: T, second: T, share: Any) -> T:
    return branch(
        share == 1, lambda: second, lambda: jax.tree.map(lambda a, b: a + share * (b - a), first, second)
    )


def _mixed(results: tuple[Any, ...], residuals: tuple[Any, ...], valid: Any) -> Any:
    used = _MEMORY if xp.any_jax([valid]) else int(valid)
    stacked, is_used = xp.stack(residuals[:used]), np.arange(used) < valid
    gram = matmul(stacked, stacked.T)
    gram = gram + (epsilon(gram) ** 0.6 * gram + epsilon(gram) ** 2) * np.eye(used, dtype=gram.dtype)
    shares = xp.solve(restrict(gram, is_used), is_used.astype(gram.dtype))
    shares = shares / shares.sum()

    def mix(newest: Any, *older: Any) -> Any:
        """Of differences, so that what has stopped changing keeps every digit."""
        return sum((shares[k] * (x - newest) for k, x in enumerate(older, 1)), start=newest)

    return jax.tree.map(mix, *results[:used])


def _implicit[T](step: Callable[[T], Step[T]], found: T) -> T:
    def change(point: T) -> T:
        return jax.tree.map(lambda new, old: new - old, step(point).result, point)

    def tangent_solve(linear: Callable[[T], T], right: T) -> T:
        enough = epsilon(jax.tree.leaves(right)[0]) ** 0.6

        def solve(product: Callable[[T], T], y: T) -> T:
            return gmres(product, y, tol=enough, restart=40, maxiter=5, solve_method="incremental")[0]

        return lax.custom_linear_solve(linear, right, solve, solve)

    return lax.custom_root(change, found, lambda _, point: point, tangent_solve)
