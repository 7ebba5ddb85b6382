"""Weighted sums of credibility estimates. Their errors are measured as a single group's is."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.precision import ArrayLike, public
from jaxbayes.credibility.grouping import Grouping
from jaxbayes.credibility.student import student_score
from jaxbayes.decisions.total import SHAPE_SCORES, Total, term_weights
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.elementary import ratio, safe_sqrt
from jaxbayes.numerics.linear import diagonal


def of_hierarchy(levels: Sequence[Any], nodes: Sequence[Any], weights: ArrayLike) -> Total:
    """From each level's `Premiums`, and the first group in each group's node at the levels above."""
    groups = levels[-1]
    parents = tuple(Grouping(index, len(groups.weight)) for index in nodes)
    return _of_hierarchy(tuple(levels), parents, term_weights(weights, np.shape(groups.weight), ()))


def of_vectors(premiums: Any, collective_mse: jax.Array, weights: ArrayLike) -> Total:
    """For each component of `VectorPremiums`."""
    shape = np.shape(premiums.mean)
    return _of_vectors(premiums, collective_mse, term_weights(weights, shape[:-1], shape[-1:]))


@public
def _of_hierarchy(levels: tuple[Any, ...], parents: tuple[Grouping, ...], weights: jax.Array) -> Total:
    """A node's error is one of its own, plus 1 - Z times its parent's."""

    def mse(levels: Sequence[Any]) -> jax.Array:
        found, reach = xp.sum(weights**2 * levels[-1].mse_known_mean), weights * (1 - levels[-1].credibility)
        for level, nodes in zip(levels[-2::-1], parents[::-1], strict=True):
            found = found + xp.sum(nodes.total(reach) ** 2 * level.mse_known_mean)
            reach = reach * (1 - level.credibility)
        return found + reach.sum() ** 2 * levels[0].complement_mse[0]

    groups = levels[-1]
    bias = xp.sum(weights * (groups.adjusted.mean - groups.mean))
    adjusted = mse([x.adjusted for x in levels]) + bias**2 + _shared_by_variance(groups, weights)
    return _student(groups, weights, xp.maximum(adjusted, mse(levels)))


def _shared_by_variance(groups: Any, weights: jax.Array) -> jax.Array:
    """The covariances that an error in the between variance A causes between the groups' premiums.

    A premium's slope in log A is (1 - Z)(premium - prior mean), and log A has the variance 2 / Σ Z².
    """
    own = groups.adjusted
    slopes = weights * (1 - own.credibility) * (own.mean - own.prior_mean)
    typical = ratio(xp.sum(own.credibility**2), xp.sum(own.weight > 0, dtype=slopes.dtype), 0)
    return (slopes.sum() ** 2 - xp.sum(slopes**2)) * ratio(2, groups.between_df.min() * typical, 0)


@public
def _of_vectors(premiums: Any, collective_mse: jax.Array, weights: jax.Array) -> Total:
    """Two groups' errors have the covariance (I - Zᵢ) C (I - Zⱼ)ᵀ, where C is that of the collective mean."""
    reach = weights[..., None] * (cov.identity_like(collective_mse) - premiums.credibility)
    together, apart = (diagonal(cov.sandwich(x, collective_mse)) for x in (reach.sum(axis=0), reach))
    return _student(premiums, weights, xp.sum((weights * premiums.sd) ** 2 - apart, axis=0) + together)


def _student(groups: Any, weights: jax.Array, mse: jax.Array) -> Total:
    """The groups' sds all rest on the same variances, so the total's 1 / df is the mean of theirs."""
    sizes = (weights * groups.sd) ** 2
    inverse_df = ratio(xp.sum(sizes / groups.df, axis=0), sizes.sum(axis=0), 0)
    scores: Any = SHAPE_SCORES.astype(mse.dtype)
    mean, shape = xp.sum(weights * groups.mean, axis=0), student_score(scores, inverse_df[..., None])
    return Total.of_shape(mean, safe_sqrt(xp.maximum(mse, 0)), shape)
