"""The hierarchy of a Dirichlet prior with a free mean.

With α the sum of the shapes, the mean m meets the counts y only in Π Γ(α mₖ + yₖ) / Γ(α mₖ). Given α, the
Hessian in log m is therefore diagonal, and Laplace's approximation costs one pass over the cells.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.loops import fori_loop, while_loop
from jaxbayes.core.precision import epsilon
from jaxbayes.core.records import is_traced, on_host
from jaxbayes.core.rows import Rows, distinct
from jaxbayes.inference.bayes.hierarchy import Hyperprior
from jaxbayes.inference.bayes.vector_fit import VectorHierarchy
from jaxbayes.inference.bayes.vector_predictive import DirichletPredictive
from jaxbayes.inference.marginal.conjugate import ConjugateParametrisation
from jaxbayes.inference.marginal.objective import Objective
from jaxbayes.numerics.elementary import ratio, softmax
from jaxbayes.numerics.line_rule import Span
from jaxbayes.numerics.polynomials import lagrange
from jaxbayes.numerics.special import log_gamma_peak, log_gamma_poisson

_LEAST_EVENTS = 0.1
_MOST_STEPS = 50
_SHIFT = 4  # terms of the digamma's recurrence before its series
_EXACT_BELOW, _PER_DOUBLING, _STENCIL = 64, 8, 8
_AT_ONCE = 8  # nodes, for the size of a block


class _Cells(NamedTuple):
    """Each category's counts, then the totals, and how often each counts. A total counts negatively."""

    values: jax.Array
    multiples: jax.Array
    exposure: jax.Array


class DirichletHierarchy(VectorHierarchy):
    """The mean has the density Π mₖ^γₖ in log m. Its likelihood is `Rows` of `_Cells`."""

    parametrisation: ConjugateParametrisation
    pseudo_counts: jax.Array
    """The γₖ."""
    log_normaliser: jax.Array
    """Of that density, over its value at equal shares."""
    start: jax.Array
    """The pooled shares."""
    log_trials: jax.Array
    """Of the typical row."""

    @classmethod
    def of(cls, objective: Objective[ConjugateParametrisation], hyperprior: Hyperprior) -> DirichletHierarchy:
        """For the objective of a plug-in fit."""
        if hyperprior.function is not None:
            raise ValueError("a Dirichlet with a free mean takes a hyperprior on its spread, not a function")
        model = objective.parametrisation
        rows = _cells(objective.rows)
        totals, groups = rows.sum(_block_totals, compiled=False)
        pseudo_counts, log_normaliser = _prior_of_mean(totals[:-1], groups[:-1])
        start = softmax(xp.log(totals[:-1] + pseudo_counts))
        least = 2 * _LEAST_EVENTS / (start * (1 - start)).sum()
        trials = xp.hypot(model.scales.mean_error**-2, xp.minimum(least, 1 / epsilon(least)))
        return cls(model, rows, hyperprior, pseudo_counts, log_normaliser, start, xp.log(trials))

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.start.shape

    @property
    def span(self) -> Span:
        margin, pair = -0.9 * math.log(epsilon(self.start)), xp.ones_like(self.start[:2])
        low = self.log_trials - xp.log1p(self.parametrisation.scales.exposure) - margin
        return Span(0 * pair, 4 * pair, low, self.log_trials + margin)

    def spread(self, t: jax.Array) -> jax.Array:
        return xp.exp((t - self.log_trials) / 2)

    def parameters(self, inner: jax.Array, t: jax.Array) -> Any:
        return {"mean": inner, "spread": self.spread(t)}

    def variances(self, covariances: jax.Array) -> Any:
        return {"mean": covariances}

    def conditional(self, t: jax.Array) -> tuple[jax.Array, DirichletPredictive]:
        dispersions = self.spread(t) ** 2
        means, shapes = self._mode(dispersions)
        errors = (means**2 / shapes).sum(axis=-1)
        # Laplace's approximation, with the gamma function in place of Stirling's formula.
        volume = _log_volume(shapes) - xp.log(errors * shapes.sum(axis=-1)) / 2
        log_prior = (self.pseudo_counts[None] * xp.log(len(self.start) * means)).sum(
            axis=-1
        ) - self.log_normaliser
        log_joint = self.likelihood.sum(_block_value, means, dispersions, compiled=False) + log_prior + volume
        return log_joint + self.hyperprior.log_density(self.spread(t), t), DirichletPredictive.unchecked(
            weights=None, excess_variance=None, means=means, mean_errors=errors, dispersions=dispersions
        )

    def _mode(self, dispersions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mean's mode in log m, and the diagonal of the Hessian, by Newton's method on m ∝ slope."""

        def advance(model: DirichletHierarchy, dispersions: jax.Array, state: Any) -> Any:
            means, _, _, steps = state
            sums = model.likelihood.sum(_block_slopes, means / dispersions[:, None], compiled=False)
            slopes, bends = (x + model.pseudo_counts[None] for x in sums)
            gaps, rates = xp.log(slopes / means), slopes / bends
            level = (means * rates * gaps).sum(axis=-1) / (means * rates).sum(axis=-1)
            step = rates * (gaps - level[:, None])
            step = step / xp.maximum(1, abs(step) / 3)
            return softmax(xp.log(means) + step), bends, xp.stop_gradient(abs(step).max()), steps + 1

        frozen = xp.stop_gradient((self, dispersions))
        start = frozen[0].start + 0 * frozen[1][:, None]
        state = while_loop(
            lambda state: (state[2] > epsilon(start) ** 0.45) & (state[3] < _MOST_STEPS),
            lambda state: advance(*frozen, state),
            (start, start, xp.ones_like(start[0, 0]), np.int32(0)),
        )
        if is_traced(self):  # two steps give the mode its second derivatives, and a third the Hessian
            state = fori_loop(3, lambda _, state: advance(self, dispersions, state), state)
        return state[0], state[1]


def _prior_of_mean(totals: jax.Array, groups: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The pseudo-counts and the log normaliser, from each category's total and its number of groups.

    They start even, at Fienberg and Holland's estimate of the best, held between the minimax √N / K and
    Jeffreys's ½. By Good and Turing, the unseen categories should together have as much as there are
    categories seen in one group only. What they lack comes evenly from the rest, as in a Pitman-Yor process,
    until an unseen category would outweigh one with a single count.
    """
    count, seen = len(totals), xp.minimum(groups, 1)
    shares = ratio(totals, totals.sum(), 0)
    best = ratio(1 - (shares**2).sum(), ((shares - 1 / count) ** 2).sum(), count)
    even = xp.minimum(xp.maximum(best, xp.sqrt(1 + totals.sum())) / count, 0.5)
    once, some, none = xp.maximum(1 - abs(groups - 1), 0).sum(), seen.sum(), (1 - seen).sum()
    gap = xp.clip(count * ratio(once - none * even, some * none, 0), 0, 1)
    pseudo_counts = even + gap * (some / count - seen)
    # A discounted category has a proper density only once it is seen, which keeps the chance that it had.
    moved = _log_gamma(pseudo_counts + seen) - _log_gamma(even + seen)
    return pseudo_counts, _log_volume(even + 0 * seen) + moved.sum()


def _log_gamma(x: jax.Array) -> jax.Array:
    return x * (xp.log(x) - 1) - log_gamma_peak(x)


def _log_volume(shapes: jax.Array) -> jax.Array:
    """Minus the log density of the log ratios of a Dirichlet, at their mode."""
    return log_gamma_peak(shapes.sum(axis=-1)) - log_gamma_peak(shapes).sum(axis=-1)


def _cells(rows: Rows) -> Rows:
    """Many host rows are replaced by each column's distinct values."""
    counts, trials = rows.columns.data.statistics()
    values, width = xp.concatenate([counts, trials[:, None]], axis=1), counts.shape[1] + 1
    signs: Any = np.where(np.arange(width) < width - 1, 1, -1).astype(rows.dtype)[None]
    if not on_host(rows) or rows.dtype != np.float64 or not rows.counts.any():
        return Rows(_Cells(values, signs, trials), rows.counts, _AT_ONCE * width)
    columns = [_condensed(x, rows.counts) for x in np.broadcast_to(values, (len(rows), width)).T]
    length = max(len(column[0]) for column in columns)
    table: Any = np.zeros((2, length, width))
    for index, column in enumerate(columns):
        table[:, : len(column[0]), index] = column
    exposure: Any = np.average(trials + 0 * rows.counts, weights=rows.counts, keepdims=True)
    return Rows(_Cells(table[0], table[1] * signs, exposure), xp.ones(length), _AT_ONCE * width)


def _condensed(values: Any, counts: Any) -> tuple[np.ndarray, np.ndarray]:
    """Few values with the same sums of log gamma functions. Many large ones are interpolated."""
    values, counts = distinct(values, counts)
    large = values > _EXACT_BELOW
    if large.sum() <= 32 * _PER_DOUBLING:
        return values, counts
    first = np.floor(_PER_DOUBLING * np.log2(values[large])).astype(int) - _STENCIL // 2 + 1
    nodes = np.exp2(np.arange(first.max() + _STENCIL) / _PER_DOUBLING)
    shares = lagrange(nodes[:_STENCIL], values[large] / nodes[first]) * counts[large, None]
    totals = np.bincount((first[:, None] + np.arange(_STENCIL)).ravel(), shares.ravel())
    return np.append(values[~large], nodes[totals != 0]), np.append(counts[~large], totals[totals != 0])


def _block_totals(cells: _Cells, counts: jax.Array) -> list[jax.Array]:
    """Each category's total, and the number of groups that have it."""
    return [
        (counts[:, None] * cells.multiples * x).sum(axis=0)
        for x in (cells.values, xp.minimum(cells.values, 1))
    ]


def _block_value(cells: _Cells, counts: jax.Array, means: jax.Array, dispersions: jax.Array) -> jax.Array:
    """The log marginal likelihood at each node."""
    means = xp.concatenate([means, xp.ones_like(means[:, :1])], axis=1)[:, None]
    terms = log_gamma_poisson(
        cells.values[None], cells.exposure[None, :, None], means, dispersions[:, None, None]
    )
    return (terms * (counts[:, None] * cells.multiples)[None]).sum(axis=(1, 2))


def _block_slopes(cells: _Cells, counts: jax.Array, shapes: jax.Array) -> list[jax.Array]:
    """For each node's shapes a, the sums of a [ψ(a + y) - ψ(a)] and a² [ψ′(a) - ψ′(a + y)]."""
    a, y = shapes[:, None], cells.values[None, :, :-1]
    slope = bend = 0 * a
    for j in range(_SHIFT):
        near, share = a / (a + j), y / (a + j + y)
        slope, bend = slope + near * share, bend + near**2 * share * (2 - share)
    inverse = 1 / (a + _SHIFT)
    near, share = a * inverse, y / (a + _SHIFT + y)
    square, cube = (1 - share) ** 2, (1 - share) ** 3
    slope = slope + a * xp.log1p(y * inverse)
    slope = slope + near * (share / 2 + inverse * ((1 - square) / 12 - inverse**2 * (1 - square**2) / 120))
    series = (1 - square) / 2 + inverse * ((1 - cube) / 6 - inverse**2 * (1 - square * cube) / 30)
    bend = bend + near * (a * share + near * series)
    return [(x * (counts[:, None] * cells.multiples[:, :-1])[None]).sum(axis=1) for x in (slope, bend)]
