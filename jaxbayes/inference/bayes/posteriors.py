"""The posterior that a two-stage fit gives the groups that it was fitted to."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxbayes.distributions import Distribution
from jaxbayes.distributions.blend import Blend
from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.inference.bayes.predictive import LinePredictive
from jaxbayes.inference.engines.mixture import MixturePosterior


class FittedPosterior(MixturePosterior):
    """The rows that were fitted have had their say, so the nodes keep their weights (F3.1)."""

    def updates(self) -> tuple[Blend, Blend]:
        prior = self.prior.at_modes() if isinstance(self.prior, LinePredictive) else self.prior.blend()
        return self._component_posteriors(prior), prior

    def blend(self) -> Blend:
        if isinstance(self.prior, LinePredictive):
            data: Any = jax.tree.map(lambda x: x[None], self.data)
            return self.prior.updated(data.update)
        return super().blend()


class SharpPosterior(FittedPosterior):
    """The hyperparameters are known so well that a conjugate prior with the mixture's moments has its shape.

    Quantiles then differ by less than 1e-4 sd, and cost no more than plug-in ones.
    """

    data: ExponentialLikelihood
    prior: LinePredictive

    @property
    def approximate(self) -> bool:
        return False

    def completed(self) -> "SharpPosterior":
        return self

    def _matching(self) -> Distribution:
        return self.prior.matching(*self.prior.moments(self.data.update))

    def _mean(self) -> jax.Array:
        return self.prior.moments(self.data.update)[0]

    def _variance(self) -> jax.Array:
        return self.prior.moments(self.data.update)[1]

    def _status(self) -> jax.Array:
        return jnp.zeros((), jnp.int32)

    def _cdf(self, value: jax.Array) -> jax.Array:
        return self._matching()._cdf(value)

    def _quantile(self, probability: jax.Array) -> jax.Array:
        return self._matching()._quantile(probability)

    def _ends(self) -> tuple[Any, Any]:
        return self._matching()._ends()
