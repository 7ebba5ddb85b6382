"""The beta distribution, of a probability and of its odds."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxbayes.core.precision import ArrayLike, derived
from jaxbayes.distributions.base import Names, positive_arguments
from jaxbayes.distributions.centred import Centred
from jaxbayes.distributions.gamma import draw_log_gamma, log_power_limit
from jaxbayes.numerics.elementary import expm1, log1p, ratio
from jaxbayes.numerics.special import log_gamma_peak
from jaxbayes.numerics.support import POSITIVE, UNIT
from jaxbayes.numerics.unimodal import Unimodal


class _GammaRatio(Centred):
    """A function of the ratio of two gamma variables, with shapes alpha and beta."""

    parameter_ranges: ClassVar = {"alpha": POSITIVE, "beta": POSITIVE}

    @derived
    def alpha(self) -> jax.Array:
        """The first shape: infinite for a point mass."""
        return ratio(self.centre, self.dispersion, jnp.inf)

    @derived
    def beta(self) -> jax.Array:
        """The second shape: infinite for a point mass."""
        return ratio(self._complement(), self.dispersion, jnp.inf)

    def _complement(self) -> jax.Array | float:
        raise NotImplementedError

    def _unimodal(self) -> Unimodal:
        a, b = self.alpha, self.beta
        # Written around the smaller shape, the two terms of the kernel cancel least.
        sign, smaller = jnp.where(a < b, 1, -1), jnp.where(a < b, a, b)
        share = smaller / (a + b)
        overflow = math.log(jnp.finfo(a.dtype).max) - 1

        def log_kernel(z: jax.Array) -> jax.Array:
            capped = jnp.minimum(sign * z, overflow)
            return smaller * sign * z - (a + b) * (log1p(share * expm1(capped)) + (sign * z - capped))

        log_peak = log_gamma_peak(a) + log_gamma_peak(b) - log_gamma_peak(a + b)
        return Unimodal(log_kernel, log_peak, jnp.sqrt(1 / a + 1 / b), log1p(1 / a) - log1p(1 / b))

    def _log_prob_at_ends(self, value: jax.Array) -> jax.Array:
        a, b = self.alpha, self.beta
        return jnp.where(value == 0, log_power_limit(a - 1, b), log_power_limit(b - 1, a))

    def _draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        first, second = jax.random.split(key)
        return self._from_line(
            draw_log_gamma(first, self.alpha, shape) - draw_log_gamma(second, self.beta, shape)
        )


class Beta(_GammaRatio):
    """The conjugate prior of a probability. Its centre is the mean, its dispersion 1 / (alpha + beta)."""

    support = UNIT

    def __init__(self, alpha: ArrayLike, beta: ArrayLike) -> None:
        a, b = positive_arguments(alpha=alpha, beta=beta)
        self._store(centre=a / (a + b), dispersion=1 / (a + b))

    def _complement(self) -> jax.Array:
        return 1 - self.centre

    def _variance(self) -> jax.Array:
        return self.centre * (1 - self.centre) * self.dispersion / (1 + self.dispersion)


class BetaPrime(_GammaRatio):
    """The conjugate prior of a negative binomial's mean per unit of size: the odds of a beta.

    Its centre is alpha / beta and its dispersion 1 / beta.
    """

    centre_names: ClassVar[Names] = ("centre",)
    dispersion_names: ClassVar[Names] = ("dispersion", "beta")
    extra_weight: ClassVar[int] = 1
    support = POSITIVE

    def __init__(self, alpha: ArrayLike, beta: ArrayLike) -> None:
        a, b = positive_arguments(alpha=alpha, beta=beta)
        self._store(centre=a / b, dispersion=1 / b)

    def _complement(self) -> float:
        return 1.0

    def _variance(self) -> jax.Array:
        mean = self._mean()
        return ratio(mean * (1 + mean) * self.dispersion, 1 - 2 * self.dispersion, jnp.inf)
