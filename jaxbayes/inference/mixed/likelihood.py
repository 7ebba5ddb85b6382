"""The likelihood of a linear mixed model, with the coefficients and the residual variance profiled out.

Covariances Γ are relative to the residual variance, in each factor's unit. Γ = ΛΛᵀ.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.precision import epsilon
from jaxbayes.inference.mixed.elimination import Effects, Precision, Solver
from jaxbayes.inference.mixed.pattern import Pattern
from jaxbayes.inference.mixed.statistics import Statistics, solve_fixed
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.linear import diagonal, inverse_root, matmul, matvec
from jaxbayes.numerics.special import LOG_2PI


class Problem(NamedTuple):
    """Data, and how to fit them."""

    pattern: Pattern
    statistics: Statistics
    solver: Solver
    restricted: bool
    """Whether the coefficients are integrated out, as in REML."""
    fit_noise: bool

    @property
    def df(self) -> jax.Array:
        """Of the residual variance."""
        return self.statistics.rows - self.restricted * (len(self.statistics.gram) - 1)

    @property
    def precisions(self) -> Effects:
        """That of each term's own estimate, in an average level."""
        return [diagonal(blocks).mean(axis=0) for blocks in self.statistics.blocks]


def inner(left: Effects, right: Effects) -> Any:
    """The matrix of inner products of their columns."""
    flat = [
        [x.reshape(x.shape[0] * x.shape[1], x.shape[2]) for x in pair]
        for pair in zip(left, right, strict=True)
    ]
    return sum(matmul(a.T, b) for a, b in flat)


class Solution:
    """The mixed-model equations, solved at one value of the covariances."""

    def __init__(self, problem: Problem, covariances: Effects) -> None:
        self.problem, self.covariances, statistics = problem, covariances, problem.statistics
        # A ridge too small to see makes each Λ invertible, so the boundary needs no formulas of its own.
        tiny = epsilon(statistics.rows)
        self.ridged = [
            x + cov.diagonal_matrix(tiny**0.64 / precision + tiny**0.8 * diagonal(x))
            for x, precision in zip(covariances, problem.precisions, strict=True)
        ]
        self.roots = [cov.square_root(x) for x in self.ridged]
        self.precision = Precision(problem.pattern, statistics, self.roots, problem.solver)
        right = [cov.product(root.T, x) for root, x in zip(self.roots, statistics.totals, strict=True)]
        solved = self.precision.solve(right)
        gram = cov.symmetric(statistics.gram - inner(right, solved))
        self.coefficient_covariance, self.log_information = solve_fixed(
            gram[:-1, :-1], cov.identity_like(gram)[1:, 1:]
        )
        self.shift = matvec(self.coefficient_covariance, gram[:-1, -1])
        self.squares = xp.maximum(
            gram[-1, -1] - xp.sum(gram[-1, :-1] * self.shift), tiny * statistics.gram[-1, -1]
        )
        self.loadings = [x[..., :-1] for x in solved]
        """How far the spherical effects fall as each coefficient rises."""
        self.effects = [x[..., -1:] - matvec(x[..., :-1], self.shift)[..., None] for x in solved]
        self.noise = self.squares / problem.df if problem.fit_noise else xp.ones_like(self.squares)

    @property
    def deviance(self) -> jax.Array:
        """Minus twice the log likelihood, less a constant."""
        determinants = self.precision.log_determinant + self.problem.restricted * self.log_information
        return determinants + self.problem.df * xp.log(self.noise) + self.squares / self.noise

    @property
    def log_likelihood(self) -> jax.Array:
        """With all constants. The restricted one is lme4's, and depends on the covariates' units."""
        problem = self.problem
        units = (
            float(np.linalg.slogdet(problem.pattern.design.layout.fixed.transform)[1]) * problem.restricted
        )
        return units + (problem.statistics.log_weights - problem.df * LOG_2PI - self.deviance) / 2

    @functools.cached_property
    def variances(self) -> Effects:
        """Of each level's spherical effects, given the coefficients, in units of the residual variance."""
        return self.precision.complement.variances()

    @functools.cached_property
    def inverse_roots(self) -> Effects:
        """Each Λ⁻¹."""
        return list(map(inverse_root, self.ridged))

    def gradient(self) -> Effects:
        """Of the deviance in each Γ: Λ⁻ᵀ Σ (I - E[b bᵀ]) Λ⁻¹ over the levels."""
        gradients = []
        for k, inverse in enumerate(self.inverse_roots):
            effects, loadings = self.effects[k][..., 0], self.loadings[k]
            gaps = (cov.identity_like(inverse) - self.variances[k]).sum(axis=0) - matmul(
                effects.T, effects
            ) / self.noise
            if self.problem.restricted:
                gaps = gaps - matvec(loadings[:, None], matmul(loadings, self.coefficient_covariance)).sum(
                    axis=0
                )
            gradients.append(cov.sandwich(inverse.T, gaps))
        return gradients

    def average_information(self, changes: Effects) -> Any:
        """The mean of the deviance's observed and expected Hessians, along some changes in each Γ."""
        moves = [
            cov.product(cov.sandwich(inverse, change)[:, None], effects)[..., 0].transpose(1, 2, 0)
            for inverse, change, effects in zip(self.inverse_roots, changes, self.effects, strict=True)
        ]
        kept = [
            x - solved for x, solved in zip(moves, self.precision.solve(moves, roughly=True), strict=True)
        ]
        fixed, along = inner(self.loadings, moves), inner(moves, self.effects)[:, 0]
        products = inner(moves, kept) - matmul(fixed.T, matmul(self.coefficient_covariance, fixed))
        return cov.symmetric(products - self.problem.fit_noise * cov.outer(along) / self.squares) / self.noise
