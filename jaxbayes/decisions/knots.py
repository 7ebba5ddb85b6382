"""A cheap stand-in for any distribution: its quantiles at evenly spaced normal scores, joined by lines.

The knots lie on the last axis, and the outer lines go on for ever. For a normal this is exact.
"""

import functools
import math

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.layout import per_event
from jaxbayes.distributions import Distribution
from jaxbayes.distributions.base import quantiles_at
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.tails import ndtr, ndtri

REACH = 4.0
"""The score of the last knot."""
DRAWS = 2**14


def scores(count: int) -> np.ndarray:
    """The normal scores of this many knots."""
    return np.linspace(-REACH, REACH, count)


def knots_of(distribution: Distribution, count: int) -> jax.Array:
    """This many knots for each row and component."""
    return xp.moveaxis(quantiles_at(distribution, np.asarray(ndtr(xp.asarray(scores(count))))), 0, -1)


def value_at(knots: jax.Array, score: jax.Array) -> jax.Array:
    """The quantile at each score on the last axis."""
    steps = knots.shape[-1] - 1
    place = (score + REACH) * (steps / (2 * REACH))
    index = xp.clip(place, 0, steps - 1).astype(np.int32)
    low, high = _segment(knots, index)
    return low + (place - index.astype(place.dtype)) * (high - low)


def score_of(knots: jax.Array, value: jax.Array) -> jax.Array:
    """The normal score of P(θ ≤ value), for one value a row. It is infinite beyond a point mass."""
    steps = knots.shape[-1] - 1
    index = xp.sum(knots[..., 1:-1] <= per_event(value, 1), axis=-1, keepdims=True)
    low, high = (x[..., 0] for x in _segment(knots, index))
    part = xp.where(high > low, ratio(value - low, high - low, 0), xp.where(value < low, -np.inf, np.inf))
    return xp.where(xp.isnan(value + low), np.nan, (index[..., 0] + part) * (2 * REACH / steps) - REACH)


def normal_draws(count: int) -> np.ndarray:
    """(count, DRAWS) of a seeded Latin hypercube. A row does not depend on how many follow it."""
    return np.stack([_shuffled(seed) for seed in range(count)])


def _segment(knots: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    starts = xp.arange(math.prod(rows := knots.shape[:-1])).reshape(*rows, 1) * knots.shape[-1]
    flat, index = knots.ravel(), starts + index
    return xp.take(flat, index), xp.take(flat, index + 1)


@functools.cache
def _shuffled(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(strata())


@functools.cache
def strata() -> np.ndarray:
    """The scores that each row of the draws holds, in order. Float32 keeps them small in a program."""
    return np.asarray(ndtri(xp.asarray((np.arange(DRAWS) + 0.5) / DRAWS)), np.float32)
