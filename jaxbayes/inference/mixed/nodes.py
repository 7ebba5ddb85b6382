"""The posterior of the covariances and the residual variance, by importance sampling on a fixed lattice.

The proposal follows the posterior's curvature at its mode, and is Student's t₄ along each wide axis. Along a
narrow axis the posterior is normal and the moments are linear, so the nodes need only the right mean and
covariance. The coefficients have a flat prior, and the log of the residual variance too.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.loops import map_stacked
from jaxbayes.core.records import on_host
from jaxbayes.inference.mixed.charts import Cholesky
from jaxbayes.inference.mixed.drift import solve
from jaxbayes.inference.mixed.moments import Moments
from jaxbayes.inference.mixed.pattern import Pattern
from jaxbayes.inference.mixed.problem import Problem
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.elementary import softmax
from jaxbayes.numerics.linear import matmul, matvec
from jaxbayes.numerics.sorting import places_of

_LEAST_CURVATURE = 0.3
_NARROW = 0.05  # a coordinate's posterior sd
_FEW_LEVELS, _MANY_LEVELS = 15, 300


class Lattice(NamedTuple):
    """The nodes, in units of the proposal's axes."""

    scores: jax.Array
    log_proposal: jax.Array

    @classmethod
    def of(cls, pattern: Pattern, variances: jax.Array, count: int) -> Lattice:
        """For coordinates with these posterior variances. A cheap design with a wide one gets `count`."""
        size, is_narrow = len(variances), variances < _NARROW**2
        if pattern.is_cheap:  # its nodes also give the quantiles of each variance
            is_narrow = is_narrow & is_narrow.all()

        def with_wide(wide: int) -> Lattice:
            is_full = pattern.is_cheap and wide == size
            return _lattice(count if is_full else _few(pattern, wide, size), wide, size, variances.dtype)

        if on_host(variances):
            chosen = with_wide(size - int(is_narrow.sum()))
        else:
            options = [with_wide(wide) for wide in range(size + 1)]
            padded = [x._repeated_to(max(len(x.scores) for x in options)) for x in options]
            chosen = jax.tree.map(lambda *x: xp.take(np.stack(x), size - is_narrow.sum(), axis=0), *padded)
        return chosen._replace(scores=xp.take(chosen.scores, places_of(is_narrow), axis=1))

    def integrate(
        self, at: Callable[[jax.Array], tuple[jax.Array, Moments]], *closed_over: object
    ) -> tuple[jax.Array, Moments]:
        """The nodes' weights and moments. `at` gives the log density and the moments at one node's scores."""
        logs, moments = map_stacked(at, self.scores, *closed_over)
        logs = xp.where(xp.isfinite(logs), logs - self.log_proposal, -np.inf)  # rounding can spoil a far node
        return softmax(logs), jax.tree.map(xp.nan_to_num, moments)

    def _repeated_to(self, count: int) -> Lattice:
        """The same rule with this many nodes, as copies share their node's weight."""
        nodes = np.arange(count) % len(self.scores)
        copies = np.bincount(nodes)[nodes].astype(self.scores.dtype)
        return Lattice(self.scores[nodes], self.log_proposal[nodes] + np.log(copies))


def integrate_normal(
    problem: Problem, chart: Cholesky, mode: jax.Array, hessian: jax.Array
) -> tuple[jax.Array, Moments]:
    """The nodes' weights and moments, for normal rows."""
    axes, log_noise_sd = proposal_axes(hessian), xp.sqrt(2 / xp.stop_gradient(problem.df))

    def at(score: jax.Array) -> tuple[jax.Array, Moments]:
        point = xp.clip(mode + matvec(axes, score[: chart.size]), -chart.bound, chart.bound)
        solution = solve(problem, chart.covariances(point))
        shift = problem.fit_noise * log_noise_sd * score[-1]
        deviance = solution.deviance + problem.df * (shift + xp.expm1(-shift))
        return chart.log_prior(point) - deviance / 2, Moments.of(solution, solution.noise * xp.exp(shift))

    variances = xp.append((axes**2).sum(axis=1), log_noise_sd**2 / 4)[: chart.size + problem.fit_noise]
    return Lattice.of(problem.pattern, variances, min(64 * (chart.size + 1), 512)).integrate(at, mode)


def proposal_axes(hessian: jax.Array) -> jax.Array:
    """The symmetric root of the posterior's covariance, by Laplace's approximation."""
    values, vectors = cov.eigh(hessian)
    return matmul(vectors * xp.rsqrt(xp.maximum(abs(values), _LEAST_CURVATURE)), vectors.T)


def _few(pattern: Pattern, wide: int, size: int) -> int:
    """How many nodes this many wide axes need. Few levels make the posterior far from normal."""
    levels = min(factor.shape[0] for factor in pattern.design.layout.random)
    least = 16 if levels < _FEW_LEVELS else 8
    return max(least * (wide > 0), (8 if levels < _MANY_LEVELS else 4) * wide, size + 1 + wide)


@functools.cache
def _lattice(count: int, wide: int, size: int, dtype: np.dtype) -> Lattice:
    """The wide axes come first. The narrow ones are orthonormal under the weights of a normal posterior."""
    student: Any = _student_scores(count, wide) if wide else np.zeros((count, 0))
    log_student = -2.5 * np.log1p(student**2 / 4).sum(axis=1)
    roots = np.sqrt(softmax(-(student**2).sum(axis=1) / 2 - log_student))[:, None]
    waves = np.cos(np.pi * np.outer(np.arange(count) + 0.5, count - 1 - np.arange(size - wide)) / count)
    normal = np.linalg.qr(np.hstack([roots, roots * student, waves]))[0][:, 1 + wide :] / roots
    log_proposal = log_student - (normal**2).sum(axis=1) / 2
    scores: Any = np.hstack([student, normal])
    return Lattice(scores.astype(dtype), log_proposal.astype(dtype))


def _student_scores(count: int, size: int) -> np.ndarray:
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
