"""Estimates with their standard errors."""

from typing import Any

lazy import numpy as np
lazy import polars as pl

from jaxbayes.tables.models import arms, stand_ins
from jaxbayes.tables.models.record import HEAVY_TAILED, LAYOUT_OPTIONS, METHODS, TWO_STAGE_OPTIONS, Model
from jaxbayes.tables.options.schema import LEARNED, Settings
lazy from jaxbayes import distributions, likelihoods
lazy from jaxbayes.tables.input.columns import Columns
lazy from jaxbayes.tables.models import pooling, predictive

_IGNORE_DF = "to take each se as exact, use --column df=none"


def _pool(columns: Columns, *_: Any) -> pooling.Groups:
    """Estimates pool by their precisions."""
    estimate, se = pl.col("estimate"), pl.col("se")
    pooling.require_valid(columns, likelihoods.Normal, "estimate", "se")
    if "df" in columns.frame.columns:
        return _with_student_noise(columns)
    if "group" in columns.names and (columns.frame["se"] == 0).any():
        first_exact = estimate.filter((se == 0) & estimate.is_not_nan()).first().over("group")
        conflict = (se == 0) & estimate.is_not_nan() & (estimate != first_exact)
        columns.refuse("estimate", conflict, "{value} has se 0, but so has another value in its group")
    # Weights relative to the best row's, so that an exact row takes all the weight.
    weight = pl.when(se == se.min()).then(1.0).otherwise((se.min() / se) ** 2)
    means = pooling.pooled(
        columns, estimate=(weight * estimate).sum() / weight.sum(), se=se.min() / weight.sum().sqrt()
    )
    estimates, errors = means.numbers.values()
    return means.groups(likelihoods.Normal(estimates, errors), estimates, 1 / errors**2)


def _with_student_noise(columns: Columns) -> pooling.Groups:
    """An se that is itself an estimate, with df degrees of freedom."""
    frame = columns.frame
    repeated = ~frame["group"].is_first_distinct()
    columns.refuse("group", repeated, f"rows that have a df cannot be pooled; {_IGNORE_DF}")
    columns.refuse("df", frame["df"] <= 0, "df must be positive, but is {value}")
    columns.refuse("se", frame["se"] == 0, f"an se that has a df must be positive; {_IGNORE_DF}")
    estimate, se, df = (frame[role].to_numpy() for role in ("estimate", "se", "df"))
    missing = np.isnan(estimate) | np.isnan(se) | np.isnan(df)
    noise = distributions.StudentT(np.where(missing, 1, df)[:, None])
    data = likelihoods.Location(np.where(missing, np.nan, estimate)[:, None], noise, se[:, None])
    return pooling.Groups(data, frame.select("group"), estimate, se**-2.0, int(missing.sum()))


def _complete(settings: Settings) -> Settings:
    if settings.effect and settings.log and not settings.effect.startswith("log-"):
        raise ValueError(f"--log is for ratios, and a {settings.effect} is none; use --effect log-risk-ratio")
    others = {"estimate", "se", *NORMAL.stand_in_roles} - {*arms.EVENTS.roles, *arms.MEANS.roles}
    if settings.effect and (clash := others & settings.columns.keys()):
        raise ValueError(f"--effect gives the estimate and its se, so name no column for {min(clash)}")
    if settings.influence and (settings.prior not in ("", "normal") or settings.spread or settings.per_row):
        raise ValueError("--influence needs the normal prior, without --spread or --per-row")
    return settings


def _review(columns: Columns, settings: Settings) -> Columns:
    """Infinite df is normal noise."""
    stand_ins.require_known_scale(columns, settings)
    if settings.interval_level and "lower" not in columns.frame.columns:
        raise ValueError(
            "--interval-level is that of the columns lower and upper; for the result's, use --level"
        )
    if "df" not in columns.frame.columns:
        return columns
    if (columns.frame["df"] == np.inf).all():
        names = {role: name for role, name in columns.names.items() if role != "df"}
        return columns._replace(frame=columns.frame.drop("df"), names=names)
    asked = {
        "--covariate": settings.covariates,
        "reml": settings.method == "reml",
        "--influence": settings.influence,
    }
    for name in filter(asked.get, asked):
        raise ValueError(f"{name} needs normal noise; {_IGNORE_DF}")
    return columns


NORMAL = Model(
    numbers=("estimate", "se"),
    priors={"normal": (*METHODS, "reml")} | dict.fromkeys((*HEAVY_TAILED, *LEARNED), METHODS),
    pool=_pool,
    predict=lambda rows, settings: predictive.of_estimate(rows, rows["se"].to_numpy(), settings.level),
    optional=("df", "frequency"),
    stand_ins=(stand_ins.VARIANCE, stand_ins.T, stand_ins.INTERVAL, stand_ins.P, arms.MEANS, arms.EVENTS),
    options=(
        "log",
        "interval_level",
        "effect",
        "influence",
        *TWO_STAGE_OPTIONS,
        *LAYOUT_OPTIONS,
    ),
    complete=_complete,
    review=_review,
    advice="for two arms in each row, add --effect; "
    "for raw measurements without an se, use --model location, credibility or gamma",
    likelihood="Normal",
    from_raw=lambda estimate, precision, _: (estimate, precision**-0.5),
    batched=dict.fromkeys((*METHODS, "reml"), 256),
)
