"""Fits of mixed models for counts and amounts: a maximum of the likelihood, and nodes about a mode."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.loops import map_stacked, select, while_loop
from jaxbayes.core.precision import epsilon
from jaxbayes.core.records import on_host
from jaxbayes.inference.mixed import nodes, search
from jaxbayes.inference.mixed.approximation import Approximation, State, Sweep
from jaxbayes.inference.mixed.charts import Cholesky
from jaxbayes.inference.mixed.moments import Moments
from jaxbayes.inference.mixed.pattern import Pattern
from jaxbayes.inference.mixed.problem import Problem
from jaxbayes.inference.mixed.responses import Response, outcomes_of
from jaxbayes.inference.mixed.sites import Sites
from jaxbayes.inference.mixed.start import start
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics import newton
from jaxbayes.numerics.anderson import Step, fixed_point
from jaxbayes.numerics.linear import diagonal, matmul, matvec

_MOST_SWEEPS, _SWEEPS_PER_TURN, _SWEEPS_PER_NODE = 200, 20, 20
_NEAR = 0.7  # the size of a step below which acceleration starts
_ROUGH, _AT_A_NODE = 0.3, 0.1  # tolerances, for the start and for a node
_DAMPING = 1.0  # a curvature that keeps steps short along a ridge
_MOST_LAG = 0.2  # in the log of an sd
_NEGLIGIBLE = 0.01  # an sd, over the error of an average level's own estimate
_LARGEST_UNIT = 0.08  # of the prior's sd. A larger one inflates small variances, which lowers the intercept
_UNSOUND = 50  # how far below the mode a node counts, if it is out of bounds or its sites do not settle
_SAMPLED_ROWS = 2**14  # how many rows guide the acceleration
_TRACED_SD = 3.0  # the largest sd of η that a traced quadrature allows for


class Found(NamedTuple):
    """Where a search stopped."""

    sweep: Sweep
    converged: Any
    is_singular: Any


def maximise(data: Any, response: Response, pattern: Pattern, chart: Cholesky, method: str) -> Found:
    """Find the maximum or the mode, starting from penalised quasi-likelihood."""
    rows = outcomes_of(data, response, pattern.design.complete)
    offset, fixed = (np.asarray(x, rows.total.dtype) for x in (pattern.design.offset, pattern.design.fixed))
    rows, sites, coordinates = start(response, rows, fixed, offset)
    working, weights = sites.floored().as_normal(rows.is_used)
    problem = Problem.of(pattern, rows.is_used * (working - offset), weights, method == "bayes", False)
    # Where levels say almost nothing, their errors are no scale for a prior.
    units = [xp.minimum(x, _LARGEST_UNIT * response.prior_sd) for x in problem.units]
    problem = dataclasses.replace(problem, units=units)
    chart = chart.along([x.astype(fixed.dtype) for x in chart.axes])
    model = Approximation(problem, chart, response, rows, offset)
    largest = 1e6 if response.is_linear else _unit_variances(model)
    variances = xp.minimum(search.moment_estimates(problem), largest)
    point = xp.concatenate([chart.at_variances(variances), coordinates]).astype(fixed.dtype)
    sweep, _ = _descend(model, State(sites, None, point), _ROUGH, 2 * _SWEEPS_PER_TURN, False)
    skew = xp.zeros_like(weights) if method == "laplace" else None
    state = State(sweep.update.sites, skew, sweep.state.point)

    # A drift that hardly fades lies on a ridge, along which more digits mean nothing.
    is_loose = pattern.method == "iterative" or pattern.histories
    tolerance = max(1e-2 if method == "bayes" else 2e-3 if is_loose else 5e-5, epsilon(point) ** 0.4)
    if method != "laplace":
        model = dataclasses.replace(model, nodes=_node_count(sweep))
    if chart.has_covariances:
        model, state = _with_principal_axes(model, state, tolerance)
    while True:
        sweep, converged = _descend(model, state, tolerance, _MOST_SWEEPS, method != "bayes")
        state, is_coarse = sweep.state, 0 < model.nodes < _node_count(sweep)
        if is_coarse:
            model = dataclasses.replace(model, nodes=_node_count(sweep))
        elif not search.needs_more_draws(problem, sweep.solution):
            break
    if method == "bayes":
        return Found(sweep, converged, False)
    point, is_singular = search.on_boundary(problem, model.chart, sweep.point, _NEGLIGIBLE)
    if not on_host(point) or is_singular:
        sweep = Sweep(model, sweep.state._replace(point=xp.concatenate([point, sweep.coordinates])))
    return Found(sweep, converged, is_singular)


def _unit_variances(model: Approximation) -> jax.Array:
    """Each term's Γ at an sd of 1 on the link's scale, beyond which the first sites say little."""
    pairs = zip(model.problem.units, model.chart.sizes, strict=True)
    return xp.stack([unit**-2 for unit, sizes in pairs for _ in range(sum(sizes))])


def _node_count(sweep: Sweep) -> int:
    """Enough quadrature nodes for the widest η. Each count compiles a kernel, so counts go by doubling."""
    sd = np.sqrt(np.nan_to_num(sweep.variance.max())) if on_host(sweep.state) else _TRACED_SD
    per_sd = 2.2 if sweep.model.problem.pattern.has_one_effect else 0.6
    tens = 0 if sweep.model.response.is_linear else sd * per_sd
    return 10 * 2 ** min(math.ceil(math.log2(max(tens, 1))), 4)


def _descend(
    model: Approximation, state: State, tolerance: float, most: int, is_differentiable: bool
) -> tuple[Sweep, Any]:
    box = model.box

    def step(sweep: Sweep) -> Step[State]:
        local, point = sweep.expansion, sweep.state.point
        free = box.free(point, xp.stop_gradient(local.gradient))
        hessian = xp.stop_gradient(local.hessian) + _DAMPING * cov.identity_like(local.hessian)
        direction = newton.newton_direction(local.gradient, hessian, free)
        moved = box.clip(point + xp.clip(direction, -box.max_step, box.max_step))
        residual, size = _site_changes(sweep)
        # Waiting restarts the acceleration, which a likelihood needs to cross its flat stretches.
        waits = _lag(sweep) > _MOST_LAG if model.problem.restricted else np.False_
        moved = xp.where(waits, point, moved)
        result = State(sweep.update.sites, sweep.skew, moved)
        size = xp.maximum(size, xp.where(waits, _MOST_LAG, abs(moved - point).max()))
        return Step(result, xp.concatenate([moved - point, residual]), size, (size < _NEAR) & ~waits)

    return _iterate(model, step, state, tolerance, most, is_differentiable)


def _lag(sweep: Sweep) -> jax.Array:
    """About the error in a Newton step that comes from the sites' weights being out of date.

    Where most levels have no event, it can be many times the last step, so the point must wait for the sites.
    """
    pattern, variance = sweep.model.problem.pattern, sweep.variance
    df = matmul(variance, sweep.model.rows.is_used * sweep.sites.weight)
    information = _DAMPING + 2 * df**2 / pattern.effect_count
    return xp.stop_gradient(abs(matmul(variance, sweep.changes()[1])) / information)


def _iterate(
    model: Approximation,
    step: Callable[[Sweep], Step[State]],
    state: State,
    tolerance: float,
    most: int,
    is_differentiable: bool,
) -> tuple[Sweep, Any]:
    """The sweep at a fixed point of the step. The weights are mixed as logs, which keeps them positive."""
    latest: list[tuple[State, Sweep]] = []
    box = model.box

    def in_logs(state: State) -> State:
        return state._replace(sites=state.sites._replace(weight=xp.log(state.sites.floored().weight)))

    def sweep_at(logs: State) -> Sweep:
        if not (latest and latest[0][0] is logs):
            latest.clear()  # which frees its memory first
            sites = logs.sites._replace(weight=xp.exp(logs.sites.weight))
            latest.append((logs, Sweep(model, State(sites, logs.skew, box.clip(logs.point)))))
        return latest[0][1]

    def advance(logs: State) -> Step[State]:
        found = step(sweep_at(logs))
        return found._replace(result=in_logs(found.result))

    def trust(now: State, plain: State, mixed: State) -> Any:
        """An accelerated step may not reverse the plain one, or go far beyond it."""
        is_onward = ((mixed.point - now.point) * (plain.point - now.point)).sum() >= 0
        leap = xp.maximum(
            abs(mixed.point - plain.point).max() / 0.5,
            abs(mixed.sites.centre - plain.sites.centre).max() / model.response.prior_sd,
        )
        return (is_onward | (abs(plain.point - now.point).max() < 1e-2)) / xp.maximum(leap, 1)

    found = fixed_point(advance, trust, in_logs(state), tolerance, most)
    point = found.point if is_differentiable or on_host(found) else xp.stop_gradient(found.point)
    return sweep_at(point), found.converged


def _site_changes(sweep: Sweep) -> tuple[jax.Array, jax.Array]:
    """The relative changes in a sample of the sites, and the size of all the changes."""
    weight, (slope, bend) = sweep.sites.weight, sweep.changes()
    changes = slope / (xp.sqrt(weight) + weight), bend / (weight + abs(bend))
    sample = xp.concatenate([x[:: len(x) // _SAMPLED_ROWS + 1] for x in changes])
    sample = sample * (2 / len(sample)) ** 0.5
    largest = xp.maximum(*(xp.maximum(x.max(), -x.min()) for x in changes))
    return sample, xp.maximum(xp.sqrt((sample**2).sum()), largest / 10)


def _with_principal_axes(model: Approximation, state: State, tolerance: float) -> tuple[Approximation, State]:
    """Search in turns, each along the principal axes that the last one found."""
    size = model.chart.size

    def along(axes: list[jax.Array]) -> Approximation:
        return dataclasses.replace(model, chart=model.chart.along(axes))

    def turn(last: tuple[Any, ...]) -> tuple[Any, ...]:
        turns, axes, state, _ = last
        axes, point = along(axes).chart.principal(state.point[:size])
        state = state._replace(point=xp.concatenate([point, state.point[size:]]).astype(state.point.dtype))
        sweep, converged = _descend(along(axes), state, max(tolerance, 1e-2), _SWEEPS_PER_TURN, False)
        return xp.stop_gradient((turns + 1, axes, sweep.state, converged))

    first = 0, model.chart.axes, state, np.False_
    _, axes, state, _ = while_loop(lambda x: ((x[0] < 2) | ~x[3]) & (x[0] < 6), turn, first)
    return along(axes), state


def integrate(mode: Sweep) -> tuple[jax.Array, Moments, jax.Array]:
    """The nodes' weights and moments, and the curvature that placed them.

    The sites change with the point, which flattens the posterior. So the curvature comes from differences of
    gradients with converged sites. The differences of those sites give each node a start.
    """
    model, state, box = mode.model, xp.stop_gradient(mode.state), mode.model.box
    size, first_sites = len(state.point), xp.stop_gradient(mode.update.sites)
    lengths = xp.minimum(xp.rsqrt(diagonal(xp.stop_gradient(mode.expansion.hessian))), 0.5)
    lengths = xp.where(state.point + lengths > box.upper, -lengths, lengths)

    def moved(axis: jax.Array) -> tuple[jax.Array, Sites]:
        sweep, _ = _settled(model, State(first_sites, None, state.point + lengths * axis), _AT_A_NODE / 2)
        return xp.stop_gradient((sweep.expansion.gradient, sweep.update.sites))

    origin_and_axes: Any = np.eye(size + 1, size, -1, lengths.dtype)
    gradients, sites = map_stacked(moved, origin_and_axes, state)
    hessian = cov.symmetric((gradients[1:] - gradients[0]) / lengths[:, None])
    mode_sites, slopes = Sites(*(x[0] for x in sites)), Sites(*(x[1:] - x[0] for x in sites))
    axes, unsound = (
        nodes.proposal_axes(hessian),
        xp.stop_gradient((mode.log_density - _UNSOUND, moments(mode))),
    )
    # The search's tolerance can be several sds of a narrow axis, so one more Newton step centres the nodes.
    centre = matvec(axes, xp.where(box.free(state.point, gradients[0]), -gradients[0], 0))

    def at(score: jax.Array) -> tuple[jax.Array, Moments]:
        point = box.clip(wanted := state.point + matvec(axes, centre + score))
        shares = (point - state.point) / lengths
        shares = shares / (1 + (shares**2 * lengths**2).sum())  # far out, the sites level off
        guess = jax.tree.map(lambda own, x: own + shares @ x, mode_sites, slopes)
        guess = guess._replace(weight=xp.maximum(guess.weight, mode_sites.weight / 4))
        sweep, is_settled = _settled(model, State(guess, None, point), _AT_A_NODE)
        is_sound = is_settled & (point == wanted).all()
        return select(is_sound, (sweep.log_density, moments(sweep)), unsound)

    # A posterior that a bound cuts short is far from normal, however narrow it is.
    variances, room = (axes**2).sum(axis=1), xp.minimum(state.point - box.lower, box.upper - state.point)
    variances = xp.where(room**2 < 9 * variances, np.inf, variances)
    lattice = nodes.Lattice.of(model.problem.pattern, variances, min(16 * (size + 2), 128))
    return *lattice.integrate(at, state), hessian


def moments(sweep: Sweep) -> Moments:
    """The sweep's posterior moments. For Laplace's method, the effects are their modes."""
    return Moments.of(sweep.solution, sweep.solution.noise, sweep.coordinates, sweep.shift)


def _settled(model: Approximation, state: State, tolerance: float) -> tuple[Sweep, Any]:
    """Iterate the sites with the point held. The tolerance is on the root of the log likelihood's error."""

    def step(sweep: Sweep) -> Step[State]:
        (slope, bend), (residual, size) = sweep.changes(), _site_changes(sweep)
        error = xp.sqrt((sweep.variance * (slope**2 + sweep.variance * bend**2 / 2)).sum() / 2)
        result = State(sweep.update.sites, None, state.point)
        return Step(result, residual, xp.maximum(error, 3 * size), np.True_)

    return _iterate(model, step, state, tolerance, _SWEEPS_PER_NODE, True)
