"""Masreliez's update of a normal vector θ that data see only through H θ (X3)."""

from collections.abc import Callable
from typing import Any

import jax

from jaxbayes.core import xp
from jaxbayes.core.layout import per_event
from jaxbayes.core.precision import uncompiled
from jaxbayes.distributions import MultivariateNormal
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics.covariance import sandwich
from jaxbayes.numerics.gaussian import condition
from jaxbayes.numerics.linear import matvec


def masreliez_update[T](
    data: Likelihood, prior: MultivariateNormal, design: jax.Array, moments: Callable[[Likelihood, Any], T]
) -> tuple[MultivariateNormal, T]:
    """The posterior moments of θ, and the result of `moments`, which has the mean and variance of H θ.

    For scalar data the design is a vector. For vector data it is a matrix, as is that variance.
    """
    if data.event_shape:
        found: Any = moments(data, project(prior, design))
        return _carry_back(prior, design, found.mean, found.variance), found
    design = design[..., None, :]
    found = moments(data, _scalar_image(prior, design))
    return _carry_back(prior, design, per_event(found.mean, 1), per_event(found.variance, 2)), found


@uncompiled
def project(prior: MultivariateNormal, design: jax.Array) -> MultivariateNormal:
    """The distribution of H θ."""
    return prior.replace(loc=matvec(design, prior.loc), covariance=sandwich(design, prior.covariance))


@uncompiled
def _scalar_image(prior: MultivariateNormal, design: jax.Array) -> Any:
    return jax.tree.map(lambda x: x[..., 0], project(prior, design)._marginals())


@uncompiled
def _carry_back(
    prior: MultivariateNormal, design: jax.Array, mean: jax.Array, covariance: jax.Array
) -> MultivariateNormal:
    """X3 as a sum of two covariances, so that rounding cannot make it indefinite."""
    update = condition(prior.loc, prior.covariance, mean, xp.zeros_like(covariance), design=design)
    return prior.replace(loc=update.mean, covariance=update.error(prior.covariance, covariance))
