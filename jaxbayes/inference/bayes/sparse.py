"""`bayes` on a few nodes, for priors whose every node costs a quadrature for each row.

The spread is integrated on the usual line, and the other hyperparameters are taken as normal given it.
Gauss's rule then keeps a few spreads. Each gets the two points at √d sds along each of the d normal axes.
"""

import math
from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.programs import to_host
from jaxbayes.core.records import is_traced
from jaxbayes.inference.bayes.fit import BayesFit, finished_fit, require_proper
from jaxbayes.inference.bayes.grid import Grid, integrate, with_sigma_points
from jaxbayes.inference.bayes.location import LocationHierarchy, Quadratic, Values
from jaxbayes.inference.bayes.predictive import GridPredictive, NoisyPredictive, Predictive
from jaxbayes.inference.marginal.search import solve
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics.covariance import square_root
from jaxbayes.numerics.elementary import log_sum_exp, softplus
from jaxbayes.numerics.linear import matmul
from jaxbayes.numerics.polynomials import gauss_rule_of_logs

_FEW_GROUPS, _MANY_GROUPS = 48, 512
_SPREADS = (16, 8, 6)  # for few groups, by the number of normal axes
_TOLERANCE = 1e-2


def fit_sparse(data: Likelihood, weights: jax.Array | None, model: LocationHierarchy) -> BayesFit:
    """Many groups share one prior with the nodes' moments, and a quadratic stands in for their likelihood."""
    objective, traced = model.likelihood, is_traced(model)
    counts = objective.rows.counts
    groups = counts.size if traced else max(float(model.parametrisation.size), int((counts != 0).sum()))
    frozen, log_peak = xp.stop_gradient(model), xp.zeros_like(model.mean_error)
    if groups > _MANY_GROUPS:
        quadratic = Quadratic.at(frozen.likelihood, solve(frozen.likelihood).found)
        frozen, log_peak = frozen.replace(likelihood=quadratic), -quadratic.local.value
    line = to_host(integrate(frozen, 0, differentiable=False))
    require_proper(model, line)

    spreads = _SPREADS[min(len(model.max_step), 2)] // (1 if groups <= _FEW_GROUPS else 2)
    grid, few = _with_inner_nodes(line), _with_inner_nodes(_on_few_spreads(frozen, line, spreads))
    logs, log_total = _skewed(frozen, few), line.log_total + log_peak
    if traced:  # the nodes hold still, and their weights carry the derivatives
        log_joint = model.log_joint(few.inner, few.nodes)
        logs = logs + (log_joint - xp.stop_gradient(log_joint))
        logs, log_total = logs - log_sum_exp(logs), log_total + log_sum_exp(logs)
    values = {name: x.ravel() for name, x in model.parameters(few.inner, few.nodes).items()}
    prior, noise_scale = _predictive(model, xp.exp(logs).ravel(), values, groups > _MANY_GROUPS)
    fit = finished_fit(
        data.with_noise_scale(noise_scale),
        weights,
        model,
        grid,
        prior,
        line.error < _TOLERANCE,
    )
    return fit.replace(log_total=log_total, noise_scale=noise_scale, laplace_error=np.nan * line.error)


def _on_few_spreads(model: LocationHierarchy, line: Grid, count: int) -> Grid:
    """Gauss's rule in t, with the normal at each new node interpolated."""
    log_odds = 2 * xp.log(model.parametrisation.spread / model.mean_error) if model.has_spread else 0
    nodes, weights = gauss_rule_of_logs(line.t + log_odds, xp.exp(line.log_weights[:, 0]), count)
    t, order = nodes - log_odds, xp.argsort(line.t)
    stencil = xp.stack([xp.interp(t, line.t[order], x) for x in np.eye(len(order), dtype=t.dtype)], axis=1)
    inner, covariances = (xp.tensordot(stencil, x[order], 1) for x in (line.inner, line.covariances))
    return line._replace(t=t, inner=inner, covariances=covariances, log_weights=xp.log(weights)[:, None])


def _with_inner_nodes(line: Grid) -> Grid:
    """Each normal is replaced by points that have its mean and covariance."""
    return with_sigma_points(line, square_root(line.covariances).mT) if line.inner.shape[-1] else line


def _skewed(model: LocationHierarchy, few: Grid) -> jax.Array:
    """The log weights, with each pair of opposite points sharing theirs as the posterior density does."""
    if not (size := few.inner.shape[-1]):
        return few.log_weights
    logs = model.log_joint(few.inner, few.nodes)
    gaps = xp.clip(xp.nan_to_num(logs - xp.roll(logs, size, axis=1)), -2, 2)
    return few.log_weights + math.log(2) - softplus(-gaps)


def _predictive(
    model: LocationHierarchy, weights: jax.Array, values: Values, is_sharp: bool
) -> tuple[Predictive, jax.Array | None]:
    """The prior of a new group, and the geometric mean of the noise's scale if that was fitted."""
    noise = values.get("noise_scale")
    noise_scale = None if noise is None else xp.exp(matmul(weights, xp.log(noise)))
    if is_sharp:
        weights, values, noise = xp.ones_like(weights[:1]), _merged(weights, values), None
    fields: dict[str, Any] = {
        "weights": weights,
        "components": model.prior_with(values),
        "excess_variance": None,
    }
    if noise is None or noise_scale is None:
        return GridPredictive.unchecked(**fields), noise_scale
    return NoisyPredictive.unchecked(**fields, noise_factors=noise / noise_scale), noise_scale


def _merged(weights: jax.Array, values: Values) -> Values:
    """One node. The loc's variance is added to the mean of the squared scale."""
    means = {name: x[0] + matmul(weights, x - x[0]) for name, x in values.items()}
    if "scale" in values:
        added = (values["loc"] - means["loc"]) ** 2 if "loc" in values else 0
        means["scale"] = xp.sqrt(matmul(weights, values["scale"] ** 2 + added))
    return {name: x[None] for name, x in means.items()}
