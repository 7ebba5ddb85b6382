"""Smyth's (2004) estimate of an inverse gamma prior, from the moments of log variances."""

from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.kernels import kernel
from jaxbayes.core.loops import select
from jaxbayes.core.precision import uncompiled
from jaxbayes.core.status import Status, flag
from jaxbayes.distributions import InverseGamma
from jaxbayes.distributions.centred import Hyper
from jaxbayes.inference.evidence import census
from jaxbayes.inference.predictor import nan_if_invalid
from jaxbayes.inference.result import Fit
from jaxbayes.likelihoods import Variance
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.median import weighted_median
from jaxbayes.numerics.roots import find_root, with_slope
from jaxbayes.numerics.special import log_gamma_moments

_FLOOR = 1e-5  # of the median variance; it keeps the log of a zero finite


class MomentFit(Fit):
    """A fit of an inverse gamma prior by the moments of log variances."""

    data: Variance

    def _params(self) -> Any:
        return _parameters(self.data, _counts(self.data, self.weights))

    def _standard_errors(self) -> Any:
        """The infinitesimal jackknife."""
        counts = _counts(self.data, self.weights)
        influence = jax.jit(jax.jacrev(_parameters, argnums=1))(self.data, counts)
        errors = jax.tree.map(lambda rows: xp.sqrt(xp.sum(counts * rows**2)), influence)
        return jax.tree.map(lambda error: xp.where(error > 0, error, np.nan), errors)


def fit_moments(data: Variance, weights: jax.Array | None) -> MomentFit:
    """Fit by log moments. The estimate solves its equations exactly, so there is no gradient."""
    prior, status, gradient_norm = _fit(data, weights)
    return MomentFit.of(
        prior=prior, data=data, weights=weights, gradient_norm=gradient_norm, status=status, method="moments"
    )


@uncompiled
def _fit(data: Variance, weights: jax.Array | None) -> tuple[InverseGamma, jax.Array, jax.Array]:
    counts = _counts(data, weights)
    hyper, size = _estimate(data, counts), counts.sum()
    status = (
        flag(hyper.dispersion == 0, Status.BOUNDARY)
        | flag((size <= 1) | (hyper.centre == 0), Status.UNIDENTIFIED)
        | flag(size == 0, Status.NO_DATA)
    )
    status = xp.where(census(data, weights)[1], np.int32(Status.INVALID), status)
    return nan_if_invalid(status, InverseGamma.from_hyper(hyper)), status, xp.zeros_like(size)


def _counts(data: Variance, weights: jax.Array | None) -> jax.Array:
    """Zero variances count here, since they are raised to a floor."""
    return xp.where(data.usable, 1 if weights is None else weights, 0).astype(data.df.dtype)


def _parameters(data: Variance, counts: jax.Array) -> dict[str, jax.Array]:
    hyper = _estimate(data, counts)
    return InverseGamma.from_hyper(hyper).parameters() | hyper._asdict()


def _estimate(data: Variance, counts: jax.Array) -> Hyper:
    """The prior whose log variances have the observed mean and spread."""
    data = data.only(counts > 0)
    size = counts.sum()

    def average(values: jax.Array) -> jax.Array:
        return ratio(xp.sum(counts * values), size, 1)

    median = weighted_median(data.variance, counts)
    variance = xp.maximum(data.variance, _FLOOR * xp.where(median > 0, median, average(data.variance)))
    bias, noise = log_gamma_moments(2 / data.df)
    logs = xp.log(xp.where(variance > 0, variance, 1)) - bias
    middle = average(logs)
    excess = ratio(xp.sum(counts * (logs - middle) ** 2), size - 1, 0) - average(noise)

    spread = (excess > 0) & (average(variance) > 0)
    target = xp.where(spread, excess, 1)
    start = xp.stop_gradient(xp.log(2 * target / (1 + xp.sqrt(1 + 2 * target))))
    dispersion = xp.exp(find_root(lambda x: _excess_variance(x, target), start, 1.0))
    centre = xp.exp(middle + log_gamma_moments(dispersion)[0])
    return select(spread, Hyper(centre, dispersion), Hyper(average(variance), xp.zeros_like(size)))


@kernel
def _excess_variance(log_dispersion: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
    """By how much the variance of the log of an inverse gamma exceeds a target, and the slope of that."""
    return with_slope(lambda x: log_gamma_moments(xp.exp(x))[1] - target)(log_dispersion)
