"""`bayes` on a few nodes, for priors whose every node costs a quadrature for each row.

The spread is integrated on the usual line, and the other hyperparameters are taken as normal given it.
Gauss's rule then keeps a few spreads. Each gets the two points at √d sds along each of the d normal axes.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.programs import to_host
from jaxbayes.core.records import is_traced
from jaxbayes.inference.bayes.fit import BayesFit, finished_fit, require_proper
from jaxbayes.inference.bayes.grid import Grid, integrate, with_sigma_points
from jaxbayes.inference.bayes.location import LocationHierarchy, Quadratic, Values
from jaxbayes.inference.bayes.predictive import GridPredictive, NoisyPredictive
from jaxbayes.inference.marginal.search import solve
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics.covariance import square_root
from jaxbayes.numerics.elementary import log_sum_exp, softplus
from jaxbayes.numerics.linear import matmul
from jaxbayes.numerics.polynomials import gauss_rule_of_logs

_FEW_GROUPS, _MANY_GROUPS, _MOST_GROUPS = 48, 512, 4096
_SHARP = 0.3  # the sd of the log of the squared scale
_MOST_LOSS = 2.0  # of log likelihood, beyond one for each hyperparameter
_SPREADS = (16, 8, 6)  # for few groups, by the number of normal axes
_TOLERANCE = 1e-2


class _Design(NamedTuple):
    """The posterior of the hyperparameters, and the few nodes that stand for it."""

    line: Grid
    weights: jax.Array
    values: Values
    is_accurate: Any


def fit_sparse(data: Likelihood, weights: jax.Array | None, model: LocationHierarchy) -> BayesFit:
    """Few groups keep all the nodes. Many share one, unless that is in doubt and the nodes are affordable."""
    traced, counts = is_traced(model), model.likelihood.rows.counts
    groups = counts.size if traced else max(float(model.parametrisation.size), int((counts != 0).sum()))
    design, is_sure = _on_one_node(model) if groups > _MANY_GROUPS else (None, False)
    if design is None or not (traced or is_sure or groups > _MOST_GROUPS):
        design = _on_nodes(model, xp.stop_gradient(model), 1 if groups <= _FEW_GROUPS else 2)
    line, values = design.line, design.values
    require_proper(model, line)

    fields: dict[str, Any] = {"weights": design.weights, "components": model.prior_with(values)}
    kind, noise_scale = GridPredictive, None
    if "noise_scale" in values:
        noise_scale = xp.exp(matmul(design.weights, xp.log(values["noise_scale"])))
        kind, fields["noise_factors"] = NoisyPredictive, values["noise_scale"] / noise_scale
    prior, data = kind.unchecked(**fields, excess_variance=None), data.with_noise_scale(noise_scale)
    fit = finished_fit(data, weights, model, _with_inner_nodes(line), prior, design.is_accurate)
    return fit.replace(log_total=line.log_total, noise_scale=noise_scale, laplace_error=np.nan * line.error)


def _on_nodes(model: LocationHierarchy, frozen: LocationHierarchy, thinning: int) -> _Design:
    """The nodes are placed for the `frozen` model, and their weights carry the derivatives."""
    line = to_host(integrate(frozen, 0, differentiable=False))
    few = _with_inner_nodes(_on_few_spreads(frozen, line, _SPREADS[min(len(model.max_step), 2)] // thinning))
    logs = _skewed(frozen, few)
    if is_traced(model):
        log_joint = model.log_joint(few.inner, few.nodes)
        logs = logs + (log_joint - xp.stop_gradient(log_joint))
        logs, line = logs - log_sum_exp(logs), line._replace(log_total=line.log_total + log_sum_exp(logs))
    values = {name: x.ravel() for name, x in model.parameters(few.inner, few.nodes).items()}
    return _Design(line, xp.exp(logs).ravel(), values, line.error < _TOLERANCE)


def _on_one_node(model: LocationHierarchy) -> tuple[_Design, Any]:
    """From a quadratic about the likelihood's maximum; and whether one node surely serves.

    If the rows refute that node, the maximum itself takes its place. Under heavy tails, a row's posterior
    depends too much on a scale that is poorly known.
    """
    frozen = xp.stop_gradient(model)
    objective, parametrisation = frozen.likelihood, frozen.parametrisation
    found = solve(objective).found
    quadratic = Quadratic.at(objective, found)
    line, weights, values, is_accurate = _on_nodes(model, frozen.replace(likelihood=quadratic), 2)
    merged = _merged(weights, values, parametrisation.has_cauchy_tails)
    point = parametrisation.point_of(xp.stop_gradient(merged))
    loss = -quadratic.local.value - parametrisation.gradient(objective, point)[0]
    holds = found.converged & (loss < _MOST_LOSS + len(point))
    best = parametrisation.parameters(parametrisation.settled(objective, found))
    stays = holds | (best["scale"] == 0)  # a point mass would give intervals of no width
    values = {name: xp.where(stays, x, best[name])[None] for name, x in merged.items()}

    masses = xp.exp(line.log_weights[:, 0])
    is_sharp = matmul(masses, (line.t - matmul(masses, line.t)) ** 2) < _SHARP**2
    is_light = not (parametrisation.has_cauchy_tails or parametrisation.shapes)
    line = line._replace(log_total=line.log_total - quadratic.local.value)
    return _Design(line, xp.ones_like(weights[:1]), values, is_accurate & holds), holds & (
        is_sharp | is_light
    )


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


def _merged(weights: jax.Array, values: Values, has_cauchy_tails: bool) -> Values:
    """One node, whose scale makes room for the loc's error."""
    means = {name: x[0] + matmul(weights, x - x[0]) for name, x in values.items()}
    if "scale" in values:
        added = matmul(weights, (values["loc"] - means["loc"]) ** 2) if "loc" in values else 0
        if has_cauchy_tails:  # which are linear in the scale, and hold 95% within six times as many scales
            means["scale"] = xp.sqrt(means["scale"] ** 2 + added / 6**2)
        else:
            means["scale"] = xp.sqrt(matmul(weights, values["scale"] ** 2) + added)
    return means
