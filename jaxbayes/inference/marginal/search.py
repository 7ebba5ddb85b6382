"""The global maximum of the marginal likelihood in the dispersion, which can have two.

A scan walks up a grid of dispersions from zero and keeps the two lowest dips of the profiled
objective. The optimiser then starts from each.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes.inference.marginal.objective import ScannedObjective
from jaxbayes.numerics.linear import matvec
from jaxbayes.numerics.newton import Box, Expansion, Minimum, Optimizer, Run, limit, newton_direction
from jaxbayes.numerics.programs import jit_with
from jaxbayes.numerics.pytree import select

_SPACING = 0.8  # in u. Two maxima need precisions that differ by far more than this.
_MOST_INTERVALS = 48
_SETTLED = 1e-3


class _Profile(NamedTuple):
    """The objective at one dispersion, with the centre at its best."""

    point: jax.Array
    value: jax.Array
    slope: jax.Array

    @classmethod
    def near(cls, point: jax.Array, local: Expansion, box: Box) -> "_Profile":
        step = limit(newton_direction(local, box.free(point, local).at[-1].set(False)), box.max_step)
        step = box.clip(point + step) - point
        gradient = local.gradient + matvec(local.hessian, step)
        return cls(point + step, local.value + jnp.sum((local.gradient + gradient) * step) / 2, gradient[-1])


class _Scan(NamedTuple):
    last: _Profile
    at_zero: jax.Array
    best: _Profile
    second: _Profile

    def visit(self, here: _Profile, is_first: jax.Array, is_last: jax.Array) -> "_Scan":
        last = self.last
        here = select(jnp.isfinite(here.value + here.point.sum()), here, last._replace(slope=abs(last.slope)))
        # A dip is where the slope turns upwards, or at an end towards which the profile falls.
        turns = (last.slope < 0) & (here.slope >= 0)
        move = last.slope / (last.slope - here.slope) * (here.point - last.point)
        between = _Profile(last.point + move, last.value + last.slope * move[-1] / 2, here.slope)
        dip = select(turns & ~is_first, between, here)
        found = turns | (is_last & (here.slope < 0))
        beats_best, beats_second = (found & (dip.value < rival.value) for rival in (self.best, self.second))
        return _Scan(
            last=here,
            at_zero=jnp.where(is_first, here.value, self.at_zero),
            best=select(beats_best, dip, self.best),
            second=select(beats_best, self.best, select(beats_second, dip, self.second)),
        )


class _Search(NamedTuple):
    visits: jax.Array
    waited: jax.Array
    scan: _Scan
    run: Run
    runs_done: jax.Array
    found: Minimum


@jit_with("optimizer")
def search(objective: ScannedObjective, optimizer: Optimizer) -> tuple[Minimum, jax.Array]:
    """The global minimum, and by how much it beats both ends of the scan, or -1 if there are two dips.

    One loop does the scan and the runs, so that the objective is compiled once, and so that
    under vmap no fit waits for another to change phase.
    """
    objective = lax.stop_gradient(objective)
    intervals = jnp.minimum(jnp.ceil(objective.top / _SPACING), _MOST_INTERVALS)

    def advance(state: _Search) -> _Search:
        scanning = state.visits <= intervals
        on_grid = state.scan.last.point.at[-1].set(objective.top * state.visits / jnp.maximum(intervals, 1))
        local = objective.expand(jnp.where(scanning, on_grid, state.run.found.point))

        here = _Profile.near(on_grid, local, objective.box)
        scan = state.scan.visit(here, state.visits == 0, state.visits == intervals)
        scan = select(scanning, scan, state.scan)
        # Coefficients start far from their best, so the scan sets off only once they have settled.
        waits = (
            (state.visits == 0) & (local.value - here.value > _SETTLED) & (state.waited < objective.patience)
        )
        scan = select(waits, state.scan._replace(last=state.scan.last._replace(point=here.point)), scan)
        run = state.run.advance(objective.value, local, objective.box, optimizer)
        finished = ~scanning & run.finished(optimizer)
        improves = finished & ((state.runs_done == 0) | (run.found.value < state.found.value))
        fresh = Run.start(jnp.where(scanning, scan.best.point, scan.second.point), optimizer)
        return _Search(
            visits=state.visits + ~waits,
            waited=state.waited + 1,
            scan=scan,
            run=select(scanning | finished, fresh, run),
            runs_done=state.runs_done + finished,
            found=select(improves, run.found, state.found),
        )

    zero = jnp.zeros_like(objective.top)
    nothing = _Profile(jnp.zeros_like(objective.box.lower), zero + jnp.inf, zero - 1)
    idle = Run.start(nothing.point, optimizer)
    first = _Search(
        zero, zero, _Scan(nothing, zero, nothing, nothing), idle, jnp.zeros((), jnp.int32), idle.found
    )
    _, _, scan, _, runs, found = lax.while_loop(
        lambda s: s.runs_done <= jnp.isfinite(s.scan.second.value), advance, first
    )
    return found, jnp.where(runs == 1, jnp.minimum(scan.at_zero, scan.last.value) - found.value, -1)
