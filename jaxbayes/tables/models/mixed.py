"""Rows under a formula. They are not pooled: each factor's levels get effects."""

from collections.abc import Callable
from typing import Any, NamedTuple

lazy import numpy as np
lazy import polars as pl

from jaxbayes.tables.models import amounts, counts, stand_ins
from jaxbayes.tables.models.record import METHODS, Model, Predict
from jaxbayes.tables.options.schema import Settings
lazy from jaxbayes import likelihoods
lazy from jaxbayes.core.rules import amount, enforce, measurement
lazy from jaxbayes.inference.mixed.formula import Variable, parse
lazy from jaxbayes.inference.mixed.matrices import transformed
lazy from jaxbayes.tables.input.columns import Columns
lazy from jaxbayes.tables.input.header import folded
lazy from jaxbayes.tables.models import pooling, predictive


class Observations(NamedTuple):
    """What `fit_mixed` needs of the rows."""

    data: Any  # a NamedTuple evaluates its annotations, and a likelihood's would import JAX
    fit_noise: bool = False
    size: float | None = None


def _complete(settings: Settings) -> Settings:
    """The formula names the response and the covariates."""
    if settings.formula is None:
        raise ValueError(f"the {settings.model} model needs --formula, such as 'cost ~ age + (1 | region)'")
    formula = parse(settings.formula)
    if formula.response is None:
        raise ValueError(f"the formula needs a response, as in y ~ {formula.text.lstrip('~ ')}")
    if formula.response.function and "se" not in MODELS[settings.model].optional:
        raise ValueError(
            f"the {settings.model} model has a link of its own; write {formula.response.column} ~"
        )
    if settings.log and settings.per_row:
        raise ValueError("--log gives effects as ratios; the estimates of --per-row are not logs")
    if settings.log and settings.model == "normal" and formula.response.function != "log":
        raise ValueError(f"--log gives effects as ratios, so it needs log({formula.response.column}) ~")
    if others := [name for name in settings.covariates if name not in formula.value_columns]:
        raise ValueError(f"with a formula, the covariate {others[0]!r} must be one of its terms")
    if settings.columns.get("value", formula.response.column) != formula.response.column:
        raise ValueError("the formula names the response, so name no column for value")
    if settings.keep and not settings.per_row:
        raise ValueError(
            "an effect has no row whose columns could be kept; for the rows themselves, add --per-row"
        )
    if formula.divisor:
        role = MODELS[settings.model].optional[-1]
        settings = settings.replace(columns={role: formula.divisor} | settings.columns)
    if (name := settings.columns.get("exposure")) and Variable(str(name), "log") in formula.offsets:
        raise ValueError(f"{name} is both the exposure and an offset, and would count twice; keep one")
    # A column that the formula uses plays no other role just because of its name.
    used = set(map(folded, [formula.response.column, *formula.value_columns, *formula.label_columns]))
    taken = {role: "" for role in MODELS[settings.model].optional if role in used}
    columns = taken | settings.columns | {"value": formula.response.column}
    return settings.replace(covariates=tuple(formula.value_columns), columns=columns)


def _average(columns: Columns, settings: Settings, value: np.ndarray) -> np.ndarray:
    """The response, which in `total / weight ~` is a total."""
    if not parse(str(settings.formula)).divisor:
        return value
    weight = predictive.weights(columns.frame, "weight")
    columns.refuse(
        "value", pl.Series((weight == 0) & (abs(value) > 0)), "the total is {value} where the weight is 0"
    )
    return value / np.where(weight == 0, 1, weight)


def _normal(columns: Columns, settings: Settings) -> Observations:
    frame = columns.frame
    if {"se", "weight"} <= {*frame.columns}:
        raise ValueError(
            "a row has a weight or a known se, not both; switch one off, as in --column weight=none"
        )
    with pooling.in_users_terms(columns):
        enforce(measurement("value", value := frame["value"].to_numpy()))
        value = transformed(parse(str(settings.formula)).response or Variable(""), value)
        if "weight" not in frame.columns:
            is_known = "se" in frame.columns
            return Observations(
                likelihoods.Normal(value, frame["se"].to_numpy() if is_known else 1.0), not is_known
            )
        enforce(amount("weight", frame["weight"].to_numpy()))
    value = _average(columns, settings, value)
    return Observations(likelihoods.Normal(value, (1 / frame["weight"].sqrt()).to_numpy()), True)


def _amounts(columns: Columns, role: str) -> tuple[np.ndarray, np.ndarray]:
    """The response and its weight, neither of them negative."""
    value, weight = (predictive.weights(columns.frame, x) for x in ("value", role))
    with pooling.in_users_terms(columns):
        enforce(amount("value", value), amount(role, weight))
    return value, weight


def _counts(columns: Columns, role: str) -> tuple[np.ndarray, np.ndarray]:
    value, weight = _amounts(columns, role)
    pooling.require_whole(columns, "value")
    columns.refuse(
        "value", pl.Series((weight == 0) & (value > 0)), f"the count is {{value}} where {role} is 0"
    )
    return value, weight


def _binomial(columns: Columns, settings: Settings) -> Observations:
    successes, trials = _counts(columns, "trials")
    pooling.require_whole(columns, *{"trials"} & {*columns.frame.columns})
    advice = "" if "trials" in columns.frame.columns else "; name them with --column trials=NAME"
    columns.refuse(
        "value", pl.Series(successes > trials), "{value} successes are more than the trials" + advice
    )
    return Observations(likelihoods.Binomial(successes, trials))


def _negative_binomial(columns: Columns, settings: Settings) -> Observations:
    data = likelihoods.NegativeBinomial(*_counts(columns, "exposure"))
    return Observations(data, settings.shape is None, settings.shape or 1.0)


def _gamma(columns: Columns, settings: Settings) -> Observations:
    value, weight = _amounts(columns, "weight")
    problem = "an amount must be positive; leave zeros out, or use --model tweedie"
    columns.refuse("value", pl.Series((value == 0) & (weight > 0)), problem)
    shape = weight * (settings.shape or 1.0)
    return Observations(
        likelihoods.Gamma(shape * _average(columns, settings, value), shape), settings.shape is None
    )


def _tweedie(columns: Columns, settings: Settings) -> Observations:
    value, weight = _amounts(columns, "weight")
    return Observations(likelihoods.Tweedie(_average(columns, settings, value), weight, settings.power))


def _predict_normal(rows: pl.DataFrame, settings: Settings) -> predictive.Prediction:
    """A fit to known errors has no residual sd to offer."""
    residual = rows[predictive.NOISE].to_numpy() / np.sqrt(predictive.weights(rows, "weight"))
    se = rows["se"].to_numpy() if "se" in rows.columns else residual
    return predictive.of_estimate(rows, se, settings.level)


def _predict_negative_binomial(rows: pl.DataFrame, settings: Settings) -> predictive.Prediction:
    """Under a formula, the exposure scales the mean and leaves the size as it is."""
    size = rows[predictive.NOISE].to_numpy()
    mean, sd = np.multiply(predictive.moments(rows), predictive.weights(rows, "exposure") / size)
    return predictive.of_counts(likelihoods.NegativeBinomial, size * (mean != 0), mean, sd, settings.level)


def _predict_tweedie(rows: pl.DataFrame, settings: Settings) -> predictive.Prediction:
    weight = predictive.weights(rows, "weight")
    dispersion, power = rows[predictive.NOISE].to_numpy() / weight, rows[predictive.POWER].to_numpy()
    return predictive.times(weight, predictive.of_tweedie(rows, dispersion, power, settings.level))


def _model(weight: str, predict: Predict, *options: str) -> Model:
    return Model(
        numbers=("value",),
        priors={"normal": (*METHODS, "laplace")},
        pool=None,
        predict=predict,
        optional=(weight,),
        options=("formula", "solver", "log", "covariates", "categorical", *options),
        complete=_complete,
    )


MODELS = {
    "normal": _model("weight", _predict_normal)._replace(
        priors={"normal": (*METHODS, "reml")}, optional=("se", "weight"), stand_ins=(stand_ins.VARIANCE,)
    ),
    "binomial": _model("trials", counts.BINOMIAL.predict),
    "poisson": _model("exposure", counts.POISSON.predict),
    "negative-binomial": _model("exposure", _predict_negative_binomial, "shape"),
    "gamma": _model("weight", amounts.GAMMA.predict, "shape"),
    "tweedie": _model("weight", _predict_tweedie, "power"),
}
_OBSERVATIONS: dict[str, Callable[[Columns, Settings], Observations]] = {
    "normal": _normal,
    "binomial": _binomial,
    "poisson": lambda columns, _: Observations(likelihoods.Poisson(*_counts(columns, "exposure"))),
    "negative-binomial": _negative_binomial,
    "gamma": _gamma,
    "tweedie": _tweedie,
}


def observations(columns: Columns, settings: Settings) -> Observations:
    """The rows of a fit, which unlike new rows may not rename the formula's divisor."""
    role, divisor = MODELS[settings.model].optional[-1], parse(str(settings.formula)).divisor
    if divisor and settings.columns[role] != divisor:
        raise ValueError(f"the formula names the {role}, so name no other column for it")
    return _OBSERVATIONS[settings.model](columns, settings)
