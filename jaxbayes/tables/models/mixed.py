"""Normal rows under a formula. They are not pooled: each factor's levels get effects."""

from typing import Any

lazy import numpy as np
lazy import polars as pl

from jaxbayes.tables.models import stand_ins
from jaxbayes.tables.models.record import METHODS, Model
from jaxbayes.tables.options.schema import Settings
lazy from jaxbayes.inference.mixed.formula import parse
lazy from jaxbayes.tables.models import predictive


def _complete(settings: Settings) -> Settings:
    """The formula names the response and the covariates."""
    formula = parse(str(settings.formula))
    if formula.response is None:
        raise ValueError(f"the formula needs a response, as in y ~ {formula.text.lstrip('~ ')}")
    if others := [name for name in settings.covariates if name not in formula.value_columns]:
        raise ValueError(f"with a formula, the covariate {others[0]!r} must be one of its terms")
    if settings.columns.get("value", formula.response.column) != formula.response.column:
        raise ValueError("the formula names the response, so name no column for value")
    if settings.keep and not settings.per_row:
        raise ValueError(
            "an effect has no row whose columns could be kept; for the rows themselves, add --per-row"
        )
    columns = settings.columns | {"value": formula.response.column}
    return settings.replace(covariates=tuple(formula.value_columns), columns=columns)


def _predict(rows: pl.DataFrame, settings: Settings) -> tuple[Any, Any, Any]:
    """A fit to known errors has no residual sd to offer."""
    se = rows[predictive.NOISE].to_numpy()
    if "se" in rows.columns:
        se = rows["se"].to_numpy()
    elif "weight" in rows.columns:
        se = se / np.sqrt(rows["weight"].to_numpy())
    return predictive.of_estimate(rows, se, settings.level)


NORMAL = Model(
    numbers=("value",),
    priors={"normal": (*METHODS, "reml")},
    pool=None,
    predict=_predict,
    optional=("se", "weight"),
    stand_ins=(stand_ins.VARIANCE,),
    options=("formula", "solver", "threshold", "covariates", "categorical"),
    complete=_complete,
)
MODELS = {"normal": NORMAL}
