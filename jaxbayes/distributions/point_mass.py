"""A value that is certain."""

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.precision import ArrayLike
from jaxbayes.core.rules import Rule, finite
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions.base import Distribution


@uses_xp
class PointMass(Distribution):
    """All the mass at `loc`. It is a prior for any scalar likelihood, so a mixture of them is too.

    Args:
        loc: the only possible value.

    Example:
        >>> spike_and_slab = dist.Mixture([0.9, 0.1], [dist.PointMass(0), dist.Normal(0, 10)])
        >>> print(spike_and_slab.variance.round(3))
        10.0
    """

    loc: jax.Array

    documented = "loc"

    def __init__(self, loc: ArrayLike = 0.0) -> None:
        self._store(loc=loc)

    def rules(self) -> list[Rule]:
        return [finite("loc", self.loc)]

    def parameters(self) -> dict[str, jax.Array]:
        return {"loc": self.loc}

    def _log_prob(self, value: jax.Array) -> jax.Array:
        return xp.where(value == self.loc, np.inf, -np.inf).astype(value.dtype)

    def _cdf(self, value: jax.Array) -> jax.Array:
        return (value >= self.loc).astype(value.dtype)

    def _quantile(self, probability: jax.Array) -> jax.Array:
        return self.loc + xp.zeros_like(probability)

    def _ends(self) -> tuple[jax.Array, jax.Array]:
        return self.loc, self.loc

    def _mean(self) -> jax.Array:
        return self.loc

    def _variance(self) -> jax.Array:
        return xp.zeros_like(self.loc)
