"""What stands in for a regression on many rows, along the ridge of its posterior.

Laplace's approximation at each spread needs only a quadratic in the coefficients. Its terms are
smooth in the spread, so a few passes over the rows give them all.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial.polynomial import polyder, polyval, polyvander

from jaxbayes.core.records import Node
from jaxbayes.inference.bayes.surrogate import DEPTH, TERMS, spread_range
from jaxbayes.numerics.linear import matmul
from jaxbayes.numerics.newton import Expansion

Expand = Callable[[np.ndarray], tuple[Expansion, jax.Array]]
"""Minus the function at a point, and the pull of the spread's hyperprior on the coefficients there."""

_MOST_STEPS = 30
_NEAR = 2e-5  # of the longest sensible step; this close to the ridge, a quadratic holds


class Ridge(Node):
    """The log likelihood plus the coefficients' log prior, less a constant, over a range of u."""

    middle: jax.Array
    half_width: jax.Array
    path: jax.Array
    terms: Expansion
    """In the coefficients, about the path. The first axis of both holds a polynomial in u."""

    def value(self, point: jax.Array) -> jax.Array:
        """Beyond the range it falls away."""
        place = (point[-1] - self.middle) / self.half_width
        inside = jnp.clip(place, -1, 1)
        powers = jnp.stack([inside**k for k in range(TERMS)])
        centre, *terms = (matmul(jnp.moveaxis(x, 0, -1), powers) for x in (self.path, *self.terms))
        return Expansion(*terms).polynomial(centre)(point[:-1]) - DEPTH * (place**2 - inside**2)

    def covers(self, points: np.ndarray) -> np.ndarray:
        """Which points, on the last axis, lie within the range."""
        return abs(points[..., -1] - float(self.middle)) <= float(self.half_width) * (1 + 1e-6)


def follow(expand: Expand, start: np.ndarray, max_step: Any) -> Ridge | None:
    """The ridge of minus a function, from near its peak, if a polynomial can follow it."""
    try:
        peak, local = _climb(expand, start, max_step)
        drift = -np.linalg.solve(local.hessian[:-1, :-1], local.hessian[:-1, -1])
        bend = local.hessian[-1, -1] + drift @ local.hessian[:-1, -1]
        if (ends := spread_range(peak[-1], local.gradient[-1], bend)) is None:
            return None
        middle, half_width = np.mean(ends), np.ptp(ends) / 2
        for count in 7, TERMS:
            places = np.cos(np.pi * (np.arange(count) + 0.5) / count)
            guesses = peak + (middle + half_width * places - peak[-1])[:, None] * np.append(drift, 1)
            found = [_climb(expand, guess.astype(start.dtype), max_step) for guess in guesses]
            points, (values, gradients, hessians) = jax.tree.map(lambda *x: np.array(x, float), *found)
            basis = np.pad(np.linalg.inv(polyvander(places, count - 1)), [(0, TERMS - count), (0, 0)])
            known = points[:, :-1], values.min() - values, -gradients[:, :-1], -hessians[:, :-1, :-1]
            path, *terms = (np.tensordot(basis, x, 1) for x in known)
            slopes = np.sum(gradients * polyval(places, polyder(basis @ points)).T, axis=1)
            if abs(polyval(places, polyder(terms[0])) + slopes).max() < 1e-5 / min(half_width, 1):
                fields = middle, half_width, path, Expansion._make(terms)
                return Ridge(*jax.tree.map(lambda x: x.astype(start.dtype), fields))
    except np.linalg.LinAlgError:
        pass
    return None


def _climb(expand: Expand, point: np.ndarray, max_step: Any) -> tuple[np.ndarray, Any]:
    """The best coefficients at a point's u, by Newton's method, and the expansion there."""
    for _ in range(_MOST_STEPS):
        local, pull = jax.device_get(expand(point))
        step = np.linalg.solve(local.hessian[:-1, :-1], pull - local.gradient[:-1])
        if (length := np.sum(abs(step) / max_step)) < _NEAR:
            return point, local
        point = point + np.append(step / max(length, 1), 0).astype(point.dtype)
    raise np.linalg.LinAlgError("the coefficients did not settle")
