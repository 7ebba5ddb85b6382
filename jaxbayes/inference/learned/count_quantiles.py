"""Quantiles of many rows of counts under one mixture of conjugate priors, with no incomplete gamma or beta.

On the log or logit u, a row's posterior density is g(u) exp(total u - weight A(u)). All rows share the
prior g, so on shared panels it costs one exponential a node. It is integrated as a Chebyshev series.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.polynomial import chebyshev

from jaxbayes.distributions import Mixture
from jaxbayes.likelihoods import Binomial, Poisson
from jaxbayes.numerics.roots import locate_root

_TOLERANCE = 1e-8  # as a share of the lesser tail
_REACH, _MAX_PANELS, _SAMPLE, _BLOCK = 600.0, 256, 256, 2**17
_NODES = chebyshev.chebpts2(20)  # which include the ends, so a narrow component is seen at its centre
_TO_SERIES = np.linalg.inv(chebyshev.chebvander(_NODES, len(_NODES) - 1))
_TO_INTEGRAL = chebyshev.chebint(_TO_SERIES, lbnd=-1)
_TO_CUMULATIVE = chebyshev.chebvander(_NODES, len(_NODES)) @ _TO_INTEGRAL
_MASS_AND_LAST = np.stack([_TO_INTEGRAL.sum(axis=0), *_TO_SERIES[-2:]], axis=1)


class _Panels(NamedTuple):
    edges: np.ndarray
    terms: np.ndarray
    """u, -A(u) and log g(u), at each node."""

    def integrate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For rows of total, weight and 1: the densities, and each panel's mass and its relative error."""
        logs = rows @ self.terms
        logs -= logs.max(axis=1, keepdims=True)
        densities = np.exp(np.maximum(logs, -200, out=logs), out=logs).reshape(len(rows), -1, len(_NODES))
        sums = (densities.reshape(-1, len(_NODES)) @ _MASS_AND_LAST).T.reshape(3, len(rows), -1)
        masses, errors = np.array([sums[0], abs(sums[1]) + abs(sums[2])]) * np.diff(self.edges) / 2
        errors[:, [0, -1]] += _REACH * densities[:, [0, -1], [0, -1]]  # for what lies beyond the ends
        return densities, masses, errors / masses.sum(axis=1, keepdims=True)


def count_quantiles(data: Binomial | Poisson, prior: Mixture, probabilities: np.ndarray) -> np.ndarray:
    """For flat host rows, an array of (probabilities, rows). It is NaN where the tolerance is missed."""
    usable = np.flatnonzero(np.broadcast_to(data.usable, data.batch_shape))
    rows = np.stack(np.broadcast_arrays(*data.statistics(), np.ones(data.batch_shape)), axis=1)
    results = np.full((len(probabilities), len(rows)), np.nan)
    tolerance = _TOLERANCE * min(probabilities.min(), 1 - probabilities.max())
    if not usable.size:
        return results
    sample = rows[np.random.default_rng(0).choice(usable, _SAMPLE)]
    panels = _refined(prior, data.family.log_normalizer, sample, tolerance / 32)
    for block in np.array_split(usable, min(len(usable), 1 + len(usable) * panels.terms.shape[1] // _BLOCK)):
        densities, masses, errors = panels.integrate(rows[block])
        found = _invert(panels.edges, densities, masses, probabilities)
        results[:, block] = np.where(errors.sum(axis=1) < tolerance, data.support.from_line(found), np.nan)
    return results


def _refined(
    prior: Mixture, normaliser: Callable[[Any], Any], sample: np.ndarray, tolerance: float
) -> _Panels:
    """Panels between the components' centres, halved until a sample of rows meets the tolerance."""
    parts, support = prior.components, cast(Any, prior.support)
    centre, dispersion, weights = (
        np.ravel(x)[:, None] for x in np.broadcast_arrays(*parts.hyper, prior.weights)
    )
    peaks = support.to_line(centre)
    heights = (
        np.log(weights) + np.reshape(parts.log_prob(parts.centre), (-1, 1)) + support.log_stretch(centre)
    )

    def panels(edges: np.ndarray) -> _Panels:
        u = (edges[:-1, None] + np.diff(edges)[:, None] * (1 + _NODES) / 2).ravel()
        logs = heights + (centre * (u - peaks) - (normaliser(u) - normaliser(peaks))) / dispersion
        return _Panels(edges, np.stack([u, -normaliser(u), np.logaddexp.reduce(logs, axis=0)]))

    found = panels(np.unique(np.append(peaks, [-_REACH, _REACH]).clip(-_REACH, _REACH)))
    while len(found.edges) < _MAX_PANELS / 2:
        coarse = np.quantile(found.integrate(sample)[2], 0.995, axis=0) > tolerance
        coarse[[0, -1]] &= np.diff(found.edges)[[0, -1]] > 1
        middles = np.setdiff1d((found.edges[1:] + found.edges[:-1])[coarse] / 2, found.edges)
        if not middles.size:
            break
        found = panels(np.union1d(found.edges, middles))
    return found


def _invert(edges: np.ndarray, densities: np.ndarray, masses: np.ndarray, probabilities: np.ndarray) -> Any:
    """The u below which each row has these shares of its mass."""
    reached, each = np.cumsum(masses, axis=1), np.arange(len(masses))
    wanted = probabilities[:, None] * reached[:, -1]
    panel = np.minimum((reached < wanted[..., None]).sum(axis=-1), masses.shape[1] - 1)
    half, values = np.diff(edges)[panel] / 2, densities[each, panel]
    rest = (wanted - reached[each, panel] + masses[each, panel]) / half
    integral, series = values @ _TO_INTEGRAL.T, values @ _TO_SERIES.T

    def mismatch(x: Any) -> Any:
        basis = np.cos(np.arccos(x.clip(-1, 1))[..., None] * np.arange(len(_NODES) + 1))
        return np.vecdot(basis, integral) - rest + (x - x.clip(-1, 1)), np.vecdot(basis[..., :-1], series)

    start: Any = _NODES[(values @ _TO_CUMULATIVE.T < rest[..., None]).sum(axis=-1).clip(max=len(_NODES) - 1)]
    return edges[panel] + half * (1 + locate_root(mismatch, start, 0.25))
