"""The estimator for vectors, which regression and the multivariate model share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes.core.precision import epsilon
from jaxbayes.core.records import Node, describe, integers, static
from jaxbayes.core.status import Status, flag
from jaxbayes.credibility.between import others_share
from jaxbayes.credibility.grouping import ALL
from jaxbayes.credibility.premiums import VectorPremiums, settled, void_invalid
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.linear import diagonal, matmul, matvec, restrict, solve_positive

MAX_COMPONENTS = 12
_MAX_STEPS = 200
_DOUBLINGS = 30


class Structure(NamedTuple):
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
    converged: jax.Array


class Estimates(NamedTuple):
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
        weight = jnp.where(self.complete, weight, 0)
        sizes = weight * others_share(weight, ALL)
        residual = self.value - matmul(weight, self.value) * ratio(1, weight.sum(), 0)
        total = ratio(matmul(residual.T * weight, residual), sizes.sum(), 0)
        untruncated = total - ratio(jnp.sum(sizes[:, None, None] * self.noise, axis=0), sizes.sum(), 0)
        truncated = cov.positive_part(untruncated, 2 * total - untruncated)
        if method != "iterative":
            return Spread(truncated, untruncated, jnp.array(True))
        # With a few unlike groups the iteration can wander for ever, and its last step means nothing.
        limit, converged = _fixed_point(self)
        return Spread(jnp.where(converged, limit, truncated), untruncated, converged)

    def conclude(
        self, within: jax.Array, spread: Spread, separable: jax.Array
    ) -> tuple[Structure, jax.Array]:
        """The structure parameters and the fit's status."""
        identified = separable & (self.complete.sum() > 1)
        between, untruncated = (jnp.where(identified, x, 0) for x in spread[:2])
        weights = solve_positive(self._total(between), self.reach)[0].mT
        pooling = cov.inverse(cov.nonsingular(cov.product(weights, self.reach).sum(axis=0)))
        mean = matvec(pooling, matvec(weights, self.value).sum(axis=0))
        # This is `pooling` itself, unless the assumed noise differs from the real one.
        mse = cov.sandwich(
            pooling, cov.sandwich(weights, cov.sandwich(self.reach, between) + self.noise).sum(axis=0)
        )
        typical = pooling * jnp.maximum(self.complete.sum(), 1).astype(mse.dtype)
        singular = cov.relative_eigenvalues(between, typical)[0] < epsilon(mse) ** 0.5
        status = settled(
            flag(self.invalid.any(), Status.INVALID)
            | flag(self.weight.sum() == 0, Status.NO_DATA)
            | flag(~identified, Status.UNIDENTIFIED)
            | flag(singular, Status.BOUNDARY)
            | flag(identified & ~spread.converged, Status.NOT_CONVERGED)
        )
        return Structure(mean, mse, within, between, untruncated), status

    def premiums(self, structure: Structure, status: jax.Array) -> VectorPremiums:
        """Each group's credibility estimate (F2.7)."""
        cross = cov.product(self.reach, structure.between)
        gain = solve_positive(self._total(structure.between), cross)[0].mT
        credibility = cov.product(gain, self.reach)
        shrinkage = cov.identity_like(gain) - credibility
        absent = self.weight == 0
        own = flag(absent, Status.NO_DATA) | flag(~absent & ~self.complete, Status.LEFT_OUT)
        flags = settled(status | own | flag(self.invalid, Status.INVALID))
        return VectorPremiums(
            raw=self.value,
            weight=self.weight,
            prior_mean=jnp.broadcast_to(structure.mean, self.value.shape),
            credibility=credibility,
            mean=structure.mean + matvec(gain, self.value - matvec(self.reach, structure.mean)),
            mse=cov.sandwich(shrinkage, structure.between + structure.mse) + cov.sandwich(gain, self.noise),
            status=flags,
        )

    def _total(self, between: jax.Array) -> jax.Array:
        return cov.nonsingular(restrict(cov.sandwich(self.reach, between) + self.assumed, self.known))


class VectorFit(Node):
    """Structure parameters for vectors, with the premiums that follow from them."""

    collective_mean: jax.Array
    collective_mse: jax.Array
    within: jax.Array
    between: jax.Array
    """The covariance between groups, which is positive semidefinite."""
    untruncated: jax.Array
    """The moment estimate of `between`, before its negative part is removed."""
    premiums: VectorPremiums
    status: jax.Array = integers()
    method: str = static()

    def posterior(self) -> VectorPremiums:
        """The premiums of the groups that were fitted."""
        return self.premiums

    def __repr__(self) -> str:
        names = ("collective_mean", "within", "between", "method", "status")
        return describe(type(self).__name__, {name: getattr(self, name) for name in names})


def finished(premiums: VectorPremiums) -> VectorPremiums:
    """The premiums with NaN for what a group's rows leave open, and for invalid groups."""
    lacking = premiums.status & (Status.NO_DATA | Status.LEFT_OUT)
    raw = jnp.where(lacking[:, None], jnp.nan, premiums.raw)
    return void_invalid(premiums.status, premiums.replace(raw=raw))


def require_size(count: int, what: str) -> None:
    """Refuse vectors so long that compiling would take minutes."""
    if not 0 < count <= MAX_COMPONENTS:
        raise ValueError(f"there must be 1 to {MAX_COMPONENTS} {what}, but there are {count}")


def _update(estimates: Estimates, between: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Hachemeister's pseudo-estimator, and the groups' average precision."""
    complete = estimates.complete
    count = complete.sum().astype(between.dtype)
    precision = jnp.where(complete[:, None, None], cov.inverse(cov.nonsingular(between + estimates.noise)), 0)
    total = cov.nonsingular(precision.sum(axis=0))
    residual = estimates.value - matvec(cov.inverse(total), matvec(precision, estimates.value).sum(axis=0))
    squares = matmul(matvec(precision, residual).T, residual)
    return cov.symmetric(matmul(between, squares)) * ratio(1, count - 1, 0), total / jnp.maximum(count, 1)


def _centred(estimates: Estimates) -> tuple[Estimates, jax.Array]:
    """The estimates around their plain mean, which saves digits, and their sample covariance."""
    value = lax.stop_gradient(estimates.value)
    counted = estimates.complete[:, None].astype(value.dtype)
    centre = ratio((counted * value).sum(axis=0), counted.sum(), 0)
    residual = counted * (value - centre)
    sample = ratio(matmul(residual.T, residual), counted.sum() - 1, 0)
    return estimates._replace(value=estimates.value - centre), sample


def _fixed_point(estimates: Estimates) -> tuple[jax.Array, jax.Array]:
    """The limit of the pseudo-estimator from the sample covariance, and whether it was reached.

    Towards a singular limit the plain iteration can need millions of steps. Each step here sums
    as many steps of its linearisation as stay nearby. That is Newton's method close to a stable
    limit, and unlike Newton's method it leaves an unstable one, such as zero.
    """
    estimates, start = _centred(estimates)
    frozen, size, eps = lax.stop_gradient(estimates), len(start), epsilon(start)

    def advance(state: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        between, _, steps = state
        (updated, precision), linear = jax.linearize(lambda x: _update(frozen, x), between)
        basis = cov.from_triangle(jnp.eye(len(cov.triangle(between)), dtype=between.dtype), size)
        slopes = lax.map(lambda direction: cov.triangle(linear(direction)[0]), basis).T

        def length(step: jax.Array) -> jax.Array:
            relative = matmul(precision, cov.from_triangle(step, size))
            return jnp.sqrt(abs(jnp.sum(relative * relative.T)))

        def double(_: int, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            step, power = sums
            longer = step + matvec(power, step)
            nearby = length(longer) < 0.5
            return jnp.where(nearby, longer, step), jnp.where(nearby, matmul(power, power), 0)

        plain = cov.triangle(updated - between)
        step, _ = lax.fori_loop(0, _DOUBLINGS, double, (plain, slopes))
        moved = between + cov.from_triangle(step, size)
        # Reflected, not clipped: a direction that reached zero could never grow again.
        moved = 2 * cov.positive_part(moved, cov.inverse(precision)) - moved
        done = (length(step) < eps**0.6) | ((length(step) < eps**0.3) & (length(plain) < eps**0.8))
        return jnp.where(done & (length(cov.triangle(moved)) < eps**0.6), 0, moved), done, steps + 1

    first = start, jnp.array(False), jnp.int32(0)
    limit, converged, _ = lax.while_loop(lambda s: ~s[1] & (s[2] < _MAX_STEPS), advance, first)

    entries = lax.custom_root(
        lambda x: cov.triangle(_update(estimates, cov.from_triangle(x, size))[0]) - x,
        cov.triangle(limit),
        lambda _, x: x,
        lambda linear, y: jnp.linalg.solve(jax.jacfwd(linear)(jnp.zeros(y.shape, y.dtype)), y),
    )
    return cov.from_triangle(entries, size), converged
