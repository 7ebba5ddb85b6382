"""The posterior that a two-stage fit gives a group, whether it was fitted or is new."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxbayes.distributions import Distribution
from jaxbayes.distributions.blend import Blend
from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.inference.bayes.predictive import LinePredictive, Predictive
from jaxbayes.inference.engines.mixture import MixturePosterior
from jaxbayes.numerics.rows import per_event
from jaxbayes.numerics.status import Status, flag


class TwoStagePosterior(MixturePosterior):
    """The posterior of a new row, which reweights the nodes by what it says about them."""

    prior: Predictive

    has_atoms: ClassVar[bool] = False

    def _variance(self) -> jax.Array:
        return super()._variance() + per_event(self._excess_variance(), len(self.event_shape))

    def _status(self) -> jax.Array:
        return super()._status() | flag(self._excess_variance() > 0, Status.NO_MOMENT)

    def _capacity(self) -> None:
        """How many weights underflow depends on the data, and each number would compile anew."""

    def _excess_variance(self) -> jax.Array:
        return jnp.where(self.data.absent, self.prior.excess_variance, 0)


class FittedPosterior(TwoStagePosterior):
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
