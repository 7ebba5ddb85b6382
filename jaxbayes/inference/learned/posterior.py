"""The posterior under a learned prior, with error rates that hold even if it has too little weight at zero.

The data say little about that weight: mass near zero explains them as well as mass at it. But they do
determine the marginal density f, and P(θ = 0 | y) is at most f(y | 0) / f(y). For normal noise, so is the
chance that θ and y differ in sign. In large samples, this bound gives Benjamini and Hochberg's lists.
"""

import math
from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.layout import per_event
from jaxbayes.core.precision import ArrayLike
from jaxbayes.core.records import on_host
from jaxbayes.core.status import Status
from jaxbayes.core.summaries import row_method, uses_xp
from jaxbayes.distributions import Mixture
from jaxbayes.distributions.mixture_block import MixtureBlock
from jaxbayes.inference.engines.mixture import MixturePosterior
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.inference.learned.count_quantiles import count_quantiles
from jaxbayes.likelihoods import Binomial, Poisson
from jaxbayes.numerics.covariance import outer


@uses_xp
class LearnedPosterior(MixturePosterior):
    """The posterior under a learned prior."""

    conservative: jax.Array | None
    """1 if the error rates are raised to their bound, and 0 or None if not."""
    testing_prior: Mixture | None
    """A prior that favours the null. The error rates are at least those that it gives."""

    @row_method
    def log_error_rates(self, null: ArrayLike) -> tuple[jax.Array, jax.Array]:
        rates = LearnedPosterior._block_error_rates, xp.asarray(null)
        if self.testing_prior is None:
            return self.by_block(*rates)
        own = self.replace(conservative=None).by_block(*rates)
        other = self.replace(prior=self.testing_prior)
        tested = other.replace(capacity=other._capacity()).by_block(*rates)
        return xp.maximum(own[0], tested[0]), xp.maximum(own[1], tested[1])

    def _shared_quantiles(self, probabilities: np.ndarray) -> Any:
        data: Any = self.data
        prior: Any = self.prior
        is_shared = len(self.batch_shape) == 1 and math.prod(prior.batch_shape) == 1
        if (
            type(data) not in (Binomial, Poisson)
            or self.has_atoms
            or not is_shared
            or type(prior.components) is not data.form
        ):
            return super()._shared_quantiles(probabilities)
        found = count_quantiles(data, prior, probabilities)
        # A row that is outside has a prior of its own.
        if (left := np.flatnonzero(np.isnan(found).any(axis=0) | (self.status & Status.OUTSIDE > 0))).size:
            rows = jax.tree.map(lambda x: x[left] if len(x) > 1 else x, data)
            found[:, left] = self._inputs().replace(data=rows)._quantile(xp.asarray(probabilities)[:, None])
        return found

    def _quantiles(self, probabilities: jax.Array) -> jax.Array:
        if not on_host((self, probabilities)):
            return super()._quantiles(probabilities)
        # Stacked, an interval's two ends would count as twice the rows, and be compiled where few need not.
        return xp.stack([self._quantile(probability) for probability in probabilities])

    def _inputs(self) -> MixturePosterior:
        return super()._inputs().replace(testing_prior=None)

    def log_error_floor(self, null: jax.Array) -> jax.Array:
        """What `Hits` takes as the least error rate of a claim."""
        return self.log_error_rates(null)[1]

    def _block_error_rates(self, null: jax.Array) -> tuple[jax.Array, jax.Array]:
        lfdr, lfsr = Posterior.log_error_rates(self, null)
        if self.conservative is None:
            return lfdr, lfsr
        posteriors, prior = self._updates
        marginal = prior.reweighted(posteriors.each(lambda part: part.log_marginal))[1]
        bound = self._log_null_density(prior, null) - per_event(marginal, len(self.event_shape))
        bounded = per_event(self.conservative > 0, bound.ndim - self.conservative.ndim)
        bound = xp.where(bounded, xp.where(bound < 0, bound, 0), -np.inf)
        return xp.maximum(lfdr, bound), xp.maximum(lfsr, bound)

    def _log_null_density(self, prior: MixtureBlock, null: jax.Array) -> jax.Array:
        """log f(y | null). For vectors, each outcome in turn is null and the others follow the prior."""
        if not self.event_shape:
            return self.data.log_prob(null)
        (part,), (outcomes,) = prior.parts, self.event_shape
        kept = 1 - xp.eye(outcomes, dtype=prior.weights.dtype)[None, :, None]
        loc = xp.where(kept > 0, part.loc[:, None], null)
        zeroed = part.replace(loc=loc, covariance=part.covariance[:, None] * outer(kept))
        zeroed = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), zeroed)
        logs = self.component_marginals(self.data, prior._replace(parts=(zeroed,)))[0]
        logs = logs.reshape(-1, outcomes, logs.shape[1])
        return MixtureBlock(prior.weights[:, None], ()).reweighted(logs)[1].T
