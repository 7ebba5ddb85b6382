"""A model's rows, pooled into groups: of one slice, or of all at once."""

from typing import Any

import numpy as np
import polars as pl

from jaxbayes import likelihoods
from jaxbayes.core.layout import pad
from jaxbayes.core.records import map_numbers
from jaxbayes.tables.estimators import covariates
from jaxbayes.tables.input.columns import Columns, numbered
from jaxbayes.tables.input.labels import index_rows
from jaxbayes.tables.models.catalogue import model_of
from jaxbayes.tables.models.pooling import Groups
from jaxbayes.tables.options.schema import Settings


def pool(columns: Columns, settings: Settings, components: list[str] | None = None) -> Groups:
    """The data of each group. `components` are the categories or outcomes of a saved fit."""
    model = model_of(settings)
    assert model.pool is not None
    columns.require_usable()
    with np.errstate(divide="ignore", invalid="ignore"):
        return model.pool(columns, settings, components)


def pool_slices(columns: Columns, settings: Settings) -> tuple[Groups, pl.DataFrame]:
    """For a summable model, the groups of all slices at once, and one pooled row for each."""
    first_rows, group = index_rows(columns.frame[columns.keys].get_columns())
    numbered_groups = columns._replace(frame=columns.frame.with_columns(group=group))
    groups = pool(numbered_groups, settings)
    for role in {*numbered("covariate", settings.covariates), "frequency"} & {*columns.frame.columns}:
        covariates.per_group(numbered_groups, role)
    return groups, columns.frame[first_rows].with_columns(**groups.numbers)


def is_summable(columns: Columns, settings: Settings) -> bool:
    """Whether a group's rows pool into one of the same kind. Those with Student t noise do not."""
    model = model_of(settings)
    return bool(model.likelihood) and not ("df" in model.optional and "df" in columns.frame.columns)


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
