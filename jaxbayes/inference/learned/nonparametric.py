"""Free weights on fixed components: a user's mixture, a grid of points, or overlapping kernels."""

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.programs import to_host, with_dtype
from jaxbayes.core.records import is_traced, on_host
from jaxbayes.core.rows import Rows
from jaxbayes.distributions import Distribution, Mixture, Nonparametric, Normal, PointMass
from jaxbayes.distributions.centred import Hyper
from jaxbayes.distributions.layouts import Layout
from jaxbayes.families.likelihood import ExponentialLikelihood, Likelihood
from jaxbayes.inference.learned.condensing import condensed
from jaxbayes.inference.learned.dirichlet import even_concentration
from jaxbayes.inference.learned.estimates import RoughEstimates
from jaxbayes.inference.learned.table import LikelihoodTable
from jaxbayes.inference.learned.weights import MixtureSolution, best_weights
from jaxbayes.numerics.elementary import ratio

_MAX_KERNELS = 32
_OVERLAP = 0.6  # a kernel's sd, over the distance to its further neighbour
_CENTRAL = np.array([0.5, 0.5, 0.5, 1])  # the concentrations of the kernels at the pooled mean


def fit_weights(
    rows: Rows, estimates: RoughEstimates, layout: Layout | Mixture, *, is_bayes: bool
) -> MixtureSolution:
    """The best weights for a `Nonparametric` prior, or for the components of a mixture."""
    start, penalty = _lay_out(rows, estimates, layout, is_bayes=is_bayes)
    if (fewer := condensed(rows)) is not rows:
        rows, estimates = fewer, RoughEstimates.of(fewer.columns, fewer.counts)
    found = best_weights(LikelihoodTable.of(rows, start), estimates.distances(start.mean), penalty)[0]
    return MixtureSolution.of(start, found)


def _lay_out(
    rows: Rows, estimates: RoughEstimates, layout: Layout | Mixture, *, is_bayes: bool
) -> tuple[Mixture, jax.Array]:
    """The mixture to start from, and the factor of each weight's log in the objective."""
    if isinstance(layout, Mixture):
        # A weight of zero is only a start, which may leave some row with no likelihood at all.
        start = layout.replace(weights=layout.weights + layout.weights.mean() / 10)
    else:
        assert isinstance(layout, Nonparametric)
        if is_bayes and layout.grid is None:
            return _sieve(rows, estimates, layout.size)
        grid = _grid(rows, estimates, layout)
        start = Mixture.unchecked(weights=np.ones(grid.batch_shape, rows.dtype), components=grid)
    return start, xp.asarray(np.full(start.size, even_concentration(start.size) * is_bayes, rows.dtype))


def _grid(rows: Rows, estimates: RoughEstimates, layout: Nonparametric) -> Distribution:
    """Points, which widen into kernels wherever they are too far apart for the rows' errors."""
    if layout.grid is not None:
        return PointMass.unchecked(loc=layout.grid)
    places = xp.asarray(np.linspace(0, 1, layout.size, dtype=rows.dtype))
    points, spacing, error = estimates.points(places, rows.columns.support.middle)
    sds = xp.where(spacing > error, spacing / 2, 0)
    if is_traced(sds) or sds.any():
        return to_host(_kernels(rows.columns, points, sds))
    return PointMass.unchecked(loc=points)


def _kernels(data: Likelihood, points: jax.Array, sds: jax.Array) -> Distribution:
    """A conjugate or normal prior at each point, with about this sd. An sd of zero gives a point mass."""
    if not isinstance(data, ExponentialLikelihood):
        return Normal.unchecked(loc=points, scale=sds)
    # Only a point mass can have its mean at an end of the support, so the others move inwards.
    points = xp.clip(points, data.support.low + sds / 2, data.support.high - sds / 2)
    dispersion = ratio(sds**2, data.unit_variance(points), 0)
    if data.form.extra_weight:
        dispersion = xp.minimum(dispersion, 0.2)  # beyond this, the tail is too heavy to have a variance
    return data.form.from_hyper(Hyper(points, dispersion))


def _sieve(rows: Rows, estimates: RoughEstimates, size: int) -> tuple[Mixture, jax.Array]:
    """Overlapping kernels, with a weight of 1 on those in use, and their Dirichlet concentrations.

    Their number grows as the fifth root of the rows, up to `size`. They span the estimates, and share a
    concentration of 1. Four more lie at the pooled mean, with sds from its error to the estimates' typical
    distance. Those serve rows that hardly differ, or rare events.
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
    kernels = to_host(_kernels(rows.columns, centres, sds))
    start = Mixture.unchecked(weights=(concentrations > 0).astype(rows.dtype), components=kernels)
    return with_dtype((start, concentrations), rows.dtype)


def _pooled(rows: Rows, estimates: RoughEstimates) -> tuple[jax.Array, jax.Array]:
    """The estimate of a value that all rows share, and its standard error."""
    data: Likelihood = rows.columns
    total, weight = rows.replace(columns=(data, estimates)).sum(_totals, compiled=False)
    seen = weight > 0
    weight = xp.where(seen, weight, 1)
    mean = xp.where(seen, total / weight, data.support.middle)
    if isinstance(data, ExponentialLikelihood):
        return mean, data.standard_error(mean, weight)
    return mean, xp.rsqrt(weight)


def _totals(columns: tuple[Likelihood, RoughEstimates], counts: jax.Array) -> tuple[jax.Array, jax.Array]:
    data, estimates = columns
    if isinstance(data, ExponentialLikelihood):
        total, weight = data.statistics()
    else:
        total, weight = estimates.centre / estimates.width**2, 1 / estimates.width**2
    return (counts * total).sum(), (counts * weight).sum()
