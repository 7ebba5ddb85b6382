"""The joint density of the data and the hyperparameters, in coordinates that cover the real line.

The last coordinate t is the log of a squared spread, where the prior has one. The others are inner.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxbayes.core.records import Node, static
from jaxbayes.core.status import Status
from jaxbayes.distributions import Distribution
from jaxbayes.inference.evidence import log_likelihood
from jaxbayes.inference.marginal.location import LocationObjective
from jaxbayes.inference.marginal.objective import Objective
from jaxbayes.inference.marginal.parametric import ParametricObjective
from jaxbayes.numerics import newton
from jaxbayes.numerics.elementary import log, softplus

HyperpriorLike: TypeAlias = str | Distribution | Callable[[Any], jax.Array] | None
NAMED_HYPERPRIORS = ("uniform-shrinkage", "flat")

# Juárez and Steel's (2010) prior for Student's df, and one of the same form for an exponential power.
_SHAPE_RATES = {"df": 0.1, "power": 1.0}


class Hyperprior(Node):
    """A hyperprior. Exactly one of its fields is given."""

    on_spread: Distribution | None
    name: str | None = static()
    function: Any = static()
    """A user's log density."""


class Hierarchy(Node):
    """A marginal likelihood with a hyperprior."""

    objective: Objective
    belief: Hyperprior

    @property
    def max_step(self) -> jax.Array:
        """The longest sensible step in each inner coordinate."""
        raise NotImplementedError

    @property
    def laplace(self) -> bool:
        """Whether the inner coordinates are normal given t, exactly or by Laplace's approximation."""
        return False

    @property
    def extent(self) -> tuple[jax.Array, jax.Array]:
        """The values of t between which the likelihood has its features."""
        return jnp.full_like(self.objective.size, -4), jnp.full_like(self.objective.size, 4)

    @property
    def has_spread(self) -> bool:
        """Whether t is the log of a squared spread."""
        return False

    def point(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        """The coordinates that `prior` and `log_likelihood` take."""
        return jnp.append(inner, t)

    def log_dispersion(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        """About the log odds of the most precise row's Z."""
        return t

    def prior(self, point: jax.Array) -> Distribution:
        """The prior of the groups."""
        return self.objective.prior(point)

    def log_likelihood(self, point: jax.Array) -> jax.Array:
        """The log marginal likelihood, less a constant."""
        return log_likelihood(self.objective.data, self.objective.weights, self.prior(point))

    def log_constant(self, point: jax.Array) -> jax.Array | float:
        """What `log_likelihood` leaves out, judged at a point."""
        return 0.0

    def log_hyperprior(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        """The log density of the coordinates."""
        volume = log_volume(lambda x: ravel_pytree(self.parameters(x[:-1], x[-1]))[0], jnp.append(inner, t))
        return self._log_own_density(inner, t) + volume

    def laplace_error(self, inner: jax.Array, t: jax.Array, covariance: jax.Array) -> jax.Array | float:
        """What taking the inner coordinates as normal, with these typical moments, may cost a row in sds."""
        return 0.0

    def parameters(self, inner: jax.Array, t: jax.Array) -> Any:
        """What to report."""
        raise NotImplementedError

    def spread(self, t: jax.Array) -> jax.Array:
        """The last hyperparameter."""
        raise NotImplementedError

    def log_joint(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        """The log posterior density, less a constant."""
        return self._log_joint(self.log_likelihood, inner, t)

    def expand(self, inner: jax.Array, t: jax.Array) -> newton.Expansion:
        """Minus `log_joint`, with its derivatives in the inner coordinates."""
        return newton.expand(lambda x: -self.log_joint(x, t), inner)

    def _log_own_density(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        """The log density of `parameters`."""
        raise NotImplementedError

    def _log_joint(self, likelihood: newton.Scalar, inner: jax.Array, t: jax.Array) -> jax.Array:
        # Without data a flat hyperprior has no posterior, and a standard normal keeps things finite.
        void = self.objective.status & (Status.NO_DATA | Status.INVALID) != 0
        joint = likelihood(self.point(inner, t)) + self.log_hyperprior(inner, t)
        return jnp.where(void, -(jnp.sum(inner**2) + t**2) / 2, joint)

    def _log_spread_density(self, spread: jax.Array, log_odds: jax.Array) -> jax.Array:
        """The log density of the log of spread². `log_odds` is that of a typical row's Z."""
        if (prior := self.belief.on_spread) is not None:
            positive = log(1 - prior.cdf(0.0)) if prior.support.low < 0 else 0
            return prior.log_prob(spread) - positive + log(spread / 2)
        return log(spread / 2) if self.belief.name == "flat" else log_odds - 2 * softplus(log_odds)


def mean_error(errors: jax.Array, counts: jax.Array) -> jax.Array:
    """The rows' mean standard error, which scales the default hyperprior. With no rows it is 1.

    A geometric mean would follow the most precise rows, and leave the others' intervals too short.
    """
    total = jnp.sum(counts * jnp.where(counts != 0, errors, 0))
    return jnp.where(counts.any(), total, 1) / jnp.where(counts.any(), counts.sum(), 1)


def log_volume(function: Callable[[jax.Array], jax.Array], point: jax.Array) -> jax.Array:
    """The log of the factor by which a change of coordinates stretches volumes."""
    return jnp.linalg.slogdet(jax.jacfwd(function)(point))[1]


class LocationHierarchy(Hierarchy):
    """The coordinates are the free ones among a prior's loc, the log of its shape, and that of its scale²."""

    objective: LocationObjective
    noise: jax.Array
    """The scale at which a typical row's Z would be a half."""

    @property
    def names(self) -> list[str]:
        """The free parameters, with the scale last."""
        return sorted(self.objective.free, key=lambda name: name == "scale")

    @property
    def has_spread(self) -> bool:
        return "scale" in self.names

    @property
    def max_step(self) -> jax.Array:
        return jnp.ones(len(self.names) - 1, self.noise.dtype)

    def prior(self, point: jax.Array) -> Distribution:
        return self.objective.template_with(**self.parameters(point[:-1], point[-1]))

    def parameters(self, inner: jax.Array, t: jax.Array) -> Any:
        start, spread = lax.stop_gradient((self.objective.template.parameters(), self.objective.spread))

        def value(name: str, x: jax.Array) -> jax.Array:
            if name == "loc":
                return start[name] + x * spread
            return spread * jnp.exp(x / 2) if name == "scale" else start[name] * jnp.exp(x)

        return {name: value(name, x) for name, x in zip(self.names, [*inner, t], strict=True)}

    def spread(self, t: jax.Array) -> jax.Array:
        return self.parameters(jnp.zeros_like(self.max_step), t)[self.names[-1]]

    def _log_own_density(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        if self.belief.function is not None:
            return self.belief.function(self.prior(self.point(inner, t)))
        free = self.parameters(inner, t)
        total = sum(
            (
                log(rate**2 * free[name]) - rate * free[name]
                for name, rate in _SHAPE_RATES.items()
                if name in free
            ),
            jnp.zeros_like(t),
        )
        if not self.has_spread:
            return total
        scale = free["scale"]
        return total + self._log_spread_density(scale, 2 * log(scale / self.noise)) - log(scale / 2)


class ParametricHierarchy(Hierarchy):
    """The coordinates are those of a `ParametricObjective`, from its start."""

    objective: ParametricObjective

    @property
    def max_step(self) -> jax.Array:
        return self.objective.box.max_step[:-1]

    def point(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        return jnp.append(inner, t) + lax.stop_gradient(ravel_pytree(self.objective.start)[0])

    def parameters(self, inner: jax.Array, t: jax.Array) -> Any:
        values = self.objective.parameters(self.point(inner, t))
        return (
            values if self.objective.given is None else {name: values[name] for name in self.objective.start}
        )

    def spread(self, t: jax.Array) -> jax.Array:
        return ravel_pytree(self.parameters(jnp.zeros_like(self.max_step), t))[0][-1]

    def _log_own_density(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        is_function = self.objective.given is None
        return self.belief.function(
            self.parameters(inner, t) if is_function else self.prior(self.point(inner, t))
        )
