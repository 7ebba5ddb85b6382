"""Gauss's rule for a posterior on a grid: the fewest nodes that many rows' posteriors need."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.inference.bayes.conjugate import ConjugateHierarchy
from jaxbayes.inference.bayes.grid import Grid, points_of
from jaxbayes.numerics.polynomials import gauss_rule, interpolation
from jaxbayes.numerics.programs import jit
from jaxbayes.numerics.status import Status

_COUNTS = (2, 4, 8, 16)
_WORTH_THINNING = 2**15  # rows × nodes
_FEW_ROWS = 256  # these get the same number of nodes whatever they need, and so share compiled code


def with_few_nodes(model: ConjugateHierarchy, grid: Grid, rows: int) -> tuple[Grid, bool] | None:
    """A grid that serves the rows as well, and whether its inner coordinates are to be taken as normal."""
    objective = model.objective
    if (
        rows * grid.log_weights.size <= _WORTH_THINNING
        or not model.has_line
        or int(objective.status) & (Status.NO_DATA | Status.INVALID)
        or objective.held.dispersion is not None
    ):
        return None
    grid, few = jax.device_get(grid), rows <= _FEW_ROWS
    thinned = _thin(grid, np.asarray(_log_odds(model, grid), float), _COUNTS[-1:] if few else _COUNTS)
    if model.laplace:
        return thinned, True
    centres, noise = jax.device_get(_centres(model, thinned))
    shares = np.exp(np.maximum(thinned.log_weights, -600), dtype=float)
    masses = shares.sum(axis=1, keepdims=True)
    shares /= masses
    means = np.sum(shares * centres, axis=1, keepdims=True)
    variances = np.sum(shares * (centres - means) ** 2, axis=1, keepdims=True)
    room = np.minimum(means, objective.data.support.high - means)
    count = 8 if few else _centres_needed(masses, variances / noise, np.sqrt(variances + noise) / room)
    rules = [gauss_rule(*pair, count) for pair in zip(centres.astype(float), shares, strict=True)]
    nodes, weights = (np.array(x, grid.t.dtype) for x in zip(*rules, strict=True))
    offsets, slopes = jax.device_get(_offsets(model, nodes))
    covariances = (variances * slopes[:, :1] ** 2 * (count == 1))[..., None].astype(nodes.dtype)
    log_weights = np.log(masses * weights).astype(nodes.dtype)
    if not np.isfinite(offsets[masses[:, 0] > 1e-14]).all():
        return thinned, False
    offsets, covariances = jax.tree.map(lambda x: np.where(np.isfinite(x), x, 0), (offsets, covariances))
    return thinned._replace(inner=offsets, covariances=covariances, log_weights=log_weights), count == 1


def _centres_needed(masses: np.ndarray, added: np.ndarray, skew: np.ndarray) -> int:
    """At each t, `added` is the centre's variance over the prior's, and `skew` the prior's relative sd.

    With one node, the centre's variance widens the prior, which is wrong by about their product in sds.
    """
    added = masses * np.minimum(added, 1)
    if added.sum() < 3e-3:
        return 1 if added.sum() < 2e-5 else 3
    return 1 if np.sum(added * skew) < 2e-4 else 8


@jit
def _log_odds(model: ConjugateHierarchy, grid: Grid) -> jax.Array:
    objective = model.objective
    best = grid.inner.reshape(grid.log_weights.size, -1)[jnp.argmax(grid.log_weights)]
    dispersions = objective.prior(model.point(best, jnp.zeros_like(grid.t[0]))).hyper.dispersion  # type: ignore[attr-defined]
    odds = jnp.where(objective.data.fittable, objective.data.statistics()[1] * dispersions, jnp.nan)
    typical = model.log_weight + jnp.log(dispersions.mean() / objective.chart.unit)
    return jnp.stack([jnp.log(jnp.nanmin(odds)), typical, jnp.log(jnp.nanmax(odds))])


@jit
def _centres(model: ConjugateHierarchy, grid: Grid) -> tuple[jax.Array, jax.Array]:
    """The centre at each node, and the variance of the prior at the middle one."""
    hyper = jax.vmap(jax.vmap(model.objective.hyper))(points_of(model, grid))
    return hyper.centre, model.objective.member(hyper).variance[:, grid.inner.shape[1] // 2, None]


@jit
def _offsets(model: ConjugateHierarchy, centres: Any) -> tuple[jax.Array, jax.Array]:
    """The inner coordinate of each centre, and its derivative."""
    objective = model.objective
    offsets, slopes = jax.jvp(
        lambda x: objective.data.support.offset(objective.chart.origin, x) / objective.offset_unit,
        (centres,),
        (jnp.ones_like(centres),),
    )
    return offsets[..., None], slopes


def _thin(grid: Grid, log_odds: np.ndarray, counts: tuple[int, ...]) -> Grid:
    """The grid on fewer nodes in t, unless it needs them all.

    A row's Z has log odds t + something. `log_odds` holds the least, a typical and the largest such term.
    """
    t, masses = np.asarray(grid.t, float), np.exp(grid.log_weights.astype(float)).sum(axis=1)
    masses /= masses.sum()
    centre, rows = masses @ t, np.linspace(log_odds[0], log_odds[2], 7)[:, None]

    def moments(t: np.ndarray) -> np.ndarray:
        return np.vstack([1 / (1 + np.exp(-t - rows)), 1 / (1 + np.exp(t + rows)), np.exp(t - centre)])

    def tail(t: np.ndarray) -> np.ndarray:
        return np.exp(-2 * np.exp(centre - t))

    # Like the spread where that is small, and like its log where it is large.
    variable = np.arcsinh(np.exp((t + log_odds[1]) / 2))
    for count in counts:
        nodes, weights = gauss_rule(variable, masses, count)
        nodes = 2 * np.log(np.sinh(nodes)) - log_odds[1]
        mismatch = abs(moments(nodes) @ weights / (moments(t) @ masses) - 1).max()
        smooth = abs(tail(nodes) @ weights - tail(t) @ masses) < 1e-7
        if mismatch < 1e-7 and (count == counts[-1] or (smooth and mismatch < 1e-8)):
            break
    else:
        return grid

    stencil = interpolation(t, nodes)
    shares = np.maximum(grid.log_weights - np.log(masses + 1e-300)[:, None], -700)
    inner, covariances, shares = (np.tensordot(stencil, x, 1) for x in (grid.inner, grid.covariances, shares))
    shares += np.log(weights / np.exp(shares).sum(axis=1))[:, None]
    fields = (np.asarray(x, grid.t.dtype) for x in (nodes, inner, covariances, shares, *grid[4:]))
    return Grid._make(fields) if np.isfinite(shares).all() else grid
