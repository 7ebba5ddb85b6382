"""Smyth's (2004) estimate of an inverse gamma prior, from the moments of log variances."""

from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.kernels import kernel
from jaxbayes.core.layout import align
from jaxbayes.core.loops import select
from jaxbayes.core.precision import uncompiled
from jaxbayes.core.status import Status, flag
from jaxbayes.distributions import InverseGamma
from jaxbayes.distributions.centred import Hyper
from jaxbayes.inference.evidence import census
from jaxbayes.inference.marginal.conjugate_start import design_of
from jaxbayes.inference.marginal.covariates import Terms
from jaxbayes.inference.marginal.terms import gram
from jaxbayes.inference.predictor import Line, nan_if_invalid
from jaxbayes.inference.result import Fit
from jaxbayes.likelihoods import Variance
from jaxbayes.numerics.elementary import ratio, safe_sqrt
from jaxbayes.numerics.linear import matmul, solve_convexified
from jaxbayes.numerics.median import weighted_median
from jaxbayes.numerics.roots import find_root, with_slope
from jaxbayes.numerics.special import log_gamma_moments

_FLOOR = 1e-5  # of the median variance; it keeps the log of a zero finite


class MomentFit(Fit):
    """A fit of an inverse gamma prior by the moments of log variances."""

    data: Variance

    def _params(self) -> Any:
        return _parameters(self.data, _counts(self.data, self.weights), self.design, self.basis)

    def _standard_errors(self) -> Any:
        """The infinitesimal jackknife."""
        counts = _counts(self.data, self.weights)
        influence = jax.jit(jax.jacrev(_parameters, argnums=1))(self.data, counts, self.design, self.basis)
        errors = jax.tree.map(lambda rows: xp.sqrt(xp.tensordot(rows**2, counts, counts.ndim)), influence)
        return jax.tree.map(lambda error: xp.where(error > 0, error, np.nan), errors)


def fit_moments(data: Variance, weights: jax.Array | None, matrix: Any, terms: Terms | None) -> MomentFit:
    """Fit by log moments. The estimate solves its equations exactly, so there is no gradient."""
    fields: dict[str, Any] = {"data": data, "weights": weights, "method": "moments"}
    is_unusable: Any = False
    if terms is not None:
        counts = xp.stop_gradient(_counts(data, weights)).ravel()
        design, basis, _, is_unusable = design_of(
            matrix := matrix.reshape(len(counts), -1), counts, terms=terms
        )
        basis.require_independent(matrix, counts)
        fields |= {"design": design.reshape(*data.batch_shape, -1), "basis": basis}
    prior, status = _fit(data, weights, fields.get("design"), xp.asarray(is_unusable).astype(data.df.dtype))
    if isinstance(prior, Line):
        fields |= {"line": prior, "prior": align(prior.for_rows(fields["design"]), len(data.batch_shape))}
    return MomentFit.of(
        **{"prior": prior} | fields, status=status, gradient_norm=xp.zeros_like(status, data.df.dtype)
    )


@uncompiled
def _fit(
    data: Variance, weights: jax.Array | None, design: jax.Array | None, is_unusable: jax.Array
) -> tuple[InverseGamma | Line, jax.Array]:
    counts = _counts(data, weights)
    (hyper, coefficients), size = _estimate(data, counts, design), counts.sum()
    status = (
        flag(hyper.dispersion == 0, Status.BOUNDARY)
        | flag((size <= len(coefficients)) | (hyper.centre == 0), Status.UNIDENTIFIED)
        | flag(size == 0, Status.NO_DATA)
    )
    status = xp.where(census(data, weights)[1] | (is_unusable > 0), np.int32(Status.INVALID), status)
    prior = (
        InverseGamma.from_hyper(hyper) if design is None else Line(coefficients, hyper.dispersion, Variance)
    )
    return nan_if_invalid(status, prior), status


def _counts(data: Variance, weights: jax.Array | None) -> jax.Array:
    """Zero variances count here, since they are raised to a floor."""
    return xp.where(data.usable, 1 if weights is None else weights, 0).astype(data.df.dtype)


def _parameters(data: Variance, counts: jax.Array, design: Any, basis: Any) -> dict[str, jax.Array]:
    hyper, coefficients = _estimate(data, counts, design)
    if design is None:
        return InverseGamma.from_hyper(hyper).parameters() | hyper._asdict()
    return {"coefficients": basis.to_covariates(coefficients), "spread": safe_sqrt(hyper.dispersion)}


def _estimate(data: Variance, counts: jax.Array, design: jax.Array | None) -> tuple[Hyper, jax.Array]:
    """The prior that matches the log variances' mean and spread, and the coefficients of its log centre."""
    data = data.only(counts > 0)
    size = counts.sum()

    def average(values: jax.Array) -> jax.Array:
        return ratio(xp.sum(counts * values), size, 1)

    median = weighted_median(data.variance, counts)
    variance = xp.maximum(data.variance, _FLOOR * xp.where(median > 0, median, average(data.variance)))
    bias, noise = log_gamma_moments(2 / data.df)
    logs = xp.log(xp.where(variance > 0, variance, 1)) - bias
    coefficients = average(logs)[None]
    residuals = logs - coefficients[0]
    if design is not None:  # least squares
        columns, shares = design.reshape(counts.size, -1), ratio(counts, size, 0).ravel()
        moved = solve_convexified(gram(columns, shares), matmul(shares * residuals.ravel(), columns))
        residuals = residuals - matmul(design, moved)
        coefficients = moved + xp.where(np.arange(len(moved)) == 0, coefficients, 0)
    excess = ratio(xp.sum(counts * residuals**2), size - len(coefficients), 0) - average(noise)

    spread = (excess > 0) & (average(variance) > 0)
    target = xp.where(spread, excess, 1)
    start = xp.stop_gradient(xp.log(2 * target / (1 + xp.sqrt(1 + 2 * target))))
    dispersion = xp.exp(find_root(lambda x: _excess_variance(x, target), start, 1.0))
    shift = xp.where(spread, log_gamma_moments(dispersion)[0], 0)
    coefficients = coefficients + xp.where(np.arange(len(coefficients)) == 0, shift, 0)
    flat = Hyper(average(variance), xp.zeros_like(size))
    return select(spread, Hyper(xp.exp(coefficients[0]), dispersion), flat), coefficients


@kernel
def _excess_variance(log_dispersion: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
    """By how much the variance of the log of an inverse gamma exceeds a target, and the slope of that."""
    return with_slope(lambda x: log_gamma_moments(xp.exp(x))[1] - target)(log_dispersion)
