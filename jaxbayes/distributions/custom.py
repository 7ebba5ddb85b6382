"""A user's own location-scale density, given directly or as a mixture of normals."""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes.core.layout import align
from jaxbayes.core.precision import ArrayLike, epsilon
from jaxbayes.core.records import static
from jaxbayes.distributions.location_scale import LocationScale
from jaxbayes.numerics.quadrature import summaries
from jaxbayes.numerics.quadrature.integrand import Integrand
from jaxbayes.numerics.roots import with_slope
from jaxbayes.numerics.special import LOG_2PI
from jaxbayes.numerics.support import Support

LogDensity = Callable[[jax.Array], jax.Array]

_LOWEST_REFERENCE = -1e30  # stands in for the log of a density of zero
_FINE_NODES = 192


class _Measured(LocationScale):
    """A density whose tails, kinks and moments are measured, since they are not known."""

    trusted: ClassVar[bool] = False
    singular: ClassVar[bool] = True

    def _tail_exponent(self) -> jax.Array:
        far = 1e7 if self.loc.dtype == jnp.float64 else 1e3
        logs = lax.stop_gradient(self._log_standard(far * jnp.array([[-1, 1], [-10, 10]], self.loc.dtype)))
        exponents = jnp.where(logs[1] > -jnp.inf, (logs[0] - logs[1]) / math.log(10), jnp.inf)
        return jnp.round(exponents.min(), 3)

    def _log_reference(self, origin: jax.Array) -> jax.Array:
        value = super()._log_reference(origin)
        return jnp.where(value > -jnp.inf, value, _LOWEST_REFERENCE)

    def _kink_weight(self, kink: float, shift: jax.Array) -> jax.Array:
        """NaN, which refuses the derivative, at a jump or where the slope is unbounded."""
        gap = epsilon(shift) ** 0.6 * (1 + abs(kink))
        logs, slopes = with_slope(self._log_standard)(kink + gap * jnp.array([-1, 1, -8, 8], shift.dtype))
        bend = slopes[1] - slopes[0]
        bend = jnp.where(abs(slopes[3] - slopes[2] - bend) < 1e-2 * (1 + abs(bend)), bend, jnp.nan)
        jump = jnp.where(abs(logs[1] - logs[0]) < 1e3 * gap, 0, jnp.nan)
        return _weight(shift, *lax.stop_gradient((jump.astype(shift.dtype), bend)))

    def _moments(self) -> summaries.Moments:
        return summaries.moments(Integrand((align(self._standard(), 1).factor(),), order=2))

    def _standard_mean(self) -> jax.Array:
        return self._moments().mean[0]

    def _standard_variance(self) -> jax.Array:
        return self._moments().variance[0]


# jump * shift + bend * shift² / 2 at shift = 0, such that a NaN reaches only the derivative it belongs to.
@jax.custom_jvp
def _weight(shift: jax.Array, jump: jax.Array, bend: jax.Array) -> jax.Array:
    return jnp.zeros_like(shift)


@jax.custom_jvp
def _weight_slope(shift: jax.Array, jump: jax.Array, bend: jax.Array) -> jax.Array:
    return jnp.full_like(shift, jump)


_weight.defjvps(lambda tangent, _, *point: tangent * _weight_slope(*point), None, None)
_weight_slope.defjvps(lambda tangent, _, shift, jump, bend: tangent * bend, None, None)


class Custom(_Measured):
    """A prior or a noise model with any density.

    Args:
        log_density: of the standard variable z, elementwise, in `jax.numpy`. Its features should
            be about 1 wide. Log marginals are right only if it is normalised.
        kinks: the values of z at which it is not smooth.
        modes: the values of z at which it peaks. Quadrature can miss a narrow peak that is not listed.
    """

    log_density: LogDensity = static()
    kinks: tuple[float, ...] = static(())
    modes: tuple[float, ...] = static((0.0,))

    def __init__(
        self,
        log_density: LogDensity,
        loc: ArrayLike = 0.0,
        scale: ArrayLike = 1.0,
        *,
        kinks: Sequence[float] = (),
        modes: Sequence[float] = (0.0,),
    ) -> None:
        if not len(modes):
            raise ValueError("modes must list at least one peak")
        vars(self).update(
            log_density=log_density, kinks=tuple(map(float, kinks)), modes=tuple(map(float, modes))
        )
        self._store(loc=loc, scale=scale)

    def _log_standard(self, z: jax.Array) -> jax.Array:
        return self.log_density(z).astype(z.dtype)

    def _off_pole(self, z: jax.Array) -> jax.Array:
        for kink in self.kinks:  # to whichever side has more density, in case the kink ends the support
            sides = kink + 1e-6 * jnp.array([-1, 1], z.dtype)
            z = jnp.where(abs(z - kink) < 1e-6, sides[jnp.argmax(self._log_standard(sides))], z)
        return z


class ScaleMixture(_Measured):
    """z given τ is N(0, τ²), and τ has any smooth density.

    Args:
        log_mixing_density: the normalised log density of τ, elementwise, in `jax.numpy`.
        bounds: the range of τ.
    """

    log_mixing_density: LogDensity = static()
    bounds: Support = static()

    kinks = (0.0,)

    def __init__(
        self,
        log_mixing_density: LogDensity,
        loc: ArrayLike = 0.0,
        scale: ArrayLike = 1.0,
        *,
        bounds: tuple[float, float] = (0.0, math.inf),
    ) -> None:
        if not 0 <= bounds[0] < bounds[1]:
            raise ValueError(f"bounds must be a range of non-negative numbers, but got {bounds}")
        vars(self).update(log_mixing_density=log_mixing_density, bounds=Support(*map(float, bounds)))
        self._store(loc=loc, scale=scale)

    def _log_standard(self, z: jax.Array) -> jax.Array:
        """The trapezoid rule in log τ, over the stretch that a coarse pass finds to matter."""

        def log_terms(z: jax.Array, line: jax.Array) -> jax.Array:
            sd = self.bounds.move(self.bounds.middle, line)
            logs = (
                self.log_mixing_density(sd)
                + self.bounds.log_stretch(sd)
                - jnp.log(sd)
                - (z[..., None] / sd) ** 2 / 2
            )
            return jnp.where(jnp.isnan(logs), -jnp.inf, logs)

        depth = -math.log(epsilon(z))
        coarse = jnp.arange(-depth, depth, 0.5, dtype=z.dtype)
        logs = lax.stop_gradient(log_terms(z, coarse))
        matters = logs >= logs.max(axis=-1, keepdims=True) - 0.8 * depth
        low = jnp.where(matters, coarse, jnp.inf).min(axis=-1, keepdims=True) - 0.5
        high = jnp.where(matters, coarse, -jnp.inf).max(axis=-1, keepdims=True) + 0.5
        line = low + (high - low) * jnp.linspace(0, 1, _FINE_NODES, dtype=z.dtype)
        spacing = (high - low)[..., 0] / (_FINE_NODES - 1)
        return jax.nn.logsumexp(log_terms(z, line), axis=-1) + jnp.log(spacing) - LOG_2PI / 2
