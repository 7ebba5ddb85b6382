"""Data that see a normal vector θ only through H θ: the prior of that image, and the way back (X3)."""

import jax

from jaxbayes.core import xp
from jaxbayes.distributions import MultivariateNormal
from jaxbayes.numerics.covariance import sandwich
from jaxbayes.numerics.gaussian import condition
from jaxbayes.numerics.linear import matvec


def project(prior: MultivariateNormal, design: jax.Array) -> MultivariateNormal:
    """The distribution of H θ."""
    return prior.replace(loc=matvec(design, prior.loc), covariance=sandwich(design, prior.covariance))


def carry_back(
    prior: MultivariateNormal, design: jax.Array, mean: jax.Array, covariance: jax.Array
) -> MultivariateNormal:
    """The posterior moments of θ, from those of H θ.

    This is X3 as a sum of two covariances, so that rounding cannot make it indefinite.
    """
    update = condition(prior.loc, prior.covariance, mean, xp.zeros_like(covariance), design=design)
    return prior.replace(loc=update.mean, covariance=update.error(prior.covariance, covariance))
