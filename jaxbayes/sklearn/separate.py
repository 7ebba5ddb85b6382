"""Encodings of each column by itself: Bühlmann-Straub premiums, from the totals of its levels."""

from typing import Any

import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.status import Status
from jaxbayes.credibility.between import Level
from jaxbayes.credibility.grouping import ALL
from jaxbayes.credibility.premiums import PlugIn
from jaxbayes.sklearn.sample import Sample


def encode_separately(sample: Sample) -> list[np.ndarray]:
    """For each column, the encodings of its levels and then that of an unseen one."""
    origin = np.average(sample.target, weights=sample.weight)  # so that the squares keep their digits
    weighted = sample.weight * (residual := sample.target - origin)
    squares, tables = weighted @ residual, []
    for codes, size in zip(sample.codes, sample.sizes, strict=True):
        weights, totals = (np.bincount(codes, x, size + 1) for x in (sample.weight, weighted))
        means = totals / np.where(weights > 0, weights, 1)
        # A class's rows are as many observations as their weights say.
        df = (
            np.maximum(weights - 1, 0).sum()
            if sample.is_indicator
            else len(codes) - np.count_nonzero(weights)
        )
        if df > 0:
            table = origin + _premiums(means, weights, np.maximum(squares - totals @ means, 0) / df, df)
        else:  # no level is repeated, so all differences may be noise
            table = np.full(size + 1, origin)
        tables.append(np.clip(table, 0, 1) if sample.is_indicator else table)
    return tables


def _premiums(means: Any, weights: Any, within: Any, df: Any) -> Any:
    """The steps of `buhlmann_straub` that give means, as its checks and errors take most of its time."""
    level = Level(means, weights, within, ALL)
    between = level.between("unbiased", np.float64(df)).variance
    collective = level.upwards(between)[0]
    flags = xp.asarray(np.int32(Status.OK))
    return PlugIn(means, weights, within, collective, 0 * collective, between, flags).mean
