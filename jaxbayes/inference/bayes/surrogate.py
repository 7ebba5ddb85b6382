"""A polynomial that stands in for the log likelihood of many rows near its peak.

Integration needs a thousand values of it. A few passes over the rows give them all.
"""

from typing import Any

import numpy as np
from numpy.polynomial import polynomial

from jaxbayes.core.precision import epsilon
from jaxbayes.core.records import Node
from jaxbayes.inference.bayes.hierarchy import Hierarchy
from jaxbayes.numerics.newton import Expansion

DEPTH = 32.0  # how far the log likelihood falls at the edges of the box
_DEGREES = {4: 5, 12: 8, 28: 12}  # by the number of points beside the peak; each gives five derivatives
TERMS = 13


class Surrogate(Node):
    """An objective of two coordinates, over a box and less a constant. Beyond the box it rises."""

    middle: Any
    half_widths: Any
    coefficients: Any
    """Of the log likelihood."""
    size: Any

    def value(self, points: Any) -> Any:
        """As `Objective.value`."""
        return self.expand(points).value

    def expand(self, points: Any) -> Expansion:
        """As `Objective.expand`, but the derivatives in the last coordinate are left at zero."""
        scaled = (points - self.middle) / self.half_widths
        inside = np.clip(scaled, -1, 1)
        x, y = (_powers(inside[..., axis]) for axis in (0, 1))
        terms, orders = y @ self.coefficients.T, np.arange(TERMS, dtype=points.dtype)
        value = (x * terms).sum(axis=-1) - DEPTH * (scaled**2 - inside**2).sum(axis=-1)
        slope = (x[..., :-1] * (orders * terms)[..., 1:]).sum(axis=-1)
        bend = (x[..., :-2] * (orders * (orders - 1) * terms)[..., 2:]).sum(axis=-1)
        is_inside, first = abs(scaled[..., 0]) <= 1, np.array([1 / self.half_widths[0], 0], points.dtype)
        slope, bend = (
            np.where(is_inside, slope, -2 * DEPTH * scaled[..., 0]),
            np.where(is_inside, bend, -2 * DEPTH),
        )
        local = Expansion(value, slope[..., None] * first, bend[..., None, None] * np.outer(first, first))
        return local.scaled(-1 / self.size)

    def covers(self, points: np.ndarray) -> np.ndarray:
        """Which points, on the last axis, lie within the box."""
        return (abs(points - self.middle) <= self.half_widths * (1 + 1e-6)).all(axis=-1)


def _powers(x: np.ndarray) -> np.ndarray:
    return polynomial.polyvander(x, TERMS - 1).reshape(*np.shape(x), TERMS)


def approximate(model: Hierarchy, peak: np.ndarray) -> Surrogate | None:
    """The polynomial of least degree that matches the objective's slopes and curvatures, if any does."""
    objective, size, eps = (
        model.likelihood,
        float(model.parametrisation.size),
        epsilon(model.parametrisation.size),
    )
    at_peak = objective.expand(peak)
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
        found = objective.expand((middle + half_widths * points).astype(peak.dtype))
        points = np.vstack([points, (peak - middle) / half_widths])
        _, gradients, hessians = (
            -size * np.array([*x, last], float) for x, last in zip(found, at_peak, strict=True)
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
            fields = middle, half_widths, coefficients.reshape(TERMS, TERMS), size
            return Surrogate(*(np.asarray(field, peak.dtype) for field in fields))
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
