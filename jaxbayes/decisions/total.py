"""A weighted sum of values that are independent given what they share."""

from typing import Any, Self

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.layout import per_event
from jaxbayes.core.precision import ArrayLike, as_array, epsilon
from jaxbayes.core.records import describe, events
from jaxbayes.core.rules import enforce, finite
from jaxbayes.core.summaries import row_method, uses_xp
from jaxbayes.decisions.knots import normal_draws, score_of, scores, value_at
from jaxbayes.distributions import Distribution
from jaxbayes.numerics.elementary import ratio, safe_sqrt
from jaxbayes.numerics.roots import implicit_root, locate_root
from jaxbayes.numerics.tails import ndtr, ndtri

SHAPE_SCORES = scores(513)


@uses_xp
class Total(Distribution):
    """Σ wᵢ θᵢ. With probability πₖ it is mₖ + sₖ Z, where Z has mean 0 and variance 1.

    The nodes k are values of what the rows share, and lie on the last axis.

    Example:
        >>> Total.of_nodes([0.5, 0.5], [-3, 3], [4, 4]).sd
        np.float64(5.0)
    """

    weights: jax.Array = events(1)
    means: jax.Array = events(1)
    sds: jax.Array = events(1)
    shape: jax.Array = events(1)
    """The knots of Z."""
    bounds: jax.Array = events(1)
    """The least and the greatest possible total, which the normal part of Z would pass."""
    excess_variance: jax.Array
    """Infinite if the tail of what is shared is too heavy for a variance, and otherwise zero."""

    documented = "exceeds"

    @classmethod
    def of_nodes(cls, weights: ArrayLike, means: ArrayLike, sds: ArrayLike) -> Self:
        """A total that is normal at each node. The weights sum to one."""
        fields = weights, means, sds, scores(2), [-np.inf, np.inf], 0.0
        return cls(*map(as_array, fields))

    @classmethod
    def of_shape(cls, mean: jax.Array, scale: jax.Array, shape: jax.Array) -> Self:
        """mean + scale Z, where Z has these quantiles at `SHAPE_SCORES`. The scale is reported as the sd."""
        normal = cls.of_nodes(xp.ones_like(mean, shape=1), mean[..., None], scale[..., None])
        return normal.replace(shape=shape)

    @row_method
    def exceeds(self, threshold: ArrayLike) -> jax.Array:
        """The probability of a total above the threshold."""
        return self._average(ndtr(-self._scores(xp.asarray(threshold))))

    def __repr__(self) -> str:
        return describe("Total", {"mean": self.mean, "sd": self.sd})

    def _average(self, values: jax.Array) -> jax.Array:
        return xp.sum(self.weights * xp.where(self.weights > 0, values, 0), axis=-1)

    def _mean(self) -> jax.Array:
        return self._average(self.means)

    def _variance(self) -> jax.Array:
        mean = self._mean()
        spread = self._average(self.sds**2 + (self.means - per_event(mean, 1)) ** 2)
        return xp.where(xp.isinf(mean), np.inf, spread) + self.excess_variance

    def _scores(self, value: jax.Array) -> jax.Array:
        """At each node, the normal score of the cdf. Rounding must not put a value below its point mass."""
        gap, sds = per_event(value, 1) - self.means, self.sds
        gap = gap + xp.stop_gradient(4 * epsilon(sds) * (abs(self.means) + 16 * sds))
        score = score_of(self.shape[..., None, :], ratio(gap, sds, 0))
        score = xp.where(sds == 0, xp.where(gap < 0, -np.inf, np.inf), score)
        value, (low, high) = per_event(value, 1), (self.bounds[..., :1], self.bounds[..., 1:])
        score = xp.where(value < low, -np.inf, xp.where(value >= high, np.inf, score))
        return xp.where(xp.isnan(gap), np.nan, score)

    def _cdf(self, value: jax.Array) -> jax.Array:
        return self._average(ndtr(self._scores(value)))

    def _quantile(self, probability: jax.Array) -> jax.Array:
        """By bisection, between the nodes' own quantiles."""
        own = self.means + self.sds * value_at(self.shape, per_event(ndtri(probability), 1))
        own = xp.where(self.sds < np.inf, xp.clip(own, self.bounds[..., :1], self.bounds[..., 1:]), np.nan)
        if own.shape[-1] == 1:
            return own[..., 0]

        def gap(value: jax.Array) -> jax.Array:
            return self._cdf(value) - probability

        low, high = xp.stop_gradient((own.min(axis=-1), own.max(axis=-1)))
        root = locate_root(lambda x: (gap(x), 0 * x), (low + high) / 2, (high - low) / 4)
        # A root at a point mass must not be rounded to just below it.
        return implicit_root(gap, xp.minimum(root + 8 * epsilon(root) * (abs(root) + high - low), high))


def shape_of_sum(knots: jax.Array, sds: jax.Array) -> jax.Array:
    """The knots of a sum of independent terms, whose means are 0 and whose variances add up to at most 1.

    A normal term makes up the rest. Seeded draws give only the difference from a sum of normals with the
    same sds, so normal terms, or a single term, have no sampling error.
    """
    draws = normal_draws(len(knots) + 1).astype(knots.dtype)
    rest = 1 - (sds**2).sum()
    rest = safe_sqrt(xp.where(rest > 256 * epsilon(rest), rest, 0)) * draws[0]
    actual = xp.sort(rest + value_at(knots, xp.asarray(draws[1:])).sum(axis=0))
    normal = xp.sort(rest + (sds[:, None] * draws[1:]).sum(axis=0))
    wanted: Any = SHAPE_SCORES.astype(knots.dtype)
    return wanted + xp.interp(wanted, normal, actual - normal)


def term_weights(weights: ArrayLike, rows: tuple[int, ...], event: tuple[int, ...]) -> jax.Array:
    """A total's weights, broadcast to `rows + event`. A weight for a row serves all its components."""
    given = as_array(weights)
    enforce(finite("weights", given))
    own = np.shape(given)
    shape = own if len(own) > len(rows) else (1,) * (len(rows) - len(own)) + own + (1,) * len(event)
    if len(shape) != len(rows + event) or any(
        x not in (1, n) for x, n in zip(shape, rows + event, strict=True)
    ):
        raise ValueError(f"weights of shape {own} do not match values of shape {rows + event}")
    return xp.broadcast_to(xp.reshape(given, shape), rows + event)
