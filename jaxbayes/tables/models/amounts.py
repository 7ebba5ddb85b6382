"""Positive averages with gamma noise: claim sizes with their counts, and variances with their df."""

from typing import Any

lazy import polars as pl

from jaxbayes.tables.models import stand_ins
from jaxbayes.tables.models.record import METHODS, TWO_STAGE_OPTIONS, Model, Shape
from jaxbayes.tables.options.schema import Settings
lazy from jaxbayes import likelihoods
lazy from jaxbayes.core.rules import amount, enforce
lazy from jaxbayes.tables.input.columns import Columns
lazy from jaxbayes.tables.models import pooling, predictive


def _pool_gamma(columns: Columns, settings: Settings, _: Any) -> pooling.Groups:
    frame = columns.frame
    with pooling.in_users_terms(columns):
        enforce(*(amount(role, frame[role].to_numpy()) for role in ("value", "weight")))
    is_zero = (frame["value"] == 0) & (frame["weight"].fill_nan(0) > 0)
    columns.refuse(
        "value", is_zero, "an amount must be positive; leave zeros out, or use --model credibility"
    )
    means = pooling.weighted_mean(columns, "value", "weight")
    value, weight = means.numbers.values()
    return means.groups(likelihoods.Gamma(*_gamma_total(value, weight, settings.shape or 1.0)), value, weight)


def _gamma_total(value: Any, weight: Any, shape: Any) -> tuple[Any, Any]:
    """The mean of w amounts of shape k is that of k w exponential ones."""
    return shape * weight * value, shape * weight


def _predict_gamma(rows: pl.DataFrame, settings: Settings) -> predictive.Prediction:
    weight = predictive.weights(rows, "weight")
    average = predictive.of_average(rows, weight * rows[predictive.NOISE].to_numpy(), settings.level)
    return predictive.times(weight, average)


def _pool_variance(columns: Columns, *_: Any) -> pooling.Groups:
    pooling.require_valid(columns, likelihoods.Variance, "variance", "df")
    means = pooling.weighted_mean(columns, "variance", "df")
    return means.groups(likelihoods.Variance(*means.numbers.values()), *means.numbers.values())


GAMMA = Model(
    numbers=("value", "weight"),
    priors={"inverse-gamma": METHODS},
    pool=_pool_gamma,
    predict=_predict_gamma,
    optional=("frequency",),
    stand_ins=(stand_ins.TOTAL,),
    options=("shape", *TWO_STAGE_OPTIONS),
    advice="value is an average of so many amounts as weight says; for single amounts, use --column weight=1",
    likelihood="Gamma",
    from_raw=_gamma_total,
    shape=Shape(is_discrete=False),
    link="log of the centre",
)
VARIANCE = Model(
    numbers=("variance", "df"),
    priors={"inverse-gamma": (*METHODS, "moments")},
    pool=_pool_variance,
    predict=lambda rows, settings: predictive.of_average(rows, rows["df"].to_numpy() / 2, settings.level),
    optional=("frequency",),
    stand_ins=(stand_ins.SE,),
    options=TWO_STAGE_OPTIONS,
    likelihood="Variance",
    batched={"ml": 256, "moments": 256},
    link="log of the centre",
)
