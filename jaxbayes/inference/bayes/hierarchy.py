"""The joint density of the data and the hyperparameters, in coordinates that cover the real line.

The last coordinate t is the log of a squared spread, where the prior has one. The others are inner.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxbayes import distributions, likelihoods
from jaxbayes.distributions import Distribution
from jaxbayes.inference.bayes.surrogate import Surrogate
from jaxbayes.inference.dispersion import DispersionObjective
from jaxbayes.inference.location_fit import LocationObjective
from jaxbayes.inference.objective import Objective, frequencies, log_likelihood
from jaxbayes.inference.parametric import ParametricObjective
from jaxbayes.inference.regression import LINEAR_MODELS, RegressionObjective, pseudo_counts
from jaxbayes.numerics import newton
from jaxbayes.numerics.elementary import log, softplus
from jaxbayes.numerics.pytree import Node, static
from jaxbayes.numerics.special import LOG_2PI
from jaxbayes.numerics.status import Status
from jaxbayes.numerics.support import REAL, UNIT

Hyperprior: TypeAlias = str | Distribution | Callable[[Any], jax.Array] | None
NAMED_HYPERPRIORS = ("uniform-shrinkage", "flat")

# Juárez and Steel's (2010) prior for Student's df, and one of the same form for an exponential power.
_SHAPE_RATES = {"df": 0.1, "power": 1.0}


class Hierarchy(Node):
    """A marginal likelihood with a hyperprior."""

    objective: Objective
    spread_prior: Distribution | None
    hyperprior: Any = static()
    """One of the named ones or a user's log density, unless there is a `spread_prior`."""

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

    def prior(self, point: jax.Array) -> Distribution:
        """The prior of the groups."""
        return self.objective.prior(point)

    def log_likelihood(self, point: jax.Array) -> jax.Array:
        """The log marginal likelihood, less a constant."""
        return log_likelihood(self.objective.data, self.objective.weights, self.prior(point))

    def log_hyperprior(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        """The log density of the coordinates."""
        volume = _log_volume(lambda x: ravel_pytree(self.parameters(x[:-1], x[-1]))[0], jnp.append(inner, t))
        return self._log_own_density(inner, t) + volume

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
        if self.spread_prior is not None:
            positive = log(1 - self.spread_prior.cdf(0.0)) if self.spread_prior.support.low < 0 else 0
            return self.spread_prior.log_prob(spread) - positive + log(spread / 2)
        return log(spread / 2) if self.hyperprior == "flat" else log_odds - 2 * softplus(log_odds)


def _log_volume(function: Callable[[jax.Array], jax.Array], point: jax.Array) -> jax.Array:
    return jnp.linalg.slogdet(jax.jacfwd(function)(point))[1]


class ConjugateHierarchy(Hierarchy):
    """The inner coordinates are the offset of the centre, or the coefficients of a basis."""

    objective: DispersionObjective
    log_weight: jax.Array
    """The log of a typical row's weight, in the chart's unit."""
    pseudo_exposure: jax.Array
    surrogate: Surrogate | None
    """If given, what stands in for the objective."""

    @classmethod
    def of(cls, objective: DispersionObjective, spread_prior: Any, hyperprior: Any) -> "ConjugateHierarchy":
        """Find the scales of the default hyperprior."""
        counts, chart = frequencies(objective.data, objective.weights), objective.chart
        total, weight = objective.data.only(counts != 0).statistics()
        log_weight = jnp.sum(counts * log(weight * chart.unit)) / jnp.where(counts.any(), counts.sum(), 1)
        pseudo_exposure = jnp.zeros_like(log_weight)
        if objective.data.form is distributions.Gamma:
            pseudo_exposure = 0.25 / jnp.max(jnp.where(counts != 0, (total + 1) / weight, counts.max() == 0))
        # With nothing but zeros, the pooled mean is at an end.
        if objective.held.centre is None and objective.data.support != REAL:
            half, (low, high) = (
                0.5 / lax.stop_gradient(jnp.sum(counts * weight) + 1e-30),
                objective.data.support,
            )
            half = jnp.minimum(half, 0.5) if objective.data.support == UNIT else half
            origin = jnp.where(chart.origin == low, low + half, chart.origin)
            objective = objective.replace(
                chart=chart._replace(origin=jnp.where(origin == high, high - half, origin))
            )
        return cls(objective, spread_prior, hyperprior, log_weight, pseudo_exposure, None)

    @property
    def max_step(self) -> jax.Array:
        return self.objective.box.max_step[: -1 if self.objective.held.centre is None else 0]

    @property
    def laplace(self) -> bool:
        normal = isinstance(self.objective.data, likelihoods.Normal) and not callable(self.hyperprior)
        return isinstance(self.objective, RegressionObjective) or (normal and len(self.max_step) > 0)

    @property
    def has_spread(self) -> bool:
        return self.objective.held.dispersion is None

    @property
    def has_line(self) -> bool:
        """Whether the centre is fitted on the scale of a canonical link."""
        return isinstance(self.objective.data, LINEAR_MODELS) and self.objective.held.centre is None

    @property
    def extent(self) -> tuple[jax.Array, jax.Array]:
        return jnp.zeros_like(self.log_weight), jnp.maximum(self.objective.top, 2 - self.log_weight)

    def point(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        offset = inner if len(inner) else jnp.zeros_like(self.objective.box.lower[:-1])
        relative = isinstance(self.objective, RegressionObjective)  # its u already follows the mean
        return jnp.append(offset, softplus(t if relative else self._log_dispersion(inner, t)))

    def log_likelihood(self, point: jax.Array) -> jax.Array:
        if self.surrogate is not None:
            return self.surrogate.value(point)
        return -self.objective.size * self.objective.value(point)

    def expand(self, inner: jax.Array, t: jax.Array) -> newton.Expansion:
        if self.surrogate is not None:
            return super().expand(inner, t)
        here = self.point(inner, t)
        polynomial = self.objective.expand(here).polynomial(here)
        return newton.expand(
            lambda x: -self._log_joint(lambda p: -self.objective.size * polynomial(p), x, t), inner
        )

    def spread(self, t: jax.Array) -> jax.Array:
        hyper = self.objective.hyper(self.point(jnp.zeros_like(self.max_step), t))
        return jnp.sqrt(self.objective.squared_spread(hyper))

    def coefficients(self, inner: jax.Array) -> jax.Array:
        """The inner coordinates on the scale of the link."""
        origin = self.objective.data.support.to_line(self.objective.chart.origin)
        return (inner * self.objective.offset_unit).at[..., 0].add(origin)

    def parameters(self, inner: jax.Array, t: jax.Array) -> Any:
        normal = isinstance(self.objective.data, likelihoods.Normal)
        spread = {"scale" if normal else "spread": self.spread(t)}
        if isinstance(self.objective, RegressionObjective):
            return {"coefficients": self.objective.basis.to_covariates(self.coefficients(inner))} | spread
        name = "loc" if normal else "centre" if self.objective.data.form.extra_weight else "mean"
        return ({name: self.objective.hyper(self.point(inner, t)).centre} if len(inner) else {}) | spread

    def log_hyperprior(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        objective, slopes = self.objective, jnp.zeros_like(t)
        if isinstance(objective, RegressionObjective):
            slopes = jnp.log(objective.offset_unit * jnp.diagonal(objective.basis.rotation)).sum()
        # A fixed dispersion leaves t idle, and any proper density will do for it.
        idle = None if objective.held.dispersion is None else -(t * t + LOG_2PI) / 2
        if callable(self.hyperprior):
            return self._log_own_density(inner, t) + slopes + (0 if idle is None else idle)
        if idle is None:
            idle = self._log_spread_density(self.spread(t), self._log_dispersion(inner, t) + self.log_weight)
        return idle + slopes + (self._log_centre_density(inner, t) if len(inner) else 0)

    def _log_dispersion(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        return t + inner[0] if self.objective.data.form is distributions.Gamma and len(inner) else t

    def _log_centre_density(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        """Jeffreys' prior. For a rate it is cut off far above the data, which makes it proper."""
        objective, data = self.objective, self.objective.data
        if isinstance(data, likelihoods.Normal):
            return log(objective.offset_unit)
        if not self.has_line:
            centre, slope = jax.jvp(
                lambda x: data.centre_at(objective.chart, x), (inner[0],), (jnp.ones_like(t),)
            )
            return log(abs(slope)) - log(data.unit_variance(centre)) / 2
        predictors, shares = self.coefficients(inner), 1.0
        if isinstance(objective, RegressionObjective):
            predictors, shares = objective.predictors(self.point(inner, t)), objective.leverages  # type: ignore[assignment]
        rows = pseudo_counts(data, predictors) - math.log(math.pi)
        if data.form is distributions.Gamma:
            rows += log(math.pi * self.pseudo_exposure) / 2 - self.pseudo_exposure * jnp.exp(predictors)
        return jnp.sum(shares * rows)

    def _log_own_density(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        """A user's density is of the prior's own parameters, or of the one that is not fixed."""
        objective, centres = self.objective, min(len(inner), 1)

        def prior(free: jax.Array) -> Distribution:
            return objective.member(objective.hyper(self.point(inner.at[:centres].set(free[:-1]), free[-1])))

        def measured(free: jax.Array) -> jax.Array:
            if objective.held.dispersion is not None:
                return jnp.append(objective.hyper(self.point(free[:-1], t)).centre, free[-1])
            return ravel_pytree(prior(free).parameters())[0] if centres else self.spread(free[-1])[None]

        free = jnp.append(inner[:centres], t)
        return self.hyperprior(prior(free)) + _log_volume(measured, free)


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
        if callable(self.hyperprior):
            return self.hyperprior(self.prior(self.point(inner, t)))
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
        return self.hyperprior(self.parameters(inner, t) if is_function else self.prior(self.point(inner, t)))
