"""Repeated measurements of one value, with noise of any shape."""

import math

import jax
import numpy as np

from jaxbayes import distributions
from jaxbayes.core import xp
from jaxbayes.core.kernels import rowwise
from jaxbayes.core.layout import per_event
from jaxbayes.core.precision import ArrayLike, as_array
from jaxbayes.core.records import map_numbers
from jaxbayes.core.rules import Rule, measurement, positive
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions.centred import Hyper
from jaxbayes.distributions.location_scale import LocationScale
from jaxbayes.families.likelihood import Likelihood
from jaxbayes.likelihoods.normal import Normal
from jaxbayes.numerics.quadrature.factors import Warped
from jaxbayes.numerics.quadrature.integrand import Factor
from jaxbayes.numerics.special import LOG_2PI
from jaxbayes.numerics.support import REAL, Support


@uses_xp
class Location(Likelihood):
    """y = θ + noise. The parameter is θ.

    Args:
        y: a group's observations on the last axis, with NaN for absent ones.
        noise: a `LocationScale`. Its parameters may have one value per row or broadcast against `y`.
        scale: multiplies the noise, and broadcasts likewise. NaN or infinity marks an observation as absent.

    Example:
        >>> data = likelihoods.Location([[1, 3, np.nan], [3, 4, 5]], dist.Normal())
        >>> jb.posterior(data, dist.Normal()).mean.round(2)
        array([1.33, 3.  ])
    """

    y: jax.Array
    noise: LocationScale

    support = REAL
    documented = "noise y"

    def __init__(self, y: ArrayLike, noise: LocationScale, scale: ArrayLike | None = None) -> None:
        if not isinstance(noise, LocationScale) or (noise.singular and noise.trusted):
            raise TypeError(
                f"noise must be a Normal, StudentT, Cauchy, Laplace, Logistic or Custom, but got {noise!r}"
            )
        y = as_array(y)
        if not np.size(y) and np.shape(y)[-1] == 0:
            raise ValueError("y needs at least one column; use NaN for an absent observation")
        noise = map_numbers(lambda x, _: _per_observation(x, np.shape(y)), noise)
        if scale is not None:
            scale = _per_observation(as_array(scale), np.shape(y))
            y = xp.where(scale < np.inf, y, np.nan)
            scale = xp.where(xp.isnan(y), 1, scale)
            noise = noise.replace(loc=noise.loc * scale, scale=noise.scale * scale)
        self._store(y=y, noise=noise)

    def event_ndim_of(self, name: str) -> int:
        return 1

    def rules(self) -> list[Rule]:
        return [measurement("y", self.y), positive("scale", self.noise.scale), *self.noise.rules()]

    @property
    def absent(self) -> jax.Array:
        return xp.isnan(self.y).all(axis=-1)

    def rough(self) -> tuple[jax.Array, jax.Array]:
        values = self.y - self.noise.loc
        median = values[..., 0] if values.shape[-1] == 1 else xp.nanmedian(values, axis=-1)
        return median, xp.where(xp.isnan(values), 0, self.noise.scale**-2).sum(axis=-1) ** -0.5

    def with_noise_scale(self, scale: jax.Array | None) -> Location:
        if scale is None:
            return self
        return self.replace(noise=self.noise.replace(scale=per_event(scale, self.y.ndim - scale.ndim)))

    def with_noise_times(self, factor: jax.Array) -> Location:
        return self.replace(noise=self.noise.replace(scale=self.noise.scale * factor[..., None]))

    def reduced(self) -> Likelihood:
        # With normal noise, the weighted mean holds all that the observations say about θ.
        if not isinstance(self.noise, distributions.Normal):
            return self
        return _reduce(self)

    def factor(self, support: Support) -> Factor:
        points = xp.where(self.usable[:, None], self.y - self.noise.loc, np.nan)
        factor = self.noise.harmless().replace(loc=points).as_shifts(sign=-1)
        return factor if support == REAL else Warped(factor, support)

    def only(self, keep: jax.Array) -> Location:
        return self.replace(y=xp.where(keep[..., None], self.y, 0), noise=self.noise.harmless())

    def _log_prob(self, parameter: jax.Array) -> jax.Array:
        present = ~xp.isnan(self.y)
        logs = self.noise._log_prob(xp.where(present, self.y, 0) - parameter[..., None])
        return xp.where(present, logs, 0).sum(axis=-1)


@uses_xp
class SampleMean(Normal):
    """The mean of normal observations, with the log density of their scatter about it."""

    log_scatter: jax.Array

    @property
    def log_constant(self) -> jax.Array:
        return xp.where(self.usable, self.log_scatter, 0)

    def with_noise_times(self, factor: jax.Array) -> SampleMean:
        """The observations are not kept, so `log_scatter` stays as it was."""
        return self.replace(se=self.se * factor)

    def log_marginal(self, hyper: Hyper) -> jax.Array:
        return super().log_marginal(hyper) + self.log_scatter


@rowwise
def _reduce(data: Location) -> SampleMean:
    valid = data.only(data.usable)
    present = ~xp.isnan(valid.y)
    values = xp.where(present, valid.y, 0) - valid.noise.loc
    weights = xp.where(present, valid.noise.scale**-2, 0)
    precision = weights.sum(axis=-1)
    mean = (weights * values).sum(axis=-1) / precision
    log_scatter = valid._log_prob(mean) + (LOG_2PI - xp.log(precision)) / 2
    se = xp.where(data.invalid, -1, xp.where(data.absent, np.inf, precision**-0.5))
    return SampleMean.unchecked(estimate=mean, se=se, log_scatter=log_scatter)


def _per_observation(parameter: jax.Array, observations: tuple[int, ...]) -> jax.Array:
    """A noise parameter, shaped to broadcast against the observations."""
    shape = np.shape(parameter)
    fits = all(n in (1, m) for n, m in zip(shape[::-1], observations[::-1], strict=False))
    if shape and shape == observations[:-1] and math.prod(shape) > 1:
        if fits:
            raise ValueError(
                f"a noise parameter of shape {shape} could be per row or per observation of y; "
                f"give it the shape {(*shape, 1)} or {(1, *shape)}"
            )
        return parameter[..., None]
    if not fits:
        raise ValueError(f"a noise parameter of shape {shape} does not fit y, whose shape is {observations}")
    return parameter
