"""The likelihood of a linear mixed model, with the coefficients and the residual variance profiled out.

Covariances Γ are relative to the residual variance, in each factor's unit. Γ = ΛΛᵀ.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.precision import epsilon
from jaxbayes.inference.mixed.elimination import Effects, NoEffects, Precision
from jaxbayes.inference.mixed.iterative import Errors
from jaxbayes.inference.mixed.problem import Problem
from jaxbayes.inference.mixed.statistics import solve_fixed, sums
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.linear import diagonal, inverse_root, matmul, matvec
from jaxbayes.numerics.special import LOG_2PI


class Fitted(NamedTuple):
    """The random terms' expected values, for some response."""

    effects: Effects
    """The spherical effects."""
    rows: Any
    """Their sum in each row."""
    drift: Any = None
    """Each cell's mean and score."""


def inner(left: Effects, right: Effects) -> Any:
    """The inner products between the columns of two sets of effects."""

    def flat(effects: jax.Array) -> jax.Array:
        return effects.reshape(effects.shape[0] * effects.shape[1], effects.shape[2])

    return sum(matmul(flat(a).T, flat(b)) for a, b in zip(left, right, strict=True))


class Solution:
    """The mixed-model equations, solved at one value of the covariances."""

    def __init__(self, problem: Problem, covariances: Effects) -> None:
        self.problem, self.covariances, statistics = problem, covariances, problem.statistics
        self.given = problem
        """The problem before any whitening."""
        # A ridge too small to see makes each Λ invertible, so the boundary needs no formulas of its own.
        tiny = epsilon(statistics.rows)
        self.ridged = [
            x + cov.diagonal_matrix(tiny**0.64 / precision + tiny**0.8 * diagonal(x))
            for x, precision in zip(covariances, problem.precisions, strict=True)
        ]
        self.roots = [cov.square_root(x) for x in self.ridged]
        self.precision: Any = (
            Precision(problem.pattern, statistics, self.roots, problem.solver) if covariances else NoEffects()
        )
        right = [cov.product(root.T, x) for root, x in zip(self.roots, statistics.totals, strict=True)]
        solved = self.precision.solve(right)
        gram = cov.symmetric(statistics.gram - inner(right, solved))
        self.coefficient_covariance, self.log_information = solve_fixed(
            gram[:-1, :-1], cov.identity_like(gram)[1:, 1:]
        )
        self.shift = matvec(self.coefficient_covariance, gram[:-1, -1])
        """β - β₀."""
        squares = gram[-1, -1] - xp.sum(gram[-1, :-1] * self.shift)
        self.squares = xp.maximum(squares, tiny * statistics.gram[-1, -1])
        """The penalised residual sum of squares."""
        self.loadings = [x[..., :-1] for x in solved]
        """How far the spherical effects fall as each coefficient rises."""
        self.effects = [x[..., -1:] - matvec(x[..., :-1], self.shift)[..., None] for x in solved]
        self.noise = self.squares / problem.df if problem.fit_noise else xp.ones_like(self.squares)

    @property
    def coefficients(self) -> jax.Array:
        """β, in working coordinates."""
        return self.problem.statistics.least_squares + self.shift

    @property
    def log_determinant(self) -> jax.Array:
        """The log determinant of the precision of all that is integrated out."""
        return self.precision.log_determinant + self.problem.restricted * self.log_information

    @property
    def deviance(self) -> jax.Array:
        """Minus twice the log likelihood, less a constant."""
        return self.log_determinant + self.problem.df * xp.log(self.noise) + self.squares / self.noise

    @property
    def restricted_constant(self) -> float:
        """What makes a restricted log likelihood lme4's, which depends on the covariates' units."""
        transform = self.problem.pattern.design.layout.fixed.transform
        return self.problem.restricted * float(np.linalg.slogdet(transform)[1] + len(transform) * LOG_2PI / 2)

    @property
    def log_likelihood(self) -> jax.Array:
        """The log likelihood, with all its constants."""
        weights = self.problem.rows.weights
        constants = xp.log(xp.where(weights > 0, weights, 1)).sum() - self.problem.statistics.rows * LOG_2PI
        return self.restricted_constant + (constants - self.deviance) / 2

    @property
    def sampling_error(self) -> Errors | None:
        """The errors that the iterative solver's draws cause. Exact solvers have none."""
        return self.precision.complement.errors if self.problem.pattern.method == "iterative" else None

    @functools.cached_property
    def variances(self) -> Effects:
        """The covariance of each level's spherical effects given β, over the residual variance."""
        return self.precision.complement.variances()

    @functools.cached_property
    def inverse_roots(self) -> Effects:
        """Each Λ⁻¹."""
        return list(map(inverse_root, self.ridged))

    @functools.cached_property
    def fitted(self) -> Fitted:
        """The random terms that are fitted to the problem's response."""
        return Fitted(self.effects, self.random_part(self.effects, self.problem.rows.slopes))

    def fitted_to(self, column: jax.Array) -> Fitted:
        """The random terms that are fitted to another response, with coefficients of zero."""
        effects = self.precision.solve(self._totals([column]))
        return Fitted(effects, self.random_part(effects, self.problem.rows.slopes))

    def row_variances(self) -> jax.Array:
        """The variance of each row's linear predictor, given the coefficients."""
        return self.covariance(self.problem.rows.slopes, self.problem.rows.slopes)

    def random_part(self, effects: Effects, slopes: Any, rows: Any = slice(None)) -> Any:
        """Σ zᵀu over the factors, for spherical effects and for slopes z in the levels of these rows."""
        total: Any = 0
        for root, own, z, codes in zip(self.scaled_roots, effects, slopes, self._codes, strict=True):
            by_term = matvec(root, own[..., 0]).T
            total += sum(x * xp.take(u, codes[rows]) for x, u in zip(z, by_term, strict=True))
        return total

    def covariance(self, left: Any, right: Any, rows: Any = slice(None)) -> Any:
        """The covariance between the `random_part` of two sets of slopes, given the coefficients."""

        def form(a: Any, block: Any, b: Any, index: np.ndarray) -> Any:
            return sum(
                x * y * xp.take(block[:, i, j], index) for i, x in enumerate(a) for j, y in enumerate(b)
            )

        own, shared = self._neighbours
        total = sum(form(left[k], x, right[k], self._codes[k][rows]) for k, x in enumerate(own))
        for (j, k), x in shared.items():
            cells = self.problem.pattern.cells[j, k].of_row[rows]
            once = form(left[j], x, right[k], cells)
            total = total + once + (once if left is right else form(right[j], x, left[k], cells))
        return total

    def gradient(self) -> Effects:
        """The deviance's gradient in each Γ: Λ⁻ᵀ Σ (I - E[b bᵀ]) Λ⁻¹, summed over the levels."""
        gradients = []
        for k, pull in enumerate(Solution.pull(self, Fitted(self.effects, None))):
            inverse, loadings = self.inverse_roots[k], self.loadings[k]
            gaps = (cov.identity_like(inverse) - self.variances[k]).sum(axis=0)
            if self.problem.restricted:
                gaps -= matvec(loadings[:, None], matmul(loadings, self.coefficient_covariance)).sum(axis=0)
            gradients.append(cov.sandwich(inverse.T, gaps) - pull / self.noise)
        return gradients

    def pull(self, fitted: Fitted) -> Effects:
        """How fast the weighted sum of squares falls in each Γ: Λ⁻ᵀ Σ b bᵀ Λ⁻¹."""
        pairs = zip(self.inverse_roots, fitted.effects, strict=True)
        return [cov.sandwich(inverse.T, matmul(x[..., 0].T, x[..., 0])) for inverse, x in pairs]

    def average_information(self, changes: Effects) -> Any:
        """The mean of the deviance's observed and expected Hessians, along some changes in each Γ."""
        moves = self._moves(changes)
        return self._information(moves, inner(moves, self.effects)[:, 0])

    @functools.cached_property
    def scaled_roots(self) -> Effects:
        """The matrices that turn spherical effects into working ones."""
        return [unit * root for unit, root in zip(self.problem.statistics.units, self.roots, strict=True)]

    @property
    def _codes(self) -> tuple[np.ndarray, ...]:
        return self.problem.pattern.design.codes

    @functools.cached_property
    def _neighbours(self) -> tuple[Effects, dict[tuple[int, int], jax.Array]]:
        (own, shared), roots = self.precision.complement.neighbours(), self.scaled_roots
        shared = {(j, k): cov.product(roots[j], cov.product(x, roots[k].T)) for (j, k), x in shared.items()}
        return list(map(cov.sandwich, roots, own, strict=True)), shared

    def _totals(self, columns: Any) -> Effects:
        """ΛᵀZᵀW times some columns."""
        rows, shapes = self.problem.rows, self.problem.pattern.shapes
        factors = zip(self.scaled_roots, rows.slopes, self._codes, shapes, strict=True)
        return [
            cov.product(root.T, sums(rows.weights, z, columns, codes, levels))
            for root, z, codes, (levels, _) in factors
        ]

    def _moves(self, changes: Effects) -> Effects:
        """The m whose ZΛm are the working vectors."""
        return [
            cov.product(cov.sandwich(inverse, change)[:, None], effects)[..., 0].transpose(1, 2, 0)
            for inverse, change, effects in zip(self.inverse_roots, changes, self.effects, strict=True)
        ]

    def _information(self, moves: Effects, along: jax.Array, own: Any = 0, fixed: Any = 0) -> Any:
        """`own` and `fixed` add to the working vectors' products with themselves and with the fixed terms."""
        solved = self.precision.solve(moves, roughly=True)
        own = own + inner(moves, [x - y for x, y in zip(moves, solved, strict=True)])
        fixed = fixed + inner(self.loadings, moves)
        products = own - matmul(fixed.T, matmul(self.coefficient_covariance, fixed))
        return cov.symmetric(products - self.problem.fit_noise * cov.outer(along) / self.squares) / self.noise
