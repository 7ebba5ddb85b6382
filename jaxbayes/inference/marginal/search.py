"""The global minimum of an objective.

The likelihood can have two maxima in the prior's spread. A scan walks up a grid of spreads from zero and
keeps the two lowest dips of the profiled objective, and Newton's method then starts from each.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxbayes.core import xp
from jaxbayes.core.blocks import map_blocks
from jaxbayes.core.loops import branch, select, while_loop
from jaxbayes.core.precision import epsilon
from jaxbayes.core.programs import jit, static_in
from jaxbayes.core.records import is_traced
from jaxbayes.inference.marginal.objective import Objective
from jaxbayes.numerics import newton
from jaxbayes.numerics.covariance import outer
from jaxbayes.numerics.linear import matvec
from jaxbayes.numerics.newton import Box, Expansion, Minimum, Optimizer, Run

_SPACING = 0.8  # in u. Two maxima need precisions that differ by far more than this.
_MOST_INTERVALS = 48
_SETTLED = 1e-3
_DECISIVE = 25.0  # log likelihood by which a sample's one peak must beat both ends of the scan
_THINNING = 32  # rows for each one in a sample
_FIRST_ORDER_STARTS = 16


class Solution(NamedTuple):
    """The global minimum, and by how much it beats the ends of the scan, or -1 if there is a second one."""

    found: Minimum
    margin: Any


def solve(objective: Objective, optimizer: Optimizer = None) -> Solution:
    """The global minimum. The result is not differentiable."""
    if is_traced(objective):
        objective = jax.lax.stop_gradient(objective)
    if optimizer is not None:
        return _by_optimizer(objective, optimizer)
    if objective.parametrisation.per_row:
        return _compiled_search(objective)
    return _search(objective) if is_traced(objective) else _coarse_to_fine(objective)


def _coarse_to_fine(objective: Objective) -> Solution:
    """Search a sample of many rows, and finish on all of them, unless the sample leaves a doubt."""
    model = objective.parametrisation
    if objective.length <= 4 * model.least_sample or model.status:
        return _search(objective)
    size = max(len(objective.rows) // _THINNING, model.least_sample)
    rough, margin = _coarse_to_fine(sample := objective.sample(size))
    # Frequencies are no evidence that a sample is typical.
    if not (rough.converged and margin * min(model.size * size / len(objective.rows), size) > _DECISIVE):
        return _search(objective)

    start = model.restart(rough.point)
    expand = (
        _quasi_newton(objective, sample.expand(start).hessian) if model.costly_hessian else objective.expand
    )
    found = newton.minimise(expand, start, model.box)[0]
    alike = abs(found.value - rough.value) < max(0.1, 6 / math.sqrt(size))
    if found.converged and alike and abs(found.point[-1] - start[-1]) < 0.5:
        return Solution(found, margin)
    return _search(objective)


def _quasi_newton(objective: Objective, hessian: jax.Array) -> Callable[[jax.Array], Expansion]:
    """Concrete expansions at successive points. The Hessian starts from a guess, and gets BFGS updates."""
    model, seen = objective.parametrisation, []

    def expand(point: jax.Array) -> Expansion:
        nonlocal hessian
        value, gradient = (-x / model.size for x in model.gradient(objective, point))
        seen.append(np.stack([point, gradient]))
        step, change = seen[-1] - seen[-2:][0]
        if step @ change > 0 and step @ (expected := hessian @ step) > 0:
            hessian = hessian + outer(change) / (step @ change) - outer(expected) / (step @ expected)
        return Expansion(value, gradient, hessian)

    return expand


def _search(objective: Objective) -> Solution:
    """One loop does the scan and the runs, so that a trace holds one copy of the objective, and so that
    under vmap no fit waits for another to change phase.
    """
    model = objective.parametrisation
    if model.top is None:
        return _from_each_start(objective)
    state = while_loop(
        lambda state: ~state.finished,
        lambda state: state.advance(objective.expand(state.point), model.box, model.patience),
        _MinimumSearch.start(model.starts[0], model.top, model.box),
    )
    margin = xp.minimum(state.scan.at_zero, state.scan.last.value) - state.found.value
    return Solution(state.found, xp.where(state.runs_done == 1, margin, -1))


_compiled_search = jit(_search)


def _from_each_start(objective: Objective) -> Solution:
    model = objective.parametrisation

    def run(start: jax.Array) -> Minimum:
        return jax.tree.map(lambda x: x[None], newton.minimise(objective.expand, start[0], model.box)[0])

    runs = map_blocks(run, model.starts, len(model.starts), 1)
    # Among runs that reached the same minimum, take one that converged.
    best = xp.argmin(runs.value + xp.where(runs.converged, 0, epsilon(runs.value) ** 0.5))
    return Solution(jax.tree.map(lambda x: x[best], runs), xp.where(xp.ptp(runs.value) < 1e-6, np.inf, -1))


@static_in(jit, "optimizer")
def _by_optimizer(objective: Objective, optimizer: optax.GradientTransformation) -> Solution:
    """From the best start, or the best of some spreads."""
    model, starts = objective.parametrisation, objective.parametrisation.starts
    if model.top is not None:
        spreads = jnp.linspace(0, model.top, _FIRST_ORDER_STARTS)
        starts = jnp.tile(starts, (len(spreads), 1)).at[:, -1].set(spreads)
    best = jnp.nanargmin(jax.lax.map(objective.value, starts)) if len(starts) > 1 else 0
    return Solution(newton.descend(objective.value, starts[best], model.box, optimizer), 0.0)


class _Profile(NamedTuple):
    """The objective at one spread, with the other coordinates at their best."""

    point: jax.Array
    value: jax.Array
    slope: jax.Array

    @classmethod
    def near(cls, point: jax.Array, local: Expansion, box: Box) -> _Profile:
        free = box.free(point, local.gradient, local.hessian) & ~_is_spread(point)
        step = newton.limit(newton.newton_direction(local.gradient, local.hessian, free), box.max_step)
        step = box.clip(point + step) - point
        gradient = local.gradient + matvec(local.hessian, step)
        return cls(point + step, local.value + ((local.gradient + gradient) * step).sum() / 2, gradient[-1])


def _is_spread(point: jax.Array) -> np.ndarray:
    return np.arange(len(point)) == len(point) - 1


class _Scan(NamedTuple):
    last: _Profile
    at_zero: jax.Array
    best: _Profile
    second: _Profile

    def visit(self, here: _Profile, is_first: jax.Array, is_last: jax.Array) -> _Scan:
        last = self.last
        here = select(xp.isfinite(here.value + here.point.sum()), here, last._replace(slope=abs(last.slope)))
        # A dip is where the slope turns upwards, or at an end towards which the profile falls.
        turns = (last.slope < 0) & (here.slope >= 0)
        move = last.slope / (last.slope - here.slope) * (here.point - last.point)
        between = _Profile(last.point + move, last.value + last.slope * move[-1] / 2, here.slope)
        dip = select(turns & ~is_first, between, here)
        found = turns | (is_last & (here.slope < 0))
        beats_best, beats_second = (found & (dip.value < rival.value) for rival in (self.best, self.second))
        return _Scan(
            last=here,
            at_zero=select(is_first, here.value, self.at_zero),
            best=select(beats_best, dip, self.best),
            second=select(beats_best, self.best, select(beats_second, dip, self.second)),
        )


class _MinimumSearch(NamedTuple):
    """A search under way. It asks for the expansion at one `point` after another, until it is `finished`."""

    spacing: jax.Array
    intervals: jax.Array
    visits: jax.Array
    waited: jax.Array
    scan: _Scan
    run: Run
    runs_done: jax.Array
    found: Minimum

    @classmethod
    def start(cls, point: jax.Array, top: jax.Array, box: Box) -> _MinimumSearch:
        zero, run = xp.zeros_like(top), Run.start(point, box)
        intervals = xp.minimum(xp.ceil(top / _SPACING), _MOST_INTERVALS)
        nothing = _Profile(point, zero + np.inf, zero - 1)
        scan = _Scan(nothing, zero, nothing, nothing)
        return cls(top / xp.maximum(intervals, 1), intervals, zero, zero, scan, run, zero, run.found)

    @property
    def is_scanning(self) -> jax.Array:
        return self.visits <= self.intervals

    @property
    def point(self) -> jax.Array:
        last = self.scan.last.point
        return select(
            self.is_scanning,
            xp.where(_is_spread(last), self.spacing * self.visits, last),
            self.run.found.point,
        )

    @property
    def finished(self) -> jax.Array:
        """Whether each dip has had its run."""
        return self.runs_done > xp.isfinite(self.scan.second.value).astype(self.runs_done.dtype)

    def advance(self, local: Expansion, box: Box, patience: int) -> _MinimumSearch:
        return branch(
            self.is_scanning, lambda: self._visit(local, box, patience), lambda: self._step(local, box)
        )

    def _visit(self, local: Expansion, box: Box, patience: int) -> _MinimumSearch:
        here = _Profile.near(self.point, local, box)
        scan = self.scan.visit(here, self.visits == 0, self.visits == self.intervals)
        moved = self._replace(visits=self.visits + 1, scan=scan, run=self.run.moved_to(scan.best.point))
        # Coefficients start far from their best, so the scan sets off only once they have settled.
        waits = (self.visits == 0) & (local.value - here.value > _SETTLED) & (self.waited < patience)
        settling = self.scan._replace(last=self.scan.last._replace(point=here.point))
        return select(waits, self._replace(waited=self.waited + 1, scan=settling), moved)

    def _step(self, local: Expansion, box: Box) -> _MinimumSearch:
        run = self.run.advance(local, box)

        def next_run() -> _MinimumSearch:
            improves = (self.runs_done == 0) | (run.found.value < self.found.value)
            return self._replace(
                run=Run.start(self.scan.second.point, box),
                runs_done=self.runs_done + 1,
                found=select(improves, run.found, self.found),
            )

        return branch(run.finished(), next_run, lambda: self._replace(run=run))
