"""Names and numbers in messages."""

import contextlib
import difflib
import math
from collections.abc import Iterable
from typing import Any

lazy import numpy as np

_SHOWN_NUMBERS = 10


def choose(name: str | None, choices: Iterable[str], what: str) -> str:
    """The name if it is one of the choices, or the first choice if there is no name."""
    known = list(choices)
    if name is not None and name not in known:
        raise ValueError(f"{name!r} is not a {what}{suggestion(name, known)}; choose from {', '.join(known)}")
    return known[0] if name is None else name


def suggestion(name: str, known: Iterable[str]) -> str:
    """A hint for a misspelt name, or nothing."""
    folded = {choice.casefold(): choice for choice in known}
    close = difflib.get_close_matches(str(name).casefold(), folded, n=1)
    return f" (did you mean {folded[close[0]]!r}?)" if close else ""


def finite_number(flag: str, value: Any) -> float:
    """The value of a flag, as a number."""
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(number := float(value)):
            return number
    raise ValueError(f"{flag} must be a finite number, but got {value!r}")


def counted(count: int, noun: str) -> str:
    """Such as `1 group` or `1,200 groups`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    """Such as `95%` or `99.8%`."""
    return f"{100 * share:g}%"


def numbers(values: Any) -> str:
    """A number, a vector or a matrix on one short line."""
    if np.ndim(values) == 0:
        return f"{values:.7g}" if 1e5 <= abs(values) < 1e7 else f"{values:.5g}"
    shown = [numbers(value) for value in values[:_SHOWN_NUMBERS]]
    return f"({', '.join(shown)}{', ...' if len(values) > _SHOWN_NUMBERS else ''})"
