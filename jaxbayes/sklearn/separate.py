"""Encodings of each column by itself: Bühlmann-Straub premiums, from the totals of its levels."""

import numpy as np

from jaxbayes.credibility import buhlmann_straub
from jaxbayes.sklearn.sample import Sample


def encode_separately(sample: Sample) -> list[np.ndarray]:
    """For each column, the encodings of its levels and then that of an unseen one."""
    target, weight = sample.target, sample.weight
    origin = np.average(target, weights=weight)  # so that the squares keep their digits
    weighted = weight * (residual := target - origin)
    squares, tables = weighted @ residual, []
    for codes, size in zip(sample.codes, sample.sizes, strict=True):
        weights, totals = (np.bincount(codes, x, size + 1) for x in (weight, weighted))
        means = totals / np.where(weights > 0, weights, 1)
        df = np.maximum(weights - 1, 0).sum() if sample.is_indicator else len(codes) - np.count_nonzero(weights)
        if df == 0:  # no level is repeated, so all differences may be noise
            tables.append(np.full(size + 1, origin))
            continue
        within = max(squares - totals @ means, 0) / df
        premiums = buhlmann_straub(means[:, None], weights[:, None], within=within).posterior().mean
        tables.append(np.clip(origin + premiums, 0, 1) if sample.is_indicator else origin + premiums)
    return tables
