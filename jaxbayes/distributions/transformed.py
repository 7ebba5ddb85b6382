"""Priors for a rate or a probability, stated on the log or logit scale."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import expit, logit

from jaxbayes.core.layout import flatten
from jaxbayes.core.records import static
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.location_scale import LocationScale
from jaxbayes.distributions.shifts import Shifts
from jaxbayes.numerics.quadrature import summaries
from jaxbayes.numerics.quadrature.integrand import Integrand
from jaxbayes.numerics.support import POSITIVE, UNIT, Support

_LINKS: dict[Any, str] = {
    **dict.fromkeys(("log", jnp.log, np.log, jnp.exp, np.exp), "log"),
    **dict.fromkeys(("logit", logit, expit, jax.nn.sigmoid), "logit"),
}


class Transformed(Distribution):
    """A positive value whose log, or a probability whose logit, follows `base`.

    Args:
        base: a distribution on the real line.
        link: "log" or "logit". The JAX function of that name, or its inverse, will do too.

    Example:
        >>> print(dist.Transformed(dist.Normal(0, 1), "logit").quantile(0.5))
        0.5
    """

    base: LocationScale
    link: str = static()

    documented = "base link"

    def __init__(self, base: LocationScale, link: str | Callable[..., Any]) -> None:
        if not isinstance(base, LocationScale):
            raise TypeError(f"base must be a distribution with a loc and a scale, but got {base!r}")
        if link not in _LINKS:
            raise ValueError(f"link must be 'log' or 'logit', but got {link!r}")
        vars(self).update(base=base, link=_LINKS[link])

    @property
    def support(self) -> Support:
        return POSITIVE if self.link == "log" else UNIT

    @property
    def invalid(self) -> jax.Array:
        return self.base.invalid

    def parameters(self) -> dict[str, Any]:
        return self.base.parameters()

    def point_mass(self) -> tuple[jax.Array, jax.Array]:
        return self.base.scale == 0, self.support.from_line(self.base.loc)

    def factor(self) -> Shifts:
        return self.base.factor()

    def __repr__(self) -> str:
        return f"Transformed({self.base!r}, {self.link!r})"

    def _log_prob(self, value: jax.Array) -> jax.Array:
        outside = (value <= self.support.low) | (value >= self.support.high)
        value = jnp.where(outside, self.support.middle, value)
        return jnp.where(
            outside,
            -jnp.inf,
            self.base._log_prob(self.support.to_line(value)) - self.support.log_stretch(value),
        )

    def _cdf(self, value: jax.Array) -> jax.Array:
        return self.base._cdf(self.support.to_line(value))

    def _quantile(self, probability: jax.Array) -> jax.Array:
        return self.support.from_line(self.base._quantile(probability))

    def _ends(self) -> tuple[jax.Array, jax.Array]:
        # An infinite end must not pass through the link, which would make gradients NaN.
        low, high = (
            jnp.where(jnp.isinf(end), limit, self.support.from_line(jnp.where(jnp.isinf(end), 0, end)))
            for end, limit in zip(self.base._ends(), self.support, strict=True)
        )
        return low, high

    def _sample(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return self.support.from_line(self.base._sample(key, shape))

    def _moments(self) -> tuple[jax.Array, jax.Array]:
        found = summaries.moments(Integrand((flatten(self, self.batch_shape).factor(),), 2, self.support))
        mean, variance = (x.reshape(self.batch_shape) for x in (found.mean, found.variance))
        point, value = self.point_mass()
        return jnp.where(point, value, mean), jnp.where(point, 0, variance)

    def _mean(self) -> jax.Array:
        return self._moments()[0]

    def _variance(self) -> jax.Array:
        return self._moments()[1]
