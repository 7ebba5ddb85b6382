"""Made-up rows that span the real ones, on which two rules for the hyperparameters can be compared.

This is in NumPy, as the rules come in many sizes and each would compile anew.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.rows import Rows
from jaxbayes.inference.bayes.conjugate import ConjugateHierarchy
from jaxbayes.inference.bayes.grid import Grid
from jaxbayes.inference.marginal.conjugate import ConjugateParametrisation
from jaxbayes.inference.marginal.terms import Columns

_WEIGHTS, _MOST_WEIGHTS = 5, 48
_RESIDUALS = np.array([-1, -0.1, 0.1, 1])  # as shares of the largest
_LOG_DEPTHS = (1, 3, 6, 12, 24, 50, 100, 200, 400)
_SCORES = np.linspace(-2.5, 2.5, 15)
_TAIL_SLACK = 300


class Yardstick(NamedTuple):
    """Each probe's posterior mean and sd under the whole grid."""

    mean: np.ndarray
    sd: np.ndarray


class GridChart(NamedTuple):
    """From a grid's coordinates to the prior. A normal mean stays in the grid's units."""

    coefficients: tuple[float, ...]
    """Of the variance function V(m)."""
    origin: float
    sign: float
    """-1 if it is the failures that are rare. The means below are then theirs."""
    unit: float
    """Of the dispersion."""

    @property
    def is_normal(self) -> bool:
        """Whether the link is the identity."""
        return self.coefficients[0] != 0

    @property
    def saturation(self) -> float:
        """1 for a probability, which has an upper bound, and otherwise 0."""
        return max(-self.coefficients[2], 0)

    def variance(self, mean: Any) -> Any:
        """V(m)."""
        constant, linear, quadratic = self.coefficients
        return constant + mean * (linear + quadratic * mean)

    def centre(self, offset: Any) -> Any:
        """The prior's mean."""
        if self.is_normal:
            return offset
        return 1 / (np.exp(-np.clip(self.sign * (self.origin + offset), -150, 150)) + self.saturation)

    def offset(self, centre: Any) -> Any:
        """The inverse of `centre`, for counts."""
        return self.sign * np.log(centre / (1 - self.saturation * centre)) - self.origin

    def dispersion(self, offset: Any, t: Any) -> Any:
        """The prior's dispersion. A gamma's grows with its mean."""
        is_gamma = self.coefficients == (0, 1, 0)
        return self.unit * np.exp(np.minimum(t + offset * is_gamma, 150))


class Probes(NamedTuple):
    """Totals and weights. The last probe has no data."""

    chart: GridChart
    totals: np.ndarray
    weights: np.ndarray
    typical_log_odds: float
    """Those of the hyperprior's Z, less t."""

    @classmethod
    def of(cls, model: ConjugateHierarchy, rows: Rows, grid: Grid, *, dense: bool = False) -> Probes:
        """From the lightest row to the heaviest, with residuals up to the largest."""
        (best, t), parametrisation = grid.heaviest(), model.parametrisation
        extremes = rows.max(_block_extremes, parametrisation, model.point(best, t))
        lightest, heaviest, residual = -float(extremes[0]), float(extremes[1]), float(extremes[2]) ** 0.5
        coefficients = parametrisation.example.family.variance_coefficients
        origin = float(parametrisation.example.support.to_line(parametrisation.chart.origin))
        origin = origin if coefficients[1] else 0  # only counts have a natural unit
        sign = -1 if coefficients[2] < 0 and origin + best[0] > 0 else 1
        chart = GridChart(
            coefficients, origin, sign, 1.0 if coefficients[0] else float(parametrisation.chart.unit)
        )
        centre, dispersion = chart.centre(float(best[0])), chart.dispersion(float(best[0]), float(t))
        typical = float(model.log_typical_odds(best, 0 * t))
        count = min(6 + 2 * int(np.log(heaviest / lightest)), _MOST_WEIGHTS) if dense else _WEIGHTS
        weights = np.geomspace(lightest, heaviest, count)[:, None] / dispersion
        sds = np.sqrt(chart.variance(centre) * weights * (1 + weights * dispersion))
        totals = weights * centre + max(residual, 1) * _RESIDUALS * sds
        if not chart.is_normal:
            totals = np.column_stack([totals, np.ones(count)]).clip(
                0, weights if chart.saturation else np.inf
            )
        pairs = np.unique(
            np.column_stack([np.ravel(x) for x in np.broadcast_arrays(totals, weights)]), axis=0
        )
        return cls(chart, np.append(pairs[:, 0], 0), np.append(pairs[:, 1], 0), typical)

    def yardstick(self, grid: Grid) -> Yardstick:
        """What `features` are measured by."""
        masses, (means, variances) = masses_of(grid), self._moments(grid)
        mean = masses @ means
        return Yardstick(mean, np.sqrt(masses @ (variances + (means - mean) ** 2)))

    def features(self, grid: Grid, yardstick: Yardstick, *, bulk: bool = False) -> np.ndarray:
        """A row for each node. An error in a column's average is one in a mean, an sd or a tail.

        A mean's error is in sds, and an sd's is relative. A tail may be off by `_TAIL_SLACK` times as much.
        The cdf in the `bulk` is for rules that may leave gaps there, which Gauss's do not.
        """
        (means, variances), (mean, sd) = self._moments(grid), yardstick
        columns = [(means - mean) / sd, (variances + (means - mean) ** 2) / (2 * sd**2)]
        if not self.chart.is_normal:
            shapes = np.clip(means**2 / (variances + 1e-300), 1e-100, 1e100)
            columns += [tail / _TAIL_SLACK for tail in _tails(shapes, means / mean, sd / mean, bulk)]
        return np.hstack(columns)

    def _moments(self, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        """The posterior means and variances, with a row for each node.

        Where those may be infinite, as an inverse gamma's, the centre and its first-order variance stand in.
        """
        chart, arrays = self.chart, (grid.inner[..., 0], grid.t[:, None], grid.covariances[:, :1, 0])
        offsets, t, errors = (x.astype(float).reshape(-1, 1) for x in np.broadcast_arrays(*arrays))
        centre, dispersion = chart.centre(offsets), chart.dispersion(offsets, t)
        shrinkage = 1 / (1 + dispersion * self.weights)
        means, dispersions = (centre + dispersion * self.totals) * shrinkage, dispersion * shrinkage
        variances = chart.variance(means) * dispersions / (1 + chart.saturation * dispersions)
        return means, np.maximum(variances, 0) + errors * (shrinkage * chart.variance(centre)) ** 2


def masses_of(grid: Grid) -> np.ndarray:
    """Each node's probability, in one flat array."""
    masses = np.exp(grid.log_weights.ravel(), dtype=float)
    return masses / masses.sum()


def _tails(shapes: np.ndarray, means: np.ndarray, width: np.ndarray, bulk: bool) -> Iterator[np.ndarray]:
    """Stand-ins for the cdfs of gammas at many x, about a whole with mean 1 and this sd."""
    logs = np.log(means / shapes)
    for depth in _LOG_DEPTHS[:: 1 if bulk else 3]:  # far down, E exp(-θ / x)
        yield np.exp(-shapes * np.logaddexp(0, logs + depth))
    roots, slopes = means ** (-1 / 3), 2.5 * np.sqrt(shapes)
    step = np.minimum(np.sqrt(np.log1p(width**2)), 1.5)
    for score in _SCORES if bulk else ():  # Wilson and Hilferty's cube root, with a logistic for the normal
        yield np.tanh(slopes * (roots * np.exp(score * step / 3) - 1 + 1 / (9 * shapes))) / 2


def _block_extremes(columns: Columns, counts: jax.Array, model: ConjugateParametrisation, point: Any) -> Any:
    """At one point: minus the rows' least odds of Z, the greatest, and the largest squared residual."""
    data, cells, used = columns.data, model.cells(columns, point), counts != 0
    (total, weight), (centre, dispersion) = (
        data.statistics(),
        data.hyper_at(cells.chart, cells.offset, cells.dispersion),
    )
    odds = weight * dispersion
    squares = (total - weight * centre) ** 2 / (data.unit_variance(centre) * weight * (1 + odds))
    return [xp.where(used, x, -np.inf).max() for x in (-odds, odds, squares)]
