"""The prior that a two-stage fit gives a group."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes.distributions import Distribution, Mixture
from jaxbayes.distributions.blend import Blend
from jaxbayes.distributions.centred import Hyper
from jaxbayes.distributions.mixed import Mixed
from jaxbayes.inference.marginal.regression import hyper_on_line
from jaxbayes.numerics.checks import Rule, finite
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.linear import matvec
from jaxbayes.numerics.pytree import describe, events, map_numbers, static
from jaxbayes.numerics.support import Support

Update = Callable[[Hyper], Hyper]


class Predictive(Mixed):
    """The prior of a new group: a mixture over the posterior of the hyperparameters."""

    excess_variance: jax.Array
    """Infinite if that posterior's tail is too heavy for a variance, which no nodes can show; else zero."""

    @property
    def has_atoms(self) -> bool:
        return False

    def capacity_for(self, rows: int) -> None:
        """How many weights underflow depends on the data, and each number would compile anew."""

    def event_ndim_of(self, name: str) -> int:
        return 0 if name == "excess_variance" else super().event_ndim_of(name)

    def _excess_variance(self) -> jax.Array:
        return self.excess_variance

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
        return self.updated(lambda hyper: hyper)

    def for_rows(self, design: jax.Array) -> "LinePredictive":
        """The same nodes, with this design in place of the one that they had."""
        nodes = map_numbers(lambda x, ndim: x.reshape(x.shape[x.ndim - ndim :]), self.replace(design=None))
        return nodes.replace(design=design)

    def at_modes(self) -> Blend:
        """The nodes' priors, with the coefficients taken as known."""
        return self._blend(hyper_on_line(self.model.form, *self._nodes()[:2]))

    def updated(self, update: Update) -> Blend:
        """The nodes' priors, updated and widened."""
        return self._blend(self._widened(update, *self._nodes()))

    def moments(self, update: Update) -> tuple[jax.Array, jax.Array]:
        """The mean and variance of `updated`, node by node, which is quicker if they are few."""
        design, weights = self._design(), [self.weights[..., k] for k in range(self.size)]

        def member(k: int) -> Distribution:
            predictor = jnp.sum(design * self.coefficients[..., k, :], axis=-1)
            error = jnp.sum(design * matvec(self.covariances[..., k, :, :], design), axis=-1)
            return self.model.form.from_hyper(
                self._widened(update, predictor, self.squared_spreads[..., k], error)
            )

        members = [member(k) for k in range(self.size)]
        first = members[0]._mean()
        mean = first + sum(w * (m._mean() - first) for w, m in zip(weights, members, strict=True))
        parts = (w * (m._variance() + (m._mean() - mean) ** 2) for w, m in zip(weights, members, strict=True))
        return mean, sum(parts, jnp.zeros_like(mean))

    def matching(self, mean: jax.Array, variance: jax.Array) -> Distribution:
        """The conjugate prior with this mean and variance."""
        quadratic = self.model.family.variance_coefficients[2]
        return self.model.form.from_hyper(
            Hyper(mean, ratio(variance, self._unit_variance(mean) + quadratic * variance, 0))
        )

    def _widened(
        self, update: Update, predictor: jax.Array, squared_spread: jax.Array, error: jax.Array
    ) -> Hyper:
        """A prior after an update, with the variance that the predictor's error adds to its mean."""
        (mean, dispersion), (slope, _) = jax.jvp(
            lambda x: update(hyper_on_line(self.model.form, x, squared_spread)),
            (predictor,),
            (jnp.ones_like(predictor),),
        )
        added = ratio(slope**2 * error, self._unit_variance(mean), 0)
        return Hyper(mean, dispersion + added * (1 - self.model.family.variance_coefficients[2] * dispersion))

    def _unit_variance(self, mean: jax.Array) -> jax.Array:
        return self.model.unchecked().unit_variance(mean)

    def _design(self) -> jax.Array:
        return jnp.where(jnp.isfinite(self.design), self.design, 0)

    def _nodes(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """For flat rows, the predictors, the squared spreads, and the predictors' variances."""
        design, product = self._design(), functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)
        errors = product("ri,rkij,rj->kr", design, self.covariances, design)
        return product("ri,rki->kr", design, self.coefficients), self.squared_spreads.T, errors

    def _blend(self, hyper: Hyper) -> Blend:
        return Blend(self.weights.T, (self.model.form.from_hyper(hyper),))
