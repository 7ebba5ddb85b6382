"""The maximum-likelihood normal prior for vectors, with an unstructured covariance.

The covariance is the square of a symmetric matrix. Unlike a Cholesky factor, that stays
identified at every rank, so a singular optimum is an ordinary minimum for Newton's method.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import distributions, likelihoods
from jaxbayes.core import xp
from jaxbayes.core.precision import epsilon
from jaxbayes.core.programs import jit
from jaxbayes.core.status import Status, flag
from jaxbayes.inference.evidence import fitted_rows
from jaxbayes.inference.marginal.objective import Objective, Parametrisation
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics import newton
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.linear import diagonal, matmul, matvec

MAX_OUTCOMES = 20
_STARTS = (1.0, 0.1, 4.0)  # in the outcomes' units; the likelihood can have more than one maximum


class CovarianceParametrisation(Parametrisation):
    """A point is the mean, then the triangle of the covariance's root, in standard units."""

    origin: jax.Array
    unit: jax.Array
    active: jax.Array
    """1 for each outcome whose variance the data can determine, and otherwise 0."""

    def block_log_likelihood(self, data: Any, counts: jax.Array, point: jax.Array) -> jax.Array:
        return jnp.sum(counts * self._standardised(data).log_marginal(*self._moments(point)))

    def expand(self, rows: Objective, point: jax.Array) -> newton.Expansion:
        """By a few matrix products. Autodiff would pass over the rows once per parameter."""
        return _chain_rule(self, rows.sum(_block_sums, self, point, compiled=True), point)

    def mean_covariance(self, rows: Objective, point: jax.Array) -> jax.Array:
        total = rows.sum(_block_sums, self, point, compiled=True).mean_mean
        return cov.inverse(cov.nonsingular(total)) * cov.outer(self.unit)

    def restart(self, point: Any) -> Any:
        # Newton's method crawls where two of a root's eigenvalues cancel, and stays where one is zero.
        size = len(self.origin)
        roots, axes = np.linalg.eigh(cov.from_triangle(point[size:], size))
        return np.append(point[:size], cov.triangle(axes * (abs(roots) + 0.01) @ axes.T))

    def prior(self, point: jax.Array) -> distributions.MultivariateNormal:
        mean, covariance = self._moments(point)
        vanished = self._relative_variances(point)[-1] < epsilon(point)
        covariance = xp.where(vanished, 0, covariance) * cov.outer(self.unit)
        return distributions.MultivariateNormal.unchecked(
            loc=self.origin + self.unit * mean, covariance=covariance
        )

    def status_at(self, point: jax.Array) -> jax.Array:
        singular = self._relative_variances(point)[0] < 100 * epsilon(point)
        return self.status | flag(singular, Status.BOUNDARY)

    def _standardised(self, data: likelihoods.MultivariateNormal) -> likelihoods.MultivariateNormal:
        seen = data.observed
        estimate = (xp.where(seen, data.estimate, 0) - self.origin) / self.unit
        covariance = xp.where(cov.outer(seen), data.covariance, 0) / cov.outer(self.unit)
        return data.replace(estimate=xp.where(seen, estimate, np.nan), covariance=covariance)

    def _moments(self, point: jax.Array) -> tuple[jax.Array, jax.Array]:
        size = len(self.origin)
        root = cov.from_triangle(point[size:], size) * cov.outer(self.active)
        return point[:size], cov.symmetric(matmul(root, root))

    def _relative_variances(self, point: jax.Array) -> jax.Array:
        return xp.eigvalsh(xp.nan_to_num(self._moments(xp.stop_gradient(point))[1]))


class _Sums(NamedTuple):
    """Minus the log likelihood, and its derivatives in the mean and the covariance's entries."""

    value: jax.Array
    in_mean: jax.Array
    in_covariance: jax.Array
    mean_mean: jax.Array
    mixed: jax.Array
    pairs: jax.Array


def _block_sums(data: Any, counts: jax.Array, model: CovarianceParametrisation, point: jax.Array) -> _Sums:
    data, (mean, covariance), size = model._standardised(data), model._moments(point), len(model.origin)
    precision, pull = data.precision(mean, covariance)
    flat, squares = precision.reshape(-1, size**2), cov.outer(pull).reshape(-1, size**2)
    return _Sums(
        -matmul(counts, data.log_marginal(mean, covariance)),
        -matmul(counts, pull),
        matmul(counts, flat - squares) / 2,
        matmul(counts, flat).reshape(size, size),
        matmul(flat.T * counts, pull),
        matmul((squares - flat / 2).T * counts, flat).reshape((size,) * 4).transpose(0, 2, 1, 3),
    )


@jit
def _chain_rule(model: CovarianceParametrisation, sums: _Sums, point: jax.Array) -> newton.Expansion:
    (mean, covariance), size = model._moments(point), len(model.origin)

    def quadratic(other: jax.Array) -> jax.Array:
        moved, widened = model._moments(other)
        shift, change = moved - mean, (widened - covariance).ravel()
        slope = sums.in_covariance + matmul(shift, sums.mixed.reshape(size, -1))
        curved = matmul(sums.pairs.reshape(size**2, -1), change) / 2
        return matmul(sums.in_mean + matvec(sums.mean_mean, shift) / 2, shift) + matmul(
            slope + curved, change
        )

    return newton.expand(quadratic, point)._replace(value=sums.value).scaled(-1)


def covariance_objective(data: likelihoods.MultivariateNormal, weights: jax.Array | None) -> Objective:
    """The objective, in units of each outcome's typical sd."""
    if data.event_shape[0] > MAX_OUTCOMES:
        raise ValueError(f"fit takes at most {MAX_OUTCOMES} outcomes, but got {data.event_shape[0]}")
    rows, size, invalid = fitted_rows(data, weights)
    frozen, size = xp.stop_gradient((rows, size))
    together = frozen.sum(_block_pairs)
    present, origin = diagonal(together), xp.zeros_like(together[0])
    total = origin
    for _ in range(2):  # the second pass keeps a few very precise rows from deciding the scale
        precision, pull, _ = frozen.sum(_block_moments, origin, total)
        origin = origin + ratio(pull, precision, 0)
        total = ratio(xp.maximum(frozen.sum(_block_moments, origin, total)[2], present), precision, 1)
    start = xp.concatenate([0 * origin, cov.triangle(cov.identity_like(origin))])
    unidentified = (present <= 1).any() | (together == 0).any()
    model = CovarianceParametrisation(
        size=xp.where(size > 0, size, 1),
        box=newton.Box.unbounded(start, 1.0),
        starts=xp.stack([scale * start for scale in _STARTS]),
        top=None,
        status=flag(invalid, Status.INVALID)
        | flag(size == 0, Status.NO_DATA)
        | flag(unidentified, Status.UNIDENTIFIED),
        per_row=False,
        origin=origin,
        unit=xp.sqrt(total),
        active=(present > 1).astype(size.dtype),
    )
    return Objective.of(model, rows)


def _block_pairs(data: likelihoods.MultivariateNormal, counts: jax.Array) -> jax.Array:
    """How many rows have each pair of outcomes."""
    seen = data.observed.astype(counts.dtype)
    return matmul(seen.T * counts, seen)


def _block_moments(data: Any, counts: jax.Array, origin: jax.Array, between: jax.Array) -> list[jax.Array]:
    """Each outcome's total precision, and its weighted sums of residuals and of their squares."""
    seen = data.observed & (counts > 0)[:, None]
    precision = xp.where(seen, counts[:, None] / (xp.where(seen, diagonal(data.covariance), 1) + between), 0)
    residual = xp.where(seen, data.estimate - origin, 0)
    return [(precision * residual**k).sum(axis=0) for k in range(3)]
