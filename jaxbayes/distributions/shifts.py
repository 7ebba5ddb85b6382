"""A location-scale density as a factor for quadrature: centred on a prior's mean, or on each observation."""

from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.records import static
from jaxbayes.numerics.quadrature.integrand import Factor, Kinks, Landmarks

_FEW = 32


class Shifts(Factor):
    """The product over terms of density(sign * (θ - loc) / scale). A NaN loc marks an absent term."""

    density: Any
    """A `LocationScale`, whose arrays are (terms, rows), and broadcast."""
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
        width = xp.where(self._present, width * self.density.scale, np.inf)
        modes = self.density.modes
        inverse_df = xp.tile(inverse_df + xp.zeros_like(width), (len(modes), 1))
        return Landmarks(self._at(modes), xp.tile(width, (len(modes), 1)), inverse_df)

    def kinks(self) -> Kinks | None:
        if not (kinks := self.density.kinks):
            return None
        return Kinks(
            xp.where(xp.tile(self._present, (len(kinks), 1)), self._at(kinks), np.nan),
            self.density.singular,
        )

    def tail_exponent(self) -> jax.Array:
        exponents = xp.where(self._present, self.density._tail_exponent(), xp.zeros_like(self.density.loc))
        return exponents.sum(axis=0, keepdims=True)

    def log_normaliser(self) -> jax.Array:
        logs = self.density._log_normaliser() - xp.log(self.density.scale)
        return xp.where(self._present, logs, 0).sum(axis=0, keepdims=True)

    def log_reference(self, origin: jax.Array) -> jax.Array:
        logs = self.density._log_reference((origin - self._loc) * self._stretch)
        return xp.where(self._present, logs, 0).sum(axis=0, keepdims=True)

    def log_ratio(self, origin: jax.Array, base: jax.Array, offset: jax.Array) -> jax.Array:
        stretch, near = self._stretch[:, None], ((origin - self._loc) + base)[:, None]
        z = near * stretch + offset[None] * stretch
        return self._sum(origin, z, (base + offset)[None] * stretch)

    def log_ratio_between_kinks(self, origin: jax.Array, base: jax.Array, offset: jax.Array) -> jax.Array:
        if not self.density.piecewise_linear or len(self.density.loc) == 1:
            return self.log_ratio(origin, base, offset)
        first, last = (self.log_ratio(origin, base, end) for end in (offset[:1], offset[-1:]))
        span = offset[-1:] - offset[:1]
        return first + (last - first) * ((offset - offset[:1]) / xp.where(span == 0, 1, span))

    def ceiling(self, origin: jax.Array, edge: jax.Array, direction: jax.Array) -> jax.Array:
        stretch = self._stretch[:, None]
        at_origin, step = (origin - self._loc)[:, None] * stretch, edge[None] * stretch
        if self.density.piecewise_linear:  # being concave, the sum keeps falling once it falls
            value = self.log_ratio(origin, xp.zeros_like(origin), edge)
            return xp.where(value < 0, value, self._sum(origin, xp.zeros_like(at_origin), -at_origin))
        onward = direction[None] * self.sign
        # Each term is highest at the edge or at a mode beyond it.
        best = xp.stack(
            [
                xp.where((mode - at_origin - step) * onward > 0, xp.full_like(step, mode), np.nan)
                for mode in self.density.modes
            ]
        )
        z = xp.where(xp.isnan(best), at_origin + step, best)
        if len(z) > 1:
            heights = self._per_node()._log_standard(z)
            best, z = (xp.take_along_axis(x, xp.argmax(heights, axis=0)[None], axis=0) for x in (best, z))
        return self._sum(
            origin, self.density._off_pole(z[0]), xp.where(xp.isnan(best[0]), step, z[0] - at_origin)
        )

    def kink_terms(self, origin: jax.Array) -> tuple[jax.Array, jax.Array] | None:
        kinks = tuple(kink for kink in self.density.kinks if kink or self.anchor is None)
        if not kinks:
            return None
        present = xp.tile(self._present, (len(kinks), 1))
        position = xp.where(present, self._at(kinks) - origin, 0)
        shift = position - xp.stop_gradient(position)
        weights = [
            self.density._kink_weight(kink, part / self.density.scale) * self.density.scale
            for kink, part in zip(kinks, xp.split(shift, len(kinks), axis=0), strict=True)
        ]
        return xp.stop_gradient(position), xp.where(present, xp.concatenate(weights, axis=0), 0)

    @property
    def _present(self) -> jax.Array:
        return ~xp.isnan(self.density.loc)

    @property
    def _loc(self) -> jax.Array:
        return xp.where(self._present, self.density.loc, 0)

    @property
    def _stretch(self) -> jax.Array:
        """The standardised distance per unit of θ: zero in an absent term, which then never changes."""
        return xp.where(self._present, self.sign / self.density.scale, 0)

    def _at(self, standard: tuple[float, ...]) -> jax.Array:
        return xp.concatenate(
            [self._loc + self.sign * z * self.density.scale if z else self._loc for z in standard], axis=0
        )

    def _per_node(self) -> Any:
        return jax.tree.map(lambda x: x[:, None], self.density)

    def _sum(self, origin: jax.Array, z: jax.Array, step: jax.Array) -> jax.Array:
        at_origin = ((origin - self._loc) * self._stretch)[:, None]
        return self._per_node()._sum_log_ratios(z, at_origin, step, self._present[:, None])
