"""The covariances that maximise a likelihood or a posterior, by average-information Newton steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.loops import map_stacked, while_loop
from jaxbayes.core.precision import epsilon
from jaxbayes.inference.mixed.charts import Cholesky
from jaxbayes.inference.mixed.drift import solve
from jaxbayes.inference.mixed.elimination import Effects
from jaxbayes.inference.mixed.iterative import BATCH, Errors
from jaxbayes.inference.mixed.likelihood import Solution
from jaxbayes.inference.mixed.problem import Problem
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics import newton
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.linear import diagonal, solve_positive

_MOST_STEPS, _STEPS_PER_TURN, _QUICK_TURNS = 200, 10, 5
_STARTS = (1, 1e-3, 30)  # multiples of the variances
_LEAST_CURVATURE = 0.01
_NEGLIGIBLE = 1e-3  # an sd, over the error of an average level's own estimate
_WANTED = Errors(variances=0.003, sds=0.006, log_likelihood=np.inf)
_MOST_DRAWS, _MOST_PRODUCTS, _MOST_NUMBERS = 2048, 5e8, 3e7


class Search(NamedTuple):
    """Where a search stopped."""

    axes: Effects
    """The axes of the chart that the point is in."""
    found: newton.Minimum
    hessian: jax.Array
    """The Hessian of minus the log density."""


def maximise(problem: Problem, chart: Cholesky, *, roughly: bool = False) -> Search:
    """Find the maximum, which has no derivatives. Correlated terms get new principal axes every few steps."""
    problem = problem.constant()
    variances, pattern = moment_estimates(problem), problem.pattern
    is_iterative = pattern.method == "iterative"
    tolerance = 1e-2 if roughly else 2e-3 if is_iterative else 1e-5 if pattern.is_cheap else 1e-4
    effects, has_correlations = pattern.effect_count, chart.has_covariances

    def steps(axes: Effects, start: jax.Array, expand: Callable[..., newton.Expansion] = _expand) -> Search:
        def expansion(point: jax.Array) -> newton.Expansion:
            local = expand(problem, chart.along(axes), point).scaled(1 / (2 * effects))
            # A sampled value is not the integral of the sampled gradient, so it cannot judge a step.
            return local._replace(value=0 * local.value) if is_iterative else local

        box = newton.Box(*(xp.full_like(start, x) for x in (-chart.bound, chart.bound, 1)))
        enough = max(tolerance, epsilon(start) ** 0.42)
        most = _STEPS_PER_TURN if has_correlations else _MOST_STEPS
        found, hessian = newton.minimise(expansion, start, box, tolerance=enough, most_steps=most)
        return Search(axes, found, hessian * effects)

    def descend(start: jax.Array) -> Search:
        axes = [x.astype(start.dtype) for x in chart.axes]
        if not has_correlations:
            return steps(axes, start)

        def turn(state: tuple[Any, Search]) -> tuple[Any, Search]:
            turns, last = state
            is_slow = not (is_iterative or xp.any_jax([start, turns])) and turns >= _QUICK_TURNS
            expand = _expand_exactly if is_slow else _expand
            return turns + 1, steps(*chart.along(last.axes).principal(last.found.point), expand)

        def going(state: tuple[Any, Search]) -> Any:
            return ((state[0] < 2) | ~state[1].found.converged) & (state[0] < _MOST_STEPS // _STEPS_PER_TURN)

        return while_loop(going, turn, (0, Search(axes, newton.Minimum.unknown(start), cov.outer(start))))[1]

    if problem.fit_noise or roughly or not pattern.is_cheap:
        return descend(chart.at_variances(variances))
    # With known and unequal errors, few levels can give the likelihood two maxima.
    starts = chart.at_variances(variances * np.array(_STARTS, variances.dtype)[:, None])
    results = map_stacked(descend, starts)
    values = xp.where(xp.isnan(results.found.value), np.inf, results.found.value)
    best = xp.argmin(values + ~results.found.converged * epsilon(values) ** 0.5)
    return jax.tree.map(lambda x: x[best], results)


def on_boundary(
    problem: Problem, chart: Cholesky, point: jax.Array, negligible: float = _NEGLIGIBLE
) -> tuple[jax.Array, jax.Array]:
    """A maximum with exact zeros where it is on the boundary, and whether it is."""
    precisions = xp.concatenate([*problem.precisions, xp.ones_like(point, shape=chart.drifts)])
    scales = xp.sqrt(xp.where(chart.terms >= 0, precisions[chart.terms], 100 * precisions.max()))
    is_zero = abs(point) * scales < negligible
    return xp.where(is_zero, 0, point), xp.any(is_zero & ((chart.terms >= 0) | chart.is_correlation))


def needs_more_draws(problem: Problem, solution: Solution, stricter: float = 1) -> bool:
    """Add draws to the problem if their error is too large and the budget allows, and say whether it did."""
    if (errors := solution.sampling_error) is None:
        return False
    pattern, have = problem.pattern, problem.batches
    shortfall = stricter * max(error / wanted for error, wanted in zip(errors, _WANTED, strict=True))
    entries, effects = len(pattern.entries[0]), pattern.height + pattern.size
    most = min(_MOST_DRAWS, _MOST_PRODUCTS / entries, _MOST_NUMBERS / effects)
    if shortfall > 1:
        problem.batches = max(int(min(1.2 * have * shortfall**2 + 1, most / BATCH)), have)
    return problem.batches > have


def _expand(problem: Problem, chart: Cholesky, point: jax.Array) -> newton.Expansion:
    solution = solve(problem, chart.covariances(point))
    return in_chart(solution, solution.gradient(), chart, point)


def in_chart(solution: Solution, gradients: Effects, chart: Cholesky, point: jax.Array) -> newton.Expansion:
    """The deviance's expansion in the chart's coordinates. The chart is differentiated numerically."""
    step = epsilon(point) ** 0.25
    moves = step * np.eye(chart.size, dtype=point.dtype)

    def linear_part(points: jax.Array) -> jax.Array:
        pairs = zip(gradients, chart.covariances(points), strict=True)
        return sum((gradient * x).sum(axis=(-2, -1)) for gradient, x in pairs) - 2 * chart.log_prior(points)

    local = newton.differences(linear_part, point, step)
    ends = zip(chart.covariances(point + moves), chart.covariances(point - moves), strict=True)
    information = solution.average_information([(ahead - behind) / (2 * step) for ahead, behind in ends])
    value = solution.deviance - 2 * chart.log_prior(point)
    # The chart's own curvature is negative only far from a maximum, where it would mislead the step.
    curvature = xp.maximum(local.hessian, 0) * cov.identity_like(local.hessian)
    if chart.has_covariances:
        values, vectors = cov.eigh(local.hessian)
        curvature = cov.product(vectors * xp.maximum(values, 0), vectors.T)
    # A drift without variance says nothing about its correlation.
    curvature = curvature + np.diag(chart.is_correlation * _LEAST_CURVATURE)
    return newton.Expansion(value, local.gradient, (curvature + information).astype(point.dtype))


def _expand_exactly(problem: Problem, chart: Cholesky, point: jax.Array) -> newton.Expansion:
    """With the exact Hessian, for where the effects' mean is not 0 and the average information too large."""
    local, step = _expand(problem, chart, point), epsilon(point) ** 0.33
    ahead = [
        _expand(problem, chart, point + step * move).gradient for move in cov.identity_like(local.hessian)
    ]
    hessian = (xp.stack(ahead) - local.gradient) / step
    return local._replace(hessian=(hessian + hessian.T) / 2)


def moment_estimates(problem: Problem) -> jax.Array:
    """A start for the search: each term's variance, as if it were the only random one."""
    statistics = problem.statistics
    precisions = [diagonal(blocks) for blocks in statistics.blocks]
    explained = [
        ratio(x[..., -1] ** 2, own, 0).sum(axis=0)
        for x, own in zip(statistics.totals, precisions, strict=True)
    ]
    noise: Any = 1
    if problem.fit_noise and not explained:
        noise = statistics.gram[-1, -1] / statistics.rows
    elif problem.fit_noise:
        # What a factor explains is also explained by one that is nested in it.
        total, outer = statistics.gram[-1, -1], {k for _, k in problem.pattern.nestings}
        apart = [k for k in range(len(explained)) if k not in outer]
        fitted = [_fitted_squares(statistics.blocks[k], statistics.totals[k][..., -1:]) for k in apart]
        df = xp.maximum(statistics.rows - sum(precisions[k].size for k in apart), statistics.rows / 10)
        noise = xp.maximum(total - sum(fitted), abs(total - fitted[0]) / 10) / df
    parts = [(x / noise - len(own)) / own.sum(axis=0) for x, own in zip(explained, precisions, strict=True)]
    if problem.pattern.histories:
        parts.append(xp.full_like(statistics.rows, 0.5, shape=1))
    return xp.maximum(xp.concatenate(parts), 0.1)


def _fitted_squares(blocks: jax.Array, totals: jax.Array) -> jax.Array:
    """The sum of squares that least squares explains within the levels, which may have too few rows."""
    ridge = epsilon(blocks) ** 0.5 * (diagonal(blocks) + 1e-9)
    return xp.sum(totals * solve_positive(blocks + cov.diagonal_matrix(ridge), totals)[0])
