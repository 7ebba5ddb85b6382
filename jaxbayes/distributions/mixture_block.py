"""The arithmetic of a mixture, for one block of rows. Arrays are (components, rows, *event).

The components are reached through `by_rows`, so on host data no program depends on their number.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.layout import per_event
from jaxbayes.core.records import map_numbers, on_host
from jaxbayes.core.summaries import by_rows
from jaxbayes.distributions.base import Distribution
from jaxbayes.numerics.elementary import log_sum_exp
from jaxbayes.numerics.support import Support
from jaxbayes.numerics.tails import Sides


class MixtureBlock(NamedTuple):
    """Weights that sum to one, and the components. Each part holds a run of components of one kind."""

    weights: jax.Array
    parts: tuple[Any, ...]
    log_weights: jax.Array | None = None
    """Left by `reweighted`, since a weight that underflows may still hold most of a far tail."""

    def each(self, function: Callable[[Any], jax.Array]) -> jax.Array:
        """The function's value for every component."""
        values = [function(part) for part in self.parts]
        if len(values) == 1:
            return values[0]
        rest = xp.broadcast_shapes(*(x.shape[1:] for x in values))
        return xp.concatenate([xp.broadcast_to(x, x.shape[:1] + rest) for x in values])

    def several(self, function: Callable[[Any], Any]) -> list[jax.Array]:
        """`each`, for a function that gives a tuple."""
        results = self._replace(parts=tuple(map(function, self.parts)))
        return [results.each(operator.itemgetter(i)) for i in range(len(results.parts[0]))]

    def average(self, values: jax.Array) -> jax.Array:
        """The weighted mean over components. One without weight may hold anything."""
        weights, finite = per_event(self.weights, values.ndim - 2), xp.isfinite(values)
        if on_host(finite) and finite.all():
            return xp.sum(weights * values, axis=0)
        weights = xp.where(finite, weights, xp.stop_gradient(weights))
        return xp.sum(weights * xp.where((weights > 0) | finite, values, 0), axis=0)

    def reweighted(self, log_factors: jax.Array) -> tuple[MixtureBlock, jax.Array]:
        """The weights times the factors, normalised, and the log of what they summed to."""
        peak = xp.stop_gradient(xp.max(xp.where(self.weights > 0, log_factors, -np.inf), axis=0))
        # An infinite peak leaves the components that reach it.
        regular = xp.isfinite(peak)
        ceiling = 0.5 * math.log(np.finfo(peak.dtype).max)
        excess = xp.minimum(xp.where(regular, log_factors - peak, 0), ceiling)
        weights = self.weights * xp.where(~regular & (log_factors < peak), 0, xp.exp(excess))
        total = weights.sum(axis=0)
        logs = self._logs() + xp.where(regular, log_factors - peak, xp.where(log_factors < peak, -np.inf, 0))
        logs = xp.where(self._logs() > -np.inf, logs - xp.log(total), -np.inf)
        return MixtureBlock(weights * (1 / total), self.parts, logs), peak + xp.log(total)

    def moments(self) -> tuple[jax.Array, jax.Array]:
        """The mean, and the variance: that within components plus that between them."""
        return self.combined(*self.component_moments())

    def component_moments(self) -> list[jax.Array]:
        """Each component's mean and variance."""
        return self.several(_moments)

    def combined(self, means: jax.Array, variances: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The `moments`, from the components'."""
        rough = xp.stop_gradient(self.average(means))
        rough = xp.where(xp.isfinite(rough), rough, 0)
        shift = self.average(means - rough)
        spread = variances + (means - (rough + shift)) ** 2
        return rough + shift, xp.where(xp.isinf(shift), np.inf, self.average(spread))

    def log_prob(self, value: jax.Array) -> jax.Array:
        """The log density: infinite at a point mass."""
        return self.reweighted(self.each(lambda part: _log_prob(part, value[None])))[1]

    def cdf(self, value: jax.Array) -> jax.Array:
        """The probability of a value at most this large."""
        return xp.minimum(self.average(self.component_cdfs(value)), 1)

    def component_cdfs(self, value: jax.Array) -> jax.Array:
        """Each component's `cdf`."""
        return self.each(lambda part: _cdf(part, value[None]))

    def sides(self, value: jax.Array) -> Sides:
        """The mass on each side of a value."""
        logs = per_event(self._logs(), value.ndim - 1)
        terms = (logs + side for side in self.several(lambda part: _sides(part, value[None])))
        return Sides(*(log_sum_exp(xp.where(logs == -np.inf, logs, x), 0) for x in terms))

    def ends(self) -> tuple[jax.Array, jax.Array]:
        """The quantiles at 0 and 1."""
        low, high = self.several(_ends)
        live = per_event(self.weights > 0, low.ndim - 2)
        return xp.where(live, low, np.inf).min(axis=0), xp.where(live, high, -np.inf).max(axis=0)

    def choose(self, uniforms: jax.Array) -> jax.Array:
        """The component that each uniform, of shape (draws, rows), falls in."""
        bounds = xp.cumsum(self.weights, axis=0)
        return xp.sum(bounds[:-1, None] < uniforms * bounds[-1], axis=0)

    def sample(self, key: jax.Array, uniforms: jax.Array) -> jax.Array:
        """Draws of shape (draws, rows, *event). The uniforms, (draws, rows), choose the components."""
        chosen, draws, first = self.choose(uniforms), xp.zeros((), self.weights.dtype), 0
        for part, part_key in zip(self.parts, jax.random.split(key, len(self.parts)), strict=True):
            drawn = pick(part, chosen - first)._sample(part_key, chosen.shape + part.event_shape)
            draws = xp.where(per_event(chosen >= first, len(part.event_shape)), drawn, draws)
            first += part.batch_shape[0]
        return draws

    def _logs(self) -> jax.Array:
        if self.log_weights is not None:
            return self.log_weights
        return xp.where(self.weights > 0, xp.log(xp.where(self.weights > 0, self.weights, 1)), -np.inf)


@by_rows
def _moments(part: Distribution) -> tuple[jax.Array, jax.Array]:
    return _on_cells(part, part._mean(), part._variance())


@by_rows
def _ends(part: Distribution) -> tuple[jax.Array, jax.Array]:
    return _on_cells(part, *part._ends())


_log_prob = by_rows(lambda part, value: part._log_prob(value))
_cdf = by_rows(lambda part, value: part._cdf(value))
_sides = by_rows(lambda part, value: part._sides(value))


def _on_cells(part: Distribution, first: Any, second: Any) -> tuple[jax.Array, jax.Array]:
    shape = part.batch_shape + part.event_shape
    return xp.broadcast_to(first, shape), xp.broadcast_to(second, shape)


def pick[D: Distribution](part: D, index: jax.Array) -> D:
    """A part's components at an index of shape (draws, rows)."""
    return map_numbers(lambda x, event_ndim: take(x, per_event(index, event_ndim), 0), part)


def take(array: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    """`take_along_axis`, where an index is clipped so that a shared parameter serves every component."""
    return xp.take_along_axis(array, xp.clip(index, 0, array.shape[axis] - 1), axis)


def hull(parts: tuple[Distribution, ...]) -> Support:
    """The least interval that holds the support of each."""
    return Support(min(part.support.low for part in parts), max(part.support.high for part in parts))
