"""What stands in for the objective of many rows, along the path of its best mean or coefficients.

Integration needs a thousand values of it. At each spread it is nearly quadratic in the rest, and the terms
of that are smooth in the spread, so a few passes over the rows give them all.
"""

from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyder, polyfit, polyint, polyval, polyvander

from jaxbayes.core.precision import epsilon
from jaxbayes.core.programs import with_dtype
from jaxbayes.core.records import Node
from jaxbayes.inference.bayes.conjugate import ConjugateHierarchy
from jaxbayes.inference.bayes.grid import conditional_modes
from jaxbayes.numerics.linear import matvec, solve_positive
from jaxbayes.numerics.newton import Expansion

_MOST_QUARTIC = 4e-4  # relative change in the curvature at two sds, beyond the cubic's
_DEPTH = 32.0  # how far the log likelihood falls at the ends of the range
_NEAR = 0.3  # in sds: a Newton step that is this short lands where a quadratic holds


class Surrogate(Node):
    """An objective over a range of u, less a constant. Beyond the range it rises."""

    middle: Any
    half_width: Any
    path: Any
    terms: Expansion
    """In the coefficients, about the path. The first axis of both holds a polynomial in u."""
    skew: Any
    """In the first coordinate, the third derivative over the second."""
    size: Any

    def value(self, points: Any) -> Any:
        """As `Objective.value`. The cubic term is damped where it would outgrow the quadratic one."""
        local = self.expand(points)
        bend = local.hessian[..., 0, 0]
        step = local.gradient[..., 0] / np.maximum(bend, np.finfo(bend.dtype).tiny)
        return local.value + bend * step**2 * np.tanh(self.skew * step) / 6

    def expand(self, points: Any) -> Expansion:
        """As `Objective.expand`, without the cubic term. The derivatives in u are left at zero."""
        place = (points[..., -1] - self.middle) / self.half_width
        inside = np.clip(place, -1, 1)
        powers = polyvander(inside, len(self.path) - 1).reshape(*np.shape(place), -1)
        centre, *terms = (np.tensordot(powers, x, 1) for x in (self.path, *self.terms))
        local, batch, step = Expansion._make(terms), [(0, 0)] * np.ndim(place), points[..., :-1] - centre
        gradient = local.gradient + matvec(local.hessian, step)
        value = local.value + ((local.gradient + gradient) * step).sum(axis=-1) / 2
        value = value + _DEPTH * (place**2 - inside**2) / self.size
        return Expansion._make(
            [value, np.pad(gradient, [*batch, (0, 1)]), np.pad(local.hessian, [*batch, (0, 1), (0, 1)])]
        )

    def covers(self, points: np.ndarray) -> np.ndarray:
        """Which points, on the last axis, lie within the range."""
        return abs(points[..., -1] - self.middle) <= self.half_width * (1 + 1e-6)


def follow(model: ConjugateHierarchy, peak: Any) -> Surrogate | None:
    """The surrogate about the objective's minimum, if a polynomial can follow the path."""
    objective, size = model.likelihood, model.parametrisation.size
    _, gradient, hessian = objective.expand(peak).scaled(size)
    drift = -np.asarray(solve_positive(hessian[:-1, :-1], hessian[:-1, -1:])[0][:, 0])
    if (ends := _spread_range(peak[-1], gradient[-1], hessian[-1, -1] + drift @ hessian[:-1, -1])) is None:
        return None
    middle, half_width = np.array([np.mean(ends), np.ptp(ends) / 2], peak.dtype)
    if (skew := _skew(model, peak, hessian[0, 0])) is None:
        return None
    for count in 7, 13:
        places = np.cos(np.pi * (np.arange(count) + 0.5) / count)
        u = middle + half_width * places.astype(peak.dtype)
        modes = peak[:-1] + (u - peak[-1])[:, None] * drift
        if not model.parametrisation.is_normal:  # whose quadratic is exact about any point
            modes = conditional_modes(model, modes, np.log(np.expm1(u)), _NEAR)[0]
        points = np.column_stack([modes, u])
        values, gradients, hessians = (np.asarray(x, float) for x in objective.expand(points))
        basis = np.linalg.inv(polyvander(places, count - 1))
        # Slopes keep more digits than values do, so the values only check their integral.
        slopes = np.sum(gradients * polyval(places, polyder(basis @ points)).T, axis=1)
        profile = polyint(polyfit(places, slopes, count - 2))
        misfit = np.ptp(polyval(places, profile) - values)
        if size * misfit < 1e-6 / min(half_width, 1) + 30 * epsilon(size) * size * (1 + abs(values).max()):
            path, *terms = (
                np.tensordot(basis, x, 1) for x in (modes, gradients[:, :-1], hessians[:, :-1, :-1])
            )
            return with_dtype(
                Surrogate(middle, half_width, path, Expansion._make([profile, *terms]), skew, size),
                peak.dtype,
            )
    return None


def _skew(model: ConjugateHierarchy, peak: Any, bend: Any) -> Any:
    """`Surrogate.skew`, or None if the fourth derivative matters too."""
    if model.laplace or model.parametrisation.is_normal:
        return np.zeros_like(bend)
    steps = np.array([[-2, 0], [2, 0]], peak.dtype) * bend**-0.5
    below, above = model.likelihood.expand(peak + steps).hessian[:, 0, 0] * model.parametrisation.size / bend
    is_cubic = abs(above + below - 2) < _MOST_QUARTIC + 100 * epsilon(peak)
    return (above - below) / (2 * steps[1, 0]) if is_cubic else None


def _spread_range(peak: float, slope: float, bend: float) -> tuple[float, float] | None:
    """The values of u between which the fall from a peak, slope * u + bend * u² / 2, is within `_DEPTH`."""
    slope, bend = max(slope, 0), max(bend, 0)  # at u = 0 it may not bend
    if not slope + bend > 0:
        return None
    reach = 2 * _DEPTH / (slope + np.sqrt(slope**2 + 2 * bend * _DEPTH))
    return max(peak - reach, 0), peak + 1.1 * reach
