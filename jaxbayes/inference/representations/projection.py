"""Data that see a normal vector θ only through H θ: the prior of that image, and the way back (X3)."""

import jax

from jaxbayes.distributions import MultivariateNormal
from jaxbayes.numerics.covariance import identity_like, nonsingular, symmetric
from jaxbayes.numerics.linear import matmul, matvec, solve_positive


def project(prior: MultivariateNormal, design: jax.Array) -> MultivariateNormal:
    """The distribution of H θ."""
    return prior.replace(loc=matvec(design, prior.loc), covariance=_sandwich(design, prior.covariance))


def carry_back(
    prior: MultivariateNormal, design: jax.Array, mean: jax.Array, covariance: jax.Array
) -> MultivariateNormal:
    """The posterior moments of θ, from those of H θ.

    This is X3 as a sum of two covariances, so that rounding cannot make it indefinite.
    """
    image = project(prior, design)
    gain = solve_positive(nonsingular(image.covariance), matmul(design, prior.covariance))[0].mT
    unseen = identity_like(prior.covariance) - matmul(gain, design)
    return prior.replace(
        loc=prior.loc + matvec(gain, mean - image.loc),
        covariance=_sandwich(unseen, prior.covariance) + _sandwich(gain, covariance),
    )


def _sandwich(bread: jax.Array, filling: jax.Array) -> jax.Array:
    """Not unrolled, since a state can be long."""
    return symmetric(matmul(matmul(bread, filling), bread.mT))
