"""A polynomial that stands in for the log likelihood of many rows near its peak.

Integration needs a thousand values of it. A few passes over the rows give them all.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import polynomial

from jaxbayes.core.precision import epsilon
from jaxbayes.core.programs import jit
from jaxbayes.core.records import Node
from jaxbayes.inference.marginal.dispersion import DispersionObjective
from jaxbayes.numerics.newton import Expansion

DEPTH = 32.0  # how far the log likelihood falls at the edges of the box
_DEGREES = {4: 5, 12: 8, 28: 12}  # by the number of points beside the peak; each gives five derivatives
TERMS = 13


class Surrogate(Node):
    """A function of the objective's two coordinates, over a box. Beyond the box it falls away."""

    middle: jax.Array
    half_widths: jax.Array
    coefficients: jax.Array

    def value(self, point: jax.Array) -> jax.Array:
        """The log likelihood, less a constant."""
        scaled = (point - self.middle) / self.half_widths
        inside = jnp.where(abs(scaled) > 1, jnp.sign(scaled), scaled)
        x, y = (jnp.stack([inside[axis] ** k for k in range(TERMS)]) for axis in (0, 1))
        return jnp.sum(x[:, None] * self.coefficients * y) - DEPTH * jnp.sum(scaled**2 - inside**2)

    def covers(self, points: np.ndarray) -> np.ndarray:
        """Which points, on the last axis, lie within the box."""
        return (abs(points - np.asarray(self.middle)) <= np.asarray(self.half_widths) * (1 + 1e-6)).all(
            axis=-1
        )


def approximate(objective: DispersionObjective, peak: np.ndarray) -> Surrogate | None:
    """The polynomial of least degree that matches the slopes and curvatures, if any does."""
    size, eps = float(objective.size), epsilon(objective.size)
    at_peak = _expand(objective, peak)
    _, gradient, hessian = (size * np.asarray(x, float) for x in at_peak)
    if not hessian[0, 0] > 0:
        return None
    ends = spread_range(peak[1], gradient[1], hessian[1, 1] - hessian[0, 1] ** 2 / hessian[0, 0])
    if ends is None:
        return None
    drift = (ends[1] - peak[1]) / 1.1 * hessian[0, 1] / hessian[0, 0]
    sideways = np.sqrt(2 * DEPTH / hessian[0, 0] + drift**2)
    low, high = np.array([peak[0] - sideways, ends[0]]), np.array([peak[0] + 1.1 * sideways, ends[1]])
    middle, half_widths = (low + high) / 2, (high - low) / 2

    for count, degree in _DEGREES.items():
        # No two points share a coordinate, so that a poor fit along either shows in the residuals.
        order = np.argsort(np.arange(1, count + 1) * 0.618 % 1)
        points = np.cos(np.pi * (np.column_stack([order, np.arange(count)]) + 0.5) / count)
        found = [_expand(objective, (middle + half_widths * point).astype(peak.dtype)) for point in points]
        found, points = [*found, at_peak], np.vstack([points, (peak - middle) / half_widths])
        _, gradients, hessians = (
            -size * np.array(x, float) for x in zip(*jax.device_get(found), strict=True)
        )
        scaled = hessians * half_widths * half_widths[:, None]
        targets = np.concatenate([*(gradients * half_widths).T, *scaled.reshape(-1, 4).T[[0, 1, 3]] / 4])
        powers = np.arange(TERMS)
        used = (powers[:, None] + powers <= degree).ravel()
        system = _derivatives_of_powers(points)[:, used]
        if not np.isfinite(targets).all():
            return None
        coefficients = np.zeros(TERMS**2)
        coefficients[used] = np.linalg.lstsq(system, targets)[0]
        # An error in the log weights matters in proportion to the range of u that they span.
        tolerance = max(1e-6 / min(half_widths[1], 1), 1e4 * eps * size**0.5)
        if abs(system @ coefficients[used] - targets).max() < tolerance:
            fields = middle, half_widths, coefficients.reshape(TERMS, TERMS)
            return Surrogate(*jax.tree.map(lambda field: field.astype(peak.dtype), fields))
    return None


def spread_range(peak: float, slope: float, bend: float) -> tuple[float, float] | None:
    """The values of u between which the fall from a peak, slope * u + bend * u² / 2, is within `DEPTH`."""
    slope, bend = max(slope, 0), max(bend, 0)  # at u = 0 it may not bend
    if not slope + bend > 0:
        return None
    reach = 2 * DEPTH / (slope + np.sqrt(slope**2 + 2 * bend * DEPTH))
    return max(peak - reach, 0), peak + 1.1 * reach


def _derivatives_of_powers(points: np.ndarray) -> np.ndarray:
    """For each derivative and point in turn, its value for every product of two powers."""
    x, y = (
        [
            np.asarray(polynomial.polyval(axis, polynomial.polyder(np.eye(TERMS), order))).T
            for order in range(3)
        ]
        for axis in points.T
    )
    orders = (1, 0), (0, 1), (2, 0), (1, 1), (0, 2)
    blocks = [x[i][:, :, None] * y[j][:, None, :] / (1 if i + j == 1 else 4) for i, j in orders]
    return np.concatenate(blocks).reshape(-1, TERMS**2)


@jit
def _expand(objective: DispersionObjective, point: Any) -> Expansion:
    return objective.expand(point)
