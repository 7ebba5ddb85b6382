"""Counts of successes or of events. A group's counts add up, and so do its trials or exposures."""

from collections.abc import Callable
from typing import Any

lazy import numpy as np
lazy import polars as pl

from jaxbayes.tables.models.record import METHODS, TWO_STAGE_OPTIONS, Model, Shape
from jaxbayes.tables.options.schema import Settings
lazy from jaxbayes import likelihoods
lazy from jaxbayes.tables.input.columns import Columns
lazy from jaxbayes.tables.models import pooling, predictive


def _pool_binomial(columns: Columns, *_: Any) -> pooling.Groups:
    pooling.require_whole(columns, "successes", "trials")
    return _summed(columns, likelihoods.Binomial, "successes", "trials")


def _pool_poisson(columns: Columns, *_: Any) -> pooling.Groups:
    pooling.require_whole(columns, "count")
    return _summed(columns, likelihoods.Poisson, "count", "exposure")


def _pool_negative_binomial(columns: Columns, settings: Settings, _: Any) -> pooling.Groups:
    groups = _pool_poisson(columns)
    size = groups.weight * (settings.shape or 1.0)
    return groups._replace(data=likelihoods.NegativeBinomial(groups.numbers["count"], size))


def _summed(
    columns: Columns, likelihood: Callable[..., likelihoods.Likelihood], count: str, weight: str
) -> pooling.Groups:
    pooling.require_valid(columns, likelihood, count, weight)
    sums = pooling.pooled(columns, **{count: pl.sum(count), weight: pl.sum(weight)})
    counts, weights = sums.numbers.values()
    return sums.groups(likelihood(counts, weights), counts / weights, weights)


def _predict_poisson(rows: pl.DataFrame, settings: Settings) -> predictive.Prediction:
    exposure = predictive.weights(rows, "exposure")
    return predictive.of_counts(likelihoods.Poisson, exposure, *predictive.moments(rows), settings.level)


def _predict_negative_binomial(rows: pl.DataFrame, settings: Settings) -> predictive.Prediction:
    shape = rows[predictive.NOISE].to_numpy()
    size, (mean, sd) = shape * rows["exposure"].to_numpy(), np.divide(predictive.moments(rows), shape)
    return predictive.of_counts(likelihoods.NegativeBinomial, size, mean, sd, settings.level)


# Under vmap, a two-stage fit of counts keeps 1,519 nodes, where a wider slice on its own keeps 128.
_BATCHED = {"bayes": 16, "ml": 256}

BINOMIAL = Model(
    numbers=("successes", "trials"),
    priors={"beta": METHODS, "nonparametric": METHODS},
    pool=_pool_binomial,
    predict=lambda rows, settings: predictive.of_successes(rows, "trials", settings.level),
    optional=("frequency",),
    options=TWO_STAGE_OPTIONS,
    advice="if each row is one trial, use --column trials=1",
    likelihood="Binomial",
    from_raw=lambda share, trials, _: (share * trials, trials),
    batched=_BATCHED,
    link="logit of the mean",
    has_proper_hyperprior=True,
)
POISSON = Model(
    numbers=("count", "exposure"),
    priors={"gamma": METHODS, "nonparametric": METHODS},
    pool=_pool_poisson,
    predict=_predict_poisson,
    optional=("frequency",),
    options=TWO_STAGE_OPTIONS,
    likelihood="Poisson",
    from_raw=lambda rate, exposure, _: (rate * exposure, exposure),
    batched=_BATCHED,
    link="log of the mean",
    has_proper_hyperprior=True,
)
NEGATIVE_BINOMIAL = Model(
    numbers=("count", "exposure"),
    priors={"beta-prime": METHODS},
    pool=_pool_negative_binomial,
    predict=_predict_negative_binomial,
    optional=("frequency",),
    options=("shape", *TWO_STAGE_OPTIONS),
    likelihood="NegativeBinomial",
    from_raw=lambda rate, exposure, shape: (rate * exposure, shape * exposure),
    shape=Shape(is_discrete=True, unit=lambda shape: shape),
    link="log of the centre",
)
