"""The log marginal of each row under each component of a mixture."""

import functools

import jax

from jaxbayes import likelihoods
from jaxbayes.core import xp
from jaxbayes.core.kernels import fill, kernel
from jaxbayes.core.layout import align, flatten
from jaxbayes.core.programs import FEW_ROWS
from jaxbayes.core.records import on_host
from jaxbayes.distributions import Distribution, MultivariateNormal, Normal, PointMass
from jaxbayes.distributions.mixture_block import MixtureBlock
from jaxbayes.inference.engines.choose import component_marginals
from jaxbayes.likelihoods import Likelihood
from jaxbayes.likelihoods.normal import log_normal_kernel
from jaxbayes.numerics.special import LOG_2PI

_TILE_COMPONENTS, _TILE_ROWS = 32, 1024


def log_likelihoods(data: Likelihood, counts: jax.Array, mixture: MixtureBlock) -> jax.Array:
    """Each component's log marginal, of shape (components, rows). It is 0 in rows that do not count."""
    return xp.where(counts[None] != 0, mixture.each(lambda part: log_marginal(data, part)), 0)


def log_marginal(data: Likelihood, component: Distribution) -> jax.Array:
    """For valid rows with noise, and components that broadcast with them. Normal pairs need no engine."""
    if type(data) is likelihoods.Normal and (type(component) is Normal or type(component) is PointMass):
        rows = align(data, len(component.batch_shape))
        variance = rows.se**2 + component.scale**2 if isinstance(component, Normal) else rows.se**2
        return log_normal_kernel(rows.estimate - component.loc, variance) - LOG_2PI / 2
    if type(data) is likelihoods.MultivariateNormal and type(component) is MultivariateNormal:
        return _vector_log_marginals(data, component)
    return component_marginals(data, MixtureBlock(xp.ones(1), (component,)))[0]


def _vector_log_marginals(data: likelihoods.MultivariateNormal, components: MultivariateNormal) -> jax.Array:
    """Many host cells are compiled in tiles. As a kernel's rows, each cell would copy two matrices."""
    count = components.batch_shape[0]
    if not on_host((data, components)) or count * len(data.estimate) <= FEW_ROWS:
        return data.log_marginal(components.loc, components.covariance)
    flat = flatten(components, (count, 1))

    def tiles(first: int) -> jax.Array:
        some = jax.tree.map(lambda x: fill(x[first:][:_TILE_COMPONENTS], _TILE_COMPONENTS)[:, None], flat)
        return _vector_tile(data, components=some).T

    return xp.concatenate([tiles(first) for first in range(0, count, _TILE_COMPONENTS)])[:count]


@functools.partial(kernel, blocks=lambda count, cells: _TILE_ROWS)
def _vector_tile(data: likelihoods.MultivariateNormal, *, components: MultivariateNormal) -> jax.Array:
    # Without the barrier, XLA's inner loop would be the short one over the components.
    return jax.lax.optimization_barrier(data.log_marginal(components.loc, components.covariance)).T
