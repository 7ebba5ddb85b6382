"""`fit`: estimate a prior from the rows that share it."""

from typing import Any, overload

import jax

from jaxbayes import likelihoods
from jaxbayes.core.layout import align
from jaxbayes.core.precision import ArrayLike, public
from jaxbayes.core.records import is_traced
from jaxbayes.core.status import warn_if_unreliable
from jaxbayes.distributions import Conjugate, MultivariateNormal, Transformed
from jaxbayes.distributions.location_scale import LocationScale
from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.inference.bayes.hierarchy import HyperpriorLike
from jaxbayes.inference.conjugate_fit import fit_conjugate, fit_objective
from jaxbayes.inference.engines.choose import require_quadrature
from jaxbayes.inference.exact_rows import noise_floor
from jaxbayes.inference.request import NameOrNames, Prior, Request
from jaxbayes.inference.result import Fit
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics.newton import Optimizer
lazy from jaxbayes.inference.bayes.covariance import fit_two_stage_covariance
lazy from jaxbayes.inference.learned.fit import fit_learned
lazy from jaxbayes.inference.marginal import location, multivariate, parametric
lazy from jaxbayes.inference.mixed import fit as mixed
lazy from jaxbayes.inference.mixed.result import MixedFit


@overload
def fit(
    data: Likelihood,
    prior: Prior,
    *,
    formula: str,
    covariates: Any,
    method: str | None = None,
    fit_noise: bool = False,
    solver: str | None = None,
) -> MixedFit: ...
@overload
def fit(
    data: Likelihood,
    prior: Prior,
    *,
    method: str | None = None,
    hyperprior: HyperpriorLike = None,
    covariates: Any = None,
    trend: NameOrNames = (),
    spread: NameOrNames = (),
    weights: ArrayLike | None = None,
    fixed: NameOrNames = (),
    params: Any = None,
    optimizer: Optimizer = None,
    fit_noise: bool = False,
) -> Fit: ...
def fit(
    data: Likelihood,
    prior: Prior,
    *,
    method: str | None = None,
    hyperprior: HyperpriorLike = None,
    covariates: Any = None,
    trend: NameOrNames = (),
    spread: NameOrNames = (),
    weights: ArrayLike | None = None,
    fixed: NameOrNames = (),
    params: Any = None,
    optimizer: Optimizer = None,
    fit_noise: bool = False,
    formula: str | None = None,
    solver: str | None = None,
) -> Any:
    """Estimate a prior from all rows of the data, by integration (F3.1) or by empirical Bayes (F3.4).

    Independent fits are a `jax.vmap` of this function, and it can be differentiated twice.

    Args:
        data: the rows, with their sampling model.
        prior: a class; an instance, which gives the values to hold or to start from; or a function
            from `params` to a distribution.
        method: `bayes` integrates the hyperparameters out, and is the default for a built-in prior. `ml`
            maximises the marginal likelihood. `reml` is for normal data, and `moments` for variances.
        hyperprior: for `bayes`. On the prior's spread: `strawderman` (the default), `uniform-shrinkage` (that
            of a `Dirichlet`), `flat`, or the positive part of any distribution. Or a function of the prior
            that gives the log density of its free parameters.
        covariates: an array with a row for each row of data, or a mapping from names to columns, where
            strings are categories. An intercept is added.
        trend: the covariates whose effect is a smooth curve: a natural spline of up to four knots.
        spread: the covariates that move the prior's spread as well as its mean.
        weights: how many identical rows each row stands for.
        fixed: the parameters of an instance to hold at their values.
        params: the start for a function's unconstrained parameters, in any pytree.
        optimizer: an optax transformation to use in place of Newton's method.
        fit_noise: estimate the scale of `Location` noise too, from the scatter within rows. With a
            formula, the se, shape or size is known only up to a factor, which is estimated.
        formula: a mixed model in lme4's notation, such as `x + (1 | school)`, with the prior `Normal`. Its
            columns are the `covariates`, and the result is a `MixedFit`. For data that are not normal,
            the method `laplace` takes the place of `reml`.
        solver: for a formula, `exact` or `iterative`. By default it is chosen from the design.

    Example:
        >>> fitted = jb.fit(likelihoods.Normal([-3, 0, 3], 1), dist.Normal, method="ml")
        >>> print(f"{fitted.prior.scale**2:.3f}", fitted.posterior().mean.round(2))
        5.000 [-2.5  0.   2.5]
    """
    if formula is not None or solver is not None:
        others = hyperprior, trend, spread, weights, fixed, params, optimizer
        if formula is None or any(x is not None and not (isinstance(x, tuple) and not x) for x in others):
            raise ValueError(
                "a formula goes only with method, covariates, fit_noise and solver, which needs one"
            )
        return mixed.fit_arrays(data, prior, formula, covariates, method or "bayes", fit_noise, solver)
    result = _fit(
        Request.checked(
            data,
            prior,
            method,
            hyperprior,
            covariates,
            weights,
            fixed,
            params,
            optimizer,
            fit_noise,
            trend,
            spread,
        )
    )
    warn_if_unreliable(result.status)
    return result


@public
def _fit(request: Request) -> Fit:
    # Under grad or vmap alone, each operation of an algorithm would be compiled by itself.
    return (_traced_fit if is_traced(request) and not request.is_learned else _fit_with_floor)(request)


def _fit_with_floor(request: Request) -> Fit:
    data, floor = request.data, noise_floor(request)
    if floor is None:
        return _choose(request)
    result = _choose(request.replace(data=data.with_noise_floor(floor)))
    data = data.with_noise_correlation(result.noise_correlation)
    return result.replace(data=align(data, len(data.batch_shape)), noise_floor=floor)


_traced_fit = jax.jit(_fit_with_floor)


def _choose(request: Request) -> Fit:
    """Choose the fit that suits the prior."""
    data, weights, kind = request.data, request.weights, request.kind
    if request.is_learned:
        return fit_learned(data, weights, request.given, request.method)
    if _is_conjugate(reduced := request.replace(data=data.reduced())):
        return fit_conjugate(reduced)
    if request.covariates is not None:
        raise ValueError("covariates need a conjugate prior; for any other, pass a function of params")
    if request.method in ("reml", "moments"):
        raise ValueError(f"{request.method} needs a conjugate prior and known noise; use ml")

    if not isinstance(kind, type):
        return fit_objective(parametric.function_objective(data, weights, kind, request.params), request)
    if isinstance(data, likelihoods.MultivariateNormal) and kind is MultivariateNormal:
        if request.fixed:
            raise ValueError("a MultivariateNormal is fitted with nothing fixed; or pass a function")
        if request.method == "bayes":
            return fit_two_stage_covariance(data, weights, request.hyperprior)
        objective = multivariate.covariance_objective(data, weights)
        return multivariate.fit_covariance(data, weights, objective, request.optimizer)
    if issubclass(kind, LocationScale | Transformed):
        start = location.default_start(kind) if request.given is None else request.given
        return fit_objective(
            location.location_objective(data, weights, start, request.fixed, request.fit_noise), request
        )
    if request.given is None:
        raise ValueError(
            f"{kind.__name__} is not conjugate to {type(data).__name__} data; start from an instance"
        )
    require_quadrature(data, request.given)
    return fit_objective(parametric.instance_objective(data, weights, request.given, request.fixed), request)


def _is_conjugate(request: Request) -> bool:
    data = request.data
    if not isinstance(request.kind, type) or request.fit_noise or not isinstance(data, ExponentialLikelihood):
        return False
    by_instance = request.given is not None and data.conjugate(request.given) is not None
    return by_instance or request.kind in (Conjugate, data.form)
