"""The estimator for vectors, which regression and the multivariate model share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.core import loops, xp
from jaxbayes.core.precision import ArrayLike, epsilon
from jaxbayes.core.records import Node, describe, integers, on_host, static
from jaxbayes.core.status import Status, flag
from jaxbayes.credibility.between import others_share
from jaxbayes.credibility.grouping import ALL
from jaxbayes.credibility.premiums import VectorPremiums, settled
from jaxbayes.credibility.uncertainty import REWEIGHTINGS, Adjusted, blended_df, standard_error
from jaxbayes.inference.predictor import nan_if_invalid
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.gaussian import condition
from jaxbayes.numerics.linear import diagonal, matmul, matvec, restrict, solve_positive
lazy from jaxbayes.credibility import totals
lazy from jaxbayes.decisions import Total

MAX_COMPONENTS = 12
_MAX_STEPS = 200
_DOUBLINGS = 30


class Parameters(NamedTuple):
    """The collective mean with its error matrix, and the covariances."""

    mean: jax.Array
    mse: jax.Array
    within: jax.Array
    between: jax.Array
    untruncated: jax.Array


class Spread(NamedTuple):
    """An estimate of the covariance between groups."""

    between: jax.Array
    untruncated: jax.Array
    converged: Any


class OwnEstimates(NamedTuple):
    """Each group's own estimate of `reach` times its vector, with error covariance `noise`.

    The reach is the identity if the group's rows determine its whole vector. Otherwise it has a
    row of zeros for each component that they leave open.
    """

    value: jax.Array
    reach: jax.Array
    noise: jax.Array
    assumed: jax.Array
    """The noise that the credibility matrices are computed from."""
    weight: jax.Array
    invalid: jax.Array

    @property
    def known(self) -> jax.Array:
        """Which components each group's rows determine."""
        return diagonal(self.reach) > 0.5

    @property
    def complete(self) -> jax.Array:
        """Which groups take part in estimating the covariance."""
        return self.known.all(axis=-1)

    def spread(self, weight: jax.Array, method: str) -> Spread:
        """The covariance between groups. The moment estimate counts each group by `weight`."""
        truncated, untruncated, _ = self._moments(weight)
        if method != "iterative":
            return Spread(truncated, untruncated, np.True_)
        # With a few unlike groups the iteration can wander for ever, and its last step means nothing.
        limit, converged = _fixed_point(self)
        return Spread(xp.where(converged, limit, truncated), untruncated, converged)

    def conclude(
        self, within: jax.Array, spread: Spread, separable: jax.Array
    ) -> tuple[Parameters, jax.Array]:
        """The structure parameters and the fit's status."""
        identified = separable & (self.complete.sum() > 1)
        between, untruncated = (xp.where(identified, x, 0) for x in spread[:2])
        mean, mse, pooling = self._collective(between, self.assumed)
        typical = pooling * xp.maximum(self.complete.sum(), 1).astype(mse.dtype)
        singular = cov.relative_eigenvalues(between, typical)[0] < epsilon(mse) ** 0.5
        status = settled(
            flag(self.invalid.any(), Status.INVALID)
            | flag(self.weight.sum() == 0, Status.NO_DATA)
            | flag(~identified, Status.UNIDENTIFIED)
            | flag(singular, Status.BOUNDARY)
            | flag(identified & ~spread.converged, Status.NOT_CONVERGED)
        )
        return Parameters(mean, mse, within, between, untruncated), status

    def adjusted(self, between: jax.Array, within_df: jax.Array, nonnegative: jax.Array) -> Adjusted:
        """The collective under a covariance that is raised by its own uncertainty."""
        within_df, df = xp.maximum(within_df, 1), (self.complete.sum() - 1).astype(between.dtype)
        df = xp.where(df > 0, df, within_df)
        noise = self._moments(self.weight)[2]
        for _ in range(REWEIGHTINGS):
            typical = cov.inverse(cov.nonsingular(between + noise))
            sizes = matmul((between + self.noise).reshape(len(self.noise), -1), typical.ravel())
            between, _, noise = self._moments(ratio(1, sizes, 0))
            error = standard_error(between, noise, df, within_df)
            between = between + cov.sandwich(error, cov.inverse(cov.nonsingular(error + between)))
        mean, mse, _ = self._collective(between, self.noise)
        return Adjusted(mean, mse, between, df, within_df, nonnegative)

    def premiums(self, structure: Parameters, adjusted: Adjusted, status: jax.Array) -> VectorPremiums:
        """Each group's credibility estimate (F2.7)."""
        # A saved fit that takes its variances as known has the classical estimate and no other.
        real = xp.where(adjusted.within_df < np.inf, self.noise, self.assumed)
        update, wider = (
            condition(prior.mean, prior.between, self.value, noise, self.known, design=self.reach)
            for prior, noise in ((structure, self.assumed), (adjusted, real))
        )
        error = wider.error(adjusted.between + adjusted.mse, self.noise)
        credibility = xp.sum(wider.gain * self.reach.mT, axis=(1, 2))[:, None] / self.value.shape[-1]
        absent = self.weight == 0
        own = flag(absent, Status.NO_DATA) | flag(~absent & ~self.complete, Status.LEFT_OUT)
        flags = settled(status | own | flag(self.invalid, Status.INVALID))
        return VectorPremiums(
            raw=self.value,
            weight=self.weight,
            prior_mean=xp.broadcast_to(structure.mean, self.value.shape),
            credibility=cov.product(update.gain, self.reach),
            mean=update.mean,
            mse=update.error(structure.between + structure.mse, self.noise),
            adjusted_mse=error + cov.outer(wider.mean - update.mean),
            df=blended_df(credibility, adjusted.between_df, adjusted.within_df),
            nonnegative=xp.broadcast_to(adjusted.nonnegative, self.value.shape),
            status=flags,
        )

    def _moments(self, weight: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The moment estimate of the covariance without its negative part and with it, and the mean noise."""
        weight = xp.where(self.complete, weight, 0)
        sizes = weight * others_share(weight, ALL)
        residual = self.value - matmul(weight, self.value) * ratio(1, weight.sum(), 0)
        total = ratio(matmul(residual.T * weight, residual), sizes.sum(), 0)
        noise = ratio(matmul(sizes, self.noise.reshape(len(sizes), -1)).reshape(total.shape), sizes.sum(), 0)
        return cov.positive_part(total - noise, total + noise), total - noise, noise

    def _collective(self, between: jax.Array, assumed: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The precision-weighted mean, its error matrix, and what that would be under the assumed noise."""
        image = cov.sandwich(self.reach, between)
        total = cov.nonsingular(restrict(image + assumed, self.known))
        weights = solve_positive(total, self.reach)[0].mT
        pooling = cov.inverse(cov.nonsingular(cov.product(weights, self.reach).sum(axis=0)))
        mean = matvec(pooling, matvec(weights, self.value).sum(axis=0))
        return mean, cov.sandwich(pooling, cov.sandwich(weights, image + self.noise).sum(axis=0)), pooling


class VectorFit(Node):
    """Structure parameters for vectors, with the premiums that follow from them."""

    collective_mean: jax.Array
    collective_mse: jax.Array
    within: jax.Array
    between: jax.Array
    """The covariance between groups, which is positive semidefinite."""
    untruncated: jax.Array
    """The moment estimate of `between`, before its negative part is removed."""
    adjusted: Adjusted
    """What the sd and intervals come from. A regression's is in its working coordinates."""
    premiums: VectorPremiums
    status: jax.Array = integers()
    method: str = static()

    documented = (
        "adjusted batch_shape between collective_mean collective_mse method posterior status total "
        "untruncated within"
    )

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of a batch of fits that `vmap` returned, and () for one fit."""
        return np.shape(self.status)

    def posterior(self) -> VectorPremiums:
        """The premiums of the groups that were fitted."""
        return self.premiums

    def total(self, weights: ArrayLike = 1.0) -> Total:
        """The distribution of Σ wᵢ θᵢ for each component, with the error of the collective mean."""
        return totals.of_vectors(self.premiums, self.collective_mse, weights)

    def __repr__(self) -> str:
        names = ("collective_mean", "within", "between", "method", "status")
        return describe(type(self).__name__, {name: getattr(self, name) for name in names})


def finished(premiums: VectorPremiums) -> VectorPremiums:
    """The premiums with NaN for what a group's rows leave open, and for invalid groups."""
    lacking = premiums.status & (Status.NO_DATA | Status.LEFT_OUT)
    raw = xp.where(lacking[:, None], np.nan, premiums.raw)
    return nan_if_invalid(premiums.status, premiums.replace(raw=raw))


def require_size(count: int, what: str) -> None:
    """Refuse vectors so long that compiling would take minutes."""
    if not 0 < count <= MAX_COMPONENTS:
        raise ValueError(f"there must be 1 to {MAX_COMPONENTS} {what}, but there are {count}")


class _Iteration(NamedTuple):
    """Hachemeister's pseudo-estimator B S / (n - 1) at a covariance B, where S = Σ Pᵢ rᵢ rᵢᵀ."""

    between: jax.Array
    precisions: jax.Array
    """Pᵢ: of each group's own estimate, or zero if that is not complete."""
    residuals: jax.Array
    """rᵢ: from the mean that the precisions weight."""
    total: jax.Array
    groups: jax.Array

    @classmethod
    def at(cls, between: jax.Array, estimates: OwnEstimates) -> _Iteration:
        complete = estimates.complete
        precisions = cov.inverse(cov.nonsingular(between + estimates.noise))
        precisions = xp.where(complete[:, None, None], precisions, 0)
        total = cov.nonsingular(precisions.sum(axis=0))
        mean = matvec(cov.inverse(total), matvec(precisions, estimates.value).sum(axis=0))
        return cls(between, precisions, estimates.value - mean, total, complete.sum().astype(between.dtype))

    def change(self) -> jax.Array:
        """The triangle of what one step adds to B."""
        squares = matmul(matvec(self.precisions, self.residuals).T, self.residuals)
        return self._triangle(matmul(self.between, squares)) - cov.triangle(self.between)

    def slopes(self) -> jax.Array:
        """The Jacobian of the next triangle in this one, from dPᵢ = -Pᵢ dB Pᵢ."""
        size, pulls = len(self.between), matvec(self.precisions, self.residuals)
        directions = cov.from_triangle(cov.identity_like(cov.triangle(self.between)), size)
        flat, precisions = directions.reshape(-1, size**2), self.precisions.reshape(-1, size**2).T
        pairs = (pulls[:, :, None] * self.residuals[:, None, :]).reshape(-1, size**2)
        direct = matmul(flat, matmul(precisions, pairs).reshape(size, size**2, size))
        moves = matmul(matmul(flat, matmul(precisions, pulls).reshape(size, -1).T), cov.inverse(self.total))
        through_mean = matmul(moves, matmul(precisions, self.residuals).reshape(size, size, size))
        squares, changes = matmul(pulls.T, self.residuals), xp.swapaxes(through_mean - direct, 0, 1)
        return self._triangle(matmul(directions, squares) + matmul(self.between, changes)).T

    def _triangle(self, products: jax.Array) -> jax.Array:
        return cov.triangle(cov.symmetric(products)) * ratio(1, self.groups - 1, 0)


def _fixed_point(estimates: OwnEstimates) -> tuple[jax.Array, jax.Array]:
    """The limit of the pseudo-estimator from the sample covariance, and whether it was reached."""
    # Centring on the plain mean saves digits.
    counted = estimates.complete[:, None].astype(estimates.value.dtype)
    centre = xp.stop_gradient(ratio((counted * estimates.value).sum(axis=0), counted.sum(), 0))
    estimates = estimates._replace(value=estimates.value - centre)
    frozen = xp.stop_gradient(estimates)
    start = ratio(matmul((counted * frozen.value).T, frozen.value), counted.sum() - 1, 0)
    limit, converged, _ = loops.while_loop(
        lambda state: ~state[1] & (state[2] < _MAX_STEPS),
        lambda state: (*_advance(_Iteration.at(state[0], frozen)), state[2] + 1),
        (start, xp.zeros_like(start, bool, shape=()), np.int32(0)),
    )
    if on_host(limit):
        return limit, converged
    entries = lax.custom_root(
        lambda x: _Iteration.at(cov.from_triangle(x, len(start)), estimates).change(),
        cov.triangle(limit),
        lambda _, x: x,
        lambda linear, y: xp.solve(jax.jacfwd(linear)(jnp.zeros(y.shape, y.dtype)), y),
    )
    return cov.from_triangle(entries, len(start)), converged


def _advance(here: _Iteration) -> tuple[jax.Array, jax.Array]:
    """The next covariance, and whether it is the limit.

    Towards a singular limit the plain iteration can need millions of steps. This sums as many steps of
    its linearisation as stay nearby. That is Newton's method close to a stable limit, and unlike
    Newton's method it leaves an unstable one, such as zero.
    """
    precision, size, eps = here.total / xp.maximum(here.groups, 1), len(here.between), epsilon(here.between)

    def length(step: jax.Array) -> jax.Array:
        relative = matmul(precision, cov.from_triangle(step, size))
        return xp.sqrt(abs(xp.sum(relative * relative.T)))

    def double(sums: tuple[jax.Array, jax.Array, Any]) -> tuple[jax.Array, jax.Array, Any]:
        step, power, doublings = sums
        nearby = length(longer := step + matvec(power, step)) < 0.5
        return xp.where(nearby, longer, step), xp.where(nearby, matmul(power, power), 0), doublings + 1

    plain = here.change()
    first = plain, here.slopes(), np.int32(0)
    step = loops.while_loop(lambda sums: sums[1].any() & (sums[2] < _DOUBLINGS), double, first)[0]
    moved = here.between + cov.from_triangle(step, size)
    # Reflected, not clipped: a direction that reached zero could never grow again.
    moved = 2 * cov.positive_part(moved, cov.inverse(precision)) - moved
    done = (length(step) < eps**0.6) | ((length(step) < eps**0.3) & (length(plain) < eps**0.8))
    return xp.where(done & (length(cov.triangle(moved)) < eps**0.6), 0, moved), done
