"""Which values lie beyond a threshold, with control of the share of wrong claims."""

from typing import Any, Self

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.loops import branch
from jaxbayes.core.precision import ArrayLike, as_array, cached, public
from jaxbayes.core.records import Node, describe, static
from jaxbayes.core.rules import enforce, measurement, within
from jaxbayes.core.summaries import row_method
from jaxbayes.distributions import Distribution
from jaxbayes.numerics.support import UNIT
from jaxbayes.numerics.tails import running_mean

SIGNS = {"both": 0, "above": 1, "below": -1}


class Hits(Node):
    """For each value, the claim that it lies above or below a threshold, and the chance that this is wrong.

    Example:
        >>> from jaxbayes.distributions import Normal
        >>> Hits.of(Normal([-3, 0.5, 4], 1), 0).at(0.05)
        array([-1.,  0.,  1.])
    """

    direction: jax.Array
    """1 where a value is likelier to lie above the threshold than below it, and otherwise -1."""
    log_lfsr: jax.Array
    side: str = static()

    documented = "at direction lfsr log_lfsr s_value"

    @classmethod
    def of(cls, marginals: Distribution, threshold: ArrayLike, side: str = "both") -> Self:
        """The claims about these distributions. `side` is "both", "above" or "below"."""
        sign, threshold = sign_of(side, *SIGNS), as_array(threshold)
        enforce(measurement("threshold", threshold))
        direction, not_above, not_below = _claims(marginals, threshold)
        log_floor = getattr(marginals, "log_error_floor", lambda _: -np.inf)(threshold)

        def log_lfsr(not_above: Any, not_below: Any, floor: Any) -> jax.Array:
            wrong = xp.minimum(not_above, not_below) if sign == 0 else not_above if sign > 0 else not_below
            return xp.minimum(xp.maximum(wrong, floor), 0)

        return cls(direction, public(log_lfsr)(not_above, not_below, log_floor), side)

    @cached
    def lfsr(self) -> jax.Array:
        """The local false sign rate: P(θ ≤ t) for a claim of above, and P(θ ≥ t) for one of below."""
        return xp.exp(self.log_lfsr)

    @cached
    def s_value(self) -> jax.Array:
        """The expected share of wrong claims among all those whose `lfsr` is at most this one's."""
        return running_mean(self.lfsr)

    def at(self, rate: ArrayLike) -> jax.Array:
        """The `direction` in the longest list with at most this expected share wrong, and 0 outside it."""
        enforce(within("rate", as_array(rate), UNIT))
        return public(_listed)(self.direction, self.s_value, as_array(rate), float(SIGNS[self.side]))

    def __repr__(self) -> str:
        return describe("Hits", {"direction": self.direction, "s_value": self.s_value})


def sign_of(side: str, *allowed: str) -> int:
    """1 for above, -1 for below and 0 for both."""
    if side not in allowed:
        raise ValueError(f"side must be one of {', '.join(map(repr, allowed))}, but got {side!r}")
    return SIGNS[side]


@public
def population_mean(prior: Distribution) -> jax.Array:
    """The prior's mean, or its median if it has none."""
    mean = prior.mean
    has_mean = xp.isfinite(mean)
    return branch(has_mean.all(), lambda: mean, lambda: xp.where(has_mean, mean, prior.quantile(0.5)))


@row_method
def _claims(marginals: Distribution, threshold: jax.Array) -> tuple[jax.Array, ...]:
    """The direction, log P(θ ≤ t) and log P(θ ≥ t)."""
    below, at, above = marginals._sides(xp.asarray(threshold))
    direction = xp.where(above > below, 1, -xp.ones_like(above))
    found = direction, xp.logaddexp(below, at), xp.logaddexp(above, at)
    return tuple(marginals._unless_invalid(xp.where(xp.isnan(threshold), np.nan, x)) for x in found)


def _listed(direction: jax.Array, s_value: jax.Array, rate: jax.Array, sign: Any) -> jax.Array:
    """A one-sided list leaves out the rows that point the other way, whatever their s-values."""
    return xp.where((s_value <= rate) & (direction != -sign), direction, 0)
