"""Hachemeister's pseudo-estimator of the covariance B between n groups.

It is the fixed point of B ← B Σ Pᵢ rᵢ rᵢᵀ / (n - 1), for the groups' precisions Pᵢ and residuals rᵢ.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.core import loops, xp
from jaxbayes.core.precision import epsilon
from jaxbayes.core.records import on_host
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.linear import matmul, matvec

_MAX_STEPS = 200
_DOUBLINGS = 30


class _Iteration(NamedTuple):
    """The terms of one step, at a covariance B."""

    between: jax.Array
    precisions: jax.Array
    """Pᵢ: of each group's own estimate, or zero if that is not complete."""
    residuals: jax.Array
    """rᵢ: from the mean that the precisions weight."""
    total: jax.Array
    """Σ Pᵢ."""
    groups: jax.Array

    @classmethod
    def at(cls, between: jax.Array, value: jax.Array, noise: jax.Array, complete: jax.Array) -> _Iteration:
        precisions = cov.inverse(cov.nonsingular(between + noise))
        precisions = xp.where(complete[:, None, None], precisions, 0)
        total = cov.nonsingular(precisions.sum(axis=0))
        mean = matvec(cov.inverse(total), matvec(precisions, value).sum(axis=0))
        return cls(between, precisions, value - mean, total, complete.sum().astype(between.dtype))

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


def fixed_point(value: jax.Array, noise: jax.Array, complete: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The limit of the iteration from the sample covariance, and whether it was reached.

    Each group has an estimate `value` with the error covariance `noise`. Only `complete` groups take part.
    """
    # Centring on the plain mean saves digits.
    counted = complete[:, None].astype(value.dtype)
    value = value - xp.stop_gradient(ratio((counted * value).sum(axis=0), counted.sum(), 0))
    frozen = xp.stop_gradient((value, noise, complete))
    start = ratio(matmul((counted * frozen[0]).T, frozen[0]), counted.sum() - 1, 0)
    limit, converged, _ = loops.while_loop(
        lambda state: ~state[1] & (state[2] < _MAX_STEPS),
        lambda state: (*_advance(_Iteration.at(state[0], *frozen)), state[2] + 1),
        (start, xp.zeros_like(start, bool, shape=()), np.int32(0)),
    )
    if on_host(limit):
        return limit, converged
    entries = lax.custom_root(
        lambda x: _Iteration.at(cov.from_triangle(x, len(start)), value, noise, complete).change(),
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
