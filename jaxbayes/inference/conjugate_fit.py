"""Fitting a conjugate prior: what to hold, and which method does the rest."""

import jax.numpy as jnp
import numpy as np

from jaxbayes import likelihoods
from jaxbayes.core.layout import align, flatten
from jaxbayes.distributions import Conjugate, Distribution, InverseGamma
from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.inference.bayes import choose as bayes
from jaxbayes.inference.engines.choose import posterior
from jaxbayes.inference.marginal import parametric, shortcuts
from jaxbayes.inference.marginal.dispersion import Fixed, Options
from jaxbayes.inference.marginal.fit import from_minimum
from jaxbayes.inference.marginal.log_moments import fit_moments
from jaxbayes.inference.marginal.regression import regression_objective
from jaxbayes.inference.marginal.regression_fit import fit_regression
from jaxbayes.inference.request import Request
from jaxbayes.inference.result import Fit

MAX_CATEGORIES = 2000


def fit_conjugate(request: Request) -> Fit:
    """`fit`, for a prior of a kind that is conjugate to the data."""
    data, weights, given = request.data, request.weights, request.given
    kind, method, fixed = request.kind, request.method, request.fixed
    if np.prod(data.event_shape) > MAX_CATEGORIES:
        raise ValueError(f"fit takes at most {MAX_CATEGORIES} categories, but got {data.event_shape[0]}")
    if method == "moments":
        if not isinstance(data, likelihoods.Variance) or kind is not InverseGamma or fixed:
            raise ValueError("moments fits an InverseGamma to Variance data, with nothing fixed")
        return fit_moments(*align((data, weights), len(data.batch_shape)))

    held = Fixed() if given is None else _held(data, posterior(data, given).prior, fixed)
    if method == "reml" and not (isinstance(data, likelihoods.Normal) and held and held.centre is None):
        raise ValueError("reml needs Normal data, and a prior whose mean is not fixed")
    options = Options(restricted=method == "reml", as_conjugate=kind is Conjugate)
    if request.covariates is not None and request.terms is not None:
        cells = bayes.CELLS_PER_ROW if method == "bayes" else 1
        objective = regression_objective(
            data, weights, request.covariates, request.terms, held, options, cells
        )
        if method == "bayes":
            return bayes.fit_regression(data, weights, objective, request.belief)
        return fit_regression(data, weights, objective, method, request.optimizer)
    if held is None:
        return fit_parametric(parametric.instance_objective(data, weights, given, fixed), request)
    if method == "bayes":
        return bayes.fit_conjugate(data, weights, held, options, request.belief)
    rows = flatten((data, weights), data.batch_shape)
    return from_minimum(
        data, weights, method, *shortcuts.maximise(*rows, held, options, request.optimizer)[:2]
    )


def fit_parametric(objective: parametric.ParametricObjective, request: Request) -> Fit:
    """`fit`, for any parameters of any prior."""
    if request.method == "bayes":
        return bayes.fit_parametric(objective, request.belief)
    return parametric.fit_nearest(objective, request.optimizer)


def _held(data: ExponentialLikelihood, prior: Distribution, fixed: tuple[str, ...]) -> Fixed | None:
    """The centre and dispersion to hold, or None if the names are of other parameters."""
    centre_names, dispersion_names = prior.centre_names, prior.dispersion_names
    parametric.require_known(prior, fixed, {*centre_names, *dispersion_names, *prior.parameter_ranges})
    if not set(fixed) <= {*centre_names, *dispersion_names}:
        if not set(fixed) <= set(prior.parameter_ranges):
            raise ValueError(f"{' and '.join(fixed)} cannot be held together")
        return None
    centre, dispersion = prior.hyper  # type: ignore[attr-defined]
    if isinstance(prior, Conjugate):
        centre = prior.mean
    held = Fixed()
    if set(fixed) & set(dispersion_names):
        if dispersion.size != 1:
            raise ValueError("a fixed dispersion must be the same for all rows")
        held = held._replace(dispersion=dispersion.reshape(()))
    if set(fixed) & set(centre_names):
        shared = centre.size == np.prod(data.event_shape)
        shape = data.batch_shape + data.event_shape
        held = held._replace(
            centre=centre.reshape(data.event_shape) if shared else jnp.broadcast_to(centre, shape)
        )
    return held
