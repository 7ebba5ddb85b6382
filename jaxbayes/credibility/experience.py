"""Weighted observations of groups: the input of every estimator of structure parameters."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.blocks import map_blocks
from jaxbayes.core.layout import flatten, per_event
from jaxbayes.core.loops import cond, select
from jaxbayes.core.precision import ArrayLike, epsilon
from jaxbayes.core.programs import jit_on_device
from jaxbayes.core.records import Node, is_traced, map_numbers, on_host, static
from jaxbayes.core.rules import Rule, amount, enforce, measurement
from jaxbayes.core.status import Status, warn_if_unreliable
from jaxbayes.credibility.boundary import borrow, on_borrowed, require_broadcast
from jaxbayes.credibility.grouping import Grouping, group_rows
from jaxbayes.numerics.elementary import ratio

_HEAD_ROWS = 64
_BLOCK_CELLS = 2**17


class Averages(NamedTuple):
    """Each group's weighted mean. It is measured from `origin`, which keeps its digits far from zero."""

    origin: jax.Array
    mean: jax.Array
    weight: jax.Array
    rows: jax.Array
    """How many rows of each group carry information."""
    invalid: jax.Array
    """Which groups have an impossible row."""
    squares: jax.Array
    """The weighted squares around the groups' means, summed over all groups; NaN if any is invalid."""
    nonnegative: jax.Array
    """Whether no value is negative."""


class Experience(Node):
    """Rows that each have a value and a weight. They are checked while they are first read."""

    value: jax.Array
    weight: jax.Array
    covariates: jax.Array | None
    grouping: Grouping
    vectors: bool = static()

    @classmethod
    def of(
        cls,
        value: ArrayLike,
        weight: ArrayLike,
        group: ArrayLike | None,
        groups: int | None,
        *,
        covariates: ArrayLike | None = None,
        vectors: bool = False,
    ) -> Self:
        """Check the shapes of a user's arrays."""
        value, weight = borrow(value), borrow(weight)
        if 0 in np.shape(value):
            raise ValueError("there are no rows")
        grouping = group_rows(group, groups)
        axes = ["groups", "periods"] if grouping.index is None else ["rows"]
        shape = np.shape(value)[: len(axes)]
        if np.ndim(value) != len(axes) + vectors:
            layout = ", ".join([*axes, "outcomes"] if vectors else axes)
            hint = "; for long data, give group=" if grouping.index is None else ""
            raise ValueError(f"value must have the axes ({layout}), but has shape {np.shape(value)}{hint}")
        if grouping.index is not None and grouping.index.shape != shape:
            raise ValueError(f"group has {len(grouping.index)} rows, but value has {shape[0]}")
        require_broadcast("weight", np.shape(weight), shape)
        design = None if covariates is None else borrow(covariates)
        if design is not None:
            design = design[:, None] if np.ndim(design) == 1 else design
            require_broadcast("covariates, less their last axis,", np.shape(design)[:-1], shape)
        return cls(value, weight, design, grouping, vectors)

    def event_ndim_of(self, name: str) -> int:
        """A row of a panel is a group."""
        own = {"value": self.vectors, "covariates": True}.get(name, False)
        return own + (self.grouping.index is None)

    @property
    def group_count(self) -> int:
        """How many groups there are."""
        return self.grouping.count or len(self.value)

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of the values, less any axis of outcomes."""
        return self.value.shape[:-1] if self.vectors else self.value.shape

    @property
    def covariate_count(self) -> int:
        """How many covariates each row has."""
        return np.shape(self.covariates)[-1] if np.ndim(self.covariates) else 0  # type: ignore[arg-type]

    def rules(self) -> list[Rule]:
        """What the rows must satisfy."""
        rules = [measurement("value", self.value), amount("weight", self.weight)]
        return rules if self.covariates is None else [*rules, measurement("covariates", self.covariates)]

    def estimate[T](self, estimator: Callable[..., T], *others: Any, **options: Any) -> T:
        """`estimator(self, *others)` by the precision rule. It raises or warns if its status calls for it."""
        result: Any = on_borrowed(estimator, self, *others, **options)
        if not is_traced(result.status) and np.any(np.asarray(result.status) & Status.INVALID):
            with jax.core.eval_context():
                enforce(*map_numbers(lambda x, _: np.asarray(x), self).rules())
        warn_if_unreliable(result.status)
        return result

    def cleaned(self) -> tuple[Self, jax.Array]:
        """The same with zeros in the rows without information, and 1, 0 or NaN to count each row."""
        rules = self.rules()
        has_axis = {"value": self.vectors, "weight": False, "covariates": True}

        def by_row(mask: jax.Array, name: str) -> jax.Array:
            return mask.any(axis=-1) if has_axis[name] else mask

        broken, absent = xp.zeros_like(self.value, bool, shape=self.row_shape), ~(self.weight > 0)
        for rule in rules:
            broken = broken | by_row(rule.broken, rule.argument)
            absent = absent | by_row(xp.isnan(rule.value), rule.argument)
        zeroed = {
            rule.argument: xp.where(per_event(absent | broken, has_axis[rule.argument]), 0, rule.value)
            for rule in rules
        }
        return self.replace(**zeroed), xp.where(broken, np.nan, (~absent).astype(self.value.dtype))

    def origin(self) -> jax.Array:
        """The value of the heaviest of the first rows. Subtracting it is exact for values close to it."""
        axes = tuple(range(len(self.row_shape)))

        def heaviest(length: int | None) -> tuple[jax.Array, jax.Array]:
            weight = xp.broadcast_to(self.weight, self.row_shape)[:length]
            head = self.replace(value=self.value[:length], weight=weight, covariates=None)
            rows, _ = jax.tree.map(xp.stop_gradient, head).cleaned()
            key, value = xp.broadcast_arrays(per_event(rows.weight, self.vectors), rows.value)
            return _greatest_pair(key, value, axes)

        weight, value = heaviest(_HEAD_ROWS)
        return cond(weight.max() > 0, lambda: value, lambda: heaviest(None)[1])

    @jit_on_device
    def averages(self) -> Averages:
        """Each group's weighted mean, for scalar values. The rows are read once, if that is accurate."""
        origin = self.origin()
        weight, total, squares, count, negatives = self._sums(origin)
        mean, around_origin = ratio(total, weight, 0), squares.sum()
        within = around_origin - xp.sum(total * mean)

        def second_pass() -> jax.Array:
            excess, squares = self._sums(origin + mean)[1:3]
            return xp.sum(xp.where(count > 1, xp.maximum(squares - ratio(excess**2, weight, 0), 0), 0))

        cancels = within < epsilon(within) ** 0.2 * around_origin
        within = xp.where(self.grouping.stray, np.nan, cond(cancels, second_pass, lambda: within))
        invalid = xp.isnan(squares) | self.grouping.stray
        return Averages(origin, mean, weight, count, invalid, within, ~negatives.any())

    def _sums(self, centre: jax.Array) -> Sequence[jax.Array]:
        """`_sums`. NumPy takes a panel in blocks that stay in cache."""
        if self.grouping.index is not None or not on_host(self):
            return _sums(self, centre)
        count, periods = self.row_shape
        rows, size = flatten((self, centre), (count,)), min(count, 1 + _BLOCK_CELLS // periods)
        return map_blocks(lambda block: tuple(_sums(*block)), rows, count, size)


def _greatest_on_host(key: np.ndarray, value: np.ndarray, axes: tuple[int, ...]) -> tuple[Any, Any]:
    place = np.unravel_index(key.argmax(), key.shape)[: len(axes)]
    return key[place], value[place]


def _greatest_on_device(
    key: jax.Array, value: jax.Array, axes: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """The greatest key and its value. Indexing would store the rows, and gather them if they are sharded."""
    zero = np.zeros((), value.dtype)
    return jax.lax.reduce((key, value), (zero, zero), lambda a, b: select(a[0] >= b[0], a, b), axes)


_greatest_pair = xp.either(_greatest_on_host, _greatest_on_device)


def _sums(rows: Experience, centre: jax.Array) -> Sequence[jax.Array]:
    """Each group's Σw, Σw r, Σw r² and count, and whether any value is negative. r = value - centre."""
    grouping, shape = rows.grouping, rows.row_shape
    centre = grouping.spread(centre) if centre.ndim else centre
    if on_host(rows) and rows.weight.min() > 0 and (least := rows.value.min()) > -np.inf:
        # Masks are most of NumPy's work, and rows that need none have finite squares.
        weighted = (residual := rows.value - centre) * rows.weight
        sums = grouping.totals(xp.broadcast_to(rows.weight, shape), weighted)
        squares = grouping.total(weighted * residual)
        if xp.isfinite(squares.sum()):
            return *sums, squares, grouping.sizes(shape), (least < 0)[None]
    rows, counted = rows.cleaned()
    weighted = (weight := xp.broadcast_to(rows.weight, shape)) * (residual := rows.value - centre)
    counts = (x.astype(np.int32) for x in (weight > 0, rows.value < 0))
    # An impossible row makes its group's squares NaN, which saves an array of flags.
    return grouping.totals(weight, weighted, weighted * residual * counted, *counts)
