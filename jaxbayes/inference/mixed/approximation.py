"""The likelihood of a mixed model whose rows are not normal, as that of their sites.

A sweep solves the normal model of the sites, brings each site up to date, and may take a Newton step in the
point: the covariances' coordinates, and then the response's. A fit is a fixed point of the sweep.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.loops import update_where
from jaxbayes.core.precision import epsilon
from jaxbayes.inference.mixed import sites as rules
from jaxbayes.inference.mixed.charts import Cholesky
from jaxbayes.inference.mixed.drift import solve
from jaxbayes.inference.mixed.likelihood import Fitted, Solution
from jaxbayes.inference.mixed.problem import Problem
from jaxbayes.inference.mixed.responses import Outcomes, Response
from jaxbayes.inference.mixed.search import in_chart
from jaxbayes.inference.mixed.sites import Sites
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics import newton
from jaxbayes.numerics.linear import diagonal, matmul

_MOST_PRIOR_SDS = 4  # levels whose rows are all alike set no limit of their own


class State(NamedTuple):
    """What a sweep changes."""

    sites: Sites
    skew: Any
    """For Laplace's method, the slope in each η of minus half the log determinant. Otherwise None."""
    point: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class Approximation:
    """The rows, and the rule for their sites."""

    problem: Problem
    """The pattern and the units. Each sweep replaces its rows by the sites."""
    chart: Cholesky
    response: Response
    rows: Outcomes
    offset: np.ndarray
    nodes: int = 0
    """How many the quadrature has. 0 means Laplace's method or, with no skew, penalised quasi-likelihood."""

    @property
    def box(self) -> newton.Box:
        """The bounds of the point."""
        like, chart = self.problem.units[0], self.chart
        upper = chart.limits([_MOST_PRIOR_SDS * self.response.prior_sd / x for x in self.problem.units])
        own = np.reshape(np.array(self.response.bounds, like.dtype), (-1, 2))
        lower = xp.where(chart.is_signed, -upper, -chart.bound)
        lower, upper = xp.concatenate([xp.stack([lower, upper]), own.T], axis=1).astype(like.dtype)
        return newton.Box(lower, upper, xp.ones_like(lower))

    def constants(self, coordinates: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        """The sum of the log likelihoods' parts that are free of η, and each row's scores."""
        zeros = xp.zeros_like(self.rows.total)
        values, scores = update_where(
            (self.rows.total != 0) | (self.response.name is None),  # a built-in model's is 0 at a total of 0
            lambda _, rows: rules.constants(rows, response=self.response, coordinates=coordinates),
            (zeros, (zeros,) * len(coordinates)),
            Outcomes(*xp.broadcast_arrays(*self.rows)),
        )
        return values.sum(), scores

    def tail(self) -> list[Any]:
        """For `bayes`, the slope in each Γ's diagonal of what a half-normal factor adds to the deviance."""
        return [self.problem.restricted * (x / self.response.prior_sd) ** 2 for x in self.problem.units]


class Sweep:
    """The solution of the normal model of a state's sites, and the sites that the rows then give."""

    def __init__(self, model: Approximation, state: State) -> None:
        self.model, self.state, rows, size = model, state, model.rows, model.chart.size
        self.point, self.coordinates = state.point[:size], state.point[size:]
        self.sites = sites = state.sites.floored()
        skewed = sites if state.skew is None else sites._replace(score=sites.score + state.skew)
        working, weights = skewed.as_normal(rows.is_used)
        response = rows.is_used * (working - model.offset)
        normal = model.problem.rows._replace(response=response, weights=weights)
        self.solution: Solution = solve(model.problem.with_rows(normal), model.chart.covariances(self.point))
        self.fixed = model.offset + matmul(self.solution.coefficients, normal.fixed)
        self.variance = self.solution.row_variances()
        self.shift: Fitted | None = None
        """For Laplace's method: the means less the modes."""
        if state.skew is not None:
            self.shift = self.solution.fitted_to(state.skew / self.sites.weight)
        self.eta = self.fixed + self.solution.fitted.rows - (self.shift.rows if self.shift else 0)
        """The mean, or for Laplace's method the mode."""
        self.update, self.skew = self._updated()

    def _updated(self) -> tuple[rules.Update, Any]:
        model, rows, pattern = self.model, self.model.rows, self.model.problem.pattern
        named: dict[str, Any] = {"response": model.response, "coordinates": self.coordinates}
        if not model.nodes:
            mode = model.response.towards(self.sites.centre, self.eta)
            shift = self.shift.rows if self.shift else 0.0
            update, third = rules.laplace(rows, mode, shift + 0 * mode, self.variance, **named)
            return update, third * self.variance / 2 if self.shift else None
        sd = xp.sqrt(self.variance + epsilon(self.eta) ** 0.75 / (1 + self.sites.weight))
        if not pattern.has_one_effect:
            return rules.propagate(rows, self.sites, self.eta, sd, count=model.nodes, **named), None
        signed, levels = xp.where(pattern.design.slopes[0][0] < 0, -sd, sd), pattern.shapes[0][0]
        codes, named = pattern.design.codes[0], named | {"count": model.nodes}
        return rules.integrate_levels(rows, self.sites, self.eta, signed, codes, levels, **named), None

    @functools.cached_property
    def _constants(self) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        return self.model.constants(self.coordinates)

    @property
    def log_likelihood(self) -> jax.Array:
        """The log likelihood, with all its constants and without the tilt."""
        return self._tilted - (self.model.rows.tilt * self.eta).sum()

    @property
    def log_density(self) -> jax.Array:
        """The log posterior density of the point, less a constant."""
        model, covariances = self.model, self.solution.covariances
        tail = sum(slope * diagonal(x).sum() for slope, x in zip(model.tail(), covariances, strict=False))
        prior = model.chart.log_prior(self.point) + model.response.log_prior(self.coordinates) - tail / 2
        return self._tilted + prior

    @property
    def _tilted(self) -> jax.Array:
        # At the sites' maximum, |b|² is the random part times the sites' slopes.
        squares = matmul(self.model.rows.is_used * (self.eta - self.fixed), self.sites.slope(self.eta))
        if self.shift:  # the determinant is for the sites' weights, which lag behind those of the true mode
            slope, bend = self.changes()
            slope = slope - self.skew + self.state.skew
            squares += matmul(self.variance, bend) - 2 * matmul(self.shift.rows, slope)
        integral = self.solution.restricted_constant - (squares + self.solution.log_determinant) / 2
        return self.update.log_likelihood.sum() + self._constants[0] + integral

    @functools.cached_property
    def expansion(self) -> newton.Expansion:
        """The expansion of minus the log density.

        Its Hessian holds the sites fixed, and is the outer product of the rows' scores for the response.
        """
        model, solution, gradients = self.model, self.solution, self.solution.gradient()
        if self.shift:
            gradients = [x + pull for x, pull in zip(gradients, solution.pull(self.shift), strict=True)]
        for k, slope in enumerate(model.tail()):
            gradients[k] = gradients[k] + slope * cov.identity_like(gradients[k])
        local = in_chart(solution, gradients, model.chart, self.point).scaled(0.5)
        if not (own := len(self.coordinates)):
            return local
        scores = xp.stack([a + b for a, b in zip(self.update.scores, self._constants[1], strict=True)])
        prior = newton.differences(model.response.log_prior, self.coordinates, epsilon(scores) ** 0.25)
        gradient = -scores.sum(axis=1) - model.problem.restricted * prior.gradient
        hessian = xp.pad(local.hessian, (0, own)) + xp.pad(matmul(scores, scores.T), (len(self.point), 0))
        gradient = xp.concatenate([local.gradient, gradient]).astype(scores.dtype)
        return newton.Expansion(local.value, gradient, hessian)

    def changes(self) -> tuple[jax.Array, jax.Array]:
        """The change from each site to its update, in the slope at η and in the weight."""
        old, new, is_used = self.sites, self.update.sites.floored(), self.model.rows.is_used
        skew = 0 if self.skew is None else self.skew - self.state.skew
        slope = new.slope(self.eta) - old.slope(self.eta) + skew
        return is_used * slope, is_used * (new.weight - old.weight)

    def overdispersion(self) -> jax.Array:
        """The rows' squared leave-one-out scores over what the model expects, and that ratio's error."""
        rows, weight = self.model.rows.is_used, self.sites.weight
        score = self.sites.slope(self.eta) + (self.state.skew - weight * self.shift.rows if self.shift else 0)
        expected = rows * weight * (1 - weight * self.variance) * (1 - len(self.solution.shift) / rows.sum())
        squares = rows * score**2
        return xp.stack([squares.sum(), xp.sqrt(((squares - expected) ** 2).sum())]) / expected.sum()
