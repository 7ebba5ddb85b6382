"""The mixture weights w that maximise Σᵢ cᵢ log Σₖ wₖ Lᵢₖ + a log w₀, over rows i with counts c.

The problem is concave. Each step maximises its quadratic expansion over non-negative weights,
from one pass over blocks of rows. With N = Σc + a, subtracting N Σw stands in for Σw = 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes.core.loops import select
from jaxbayes.core.precision import epsilon
from jaxbayes.numerics.elementary import log
from jaxbayes.numerics.linear import diagonal, matmul
from jaxbayes.numerics.nonnegative import bounded_step, solve_free
from jaxbayes.numerics.tallies import Sample, Tally

_MAX_PASSES = 200
_TABLE_CELLS = 2**22  # up to this many likelihoods are kept between passes
_KEPT = 0.2  # far from the maximum, a step leaves each weight, and so each row's likelihood, this share
_NEAR = 8.0  # a step that gains less log likelihood than this ends near the maximum


class Weights(NamedTuple):
    """Where the search stopped. The derivatives are those of the objective over N."""

    weights: jax.Array
    value: jax.Array
    slope: jax.Array
    curvature: jax.Array
    gap: jax.Array
    """The maximum is at most this far above the objective, by Jensen's inequality."""
    converged: jax.Array
    passes: jax.Array


class _Run(NamedTuple):
    best: Weights
    trial: jax.Array
    free: jax.Array
    length: jax.Array
    gain: jax.Array
    bold: jax.Array
    """Whether the start is trusted to be near the maximum, as it is until a step fails."""


class Problem(NamedTuple):
    """Rows, and a function from a block of them to likelihoods of shape (components, rows).

    A row's likelihoods may be scaled by any factor.
    """

    tally: Tally
    likelihoods: Callable[[Any], jax.Array]
    penalty: jax.Array

    @property
    def size(self) -> jax.Array:
        """N."""
        total = self.tally.counts.sum() + self.penalty
        return jnp.where(total > 0, total, 1)

    def solve(self, start: jax.Array, sample: Sample | None, tolerance: float | None = None) -> Weights:
        """The maximum, by way of a sample's. The result is not differentiable."""
        whole = self._tabulated() if self.tally.counts.size * len(start) <= _TABLE_CELLS else self
        if sample is not None:
            # Sampling the table spares compiling the likelihoods twice.
            part = whole._replace(tally=whole.tally.take(sample))
            rough = (part._tabulated() if whole is self else part)._climb(start, 1e-3, bold=False).weights
            # A row that the sample missed may need any component.
            start = rough + jnp.where(start > 0, self.tally.least / self.size, 0)
        return whole._climb(start, tolerance or max(1e-10, 8 * epsilon(start)), bold=sample is not None)

    def implicit(self, found: Weights) -> jax.Array:
        """The weights, differentiable to any order in the rows and in what the likelihoods close over."""
        free = found.weights > 0

        def stationarity(weights: jax.Array) -> jax.Array:
            return jnp.where(free, -self._expand(jnp.where(free, weights, 0), slice(0))[1], weights)

        def solve(_: Any, y: jax.Array) -> jax.Array:
            return jnp.where(free, solve_free(found.curvature, y, free), y)

        return lax.custom_root(
            stationarity,
            found.weights,
            lambda _, weights: weights,
            lambda linear, y: lax.custom_linear_solve(linear, y, solve, symmetric=True),
        )

    def _tabulated(self) -> "Problem":
        return self._replace(tally=self.tally.tabulate(self.likelihoods), likelihoods=lambda table: table)

    def _expand(self, weights: jax.Array, columns: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The objective over N, its slope, and minus its second derivative among some columns."""

        def terms(rows: Any, counts: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            table = self.likelihoods(rows)
            marginal = jnp.where(counts != 0, matmul(weights, table), 1)
            inverse = 1 / marginal
            shares = table[columns] * (inverse * jnp.sqrt(lax.stop_gradient(counts)))
            slope = matmul(table, counts * inverse) - counts.sum()
            return jnp.sum(counts * log(marginal)), slope, matmul(shares, shares.T)

        value, slope, curvature = self.tally.sum(terms)
        first, index = jnp.where(self.penalty > 0, weights[0], 1), jnp.arange(len(weights))
        pull = jnp.where(index == 0, 1 / first, 0)
        value, slope = value + self.penalty * log(first), slope + self.penalty * (pull - 1)
        curvature += self.penalty * jnp.diag(pull[columns] ** 2)
        whole = (
            jnp.zeros(weights.shape * 2, weights.dtype)
            .at[index[columns, None], index[columns]]
            .set(curvature)
        )
        return value / self.size, slope / self.size, whole / self.size

    def _expand_sparingly(self, weights: jax.Array, slope: jax.Array) -> tuple[jax.Array, ...]:
        """Where few components have weight, the next step needs only them and the most promising others."""
        size = 12 if len(weights) <= 64 else 32
        if len(weights) < 2 * size:
            return self._expand(weights, slice(None))
        columns = lax.top_k(jnp.where(weights > 0, jnp.inf, slope), size)[1]
        return lax.cond(
            jnp.sum(weights > 0) <= size * 2 // 3,
            lambda: self._expand(weights, columns),
            lambda: self._expand(weights, slice(None)),
        )

    def _climb(self, start: jax.Array, tolerance: float, *, bold: bool) -> Weights:
        def advance(run: _Run) -> _Run:
            old = run.best
            value, slope, curvature = self._expand_sparingly(run.trial, old.slope)
            steepest, before = slope.max(), old.slope.max()
            # A slope that leaps shows a row whose likelihood has collapsed, which takes long to mend.
            better = (value >= old.value - 16 * epsilon(value) * (1 + abs(value))) & (
                1 + steepest <= 2 / _KEPT * (1 + before)
            )
            stalled = better & (steepest < 30 * tolerance) & (steepest >= before)
            gap = self.size * jnp.log1p(jnp.maximum(steepest, 0))
            new = Weights(
                run.trial, value, slope, curvature, gap, (steepest < tolerance) | stalled, old.passes
            )
            best = select(better | (old.passes == 0), new, old)._replace(passes=old.passes + 1)

            bold = run.bold & better
            near = bold | (run.gain * self.size < _NEAR * self.tally.least)
            lower = -best.weights * jnp.where(near, 1, 1 - _KEPT)
            offered = (diagonal(best.curvature) > 0) | (best.weights > 0)
            step, free = bounded_step(best.curvature, jnp.where(offered, best.slope, -1), lower, run.free)
            length = jnp.where(better, 1, run.length / 2)
            trial = best.weights + length * step
            return _Run(best, trial / trial.sum(), free, length, jnp.sum(step * best.slope), bold)

        def unfinished(run: _Run) -> jax.Array:
            possible = jnp.isfinite(run.best.value) | (run.best.passes == 0)
            return possible & ~run.best.converged & (run.best.passes < _MAX_PASSES)

        far, square = jnp.array(jnp.inf, start.dtype), jnp.zeros(start.shape * 2, start.dtype)
        unknown = Weights(start, -far, start + far, square, far, jnp.array(False), jnp.zeros((), jnp.int32))
        first = _Run(
            unknown,
            start / start.sum(),
            jnp.zeros(start.shape, bool),
            jnp.ones_like(far),
            far,
            jnp.array(bold),
        )
        return lax.while_loop(unfinished, advance, first).best
