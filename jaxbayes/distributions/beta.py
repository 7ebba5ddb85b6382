"""The beta distribution, of a probability and of its odds."""

import math
from typing import ClassVar

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.precision import ArrayLike, cached
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions.base import Names, positive_arguments
from jaxbayes.distributions.centred import Centred, StandardForm
from jaxbayes.distributions.gamma import draw_log_gamma, log_power_limit
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.special import log_gamma_peak
from jaxbayes.numerics.support import POSITIVE, UNIT
from jaxbayes.numerics.unimodal import Unimodal


def _log_ratio_density(a: jax.Array, b: jax.Array) -> Unimodal:
    """The density of the log of the ratio of two gamma variables with mean one and these shapes."""
    # Written around the smaller shape, the two terms of the kernel cancel least.
    sign, smaller, total = 2 * (a < b).astype(a.dtype) - 1, xp.where(a < b, a, b), a + b
    share = smaller / total
    overflow = math.log(np.finfo(a.dtype).max) - 1

    def log_kernel(z: jax.Array) -> jax.Array:
        capped = xp.minimum(t := sign * z, overflow)
        return smaller * t - total * (xp.log1p(share * xp.expm1(capped)) + (t - capped))

    def slope(z: jax.Array) -> jax.Array:
        growth = xp.expm1(xp.minimum(sign * z, overflow))
        return sign * smaller * (share - 1) * (growth / (1 + share * growth))

    log_peak = log_gamma_peak(a) + log_gamma_peak(b) - log_gamma_peak(total)
    return Unimodal(
        log_kernel, log_peak, xp.sqrt(1 / a + 1 / b), xp.log((1 + 1 / a) / (1 + 1 / b)), slope=slope
    )


class _GammaRatio(Centred):
    """A function of the ratio of two gamma variables, with shapes alpha and beta."""

    parameter_ranges: ClassVar = {"alpha": POSITIVE, "beta": POSITIVE}

    documented = "alpha beta"

    @cached
    def alpha(self) -> jax.Array:
        """The first shape: infinite for a point mass."""
        return ratio(self.centre, self.dispersion, np.inf)

    @cached
    def beta(self) -> jax.Array:
        """The second shape: infinite for a point mass."""
        return ratio(self._complement(), self.dispersion, np.inf)

    def _complement(self) -> jax.Array | float:
        raise NotImplementedError

    def _unimodal(self) -> Unimodal:
        return _log_ratio_density(*self._shapes())

    def _standard_form(self) -> StandardForm:
        def density(width: jax.Array, share: jax.Array) -> Unimodal:
            return _log_ratio_density(1 / (width**2 * (1 - share)), 1 / (width**2 * share))

        a, b = self._shapes()
        return StandardForm(density, xp.sqrt(1 / a + 1 / b), xp.clip(a / (a + b), 1e-100, 1 - 2**-53))

    def _shapes(self) -> tuple[jax.Array, jax.Array]:
        """Alpha and beta, given that this is no point mass."""
        a, b = xp.broadcast_arrays(self.centre / self.dispersion, self._complement() / self.dispersion)
        return a, b

    def _log_prob_at_ends(self, value: jax.Array) -> jax.Array:
        a, b = self._shapes()
        return xp.where(value == 0, log_power_limit(a - 1, b), log_power_limit(b - 1, a))

    def _draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        first, second = jax.random.split(key)
        return self._from_line(
            draw_log_gamma(first, self.alpha, shape) - draw_log_gamma(second, self.beta, shape)
        )


@uses_xp
class Beta(_GammaRatio):
    """The conjugate prior of a probability. Its centre is the mean, its dispersion 1 / (alpha + beta).

    Args:
        alpha, beta: the successes and the failures that the prior is worth.

    Example:
        >>> print(dist.Beta(2, 6).mean)
        0.25
    """

    support = UNIT

    def __init__(self, alpha: ArrayLike, beta: ArrayLike) -> None:
        a, b = positive_arguments(alpha=alpha, beta=beta)
        self._store(centre=a / (a + b), dispersion=1 / (a + b))

    def _complement(self) -> jax.Array:
        return 1 - self.centre

    def _variance(self) -> jax.Array:
        return self.centre * (1 - self.centre) * self.dispersion / (1 + self.dispersion)


@uses_xp
class BetaPrime(_GammaRatio):
    """The conjugate prior of a negative binomial's mean per unit of size: the odds of a beta.

    Its centre is alpha / beta and its dispersion 1 / beta.

    Args:
        alpha, beta: those of the beta.

    Example:
        >>> print(dist.BetaPrime(2, 5).mean.round(3))
        0.5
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
        return ratio(mean * (1 + mean) * self.dispersion, 1 - 2 * self.dispersion, np.inf)
