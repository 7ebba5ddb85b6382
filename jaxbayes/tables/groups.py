"""Each model's rows, pooled into groups."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from jaxbayes import likelihoods
from jaxbayes.core.layout import pad
from jaxbayes.core.records import map_numbers
from jaxbayes.tables import covariates, pooling
from jaxbayes.tables.columns import Columns, numbered
from jaxbayes.tables.labels import index_rows
from jaxbayes.tables.outcomes import pool_outcomes
from jaxbayes.tables.repeats import pool_repeats
from jaxbayes.tables.settings import MODELS, Settings

SUMMABLE: dict[str, Callable[[Columns], pooling.Groups]] = {
    "binomial": pooling.pool_counts(likelihoods.Binomial, "successes", "trials"),
    "poisson": pooling.pool_counts(likelihoods.Poisson, "count", "exposure"),
    "normal": pooling.pool_normal,
    "variance": pooling.pool_variance,
}
"""The models in which a group's rows pool into one row of the same kind."""


def pool(columns: Columns, settings: Settings, components: list[str] | None = None) -> pooling.Groups:
    """The data of each group. `components` are the categories or outcomes of a saved fit."""
    with np.errstate(divide="ignore", invalid="ignore"):
        if settings.model == "location":
            return pool_repeats(columns, settings.structure)
        if settings.model in SUMMABLE:
            return SUMMABLE[settings.model](columns)
        return (pool_outcomes if settings.model == "multivariate" else pooling.pool_multinomial)(
            columns, components
        )


def pool_slices(columns: Columns, settings: Settings) -> tuple[pooling.Groups, pl.DataFrame]:
    """For a summable model, the groups of all slices at once, and one pooled row for each."""
    first_rows, group = index_rows(columns.frame[columns.keys].get_columns())
    numbered_groups = columns._replace(frame=columns.frame.with_columns(group=group))
    groups = pool(numbered_groups, settings)
    for role in {*numbered("covariate", settings.structure.covariates), "frequency"} & {
        *columns.frame.columns
    }:
        covariates.per_group(numbered_groups, role)
    values = {role: getattr(groups.data, role) for role in MODELS[settings.model].numbers}
    return groups, columns.frame[first_rows].with_columns(**values)


def is_summable(columns: Columns, settings: Settings) -> bool:
    """Whether `pool_slices` can take these rows."""
    return settings.model in SUMMABLE and not (settings.model == "normal" and "df" in columns.frame.columns)


def without_idle_df(columns: Columns, settings: Settings) -> Columns:
    """Infinite df is normal noise."""
    if settings.model != "normal" or "df" not in columns.frame.columns:
        return columns
    if (columns.frame["df"] == np.inf).all():
        names = {role: name for role, name in columns.names.items() if role != "df"}
        return Columns(columns.frame.drop("df"), names)
    if settings.method == "reml" or settings.structure.covariates:
        asked = "--covariate" if settings.structure.covariates else "reml"
        raise ValueError(f"{asked} needs normal noise; to take each se as exact, use --column df=none")
    return columns


def padded(data: Any, devices: int) -> Any:
    """The data with empty rows at the end, so that the devices get equal shares."""
    count, is_location = data.batch_shape[0], isinstance(data, likelihoods.Location)
    length = count + -count % devices
    if not is_location:
        return pad(data, length)
    noise = map_numbers(
        lambda x, _: pad(x, length, 1) if np.ndim(x) == 2 and len(x) == count else x, data.noise
    )
    return data.replace(y=pad(data.y, length), noise=noise)
