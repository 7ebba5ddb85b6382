"""Log likelihoods regrouped so that their costly terms are summed over distinct counts only.

These forms cancel as differences of `gammaln` do, so they serve only where counts are moderate.
"""

from typing import ClassVar

import jax
import numpy as np

from jaxbayes import distributions
from jaxbayes.core import xp
from jaxbayes.core.layout import pad, padded_length, tally
from jaxbayes.distributions.centred import Hyper
from jaxbayes.families.likelihood import Chart, ExponentialLikelihood, Part
from jaxbayes.numerics.elementary import log, log1p_quotient
from jaxbayes.numerics.special import log_gamma_poisson, log_negative_binomial

_LARGEST_MEAN_COUNT = 1e5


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


def condense_binomial(successes: np.ndarray, trials: np.ndarray, weights: np.ndarray | None) -> list[Part]:
    """One table of the distinct successes, failures and trials."""
    values, totals = zip(
        *(tally(counts, weights) for counts in (successes, trials - successes, trials)), strict=True
    )
    size = np.average(values[2], weights=totals[2])
    side = np.repeat([1.0, -1.0, 0.0], [len(counts) for counts in values])
    if size > _LARGEST_MEAN_COUNT or len(side) > len(trials):
        return []
    table = CountFactors.unchecked(count=np.concatenate(values), size=np.full_like(side, size), side=side)
    return [_padded(table, np.where(side == 0, -1, 1) * np.concatenate(totals))]


class NegativeBinomialMarginal(ExponentialLikelihood):
    """Rows whose log marginal is a negative binomial's, plus a constant."""

    count_field: ClassVar[str]
    """The field that determines the count."""

    def negative_binomial(self, hyper: Hyper) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The count, the mean, and the inverse shape, which all rows share."""
        raise NotImplementedError

    def fit_terms(self, chart: Chart, offset: jax.Array, dispersion: jax.Array) -> jax.Array:
        return log_negative_binomial(*self.negative_binomial(self.hyper_at(chart, offset, dispersion)))

    def condense(self, weights: np.ndarray | None) -> list[Part]:
        counts, totals = tally(getattr(self, self.count_field), weights)
        if np.average(counts, weights=totals) > _LARGEST_MEAN_COUNT or len(counts) > self.batch_shape[0] / 4:
            return []
        table = jax.tree.map(lambda _: np.ones_like(counts), self).replace(**{self.count_field: counts})
        return [Part(_MeanTerms(self), weights), _padded(_CountTerms(table), totals)]


class _MeanTerms(ExponentialLikelihood):
    """The part of a negative binomial's log probability that involves its mean."""

    rows: NegativeBinomialMarginal

    def statistics(self) -> tuple[jax.Array, jax.Array]:
        return self.rows.statistics()

    def fit_terms(self, chart: Chart, offset: jax.Array, dispersion: jax.Array) -> jax.Array:
        return _mean_terms(*self.rows.negative_binomial(self.rows.hyper_at(chart, offset, dispersion)))


class _CountTerms(_MeanTerms):
    """The rest, which is the same at any mean."""

    def fit_terms(self, chart: Chart, offset: jax.Array, dispersion: jax.Array) -> jax.Array:
        count, _, inverse_shape = self.rows.negative_binomial(self.rows.hyper_at(chart, offset, dispersion))
        arguments = count, count + 1, inverse_shape
        return log_negative_binomial(*arguments) - _mean_terms(*arguments)


def _mean_terms(count: jax.Array, mean: jax.Array, inverse_shape: jax.Array) -> jax.Array:
    return count * log(mean) - (1 + inverse_shape * count) * mean * log1p_quotient(inverse_shape * mean)


def _padded(table: ExponentialLikelihood, weights: np.ndarray) -> Part:
    length = padded_length(len(weights))
    return Part(pad(table, length), pad(weights, length, 0))
