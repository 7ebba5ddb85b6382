"""The maximum-likelihood normal prior for vectors, with an unstructured covariance.

The covariance is the square of a symmetric matrix. Unlike a Cholesky factor, that stays
identified at every rank, so a singular optimum is an ordinary minimum for Newton's method.
"""

from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxbayes import distributions, likelihoods
from jaxbayes.core import xp
from jaxbayes.core.precision import epsilon
from jaxbayes.core.records import is_traced
from jaxbayes.core.status import Status, flag
from jaxbayes.inference.evidence import fitted_rows
from jaxbayes.inference.marginal.fit import fit_ml
from jaxbayes.inference.marginal.objective import Objective, Parametrisation
from jaxbayes.inference.result import Fit
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics import newton
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.gaussian import condition
from jaxbayes.numerics.linear import diagonal, matmul, matvec

MAX_OUTCOMES = 20
_ALIGNMENTS = 2
_MOST_BLUR = 1e-4  # of a conditional variance
_STARTS = (1.0, 0.1, 4.0)  # in the outcomes' units; the likelihood can have more than one maximum


class CovarianceParametrisation(Parametrisation):
    """A point is the mean, then the triangle of the covariance's root, in standard units."""

    origin: jax.Array
    unit: jax.Array
    active: jax.Array
    """1 for each outcome whose variance the data can determine, and otherwise 0."""
    noise: jax.Array
    """Each outcome's typical error variance, in its unit."""
    axes: jax.Array | None
    """A triangle A, if a point describes the prior of A⁻¹θ in place of θ's."""

    def block_log_likelihood(self, data: Any, counts: jax.Array, point: jax.Array) -> jax.Array:
        return xp.sum(counts * self._update(data, *self.moments(point)).log_density)

    def sums(self, rows: Objective, point: jax.Array) -> CovarianceSums:
        """Those of all the rows."""
        return rows.sum(_block_sums, self, point)

    def scores(self, data: Any, mean: jax.Array, covariance: jax.Array) -> tuple[jax.Array, ...]:
        """Each row's log density, with its gradient and minus its Hessian in the mean."""
        update = self._update(data, mean, covariance)
        precision, pull = update.precision, matvec(update.precision, update.residual)
        if update.design is not None:
            precision, pull = cov.sandwich(update.design.mT, precision), matvec(update.design.mT, pull)
        return update.log_density, pull, precision

    def log_jacobian(self, data: Any) -> jax.Array:
        """What takes each row's log density from the point's coordinates to the outcomes' units."""
        seen, stretch = data.observed, 1 / self.unit
        if self.axes is not None:
            stretch = stretch * diagonal(_orthonormalise(xp.where(seen[..., None], self.axes, 0))[1])
        return xp.log(xp.where(seen, stretch, 1)).sum(axis=-1)

    def moments(self, point: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The prior's mean and covariance, in the point's coordinates."""
        return point[: len(self.origin)], cov.symmetric(matmul(self._root(point), self._root(point)))

    def expand(self, rows: Objective, point: jax.Array) -> newton.Expansion:
        """By a few matrix products. Autodiff would pass over the rows once per parameter."""
        sums, size = self.sums(rows, point), len(self.origin)
        # With Σ = S², a direction E of S moves Σ by E S + S E, and two of them bend it by E F + F E.
        directions = cov.from_triangle(cov.identity_like(point[size:]), size) * cov.outer(self.active)
        slopes = 2 * cov.symmetric(matmul(directions, self._root(point))).reshape(-1, size**2)
        bends = matmul(sums.in_covariance.reshape(size, size), directions).reshape(-1, size**2)
        own = matmul(matmul(slopes, sums.pairs), slopes.T) + 2 * matmul(
            bends, directions.reshape(-1, size**2).T
        )
        mixed = matmul(sums.mixed, slopes.T)
        gradient = xp.concatenate([sums.in_mean, matvec(slopes, sums.in_covariance)])
        hessian = xp.block([[sums.mean_mean, mixed], [mixed.T, own]])
        return newton.Expansion(sums.value, gradient, cov.symmetric(hessian)).scaled(-1)

    def mean_covariance(self, rows: Objective, point: jax.Array) -> jax.Array:
        total = rows.sum(_block_sums, self, point).mean_mean
        return cov.sandwich(self.to_user, cov.inverse(cov.nonsingular(total)))

    def aligned(self, point: jax.Array) -> CovarianceParametrisation:
        """The same, along axes that whiten a typical row's marginal covariance at this point."""
        return self.replace(axes=self._marginal_root(point, epsilon(point) ** 0.75))

    def restart(self, point: Any) -> Any:
        # Newton's method crawls where two of a root's eigenvalues cancel, and stays where one is zero.
        size = len(self.origin)
        roots, axes = np.linalg.eigh(cov.from_triangle(point[size:], size))
        return np.append(point[:size], cov.triangle(axes * (abs(roots) + 0.01) @ axes.T))

    def prior(self, point: jax.Array) -> distributions.MultivariateNormal:
        mean, covariance = self.moments(point)
        vanished = self._relative_variances(point)[-1] < epsilon(point)
        return distributions.MultivariateNormal.unchecked(
            loc=self.origin + matvec(self.to_user, mean),
            covariance=cov.sandwich(self.to_user, xp.where(vanished, 0, covariance)),
        )

    def status_at(self, point: jax.Array) -> jax.Array:
        status = self.status | flag(
            self._relative_variances(point)[0] < 100 * epsilon(point), Status.BOUNDARY
        )
        if self.axes is None:
            return status
        # The prior's entries are rounded, which blurs its narrow directions.
        root = self._marginal_root(point, 0)
        is_blurred = epsilon(point) * (root**2).sum(axis=-1) > _MOST_BLUR * diagonal(root) ** 2
        return status | flag(is_blurred.any(), Status.INACCURATE)

    @property
    def _axes(self) -> jax.Array:
        return cov.identity_like(self.unit) if self.axes is None else self.axes

    @property
    def to_user(self) -> jax.Array:
        """The triangle that takes the point's coordinates to the outcomes'."""
        return self.unit[:, None] * self._axes

    def _update(
        self, data: likelihoods.MultivariateNormal, mean: jax.Array, covariance: jax.Array
    ) -> condition:
        """Of the rows in the point's coordinates. There, a row that lacks outcomes measures a projection."""
        seen, design = data.observed, None
        value = (xp.where(seen, data.estimate, self.origin) - self.origin) / self.unit
        noise = xp.where(cov.outer(seen), data.covariance, 0) / cov.outer(self.unit)
        if self.axes is not None:
            design, mixing = _orthonormalise(xp.where(seen[..., None], self.axes, 0))
            value, noise = matvec(mixing, value), cov.sandwich(mixing, noise)
        return condition(mean, covariance, value, noise, seen, design=design, definite=True)

    def _root(self, point: jax.Array) -> jax.Array:
        return cov.from_triangle(point[len(self.origin) :], len(self.origin)) * cov.outer(self.active)

    def _marginal_root(self, point: jax.Array, floor: float) -> jax.Array:
        """The Cholesky factor of the prior's covariance plus typical noise, in the outcomes' units."""
        noise = cov.sandwich(cov.whitening(self._axes), cov.diagonal_matrix(self.noise))
        total = self.moments(point)[1] + noise + floor * cov.identity_like(noise)
        return matmul(self._axes, cov.square_root(total))

    def _relative_variances(self, point: jax.Array) -> jax.Array:
        return cov.eigh(self.moments(xp.stop_gradient(point))[1])[0]


def _orthonormalise(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """W A with orthonormal rows, and W, by Gram and Schmidt. A row of zeros stays one."""
    size = matrix.shape[-1]
    rest = xp.concatenate([matrix, xp.broadcast_to(cov.identity_like(matrix), matrix.shape)], axis=-1)
    rows = []
    for _ in range(size):
        first, rest = rest[..., 0, :], rest[..., 1:, :]
        rows.append(ratio(first, xp.sqrt((first[..., :size] ** 2).sum(axis=-1, keepdims=True)), 0))
        rest = rest - matvec(rest[..., :size], rows[-1][..., :size])[..., None] * rows[-1][..., None, :]
    both = xp.stack(rows, axis=-2)
    return both[..., :size], both[..., size:]


class CovarianceSums(NamedTuple):
    """Minus the log likelihood, and its derivatives in the mean and the covariance's entries."""

    value: jax.Array
    in_mean: jax.Array
    in_covariance: jax.Array
    mean_mean: jax.Array
    mixed: jax.Array
    pairs: jax.Array


def _block_sums(
    data: Any, counts: jax.Array, model: CovarianceParametrisation, point: jax.Array
) -> CovarianceSums:
    (log_density, pull, precision), size = model.scores(data, *model.moments(point)), len(model.origin)
    flat = xp.broadcast_to(precision, (len(counts), size, size)).reshape(-1, size**2)
    squares = cov.outer(pull).reshape(-1, size**2)
    pairs = matmul((squares - flat / 2).T * counts, flat).reshape((size,) * 4)
    return CovarianceSums(
        -xp.sum(counts * log_density),
        -matmul(counts, pull),
        matmul(counts, flat - squares) / 2,
        matmul(counts, flat).reshape(size, size),
        matmul(flat.T * counts, pull).reshape(size, -1),
        pairs.transpose(0, 2, 1, 3).reshape(size**2, -1),
    )


def fit_covariance(
    data: likelihoods.MultivariateNormal,
    weights: jax.Array | None,
    objective: Objective,
    optimizer: newton.Optimizer = None,
) -> Fit:
    """The best of the maxima reached from a few starts.

    Where the rows spread far more in one direction than in another, rounding stops Newton's method. It
    then sets out again along the axes that it found, except under a trace.
    """
    fit = fit_ml(data, weights, objective, optimizer)
    for _ in range(_ALIGNMENTS):
        if is_traced(fit) or optimizer is not None or not fit.status & Status.NOT_CONVERGED:
            break
        model = cast(CovarianceParametrisation, fit.parametrisation).aligned(fit.minimum.point)
        fit = fit_ml(data, weights, objective.replace(parametrisation=model))
    return fit


def covariance_objective(
    data: likelihoods.MultivariateNormal, weights: jax.Array | None
) -> Objective[CovarianceParametrisation]:
    """The objective, in units of each outcome's typical sd."""
    if data.event_shape[0] > MAX_OUTCOMES:
        raise ValueError(f"fit takes at most {MAX_OUTCOMES} outcomes, but got {data.event_shape[0]}")
    rows, size, invalid = fitted_rows(data, weights)
    frozen, size = xp.stop_gradient((rows, size))
    together = frozen.sum(_block_pairs)
    present, zero = diagonal(together), xp.zeros_like(together[0])
    precision, pull, _ = frozen.sum(_block_moments, zero, zero)
    origin, noise, total = ratio(pull, precision, 0), ratio(present, precision, 1), zero
    for _ in range(2):  # the second pass keeps a few very precise rows from deciding the scale
        precision, pull, squares = frozen.sum(_block_moments, origin, total)
        shift = ratio(pull, precision, 0)
        origin, total = origin + shift, ratio(xp.maximum(squares - shift * pull, present), precision, 1)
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
        noise=noise / total,
        axes=None,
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
