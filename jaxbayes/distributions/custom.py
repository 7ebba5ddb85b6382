"""A user's own location-scale density, given directly or as a mixture of normals."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes.core.precision import ArrayLike, epsilon
from jaxbayes.core.records import static
from jaxbayes.distributions.location_scale import LocationScale, LogDensity
from jaxbayes.numerics.special import LOG_2PI
from jaxbayes.numerics.support import Support

_FINE_NODES = 192


class Custom(LocationScale):
    """A prior or a noise model with any density.

    Args:
        log_density: of the standard variable z, elementwise, in `jax.numpy`. Its features should
            be about 1 wide. Log marginals are right only if it is normalised.
        loc, scale: the value is loc + scale * z.
        kinks: the values of z at which it is not smooth.
        modes: the values of z at which it peaks. Quadrature can miss a narrow peak that is not listed.

    Example:
        >>> gumbel = dist.Custom(lambda z: -z - jnp.exp(-z), loc=2)
        >>> print(gumbel.log_prob(2))
        -1.0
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


class ScaleMixture(LocationScale):
    """z given τ is N(0, τ²), and τ has any smooth density.

    Args:
        log_mixing_density: the normalised log density of τ, elementwise, in `jax.numpy`.
        loc, scale: the value is loc + scale * z.
        bounds: the range of τ.

    Example:
        >>> laplace = dist.ScaleMixture(lambda tau: jnp.log(tau) - tau**2 / 2)
        >>> print(np.exp(laplace.log_prob(np.log(2))).round(3))
        0.25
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
