"""Counts over several categories."""

import jax

from jaxbayes import distributions, families
from jaxbayes.core import xp
from jaxbayes.core.precision import ArrayLike
from jaxbayes.core.records import events
from jaxbayes.core.rules import Rule, amount
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions.centred import Hyper
from jaxbayes.families.likelihood import Chart, ExponentialLikelihood
from jaxbayes.likelihoods.binomial import Binomial
from jaxbayes.numerics.special import log_gamma_poisson


@uses_xp
class Multinomial(ExponentialLikelihood):
    """Counts in categories. The parameter is their probabilities.

    Args:
        counts: with the categories on the last axis.

    Example:
        >>> jb.posterior(likelihoods.Multinomial([5, 2, 0]), dist.Dirichlet([1, 1, 1])).mean.round(3)
        array([0.6, 0.3, 0.1])
    """

    counts: jax.Array = events(1)

    family = families.binomial  # of one category against the rest
    form = distributions.Dirichlet
    documented = "counts"

    def __init__(self, counts: ArrayLike) -> None:
        self._store(counts=counts)

    def rules(self) -> list[Rule]:
        return [amount("counts", self.counts)]

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.counts.shape[-1:]

    def statistics(self) -> tuple[jax.Array, jax.Array]:
        return self.counts, self.counts.sum(axis=-1)

    def log_marginal(self, hyper: Hyper) -> jax.Array:
        return self._cells(hyper).sum(axis=-1)

    def posterior_variance(self, hyper: Hyper) -> jax.Array:
        counts, trials = self._usable_statistics()
        categories = Binomial.unchecked(successes=counts, trials=trials[..., None])
        return categories.posterior_variance(Hyper(hyper.centre, hyper.dispersion[..., None]))

    @property
    def informs_dispersion(self) -> jax.Array:
        return self.counts.sum(axis=-1) > 1

    def centre_at(self, chart: Chart, offset: jax.Array) -> jax.Array:
        return chart.origin * xp.exp(offset)

    def fit_terms(self, chart: Chart, offset: jax.Array, dispersion: jax.Array) -> jax.Array:
        return self._cells(self.hyper_at(chart, offset, dispersion))

    def _cells(self, hyper: Hyper) -> jax.Array:
        """Each category's part of the log marginal, with an even share of the total's."""
        trials, dispersion = self.counts.sum(axis=-1, keepdims=True), hyper.dispersion[..., None]
        whole = log_gamma_poisson(trials, trials, xp.ones_like(dispersion), dispersion)
        return log_gamma_poisson(self.counts, trials, hyper.centre, dispersion) - whole / self.event_shape[0]
