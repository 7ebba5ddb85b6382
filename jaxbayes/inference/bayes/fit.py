"""`fit` with `method="bayes"`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import likelihoods
from jaxbayes.distributions import Distribution
from jaxbayes.inference.bayes.conjugate import ConjugateHierarchy
from jaxbayes.inference.bayes.grid import LEVELS, Grid, integrate, points_of
from jaxbayes.inference.bayes.hierarchy import Hierarchy
from jaxbayes.inference.bayes.hyperposterior import Hyperposterior, summarise
from jaxbayes.inference.bayes.posteriors import FittedPosterior, SharpPosterior
from jaxbayes.inference.bayes.predictive import (
    GridPredictive,
    LinePredictive,
    Predictive,
)
from jaxbayes.inference.bayes.thinning import with_few_nodes
from jaxbayes.inference.engines.choose import posterior_after_fit
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.inference.marginal.regression import LINEAR_MODELS, RegressionObjective
from jaxbayes.inference.marginal.regression_fit import WithCovariates, unpadded
from jaxbayes.inference.result import Fit, nan_if_invalid, per_fit
from jaxbayes.numerics.programs import jit_with
from jaxbayes.numerics.pytree import is_traced, map_numbers
from jaxbayes.numerics.rows import align
from jaxbayes.numerics.status import Status, flag

_IMPROPER = 1e-3


class BayesFit(Fit):
    """A fit that integrates the hyperparameters out. Its `prior` is that of a new group."""

    model: Hierarchy
    grid: Grid

    @per_fit
    def hyperposterior(self) -> Hyperposterior:
        """The posterior of the hyperparameters."""
        return nan_if_invalid(self.status, summarise(self.model, self.grid))

    @per_fit
    def log_evidence(self) -> jax.Array:
        """The log density of all the data. Under an improper hyperprior it compares nothing."""
        model, grid = self.model, self.grid
        node, inner = jnp.unravel_index(jnp.argmax(grid.log_weights), grid.log_weights.shape)
        constant = model.log_constant(model.point(grid.inner[node, inner], grid.t[node]))
        return nan_if_invalid(
            self.status, jnp.where(self.status & Status.NO_DATA, 0, grid.log_total + constant)
        )

    @property
    def log_likelihood(self) -> jax.Array:
        """The same as `log_evidence`."""
        return self.log_evidence

    def posterior(self) -> Posterior:
        sharp = isinstance(self.prior, LinePredictive) and self.prior.size == 2
        return posterior_after_fit(
            self.data, self.prior, self.status, SharpPosterior if sharp else FittedPosterior
        )

    def _params(self) -> Any:
        return self.hyperposterior.mean

    def _standard_errors(self) -> Any:
        return self.hyperposterior.sd


class BayesRegressionFit(WithCovariates, BayesFit):
    """A two-stage fit with covariates."""

    prior: LinePredictive

    def _prior_at(self, design: jax.Array) -> Distribution:
        return self.prior.for_rows(design)


def fit_bayes(
    data: likelihoods.Likelihood, weights: jax.Array | None, model: Hierarchy, grid: Grid | None = None
) -> Fit:
    """Integrate, unless the grid is given, and turn the nodes into a prior."""
    traced = is_traced(model)
    grid = grid or accurate_grid(model)
    if (
        not traced
        and not int(model.objective.status) & Status.INVALID
        and not float(grid.truncation) < _IMPROPER
    ):
        raise ValueError(
            "this hyperprior gives these data no proper posterior; choose one with lighter tails"
        )
    few = None
    if not traced and isinstance(model, ConjugateHierarchy):
        few = with_few_nodes(model, grid, math.prod(data.batch_shape))
    prior, status, gradient_norm = _conclude(model, *(few or (grid, model.laplace)))
    fields = {
        "gradient_norm": gradient_norm,
        "status": status,
        "method": "bayes",
        "model": model,
        "grid": grid,
    }
    fields["data"], fields["weights"] = align((data, weights), len(data.batch_shape))
    if not isinstance(model.objective, RegressionObjective):
        return BayesFit.unchecked(prior=prior, **fields)
    prior = align(
        prior.replace(design=unpadded(model.objective.design, data.batch_shape)), len(data.batch_shape)
    )
    return BayesRegressionFit.unchecked(prior=prior, basis=model.objective.basis, **fields)


def accurate_grid(model: Hierarchy) -> Grid:
    """The first grid that meets the tolerance. Under a trace there is only one try."""
    data, traced = model.objective.data, is_traced(model)
    cells = math.prod(data.batch_shape + data.event_shape) if getattr(model, "surrogate", None) is None else 1
    for level in range(LEVELS):
        grid = integrate(model, level, cells, traced)
        margin = 10 if level == 0 and grid.inner.shape[1] < 100 else 1  # where refining is cheap
        if traced or not float(grid.error) - float(grid.truncation) > _tolerance(grid) / margin:
            break
    return grid


def _tolerance(grid: Grid) -> float:
    return 1e-4 if grid.t.dtype == np.float64 else 1e-2


@jit_with("normal")
def _conclude(model: Any, grid: Grid, normal: bool) -> tuple[Predictive, jax.Array, jax.Array]:
    objective, weights, error = model.objective, jnp.exp(grid.log_weights).ravel(), grid.error
    heavy = model.has_spread & (grid.tail_rate <= 1.02)
    if normal:
        prior: Predictive = LinePredictive.unchecked(
            weights=weights,
            design=jnp.ones(1, weights.dtype),
            coefficients=model.coefficients(grid.inner[:, 0]),
            covariances=grid.covariances * objective.offset_unit**2,
            squared_spreads=jax.vmap(model.spread)(grid.t) ** 2,
            model=next(kind for kind in LINEAR_MODELS if isinstance(objective.data, kind)),
        )
    else:
        points = points_of(model, grid).reshape(len(weights), -1)
        if grid.inner.shape[2] > 1:  # the corners of a grid in three dimensions are empty
            weights, kept = jax.lax.top_k(weights, len(weights) // 3)
            points, error = points[kept], error + 1 - weights.sum()
        prior = GridPredictive.unchecked(weights=weights, components=_priors(model, points))
    excess = jnp.where(heavy & (prior.support.high == jnp.inf), jnp.inf, jnp.zeros_like(error))
    status = objective.status | flag(~(error < _tolerance(grid)), Status.INACCURATE)
    invalid = (status & Status.INVALID != 0) | ~(grid.truncation < _IMPROPER)
    status = jnp.where(invalid, jnp.int32(Status.INVALID), status)
    vars(prior)["excess_variance"] = excess
    return nan_if_invalid(status, prior), status, jnp.zeros_like(error)


def _priors(model: Hierarchy, points: jax.Array) -> Distribution:
    """The prior at each point, with the points on the last batch axis."""
    priors = jax.vmap(model.prior)(points)
    return map_numbers(lambda x, event_ndim: jnp.moveaxis(x, 0, x.ndim - 1 - event_ndim), priors)
