"""Counts of events over an exposure."""

import jax

from jaxbayes import distributions, families
from jaxbayes.distributions.centred import Hyper
from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.numerics.checks import Rule, amount
from jaxbayes.numerics.precision import ArrayLike
from jaxbayes.numerics.special import log_gamma_poisson


class Poisson(ExponentialLikelihood):
    """count ~ Poisson(exposure * rate). The parameter is the rate."""

    count: jax.Array
    exposure: jax.Array

    family = families.poisson
    form = distributions.Gamma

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
        return log_gamma_poisson(self.count, self.exposure, *hyper)
