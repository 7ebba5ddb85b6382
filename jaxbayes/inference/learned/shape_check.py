"""Score tests of a fitted prior's shape. A wrong shape mistakes nulls for small effects.

If the rows follow the marginal density f, then f(y | θ) / f(y) has mean 1 for any θ. One test tries a few θ
on either side of the mode, and each pair. The other tries independent effects on all outcomes but one.
"""

import jax
import numpy as np

from jaxbayes import distributions
from jaxbayes.core import xp
from jaxbayes.core.loops import fori_loop
from jaxbayes.core.precision import epsilon
from jaxbayes.core.rows import Rows
from jaxbayes.distributions import Mixture, PointMass
from jaxbayes.distributions.mixture_block import MixtureBlock
from jaxbayes.inference.learned.estimates import RoughEstimates
from jaxbayes.inference.learned.marginals import log_likelihoods
from jaxbayes.inference.learned.table import (
    Columns,
    LikelihoodTable,
    gram,
    log_densities,
    responsibilities,
    with_components,
)
from jaxbayes.inference.learned.weights import with_weight
from jaxbayes.numerics.covariance import diagonal_matrix
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.linear import diagonal, matmul

_SHIFTS = np.outer([-1, 1], 2 ** np.linspace(0.6, 2.6, 7)).ravel()  # from the mode, in typical errors
_RIDGE = 0.3  # the precision of a log weight about which the rows say nothing
_SIGNIFICANT = 4.0  # chance gives up to 3, as many directions are tried
_SIGNIFICANT_PATTERN = 2.5  # few directions, and a prior that suits the data gives under 1.5


def lacks_fit(
    table: LikelihoodTable, estimates: RoughEstimates, prior: Mixture, *, efficient: bool
) -> jax.Array:
    """Whether the test rejects adaptive shrinkage, in any outcome. The table is that of the prior's fit.

    The `efficient` score leaves out what a change of the weights would explain, and so has more power.
    """
    estimates, prior = xp.stop_gradient((estimates, prior))
    if not prior.event_shape:
        return _rejects(table, estimates, prior, efficient)
    live = with_weight(table.rows, prior.weights)
    weights, components = jax.tree.map(lambda x: x[live], (prior.weights, prior.components))

    def try_outcome(index: int, rejected: jax.Array) -> jax.Array:
        rows, own = estimates.of_outcome(index)
        scale = xp.sqrt(diagonal(components.covariance)[:, index])
        normals = distributions.Normal.unchecked(loc=components.loc[:, index], scale=scale)
        marginal = prior.replace(weights=weights, components=normals)
        return rejected | _rejects(LikelihoodTable.of(rows, marginal), own, marginal, efficient)

    return fori_loop(prior.event_shape[0], try_outcome, xp.zeros_like(weights, bool, shape=()))


def lacks_patterns(rows: Rows, prior: Mixture) -> jax.Array:
    """Whether more vectors than the prior allows have effects on all outcomes but one."""
    rows, prior = xp.stop_gradient((rows, prior))
    (outcomes,), live = prior.event_shape, with_weight(rows, prior.weights)
    weights, components = jax.tree.map(lambda x: x[live], (prior.weights, prior.components))
    # The size of effect of a typical row that stands out from the noise.
    variances = diagonal(components.covariance).max(axis=1)
    variance = ratio((weights * variances).sum(), (weights * (variances > 0)).sum(), 0)
    patterns = diagonal_matrix(1 - xp.eye(outcomes, dtype=weights.dtype))
    others = distributions.MultivariateNormal.unchecked(
        loc=xp.broadcast_to(components.loc[0], (outcomes, 1, outcomes)),
        covariance=variance * patterns[:, None],
    )
    table = LikelihoodTable.of(rows, prior.replace(weights=weights, components=components))
    totals, squares = _projected(*table.sum(_pattern_scores, others), weights)
    return (ratio(totals, xp.sqrt(squares), 0) > _SIGNIFICANT_PATTERN).any()


def _pattern_scores(
    columns: Columns, counts: jax.Array, mixture: MixtureBlock, others: distributions.MultivariateNormal
) -> tuple[jax.Array, jax.Array]:
    """As `_joint_scores`, for each of the other components and then for their total."""
    shares, densities = responsibilities(columns, counts, mixture, mixture.weights[:, 0])
    logs = log_likelihoods(columns[0], counts, mixture._replace(parts=(others,)))
    excess = _excess_of(logs - densities[None])
    return _sums_and_products(counts, shares - mixture.weights, excess, excess.sum(axis=0, keepdims=True))


def _rejects(table: LikelihoodTable, estimates: RoughEstimates, prior: Mixture, efficient: bool) -> jax.Array:
    values = prior.components.loc[0] + estimates.typical_error() * _SHIFTS.astype(table.rows.dtype)
    table = table.replace(rows=with_components(table.rows, max(len(prior.weights), len(values))))
    if efficient:
        totals, squares = _projected(*table.sum(_joint_scores, prior.weights, values[:, None]), prior.weights)
    else:
        totals, squares = table.sum(_scores, prior.weights, values[:, None])
    return (ratio(totals, xp.sqrt(squares), 0) > _SIGNIFICANT).any()


def _projected(totals: jax.Array, products: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sums and the variances of the later scores, less their regression on those of the log weights."""
    count = len(weights)
    ridge = _RIDGE + epsilon(weights) ** 0.5 * diagonal(products)[:count]
    cross = products[:count, count:]
    slopes = xp.solve(products[:count, :count] + xp.diag(ridge), cross)
    variances = diagonal(products)[count:] - (cross * slopes).sum(axis=0)
    return totals[count:] - matmul(totals[:count], slopes), xp.maximum(variances, 0)


def _excess(columns: Columns, counts: jax.Array, densities: jax.Array, values: jax.Array) -> jax.Array:
    """f(y | θ) / f(y) - 1, for each θ and then for the total of each pair."""
    points = MixtureBlock(xp.ones_like(values), (PointMass.unchecked(loc=values),))
    excess = _excess_of(log_likelihoods(columns[0], counts, points) - densities[None])
    return xp.concatenate([excess, sum(xp.split(excess, 2))])


def _excess_of(log_ratios: jax.Array) -> jax.Array:
    return xp.exp(xp.clip(log_ratios, -40, 20)) - 1


def _scores(
    columns: Columns, counts: jax.Array, mixture: MixtureBlock, weights: jax.Array, values: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The sums of the excesses and of their squares."""
    excess = _excess(columns, counts, log_densities(columns, counts, mixture, weights), values)
    return matmul(excess, counts), matmul(excess**2, counts)


def _joint_scores(
    columns: Columns, counts: jax.Array, mixture: MixtureBlock, weights: jax.Array, values: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The sums and the products of the scores of the log weights, followed by the excesses."""
    shares, densities = responsibilities(columns, counts, mixture, weights)
    return _sums_and_products(counts, shares - weights[:, None], _excess(columns, counts, densities, values))


def _sums_and_products(counts: jax.Array, *parts: jax.Array) -> tuple[jax.Array, jax.Array]:
    scores = xp.concatenate(parts)
    return matmul(scores, counts), gram(scores * xp.sqrt(counts)[None])
