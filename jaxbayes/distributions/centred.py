"""Conjugate priors, stored as a centre and a dispersion that may be zero."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.blocks import checkpoint, map_rows
from jaxbayes.core.precision import ArrayLike
from jaxbayes.core.records import describe, is_traced, on_host
from jaxbayes.core.rules import Rule, finite, non_negative, within
from jaxbayes.core.summaries import all_use_xp
from jaxbayes.distributions.base import Distribution, Names
from jaxbayes.numerics.chebyshev import interpolate
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.quadrature.factors import Peak
from jaxbayes.numerics.quadrature.integrand import Factor, lay_out
from jaxbayes.numerics.support import Support
from jaxbayes.numerics.unimodal import Unimodal


class Hyper(NamedTuple):
    """The two hyperparameters of a conjugate prior."""

    centre: jax.Array
    dispersion: jax.Array


class StandardForm(NamedTuple):
    """A density on the log or logit scale, as a function of two numbers in which its quantiles are smooth."""

    density: Callable[[Any, Any], Unimodal]
    width: jax.Array
    share: jax.Array | float


class Centred(Distribution):
    """A conjugate prior. Data of weight w and total x move its centre c and dispersion d to

    (c + d x) / (1 + d w) and d / (1 + d w). At d = 0 it is a point mass at the centre.
    """

    centre: jax.Array
    """The value that data are shrunk towards."""
    dispersion: jax.Array
    """The reciprocal of the weight that the prior has against data. Zero gives a point mass."""

    centre_names: ClassVar[Names] = ("centre", "mean")
    dispersion_names: ClassVar[Names] = ("dispersion",)
    event_ndim: ClassVar[int] = 0
    extra_weight: ClassVar[int] = 0
    """1 / dispersion less F4.4's n₀. Where it is 1, priors with no finite mean are covered too."""

    documented = "centre dispersion from_centre"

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
        mode = xp.stop_gradient(self.support.to_line(prior.centre))
        return Peak(prior, mode, mode, xp.stop_gradient(prior._unimodal().width), _log_height, self.support)

    def __repr__(self) -> str:
        if not is_traced(self) and not self.batch_shape and self.dispersion == 0:
            return describe(f"{type(self).__name__}.from_centre", self.hyper._asdict())
        return super().__repr__()

    def _unimodal(self) -> Unimodal:
        """The density on the scale of `_to_line`."""
        raise NotImplementedError

    def _standard_form(self) -> StandardForm | None:
        """`_unimodal` as a function of two numbers, in which `_shared_quantiles` can interpolate."""
        return None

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
        return xp.full_like(value, -np.inf)

    @property
    def _is_point(self) -> jax.Array:
        low, high = self.support
        return (self.dispersion == 0) | (self.centre == low) | (self.centre == high)

    def _spread_out(self) -> Self:
        """The same, with a harmless stand-in for each point mass and invalid row."""
        skip = self._is_point | self.invalid
        centre = xp.where(skip, self._harmless_centre(), self.centre)
        return self.replace(centre=centre, dispersion=xp.where(skip, 0.1, self.dispersion))

    def _on_line(self) -> tuple[Self, Unimodal]:
        """`_spread_out` and its density. They are cached for host rows, as a search needs them often."""
        found = vars(self).get("_kept") or ((spread := self._spread_out()), spread._unimodal())
        if on_host(self):
            vars(self)["_kept"] = found
        return found

    def _harmless_centre(self) -> jax.Array | float:
        return self.support.middle

    def _inside(self, value: jax.Array) -> jax.Array:
        return (value > self.support.low) & (value < self.support.high)

    def _log_prob(self, value: jax.Array) -> jax.Array:
        (spread, line), inside = self._on_line(), self._inside(value)
        z, log_stretch = spread._to_line(xp.where(inside, value, spread.centre))
        at_end = (value == self.support.low) | (value == self.support.high)
        outside = xp.where(at_end & xp.isfinite(value), spread._log_prob_at_ends(value), -np.inf)
        density = xp.where(inside, line.log_peak + line.log_kernel(z) - log_stretch, outside)
        density = xp.where(self._is_point, xp.where(value == self.centre, np.inf, -np.inf), density)
        return xp.where(xp.isnan(value), np.nan, density)

    def _cdf(self, value: jax.Array) -> jax.Array:
        rows = self, value
        return _cdf(rows) if on_host(rows) else map_rows(_cdf, rows)

    def _quantile(self, probability: jax.Array) -> jax.Array:
        rows = self._spread_out(), probability
        values = map_rows(
            checkpoint(lambda pair: pair[0]._from_line(pair[0]._unimodal().quantile(pair[1]))), rows
        )
        return xp.where(self._is_point, self.centre, values)

    def _shared_quantiles(self, probabilities: np.ndarray) -> jax.Array | None:
        if not all_use_xp(self) or (form := (spread := self._spread_out())._standard_form()) is None:
            return None

        def coordinates(width: np.ndarray, share: np.ndarray) -> Any:
            cells: Any = np.outer(probabilities, np.ones_like(width))
            return form.density(width, share).quantile(cells)

        width, share = (np.broadcast_to(x, self.batch_shape).ravel() for x in form[1:])
        found: Any = interpolate(coordinates, width, share).reshape(-1, *self.batch_shape)
        values = xp.stack([map_rows(lambda pair: pair[0]._from_line(pair[1]), (spread, z)) for z in found])
        return xp.where(self._is_point, self.centre, values)

    def _rough_quantile(self, probability: jax.Array) -> jax.Array:
        """A start for a search, which needs no integral."""
        spread = self._spread_out()
        return spread._from_line(spread._unimodal().guess(probability + xp.zeros_like(spread.centre)))

    def _ends(self) -> tuple[jax.Array, jax.Array]:
        low, high = (xp.where(self._is_point, self.centre, end) for end in self.support)
        return low, high

    def _sample(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return xp.where(self._is_point, self.centre, self._spread_out()._draw(key, shape))

    def _mean(self) -> jax.Array:
        return to_mean(self.hyper, self.extra_weight).centre


def _cdf(rows: tuple[Centred, jax.Array]) -> jax.Array:
    prior, value = rows
    (spread, line), inside = prior._on_line(), prior._inside(value)
    mass = line.cdf(spread._to_line(xp.where(inside, value, spread.centre))[0])
    mass = xp.where(
        prior._is_point, value >= prior.centre, xp.where(inside, mass, value >= prior.support.high)
    )
    return xp.where(xp.isnan(value), np.nan, mass)


def _log_height(prior: Centred, point: jax.Array, support: Support) -> jax.Array:
    line = prior._unimodal()
    return line.log_peak + line.log_kernel(point - support.to_line(prior.centre))


def to_mean(hyper: Hyper, extra_weight: int) -> Hyper:
    """F4.4's x₀ / n₀ and 1 / n₀ from a centre and a dispersion; infinite where n₀ <= 0."""
    if not extra_weight:
        return hyper
    share = 1 - extra_weight * hyper.dispersion
    return Hyper(ratio(hyper.centre, share, np.inf), ratio(hyper.dispersion, share, np.inf))


def from_mean(mean: jax.Array, dispersion: jax.Array, extra_weight: int) -> Hyper:
    """The inverse of `to_mean`."""
    if not extra_weight:
        return Hyper(mean, dispersion)
    return Hyper(mean / (1 + extra_weight * dispersion), dispersion / (1 + extra_weight * dispersion))
