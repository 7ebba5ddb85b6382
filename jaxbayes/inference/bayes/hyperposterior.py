"""The posterior of the hyperparameters, as users see it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.layout import per_event
from jaxbayes.core.precision import epsilon
from jaxbayes.core.records import Node, describe, events
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions import Distribution
from jaxbayes.inference.bayes.grid import Grid
from jaxbayes.inference.bayes.hierarchy import Hierarchy
from jaxbayes.numerics.elementary import log_sum_exp, safe_sqrt
from jaxbayes.numerics.linear import matmul
from jaxbayes.numerics.polynomials import lagrange

_SAFETY = 30  # times the estimate of a grid's error
_STENCIL = 12
_SUBDIVISIONS = 256
_SLOWEST_RATE = 0.02  # a tail that falls more slowly than this is taken not to fall


@uses_xp
class Tabulated(Distribution):
    """A distribution known at the nodes of a trapezoid rule, and by interpolation between them."""

    values: jax.Array = events(1)
    log_masses: jax.Array = events(1)
    tail_power: jax.Array
    """It has moments below this order."""

    def _mean(self) -> jax.Array:
        mean = xp.sum(xp.exp(self.log_masses) * self.values, axis=-1)
        return xp.where(self.tail_power > 1, mean, np.inf)

    def _variance(self) -> jax.Array:
        masses = xp.exp(self.log_masses)
        deviations = self.values - xp.sum(masses * self.values, axis=-1, keepdims=True)
        return xp.where(self.tail_power > 2, xp.sum(masses * deviations**2, axis=-1), np.inf)

    def _cdf(self, value: jax.Array) -> jax.Array:
        return _look_up(value, *self._table())

    def _quantile(self, probability: jax.Array) -> jax.Array:
        return _look_up(probability, *self._table()[::-1])

    def _table(self) -> tuple[jax.Array, jax.Array]:
        """Finely spaced values, and the cdf at each."""
        positive = (self.values > 0).all(axis=-1, keepdims=True)
        line = _subdivide(xp.where(positive, xp.log(xp.where(positive, self.values, 1)), self.values))
        # Interpolating across a cliff overshoots, so a cell may not rise far above its higher end.
        logs = xp.maximum(self.log_masses, -200)
        ceiling = xp.repeat(xp.maximum(logs[..., 1:], logs[..., :-1]), _SUBDIVISIONS, axis=-1) + 1
        density = xp.exp(xp.minimum(_subdivide(logs), ceiling))
        below = xp.cumsum(density, axis=-1) - density / 2
        return xp.where(positive, xp.exp(line), line), below / density.sum(axis=-1, keepdims=True)


_look_up = xp.either(
    np.vectorize(np.interp, signature="(),(n),(n)->()"), jnp.vectorize(jnp.interp, signature="(),(n),(n)->()")
)


def _subdivide(values: jax.Array) -> jax.Array:
    cells = np.arange(values.shape[-1] - 1)
    first = np.clip(cells - _STENCIL // 2 + 1, 0, values.shape[-1] - _STENCIL)
    places = np.arange(_STENCIL - 1)[:, None] + np.arange(_SUBDIVISIONS) / _SUBDIVISIONS
    basis = xp.asarray(lagrange(np.arange(_STENCIL), places), values.dtype)[cells - first]
    windows = values[..., first[:, None] + np.arange(_STENCIL)]
    return matmul(basis, windows[..., None]).reshape(*values.shape[:-1], -1)


class Hyperposterior(Node):
    """The posterior of ψ₁, on the nodes of a quadrature rule."""

    weights: jax.Array
    """Each node's probability. A posterior expectation is a sum with these."""
    params: Any
    """The hyperparameters at each node. Normal means and coefficients are at their conditional mode."""
    mean: Any
    sd: Any
    spread: Tabulated
    """The distribution of the prior's spread, or of the last parameter of a function."""
    error: jax.Array
    """A bound on the error of a row's posterior mean, in sds, and on the relative error of its sd.

    It is NaN for a sparse design, which gives none.
    """

    def __repr__(self) -> str:
        return describe("Hyperposterior", {"mean": self.mean, "sd": self.sd, "error": self.error})


def summarise(model: Hierarchy, grid: Grid) -> Hyperposterior:
    """The moments of each hyperparameter."""
    weights, params = xp.exp(grid.log_weights), model.parameters(grid.inner, grid.nodes)
    log_masses = log_sum_exp(xp.maximum(grid.log_weights, -1e4), axis=1)
    spread = Tabulated(model.spread(grid.t), log_masses, 2 * (grid.tail_rate - _SLOWEST_RATE))

    def average(values: jax.Array) -> jax.Array:
        return (per_event(weights, values.ndim - 2) * values).sum(axis=(0, 1))

    def mean_of(values: jax.Array) -> jax.Array:
        rough = xp.stop_gradient(average(values))
        return rough + average(values - rough)

    mean = jax.tree.map(mean_of, params)
    squares = jax.tree.map(lambda values, centre: (values - centre) ** 2, params, mean)
    for name, variances in model.variances(grid.covariances).items():
        squares[name] = squares[name] + variances[:, None]
    sd = jax.tree.map(lambda x: safe_sqrt(average(x)), squares)
    if model.has_spread:
        # The spread, and the sd of a location, grow with exp(t / 2).
        growing = {"scale", "spread", "loc"} | ({"coefficients"} if "scale" in mean else set())
        limit = functools.partial(_unless_heavy, growing)
        mean, sd = limit(mean, spread.tail_power <= 1, np.nan), limit(sd, spread.tail_power <= 2, np.inf)
    flat = jax.tree.map(lambda x: x.reshape(weights.size, *x.shape[2:]), params)
    error = _SAFETY * grid.error + epsilon(grid.error) ** 0.4
    return Hyperposterior(weights.ravel(), flat, mean, sd, spread, error)


def _unless_heavy(
    names: set[str], moments: dict[str, Any], heavy: jax.Array, location: float
) -> dict[str, Any]:
    return {
        name: xp.where(heavy & (name in names), np.inf if name in ("scale", "spread") else location, value)
        for name, value in moments.items()
    }
