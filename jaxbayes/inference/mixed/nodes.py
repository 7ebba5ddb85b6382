"""The posterior of the covariances and the residual variance, by importance sampling on a fixed lattice.

The proposal is Student's t₄ along each axis of the posterior's curvature at its mode. The coefficients
have a flat prior, and the log of the residual variance too.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.loops import map_stacked
from jaxbayes.inference.mixed.charts import Cholesky
from jaxbayes.inference.mixed.drift import DriftSolution, solve
from jaxbayes.inference.mixed.elimination import Effects
from jaxbayes.inference.mixed.likelihood import Fitted, Solution
from jaxbayes.inference.mixed.problem import Problem
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.linear import matmul, matvec

_LEAST_CURVATURE = 0.3
_FEW_LEVELS = 300


class Moments(NamedTuple):
    """The normal posterior at one value of the variances, in the design's working coordinates.

    A drift follows the factors, with a level for each cell. It has no `crosses`, and its correlation
    ends `priors`.
    """

    coefficients: jax.Array
    coefficient_covariance: jax.Array
    means: Effects
    variances: Effects
    """Each level's covariance matrix, with the error of the coefficients."""
    crosses: Effects
    """Each level's covariances with the coefficients."""
    priors: Effects
    """Each factor's covariance matrix."""
    noise: jax.Array
    coordinates: jax.Array
    """The response's."""

    @classmethod
    def of(
        cls, solution: Solution, noise: jax.Array, coordinates: Any = None, shift: Fitted | None = None
    ) -> Moments:
        """For this residual variance. A shift is taken from the means."""
        error, means, variances, crosses, priors = noise * solution.coefficient_covariance, [], [], [], []
        for k, root in enumerate(solution.scaled_roots):
            loadings = cov.product(root, solution.loadings[k])
            means.append(cov.product(root, solution.effects[k] - (shift.effects[k] if shift else 0))[..., 0])
            crosses.append(cross := -matmul(loadings, error))
            variances.append(
                noise * cov.sandwich(root, solution.variances[k]) - matvec(loadings[:, None], cross)
            )
        priors = [
            noise * unit**2 * x for unit, x in zip(solution.problem.units, solution.covariances, strict=False)
        ]
        if isinstance(solution, DriftSolution):
            (mean, variance), order = solution.drift_moments(), solution.histories.in_order
            means.append((mean - (shift.drift[0] if shift else 0))[order, None])
            variances.append(noise * variance[order, None, None])
            priors.append(solution.covariances[-1])
        coordinates = solution.shift[:0] if coordinates is None else coordinates
        return cls(solution.coefficients, error, means, variances, crosses, priors, noise, coordinates)

    def averaged(self, weights: jax.Array) -> Moments:
        """Those of a mixture, for nodes on a first axis."""

        def average(values: jax.Array) -> jax.Array:
            return matmul(weights, values.reshape(len(weights), values[0].size)).reshape(values.shape[1:])

        mean = jax.tree.map(average, self)
        shifts = self.coefficients - mean.coefficients
        moves = [nodes - x for nodes, x in zip(self.means, mean.means, strict=True)]
        return mean._replace(
            coefficient_covariance=mean.coefficient_covariance + average(cov.outer(shifts)),
            variances=[x + average(cov.outer(move)) for x, move in zip(mean.variances, moves, strict=True)],
            crosses=[
                x + xp.einsum("n,nlq,np->lqp", weights, move, shifts)
                for x, move in zip(mean.crosses, moves, strict=False)
            ],
        )


def integrate_normal(
    problem: Problem, chart: Cholesky, mode: jax.Array, hessian: jax.Array
) -> tuple[jax.Array, Moments]:
    """The nodes' weights and moments, for normal rows."""
    axes = proposal_axes(hessian)

    def at(score: jax.Array) -> tuple[jax.Array, Moments]:
        point = xp.clip(mode + matvec(axes, score[: chart.size]), -chart.bound, chart.bound)
        solution = solve(problem, chart.covariances(point))
        # Of the log of the noise.
        shift = problem.fit_noise * xp.sqrt(2 / xp.stop_gradient(problem.df)) * score[-1]
        deviance = solution.deviance + problem.df * (shift + xp.expm1(-shift))
        return chart.log_prior(point) - deviance / 2, Moments.of(solution, solution.noise * xp.exp(shift))

    count = min(64 * (chart.size + 1), 512) if problem.pattern.is_cheap else few(problem, chart.size)
    return integrate(at, count, chart.size + problem.fit_noise, mode)


def integrate(
    at: Callable[[jax.Array], tuple[jax.Array, Moments]], count: int, size: int, like: Any
) -> tuple[jax.Array, Moments]:
    """`at` gives the log density and the moments at a vector of scores. `like` has arrays of their kind."""
    scores = _student_scores(count, size).astype(jax.tree.leaves(like)[0].dtype)
    logs, moments = map_stacked(at, scores, like)
    logs = logs + 2.5 * np.log1p(scores**2 / 4).sum(axis=1)
    is_lost = ~xp.isfinite(logs)  # rounding can spoil a node far out in a tail
    weights = xp.exp((logs := xp.where(is_lost, -np.inf, logs)) - logs.max())
    return weights / weights.sum(), jax.tree.map(xp.nan_to_num, moments)


def proposal_axes(hessian: jax.Array) -> jax.Array:
    """The symmetric root of the posterior's covariance, by Laplace's approximation."""
    values, vectors = cov.eigh(hessian)
    return matmul(vectors * xp.rsqrt(xp.maximum(abs(values), _LEAST_CURVATURE)), vectors.T)


def few(problem: Problem, size: int) -> int:
    """How many nodes a large design gets. Only a factor of few levels makes posteriors far from normal."""
    levels = min(factor.shape[0] for factor in problem.pattern.design.layout.random)
    return (8 if levels < _FEW_LEVELS else 4) * max(size, 2)


@functools.cache
def _student_scores(count: int, size: int) -> Any:
    """t₄ quantiles at the points of a rank-1 lattice, whose generator is chosen one axis at a time."""
    steps = np.array([x for x in range(1, count) if math.gcd(x, count) == 1])
    points = np.outer(steps, np.arange(count)) % count / count
    terms, merits, chosen = 1 + 2 * (points**2 - points + 1 / 6), np.ones(count), []
    for _ in range(size):
        chosen.append(best := np.argmin(np.round(terms @ merits, 9)))
        merits = merits * terms[best]
    # Each axis starts elsewhere, or one point would lie in the far corner of them all.
    offsets = np.floor(count * (np.arange(size) * (5**0.5 - 1) / 2 % 1))
    shares = (points[chosen].T + (offsets + 0.5) / count) % 1
    root = np.sqrt(4 * shares * (1 - shares))
    return np.sign(shares - 0.5) * 2 * np.sqrt(np.cos(np.arccos(root) / 3) / root - 1)
