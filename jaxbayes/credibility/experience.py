"""Weighted observations of groups: the input of every estimator of structure parameters."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.core.layout import per_event
from jaxbayes.core.loops import select
from jaxbayes.core.precision import ArrayLike, as_array, epsilon
from jaxbayes.core.programs import jit
from jaxbayes.core.records import Node, is_traced, map_numbers, static
from jaxbayes.core.rules import Rule, amount, enforce, measurement
from jaxbayes.core.status import Status, warn_if_unreliable
from jaxbayes.credibility.grouping import Grouping, group_rows
from jaxbayes.numerics.elementary import ratio

_HEAD_ROWS = 64


class Averages(NamedTuple):
    """What the groups' rows say. Means are measured from an origin, to keep their digits far from zero."""

    origin: jax.Array
    mean: jax.Array
    weight: jax.Array
    rows: jax.Array
    """How many rows of each group carry information."""
    invalid: jax.Array
    """Which groups have an impossible row."""
    squares: jax.Array
    """The weighted squares around the groups' means, summed over all groups; NaN if any is invalid."""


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
        value, weight = as_array(value), as_array(weight)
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
        design = None if covariates is None else as_array(covariates)
        if design is not None:
            design = design[:, None] if np.ndim(design) == 1 else design
            require_broadcast("covariates, less their last axis,", np.shape(design)[:-1], shape)
        return cls(value, weight, design, grouping, vectors)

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

    def report(self, status: jax.Array) -> None:
        """Raise or warn, if a concrete status calls for it."""
        if not is_traced(status) and np.any(np.asarray(status) & Status.INVALID):
            with jax.core.eval_context():
                enforce(*map_numbers(lambda x, _: np.asarray(x), self).rules())
        warn_if_unreliable(status)

    def cleaned(self) -> tuple[Self, jax.Array]:
        """The same with zeros in the rows without information, and 1, 0 or NaN to count each row."""
        has_axis = {"value": self.vectors, "weight": False, "covariates": True}

        def by_row(mask: jax.Array, name: str) -> jax.Array:
            return mask.any(axis=-1) if has_axis[name] else mask

        broken, absent = jnp.zeros(self.row_shape, bool), ~(self.weight > 0)
        for rule in self.rules():
            broken |= by_row(rule.broken, rule.argument)
            absent |= by_row(jnp.isnan(rule.value), rule.argument)
        zeroed = {
            rule.argument: jnp.where(per_event(absent | broken, has_axis[rule.argument]), 0, rule.value)
            for rule in self.rules()
        }
        return self.replace(**zeroed), jnp.where(broken, jnp.nan, (~absent).astype(self.value.dtype))

    def origin(self) -> jax.Array:
        """The value of a heavy row. Subtracting it is exact for values close to it."""
        axes = range(len(self.row_shape))

        def heaviest(length: int | None) -> tuple[jax.Array, jax.Array]:
            weight = jnp.broadcast_to(self.weight, self.row_shape)[:length]
            head = self.replace(value=self.value[:length], weight=weight, covariates=None)
            rows, _ = lax.stop_gradient(head).cleaned()
            pairs = tuple(jnp.broadcast_arrays(per_event(rows.weight, self.vectors), rows.value))
            zero = np.zeros((), rows.value.dtype)
            return lax.reduce(pairs, (zero, zero), lambda a, b: select(a[0] >= b[0], a, b), axes)

        weight, value = heaviest(_HEAD_ROWS)
        return lax.cond(weight.max() > 0, lambda: value, lambda: heaviest(None)[1])

    @jit
    def averages(self) -> Averages:
        """Each group's weighted mean, for scalar values. The rows are read once, if that is accurate."""
        origin = self.origin()

        def sums(centre: jax.Array | float) -> Sequence[jax.Array]:
            rows, counted = self.cleaned()
            residual = rows.value - origin - centre
            weighted = rows.weight * residual
            # An impossible row's NaN rides in the squares, which saves an array.
            squares = weighted * residual * counted
            return self.grouping.totals(rows.weight, weighted, squares, (rows.weight > 0).astype(jnp.int32))

        weight, total, squares, count = sums(0.0)
        mean, around_origin = ratio(total, weight, 0), squares.sum()
        within = around_origin - jnp.sum(total * mean)

        def second_pass() -> jax.Array:
            _, excess, squares, _ = sums(self.grouping.spread(mean))
            return jnp.sum(jnp.where(count > 1, jnp.maximum(squares - ratio(excess**2, weight, 0), 0), 0))

        cancels = within < epsilon(within) ** 0.2 * around_origin
        within = jnp.where(self.grouping.stray, jnp.nan, lax.cond(cancels, second_pass, lambda: within))
        return Averages(origin, mean, weight, count, jnp.isnan(squares) | self.grouping.stray, within)


def require_broadcast(argument: str, shape: tuple[int, ...], target: tuple[int, ...]) -> None:
    """Raise unless an array of this shape broadcasts to the target."""
    if len(shape) > len(target) or any(
        n not in (1, m) for n, m in zip(shape[::-1], target[::-1], strict=False)
    ):
        raise ValueError(f"{argument} must broadcast to shape {target}, but has shape {shape}")


def require_choice(argument: str, value: Any, choices: tuple[Any, ...]) -> None:
    """Raise unless the value is one of the choices."""
    if value not in choices:
        raise ValueError(f"{argument} must be one of {', '.join(map(str, choices))}, but got {value!r}")
