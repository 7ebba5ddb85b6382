"""`fit` for a formula."""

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
from jaxbayes.inference.mixed.drift import solve
from jaxbayes.inference.mixed.formula import Formula, parse
from jaxbayes.inference.mixed.identifiability import require_identified, require_scatter
from jaxbayes.inference.mixed.iterative import Errors
from jaxbayes.inference.mixed.likelihood import Solution
from jaxbayes.inference.mixed.matrices import Predictors
from jaxbayes.inference.mixed.maximum import Maximum
from jaxbayes.inference.mixed.moments import Moments
from jaxbayes.inference.mixed.pattern import SOLVERS, Pattern
from jaxbayes.inference.mixed.problem import Problem
from jaxbayes.inference.mixed.responses import Response, response_of
from jaxbayes.inference.mixed.result import MixedFit, Working
from jaxbayes.numerics import newton
lazy from jaxbayes.inference.mixed import generalised

_TOLERATED = Errors(variances=0.02, sds=0.04, log_likelihood=np.inf)


def fit_arrays(
    data: Any, prior: Any, formula: str, covariates: Any, method: str, fit_noise: bool, solver: str | None
) -> MixedFit:
    """The entry point for `fit`. The data are the response, so the formula needs none."""
    if prior is not distributions.Normal or len(getattr(data, "batch_shape", ())) != 1:
        raise ValueError(
            "a formula needs a vector of data from likelihoods, and the prior distributions.Normal"
        )
    parsed = parse(formula)
    result = fit_mixed(
        data, parsed, Predictors.of(parsed, covariates, *data.batch_shape), method, fit_noise, solver
    )
    warn_if_unreliable(result.status)
    return result


def fit_mixed(
    data: Any,
    formula: Formula,
    columns: Predictors,
    method: str,
    fit_noise: bool,
    solver: str | None,
    size: float | None = None,
) -> MixedFit:
    """Fit a parsed formula. With `fit_noise`, an se or a shape is known only up to a factor.

    `size` replaces the sizes of negative binomial data, which are then only exposures.
    """
    response = None if type(data) is likelihoods.Normal else response_of(data, fit_noise, size)
    methods = "bayes", "ml", "laplace" if response else "reml"
    for name, value, choices in (("method", method, methods), ("solver", solver, (None, *SOLVERS))):
        if value not in choices:
            raise ValueError(
                f"the {name} for a formula and such data must be one of {', '.join(filter(None, choices))}, "
                f"but got {value!r}"
            )
    if is_traced(data) or mesh_of(data):
        if solver == "iterative":
            raise ValueError("the iterative solver runs on the host, so its rows cannot be traced or sharded")
        present, solver = np.ones(columns.rows, bool), "exact"
    else:
        present = np.broadcast_to(public(lambda x: x.usable)(data), columns.rows)
    design = Design.fitted(formula, columns, present)
    require_identified(design, present & design.complete, fit_noise and not response)
    pattern = Pattern(design, solver, not response)
    if pattern.method == "iterative":
        data = jax.tree.map(np.asarray, data)
    if response and not is_traced(data):
        public(response.require_fittable)(data)
    chart = (LogScales if method == "bayes" else Cholesky)(design.layout)

    def run(data: Any) -> MixedFit:
        if response:
            return _fit_generalised(data, pattern, chart, method, response)
        return _fit_normal(data, pattern, chart, method, fit_noise)

    result = public(run if on_host(data) else jax.jit(run))(data)
    if not is_traced(result) and result.status == Status.INVALID:
        raise ValueError(
            "the fit lost all its digits; look for extreme values in the response and the offsets"
        )
    return result


def _fit_normal(
    data: likelihoods.Normal, pattern: Pattern, chart: Cholesky, method: str, fit_noise: bool
) -> MixedFit:
    problem = Problem.of_normal(pattern, data, method != "ml", fit_noise)
    if fit_noise and on_host(data):
        require_scatter(problem, data)
    while True:
        axes, found, hessian = search.maximise(problem, chart, roughly=method == "bayes")
        chart = chart.along(axes)
        point, is_singular = found.point, np.False_
        if method != "bayes":
            point, is_singular = _exact_maximum(problem, chart, found)
        solution = solve(problem, chart.covariances(point))
        if not search.needs_more_draws(problem, solution):
            break
    if method == "bayes":
        weighted = nodes.integrate_normal(problem, chart, point, hessian)
    else:
        weighted = _one_node(Moments.of(solution, solution.noise))
    status = _status(solution, is_singular, found.converged, xp.any(abs(point) >= chart.bound))
    maximum = Maximum.of(solution, axes, point, hessian)
    return MixedFit.of(data, solution, method, status, solution.log_likelihood, *weighted, maximum)


def _exact_maximum(problem: Problem, chart: Cholesky, found: newton.Minimum) -> tuple[jax.Array, Any]:
    """The maximum, with its derivatives and with exact zeros on the boundary, and whether it lies there."""
    point = found.point
    if is_traced(problem.rows):
        point = newton.implicit(lambda x: solve(problem, chart.covariances(x)).deviance, point, found.free)
    return search.on_boundary(problem, chart, point)


def _fit_generalised(
    data: Any, pattern: Pattern, chart: Cholesky, method: str, response: Response
) -> MixedFit:
    sweep, converged, is_singular = generalised.maximise(data, response, pattern, chart, method)
    model, solution, point = sweep.model, sweep.solution, sweep.state.point
    if method == "bayes":
        weights, moments, hessian = generalised.integrate(sweep)
        converged = converged & ((weights > 1e-18).mean() > 0.25)  # unconverged nodes have no weight
    else:
        (weights, moments), hessian = _one_node(generalised.moments(sweep)), point[:0]
    is_at_bound = (point <= model.box.lower) | (point >= model.box.upper)
    separated = (model.rows.tilt != 0).sum()
    is_at_limit = is_at_bound[chart.size :].any() & (method != "bayes")
    is_singular = is_singular | (separated > 0) | is_at_limit
    status = _status(solution, is_singular, converged, is_at_bound[: chart.size].any())
    working = Working(
        *solution.given.rows[:2],
        model.rows.unit,
        separated,
        is_at_limit,
        sweep.overdispersion(),
        sweep.update.skewness,
    )
    maximum = Maximum.of(solution, model.chart.axes, point, hessian)
    return MixedFit.of(
        data, solution, method, status, sweep.log_likelihood, weights, moments, maximum, response, working
    )


def _one_node(moments: Moments) -> tuple[jax.Array, Moments]:
    return xp.ones_like(moments.noise)[None], jax.tree.map(lambda x: x[None], moments)


def _status(solution: Solution, is_singular: Any, converged: Any, is_at_bound: Any) -> jax.Array:
    is_inaccurate = (errors := solution.sampling_error) is not None and not (
        solution.precision.complement.converged and np.all(np.less(errors, _TOLERATED))
    )
    return (
        flag(is_singular, Status.BOUNDARY)
        | flag(~converged, Status.NOT_CONVERGED)
        | flag(is_at_bound | is_inaccurate, Status.INACCURATE)
    )
