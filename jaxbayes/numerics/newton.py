"""Bounded minimisation with optax, and Newton's method as an optax transformation.

Points have their coordinates on the last axis. Any axes in front are independent problems.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxbayes.core import xp
from jaxbayes.core.loops import select, update_where, while_loop
from jaxbayes.core.precision import epsilon
from jaxbayes.numerics.linear import diagonal, matvec, restrict, solve_convexified
from jaxbayes.numerics.roots import with_slope

Scalar = Callable[[jax.Array], jax.Array]
type Optimizer = optax.GradientTransformation | None
"""None stands for `newton`."""

NEWTON_STEPS = 100
_FIRST_ORDER_STEPS = 10_000


class Expansion(NamedTuple):
    """A function's value and first two derivatives at a point."""

    value: jax.Array
    gradient: jax.Array
    hessian: jax.Array

    def polynomial(self, here: jax.Array) -> Scalar:
        """The quadratic with this expansion at a point."""
        return lambda x: self.value + _dot(x - here, self.gradient + matvec(self.hessian, x - here) / 2)

    def without_last(self) -> Expansion:
        """With the last coordinate held."""
        return Expansion(self.value, self.gradient[..., :-1], self.hessian[..., :-1, :-1])

    def scaled(self, factor: Any) -> Expansion:
        """That of a multiple of the function."""
        return Expansion(*(factor * part for part in self))


class Box(NamedTuple):
    """Bounds on each coordinate, and the longest sensible step in it. Equal bounds hold it."""

    lower: jax.Array
    upper: jax.Array
    max_step: jax.Array

    @classmethod
    def unbounded(cls, like: jax.Array, max_step: Any) -> Box:
        """A box that limits only the length of a step."""
        return cls(*(xp.full_like(like, x) for x in (-np.inf, np.inf, max_step)))

    def clip(self, point: jax.Array) -> jax.Array:
        """The nearest point within the bounds."""
        return xp.minimum(xp.maximum(point, self.lower), self.upper)

    def free(self, point: jax.Array, gradient: jax.Array, hessian: jax.Array | None = None) -> jax.Array:
        """The coordinates that are not pressed against a bound and, if the Hessian can tell, that matter."""
        pressed = ((point <= self.lower) & (gradient >= 0)) | ((point >= self.upper) & (gradient <= 0))
        return ~pressed if hessian is None else ~pressed & ((gradient != 0) | (diagonal(hessian) != 0))


class Minimum(NamedTuple):
    """Where a minimisation stopped."""

    point: jax.Array
    value: jax.Array
    gradient_norm: jax.Array
    free: jax.Array
    converged: jax.Array
    steps: jax.Array

    @classmethod
    def unknown(cls, point: jax.Array) -> Minimum:
        """Before the first step."""
        far = xp.full_like(point, np.inf, shape=point.shape[:-1])
        return cls(point, far, far, xp.ones_like(point, bool), far < 0, xp.zeros_like(far, np.int32))


def expand(function: Scalar, point: jax.Array) -> Expansion:
    """The expansion of a scalar function at one point, by automatic differentiation."""

    if point.shape == (1,):  # forward mode is far less code, and keeps no arrays
        (value, slope), (_, bend) = with_slope(with_slope(function))(point)
        return Expansion(value, slope[None], bend[None, None])

    def gradient(x: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        value, slope = jax.value_and_grad(function)(x)
        return slope, (value, slope)

    hessian, (value, slope) = jax.jacfwd(gradient, has_aux=True)(point)
    return Expansion(value, slope, hessian)


def differences(function: Scalar, points: jax.Array, step: Any) -> Expansion:
    """The expansion by central differences. The function gets a stencil of points for each one."""
    size = points.shape[-1]
    axes, (first, second) = np.eye(size, dtype=points.dtype), np.triu_indices(size, 1)
    directions = np.concatenate([axes, axes[first] + axes[second]])
    values = function(points[..., None, :] + step * np.concatenate([0 * axes[:1], directions, -directions]))
    here, (ahead, behind) = values[..., :1], xp.split(values[..., 1:], 2, axis=-1)
    # The bend along a direction v is vᵀ H v.
    to_hessian: Any = np.linalg.pinv(
        (directions[:, :, None] * directions[:, None]).reshape(len(directions), -1)
    )
    hessian = matvec(to_hessian, (ahead - 2 * here + behind) / step**2).reshape(*points.shape, size)
    return Expansion(here[..., 0], (ahead - behind)[..., :size] / (2 * step), hessian)


def newton_direction(gradient: jax.Array, hessian: jax.Array, free: jax.Array) -> jax.Array:
    """The Newton step in the free coordinates. It descends even where the function is not convex."""
    return -solve_convexified(restrict(hessian, free), xp.where(free, gradient, 0))


def limit(step: jax.Array, max_step: jax.Array) -> jax.Array:
    """The step, shortened if any coordinate of it is too long."""
    return step / xp.maximum(1, (abs(step) / max_step).max(axis=-1, keepdims=True))


class _Accepted(NamedTuple):
    """The last point that lowered the function, and the step to try from it."""

    point: jax.Array
    value: jax.Array
    step: jax.Array
    expected_gain: jax.Array


class NewtonState(NamedTuple):
    """The state of `newton`. The last three describe the point of the last update."""

    accepted: _Accepted
    free: jax.Array
    step_size: jax.Array
    converged: jax.Array


def newton(box: Box, tolerance: float | None = None) -> optax.GradientTransformationExtraArgs:
    """Newton's method with backtracking, within a box. `update` takes the `value` and the `hessian` too.

    A step that made matters worse is shortened by the next update, so it never evaluates the function.
    It has converged when both the root of a step's gain and its share of `max_step` are within the
    tolerance. By default that step then leaves only rounding error, in a function of order one.

    Example:
        >>> method, point = newton(Box.unbounded(np.zeros(1), 5.0)), np.zeros(1)
        >>> method.update(point - 3, method.init(point), point, value=np.float64(4.5), hessian=np.eye(1))[0]
        array([3.])
    """

    def init(params: Any) -> NewtonState:
        start = Minimum.unknown(params)
        accepted = _Accepted(params, start.value, xp.zeros_like(params), xp.ones_like(start.value))
        return NewtonState(accepted, start.free, start.value, start.converged)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, NewtonState]:
        value, hessian, last = extra["value"], extra["hessian"], state.accepted
        free, enough = box.free(params, updates, hessian), tolerance or epsilon(value) ** 0.42
        gradient, direction = xp.where(free, updates, 0), newton_direction(updates, hessian, free)
        gain = -_dot(gradient, direction)
        size = xp.maximum(xp.sqrt(abs(gain)), (abs(direction) / box.max_step).max(axis=-1))
        # Rounding can set a floor above the tolerance; steps then stop shrinking.
        stalled = (size < enough**0.5) & (size >= state.step_size) & (gain < 100 * enough**2)
        converged = xp.isfinite(value) & ((size < enough) | stalled)

        # Longer steps are allowed far out, so that a distant optimum is reached in few of them.
        step = limit(direction, box.max_step * (1 + abs(params) / 8))
        # Values cannot confirm a gain that is as small as their rounding error.
        imperceptible = last.expected_gain < epsilon(value) ** 0.6 * (1 + abs(value))
        accept = xp.isfinite(value + step.sum(axis=-1)) & ((value <= last.value) | imperceptible)
        shorter = last._replace(step=last.step / 4, expected_gain=last.expected_gain / 4)
        last = select(accept, _Accepted(params, value, step, -_dot(gradient, step)), shorter)
        target = select(converged, params + direction, last.point + last.step)
        return box.clip(target) - params, NewtonState(last, free, size, converged)

    return optax.GradientTransformationExtraArgs(init, update)


class Run(NamedTuple):
    """Newton's method under way."""

    found: Minimum
    state: NewtonState

    @classmethod
    def start(cls, point: jax.Array, box: Box) -> Run:
        """Before the first step."""
        return cls(Minimum.unknown(point), newton(box).init(point))

    def moved_to(self, point: jax.Array) -> Run:
        """A run that has not yet set off, with another start."""
        accepted = self.state.accepted._replace(point=point)
        return Run(self.found._replace(point=point), self.state._replace(accepted=accepted))

    def finished(self, most_steps: int = NEWTON_STEPS) -> jax.Array:
        """Whether it has converged, has run out of steps, or has no finite value to go on from."""
        is_lost = (self.found.steps > 0) & (self.state.accepted.value == np.inf)
        return self.found.converged | (self.found.steps >= most_steps) | is_lost

    def advance(self, local: Expansion, box: Box, tolerance: float | None = None) -> Run:
        """Take one step, given the expansion at the current point."""
        point, steps = self.found.point, self.found.steps + 1
        updates, state = newton(box, tolerance).update(
            local.gradient, self.state, point, value=local.value, hessian=local.hessian
        )
        norm = xp.sqrt(_dot(gradient := xp.where(state.free, local.gradient, 0), gradient))
        return Run(
            Minimum(box.clip(point + updates), local.value, norm, state.free, state.converged, steps), state
        )


def minimise(
    expansion: Callable[..., Expansion],
    start: jax.Array,
    box: Box,
    *arguments: jax.Array,
    tolerance: float | None = None,
    most_steps: int = NEWTON_STEPS,
) -> tuple[Minimum, jax.Array]:
    """The minimum nearest to the start, and the Hessian before the last step. They are not differentiable.

    `expansion` takes some of the points, and those problems' `arguments`.
    """
    start, box, arguments = xp.stop_gradient((start, box, arguments))

    def step(state: tuple[Run, jax.Array], *own: jax.Array) -> tuple[Run, jax.Array]:
        local = xp.stop_gradient(expansion(state[0].found.point, *own))
        return state[0].advance(local, box, tolerance), local.hessian

    run, hessian = while_loop(
        lambda state: ~state[0].finished(most_steps).all(),
        lambda state: update_where(~state[0].finished(most_steps), step, state, *arguments),
        (Run.start(start, box), xp.zeros_like(start, shape=start.shape + start.shape[-1:])),
    )
    return run.found, hessian


def descend(function: Scalar, start: jax.Array, box: Box, optimizer: optax.GradientTransformation) -> Minimum:
    """`minimise` by any optax optimiser, for one traced function of order one. It takes no Hessian."""
    start, box = lax.stop_gradient((start, box))
    optimizer, enough = optax.with_extra_args_support(optimizer), epsilon(start) ** 0.42

    def advance(state: tuple[Minimum, Any]) -> tuple[Minimum, Any]:
        last, point = state[0], state[0].point
        value, gradient = jax.value_and_grad(function)(point)
        gradient = jnp.where(free := box.free(point, gradient), gradient, 0)
        norm = jnp.sqrt(_dot(gradient, gradient))
        # No Newton step polishes the result, so it goes on for as long as that is quick.
        converged = (
            jnp.isfinite(value) & (norm < enough) & ((norm < enough / 1000) | (norm >= last.gradient_norm))
        )
        updates, inner = optimizer.update(
            gradient, state[1], point, value=value, grad=gradient, value_fn=lambda x: function(box.clip(x))
        )
        point = jnp.where(converged, point, box.clip(point + updates))
        return lax.stop_gradient((Minimum(point, value, norm, free, converged, last.steps + 1), inner))

    first = Minimum.unknown(start), optimizer.init(start)
    found = while_loop(lambda s: ~s[0].converged & (s[0].steps < _FIRST_ORDER_STEPS), advance, first)[0]
    return found._replace(converged=jnp.isfinite(found.value) & (found.gradient_norm < enough))


def implicit(function: Scalar, found: jax.Array, free: Any) -> jax.Array:
    """A minimiser over the free coordinates, differentiable to any order in what the function closes over."""

    def stationarity(point: jax.Array) -> jax.Array:
        gradient = jax.grad(function)(jnp.where(free, point, found))
        return jnp.where(free, gradient, point - found)

    def tangent_solve(linear: Scalar, y: jax.Array) -> jax.Array:
        return jnp.linalg.solve(jax.jacfwd(linear)(jnp.zeros(y.shape, y.dtype)), y)

    return lax.custom_root(stationarity, found, lambda _, point: point, tangent_solve)


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a * b).sum(axis=-1)
