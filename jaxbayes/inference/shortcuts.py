"""Ways to fit concrete data faster. Their sizes depend on the values; the answer does not change."""

import math

import jax
import numpy as np

from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.inference.dispersion import DispersionObjective, Held, Options, survey
from jaxbayes.inference.objective import census, frequencies
from jaxbayes.inference.search import search
from jaxbayes.numerics import newton
from jaxbayes.numerics.newton import Optimizer
from jaxbayes.numerics.pytree import is_traced, on_host
from jaxbayes.numerics.rows import pad, padded_length

_SAMPLE = 2**14
_DECISIVE = 25.0  # log likelihood by which a sample's one peak must beat both ends of the scan


def maximise(
    data: ExponentialLikelihood, weights: jax.Array | None, held: Held, options: Options, optimizer: Optimizer
) -> tuple[DispersionObjective, newton.Minimum]:
    """The objective for flat rows, and its global minimum."""
    rows, inputs = data.batch_shape[0], (data, weights, held)
    if is_traced(inputs) or np.ndim(held.centre) > len(data.event_shape):
        objective = survey(*inputs, options)
        return objective, search(objective, optimizer)[0]
    if rows > 4 * _SAMPLE and not data.event_shape and optimizer is None:
        if shortcut := _from_table(*inputs, options) or _from_sample(*inputs, options):
            return shortcut
    elif on_host(data):
        length = padded_length(rows, math.prod(data.event_shape))
        data, weights = pad(data, length), pad(weights, length, 0)
    objective = survey(data, weights, held, options)
    return objective, search(objective, optimizer)[0]


def _from_table(
    data: ExponentialLikelihood, weights: jax.Array | None, held: Held, options: Options
) -> tuple[DispersionObjective, newton.Minimum] | None:
    """Search over the distinct counts, where they are few and sit in the host's memory."""
    if type(data).tabulate is ExponentialLikelihood.tabulate or jax.default_backend() != "cpu":
        return None
    table = data.tabulate(np.asarray(jax.jit(frequencies)(data, weights)))
    dtype = jax.tree.leaves(data)[0].dtype
    if table is None or dtype != np.float64 or len(table[1]) > data.batch_shape[0] / 4:
        return None
    length = padded_length(len(table[1]))
    objective = survey(data, weights, held, options).replace(
        data=pad(table[0], length), weights=pad(table[1], length, 0)
    )
    return objective, search(objective, None)[0]


def _from_sample(
    data: ExponentialLikelihood, weights: jax.Array | None, held: Held, options: Options
) -> tuple[DispersionObjective, newton.Minimum] | None:
    """Search a sample of the rows, and finish on all of them, if the sample leaves no doubt."""
    chosen = _spread_indices(data.batch_shape[0])
    sample = survey(*jax.tree.map(lambda x: x[chosen], (data, weights)), held, options)
    rough, margin = search(sample, None)
    # Frequencies do not add to the evidence that the sample is typical.
    if sample.status or not float(margin) * min(float(sample.size), _SAMPLE) > _DECISIVE:
        return None
    size, invalid = census(data, weights)
    objective = sample.replace(data=data, weights=weights, size=size)
    found = _finish(objective, rough.point)
    agrees = (
        abs(float(found.value) - float(rough.value)) < 0.1
        and abs(np.asarray(found.point)[-1] - np.asarray(rough.point)[-1]) < 0.5
    )
    return (objective, found) if agrees and found.converged and not invalid else None


def _spread_indices(rows: int) -> np.ndarray:
    """One row from each of equal stretches, at places that no period in the data can follow."""
    return ((np.arange(_SAMPLE) + np.random.default_rng(0).random(_SAMPLE)) * (rows / _SAMPLE)).astype(
        np.intp
    )


@jax.jit
def _finish(objective: DispersionObjective, start: jax.Array) -> newton.Minimum:
    return objective.minimise(start, None)
