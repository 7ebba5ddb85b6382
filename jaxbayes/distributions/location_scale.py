"""Distributions with a location and a scale: priors and noise for the location model."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxbayes.core.precision import ArrayLike
from jaxbayes.core.rules import Rule, finite, non_negative
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.shifts import Shifts
from jaxbayes.numerics.quadrature import summaries
from jaxbayes.numerics.quadrature.integrand import lay_out
from jaxbayes.numerics.support import POSITIVE, REAL


class LocationScale(Distribution):
    """loc + scale * z, for a standard variable z. A scale of zero gives a point mass.

    A subclass states the log density of z. The other hooks tell quadrature about its shape.
    """

    loc: jax.Array
    scale: jax.Array

    parameter_ranges: ClassVar = {"loc": REAL, "scale": POSITIVE}
    trusted: ClassVar[bool] = True
    """Whether the density is known to be analytic apart from its kinks."""
    singular: ClassVar[bool] = False
    """Whether it may have a pole or an infinite slope at a kink."""
    piecewise_linear: ClassVar[bool] = False
    """Whether its log is concave, and straight between kinks."""

    def __init__(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        self._store(loc=loc, scale=scale)

    @property
    def kinks(self) -> tuple[float, ...]:
        """Where the density of z is not smooth."""
        return ()

    @property
    def modes(self) -> tuple[float, ...]:
        """Where the density of z peaks."""
        return (0.0,)

    def rules(self) -> list[Rule]:
        return [finite("loc", self.loc), non_negative("scale", self.scale)]

    def point_mass(self) -> tuple[jax.Array, jax.Array]:
        return self.scale == 0, self.loc

    def factor(self) -> Shifts:
        usable = ~self.invalid & (self.scale > 0)
        return jax.tree.map(lambda x: jnp.where(usable, x, 1), self).as_shifts(sign=1)

    def as_shifts(self, sign: int) -> Shifts:
        """Flat rows of valid parameters as a factor."""
        return Shifts(lay_out(self), sign)

    def _log_standard(self, z: jax.Array) -> jax.Array:
        """The log density of z, less `_log_normaliser`."""
        raise NotImplementedError

    def _log_normaliser(self) -> Any:
        """A term of the log density that is free of z, if it is costly."""
        return 0.0

    def _outline(self) -> tuple[Any, Any]:
        """The scale and 1 / df of a Student t that is roughly like z."""
        return 1.0, 1 / 3

    def _tail_exponent(self) -> Any:
        """The power of |z| by which the density falls."""
        return jnp.inf

    def _off_pole(self, z: jax.Array) -> jax.Array:
        """z, moved to where the density and its slope are finite."""
        return jnp.where(abs(z) < 1e-6, 1e-6, z) if self.singular else z

    def _log_reference(self, origin: jax.Array) -> jax.Array:
        return self._log_standard(self._off_pole(origin))

    def _log_ratio(self, z: jax.Array, origin: jax.Array, step: jax.Array) -> jax.Array:
        """The log density at z = origin + step, less `_log_reference`. Light tails need the step."""
        return self._log_standard(z) - self._log_reference(origin)

    def _sum_log_ratios(
        self, z: jax.Array, origin: jax.Array, step: jax.Array, present: jax.Array
    ) -> jax.Array:
        """`_log_ratio` summed over the first axis."""
        return jnp.where(present, self._log_ratio(jnp.where(present, z, 1), origin, step), 0).sum(axis=0)

    def _kink_weight(self, kink: float, shift: jax.Array) -> jax.Array:
        """See `Factor.kink_terms`: half the jump in the log density's slope, times the shift squared."""
        raise NotImplementedError

    def _standard_cdf(self, z: jax.Array) -> jax.Array:
        return summaries.shares(_alone, self._standard(), z)[0]

    def _standard_quantile(self, probability: jax.Array) -> jax.Array:
        return summaries.quantile(_alone, self._standard(), probability)

    def _standard_mean(self) -> Any:
        return jnp.where(self._tail_exponent() > 2, 0, jnp.nan)

    def _standard_variance(self) -> Any:
        raise NotImplementedError

    def _draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Draws of z."""
        return self._standard_quantile(self._uniform(key, shape))

    def _standard(self) -> Self:
        return self.replace(loc=jnp.zeros((), self.loc.dtype), scale=jnp.ones((), self.loc.dtype))

    def _standardise(self, value: jax.Array) -> tuple[jax.Array, jax.Array]:
        scale = jnp.where(self.scale == 0, 1, self.scale)
        return (value - self.loc) / scale, scale

    def _log_prob(self, value: jax.Array) -> jax.Array:
        z, scale = self._standardise(value)
        off_pole = jnp.where(self.scale == 0, 1, z)
        density = self._log_standard(off_pole) + (self._log_normaliser() - jnp.log(scale))
        return jnp.where(self.scale == 0, jnp.where(z == 0, jnp.inf, -jnp.inf), density)

    def _cdf(self, value: jax.Array) -> jax.Array:
        z, _ = self._standardise(value)
        return jnp.where(self.scale == 0, z >= 0, self._standard_cdf(z))

    def _quantile(self, probability: jax.Array) -> jax.Array:
        return self.loc + self.scale * self._standard_quantile(probability)

    def _ends(self) -> tuple[jax.Array, jax.Array]:
        reach = jnp.where(self.scale == 0, 0, jnp.inf)
        return self.loc - reach, self.loc + reach

    def _sample(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return self.loc + self.scale * self._draw(key, shape)

    def _mean(self) -> jax.Array:
        return self.loc + self.scale * jnp.where(self.scale == 0, 0, self._standard_mean())

    def _variance(self) -> jax.Array:
        return self.scale**2 * jnp.where(self.scale == 0, 0, self._standard_variance())


def _alone(rows: LocationScale) -> summaries.Factors:
    return (rows.factor(),)
