"""What another observation like each row would be: its expected value, and an equal-tailed interval.

Counts and amounts take the conjugate distribution that has the posterior's mean and sd, which is the
posterior itself under a plug-in conjugate prior.
"""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from jaxbayes import distributions, likelihoods
from jaxbayes.inference.engines.choose import log_marginal

NOISE, POWER, FLOOR = FITTED = "fitted noise", "fitted power", "least value"
"""Columns beside a row's estimates: a fit's shape or scale, a Tweedie's power, and a bound on values."""
GROUP_WEIGHT = "group weight"

_STEPS_PER_SD, _FIRST_SDS, _LAST_SDS = 8, 6, 1000
_STEPS_PER_FOLD = 32
_LARGEST_SHAPE = 1e12

type Prediction = tuple[np.ndarray, np.ndarray, np.ndarray]


def moments(rows: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The posterior mean and sd of each row's group."""
    return rows["posterior_mean"].to_numpy(), rows["posterior_sd"].to_numpy()


def weights(rows: pl.DataFrame, role: str) -> np.ndarray:
    """Each row's trials, exposure or weight, which is 1 if the table has none."""
    return rows[role].to_numpy() if role in rows.columns else np.ones(rows.height)


def times(weight: np.ndarray, average: Prediction) -> Prediction:
    """The same for the total, which is 0 where the weight is."""
    expected, lower, upper = (np.where(weight == 0, 0, weight * values) for values in average)
    return expected, lower, upper


def critical_value(tails: ArrayLike, df: ArrayLike = np.inf) -> np.ndarray:
    """The quantile of Student's t, by default the normal, that leaves this probability in the two tails."""
    tails, df = np.asarray(tails), np.asarray(df)
    is_known = (df > 0) & (tails > 0)
    noise = (
        distributions.Normal() if np.all(df == np.inf) else distributions.StudentT(np.where(df > 0, df, 1))
    )
    return np.where(is_known, -np.asarray(noise.quantile(np.where(is_known, tails / 2, 0.25))), np.nan)


def df_of(rows: pl.DataFrame) -> ArrayLike:
    """The degrees of freedom of each row's se, which are infinite if the table has none."""
    return rows["df"].to_numpy() if "df" in rows.columns else np.inf


def of_estimate(rows: pl.DataFrame, se: np.ndarray, level: float) -> Prediction:
    """For normal or Student t noise."""
    return with_noise(rows, se * critical_value(1 - level, df_of(rows)))


def with_noise(rows: pl.DataFrame, half_width: np.ndarray) -> Prediction:
    """The half-widths of the posterior's interval and the noise's add in squares, exactly so for normals."""
    mean, lower, upper = rows["posterior_mean", "lower", "upper"].to_numpy().T
    middle = np.where(np.isfinite(mean), mean, (lower + upper) / 2)
    return mean, middle - np.hypot(middle - lower, half_width), middle + np.hypot(upper - middle, half_width)


def of_average(rows: pl.DataFrame, shape: np.ndarray, level: float) -> Prediction:
    """Gamma noise times an inverse gamma mean is a multiple of a beta prime."""
    mean, sd = moments(rows)
    prior_shape = np.minimum(2 + (mean / sd) ** 2, _LARGEST_SHAPE)
    known, ends = np.isfinite(mean * prior_shape) & (shape > 0), np.full((2, rows.height), np.nan)
    ends[:, known] = distributions.BetaPrime(shape[known], prior_shape[known]).interval(level)
    lower, upper = ends * mean * (prior_shape - 1) / shape
    return mean, lower, upper


def of_tweedie(rows: pl.DataFrame, dispersion: np.ndarray, power: np.ndarray, level: float) -> Prediction:
    """A Tweedie amount is 0 if it has no claim. Otherwise it is taken as the gamma with its moments."""
    mean, sd = moments(rows)
    claims, spread = mean ** (2 - power) / (dispersion * (2 - power)), ((2 - power) * sd / mean) ** 2 + 1e-12
    chance = -np.expm1(-np.log1p(claims * spread) / spread)  # of any claim
    square = dispersion * mean**power * (1 + (sd / mean) ** 2) ** (power * (power - 1) / 2) + sd**2 + mean**2
    shape = 1 / np.maximum(square * chance / mean**2 - 1, 1 / _LARGEST_SHAPE)
    shares = 1 - np.array([[1 + level], [1 - level]]) / 2 / chance
    ends, known = np.where(shares <= 0, 0, np.nan), (shares > 0) & np.isfinite(shape)
    ends[known] = distributions.Gamma(np.broadcast_to(shape, ends.shape)[known], 1.0).quantile(shares[known])
    lower, upper = ends * mean / (chance * shape)
    return mean, lower, upper


def of_successes(rows: pl.DataFrame, trials_role: str, level: float) -> Prediction:
    """The rarer outcome is counted, so that the long tail is the upper one."""
    trials, (mean, sd) = weights(rows, trials_role), moments(rows)
    is_common = mean > 0.5
    _, lower, upper = of_counts(likelihoods.Binomial, trials, np.where(is_common, 1 - mean, mean), sd, level)
    lower, upper = np.where(is_common, [trials - upper, trials - lower], [lower, upper])
    return trials * mean, lower, upper


def of_counts(
    likelihood: Any, weight: np.ndarray, mean: np.ndarray, sd: np.ndarray, level: float
) -> Prediction:
    """Sums the marginal probabilities of counts: one by one if their sd is under 16, and else in strides."""
    _, linear, quadratic = likelihood.family.variance_coefficients
    unit_variance, expected = mean * (linear + quadratic * mean), weight * mean
    dispersion = np.where(sd > 0, 1 / np.maximum(unit_variance / sd**2 + quadratic, 1e-12), 0)
    spread = np.sqrt(weight * (unit_variance + (quadratic + weight) * sd**2))
    top = weight if quadratic < 0 else np.full_like(weight, np.inf)

    tails = np.array([[1 - level], [1 + level]]) / 2
    ends = np.tile(np.where((spread == 0) | (weight == 0), 0, np.nan), (2, 1))
    active = np.flatnonzero(np.isfinite(expected * dispersion) & (spread > 0))
    count, mass = np.floor(np.maximum(expected - _FIRST_SDS * spread, 0))[active], np.zeros(len(active))
    while active.size:
        beyond, room = count - expected[active], np.minimum(count, top[active] - count)
        # Strides are short beside the ends of the range, where probability can pile up.
        longest = np.minimum(np.maximum(spread[active], beyond / 2) / _STEPS_PER_SD, room / _STEPS_PER_FOLD)
        stride = np.maximum(np.floor(longest), 1)
        data = likelihood(count + (stride - 1) / 2, weight[active])
        each = np.exp(log_marginal(data, distributions.Conjugate(mean[active], dispersion[active])))
        needed = np.ceil((tails - mass) / each)
        is_last = (count + stride > top[active]) | (beyond > _LAST_SDS * spread[active]) | ~(count < 2**52)
        found = (mass < tails) & ((needed <= stride) | is_last)
        ends[:, active] = np.where(found, count + np.fmin(needed, stride) - 1, ends[:, active])
        count, mass = count + stride, mass + stride * each
        active, count, mass = (x[(mass < tails[1]) & ~is_last] for x in (active, count, mass))
    return expected, ends[0], ends[1]
