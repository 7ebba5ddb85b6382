"""The global maximum of the marginal likelihood in the dispersion, which can have two.

A scan walks up a grid of dispersions from zero and keeps the two lowest dips of the profiled
objective. The optimiser then starts from each.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes.core.loops import select
from jaxbayes.core.programs import jit_with
from jaxbayes.inference.marginal.objective import ScannedObjective
from jaxbayes.numerics.linear import matvec
from jaxbayes.numerics.newton import Box, Expansion, Minimum, Optimizer, Run, Scalar, limit, newton_direction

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


class Search(NamedTuple):
    """A search under way. It asks for the expansion at one `point` after another, until it is `finished`."""

    top: jax.Array
    visits: jax.Array
    waited: jax.Array
    scan: _Scan
    run: Run
    runs_done: jax.Array
    found: Minimum

    @classmethod
    def start(cls, point: jax.Array, top: jax.Array, optimizer: Optimizer) -> "Search":
        """Before the first step. With a `top` of -1 there is no scan, and one run starts at the point."""
        zero, run = jnp.zeros_like(top), Run.start(point, optimizer)
        nothing = _Profile(point, zero + jnp.inf, zero - 1)
        scan = _Scan(nothing, zero, nothing, nothing)
        return cls(top, zero, zero, scan, run, jnp.zeros((), jnp.int32), run.found)

    @property
    def point(self) -> jax.Array:
        """Where to expand next."""
        on_grid = self.scan.last.point.at[-1].set(self.top * self.visits / jnp.maximum(self._intervals, 1))
        return jnp.where(self.visits <= self._intervals, on_grid, self.run.found.point)

    @property
    def finished(self) -> jax.Array:
        """Whether each dip has had its run."""
        return self.runs_done > jnp.isfinite(self.scan.second.value)

    @property
    def result(self) -> tuple[Minimum, jax.Array]:
        """The global minimum, and by how much it beats both ends of the scan, or -1 if there are two dips."""
        margin = jnp.minimum(self.scan.at_zero, self.scan.last.value) - self.found.value
        return self.found, jnp.where(self.runs_done == 1, margin, -1)

    @property
    def _intervals(self) -> jax.Array:
        return jnp.minimum(jnp.ceil(self.top / _SPACING), _MOST_INTERVALS)

    def advance(
        self, function: Scalar, local: Expansion, box: Box, optimizer: Optimizer, patience: int = 0
    ) -> "Search":
        """Take one step, given the expansion at `point`."""
        scanning = self.visits <= self._intervals
        here = _Profile.near(self.point, local, box)
        scan = self.scan.visit(here, self.visits == 0, self.visits == self._intervals)
        scan = select(scanning, scan, self.scan)
        # Coefficients start far from their best, so the scan sets off only once they have settled.
        waits = (self.visits == 0) & (local.value - here.value > _SETTLED) & (self.waited < patience)
        scan = select(waits, self.scan._replace(last=self.scan.last._replace(point=here.point)), scan)
        run = self.run.advance(function, local, box, optimizer)
        finished = ~scanning & run.finished(optimizer)
        improves = finished & ((self.runs_done == 0) | (run.found.value < self.found.value))
        fresh = Run.start(jnp.where(scanning, scan.best.point, scan.second.point), optimizer)
        return self._replace(
            visits=self.visits + ~waits,
            waited=self.waited + 1,
            scan=scan,
            run=select(scanning | finished, fresh, run),
            runs_done=self.runs_done + finished,
            found=select(improves, run.found, self.found),
        )


@jit_with("optimizer")
def search(objective: ScannedObjective, optimizer: Optimizer) -> tuple[Minimum, jax.Array]:
    """The `result` of a search.

    One loop does the scan and the runs, so that the objective is compiled once, and so that
    under vmap no fit waits for another to change phase.
    """
    objective = lax.stop_gradient(objective)

    def advance(state: Search) -> Search:
        local = objective.expand(state.point)
        return state.advance(objective.value, local, objective.box, optimizer, objective.patience)

    first = Search.start(jnp.zeros_like(objective.box.lower), objective.top, optimizer)
    return lax.while_loop(lambda state: ~state.finished, advance, first).result
