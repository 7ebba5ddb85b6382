"""`--log`: estimates that were shrunk as logs, as ratios again."""

import polars as pl

from jaxbayes.tables.options.schema import Settings

_VALUES = (
    "raw",
    "prior_mean",
    "posterior_mean",
    "lower",
    "upper",
    "expected",
    "predictive_lower",
    "predictive_upper",
)
_ERRORS = ("posterior_sd", "blup_se")


def on_users_scale(table: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """A mean becomes a geometric mean, which exists under any prior. An sd is by the delta method."""
    if not settings.log:
        return table
    return table.with_columns(
        *(pl.col(name).exp() for name in _VALUES if name in table.columns),
        *(pl.col(name) * pl.col("posterior_mean").exp() for name in _ERRORS if name in table.columns),
        log_mean="posterior_mean",
        log_sd="posterior_sd",
    )
