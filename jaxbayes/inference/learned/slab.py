"""Fitting a point mass and a slab: a scan of the slab's scale, and then Newton's method."""

from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.blocks import map_blocks
from jaxbayes.core.layout import align
from jaxbayes.core.programs import to_host
from jaxbayes.core.records import Node, is_traced, static
from jaxbayes.core.rows import Rows
from jaxbayes.distributions import Mixture, PointMass
from jaxbayes.distributions.layouts import SpikeAndSlab
from jaxbayes.distributions.location_scale import LocationScale
from jaxbayes.distributions.mixture_block import MixtureBlock
from jaxbayes.inference.learned.estimates import RoughEstimates
from jaxbayes.inference.learned.marginals import log_likelihoods
from jaxbayes.inference.learned.table import LikelihoodTable
from jaxbayes.inference.learned.weights import MixtureSolution, best_weights
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics import newton

_SCANNED_SCALES = 12


class _Coordinates(Node):
    """A point is the slab's weight, log(scale / top) and, if the mode is fitted, its shift in `unit`s."""

    mode: jax.Array
    unit: jax.Array
    top: jax.Array
    slab: type[LocationScale] = static()

    def prior(self, point: jax.Array) -> Mixture:
        mode = self.mode + self.unit * point[2:].sum()
        parts = (
            PointMass.unchecked(loc=mode),
            self.slab.unchecked(loc=mode, scale=self.top * xp.exp(point[1])),
        )
        return Mixture.unchecked(weights=xp.stack([1 - point[0], point[0]]), components=parts)


def fit_slab(rows: Rows, estimates: RoughEstimates, layout: SpikeAndSlab) -> MixtureSolution:
    """Find the best weight at each of some scales, and start Newton's method from the best pair."""
    mode, *ends = estimates.mode_and_scales(layout)
    finest, top = xp.stop_gradient(ends)
    coordinates = _Coordinates(mode, 10 * finest, top, layout.slab)
    frozen_rows, frozen = xp.stop_gradient((rows, coordinates))
    size, distances = to_host(frozen_rows.counts.sum()), estimates.distances(mode)
    size, lowest, length = xp.where(size > 0, size, 1), xp.log(finest / top), 2 + layout.fit_mode

    def vector(*entries: Any) -> jax.Array:
        return xp.asarray(entries[:length], rows.dtype)

    def candidate(log_scale: jax.Array) -> tuple[jax.Array, jax.Array]:
        table = LikelihoodTable.of(frozen_rows, frozen.prior(vector(0.5, log_scale[0], 0)))
        found, table = best_weights(table, distances, vector(0, 0, 0)[:2], rough=True)
        return vector(found.weights[1], log_scale[0], 0)[None], table.log_likelihood(found.weights)[None]

    log_scales = (lowest + 1) * np.linspace(0, 1, _SCANNED_SCALES, dtype=rows.dtype)
    points, values = map_blocks(candidate, log_scales, _SCANNED_SCALES, 1)
    box = newton.Box(
        vector(0, lowest - 5, -np.inf), vector(1, 2, np.inf), vector(1, 1, 1 + top / finest / 100)
    )
    found = newton.minimise(
        lambda point: frozen_rows.sum(_expansion, frozen, point, compiled=True).scaled(-1 / size),
        points[values.argmax()],
        box,
    )[0]
    # A slab without weight has no scale of its own, so it keeps one that covers all the rows.
    empty = (found.point[0] == 0) & (np.arange(length) == 1)
    point = xp.where(empty, 0, found.point)
    if is_traced((rows, coordinates)):
        point = newton.implicit(
            lambda x: -rows.sum(_log_likelihood, coordinates, x) / size, point, found.free & ~empty
        )
    unknown, possible = xp.full_like(top, np.nan), xp.isfinite(found.value)
    return MixtureSolution(coordinates.prior(point), unknown, found.gradient_norm, found.converged, possible)


def _log_likelihood(
    data: Likelihood, counts: jax.Array, coordinates: _Coordinates, point: jax.Array
) -> jax.Array:
    prior = coordinates.prior(point)
    mixture = MixtureBlock(prior.weights[:, None], align(prior.components, 2))
    return (counts * mixture.reweighted(log_likelihoods(data, counts, mixture))[1]).sum()


def _expansion(
    data: Likelihood, counts: jax.Array, coordinates: _Coordinates, point: jax.Array
) -> newton.Expansion:
    return newton.expand(lambda x: _log_likelihood(data, counts, coordinates, x), point)
