"""Where to put the components of a learned prior, judged from each row's own estimate."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import distributions
from jaxbayes.core.devices import Shares
from jaxbayes.core.layout import per_event
from jaxbayes.distributions import Distribution
from jaxbayes.distributions.centred import Hyper
from jaxbayes.families.likelihood import ExponentialLikelihood, Likelihood
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.median import weighted_median
from jaxbayes.numerics.tallies import Sample, stratified

MAX_SCALES = 64
_BINS = 2**13


class Estimates(NamedTuple):
    """Rough estimates and their errors. Where there is none, they are 0 and infinite."""

    centre: jax.Array
    width: jax.Array

    @classmethod
    def of(cls, data: Likelihood, keep: jax.Array) -> "Estimates":
        """Those of the rows to keep."""
        centre, width = data.only(keep).rough()
        keep = per_event(keep, len(data.event_shape))
        return cls(jnp.where(keep, centre, 0), jnp.where(keep, width, jnp.inf))

    @property
    def known(self) -> jax.Array:
        """Which rows have an estimate."""
        return self.width < jnp.inf

    def span(self) -> jax.Array:
        """The least and the greatest estimate, on the last axis. With none, the whole line."""
        ends = [sign * jnp.where(self.known, sign * self.centre, -jnp.inf).max(axis=0) for sign in (-1, 1)]
        return jnp.sort(jnp.stack(ends, axis=-1))

    def sample(self, origin: jax.Array, size: int) -> Sample:
        """A sample that keeps the rows that are farthest from the origin."""
        distance = abs(self.centre - origin) / self.width
        return stratified(distance.reshape(len(distance), -1).max(axis=1), size)

    def scale_range(self, mode: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A scale too small to tell from zero, and one larger than any effect."""
        # A very precise row needs no scale far below its own effect, and none if it lies at the mode.
        effects = jnp.where(abs(self.centre - mode) > self.width, abs(self.centre - mode), jnp.inf)
        finest = jnp.where(self.known.any(), self.width.min(), 1) / 10
        finest = jnp.maximum(finest, jnp.where(effects.min() < jnp.inf, effects.min() / 1000, 0))
        width = jnp.where(self.known, self.width, 0)
        excess = jnp.where(self.known, (self.centre - mode) ** 2 - width**2, 0).max()
        return finest, 2 * jnp.sqrt(jnp.maximum(excess, (4 * finest) ** 2))

    def binned(self, counts: jax.Array) -> tuple["Estimates", jax.Array]:
        """Few enough rows to sort: each bin's least estimate and error, and its count, whatever the order.

        Bins widen with their distance from the median. The greatest estimate has one of its own.
        """
        if len(counts) <= _BINS:
            return self, counts
        low, high = jax.lax.stop_gradient(jnp.where(self.known.any(), self.span(), 0))
        heights = jnp.where(self.known, jax.lax.stop_gradient(self.centre) - low, 0)
        middle = weighted_median(heights, counts)
        unit = jnp.maximum(jnp.minimum(self.width.min(), high - low + 1), (high - low) * 1e-12)
        first, last, places = (jnp.arcsinh((x - middle) / unit) for x in (0, high - low, heights))
        bins = (ratio(places - first, last - first, 0) * (_BINS - 1)).astype(int).clip(0, _BINS - 2)
        bins = jnp.where(heights == high - low, _BINS - 1, bins)

        def reduce(share: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            index, *least, count = share
            parts = (jax.ops.segment_min(x, index, _BINS) for x in least)
            return tuple(x[None] for x in (*parts, jax.ops.segment_sum(count, index, _BINS)))

        rows = bins, jnp.where(self.known, self.centre, jnp.inf), self.width, counts
        centres, widths, totals = Shares.of(rows, len(counts)).map(reduce, rows)
        width = widths.min(axis=0)
        return Estimates(jnp.where(width < jnp.inf, centres.min(axis=0), 0), width), totals.sum(axis=0)

    def densest(self, counts: jax.Array) -> jax.Array:
        """The middle of the shortest interval that holds more than a quarter of the rows."""
        rows, counts = self.binned(counts)
        values, counts = jax.lax.sort((jnp.where(rows.known, rows.centre, jnp.inf), counts), num_keys=1)
        reached = jnp.cumsum(counts)
        ends = jnp.searchsorted(reached, reached - counts + reached[-1] / 4, side="right")
        lengths = values.at[ends].get(mode="fill", fill_value=jnp.inf) - values
        lengths = jnp.where(lengths < jnp.inf, lengths, jnp.inf)
        # Rounded data have many equal lengths, among which the last digits must not choose.
        first = jnp.argmax(lengths <= lengths.min() + self.width.min() / 1000)
        return jnp.where(self.known.any(), values[first] + lengths[first] / 2, 0)

    def grid(self, size: int, fallback: float) -> tuple[jax.Array, jax.Array]:
        """Points that span the estimates, and the spacing wherever it is too wide for their errors.

        Half the points go where the distinct estimates are, and half are spread evenly in units of the
        errors.
        """
        known = self.known
        last = jnp.where(known.any(), jnp.where(known, self.centre, -jnp.inf).max(), fallback)
        centre, width = jnp.append(jnp.where(known, self.centre, last), last), jnp.append(self.width, jnp.inf)
        centre, width = jax.lax.sort((centre, width), num_keys=2)
        gaps = jnp.diff(centre)
        shares = jnp.minimum(gaps / jnp.minimum(width[1:], width[:-1]), 2), jnp.sign(gaps)
        mass = jnp.cumsum(sum(ratio(share, share.sum(), 0) for share in shares)) / 2
        mass, places = jnp.append(0, mass), jnp.linspace(0, 1, size, dtype=mass.dtype)
        points = jnp.interp(places, mass, centre).at[-1].set(last)
        steps = jnp.pad(jnp.diff(points), 1)
        spacing = jnp.maximum(steps[1:], steps[:-1])
        # The least error among the rows on either side of each point, and those that lie nearest to it.
        after = jnp.clip(jnp.searchsorted(mass, places, side="right"), 1, len(mass) - 1)
        error = jnp.minimum(width[after - 1], width[after])
        error = error.at[jnp.round(mass * (size - 1)).astype(int)].min(width)
        return points, jnp.where(spacing > error, spacing, 0)


def scale_count(finest: jax.Array, top: jax.Array) -> jax.Array:
    """How many scales, a factor of √2 apart, reach from the top to the finest."""
    return jnp.minimum(jnp.ceil(2 * jnp.log2(top / finest) - 1e-4) + 1, MAX_SCALES)


def scale_grid(finest: jax.Array, top: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Rising scales, and which of them are needed. A vast range is covered in longer steps."""
    step = jnp.maximum(math.log(2) / 2, jnp.log(top / finest) / (MAX_SCALES - 1))
    below = jnp.arange(size - 1, -1, -1, dtype=top.dtype)
    return top * jnp.exp(-step * below), below < scale_count(finest, top)


def canonical_covariances(size: int) -> np.ndarray:
    """Independent effects, an effect on each outcome alone, equal effects, and correlated effects."""
    identity = np.eye(size)
    shared = [correlation + (1 - correlation) * identity for correlation in (1, 0.25, 0.5, 0.75)]
    return np.stack([identity, *map(np.diag, identity), *shared])


def kernels(data: Likelihood, points: jax.Array, spacing: jax.Array) -> Distribution:
    """A prior at each point, just wide enough to overlap its neighbours. No spacing gives a point mass."""
    if not isinstance(data, ExponentialLikelihood):
        return distributions.Normal.unchecked(loc=points, scale=spacing / 2)
    # At an end of the support only a point mass has its mean, so move in a little.
    low, high = data.support
    margin = spacing / 4
    points = jnp.clip(points, low + margin, high - margin)
    dispersion = ratio((spacing / 2) ** 2, data.unit_variance(points), 0)
    if data.form.extra_weight:
        dispersion = jnp.minimum(dispersion, 0.2)  # beyond this, the tail is too heavy to have a variance
    return data.form.from_hyper(Hyper(points, dispersion))
