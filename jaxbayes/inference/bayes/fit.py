"""`fit` with `method="bayes"`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxbayes import likelihoods
from jaxbayes.core import xp
from jaxbayes.core.layout import align
from jaxbayes.core.precision import cached
from jaxbayes.core.programs import to_host
from jaxbayes.core.records import is_traced
from jaxbayes.core.status import Status, flag
from jaxbayes.inference.bayes.conjugate import ConjugateHierarchy
from jaxbayes.inference.bayes.grid import LEVELS, Grid, integrate, with_sigma_points
from jaxbayes.inference.bayes.hierarchy import Hierarchy
from jaxbayes.inference.bayes.hyperposterior import Hyperposterior, summarise
from jaxbayes.inference.bayes.line_predictive import LinePredictive, SpreadLinePredictive
from jaxbayes.inference.bayes.posteriors import fitted_posterior
from jaxbayes.inference.bayes.predictive import GridPredictive, Predictive
from jaxbayes.inference.bayes.recognition import digest_of
from jaxbayes.inference.bayes.thinning import with_few_nodes
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.inference.evidence import log_likelihood
from jaxbayes.inference.marginal.conjugate import SCALAR_MODELS
from jaxbayes.inference.marginal.objective import Objective
from jaxbayes.inference.predictor import Predictor, nan_if_invalid
from jaxbayes.inference.result import Fit, per_fit
from jaxbayes.numerics.covariance import square_root, whitening
from jaxbayes.numerics.elementary import softmax
from jaxbayes.numerics.linear import matmul

_IMPROPER = 1e-2
_JITTER = 0.25  # in sds: half the spacing of the inner nodes


class BayesFit(Fit):
    """A fit that integrates the hyperparameters out. Its `prior` is that of a new group."""

    model: Hierarchy
    grid: Grid
    smooth_prior: LinePredictive | None
    """The prior on the whole grid, if `prior` has been thinned."""
    laplace_error: jax.Array | None
    mode: jax.Array | None
    """For a conjugate prior, the point of the heaviest node."""
    log_total: jax.Array
    """The log evidence, less the log likelihood at the mode if there is one."""

    documented = "hyperposterior log_evidence"

    @per_fit
    def hyperposterior(self) -> Hyperposterior:
        """The posterior of the hyperparameters."""
        found = _run(summarise, self.model, self.grid)
        return found if self.laplace_error is None else found.replace(error=found.error + self.laplace_error)

    @per_fit
    def log_evidence(self) -> jax.Array:
        """The log density of all the data. Under an improper hyperprior it compares nothing."""
        total, model = self.log_total, self.model.parametrisation
        if self.mode is not None:
            on_line: Any = model
            prior = (
                model.prior(self.mode)
                if self.design is None
                else on_line.line(self.mode).for_rows(self.design)
            )
            total = total + log_likelihood(self.fitted_data, self.weights, prior)
        return xp.where(self.status & Status.NO_DATA, 0, total)

    @property
    def log_likelihood(self) -> jax.Array:
        """The same as `log_evidence`."""
        return self.log_evidence

    @property
    def predictor(self) -> Predictor:
        return super().predictor.replace(digest=self._digest)

    @cached
    def _digest(self) -> jax.Array:
        return digest_of(self.data, np.ndim(self.status))

    def posterior(self) -> Posterior:
        return fitted_posterior(self.data, self.prior, self.status, self.smooth_prior)

    def _params(self) -> Any:
        return self.hyperposterior.mean

    def _standard_errors(self) -> Any:
        return self.hyperposterior.sd


def fit_bayes(
    data: likelihoods.Likelihood,
    weights: jax.Array | None,
    model: Hierarchy,
    grid: Grid | None = None,
    objective: Objective | None = None,
) -> BayesFit:
    """Integrate, and turn the nodes into a prior. A model with a surrogate brings its grid and objective."""
    traced, grid, objective = is_traced(model), grid or accurate_grid(model), objective or model.likelihood
    require_proper(model, grid)
    few = None
    fields: dict[str, Any] = {"log_total": grid.log_total}
    if isinstance(model, ConjugateHierarchy):
        few = None if traced else with_few_nodes(model, objective.rows, grid)
        fields = _at_mode(model, objective, grid)
        if few and model.has_line:
            fields |= {"smooth_prior": _line(model, grid)}
    is_line = model.laplace or (few is not None and bool(few.covariances.any()))
    prior, error = _run(_predictive, model.replace(likelihood=None), few or grid, is_line=is_line)
    fit = finished_fit(data, weights, model, grid._replace(error=error), prior, error < _tolerance(grid))
    return fit.replace(**fields)


def require_proper(model: Hierarchy, grid: Grid) -> None:
    """Raise if concrete data have no posterior."""
    if (
        not is_traced(model)
        and not model.parametrisation.status & Status.INVALID
        and not grid.truncation < _IMPROPER
    ):
        raise ValueError(
            "this hyperprior gives these data no proper posterior; choose one with lighter tails"
        )


def finished_fit(
    data: likelihoods.Likelihood,
    weights: jax.Array | None,
    model: Hierarchy,
    grid: Grid,
    prior: Predictive,
    is_accurate: jax.Array,
) -> BayesFit:
    """The fit with this grid and this prior of a new group, which is told here whether it has a variance."""
    is_heavy = (grid.tail_rate <= 1.02) & (model.has_spread and prior.support.high == np.inf)
    vars(prior)["excess_variance"] = xp.where(is_heavy, np.inf, xp.zeros_like(grid.error))
    status = model.parametrisation.status | flag(~is_accurate, Status.INACCURATE)
    invalid = (status & Status.INVALID != 0) | ~(grid.truncation < _IMPROPER)
    status = xp.where(invalid, np.int32(Status.INVALID), status)
    data, weights = align((data, weights), len(data.batch_shape))
    return BayesFit.of(
        prior=nan_if_invalid(status, prior),
        status=status,
        method="bayes",
        data=data,
        weights=weights,
        gradient_norm=xp.zeros_like(grid.error),
        model=model.replace(likelihood=None),
        grid=grid,
    )


def accurate_grid(model: Hierarchy) -> Grid:
    """The first grid that meets the tolerance. Under a trace there is only one try."""
    traced = is_traced(model)
    for level in range(LEVELS):
        grid = _run(integrate, model, level=level, differentiable=traced)
        margin = 10 if level == 0 and grid.inner.shape[1] < 100 else 1  # where refining is cheap
        if traced or not grid.error - grid.truncation > _tolerance(grid) / margin:
            break
    return grid


def _run[T](function: Callable[..., T], model: Hierarchy, *arguments: Any, **static: Any) -> T:
    if model.needs_jit:
        function = jax.jit(function, static_argnames=tuple(static))
    return to_host(function(model, *arguments, **static))


def _tolerance(grid: Grid) -> float:
    return 1e-4 if grid.t.dtype == np.float64 else 1e-2


def _at_mode(model: ConjugateHierarchy, objective: Objective, grid: Grid) -> dict[str, Any]:
    """The likelihood that was integrated lacks a constant, which `log_evidence` finds at one node."""
    inner, t = xp.stop_gradient(grid.heaviest())
    mode, parametrisation = model.point(inner, t), model.parametrisation
    integrated = -parametrisation.size * model.likelihood.value(mode) - parametrisation.log_pseudo_density(
        objective, mode
    )
    masses = xp.exp(grid.log_weights).sum(axis=1)
    typical = (xp.tensordot(masses, x, 1) for x in (grid.inner[:, 0], grid.t, grid.covariances))
    return {
        "mode": mode,
        "log_total": grid.log_total - integrated,
        "laplace_error": model.laplace_error(objective, *typical),
    }


def _predictive(model: Hierarchy, grid: Grid, is_line: bool) -> tuple[Predictive, jax.Array]:
    """The prior of a new group, and its error."""
    weights, error = xp.exp(grid.log_weights).ravel(), grid.error
    if is_line and isinstance(model, ConjugateHierarchy):
        return _line(model, grid), error
    inner, t = grid.inner.reshape(len(weights), -1), grid.nodes.ravel()
    if inner.shape[1] > 1:  # the corners of a grid in three dimensions are empty
        kept = xp.argsort(-weights)[: len(weights) // 3]
        weights, inner, t, error = weights[kept], inner[kept], t[kept], error + 1 - weights[kept].sum()
    components = model.priors(inner, t)
    return GridPredictive.unchecked(weights=weights, components=components, excess_variance=None), error


def _line(model: ConjugateHierarchy, grid: Grid) -> LinePredictive:
    """Several nodes at one t are pulled together and widened, which keeps their variance and fills gaps."""
    if model.parametrisation.spread_axes is not None:
        return _spread_line(model, grid)
    inner, covariances, count = grid.inner, grid.covariances, grid.inner.shape[1]
    if count > 1:
        shares = softmax(xp.maximum(grid.log_weights, -1e4), axis=1)[..., None]
        mean = (shares * inner).sum(axis=1, keepdims=True)
        covariances = _JITTER**2 * (shares * (inner - mean) ** 2).sum(axis=1, keepdims=True)
        inner = mean + math.sqrt(1 - _JITTER**2) * (inner - mean)
    return LinePredictive.unchecked(
        **_line_fields(model, grid._replace(inner=inner, covariances=covariances))
    )


def _spread_line(model: ConjugateHierarchy, grid: Grid) -> LinePredictive:
    """The spread's coefficients get nodes of their own, and the mean's stay normal given them."""
    size, covariances = model.parametrisation.mean_size, grid.covariances
    root = square_root(covariances[:, size:, size:])
    axes = matmul(whitening(root), covariances[:, size:])
    grid = with_sigma_points(grid, axes)._replace(
        covariances=(covariances - matmul(axes.mT, axes))[:, :size, :size]
    )
    slopes = model.parametrisation.spread_coefficients(grid.inner.reshape(-1, grid.inner.shape[2]))
    return SpreadLinePredictive.unchecked(**_line_fields(model, grid), spread_coefficients=slopes)


def _line_fields(model: ConjugateHierarchy, grid: Grid) -> dict[str, Any]:
    parametrisation, count = model.parametrisation, grid.inner.shape[1]
    coefficients = parametrisation.coefficients(grid.inner.reshape(-1, grid.inner.shape[2]))
    return {
        "weights": xp.exp(grid.log_weights).ravel(),
        "excess_variance": xp.zeros_like(grid.error),
        "design": xp.ones_like(coefficients[0]),
        "coefficients": coefficients,
        "covariances": xp.repeat(grid.covariances * parametrisation.offset_unit**2, count, axis=0),
        "squared_spreads": xp.repeat(model.spread(grid.t) ** 2, count),
        "model": next(kind for kind in SCALAR_MODELS if isinstance(parametrisation.example, kind)),
    }
