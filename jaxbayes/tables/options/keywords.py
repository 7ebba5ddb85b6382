"""The settings as Python's keyword arguments: in signatures, in docstrings and in messages."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxbayes.tables.options.fields import Option, options
from jaxbayes.tables.options.schema import Settings, means_none

_VALUE = r"""(?:[^\s,;()'"]|'[^']*')+"""
# A flag has a value only where the message advises it.
_FLAG = re.compile(
    rf"(?P<verb>\b(?:use|with|for|to) )?(?<![\w'-])(?P<flag>--[a-z-]+)(?: (?P<value>{_VALUE}))?"
)
_BARE_ROLE = re.compile(r"(?<=else |, or |with | use )(?=[a-z_]+=NA(ME)?\b)")
_SHOWN_TYPES: dict[type, Any] = {tuple: str | Sequence[str]}


def takes_settings[F: Callable[..., Any]](*, applying: bool = False) -> Callable[[F], F]:
    """Spell out a function's `**settings`, for `help` and for completion."""

    def decorate(function: Any) -> Any:
        *own, _ = (signature := inspect.signature(function)).parameters.values()
        offered = [x for x in options(Settings).values() if x.about.applies or not applying]
        offered = [x for x in offered if x.name not in signature.parameters]
        function.__signature__ = signature.replace(parameters=[*own, *map(_parameter, offered)])
        listed = "".join(f"\n    {x.name}: {as_keywords(x.help)}." for x in offered)
        function.__doc__ = f"{inspect.getdoc(function)}\n\nKeyword Args:{listed}"
        return function

    return decorate


def _parameter(option: Option) -> inspect.Parameter:
    default = None if option.kind is dict or option.default == "" else option.default
    kind = _SHOWN_TYPES.get(option.kind, option.kind)
    annotation = kind | None if default is None else kind
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


@contextlib.contextmanager
def errors_in_keywords() -> Iterator[None]:
    """Messages are written with flags, which a caller in Python does not have."""
    try:
        yield
    except ValueError as error:
        error.args = (as_keywords(str(error)),)
        raise


def as_keywords(text: str) -> str:
    """Such as `use columns={"df": None}` for `use --column df=none`."""
    by_flag = {option.flag: option for option in options(Settings).values()}

    def rewritten(found: re.Match[str]) -> str:
        verb, flag, value = found["verb"] or "", found["flag"], found["value"]
        if (option := by_flag.get(flag.replace("--no-", "--"))) is None:
            return found[0]
        if value and option.kind is dict and "=" in value:
            value, stop = value.rstrip("."), "." * value.endswith(".")
            key, _, name = value.partition("=")
            return f'{verb}{option.name}={{"{key}": {None if means_none(name) else _literal(name)}}}{stop}'
        if value and verb and option.kind is not bool:
            return f"{verb}{option.name}={_literal(value)}"
        is_set = option.kind is bool and value != "must"
        named = f"{option.name}={flag == option.flag}" if is_set else f"`{option.name}`"
        return f"{verb}{named}{f' {value}' if value else ''}"

    return _FLAG.sub(rewritten, _BARE_ROLE.sub("--column ", text))


def _literal(value: str) -> str:
    is_ready = value.startswith("'") or value.isdigit() or value in ("NAME", "WORD", "VALUE")
    return value if is_ready else f'"{value}"'
