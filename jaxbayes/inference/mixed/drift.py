"""The likelihood of a model with the term ar1(period | group).

The drift counts as part of the noise, and Kalman's filter whitens the rows against it. Every other factor is
constant within a group, so the whitened model has the same pattern, and any solver serves.
"""

import functools
from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.inference.mixed.elimination import Effects
from jaxbayes.inference.mixed.likelihood import Fitted, Solution, inner
from jaxbayes.inference.mixed.problem import Problem
from jaxbayes.inference.mixed.smoother import Smoother
from jaxbayes.numerics.linear import matmul, matvec

_MEAN, _SCORE = 0, 1  # the parts of `Smoother.smoothed`


def solve(problem: Problem, covariances: Effects) -> Solution:
    """Solve any problem. With drift, the covariances end with its variance and correlation, each 1 × 1."""
    return (Solution if problem.pattern.histories is None else DriftSolution)(problem, covariances)


class DriftSolution(Solution):
    """The solution for the whitened rows, which are its `problem`. Lists by factor have the drift last."""

    def __init__(self, problem: Problem, covariances: Effects) -> None:
        assert problem.pattern.histories is not None
        self.histories, rows = problem.pattern.histories, problem.rows
        self.unit = problem.units[-1]
        variance = self.unit**2 * covariances[-2][0, 0]
        self.smoother = Smoother(self.histories, rows.weights, variance, covariances[-1][0, 0])

        def whitened(matrix: Any) -> Any:
            return xp.stack([self.smoother.whitened(x) for x in matrix]) if len(matrix) else matrix

        white = rows._replace(
            response=self.smoother.whitened(rows.response),
            fixed=whitened(rows.fixed),
            slopes=tuple(map(whitened, rows.slopes)),
        )
        super().__init__(problem.with_rows(white), covariances[:-2])
        self.given, self.covariances = problem, covariances

    @property
    def log_determinant(self) -> jax.Array:
        return super().log_determinant + self.smoother.log_determinant

    @functools.cached_property
    def fitted(self) -> Fitted:
        rows = self.given.rows
        return self._with_drift(self.effects, rows.response - matmul(self.coefficients, rows.fixed))

    def fitted_to(self, column: jax.Array) -> Fitted:
        return self._with_drift(self.precision.solve(self._totals([self.smoother.whitened(column)])), column)

    def row_variances(self) -> jax.Array:
        of_row = self.histories.of_row
        left = [
            z - xp.stack([x[of_row] for x, _ in own])
            for z, own in zip(self.given.rows.slopes, self.smoothed_slopes, strict=True)
        ]
        return self.smoother.smoothed_variance[of_row] + self.covariance(left, left)

    def gradient(self) -> Effects:
        """By the disturbance smoother: the terms of `pull`, and their expectations."""
        smoother, information = self.smoother, self.smoother.information
        scores, means = self._slope_parts(_SCORE), self._slope_parts(_MEAN)
        earlier = [xp.stack([self.histories.previous(x) for x in own]) for own in means]
        squares, products = (self._covariance(scores, other) for other in (scores, earlier))
        if self.problem.restricted and len(self.shift):
            score, mean = self.fixed_slopes(_SCORE), self.fixed_slopes(_MEAN)
            pulled = matmul(self.coefficient_covariance, score)
            squares = squares + (pulled * score).sum(axis=0)
            products = products + sum(
                x * self.histories.previous(y) for x, y in zip(pulled, mean, strict=True)
            )
        expected = self._drift_pull(squares - information, products - information * smoother.last_covariance)
        own = [-a - b / self.noise for a, b in zip(expected, self.pull(self.fitted)[-2:], strict=True)]
        return super().gradient() + own

    def pull(self, fitted: Fitted) -> Effects:
        mean, score = fitted.drift
        return super().pull(fitted) + self._drift_pull(score**2, score * self.histories.previous(mean))

    def average_information(self, changes: Effects) -> Any:
        """The drift's working vectors are the changes in K, times K⁻¹ û."""
        smoother, (mean, score) = self.smoother, self.fitted.drift
        shocks, slope = 1 - smoother.decay**2, smoother.decay_slope
        back = smoother.accumulated(smoother.following(slope * score), reverse=True)
        turned = slope * self.histories.previous(mean) + smoother.variance * (
            shocks * back - 2 * smoother.decay * slope * score
        )
        vectors = [smoother.accumulated(x) for x in (self.unit**2 * shocks * score, turned)]
        columns = xp.stack([smoother.whitened(x[self.histories.of_row]) for x in vectors])
        mix, rows = xp.stack([x[:, 0, 0] for x in changes[-2:]]), self.problem.rows
        weighted, moves = rows.weights * columns, self._moves(changes[:-2])
        left = [x - matvec(mix.T, t) for x, t in zip(moves, self._totals(columns), strict=True)]
        own = (
            matmul(mix.T, matmul(matmul(weighted, columns.T), mix)) + inner(moves, moves) - inner(left, left)
        )
        along = xp.concatenate([x[0] for x in self.pull(self.fitted)[-2:]])
        along = matmul(along, mix) + sum(
            inner([x], [b])[:, 0] for x, b in zip(moves, self.effects, strict=True)
        )
        return self._information(left, along, own, matmul(matmul(rows.fixed, weighted.T), mix))

    def drift_moments(self) -> tuple[jax.Array, jax.Array]:
        """Each cell's mean, and its variance over the residual one, with the error of all other terms."""
        slopes, fixed = self._slope_parts(_MEAN), self.fixed_slopes(_MEAN)
        variance = self.smoother.smoothed_variance + self._covariance(slopes, slopes)
        of_coefficients = (matmul(self.coefficient_covariance, fixed) * fixed).sum(axis=0)
        return self.fitted.drift[0], variance + of_coefficients

    @functools.cached_property
    def smoothed_slopes(self) -> list[list[tuple[jax.Array, jax.Array]]]:
        """`Smoother.smoothed` of each factor's columns."""
        return [[self.smoother.smoothed(x) for x in z] for z in self.given.rows.slopes]

    @functools.cached_property
    def smoothed_fixed(self) -> list[tuple[jax.Array, jax.Array]]:
        """The same of the fixed columns."""
        return [self.smoother.smoothed(x) for x in self.given.rows.fixed]

    def fixed_slopes(self, part: int) -> jax.Array:
        """How far a cell's mean or score falls as each coefficient rises, and the effects follow."""
        if not self.smoothed_fixed:
            return self.smoother.kept[None][:0]
        slopes, rows = self._slope_parts(part), self.histories.rows
        return xp.stack(
            [
                x[part] - self.random_part([y[..., j : j + 1] for y in self.loadings], slopes, rows)
                for j, x in enumerate(self.smoothed_fixed)
            ]
        )

    def _slope_parts(self, part: int) -> Effects:
        return [xp.stack([x[part] for x in own]) for own in self.smoothed_slopes]

    def _covariance(self, left: Effects, right: Effects) -> Any:
        return self.covariance(left, right, self.histories.rows)

    def _with_drift(self, effects: Effects, column: jax.Array) -> Fitted:
        others = self.random_part(effects, self.given.rows.slopes)
        drift = self.smoother.smoothed(column - others)
        return Fitted(effects, others + drift[0][self.histories.of_row], drift)

    def _drift_pull(self, squares: jax.Array, products: jax.Array) -> Effects:
        """Σ r² dQ + 2 r u' dφ, for a change in the variance and for one in ρ. Q is the variance of e."""
        smoother = self.smoother
        by_variance = self.unit**2 * matmul(1 - smoother.decay**2, squares)
        by_decay = 2 * (products - smoother.variance * smoother.decay * squares)
        by_correlation = matmul(smoother.decay_slope, by_decay)
        return [x * np.ones((1, 1), x.dtype) for x in (by_variance, by_correlation)]
