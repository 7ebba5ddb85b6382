"""Coordinates for the covariances. Their methods take points with any axes in front."""

import copy
import functools
import itertools
from typing import Any, Self

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.inference.mixed.design import Layout
from jaxbayes.inference.mixed.elimination import Effects
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.linear import diagonal, inverse_root

_LEAST_VARIANCE = 1e-8  # at zero, no slope would show that it should grow
_FIRST_CORRELATION = 0.8  # a coordinate that gives about 0.7 in either chart


class Cholesky:
    """Γ = ΛΛᵀ, where Λ's entries are the sinh of coordinates, so Γ can be singular or huge."""

    bound = 14.0
    is_signed = True
    """Whether a coordinate and its negative give the same variance."""

    def __init__(self, layout: Layout) -> None:
        """A drift counts as a factor, and has one more coordinate, the last, for its correlation."""
        factors, self.drifts = layout.random, int(layout.drift is not None)
        self.size = sum(size * (size + 1) // 2 for factor in factors for size in factor.sizes) + self.drifts
        self.sizes = [factor.sizes for factor in factors]
        self.axes: Effects = [np.eye(sum(sizes)) for sizes in self.sizes]  # type: ignore[misc]
        """For each factor, the orthogonal axes along which Λ is triangular."""
        self.slots: list[np.ndarray] = []
        """For each factor, which coordinate each entry of Λ has, or their number if it is zero."""
        self.block_sizes = [np.repeat(factor.sizes, factor.sizes) for factor in factors]
        used = 0
        for factor in factors:
            block = np.repeat(np.arange(len(factor.sizes)), factor.sizes)
            is_free = np.tril(block[:, None] == block)
            places = used + np.cumsum(is_free).reshape(is_free.shape) - 1
            self.slots.append(np.where(is_free, places, self.size))
            used += int(is_free.sum())

    @functools.cached_property
    def terms(self) -> np.ndarray:
        """For each coordinate on a diagonal, the place of its term among all factors'; else -1."""
        places, diagonals = np.full(self.size, -1), np.concatenate([x.diagonal() for x in self.slots])
        places[diagonals] = np.arange(len(diagonals))
        return places

    @property
    def is_correlation(self) -> np.ndarray:
        """Which coordinate is the drift's correlation."""
        return np.arange(self.size) >= self.size - self.drifts

    @property
    def has_covariances(self) -> bool:
        """Whether some terms are correlated."""
        return bool(np.any((self.terms < 0) & ~self.is_correlation))

    def at_variances(self, variances: jax.Array, correlation: Any = _FIRST_CORRELATION) -> jax.Array:
        """The point where the terms are independent, with this coordinate for the drift's correlation."""
        point = xp.where(self.terms >= 0, self._coordinate(xp.sqrt(variances))[..., self.terms], 0)
        return xp.where(self.is_correlation, correlation, point)

    def limits(self, sds: list[jax.Array]) -> jax.Array:
        """For each coordinate, its value where its factor has this sd, in Λ's units."""
        owners = np.zeros(self.size + 1, int)
        for k, slots in enumerate(self.slots):
            owners[slots] = k
        found = xp.minimum(self._coordinate(xp.stack(sds))[owners[:-1]], self.bound)
        return xp.where(self.terms >= 0, found, self.bound)

    def covariances(self, point: jax.Array) -> Effects:
        """Each factor's Γ, and then the drift's correlation."""
        pairs = zip(self.axes, self._matrices(point), strict=True)
        roots = [cov.product(axes.astype(point.dtype), self._root(x)) for axes, x in pairs]
        correlation = [self._correlation(point[..., -1:, None])] if self.drifts else []
        return [cov.product(root, root.mT) for root in roots] + correlation

    def along(self, axes: Effects) -> Self:
        """The same kind of chart, with other axes."""
        chart = copy.copy(self)
        chart.axes = axes
        return chart

    def principal(self, point: jax.Array) -> tuple[Effects, jax.Array]:
        """The principal axes of the covariances at a point, largest first, and that point along them.

        Along such axes valleys are straight, and a vanishing variance comes last, where it moves no other.
        """
        axes, variances = [], []
        for covariance, sizes in zip(self.covariances(point), self.sizes, strict=False):
            columns = []
            for start, end in itertools.pairwise(np.cumsum([0, *sizes])):
                values, vectors = cov.eigh(covariance[start:end, start:end])
                columns.append(xp.pad(vectors[:, ::-1], ((start, sum(sizes) - end), (0, 0))))
                variances.append(xp.maximum(values[::-1], _LEAST_VARIANCE))
            axes.append(xp.concatenate(columns, axis=1))
        return axes, self.at_variances(xp.concatenate(variances), point[-1])

    def log_prior(self, point: jax.Array) -> jax.Array:
        """Zero, as maximum likelihood has no prior."""
        return 0 * point[..., 0]

    def _matrices(self, point: jax.Array) -> Effects:
        padded = xp.concatenate([point, 0 * point[..., :1]], axis=-1)
        return [padded[..., slots] for slots in self.slots]

    def _root(self, matrix: jax.Array) -> jax.Array:
        return xp.sinh(matrix)

    def _coordinate(self, sd: jax.Array) -> jax.Array:
        return xp.arcsinh(sd)

    def _correlation(self, coordinate: jax.Array) -> jax.Array:
        return xp.cos(coordinate)


class LogScales(Cholesky):
    """Logs of the sds, and Fisher's z of partial correlations, in which a posterior is nearly normal."""

    is_signed = False

    def __init__(self, layout: Layout) -> None:
        """A block of q terms has the prior |I + Γ|^-a.

        Jeffreys' a = (q + 1) / 2 gives a balanced design the classical t intervals. Under q + 3 levels, a
        rises so that the effects keep a variance. A drift's correlation is uniform, and its Γ adds to
        the I of the other terms, for which it is noise.
        """
        super().__init__(layout)
        pairs = zip(layout.random, self.block_sizes, strict=True)
        self.powers = [(q + 1 + np.maximum(q + 3 - factor.shape[0], 0)) / 2 for factor, q in pairs]

    def log_prior(self, point: jax.Array) -> jax.Array:
        """The log prior, with the Jacobian |Γ|^((q + 1) / 2) times the cosh of each z."""
        exponents = np.where(self.is_correlation, -2, self.terms < 0).astype(point.dtype)
        total = (exponents * xp.log(xp.cosh(point))).sum(axis=-1)
        roots = list(map(self._root, self._matrices(point)))
        for root, sizes, powers in zip(roots, self.block_sizes, self.powers, strict=True):
            noise = 1 + (roots[-1] ** 2 if self.drifts and root is not roots[-1] else 0)
            covariance = noise * cov.identity_like(root) + cov.product(root, root.mT)
            shrinkages = diagonal(inverse_root(covariance)) ** 2
            logs = (sizes + 1) * xp.log(diagonal(root)) + powers * xp.log(shrinkages)
            total = total + logs.sum(axis=-1).astype(point.dtype)
        return total

    def _root(self, matrix: jax.Array) -> jax.Array:
        identity = cov.identity_like(matrix)
        directions = xp.sinh(matrix) * (1 - identity) + identity
        return directions * (xp.exp(diagonal(matrix)) * xp.rsqrt((directions**2).sum(axis=-1)))[..., None]

    def _coordinate(self, sd: jax.Array) -> jax.Array:
        return xp.log(sd)

    def _correlation(self, coordinate: jax.Array) -> jax.Array:
        return xp.tanh(coordinate)
