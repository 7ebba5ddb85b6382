"""The Gaussian update: θ ~ N(m, P) given y = H θ + e, where e ~ N(0, R).

It is also the best affine estimate from those moments (F2.7). Every quantity is a product with the
inverse of T = H P Hᵀ + R. Inside, a matrix has its rows and columns first and the batch last, so that
both NumPy and XLA work through the batch in long loops.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxbayes.core import xp
from jaxbayes.core.precision import epsilon
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics import unrolled
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.linear import UNROLLED_SIZE, diagonal, matvec, restrict, solve_positive
from jaxbayes.numerics.special import LOG_2PI

_stored: Callable[[Any], Any] = xp.either(np.ascontiguousarray, lax.optimization_barrier)


class condition:  # noqa: N801 - reads like a function
    """The distribution of θ given y. Leading axes are a batch, and each result is computed on first use.

    Args:
        loc: m.
        covariance: P.
        value: y.
        noise: R.
        seen: which components of y were observed. The others' values and noise are ignored.
        design: H, if it is not the identity.
        definite: whether T is known to be invertible. Otherwise, a component of y that the earlier
            ones determine is left out, which takes more work.
    """

    def __init__(
        self,
        loc: jax.Array,
        covariance: jax.Array,
        value: jax.Array,
        noise: jax.Array,
        seen: Any = None,
        *,
        design: jax.Array | None = None,
        definite: bool = False,
    ) -> None:
        self.loc, self.prior, self.value, self.noise, self.design = loc, covariance, value, noise, design
        self.seen: Any = np.ones(value.shape[-1], bool) if seen is None else seen
        self.definite, self.size = definite, value.shape[-1]
        self.image = covariance if design is None else cov.sandwich(design, covariance)
        vectors, matrices = (loc, value, self.seen), (self.image, noise)
        self.batch = np.broadcast_shapes(*(x.shape[:-1] for x in vectors), *(x.shape[:-2] for x in matrices))

    @functools.cached_property
    def mean(self) -> jax.Array:
        """m + K (y - H m)."""
        shift = self._last(_dot(self._cross, self._solve(self._residual)), 1)
        if self.design is not None:
            return self.loc + shift
        return xp.where(self._last(self._precise, 1), self.value, self.loc) + shift

    @functools.cached_property
    def gain(self) -> jax.Array:
        """K = P Hᵀ T⁻¹, with a column of zeros for each component that was not seen."""
        gain = self._last(xp.stack(self._solved_cross, axis=1), 2)
        if self.design is not None:
            return gain
        return gain + cov.diagonal_matrix(self._last(self._precise, 1).astype(gain.dtype))

    @functools.cached_property
    def covariance(self) -> jax.Array:
        """P - K H P."""
        if self.design is not None:
            return self.error(self.prior, self.noise)
        precise = self._precise
        before = xp.where(precise, self._noise, self._image)
        explained = _dot([row[:, None] for row in self._cross], self._solved_cross)
        after = cov.symmetric(self._last(xp.where(precise[:, None] == precise, before, 0) - explained, 2))
        return xp.where(np.eye(self.size, dtype=bool), xp.maximum(after, 0), after)

    @functools.cached_property
    def moments(self) -> tuple[jax.Array, jax.Array]:
        """`mean` and the diagonal of `covariance`, which cost less together. There must be no design."""
        if self.size > UNROLLED_SIZE:
            return self.mean, diagonal(self.covariance)
        precise, noise, image, each = self._precise, self._noise, self._image, range(self.size)
        cross = [[self._cross_at(i, j) for i in each] for j in each]
        (residual, *cross), inverses = self._whiten([self._residual, *cross])
        gains = [[x * inverse for x, inverse in zip(column, inverses, strict=True)] for column in cross]
        variances = [xp.where(precise[j], noise[j, j], image[j, j]) - _dot(gains[j], cross[j]) for j in each]
        value, loc = self._first(self.value, 1), self._first(self.loc, 1)
        means = [xp.where(precise[j], value[j], loc[j]) + _dot(gains[j], residual) for j in each]
        return _vector(means), xp.maximum(_vector(variances), 0)

    @property
    def residual(self) -> jax.Array:
        """y - H m, with zeros for the components that were not seen."""
        return xp.where(self.seen, self.value - self._expected, 0)

    def error(self, covariance: jax.Array, noise: jax.Array) -> jax.Array:
        """The error matrix of `mean` if P and R are really these, by Joseph's sum of two covariances."""
        credibility = self.gain if self.design is None else cov.product(self.gain, self.design)
        kept = cov.sandwich(cov.identity_like(credibility) - credibility, covariance)
        return kept + cov.sandwich(self.gain, restrict(noise, self.seen))

    @functools.cached_property
    def log_density(self) -> jax.Array:
        """Of the components of y that were seen."""
        if self.size > UNROLLED_SIZE:
            solved, log_determinant = self._solve_large(self._residual)
            squares = _dot(self._residual, solved)
        else:
            (residual,), inverses = self._whiten([self._residual])
            squares = _dot([x**2 for x in residual], inverses)
            # In single precision a product of pivots would overflow.
            factors = [functools.reduce(operator.mul, inverses)] if squares.dtype == np.float64 else inverses
            log_determinant = -functools.reduce(operator.add, map(xp.log, factors))
        count = self.seen.sum(axis=-1).astype(log_determinant.dtype)
        # XLA stores a division by an array. One by the constant 2 would be computed again for each use.
        return -(squares + log_determinant + count * LOG_2PI) / xp.where(squares < np.inf, 2, count)

    @functools.cached_property
    def precision(self) -> jax.Array:
        """T⁻¹, with zeros for the components that were not seen."""
        identity = self._first(cov.diagonal_matrix(self.seen.astype(self.noise.dtype)), 2)
        return self._last(xp.stack(xp.broadcast_arrays(*self._solve(list(identity)))), 2)

    @functools.cached_property
    def _precise(self) -> jax.Array:
        """Where the noise varies less than θ. There it is the noise that is estimated, and taken off y.

        So each variance is subtracted from the smaller of the two, and a vague prior costs no digits.
        """
        noise, prior = (self._first(diagonal(x), 1) for x in (self.noise, self.image))
        return self._seen & (noise <= prior)

    @functools.cached_property
    def _cross(self) -> list[jax.Array]:
        """For each component of y, its covariance with what is estimated."""
        if self.design is None:
            return [self._cross_at(i, slice(None)) for i in range(self.size)]
        rows = self._first(cov.product(self.design, self.prior), 2)
        return [xp.where(seen, row, 0) for seen, row in zip(self._seen, rows, strict=True)]

    def _cross_at(self, i: int, j: int | slice) -> jax.Array:
        return xp.where(self._seen[i], xp.where(self._precise[j], -self._noise[i, j], self._image[i, j]), 0)

    @functools.cached_property
    def _solved_cross(self) -> list[jax.Array]:
        return list(xp.broadcast_arrays(*self._solve(self._cross)))

    @functools.cached_property
    def _residual(self) -> list[jax.Array]:
        terms = zip(self._seen, self._first(self.value, 1), self._first(self._expected, 1), strict=True)
        return [xp.where(seen, value - mean, 0) for seen, value, mean in terms]

    @property
    def _expected(self) -> jax.Array:
        return self.loc if self.design is None else matvec(self.design, self.loc)

    _seen = functools.cached_property(lambda self: self._first(self.seen, 1))
    _noise = functools.cached_property(lambda self: self._first(self.noise, 2))
    _image = functools.cached_property(lambda self: self._first(self.image, 2))

    def _solve(self, right: Sequence[jax.Array]) -> list[jax.Array]:
        """T⁻¹ right. Each row of `right` has the batch last, and may have an axis before it."""
        if self.size > UNROLLED_SIZE:
            return self._solve_large(right)[0]
        return unrolled.solve(self._total, right, self._invert)[0]

    def _whiten(self, columns: unrolled.Entries) -> tuple[unrolled.Entries, list[jax.Array]]:
        """L⁻¹ times each column, and the diagonal of D⁻¹, where T = L D Lᵀ. This is half of a solution."""
        rows = [[*row, *(column[i] for column in columns)] for i, row in enumerate(self._total)]
        inverses = unrolled.eliminate(rows, self._invert)
        return [[row[self.size + j] for row in rows] for j in range(len(columns))], inverses

    @functools.cached_property
    def _total(self) -> unrolled.Entries:
        """T, with the identity's entries for the components that were not seen."""
        seen, noise, image, each = self._seen, self._noise, self._image, range(self.size)
        return [
            [xp.where(seen[i] & seen[j], noise[i, j] + image[i, j], float(i == j)) for j in each]
            for i in each
        ]

    def _invert(self, k: int, pivot: jax.Array) -> jax.Array:
        if self.definite:
            return 1 / pivot
        scale, eps = self._total[k][k], epsilon(pivot)
        usable = self._noisy[..., k] | (pivot > eps**0.8 * scale)
        return ratio(1, xp.where(usable, xp.maximum(pivot, self.size * eps * scale), 0), 0)

    def _solve_large(self, right: Sequence[jax.Array]) -> tuple[list[jax.Array], jax.Array]:
        total = restrict(self.image + self.noise, self.seen)
        if not self.definite:
            rounding = cov.diagonal_matrix(self.size * epsilon(total) * diagonal(total))
            total = cov.nonsingular(total, self._noisy) + rounding
        rows = xp.stack(xp.broadcast_arrays(*right))
        is_vector = rows.ndim == len(self.batch) + 1
        solved, log_determinant = solve_positive(total, self._last(rows[:, None] if is_vector else rows, 2))
        solved = xp.moveaxis(solved, (-2, -1), (0, 1))
        return list(solved[:, 0] if is_vector else solved), log_determinant

    @functools.cached_property
    def _noisy(self) -> jax.Array:
        """Which components have noise of their own. They inform, even if rounding hides that in T."""
        return cov.independent(restrict(self.noise, self.seen)) & (self.design is None)

    def _first(self, array: jax.Array, ndim: int) -> jax.Array:
        """The array with its last axes first, and then every axis of the batch."""
        array = array[(None,) * (len(self.batch) + ndim - array.ndim)]
        moved = xp.moveaxis(array, tuple(range(-ndim, 0)), tuple(range(ndim)))
        # XLA would otherwise read a shared array in its old order, again for each row that shares it.
        return _stored(moved) if isinstance(moved, np.ndarray) or moved.shape[ndim:] != self.batch else moved

    def _last(self, array: jax.Array, ndim: int) -> jax.Array:
        return xp.moveaxis(array, tuple(range(ndim)), tuple(range(-ndim, 0)))


def _vector(entries: list[jax.Array]) -> jax.Array:
    return xp.stack(xp.broadcast_arrays(*entries), axis=-1)


def _dot(left: Sequence[jax.Array], right: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, (a * b for a, b in zip(left, right, strict=True)))
