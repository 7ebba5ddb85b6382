"""What a user can ask for. This module imports neither JAX nor Polars, so `--help` is quick."""

import dataclasses
import difflib
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple


class Model(NamedTuple):
    """The columns that a model reads, and its priors, each with its methods. Defaults come first."""

    numbers: tuple[str, ...]
    priors: dict[str, tuple[str, ...]]
    labels: tuple[str, ...] = ()
    """The labels that it requires. Any model accepts `group`."""

    @property
    def roles(self) -> tuple[str, ...]:
        """Every role that a column can play."""
        return (*(self.labels or ("group",)), *self.numbers)

    @property
    def usage(self) -> str:
        """One line for the command line's help."""
        priors = ", ".join(f"{prior} ({', '.join(methods)})" for prior, methods in self.priors.items())
        return f"columns: {', '.join(self.labels + self.numbers)}; prior: {priors}"


MODELS = {
    "binomial": Model(("successes", "trials"), {"beta": ("ml",)}),
    "poisson": Model(("count", "exposure"), {"gamma": ("ml",)}),
    "normal": Model(("estimate", "se"), {"normal": ("ml", "reml")}),
    "multinomial": Model(("count",), {"dirichlet": ("ml",)}, labels=("group", "category")),
    "variance": Model(("variance", "df"), {"inverse-gamma": ("ml", "moments")}),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """How to analyse a table."""

    model: str
    prior: str
    method: str
    columns: Mapping[str, str | float]
    level: float
    decimal: str

    @classmethod
    def checked(
        cls,
        model: str | None = None,
        prior: str | None = None,
        method: str | None = None,
        columns: Mapping[str, str | float] | None = None,
        level: float = 0.95,
        decimal: str = ".",
    ) -> "Settings":
        """Fill in the defaults, and raise for a setting that makes no sense."""
        if model is None:
            raise ValueError(f"name a model with --model: {', '.join(MODELS)}")
        spec = MODELS[choose(model, MODELS, "model")]
        prior = choose(prior, spec.priors, f"prior for the {model} model")
        method = choose(method, spec.priors[prior], f"method for the {prior} prior")
        for role in columns or {}:
            choose(role, spec.roles, f"role in the {model} model")
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, but got {level}")
        if decimal not in (".", ","):
            raise ValueError(f"the decimal mark must be . or , but got {decimal!r}")
        return cls(model, prior, method, columns or {}, level, decimal)


@dataclasses.dataclass(frozen=True)
class Job:
    """A run of the command line: the settings, and where the data come from and go to."""

    settings: Settings
    data: str
    out: str | None = None
    separator: str | None = None
    skip_rows: int = 0
    encoding: str = "utf-8"

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> "Job":
        """Build from the merged flags and config."""
        if "data" not in values:
            raise ValueError("name the data file, or a --config that does")
        if values.get("skip_rows", 0) < 0:
            raise ValueError("--skip-rows must not be negative")
        analysis = {field.name for field in dataclasses.fields(Settings)}
        settings = Settings.checked(**{name: value for name, value in values.items() if name in analysis})
        return cls(settings, **{name: value for name, value in values.items() if name not in analysis})


_CONFIG_TYPES: dict[str, type] = {
    **dict.fromkeys(("data", "out", "model", "prior", "method", "separator", "decimal", "encoding"), str),
    "columns": dict,
    "level": float,
    "skip_rows": int,
}


def load_config(path: Path) -> dict[str, Any]:
    """The settings in a TOML file, with its paths made relative to the file."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    values = {name.replace("-", "_"): value for name, value in document.items()}
    for name, value in values.items():
        kind = _CONFIG_TYPES[choose(name, _CONFIG_TYPES, f"setting in {path}")]
        if not isinstance(value, kind):
            raise ValueError(f"{name} in {path} must be of type {kind.__name__}, but got {value!r}")
    paths = {
        name: str(path.parent / values[name]) for name in ("data", "out") if values.get(name, "-") != "-"
    }
    return values | paths


def choose(name: str | None, choices: Iterable[str], what: str) -> str:
    """The name if it is one of the choices, or the first choice if there is no name."""
    known = list(choices)
    if name is not None and name not in known:
        raise ValueError(f"{name!r} is not a {what}{suggestion(name, known)}; choose from {', '.join(known)}")
    return known[0] if name is None else name


def suggestion(name: str, known: Iterable[str]) -> str:
    """A hint for a misspelt name, or nothing."""
    close = difflib.get_close_matches(str(name), list(known), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""
