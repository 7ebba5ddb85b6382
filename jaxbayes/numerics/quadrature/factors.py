"""Factors made from other things: from any function with one peak, and from a factor on another scale."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.records import static
from jaxbayes.numerics.quadrature.integrand import Factor, Kinks, Landmarks, deviation
from jaxbayes.numerics.support import REAL, Support

# On a log or logit scale, no factor stays smooth over much more than this.
_WIDEST = 0.8


class Peak(Factor):
    """exp(log_height(source, u, support)), which rises to one peak, or towards one end of the line."""

    source: Any
    top: jax.Array
    """Where it is highest. This may be infinite."""
    centre: jax.Array
    width: jax.Array
    """Infinite in a row where the factor is absent."""
    log_height: Callable[[Any, jax.Array, Support], jax.Array] = static()
    support: Support = static()

    def landmarks(self) -> Landmarks:
        return Landmarks(self.centre, _capped(self.width, self.support), xp.zeros_like(self.width))

    def tail_exponent(self) -> jax.Array:
        return xp.where(self.width < np.inf, self.width + np.inf, 0)

    def log_reference(self, origin: jax.Array) -> jax.Array:
        return self._log(origin)

    def log_ratio(self, origin: jax.Array, base: jax.Array, offset: jax.Array) -> jax.Array:
        return self._log((origin + base) + offset) - self._log(origin)

    def ceiling(self, origin: jax.Array, edge: jax.Array, direction: jax.Array) -> jax.Array:
        return self._log(
            xp.where((self.top - origin - edge) * direction > 0, self.top, origin + edge)
        ) - self._log(origin)

    def _log(self, point: jax.Array) -> jax.Array:
        return xp.where(self.width < np.inf, self.log_height(self.source, point, self.support), 0)


class Warped(Factor):
    """A factor of a positive parameter or of a probability, as a function of its log or logit."""

    inner: Factor
    support: Support = static()

    @property
    def trusted(self) -> bool:  # type: ignore[override]
        return self.inner.trusted

    def landmarks(self) -> Landmarks:
        centre, width, inverse_df = self.inner.landmarks()
        centre, width = landmark_on_line(centre, width, self.support)
        return Landmarks(centre, _capped(width, self.support), inverse_df)

    def kinks(self) -> Kinks | None:
        kinks = self.inner.kinks()
        return kinks and kinks._replace(position=self.support.to_line(kinks.position))

    def log_normaliser(self) -> jax.Array | float:
        return self.inner.log_normaliser()

    def log_reference(self, origin: jax.Array) -> jax.Array:
        return self.inner.log_reference(self.support.from_line(origin))

    def log_ratio(self, origin: jax.Array, base: jax.Array, offset: jax.Array) -> jax.Array:
        centre, step = self._warp(origin, base + offset)
        return self.inner.log_ratio(centre, xp.zeros_like(centre), step)

    def ceiling(self, origin: jax.Array, edge: jax.Array, direction: jax.Array) -> jax.Array:
        return self.inner.ceiling(*self._warp(origin, edge), direction)

    def kink_terms(self, origin: jax.Array) -> tuple[jax.Array, jax.Array] | None:
        if self.inner.kinks():
            raise NotImplementedError(
                "this derivative through a kinked density on a log or logit scale is not available"
            )
        return None

    def _warp(self, origin: jax.Array, offset: jax.Array) -> tuple[jax.Array, jax.Array]:
        centre = self.support.from_line(origin)
        return centre, xp.exp(self.support.log_stretch(centre)) * deviation(
            self.support, origin, tame(offset)
        )


def landmark_on_line(centre: jax.Array, width: jax.Array, support: Support) -> tuple[jax.Array, jax.Array]:
    """A peak's position and width on the line. One near or past an end moves a width inside it."""
    margin = xp.minimum(xp.where(width < np.inf, width, 1), (support.high - support.low) / 4)
    centre = xp.clip(centre, support.low + margin, support.high - margin)
    return support.to_line(centre), width * xp.exp(-support.log_stretch(centre))


def tame(logs: jax.Array) -> jax.Array:
    """Logs or logits, limited to where the square of their exponential is finite."""
    limit = 0.45 * math.log(np.finfo(logs.dtype).max)
    return xp.clip(logs, -limit, limit)


def _capped(width: jax.Array, support: Support) -> jax.Array:
    return width if support == REAL else xp.where(width < np.inf, xp.minimum(width, _WIDEST), width)
