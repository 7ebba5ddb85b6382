"""Adaptive shrinkage: its components, and the weights that give its estimates and its error rates."""

import math
from typing import Any

import jax
import numpy as np

from jaxbayes import distributions
from jaxbayes.core import xp
from jaxbayes.core.loops import fori_loop
from jaxbayes.core.records import on_host
from jaxbayes.core.rows import Rows
from jaxbayes.distributions import AdaptiveShrinkage, Distribution, Mixture
from jaxbayes.inference.engines.choose import posterior
from jaxbayes.inference.learned.deconvolution import learned_covariances
from jaxbayes.inference.learned.dirichlet import scale_concentrations
from jaxbayes.inference.learned.estimates import RoughEstimates
from jaxbayes.inference.learned.shape_check import lacks_fit, lacks_patterns
from jaxbayes.inference.learned.table import LikelihoodTable
from jaxbayes.inference.learned.weights import MixtureSolution, best_weights, with_best_mode
from jaxbayes.numerics.linear import diagonal

_MAX_SCALES = 64
_STRONG = 0.05


def fit_adaptive(
    rows: Rows, estimates: RoughEstimates, layout: AdaptiveShrinkage, *, is_bayes: bool
) -> tuple[MixtureSolution, Mixture | None, Any]:
    """The fit, the prior for its error rates if that is another, and whether they must be bounded.

    Intervals need weight on small effects, and error rates need it on the null. The data cannot tell
    these apart, so `bayes` keeps the penalised maximum for its error rates.
    """
    mode, finest, top = estimates.mode_and_scales(layout)
    if layout.principal_components:
        learned = learned_covariances(
            rows, estimates, mode, _strong(estimates, layout), layout.principal_components
        )
        given = () if layout.covariances is None else (layout.covariances,)
        layout = layout.replace(covariances=xp.concatenate([*given, learned]))
    start, favoured = scale_mixture(layout, mode, finest, top, rows.columns.event_shape)
    penalty = _penalty(layout, start)
    if layout.fit_mode:
        start = with_best_mode(rows, estimates, start, penalty)
    mode = xp.ravel(start.components.loc)[0]
    table, distances = LikelihoodTable.of(rows, start), estimates.distances(mode)
    found, stored = best_weights(table, distances, penalty)
    maximum = MixtureSolution.of(start, found)
    if not is_bayes:
        return maximum, None, layout.fit_mode or lacks_fit(stored, estimates, maximum.prior, efficient=False)
    concentrations = scale_concentrations(start, estimates.typical_distance(mode), favoured)
    found = best_weights(table.or_stored(stored), distances, concentrations)[0]
    solution = MixtureSolution.of(start, found._replace(converged=found.converged & maximum.converged))
    bounded = layout.fit_mode or lacks_fit(stored, estimates, solution.prior, efficient=True)
    if start.event_shape:
        bounded = bounded | lacks_patterns(rows, maximum.prior)
    return solution, maximum.prior, bounded


def _strong(estimates: RoughEstimates, layout: AdaptiveShrinkage) -> jax.Array:
    """The rows with an lfsr below 5% in some outcome, when each outcome is fitted alone."""
    estimates, layout = xp.stop_gradient((estimates, layout))
    scalar = layout.replace(covariances=None)

    def add_outcome(index: int, strong: jax.Array) -> jax.Array:
        rows, own = estimates.of_outcome(index)
        mode, finest, top = own.mode_and_scales(scalar)
        start = scale_mixture(scalar, mode, finest, top, ())[0]
        found = best_weights(LikelihoodTable.of(rows, start), own.distances(mode), _penalty(layout, start))[0]
        normals = start.components.replace(loc=start.components.loc - mode)
        prior = start.replace(weights=found.weights, components=normals)
        lfsr = posterior(rows.columns.replace(estimate=rows.columns.estimate - mode), prior).lfsr
        return strong | ((lfsr < _STRONG) & (own.counts != 0))

    return fori_loop(estimates.centre.shape[1], add_outcome, estimates.counts < 0)


def _penalty(layout: AdaptiveShrinkage, start: Mixture) -> jax.Array:
    return xp.where(np.arange(start.size) == 0, layout.null_penalty, 0)


def scale_mixture(
    layout: AdaptiveShrinkage, mode: jax.Array, finest: jax.Array, top: jax.Array, outcomes: tuple[int, ...]
) -> tuple[Mixture, np.ndarray]:
    """The components, with a weight of 1 on those in use, and which of them `bayes` keeps from being empty.

    The point mass is first. Each favoured component costs time in every posterior, so they are only every
    other automatic scale, and for vectors only the independent effects.
    """
    scales, used = _scale_grid(finest, top) if layout.scales is None else (layout.scales, layout.scales > 0)
    favoured = (np.arange(len(scales))[::-1] % 2 == 0) | (layout.scales is not None)
    components: Distribution
    if layout.components == "half-uniform":
        offsets = xp.pad(xp.concatenate([-scales, scales]) / 2, (1, 0))
        components = distributions.Uniform.unchecked(loc=mode + offsets, scale=abs(offsets))
        used, favoured = xp.tile(used, 2), np.tile(favoured, 2)
    elif not outcomes:
        kind = distributions.Normal if layout.components == "normal" else distributions.Uniform
        scales = xp.pad(scales, (1, 0))
        components = kind.unchecked(loc=xp.broadcast_to(mode, scales.shape), scale=scales)
    else:
        patterns: list[Any] = [_canonical_covariances(*outcomes)] if layout.canonical else []
        if layout.covariances is not None:
            patterns.append(layout.covariances / diagonal(layout.covariances).max(axis=1)[:, None, None])
        shapes = xp.concatenate(patterns, dtype=mode.dtype)
        covariances = (scales[:, None, None, None] ** 2 * shapes[None]).reshape(-1, *outcomes * 2)
        covariances, used = xp.pad(covariances, [(1, 0), (0, 0), (0, 0)]), xp.repeat(used, len(shapes))
        favoured = np.outer(favoured, (np.arange(len(shapes)) == 0) | (not layout.canonical)).ravel()
        components = distributions.MultivariateNormal.unchecked(
            loc=xp.broadcast_to(mode, covariances.shape[:2]), covariance=covariances
        )
    weights = xp.append(True, used).astype(mode.dtype)
    return Mixture.unchecked(weights=weights, components=components), np.append(False, favoured)


def _scale_grid(finest: jax.Array, top: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Scales that rise by factors of √2, or more if the range is vast, and which of them are needed."""
    count = xp.fmin(xp.ceil(2 * xp.log2(top / finest) - 1e-4) + 1, _MAX_SCALES)
    step = xp.maximum(math.log(2) / 2, xp.log(top / finest) / (_MAX_SCALES - 1))
    below = np.arange(int(count) if on_host(count) else _MAX_SCALES, dtype=top.dtype)[::-1]
    return top * xp.exp(-step * below), count > below


def _canonical_covariances(size: int) -> np.ndarray:
    """Independent effects, an effect on each outcome alone, equal effects, and correlated effects."""
    identity = np.eye(size)
    shared = [correlation + (1 - correlation) * identity for correlation in (1, 0.25, 0.5, 0.75)]
    return np.stack([identity, *map(np.diag, identity), *shared])
