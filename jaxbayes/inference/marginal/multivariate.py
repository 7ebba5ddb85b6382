"""The maximum-likelihood normal prior for vectors, with an unstructured covariance.

The covariance is the square of a symmetric matrix. Unlike a Cholesky factor, that stays
identified at every rank, so a singular optimum is an ordinary minimum for Newton's method.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes import distributions, likelihoods
from jaxbayes.core.layout import flatten
from jaxbayes.core.precision import epsilon
from jaxbayes.core.programs import jit, jit_with
from jaxbayes.core.records import is_traced
from jaxbayes.core.status import Status, flag
from jaxbayes.inference.evidence import census, frequencies
from jaxbayes.inference.marginal.fit import LikelihoodFit, from_minimum
from jaxbayes.inference.marginal.objective import Objective
from jaxbayes.inference.marginal.shortcuts import spread_indices, take_rows
from jaxbayes.inference.result import Fit, per_fit
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics import newton
from jaxbayes.numerics.elementary import ratio, safe_sqrt
from jaxbayes.numerics.linear import diagonal, matmul, matvec
from jaxbayes.numerics.tallies import Tally

MAX_OUTCOMES = 20
_SAMPLE = 2**13
_STARTS = (1.0, 0.1, 4.0)  # in the outcomes' units; the likelihood can have more than one maximum


class CovarianceObjective(Objective):
    """Its flat data are standardised. A point is the mean, then the triangle of the covariance's root."""

    data: likelihoods.MultivariateNormal
    weights: jax.Array
    origin: jax.Array
    unit: jax.Array
    active: jax.Array
    """1 for each outcome whose variance the data can determine, and otherwise 0."""

    def value(self, point: jax.Array) -> jax.Array:
        return -jnp.sum(self.weights * self.data.log_marginal(*self._moments(point))) / self.size

    def expand(self, point: jax.Array) -> newton.Expansion:
        """By a few matrix products. Autodiff would pass over the rows once per parameter."""
        mean, covariance = self._moments(point)
        size = len(mean)

        def sums(data: likelihoods.MultivariateNormal, counts: jax.Array) -> tuple[jax.Array, ...]:
            share, (precision, pull) = counts / self.size, data.precision(mean, covariance)
            flat, squares = precision.reshape(-1, size**2), cov.outer(pull).reshape(-1, size**2)
            return (
                -matmul(share, data.log_marginal(mean, covariance)),
                -matmul(share, pull),
                matmul(share, flat - squares) / 2,
                matmul(share, flat).reshape(size, size),
                matmul(flat.T * share, pull),
                matmul((squares - flat / 2).T * share, flat).reshape((size,) * 4).transpose(0, 2, 1, 3),
            )

        value, in_mean, in_covariance, mean_mean, mixed, pairs = Tally.of(self.data, self.weights, size).sum(
            sums
        )

        def quadratic(other: jax.Array) -> jax.Array:
            moved, widened = self._moments(other)
            shift, change = moved - mean, (widened - covariance).ravel()
            slope = in_covariance + matmul(shift, mixed.reshape(size, -1))
            curved = matmul(pairs.reshape(size**2, -1), change) / 2
            return matmul(in_mean + matvec(mean_mean, shift) / 2, shift) + matmul(slope + curved, change)

        return newton.expand(quadratic, point)._replace(value=value)

    def information(self, point: jax.Array) -> jax.Array:
        return self.expand(point).hessian

    def prior(self, point: jax.Array) -> distributions.MultivariateNormal:
        mean, covariance = self._moments(point)
        vanished = self._relative_variances(point)[-1] < epsilon(point)
        covariance = jnp.where(vanished, 0, covariance) * cov.outer(self.unit)
        return distributions.MultivariateNormal.unchecked(
            loc=self.origin + self.unit * mean, covariance=covariance
        )

    def status_at(self, point: jax.Array) -> jax.Array:
        singular = self._relative_variances(point)[0] < 100 * epsilon(point)
        return self.status | flag(singular, Status.BOUNDARY)

    def _moments(self, point: jax.Array) -> tuple[jax.Array, jax.Array]:
        size = len(self.origin)
        root = cov.from_triangle(point[size:], size) * cov.outer(self.active)
        return point[:size], cov.symmetric(matmul(root, root))

    def _relative_variances(self, point: jax.Array) -> jax.Array:
        return jnp.linalg.eigvalsh(self._moments(lax.stop_gradient(point))[1])


class CovarianceFit(LikelihoodFit):
    """A fit of a `MultivariateNormal` prior."""

    data: likelihoods.MultivariateNormal
    prior: distributions.MultivariateNormal

    @per_fit
    def mean_se(self) -> jax.Array:
        """The standard errors of the prior's mean, with its covariance taken as known."""
        return safe_sqrt(diagonal(self._mean_covariance()))

    @per_fit
    def blup_se(self) -> jax.Array:
        """The posterior sd widened by the fitted mean's error."""
        rows = self.posterior()
        shrinkage = cov.identity_like(self.prior.loc) - rows.credibility
        return safe_sqrt(rows.variance + diagonal(cov.sandwich(shrinkage, self._mean_covariance())))

    def _mean_covariance(self) -> jax.Array:
        counts = frequencies(self.fitted_data, self.weights)
        precision, _ = self.fitted_data.only(counts != 0).precision(self.prior.loc, self.prior.covariance)
        total = jnp.sum(counts[..., None, None] * precision, axis=tuple(range(counts.ndim)))
        return cov.inverse(cov.nonsingular(total))


def fit_covariance(
    data: likelihoods.MultivariateNormal, weights: jax.Array | None, optimizer: newton.Optimizer
) -> Fit:
    """The best of the maxima reached from a few starts."""
    if data.event_shape[0] > MAX_OUTCOMES:
        raise ValueError(f"fit takes at most {MAX_OUTCOMES} outcomes, but got {data.event_shape[0]}")
    objective, starts = _set_up(data, weights)
    is_long = len(objective.weights) > 8 * _SAMPLE and not is_traced(objective) and optimizer is None
    found = _from_sample(objective, starts) if is_long else None
    return from_minimum(
        data, weights, "ml", objective, found or _minimise(objective, starts, optimizer)[0], CovarianceFit
    )


def _from_sample(whole: CovarianceObjective, starts: jax.Array) -> newton.Minimum | None:
    """Finish from a sample's minimum, if all the starts lead there and all the rows bear it out."""
    rows, counts = take_rows((whole.data, whole.weights), spread_indices(len(whole.weights), _SAMPLE))
    rough, values = jax.device_get(
        _minimise(whole.replace(data=rows, weights=counts, size=counts.sum()), starts, None)
    )
    if not (rough.converged and np.ptp(values) < 1e-6):
        return None
    # Newton's method crawls where two of a root's eigenvalues cancel, and stays where one is zero.
    size = len(whole.origin)
    roots, axes = np.linalg.eigh(cov.from_triangle(rough.point[size:], size))
    start: Any = np.append(rough.point[:size], cov.triangle(axes * (abs(roots) + 0.01) @ axes.T))
    found = jax.device_get(_minimise(whole, start[None], None)[0])
    return found if found.converged and abs(found.value - rough.value) < 0.1 else None


@jit
def _set_up(
    data: likelihoods.MultivariateNormal, weights: jax.Array | None
) -> tuple[CovarianceObjective, jax.Array]:
    objective = _standardised(*flatten((data, weights), data.batch_shape))
    start = jnp.append(jnp.zeros_like(objective.origin), cov.triangle(cov.identity_like(objective.origin)))
    return objective, jnp.stack([scale * start for scale in _STARTS])


@jit_with("optimizer")
def _minimise(
    objective: CovarianceObjective, starts: jax.Array, optimizer: newton.Optimizer
) -> tuple[newton.Minimum, jax.Array]:
    """The best of the minima, and the value of each."""
    runs = lax.map(lambda start: objective.minimise(start, optimizer), starts)
    # Among runs that reached the same minimum, take one that converged.
    best = jnp.argmin(runs.value + jnp.where(runs.converged, 0, epsilon(starts) ** 0.5))
    return jax.tree.map(lambda x: x[best], runs), runs.value


def _standardised(data: likelihoods.MultivariateNormal, weights: jax.Array | None) -> CovarianceObjective:
    size, invalid = census(data, weights)
    counts = frequencies(data, weights)
    data = data.only(counts != 0)
    seen = data.observed
    estimate, noise = jnp.where(seen, data.estimate, 0), jnp.where(seen, diagonal(data.covariance), 1)
    present = counts[:, None] * seen
    rows = present.sum(axis=0)

    def mean_and_total(between: jax.Array | float) -> tuple[jax.Array, jax.Array]:
        """Each outcome's weighted mean, and the variance of a typical estimate."""
        precision = present / (noise + between)
        origin = ratio(jnp.sum(precision * estimate, axis=0), precision.sum(axis=0), 0)
        squares = jnp.sum(precision * (estimate - origin) ** 2, axis=0)
        return origin, ratio(jnp.maximum(squares, rows), precision.sum(axis=0), 1)

    # The second pass keeps a few very precise rows from deciding the scale.
    origin, total = lax.stop_gradient(mean_and_total(mean_and_total(0.0)[1]))
    unit = jnp.sqrt(total)
    covariance = jnp.where(cov.outer(seen), data.covariance, 0) / cov.outer(unit)
    standard = data.replace(
        estimate=jnp.where(seen, (estimate - origin) / unit, jnp.nan), covariance=covariance
    )
    together = matmul(present.T, seen.astype(counts.dtype))
    status = (
        flag(invalid, Status.INVALID)
        | flag(size == 0, Status.NO_DATA)
        | flag((rows <= 1).any() | (together == 0).any(), Status.UNIDENTIFIED)
    )
    point = jnp.concatenate([origin, cov.triangle(together)])
    size, active = lax.stop_gradient(jnp.where(size > 0, size, 1)), (rows > 1).astype(counts.dtype)
    return CovarianceObjective(
        standard, counts, size, newton.Box.unbounded(point, 1.0), status, origin, unit, active
    )
