"""A fit by quadrature to concrete data: search a sample of the rows, and finish on more and more of them.

The host drives the search, so that one compiled gradient serves every stage and every chunk of rows.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core.devices import mesh_of
from jaxbayes.core.layout import flatten
from jaxbayes.core.programs import jit
from jaxbayes.core.records import is_traced
from jaxbayes.distributions import Distribution
from jaxbayes.inference.evidence import census, frequencies
from jaxbayes.inference.marginal.fit import LikelihoodFit, from_minimum
from jaxbayes.inference.marginal.location import LocationObjective, location_objective
from jaxbayes.inference.marginal.search import Search, search
from jaxbayes.inference.marginal.shortcuts import confirms, is_decisive, spread_indices, take_rows
from jaxbayes.inference.result import Fit, nan_if_invalid, per_fit
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics.newton import Box, Expansion, Minimum, Optimizer

_SAMPLE, _CHUNK = 2**10, 2**16
_NEARBY = 0.02  # within this distance, a Hessian still steers well


class _Stage(NamedTuple):
    rows: int
    parts: list[LocationObjective]
    """Their values add up to the objective."""
    typical: list[LocationObjective]
    """The same, or a sample that stands in for them in the Hessian."""


class StagedFit(LikelihoodFit):
    """Its search already found the log likelihood, unless that stopped just short of a point mass."""

    @per_fit
    def log_likelihood(self) -> jax.Array:
        is_point, point = self.prior.point_mass()
        counts = frequencies(self.fitted_data, self.weights)
        at_point = jnp.sum(counts * jnp.where(counts != 0, self.fitted_data.log_prob(point), 0))
        return nan_if_invalid(
            self.status, jnp.where(is_point, at_point, -self.objective.size * self.minimum.value)
        )


def fit_location(
    data: Likelihood,
    weights: jax.Array | None,
    start: Distribution,
    fixed: tuple[str, ...],
    fit_noise: bool,
    optimizer: Optimizer,
) -> Fit:
    """`fit`, for a location-scale prior, transformed or not. A free parameter is shared by all rows."""
    objective = location_objective(data, weights, start, fixed, fit_noise)
    if is_traced(objective) or start.batch_shape or optimizer:
        return from_minimum(data, weights, "ml", objective, search(objective, optimizer)[0])
    objective = objective.replace(data=data, weights=weights)  # so that NumPy cuts up host data
    return from_minimum(data, weights, "ml", objective, _maximise(objective), StagedFit)


def _maximise(objective: LocationObjective) -> Minimum:
    """The global minimum. A stage scans again unless the one before left no doubt, and it agrees."""
    rough, rows = None, 0
    for stage in _stages(objective):
        if rough is not None:
            found, _ = _run(stage, rough.point, np.full_like(objective.top, -1))
        if rough is not None and confirms(found, rough, rows):
            rough = found
        else:
            found, margin = _run(stage, np.zeros_like(objective.box.lower), objective.top)
            rough = found if is_decisive(margin, stage.parts[0].size, stage.rows) else None
        rows = stage.rows
    return found


def _stages(objective: LocationObjective) -> list[_Stage]:
    shape = objective.data.batch_shape
    rows, count = flatten((objective.data, objective.weights), shape, keep_shared=True), math.prod(shape)
    sharded = mesh_of(rows) is not None
    length = min(count, _SAMPLE if sharded else _CHUNK)

    def part(indices: np.ndarray) -> LocationObjective:
        """Filled up with rows of no weight, which quadrature skips."""
        data, weights = take_rows(rows, np.resize(indices, length))
        kept = (np.arange(length) < len(indices)).astype(objective.size.dtype)
        return objective.replace(data=data, weights=kept if weights is None else kept * weights)

    def sample(size: int) -> _Stage:
        own = part(spread_indices(count, size))
        if size < count and (total := census(own.data, own.weights)[0]):
            own = own.replace(size=total)
        return _Stage(size, parts := [own], parts)

    stages = [sample(_SAMPLE)] if count > 4 * _SAMPLE else []
    if sharded:  # those rows stay where they are
        return [*stages, _Stage(count, parts := [objective], parts)]
    stages.append(sample(length))
    if count > length:
        chunks = np.split(np.arange(count), range(length, count, length))
        stages.append(_Stage(count, list(map(part, chunks)), stages[-1].parts))
    return stages


def _run(stage: _Stage, point: Any, top: Any) -> tuple[Minimum, jax.Array]:
    """The result of a search from a point."""
    state, finished, move, last_move = _begin(point, top), False, np.inf, np.inf
    while not finished:
        value, gradient = _slope(stage.parts, point)
        # Short steps that shrink fast keep their Hessian. If they do not shrink, it is not good enough.
        if not move < min(_NEARBY, last_move / 5):
            parts = stage.parts if move < _NEARBY else stage.typical
            here = gradient if parts is stage.parts else _slope(parts, point)[1]
            nudged = np.reshape([_slope(parts, x)[1] for x in point + parts[0].nudges], (-1, len(point)))
            hessian = parts[0].curvature(nudged.astype(here.dtype) - here)
        state, news = _advance(state, Expansion(value, gradient, hessian), stage.parts[0].box)
        following, finished, result = jax.device_get(news)
        point, move, last_move = following, abs(following - point).max(), move
    return result


def _slope(parts: list[LocationObjective], point: Any) -> tuple[Any, Any]:
    values, gradients = zip(
        *jax.device_get([_value_and_gradient(part, point) for part in parts]), strict=True
    )
    return sum(values), sum(gradients)


@jit
def _value_and_gradient(part: LocationObjective, point: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.value_and_grad(part.value)(point)


@jit
def _begin(point: jax.Array, top: jax.Array) -> Search:
    return Search.start(point, top, None)


@jit
def _advance(state: Search, local: Expansion, box: Box) -> tuple[Search, tuple[Any, ...]]:
    state = state.advance(local.polynomial(state.point), local, box, None, LocationObjective.patience)
    return state, (state.point, state.finished, state.result)
