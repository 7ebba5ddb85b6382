"""The curves that plots draw from a fit."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxbayes import likelihoods
from jaxbayes.core.layout import pad
from jaxbayes.distributions import Distribution
from jaxbayes.inference.result import Fit
from jaxbayes.tables.result import counted

POINTS = 160
_RUG_MARKS = 1000
_WIDEST_GROUP = 256
# Each likelihood from a raw estimate and its weight.
_FROM_RAW: dict[type, Callable[[Any, Any], likelihoods.Likelihood]] = {
    likelihoods.Normal: lambda raw, weight: likelihoods.Normal(raw, weight**-0.5),
    likelihoods.Poisson: lambda raw, weight: likelihoods.Poisson(raw * weight, weight),
    likelihoods.Binomial: lambda raw, weight: likelihoods.Binomial(raw * weight, weight),
    likelihoods.Variance: likelihoods.Variance,
}


class Influence(NamedTuple):
    """How the posterior mean answers to the data, for a light, a typical and a heavy group."""

    points: np.ndarray
    lines: dict[str, Any]
    residuals: np.ndarray | None = None
    """For the location model, whose points are distances: those of the observed values, thinned."""


def prior_cdf(prior: Distribution, points: np.ndarray, component: int) -> np.ndarray:
    """The cdf of a scalar prior, or of one component of a vector."""
    if prior.event_shape:
        return np.asarray(prior.cdf(points[:, None]))[:, component]
    return np.asarray(prior.cdf(points))


def has_one_prior(fit: Any) -> bool:
    """Whether all rows share a prior, which they do not with covariates."""
    return isinstance(fit, Fit) and fit.basis is None


def has_influence(fit: Any) -> bool:
    """Whether `influence` knows the fit's model."""
    if has_one_prior(fit) and isinstance(fit.data, likelihoods.Location):
        return np.size(fit.data.noise.scale) == 1
    return has_one_prior(fit) and type(fit.data) in _FROM_RAW


def influence(fit: Fit, weights: np.ndarray, points: np.ndarray) -> Influence:
    """The posterior mean at each raw estimate, or for the location model the pull of one value."""
    usable = weights[(weights > 0) & (weights < np.inf)]
    chosen = np.unique(np.quantile(usable if usable.size else [1.0], [0.1, 0.5, 0.9], method="nearest"))
    if isinstance(fit.data, likelihoods.Location):
        return _pull(fit, fit.data, np.unique(np.clip(chosen, 2, _WIDEST_GROUP)).astype(int))
    points = points[(points >= fit.data.support[0]) & (points <= fit.data.support[1])]
    raw, weight = np.tile(points, len(chosen)), np.repeat(chosen, len(points))
    data = _FROM_RAW[type(fit.data)](raw, weight)
    means = fit.apply(data).mean.reshape(len(chosen), -1)
    return Influence(points, {f"weight {w:.4g}": line for w, line in zip(chosen, means, strict=True)})


def _pull(fit: Fit, data: likelihoods.Location, sizes: np.ndarray) -> Influence:
    """One value moves. The rest of its group stay at the noise's quantiles, around the prior's median."""
    residuals = np.asarray(data.y) - fit.posterior().mean[:, None]
    residuals = np.sort(residuals[np.isfinite(residuals)])
    noise, centre = data.noise, fit.prior.quantile(0.5)
    scale = np.asarray(noise.scale).item()
    reach = np.clip(1.05 * abs(residuals).max(), 6 * scale, 30 * scale)
    points = np.linspace(-reach, reach, POINTS)
    y = np.full((len(sizes), POINTS, sizes.max()), np.nan)
    y[..., 0] = points
    for rows, size in zip(y, sizes, strict=True):
        quantiles = noise.quantile(pad(np.arange(1, size) / size, _WIDEST_GROUP, 0.5))
        rows[:, 1:size] = quantiles.ravel()[: size - 1]
    means = fit.apply(data.replace(y=centre + y.reshape(-1, sizes.max()))).mean.reshape(len(sizes), -1)
    lines = {f"among {counted(int(size), 'value')}": x - centre for size, x in zip(sizes, means, strict=True)}
    residuals = residuals.clip(-reach, reach)
    marks = np.linspace(0, len(residuals) - 1, min(len(residuals), _RUG_MARKS)).astype(int)
    return Influence(points, lines, residuals[marks])
