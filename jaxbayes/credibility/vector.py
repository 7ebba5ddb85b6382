"""The estimator for vectors, which regression and the multivariate model share."""

from typing import NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.precision import ArrayLike, epsilon
from jaxbayes.core.records import Node, describe, integers, static
from jaxbayes.core.status import Status, flag
from jaxbayes.credibility.between import others_share
from jaxbayes.credibility.grouping import ALL
from jaxbayes.credibility.premiums import VectorPremiums, settled
from jaxbayes.credibility.pseudo_estimator import fixed_point
from jaxbayes.credibility.uncertainty import REWEIGHTINGS, Adjusted, blended_df, standard_error
from jaxbayes.inference.predictor import nan_if_invalid
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.gaussian import condition
from jaxbayes.numerics.linear import diagonal, matmul, matvec, restrict, solve_positive
lazy from jaxbayes.credibility import totals
lazy from jaxbayes.decisions import Total

MAX_COMPONENTS = 12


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
    converged: jax.Array | np.bool_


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
        # With a few unlike groups the iteration may have no limit. The moment estimate is then used.
        limit, converged = fixed_point(self.value, self.noise, self.complete)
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
        """The covariance raised by its own uncertainty, and the collective mean under it."""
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
        # In a saved fit that takes its variances as known, the adjusted estimate is the classical one.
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
