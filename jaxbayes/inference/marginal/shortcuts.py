"""Ways to fit concrete data faster. Their sizes depend on the values; the answer does not change."""

import math
from typing import TypeVar

import jax
import numpy as np

from jaxbayes.core.devices import mesh_of
from jaxbayes.core.layout import pad, padded_length
from jaxbayes.core.precision import ArrayLike
from jaxbayes.core.programs import jit
from jaxbayes.core.records import is_traced, on_host
from jaxbayes.families.likelihood import ExponentialLikelihood, Part
from jaxbayes.inference.evidence import census, frequencies
from jaxbayes.inference.marginal.dispersion import DispersionObjective, Fixed, Options, survey
from jaxbayes.inference.marginal.objective import ScannedObjective
from jaxbayes.inference.marginal.search import search
from jaxbayes.numerics.newton import Minimum, Optimizer

T = TypeVar("T")
Scanned = TypeVar("Scanned", bound=ScannedObjective)

_MANY_ROWS = 2**16
_DECISIVE = 25.0  # log likelihood by which a sample's one peak must beat both ends of the scan

Solution = tuple[DispersionObjective, Minimum, jax.Array | float]
"""The last is `search`'s margin, which is -1 if the likelihood has a second peak."""


def maximise(
    data: ExponentialLikelihood,
    weights: jax.Array | None,
    held: Fixed,
    options: Options,
    optimizer: Optimizer,
) -> Solution:
    """The objective for flat rows, and its global minimum."""
    rows, condensed = data.batch_shape[0], []
    if not is_traced((data, weights, held)) and (
        held.centre is None or held.centre.shape == data.event_shape
    ):
        if rows > _MANY_ROWS and optimizer is None:
            size, invalid = jax.device_get(census(data, weights))
            if size and not invalid:
                condensed = _condense(data, weights, size)
                if solution := _from_sample(data, weights, condensed, size, held, options):
                    return solution
        elif on_host(data):
            length = padded_length(rows, math.prod(data.event_shape), least_cells=256)
            data, weights = pad(data, length), pad(weights, length, 0)
    objective = survey(data, weights, held, options).replace(condensed=condensed)
    return _searched(objective, optimizer)


def _searched(objective: DispersionObjective, optimizer: Optimizer) -> Solution:
    return objective, *search(objective, optimizer)


def _condense(data: ExponentialLikelihood, weights: jax.Array | None, size: np.ndarray) -> list[Part]:
    # Devices sum the rows sooner than the host sorts them, and float32 has no digits to spare.
    if not _near_host((data, weights)) or size.dtype != np.float64:
        return []
    if weights is None and size == data.batch_shape[0]:
        return jax.tree.map(np.asarray, data).condense(None)
    counts = np.asarray(jit(frequencies)(data, weights))
    used = np.flatnonzero(counts)
    return take_rows(data, used).condense(counts[used]) if len(used) > _MANY_ROWS / 4 else []


def _from_sample(
    data: ExponentialLikelihood,
    weights: jax.Array | None,
    condensed: list[Part],
    size: np.ndarray,
    held: Fixed,
    options: Options,
) -> Solution | None:
    """Search a sample of the rows, and finish on all of them, if the sample leaves no doubt."""
    chosen = spread_indices(data.batch_shape[0], 2**12 if condensed else 2**14)
    few = condensed and sum(part.data.batch_shape[0] for part in condensed) <= 4 * len(chosen)
    if few:  # then the sample only sets the scales, which must suit the most precise row
        chosen[0] = np.nanargmax(np.asarray(data.statistics()[1]))
    sample = survey(*take_rows((data, weights), chosen), held, options)
    if sample.status or (
        data.event_shape and not np.asarray(sample.chart.origin).all()
    ):  # it lacks a category
        return None
    objective = sample.replace(data=data, weights=weights, size=size, condensed=condensed)
    if few:
        return _searched(objective, None)
    refined = refine(sample, objective, len(chosen))
    return refined and (*refined, 0.0)


def refine(sample: Scanned, whole: Scanned, rows: int) -> tuple[Scanned, Minimum] | None:
    """Search the objective of a sample of `rows` rows, and finish on the whole, unless there is doubt."""
    rough, margin = jax.device_get(search(sample, None))
    if not is_decisive(margin, sample.size, rows):
        return None
    found = jax.device_get(_finish(whole, rough.point))
    return (whole, found) if confirms(found, rough, rows) else None


def confirms(found: Minimum, rough: Minimum, rows: int) -> bool:
    """Whether a minimum on more rows is the one that a sample of `rows` rows led us to expect."""
    alike = abs(found.value - rough.value) < max(0.1, 6 / math.sqrt(rows))
    return bool(found.converged and alike and abs(found.point[-1] - rough.point[-1]) < 0.5)


def is_decisive(margin: ArrayLike, size: ArrayLike, rows: int) -> bool:
    """Whether a sample's search leaves no doubt. Frequencies are no evidence that it is typical."""
    return bool(np.asarray(margin) * np.minimum(size, rows) > _DECISIVE)


def take_rows(tree: T, indices: np.ndarray) -> T:
    """Some of the flat rows. An array that all rows share stays as it is."""
    near = _near_host(tree)
    return jax.tree.map(lambda x: x if len(x) == 1 else (np.asarray(x) if near else x)[indices], tree)


def _near_host(tree: object) -> bool:
    """Whether NumPy can read the arrays where they lie."""
    return jax.default_backend() == "cpu" and mesh_of(tree) is None


def spread_indices(rows: int, count: int) -> np.ndarray:
    """One row from each of equal stretches, at places that no period in the data can follow."""
    return ((np.arange(count) + np.random.default_rng(0).random(count)) * (rows / count)).astype(np.intp)


@jit
def _finish(objective: ScannedObjective, start: jax.Array) -> Minimum:
    return objective.minimise(start, None)
