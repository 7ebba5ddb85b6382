"""What a mixed model has learned, without its rows. This is exactly what is saved.

Given the coefficients β, a level's effects are normal, with a mean that is linear in β. The effects of two
factors' levels are correlated too. That is kept for the most closely tied pairs of levels; leaving the others
out makes an interval slightly too long.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxbayes import distributions
from jaxbayes.core.records import describe
from jaxbayes.core.status import Status
from jaxbayes.inference.mixed.design import Design, Layout
from jaxbayes.inference.mixed.expected import Expected
from jaxbayes.inference.mixed.likelihood import Solution
from jaxbayes.inference.mixed.matrices import Predictors
from jaxbayes.inference.mixed.moments import Moments
from jaxbayes.inference.mixed.paths import Paths
from jaxbayes.inference.mixed.pattern import Pattern
from jaxbayes.inference.mixed.responses import Response
from jaxbayes.numerics.covariance import symmetric
from jaxbayes.numerics.elementary import ratio

_PAIRS_PER_LEVEL = 4


class LevelEffects(NamedTuple):
    """One factor's effects, in working coordinates."""

    means: np.ndarray
    covariances: np.ndarray
    """Each level's covariance matrix, given the coefficients."""
    loadings: np.ndarray
    """The slopes of the means in the coefficients."""
    prior: np.ndarray
    """The covariance of an unseen level's effects."""
    third_cumulants: np.ndarray
    """For a factor of one term, each level's third cumulant. It is empty if the effects count as normal."""


class Ties(NamedTuple):
    """Sorted pairs of levels of two factors, with their effects' covariances given the coefficients."""

    first: np.ndarray
    second: np.ndarray
    covariances: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MixedPredictor:
    """A fitted mixed model. Under `bayes`, its moments include the uncertainty of the variances."""

    layout: Layout
    method: str
    status: int
    mean: np.ndarray
    """The mean of the working coefficients."""
    covariance: np.ndarray
    residual_variance: float | None
    """None if each row's se was known."""
    effects: list[LevelEffects]
    ties: Mapping[tuple[int, int], Ties]
    drift: Paths | None
    response: Response | None
    """None for normal rows."""
    parameters: dict[str, float]
    balance: float = 0.0
    """What is added to the linear predictor, so that the fitted rows' predictions sum to their total."""

    def skewed(self, pattern: Pattern, skewness: np.ndarray, is_used: Any) -> MixedPredictor:
        """This predictor with third cumulants for the factors of one term.

        A row gives an effect the skewness of its η, times the cube of their correlation. These add up over a
        level's rows, except that under exact quadrature each row has the whole.
        """
        design, effects = pattern.design, list(self.effects)
        sds = np.sqrt(np.maximum(self._linear_predictor(design)[1], 0))
        for k, (z, codes, factor) in enumerate(zip(design.slopes, design.codes, effects, strict=True)):
            if len(z) == 1:
                own, is_told = np.sqrt(factor.covariances.ravel()), is_used & (sds > 0)
                lent = (skewness * ratio(z[0] * own[codes], sds, 0) ** 3)[is_told]
                total, count = (np.bincount(codes[is_told], x, len(own)) for x in (lent, None))
                repeats = np.maximum(count, 1) if pattern.has_one_effect else 1
                effects[k] = factor._replace(third_cumulants=total / repeats * own**3)
        return dataclasses.replace(self, effects=effects)

    @property
    def coefficient_names(self) -> list[str]:
        """The coefficients' names, as R gives them."""
        return list(self.layout.fixed.names)

    @property
    def coefficients(self) -> np.ndarray:
        """The coefficients of the fixed terms."""
        return self.layout.fixed.transform @ self.mean

    def predict(self, covariates: Any) -> Any:
        """The expected response of rows with these columns. An unseen level gets its factor's prior."""
        return self.expected(Design.new(self.layout, Predictors.of(self.layout.formula, covariates)))

    def expected(self, design: Design) -> Any:
        """A `Normal` for normal rows, and else an `Expected`. It is NaN where a row lacks a covariate."""
        mean, variance, slopes = self._linear_predictor(design)
        variance = np.where(design.complete, np.maximum(variance, 0), np.nan)
        mean = np.where(design.complete, mean + self.balance, np.nan)
        total = variance + np.maximum(np.einsum("np,np->n", slopes @ self.covariance, slopes), 0)
        if self.response:
            third = sum(
                z[0] ** 3 * _with_prior(factor.third_cumulants, 0)[codes]
                for z, codes, factor in zip(design.slopes, design.codes, self.effects, strict=True)
                if len(factor.third_cumulants)
            )
            return Expected(self.response, mean, variance, total, third)
        return distributions.Normal.unchecked(loc=mean, scale=np.sqrt(total))

    def _linear_predictor(self, design: Design) -> tuple[np.ndarray, Any, np.ndarray]:
        """Each linear predictor's mean, its variance given the coefficients, and its slopes in them."""
        mean = design.offset + self.mean @ design.fixed
        for z, codes, factor in zip(design.slopes, design.codes, self.effects, strict=True):
            mean = mean + np.einsum("in,ni->n", z, _with_prior(factor.means, 0)[codes])
        if not self.drift:
            return mean, *self._spread(design)
        drift, variance, loadings = self.drift.at(*design.histories)
        fixed, *own = np.split(loadings, np.cumsum([len(x) for x in (design.fixed, *design.slopes)]))[:-1]
        levels = list(self.drift.levels[design.histories[0]].T)
        # A drift is tied to the levels that its group had, which a new row may have left.
        stays = [a == b for a, b in zip(levels, design.codes, strict=True)]
        kept = tuple(z - same * x for z, same, x in zip(design.slopes, stays, own, strict=True))
        spread, slopes = self._spread(dataclasses.replace(design, fixed=design.fixed - fixed, slopes=kept))
        left = tuple(~same * x for same, x in zip(stays, own, strict=True))
        former = self._spread(dataclasses.replace(design, fixed=0 * fixed, slopes=left, codes=tuple(levels)))
        return mean + drift, variance + spread + former[0], slopes - former[1]

    def _spread(self, design: Design) -> tuple[Any, np.ndarray]:
        variance, slopes = 0.0, design.fixed.T.copy()
        for z, codes, factor in zip(design.slopes, design.codes, self.effects, strict=True):
            variance += np.einsum("in,nij,jn->n", z, _with_prior(factor.covariances, factor.prior)[codes], z)
            slopes += np.einsum("in,nip->np", z, _with_prior(factor.loadings, 0)[codes])
        for (j, k), ties in self.ties.items():
            width = len(self.effects[k].means) + 1
            known = ties.first.astype(np.int64) * width + ties.second
            keys = design.codes[j].astype(np.int64) * width + design.codes[k]
            places = np.minimum(np.searchsorted(known, keys), len(known) - 1)
            shared = np.einsum("in,nij,jn->n", design.slopes[j], ties.covariances[places], design.slopes[k])
            variance += 2 * np.where(known[places] == keys, shared, 0)
        return variance, slopes

    def __repr__(self) -> str:
        shown = {"formula": repr(self.layout.formula.text), "method": self.method}
        return describe("SavedFit", shown | {"status": Status(self.status).words})


def _with_prior(values: np.ndarray, prior: Any) -> np.ndarray:
    """Append the prior's value, which the code -1 of an unseen level then selects."""
    return np.concatenate([values, prior + np.zeros_like(values[:1])])


def level_effects(
    solution: Solution, moments: Moments
) -> tuple[list[LevelEffects], dict[tuple[int, int], Ties]]:
    """Each factor's effects and their ties, with the fit's moments and the correlations at its maximum.

    Where ties are sampled, the levels' variances take on the same error, which then cancels in a sum.
    """
    effects = [_given_coefficients(moments, k) for k in range(len(moments.crosses))]
    precision, roots = solution.precision, solution.roots
    known, shared, parts = precision.complement.inverse_parts()
    variances, ties = list(map(np.array, known)), {}
    for key, cells in solution.problem.pattern.cells.items():
        kept = _closest(solution, *key)
        ties[key] = Ties(cells.first[kept], cells.second[kept], np.array(shared[key][kept]))
    for x, y in parts:
        left = precision.expanded(x)
        ways = [(left, left)] if y is x else [(left, right := precision.expanded(y / 2)), (right, left)]
        for a, b in ways:
            for k, total in enumerate(variances):
                total += np.einsum("lis,ljs->lij", a[k], b[k])
            for (j, k), found in ties.items():
                found.covariances[:] += np.einsum("nis,njs->nij", a[j][found.first], b[k][found.second])
    scaled, matched = [], []
    for root, sampled, own, fitted in zip(roots, variances, solution.variances, effects, strict=True):
        ratios = fitted.covariances.diagonal(0, 1, 2) / (root @ own @ root.T).diagonal(0, 1, 2)
        scaled.append(turn := np.sqrt(np.maximum(ratios, 0))[..., None] * root)
        moved = fitted.covariances + turn @ (sampled - own) @ turn.mT
        matched.append(fitted._replace(covariances=np.where(np.eye(len(root)), np.maximum(moved, 0), moved)))
    return matched, {
        (j, k): x._replace(covariances=scaled[j][x.first] @ x.covariances @ scaled[k][x.second].mT)
        for (j, k), x in ties.items()
    }


def _given_coefficients(moments: Any, factor: int) -> LevelEffects:
    cross = moments.crosses[factor]
    loadings = cross @ np.linalg.inv(moments.coefficient_covariance)
    own = symmetric(moments.variances[factor] - loadings @ cross.mT)
    return LevelEffects(moments.means[factor], np.asarray(own), loadings, moments.priors[factor], np.zeros(0))


def _closest(solution: Solution, j: int, k: int) -> np.ndarray:
    """The cells of two factors that hold the largest shares of their levels' weight."""
    cells, statistics = solution.problem.pattern.cells[j, k], solution.problem.statistics
    first, second = (np.trace(statistics.blocks[x], axis1=1, axis2=2) + 1e-150 for x in (j, k))
    overlap = np.sum(statistics.cells[j, k] ** 2, axis=(1, 2)) / first[cells.first] / second[cells.second]
    count = min(_PAIRS_PER_LEVEL * (len(first) + len(second)) + 1000, len(overlap))
    return np.sort(np.argpartition(-overlap, count - 1)[:count])
