"""Vectors of estimates with their covariances, from one row per group and outcome."""

lazy import numpy as np
lazy import polars as pl

from jaxbayes.tables.models.record import METHODS, VECTOR_LAYOUT_OPTIONS, Model
from jaxbayes.tables.options.schema import Settings
lazy from jaxbayes import likelihoods
lazy from jaxbayes.core.rules import InvalidValueError
lazy from jaxbayes.inference.marginal.multivariate import MAX_OUTCOMES
lazy from jaxbayes.tables.input.columns import Columns
lazy from jaxbayes.tables.input.labels import each_with, index_components, index_labels
lazy from jaxbayes.tables.input.spelling import spelt
lazy from jaxbayes.tables.models import predictive
lazy from jaxbayes.tables.models.pooling import MAX_CELLS, Groups, in_users_terms

_PREFIX = "cov_"


def _pool(columns: Columns, _: Settings, known: list[str] | None) -> Groups:
    """An outcome without a row, or without an estimate, is unobserved."""
    frame = columns.frame
    groups, rows = index_labels(frame["group"])
    outcomes, cells = index_components(columns, "outcome", known)
    count, size = len(groups), len(outcomes)
    if size > MAX_OUTCOMES or count * size**2 > MAX_CELLS:
        raise ValueError(
            f"the multivariate model takes up to {MAX_OUTCOMES} outcomes and {MAX_CELLS:,} covariances, "
            f"but got {count:,} groups of {size:,} outcomes"
        )
    repeated = ~pl.Series(rows * size + cells).is_first_distinct()
    columns.refuse("outcome", repeated, "its group already has a row for outcome {value}")

    values = frame["estimate"].to_numpy()
    notes: tuple[str, ...] = ()
    estimate, covariance = np.full((count, size), np.nan), np.zeros((count, size, size))
    estimate[rows, cells] = values
    given = [role for role in frame.columns if role.startswith(_PREFIX)]
    if bool(given) == ("se" in frame.columns):
        found = "both" if given else "neither"
        raise ValueError(
            f"the multivariate model needs a column se, or else cov_1, cov_2, ...; the table has {found}"
        )
    with in_users_terms(columns):
        likelihoods.Normal(values, 1.0 if given else frame["se"].to_numpy())
    if given:
        roles, notes = _match(given, outcomes)
        covariance[rows, cells] = frame.select(roles).to_numpy()
    else:
        covariance[rows, cells, cells] = frame["se"].to_numpy() ** 2

    df = None
    if "df" in frame.columns:
        columns.refuse("df", frame["df"] <= 0, "df must be positive, but is {value}")
        df = np.full((count, size), np.inf)
        df[rows, cells] = frame["df"].to_numpy()

    try:
        data = likelihoods.MultivariateNormal(estimate, covariance, df)
    except InvalidValueError as error:
        group = error.index[0]
        raise ValueError(
            f"{columns.place(int(np.argmax(rows == group)))}, group {groups[group]!r}: "
            f"the covariance must {error.requirement}{''.join('. ' + note for note in notes)}"
        ) from None
    variances = covariance.diagonal(0, 1, 2)
    missing = int(np.sum(np.isnan(np.asarray(data.estimate)[rows, cells]) | np.isnan(variances[rows, cells])))
    weight = np.where(data.observed, 1 / variances, 0)
    return Groups(data, each_with(groups.to_frame(), outcomes), estimate, weight, missing, notes)


def _match(given: list[str], outcomes: pl.Series) -> tuple[list[str], tuple[str, ...]]:
    """Each outcome's column: the one with its label, or else with its place in order of first appearance."""
    for spelling in (outcomes.cast(pl.String), spelt(outcomes)):
        labels = spelling.str.strip_chars().to_list()
        named = [_PREFIX + label.casefold() for label in labels]
        if set(named) <= set(given) and len(set(named)) == len(named):
            return named, ()
    by_place = [f"{_PREFIX}{place + 1}" for place in range(len(labels))]
    if set(by_place) != set(given):
        raise ValueError(
            f"the {len(labels)} outcomes need the columns {', '.join(named)}, "
            f"or {by_place[0]} to {by_place[-1]}; the table has {', '.join(given[: MAX_OUTCOMES + 1])}"
        )
    pairs = ", ".join(f"{role} is {label}" for role, label in zip(by_place, labels, strict=True))
    return by_place, (f"Outcomes are numbered as they first appear: {pairs}.",)


def _predict(rows: pl.DataFrame, settings: Settings) -> predictive.Prediction:
    se = rows["se"] if "se" in rows.columns else rows[predictive.GROUP_WEIGHT].replace(0, None) ** -0.5
    return predictive.of_estimate(rows, se.to_numpy(), settings.level)


MULTIVARIATE = Model(
    numbers=("estimate",),
    priors={"normal": METHODS, "adaptive": METHODS},
    pool=_pool,
    predict=_predict,
    labels=("group", "outcome"),
    optional=("se", "cov_*", "df"),
    options=("null_penalty", "mode", *VECTOR_LAYOUT_OPTIONS),
    prior_names={"normal": "multivariate-normal"},
)
