"""The public boundary of methods that treat the rows of a record independently.

On host data such a method runs in NumPy if the rows are few and every class in the record `uses_xp`.
Otherwise it is a `kernel`. Either way, no row count compiles anything of its own.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import jax

from jaxbayes.core.kernels import kernel
from jaxbayes.core.precision import derived, public
from jaxbayes.core.programs import FEW_ROWS
from jaxbayes.core.records import Node, batch_shape, on_host, row_shapes, static
from jaxbayes.core.rules import Checked
from jaxbayes.core.shapes import require_broadcastable

_USING_XP: set[type] = set()


def uses_xp[C: type](cls: C) -> C:
    """Declare that a distribution's or a likelihood's methods compile nothing but kernels on host arrays.

    Subclasses do not inherit this, so a user's may use `jax.numpy`. A class whose `calls_kernels` is true
    runs in Python for any number of host rows, and must reach its parts through this boundary.
    """
    _USING_XP.add(cls)
    return cls


def by_rows[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """A function of a record and of values of its event shape, whose results have a row for each of theirs.

    This leaves the precision rule to the caller.
    """

    def on_values(record: Any, *values: RowValues) -> T:
        return function(record, *(x.values for x in values))  # type: ignore[call-arg]

    on_values.__name__ = function.__name__
    compiled = kernel(on_values)

    @functools.wraps(function)
    def call(record: Any, *args: Any, **kwargs: Any) -> T:
        values = [RowValues(x, len(record.event_shape)) for x in (*args, *kwargs.values())]
        if values:
            require_broadcastable(row_shapes((record, *values)), lambda: _mismatch(record, values))
        return (on_values if _runs_in_python(record, values) else compiled)(record, *values)

    return cast(Callable[P, T], call)


def row_method[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`by_rows`, with the precision rule."""
    return public(by_rows(function))


def row_property[T](function: Callable[[Any], T]) -> derived[T]:
    """A `row_method` without arguments, which is computed on first use and then kept."""
    return derived(function, row_method)


class RowValues(Node):
    """An array with a value for each row."""

    values: Any
    event_ndim: int = static()

    def event_ndim_of(self, name: str) -> int:
        return 0 if isinstance(self.values, Node) else self.event_ndim


def _mismatch(record: Any, values: list[RowValues]) -> str:
    return f"values of shape {values[0].batch_shape} do not broadcast with rows of shape {record.batch_shape}"


def _runs_in_python(record: Any, values: list[RowValues]) -> bool:
    if not on_host((record, values)):
        return False
    if type(record) in _USING_XP and getattr(record, "calls_kernels", False):
        return True
    return all_use_xp((record, values)) and math.prod(batch_shape((record, *values))) <= FEW_ROWS


def all_use_xp(tree: Any) -> bool:
    """Whether that is declared of every distribution and likelihood in the tree."""
    if isinstance(tree, Checked) and type(tree) not in _USING_XP:
        return False
    parts = jax.tree.leaves(tree, is_leaf=lambda x: x is not tree and isinstance(x, Checked))
    return all(all_use_xp(x) for x in parts if isinstance(x, Checked))
