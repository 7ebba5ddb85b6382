"""Counted rows that are laid out in blocks once, and then summed many times."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.core.blocks import block_size
from jaxbayes.core.devices import Shares

R = TypeVar("R")


class Sample(NamedTuple):
    """The places of some rows, and how many rows each stands for."""

    indices: jax.Array
    multiples: jax.Array


def stratified(interest: jax.Array, size: int) -> Sample:
    """From each of equal stretches, the row of most interest, and another to stand for the rest."""
    stretches = size // 2
    length = len(interest) // stretches
    top = interest[: stretches * length].reshape(stretches, length).argmax(axis=1)
    other = (top + np.random.default_rng(0).integers(1, length, stretches)) % length
    indices = jnp.stack([top, other]) + length * jnp.arange(stretches)
    return Sample(indices.ravel(), jnp.repeat(jnp.array([1, length - 1], interest.dtype), stretches))


class Tally(NamedTuple):
    """Arrays of shape (blocks, rows of a block, ...), and how often each row counts."""

    blocks: dict[int, jax.Array]
    assemble: Callable[[dict[int, jax.Array]], Any]
    """Makes the rows of one block from its arrays."""
    counts: jax.Array
    shares: Shares
    """Of the rows. Each share begins a new block."""
    axis: int = 0
    """Which axis of a block runs over its rows."""

    @classmethod
    def of(cls, rows: Any, counts: jax.Array, cells_per_row: int) -> "Tally":
        """From flat rows. An array that all rows share may have one row."""
        shares = Shares.of((rows, counts), len(counts))
        size = block_size(shares.length, cells_per_row)
        leaves, structure = jax.tree.flatten(rows)

        def split(array: jax.Array, mode: str) -> jax.Array:
            padding = [(0, -shares.length % size)] + [(0, 0)] * (array.ndim - 1)
            return shares.map(lambda x: jnp.pad(x, padding, mode=mode).reshape(-1, size, *x.shape[1:]), array)

        return cls(
            {i: split(x, "edge") for i, x in enumerate(leaves) if len(x) == len(counts)},
            lambda own: jax.tree.unflatten(structure, [own.get(i, x) for i, x in enumerate(leaves)]),
            split(counts, "constant"),
            shares,
        )

    @property
    def least(self) -> jax.Array:
        """The smallest count that is not zero."""
        return jnp.where(self.counts > 0, self.counts, jnp.maximum(self.counts.max(), 1)).min()

    def sum(self, terms: Callable[[Any, jax.Array], R]) -> R:
        """The sum of `terms(rows, counts)` over the blocks."""
        evaluate = jax.checkpoint(jax.jit(lambda own, counts: terms(self.assemble(own), counts)))

        def add_up(stacked: Any) -> R:
            first = jax.tree.map(lambda x: x[0], stacked)
            if len(stacked[1]) == 1:
                return evaluate(*first)
            zero = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(evaluate, *first))
            return lax.scan(lambda t, x: (jax.tree.map(jnp.add, t, evaluate(*x)), None), zero, stacked)[0]

        return self._shared_blocks.sum(add_up, (self.blocks, self.counts))

    def tabulate(self, function: Callable[[Any], jax.Array]) -> "Tally":
        """Each block's value of a function, which has the rows on the last of two axes."""
        table = self._shared_blocks.map(
            lambda blocks: lax.map(lambda own: function(self.assemble(own)), blocks), self.blocks
        )
        return Tally({0: table}, lambda own: own[0], self.counts, self.shares, axis=1)

    def take(self, sample: Sample) -> "Tally":
        """A sample's rows. Its size is a power of two."""
        size, length = self.counts.shape[1], self.shares.length
        shape = -1, min(2 ** int(math.log2(size)), len(sample.indices))
        indices = sample.indices.reshape(shape)
        block, row = jnp.divmod(indices + indices // length * (-length % size), size)
        blocks = {i: x[block, :, row].mT if self.axis else x[block, row] for i, x in self.blocks.items()}
        counts = self.counts[block, row] * sample.multiples.reshape(shape)
        return self._replace(blocks=blocks, counts=counts, shares=Shares(counts.size))

    @property
    def _shared_blocks(self) -> Shares:
        return self.shares._replace(rows=len(self.counts))
