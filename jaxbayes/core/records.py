"""Immutable records that JAX can trace."""

import annotationlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self, cast, dataclass_transform

import jax
import numpy as np

from jaxbayes.core import xp

_NUMBERS = (np.ndarray, np.generic, float, int, jax.Array)  # the last is by far the slowest to test


def static(default: Any = dataclasses.MISSING) -> Any:
    """A hashable field that is part of the structure, such as a function or an option."""
    return dataclasses.field(default=default, metadata={"static": True})


def integers() -> Any:
    """An array field that is never cast to floating point, such as a status."""
    return dataclasses.field(metadata={"integers": True})


def events(ndim: int) -> Any:
    """An array field whose last `ndim` axes belong to a single row."""
    return dataclasses.field(metadata={"event_ndim": ndim})


@dataclass_transform(frozen_default=True, field_specifiers=(static, integers, events))
class Node:
    """Base of every record. A subclass is a frozen dataclass and a pytree.

    Unflattening skips `__init__`, so constructors may validate: a gradient with respect to a
    record is a record too, and its values need not be legal.
    """

    documented: ClassVar[str] = ""
    """The names that a class adds to `dir`, and so to tab completion. With none, `dir` shows all."""

    def __init_subclass__(cls, init: bool = True) -> None:
        """With `init=False` a subclass inherits its constructor; otherwise it takes its fields."""
        super().__init_subclass__()
        dataclasses.dataclass(
            cls, frozen=True, eq=False, repr=False, init=init and "__init__" not in vars(cls)
        )
        fields = _fields(cls)
        traced = [name for name, field in fields.items() if "static" not in field.metadata]
        fixed = [name for name in fields if name not in traced]
        keys = [jax.tree_util.GetAttrKey(name) for name in traced]

        names = fixed + traced

        def flatten(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
            values = node.__dict__
            return [values[n] for n in traced], tuple([values[n] for n in fixed])

        def flatten_with_keys(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
            children, structure = flatten(node)
            return list(zip(keys, children, strict=True)), structure

        def unflatten(structure: tuple[Any, ...], children: Any) -> Node:
            return cls.unchecked(**dict(zip(names, (*structure, *children), strict=True)))

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    @classmethod
    def unchecked(cls, **fields: Any) -> Self:
        """Build from the stored fields, without the constructor's conversions and checks."""
        node = object.__new__(cls)
        node.__dict__.update(fields)
        return node

    def replace(self, **changes: Any) -> Self:
        """A copy with some stored fields changed, unchecked."""
        values = self.__dict__
        return self.unchecked(**{name: values[name] for name in _fields(type(self))} | changes)

    def event_ndim_of(self, name: str) -> int:
        """How many trailing axes of a field belong to a single row."""
        return int(_fields(type(self))[name].metadata.get("event_ndim", 0))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the rows: that of all fields broadcast together, less their event axes."""
        return batch_shape(self)

    def __dir__(self) -> list[str]:
        if not self.documented:
            return list(super().__dir__())
        names = {name for kind in type(self).__mro__ for name in _shown(kind)}
        return sorted(name for name in names if vars(self).get(name, True) is not None)

    def __repr__(self) -> str:
        return describe(type(self).__name__, {n: vars(self)[n] for n in _fields(type(self))})


def _shown(cls: type) -> list[str]:
    """What one class of the library documents, or the public names that a user's class adds."""
    if cls.__module__.startswith("jaxbayes."):
        return vars(cls).get("documented", "").split()
    own = *vars(cls), *annotationlib.get_annotations(cls, format=annotationlib.Format.STRING)
    return [name for name in own if not name.startswith("_") and not hasattr(cls.__base__, name)]


def _per_class[T](function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.cache(function)


@_per_class
def _fields(cls: type) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(cls)}


@_per_class
def _array_fields(cls: type) -> list[str]:
    return [name for name, field in _fields(cls).items() if "static" not in field.metadata]


@_per_class
def _numeric_fields(cls: type) -> list[str]:
    return [name for name in _array_fields(cls) if "integers" not in _fields(cls)[name].metadata]


def describe(title: str, values: dict[str, Any]) -> str:
    """A constructor-like line in which long arrays are abridged."""

    def show(value: Any) -> str:
        if isinstance(value, jax.Array | np.ndarray | float) and not is_traced(value):
            short: Any = {"float_kind": "{:.6g}".format}
            return np.array2string(np.asarray(value), threshold=6, edgeitems=2, formatter=short)
        return str(value)

    return f"{title}({', '.join(f'{name}={show(value)}' for name, value in values.items())})"


def map_numbers[T](
    function: Callable[[Any, int], Any], tree: T, event_ndim: int = 0, *, integers: bool = False
) -> T:
    """Apply `function(array, event_ndim)` to each numeric array, and to `integers` fields if asked."""
    if isinstance(tree, Node):
        old = tree.__dict__
        new = {name: old[name] for name in _fields(type(tree))}
        for name in (_array_fields if integers else _numeric_fields)(type(tree)):
            new[name] = map_numbers(
                function, old[name], event_ndim + tree.event_ndim_of(name), integers=integers
            )
        return tree.unchecked(**new)
    if isinstance(tree, tuple) and type(tree) is tuple:  # JAX's walk below outlasts a small computation
        return cast(T, tuple([map_numbers(function, child, event_ndim, integers=integers) for child in tree]))
    if tree is None:
        return tree
    if isinstance(tree, _NUMBERS):
        return function(tree, event_ndim)
    return jax.tree.map(
        lambda child: child if child is tree else map_numbers(function, child, event_ndim, integers=integers),
        tree,
        is_leaf=lambda child: child is not tree and child is not None,
    )


def row_shapes(tree: Any) -> set[tuple[int, ...]]:
    """The shapes of the arrays, less their event axes."""
    shapes: set[tuple[int, ...]] = set()

    def visit(part: Any, event_ndim: int) -> None:
        if isinstance(part, Node):
            for name in _numeric_fields(type(part)):
                if (child := part.__dict__[name]) is not None:
                    visit(child, event_ndim + part.event_ndim_of(name))
        elif isinstance(part, _NUMBERS):
            shapes.add((shape := getattr(part, "shape", ()))[: len(shape) - event_ndim])
        else:
            children = part if isinstance(part, tuple) else jax.tree.leaves(part, lambda x: x is not part)
            for child in children:
                if child is not part:
                    visit(child, event_ndim)

    visit(tree, 0)
    return shapes - {()}


def batch_shape(tree: Any) -> tuple[int, ...]:
    """The shape of all the arrays broadcast together, less their event axes."""
    shapes = row_shapes(tree)
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def is_traced(tree: Any) -> bool:
    """Whether any array in the tree is being transformed by jit, vmap or grad."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def on_host(tree: Any) -> bool:
    """Whether the tree is free of JAX arrays."""
    return not xp.any_jax(jax.tree.leaves(tree))
