"""Which hierarchy suits a prior, and the shortcut for many rows."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import likelihoods
from jaxbayes.core.layout import flatten, pad, padded_length
from jaxbayes.core.programs import jit
from jaxbayes.core.records import is_traced, on_host
from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.inference.bayes.conjugate import ConjugateHierarchy
from jaxbayes.inference.bayes.fit import accurate_grid, fit_bayes
from jaxbayes.inference.bayes.grid import points_of
from jaxbayes.inference.bayes.hierarchy import Hyperprior, LocationHierarchy, ParametricHierarchy, mean_error
from jaxbayes.inference.bayes.ridge import Ridge, follow
from jaxbayes.inference.bayes.surrogate import Surrogate, approximate
from jaxbayes.inference.evidence import frequencies
from jaxbayes.inference.marginal import shortcuts
from jaxbayes.inference.marginal.dispersion import DispersionObjective, Fixed, Options, survey
from jaxbayes.inference.marginal.location import LocationObjective
from jaxbayes.inference.marginal.parametric import ParametricObjective
from jaxbayes.inference.marginal.regression import RegressionObjective, search_regression
from jaxbayes.inference.result import Fit
from jaxbayes.numerics.newton import Expansion, Minimum

CELLS_PER_ROW = 64
"""A row is evaluated at so many nodes that padding a few rows to many would be felt."""
_MOST_HYPERPARAMETERS = 3
_WORTH_A_SURROGATE = 1024  # rows


@jit
def _hierarchy(objective: DispersionObjective, belief: Hyperprior) -> ConjugateHierarchy:
    return ConjugateHierarchy.of(objective, belief)


def fit_conjugate(
    data: ExponentialLikelihood, weights: jax.Array | None, held: Fixed, options: Options, belief: Hyperprior
) -> Fit:
    """For the centre and the dispersion of a conjugate prior, or one of them."""
    if data.event_shape and held.centre is None:
        raise ValueError("bayes cannot integrate over the mean of a vector; fix it, or fit with method='ml'")
    rows, count = flatten((data, weights), data.batch_shape), math.prod(data.batch_shape)
    if count > _WORTH_A_SURROGATE and held == Fixed() and not is_traced((rows, belief)):
        objective, found, margin = shortcuts.maximise(*rows, held, options, None)
        near = (
            approximate(objective, np.asarray(found.point)) if _is_plain(objective, found, margin) else None
        )
        return _fit_by(near, data, weights, _hierarchy(objective, belief))
    if on_host(rows) and (held.centre is None or held.centre.shape == data.event_shape):
        length = padded_length(count, CELLS_PER_ROW)
        rows = pad(rows[0], length), pad(rows[1], length, 0)
    return fit_bayes(data, weights, _hierarchy(survey(*rows, held, options), belief))


def fit_regression(
    data: likelihoods.Likelihood,
    weights: jax.Array | None,
    objective: RegressionObjective,
    belief: Hyperprior,
) -> Fit:
    """For coefficients and a spread."""
    model, near = _hierarchy(objective, belief), None
    is_usual = belief.function is None and objective.held.dispersion is None and not is_traced(model)
    if is_usual and len(objective.design) > _WORTH_A_SURROGATE:
        found, margin = search_regression(objective, None)
        if _is_plain(objective, found, margin):
            start, max_step = jax.device_get((found.point, objective.box.max_step))
            near = follow(functools.partial(_expand_ridge, model), start, max_step[:-1])
    return _fit_by(near, data, weights, model)


@jit
def _expand_ridge(model: ConjugateHierarchy, point: Any) -> tuple[Expansion, jax.Array]:
    return model.expand_ridge(point)


def _is_plain(objective: DispersionObjective, found: Minimum, margin: jax.Array | float) -> bool:
    """Whether the likelihood has one peak, and that was found."""
    return float(margin) > -0.5 and bool(found.converged) and not objective.status


def _fit_by(
    surrogate: Surrogate | Ridge | None,
    data: likelihoods.Likelihood,
    weights: jax.Array | None,
    model: ConjugateHierarchy,
) -> Fit:
    """Use a surrogate if it holds the posterior, which a strong hyperprior can pull away."""
    if surrogate is not None:
        grid = accurate_grid(near := model.replace(surrogate=surrogate))
        outside = ~surrogate.covers(np.asarray(points_of(near, grid)))
        if np.exp(np.asarray(grid.log_weights)[outside]).sum() < 1e-7:
            return fit_bayes(data, weights, near, grid)
    return fit_bayes(data, weights, model)


def fit_location(objective: LocationObjective, belief: Hyperprior) -> Fit:
    """For a prior with a loc and a scale that needs quadrature."""
    if not objective.free or "noise_scale" in objective.free:
        raise ValueError(
            "bayes needs a parameter that is not fixed, and noise of a known scale; use method='ml'"
        )
    model = LocationHierarchy(objective, belief, _typical_noise(objective))
    return fit_bayes(objective.data, objective.weights, model)


@jit
def _typical_noise(objective: LocationObjective) -> jax.Array:
    """The mean, over the rows, of roughly their standard error."""
    data, counts = objective.data, frequencies(objective.data, objective.weights).ravel()
    widths = flatten(data, data.batch_shape).factor(objective.template.support).landmarks()[1]
    precisions = jnp.sum(jnp.where(counts > 0, widths, 1) ** -2, axis=0)
    return mean_error(jax.lax.rsqrt(precisions), counts)


def fit_parametric(objective: ParametricObjective, belief: Hyperprior) -> Fit:
    """For the parameters of a user's function, or of any other distribution."""
    if (count := len(objective.box.lower)) > _MOST_HYPERPARAMETERS:
        raise ValueError(
            f"bayes takes at most {_MOST_HYPERPARAMETERS} hyperparameters, but this prior has {count}; "
            "fix some, or fit with method='ml'"
        )
    if belief.function is None:
        raise ValueError("this prior has no default hyperprior; pass a function that gives its log density")
    return fit_bayes(objective.data, objective.weights, ParametricHierarchy(objective, belief))
