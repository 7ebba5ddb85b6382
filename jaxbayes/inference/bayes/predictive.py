"""What a two-stage fit says about one group, whether it was fitted or is new."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes.distributions import Distribution, Mixture
from jaxbayes.distributions.blend import Blend
from jaxbayes.distributions.centred import Hyper
from jaxbayes.distributions.mixture import Mixed
from jaxbayes.inference.mixture import MixturePosterior
from jaxbayes.inference.regression import hyper_on_line
from jaxbayes.numerics.checks import Rule, finite
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.pytree import describe, events, static
from jaxbayes.numerics.rows import per_event
from jaxbayes.numerics.status import Status, flag
from jaxbayes.numerics.support import Support


class Predictive(Mixed):
    """The prior of a new group: a mixture over the posterior of the hyperparameters."""

    excess_variance: jax.Array
    """Infinite if that posterior's tail is too heavy for a variance, which no nodes can show; else zero."""

    has_atoms: ClassVar[bool] = False

    def event_ndim_of(self, name: str) -> int:
        return 0 if name == "excess_variance" else super().event_ndim_of(name)

    def _variance(self) -> jax.Array:
        return super()._variance() + self.excess_variance

    def __repr__(self) -> str:
        return describe("Mixture", {"components": self.size, "mean": self.mean, "sd": self.sd})


class GridPredictive(Predictive, Mixture, init=False):
    """One prior for each node of a grid."""


class LinePredictive(Predictive):
    """At each node, a conjugate prior whose mean has a value, log or logit that is itself normal.

    That uncertainty widens the node's prior or posterior. This is exact for normal data, and right
    in the mean and variance to first order for counts.
    """

    weights: jax.Array = events(1)
    design: jax.Array = events(1)
    coefficients: jax.Array = events(2)
    covariances: jax.Array = events(3)
    squared_spreads: jax.Array = events(1)
    model: Any = static()
    """The class of the likelihood."""

    @property
    def size(self) -> int:
        return self.weights.shape[-1]

    @property
    def support(self) -> Support:
        return self.model.form.support

    def rules(self) -> list[Rule]:
        return [finite("weights", self.weights), finite("design", self.design)]

    def blend(self) -> Blend:
        return self.widened(lambda hyper: hyper)

    def at_modes(self) -> Blend:
        """The nodes' priors, with the coefficients taken as known."""
        return self._blend(self._hyper(self._predictors()))

    def widened(self, update: Any) -> Blend:
        """The nodes' priors after an update, with the variance that the coefficients add to its mean."""
        predictors, design = self._predictors(), self._design()
        (mean, dispersion), (slope, _) = jax.jvp(
            lambda x: update(self._hyper(x)), (predictors,), (jnp.ones_like(predictors),)
        )
        errors = jnp.einsum(
            "ri,rkij,rj->kr", design, self.covariances, design, precision=lax.Precision.HIGHEST
        )
        constant, linear, quadratic = self.model.family.variance_coefficients
        added = ratio(slope**2 * errors, constant + mean * (linear + quadratic * mean), 0)
        return self._blend(Hyper(mean, dispersion + added * (1 - quadratic * dispersion)))

    def _design(self) -> jax.Array:
        return jnp.where(jnp.isfinite(self.design), self.design, 0)

    def _predictors(self) -> jax.Array:
        return jnp.einsum("ri,rki->kr", self._design(), self.coefficients, precision=lax.Precision.HIGHEST)

    def _hyper(self, predictors: jax.Array) -> Hyper:
        return hyper_on_line(self.model.form, predictors, self.squared_spreads.T)

    def _blend(self, hyper: Hyper) -> Blend:
        part: Distribution = self.model.form.from_hyper(hyper)
        return Blend(self.weights.T, (part,))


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
            return self.prior.widened(data.update)
        return super().blend()
