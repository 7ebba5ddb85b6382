"""Gauss-Legendre panels, and where the next one may end.

A panel ends at the next kink, and is never long compared with its distance from a landmark, so no
peak can hide between its nodes.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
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
        return xp.where(self.crowded, 3 * abs(self.span), abs(self.span))

    def nodes(
        self, places: jax.Array | np.ndarray = PLACES, weights: jax.Array | np.ndarray = WEIGHTS
    ) -> tuple[jax.Array, jax.Array]:
        """The offsets from the base, and their weights, for a rule on the unit interval."""
        places, weights = places.astype(self.span.dtype), weights.astype(self.span.dtype)
        return (
            self.span * xp.where(self.crowded, places**POWER, places),
            abs(self.span) * xp.where(self.crowded, weights * POWER * places ** (POWER - 1), weights),
        )

    def hidden_peak(self, logs: jax.Array) -> jax.Array:
        """A bound on the log of any peak so sharp that the nodes only hint at it, even at an end."""
        before, middle, after = logs[:-2], logs[1:-1], logs[2:]
        bend = 2 * middle - before - after
        sharp = (middle >= before) & (middle >= after) & (bend > 4) & (bend < np.inf)
        peak = xp.where(sharp, middle + bend / 4, -np.inf).max(axis=0, keepdims=True)
        for last, rise in (logs[:1], logs[:1] - logs[1:2]), (logs[-1:], logs[-1:] - logs[-2:-1]):
            steep = ~self.crowded & (rise > 2) & (rise < np.inf)
            peak = xp.maximum(peak, xp.where(steep, last + rise / 4, -np.inf))
        return peak


def next_panel(
    integrand: Integrand, origin: jax.Array, direction: jax.Array, start: jax.Array, length: jax.Array
) -> tuple[Panel, jax.Array]:
    """A panel of at most this length that starts at a distance from the origin, and where it ends."""

    def outward(position: jax.Array) -> jax.Array:
        return direction * (position - origin)

    def nearest(values: jax.Array) -> jax.Array:
        return values.min(axis=0, keepdims=True)

    kink = singular = xp.full_like(start, np.inf)
    leaving = xp.zeros_like(start, bool)
    if integrand.threshold is not None:
        kink = xp.where(outward(integrand.threshold) > start, outward(integrand.threshold), np.inf)
    for factor in integrand.factors:
        landmarks = factor.landmarks()
        ahead, span = outward(landmarks.centre) - start, 4 * landmarks.smoothness
        length = xp.minimum(
            length, nearest(xp.where(ahead > 0, xp.maximum(span, (span + 6 * ahead) / 7), span - 6 * ahead))
        )
        if kinks := factor.kinks():
            position = outward(kinks.position)
            first = nearest(xp.where(position > start, position, np.inf))
            kink = xp.minimum(kink, first)
            if kinks.singular:
                singular = xp.minimum(singular, first)
                leaving = leaving | (position == start).any(axis=0, keepdims=True)
                length = xp.minimum(
                    length, nearest(xp.where(position < start, 6 * (start - position), np.inf))
                )

    arriving = ~leaving & (singular <= kink) & (singular - start <= length / 3)
    short_of_singular = xp.minimum(length, (singular - start) * 6 / 7)
    short_of_singular = xp.where(leaving, short_of_singular / 3, short_of_singular)
    end = xp.where(arriving, singular, xp.minimum(start + short_of_singular, kink))
    base, span = xp.where(arriving, end, start), xp.where(arriving, start - end, end - start)
    return Panel(direction * base, direction * span, arriving | leaving), end


def sum_and_last_terms(terms: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sum over a panel's nodes, and the size of the last two terms of its Legendre series."""
    sums = matmul(xp.asarray(_SUM_AND_TERMS, terms.dtype), terms)
    return sums[:1], abs(sums[1:2]) + abs(sums[2:])
