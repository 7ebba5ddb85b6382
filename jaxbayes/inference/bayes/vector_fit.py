"""`bayes` for a vector: a rule in the overall spread, given which a hierarchy approximates the rest."""

import math
from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.records import is_traced
from jaxbayes.inference.bayes.fit import BayesFit, finished_fit, require_proper
from jaxbayes.inference.bayes.grid import Grid
from jaxbayes.inference.bayes.hierarchy import Hierarchy
from jaxbayes.inference.bayes.vector_predictive import VectorPredictive
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics import line_rule
from jaxbayes.numerics.elementary import log_sum_exp
from jaxbayes.numerics.polynomials import gauss_rule_of_logs

_NODES, _FEW_NODES = 25, 8
_SHARP = 0.15  # the sd of t below which two nodes do
_NEARLY_NORMAL = 0.2  # the width of a span below which half the nodes do
_WORTH_THINNING = 2**8  # rows × components
_TOLERANCE = 1e-2


class VectorHierarchy(Hierarchy):
    """t is the log odds of a typical row's Z. A grid's inner coordinates are the prior's mean."""

    @property
    def has_spread(self) -> bool:
        return True

    @property
    def event_shape(self) -> tuple[int, ...]:
        """That of the mean."""
        raise NotImplementedError

    @property
    def span(self) -> line_rule.Span:
        """Where the nodes go at first."""
        raise NotImplementedError

    def conditional(self, t: jax.Array) -> tuple[jax.Array, VectorPredictive]:
        """The log joint density of the data and each t, and the priors there, which have no weights yet."""
        raise NotImplementedError


def fit_vector(data: Likelihood, weights: jax.Array | None, model: VectorHierarchy) -> BayesFit:
    """Integrate over the spread. An eager fit then keeps as few nodes as serve its rows."""
    grid, prior = _integrate(model)
    require_proper(model, grid)
    masses = xp.exp(grid.log_weights[:, 0])
    if prior is None:
        t, masses = _thinned(grid.t, masses, math.prod(data.batch_shape + data.event_shape))
        prior = model.conditional(t)[1]
    fit = finished_fit(data, weights, model, grid, prior.replace(weights=masses), grid.error < _TOLERANCE)
    return fit.replace(log_total=grid.log_total, laplace_error=np.nan * xp.stop_gradient(grid.error))


def _integrate(model: VectorHierarchy) -> tuple[Grid, VectorPredictive | None]:
    """The grid and, under a trace, the priors on it. Derivatives hold the nodes still."""
    frozen, prior = xp.stop_gradient(model), None

    def evaluate(t: jax.Array, _: Any) -> Any:
        log_joint, nodes = frozen.conditional(t)
        return log_joint, (nodes.means, nodes.mean_variances)

    span = frozen.span
    is_normal = not is_traced(model) and span.widths.max() < _NEARLY_NORMAL
    zeros = xp.zeros_like(span.low, shape=(_NODES // 2 + 1 if is_normal else _NODES, *model.event_shape))
    first = line_rule.LineRule(zeros[:, 0], zeros[:, 0], zeros[:, 0], (zeros, zeros))
    rule = line_rule.place(evaluate, span, first)
    log_joint, (means, variances) = rule.log_density, rule.found
    if is_traced(model):
        log_joint, prior = model.conditional(rule.nodes)
        means, variances = prior.means, prior.mean_variances
    log_weights = log_joint + rule.log_steps
    log_total = log_sum_exp(log_weights)
    log_weights = log_weights - log_total
    rate, truncation = line_rule.tail_rate(rule.nodes, rule.log_density)
    error = line_rule.aliasing(xp.exp(xp.stop_gradient(log_weights))) + truncation
    grid = Grid(
        rule.nodes, means[:, None], variances, log_weights[:, None], log_total, rate, truncation, error
    )
    return grid, prior


def _thinned(t: Any, masses: Any, cells: int) -> tuple[Any, Any]:
    """Gauss's rule, in a variable that is like the spread where that is small and its log where large."""
    is_sharp = masses @ (t - masses @ t) ** 2 < _SHARP**2
    if not is_sharp and cells <= _WORTH_THINNING:
        return t, masses
    count = 2 if is_sharp else _FEW_NODES
    nodes, weights = gauss_rule_of_logs(t.astype(float), masses / masses.sum(dtype=float), count)
    return nodes.astype(t.dtype), weights.astype(t.dtype)
