"""Coordinates for the covariances. Their methods take points with any axes in front."""

import copy
import functools
import itertools
from collections.abc import Sequence
from typing import Self

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.inference.mixed.design import Factor
from jaxbayes.inference.mixed.elimination import Effects
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.linear import diagonal, inverse_root

_LEAST_VARIANCE = 1e-8  # at zero, no slope would show that it should grow


class Cholesky:
    """Λ's entries are the sinh of coordinates, so a singular Γ is an ordinary point, and a huge one near."""

    bound = 14.0

    def __init__(self, factors: Sequence[Factor]) -> None:
        self.size = sum(size * (size + 1) // 2 for factor in factors for size in factor.sizes)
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
            self.slots.append(
                np.where(is_free, used + np.cumsum(is_free).reshape(is_free.shape) - 1, self.size)
            )
            used += int(is_free.sum())

    @functools.cached_property
    def terms(self) -> np.ndarray:
        """For each coordinate on a diagonal, the place of its term among all factors'; else -1."""
        places, diagonals = np.full(self.size, -1), np.concatenate([x.diagonal() for x in self.slots])
        places[diagonals] = np.arange(len(diagonals))
        return places

    def at_variances(self, variances: jax.Array) -> jax.Array:
        """The point where the terms are independent."""
        return xp.where(self.terms >= 0, self._coordinate(xp.sqrt(variances))[..., self.terms], 0)

    def covariances(self, point: jax.Array) -> Effects:
        """Each factor's Γ."""
        pairs = zip(self.axes, self._matrices(point), strict=True)
        roots = [cov.product(axes.astype(point.dtype), self._root(x)) for axes, x in pairs]
        return [cov.product(root, root.mT) for root in roots]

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
        for covariance, sizes in zip(self.covariances(point), self.sizes, strict=True):
            columns = []
            for start, end in itertools.pairwise(np.cumsum([0, *sizes])):
                values, vectors = cov.eigh(covariance[start:end, start:end])
                columns.append(xp.pad(vectors[:, ::-1], ((start, sum(sizes) - end), (0, 0))))
                variances.append(xp.maximum(values[::-1], _LEAST_VARIANCE))
            axes.append(xp.concatenate(columns, axis=1))
        return axes, self.at_variances(xp.concatenate(variances))

    def log_prior(self, point: jax.Array) -> jax.Array:
        """There is none."""
        return 0 * point[..., 0]

    def _matrices(self, point: jax.Array) -> Effects:
        padded = xp.concatenate([point, 0 * point[..., :1]], axis=-1)
        return [padded[..., slots] for slots in self.slots]

    def _root(self, matrix: jax.Array) -> jax.Array:
        return xp.sinh(matrix)

    def _coordinate(self, sd: jax.Array) -> jax.Array:
        return xp.arcsinh(sd)


class LogScales(Cholesky):
    """Logs of the sds, and Fisher's z of partial correlations, in which a posterior is nearly normal."""

    def __init__(self, factors: Sequence[Factor]) -> None:
        """A block of q terms has the prior |I + Γ|^-a.

        Jeffreys' a = (q + 1) / 2 gives a balanced design the classical t intervals. Under q + 3 levels, a
        rises so that the effects keep a variance.
        """
        super().__init__(factors)
        pairs = zip(factors, self.block_sizes, strict=True)
        self.powers = [
            (sizes + 1 + np.maximum(sizes + 3 - factor.shape[0], 0)) / 2 for factor, sizes in pairs
        ]

    def log_prior(self, point: jax.Array) -> jax.Array:
        """With the Jacobian, which is |Γ|^((q + 1) / 2) times the cosh of each z."""
        total = xp.where(self.terms < 0, xp.log(xp.cosh(point)), 0).sum(axis=-1)
        for matrix, sizes, powers in zip(self._matrices(point), self.block_sizes, self.powers, strict=True):
            root = self._root(matrix)
            shrinkages = diagonal(inverse_root(cov.identity_like(root) + cov.product(root, root.mT))) ** 2
            logs = (sizes + 1) * xp.log(diagonal(root)) + powers * xp.log(shrinkages)
            total = total + logs.sum(axis=-1).astype(point.dtype)
        return total

    def _root(self, matrix: jax.Array) -> jax.Array:
        identity = cov.identity_like(matrix)
        directions = xp.sinh(matrix) * (1 - identity) + identity
        return directions * (xp.exp(diagonal(matrix)) * xp.rsqrt((directions**2).sum(axis=-1)))[..., None]

    def _coordinate(self, sd: jax.Array) -> jax.Array:
        return xp.log(sd)
