"""Fitting a conjugate prior: what is fixed, and the covariates."""

from typing import Any

import numpy as np

from jaxbayes import likelihoods
from jaxbayes.core import xp
from jaxbayes.core.layout import align
from jaxbayes.distributions import Conjugate, Distribution, InverseGamma
from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.inference.engines.choose import posterior
from jaxbayes.inference.marginal import parametric
from jaxbayes.inference.marginal.conjugate import ConjugateParametrisation
from jaxbayes.inference.marginal.conjugate_start import (
    Fixed,
    conjugate_objective,
    require_regression,
    with_covariates,
)
from jaxbayes.inference.marginal.fit import fit_ml
from jaxbayes.inference.marginal.objective import Objective
from jaxbayes.inference.predictor import nan_if_invalid
from jaxbayes.inference.request import Request
from jaxbayes.inference.result import Fit
lazy from jaxbayes.inference.bayes.choose import fit_two_stage
lazy from jaxbayes.inference.marginal.log_moments import fit_moments

MAX_CATEGORIES = 2000


def fit_conjugate(request: Request) -> Fit:
    """`fit`, for a prior of a kind that is conjugate to the data."""
    data, weights, given = request.data, request.weights, request.given
    kind, method, names = request.kind, request.method, request.fixed
    if np.prod(data.event_shape) > MAX_CATEGORIES:
        raise ValueError(f"fit takes at most {MAX_CATEGORIES} categories, but got {data.event_shape[0]}")
    if method == "moments":
        if not isinstance(data, likelihoods.Variance) or kind is not InverseGamma or names:
            raise ValueError("moments fits an InverseGamma to Variance data, with nothing fixed")
        if request.terms is not None:
            require_regression(data, Fixed(), request.terms, method)
        return fit_moments(*align((data, weights), len(data.batch_shape)), request.covariates, request.terms)

    fixed = Fixed() if given is None else _fixed(data, posterior(data, given).prior, names)
    if method == "reml" and not (isinstance(data, likelihoods.Normal) and fixed and fixed.centre is None):
        raise ValueError("reml needs Normal data, and a prior whose mean is not fixed")
    if request.terms is not None:
        require_regression(data, fixed, request.terms, method)
    if fixed is None:
        return fit_objective(parametric.instance_objective(data, weights, given, names), request)
    objective = conjugate_objective(data, weights, fixed, method == "reml", kind is Conjugate)
    if request.covariates is None or request.terms is None:
        return fit_objective(objective, request)
    matrix = request.covariates.reshape(len(objective.rows), -1)
    return _with_line(
        fit_objective(objective := with_covariates(objective, matrix, request.terms), request), objective
    )


def fit_objective(objective: Objective, request: Request) -> Fit:
    """`fit`, by the method that was asked for."""
    if request.method == "bayes":
        return fit_two_stage(request.data, request.weights, objective, request.hyperprior)
    return fit_ml(request.data, request.weights, objective, request.optimizer, request.method)


def _with_line(fit: Any, objective: Objective[ConjugateParametrisation]) -> Fit:
    """The fit, with each row's own prior."""
    model, shape = objective.parametrisation, fit.data.batch_shape
    line = fit.prior if fit.method == "bayes" else nan_if_invalid(fit.status, model.line(fit.minimum.point))
    design = objective.rows.columns.design.reshape(*shape, -1)
    return fit.replace(
        prior=align(line.for_rows(design), len(shape)), line=line, basis=model.basis, design=design
    )


def _fixed(data: ExponentialLikelihood, prior: Distribution, names: tuple[str, ...]) -> Fixed | None:
    """The centre and dispersion to hold, or None if the names are of other parameters."""
    centre_names, dispersion_names = prior.centre_names, prior.dispersion_names
    parametric.require_known(prior, names, {*centre_names, *dispersion_names, *prior.parameter_ranges})
    if not set(names) <= {*centre_names, *dispersion_names}:
        if not set(names) <= set(prior.parameter_ranges):
            raise ValueError(f"{' and '.join(names)} cannot be held together")
        return None
    centre, dispersion = prior.hyper  # type: ignore[attr-defined]
    if isinstance(prior, Conjugate):
        centre = prior.mean
    fixed = Fixed()
    if set(names) & set(dispersion_names):
        if dispersion.size != 1:
            raise ValueError("a fixed dispersion must be the same for all rows")
        fixed = fixed._replace(dispersion=dispersion.reshape(()))
    if set(names) & set(centre_names):
        shared = centre.size == np.prod(data.event_shape)
        shape = data.batch_shape + data.event_shape
        fixed = fixed._replace(
            centre=centre.reshape(data.event_shape) if shared else xp.broadcast_to(centre, shape)
        )
    return fixed
