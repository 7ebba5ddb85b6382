"""Each row's prior as the other rows alone would give it, without a fit for each."""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.layout import flatten
from jaxbayes.core.programs import FEW_ROWS
from jaxbayes.core.records import map_numbers
from jaxbayes.distributions import Mixture
from jaxbayes.distributions.abstract_mixture import AbstractMixture
from jaxbayes.distributions.mixture_block import MixtureBlock
from jaxbayes.inference.bayes.line_predictive import LinePredictive
from jaxbayes.inference.bayes.predictive import Predictive
from jaxbayes.inference.engines.choose import uncomputed_posterior
from jaxbayes.inference.evidence import frequencies
from jaxbayes.inference.marginal.conjugate import ConjugateParametrisation
from jaxbayes.inference.marginal.fit import LikelihoodFit
from jaxbayes.inference.marginal.objective import Objective
from jaxbayes.inference.result import Fit
from jaxbayes.numerics.covariance import square_root
from jaxbayes.numerics.support import REAL

MANY_ROWS = 2048
"""Among more than these, one row's pull on the prior is small enough for first-order theory."""
_TAIL_NODES, _TAIL_SDS = 8, 2.5


class LeftOut(NamedTuple):
    """Each flat row's prior and log density, given the other rows."""

    priors: MixtureBlock
    log_densities: Any
    """log p(yᵢ | y₋ᵢ)."""


def flat_rows(fit: Fit) -> tuple[Any, Any]:
    """The rows as the fit saw them, and how often each counts."""
    data = fit.fitted_data
    counts = np.broadcast_to(frequencies(data, fit.weights), data.batch_shape)
    return flatten(data, data.batch_shape), counts.ravel()


def leave_one_out(fit: Fit) -> LeftOut:
    """Reweight the hyperparameters' nodes by p(ψ | y₋ᵢ) ∝ p(ψ | y) / p(yᵢ | ψ).

    This is for scalars. A row with a frequency leaves out one of its copies.
    """
    data, counts = flat_rows(fit)
    prior = flatten(fit.prior, fit.data.batch_shape, keep_shared=True)
    if isinstance(fit, LikelihoodFit):
        prior = _about_the_maximum(fit)
    elif type(prior) is LinePredictive:  # if covariates move the spread, the nodes are too rough for this
        prior = _cavity(data, prior)
    block = as_block(prior)
    logs = _log_marginals(data, prior)
    if fit.coverage is None:
        priors, total = block.reweighted(-logs)
        return LeftOut(priors, -total)
    # A learned weight is a share of the rows, so it loses this row's responsibility for the component.
    weights = np.maximum(block.weights - block.reweighted(logs)[0].weights / max(counts.sum(), 2), 0)
    priors = MixtureBlock(weights / weights.sum(axis=0), block.parts)
    return LeftOut(priors, priors.reweighted(logs)[1])


def as_block(prior: Any) -> MixtureBlock:
    """The prior of flat rows as a mixture, if only of one component."""
    if isinstance(prior, AbstractMixture):
        return prior.blend()
    return MixtureBlock(xp.ones((1, 1)), (map_numbers(lambda x, _: x[None], prior),))


def take[T](tree: T, rows: Any, axis: int = 0) -> T:
    """Some rows of flat arrays, or on axis 1 of a block. What the rows share is still held once."""
    return map_numbers(lambda x, _: x if x.shape[axis] == 1 else x.take(rows, axis), tree)


def _log_marginals(data: Any, prior: Any) -> Any:
    """Each row's log marginal under each component, of shape (components, rows), in pieces of few rows."""
    count, found = data.batch_shape[0], []
    pieces = min(count, count * getattr(prior, "size", 1) // FEW_ROWS + 1)
    for rows in np.array_split(np.arange(count), pieces):
        some, own = take((data, prior), rows)
        some = own.data_at_components(some) if isinstance(own, Predictive) else some
        found.append(as_block(own).each(functools.partial(_log_marginal, some)))
    return np.concatenate(found, axis=1)


def _log_marginal(data: Any, component: Any) -> Any:
    return uncomputed_posterior(data, component, component=True).completed().log_marginal


def _cavity(data: Any, prior: LinePredictive) -> LinePredictive:
    """At each node, a row's linear predictor is N(m, v). This divides the row's own likelihood out of that.

    If its log has slope g and curvature -c, what is left is N(m - v′g, v′), where v′ = v / (1 - c v).
    That is exact for normal data. For others it fails at a high leverage c v, so such a row is partly kept.
    """
    means, variances, squared_spreads = np.broadcast_arrays(*prior.predictors())

    def with_predictors(means: Any, variances: Any) -> LinePredictive:
        return LinePredictive.unchecked(
            weights=prior.weights,
            excess_variance=prior.excess_variance,
            design=np.ones((1, 1)),
            coefficients=means.T[..., None],
            covariances=variances.T[..., None, None],
            squared_spreads=squared_spreads.T,
            model=prior.model,
        )

    sd = np.sqrt(variances)
    low, middle, high = (_log_marginals(data, with_predictors(means + k * sd, 0 * sd)) for k in (-1, 0, 1))
    leverage = np.clip(2 * middle - low - high, 0, 0.999 if prior.support == REAL else 0.5)
    return with_predictors(means - sd * (high - low) / 2 / (1 - leverage), variances / (1 - leverage))


def _about_the_maximum(fit: LikelihoodFit) -> Mixture:
    """Nodes for a plug-in fit: two on each of the d axes of Laplace's approximation, √d sds from its mode."""
    model: Any = fit.parametrisation
    objective, point, free = fit.objective, fit.minimum.point, fit.minimum.free
    information = np.asarray(objective.expand(point).hessian * model.size)
    covariance = np.linalg.pinv(information * np.outer(free, free))
    axes = square_root(covariance).T[free] * math.sqrt(free.sum())
    points = np.clip(point + np.concatenate([axes, -axes]), *model.box[:2]) if free.any() else point[None]
    weights = np.full(len(points), 1 / len(points))
    if isinstance(model, ConjugateParametrisation) and free[-1]:
        lower, masses = _lower_spreads(objective, point, covariance[-1, -1] ** 0.5)
        points, weights = np.concatenate([points, lower]), np.concatenate([weights, masses])
    priors = [model.prior(x) if fit.design is None else model.line(x).for_rows(fit.design) for x in points]
    flat = (flatten(prior, fit.data.batch_shape) for prior in jax.device_get(priors))
    stacked = jax.tree.map(lambda *nodes: np.stack(nodes, axis=1), *flat)
    return Mixture.unchecked(weights=weights[None], components=stacked)


def _lower_spreads(objective: Objective, point: Any, sd: float) -> tuple[Any, Any]:
    """Points and masses for the lower tail of the spread, where it belongs once an outlier is left out."""
    spreads, step = np.linspace(0, np.fmax(point[-1] - _TAIL_SDS * sd, 0), _TAIL_NODES, retstep=True)
    points = np.column_stack([np.tile(point[:-1], (_TAIL_NODES, 1)), spreads])
    values = np.array([objective.value(x) for x in (point, *points)]) * objective.parametrisation.size
    return points, np.nan_to_num(np.exp(values[0] - values[1:]) * step / (sd * math.sqrt(2 * math.pi)))
