"""The posterior of the covariances and the residual variance, by importance sampling on a fixed lattice.

The proposal is Student's t₄ along each axis of the posterior's curvature at its mode. The coefficients
have a flat prior, and the log of the residual variance too.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.loops import map_stacked
from jaxbayes.inference.mixed.charts import Cholesky
from jaxbayes.inference.mixed.elimination import Effects
from jaxbayes.inference.mixed.likelihood import Problem, Solution
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.linear import matmul, matvec

_LEAST_CURVATURE = 0.3
_FEW_LEVELS = 300


class Moments(NamedTuple):
    """The normal posterior at one value of the variances, in the design's working coordinates."""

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

    @classmethod
    def of(cls, solution: Solution, noise: jax.Array) -> Moments:
        """For this residual variance."""
        statistics, error = solution.problem.statistics, noise * solution.coefficient_covariance
        means, variances, crosses = [], [], []
        for k, unit in enumerate(statistics.units):
            root = unit * solution.roots[k]
            loadings = cov.product(root, solution.loadings[k])
            means.append(cov.product(root, solution.effects[k])[..., 0])
            crosses.append(cross := -matmul(loadings, error))
            variances.append(
                noise * cov.sandwich(root, solution.variances[k]) - matvec(loadings[:, None], cross)
            )
        priors = [noise * unit**2 * x for unit, x in zip(statistics.units, solution.covariances, strict=True)]
        return cls(statistics.least_squares + solution.shift, error, means, variances, crosses, priors, noise)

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
                for x, move in zip(mean.crosses, moves, strict=True)
            ],
        )


def integrate(
    problem: Problem, chart: Cholesky, mode: jax.Array, hessian: jax.Array
) -> tuple[jax.Array, Moments]:
    """The nodes' weights and moments."""
    scores = _student_scores(_node_count(problem, chart.size), chart.size + problem.fit_noise).astype(
        mode.dtype
    )
    axes = proposal_axes(hessian)

    def at(score: jax.Array) -> tuple[jax.Array, Moments]:
        point = xp.clip(mode + matvec(axes, score[: chart.size]), -chart.bound, chart.bound)
        solution = Solution(problem, chart.covariances(point))
        shift = (
            problem.fit_noise * xp.sqrt(2 / xp.stop_gradient(problem.df)) * score[-1]
        )  # of the log of the noise
        log_density = (
            chart.log_prior(point) - (solution.deviance + problem.df * (shift + xp.expm1(-shift))) / 2
        )
        log_proposal = -2.5 * xp.log1p(score**2 / 4).sum()
        return log_density - log_proposal, Moments.of(solution, solution.noise * xp.exp(shift))

    logs, moments = map_stacked(at, scores, problem.statistics)
    is_lost = ~xp.isfinite(logs)  # rounding can spoil a node far out in a tail
    weights = xp.exp((logs := xp.where(is_lost, -np.inf, logs)) - logs.max())
    return weights / weights.sum(), jax.tree.map(xp.nan_to_num, moments)


def proposal_axes(hessian: jax.Array) -> jax.Array:
    """The symmetric root of the posterior's covariance, by Laplace's approximation."""
    values, vectors = cov.eigh(hessian)
    return matmul(vectors * xp.rsqrt(xp.maximum(abs(values), _LEAST_CURVATURE)), vectors.T)


def _node_count(problem: Problem, size: int) -> int:
    """Only a factor of few levels makes the effects' posteriors far from normal."""
    if problem.pattern.is_cheap:
        return min(64 * (size + 1), 512)
    return (8 if min(levels for levels, _ in problem.pattern.shapes) < _FEW_LEVELS else 4) * max(size, 2)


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
