"""`--predict`: the prior of a group that is yet to be measured."""

import math

import polars as pl

from jaxbayes.numerics.tails import ndtr
from jaxbayes.tables.estimators.decisions import threshold
from jaxbayes.tables.input.columns import ROW, ROW_NAME, Columns, numbered
from jaxbayes.tables.models.catalogue import model_of
from jaxbayes.tables.models.predictive import critical_value
from jaxbayes.tables.options.schema import Settings
from jaxbayes.tables.output.ratios import on_users_scale
from jaxbayes.tables.pipeline.saved import SavedTableFit
from jaxbayes.tables.wording import finite_number, numbers, percent

_LABEL = "(new)"


def new_groups(fit: SavedTableFit, columns: Columns, settings: Settings) -> pl.DataFrame:
    """A row of the result for a group without data, in each slice."""
    at, covariates = settings.at, settings.covariates
    cells = {"group": _LABEL, ROW: 1} | dict.fromkeys(model_of(settings).numbers, math.nan)
    for role, name in zip(numbered("covariate", covariates), covariates, strict=True):
        is_label = columns.frame[role].dtype == pl.String
        cells[role] = str(at[name]) if is_label else finite_number(f"--at {name}", at[name])
    frame = pl.DataFrame([cells])
    if settings.by is not None:
        frame = columns.frame.select("by").unique(maintain_order=True).join(frame, how="cross")
    table = fit.scorer(fit.settings({}))(Columns(frame, {})).table
    if "blup_se" in table.columns:  # the fitted mean's error is no small part of a prediction's
        mean, sd = table["posterior_mean"], table["blup_se"]
        z = float(critical_value(1 - settings.level))
        table = table.with_columns(posterior_sd=sd, lower=mean - z * sd, upper=mean + z * sd)
        if (value := threshold(settings)) is not None:
            table = table.with_columns(
                exceeds=pl.Series(ndtr(((mean - value) / sd).to_numpy())).fill_nan(None)
            )
    return table.with_columns(pl.col("group").alias(ROW_NAME)) if ROW_NAME in columns.names else table


def lines(new: pl.DataFrame, settings: Settings) -> list[tuple[str, str]]:
    """What the summary says about a single new group."""
    if settings.by is not None:
        return []
    mean, low, high = map(
        numbers, on_users_scale(new, settings)["posterior_mean", "lower", "upper"].to_numpy()[0]
    )
    at = "".join(f"at {name} = {value}, " for name, value in settings.at.items())
    return [("New group", f"{at}mean {mean}, {percent(settings.level)} interval {low} to {high}")]
