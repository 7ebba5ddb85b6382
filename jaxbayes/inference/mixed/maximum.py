"""What a mixed fit keeps of the point where its search stopped."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.inference.mixed.charts import LogScales
from jaxbayes.inference.mixed.design import Layout
from jaxbayes.inference.mixed.drift import DriftSolution
from jaxbayes.inference.mixed.elimination import Effects
from jaxbayes.inference.mixed.likelihood import Fitted, Solution
from jaxbayes.inference.mixed.nodes import proposal_axes
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.linear import solve_positive

_STEP = 0.01  # the share of a draw over which a slope is taken


class Maximum(NamedTuple):
    """The maximum of the likelihood, or the posterior's mode."""

    axes: Effects
    point: jax.Array
    hessian: jax.Array
    covariances: Effects
    """Each factor's Γ."""
    units: list[jax.Array]
    information: Effects
    """ZᵀWZ of each level."""
    totals: Effects
    """ZᵀW of each level, times what the other terms leave of the response."""
    slopes: Effects
    """The derivative of the log of the residual sum of squares in each Γ."""

    @classmethod
    def of(cls, solution: Solution, axes: Effects, point: jax.Array, hessian: jax.Array) -> Maximum:
        """From the solution at the point."""
        units, blocks = solution.problem.units, solution.problem.statistics.blocks
        totals = [
            cov.product(cov.product(x, root) + inverse.T, effects)[..., 0]
            for x, root, inverse, effects in zip(
                blocks, solution.roots, solution.inverse_roots, solution.effects, strict=True
            )
        ]
        fitted = Fitted(solution.effects, None)
        if isinstance(solution, DriftSolution):
            smoother, order, fitted = solution.smoother, solution.histories.in_order, solution.fitted
            mean, score = fitted.drift
            own = score - smoother.following(smoother.decay * score) + smoother.weights * mean
            blocks = [*blocks, units[-1] ** 2 * smoother.weights[order, None, None]]
            totals.append(units[-1] * own[order, None])
        slopes = [-x / solution.squares for x in solution.pull(fitted)]
        return cls(axes, point, hessian, solution.covariances, units, blocks, totals, slopes)

    def own_estimates(self, k: int, transform: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Factor k's least-squares effects given the other terms, with their weights and credibility."""
        turn, information = float(self.units[k]) * transform, np.asarray(self.information[k])
        inverse, identity = np.linalg.inv(turn), np.eye(len(turn))
        with np.errstate(all="ignore"):
            root = cov.square_root(self.covariances[k])
            is_known = np.all(cov.independent(self.information[k]), axis=-1)[:, None]
        known: Any = np.where(is_known[..., None], information, identity)
        raw = solve_positive(known, self.totals[k][..., None])[0]
        # With Γ = ΛΛᵀ, the credibility (I + Γ J)⁻¹ Γ J is Λ (I + Λᵀ J Λ)⁻¹ Λᵀ J.
        pulled = cov.product(root.T, self.information[k])
        shares = solve_positive(cov.product(pulled, root) + identity, pulled)[0]
        credibility = np.einsum("ij,ljk,ki->li", turn @ root, shares, inverse)
        weights = np.einsum("ji,ljk,ki->li", inverse, information, inverse)
        weights = np.where(np.isclose(weights, weights.round(), 1e-11, 0), weights.round(), weights)  # counts
        return np.where(is_known, raw[..., 0] @ turn.T, np.nan), weights, credibility

    def laplace_draws(self, layout: Layout, normals: Any) -> tuple[list[np.ndarray], np.ndarray]:
        """Each factor's covariance over the residual variance, at standard normal scores about the mode.

        A drift's correlation comes last. It also gives the change in the log of the residual sum of squares.
        """
        chart, moves = LogScales(layout).along(self.axes), normals @ proposal_axes(self.hessian)
        ratios, near = (chart.covariances((self.point + x * moves)[:, : chart.size]) for x in (1, _STEP))
        changes = zip(self.slopes, near, chart.covariances(self.point[: chart.size]), strict=True)
        logs = sum(np.sum(slope * (x - mode), axis=(1, 2)) for slope, x, mode in changes) / _STEP
        turns = [float(unit) * x.basis.transform for unit, x in zip(self.units, layout.random, strict=True)]
        pairs = zip([*turns, np.eye(1)], ratios, strict=False)
        return [turn @ np.asarray(x) @ turn.T for turn, x in pairs], np.asarray(logs)
