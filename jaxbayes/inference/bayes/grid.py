"""The posterior of the hyperparameters on a grid.

The nodes in t come from `line_rule`. At each, Newton's method finds the mode and the curvature of
the inner coordinates. These are then normal, or else they place a small grid of their own.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.loops import select
from jaxbayes.core.precision import epsilon
from jaxbayes.inference.bayes.general import at_each_node
from jaxbayes.inference.bayes.hierarchy import Hierarchy
from jaxbayes.numerics import line_rule, newton
from jaxbayes.numerics.covariance import square_root
from jaxbayes.numerics.elementary import log_sum_exp, softmax, softplus
from jaxbayes.numerics.linear import diagonal, matmul, solve_positive
from jaxbayes.numerics.special import LOG_2PI

LEVELS = 3
_NODES = (49, 97, 289)  # in t, at each level
_SPARSE_NODES = 25
# By the number of inner coordinates, at each level: the nodes on each axis, and their spacing.
_INNER_RULES = {1: ((31, 0.5), (55, 0.3), (91, 0.18)), 2: ((17, 0.8), (25, 0.6), (25, 0.6))}
_KNEE = 2.5  # standard deviations from the mode, beyond which the spacing grows
_MOST_STEPS, _MOST_SPARSE_STEPS = 40, 8
_PLACING_TOLERANCE = 1e-2  # in sds, for a mode that only places a grid


class Grid(NamedTuple):
    """Arrays are (nodes in t, inner nodes, ...)."""

    t: jax.Array
    inner: jax.Array
    covariances: jax.Array
    """Of the inner coordinates about their one node, where they are normal, and otherwise zero."""
    log_weights: jax.Array
    """Their exponentials sum to one."""
    log_total: jax.Array
    tail_rate: jax.Array
    """The posterior has moments of exp(t) below this order."""
    truncation: jax.Array
    """About the share of the mass that lies beyond the nodes. It is large if the posterior is improper."""
    error: jax.Array

    @property
    def nodes(self) -> jax.Array:
        """The t of each node."""
        return xp.broadcast_to(self.t[:, None], self.log_weights.shape)

    def heaviest(self) -> tuple[jax.Array, jax.Array]:
        """The inner coordinates and the t of the node with the most weight."""
        node, inner = xp.unravel_index(self.log_weights.argmax(), self.log_weights.shape)
        return self.inner[node, inner], self.t[node]


def integrate(model: Hierarchy, level: int, differentiable: bool) -> Grid:
    """The grid at one level of refinement. Derivatives hold the nodes still."""
    count = _SPARSE_NODES if model.is_sparse and len(model.max_step) else _NODES[level]
    rule = _place(xp.stop_gradient(model), count)
    reached, best = xp.isfinite(rule.log_density), xp.argmax(rule.log_density)
    # A node where the arithmetic overflows is moved to the peak, and gets no weight.
    found = rule.nodes, *rule.found
    t, modes, covariances = select(reached, found, tuple(x[best][None] for x in found))

    if model.laplace or not modes.shape[1]:
        log_joint = rule.log_density
        if differentiable:
            cells = model.likelihood.rows.counts.size
            log_joint, (modes, covariances) = at_each_node(functools.partial(_follow, model), modes, t, cells)
        inner, log_joint = modes[:, None], log_joint[:, None]
    else:
        inner, log_joint = _inner_grids(model, t, modes, covariances, level)
        covariances = xp.zeros_like(covariances)

    log_weights = xp.where(reached[:, None], log_joint + rule.log_steps[:, None], -np.inf)
    log_total = log_sum_exp(log_weights)
    log_weights = log_weights - log_total
    marginal = log_sum_exp(xp.stop_gradient(log_weights), axis=1)
    rate, truncation = line_rule.tail_rate(rule.nodes, marginal - rule.log_steps)
    # A row's variance can lean on the largest dispersions, as the square of the most precise row's Z does.
    tilt = -2 * softplus(-model.log_dispersion(inner, t[:, None]))
    tilted = xp.stop_gradient(xp.stack([log_weights, log_weights + tilt]))
    error = _aliasing(tilted, modes.shape[1] if inner.shape[1] > 1 else 0).max() + truncation
    return Grid(t, inner, covariances, log_weights, log_total, rate, truncation, error)


def with_sigma_points(line: Grid, axes: jax.Array) -> Grid:
    """In place of each node, those at ±√d times each of d axes. Their covariance is Σ axis axisᵀ."""
    steps = math.sqrt(size := axes.shape[1]) * axes
    inner = line.inner + xp.concatenate([steps, -steps], axis=1)
    logs = xp.broadcast_to(line.log_weights - math.log(2 * size), inner.shape[:2])
    return line._replace(inner=inner, covariances=xp.zeros_like(line.covariances), log_weights=logs)


def conditional_modes(
    model: Hierarchy, starts: jax.Array, t: jax.Array, tolerance: float | None
) -> tuple[jax.Array, newton.Expansion]:
    """At each t, the mode of the inner coordinates, and the value and Hessian of `Hierarchy.expand` there."""
    if not starts.shape[-1]:
        return starts, newton.Expansion(
            -model.log_joint(starts, t), starts, starts[..., None] * starts[..., None, :]
        )
    box = newton.Box.unbounded(model.max_step, model.max_step)
    most_steps = _MOST_SPARSE_STEPS if model.is_sparse else _MOST_STEPS
    found, hessian = newton.minimise(model.expand, starts, box, t, tolerance=tolerance, most_steps=most_steps)
    return found.point, newton.Expansion(found.value, 0 * starts, hessian)


def _place(model: Hierarchy, count: int) -> line_rule.LineRule[tuple[jax.Array, jax.Array]]:
    (low, high), size = model.extent, len(model.max_step)
    margin, pair = -1.7 * math.log(epsilon(low)), xp.ones_like(low, shape=2)
    span = line_rule.Span(pair * (low + high) / 2, pair * ((high - low) / 2 + 3), low - margin, high + margin)

    def evaluate(t: jax.Array, last: line_rule.LineRule[Any]) -> Any:
        known = xp.where(xp.isfinite(last.log_density)[:, None], last.found[0], 0)
        after = xp.clip((last.nodes[None] < t[:, None]).sum(axis=1), 1, count - 1)
        share = xp.clip((t - last.nodes[after - 1]) / (last.nodes[after] - last.nodes[after - 1]), 0, 1)
        starts = known[after - 1] + share[:, None] * (known[after] - known[after - 1])
        tolerance = None if model.laplace and not model.is_sparse else _PLACING_TOLERANCE
        return xp.stop_gradient(_normal_at(*conditional_modes(model, starts, t, tolerance)))

    zeros, nodes = xp.zeros_like(low, shape=(count, size, size)), 0 * low + np.arange(count, dtype=low.dtype)
    return line_rule.place(
        evaluate, span, line_rule.LineRule(nodes, nodes, nodes, (zeros.sum(axis=2), zeros))
    )


def _normal_at(mode: jax.Array, local: newton.Expansion) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """The log integral, mean and covariance of the normal that fits at a mode."""
    if not (size := mode.shape[-1]):
        return -local.value, (mode, local.hessian)
    covariance, log_determinant = solve_positive(local.hessian, xp.eye(size, dtype=mode.dtype))
    return (size * LOG_2PI - log_determinant) / 2 - local.value, (mode, covariance)


def _follow(model: Hierarchy, mode: jax.Array, t: jax.Array) -> Any:
    """`_normal_at` one mode that is known, with derivatives in the model."""

    def function(inner: jax.Array) -> jax.Array:
        return -model.log_joint(inner, t)

    if len(mode):
        mode = newton.implicit(function, mode, np.ones(len(mode), bool))
    return _normal_at(mode, newton.expand(function, mode))


def _inner_grids(
    model: Hierarchy, t: jax.Array, modes: jax.Array, covariances: jax.Array, level: int
) -> tuple[jax.Array, jax.Array]:
    """At each t, the inner nodes and their log masses."""
    count, spacing = _INNER_RULES[size := modes.shape[1]][level]
    x = np.array(list(itertools.product(spacing * (np.arange(count) - count // 2), repeat=size))) / _KNEE
    roots = square_root(covariances)
    inner = modes[:, None] + matmul((_KNEE * np.sinh(x)).astype(t.dtype), roots.mT)
    is_reached = (abs(inner) <= model.reach).all(axis=-1)
    inner = xp.where(is_reached[..., None], inner, modes[:, None])
    log_steps = np.log(spacing * np.cosh(x)).sum(axis=1).astype(t.dtype)
    log_joint = model.log_joint(inner, xp.broadcast_to(t[:, None], inner.shape[:2]))
    log_joint = log_joint + log_steps[None] + xp.log(diagonal(roots)).sum(axis=1, keepdims=True)
    usable = is_reached & xp.isfinite(log_joint)
    return xp.where(usable[..., None], inner, modes[:, None]), xp.where(usable, log_joint, -np.inf)


def _aliasing(log_weights: jax.Array, size: int) -> jax.Array:
    """The relative error of each of some sums over a grid that has `size` inner axes."""
    weights = softmax(log_weights, axis=(1, 2))
    masses = weights.sum(axis=2)
    error = line_rule.aliasing(masses)
    for axis in range(size):
        count = round(weights.shape[2] ** (1 / size))
        along = weights.reshape(*masses.shape, count**axis, count, -1).sum(axis=(2, 4)) / masses[..., None]
        error = error + xp.nansum(
            masses * (line_rule.aliasing(along) + (along[..., 0] + along[..., -1]) / 10), axis=1
        )
    return error
