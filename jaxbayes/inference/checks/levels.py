"""The leave-one-out scores of a mixed model's levels, from the moments that its fit has."""

import numpy as np

from jaxbayes.inference.mixed.result import MixedFit
from jaxbayes.numerics.elementary import softmax
from jaxbayes.numerics.tails import ndtr, ndtri

_LEAST_RELIABILITY = 1e-6


def level_scores(fit: MixedFit, factor: int) -> tuple[np.ndarray, np.ndarray]:
    """The scores and the reliabilities, of shape (levels, terms). A score is NaN where the data say nothing.

    An effect with the prior variance τ² and the posterior N(m, s²) has the reliability r = 1 - s² / τ².
    Its own estimate m / r is N(0, τ² / r) given the other levels, and dividing by that reweights the nodes.
    """
    own, variances = fit.random[factor], np.diagonal(fit.node_covariances[factor], 0, 1, 2).T
    reliability = 1 - np.asarray(own.node_sds) ** 2 / variances
    is_known = (reliability > _LEAST_RELIABILITY) & (fit.weights > 0)
    scores = np.where(is_known, own.node_means / np.sqrt(variances * reliability), 0)
    logs = np.where(
        is_known, np.log(fit.weights) + (scores**2 + np.log(variances / reliability)) / 2, -np.inf
    )
    shares = softmax(logs)
    below, above = (np.sum(shares * ndtr(sign * scores), axis=-1) for sign in (1, -1))
    found = np.sign(above - below) * ndtri(np.maximum(np.minimum(below, above), np.finfo(float).tiny))
    typical = np.where(is_known, reliability, 0) @ fit.weights
    return np.where(typical > _LEAST_RELIABILITY, found, np.nan), typical
