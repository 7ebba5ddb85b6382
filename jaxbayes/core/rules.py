"""Rules on inputs, each written once: as an error for concrete values, as a mask under a trace."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.devices import mesh_of, with_automatic_axes
from jaxbayes.core.precision import as_array
from jaxbayes.core.records import Node, is_traced, map_numbers, on_host, row_shapes
from jaxbayes.core.shapes import require_broadcastable


class InvalidValueError(ValueError):
    """An impossible input, with the argument, the position and the value."""

    def __init__(self, argument: str, requirement: str, index: tuple[int, ...], value: float) -> None:
        super().__init__(argument, requirement, index, value)
        self.argument, self.requirement, self.index, self.value = argument, requirement, index, value

    def __str__(self) -> str:
        row = self.index[0] if len(self.index) == 1 else self.index
        place = f"row {row} has" if self.index else "got"
        return f"{self.argument} must {self.requirement}, but {place} {self.value:.15g}"


class Rule(NamedTuple):
    """`argument` must meet `requirement`; `broken` is true where it does not.

    Masks are built from operators alone, so that they serve NumPy and JAX arrays alike.
    """

    argument: str
    requirement: str
    value: Any
    broken: Any


def finite(argument: str, value: Any) -> Rule:
    """A parameter may be neither infinite nor NaN."""
    return Rule(argument, "be finite", value, (abs(value) < np.inf) ^ True)


def positive(argument: str, value: Any) -> Rule:
    """A parameter lies in (0, inf)."""
    return Rule(argument, "be positive and finite", value, ((value > 0) & (value < np.inf)) ^ True)


def non_negative(argument: str, value: Any) -> Rule:
    """A parameter lies in [0, inf)."""
    broken = ((value >= 0) & (value < np.inf)) ^ True
    return Rule(argument, "be non-negative and finite", value, broken)


def within(argument: str, value: Any, interval: tuple[float, float]) -> Rule:
    """A value lies in an interval, ends included, or is missing."""
    low, high = interval
    return Rule(argument, f"lie between {low:g} and {high:g}", value, (value < low) | (value > high))


def amount(argument: str, value: Any) -> Rule:
    """A count or an exposure lies in [0, inf), or is missing."""
    return Rule(argument, "be non-negative and finite", value, (value < 0) | (value == np.inf))


def measurement(argument: str, value: Any) -> Rule:
    """An observed value is finite, or is missing."""
    return Rule(argument, "be finite", value, (value == np.inf) | (value == -np.inf))


def enforce(*rules: Rule) -> None:
    """Raise for the first concrete value that breaks a rule."""
    for rule in rules:
        if is_traced(rule.broken):
            continue
        library = jnp if mesh_of(rule.broken) else np  # sharded rows may be on other hosts
        with jax.core.eval_context():
            if library.asarray(rule.broken).any():
                place, value = with_automatic_axes(
                    functools.partial(_first, library), (rule.broken, rule.value)
                )
                shape = np.broadcast_shapes(np.shape(rule.broken), np.shape(rule.value))
                index = tuple(map(int, np.unravel_index(int(place), shape)))
                raise InvalidValueError(rule.argument, rule.requirement, index, float(value))


def _first(library: Any, broken_and_value: tuple[Any, Any]) -> tuple[Any, Any]:
    broken, value = (x.ravel() for x in library.broadcast_arrays(*broken_and_value))
    return broken.argmax(), value[broken.argmax()]


class Checked(Node):
    """A record of user input that knows which of its values are impossible."""

    def rules(self) -> list[Rule]:
        """What the stored fields must satisfy."""
        return []

    @property
    def invalid(self) -> jax.Array:
        """Which rows break a rule."""
        invalid: Any = None
        for rule in self.rules():
            event = tuple(range(-min(self.event_ndim_of(rule.argument), np.ndim(rule.broken)), 0))
            broken = xp.any(rule.broken, axis=event) if event else rule.broken
            invalid = broken if invalid is None else invalid | broken
        return xp.broadcast_to(False if invalid is None else invalid, self.batch_shape)

    def _store(self, **arrays: Any) -> None:
        """Finish a constructor: keep the arrays as given, then check shapes and values."""
        for name, value in arrays.items():
            try:
                vars(self)[name] = value if isinstance(value, Node) else as_array(value)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{name} must be a numeric array: {error}") from None
        shapes = {
            name: () if isinstance(x, Node) else np.shape(vars(self)[name]) for name, x in arrays.items()
        }
        for name, shape in shapes.items():
            if not isinstance(arrays[name], Node) and len(shape) < self.event_ndim_of(name):
                raise ValueError(f"{name} needs at least {self.event_ndim_of(name)} axes")
        require_broadcastable(
            row_shapes(self),
            lambda: (
                "the shapes do not broadcast together: " + ", ".join(f"{k} {v}" for k, v in shapes.items())
            ),
        )
        if is_traced(self):
            return
        with jax.core.eval_context():
            if on_host(self) or _any_invalid(self):
                enforce(*(self if mesh_of(self) else map_numbers(lambda x, _: np.asarray(x), self)).rules())


@jax.jit
def _any_invalid(record: Checked) -> jax.Array:
    return record.invalid.any()
