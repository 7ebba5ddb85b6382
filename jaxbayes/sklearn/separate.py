"""Encodings of each column by itself: Bühlmann-Straub premiums, from the totals of its levels."""

import numpy as np

from jaxbayes.sklearn.sample import Sample


def encode_separately(sample: Sample) -> list[np.ndarray]:
    """For each column, the encodings of its levels and then that of an unseen one."""
    origin = np.average(sample.target, weights=sample.weight)  # so that the squares keep their digits
    weighted = sample.weight * (residual := sample.target - origin)
    squares, tables = np.sum(weighted * residual), []
    for codes, size in zip(sample.codes, sample.sizes, strict=True):
        weights, totals = (np.bincount(codes, x, size + 1) for x in (sample.weight, weighted))
        seen = weights > 0
        # A class's rows are as many observations as their weights say.
        df = float(np.maximum(weights - 1, 0).sum() if sample.is_indicator else len(codes) - seen.sum())
        table = np.zeros(size + 1)
        if df > 0 and seen.sum() > 1:  # if no level is repeated, all differences may be noise
            table[seen], table[~seen] = _premiums(totals[seen] / weights[seen], weights[seen], squares, df)
        tables.append(np.clip(origin + table, 0, 1) if sample.is_indicator else origin + table)
    return tables


def _premiums(means: np.ndarray, weights: np.ndarray, squares: float, df: float) -> tuple[np.ndarray, float]:
    """Those of centred means, and the collective one.

    `buhlmann_straub` gives the same, but its checks and errors cost more than the rest of an encoding.
    """
    explained = np.sum(weights * means**2)
    within = max(squares - explained, 0) / df
    pairs = 2 * np.sum(weights[1:] * np.cumsum(weights[:-1]))  # (Σw)² - Σw², without the cancellation
    between = (explained - (len(means) - 1) * within) * weights.sum() / pairs
    if not between > 0:
        return np.zeros_like(means), 0.0
    credibility = weights / (weights + within / between)
    collective = np.average(means, weights=credibility)
    return collective + credibility * (means - collective), collective
