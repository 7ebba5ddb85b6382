"""`fit`: estimate a prior from the rows that share it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxbayes import likelihoods
from jaxbayes.distributions import Conjugate, Distribution, MultivariateNormal, Transformed
from jaxbayes.distributions.layouts import Layout
from jaxbayes.distributions.location_scale import LocationScale
from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.inference.bayes import choose as bayes
from jaxbayes.inference.bayes.hierarchy import NAMED_HYPERPRIORS, Hyperprior
from jaxbayes.inference.conjugate_fit import fit_conjugate
from jaxbayes.inference.engines.choose import require_likelihood, require_quadrature
from jaxbayes.inference.learned import fit as learned
from jaxbayes.inference.marginal import location, multivariate, parametric
from jaxbayes.inference.marginal.covariates import encode
from jaxbayes.inference.marginal.regression import LINEAR_MODELS
from jaxbayes.inference.request import Request
from jaxbayes.inference.result import Fit
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics.checks import enforce, non_negative
from jaxbayes.numerics.newton import Optimizer
from jaxbayes.numerics.precision import ArrayLike, as_array, public
from jaxbayes.numerics.pytree import is_traced
from jaxbayes.numerics.status import warn_if_unreliable

Prior = type[Distribution | Layout] | Distribution | Layout | Callable[[Any], Distribution]

_METHODS = ("bayes", "ml", "reml", "moments")


def fit(
    data: Likelihood,
    prior: Prior,
    *,
    method: str | None = None,
    hyperprior: Hyperprior = None,
    covariates: Any = None,
    weights: ArrayLike | None = None,
    fixed: str | Sequence[str] = (),
    params: Any = None,
    optimizer: Optimizer = None,
    fit_noise: bool = False,
) -> Fit:
    """Estimate a prior from all rows of the data, by integration (F3.1) or by empirical Bayes (F3.4).

    Independent fits are a `jax.vmap` of this function, and it can be differentiated twice.

    Args:
        data: the rows, with their sampling model.
        prior: a class; an instance, which gives the values to hold or to start from; or a function
            from `params` to a distribution.
        method: `bayes` integrates the hyperparameters out, and is the default for a `Normal`, `Gamma`
            or `Beta` prior on normal, Poisson or binomial data. Otherwise it is `ml`, which maximises
            the marginal likelihood. `reml` is for normal data, and `moments` for variances.
        hyperprior: for `bayes`. On the prior's spread: `uniform-shrinkage` (the default), `flat`, or the
            positive part of any distribution. Or a function of the prior that gives the log density of
            its free parameters.
        covariates: an array with a row for each row of data, or a mapping from names to columns, where
            strings are categories. An intercept is added.
        weights: how many identical rows each row stands for.
        fixed: the parameters of an instance to hold at their values.
        params: the start for a function's unconstrained parameters, in any pytree.
        optimizer: an optax transformation to use in place of Newton's method.
        fit_noise: estimate the scale of `Location` noise too, from the scatter within rows.

    Example:
        >>> from jaxbayes import distributions
        >>> fitted = fit(likelihoods.Normal([-3, 0, 3], 1), distributions.Normal, method="ml")
        >>> print(f"{fitted.prior.scale**2:.3f}", fitted.posterior().mean.round(2))
        5.000 [-2.5  0.   2.5]
    """
    require_likelihood(data)
    if method not in (None, *_METHODS):
        raise ValueError(f"method must be one of {', '.join(_METHODS)}, but got {method!r}")
    if 0 in data.batch_shape:
        raise ValueError("there are no rows to fit")
    weights = None if weights is None else _checked_weights(as_array(weights), data)
    names = (fixed,) if isinstance(fixed, str) else tuple(fixed)
    if learned.is_learned(prior):
        unused = {"method": method not in (None, "ml"), "fixed": names, "params": params is not None}
        unused |= {"hyperprior": hyperprior is not None, "covariates": covariates is not None}
        return learned.fit_learned(data, prior, weights, **unused, optimizer=optimizer, fit_noise=fit_noise)
    if names and not isinstance(prior, Distribution):
        raise ValueError("fixed needs a prior that is an instance, to take the values from")
    is_function = not isinstance(prior, type | Distribution)
    if is_function and not callable(prior):
        raise TypeError(f"prior must be a distribution, its class or a function, but got {prior!r}")
    if is_function != (params is not None):
        raise ValueError("params must be given if, and only if, the prior is a function")

    if isinstance(data, likelihoods.Location) and np.ndim(data.y) < 2:
        raise ValueError("fit needs y with one row per group; for one observation each, pass y[:, None]")
    if fit_noise and (
        is_function or not isinstance(data, likelihoods.Location) or np.size(data.noise.scale) != 1
    ):
        raise ValueError(
            "fit_noise needs Location data with one noise scale, and a prior with a loc and a scale"
        )

    given = prior if isinstance(prior, Distribution) else None
    recipe = prior if given is None else type(given)
    # A function can close over tracers, and they decide the precision like any other.
    if is_function and is_traced(example := prior(params)):  # type: ignore[operator,call-arg]
        given = example  # type: ignore[assignment]
    method = method or (
        "bayes" if hyperprior is not None else _default_method(data, recipe, names, optimizer)
    )
    spread_prior = _checked_hyperprior(hyperprior, method, optimizer)
    matrix, terms = (None, None) if covariates is None else encode(covariates, data.batch_shape)
    request = Request(
        recipe, method, names, optimizer, fit_noise, None if spread_prior else hyperprior, terms
    )
    result = public(functools.partial(_fit, request=request))(
        data, weights, given, (params,), matrix, spread_prior
    )
    warn_if_unreliable(result.status)
    return result


def _checked_hyperprior(hyperprior: Hyperprior, method: str, optimizer: Optimizer) -> Distribution | None:
    """The hyperprior, if it is a distribution."""
    if method != "bayes" and hyperprior is not None:
        raise ValueError(f"{method} takes no hyperprior; use method='bayes'")
    if method == "bayes" and optimizer is not None:
        raise ValueError("bayes takes no optimizer; use method='ml'")
    if isinstance(hyperprior, Distribution) and not (hyperprior.batch_shape or hyperprior.event_shape):
        return hyperprior
    if not (hyperprior in (None, *NAMED_HYPERPRIORS) or callable(hyperprior)) or isinstance(hyperprior, type):
        raise ValueError(
            f"hyperprior must be {', '.join(NAMED_HYPERPRIORS)}, one distribution such as Cauchy(scale=5), "
            f"or a function, but got {hyperprior!r}"
        )
    return None


def _checked_weights(weights: jax.Array, data: Likelihood) -> jax.Array:
    shape = np.shape(weights)
    if len(shape) > len(data.batch_shape) or any(
        n not in (1, m) for n, m in zip(shape[::-1], data.batch_shape[::-1], strict=False)
    ):
        raise ValueError(f"weights of shape {shape} do not match rows of shape {data.batch_shape}")
    enforce(non_negative("weights", weights))
    return weights


def _default_method(data: Likelihood, prior: Any, fixed: tuple[str, ...], optimizer: Optimizer) -> str:
    """`bayes` for the three everyday pairs, because plug-in intervals are too short with few groups."""
    if not isinstance(data, LINEAR_MODELS) or prior is not data.form or optimizer is not None:
        return "ml"
    return "bayes" if set(fixed) <= {*prior.centre_names, *prior.dispersion_names} else "ml"


def _fit(
    data: Likelihood,
    weights: jax.Array | None,
    given: Distribution | None,
    params: tuple[Any],
    covariates: jax.Array | None,
    spread_prior: Distribution | None,
    *,
    request: Request,
) -> Fit:
    """Choose the fit that suits the prior, which is a class or a function."""
    prior, method, fixed, optimizer, fit_noise = request[:5]
    named, reduced, belief = isinstance(prior, type), data.reduced(), (spread_prior, request.hyperprior)
    if named and not fit_noise and isinstance(reduced, ExponentialLikelihood):
        by_instance = given is not None and reduced.conjugate(given) is not None
        if by_instance or prior in (Conjugate, reduced.form):
            return fit_conjugate(reduced, weights, given, covariates, belief, request)
    if covariates is not None:
        raise ValueError("covariates need a conjugate prior; for any other, pass a function of params")
    if method in ("reml", "moments"):
        raise ValueError(f"{method} needs a conjugate prior and known noise; use ml")
    if not named:
        objective = parametric.function_objective(data, weights, prior, params[0])
    elif isinstance(data, likelihoods.MultivariateNormal) and prior is MultivariateNormal:
        if fixed or method == "bayes":
            raise ValueError("a MultivariateNormal is fitted by ml with nothing fixed; or pass a function")
        return multivariate.fit_covariance(data, weights, optimizer)
    elif issubclass(prior, LocationScale | Transformed):
        start = location.default_start(prior) if given is None else given
        if method == "bayes":
            return bayes.fit_location(
                location.location_objective(data, weights, start, fixed, fit_noise), belief
            )
        return location.fit_location(data, weights, start, fixed, fit_noise, optimizer)
    elif given is None:
        raise ValueError(
            f"{prior.__name__} is not conjugate to {type(data).__name__} data; start from an instance"
        )
    else:
        require_quadrature(data, given)
        objective = parametric.instance_objective(data, weights, given, fixed)
    return (
        bayes.fit_parametric(objective, belief)
        if method == "bayes"
        else parametric.fit_nearest(objective, optimizer)
    )
