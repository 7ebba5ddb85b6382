"""The hierarchy of a conjugate prior, with or without covariates."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxbayes import distributions, likelihoods
from jaxbayes.core.precision import epsilon
from jaxbayes.distributions import Distribution
from jaxbayes.inference.bayes.hierarchy import Hierarchy, Hyperprior, log_volume, mean_error
from jaxbayes.inference.bayes.ridge import Ridge
from jaxbayes.inference.bayes.surrogate import Surrogate
from jaxbayes.inference.evidence import frequencies
from jaxbayes.inference.marginal.dispersion import DispersionObjective
from jaxbayes.inference.marginal.regression import LINEAR_MODELS, RegressionObjective, pseudo_counts
from jaxbayes.numerics import newton
from jaxbayes.numerics.elementary import log, ratio, softplus
from jaxbayes.numerics.linear import matmul
from jaxbayes.numerics.special import LOG_2PI
from jaxbayes.numerics.support import REAL, UNIT

_LEAST_EVENTS = 0.1


class ConjugateHierarchy(Hierarchy):
    """The inner coordinates are the offset of the centre, or the coefficients of a basis."""

    objective: DispersionObjective
    log_weight: jax.Array
    """The log of the weight of a row whose standard error is the mean one, in the chart's unit."""
    pseudo_exposure: jax.Array
    surrogate: Surrogate | Ridge | None
    """If given, what stands in for the objective."""

    @classmethod
    def of(cls, objective: DispersionObjective, belief: Hyperprior) -> "ConjugateHierarchy":
        """Find the scales of the default hyperprior."""
        counts, chart = frequencies(objective.data, objective.weights), objective.chart
        total, weight = objective.data.only(counts != 0).statistics()
        log_weight = -2 * log(mean_error(lax.rsqrt(weight * chart.unit), counts))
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
        return cls(objective, belief, log_weight, pseudo_exposure, None)

    @property
    def max_step(self) -> jax.Array:
        return self.objective.box.max_step[: -1 if self.objective.held.centre is None else 0]

    @property
    def laplace(self) -> bool:
        normal = isinstance(self.objective.data, likelihoods.Normal) and self.belief.function is None
        return isinstance(self.objective, RegressionObjective) or (
            normal and self.objective.held.centre is None
        )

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
        return jnp.append(offset, softplus(t if relative else self.log_dispersion(inner, t)))

    def log_likelihood(self, point: jax.Array) -> jax.Array:
        if self.surrogate is not None:
            return self.surrogate.value(point)
        return -self.objective.size * self.objective.value(point)

    def log_constant(self, point: jax.Array) -> jax.Array | float:
        objective = self.objective
        is_whole = isinstance(objective.data, likelihoods.Binomial | likelihoods.Poisson)
        if is_whole and self.surrogate is None and not objective.condensed:
            return 0.0
        centre = self._log_centre_density(point[:-1], point[-1]) if isinstance(self.surrogate, Ridge) else 0
        return super().log_likelihood(point) + centre - self.log_likelihood(point)

    def expand_ridge(self, point: jax.Array) -> tuple[newton.Expansion, jax.Array]:
        """Minus what a `Ridge` stands for, and the gradient in the coefficients of all the rest."""
        t = jnp.log(jnp.expm1(jnp.maximum(point[-1], epsilon(point))))
        pull = jax.grad(self._log_dispersion_density)(point[:-1], t)
        centre = newton.expand(lambda x: self._log_centre_density(x[:-1], t), point)
        return jax.tree.map(
            lambda a, b: self.objective.size * a - b, self.objective.expand(point), centre
        ), pull

    def expand(self, inner: jax.Array, t: jax.Array) -> newton.Expansion:
        if self.surrogate is not None or not self.laplace:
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

    def log_typical_odds(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        """Of the Z that is uniform by default. For counts, its row expects at least a tenth of an event.

        The prior's median shape is that row's expected count, and a far smaller shape would put nearly
        every group's rate at zero.
        """
        data, chart = self.objective.data, self.objective.chart
        log_odds = self.log_dispersion(inner, t) + self.log_weight
        if not isinstance(data, likelihoods.Binomial | likelihoods.Poisson):
            return log_odds
        if len(inner):
            log_variance = 2 * pseudo_counts(data, self.coefficients(inner)[0])
        else:
            variance = data.unit_variance(chart.origin.mean())
            log_variance = log(jnp.where(variance > 0, variance, 1))
        shortfall = log(_LEAST_EVENTS * chart.unit) - log_variance - self.log_weight
        return log_odds + softplus(2 * shortfall) / 2

    def laplace_error(self, inner: jax.Array, t: jax.Array, covariance: jax.Array) -> jax.Array | float:
        """A predictor of variance v is off by less than v, in a prior whose link has variance v + s²."""
        objective, data = self.objective, self.objective.data
        if not isinstance(objective, RegressionObjective) or isinstance(data, likelihoods.Normal):
            return 0.0
        errors = jnp.sum(matmul(objective.design, covariance) * objective.design, axis=1)
        prior = objective.prior(self.point(inner, t))
        spreads = jnp.minimum(ratio(prior.variance, data.unit_variance(prior.mean) ** 2, 1), 1)
        return jnp.where(objective.leverages > 0, errors * lax.rsqrt(errors + spreads), 0).max()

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
        if self.belief.function is not None:
            return self._log_own_density(inner, t) + slopes + (0 if idle is None else idle)
        if idle is None:
            idle = self._log_dispersion_density(inner, t)
        is_due = len(inner) and not isinstance(self.surrogate, Ridge)
        return idle + slopes + (self._log_centre_density(inner, t) if is_due else 0)

    def _log_dispersion_density(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        return self._log_spread_density(self.spread(t), self.log_typical_odds(inner, t))

    def log_dispersion(self, inner: jax.Array, t: jax.Array) -> jax.Array:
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
        return self.belief.function(prior(free)) + log_volume(measured, free)
