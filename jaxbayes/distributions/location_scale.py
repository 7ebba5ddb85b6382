"""Symmetric distributions with a location and a scale."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr, ndtri

from jaxbayes.distributions.base import Distribution, Names
from jaxbayes.distributions.centred import Hyper
from jaxbayes.numerics.checks import Rule, finite, non_negative
from jaxbayes.numerics.elementary import safe_sqrt
from jaxbayes.numerics.precision import ArrayLike
from jaxbayes.numerics.special import LOG_2PI
from jaxbayes.numerics.support import POSITIVE, REAL


class Normal(Distribution):
    """The normal distribution. As a conjugate prior, its dispersion is scale², which may be zero."""

    loc: jax.Array
    scale: jax.Array

    parameter_ranges: ClassVar = {"loc": REAL, "scale": POSITIVE}
    support = REAL
    centre_names: ClassVar[Names] = ("loc", "mean")
    dispersion_names: ClassVar[Names] = ("scale", "dispersion")
    event_ndim: ClassVar[int] = 0
    extra_weight: ClassVar[int] = 0

    def __init__(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        self._store(loc=loc, scale=scale)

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

    def rules(self) -> list[Rule]:
        return [finite("loc", self.loc), non_negative("scale", self.scale)]

    def _log_prob(self, value: jax.Array) -> jax.Array:
        scale = jnp.where(self.scale == 0, 1, self.scale)
        density = -(((value - self.loc) / scale) ** 2 + LOG_2PI) / 2 - jnp.log(scale)
        return jnp.where(self.scale == 0, jnp.where(value == self.loc, jnp.inf, -jnp.inf), density)

    def _cdf(self, value: jax.Array) -> jax.Array:
        mass = ndtr((value - self.loc) / jnp.where(self.scale == 0, 1, self.scale))
        return jnp.where(self.scale == 0, value >= self.loc, mass)

    def _quantile(self, probability: jax.Array) -> jax.Array:
        return self.loc + self.scale * ndtri(probability)

    def _ends(self) -> tuple[jax.Array, jax.Array]:
        reach = jnp.where(self.scale == 0, 0, jnp.inf)
        return self.loc - reach, self.loc + reach

    def _sample(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return self.loc + self.scale * jax.random.normal(key, shape, self.scale.dtype)

    def _mean(self) -> jax.Array:
        return self.loc

    def _variance(self) -> jax.Array:
        return self.scale**2
