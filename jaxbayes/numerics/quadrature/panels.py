"""Gauss-Legendre panels, and where the next one may end.

A panel ends at the next kink, and is never long compared with its distance from a landmark, so no
peak can hide between its nodes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.numerics.linear import matmul
from jaxbayes.numerics.quadrature.integrand import Integrand

POWER = 5  # nodes crowd towards a singular end as this power of their place

_NODES = 24
_ROOTS, _WEIGHTS = np.polynomial.legendre.leggauss(_NODES)
_LAST_TERMS = np.polynomial.legendre.legvander(_ROOTS, _NODES - 1)[:, -2:] * np.sqrt(2 * _NODES)
_SUM_AND_TERMS = np.vstack([np.ones(_NODES), _LAST_TERMS.T])
PLACES, WEIGHTS = (_ROOTS[:, None] + 1) / 2, _WEIGHTS[:, None] / 2


class Panel(NamedTuple):
    """The stretch from `base` to `base + span`, measured from the origin."""

    base: jax.Array
    span: jax.Array
    crowded: jax.Array
    """Whether the base is a singular kink."""

    @property
    def effort(self) -> jax.Array:
        """The length of a plain panel that would be as hard."""
        return abs(self.span) * jnp.where(self.crowded, 3, 1)

    def nodes(
        self, places: jax.Array | np.ndarray = PLACES, weights: jax.Array | np.ndarray = WEIGHTS
    ) -> tuple[jax.Array, jax.Array]:
        """The offsets from the base, and their weights, for a rule on the unit interval."""
        places, weights = places.astype(self.span.dtype), weights.astype(self.span.dtype)
        return (
            self.span * jnp.where(self.crowded, places**POWER, places),
            abs(self.span) * jnp.where(self.crowded, weights * POWER * places ** (POWER - 1), weights),
        )

    def hidden_peak(self, logs: jax.Array) -> jax.Array:
        """A bound on the log of any peak so sharp that the nodes only hint at it, even at an end."""
        before, middle, after = logs[:-2], logs[1:-1], logs[2:]
        bend = 2 * middle - before - after
        sharp = (middle >= before) & (middle >= after) & (bend > 4) & (bend < jnp.inf)
        peak = jnp.where(sharp, middle + bend / 4, -jnp.inf).max(axis=0, keepdims=True)
        for last, rise in (logs[:1], logs[:1] - logs[1:2]), (logs[-1:], logs[-1:] - logs[-2:-1]):
            steep = ~self.crowded & (rise > 2) & (rise < jnp.inf)
            peak = jnp.maximum(peak, jnp.where(steep, last + rise / 4, -jnp.inf))
        return peak


def next_panel(
    integrand: Integrand, origin: jax.Array, direction: jax.Array, start: jax.Array, length: jax.Array
) -> tuple[Panel, jax.Array]:
    """A panel of at most this length that starts at a distance from the origin, and where it ends."""

    def outward(position: jax.Array) -> jax.Array:
        return direction * (position - origin)

    def nearest(values: jax.Array) -> jax.Array:
        return values.min(axis=0, keepdims=True)

    kink = singular = jnp.full_like(start, jnp.inf)
    leaving = jnp.zeros(start.shape, bool)
    if integrand.threshold is not None:
        kink = jnp.where(outward(integrand.threshold) > start, outward(integrand.threshold), jnp.inf)
    for factor in integrand.factors:
        landmarks = factor.landmarks()
        ahead, span = outward(landmarks.centre) - start, 4 * landmarks.smoothness
        length = jnp.minimum(
            length, nearest(jnp.where(ahead > 0, jnp.maximum(span, (span + 6 * ahead) / 7), span - 6 * ahead))
        )
        if kinks := factor.kinks():
            position = outward(kinks.position)
            first = nearest(jnp.where(position > start, position, jnp.inf))
            kink = jnp.minimum(kink, first)
            if kinks.singular:
                singular = jnp.minimum(singular, first)
                leaving |= (position == start).any(axis=0, keepdims=True)
                length = jnp.minimum(
                    length, nearest(jnp.where(position < start, 6 * (start - position), jnp.inf))
                )

    arriving = ~leaving & (singular <= kink) & (singular - start <= length / 3)
    short_of_singular = jnp.minimum(length, (singular - start) * 6 / 7) / jnp.where(leaving, 3, 1)
    end = jnp.where(arriving, singular, jnp.minimum(start + short_of_singular, kink))
    base, span = jnp.where(arriving, end, start), jnp.where(arriving, start - end, end - start)
    return Panel(direction * base, direction * span, arriving | leaving), end


def sum_and_last_terms(terms: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sum over a panel's nodes, and the size of the last two terms of its Legendre series."""
    sums = matmul(jnp.asarray(_SUM_AND_TERMS, terms.dtype), terms)
    return sums[:1], abs(sums[1:2]) + abs(sums[2:])
