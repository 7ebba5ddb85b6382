"""`posterior` and `log_marginal`, which choose the engine that suits a likelihood and a prior."""

import functools

import jax
import numpy as np

from jaxbayes.distributions import Distribution
from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.inference.conjugate import ConjugatePosterior, NormalVectorPosterior
from jaxbayes.inference.posterior import Posterior
from jaxbayes.inference.updated import UpdatedPosterior
from jaxbayes.likelihoods import Likelihood
from jaxbayes.likelihoods.updating import SelfUpdating
from jaxbayes.numerics.precision import public
from jaxbayes.numerics.rows import align
from jaxbayes.numerics.status import warn_if_unreliable


def posterior(data: Likelihood, prior: Distribution) -> Posterior:
    """The posterior of each row's parameter under a known prior. Rows are independent.

    Example:
        >>> from jaxbayes import distributions, likelihoods
        >>> posterior(likelihoods.Binomial([0, 7], [8, 8]), distributions.Beta(1, 1)).mean
        array([0.1, 0.8])
    """
    return posterior_after_fit(data, prior, np.int32(0))


def log_marginal(data: Likelihood, prior: Distribution) -> jax.Array:
    """The log density of each row's data, with its parameter integrated out over the prior."""
    return posterior(data, prior).log_marginal


def posterior_after_fit(data: Likelihood, prior: Distribution, status: jax.Array | np.int32) -> Posterior:
    """`posterior`, for a prior that a fit gave. A batch of fits has its axes in front."""
    require_likelihood(data)
    if not isinstance(prior, Distribution):
        hint = "; to estimate its parameters, use fit" if isinstance(prior, type) else ""
        raise TypeError(f"prior must be a distribution, such as Beta(1, 1), but got {prior!r}{hint}")
    if isinstance(prior, Posterior):
        prior = prior.distribution
    result = public(functools.partial(_assemble, fit_ndim=np.ndim(status)))(data, prior)
    padding = (1,) * (len(result.batch_shape) - np.ndim(status))
    result = result.replace(fit_status=status.reshape(np.shape(status) + padding))
    if result.approximate:
        warn_if_unreliable(result.status)
    return result


def require_likelihood(data: Likelihood) -> None:
    """Raise unless the data come with their sampling model."""
    if not isinstance(data, Likelihood):
        raise TypeError(f"data must come from jaxbayes.likelihoods, but got {type(data).__name__}")


def _assemble(data: Likelihood, prior: Distribution, fit_ndim: int) -> Posterior:
    conjugate = data.conjugate(prior)
    if conjugate is None:
        raise ValueError(f"{type(prior).__name__} is not the conjugate prior of {type(data).__name__} data")
    if conjugate.event_shape != data.event_shape:
        raise ValueError(
            f"a row of data has shape {data.event_shape}, but the prior's has {conjugate.event_shape}"
        )
    shapes = data.batch_shape, conjugate.batch_shape
    ndim = max(map(len, shapes))
    vector = UpdatedPosterior if isinstance(data, SelfUpdating) else NormalVectorPosterior
    kind = ConjugatePosterior if isinstance(data, ExponentialLikelihood) else vector
    result = kind.unchecked(data=align(data, ndim), prior=align(conjugate, ndim, fit_ndim), fit_status=None)
    try:
        _ = result.batch_shape
    except ValueError:
        raise ValueError(
            f"data of shape {shapes[0]} do not broadcast with priors of shape {shapes[1]}"
        ) from None
    return result
