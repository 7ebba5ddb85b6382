"""The posterior of the hyperparameters on a grid.

The nodes in t come from `line_rule`. At each, Newton's method finds the mode and the curvature of
the inner coordinates. These are then normal, or else they place a small grid of their own.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.core.blocks import block_size, map_blocks
from jaxbayes.core.precision import epsilon
from jaxbayes.core.programs import jit, jit_with
from jaxbayes.inference.bayes.hierarchy import Hierarchy
from jaxbayes.numerics import line_rule, newton
from jaxbayes.numerics.covariance import square_root
from jaxbayes.numerics.linear import matmul, solve_positive
from jaxbayes.numerics.special import LOG_2PI

LEVELS = 3
_NODES = (49, 97, 289)  # in t, at each level
# By the number of inner coordinates, at each level: the nodes on each axis, and their spacing.
_INNER_RULES = {1: ((31, 0.5), (55, 0.3), (91, 0.18)), 2: ((17, 0.8), (25, 0.6), (25, 0.6))}
_KNEE = 2.5  # standard deviations from the mode, beyond which the spacing grows
_MOST_STEPS = 40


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


@jit_with("level", "cells", "differentiable")
def integrate(model: Hierarchy, level: int, cells: int, differentiable: bool) -> Grid:
    """`cells` is the size of the arrays in one evaluation. Derivatives hold the nodes still."""
    rule = _place(lax.stop_gradient(model), _NODES[level], cells)
    t, (modes, covariances) = rule.nodes, rule.found
    reached = jnp.isfinite(rule.log_density)
    # A node where the arithmetic overflows is moved to the peak, and gets no weight.
    best = jnp.argmax(rule.log_density)
    t, modes, covariances = (jnp.where(reached, x.T, x[best].T[..., None]).T for x in (t, modes, covariances))

    if model.laplace or not modes.shape[1]:
        log_joint = rule.log_density
        if differentiable:
            log_joint, (modes, covariances) = _each(functools.partial(_follow, model), cells, modes, t)
        inner, log_joint = modes[:, None], log_joint[:, None]
    else:
        inner, log_joint = _inner_grids(model, t, modes, covariances, level, cells)
        covariances = jnp.zeros_like(covariances)

    log_weights = jnp.where(reached[:, None], log_joint + rule.log_steps[:, None], -jnp.inf)
    log_total = jax.nn.logsumexp(log_weights)
    log_weights -= log_total
    marginal = lax.stop_gradient(jax.nn.logsumexp(log_weights, axis=1))
    rate, truncation = line_rule.tail_rate(rule.nodes, marginal - rule.log_steps)
    # A row's variance can lean on the largest dispersions, as the square of the most precise row's Z does.
    tilt = 2 * jax.nn.log_sigmoid(jax.vmap(jax.vmap(model.log_dispersion, (0, None)))(inner, t))
    tilted = lax.stop_gradient(jnp.stack([log_weights, log_weights + tilt]))
    error = _aliasing(tilted, modes.shape[1] if inner.shape[1] > 1 else 0).max() + truncation
    return Grid(t, inner, covariances, log_weights, log_total, rate, truncation, error)


@jit
def points_of(model: Hierarchy, grid: Grid) -> jax.Array:
    """The model's point at each node."""
    return jax.vmap(jax.vmap(model.point, (0, None)))(grid.inner, grid.t)


def _each(function: Callable[..., Any], cells: int, *nodes: jax.Array) -> Any:
    count = len(nodes[0])
    evaluate = jax.checkpoint(lambda block: jax.vmap(function)(*block))
    return map_blocks(evaluate, nodes, count, block_size(count, cells))


def _place(model: Hierarchy, count: int, cells: int) -> line_rule.Rule[tuple[jax.Array, jax.Array]]:
    (low, high), size = model.extent, len(model.max_step)
    margin = -1.7 * math.log(epsilon(low))
    span = line_rule.Span(
        jnp.full(2, (low + high) / 2), jnp.full(2, (high - low) / 2 + 3), low - margin, high + margin
    )

    def evaluate(t: jax.Array, last: line_rule.Rule[Any]) -> Any:
        known = jnp.where(jnp.isfinite(last.log_density)[:, None], last.found[0], 0)
        starts = jax.vmap(lambda column: jnp.interp(t, last.nodes, column), 1, 1)(known)
        return lax.stop_gradient(_each(functools.partial(_conditional, model), cells, starts, t))

    zeros = jnp.zeros((count, size, size), low.dtype)
    nodes = jnp.arange(count, dtype=low.dtype)
    return line_rule.place(evaluate, span, line_rule.Rule(nodes, nodes, nodes, (zeros.sum(axis=2), zeros)))


def _normal_at(mode: jax.Array, local: newton.Expansion) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """The log integral, mean and covariance of the normal that fits at a mode."""
    if not len(mode):
        return -local.value, (mode, local.hessian)
    covariance, log_determinant = solve_positive(local.hessian, jnp.eye(len(mode), dtype=mode.dtype))
    return (len(mode) * LOG_2PI - log_determinant) / 2 - local.value, (mode, covariance)


def _conditional(model: Hierarchy, start: jax.Array, t: jax.Array) -> Any:
    if not len(start):
        return _normal_at(start, newton.Expansion(-model.log_joint(start, t), start, jnp.outer(start, start)))
    box = newton.Box.unbounded(start, 0)._replace(max_step=model.max_step)

    def advance(state: tuple[newton.Run, newton.Expansion]) -> tuple[newton.Run, newton.Expansion]:
        local = model.expand(state[0].found.point, t)
        return state[0].advance(lambda _: local.value, local, box, None), local

    def going(state: tuple[newton.Run, newton.Expansion]) -> jax.Array:
        found = state[0].found
        return ~found.converged & (found.steps < _MOST_STEPS) & jnp.isfinite(found.point.sum())

    first = newton.Run.start(start, None), newton.Expansion(t, start, jnp.outer(start, start))
    run, local = lax.while_loop(going, advance, first)
    return _normal_at(run.found.point, local)


def _follow(model: Hierarchy, mode: jax.Array, t: jax.Array) -> Any:
    """`_conditional`, at a mode that is known, with derivatives in the model."""

    def function(inner: jax.Array) -> jax.Array:
        return -model.log_joint(inner, t)

    if len(mode):
        mode = newton.implicit(function, mode, jnp.ones(len(mode), bool))
    return _normal_at(mode, newton.expand(function, mode))


def _inner_grids(
    model: Hierarchy, t: jax.Array, modes: jax.Array, covariances: jax.Array, level: int, cells: int
) -> tuple[jax.Array, jax.Array]:
    """At each t, the inner nodes and their log masses."""
    size = modes.shape[1]
    count, spacing = _INNER_RULES[size][level]
    x = np.array(list(itertools.product(spacing * (np.arange(count) - count // 2), repeat=size))) / _KNEE
    roots = square_root(covariances)
    inner = modes[:, None] + matmul((_KNEE * np.sinh(x)).astype(t.dtype), roots.mT)
    log_steps = np.log(spacing * np.cosh(x)).sum(axis=1).astype(t.dtype)

    log_joint = _each(model.log_joint, cells, inner.reshape(-1, size), jnp.repeat(t, len(x))).reshape(
        len(t), -1
    )
    log_joint += log_steps + jnp.log(jnp.diagonal(roots, axis1=1, axis2=2)).sum(axis=1, keepdims=True)
    usable = jnp.isfinite(log_joint)
    return jnp.where(usable[..., None], inner, modes[:, None]), jnp.where(usable, log_joint, -jnp.inf)


def _aliasing(log_weights: jax.Array, size: int) -> jax.Array:
    """The relative error of each of some sums over a grid that has `size` inner axes."""
    weights = jax.nn.softmax(log_weights, axis=(1, 2))
    masses = weights.sum(axis=2)
    error = line_rule.aliasing(masses)
    for axis in range(size):
        count = round(weights.shape[2] ** (1 / size))
        along = weights.reshape(*masses.shape, count**axis, count, -1).sum(axis=(2, 4)) / masses[..., None]
        error += jnp.nansum(
            masses * (line_rule.aliasing(along) + (along[..., 0] + along[..., -1]) / 10), axis=1
        )
    return error
