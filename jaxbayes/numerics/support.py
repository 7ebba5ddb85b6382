"""Intervals of the real line, and coordinates that cover them."""

import math
from typing import NamedTuple

import jax

from jaxbayes.core import xp


class Support(NamedTuple):
    """The interval from `low` to `high`. Either end may be infinite."""

    low: float
    high: float

    def __str__(self) -> str:
        return f"({self.low:g}, {self.high:g})"

    def covers(self, other: Support) -> bool:
        """Whether the other interval lies within this one."""
        return self.low <= other.low and other.high <= self.high

    @property
    def middle(self) -> float:
        """Some point well inside."""
        if math.isinf(self.low):
            return 0.0 if math.isinf(self.high) else self.high - 1
        return self.low + 1 if math.isinf(self.high) else (self.low + self.high) / 2

    def move(self, origin: jax.Array | float, offset: jax.Array) -> jax.Array:
        """The point at `offset` from `origin` on the identity, log or logit scale.

        Coordinates relative to a nearby origin keep full precision, and an origin at an end of
        the interval stays there without any infinite coordinate.
        """
        low, high = self
        if math.isinf(low):
            return origin + offset if math.isinf(high) else high - (high - origin) * xp.exp(-offset)
        if math.isinf(high):
            return low + (origin - low) * xp.exp(offset)
        decay = xp.exp(xp.where(offset > 0, -offset, offset))
        below = (origin - low) * xp.where(offset > 0, 1, decay)
        above = (high - origin) * xp.where(offset > 0, decay, 1)
        return low + (high - low) * below / (below + above)

    def offset(self, origin: jax.Array | float, point: jax.Array) -> jax.Array:
        """The inverse of `move`."""
        if self == REAL:
            return point - origin
        low, high = self
        above_low = 1 if math.isinf(low) else (point - low) / (origin - low)
        below_high = 1 if math.isinf(high) else (high - point) / (high - origin)
        return xp.log(above_low / below_high)

    def from_line(self, coordinate: jax.Array) -> jax.Array:
        """The inverse of `to_line`."""
        return self.move(self.middle, coordinate)

    def to_line(self, point: jax.Array) -> jax.Array:
        """A point's identity, log or logit; infinite at and beyond the ends."""
        return self.offset(self.middle, xp.clip(point, self.low, self.high))

    def log_stretch(self, point: jax.Array) -> jax.Array:
        """The log of the derivative of `move` in its offset, at the point it reached."""
        gaps = [xp.log(abs(point - end)) for end in self if math.isfinite(end)]
        length = math.log(self.high - self.low) if len(gaps) == 2 else 0
        return sum(gaps, xp.zeros_like(point)) - length


REAL = Support(-math.inf, math.inf)
POSITIVE = Support(0.0, math.inf)
UNIT = Support(0.0, 1.0)
