"""The fixed terms alone, by iteratively weighted least squares: a start, and a test for separation."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.loops import while_loop
from jaxbayes.core.precision import epsilon
from jaxbayes.inference.mixed.responses import Outcomes, Response
from jaxbayes.inference.mixed.sites import Sites, laplace
from jaxbayes.inference.mixed.statistics import solve_fixed, weighted_products
from jaxbayes.numerics.covariance import identity_like
from jaxbayes.numerics.linear import matmul

_SETTLED = 0.2  # a step in η. Separated rows keep taking longer ones


class Start(NamedTuple):
    """The rows, with a tilt for the separated ones, and their sites."""

    rows: Outcomes
    sites: Sites
    coordinates: jax.Array
    """The coordinates of the response's own parameters."""


class _Round(NamedTuple):
    eta: jax.Array
    fitted: jax.Array
    """Where the least-squares step led, before it was limited."""
    change: jax.Array
    tilt: jax.Array
    steps: Any


def start(response: Response, rows: Outcomes, fixed: np.ndarray, offset: np.ndarray) -> Start:
    """Rows are separated if the fixed terms drive their means to an end of the range, without limit.

    They alone get Firth's adjustment: half their leverage, as a slope towards the middle. So a category
    without events counts as having half of one, and where the likelihood has a maximum, nothing changes.
    """
    given, rows = rows, xp.stop_gradient(rows)
    zeros, (low, high) = xp.zeros_like(rows.total), response.means
    centre = response.link(xp.where((rows.unit > low) & (rows.unit < high), rows.unit, response.means.middle))
    first = zeros + centre + offset - (offset * rows.is_used).sum() / rows.is_used.sum()
    most_steps = int(-0.6 * np.log(epsilon(zeros)))  # a separated row's weight falls by e in each

    def coordinates(dispersion: Any) -> jax.Array:
        found = [
            xp.clip(x, *ends) for x, ends in zip(response.start(dispersion), response.bounds, strict=True)
        ]
        return xp.stack(found).astype(zeros.dtype) if found else zeros[:0]

    def sites_at(eta: jax.Array, tilt: Any, dispersion: Any = 1.0) -> Sites:
        at = coordinates(dispersion + zeros[0])
        update, _ = laplace(rows._replace(tilt=tilt), eta, zeros, zeros, response=response, coordinates=at)
        return update.sites

    def iterate(inwards: jax.Array | None) -> _Round:
        """`inwards` is the sign of each row's adjustment, or None for plain maximum likelihood."""

        def advance(last: _Round) -> _Round:
            working, weights = sites_at(last.eta, last.tilt).floored().as_normal(rows.is_used)
            gram, tilt = weighted_products(fixed, weights), last.tilt
            totals = matmul(fixed, weights * (working - offset))
            fitted = offset + matmul(solve_fixed(gram, totals[:, None])[0][:, 0], fixed)
            if inwards is not None:
                inverse = solve_fixed(gram, identity_like(gram))[0]
                tilt = inwards * weights * (matmul(inverse, fixed) * fixed).sum(axis=0) / 2
            change = rows.is_used * (fitted - last.fitted)
            return _Round(response.towards(last.eta, fitted), fitted, change, tilt, last.steps + 1)

        def going(last: _Round) -> Any:
            is_moving = abs(last.change).max() > _SETTLED / (1 if inwards is None else 100)
            return is_moving & (last.steps < most_steps * (1 if inwards is None else 3))

        change = zeros + (1 if inwards is None else inwards)
        return while_loop(going, advance, _Round(first, first + 1, change, zeros, 0))

    plain, average = iterate(None), rows.total / rows.weight
    is_falling, is_rising = plain.change < -_SETTLED, plain.change > _SETTLED
    is_separated = ((average == low) & is_falling) | ((average == high) & is_rising)
    adjusted = iterate(-xp.sign(plain.change) * is_separated)
    eta, tilt = xp.where(is_separated.any(), adjusted.eta, plain.eta), adjusted.tilt
    sites = sites_at(eta, tilt)
    dispersion = (sites.score**2).sum() / sites.weight.sum() + epsilon(zeros)
    sites = sites_at(eta, tilt, dispersion) if response.bounds else sites
    return Start(given._replace(tilt=tilt), sites, coordinates(dispersion))
