"""Gauss's rule for a posterior on a grid: the fewest nodes that many rows' posteriors need.

A smaller rule is taken only if it gives some probe rows the posteriors that the whole grid gives them.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxbayes.core.precision import epsilon
from jaxbayes.core.rows import Rows
from jaxbayes.inference.bayes.conjugate import ConjugateHierarchy
from jaxbayes.inference.bayes.grid import Grid
from jaxbayes.inference.bayes.probes import GridChart, Probes, masses_of
from jaxbayes.numerics.polynomials import gauss_rule_of_logs, interpolation, sparse_rule

_SPREAD_COUNTS, _CENTRE_COUNTS = (2, 4, 8, 16), (1, 3, 8)
_WIDENED_SLACK = 20  # a single centre is right only to first order, but is several times as quick
_WORTH_THINNING, _WORTH_A_SUBSET = 2**15, 2**17  # rows × nodes


def with_few_nodes(model: ConjugateHierarchy, rows: Rows, grid: Grid) -> Grid | None:
    """A grid that serves the rows as well, if there is one. Its error includes what it loses."""
    cells = len(rows) * grid.log_weights.size
    if cells <= _WORTH_THINNING or not model.has_free_centre or not model.has_spread or model.is_void:
        return None
    probes, tolerance = Probes.of(model, rows, grid), max(1e-6, 300 * epsilon(grid.t))
    yardstick = probes.yardstick(grid)
    exact = masses_of(grid) @ probes.features(grid, yardstick)

    def first_accurate(rules: Iterable[Grid], share: float) -> Grid | None:
        for rule in rules:
            error = abs(masses_of(rule) @ probes.features(rule, yardstick) - exact).max()
            is_widened = not model.laplace and rule.covariances.any()
            if error < (_WIDENED_SLACK if is_widened else share) * tolerance:
                return rule._replace(error=(grid.error + error / 10).astype(grid.t.dtype))
        return None

    thinned = first_accurate(_spread_rules(grid, probes.typical_log_odds), 0.5)
    if model.laplace:
        return thinned
    if thinned and (product := first_accurate(_centre_rules(thinned, probes.chart, model.has_line), 1)):
        return product
    if cells <= _WORTH_A_SUBSET:
        return None
    return first_accurate([_subset(grid, Probes.of(model, rows, grid, dense=True), tolerance)], 3)


def _spread_rules(grid: Grid, log_odds: float) -> Iterator[Grid]:
    """Ever larger rules in t. A typical row's Z has the log odds t + `log_odds`."""
    t, masses = np.asarray(grid.t, float), np.exp(grid.log_weights.astype(float)).sum(axis=1)
    shares = np.maximum(grid.log_weights - np.log(masses + 1e-300)[:, None], -700)
    masses /= masses.sum()

    def tail(nodes: np.ndarray) -> np.ndarray:
        return np.exp(-2 * np.exp(np.minimum(masses @ t - nodes, 300)))

    for count in _SPREAD_COUNTS:
        nodes, weights = gauss_rule_of_logs(t + log_odds, masses, count)
        nodes -= log_odds
        # Quantiles need more nodes than moments do where the spread may be near zero.
        if count < 16 and not abs(tail(nodes) @ weights - tail(t) @ masses) < 1e-7:
            continue
        stencil = interpolation(t, nodes)
        inner, covariances, logs = (
            np.tensordot(stencil, x, 1) for x in (grid.inner, grid.covariances, shares)
        )
        logs -= logs.max(axis=1, keepdims=True)
        logs += np.log(weights / np.exp(logs).sum(axis=1))[:, None]
        yield Grid._make(np.asarray(x, grid.t.dtype) for x in (nodes, inner, covariances, logs, *grid[4:]))


def _centre_rules(grid: Grid, chart: GridChart, has_line: bool) -> Iterator[Grid]:
    """Ever larger rules in the centre, at each t. On a line, a single node has the centre's variance."""
    offsets, shares = (
        np.asarray(grid.inner[..., 0], float),
        np.exp(np.maximum(grid.log_weights, -600), dtype=float),
    )
    masses = shares.sum(axis=1, keepdims=True)
    shares /= masses

    def average(values: Any) -> np.ndarray:
        return np.sum(shares * values, axis=1, keepdims=True)

    mean, middle = average(centres := chart.centre(offsets)), average(offsets)
    variance, dispersion = average((centres - mean) ** 2), chart.dispersion(middle, grid.t[:, None])
    noise = chart.variance(mean) * dispersion / (1 + chart.saturation * dispersion)
    least = _centres_needed(masses, variance / noise, np.sqrt(variance + noise) / mean)
    for count in _CENTRE_COUNTS[max(_CENTRE_COUNTS.index(least), not has_line) :]:
        if count == 1:
            nodes, weights, errors = (
                chart.offset(mean),
                np.ones_like(mean),
                variance / chart.variance(mean) ** 2,
            )
        else:
            rules = [
                gauss_rule_of_logs(*pair, count)
                for pair in zip(chart.sign * (offsets - middle), shares, strict=True)
            ]
            nodes, weights = map(np.array, zip(*rules, strict=True))
            nodes, errors = middle + chart.sign * nodes, np.zeros_like(mean)
        fields = grid.t, nodes[..., None], errors[..., None], np.log(masses * weights), *grid[4:]
        yield Grid._make(np.asarray(x, grid.t.dtype) for x in fields)


def _subset(grid: Grid, probes: Probes, tolerance: float) -> Grid:
    """Some of the nodes, with new weights. Unlike Gauss's rule, this suits the long tails of rare events."""
    weights = sparse_rule(
        probes.features(grid, probes.yardstick(grid), bulk=True), masses_of(grid), 2 * tolerance
    )
    chosen = np.flatnonzero(weights)
    logs = np.log(weights[chosen])
    t, inner = np.unravel_index(chosen, grid.log_weights.shape)
    fields: Any = (
        grid.t[t],
        grid.inner[t, inner, None],
        grid.covariances[t],
        logs[:, None].astype(grid.t.dtype),
    )
    return Grid._make([*fields, *grid[4:]])


def _centres_needed(masses: np.ndarray, added: np.ndarray, skew: np.ndarray) -> int:
    """At each t, `added` is the centre's variance over the prior's, and `skew` the prior's relative sd.

    With one node, the centre's variance widens the prior, whose quantiles are then off by about
    their product in sds.
    """
    added = masses * np.minimum(added, 1)
    if added.sum() < 3e-3:
        return 1 if added.sum() < 2e-5 else 3
    return 1 if np.sum(added * skew) < 2e-4 else 8
