"""Values with their weights, of which only means and variances are assumed."""

lazy import numpy as np
lazy import polars as pl

from jaxbayes.tables.models import stand_ins
from jaxbayes.tables.models.record import Model
from jaxbayes.tables.options.schema import Settings
lazy from jaxbayes.tables.models import predictive


def _complete(settings: Settings) -> Settings:
    """A full covariance gets Hachemeister's own estimator."""
    if settings.covariates and settings.intercept != "barycentre":
        return settings.replace(method=settings.method or "iterative")
    return settings


def _predict(rows: pl.DataFrame, _: Settings) -> predictive.Prediction:
    weight = predictive.weights(rows, "weight")
    mean, lower, upper = predictive.with_noise(rows, rows[predictive.NOISE].to_numpy() / np.sqrt(weight))
    return predictive.times(weight, (mean, np.maximum(lower, rows[predictive.FLOOR].to_numpy()), upper))


CREDIBILITY = Model(
    numbers=("value",),
    priors={"none": ("unbiased", "ohlsson", "iterative")},
    pool=None,
    predict=_predict,
    labels=("group",),
    optional=("weight", "tariff"),
    stand_ins=(stand_ins.TOTAL,),
    options=("nest", "covariates", "intercept", "at"),
    complete=_complete,
)
