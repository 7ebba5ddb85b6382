"""Conjugate priors, stored as a centre and a dispersion that may be zero."""

from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxbayes.core.blocks import map_rows
from jaxbayes.core.precision import ArrayLike
from jaxbayes.core.records import describe, is_traced
from jaxbayes.core.rules import Rule, finite, non_negative, within
from jaxbayes.distributions.base import Distribution, Names
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.quadrature.factors import Peak
from jaxbayes.numerics.quadrature.integrand import Factor, lay_out
from jaxbayes.numerics.support import Support
from jaxbayes.numerics.unimodal import Unimodal


class Hyper(NamedTuple):
    """The two hyperparameters of a conjugate prior."""

    centre: jax.Array
    dispersion: jax.Array


class Centred(Distribution):
    """A conjugate prior. Data of weight w and total x move its centre c and dispersion d to

    (c + d x) / (1 + d w) and d / (1 + d w). At d = 0 it is a point mass at the centre.
    """

    centre: jax.Array
    dispersion: jax.Array

    centre_names: ClassVar[Names] = ("centre", "mean")
    dispersion_names: ClassVar[Names] = ("dispersion",)
    event_ndim: ClassVar[int] = 0
    extra_weight: ClassVar[int] = 0
    """1 / dispersion less F4.4's n₀. Where it is 1, priors with no finite mean are covered too."""

    @classmethod
    def from_centre(cls, centre: ArrayLike, dispersion: ArrayLike) -> Self:
        """Build from the stored parameters, which also reach the point mass."""
        prior = cls.unchecked()
        prior._store(centre=centre, dispersion=dispersion)
        return prior

    @classmethod
    def from_hyper(cls, hyper: Hyper) -> Self:
        """`from_centre`, unchecked."""
        return cls.unchecked(centre=hyper.centre, dispersion=hyper.dispersion)

    @property
    def hyper(self) -> Hyper:
        """The centre and the dispersion."""
        return Hyper(self.centre, self.dispersion)

    @classmethod
    def centre_rules(cls, argument: str, centre: Any) -> list[Rule]:
        """What a centre, or a mean, must satisfy."""
        return [finite(argument, centre), within(argument, centre, cls.unchecked().support)]

    def rules(self) -> list[Rule]:
        return [*self.centre_rules("centre", self.centre), non_negative("dispersion", self.dispersion)]

    def point_mass(self) -> tuple[jax.Array, jax.Array]:
        return self._is_point, self.centre

    def factor(self) -> Factor:
        prior = lay_out(self._spread_out())
        mode = jax.lax.stop_gradient(self.support.to_line(prior.centre))
        return Peak(
            prior, mode, mode, jax.lax.stop_gradient(prior._unimodal().width), _log_height, self.support
        )

    def __repr__(self) -> str:
        if not is_traced(self) and not self.batch_shape and self.dispersion == 0:
            return describe(f"{type(self).__name__}.from_centre", self.hyper._asdict())
        return super().__repr__()

    def _unimodal(self) -> Unimodal:
        """The density on the scale of `_to_line`."""
        raise NotImplementedError

    def _to_line(self, value: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A value's coordinate, which is zero at the mode, and log(d value / d coordinate)."""
        return self.support.offset(self.centre, value), self.support.log_stretch(value)

    def _from_line(self, coordinate: jax.Array) -> jax.Array:
        return self.support.move(self.centre, coordinate)

    def _draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Draws, given that this is no point mass."""
        return super()._sample(key, shape)

    def _log_prob_at_ends(self, value: jax.Array) -> jax.Array:
        """The limit of the log density at the end of the support where the value lies."""
        return jnp.full_like(value, -jnp.inf)

    @property
    def _is_point(self) -> jax.Array:
        low, high = self.support
        return (self.dispersion == 0) | (self.centre == low) | (self.centre == high)

    def _spread_out(self) -> Self:
        """The same, with a harmless stand-in for each point mass and invalid row."""
        skip = self._is_point | self.invalid
        centre = jnp.where(skip, self._harmless_centre(), self.centre)
        return self.replace(centre=centre, dispersion=jnp.where(skip, 0.1, self.dispersion))

    def _harmless_centre(self) -> jax.Array | float:
        return self.support.middle

    def _inside(self, value: jax.Array) -> jax.Array:
        return (value > self.support.low) & (value < self.support.high)

    def _log_prob(self, value: jax.Array) -> jax.Array:
        spread, inside = self._spread_out(), self._inside(value)
        z, log_stretch = spread._to_line(jnp.where(inside, value, spread.centre))
        line = spread._unimodal()
        at_end = (value == self.support.low) | (value == self.support.high)
        outside = jnp.where(at_end & jnp.isfinite(value), spread._log_prob_at_ends(value), -jnp.inf)
        density = jnp.where(inside, line.log_peak + line.log_kernel(z) - log_stretch, outside)
        density = jnp.where(self._is_point, jnp.where(value == self.centre, jnp.inf, -jnp.inf), density)
        return jnp.where(jnp.isnan(value), jnp.nan, density)

    def _cdf(self, value: jax.Array) -> jax.Array:
        spread, inside = self._spread_out(), self._inside(value)
        rows = spread, jnp.where(inside, value, spread.centre)
        mass = map_rows(lambda pair: pair[0]._unimodal().cdf(pair[0]._to_line(pair[1])[0]), rows)
        mass = jnp.where(
            self._is_point, value >= self.centre, jnp.where(inside, mass, value >= self.support.high)
        )
        return jnp.where(jnp.isnan(value), jnp.nan, mass)

    def _quantile(self, probability: jax.Array) -> jax.Array:
        rows = self._spread_out(), probability
        # As in `_quantiles`, the checkpoint keeps second derivatives right within a loop over blocks.
        values = map_rows(
            jax.checkpoint(lambda pair: pair[0]._from_line(pair[0]._unimodal().quantile(pair[1]))), rows
        )
        return jnp.where(self._is_point, self.centre, values)

    def _rough_quantile(self, probability: jax.Array) -> jax.Array:
        spread = self._spread_out()
        return spread._from_line(spread._unimodal().guess(probability + jnp.zeros_like(spread.centre)))

    def _ends(self) -> tuple[jax.Array, jax.Array]:
        low, high = (jnp.where(self._is_point, self.centre, end) for end in self.support)
        return low, high

    def _sample(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jnp.where(self._is_point, self.centre, self._spread_out()._draw(key, shape))

    def _mean(self) -> jax.Array:
        return to_mean(self.hyper, self.extra_weight).centre


def _log_height(prior: Centred, point: jax.Array, support: Support) -> jax.Array:
    line = prior._unimodal()
    return line.log_peak + line.log_kernel(point - support.to_line(prior.centre))


def to_mean(hyper: Hyper, extra_weight: int) -> Hyper:
    """F4.4's x₀ / n₀ and 1 / n₀ from a centre and a dispersion; infinite where n₀ <= 0."""
    if not extra_weight:
        return hyper
    share = 1 - extra_weight * hyper.dispersion
    return Hyper(ratio(hyper.centre, share, jnp.inf), ratio(hyper.dispersion, share, jnp.inf))


def from_mean(mean: jax.Array, dispersion: jax.Array, extra_weight: int) -> Hyper:
    """The inverse of `to_mean`."""
    if not extra_weight:
        return Hyper(mean, dispersion)
    return Hyper(mean / (1 + extra_weight * dispersion), dispersion / (1 + extra_weight * dispersion))
