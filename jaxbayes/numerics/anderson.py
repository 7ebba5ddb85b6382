"""Fixed points by Anderson's acceleration: the next point is the mix of the last few steps' results whose
mixed residual is least."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.scipy.sparse.linalg import gmres

from jaxbayes.core import xp
from jaxbayes.core.loops import select, while_loop
from jaxbayes.core.precision import epsilon
from jaxbayes.core.records import is_traced
from jaxbayes.numerics.linear import matmul, restrict

_MEMORY = 6
_NEAR = 0.7  # the size of a step below which the map is about linear


class Step[T](NamedTuple):
    """One application of a map."""

    result: T
    residual: jax.Array
    """A vector of some of the changes, in units in which they are comparable."""
    size: jax.Array
    """Of the whole change."""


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
    steps: Any


def fixed_point[T](
    step: Callable[[T], Step[T]], start: T, tolerance: float, most_steps: int
) -> FixedPoint[T]:
    """The first point whose step is within the tolerance, and so the last that `step` was given.

    It is differentiable in what `step` closes over.
    """

    def advance(last: _History) -> _History:
        found = xp.stop_gradient(step(last.point))
        is_lost = ~xp.isfinite(found.size)
        # After a mix that made matters much worse, go back to the last plain step.
        is_worse = is_lost | ((last.valid > 1) & (found.size > 4 * last.size))
        valid = xp.where(is_worse, 0, xp.where(found.size < _NEAR, xp.minimum(last.valid + 1, _MEMORY), 0))
        residuals = xp.nan_to_num(found.residual), *last.residuals[:-1]
        results = select(is_worse, last.results[0], found.result), *last.results[:-1]
        point = select(found.size < tolerance, last.point, _mixed(results, residuals, xp.maximum(valid, 1)))
        steps = xp.where(is_lost & (last.valid < 2), most_steps, last.steps + 1)
        return _History(point, results, residuals, valid, xp.where(is_lost, np.inf, found.size), steps)

    def going(last: _History) -> Any:
        return (last.size >= tolerance) & (last.steps < most_steps)

    start = xp.stop_gradient(start)
    # Only a traced loop needs to know the residual's shape before its first step.
    like = jax.eval_shape(step, start).residual if is_traced(start) else np.zeros(())
    residuals, far = (np.zeros(like.shape, like.dtype),) * _MEMORY, np.array(np.inf, like.dtype)
    end = while_loop(going, advance, _History(start, (start,) * _MEMORY, residuals, 0, far, 0))
    return FixedPoint(_implicit(step, end.point) if is_traced(end) else end.point, end.size < tolerance)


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
