"""The joint density of the data and the hyperparameters, in coordinates that cover the real line.

The last coordinate t is the log of a squared spread, where the prior has one. The others are inner.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxbayes.core import xp
from jaxbayes.core.records import Node, static
from jaxbayes.core.status import Status
from jaxbayes.distributions import Distribution
from jaxbayes.inference.marginal.objective import Parametrisation
from jaxbayes.numerics import newton
from jaxbayes.numerics.elementary import softplus

type HyperpriorLike = str | Distribution | Callable[[Any], jax.Array] | None
NAMED_HYPERPRIORS = ("uniform-shrinkage", "strawderman", "flat")
MANY_EVENTS = 1e35


class Hyperprior(Node):
    """A prior for the hyperparameters. Exactly one of its first three fields is given."""

    on_spread: Distribution | None
    name: str | None = static()
    function: Any = static()
    """A user's log density."""
    log_positive_mass: Any = 0.0
    """Of `on_spread`, once it is `normalised`."""

    def normalised(self) -> Hyperprior:
        """The same, with the constant that makes a density of the positive part of `on_spread`."""
        if (prior := self.on_spread) is None or prior.support.low >= 0:
            return self
        return self.replace(log_positive_mass=xp.log(1 - prior.cdf(0.0)))

    def log_density(self, spread: jax.Array, log_odds: jax.Array, events: Any = MANY_EVENTS) -> jax.Array:
        """That of the log of spread². The other arguments describe a typical row: its Z, and its count.

        Under `strawderman` the odds exceed x with the probability (1 + x)^-¼ (1 + x / (1 + events))^-¾. The
        first factor lets the intervals of the mean and of a new group cover where a few groups differ widely.
        The second ends that tail before it puts nearly every group's rate at zero. At no events this is
        `uniform-shrinkage`.
        """
        if (prior := self.on_spread) is not None:
            return prior.log_prob(spread) - self.log_positive_mass + xp.log(spread / 2)
        if self.name == "flat":
            return xp.log(spread / 2)
        lowered = log_odds - xp.log1p(events * (self.name == "strawderman") + xp.zeros_like(log_odds))
        hazard = xp.logaddexp(math.log(0.25) - softplus(-log_odds), math.log(0.75) - softplus(-lowered))
        return hazard - 0.25 * softplus(log_odds) - 0.75 * softplus(lowered)


class Hierarchy(Node):
    """A marginal likelihood with a hyperprior. The methods take nodes on any axes in front."""

    parametrisation: Parametrisation
    likelihood: Any
    """An `Objective`, or what stands in for it. A finished fit has none."""
    hyperprior: Hyperprior

    needs_jit: ClassVar[bool] = False
    """Whether the methods are written for tracers alone."""
    is_sparse: ClassVar[bool] = False
    """Whether the inner modes only place a few nodes, and so need few digits."""

    @property
    def max_step(self) -> jax.Array:
        """The longest sensible step in each inner coordinate."""
        raise NotImplementedError

    @property
    def reach(self) -> float:
        """How far from zero the inner coordinates can go before derivatives overflow."""
        return math.inf

    @property
    def laplace(self) -> bool:
        """Whether the inner coordinates are normal given t, exactly or by Laplace's approximation."""
        return False

    @property
    def extent(self) -> tuple[jax.Array, jax.Array]:
        """The values of t between which the likelihood has its features."""
        return xp.full_like(self.parametrisation.size, -4), xp.full_like(self.parametrisation.size, 4)

    @property
    def has_spread(self) -> bool:
        """Whether t is the log of a squared spread."""
        return False

    def log_dispersion(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        """About the log odds of the most precise row's Z."""
        return t

    def priors(self, inner: jax.Array, t: jax.Array) -> Distribution:
        """The prior of the groups at one axis of nodes, which becomes its last batch axis."""
        raise NotImplementedError

    def parameters(self, inner: jax.Array, t: jax.Array) -> Any:
        """What to report."""
        raise NotImplementedError

    def variances(self, covariances: jax.Array) -> Any:
        """What the covariances of normal inner coordinates add to those of the `parameters`, by name."""
        return {}

    def spread(self, t: jax.Array) -> jax.Array:
        """The last hyperparameter."""
        raise NotImplementedError

    def log_joint(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        """The log posterior density, less a constant."""
        raise NotImplementedError

    def expand(self, inner: jax.Array, t: jax.Array) -> newton.Expansion:
        """Minus `log_joint`, with its derivatives in the inner coordinates."""
        raise NotImplementedError

    @property
    def is_void(self) -> jax.Array:
        """Without data a flat hyperprior has no posterior, and a standard normal keeps things finite."""
        return self.parametrisation.status & (Status.NO_DATA | Status.INVALID) != 0


def log_standard_normal(inner: jax.Array, t: jax.Array) -> jax.Array:
    """The `log_joint` of a hierarchy that `is_void`."""
    return -((inner**2).sum(axis=-1) + t**2) / 2


def log_volume(function: Callable[[jax.Array], jax.Array], point: jax.Array) -> jax.Array:
    """The log of the factor by which a change of coordinates stretches volumes."""
    return jnp.linalg.slogdet(jax.jacfwd(function)(point))[1]
