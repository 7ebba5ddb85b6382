"""`fit` for a formula."""

import functools
from typing import Any

import jax
import numpy as np

from jaxbayes import distributions, likelihoods
from jaxbayes.core import xp
from jaxbayes.core.devices import mesh_of
from jaxbayes.core.precision import public
from jaxbayes.core.records import is_traced, on_host
from jaxbayes.core.status import Status, flag, warn_if_unreliable
from jaxbayes.inference.mixed import nodes, search
from jaxbayes.inference.mixed.charts import Cholesky, LogScales
from jaxbayes.inference.mixed.design import Design
from jaxbayes.inference.mixed.formula import parse
from jaxbayes.inference.mixed.identifiability import require_identified, require_scatter
from jaxbayes.inference.mixed.iterative import Errors
from jaxbayes.inference.mixed.likelihood import Problem, Solution
from jaxbayes.inference.mixed.matrices import Predictors
from jaxbayes.inference.mixed.maximum import Maximum
from jaxbayes.inference.mixed.pattern import SOLVERS, Pattern
from jaxbayes.inference.mixed.problem import problem_of
from jaxbayes.inference.mixed.result import MixedFit
from jaxbayes.numerics import newton

METHODS = ("bayes", "ml", "reml")
_NEGLIGIBLE = 1e-3
"""An sd, over the error of an average level's own estimate."""
_TOLERATED = Errors(variances=0.02, sds=0.04, log_likelihood=np.inf)


def fit_arrays(
    data: Any, prior: Any, formula: str, covariates: Any, method: str, fit_noise: bool, solver: str | None
) -> MixedFit:
    """The response is the data's, so the formula needs none."""
    if (
        type(data) is not likelihoods.Normal
        or prior is not distributions.Normal
        or len(data.batch_shape) != 1
    ):
        raise ValueError(
            "a formula needs a vector of likelihoods.Normal data, and the prior distributions.Normal"
        )
    parsed = parse(formula)
    result = fit_mixed(
        data, parsed, Predictors.of(parsed, covariates, *data.batch_shape), method, fit_noise, solver
    )
    warn_if_unreliable(result.status)
    return result


def fit_mixed(
    data: likelihoods.Normal,
    formula: Any,
    columns: Predictors,
    method: str,
    fit_noise: bool,
    solver: str | None,
) -> MixedFit:
    """With `fit_noise`, the se is known only up to a factor."""
    for name, value, choices in (("method", method, METHODS), ("solver", solver, (None, *SOLVERS))):
        if value not in choices:
            raise ValueError(
                f"the {name} for a formula must be one of {', '.join(filter(None, choices))}, "
                f"but got {value!r}"
            )
    if is_traced(data) or mesh_of(data):
        if solver == "iterative":
            raise ValueError("the iterative solver runs on the host, so its rows cannot be traced or sharded")
        present, solver = np.ones(columns.rows, bool), "exact"
    else:
        present = np.broadcast_to(xp.isfinite(data.estimate) & xp.isfinite(data.se), columns.rows)
    design = Design.fitted(formula, columns, present)
    require_identified(design, present & design.complete, fit_noise)
    pattern = Pattern(design, solver)
    if pattern.method == "iterative":
        data = jax.tree.map(np.asarray, data)
    run = functools.partial(_fit, pattern=pattern, method=method, fit_noise=fit_noise)
    return public(run if on_host(data) else jax.jit(run))(data)


def _fit(data: likelihoods.Normal, pattern: Pattern, method: str, fit_noise: bool) -> MixedFit:
    problem = problem_of(pattern, data, method != "ml", fit_noise)
    if fit_noise and on_host(data):
        require_scatter(problem, data)
    chart = (LogScales if method == "bayes" else Cholesky)(pattern.design.layout.factors)
    while True:
        axes, found, hessian = search.maximise(problem, chart, roughly=method == "bayes")
        chart = chart.along(axes)
        point, is_singular = (found.point, False) if method == "bayes" else _settled(problem, chart, found)
        solution = Solution(problem, chart.covariances(point))
        if not search.needs_more_draws(problem, solution):
            break
    if method == "bayes":
        weights, moments = nodes.integrate(problem, chart, point, hessian)
    else:
        one = nodes.Moments.of(solution, solution.noise)
        weights, moments = xp.ones_like(solution.noise)[None], jax.tree.map(lambda x: x[None], one)
    complement: Any = solution.precision.complement
    errors = getattr(complement, "errors", None)
    is_inaccurate = errors is not None and not (complement.converged and np.all(np.less(errors, _TOLERATED)))
    status = (
        flag(is_singular, Status.BOUNDARY)
        | flag(~found.converged, Status.NOT_CONVERGED)
        | flag(xp.any(abs(point) >= chart.bound) | is_inaccurate, Status.INACCURATE)
    )
    is_invalid = xp.any(data.invalid) | ~xp.isfinite(solution.deviance)
    status = xp.where(is_invalid, np.int32(Status.INVALID), status)
    moments = (
        jax.tree.map(lambda x: xp.where(is_invalid, np.nan, x), moments) if xp.any_jax([status]) else moments
    )
    return MixedFit.of(
        data, solution, method, status, weights, moments, Maximum.of(solution, axes, point, hessian), errors
    )


def _settled(problem: Problem, chart: Cholesky, found: newton.Minimum) -> tuple[jax.Array, jax.Array]:
    """The maximum, with its derivatives and with exact zeros on the boundary, and whether it lies there."""
    point = found.point
    if is_traced(problem.statistics):
        point = newton.implicit(lambda x: Solution(problem, chart.covariances(x)).deviance, point, found.free)
    precisions = xp.concatenate(problem.precisions)
    scales = xp.sqrt(xp.where(chart.terms >= 0, precisions[chart.terms], 100 * precisions.max()))
    is_zero = abs(point) * scales < _NEGLIGIBLE
    return xp.where(is_zero, 0, point), xp.any(is_zero & (chart.terms >= 0))
