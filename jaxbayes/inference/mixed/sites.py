"""Normal stand-ins for rows that are not normal, and the rules that bring them up to date.

A row's site is the log likelihood score · (η - centre) - weight · (η - centre)² / 2. With the sites in place
of the rows, the model is a normal one with known errors, and has the same gradient as the one approximated.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.kernels import kernel, light_blocks
from jaxbayes.core.precision import epsilon
from jaxbayes.core.programs import FEW_ROWS
from jaxbayes.inference.mixed.responses import Outcomes, Response
from jaxbayes.numerics.elementary import log_sum_exp
from jaxbayes.numerics.roots import with_slope
from jaxbayes.numerics.sparse import segment_sum

_SMALL, _LARGE, _BLOCK = 2**10, 2**13, 2**16  # rows in a kernel, and in a table of all nodes


class Sites(NamedTuple):
    """A site for each row."""

    centre: jax.Array
    score: jax.Array
    weight: jax.Array

    def slope(self, eta: jax.Array) -> jax.Array:
        """The derivative of the site's log likelihood."""
        return self.score - self.weight * (eta - self.centre)

    def floored(self) -> Sites:
        """A site that is flat, or bends upwards, keeps its slope and gets a least weight."""
        tiny = epsilon(self.score)
        return self._replace(weight=xp.maximum(self.weight, tiny**0.5 * abs(self.score) + tiny**2))

    def as_normal(self, is_used: Any) -> tuple[jax.Array, jax.Array]:
        """The sites as normal responses and weights."""
        return self.centre + self.score / self.weight, self.weight * is_used


class Update(NamedTuple):
    """What a rule finds for each row."""

    sites: Sites
    log_likelihood: jax.Array
    """The row's share of the log marginal likelihood, less the constant."""
    scores: tuple[jax.Array, ...]
    """The derivative of that in each of the response's coordinates."""
    skewness: Any
    """The skewness of η with the likelihood in the site's place. It is None for Laplace's method."""


def _by_rows[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    return kernel(function, ("response",), light_blocks)


def _by_nodes[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    return kernel(function, ("response", "count"), lambda rows, _: _LARGE if rows > FEW_ROWS else _SMALL)


def _with_scores(function: Callable[[jax.Array], Any], coordinates: jax.Array) -> tuple[Any, tuple[Any, ...]]:
    axes = jnp.eye(len(coordinates), dtype=coordinates.dtype)
    return function(coordinates), tuple(jax.jvp(function, (coordinates,), (axis,))[1] for axis in axes)


def _log_likelihood(response: Response, rows: Outcomes, coordinates: jax.Array) -> Callable[[jax.Array], Any]:
    return lambda eta: rows.is_used * (response.log_kernel(rows, eta, coordinates) + rows.tilt * eta)


@_by_rows
def constants(
    rows: Outcomes, *, response: Response, coordinates: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """The part of each log likelihood that is free of η, and its scores."""
    return _with_scores(lambda x: rows.is_used * response.log_constant(rows, x), coordinates)


@_by_rows
def laplace(
    rows: Outcomes, mode: Any, shift: Any, variance: Any, *, response: Response, coordinates: Any
) -> tuple[Update, jax.Array]:
    """The Taylor series at the mode, and the third derivative. `shift` is the mean less the mode.

    The scores are Laplace's, whose determinant moves with the coordinates and with the mode.
    """

    def series(x: jax.Array) -> tuple[jax.Array, ...]:
        (value, slope), (_, bend) = with_slope(with_slope(_log_likelihood(response, rows, x)))(mode)
        return value, slope, bend

    (value, slope, bend), changes = _with_scores(series, coordinates)
    third = with_slope(with_slope(with_slope(_log_likelihood(response, rows, coordinates))))(mode)[1][1][1]
    scores = tuple(a + shift * b + variance * c / 2 for a, b, c in changes)
    return Update(Sites(mode, slope, -bend), value, scores, None), third


@functools.cache
def normal_rule(count: int, dtype: Any = np.float64) -> tuple[np.ndarray, np.ndarray]:
    """Equally spaced nodes with the logs of their weights, for a standard normal. The variance is exact."""
    nodes = np.linspace(-1, 1, count) * min(1.5 * count**0.5, 9)
    logs = -(nodes**2) / 2 - np.log(np.exp(-(nodes**2) / 2).sum())
    return (nodes / np.sqrt(np.exp(logs) @ nodes**2)).astype(dtype), logs.astype(dtype)


class _AtNodes(NamedTuple):
    """Each row's values at the quadrature nodes, which lie on the first axis."""

    excess: jax.Array
    """The log likelihood, less the site's rise from the mean."""
    slope: jax.Array
    scores: tuple[jax.Array, ...]


def _at_nodes(
    rows: Outcomes, sites: Sites, mean: Any, sd: Any, response: Response, coordinates: Any, count: int
) -> _AtNodes:
    steps = normal_rule(count, mean.dtype)[0][:, None] * sd
    (value, slope), changes = _with_scores(
        lambda x: with_slope(_log_likelihood(response, rows, x))(mean + steps), coordinates
    )
    rise = rows.is_used * steps * (sites.slope(mean) - sites.weight * steps / 2)
    return _AtNodes(value - rise, slope, tuple(x for x, _ in changes))


def _matched(found: _AtNodes, shares: Any, mean: Any, sd: Any, log_likelihood: Any) -> Update:
    """The sites that give η the mean and the variance that it has under these shares of the nodes.

    Masreliez's update takes them from the derivatives of log Z(m) = log ∫ p(y | η) N(η; m, v) dη. By Stein's
    lemma its site is the regression of the likelihood's slope on η, in which nothing cancels.
    """
    nodes = normal_rule(len(shares), mean.dtype)[0][:, None]
    # If all the share is on one node, its neighbours still give a slope.
    padded = xp.pad(shares, ((1, 1), (0, 0)), "edge")
    shares = shares + epsilon(mean) ** 0.6 * (padded[2:] - 2 * shares + padded[:-2])
    middle, score = (shares * nodes).sum(axis=0), (shares * found.slope).sum(axis=0)
    moments = shares * (nodes - middle)
    spread = (squares := moments * (nodes - middle)).sum(axis=0)
    skewness = xp.sign(sd) * (squares * (nodes - middle)).sum(axis=0) / (spread * xp.sqrt(spread))
    weight = -(moments * found.slope).sum(axis=0) / (spread * sd)
    scores = tuple((shares * x).sum(axis=0) for x in found.scores)
    return Update(Sites(mean + sd * middle, score, weight), log_likelihood, scores, skewness)


@_by_nodes
def propagate(
    rows: Outcomes, sites: Sites, mean: Any, sd: Any, *, response: Response, coordinates: Any, count: int
) -> Update:
    """Expectation propagation: each row in turn takes the place of its own site."""
    found = _at_nodes(rows, sites, mean, sd, response, coordinates, count)
    logs = found.excess + normal_rule(count, mean.dtype)[1][:, None]
    peak = jax.lax.stop_gradient(logs.max(axis=0))
    total = (shares := jnp.exp(logs - peak)).sum(axis=0)
    return _matched(found, shares / total, mean, sd, peak + jnp.log(total))


@_by_nodes
def _tabulated(*arguments: Any, response: Response, coordinates: Any, count: int) -> _AtNodes:
    return jax.tree.map(jnp.transpose, _at_nodes(*arguments, response, coordinates, count))  # type: ignore[call-arg]


def integrate_levels(
    rows: Outcomes, sites: Sites, mean: Any, sd: Any, codes: np.ndarray, levels: int, **model: Any
) -> Update:
    """Exact quadrature for one scalar factor: all of a level's rows take the place of their sites together.

    `sd` has the sign of the row's slope. The log likelihood is by level.
    """
    step = len(codes) if xp.any_jax([mean]) else _BLOCK
    starts = range(0, len(codes), step)

    @functools.lru_cache(1)
    def block(start: int) -> tuple[Any, ...]:
        own = jax.tree.map(lambda x: x[start : start + step] if x.ndim else x, (rows, sites, mean, sd, codes))
        return _tabulated(*own[:4], **model), *own[2:]

    logs: Any = normal_rule(model["count"], mean.dtype)[1]
    for start in reversed(starts):
        logs = logs + segment_sum(block(start)[0].excess, block(start)[3], levels)
    totals = log_sum_exp(logs, 1)
    shares = xp.exp(logs - totals[:, None])
    parts = [
        _matched(jax.tree.map(lambda x: x.T, found), shares[own].T, mean, sd, None)
        for found, mean, sd, own in map(block, starts)
    ]
    return jax.tree.map(lambda *x: xp.concatenate(x), *parts)._replace(log_likelihood=totals)
