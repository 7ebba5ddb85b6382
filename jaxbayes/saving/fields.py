"""Reading a document that may be damaged. Structs check types and ranges, and these functions the rest."""

import contextlib
import re
import sys
from collections.abc import Collection, Iterator
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import ArrayLike

from jaxbayes.core.rules import InvalidValueError
from jaxbayes.core.status import Status

LARGEST = sys.float_info.max
type Finite = Annotated[float, Meta(ge=-LARGEST, le=LARGEST)]
type NonNegative = Annotated[float, Meta(ge=0, le=LARGEST)]
type Positive = Annotated[float, Meta(gt=0, le=LARGEST)]
type Matrix = list[list[Finite]]
type Numbers = Finite | list[Finite | list[Finite | list[Finite | list[Finite]]]]  # msgspec cannot recurse
type Document = dict[str, Any]

_FLAGS = {flag.words: flag.value for flag in (Status.OK, *Status)}
_WORDING = {
    r"Object missing required field `(.*)`": r".\1 is missing",
    r"Expected `float` [<>]= .*e\+308|Number out of range": " must be finite",
    r"Expected `float` > 0.0": " must be positive",
    r"Expected `\w+` >= (.*)": r" must be at least \1",
    r"Expected `\w+` <= (.*)": r" must be at most \1",
    r"Expected (.*)": r" must be of type \1",
    r"(?s)(.*)": r" is wrong: \1",
}


class FieldError(ValueError):
    """Its message starts with the field's place."""


def parse[T](value: object, kind: type[T], place: str) -> T:
    """Decoded JSON as a `kind`. An error names the field, after the `place` of the whole."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
    said = next(found.expand(new) for old, new in _WORDING.items() if (found := re.fullmatch(old, problem)))
    message = f"{place}{path[:-1]}{said.replace('`', '')}".removeprefix(".")
    raise FieldError(f"the document{message}" if message.startswith(" ") else message)


@contextlib.contextmanager
def inside(place: str) -> Iterator[None]:
    """Put a place before the field that an error names, or the argument that a constructor refuses."""
    try:
        yield
    except (FieldError, InvalidValueError) as error:
        raise FieldError(f"{place}.{error}") from None
    except (ValueError, TypeError) as error:
        raise FieldError(f"{place} is wrong: {error}") from None


def require(condition: object, field: str, requirement: str) -> None:
    """Raise unless the condition holds."""
    if not condition:
        raise FieldError(f"{field} must be {requirement}")


def one_of(field: str, name: str, choices: Collection[str]) -> str:
    """A name among these."""
    if name not in choices:
        raise FieldError(f"{field} must be one of {', '.join(choices)}")
    return name


def array(field: str, numbers: ArrayLike, shape: tuple[int, ...] | None = None) -> Any:
    """Nested lists as an array, of this shape if one is given. Records take it in place of a JAX array."""
    try:
        found = np.array(numbers, float)
    except ValueError:
        found = np.zeros(0)
    require(found.size, field, "numbers, in rows of equal length")
    require(shape in (None, found.shape), field, f"of shape {shape}")
    return found[()]


def covariances(
    field: str, numbers: ArrayLike, shape: tuple[int, ...], slack: float = 0.05, error: float = 0
) -> Any:
    """Matrices that are symmetric and positive semidefinite, whatever the units of each component.

    Rounding may have moved a correlation by `slack`, and any entry by `error`. The default allows for a
    regression in float32, which may invert its information to only two digits.
    """
    matrices = array(field, numbers, shape)
    variances = matrices.diagonal(0, -2, -1)
    require(np.all(variances >= -error), field, "free of negative variances")
    margin = np.sqrt(slack * abs(variances) + error + np.finfo(float).tiny)
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = matrices / margin[..., None] / margin[..., None, :]
        is_valid = np.all(abs(scaled - scaled.mT) <= 1) and not np.any(np.linalg.eigvalsh(scaled) < -1)
    require(is_valid, field, "symmetric and positive semidefinite")
    return matrices


def read_status(words: str, place: str) -> np.int32:
    """Flags, from their words. The `place` is that of the words, such as `fit.status`."""
    return np.int32(sum({_FLAGS[one_of(place, word, _FLAGS)] for word in words.split("|")}))


def plain(values: ArrayLike | None) -> Any:
    """An array as nested lists, or None."""
    return None if values is None else np.asarray(values, float).tolist()


def header(method: str, flags: ArrayLike) -> Document:
    """What the document of every fit starts with."""
    if np.ndim(flags):
        raise ValueError("a batch of fits cannot be saved as one; take each from it with jax.tree.map")
    status = Status(np.asarray(flags).item())
    if status & (Status.INVALID | Status.NO_DATA):
        raise ValueError(f"a fit whose status is {status.words} has nothing to save")
    return {"method": method, "status": status.words}
