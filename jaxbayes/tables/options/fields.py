"""How a setting is declared. Its annotation gives its type, its flag, its help and its checks."""

import functools
import sys
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from jaxbayes.tables.wording import choose

_LARGEST = sys.float_info.max

# A title completes "must ...".
Number = Annotated[float, Meta(ge=-_LARGEST, le=_LARGEST, title="be a finite number")]
Positive = Annotated[float, Meta(gt=0, le=_LARGEST, title="be positive and finite")]
NonNegative = Annotated[float, Meta(ge=0, le=_LARGEST, title="not be negative or infinite")]
Probability = Annotated[float, Meta(gt=0, lt=1, title="lie between 0 and 1")]
Count = Annotated[int, Meta(ge=0, title="be a count, which must not be negative")]
Texts = Annotated[tuple[str, ...], Meta(title="be a list of distinct texts")]


class Flag(NamedTuple):
    """How a setting is offered to users."""

    help: str
    metavar: str | None = None
    section: str | None = None
    """Its heading in the help."""
    choices: tuple[str, ...] = ()
    """The first is the default, unless the help says otherwise."""
    spelling: str | None = None
    """The flag, if that is not the setting's name."""
    applies: bool = False
    """Whether `apply` takes it too."""
    saved: bool = True


class Option(NamedTuple):
    """One field of a schema."""

    name: str
    annotation: Any
    default: Any
    about: Flag

    @property
    def flag(self) -> str:
        """Such as `--noise-df`."""
        return self.about.spelling or "--" + self.name.replace("_", "-")

    @property
    def kind(self) -> type:
        """The plain type: str, float, int, bool, tuple or dict."""
        return _unwrapped(self.annotation)[0]

    @property
    def help(self) -> str:
        """With the choices, if there are any."""
        return self.about.help.format(", ".join(self.about.choices))

    def checked(self, value: Any, place: object = None) -> Any:
        """The value in the field's own type. `place` is the file that it came from."""
        try:
            result = msgspec.convert(_builtin(value, self.kind), self.annotation)
            if self.kind is tuple and len(set(result)) < len(result):
                raise msgspec.ValidationError
        except msgspec.ValidationError:
            requirement = _unwrapped(self.annotation)[1] or f"be of type {self.kind.__name__}"
            subject = f"{self.name} in {place}" if place else self.flag
            raise ValueError(f"{subject} must {requirement}, but got {value!r}") from None
        if self.about.choices:
            choose(result, self.about.choices, f"choice for {self.flag}")
        return result


@functools.cache
def options(schema: type[msgspec.Struct]) -> dict[str, Option]:
    """The fields that have a `Flag`, by name."""
    return {
        field.name: Option(field.name, field.type, field.default, about)
        for field in msgspec.structs.fields(schema)
        for about in getattr(field.type, "__metadata__", ())
        if isinstance(about, Flag)
    }


def checked(known: Mapping[str, Option], values: Mapping[str, Any], place: object = None) -> dict[str, Any]:
    """Raise for a setting that is unknown, or of the wrong type. None stands for the default."""
    what = f"setting in {place}" if place else "setting"
    chosen = {choose(name, known, what): value for name, value in values.items()}
    return {name: known[name].checked(value, place) for name, value in chosen.items() if value is not None}


def _unwrapped(annotation: Any) -> tuple[type, str | None]:
    """The type inside `Annotated` and `| None`, and what its values must satisfy."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin not in (Annotated, types.UnionType):
        return origin or annotation, None
    kind, title = _unwrapped(arguments[0])
    return kind, next((x.title for x in arguments if isinstance(x, Meta)), title)


def _builtin(value: Any, kind: type | None = None) -> Any:
    """Callers may pass NumPy's scalars, any collection, one name for a list, and a number as a name."""
    if isinstance(value, Mapping):
        return {key: _builtin(entry) for key, entry in value.items()}
    value = value.item() if getattr(value, "shape", None) == () else value
    if kind is tuple:
        entries = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        return [str(x) if type(x) in (int, float) else x for x in map(_builtin, entries)]
    return bool(value) if kind is bool and type(value) is int and value in (0, 1) else value
