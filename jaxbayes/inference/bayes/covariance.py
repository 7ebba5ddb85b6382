"""The hierarchy of a normal prior for vectors, with an unstructured covariance Σ of p outcomes.

Let D be the covariance of a typical row's errors. The spread is the root of tr(D⁻¹Σ) / p. The shape R is D⁻¹Σ
scaled to determinant one. Its density, |I + R|^-(p + 1), is what a uniform Z = R (I + R)⁻¹ implies. D keeps
the errors' correlations: a diagonal D would put Z near zero along any direction in which the errors add up.

The shape is held at its mode under uniform shrinkage, in the measure that no linear map changes. For a matrix
beta that is the mean.
"""

import math
from typing import Any

import jax
import numpy as np

from jaxbayes import likelihoods
from jaxbayes.core import xp
from jaxbayes.core.precision import epsilon
from jaxbayes.core.status import Status
from jaxbayes.inference.bayes.fit import BayesFit
from jaxbayes.inference.bayes.hierarchy import Hyperprior
from jaxbayes.inference.bayes.vector_fit import VectorHierarchy, fit_vector
from jaxbayes.inference.bayes.vector_predictive import NormalPredictive
from jaxbayes.inference.marginal.multivariate import (
    CovarianceParametrisation,
    CovarianceSums,
    covariance_objective,
    fit_covariance,
)
from jaxbayes.inference.marginal.objective import Objective
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.elementary import ratio, softplus
from jaxbayes.numerics.line_rule import Span
from jaxbayes.numerics.linear import diagonal, matmul, matvec, solve_positive
from jaxbayes.numerics.special import LOG_2PI

_REACH = 8.0  # in sds of t
_AT_ONCE = 8  # nodes, for the size of a block


class PenalisedCovariance(CovarianceParametrisation):
    """The likelihood times the hyperprior."""

    typical_root: jax.Array
    """The Cholesky factor of D, in multiples of `unit`."""

    def log_likelihood(self, rows: Objective, point: jax.Array) -> jax.Array:
        return super().log_likelihood(rows, point) - self._penalty(point).value

    def sums(self, rows: Objective, point: jax.Array) -> CovarianceSums:
        return CovarianceSums(
            *(a + b for a, b in zip(super().sums(rows, point), self._penalty(point), strict=True))
        )

    def status_at(self, point: jax.Array) -> jax.Array:
        return super().status_at(point) & ~np.int32(Status.BOUNDARY)

    @property
    def averaging(self) -> jax.Array:
        """D⁻¹ / p, in the point's coordinates."""
        whitening = matmul(cov.whitening(self.typical_root), self._axes)
        return matmul(whitening.T, whitening) / len(self.origin)

    def _penalty(self, point: jax.Array) -> CovarianceSums:
        """Minus the hyperprior's log density: (p + 1) log |Σ / g + D| + 2 log(1 + s) - log s.

        Here g is the geometric mean of the eigenvalues of D⁻¹Σ, and s their arithmetic mean.
        """
        covariance, size = self.moments(point)[1], len(self.origin)
        identity, average = cov.identity_like(covariance), self.averaging
        root = matmul(cov.whitening(self._axes), self.typical_root)
        inverse, log_determinant = solve_positive(covariance, identity)
        log_g = (log_determinant - 2 * xp.log(diagonal(root)).sum()) / size
        noise, s = matmul(root, root.T) * xp.exp(log_g), (average * covariance).sum()
        precision, log_total = solve_positive(covariance + noise, identity)
        # The derivatives of log g, and those of the log determinant in log g.
        tilt, cross = inverse.ravel() / size, cov.sandwich(precision, noise)
        slope = (precision * noise).sum() - size
        bend = slope + size - (cross * noise).sum()
        pairs = bend * cov.outer(tilt) - 2 * cov.symmetric(cross.ravel()[:, None] * tilt[None])
        pairs = pairs - xp.kron(precision, precision) - slope / size * xp.kron(inverse, inverse)
        value = (size + 1) * (log_total - size * log_g) + 2 * softplus(xp.log(s)) - xp.log(s)
        gradient = (size + 1) * (precision.ravel() + slope * tilt) + (2 / (1 + s) - 1 / s) * average.ravel()
        pairs = (size + 1) * pairs + (1 / s**2 - 2 / (1 + s) ** 2) * cov.outer(average.ravel())
        return CovarianceSums(value, 0 * s, gradient, 0 * s, 0 * s, pairs)


class CovarianceHierarchy(VectorHierarchy):
    """Along multiples of the covariance at the mode, with the mean integrated out exactly."""

    parametrisation: PenalisedCovariance
    mode: jax.Array
    mean_covariance: jax.Array
    """The error matrix of the mean at the mode."""

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.parametrisation.origin.shape

    @property
    def span(self) -> Span:
        """From the expected information, ½ Σ tr Z². The likelihood is about normal in exp(t) near zero."""
        model, peak = self.parametrisation, self._t_at_mode
        gain = solve_positive(self.mean_covariance, model.prior(self.mode).covariance)[0]
        sd = xp.rsqrt(xp.maximum((gain * gain.T).sum() / model.size, 0) / 2 + 0.5)
        margin, pair = -0.75 * math.log(epsilon(peak)), xp.ones_like(peak, shape=2)
        low = xp.where(_REACH * sd < 0.9, xp.log1p(-_REACH * sd), -margin - xp.maximum(peak, 0))
        # With few rows, the hyperprior's long upper tail remains.
        high = xp.minimum(_REACH * sd * (1 + 2 * sd + 4 * sd**2), 2.25 * margin)
        return Span(peak * pair, 3 * sd * pair, peak + low, peak + high)

    def spread(self, t: jax.Array) -> jax.Array:
        return xp.exp(t / 2)

    def parameters(self, inner: jax.Array, t: jax.Array) -> Any:
        return {"loc": inner, "spread": self.spread(t)}

    def variances(self, covariances: jax.Array) -> Any:
        return {"loc": covariances}

    def conditional(self, t: jax.Array) -> tuple[jax.Array, NormalPredictive]:
        model, to_user = self.parametrisation, self.parametrisation.to_user
        mean, shape = model.moments(self.mode)
        covariances = xp.exp(t - self._t_at_mode)[:, None, None] * shape[None]
        value, pull, precision = self.likelihood.sum(_block_sums, model, mean, covariances)
        errors, log_determinant = solve_positive(cov.nonsingular(precision), cov.identity_like(shape))
        shift = matvec(errors, pull)
        volume = xp.log(diagonal(to_user)).sum() + len(mean) * LOG_2PI / 2
        log_joint = value + ((shift * pull).sum(axis=-1) - log_determinant) / 2 + volume
        return log_joint + self.hyperprior.log_density(self.spread(t), t), NormalPredictive.unchecked(
            weights=None,
            excess_variance=None,
            distances=(covariances * precision).sum(axis=(1, 2)) / model.size,
            means=model.origin[None] + matvec(to_user, mean[None] + shift),
            mean_errors=cov.sandwich(to_user, errors),
            covariances=cov.sandwich(to_user, covariances),
            shape_errors=cov.sandwich(to_user, _shape_errors(covariances, precision, model.size)),
        )

    @property
    def _t_at_mode(self) -> jax.Array:
        model = self.parametrisation
        return xp.log((model.averaging * model.moments(self.mode)[1]).sum())


def _shape_errors(covariances: jax.Array, precision: jax.Array, rows: jax.Array) -> jax.Array:
    """The variance of δΣ u over uᵀ Σ u, which gives Kass and Steffey's first-order term.

    Between axes whose Z is zⱼ and zₖ, the relative error of Σ has the precision (n - 1) zⱼ zₖ + (p + 1) / 2.
    The sum over k takes a weighted mean for zₖ.
    """
    size, root = covariances.shape[-1], cov.square_root(covariances)
    gain = cov.sandwich(root.mT, precision) / rows
    typical = ratio((gain**2).sum(axis=(1, 2), keepdims=True), diagonal(gain).sum(axis=1)[:, None, None], 0)
    information = xp.maximum(rows - 1, 0) * typical * gain + (size + 1) / 2 * cov.identity_like(gain)[None]
    return (size + 2) * (size - 1) / size**2 * cov.sandwich(root, cov.inverse(information))


def _block_sums(data: Any, counts: jax.Array, model: PenalisedCovariance, mean: Any, covariances: Any) -> Any:
    """For each covariance, the log likelihood with its gradient and minus its Hessian in the mean."""
    value, pull, precision = model.scores(data, mean, covariances[:, None])
    value = value + model.log_jacobian(data)[None]
    precision = xp.broadcast_to(precision, (*pull.shape, len(mean))).reshape(*value.shape, -1)
    return matmul(value, counts), matmul(counts, pull), matmul(counts, precision).reshape(covariances.shape)


def _block_errors(data: likelihoods.MultivariateNormal, counts: jax.Array) -> list[jax.Array]:
    seen = data.observed * counts[:, None]
    errors = xp.sqrt(xp.where(seen > 0, diagonal(data.covariance), 1))
    correlations = xp.where(cov.outer(seen) > 0, data.covariance, 0) / cov.outer(errors)
    return [seen.sum(axis=0), (seen * errors).sum(axis=0), (counts[:, None, None] * correlations).sum(axis=0)]


def _typical_root(objective: Objective[CovarianceParametrisation]) -> jax.Array:
    """D has the mean standard errors and correlations. A missing outcome adds zeros, so D stays definite."""
    count, errors, correlations = objective.rows.sum(_block_errors)
    correlation = cov.nonsingular(correlations / cov.outer(xp.sqrt(xp.where(count > 0, count, 1))))
    return (ratio(errors, count, 1) / objective.parametrisation.unit)[:, None] * cov.square_root(correlation)


def fit_two_stage_covariance(
    data: likelihoods.MultivariateNormal, weights: jax.Array | None, hyperprior: Hyperprior
) -> BayesFit:
    """`fit` by `bayes`."""
    if hyperprior.name in (None, "flat"):
        raise ValueError("a MultivariateNormal takes only the hyperprior strawderman or uniform-shrinkage")
    objective = covariance_objective(data, weights)
    plain = objective.parametrisation
    root = _typical_root(objective)
    changes = {"typical_root": root, "active": xp.ones_like(plain.unit), "starts": plain.starts[:1]}
    penalised = PenalisedCovariance.unchecked(**vars(plain) | changes)
    peak: Any = fit_covariance(data, weights, objective.replace(parametrisation=penalised))
    rows = objective.rows.replace(cells=_AT_ONCE * root.size)
    model = peak.parametrisation.replace(status=peak.status)
    return fit_vector(
        data, weights, CovarianceHierarchy(model, rows, hyperprior, peak.minimum.point, peak.mean_covariance)
    )
