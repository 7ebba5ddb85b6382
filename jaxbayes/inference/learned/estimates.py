"""Each row's own estimate, and the summaries of these that place a learned prior's components."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxbayes import likelihoods
from jaxbayes.core import xp
from jaxbayes.core.devices import Shares
from jaxbayes.core.layout import per_event
from jaxbayes.core.programs import jit_on_device, to_host, with_dtype
from jaxbayes.core.rows import Rows
from jaxbayes.core.summaries import by_rows
from jaxbayes.distributions import AdaptiveShrinkage
from jaxbayes.distributions.layouts import SpikeAndSlab
from jaxbayes.families.likelihood import Likelihood
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.median import weighted_median
from jaxbayes.numerics.sparse import segment_sum

_BINS = 2**13

_rough = by_rows(lambda data: data.rough())


def _summary[F: Callable[..., Any]](method: F) -> F:
    """A small result of all the rows, on the host unless it is traced. It is compiled only for JAX arrays."""
    compute = jit_on_device(method)

    @functools.wraps(method)
    def call(*args: Any) -> Any:
        return with_dtype(to_host(compute(*args)), args[0].centre.dtype)

    return cast(F, call)


class RoughEstimates(NamedTuple):
    """Each row's estimate, its standard error and its count. Without an estimate, they are 0 and infinite."""

    centre: jax.Array
    width: jax.Array
    counts: jax.Array

    @classmethod
    def of(cls, data: Likelihood, counts: jax.Array) -> RoughEstimates:
        """Those of the flat rows that count. The others must hold harmless values."""
        (centre, width), keep = _rough(data), per_event(counts != 0, len(data.event_shape))
        return cls(xp.where(keep, centre, 0), xp.where(keep, width, np.inf), counts)

    @property
    def known(self) -> jax.Array:
        """Which rows have an estimate."""
        return self.width < np.inf

    def of_outcome(self, index: int | jax.Array) -> tuple[Rows, RoughEstimates]:
        """One outcome of vectors, as normal data."""
        counts = xp.where(self.known[:, index], self.counts, 0)
        own = RoughEstimates(self.centre[:, index], self.width[:, index], counts)
        data = likelihoods.Normal.unchecked(estimate=own.centre, se=own.width)
        return Rows(data.only(counts != 0), counts), own

    @_summary
    def span(self) -> jax.Array:
        """The least and the greatest estimate, on the last axis. With none, the whole line."""
        low, high = (xp.where(self.known, self.centre, end) for end in (np.inf, -np.inf))
        return xp.sort(xp.stack([low.min(axis=0), high.max(axis=0)], axis=-1))

    @_summary
    def typical_error(self) -> jax.Array:
        """The geometric mean of the standard errors."""
        counts = xp.where(self.known, per_event(self.counts, self.width.ndim - 1), 0)
        logs = xp.log(xp.where(self.known, self.width, 1))
        return xp.stop_gradient(xp.exp(ratio((counts * logs).sum(), counts.sum(), 0)))

    @_summary
    def median_error(self) -> jax.Array:
        """The median standard error. Unlike `typical_error`, it has a limit as a few rows become exact."""
        return self._median(self.width)

    @_summary
    def typical_distance(self, origin: jax.Array) -> jax.Array:
        """The median of √((estimate - origin)² + se²)."""
        return self._median(xp.hypot(self.centre - origin, xp.where(self.known, self.width, 1)))

    def distances(self, origin: jax.Array) -> jax.Array:
        """How many errors each row is from the origin, in its farthest outcome."""
        distances = abs(self.centre - xp.asarray(origin, self.centre.dtype)[None]) / self.width
        return distances.reshape(len(distances), -1).max(axis=1)

    @_summary
    def mode_and_scales(self, layout: AdaptiveShrinkage | SpikeAndSlab) -> tuple[jax.Array, ...]:
        """The mode, a scale too small to tell from zero, and one larger than any effect.

        If the mode is to be fitted, this gives its starting value, and scales that suit any final one.
        """
        if not layout.fit_mode:
            return layout.mode, *self._scale_range(layout.mode)
        start, precision = self._binned()._densest(), (self.width.min() / self.width) ** 2
        mean = start + ratio(self._average(precision * (self.centre - start)), self._average(precision), 0)
        return xp.stop_gradient(start), self._scale_range(start)[0], self._scale_range(mean)[1]

    @_summary
    def points(self, places: jax.Array, fallback: float) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Points from the least estimate to the greatest, their spacing, and the least error near each.

        The places rise evenly from 0 to 1. Half the points go where the distinct estimates are, and half are
        spread evenly in units of the errors. With no estimate, all are at the fallback.
        """
        rows, size = self._binned(), len(places)
        last = xp.where(rows.known.any(), xp.where(rows.known, rows.centre, -np.inf).max(), fallback)
        centre = xp.append(xp.where(rows.known, rows.centre, last), last)
        width = xp.pad(rows.width, (0, 1), constant_values=np.inf)
        order = xp.lexsort((width, centre))
        centre, width = centre[order], width[order]
        gaps = xp.diff(centre)
        shares = xp.minimum(gaps / xp.minimum(width[1:], width[:-1]), 2), xp.sign(gaps)
        mass = xp.pad(xp.cumsum(sum(ratio(share, share.sum(), 0) for share in shares)) / 2, (1, 0))
        points = xp.where(places < 1, xp.interp(places, mass, centre), last)
        steps = xp.pad(xp.diff(points), 1)
        spacing = xp.maximum(steps[1:], steps[:-1])
        # The least error among the rows on either side of each point, and those that lie nearest to it.
        after = xp.clip(xp.searchsorted(mass, places, side="right"), 1, len(mass) - 1)
        nearest = _least_in_bins(width, xp.round(mass * (size - 1)).astype(np.int32).clip(0, size - 1), size)
        error = xp.minimum(xp.minimum(width[after - 1], width[after]), nearest)
        return points, spacing, error

    def _average(self, values: jax.Array) -> jax.Array:
        return ratio((self.counts * xp.where(self.counts != 0, values, 0)).sum(), self.counts.sum(), 0)

    def _median(self, values: jax.Array) -> jax.Array:
        counts = xp.where(self.known, per_event(self.counts, values.ndim - 1), 0)
        return weighted_median(xp.where(self.known, values, 1).ravel(), counts.ravel())

    def _scale_range(self, mode: jax.Array) -> tuple[jax.Array, jax.Array]:
        # A very precise row needs no scale far below its own effect, and none if it lies at the mode.
        effects, known = abs(self.centre - mode), self.known
        least = xp.where(effects > self.width, effects, np.inf).min()
        finest = xp.where(known.any(), self.width.min(), 1) / 10
        finest = xp.maximum(finest, xp.where(least < np.inf, least / 1000, 0))
        excess = xp.where(known, effects**2 - xp.where(known, self.width, 0) ** 2, 0).max()
        return finest, 2 * xp.sqrt(xp.maximum(excess, (4 * finest) ** 2))

    def _binned(self) -> RoughEstimates:
        """Few enough rows to sort: each bin's least estimate and error, and its count, whatever the order.

        Bins widen with their distance from the median. The greatest estimate has one of its own.
        """
        if len(self.counts) <= _BINS:
            return self
        low, high = xp.stop_gradient(xp.where(self.known.any(), self.span(), 0))
        heights, length = xp.where(self.known, xp.stop_gradient(self.centre) - low, 0), high - low
        middle = weighted_median(heights, self.counts)
        unit = xp.where(length > 0, xp.clip(self.width.min(), length * 1e-12, length), 1)
        first, last, places = (xp.arcsinh((x - middle) / unit) for x in (0, length, heights))
        bins = (ratio(places - first, last - first, 0) * (_BINS - 1)).astype(np.int32).clip(0, _BINS - 2)
        bins = xp.where(heights == length, _BINS - 1, bins)

        def reduce(share: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            index, *least, counts = share
            parts = *(_least_in_bins(x, index, _BINS) for x in least), segment_sum(counts, index, _BINS)
            return tuple(x[None] for x in parts)

        rows = bins, xp.where(self.known, self.centre, np.inf), self.width, self.counts
        centres, widths, totals = Shares.of(rows, len(bins)).map(reduce, rows)
        width = widths.min(axis=0)
        return RoughEstimates(xp.where(width < np.inf, centres.min(axis=0), 0), width, totals.sum(axis=0))

    def _densest(self) -> jax.Array:
        """The middle of the shortest interval that holds more than a quarter of the rows."""
        values = xp.where(self.known, self.centre, np.inf)
        order = xp.argsort(values, stable=True)
        values, counts = values[order], self.counts[order]
        reached = xp.cumsum(counts)
        ends = xp.searchsorted(reached, reached - counts + reached[-1] / 4, side="right")
        lengths = xp.pad(values, (0, 1), constant_values=np.inf)[ends] - xp.where(values < np.inf, values, 0)
        # Rounded data have many equal lengths, among which the last digits must not choose.
        first = xp.argmax(lengths <= lengths.min() + self.width.min() / 1000)
        return xp.where(self.known.any(), values[first] + lengths[first] / 2, 0)


def _least_in_host_bins(values: np.ndarray, bins: np.ndarray, count: int) -> np.ndarray:
    least = np.full(count, np.inf, values.dtype)
    np.minimum.at(least, bins, values)
    return least


_least_in_bins = xp.either(_least_in_host_bins, jax.ops.segment_min)
