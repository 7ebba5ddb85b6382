"""The curves that plots draw from a fit."""

import math
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxbayes import likelihoods
from jaxbayes.core.layout import flatten, pad
from jaxbayes.core.precision import public
from jaxbayes.distributions import Distribution, PointMass
from jaxbayes.inference.checks.check import sample_of, why_unchecked
from jaxbayes.inference.checks.leave_one_out import as_block
from jaxbayes.inference.checks.replicates import raw_estimates, replicate, scalar_rows
from jaxbayes.inference.result import Fit
from jaxbayes.numerics.tails import ndtri
from jaxbayes.tables.models.catalogue import MODELS
from jaxbayes.tables.models.record import Model
from jaxbayes.tables.wording import counted

POINTS = 160
_RUG_MARKS = 1000
_WIDEST_GROUP = 256
_MARGINAL_DRAWS, _FUNNEL_DRAWS = 2**19, 2**15


class Influence(NamedTuple):
    """The posterior mean as the data vary, for groups of low, median and high weight."""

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
        model = model_of_fit(fit)
        return cls(model.unit(fit.noise_shape) if model else 1.0, "log_mean" in rows.columns)

    def to_fit(self, values: np.ndarray) -> np.ndarray:
        return np.log(values) if self.is_ratio else values / self.unit

    def from_fit(self, values: np.ndarray) -> np.ndarray:
        return np.exp(values) if self.is_ratio else values * self.unit


def model_of_fit(fit: Any) -> Model | None:
    """The model whose groups have this kind of data, if they pool into one row."""
    name = type(fit.data).__name__ if isinstance(fit, Fit) else None
    return next((model for model in MODELS.values() if model.likelihood == name), None)


def prior_cdf(prior: Distribution, points: np.ndarray, component: int) -> np.ndarray:
    """The cdf of a scalar prior, or of one component of a vector."""
    if prior.event_shape:
        return np.asarray(prior.cdf(points[:, None]))[:, component]
    return np.asarray(prior.cdf(points))


def has_one_prior(fit: Any) -> bool:
    """Whether all rows share a prior, which they do not with covariates."""
    return isinstance(fit, Fit) and fit.basis is None and math.prod(fit.prior.batch_shape) == 1


def has_check(fit: Any) -> bool:
    """Whether the fit's rows can be simulated."""
    return isinstance(fit, Fit) and not why_unchecked(fit)


def has_forest(fit: Any) -> bool:
    """Whether each row has an interval of its own."""
    return isinstance(fit, Fit) and type(fit.data) is likelihoods.Normal


def has_funnel(fit: Any) -> bool:
    """Whether the limits depend on a row's weight alone, or would without its covariates."""
    if not has_check(fit) or model_of_fit(fit) is None:
        return False
    return has_one_prior(fit) or (
        has_forest(fit) and fit.basis is not None and not fit.basis.spread_columns.any()
    )


@public
def raw_and_weight(fit: Fit) -> list[np.ndarray]:
    """Those of a fit's flat rows, each of shape (rows, components). The weight is as a table gives it."""
    data = scalar_rows(flatten(fit.data, fit.data.batch_shape))
    raw, weight = raw_estimates(data)
    if isinstance(data, likelihoods.Location):
        weight = np.sum(~np.isnan(np.asarray(data.y)), axis=-1, dtype=float)
    return list(np.broadcast_arrays(raw, data.df if isinstance(data, likelihoods.Variance) else weight))


@public
def marginal_draws(fit: Fit) -> np.ndarray:
    """Raw estimates that the fit predicts for rows like its own, of shape (draws, components)."""
    random = np.random.default_rng(0)
    _, data, priors = sample_of(fit, random)
    draws = replicate(data, priors, _MARGINAL_DRAWS // math.prod(data.batch_shape), random)
    return np.where(data.absent, np.nan, draws).reshape(-1, draws.shape[-1])


@public
def funnel(fit: Fit, weights: np.ndarray, tails: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
    """An average row's prior mean; and quantiles of raw estimates under its prior, and under that mean."""
    model: Any = model_of_fit(fit)
    line: Any = fit.line
    prior: Any = flatten(
        fit.prior if line is None else line.for_rows(np.eye(1, line.coefficients.shape[-1])), (1,)
    )
    centre = np.where(np.isfinite(prior.mean), prior.mean, prior.quantile(0.5))

    def quantiles(prior: Distribution, weight: np.ndarray) -> np.ndarray:
        data = model.data_of(0 * weight, weight, fit.noise_shape or 1)
        # The same random numbers at each weight keep the curves smooth.
        draws = replicate(scalar_rows(data), as_block(prior), _FUNNEL_DRAWS, np.random.default_rng(0))
        values, counts = np.unique(draws, return_counts=True)
        return np.interp(tails * _FUNNEL_DRAWS, counts.cumsum() - counts / 2, values)  # smooth for counts too

    limits, noise = (
        np.array([quantiles(x, w) for w in weights[:, None]]).T for x in (prior, PointMass(centre))
    )
    return centre[0], limits, noise


def funnel_of_effects(sd: float, errors: np.ndarray, tails: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
    """The same for a mixed model's effects, which are normal about 0 with this sd."""
    scores = np.asarray(ndtri(tails))[:, None]
    return np.zeros(()), scores * np.hypot(sd, errors), scores * errors


def has_influence(fit: Any) -> bool:
    """Whether `influence` knows the fit's model."""
    if has_one_prior(fit) and isinstance(fit.data, likelihoods.Location):
        return np.size(fit.data.noise.scale) == 1
    return has_one_prior(fit) and model_of_fit(fit) is not None


def influence(fit: Fit, weights: np.ndarray, points: np.ndarray, axis: Axis) -> Influence:
    """The posterior mean at each raw estimate, or for the location model the pull of one value."""
    usable = weights[(weights > 0) & (weights < np.inf)]
    chosen = np.unique(np.quantile(usable if usable.size else [1.0], [0.1, 0.5, 0.9], method="nearest"))
    if isinstance(fit.data, likelihoods.Location):
        return _pull(fit, fit.data, np.unique(np.clip(chosen, 2, _WIDEST_GROUP)).astype(int))
    points = points[(points >= fit.data.support[0]) & (points <= fit.data.support[1])]
    model: Any = model_of_fit(fit)
    raw, weight = (
        np.tile(np.log(points) if axis.is_ratio else points, len(chosen)),
        np.repeat(chosen, len(points)),
    )
    data = model.data_of(raw, weight, fit.noise_shape or 1)
    means = axis.from_fit(np.asarray(fit.apply(data).mean)).reshape(len(chosen), -1)
    sizes = chosen**-0.5 if isinstance(fit.data, likelihoods.Normal) else chosen
    return Influence(points, {f"{model.numbers[1]} {x:.4g}": y for x, y in zip(sizes, means, strict=True)})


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
