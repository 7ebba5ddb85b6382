"""Bounded minimisation with optax, and a Newton method written as an optax transformation."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxbayes.core.loops import select
from jaxbayes.core.precision import epsilon
from jaxbayes.numerics.linear import diagonal, matvec, restrict, solve_convexified
from jaxbayes.numerics.roots import with_slope

Scalar = Callable[[jax.Array], jax.Array]
Optimizer: TypeAlias = optax.GradientTransformation | None
"""None stands for `newton()`."""

_NEWTON_STEPS = 100
_FIRST_ORDER_STEPS = 10_000


class Expansion(NamedTuple):
    """A function's value and first two derivatives at a point."""

    value: jax.Array
    gradient: jax.Array
    hessian: jax.Array

    def polynomial(self, here: jax.Array) -> Scalar:
        """The quadratic with this expansion at a point."""
        return lambda x: (
            self.value + jnp.sum((x - here) * (self.gradient + matvec(self.hessian, x - here) / 2))
        )


class Box(NamedTuple):
    """Bounds on each coordinate, and the longest sensible step in it. Equal bounds hold it."""

    lower: jax.Array
    upper: jax.Array
    max_step: jax.Array

    @classmethod
    def unbounded(cls, like: jax.Array, max_step: float) -> "Box":
        """A box that limits only the length of a step."""
        return cls(*(jnp.full_like(like, x) for x in (-jnp.inf, jnp.inf, max_step)))

    def clip(self, point: jax.Array) -> jax.Array:
        """The nearest point within the bounds."""
        return jnp.clip(point, self.lower, self.upper)

    def free(self, point: jax.Array, local: Expansion) -> jax.Array:
        """The coordinates that matter and are not pressed against a bound."""
        slope = local.gradient
        pressed = ((point <= self.lower) & (slope >= 0)) | ((point >= self.upper) & (slope <= 0))
        return ~pressed & ((slope != 0) | (diagonal(local.hessian) != 0))


class Minimum(NamedTuple):
    """Where a minimisation stopped."""

    point: jax.Array
    value: jax.Array
    gradient_norm: jax.Array
    free: jax.Array
    converged: jax.Array
    steps: jax.Array


def expand(function: Scalar, point: jax.Array) -> Expansion:
    """The expansion of a scalar function, by automatic differentiation."""

    if point.shape == (1,):  # forward mode is far less code, and keeps no arrays
        (value, slope), (_, bend) = with_slope(with_slope(function))(point)
        return Expansion(value, slope[None], bend[None, None])

    def gradient(x: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        value, slope = jax.value_and_grad(function)(x)
        return slope, (value, slope)

    hessian, (value, slope) = jax.jacfwd(gradient, has_aux=True)(point)
    return Expansion(value, slope, hessian)


def newton_direction(local: Expansion, free: jax.Array) -> jax.Array:
    """The Newton step in the free coordinates. It descends even where the function is not convex."""
    return -solve_convexified(restrict(local.hessian, free), jnp.where(free, local.gradient, 0))


def limit(step: jax.Array, max_step: jax.Array) -> jax.Array:
    """The step, shortened if any coordinate of it is too long."""
    return step / jnp.maximum(1, jnp.max(abs(step) / max_step))


class _NewtonState(NamedTuple):
    anchor: jax.Array
    value: jax.Array
    step: jax.Array
    expected_gain: jax.Array


def newton() -> optax.GradientTransformationExtraArgs:
    """Newton's method with backtracking. It needs the extra arguments that `Run.advance` passes.

    A step that made matters worse is shortened by the next update, so the caller's loop holds
    the only evaluation of the objective, which halves the time to compile it.
    """

    def init(params: Any) -> _NewtonState:
        return _NewtonState(
            params, jnp.array(jnp.inf, params.dtype), jnp.zeros_like(params), jnp.ones((), params.dtype)
        )

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, _NewtonState]:
        # Longer steps are allowed far out, so that a distant optimum is reached in few of them.
        value, step = extra["value"], limit(extra["direction"], extra["box"].max_step * (1 + abs(params) / 8))
        # Values cannot confirm a gain that is as small as their rounding error.
        imperceptible = state.expected_gain < epsilon(value) ** 0.6 * (1 + abs(value))
        accept = jnp.isfinite(value + step.sum()) & ((value <= state.value) | imperceptible)
        shorter = state._replace(step=state.step / 4, expected_gain=state.expected_gain / 4)
        state = select(accept, _NewtonState(params, value, step, -jnp.sum(updates * step)), shorter)
        return state.anchor + state.step - params, state

    return optax.GradientTransformationExtraArgs(init, update)


class Run(NamedTuple):
    """A minimisation under way, of a function whose values are of order one, such as a mean.

    Whichever optimiser moves the point, the test of convergence is that the Newton step is so
    short that taking it leaves only rounding error.
    """

    found: Minimum
    step_size: jax.Array
    state: Any

    @classmethod
    def start(cls, point: jax.Array, optimizer: Optimizer) -> "Run":
        """The state before the first step."""
        far = jnp.array(jnp.inf, point.dtype)
        found = Minimum(
            point, far, far, jnp.ones(point.shape, bool), jnp.array(False), jnp.zeros((), jnp.int32)
        )
        return cls(found, far, _transformation(optimizer).init(point))

    def finished(self, optimizer: Optimizer) -> jax.Array:
        """Whether it has converged or run out of steps."""
        return self.found.converged | (
            self.found.steps >= (_NEWTON_STEPS if optimizer is None else _FIRST_ORDER_STEPS)
        )

    def advance(self, function: Scalar, local: Expansion, box: Box, optimizer: Optimizer) -> "Run":
        """Take one step, given the expansion at the current point."""
        point, tolerance = self.found.point, epsilon(local.value) ** 0.42
        free = box.free(point, local)
        gradient = jnp.where(free, local.gradient, 0)
        direction = newton_direction(local, free)
        gain = -jnp.sum(gradient * direction)
        size = jnp.maximum(jnp.sqrt(abs(gain)), jnp.max(abs(direction) / box.max_step))
        # Rounding can set a floor above the tolerance; steps then stop shrinking.
        stalled = (size < tolerance**0.5) & (size >= self.step_size) & (gain < 100 * tolerance**2)
        converged = jnp.isfinite(local.value) & ((size < tolerance) | stalled)
        updates, state = _transformation(optimizer).update(
            gradient,
            self.state,
            point,
            value=local.value,
            grad=gradient,
            value_fn=lambda x: function(box.clip(x)),
            **({"direction": direction, "box": box} if optimizer is None else {}),
        )
        point = box.clip(point + jnp.where(converged, direction, updates))
        norm = jnp.sqrt(jnp.sum(gradient**2))
        return Run(Minimum(point, local.value, norm, free, converged, self.found.steps + 1), size, state)


def minimise(
    function: Scalar,
    expansion: Callable[[jax.Array], Expansion],
    start: jax.Array,
    box: Box,
    optimizer: Optimizer = None,
) -> Minimum:
    """The minimum nearest to the start. The result is not differentiable."""
    start, box = lax.stop_gradient((start, box))

    def advance(run: Run) -> Run:
        return lax.stop_gradient(run.advance(function, expansion(run.found.point), box, optimizer))

    return lax.while_loop(lambda run: ~run.finished(optimizer), advance, Run.start(start, optimizer)).found


def _transformation(optimizer: Optimizer) -> optax.GradientTransformationExtraArgs:
    return newton() if optimizer is None else optax.with_extra_args_support(optimizer)


def implicit(function: Scalar, found: jax.Array, free: jax.Array) -> jax.Array:
    """A minimiser over the free coordinates, differentiable to any order in what the function closes over."""

    def stationarity(point: jax.Array) -> jax.Array:
        gradient = jax.grad(function)(jnp.where(free, point, found))
        return jnp.where(free, gradient, point - found)

    def tangent_solve(linear: Scalar, y: jax.Array) -> jax.Array:
        return jnp.linalg.solve(jax.jacfwd(linear)(jnp.zeros(y.shape, y.dtype)), y)

    return lax.custom_root(stationarity, found, lambda _, point: point, tangent_solve)
