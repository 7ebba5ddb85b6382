"""Kalman's filter and smoother for each group's drift u = φ u' + e, from weighted totals by cell."""

import functools
from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.inference.mixed.histories import Histories
from jaxbayes.numerics.sparse import segment_sum


def decay(correlation: Any, gaps: np.ndarray) -> tuple[Any, Any]:
    """ρ^gap, and its slope in ρ. Between whole steps, a negative ρ gives a damped cosine."""
    is_finite, size = np.isfinite(gaps), xp.maximum(abs(correlation), 1e-15)
    gaps = np.where(is_finite, gaps, 0).astype(size.dtype)
    values = is_finite * size**gaps * xp.where(correlation < 0, np.cos(np.pi * gaps), 1)
    return values, values * gaps / xp.where(correlation < 0, -size, size)


class Smoother:
    """The filter's variances and gains, which serve every column."""

    def __init__(
        self, histories: Histories, weights: jax.Array, variance: jax.Array, correlation: jax.Array
    ) -> None:
        self.histories, self.row_weights, self.variance = histories, weights, variance
        self.weights = segment_sum(weights, histories.of_row, len(histories.groups))
        self._decays = decay(correlation, histories.gaps)
        self.decay = self._decays[0][histories.gap_of_cell]

        def predict(last: Any, decay: Any, weight: Any) -> tuple[Any, Any]:
            now = variance + decay**2 * (last - variance)
            return now / (1 + now * weight), now

        self.predicted_variance = histories.scan(predict, self.decay, self.weights)
        self.kept = 1 / (1 + self.predicted_variance * self.weights)
        """The share of a cell's prediction in its filtered mean."""

    @property
    def log_determinant(self) -> jax.Array:
        """log det(I + K W), where K is the drift's covariance."""
        return -xp.log(self.kept).sum()

    @functools.cached_property
    def decay_slope(self) -> jax.Array:
        """The derivative of each φ in ρ."""
        return self._decays[1][self.histories.gap_of_cell]

    @functools.cached_property
    def information(self) -> jax.Array:
        """The smoother's N: the information about a cell's prediction in that cell and the later ones."""

        def back(later: Any, decay: Any, kept: Any, weight: Any) -> tuple[Any, Any]:
            now = kept * (weight + kept * later)
            return decay**2 * now, now

        return self.histories.scan(back, self.decay, self.kept, self.weights, reverse=True)

    @property
    def smoothed_variance(self) -> jax.Array:
        """The variance of each cell's drift, given all the other terms."""
        return self.predicted_variance * (1 - self.predicted_variance * self.information)

    @property
    def last_covariance(self) -> jax.Array:
        """The covariance of each cell's drift with the previous cell's, given the rows up to that one."""
        return self.decay * self.histories.previous(self.predicted_variance * self.kept)

    def totals(self, column: Any) -> jax.Array:
        """Σ weight · column, for each cell."""
        return segment_sum(self.row_weights * column, self.histories.of_row, len(self.kept))

    def predicted(self, totals: jax.Array) -> jax.Array:
        """Each cell's expected drift, given the earlier cells."""

        def forward(last: Any, decay: Any, kept: Any, variance: Any, total: Any) -> tuple[Any, Any]:
            now = decay * last
            return kept * (now + variance * total), now

        return self.histories.scan(forward, self.decay, self.kept, self.predicted_variance, totals)

    def whitened(self, column: Any) -> jax.Array:
        """A column whose weighted products are this one's under the covariance of noise and drift."""
        mean = self.predicted(totals := self.totals(column))
        return column - (mean + self._whitening * (totals - self.weights * mean))[self.histories.of_row]

    def smoothed(self, column: Any) -> tuple[jax.Array, jax.Array]:
        """Each cell's expected drift if the column were the response, and its prediction's score r."""
        mean = self.predicted(totals := self.totals(column))

        def back(later: Any, decay: Any, kept: Any, total: Any, weight: Any, mean: Any) -> tuple[Any, Any]:
            now = kept * (total - weight * mean + later)
            return decay * now, now

        score = self.histories.scan(back, self.decay, self.kept, totals, self.weights, mean, reverse=True)
        return mean + self.predicted_variance * score, score

    def accumulated(self, shocks: jax.Array, *, reverse: bool = False) -> jax.Array:
        """The drift that these values of e give, or in reverse the transpose of that map."""

        def step(last: Any, decay: Any, shock: Any) -> tuple[Any, Any]:
            now = shock + (last if reverse else decay * last)
            return decay * now if reverse else now, now

        return self.histories.scan(step, self.decay, shocks, reverse=reverse)

    def following(self, values: jax.Array) -> jax.Array:
        """Each cell gets the value of the one after it, or zero."""
        return self.histories.scan(lambda later, now: (now, later + 0), values, reverse=True)

    @functools.cached_property
    def _whitening(self) -> jax.Array:
        return self.predicted_variance * self.kept / (1 + xp.sqrt(self.kept))
