"""The ranks of one list of values, from their knots: by draws for few, and by counting for many."""

from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.kernels import rowwise
from jaxbayes.core.programs import FEW_ROWS
from jaxbayes.core.records import Node, integers
from jaxbayes.core.summaries import RowValues
from jaxbayes.decisions.knots import DRAWS, REACH, normal_draws, score_of, strata, value_at
from jaxbayes.numerics.elementary import ratio, softmax
from jaxbayes.numerics.sorting import places_of, with_order
from jaxbayes.numerics.sparse import segment_sum
from jaxbayes.numerics.tails import ndtr, ndtri

FEW = 256
"""Up to this many rows are ranked by draws."""
_SHORT_LIST = FEW // 8  # so that a row outside the leading few is unlikely to be on it
_FINE = 128  # points a row, where that is affordable
_OFFSETS = 64
_GOLDEN = 39  # the stride through the offsets, so that neighbouring rows get distant ones


class Drawn(Node):
    """How often each row takes each rank, in seeded draws."""

    chances: jax.Array

    @classmethod
    def of(cls, knots: jax.Array, joint: jax.Array | None) -> Drawn:
        """Rows take their normal scores in order of size, or from the order of their `joint` draws."""
        if joint is None:
            normals = xp.take(normal_draws(len(knots)), places_of(knots[:, knots.shape[1] // 2]), axis=0)
        else:
            normals = xp.take(strata(), places_of(joint))
        return cls.of_draws(value_at(knots, normals.astype(knots.dtype)))

    @classmethod
    def of_draws(cls, draws: jax.Array) -> Drawn:
        """From joint draws of shape (rows, DRAWS)."""
        count = len(draws)
        cells = (xp.argsort(-draws.T, axis=1) * count + np.arange(count)).ravel()
        shares = xp.full_like(cells, 1 / DRAWS, draws.dtype)
        return cls(segment_sum(shares, cells, count**2).reshape(count, count))

    @property
    def mean(self) -> jax.Array:
        """The mean rank."""
        return xp.sum(self.chances * np.arange(1, len(self.chances) + 1, dtype=self.chances.dtype), axis=1)

    def quantile(self, probability: jax.Array) -> jax.Array:
        """The least rank at which the cdf reaches the probability."""
        return 1 + xp.sum(xp.cumsum(self.chances, axis=1) < probability, axis=1, dtype=self.chances.dtype)

    def top(self, places: int) -> jax.Array:
        """The probability of a rank up to this one."""
        return self.chances[:, :places].sum(axis=1)

    def reversed(self) -> Drawn:
        """With 1 the smallest."""
        return Drawn(self.chances[:, ::-1])


class Counted(Node):
    """The number of values above x has the mean S(x) = Σ sⱼ(x) and the variance V(x) = Σ sⱼ (1 - sⱼ).

    Here sⱼ(x) = P(θⱼ > x). Each row becomes a few weighted points, and one sort of all points gives S and V.
    """

    knots: jax.Array
    mean: jax.Array
    depths: jax.Array
    """The points' values, negated, in rising order."""
    owners: jax.Array = integers()
    """Each point's row."""
    kinds: jax.Array = integers()
    """Each point's flat index in `weights`."""
    weights: jax.Array
    """The quadrature weights of a row's points, for each offset."""
    above: jax.Array
    """S at each point."""
    variance: jax.Array
    """V at each point."""

    @classmethod
    def of(cls, knots: jax.Array) -> Counted:
        """The points are the trapezoid rule's in the normal score. Rows stagger them, to keep S smooth."""
        count, size = knots.shape
        points = _FINE if count <= FEW_ROWS else 2 * size // 3
        # The best of a million rows lies beyond the last knot, so the points reach higher than they do low.
        steps = np.arange(points)[::-1] + (np.arange(_OFFSETS)[:, None] + 0.5) / _OFFSETS
        levels: Any = (steps * ((2 * REACH + 1) / points) + 0.5 - REACH).astype(knots.dtype)
        weights = softmax(-(levels**2) / 2)
        spreads = weights * (1 + weights - 2 * xp.cumsum(weights, axis=1))  # what a point adds to s (1 - s)
        offsets = xp.argsort(with_order(knots[:, size // 2])[1]) * _GOLDEN % _OFFSETS
        depths = _depths(RowValues(knots, 1), RowValues(xp.take(levels, offsets, axis=0), 1)).ravel()
        depths, order = with_order(depths)
        kinds = xp.take(np.arange(levels.size, dtype=np.int16).reshape(levels.shape), offsets, axis=0)
        kinds, owners = xp.take(kinds, order), order // points
        masses = xp.take(weights, kinds)
        above, variance = xp.cumsum(masses) - masses / 2, xp.cumsum(xp.take(spreads, kinds))
        # A row lies above its own value half of the time.
        mean = xp.clip(0.5 + segment_sum(masses * above, owners, count), 1, count)
        return cls(knots, mean, depths, owners, kinds, weights, above, variance)

    def quantile(self, probability: jax.Array) -> jax.Array:
        """The rank of a row's own quantile, widened by the variance V that the other rows add."""
        score = ndtri(xp.asarray(probability, self.knots.dtype))
        depths = _depths(RowValues(self.knots, 1), RowValues(-score[None], 1))[:, 0]
        depths, order = with_order(depths)  # which makes the search several times as quick
        above, variance = _interpolated(depths, self.depths, self.above, self.variance)
        rank, variance = 1 + above - probability, xp.maximum(variance - probability * (1 - probability), 0)
        gap = abs(rank - self.mean[order])
        rank = rank + xp.sign(score) * (xp.sqrt(gap**2 + score**2 * variance) - gap)
        return segment_sum(xp.clip(xp.round(rank), 1, len(rank)), order, len(rank))

    def top(self, places: int) -> jax.Array:
        """The probability of exceeding the value in the last place, whose own count has the variance V."""
        last = xp.asarray(places, self.knots.dtype)
        if places > _SHORT_LIST and len(self.knots) <= FEW_ROWS:
            return self._by_points(last)
        sd = xp.sqrt(xp.maximum(_interpolated(last, self.above, self.variance)[0], 0))
        chances = self._exceeding(last, sd, self.above)
        return chances if places > _SHORT_LIST else self._short_list(places, chances)

    def reversed(self) -> Counted:
        """With 1 the smallest."""
        return Counted.of(-self.knots[:, ::-1])

    def _exceeding(self, count: jax.Array, sd: Any, counts: jax.Array) -> jax.Array:
        """Each row's chance to exceed the value at which `counts` reaches a number with this mean and sd."""
        ends = (-_interpolated(count + sign * sd, counts, self.depths)[0] for sign in (-1, 1))
        return _exceeding(RowValues(self.knots, 1), *ends)

    def _by_points(self, last: jax.Array) -> jax.Array:
        """With fine points: at each, the chance that fewer than `last` of the other rows lie above it."""
        masses = xp.take(self.weights, self.kinds)
        own = xp.take(xp.cumsum(self.weights, axis=1), self.kinds) - masses / 2
        sd = xp.sqrt(xp.maximum(self.variance - own * (1 - own), 1e-6))
        return segment_sum(masses * ndtr((last - 0.5 - self.above + own) / sd), self.owners, len(self.knots))

    def _short_list(self, places: int, rough: jax.Array) -> jax.Array:
        """Draws for the leaders, against the largest of the others, which form a Poisson process."""
        count, dtype = len(self.knots), self.knots.dtype
        # Where the rough chance underflows, the rank still tells who leads.
        leaders = xp.argpartition(xp.where(rough > 0, -rough, self.mean), FEW)[:FEW]
        leaders = leaders[xp.argsort(self.mean[leaders])]
        is_other = segment_sum(xp.ones_like(leaders, dtype), leaders, count) == 0
        others = xp.cumsum(xp.take(self.weights, self.kinds) * xp.take(is_other, self.owners))
        arrivals = np.random.default_rng(0).exponential(size=(places, DRAWS)).cumsum(axis=0).astype(dtype)
        own = value_at(self.knots[leaders], xp.asarray(normal_draws(FEW), dtype))
        draws = xp.concatenate([own, -_interpolated(arrivals, others, self.depths)[0]])
        last = -xp.partition(-draws.T, places - 1, axis=1)[:, places - 1]
        chances = (own >= last).mean(axis=1, dtype=dtype)
        left = xp.maximum(places - chances.sum(), 0)
        shares = xp.where(is_other, self._exceeding(left, 0, others), 0)
        return segment_sum(chances, leaders, count) + shares * ratio(left, shares.sum(), 0)


@rowwise
def _depths(knots: RowValues, scores: RowValues) -> jax.Array:
    return -value_at(knots.values, scores.values)


@rowwise
def _exceeding(knots: RowValues, *ends: jax.Array) -> jax.Array:
    """P(θ > T) for an independent normal T, whose mean less and plus its sd are these ends."""
    high, low = (xp.clip(score_of(knots.values, end), -1e15, 1e15) for end in ends)
    return ndtr(-(high + low) / xp.hypot(2, high - low))


def _interpolated(value: Any, rising: jax.Array, *tables: jax.Array) -> list[jax.Array]:
    """`interp` for each table. NumPy's own would search again for each, and copy it."""
    index = xp.clip(xp.searchsorted(rising, value), 1, len(rising) - 1)
    before, *starts = (xp.take(x, index - 1) for x in (rising, *tables))
    part = xp.clip(ratio(value - before, xp.take(rising, index) - before, 0), 0, 1)
    return [start + part * (xp.take(x, index) - start) for x, start in zip(tables, starts, strict=True)]
