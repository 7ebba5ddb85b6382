"""Repeated values of each group, with noise that may have outliers."""

from typing import Any

lazy import numpy as np
lazy import polars as pl

from jaxbayes.tables.models.record import HEAVY_TAILED, HYPERPRIOR_OPTIONS, LAYOUT_OPTIONS, METHODS, Model
from jaxbayes.tables.options.schema import LEARNED, NOISE_DF, NOISES, Settings
lazy from jaxbayes import likelihoods
lazy from jaxbayes.core.rules import enforce, measurement
lazy from jaxbayes.tables.input.columns import Columns
lazy from jaxbayes.tables.input.labels import index_labels
lazy from jaxbayes.tables.models import predictive, priors
lazy from jaxbayes.tables.models.pooling import MAX_CELLS, Groups, in_users_terms

MAX_IMBALANCE = 50
"""Every group costs as much as the largest, which may be this many times the average size..."""
SMALL_CELLS = 2 * 10**6
"""... or any size, while the matrix has no more cells than this."""


def _pool(columns: Columns, settings: Settings, _: Any) -> Groups:
    """Each group's values side by side, with NaN after the last."""
    values = columns.frame["value"].to_numpy()
    with in_users_terms(columns):
        enforce(measurement("value", values))
    labels, group = index_labels(columns.frame["group"])
    rows = pl.DataFrame({"group": group, "value": values}).drop_nans()
    group, values = rows["group"].to_numpy(), rows["value"].to_numpy()
    sizes = np.bincount(group, minlength=len(labels))
    largest = int(sizes.max())
    allowed = min(max(SMALL_CELLS, MAX_IMBALANCE * rows.height), MAX_CELLS) // len(labels)
    if largest > allowed:
        raise ValueError(
            f"group {labels[int(sizes.argmax())]!r} has {largest:,} values, but among {len(labels):,} groups "
            f"of these sizes the location model takes {allowed:,} at most; "
            "give each group's estimate and se to --model normal instead"
        )

    noise = _noise(settings, settings.noise_scale or 1.0)
    if settings.noise_scale is None and largest:
        _require_scatter(rows, 1 if settings.noise == "cauchy" else float(getattr(noise, "df", np.inf)))
    # A few widths let similar tables share compiled code.
    width = 2 ** max(largest - 1, 1).bit_length() if largest * len(labels) <= 2**14 else largest
    y = np.full((len(labels), width), np.nan)
    y[group, rows.select(pl.int_range(pl.len()).over("group")).to_series().to_numpy()] = values
    data = likelihoods.Location(y, noise)
    means = np.bincount(group, values, len(labels)) / sizes
    return Groups(data, labels.to_frame(), means, sizes.astype(float), columns.frame.height - rows.height)


def _require_scatter(rows: pl.DataFrame, df: float) -> None:
    """Near a scale s of 0, each tie adds -log s to the log likelihood, and other values df log s."""
    commonest = rows.group_by("group", "value").len().group_by("group").agg(pl.col("len").max())["len"]
    ties, others = int(commonest.sum()) - len(commonest), rows.height - int(commonest.sum())
    if others == 0 or ties >= df * others:
        cause = "too many values within groups are equal" if ties else "no group has two values"
        remedy = ", or use --noise logistic" if others else ""
        raise ValueError(f"{cause}, so the noise's scale cannot be fitted; give --noise-scale{remedy}")


def _noise(settings: Settings, scale: float) -> Any:
    name = settings.noise or NOISES[0]
    shape = {"df": settings.noise_df or NOISE_DF} if name == "student-t" else {}
    return priors.NAMED[name](**shape, scale=scale)


def _predict(rows: pl.DataFrame, settings: Settings) -> predictive.Prediction:
    half_width = float(_noise(settings, 1.0).quantile((1 + settings.level) / 2))
    return predictive.with_noise(rows, half_width * rows[predictive.NOISE].to_numpy())


def _complete(settings: Settings) -> Settings:
    if settings.noise_df and settings.noise not in (None, "student-t"):
        raise ValueError("--noise-df is for student-t noise")
    return settings


LOCATION = Model(
    numbers=("value",),
    priors=dict.fromkeys(("normal", *HEAVY_TAILED, *LEARNED), METHODS),
    pool=_pool,
    predict=_predict,
    labels=("group",),
    options=("noise", "noise_df", "noise_scale", *HYPERPRIOR_OPTIONS, *LAYOUT_OPTIONS),
    complete=_complete,
)
