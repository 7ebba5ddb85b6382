"""Enriched conjugate priors (F4.7, F4.8), whose time constant is a full matrix."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core.precision import ArrayLike, as_array, compiled
from jaxbayes.core.records import describe, events
from jaxbayes.core.rules import Rule, enforce, finite
from jaxbayes.core.summaries import row_property
from jaxbayes.distributions.base import Distribution, positive_arguments
from jaxbayes.distributions.centred import Centred, to_mean
from jaxbayes.distributions.conjugate import Conjugate
from jaxbayes.distributions.multivariate_normal import MultivariateNormal, require_square
from jaxbayes.distributions.normal import Normal
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.elementary import ratio, safe_sqrt
from jaxbayes.numerics.linear import determinant_sign, matvec


class Enriched(Distribution):
    """The distribution of `matrix @ m`, where the components of m are independent scalars.

    With conjugate components, it is the conjugate prior of `likelihoods.Combined` data that have
    the same matrix.

    Args:
        matrix: an invertible one.
        components: a scalar distribution for each of its columns.

    Example:
        >>> dist.Enriched.from_totals([[1, 1], [0, 1]], total=[5, 3], weight=[1, 3]).mean
        array([3., 1.])
    """

    matrix: jax.Array = events(2)
    components: tuple[Distribution, ...]

    documented = "components covariance from_normal from_totals matrix time_constant"

    def __init__(self, matrix: ArrayLike, components: Sequence[Distribution]) -> None:
        if not all(isinstance(part, Distribution) and not part.event_shape for part in components):
            raise TypeError("each component must be a scalar distribution")
        require_mixing(matrix, len(components))
        vars(self)["components"] = tuple(components)
        self._store(matrix=matrix)

    @classmethod
    def from_totals(cls, matrix: ArrayLike, total: ArrayLike, weight: ArrayLike) -> Self:
        """F4.7's own parameters: x₀, and each component's n₀. The data decide the families."""
        size = sum(np.shape(as_array(total))[-1:])
        require_mixing(matrix, size)
        enforce(*mixing_rules(as_array(matrix)))
        means, dispersions = _unmixed_means(matrix, total, *positive_arguments(weight=weight))
        return cls(matrix, [Conjugate(means[..., i], dispersions[..., i]) for i in range(size)])

    @classmethod
    def from_normal(cls, prior: MultivariateNormal, noise: ArrayLike) -> Self:
        """A normal prior, with the matrix that also makes noise of this covariance unit and independent."""
        require_square(prior.loc, noise)
        matrix, loc, scale = _diagonalised(prior, noise)
        return cls(matrix, [Normal(loc[..., i], scale[..., i]) for i in range(loc.shape[-1])])

    @property
    def event_shape(self) -> tuple[int, ...]:
        return (len(self.components),)

    @property
    def invalid(self) -> jax.Array:
        return super().invalid | self._stack([part.invalid for part in self.components]).any(axis=-1)

    def rules(self) -> list[Rule]:
        return mixing_rules(self.matrix)

    @row_property
    def covariance(self) -> jax.Array:
        """The covariance matrix."""
        return cov.sandwich(self.matrix, cov.diagonal_matrix(self._variances()))

    @row_property
    def time_constant(self) -> jax.Array:
        """N = A diag(n₀) A⁻¹ (F4.8), for conjugate components."""

        def dispersion(part: Distribution) -> jax.Array:
            if isinstance(part, Conjugate):
                return part.dispersion
            if not isinstance(part, Centred | Normal):
                raise ValueError(f"time_constant needs conjugate components, but got {type(part).__name__}")
            return to_mean(part.hyper, part.extra_weight).dispersion

        return similar(self.matrix, ratio(1, self._stack(list(map(dispersion, self.components))), jnp.inf))

    def __repr__(self) -> str:
        return describe("Enriched", {"matrix": self.matrix, "components": self.components})

    def _stack(self, values: Sequence[jax.Array]) -> jax.Array:
        return jnp.stack(jnp.broadcast_arrays(*values), axis=-1)

    def _variances(self) -> jax.Array:
        return self._stack([part.variance for part in self.components])

    def _mean(self) -> jax.Array:
        return _mixed(self.matrix, self._stack([part.mean for part in self.components]))

    def _variance(self) -> jax.Array:
        return _mixed(self.matrix**2, self._variances())

    def _log_prob(self, value: jax.Array) -> jax.Array:
        unmixed = matvec(jnp.linalg.inv(self.matrix), value)
        densities = self._stack([part.log_prob(unmixed[..., i]) for i, part in enumerate(self.components)])
        return densities.sum(axis=-1) - jnp.linalg.slogdet(self.matrix)[1]

    def _sample(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        keys = jax.random.split(key, len(self.components))
        draws = [part._sample(keys[i], shape[:-1]) for i, part in enumerate(self.components)]
        return matvec(self.matrix, self._stack(draws))

    def _cdf(self, value: jax.Array) -> jax.Array:
        raise self._lacks("cdf; sample it, or ask its components")

    def _quantile(self, probability: jax.Array) -> jax.Array:
        raise self._lacks("quantile; sample it, or ask its components")


def similar(matrix: jax.Array, eigenvalues: jax.Array) -> jax.Array:
    """A diag(eigenvalues) A⁻¹."""
    return cov.product(matrix * eigenvalues[..., None, :], jnp.linalg.inv(matrix))


def one_each[T](choice: T | Sequence[T], size: int) -> tuple[T, ...]:
    """One choice for each of `size` components, from one for all or a list."""
    choices = tuple(choice) if isinstance(choice, Sequence) else (choice,) * size
    if len(choices) != size:
        raise ValueError(f"there are {size} components, but {len(choices)} families")
    return choices


def require_mixing(matrix: ArrayLike, size: int) -> None:
    """Raise unless the matrix has a row and a column for each component."""
    if not size or np.shape(as_array(matrix))[-2:] != (size, size):
        raise ValueError(f"{size} components do not match a matrix of shape {np.shape(as_array(matrix))}")


def mixing_rules(matrix: Any) -> list[Rule]:
    """A mixing matrix is finite and invertible."""
    sign = determinant_sign(matrix)
    return [finite("matrix", matrix), Rule("matrix", "have a determinant other than 0", sign, sign == 0)]


def _mixed(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """matrix @ vector, where an infinite moment reaches only the components that it is mixed into."""
    return jnp.sum(
        matrix * jnp.where((matrix == 0) & jnp.isinf(vector)[..., None, :], 0, vector[..., None, :]), axis=-1
    )


@compiled
def _unmixed_means(matrix: Any, total: Any, weight: Any) -> tuple[jax.Array, jax.Array]:
    means = matvec(jnp.linalg.inv(matrix), total) / weight
    return means, jnp.broadcast_to(1 / weight, means.shape)


@compiled
def _diagonalised(prior: MultivariateNormal, noise: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    root = jnp.linalg.cholesky(noise)
    variances, rotation = jnp.linalg.eigh(cov.sandwich(jnp.linalg.inv(root), prior.covariance))
    matrix = cov.product(root, rotation)
    return matrix, matvec(jnp.linalg.inv(matrix), prior.loc), safe_sqrt(jnp.maximum(variances, 0))
