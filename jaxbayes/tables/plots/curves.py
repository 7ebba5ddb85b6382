"""The curves that plots draw from a fit."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxbayes import likelihoods
from jaxbayes.core.layout import pad
from jaxbayes.distributions import Distribution
from jaxbayes.inference.result import Fit
from jaxbayes.tables.models.catalogue import MODELS
from jaxbayes.tables.models.record import Model
from jaxbayes.tables.wording import counted

POINTS = 160
_RUG_MARKS = 1000
_WIDEST_GROUP = 256


class Influence(NamedTuple):
    """How the posterior mean answers to the data, for a light, a typical and a heavy group."""

    points: np.ndarray
    lines: dict[str, Any]
    residuals: np.ndarray | None = None
    """For the location model, whose points are distances: those of the observed values, thinned."""


class Axis(NamedTuple):
    """How the values in a result follow from a fit's parameter."""

    unit: float
    is_ratio: bool

    @classmethod
    def of(cls, fit: Any, rows: pl.DataFrame) -> Axis:
        model = _model_of(fit)
        return cls(model.unit(fit.noise_shape) if model else 1.0, "log_mean" in rows.columns)

    def to_fit(self, values: np.ndarray) -> np.ndarray:
        return np.log(values) if self.is_ratio else values / self.unit

    def from_fit(self, values: np.ndarray) -> np.ndarray:
        return np.exp(values) if self.is_ratio else values * self.unit


def _model_of(fit: Any) -> Model | None:
    name = type(fit.data).__name__ if isinstance(fit, Fit) else None
    return next((model for model in MODELS.values() if model.likelihood == name), None)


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
    return has_one_prior(fit) and _model_of(fit) is not None


def influence(fit: Fit, weights: np.ndarray, points: np.ndarray, axis: Axis) -> Influence:
    """The posterior mean at each raw estimate, or for the location model the pull of one value."""
    usable = weights[(weights > 0) & (weights < np.inf)]
    chosen = np.unique(np.quantile(usable if usable.size else [1.0], [0.1, 0.5, 0.9], method="nearest"))
    if isinstance(fit.data, likelihoods.Location):
        return _pull(fit, fit.data, np.unique(np.clip(chosen, 2, _WIDEST_GROUP)).astype(int))
    points = points[(points >= fit.data.support[0]) & (points <= fit.data.support[1])]
    model: Any = _model_of(fit)
    raw, weight = (
        np.tile(np.log(points) if axis.is_ratio else points, len(chosen)),
        np.repeat(chosen, len(points)),
    )
    data = getattr(likelihoods, model.likelihood)(*model.from_raw(raw, weight, fit.noise_shape))
    means = axis.from_fit(np.asarray(fit.apply(data).mean)).reshape(len(chosen), -1)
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
