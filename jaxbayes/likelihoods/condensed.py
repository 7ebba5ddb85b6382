"""Log likelihoods regrouped so that their costly terms are summed over distinct counts only.

These forms cancel as differences of `gammaln` do, so they serve only where counts are moderate.
"""

from typing import Any, ClassVar

import jax
import numpy as np

from jaxbayes import distributions
from jaxbayes.core import xp
from jaxbayes.core.rows import Rows, distinct
from jaxbayes.distributions.centred import Hyper
from jaxbayes.families.likelihood import Chart, ExponentialLikelihood
from jaxbayes.numerics.chebyshev import interpolatory_rule
from jaxbayes.numerics.elementary import log1p_quotient
from jaxbayes.numerics.special import log_gamma_poisson, log_negative_binomial

_LARGEST_MEAN_COUNT = 1e5
_WORTH_INTERPOLATING = 512  # rows


class CountFactors(ExponentialLikelihood):
    """The factors of a beta-binomial likelihood, each of which depends on one count alone."""

    count: jax.Array
    size: jax.Array
    side: jax.Array
    """1 for a count of successes, -1 for one of failures, 0 for one of trials."""

    form = distributions.Beta

    def statistics(self) -> tuple[jax.Array, jax.Array]:
        return self.count, self.size

    def log_marginal(self, hyper: Hyper) -> jax.Array:
        share = xp.where(self.side > 0, hyper.centre, xp.where(self.side < 0, 1 - hyper.centre, 1))
        return log_gamma_poisson(self.count, self.size, share, hyper.dispersion)


class _OddsFactors(CountFactors):
    """The same, under a beta prime prior for the odds."""

    form = distributions.BetaPrime  # type: ignore[assignment]

    def log_marginal(self, hyper: Hyper) -> jax.Array:
        failure = 1 / (1 + hyper.centre)
        share = xp.where(self.side > 0, hyper.centre * failure, xp.where(self.side < 0, failure, 1))
        return log_gamma_poisson(self.count, self.size, share, hyper.dispersion * failure)


def condense_binomial(successes: np.ndarray, trials: np.ndarray, counts: np.ndarray) -> list[Rows]:
    """One table of the distinct successes, failures and trials."""
    return _factors(CountFactors, [distinct(x, counts) for x in (successes, trials - successes, trials)])


def condense_negative_binomial(count: np.ndarray, size: np.ndarray, counts: np.ndarray) -> list[Rows]:
    """The same, with the size as the failures. It need not be whole, so it is interpolated in its log."""
    if len(counts) <= _WORTH_INTERPOLATING:
        return []
    rules = (interpolatory_rule(np.log(x), [counts]) for x in (size, size + count))
    return _factors(_OddsFactors, [distinct(count, counts), *((np.exp(logs), x[0]) for logs, x in rules)])


def _factors(kind: type[CountFactors], sides: list[tuple[Any, Any]]) -> list[Rows]:
    values, totals = zip(*sides, strict=True)
    size = np.average(values[2], weights=totals[2])
    if size > _LARGEST_MEAN_COUNT:
        return []
    side = np.repeat([1.0, -1.0, 0.0], [len(x) for x in values])
    table = kind.unchecked(count=np.concatenate(values), size=np.full_like(side, size), side=side)
    return [Rows(table, xp.where(side == 0, -1, 1) * xp.concatenate(totals))]


class NegativeBinomialMarginal(ExponentialLikelihood):
    """Rows whose log marginal is a negative binomial's, plus a constant."""

    count_field: ClassVar[str]
    """The field that determines the count."""

    def negative_binomial(self, hyper: Hyper) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The count, the mean, and the inverse shape, which all rows share."""
        raise NotImplementedError

    def fit_terms(self, chart: Chart, offset: jax.Array, dispersion: jax.Array) -> jax.Array:
        return log_negative_binomial(*self.negative_binomial(self.hyper_at(chart, offset, dispersion)))

    def condense(self, counts: Any) -> list[Rows]:
        values, totals = distinct(np.broadcast_to(getattr(self, self.count_field), counts.shape), counts)
        if np.average(values, weights=totals) > _LARGEST_MEAN_COUNT:
            return []
        unit, hyper = jax.tree.map(lambda _: np.ones(1), self), Hyper._make(np.array([1.0, 0.0]))
        table = jax.tree.map(lambda _: np.ones_like(values), self).replace(**{self.count_field: values})
        count, mean, _ = self.negative_binomial(hyper)
        exposure = mean / unit.negative_binomial(hyper)[1]
        *columns, weights = _on_few_exposures(*np.broadcast_arrays(count, exposure, counts))
        return [Rows(_MeanTerms(unit, *columns), weights), Rows(_CountTerms(table), xp.asarray(totals))]


def _on_few_exposures(count: Any, exposure: Any, weights: Any) -> tuple[Any, Any, Any, Any]:
    """The columns of `_MeanTerms` and their weights. Its terms are smooth in the log exposure.

    Rows and events get nodes of their own: a sum that mixed them would cancel where counts are large.
    """
    if len(weights) <= _WORTH_INTERPOLATING:
        return np.ones_like(count), count, exposure, weights
    logs, moved = interpolatory_rule(np.log(exposure), [weights, weights * count])
    is_event = np.repeat([0.0, 1.0], len(logs))
    return 1 - is_event, is_event, np.tile(np.exp(logs), 2), moved.ravel()


class _CountTerms(ExponentialLikelihood):
    """The part of a negative binomial's log probability that is the same at any mean."""

    rows: NegativeBinomialMarginal

    def fit_terms(self, chart: Chart, offset: jax.Array, dispersion: jax.Array) -> jax.Array:
        count, _, inverse_shape = self.rows.negative_binomial(self.rows.hyper_at(chart, offset, dispersion))
        arguments = count, count + 1, inverse_shape
        return log_negative_binomial(*arguments) - _mean_terms(1, *arguments)


class _MeanTerms(ExponentialLikelihood):
    """The part that depends on the mean, which is that of the `unit` row times the exposure."""

    unit: NegativeBinomialMarginal
    rows: jax.Array
    """How many rows of this exposure share the count."""
    count: jax.Array
    exposure: jax.Array

    def fit_terms(self, chart: Chart, offset: jax.Array, dispersion: jax.Array) -> jax.Array:
        _, mean, inverse_shape = self.unit.negative_binomial(self.unit.hyper_at(chart, offset, dispersion))
        return _mean_terms(self.rows, self.count, self.exposure * mean, inverse_shape)


def _mean_terms(
    rows: jax.Array | int, count: jax.Array, mean: jax.Array, inverse_shape: jax.Array
) -> jax.Array:
    gain = count * xp.log(xp.where(count == 0, 1, mean))
    return gain - (rows + inverse_shape * count) * mean * log1p_quotient(inverse_shape * mean)
