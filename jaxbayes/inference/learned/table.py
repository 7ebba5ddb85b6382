"""The likelihood of each row under each component of a mixture, and the sums that a fit needs of it."""

from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.layout import align
from jaxbayes.core.programs import FEW_ROWS, to_host, with_dtype
from jaxbayes.core.records import Node, is_traced, on_host
from jaxbayes.core.rows import Kernel, Rows
from jaxbayes.distributions import Mixture
from jaxbayes.distributions.layouts import MAX_COMPONENTS
from jaxbayes.distributions.mixture_block import MixtureBlock
from jaxbayes.inference.learned.marginals import log_likelihoods
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics.linear import matmul
from jaxbayes.numerics.simplex import Problem, Sums

_STORED_ON_HOST, _STORED_ON_DEVICE = 2**24, 2**22  # cells; under vmap, each fit of a batch has its own
_LEAST_LOG = -300.0  # products of smaller likelihoods are subnormal, and slow on the host

type Columns = tuple[Likelihood, tuple[jax.Array, jax.Array] | None]
"""A block's data, and its likelihoods with their log scales if they are stored."""


class LikelihoodTable(Node):
    """Rows and components. The likelihoods are computed anew for each pass, unless they are `stored`.

    The number of components follows the data, so a CPU compiles only the passes of a very large table.
    """

    rows: Rows
    """With `Columns`."""
    mixture: MixtureBlock
    """A component that has no weight here is left out."""

    @classmethod
    def of(cls, rows: Rows, mixture: Mixture) -> Self:
        """From rows whose one column is the data."""
        if mixture.size > MAX_COMPONENTS:
            raise ValueError(
                f"fit takes at most {MAX_COMPONENTS} components, but got {mixture.size}; use a smaller grid"
            )
        rows = with_components(rows, mixture.size).replace(columns=(rows.columns, None))
        return cls(rows, with_dtype(to_host(align(mixture, 1).blend()), rows.dtype))

    def stored(self) -> Self:
        """The same with the likelihoods kept, if they are few enough."""
        (data, stored), size = self.rows.columns, len(self.mixture.weights)
        limit = _STORED_ON_HOST if on_host(self) else _STORED_ON_DEVICE
        if stored is not None or len(self.rows) * size > limit:
            return self
        columns = data, self.rows.map(_tabulate, self.mixture, compiled=False)
        return self.replace(rows=self.rows.replace(columns=columns, cells=max(size // 4, 1)))

    def or_stored(self, stored: Self) -> Self:
        """The stored copy of this table, or under a trace the table itself: the copy has no derivatives."""
        return self if is_traced(self) else stored

    def sum[R](self, kernel: Kernel[R], *parameters: Any) -> R:
        """The sum over blocks of `kernel(columns, counts, mixture, *parameters)`."""
        is_small = len(self.rows) * len(self.mixture.weights) <= _STORED_ON_HOST
        compiled = False if is_small and jax.default_backend() == "cpu" else None
        return self.rows.sum(kernel, self.mixture, *parameters, compiled=compiled)

    def problem(self, penalty: jax.Array) -> Problem:
        """The problem of finding the weights, for these factors of their logs."""
        counts = self.rows.counts
        least = xp.where(counts > 0, counts, xp.maximum(counts.max(), 1)).min()
        total, least = to_host((counts.sum(), least))
        return Problem(lambda weights, chosen: self.sum(_sums, weights, chosen), total, least, penalty)

    def log_likelihood(self, weights: jax.Array) -> jax.Array:
        """Of all the rows, at these weights."""
        return self.sum(_log_likelihood, weights)

    def curvature(self, weights: jax.Array, direction: jax.Array) -> jax.Array:
        """Minus the second derivative of the log likelihood, as the weights move in this direction."""
        return self.sum(_curvature, weights, direction)


def with_components(rows: Rows, count: int) -> Rows:
    """Rows in blocks that suit this many components. Few host rows then need only the small programs."""
    if not on_host(rows):
        return rows.replace(cells=max(count // 4, 1))
    return rows.replace(cells=4 * count if len(rows) <= FEW_ROWS else min(count, 64))


def log_densities(
    columns: Columns, counts: jax.Array, mixture: MixtureBlock, weights: jax.Array
) -> jax.Array:
    """For a block of a table's rows, the log density of each under these weights."""
    table, log_scales = _likelihoods(columns, counts, mixture)
    return log_scales + xp.log(_marginals(table, counts, weights))


def responsibilities(
    columns: Columns, counts: jax.Array, mixture: MixtureBlock, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The probability of each component in each of a block's rows, and their `log_densities`."""
    table, log_scales = _likelihoods(columns, counts, mixture)
    marginals = _marginals(table, counts, weights)
    return table * weights[:, None] * (1 / marginals)[None], log_scales + xp.log(marginals)


def scaled_exp(logs: jax.Array, used: jax.Array) -> tuple[jax.Array, jax.Array]:
    """exp(logs - top) for the components that are used, and top, which is each row's greatest such log."""
    logs = xp.where(used, logs, -np.inf)
    top = xp.stop_gradient(logs.max(axis=0))
    return xp.exp(xp.maximum(logs - top[None], _LEAST_LOG)), top


def _likelihoods(columns: Columns, counts: jax.Array, mixture: MixtureBlock) -> tuple[jax.Array, jax.Array]:
    """A block's likelihoods, of shape (components, rows), and the log of what each row's were divided by."""
    data, stored = columns
    if stored is not None:
        return stored[0].T, stored[1]
    return scaled_exp(log_likelihoods(data, counts, mixture), mixture.weights > 0)


def _tabulate(columns: Columns, counts: jax.Array, mixture: MixtureBlock) -> tuple[jax.Array, jax.Array]:
    table, log_scales = _likelihoods(columns, counts, mixture)
    return table.T, log_scales


def _marginals(table: jax.Array, counts: jax.Array, weights: jax.Array) -> jax.Array:
    return xp.where(counts != 0, matmul(weights, table), 1)


def _sums(
    columns: Columns, counts: jax.Array, mixture: MixtureBlock, weights: jax.Array, chosen: Any
) -> Sums:
    table = _likelihoods(columns, counts, mixture)[0]
    marginals = _marginals(table, counts, weights)
    inverses, roots = 1 / marginals, xp.sqrt(xp.stop_gradient(counts))
    curvature = gram((table if chosen is None else table[chosen]) * (inverses * roots)[None])
    slope = matmul(table, counts * inverses) - counts.sum()
    return (counts * xp.log(marginals)).sum(), slope, curvature


def _gram_on_host(columns: np.ndarray) -> Any:
    """In pieces too small to wake OpenBLAS's threads, which on a busy machine take milliseconds a call."""
    length = 2**18 // max(len(columns), 1) ** 2
    if len(columns) <= 12 or length < 64:
        return columns @ columns.T
    return sum(
        piece @ piece.T for piece in np.split(columns, range(length, columns.shape[1], length), axis=1)
    )


gram: Callable[[jax.Array], jax.Array] = xp.either(_gram_on_host, lambda columns: matmul(columns, columns.T))


def _curvature(
    columns: Columns, counts: jax.Array, mixture: MixtureBlock, weights: jax.Array, direction: jax.Array
) -> jax.Array:
    table = _likelihoods(columns, counts, mixture)[0]
    return (counts * (matmul(direction, table) / _marginals(table, counts, weights)) ** 2).sum()


def _log_likelihood(
    columns: Columns, counts: jax.Array, mixture: MixtureBlock, weights: jax.Array
) -> jax.Array:
    return (counts * log_densities(columns, counts, mixture, weights)).sum()
