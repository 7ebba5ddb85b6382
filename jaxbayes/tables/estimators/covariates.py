"""Each group's covariates and frequency, from rows that must agree on them."""

import numpy as np
import polars as pl

from jaxbayes.core.layout import pad
from jaxbayes.inference.marginal.covariates import Terms
from jaxbayes.tables.input.columns import ROW, Columns, numbered
from jaxbayes.tables.input.spelling import as_saved
from jaxbayes.tables.models.pooling import Groups
from jaxbayes.tables.options.schema import Settings


def of_groups(
    columns: Columns, settings: Settings, groups: Groups, length: int
) -> dict[str, np.ndarray] | None:
    """Numbers or strings under the covariates' names, padded to `length` groups."""
    known = {}
    for role, name in zip(numbered("covariate", settings.covariates), settings.covariates, strict=True):
        cells = per_group(columns, role)
        if cells.dtype == pl.Float64:
            lacking = np.zeros(columns.frame.height, bool)
            lacking[_is_first(columns).to_numpy()] = ~np.isfinite(cells.to_numpy()) & (groups.weight > 0)
            columns.refuse(role, pl.Series(lacking), "a covariate must be a finite number, but is {value}")
            known[name] = pad(cells.to_numpy(), length)
        else:
            labels = cells.cast(pl.String)
            known[name] = labels.extend_constant(labels[0], length - len(labels)).to_numpy().astype(str)
    return known or None


def with_saved_levels(columns: Columns, terms: Terms) -> Columns:
    """Each categorical covariate, spelt as the levels of a saved fit's term."""
    frame, roles = columns.frame, numbered("covariate", [term.name for term in terms])
    for role, (_, levels, *_) in zip(roles, terms, strict=True):
        if levels is not None:  # the new rows and their history may each have a spelling
            parts = frame.select(role, is_new=pl.col(ROW) > 0).with_row_index().partition_by("is_new")
            spelt = pl.concat(part.with_columns(as_saved(part[role], levels)) for part in parts)
            frame = frame.with_columns(spelt.sort("index")[role])
    return columns._replace(frame=frame)


def frequencies(columns: Columns) -> np.ndarray | None:
    """How many groups each stands for."""
    if "frequency" not in columns.frame.columns:
        return None
    cells = columns.frame["frequency"]
    columns.refuse(
        "frequency",
        ~cells.is_finite() | (cells < 0) | (cells != cells.floor()),
        "{value} is not a count of groups; if the column means something else, use --column frequency=none",
    )
    return per_group(columns, "frequency").to_numpy()


def per_group(columns: Columns, role: str) -> pl.Series:
    """A column that describes groups and not rows."""
    columns.require_constant(role)
    return columns.frame[role].filter(_is_first(columns))


def _is_first(columns: Columns) -> pl.Series:
    groups = columns.frame["group"]
    return groups.is_first_distinct() if "group" in columns.names else groups.is_not_null()
