"""The posterior of the hyperparameters, as users see it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core.precision import epsilon
from jaxbayes.core.records import Node, describe, events
from jaxbayes.distributions import Distribution
from jaxbayes.inference.bayes.grid import Grid
from jaxbayes.inference.bayes.hierarchy import Hierarchy
from jaxbayes.numerics.elementary import safe_sqrt
from jaxbayes.numerics.linear import matmul
from jaxbayes.numerics.polynomials import lagrange

_SAFETY = 30  # times the estimate of a grid's error
_STENCIL = 12
_SUBDIVISIONS = 256
_SLOWEST_RATE = 0.02  # a tail that falls more slowly than this is taken not to fall


class Tabulated(Distribution):
    """A distribution known at the nodes of a trapezoid rule, and by interpolation between them."""

    values: jax.Array = events(1)
    log_masses: jax.Array = events(1)
    tail_power: jax.Array
    """It has moments below this order."""

    def _mean(self) -> jax.Array:
        mean = jnp.sum(jnp.exp(self.log_masses) * self.values, axis=-1)
        return jnp.where(self.tail_power > 1, mean, jnp.inf)

    def _variance(self) -> jax.Array:
        masses = jnp.exp(self.log_masses)
        deviations = self.values - jnp.sum(masses * self.values, axis=-1, keepdims=True)
        return jnp.where(self.tail_power > 2, jnp.sum(masses * deviations**2, axis=-1), jnp.inf)

    def _cdf(self, value: jax.Array) -> jax.Array:
        return _look_up(value, *self._table())

    def _quantile(self, probability: jax.Array) -> jax.Array:
        return _look_up(probability, *self._table()[::-1])

    def _table(self) -> tuple[jax.Array, jax.Array]:
        """Finely spaced values, and the cdf at each."""
        positive = (self.values > 0).all(axis=-1, keepdims=True)
        line = _subdivide(jnp.where(positive, jnp.log(jnp.where(positive, self.values, 1)), self.values))
        # Interpolating across a cliff overshoots, so a cell may not rise far above its higher end.
        logs = jnp.maximum(self.log_masses, -200)
        ceiling = jnp.repeat(jnp.maximum(logs[..., 1:], logs[..., :-1]), _SUBDIVISIONS, axis=-1) + 1
        density = jnp.exp(jnp.minimum(_subdivide(logs), ceiling))
        below = jnp.cumsum(density, axis=-1) - density / 2
        return jnp.where(positive, jnp.exp(line), line), below / density.sum(axis=-1, keepdims=True)


_look_up = jnp.vectorize(lambda x, known, wanted: jnp.interp(x, known, wanted), signature="(),(n),(n)->()")


def _subdivide(values: jax.Array) -> jax.Array:
    cells = np.arange(values.shape[-1] - 1)
    first = np.clip(cells - _STENCIL // 2 + 1, 0, values.shape[-1] - _STENCIL)
    places = np.arange(_STENCIL - 1)[:, None] + np.arange(_SUBDIVISIONS) / _SUBDIVISIONS
    basis = jnp.asarray(lagrange(np.arange(_STENCIL), places), values.dtype)[cells - first]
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
    """A bound on the error of a row's posterior mean, in sds, and on the relative error of its sd."""

    def __repr__(self) -> str:
        return describe("Hyperposterior", {"mean": self.mean, "sd": self.sd, "error": self.error})


def summarise(model: Hierarchy, grid: Grid) -> Hyperposterior:
    """The moments of each hyperparameter."""
    weights = jnp.exp(grid.log_weights)
    params = jax.vmap(jax.vmap(model.parameters, (0, None)))(grid.inner, grid.t)
    spread = Tabulated(
        jax.vmap(model.spread)(grid.t),
        jax.nn.logsumexp(jnp.maximum(grid.log_weights, -1e4), axis=1),
        2 * (grid.tail_rate - _SLOWEST_RATE),
    )

    def average(values: jax.Array) -> jax.Array:
        return jnp.tensordot(weights, values, 2, precision=jax.lax.Precision.HIGHEST)

    def mean_of(values: jax.Array) -> jax.Array:
        rough = jax.lax.stop_gradient(average(values))
        return rough + average(values - rough)

    def within(inner: jax.Array, t: jax.Array, covariance: jax.Array) -> Any:
        slopes = jax.jacfwd(model.parameters)(inner[0], t)
        return jax.tree.map(lambda x: jnp.sum(matmul(x, covariance) * x, axis=-1), slopes)

    mean = jax.tree.map(mean_of, params)
    squares = jax.tree.map(lambda values, centre: (values - centre) ** 2, params, mean)
    if model.laplace:
        variances = jax.vmap(within)(grid.inner, grid.t, grid.covariances)
        squares = jax.tree.map(lambda between, inside: between + inside[:, None], squares, variances)
    sd = jax.tree.map(lambda x: safe_sqrt(average(x)), squares)
    if model.has_spread:
        # The spread, and the sd of a location, grow with exp(t / 2).
        growing = {"scale", "spread", "loc"} | ({"coefficients"} if "scale" in mean else set())
        limit = functools.partial(_unless_heavy, growing)
        mean, sd = limit(mean, spread.tail_power <= 1, jnp.nan), limit(sd, spread.tail_power <= 2, jnp.inf)
    flat = jax.tree.map(lambda x: x.reshape(weights.size, *x.shape[2:]), params)
    typical = (jnp.tensordot(weights.sum(axis=1), x, 1) for x in (grid.inner[:, 0], grid.t, grid.covariances))
    error = _SAFETY * grid.error + epsilon(grid.error) ** 0.4 + model.laplace_error(*typical)
    return Hyperposterior(weights.ravel(), flat, mean, sd, spread, error)


def _unless_heavy(
    names: set[str], moments: dict[str, Any], heavy: jax.Array, location: float
) -> dict[str, Any]:
    return {
        name: jnp.where(heavy & (name in names), jnp.inf if name in ("scale", "spread") else location, value)
        for name, value in moments.items()
    }
