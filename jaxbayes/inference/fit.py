"""`fit`: estimate a prior from the rows that share it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import likelihoods
from jaxbayes.distributions import Conjugate, Distribution, InverseGamma, MultivariateNormal
from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.inference import multivariate, parametric, shortcuts
from jaxbayes.inference.dispersion import Held, Options
from jaxbayes.inference.engines import posterior, require_likelihood
from jaxbayes.inference.log_moments import fit_moments
from jaxbayes.inference.objective import Objective
from jaxbayes.inference.result import Fit, LikelihoodFit, conclude
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics.checks import enforce, non_negative
from jaxbayes.numerics.newton import Minimum, Optimizer
from jaxbayes.numerics.precision import ArrayLike, as_array, public
from jaxbayes.numerics.pytree import is_traced
from jaxbayes.numerics.rows import align, flatten
from jaxbayes.numerics.status import warn_if_unreliable

Prior = type[Distribution] | Distribution | Callable[[Any], Distribution]

MAX_CATEGORIES = 2000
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
    if names and not isinstance(prior, Distribution):
        raise ValueError("fixed needs a prior that is an instance, to take the values from")
    is_function = not isinstance(prior, type | Distribution)
    if is_function and not callable(prior):
        raise TypeError(f"prior must be a distribution, its class or a function, but got {prior!r}")
    if is_function != (params is not None):
        raise ValueError("params must be given if, and only if, the prior is a function")

    if is_function:
        # A function can close over tracers, and they decide the precision like any other.
        example = prior(params)  # type: ignore[operator,call-arg]
        given = example if is_traced(example) else None
        run = functools.partial(_fit_function, recipe=parametric.FromFunction(prior))  # type: ignore[arg-type]
    else:
        given = prior if isinstance(prior, Distribution) else None
        run = functools.partial(_fit_named, kind=type(given) if given else prior, fixed=names)  # type: ignore[arg-type]
    result = public(functools.partial(run, method=method, optimizer=optimizer))(
        data, weights, given, (params,)
    )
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


def _fit_function(
    data: Likelihood,
    weights: jax.Array | None,
    given: Distribution | None,
    params: tuple[Any],
    *,
    recipe: parametric.FromFunction,
    method: str,
    optimizer: Optimizer,
) -> Fit:
    if method != "ml":
        raise ValueError(f"a prior that is a function can be fitted by ml only, not by {method}")
    return _result(
        data, weights, method, *parametric.maximise(data, weights, params[0], None, recipe, optimizer)
    )


def _fit_named(
    data: Likelihood,
    weights: jax.Array | None,
    given: Distribution | None,
    params: tuple[None],
    *,
    kind: type[Distribution],
    fixed: tuple[str, ...],
    method: str,
    optimizer: Optimizer,
) -> Fit:
    if isinstance(data, likelihoods.MultivariateNormal) and kind is MultivariateNormal:
        if method != "ml" or fixed:
            raise ValueError("a MultivariateNormal is fitted by ml with nothing fixed; or pass a function")
        return multivariate.fit_covariance(data, weights, optimizer)
    if not isinstance(data, ExponentialLikelihood) or not (
        kind in (Conjugate, data.form) or (given and data.conjugate(given))
    ):
        raise ValueError(f"{kind.__name__} cannot be fitted to {type(data).__name__} data")
    if np.prod(data.event_shape) > MAX_CATEGORIES:
        raise ValueError(f"fit takes at most {MAX_CATEGORIES} categories, but got {data.event_shape[0]}")
    if method == "moments":
        if not isinstance(data, likelihoods.Variance) or kind is not InverseGamma or fixed:
            raise ValueError("moments fits an InverseGamma to Variance data, with nothing fixed")
        return fit_moments(*align((data, weights), len(data.batch_shape)))

    held = Held() if given is None else _held(data, posterior(data, given).prior, fixed)
    if method == "reml" and not (isinstance(data, likelihoods.Normal) and held and held.centre is None):
        raise ValueError("reml needs Normal data, and a prior whose mean is not fixed")
    if held is None:
        assert given is not None
        values = given.parameters()
        start = {name: jnp.zeros_like(value) for name, value in values.items() if name not in fixed}
        found = parametric.maximise(data, weights, start, values, parametric.FromInstance(kind), optimizer)
        return _result(data, weights, method, *found)

    options = Options(restricted=method == "reml", as_conjugate=kind is Conjugate)
    rows = flatten((data, weights), data.batch_shape)
    return _result(data, weights, method, *shortcuts.maximise(*rows, held, options, optimizer))


def _held(data: ExponentialLikelihood, prior: Distribution, fixed: tuple[str, ...]) -> Held | None:
    """The centre and dispersion to hold, or None if the names are of other parameters."""
    centre_names, dispersion_names = prior.centre_names, prior.dispersion_names
    known = {*centre_names, *dispersion_names, *prior.parameter_ranges}
    if unknown := sorted(set(fixed) - known):
        raise ValueError(
            f"{type(prior).__name__} cannot hold {unknown[0]!r}; choose from {', '.join(sorted(known))}"
        )
    if not set(fixed) <= {*centre_names, *dispersion_names}:
        if not set(fixed) <= set(prior.parameter_ranges):
            raise ValueError(f"{' and '.join(fixed)} cannot be held together")
        return None
    centre, dispersion = prior.hyper  # type: ignore[attr-defined]
    if isinstance(prior, Conjugate):
        centre = prior.mean
    held = Held()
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


def _result(
    data: Likelihood, weights: jax.Array | None, method: str, objective: Objective, found: Minimum
) -> Fit:
    prior, noise_scale, status, found = conclude(objective, found, is_traced((objective, found)))
    data, weights = align((data.with_noise_scale(noise_scale), weights), len(data.batch_shape))
    return LikelihoodFit(prior, data, weights, found.gradient_norm, status, method, objective, noise_scale, found)
