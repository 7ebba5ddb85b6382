"""A location-scale density as a factor for quadrature: centred on a prior's mean, or on each observation."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes.core.records import static
from jaxbayes.numerics.elementary import log
from jaxbayes.numerics.quadrature.integrand import Factor, Kinks, Landmarks
from jaxbayes.numerics.roots import with_slope

if TYPE_CHECKING:
    from jaxbayes.distributions.location_scale import LocationScale

_FEW = 32


class Shifts(Factor):
    """The product over terms of density(sign * (θ - loc) / scale). A NaN loc marks an absent term."""

    density: "LocationScale"
    """Its arrays are (terms, rows), and broadcast."""
    sign: int = static()
    """1 for a prior. -1 for noise, where the observation is the loc."""

    @property
    def trusted(self) -> bool:  # type: ignore[override]
        return self.density.trusted

    @property
    def regular(self) -> bool:
        return self.trusted and not self.density.kinks and len(self.density.loc) <= _FEW

    @property
    def anchor(self) -> jax.Array | None:
        return self._loc if self.sign > 0 and 0 in self.density.kinks else None

    def landmarks(self) -> Landmarks:
        width, inverse_df = self.density._outline()
        width = jnp.where(self._present, width * self.density.scale, jnp.inf)
        modes = self.density.modes
        inverse_df = jnp.tile(jnp.broadcast_to(inverse_df, width.shape), (len(modes), 1)).astype(width.dtype)
        return Landmarks(self._at(modes), jnp.tile(width, (len(modes), 1)), inverse_df)

    def kinks(self) -> Kinks | None:
        if not (kinks := self.density.kinks):
            return None
        return Kinks(
            jnp.where(jnp.tile(self._present, (len(kinks), 1)), self._at(kinks), jnp.nan),
            self.density.singular,
        )

    def tail_exponent(self) -> jax.Array:
        exponents = jnp.where(self._present, self.density._tail_exponent(), 0)
        return exponents.sum(axis=0, keepdims=True, dtype=self._loc.dtype)

    def log_normaliser(self) -> jax.Array:
        logs = self.density._log_normaliser() - log(self.density.scale)
        return jnp.where(self._present, logs, 0).sum(axis=0, keepdims=True)

    def log_reference(self, origin: jax.Array) -> jax.Array:
        logs = self.density._log_reference((origin - self._loc) * self._stretch)
        return jnp.where(self._present, logs, 0).sum(axis=0, keepdims=True)

    def log_ratio(self, origin: jax.Array, base: jax.Array, offset: jax.Array) -> jax.Array:
        stretch, near = self._stretch[:, None], ((origin - self._loc) + base)[:, None]
        z = near * stretch + offset[None] * stretch
        return self._sum(origin, z, (base + offset)[None] * stretch)

    def log_ratio_between_kinks(self, origin: jax.Array, base: jax.Array, offset: jax.Array) -> jax.Array:
        if not self.density.piecewise_linear:
            return self.log_ratio(origin, base, offset)
        middle = (offset[:1] + offset[-1:]) / 2
        value, slope = with_slope(lambda x: self.log_ratio(origin, base, x))(middle)
        return value + slope * (offset - middle)

    def ceiling(self, origin: jax.Array, edge: jax.Array, direction: jax.Array) -> jax.Array:
        stretch = self._stretch[:, None]
        at_origin, step = (origin - self._loc)[:, None] * stretch, edge[None] * stretch
        if self.density.piecewise_linear:  # being concave, the sum keeps falling once it falls
            value, slope = with_slope(lambda x: self.log_ratio(origin, jnp.zeros_like(origin), x))(edge)
            return jnp.where(
                slope * direction < 0, value, self._sum(origin, jnp.zeros_like(at_origin), -at_origin)
            )
        onward = jnp.broadcast_to(direction, edge.shape)[None] * self.sign
        # Each term is highest at the edge or at a mode beyond it.
        best = jnp.stack(
            [jnp.where((mode - at_origin - step) * onward > 0, mode, jnp.nan) for mode in self.density.modes]
        )
        z = jnp.where(jnp.isnan(best), at_origin + step, best)
        if len(z) > 1:
            heights = self._per_node()._log_standard(z)
            best, z = (jnp.take_along_axis(x, jnp.argmax(heights, axis=0)[None], axis=0) for x in (best, z))
        return self._sum(
            origin, self.density._off_pole(z[0]), jnp.where(jnp.isnan(best[0]), step, z[0] - at_origin)
        )

    def kink_terms(self, origin: jax.Array) -> tuple[jax.Array, jax.Array] | None:
        kinks = tuple(kink for kink in self.density.kinks if kink or self.anchor is None)
        if not kinks:
            return None
        present = jnp.tile(self._present, (len(kinks), 1))
        position = jnp.where(present, self._at(kinks) - origin, 0)
        shift = position - lax.stop_gradient(position)
        weights = [
            self.density._kink_weight(kink, part / self.density.scale) * self.density.scale
            for kink, part in zip(kinks, jnp.split(shift, len(kinks), axis=0), strict=True)
        ]
        return lax.stop_gradient(position), jnp.where(present, jnp.concatenate(weights, axis=0), 0)

    @property
    def _present(self) -> jax.Array:
        return ~jnp.isnan(self.density.loc)

    @property
    def _loc(self) -> jax.Array:
        return jnp.where(self._present, self.density.loc, 0)

    @property
    def _stretch(self) -> jax.Array:
        """The standardised distance per unit of θ: zero in an absent term, which then never changes."""
        return jnp.where(self._present, self.sign, 0) / self.density.scale

    def _at(self, standard: tuple[float, ...]) -> jax.Array:
        return jnp.concatenate(
            [self._loc + self.sign * z * self.density.scale if z else self._loc for z in standard], axis=0
        )

    def _per_node(self) -> "LocationScale":
        return jax.tree.map(lambda x: x[:, None], self.density)

    def _sum(self, origin: jax.Array, z: jax.Array, step: jax.Array) -> jax.Array:
        at_origin = ((origin - self._loc) * self._stretch)[:, None]
        return self._per_node()._sum_log_ratios(z, at_origin, step, self._present[:, None])
