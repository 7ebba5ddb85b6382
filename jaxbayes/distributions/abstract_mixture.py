"""What all weighted sums of distributions share. They work in blocks, so rows × components is never held."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxbayes.core.blocks import map_rows
from jaxbayes.core.layout import per_event
from jaxbayes.core.records import Node, events
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.mixture_block import MixtureBlock
from jaxbayes.numerics.tails import Sides

R = TypeVar("R")


class Capacity(NamedTuple):
    """A number of components that holds all the weight, and how many of them to take as a `PointMass`."""

    components: int
    points: int


class AbstractMixture(Distribution):
    """A distribution that is a weighted sum of others. A subclass says which, for a block of rows."""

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

    def with_source(self, source: "AbstractMixture") -> "AbstractMixture":
        """The same data, if any, under another mixture."""
        return source

    def capacity_for(self, rows: int) -> Capacity | None:
        """A cheaper way to hold the components, if one is known."""
        return None

    def blend(self) -> MixtureBlock:
        """The weights and components of flat rows. An array that all rows share has one row."""
        raise NotImplementedError

    def by_block(self, function: Callable[..., R], *arguments: jax.Array, event_ndim: int | None = None) -> R:
        """`function(rows, *arguments)` for all rows. The arguments broadcast against them, as values do."""
        if event_ndim is None:
            event_ndim = len(self.event_shape)
            arguments = tuple(x * jnp.ones(self.event_shape, x.dtype) for x in arguments)
        query = (_VectorQuery if event_ndim else _Query)(self._inputs(), arguments)
        evaluate = jax.checkpoint(lambda block: function(block.rows, *block.arguments))
        cells = math.prod(arguments[0].shape[-1:] if arguments and event_ndim else self.event_shape)
        return map_rows(evaluate, query, self.size * cells, keep_shared=True)

    def _inputs(self) -> "AbstractMixture":
        """The same, without what `blend` does not need."""
        return self

    def _excess_variance(self) -> jax.Array | float:
        """Infinite for a row whose tail is too heavy for a variance, although no component shows it."""
        return 0.0

    def _mean(self) -> jax.Array:
        return self.by_block(lambda rows: rows.blend().moments()[0])

    def _variance(self) -> jax.Array:
        return self.by_block(lambda rows: rows._moments()[1])

    def _moments(self) -> tuple[jax.Array, jax.Array]:
        """The mean and the variance of flat rows."""
        mean, variance = self.blend().moments()
        return mean, variance + per_event(jnp.asarray(self._excess_variance()), len(self.event_shape))

    def _log_prob(self, value: jax.Array) -> jax.Array:
        return self.by_block(lambda rows, x: rows.blend().log_prob(x), value)

    def _cdf(self, value: jax.Array) -> jax.Array:
        return self.by_block(lambda rows, x: rows.blend().cdf(x), value)

    def _sides(self, value: jax.Array) -> Sides:
        return self.by_block(lambda rows, x: rows.blend().sides(x), value)

    def _quantile(self, probability: jax.Array) -> jax.Array:
        return self.by_block(lambda rows, p: rows.blend().quantile(p, atoms=self.has_atoms), probability)

    def _ends(self) -> tuple[jax.Array, jax.Array]:
        return self.by_block(lambda rows: rows.blend().ends())

    def _sample(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return self.source._sample_rows(self, key, shape)

    def _sample_rows(self, rows: "AbstractMixture", key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Draws from rows whose source this is. Each row picks its own component."""
        choice, value = jax.random.split(key)
        batch = rows.batch_shape
        uniforms = rows._uniform(choice, (*batch, math.prod(shape) // math.prod(batch + rows.event_shape)))

        def draw(block: AbstractMixture, uniforms: jax.Array) -> jax.Array:
            # A block does not know its place, so its own uniforms make its key.
            bits = jax.lax.bitcast_convert_type(uniforms, jnp.uint32).sum(dtype=jnp.uint32)
            return block.blend().sample(jax.random.fold_in(value, bits), uniforms.T).swapaxes(0, 1)

        return jnp.moveaxis(rows.by_block(draw, uniforms, event_ndim=1), len(batch), 0).reshape(shape)


class _Query(Node):
    rows: AbstractMixture
    arguments: tuple[jax.Array, ...]


class _VectorQuery(_Query):
    arguments: tuple[jax.Array, ...] = events(1)
