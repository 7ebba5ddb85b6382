"""The joint posterior of one factor's effects. At each node of a fit it is normal."""

from typing import Any

import jax
import numpy as np

from jaxbayes import decisions
from jaxbayes.core.precision import ArrayLike, cached_as_is, public
from jaxbayes.core.records import Node, static
from jaxbayes.decisions.knots import DRAWS, normal_draws
from jaxbayes.decisions.leagues import FEW
from jaxbayes.decisions.total import term_weights
from jaxbayes.distributions import Distribution
from jaxbayes.inference.mixed.drift import DriftSolution, solve
from jaxbayes.inference.mixed.likelihood import inner
from jaxbayes.inference.mixed.moments import Moments
from jaxbayes.inference.mixed.problem import Problem
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.linear import diagonal

_LEAST_WEIGHT = 1e-6  # of a node that is worth a solve


class EffectsPosterior(Node):
    """What `MixedFit.posterior` returns. It also has all the summaries of its `distribution`."""

    distribution: Distribution
    """The marginals, of shape (levels, terms)."""
    fit: Any
    factor: int = static()
    """The factor's place in the fit's layout."""

    documented = "distribution exceeds expected_loss hits ranks total"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "distribution" not in vars(self):
            raise AttributeError(name)
        return getattr(self.distribution, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.distribution)})

    def __repr__(self) -> str:
        return repr(self.distribution)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.distribution.batch_shape

    def exceeds(self, threshold: ArrayLike) -> jax.Array:
        """The probability of an effect above the threshold."""
        return 1 - self.distribution.cdf(threshold)

    def hits(self, threshold: ArrayLike = 0.0, side: str = "both") -> decisions.Hits:
        """Claims that effects lie "above" or "below" a threshold. Zero is the population's mean."""
        return decisions.Hits.of(self.distribution, threshold, side)

    def expected_loss(self, threshold: ArrayLike = 0.0, side: str = "above") -> jax.Array:
        """E max(t - u, 0): the cost of acting as if u were above t. For "below" it is E max(u - t, 0)."""
        return decisions.expected_loss(self.distribution, threshold, side)

    def total(self, weights: ArrayLike = 1.0) -> decisions.Total:
        """For each term, the distribution of Σ wᵢ uᵢ over the levels, and so of any contrast."""
        fit, (levels, terms) = self.fit.concrete(), self.batch_shape[-2:]
        given = np.asarray(term_weights(weights, (levels,), (terms,)))
        return public(lambda fit, weights: _total(fit, weights, self.factor))(fit, given)

    @cached_as_is
    def ranks(self) -> decisions.Ranks:
        """For each term, the distribution of each level's rank, where 1 is the largest."""
        fit = self.fit.concrete()
        if self.factor == len(fit.layout.factors):
            raise ValueError("a drift's effects belong to different periods, and so have no ranks")
        ranks = _drawn_ranks if self.batch_shape[0] <= FEW else _counted_ranks
        return public(lambda fit: ranks(fit, self.factor))(fit)


class _Covariance:
    """The covariance of a factor's effects at one node, with β and all other effects integrated out."""

    def __init__(self, fit: Any, problem: Problem, factor: int, node: int) -> None:
        self.noise, self.factor = fit.node_noise[node], factor
        scales = [*(self.noise * unit**2 for unit in problem.units), 1]  # the last is a drift's correlation's
        self.solution = solve(problem, [x[node] / s for x, s in zip(fit.node_priors, scales, strict=False)])
        self.transform, own = fit.layout.random[factor].basis.transform, fit.random[factor]
        self.scales = np.ones_like(own.sd)
        if fit.working and fit.method == "bayes" and fit.pattern.method != "iterative":
            # The sites are the mode's, so they give the correlations, and the node's own give the sds.
            variances = Moments.of(self.solution, self.noise).variances[factor]
            sds = np.sqrt(diagonal(self.transform @ variances @ self.transform.T))
            self.scales = ratio(own.node_sds[..., node], sds, 1)

    def times(self, columns: np.ndarray, term: int) -> np.ndarray:
        """One term's covariance matrix over the levels, times some columns."""
        scales = self.scales[:, term, None]
        product = self._of_factor if self.factor < len(self.solution.roots) else self._of_drift
        return self.noise * scales * product(scales * columns, self.transform[term])

    def _of_factor(self, columns: np.ndarray, turn: np.ndarray) -> np.ndarray:
        solution, k = self.solution, self.factor
        turn = turn @ solution.scaled_roots[k]
        right: Any = [np.zeros((*shape, columns.shape[1])) for shape in solution.problem.pattern.shapes]
        right[k] = turn[:, None] * columns[:, None]
        shared = solution.coefficient_covariance @ inner([solution.loadings[k]], [right[k]])
        solved = solution.precision.solve(right)[k] + solution.loadings[k] @ shared
        return np.einsum("q,lqc->lc", turn, solved)

    def _of_drift(self, columns: np.ndarray, turn: np.ndarray) -> np.ndarray:
        """For the prior's covariance K, it is K w less the drift that is fitted to the response K w."""
        solution: Any = self.solution
        smoother, histories, problem = solution.smoother, solution.histories, solution.given
        shocks = smoother.accumulated(columns[np.argsort(histories.in_order), 0], reverse=True)
        prior = smoother.accumulated(smoother.variance * (1 - smoother.decay**2) * shocks)
        rows = problem.rows._replace(response=prior[histories.of_row])
        fitted = DriftSolution(problem.with_rows(rows), solution.covariances).fitted.drift[0]
        return turn**2 * (prior - fitted)[histories.in_order, None]


def _total(fit: Any, weights: np.ndarray, factor: int) -> decisions.Total:
    own, problem = fit.random[factor], fit.problem()
    nodes, weights = np.flatnonzero(fit.weights > _LEAST_WEIGHT), weights * (own.sd != 0)

    def variances(node: Any) -> list[float]:
        covariance = _Covariance(fit, problem, factor, node)
        return [w @ covariance.times(w[:, None], j)[:, 0] if w.any() else 0 for j, w in enumerate(weights.T)]

    means, masses = np.einsum("lq,lqn->qn", weights, own.node_means[..., nodes]), fit.weights[nodes]
    sds = np.sqrt(np.maximum(np.array([variances(node) for node in nodes]).T, 0))
    total = decisions.Total.of_nodes(masses / masses.sum(), means, sds)
    return decisions.Total.of_nodes([1], total.mean[:, None], total.sd[:, None]) if fit.is_normal else total


def _drawn_ranks(fit: Any, factor: int) -> decisions.Ranks:
    """Each node gets its share of the joint draws."""
    means, problem = fit.random[factor].node_means, fit.problem()
    levels, terms = means.shape[:2]
    ends, normals = np.round(fit.weights.cumsum() * DRAWS).astype(int), normal_draws(levels)
    draws = np.empty((terms, levels, DRAWS))
    for node, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if start == end:
            continue
        covariance = _Covariance(fit, problem, factor, node)
        for term in range(terms):
            values, axes = np.linalg.eigh(covariance.times(np.eye(levels), term))
            errors = (axes * np.sqrt(abs(values))) @ (axes.T @ normals[:, start:end])
            draws[term, :, start:end] = means[:, term, node, None] + errors
    return decisions.Ranks.of_draws(draws)


def _counted_ranks(fit: Any, factor: int) -> decisions.Ranks:
    """An error that all levels share moves no rank, so these are the ranks of the effects less their mean."""
    own, node = fit.random[factor], fit.weights.argmax()
    covariance, (levels, terms) = _Covariance(fit, fit.problem(), factor, node), own.mean.shape
    shared = np.hstack([covariance.times(np.full((levels, 1), 1 / levels), j) for j in range(terms)])
    kept = 1 - ratio(2 * shared - shared.mean(axis=0), own.node_sds[..., node] ** 2, 0)
    scales = np.sqrt(np.maximum(kept, 0))
    centred = own._replace(
        sd=scales * own.sd,
        node_means=own.node_means - own.node_means.mean(axis=0) + own.mean.mean(axis=0)[:, None],
        node_sds=scales[..., None] * own.node_sds,
    )
    return decisions.Ranks.of(fit.distribution_of(centred, 2))
