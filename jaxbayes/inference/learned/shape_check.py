"""A score test for effects that cluster away from the mode, which a unimodal prior imitates with few nulls.

If the rows follow the marginal density f, then f(y | θ) / f(y) has mean 1 for any θ. The test tries a few θ
on either side of the mode, and each pair.
"""

from typing import Any

import jax
import numpy as np

from jaxbayes import distributions, likelihoods
from jaxbayes.core import xp
from jaxbayes.core.loops import fori_loop
from jaxbayes.core.rows import Rows
from jaxbayes.distributions import Mixture, PointMass
from jaxbayes.distributions.mixture_block import MixtureBlock
from jaxbayes.inference.learned.grids import RoughEstimates
from jaxbayes.inference.learned.table import Table, log_densities, log_likelihoods, with_components
from jaxbayes.inference.learned.weights import with_weight
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.linear import diagonal, matmul

_SHIFTS = np.outer([-1, 1], 2 ** np.linspace(0.6, 2.6, 7)).ravel()  # from the mode, in typical errors
_SIGNIFICANT = 4.0  # chance gives up to 3, as many directions are tried


def lacks_fit(table: Table, estimates: RoughEstimates, prior: Mixture) -> jax.Array:
    """Whether the test rejects adaptive shrinkage, in any outcome. The table is that of the prior's fit."""
    estimates, prior = xp.stop_gradient((estimates, prior))
    if not prior.event_shape:
        return _rejects(table, estimates, prior)
    live = with_weight(table.rows, prior.weights)
    weights, components = jax.tree.map(lambda x: x[live], (prior.weights, prior.components))

    def try_outcome(index: Any, rejected: jax.Array) -> jax.Array:
        counts = xp.where(estimates.known[:, index], estimates.counts, 0)
        own = RoughEstimates(estimates.centre[:, index], estimates.width[:, index], counts)
        rows = Rows(likelihoods.Normal.unchecked(estimate=own.centre, se=own.width).only(counts != 0), counts)
        scale = xp.sqrt(diagonal(components.covariance)[:, index])
        normals = distributions.Normal.unchecked(loc=components.loc[:, index], scale=scale)
        marginal = prior.replace(weights=weights, components=normals)
        return rejected | _rejects(Table.of(rows, marginal), own, marginal)

    return fori_loop(prior.event_shape[0], try_outcome, xp.zeros_like(weights, bool, shape=()))


def _rejects(table: Table, estimates: RoughEstimates, prior: Mixture) -> jax.Array:
    values = prior.components.loc[0] + estimates.typical_error() * _SHIFTS.astype(table.rows.dtype)
    table = table.replace(rows=with_components(table.rows, max(len(prior.weights), len(values))))
    totals, squares = table.sum(_scores, prior.weights, values[:, None])
    return (ratio(totals, xp.sqrt(squares), 0) > _SIGNIFICANT).any()


def _scores(
    columns: Any, counts: jax.Array, mixture: MixtureBlock, weights: jax.Array, values: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The sums of f(y | θ) / f(y) - 1 and of its square, for each θ and then for the total of each pair."""
    points = MixtureBlock(xp.ones_like(values), (PointMass.unchecked(loc=values),))
    logs = (
        log_likelihoods(columns[0], counts, points) - log_densities(columns, counts, mixture, weights)[None]
    )
    excess = xp.exp(xp.clip(logs, -40, 20)) - 1
    excess = xp.concatenate([excess, sum(xp.split(excess, 2))])
    return matmul(excess, counts), matmul(excess**2, counts)
