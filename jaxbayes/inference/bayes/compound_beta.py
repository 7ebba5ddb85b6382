"""The distribution of a share that has no count, under a Dirichlet whose mean is uncertain.

Given the mean, the share is Beta(a, A - a), and P(share < x) is about exp(-a ℓ) for small x, where ℓ is
-log(A x) less Euler's constant. If a is gamma with shape s and scale c, the average of that is (1 + c ℓ)^-s.
No beta has so heavy a tail: at s = ½ and c = 1, the one of equal variance has 26% below its 2.5% quantile.
"""

from typing import Self

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.precision import epsilon
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions import Beta
from jaxbayes.numerics.elementary import ratio


@uses_xp
class CompoundBeta(Beta, init=False):
    """A beta whose cdf at ℓ > 0 is read at log(1 + c ℓ) / c. It serves for the cdf and the quantiles only."""

    knee: jax.Array
    """The share at which ℓ is zero."""
    scale: jax.Array
    """c."""

    @classmethod
    def of(cls, beta: Beta, mean_error: jax.Array) -> Self:
        """From the beta of equal variance, and 1 / s. Of that beta's dispersion, about 1 - c is 1 / A."""
        scale = ratio(beta.centre * mean_error, beta.dispersion, 0)
        knee = xp.where(scale > epsilon(scale), beta.dispersion * xp.maximum(1 - scale, 0), 0)
        knee = xp.minimum(knee, 1) * np.exp(-np.euler_gamma).item()
        return cls.unchecked(centre=beta.centre, dispersion=beta.dispersion, knee=knee, scale=scale)

    def _to_line(self, value: jax.Array) -> tuple[jax.Array, jax.Array]:
        is_low, depth, scale = self._depth(value)
        shallower = xp.log1p(scale * depth) / scale
        point, log_stretch = super()._to_line(xp.where(is_low, self.knee * xp.exp(-shallower), value))
        return point, log_stretch + shallower - depth + scale * shallower

    def _from_line(self, coordinate: jax.Array) -> jax.Array:
        value = super()._from_line(coordinate)
        is_low, depth, scale = self._depth(value)
        deeper = xp.expm1(xp.minimum(scale * depth, 10)) / scale  # beyond that the share underflows
        return xp.where(is_low, self.knee * xp.exp(-deeper), value)

    def _depth(self, value: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Where a value is in the tail, with ℓ and c there, and 0 and 1 elsewhere."""
        is_low = (value > 0) & (value < self.knee)
        knee, value, scale = (xp.where(is_low, x, 1) for x in (self.knee, value, self.scale))
        return is_low, xp.log(knee) - xp.log(value), scale
