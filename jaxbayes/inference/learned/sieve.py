"""A smooth nonparametric prior: overlapping kernels, which grow in number as the fifth root of the rows."""

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.programs import to_host, with_dtype
from jaxbayes.core.records import on_host
from jaxbayes.core.rows import Rows
from jaxbayes.distributions import Mixture
from jaxbayes.families.likelihood import ExponentialLikelihood, Likelihood
from jaxbayes.inference.learned.grids import RoughEstimates, smoothed_points

_MAX_KERNELS = 32
_OVERLAP = 0.6  # a kernel's sd, over the distance to its further neighbour
_CENTRAL = np.array([0.5, 0.5, 0.5, 1])  # the concentrations of the kernels at the pooled mean


def sieve(rows: Rows, estimates: RoughEstimates, size: int) -> tuple[Mixture, jax.Array]:
    """The kernels, with a weight of 1 on those in use, and their Dirichlet concentrations.

    At most `size` span the estimates, and share a concentration of 1. Four more lie at the pooled mean, with
    sds from its error to the estimates' typical distance. They serve rows that hardly differ, or rare events.
    """
    support, capacity = rows.columns.support, min(size, _MAX_KERNELS)
    count = xp.clip(xp.ceil(3.2 * to_host(rows.counts.sum()) ** 0.2 - 1e-4), 2, capacity)
    steps = np.arange(int(count) if on_host(count) else capacity, dtype=rows.dtype)
    points, gaps, _ = estimates.points(xp.minimum(steps / xp.stop_gradient(count - 1), 1), support.middle)

    mean, error = _pooled(rows, estimates)
    room = 2 * xp.minimum(mean - support.low, support.high - mean)
    widest = xp.maximum(xp.minimum(estimates.typical_distance(mean), room), error)
    finest = xp.maximum(error, widest / 1000)
    central = finest * (widest / finest) ** np.linspace(0, 1, len(_CENTRAL), dtype=rows.dtype)

    centres = xp.concatenate([xp.broadcast_to(mean, central.shape), points])
    sds = xp.concatenate([central, xp.maximum(_OVERLAP * gaps, error)])
    concentrations = xp.concatenate([_CENTRAL.astype(rows.dtype), (steps < count) / count])
    kernels = to_host(smoothed_points(rows.columns, centres, 2 * sds))
    start = Mixture.unchecked(weights=(concentrations > 0).astype(rows.dtype), components=kernels)
    return with_dtype((start, concentrations), rows.dtype)


def _pooled(rows: Rows, estimates: RoughEstimates) -> tuple[jax.Array, jax.Array]:
    """The estimate of a value that all rows share, and its standard error."""
    data: Likelihood = rows.columns
    total, weight = rows.replace(columns=(data, estimates)).sum(_totals, compiled=False)
    seen = weight > 0
    weight = xp.where(seen, weight, 1)
    mean = xp.where(seen, total / weight, data.support.middle)
    variance = data.unit_variance(mean) if isinstance(data, ExponentialLikelihood) else xp.ones_like(mean)
    # A count of zero says about as much as a count of a half.
    return mean, xp.sqrt(xp.where(variance > 0, variance, 0.25 / weight) / weight)


def _totals(columns: tuple[Likelihood, RoughEstimates], counts: jax.Array) -> tuple[jax.Array, jax.Array]:
    data, estimates = columns
    if isinstance(data, ExponentialLikelihood):
        total, weight = data.statistics()
    else:
        total, weight = estimates.centre / estimates.width**2, 1 / estimates.width**2
    return (counts * total).sum(), (counts * weight).sum()
