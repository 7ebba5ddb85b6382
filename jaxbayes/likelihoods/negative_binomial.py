"""Over-dispersed counts."""

from typing import Any

import jax
import numpy as np

from jaxbayes import distributions, families
from jaxbayes.core import xp
from jaxbayes.core.precision import ArrayLike
from jaxbayes.core.rows import Rows
from jaxbayes.core.rules import Rule, amount
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions.centred import Hyper
from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.likelihoods.condensed import condense_negative_binomial
from jaxbayes.numerics.elementary import reciprocal
from jaxbayes.numerics.special import log_beta_binomial


@uses_xp
class NegativeBinomial(ExponentialLikelihood):
    """The total of `size` geometric counts. The parameter is the mean of one: E[count] / size.

    Args:
        count: their sum.
        size: how many there are, which need not be whole.

    Example:
        >>> jb.posterior(likelihoods.NegativeBinomial([0, 9], size=2), dist.BetaPrime(3, 3)).mean.round(3)
        array([0.75, 3.  ])
    """

    count: jax.Array
    size: jax.Array

    family = families.negative_binomial
    form = distributions.BetaPrime
    documented = "count size"

    def __init__(self, count: ArrayLike, size: ArrayLike) -> None:
        self._store(count=count, size=size)

    def rules(self) -> list[Rule]:
        return [
            amount("count", self.count),
            amount("size", self.size),
            Rule("count", "be 0 where size is 0", self.count, (self.size == 0) & (self.count > 0)),
        ]

    def statistics(self) -> tuple[jax.Array, jax.Array]:
        return self.count, self.size

    def log_marginal(self, hyper: Hyper) -> jax.Array:
        # A beta-binomial in which the last trial is known to be a failure.
        failure = reciprocal(1 + hyper.centre)
        shares = hyper.centre * failure, failure
        trials = log_beta_binomial(self.count, self.size, shares, hyper.dispersion * failure)
        return trials - xp.log1p(self.count / self.size)

    def condense(self, counts: Any) -> list[Rows]:
        return condense_negative_binomial(*np.broadcast_arrays(self.count, self.size, counts))
