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
from jaxbayes.inference import learned, location_fit, multivariate, parametric
from jaxbayes.inference.conjugate_fit import fit_conjugate
from jaxbayes.inference.engines import require_likelihood, require_quadrature
from jaxbayes.inference.result import Fit
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics.checks import enforce, non_negative
from jaxbayes.numerics.newton import Optimizer
from jaxbayes.numerics.precision import ArrayLike, as_array, public
from jaxbayes.numerics.pytree import is_traced
from jaxbayes.numerics.status import warn_if_unreliable

Prior = type[Distribution | Layout] | Distribution | Layout | Callable[[Any], Distribution]

_METHODS = ("ml", "reml", "moments")


def fit(
    data: Likelihood,
    prior: Prior,
    *,
    method: str = "ml",
    weights: ArrayLike | None = None,
    fixed: str | Sequence[str] = (),
    params: Any = None,
    optimizer: Optimizer = None,
    fit_noise: bool = False,
) -> Fit:
    """Estimate a prior by empirical Bayes (F3.4, F3.5), pooling all rows of the data.

    Independent fits are a `jax.vmap` of this function, and it can be differentiated twice.

    Args:
        data: the rows, with their sampling model.
        prior: a class; an instance, which gives the values to hold or to start from; or a function
            from `params` to a distribution.
        method: `ml` maximises the marginal likelihood. `reml` is for normal data, and `moments`
            for variances.
        weights: how many identical rows each row stands for.
        fixed: the parameters of an instance to hold at their values.
        params: the start for a function's unconstrained parameters, in any pytree.
        optimizer: an optax transformation to use in place of Newton's method.
        fit_noise: estimate the scale of `Location` noise too, from the scatter within rows.

    Example:
        >>> from jaxbayes import distributions
        >>> fitted = fit(likelihoods.Normal([-3, 0, 3], 1), distributions.Normal)
        >>> print(f"{fitted.prior.scale**2:.3f}", fitted.posterior().mean.round(2))
        5.000 [-2.5  0.   2.5]
    """
    require_likelihood(data)
    if method not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(_METHODS)}, but got {method!r}")
    if 0 in data.batch_shape:
        raise ValueError("there are no rows to fit")
    weights = None if weights is None else _checked_weights(as_array(weights), data)
    names = (fixed,) if isinstance(fixed, str) else tuple(fixed)
    if learned.is_learned(prior):
        unused = {"method": method != "ml", "fixed": names, "params": params is not None}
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
    run = functools.partial(
        _fit, prior=recipe, fixed=names, fit_noise=fit_noise, method=method, optimizer=optimizer
    )
    result = public(run)(data, weights, given, (params,))
    warn_if_unreliable(result.status)
    return result


def _checked_weights(weights: jax.Array, data: Likelihood) -> jax.Array:
    shape = np.shape(weights)
    if len(shape) > len(data.batch_shape) or any(
        n not in (1, m) for n, m in zip(shape[::-1], data.batch_shape[::-1], strict=False)
    ):
        raise ValueError(f"weights of shape {shape} do not match rows of shape {data.batch_shape}")
    enforce(non_negative("weights", weights))
    return weights


def _fit(
    data: Likelihood,
    weights: jax.Array | None,
    given: Distribution | None,
    params: tuple[Any],
    *,
    prior: Any,
    fixed: tuple[str, ...],
    fit_noise: bool,
    method: str,
    optimizer: Optimizer,
) -> Fit:
    """Choose the fit that suits the prior, which is a class or a function."""
    named = isinstance(prior, type)
    reduced = data.reduced()
    if named and not fit_noise and isinstance(reduced, ExponentialLikelihood):
        by_instance = given is not None and reduced.conjugate(given) is not None
        if by_instance or prior in (Conjugate, reduced.form):
            return fit_conjugate(reduced, weights, given, prior, fixed, method, optimizer)
    if method != "ml":
        raise ValueError(f"{method} needs a conjugate prior and known noise; use ml")
    if not named:
        return parametric.fit_function(data, weights, prior, params[0], optimizer)
    if isinstance(data, likelihoods.MultivariateNormal) and prior is MultivariateNormal:
        if fixed:
            raise ValueError("a MultivariateNormal is fitted with nothing fixed; or pass a function")
        return multivariate.fit_covariance(data, weights, optimizer)
    if issubclass(prior, LocationScale | Transformed):
        start = location_fit.default_start(prior) if given is None else given
        return location_fit.fit_location(data, weights, start, fixed, fit_noise, optimizer)
    if given is None:
        raise ValueError(
            f"{prior.__name__} is not conjugate to {type(data).__name__} data; start from an instance"
        )
    require_quadrature(data, given)
    return parametric.fit_instance(data, weights, given, fixed, optimizer)
