"""Counts of events over an exposure."""

import jax

from jaxbayes import distributions, families
from jaxbayes.core.precision import ArrayLike
from jaxbayes.core.rules import Rule, amount
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions.centred import Hyper
from jaxbayes.likelihoods.condensed import NegativeBinomialMarginal
from jaxbayes.numerics.special import gamma_poisson, log_negative_binomial, log_poisson


@uses_xp
class Poisson(NegativeBinomialMarginal):
    """count ~ Poisson(exposure * rate). The parameter is the rate.

    Args:
        count: of events, or NaN if unknown.
        exposure: such as the years at risk. A row with none carries no information.

    Example:
        >>> jb.posterior(likelihoods.Poisson([0, 9], exposure=[1, 4]), dist.Gamma(1, 1)).mean
        array([0.5, 2. ])
    """

    count: jax.Array
    exposure: jax.Array

    family = families.poisson
    form = distributions.Gamma
    count_field = "count"
    documented = "count exposure"

    def __init__(self, count: ArrayLike, exposure: ArrayLike = 1.0) -> None:
        self._store(count=count, exposure=exposure)

    def rules(self) -> list[Rule]:
        unexposed = (self.exposure == 0) & (self.count > 0)
        return [
            amount("count", self.count),
            amount("exposure", self.exposure),
            Rule("count", "be 0 where exposure is 0", self.count, unexposed),
        ]

    def statistics(self) -> tuple[jax.Array, jax.Array]:
        return self.count, self.exposure

    def log_marginal(self, hyper: Hyper) -> jax.Array:
        return log_negative_binomial(*self.negative_binomial(hyper))

    def _log_prob(self, parameter: jax.Array) -> jax.Array:
        return log_poisson(self.count, self.exposure * parameter)

    def negative_binomial(self, hyper: Hyper) -> tuple[jax.Array, jax.Array, jax.Array]:
        return self.count, *gamma_poisson(self.exposure, *hyper)
