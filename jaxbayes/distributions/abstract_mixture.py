"""What all weighted sums of distributions share. They work in blocks, so rows × components is never held."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.blocks import checkpoint, map_rows
from jaxbayes.core.kernels import kernel
from jaxbayes.core.layout import per_event
from jaxbayes.core.programs import FEW_ROWS
from jaxbayes.core.records import Node, events, on_host
from jaxbayes.core.summaries import all_use_xp
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.mixture_block import MixtureBlock
from jaxbayes.distributions.mixture_quantile import mixture_quantile
from jaxbayes.numerics.tails import Sides

_MANY_CELLS = 2**23  # rows × components, which repay a program of their own


class Capacity(NamedTuple):
    """A number of components that holds all the weight, and how many of them to take as a `PointMass`."""

    components: int
    points: int


class AbstractMixture(Distribution):
    """A distribution that is a weighted sum of others. A subclass says which, for a block of rows."""

    calls_kernels: ClassVar[bool] = True

    @property
    def size(self) -> int:
        """The number of components."""
        raise NotImplementedError

    @property
    def has_atoms(self) -> bool:
        """Whether a component may be a point mass."""
        return True

    @property
    def source(self) -> Any:
        """The mixture that this one is, or is a posterior of."""
        return self

    def with_source(self, source: AbstractMixture) -> AbstractMixture:
        """The same data, if any, under another mixture."""
        return source

    def capacity_for(self, rows: int) -> Capacity | None:
        """A cheaper way to hold the components, if one is known."""
        return None

    @property
    def compiles_whole(self) -> bool:
        """Whether many host rows repay a program for this number of components."""
        return True

    def blend(self) -> MixtureBlock:
        """The weights and components of flat rows. An array that all rows share has one row."""
        raise NotImplementedError

    def marginal_blend(self) -> MixtureBlock:
        """`blend`, for the cdf and the quantiles, which take a vector's entries one at a time."""
        return self.marginals_of(self.blend(), None)

    def marginals_of(self, blend: MixtureBlock, data: Any) -> MixtureBlock:
        """The marginals of this mixture's blend or, given data, of its posterior's. They may be finer."""
        return blend

    def data_at_components(self, data: Any) -> Any:
        """Flat rows as each component sees them."""
        return data

    def by_block[R](
        self, function: Callable[..., R], *arguments: jax.Array, event_ndim: int | None = None
    ) -> R:
        """`function(rows, *arguments)` for all rows. The arguments broadcast against them, as values do.

        The function is a key of compiled code, so on host data it must not be made anew for each call.
        """
        if event_ndim is None:
            event_ndim = len(self.event_shape)
            arguments = tuple(x * np.ones(self.event_shape, x.dtype) for x in arguments)
        query = (_VectorQuery if event_ndim else _Query)(self._inputs(), arguments)
        return (_compiled_blocks if on_host(query) and _suits_kernel(query) else _in_blocks)(
            query, function=function
        )

    def _inputs(self) -> AbstractMixture:
        """The same, without what `blend` does not need."""
        return self

    def _excess_variance(self) -> jax.Array | float:
        """Infinite for a row whose tail is too heavy for a variance, although no component shows it."""
        return 0.0

    def _mean(self) -> jax.Array:
        return self.by_block(AbstractMixture._block_moments)[0]

    def _variance(self) -> jax.Array:
        return self.by_block(AbstractMixture._block_moments)[1]

    def _log_prob(self, value: jax.Array) -> jax.Array:
        return self.by_block(_on_blend(MixtureBlock.log_prob), value)

    def _cdf(self, value: jax.Array) -> jax.Array:
        return self.by_block(_on_marginals(MixtureBlock.cdf), value)

    def _sides(self, value: jax.Array) -> Sides:
        return self.by_block(_on_marginals(MixtureBlock.sides), value)

    def _quantile(self, probability: jax.Array) -> jax.Array:
        return self.by_block(AbstractMixture._block_quantile, probability)

    def _ends(self) -> tuple[jax.Array, jax.Array]:
        return self.by_block(_on_blend(MixtureBlock.ends))

    def _block_moments(self) -> tuple[jax.Array, jax.Array]:
        mean, variance = self.blend().moments()
        return mean, variance + per_event(
            xp.asarray(self._excess_variance(), mean.dtype), len(self.event_shape)
        )

    def _block_quantile(self, probability: jax.Array) -> jax.Array:
        return mixture_quantile(self.marginal_blend(), probability, atoms=self.has_atoms)

    def _sample(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return self.source._sample_rows(self, key, shape)

    def _sample_rows(self, rows: AbstractMixture, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Draws from rows whose source this is. Each row picks its own component."""
        choice, value = jax.random.split(key)
        batch = rows.batch_shape
        uniforms = rows._uniform(choice, (*batch, math.prod(shape) // math.prod(batch + rows.event_shape)))

        def draw(block: AbstractMixture, uniforms: jax.Array) -> jax.Array:
            # A block does not know its place, so its own uniforms make its key.
            bits = jax.lax.bitcast_convert_type(uniforms, np.uint32).sum(dtype=np.uint32)
            return block.blend().sample(jax.random.fold_in(value, bits), uniforms.T).swapaxes(0, 1)

        return xp.moveaxis(rows.by_block(draw, uniforms, event_ndim=1), len(batch), 0).reshape(shape)


class _Query(Node):
    rows: AbstractMixture
    arguments: tuple[jax.Array, ...]


class _VectorQuery(_Query):
    arguments: tuple[jax.Array, ...] = events(1)


@functools.cache
def _on_blend(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda rows, *arguments: method(rows.blend(), *arguments)


@functools.cache
def _on_marginals(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda rows, *arguments: method(rows.marginal_blend(), *arguments)


def _suits_kernel(query: _Query) -> bool:
    """Whether host rows go through one program, and not through a Python loop that calls the components."""
    if (count := math.prod(query.batch_shape)) > FEW_ROWS:
        is_repaid = query.rows.source.compiles_whole or count * query.rows.size > _MANY_CELLS
        return is_repaid or jax.default_backend() != "cpu"
    # A vector's components are compared with the first, so they cannot be flattened into a kernel's rows.
    return bool(query.rows.event_shape) and not all_use_xp(query)


def _in_blocks[R](query: _Query, function: Callable[..., R]) -> R:
    rows, is_vector = query.rows, isinstance(query, _VectorQuery) and query.arguments
    cells = rows.size * math.prod(query.arguments[0].shape[-1:] if is_vector else rows.event_shape)
    evaluate: Callable[[_Query], R] = checkpoint(lambda block: function(block.rows, *block.arguments))
    return map_rows(evaluate, query, cells, keep_shared=True)


_compiled_blocks = kernel(_in_blocks, ("function",))
