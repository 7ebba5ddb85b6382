"""The uniform distribution."""

import math

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions.location_scale import LocationScale


@uses_xp
class Uniform(LocationScale, init=False):
    """Uniform from loc - scale to loc + scale.

    Args:
        loc: the middle.
        scale: half the width.

    Example:
        >>> np.round(dist.Uniform(1, 2).interval(0.5), 3)
        array([0., 2.])
    """

    kinks = (-1.0, 1.0)

    def _log_standard(self, z: jax.Array) -> jax.Array:
        return xp.where(abs(z) > 1, -np.inf, 0 * z - math.log(2))

    def _standard_cdf(self, z: jax.Array) -> jax.Array:
        return xp.clip((1 + z) / 2, 0, 1)

    def _standard_quantile(self, probability: jax.Array) -> jax.Array:
        return 2 * probability - 1

    def _standard_mean(self) -> float:
        return 0.0

    def _standard_variance(self) -> float:
        return 1 / 3

    def _ends(self) -> tuple[jax.Array, jax.Array]:
        return self.loc - self.scale, self.loc + self.scale
