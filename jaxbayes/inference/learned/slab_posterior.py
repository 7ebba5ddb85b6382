"""A point mass and a slab, averaged over the posterior of the slab's weight and scale.

The weight has a beta prior, and is integrated out by Laplace's method in its logit. The scale has the uniform
shrinkage prior. Its posterior is found on a grid, and becomes three slabs that keep four moments of its log.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.polynomial import chebyshev

from jaxbayes.core import xp
from jaxbayes.core.blocks import map_blocks
from jaxbayes.core.rows import Rows
from jaxbayes.distributions import Mixture, PointMass
from jaxbayes.distributions.layouts import SpikeAndSlab
from jaxbayes.inference.learned.dirichlet import uniform_shrinkage
from jaxbayes.inference.learned.estimates import RoughEstimates
from jaxbayes.inference.learned.slab import fit_slab
from jaxbayes.inference.learned.table import LikelihoodTable
from jaxbayes.inference.learned.weights import MixtureSolution, best_weights
from jaxbayes.numerics.linear import matmul

_CONCENTRATIONS = np.array([0.5, 2.5])  # of the point mass and the slab
_NODES = 9
_NEGLIGIBLE = 8.0  # in the log posterior
_CHEBYSHEV, _FINE = chebyshev.chebpts2(_NODES), np.linspace(-1, 1, 1025)
_TO_FINE = chebyshev.chebvander(_FINE, _NODES - 1) @ np.linalg.inv(
    chebyshev.chebvander(_CHEBYSHEV, _NODES - 1)
)


class _AtScale(NamedTuple):
    log_posterior: jax.Array
    log_weight: jax.Array
    """Of the slab."""
    gradient_norm: jax.Array
    converged: jax.Array


def average_slab(rows: Rows, estimates: RoughEstimates, layout: SpikeAndSlab) -> MixtureSolution:
    """Scan the scales, and then interpolate the log posterior where it is not negligible."""
    mode, finest, top = estimates.mode_and_scales(layout)
    fitted = fit_slab(rows, estimates, layout) if layout.fit_mode else None
    mode = mode if fitted is None else fitted.prior.components[0].loc
    unit, distances = estimates.median_error(), estimates.distances(mode)

    def prior(weights: Any, *log_scales: jax.Array) -> Mixture:
        slabs = (layout.slab.unchecked(loc=mode, scale=unit * xp.exp(x)) for x in log_scales)
        return Mixture.unchecked(weights=weights, components=(PointMass.unchecked(loc=mode), *slabs))

    def at_scales(log_scales: jax.Array) -> _AtScale:
        def one(log_scale: jax.Array) -> _AtScale:
            table = LikelihoodTable.of(rows, prior(np.ones(2, rows.dtype), log_scale[0]))
            return jax.tree.map(lambda x: xp.asarray(x)[None], _at_scale(table, distances, log_scale[0]))

        return map_blocks(one, log_scales.astype(rows.dtype), _NODES, 1)

    low, high = xp.log(xp.minimum(finest / unit, 0.1)), xp.log(xp.maximum(2 * top / unit, 4))
    scanned = low + (high - low) * np.linspace(0, 1, _NODES, dtype=rows.dtype)
    logs = xp.stop_gradient(at_scales(xp.stop_gradient(scanned)).log_posterior)
    matters = logs > logs.max() - _NEGLIGIBLE
    low = scanned[xp.maximum(matters.argmax() - 1, 0)]
    high = scanned[xp.minimum(_NODES - matters[::-1].argmax(), _NODES - 1)]
    middle, reach = (high + low) / 2, (high - low) / 2
    found = at_scales(middle + reach * _CHEBYSHEV.astype(rows.dtype))

    to_fine, places = _TO_FINE.astype(rows.dtype), middle + reach * _FINE.astype(rows.dtype)
    logs = matmul(to_fine, found.log_posterior - found.log_posterior.max())
    density = xp.exp(logs - logs.max())
    masses = density / density.sum() * xp.exp(xp.minimum(matmul(to_fine, found.log_weight), 0))
    share = xp.minimum(masses.sum(), 1)
    log_scales, weights = _three_points(places, masses / masses.sum())
    return MixtureSolution(
        prior(xp.append(1 - share, share * weights), *log_scales),
        xp.full_like(share, np.nan),
        found.gradient_norm.max(),
        found.converged.all() & (fitted is None or fitted.converged),
        xp.isfinite(found.log_posterior).all(),
    )


def _three_points(places: jax.Array, masses: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean and two other points, with weights, that have the first four moments of a histogram."""
    mean, within = (masses * places).sum(), (places[1] - places[0]) ** 2 / 12
    second, third, fourth = ((masses * (places - mean) ** power).sum() for power in (2, 3, 4))
    variance, fourth = second + within, fourth + 6 * second * within + 1.8 * within**2
    middle = third / variance / 2
    reach = xp.sqrt(fourth / variance - 3 * middle**2)
    low, high = middle - reach, middle + reach
    below, above = variance / (-2 * reach * low), variance / (2 * reach * high)
    return mean + xp.stack([low, 0 * low, high]), xp.stack([below, xp.maximum(1 - below - above, 0), above])


def _at_scale(table: LikelihoodTable, distances: jax.Array, log_scale: jax.Array) -> _AtScale:
    prior, direction = np.array([_CONCENTRATIONS, [-1, 1]], table.rows.dtype)
    found, stored = best_weights(table, distances, prior)
    weights, table = found.weights, table.or_stored(stored)
    # At the logit's mode, Laplace's method is the same as in w, with the curvature of the logit's density.
    curvature = table.curvature(weights, direction) + (prior / weights**2).sum()
    log_prior = xp.log(uniform_shrinkage(xp.exp(2 * log_scale))) + ((prior - 1) * xp.log(weights)).sum()
    log_posterior = log_prior + table.log_likelihood(weights) - xp.log(curvature) / 2
    return _AtScale(log_posterior, xp.log(weights[1]), xp.sqrt((found.slope**2).sum()), found.converged)
