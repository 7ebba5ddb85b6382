"""The mixture weights w that maximise Σᵢ cᵢ log fᵢ + Σₖ aₖ log wₖ, for counts cᵢ and fᵢ = Σₖ wₖ Lᵢₖ.

The problem is concave. Each step maximises its quadratic expansion over non-negative weights, from one
pass over the rows. With N = Σc + Σa, subtracting N Σw stands in for Σw = 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.core import xp
from jaxbayes.core.loops import cond, select, while_loop
from jaxbayes.core.precision import epsilon
from jaxbayes.numerics.nonnegative import bounded_step, solve_free

_MAX_PASSES = 200
_KEPT = 0.2  # far from the maximum, a step leaves each weight, and so each row's likelihood, this share
_NEAR = 8.0  # a step that gains less log likelihood than this ends near the maximum

Sums = tuple[jax.Array, jax.Array, jax.Array]


class Weights(NamedTuple):
    """Where the search stopped. The value and its derivatives are those of the objective over N."""

    weights: jax.Array
    value: jax.Array
    slope: jax.Array
    curvature: jax.Array
    """Minus the Hessian. It may be zero for components without weight."""
    gap: jax.Array
    """The maximum is at most this far above the objective, by Jensen's inequality."""
    converged: Any


class _SimplexSearch(NamedTuple):
    best: Weights
    passes: Any
    trial: jax.Array
    free: Any
    length: jax.Array
    gain: jax.Array
    trusted: Any
    """Whether the start is taken to be near the maximum, as it is until a step fails."""


class Problem(NamedTuple):
    """The objective, which sees the rows only through these sums."""

    sums: Callable[[jax.Array, Any], Sums]
    """At some weights: Σ c log f, Σ c (Lₖ / f - 1), and Σ c Lⱼ Lₖ / f² for some components (None for all)."""
    total_count: jax.Array
    """Σc."""
    least_count: jax.Array
    """The smallest that is not zero."""
    penalty: jax.Array
    """aₖ, for each component."""

    @property
    def size(self) -> jax.Array:
        """N."""
        return xp.where((size := self.total_count + self.penalty.sum()) > 0, size, 1)

    def solve(self, start: jax.Array, tolerance: float, *, trusted: bool) -> Weights:
        """The maximum, to this gap over N. A `trusted` start is near it. The result is not differentiable."""
        size, rounding = self.size, 16 * epsilon(start)

        def advance(search: _SimplexSearch) -> _SimplexSearch:
            old = search.best
            value, slope, curvature = self._expand_sparingly(search.trial, old.slope)
            steepest, before = slope.max(), old.slope.max()
            # A jump in the slope means that some row's likelihood collapsed, which takes many steps to undo.
            better = (value >= old.value - rounding * (1 + abs(value))) & (
                1 + steepest <= 2 / _KEPT * (1 + before)
            )
            stalled = better & (steepest < 30 * tolerance) & (steepest >= before)
            gap = size * xp.log1p(xp.maximum(steepest, 0))
            new = Weights(search.trial, value, slope, curvature, gap, (steepest < tolerance) | stalled)
            best = select(better | (search.passes == 0), new, old)

            trusted = search.trusted & better
            near = trusted | (search.gain * size < _NEAR * self.least_count)
            lower = -xp.where(near & (self.penalty == 0), best.weights, (1 - _KEPT) * best.weights)
            offered = (best.curvature.diagonal() > 0) | (best.weights > 0)
            step, free = bounded_step(
                self._primal_dual(best), xp.where(offered, best.slope, -1), lower, search.free
            )
            length = xp.where(better, 1, search.length / 2)
            trial = best.weights + length * step
            gain = (step * best.slope).sum()
            return _SimplexSearch(best, search.passes + 1, trial / trial.sum(), free, length, gain, trusted)

        def unfinished(search: _SimplexSearch) -> jax.Array:
            possible = xp.isfinite(search.best.value) | (search.passes == 0)
            return possible & ~search.best.converged & (search.passes < _MAX_PASSES)

        far = xp.full_like(size, np.inf)
        unknown = Weights(start, -far, start + far, xp.diag(0 * start), far, np.False_)
        first = _SimplexSearch(
            unknown,
            np.int32(0),
            start / start.sum(),
            self.penalty > 0,
            xp.ones_like(far),
            far,
            np.bool_(trusted),
        )
        return while_loop(unfinished, advance, first).best

    def implicit(self, found: Weights) -> jax.Array:
        """The weights, differentiable to any order in the penalty and in what `sums` closes over."""
        free = found.weights > 0

        def stationarity(weights: jax.Array) -> jax.Array:
            return jnp.where(free, -self._expand(jnp.where(free, weights, 0), 0, weights)[1], weights)

        def solve(_: Any, y: jax.Array) -> jax.Array:
            return jnp.where(free, solve_free(found.curvature, y, free), y)

        return lax.custom_root(
            stationarity,
            found.weights,
            lambda _, weights: weights,
            lambda linear, y: lax.custom_linear_solve(linear, y, solve, symmetric=True),
        )

    def _expand(self, weights: jax.Array, count: int, priority: jax.Array) -> Sums:
        """The objective over N, its slope, and its curvature among this many components of most priority."""
        order = xp.argsort(-xp.stop_gradient(priority), stable=True)
        value, slope, curvature = self.sums(weights, order[:count] if count < len(weights) else None)
        if count < len(weights):
            ranks = xp.argsort(order)
            curvature = xp.pad(curvature, (0, len(weights) - count))[ranks][:, ranks]
        held = xp.where(self.penalty > 0, weights, 1)
        pull = self.penalty / held
        return (
            (value + (self.penalty * xp.log(held)).sum()) / self.size,
            (slope + pull - self.penalty.sum()) / self.size,
            (curvature + xp.diag(pull / held)) / self.size,
        )

    def _primal_dual(self, at: Weights) -> jax.Array:
        """The curvature, with a / w² replaced by z / w, where z is the pull of the rows against w.

        They agree at the maximum. Far from it, plain Newton steps would no more than double a small weight.
        """
        held = xp.where(self.penalty > 0, at.weights, 1)
        change = xp.maximum(-at.slope, -(1 - _KEPT) * self.penalty / held / self.size) / held
        return at.curvature + xp.diag(xp.where(self.penalty > 0, change, 0))

    def _expand_sparingly(self, weights: jax.Array, slope: jax.Array) -> Sums:
        """Where few components have weight, the next step needs only them and the most promising others."""
        few, priority = 12 if len(weights) <= 64 else 32, xp.where(weights > 0, np.inf, slope)
        if len(weights) < 2 * few:
            return self._expand(weights, len(weights), priority)
        return cond(
            (weights > 0).sum() <= few * 2 // 3,
            lambda: self._expand(weights, few, priority),
            lambda: self._expand(weights, len(weights), priority),
        )
