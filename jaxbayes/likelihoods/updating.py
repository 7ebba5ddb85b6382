"""Vector data that update their own conjugate prior."""

from typing import Any

import jax

from jaxbayes.distributions import Distribution
from jaxbayes.families.likelihood import Likelihood
from jaxbayes.numerics.support import REAL


class SelfUpdating(Likelihood):
    """Each method takes a prior that `conjugate` returned, and may assume that every row is valid."""

    support = REAL

    def update(self, prior: Any) -> Distribution:
        """The posterior, which is the prior for an absent row."""
        raise NotImplementedError

    def log_marginal(self, prior: Any) -> jax.Array:
        """The log density of each row."""
        raise NotImplementedError

    def credibility(self, prior: Any) -> jax.Array:
        """The matrix Z (F2.8)."""
        raise NotImplementedError

    def posterior_status(self, prior: Any) -> jax.Array:
        """Each row's status flags that depend on its posterior."""
        raise NotImplementedError
