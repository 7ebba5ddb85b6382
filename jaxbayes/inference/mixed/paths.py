"""What a fit has learned about each group's drift, from which it interpolates and forecasts."""

from typing import Any, NamedTuple

import numpy as np

from jaxbayes.inference.mixed.drift import DriftSolution
from jaxbayes.inference.mixed.smoother import decay
from jaxbayes.numerics.elementary import ratio


class Paths(NamedTuple):
    """Each cell's posterior, in order of group and then of period."""

    groups: np.ndarray
    periods: np.ndarray
    means: np.ndarray
    variances: np.ndarray
    """Conditional on the coefficients and the other effects."""
    ties: np.ndarray
    """The correlation with the cell before, given the same."""
    loadings: np.ndarray
    """How far the mean falls as each coefficient, and then each effect of the group's levels, rises."""
    levels: np.ndarray
    """Each group's level of each factor."""
    variance: float
    correlation: float
    step: float
    """The number of periods over which the correlation holds."""

    @classmethod
    def of(cls, solution: DriftSolution, moments: Any) -> Paths:
        """From the solution at the maximum, with the fit's means."""
        smoother, histories = solution.smoother, solution.histories
        order, variances = histories.in_order, np.maximum(smoother.smoothed_variance, 0)
        shared = smoother.last_covariance * (1 - smoother.information * smoother.predicted_variance)
        ties = np.clip(ratio(shared, np.sqrt(variances * histories.previous(variances)), 0), -1, 1)
        columns = [*solution.smoothed_fixed, *(x for own in solution.smoothed_slopes for x in own)]
        rows = histories.rows[order][np.diff(histories.groups[order], prepend=-1) > 0]
        codes = solution.problem.pattern.design.codes
        return cls(
            histories.groups[order],
            histories.periods[order],
            moments.means[-1][:, 0],
            float(moments.noise) * variances[order],
            ties[order],
            np.reshape([mean[order] for mean, _ in columns], (-1, len(order))).T,
            np.array([x[rows] for x in codes], int).reshape(-1, len(rows)).T,
            moments.priors[-2].item(),
            moments.priors[-1].item(),
            histories.step,
        )

    def at(self, groups: np.ndarray, periods: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mean, the variance and the loadings in any periods, given the cells on either side.

        The group -1 has none, and so gets the prior.
        """
        times, periods = np.unique(self.periods), np.nan_to_num(periods)
        keys, wanted = (
            x.astype(np.int64) * (len(times) + 1) + times.searchsorted(t)
            for x, t in ((self.groups, self.periods), (groups, periods))
        )
        after = keys.searchsorted(wanted)
        sides, decays = np.clip([after - 1, after], 0, len(keys) - 1), []
        for cells, exists in zip(sides, (after > 0, after < len(keys)), strict=True):
            is_own = exists & (self.groups[cells] == groups)
            gaps = np.where(is_own, abs(periods - self.periods[cells]), np.inf)
            decays.append(decay(np.float64(self.correlation), gaps / self.step)[0])
        (left, right), joint = decays, 1 - (decays[0] * decays[1]) ** 2
        shares = np.array([ratio(left * (1 - right**2), joint, 0), right * ratio(1 - left**2, joint, 1)])
        parts = shares * np.sqrt(self.variances[sides])
        variance = self.variance * ratio((1 - left**2) * (1 - right**2), joint, 0) + (parts**2).sum(axis=0)
        variance += 2 * self.ties[sides[1]] * parts[0] * parts[1]
        loadings = np.einsum("sn,snk->kn", shares, self.loadings[sides])
        return (shares * self.means[sides]).sum(axis=0), variance, loadings
