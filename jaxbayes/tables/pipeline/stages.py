"""The stages that a new fit and a saved one share."""

import polars as pl

from jaxbayes.tables.estimators import posteriors
from jaxbayes.tables.estimators.result import Estimator, Scored
from jaxbayes.tables.input.columns import Columns
from jaxbayes.tables.models.catalogue import model_of
from jaxbayes.tables.options.schema import Settings
from jaxbayes.tables.output import per_row
from jaxbayes.tables.output.passthrough import with_kept
from jaxbayes.tables.output.ratios import on_users_scale
lazy from jaxbayes.tables.estimators import credibility, mixed


def estimator_for(settings: Settings) -> Estimator:
    """The module that fits this model: mixed, credibility, or posteriors of pooled groups."""
    if settings.formula is not None:
        return mixed
    if model_of(settings).pool is None:
        return credibility
    return posteriors


def finished(scored: Scored, columns: Columns, settings: Settings) -> pl.DataFrame:
    """The rows that were asked for, on the user's scale, and with the input's columns that go along."""
    table = (
        per_row.estimates(scored, columns, settings) if settings.per_row else with_kept(scored.table, columns)
    )
    return on_users_scale(table, settings)
