"""The covariances that maximise a likelihood or a posterior, by average-information Newton steps."""

from typing import Any, cast

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.loops import map_stacked
from jaxbayes.core.precision import epsilon
from jaxbayes.inference.mixed.charts import Cholesky
from jaxbayes.inference.mixed.iterative import BATCH, Draws, Errors, Iterative
from jaxbayes.inference.mixed.likelihood import Problem, Solution
from jaxbayes.numerics import newton
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.linear import diagonal

_MOST_STEPS = 200
_OTHER_STARTS = (1, 1e-3, 30)  # multiples of the variances
WANTED = Errors(variances=0.003, sds=0.006, log_likelihood=np.inf)
_MOST_DRAWS, _MOST_PRODUCTS, _MOST_NUMBERS = 2048, 5e8, 3e7


def maximise(problem: Problem, chart: Cholesky, *, roughly: bool = False) -> tuple[newton.Minimum, jax.Array]:
    """Where the search stopped, and the Hessian of minus the log density. They have no derivatives."""
    problem = problem._replace(statistics=xp.stop_gradient(problem.statistics))
    variances, effects = (
        _moment_estimates(problem),
        sum(levels * terms for levels, terms in problem.pattern.shapes),
    )
    is_iterative = isinstance(problem.solver, Draws)
    tolerance = 1e-2 if roughly else 2e-3 if is_iterative else 1e-7 if problem.pattern.is_cheap else 1e-4

    def expansion(point: jax.Array) -> newton.Expansion:
        local = _expand(problem, chart, point).scaled(1 / (2 * effects))
        # A sampled value is not the integral of the sampled gradient, so it cannot judge a step.
        return local._replace(value=0 * local.value) if is_iterative else local

    def descend(start: jax.Array) -> tuple[newton.Minimum, jax.Array]:
        box = newton.Box(*(xp.full_like(start, x) for x in (-chart.bound, chart.bound, 1)))
        enough = max(tolerance, epsilon(start) ** 0.42)
        found, hessian = newton.minimise(expansion, start, box, tolerance=enough, most_steps=_MOST_STEPS)
        return found, hessian * effects

    if problem.fit_noise or roughly or not problem.pattern.is_cheap:
        return descend(chart.at_variances(variances))
    # With known and unequal errors, few levels can give the likelihood two maxima.
    results = map_stacked(
        descend, chart.at_variances(variances * np.array(_OTHER_STARTS, variances.dtype)[:, None])
    )
    values = xp.where(xp.isnan(results[0].value), np.inf, results[0].value)
    best = xp.argmin(values + ~results[0].converged * epsilon(values) ** 0.5)
    return jax.tree.map(lambda x: x[best], results)


def needs_more_draws(problem: Problem, solution: Solution, stricter: float = 1) -> bool:
    """Add draws if their error is too large and more can be afforded."""
    if not isinstance(draws := problem.solver, Draws):
        return False
    errors = cast(Iterative, solution.precision.complement).errors
    pattern, have = problem.pattern, len(draws.batches)
    shortfall = stricter * max(error / wanted for error, wanted in zip(errors, WANTED, strict=True))
    most = min(
        _MOST_DRAWS, _MOST_PRODUCTS / len(pattern.entries[0]), _MOST_NUMBERS / (pattern.height + pattern.size)
    )
    if shortfall > 1:
        draws.grow_to(int(min(1.2 * have * shortfall**2 + 1, most / BATCH)))
    return len(draws.batches) > have


def _expand(problem: Problem, chart: Cholesky, point: jax.Array) -> newton.Expansion:
    """Of the deviance. The chart is so cheap, and so smooth, that differences serve for its derivatives."""
    solution, step = Solution(problem, chart.covariances(point)), epsilon(point) ** 0.25
    gradients, moves = solution.gradient(), step * np.eye(chart.size, dtype=point.dtype)

    def linear_part(points: jax.Array) -> jax.Array:
        pairs = zip(gradients, chart.covariances(points), strict=True)
        return sum((gradient * x).sum(axis=(-2, -1)) for gradient, x in pairs) - 2 * chart.log_prior(points)

    local = newton.differences(linear_part, point, step)
    ends = zip(chart.covariances(point + moves), chart.covariances(point - moves), strict=True)
    information = solution.average_information([(ahead - behind) / (2 * step) for ahead, behind in ends])
    value = solution.deviance - 2 * chart.log_prior(point)
    return newton.Expansion(value, local.gradient, (local.hessian + information).astype(point.dtype))


def _moment_estimates(problem: Problem) -> jax.Array:
    """Each term's variance, as if it were the only one."""
    statistics = problem.statistics
    precisions = [diagonal(blocks) for blocks in statistics.blocks]
    explained = [
        ratio(x[..., -1] ** 2, own, 0).sum(axis=0)
        for x, own in zip(statistics.totals, precisions, strict=True)
    ]
    noise: Any = 1
    if problem.fit_noise:
        total, most = statistics.gram[-1, -1], xp.stack([x.sum() for x in explained]).max()
        noise = xp.maximum(total - most, total / 100) / xp.maximum(
            statistics.rows - problem.pattern.height, 1
        )
    parts = [(x / noise - len(own)) / own.sum(axis=0) for x, own in zip(explained, precisions, strict=True)]
    return xp.maximum(xp.concatenate(parts), 0.1)
