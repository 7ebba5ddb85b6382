"""What it costs, on average, to act as if a value lay beyond a threshold."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.layout import per_event
from jaxbayes.core.precision import ArrayLike, as_array
from jaxbayes.core.rules import enforce, measurement
from jaxbayes.core.summaries import row_method
from jaxbayes.decisions.hits import sign_of
from jaxbayes.distributions import Beta, BetaPrime, Distribution, Gamma, InverseGamma, Normal
from jaxbayes.distributions.abstract_mixture import AbstractMixture
from jaxbayes.distributions.centred import to_mean

_VARIANCE_FUNCTIONS: dict[type, Callable[[Any], Any]] = {
    Normal: lambda t: 1,
    Gamma: lambda t: t,
    Beta: lambda t: t * (1 - t),
    BetaPrime: lambda t: t * (1 + t),
    InverseGamma: lambda t: t * t,
}
_RULE: Any = np.polynomial.legendre.leggauss(16)
_POWER = 3  # which crowds the points into the far tail, where the quantile is steep


def expected_loss(marginals: Distribution, threshold: ArrayLike, side: str = "above") -> jax.Array:
    """E max(t - θ, 0) for acting as if θ were above t, and E max(θ - t, 0) for below.

    Example:
        >>> float(expected_loss(Normal(0, 1), 0).round(4))
        0.3989
    """
    sign, threshold = sign_of(side, "above", "below"), as_array(threshold)
    enforce(measurement("threshold", threshold))
    return _losses(marginals, threshold)[sign < 0]


@row_method
def _losses(marginals: Distribution, threshold: jax.Array) -> tuple[jax.Array, ...]:
    """The expected losses of acting as if above, and as if below."""
    named, threshold = getattr(marginals, "distribution", marginals), xp.asarray(threshold)
    if isinstance(named, AbstractMixture):
        found = named.by_block(_of_mixture, threshold)
    else:
        found = (_by_parts if type(named) in _VARIANCE_FUNCTIONS else _by_quadrature)(named, threshold)
    return tuple(marginals._unless_invalid(xp.maximum(x, 0)) for x in found)


def _of_mixture(rows: AbstractMixture, threshold: jax.Array) -> tuple[jax.Array, ...]:
    blend = rows.blend()
    losses = blend.several(lambda part: _losses(part._marginals(), threshold[None]))
    return tuple(map(blend.average, losses))


def _by_parts(conjugate: Any, t: jax.Array) -> tuple[jax.Array, jax.Array]:
    """E max(t - θ, 0) = (t - mean) F(t) + V(t) f(t) / n₀, for a conjugate prior of weight n₀."""
    (mean, dispersion), sides = to_mean(conjugate.hyper, conjugate.extra_weight), conjugate._sides(t)
    spread = dispersion * _VARIANCE_FUNCTIONS[type(conjugate)](t)
    density = conjugate._log_prob(t)
    term = xp.where((spread > 0) & (density < np.inf), spread * xp.exp(xp.minimum(density, 700)), 0)
    losses = (t - mean) * xp.exp(sides.below) + term, (mean - t) * xp.exp(sides.above) + term
    if not conjugate.extra_weight:
        return losses
    has_mean, rough = mean < np.inf, _by_quadrature(conjugate, t) if _may_lack(mean) else losses
    return xp.where(has_mean, losses[0], rough[0]), xp.where(has_mean, losses[1], np.inf)


def _may_lack(mean: jax.Array) -> bool:
    return isinstance(mean, jax.Array) or bool(np.isinf(mean).any())


def _by_quadrature(marginals: Distribution, t: jax.Array) -> tuple[jax.Array, jax.Array]:
    """∫ |Q(p) - t| dp over the tail beyond t that lacks the mean. The two losses differ by t - mean."""
    mean, mass = marginals._mean(), marginals._cdf(t)
    is_upper = t > mean
    tail, tiny = xp.where(is_upper, 1 - mass, mass), np.finfo(mass.dtype).eps
    points, weights = (per_event(x.astype(mass.dtype), tail.ndim) for x in ((_RULE[0] + 1) / 2, _RULE[1] / 2))
    depths = xp.clip(tail * points**_POWER, tiny, 1 - tiny)
    gaps = marginals._quantiles(xp.where(is_upper, 1 - depths, depths)) - t
    gaps = xp.maximum(xp.where(is_upper, gaps, -gaps), 0)
    beyond = xp.where(
        xp.isnan(mean), np.inf, tail * (_POWER * points ** (_POWER - 1) * weights * gaps).sum(0)
    )
    other = xp.where(xp.isnan(mean), np.inf, beyond + abs(t - mean))
    return xp.where(is_upper, other, beyond), xp.where(is_upper, beyond, other)
