"""Fitting the weights of a mixture whose components are laid out in advance, and their common mode."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.kernels import kernel
from jaxbayes.core.precision import epsilon
from jaxbayes.core.records import is_traced, on_host
from jaxbayes.core.rows import Rows
from jaxbayes.distributions import Mixture, Normal
from jaxbayes.inference.learned.estimates import RoughEstimates
from jaxbayes.inference.learned.marginals import log_marginal
from jaxbayes.inference.learned.table import LikelihoodTable, scaled_exp, with_components
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics.linear import matmul
from jaxbayes.numerics.nonnegative import solve_free
from jaxbayes.numerics.roots import find_root, with_slope
from jaxbayes.numerics.simplex import Weights

_LEAST_SAMPLE = 2**10


class MixtureSolution(NamedTuple):
    """A fitted prior, and how close it is to the maximum."""

    prior: Mixture
    gap: jax.Array
    gradient_norm: jax.Array
    converged: jax.Array
    possible: jax.Array
    """Whether every row has a positive likelihood."""

    @classmethod
    def of(cls, start: Mixture, found: Weights) -> MixtureSolution:
        """The mixture with the weights that were found."""
        slope = xp.where(found.weights > 0, found.slope, xp.maximum(found.slope, 0))
        norm, possible = xp.sqrt((slope**2).sum()), xp.isfinite(found.value)
        return cls(start.replace(weights=found.weights), found.gap, norm, found.converged, possible)


def best_weights(
    table: LikelihoodTable, distances: jax.Array, penalty: jax.Array, *, rough: bool = False
) -> tuple[Weights, LikelihoodTable]:
    """The maximum, and the table as it was stored. Only the weights are differentiable, unless `rough`.

    Many rows start from the maximum of a sample, which keeps the rows at the greatest `distances`.
    """
    frozen, distances, fixed_penalty = xp.stop_gradient((table, distances, penalty))
    frozen = frozen.stored()
    problem, start = frozen.problem(fixed_penalty), frozen.mixture.weights[:, 0]
    if is_sampled := len(table.rows) >= 4 * _LEAST_SAMPLE:
        size = max(_LEAST_SAMPLE, min(len(table.rows) // 12, 2**22 // len(start)))
        sample = frozen.replace(rows=frozen.rows.sample(1 << (size.bit_length() - 1), distances)).stored()
        weights = sample.problem(fixed_penalty).solve(start, 1e-3, trusted=False).weights
        # A row that the sample missed may need any component.
        start = weights + xp.where(start > 0, problem.least_count / problem.size, 0)
    found = problem.solve(start, 1e-4 if rough else max(1e-10, 8 * epsilon(start)), trusted=is_sampled)
    if is_traced((table, penalty)) and not rough:
        found = found._replace(weights=table.problem(penalty).implicit(found))
    return found, frozen


def with_best_mode(rows: Rows, estimates: RoughEstimates, start: Mixture, penalty: jax.Array) -> Mixture:
    """The components, moved together to the nearest maximum of the profile likelihood."""
    unit, distances = estimates.typical_error(), estimates.distances(start.components.loc[0])
    size = LikelihoodTable.of(rows, start).problem(penalty).size

    def moved(shift: jax.Array) -> Mixture:
        return start.replace(components=start.components.replace(loc=start.components.loc + unit * shift))

    def descent(shift: jax.Array) -> tuple[jax.Array, jax.Array]:
        found = best_weights(LikelihoodTable.of(rows, moved(shift)), distances, penalty)[0]
        live = with_weight(rows, found.weights)
        weights, components = jax.tree.map(lambda x: x[live], (found.weights, moved(shift).components))
        own = with_components(rows, len(weights))
        slope, bend, mixed = own.sum(_mode_sums, weights, components, unit, compiled=False)
        # The weights are at their maximum, so their movement changes only the second derivative.
        response = solve_free(size * found.curvature[live][:, live], mixed, weights > 0)
        return -slope, -bend - (mixed * response).sum()

    return moved(find_root(descent, xp.zeros_like(unit), 1.0))


def with_weight(rows: Rows, weights: jax.Array) -> Any:
    """An index of the components that have weight. Where shapes are compiled, it takes them all."""
    return np.flatnonzero(weights) if on_host((rows, weights)) else slice(None)


def _mode_sums(
    data: Likelihood, counts: jax.Array, weights: jax.Array, components: Normal, unit: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The log likelihood's first two derivatives in the mode, and its second in the mode and each weight."""
    cells = _expand_in_loc(data, jax.tree.map(lambda x: x[:, None], components), unit=unit)
    logs, slopes, bends = (xp.where(counts[None] != 0, x, 0) for x in cells)
    table = scaled_exp(logs, weights[:, None] > 0)[0]
    ratios = table / matmul(weights, table)[None]
    slope = matmul(weights, ratios * slopes)
    deviations = slopes - slope[None]
    bend = matmul(weights, ratios * (bends + deviations**2))
    return matmul(slope, counts), matmul(bend, counts), matmul(ratios * deviations, counts)


@kernel
def _expand_in_loc(data: Likelihood, prior: Normal, *, unit: jax.Array) -> tuple[jax.Array, ...]:
    """The log marginal and its first two derivatives in the prior's loc, which is measured in `unit`s."""

    def at(shift: jax.Array) -> jax.Array:
        return log_marginal(data, prior.replace(loc=prior.loc + unit * shift))

    (value, slope), (_, bend) = with_slope(with_slope(at))(xp.zeros_like(unit))
    return value, slope, bend
