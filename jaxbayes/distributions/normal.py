"""The normal distribution."""

from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.layout import per_event
from jaxbayes.core.rules import Rule, finite
from jaxbayes.core.summaries import all_use_xp, uses_xp
from jaxbayes.distributions.base import Names
from jaxbayes.distributions.centred import Hyper
from jaxbayes.distributions.location_scale import Symmetric
from jaxbayes.numerics.elementary import safe_sqrt
from jaxbayes.numerics.special import LOG_2PI
from jaxbayes.numerics.support import REAL
from jaxbayes.numerics.tails import Sides, ndtr, ndtri, normal_sides


@uses_xp
class Normal(Symmetric, init=False):
    """The normal distribution. As a conjugate prior, its dispersion is scale².

    Args:
        loc: the mean.
        scale: the standard deviation.

    Example:
        >>> np.round(dist.Normal(10, 2).interval(0.95), 2)
        array([ 6.08, 13.92])
    """

    support = REAL
    centre_names: ClassVar[Names] = ("loc", "mean")
    dispersion_names: ClassVar[Names] = ("scale", "dispersion")
    event_ndim: ClassVar[int] = 0
    extra_weight: ClassVar[int] = 0

    @classmethod
    def from_hyper(cls, hyper: Hyper) -> Self:
        """The normal with this mean and variance, unchecked."""
        return cls.unchecked(loc=hyper.centre, scale=safe_sqrt(hyper.dispersion))

    @classmethod
    def centre_rules(cls, argument: str, centre: Any) -> list[Rule]:
        """A mean is finite."""
        return [finite(argument, centre)]

    @property
    def hyper(self) -> Hyper:
        """The mean and the variance."""
        return Hyper(self.loc, self.scale**2)

    def _log_standard(self, z: jax.Array) -> jax.Array:
        return -(z * z + LOG_2PI) / 2

    def _log_ratio(self, z: jax.Array, origin: jax.Array, step: jax.Array) -> jax.Array:
        return -step * (z + origin) / 2

    def _outline(self) -> tuple[float, float]:
        return 1.0, 0.0

    def _standard_cdf(self, z: jax.Array) -> jax.Array:
        return ndtr(z)

    def _sides(self, value: jax.Array) -> Sides:
        return normal_sides(self._standardise(value)[0]).pinned(self.scale == 0, self.loc - value)

    def _standard_quantile(self, probability: jax.Array) -> jax.Array:
        return ndtri(probability)

    def _shared_quantiles(self, probabilities: np.ndarray) -> jax.Array | None:
        if not all_use_xp(self):
            return None
        return self._quantile(per_event(xp.asarray(probabilities), len(self.batch_shape)))

    def _draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jax.random.normal(key, shape, self.scale.dtype)

    def _standard_variance(self) -> float:
        return 1.0
