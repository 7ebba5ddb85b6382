"""`fit` with `method="bayes"`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import likelihoods
from jaxbayes.core.layout import align
from jaxbayes.core.programs import jit_with
from jaxbayes.core.records import is_traced, map_numbers
from jaxbayes.core.status import Status, flag
from jaxbayes.distributions import Distribution
from jaxbayes.inference.bayes.conjugate import ConjugateHierarchy
from jaxbayes.inference.bayes.grid import LEVELS, Grid, integrate, points_of
from jaxbayes.inference.bayes.hierarchy import Hierarchy
from jaxbayes.inference.bayes.hyperposterior import Hyperposterior, summarise
from jaxbayes.inference.bayes.posteriors import fitted_posterior
from jaxbayes.inference.bayes.predictive import (
    GridPredictive,
    LinePredictive,
    Predictive,
)
from jaxbayes.inference.bayes.recognition import digest_of, posterior_counted_once
from jaxbayes.inference.bayes.thinning import with_few_nodes
from jaxbayes.inference.engines.choose import require_likelihood
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.inference.marginal.regression import LINEAR_MODELS, RegressionObjective
from jaxbayes.inference.marginal.regression_fit import WithCovariates, unpadded
from jaxbayes.inference.result import Fit, nan_if_invalid, per_fit

_IMPROPER = 1e-3
_JITTER = 0.25  # in sds: half the spacing of the inner nodes


class BayesFit(Fit):
    """A fit that integrates the hyperparameters out. Its `prior` is that of a new group."""

    model: Hierarchy
    grid: Grid
    smooth_prior: LinePredictive | None
    """The prior on the whole grid, if `prior` has been thinned."""

    @property
    def digest(self) -> jax.Array:
        """What `apply` knows the fitted rows by."""
        return digest_of(self.data, np.ndim(self.status))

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
        return fitted_posterior(self.data, self.prior, self.status, self.smooth_prior)

    def apply(self, new_data: likelihoods.Likelihood, covariates: Any = None) -> Posterior:
        require_likelihood(new_data)
        return posterior_counted_once(
            new_data, self.prior_for(new_data, covariates), self.status, self.digest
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
    normal = model.laplace or (few is not None and bool(few.covariances.any()))
    prior, smooth_prior, status, gradient_norm = _conclude(model, few or grid, few and grid, normal)
    fields: dict[str, Any] = {
        "smooth_prior": smooth_prior,
        "gradient_norm": gradient_norm,
        "status": status,
        "method": "bayes",
        "noise_floor": None,
        "model": model,
        "grid": grid._replace(error=few.error) if few else grid,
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
def _conclude(
    model: Any, grid: Grid, unthinned: Grid | None, normal: bool
) -> tuple[Predictive, LinePredictive | None, jax.Array, jax.Array]:
    objective, weights, error = model.objective, jnp.exp(grid.log_weights).ravel(), grid.error
    heavy = model.has_spread & (grid.tail_rate <= 1.02)
    if normal:
        prior: Predictive = _line(model, grid)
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
    return nan_if_invalid(status, prior), unthinned and _line(model, unthinned), status, jnp.zeros_like(error)


def _line(model: ConjugateHierarchy, grid: Grid) -> LinePredictive:
    """Several nodes at one t are pulled together and widened, which keeps their variance and fills gaps."""
    inner, covariances, count = grid.inner, grid.covariances, grid.inner.shape[1]
    if count > 1:
        shares = jax.nn.softmax(jnp.maximum(grid.log_weights, -1e4), axis=1)[..., None]
        mean = jnp.sum(shares * inner, axis=1, keepdims=True)
        covariances = _JITTER**2 * jnp.sum(shares * (inner - mean) ** 2, axis=1, keepdims=True)
        inner = mean + math.sqrt(1 - _JITTER**2) * (inner - mean)
    return LinePredictive.unchecked(
        weights=jnp.exp(grid.log_weights).ravel(),
        excess_variance=jnp.zeros_like(grid.error),
        design=jnp.ones(1, grid.t.dtype),
        coefficients=model.coefficients(inner.reshape(-1, inner.shape[2])),
        covariances=jnp.repeat(covariances * model.objective.offset_unit**2, count, axis=0),
        squared_spreads=jnp.repeat(jax.vmap(model.spread)(grid.t) ** 2, count),
        model=next(kind for kind in LINEAR_MODELS if isinstance(model.objective.data, kind)),
    )


def _priors(model: Hierarchy, points: jax.Array) -> Distribution:
    """The prior at each point, with the points on the last batch axis."""
    priors = jax.vmap(model.prior)(points)
    return map_numbers(lambda x, event_ndim: jnp.moveaxis(x, 0, x.ndim - 1 - event_ndim), priors)
