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
from jaxbayes.numerics.elementary import log1p_quotient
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


def condense_binomial(successes: np.ndarray, trials: np.ndarray, counts: np.ndarray) -> list[Rows]:
    """One table of the distinct successes, failures and trials."""
    values, totals = zip(*(distinct(x, counts) for x in (successes, trials - successes, trials)), strict=True)
    size = np.average(values[2], weights=totals[2])
    if size > _LARGEST_MEAN_COUNT:
        return []
    side = np.repeat([1.0, -1.0, 0.0], [len(x) for x in values])
    table = CountFactors.unchecked(count=np.concatenate(values), size=np.full_like(side, size), side=side)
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
        table = jax.tree.map(lambda _: np.ones_like(values), self).replace(**{self.count_field: values})
        return [Rows(_MeanTerms(self), counts), Rows(_CountTerms(table), xp.asarray(totals))]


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
    gain = count * xp.log(xp.where(count == 0, 1, mean))
    return gain - (1 + inverse_shape * count) * mean * log1p_quotient(inverse_shape * mean)
