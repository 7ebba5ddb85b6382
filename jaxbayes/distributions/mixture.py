"""Mixtures. They are worked through a block of rows at a time, so rows × components is never held."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.blend import Blend, hull
from jaxbayes.distributions.centred import Centred
from jaxbayes.distributions.point_mass import PointMass
from jaxbayes.numerics.blocks import map_rows
from jaxbayes.numerics.checks import Rule, non_negative
from jaxbayes.numerics.precision import ArrayLike, as_array
from jaxbayes.numerics.pytree import Node, batch_shape, describe, events, is_traced, map_numbers, static
from jaxbayes.numerics.rows import per_event
from jaxbayes.numerics.support import Support
from jaxbayes.numerics.tails import Sides

R = TypeVar("R")

_MANY_ROWS = 2**15


class Capacity(NamedTuple):
    """A number of components that holds all the weight, and how many of them to take as a `PointMass`."""

    components: int
    points: int


class Mixed(Distribution):
    """A distribution that is a weighted sum of others. A subclass says which, for a block of rows."""

    @property
    def size(self) -> int:
        """The number of components."""
        raise NotImplementedError

    @property
    def has_atoms(self) -> bool:
        """Whether a component may be a point mass."""
        return True

    def capacity_for(self, rows: int) -> Capacity | None:
        """A cheaper way to hold the components, if one is known."""
        return None

    def blend(self) -> Blend:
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

    def _inputs(self) -> "Mixed":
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
        choice, value = jax.random.split(key)
        batch = self.batch_shape
        uniforms = self._uniform(choice, (*batch, math.prod(shape) // math.prod(batch + self.event_shape)))

        def draw(rows: Mixed, uniforms: jax.Array) -> jax.Array:
            # A block does not know its place, so its own uniforms make its key.
            bits = jax.lax.bitcast_convert_type(uniforms, jnp.uint32).sum(dtype=jnp.uint32)
            return rows.blend().sample(jax.random.fold_in(value, bits), uniforms.T).swapaxes(0, 1)

        return jnp.moveaxis(self.by_block(draw, uniforms, event_ndim=1), len(batch), 0).reshape(shape)


class _Query(Node):
    rows: Mixed
    arguments: tuple[jax.Array, ...]


class _VectorQuery(_Query):
    arguments: tuple[jax.Array, ...] = events(1)


class Mixture(Mixed):
    """A mixture of any distributions. A component of no width is a point mass.

    `components` is a list, or one distribution whose last batch axis runs over them. `weights` has
    them on its last axis, and need not sum to one.

    Example:
        >>> from jaxbayes.distributions import Normal
        >>> float(Mixture([0.5, 0.5], Normal([-2, 2], 1)).variance)
        5.0
    """

    weights: jax.Array = events(1)
    components: Any

    def __init__(self, weights: ArrayLike, components: Distribution | Sequence[Distribution]) -> None:
        listed = not isinstance(components, Distribution)
        parts = tuple(components) if isinstance(components, Sequence) else (components,)
        if not parts or not all(isinstance(part, Distribution) for part in parts):
            raise TypeError(f"components must be a distribution or a list of them, but got {components!r}")
        if len({part.event_shape for part in parts}) > 1:
            raise ValueError("the components must all have values of one shape")
        count = (len(parts),) if listed else batch_shape(components)[-1:]
        if np.shape(as_array(weights))[-1:] != count or count in ((), (0,)):
            raise ValueError(
                f"weights of shape {np.shape(as_array(weights))} do not match {math.prod(count)} components"
            )
        parts = tuple(getattr(part, "distribution", part) for part in parts)
        vars(self)["components"] = parts if listed else parts[0]
        self._store(weights=weights)

    def event_ndim_of(self, name: str) -> int:
        return int(name != "components" or isinstance(self.components, Distribution))

    def rules(self) -> list[Rule]:
        total = self.weights.sum(axis=-1, keepdims=True)
        return [non_negative("weights", self.weights), Rule("weights", "not all be 0", total, total == 0)]

    def parameters(self) -> dict[str, Any]:
        if isinstance(self.components, Distribution):
            return {"weights": self.weights} | self.components.parameters()
        return {"weights": self.weights, "components": [part.parameters() for part in self.components]}

    @property
    def invalid(self) -> jax.Array:
        if isinstance(self.components, Distribution):
            return super().invalid | jnp.atleast_1d(self.components.invalid).any(axis=-1)
        return jax.tree.reduce(jnp.logical_or, [part.invalid for part in self.components], super().invalid)

    @property
    def size(self) -> int:
        return self.weights.shape[-1]

    @property
    def support(self) -> Support:
        return hull(self._listed)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self._listed[0].event_shape

    def blend(self) -> Blend:
        weights = jnp.where(self.invalid[:, None], 1, self.weights).T
        if isinstance(self.components, Distribution):
            parts = (map_numbers(lambda x, _: x.swapaxes(0, 1), self.components),)
        else:  # neighbours of one kind are compiled as one
            runs = itertools.groupby(self.components, jax.tree.structure)
            parts = tuple(jax.tree.map(_stack, *run) for _, run in runs)
        return Blend(weights / weights.sum(axis=0), parts)

    def capacity_for(self, rows: int) -> Capacity | None:
        """A fitted prior leaves most components empty. For few rows, few sizes are used, to reuse code."""
        if isinstance(self.components, tuple) or is_traced(self.weights) or math.prod(self.batch_shape) > 1:
            return None
        live, step = np.asarray(self.weights) != 0, 4 if rows < _MANY_ROWS else 1
        count, points = -(-int(live.sum()) // step) * step, 0
        # A beta or a gamma of no width costs as much as any other, and many times a `PointMass`.
        costly = isinstance(self.components, Centred) and not self.event_shape
        if rows >= _MANY_ROWS and costly and not is_traced(self.components):
            points = int(np.sum(live & (np.asarray(self.components.dispersion) == 0)))
        return Capacity(count, points) if count < self.size or points else None

    def compacted(self, capacity: Capacity) -> "Mixture":
        """The same distribution, with fewer components. "clip" serves a parameter that they share."""
        spread = self.components.dispersion != 0 if capacity.points else 0
        chosen = jnp.argsort(jnp.where(self.weights == 0, 2, spread).ravel())[: capacity.components]
        kept = map_numbers(lambda x, ndim: jnp.take(x, chosen, axis=-ndim, mode="clip") if ndim else x, self)
        return _PointsFirst.unchecked(**vars(kept), points=capacity.points) if capacity.points else kept

    def __repr__(self) -> str:
        return describe("Mixture", {"weights": self.weights, "components": self.components})

    @property
    def _listed(self) -> tuple[Distribution, ...]:
        return (self.components,) if isinstance(self.components, Distribution) else self.components


class _PointsFirst(Mixture, init=False):
    """A mixture of conjugate priors, the first few of which are point masses."""

    points: int = static()

    def blend(self) -> Blend:
        whole = super().blend()
        points = PointMass.unchecked(loc=whole.parts[0].centre[: self.points])
        rest = map_numbers(lambda x, _: x[self.points :], whole.parts[0])
        return whole._replace(parts=(points, rest) if self.points < self.size else (points,))


def _stack(*arrays: jax.Array) -> jax.Array:
    return jnp.stack(jnp.broadcast_arrays(*arrays))
