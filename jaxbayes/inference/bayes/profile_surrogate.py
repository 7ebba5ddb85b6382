"""What stands in for the objective of a regression on many rows, along the path of its best coefficients.

Laplace's approximation at each spread needs only a quadratic in the coefficients. Its terms are
smooth in the spread, so a few passes over the rows give them all.
"""

from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyder, polyval, polyvander

from jaxbayes.core.records import Node
from jaxbayes.inference.bayes.conjugate import ConjugateHierarchy
from jaxbayes.inference.bayes.grid import conditional_modes
from jaxbayes.inference.bayes.surrogate import DEPTH, TERMS, spread_range
from jaxbayes.numerics.linear import matvec, solve_positive
from jaxbayes.numerics.newton import Expansion

_NEAR = 0.3  # in sds: a Newton step that is this short lands where a quadratic holds


class ProfileSurrogate(Node):
    """An objective over a range of u, less a constant. Beyond the range it rises."""

    middle: Any
    half_width: Any
    path: Any
    terms: Expansion
    """In the coefficients, about the path. The first axis of both holds a polynomial in u."""
    size: Any

    def value(self, points: Any) -> Any:
        """As `Objective.value`."""
        return self.expand(points).value

    def expand(self, points: Any) -> Expansion:
        """As `Objective.expand`, but the derivatives in u are left at zero."""
        place = (points[..., -1] - self.middle) / self.half_width
        inside = np.clip(place, -1, 1)
        powers = polyvander(inside, len(self.path) - 1).reshape(*np.shape(place), -1)
        centre, *terms = (np.tensordot(powers, x, 1) for x in (self.path, *self.terms))
        local, batch, step = Expansion._make(terms), [(0, 0)] * np.ndim(place), points[..., :-1] - centre
        gradient = local.gradient + matvec(local.hessian, step)
        value = local.value + ((local.gradient + gradient) * step).sum(axis=-1) / 2
        value = value + DEPTH * (place**2 - inside**2) / self.size
        return Expansion._make(
            [value, np.pad(gradient, [*batch, (0, 1)]), np.pad(local.hessian, [*batch, (0, 1), (0, 1)])]
        )

    def covers(self, points: np.ndarray) -> np.ndarray:
        """Which points, on the last axis, lie within the range."""
        return abs(points[..., -1] - self.middle) <= self.half_width * (1 + 1e-6)


def follow(model: ConjugateHierarchy, peak: Any) -> ProfileSurrogate | None:
    """The surrogate about the objective's minimum, if a polynomial can follow the path."""
    objective, size = model.likelihood, model.parametrisation.size
    _, gradient, hessian = objective.expand(peak).scaled(size)
    drift = -np.asarray(solve_positive(hessian[:-1, :-1], hessian[:-1, -1:])[0][:, 0])
    if (ends := spread_range(peak[-1], gradient[-1], hessian[-1, -1] + drift @ hessian[:-1, -1])) is None:
        return None
    middle, half_width = np.array([np.mean(ends), np.ptp(ends) / 2], peak.dtype)
    for count in 7, TERMS:
        places = np.cos(np.pi * (np.arange(count) + 0.5) / count)
        u = middle + half_width * places.astype(peak.dtype)
        modes = peak[:-1] + (u - peak[-1])[:, None] * drift
        if not model.parametrisation.is_normal:  # whose quadratic is exact about any point
            modes = conditional_modes(model, modes, np.log(np.expm1(u)), _NEAR)[0]
        points = np.column_stack([modes, u])
        values, gradients, hessians = (np.asarray(x, float) for x in objective.expand(points))
        basis = np.linalg.inv(polyvander(places, count - 1))
        known = modes, values - values.min(), gradients[:, :-1], hessians[:, :-1, :-1]
        path, *terms = (np.tensordot(basis, x, 1).astype(peak.dtype) for x in known)
        slopes = np.sum(gradients * polyval(places, polyder(basis @ points)).T, axis=1)
        if size * abs(polyval(places, polyder(terms[0])) - slopes).max() < 1e-5 / min(half_width, 1):
            return ProfileSurrogate(middle, half_width, path, Expansion._make(terms), size)
    return None
