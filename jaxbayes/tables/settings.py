"""What a user can ask for. This module imports neither JAX nor Polars, so `--help` is quick."""

import contextlib
import dataclasses
import difflib
import math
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
    optional: tuple[str, ...] = ()
    """Numbers that it reads if they are there. `cov_*` stands for every name that starts so."""
    options: tuple[str, ...] = ()
    """Which of the settings in `Structure` it takes."""

    @property
    def roles(self) -> tuple[str, ...]:
        """Every role that a column can play."""
        return (*(self.labels or ("group",)), *self.numbers, *self.optional)

    @property
    def usage(self) -> str:
        """One line for the command line's help."""
        columns = [*self.labels, *self.numbers, *(f"[{role}]" for role in self.optional)]
        priors = ", ".join(f"{prior} ({', '.join(methods)})" for prior, methods in self.priors.items())
        return f"columns: {', '.join(columns)}; prior: {priors}"

    def wildcard_covers(self, role: str) -> bool:
        """Whether the role is one of a series, such as cov_2."""
        return any(role.startswith(known[:-1]) for known in self.optional if known.endswith("*"))


MODELS = {
    "binomial": Model(("successes", "trials"), {"beta": ("ml",)}),
    "poisson": Model(("count", "exposure"), {"gamma": ("ml",)}),
    "normal": Model(("estimate", "se"), {"normal": ("ml", "reml")}),
    "multinomial": Model(("count",), {"dirichlet": ("ml",)}, labels=("group", "category")),
    "variance": Model(("variance", "df"), {"inverse-gamma": ("ml", "moments")}),
    "multivariate": Model(
        ("estimate",), {"normal": ("ml",)}, labels=("group", "outcome"), optional=("se", "cov_*")
    ),
    "credibility": Model(
        ("value",),
        {"none": ("unbiased", "ohlsson", "iterative")},
        labels=("group",),
        optional=("weight", "tariff"),
        options=("nest", "covariates", "intercept", "at"),
    ),
}
INTERCEPTS = ("barycentre", "origin")


class Structure(NamedTuple):
    """The settings that only some models take."""

    nest: tuple[str, ...] = ()
    """The columns of the levels above the groups, top first."""
    covariates: tuple[str, ...] = ()
    intercept: str | None = None
    at: Mapping[str, float] | None = None
    """The covariates at which to predict."""

    @classmethod
    def checked(cls, model: str, given: Mapping[str, Any]) -> "Structure":
        """Raise for a setting that the model does not take, or that makes no sense."""
        values = {name: value for name, value in given.items() if value is not None and len(value)}
        for name in values.keys() - MODELS[model].options:
            raise ValueError(f"the {model} model takes no --{name.removesuffix('s')}")
        for name in values.keys() & {"nest", "covariates"}:
            names = values[name] = (values[name],) if isinstance(values[name], str) else tuple(values[name])
            if not all(isinstance(column, str) for column in names) or len(set(names)) < len(names):
                raise ValueError(f"{name} must be distinct column names, but got {list(names)}")
        structure = cls(**values)
        if not structure.covariates and (needless := values.keys() & {"intercept", "at"}):
            raise ValueError(f"--{min(needless)} needs --covariate")
        choose(structure.intercept, INTERCEPTS, "place for the intercept")
        if structure.at is not None:
            if structure.at.keys() != set(structure.covariates):
                raise ValueError(
                    f"--at needs one value for each covariate: {', '.join(structure.covariates)}"
                )
            return structure._replace(
                at={name: _number(name, structure.at[name]) for name in structure.covariates}
            )
        return structure


def _number(name: str, value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(number := float(value)):
            return number
    raise ValueError(f"--at {name} must be a finite number, but got {value!r}")


@dataclasses.dataclass(frozen=True)
class Settings:
    """How to analyse a table."""

    model: str
    prior: str
    method: str
    columns: Mapping[str, str | float]
    level: float
    decimal: str
    structure: Structure

    @classmethod
    def checked(
        cls,
        model: str | None = None,
        prior: str | None = None,
        method: str | None = None,
        columns: Mapping[str, str | float] | None = None,
        level: float = 0.95,
        decimal: str = ".",
        **structure: Any,
    ) -> "Settings":
        """Fill in the defaults, and raise for a setting that makes no sense."""
        if model is None:
            raise ValueError(f"name a model with --model: {', '.join(MODELS)}")
        spec = MODELS[choose(model, MODELS, "model")]
        prior = choose(prior, spec.priors, f"prior for the {model} model")
        owner = f"{model} model" if prior == "none" else f"{prior} prior"
        method = choose(method, spec.priors[prior], f"method for the {owner}")
        for role in columns or {}:
            if not spec.wildcard_covers(role):
                choose(role, spec.roles, f"role in the {model} model")
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, but got {level}")
        if decimal not in (".", ","):
            raise ValueError(f"the decimal mark must be . or , but got {decimal!r}")
        return cls(model, prior, method, columns or {}, level, decimal, Structure.checked(model, structure))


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
        analysis = {field.name for field in dataclasses.fields(Settings)} | set(Structure._fields)
        settings = Settings.checked(**{name: value for name, value in values.items() if name in analysis})
        return cls(settings, **{name: value for name, value in values.items() if name not in analysis})


_CONFIG_TYPES: dict[str, type] = {
    **dict.fromkeys(("data", "out", "model", "prior", "method", "separator", "decimal", "encoding"), str),
    "columns": dict,
    "nest": list,
    "covariates": list,
    "intercept": str,
    "at": dict,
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
