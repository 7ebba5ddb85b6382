"""Which rows make up a group, and which groups make up a node of a hierarchy."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.core import xp
from jaxbayes.core.precision import ArrayLike
from jaxbayes.core.records import Node, integers, is_traced, static
from jaxbayes.core.rules import Rule, enforce
from jaxbayes.core.snapshots import snapshot
from jaxbayes.numerics.sparse import segment_sum

MAX_GROUPS = 10**8


@jax.custom_jvp
def _sum_periods(terms: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    """One loop for all the terms, which reads the rows once."""
    zeros = tuple(np.zeros((), term.dtype) for term in terms)
    return tuple(lax.reduce(terms, zeros, lambda a, b: tuple(map(jnp.add, a, b, strict=True)), (1,)))


@_sum_periods.defjvp
def _sum_tangents(primals: Any, tangents: Any) -> tuple[Any, Any]:
    sums = _sum_periods(*primals)
    # JAX's own rule cannot take a term that is constant. An integer's tangent is only a shape.
    return sums, tuple(
        np.zeros(total.shape, x.dtype) if x.dtype == jax.dtypes.float0 else x.sum(axis=1)
        for total, x in zip(sums, tangents[0], strict=True)
    )


def _sum_columns(term: np.ndarray) -> np.ndarray:
    """NumPy's own sum is slow along a short axis."""
    return term @ np.ones(term.shape[1], term.dtype) if term.ndim == 2 else np.einsum("gt...->g...", term)


_panel_sums = xp.either(lambda terms: list(map(_sum_columns, terms)), _sum_periods)


class Grouping(Node):
    """Members belong together by an `index` below `count`, or else by lying along one `axis`."""

    index: jax.Array | None = integers()
    count: int = static(default=0)
    axis: int = static(default=0)

    def totals(self, *terms: jax.Array) -> Sequence[jax.Array]:
        """Each of the members' terms, which have one shape, summed by group."""
        if self.index is not None:
            return [segment_sum(term, self.index, self.count) for term in terms]
        if self.axis == 0:
            return [term.sum(axis=0, keepdims=True) for term in terms]
        return _panel_sums(terms)

    def total(self, term: jax.Array) -> jax.Array:
        """One term summed by group."""
        return self.totals(term)[0]

    def sizes(self, shape: tuple[int, ...]) -> Any:
        """The number of rows in each group, for host rows of this shape."""
        return (
            np.full(shape[0], shape[1], np.int32)
            if self.index is None
            else np.bincount(self.index, minlength=self.count)
        )

    def spread(self, values: jax.Array) -> jax.Array:
        """Each group's value, shaped to broadcast against its members."""
        if self.index is not None:
            return xp.take(values, self.index, axis=0, mode="clip")
        return values[:, None] if self.axis else values

    @property
    def stray(self) -> jax.Array | np.bool_:
        """Whether any member's index is out of range. A concrete one has been checked."""
        if self.index is None or not is_traced(self.index):
            return np.False_
        return (self.index.min() < 0) | (self.index.max() >= self.count)


ALL = Grouping(None, axis=0)
"""All members form one group."""
PANEL = Grouping(None, axis=1)
"""Members are laid out as (groups, periods)."""


def group_rows(group: ArrayLike | None, groups: int | None) -> Grouping:
    """The grouping of long rows by a user's indices, or of a panel if there are none."""
    if group is None:
        if groups is not None:
            raise ValueError("groups is the number of values that group can take, so it needs group")
        return PANEL
    index = integer_labels("group", group)
    if is_traced(index):
        if groups is None:
            raise ValueError("under jit or vmap, give the number of groups as groups=")
        return Grouping(index, groups)
    on_host = np.asarray(index)
    count = int(on_host.max()) + 1 if groups is None else groups
    if count > MAX_GROUPS:
        raise ValueError(f"there can be {MAX_GROUPS:,} groups at most, not {count:,}; number them from 0")
    enforce(Rule("group", f"lie between 0 and {count - 1}", on_host, (on_host < 0) | (on_host >= count)))
    return Grouping(index, count)


def integer_labels(argument: str, labels: ArrayLike) -> Any:
    """The labels as a vector of integers. A JAX array stays on its device."""
    array = labels if isinstance(labels, jax.Array) else np.asarray(labels)
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
        raise ValueError(
            f"{argument} must be a vector of integers, but has shape {array.shape} and type {array.dtype}; "
            "for other labels use jaxbayes.shrink, or numpy.unique(labels, return_inverse=True)"
        )
    return array if isinstance(array, jax.Array) else snapshot(array, np.intp)


def number_nodes(nest: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    """For each level, the first group in each group's node. A label counts only within its own parent."""
    levels: list[jax.Array] = []
    for labels in nest:
        keys = [labels, *levels[-1:]]
        order = xp.lexsort(keys)
        ordered = [xp.take(key, order) for key in keys]
        nodes = xp.cumsum(xp.stack([key != xp.roll(key, 1) for key in ordered]).any(axis=0))
        levels.append(order[xp.searchsorted(nodes, nodes)][xp.argsort(order)])
    return tuple(levels)


def match_nodes(known: Sequence[Any], new: Sequence[Any]) -> tuple[Any, ...]:
    """For each level, a known group in the same node as each new group, or -1 if there is none."""
    count = len(known[0]) if known else 0
    levels = number_nodes([xp.concatenate(pair) for pair in zip(known, new, strict=True)])
    return tuple(xp.where(first[count:] < count, first[count:], -1) for first in levels)
