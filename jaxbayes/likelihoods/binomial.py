"""Successes out of a number of trials."""

from typing import Any

import jax
import numpy as np

from jaxbayes import distributions, families
from jaxbayes.core.precision import ArrayLike
from jaxbayes.core.rows import Rows
from jaxbayes.core.rules import Rule, amount
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions.centred import Hyper
from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.likelihoods.condensed import condense_binomial
from jaxbayes.numerics.special import log_beta_binomial, log_poisson


@uses_xp
class Binomial(ExponentialLikelihood):
    """successes ~ Binomial(trials, probability). The parameter is the probability.

    Args:
        successes: from zero to `trials`, or NaN if unknown.
        trials: a row with none carries no information.

    Example:
        >>> jb.posterior(likelihoods.Binomial([0, 7], trials=8), dist.Beta(1, 1)).mean
        array([0.1, 0.8])
    """

    successes: jax.Array
    trials: jax.Array

    family = families.binomial
    form = distributions.Beta
    documented = "successes trials"

    def __init__(self, successes: ArrayLike, trials: ArrayLike) -> None:
        self._store(successes=successes, trials=trials)

    def rules(self) -> list[Rule]:
        return [
            amount("successes", self.successes),
            amount("trials", self.trials),
            Rule("successes", "not exceed trials", self.successes, self.successes > self.trials),
        ]

    def statistics(self) -> tuple[jax.Array, jax.Array]:
        return self.successes, self.trials

    def log_marginal(self, hyper: Hyper) -> jax.Array:
        shares = hyper.centre, 1 - hyper.centre
        return log_beta_binomial(self.successes, self.trials - self.successes, shares, hyper.dispersion)

    def _log_prob(self, parameter: jax.Array) -> jax.Array:
        # Two Poisson counts, given their total.
        successes = log_poisson(self.successes, self.trials * parameter)
        failures = log_poisson(self.trials - self.successes, self.trials * (1 - parameter))
        return successes + failures - log_poisson(self.trials, self.trials)

    @property
    def informs_dispersion(self) -> jax.Array:
        return self.trials > 1

    def condense(self, counts: Any) -> list[Rows]:
        return condense_binomial(*np.broadcast_arrays(self.successes, self.trials, counts))
