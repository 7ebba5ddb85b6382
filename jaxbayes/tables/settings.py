"""What a user can ask for. This module imports neither JAX nor Polars, so `--help` is quick."""

import contextlib
import dataclasses
import difflib
import itertools
import math
import numbers
import textwrap
from collections.abc import Iterable, Mapping, Sized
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
    """Which of the settings in `Structure` it takes. Any model takes `keep`."""
    stand_ins: Mapping[str, str] = {}
    """Roles that `--column` can name in place of one of the `numbers`, which then follows from them."""

    @property
    def roles(self) -> tuple[str, ...]:
        """Every role that a column can play."""
        return (*(self.labels or ("group",)), *self.numbers, *self.optional)

    @property
    def usage(self) -> str:
        """Its entry in the command line's help."""
        numbers = [" or ".join(self.ways_to_give(role)) for role in self.numbers]
        columns = [*self.labels, *numbers, *(f"[{role}]" for role in self.optional)]
        lines = [f"columns: {', '.join(columns)}"]
        for methods, priors in itertools.groupby(self.priors, self.priors.__getitem__):
            lines.append(f"prior {', '.join(priors)}: by {', '.join(methods)}")
        return f"\n{'':15}".join(
            textwrap.fill(line, 80, subsequent_indent=" " * 21, break_on_hyphens=False) for line in lines
        )

    def ways_to_give(self, role: str) -> list[str]:
        """The role, and its stand-ins."""
        return [role, *(other for other, usual in self.stand_ins.items() if usual == role)]

    def given_as(self, role: str, columns: Mapping[str, Any]) -> str:
        """The stand-in that the columns name for a role, or else the role itself."""
        given = [way for way in self.ways_to_give(role) if way in columns]
        if len(given) > 1:
            raise ValueError(f"name a column for {given[0]} or for {given[1]}, not both")
        return given[0] if given else role

    def can_do_without(self, role: str) -> bool:
        """Whether the role may be switched off."""
        return role in self.optional or self.wildcard_covers(role) or (role == "group" and not self.labels)

    def wildcard_covers(self, role: str) -> bool:
        """Whether the role is one of a series, such as cov_2."""
        return any(role.startswith(known[:-1]) for known in self.optional if known.endswith("*"))


_HEAVY_TAILED = ("student-t", "cauchy", "laplace", "horseshoe")
CENTRED = ("point-normal", "point-laplace", "adaptive")
LEARNED = (*CENTRED, "nonparametric")
_TWO_STAGE = (
    "hyperprior",
    "hyperprior_scale",
    "covariates",
    "categorical",
    "trend",
    "spread",
    "predict",
    "at",
)
_LAYOUT = ("null_penalty", "mode", "fit_mode", "components")
_VECTOR_LAYOUT = ("principal_components", "fit_correlation")
LAYOUT_OPTIONS = (*_LAYOUT, *_VECTOR_LAYOUT)
MODELS = {
    "binomial": Model(
        ("successes", "trials"),
        {"beta": ("bayes", "ml"), "nonparametric": ("bayes", "ml")},
        optional=("frequency",),
        options=("threshold", *_TWO_STAGE),
    ),
    "poisson": Model(
        ("count", "exposure"),
        {"gamma": ("bayes", "ml"), "nonparametric": ("bayes", "ml")},
        optional=("frequency",),
        options=("threshold", *_TWO_STAGE),
    ),
    "normal": Model(
        ("estimate", "se"),
        {"normal": ("bayes", "ml", "reml")}
        | dict.fromkeys(_HEAVY_TAILED, ("bayes", "ml"))
        | dict.fromkeys(LEARNED, ("bayes", "ml")),
        optional=("df", "frequency"),
        options=("threshold", *_TWO_STAGE, *_LAYOUT),
        stand_ins={"variance": "se", "t": "se"},
    ),
    "location": Model(
        ("value",),
        dict.fromkeys(("normal", *_HEAVY_TAILED), ("bayes", "ml")) | dict.fromkeys(LEARNED, ("bayes", "ml")),
        labels=("group",),
        options=("threshold", "noise", "noise_df", "noise_scale", "hyperprior", "hyperprior_scale", *_LAYOUT),
    ),
    "multinomial": Model(
        ("count",),
        {"dirichlet": ("bayes", "ml")},
        labels=("group", "category"),
        options=("threshold", "hyperprior", "hyperprior_scale"),
    ),
    "variance": Model(
        ("variance", "df"),
        {"inverse-gamma": ("bayes", "ml", "moments")},
        optional=("frequency",),
        options=("threshold", *_TWO_STAGE),
        stand_ins={"se": "variance"},
    ),
    "multivariate": Model(
        ("estimate",),
        {"normal": ("bayes", "ml"), "adaptive": ("bayes", "ml")},
        labels=("group", "outcome"),
        optional=("se", "cov_*", "df"),
        options=("threshold", "null_penalty", "mode", *_VECTOR_LAYOUT),
    ),
    "credibility": Model(
        ("value",),
        {"none": ("unbiased", "ohlsson", "iterative")},
        labels=("group",),
        optional=("weight", "tariff"),
        options=("nest", "covariates", "intercept", "at"),
        stand_ins={"total": "value"},
    ),
}
INTERCEPTS = ("origin", "barycentre")
NOISES = ("student-t", "normal", "cauchy", "laplace", "logistic")
COMPONENTS = ("normal", "uniform", "half-uniform")
NOISE_DF = 4.0
HYPERPRIORS = ("uniform-shrinkage", "flat", "half-cauchy", "half-normal")


class Structure(NamedTuple):
    """The settings that only some models take."""

    nest: tuple[str, ...] = ()
    """The columns of the levels above the groups, top first."""
    covariates: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    """The covariates whose values are labels, even if they look like numbers."""
    trend: tuple[str, ...] = ()
    """The covariates whose effect is a smooth curve."""
    spread: tuple[str, ...] = ()
    """The covariates that move the prior's spread too."""
    hyperprior: Any = None
    """A name, or anything else that `fit` takes."""
    hyperprior_scale: float | None = None
    intercept: str | None = None
    at: Mapping[str, float | str] | None = None
    """The covariates at which to predict."""
    predict: bool = False
    """Whether to add a row for a new group."""
    keep: tuple[str, ...] = ()
    """The columns to copy to the result."""
    noise: str | None = None
    noise_df: float | None = None
    noise_scale: float | None = None
    """It is fitted unless it is given."""
    null_penalty: float | None = None
    mode: float | None = None
    fit_mode: bool = False
    components: str | None = None
    principal_components: int | None = None
    fit_correlation: bool = False
    threshold: float | None = None

    @classmethod
    def checked(cls, model: str, given: Mapping[str, Any]) -> Structure:
        """Raise for a setting that the model does not take, or that makes no sense."""
        values = {name: _converted(name, value) for name, value in given.items() if _is_set(value)}
        if foreign := values.keys() - {"keep", *MODELS[model].options}:
            raise ValueError(f"the {model} model takes no {_flag(min(foreign))}")
        if {"mode", "fit_mode"} <= values.keys():
            raise ValueError("give --mode or --fit-mode, not both")
        structure = cls(**values)
        name = structure.hyperprior
        scaled = isinstance(name, str) and choose(name, HYPERPRIORS, "hyperprior").startswith("half-")
        if scaled != (structure.hyperprior_scale is not None):
            raise ValueError(
                "--hyperprior-scale goes with --hyperprior half-cauchy or half-normal, which need it"
            )
        if choose(structure.noise, NOISES, "kind of noise") != "student-t" and structure.noise_df:
            raise ValueError("--noise-df is for student-t noise")
        choose(structure.components, COMPONENTS, "kind of component")
        choose(structure.intercept, INTERCEPTS, "place for the intercept")
        named = structure.covariates + structure.categorical + structure.trend + structure.spread
        covariates, at = tuple(dict.fromkeys(named)), structure.at
        if not covariates and (needless := values.keys() & {"intercept", "at"}):
            raise ValueError(f"--{min(needless)} needs --covariate")
        if (at or structure.predict) and set(at or ()) != set(covariates):
            raise ValueError(f"--at needs one value for each covariate: {', '.join(covariates)}")
        predict = structure.predict or (at is not None and "predict" in MODELS[model].options)
        return structure._replace(covariates=covariates, predict=predict)

    @property
    def given(self) -> dict[str, Any]:
        """The settings that differ from their defaults."""
        return {name: value for name, value in self._asdict().items() if _is_set(value)}


def _is_set(value: Any) -> bool:
    return len(value) > 0 if isinstance(value, Sized) else value is not None and value is not False


def _flag(name: str) -> str:
    return "--" + (name.removesuffix("s") if name == "covariates" else name).replace("_", "-")


def _converted(name: str, value: Any) -> Any:
    """A setting in the type that `Structure` holds."""
    if SETTING_TYPES.get(name) is list:
        names = (value,) if isinstance(value, str) else tuple(value)
        if not all(isinstance(column, str) for column in names) or len(set(names)) < len(names):
            raise ValueError(f"{name} must be distinct column names, but got {list(names)}")
        return names
    if SETTING_TYPES.get(name) is int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 0:
            raise ValueError(f"{_flag(name)} must be a count, but got {value!r}")
        return int(value)
    if SETTING_TYPES.get(name) is float:
        value = finite_number(_flag(name), value)
        if name == "null_penalty" and value < 0:
            raise ValueError("--null-penalty must not be negative")
        if name in ("noise_df", "noise_scale", "hyperprior_scale") and value <= 0:
            raise ValueError(f"{_flag(name)} must be positive, but got {value:g}")
    return value


def means_none(name: str | float | None) -> bool:
    """Whether `--column` gives this to switch a role off."""
    return str(name).strip().lower() in ("", "none")


def finite_number(flag: str, value: Any) -> float:
    """The value of a flag, as a number."""
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(number := float(value)):
            return number
    raise ValueError(f"{flag} must be a finite number, but got {value!r}")


@dataclasses.dataclass(frozen=True)
class Settings:
    """How to analyse a table. Those that differ only in columns are equal, and share compiled code."""

    model: str
    prior: str
    method: str
    columns: Mapping[str, str | float] = dataclasses.field(compare=False, repr=False)
    level: float
    structure: Structure
    by: str | None = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def checked(
        cls,
        model: str | None = None,
        prior: str | None = None,
        method: str | None = None,
        columns: Mapping[str, str | float | None] | None = None,
        level: float = 0.95,
        by: str | None = None,
        **structure: Any,
    ) -> Settings:
        """Fill in the defaults, and raise for a setting that makes no sense."""
        if model is None:
            raise ValueError(f"name a model with --model: {', '.join(MODELS)}")
        spec = MODELS[choose(model, MODELS, "model")]
        prior = choose(prior, spec.priors, f"prior for the {model} model")
        owner = f"{model} model" if prior == "none" else f"{prior} prior"
        options = Structure.checked(model, structure)
        if model == "credibility" and options.covariates and options.intercept != "barycentre":
            method = method or "iterative"  # Hachemeister's own estimator of a full covariance
        if options.hyperprior is not None:
            if prior in LEARNED:
                raise ValueError(f"the {prior} prior takes no --hyperprior")
            if method not in (None, "bayes"):
                raise ValueError(f"--hyperprior is for --method bayes, not {method}")
            method = "bayes"
        method = choose(method, spec.priors[prior], f"method for the {owner}")
        if options.covariates and prior != (usual := next(iter(spec.priors))):
            raise ValueError(f"--covariate needs the {usual} prior, not {prior}")
        for name in options.given.keys() & LAYOUT_OPTIONS:
            if prior not in (suited := CENTRED if name in ("mode", "fit_mode") else ("adaptive",)):
                raise ValueError(f"{_flag(name)} is for --prior {' or '.join(suited)}, not {prior}")
        named = {role: "" if name is None else name for role, name in (columns or {}).items()}
        for role in named:
            if not spec.wildcard_covers(role):
                choose(role, [*spec.roles, *spec.stand_ins], f"role in the {model} model")
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, but got {level}")
        return cls(model, prior, method, named, level, options, by)

    @property
    def has_plain_prior(self) -> bool:
        """Whether the prior is the model's default, without covariates."""
        return self.prior == next(iter(MODELS[self.model].priors)) and not self.structure.covariates

    @property
    def is_two_stage(self) -> bool:
        """Whether the fit is a posterior of a few hyperparameters."""
        return self.method == "bayes" and self.prior not in LEARNED

    @property
    def has_error_rates(self) -> bool:
        """Whether the result has `lfsr` and its kin."""
        return self.prior in LEARNED and self.model not in ("binomial", "poisson")


SETTING_TYPES: dict[str, type] = {
    **dict.fromkeys(("model", "prior", "method", "by", "intercept", "noise", "hyperprior"), str),
    **dict.fromkeys(("columns", "at"), dict),
    **dict.fromkeys(("nest", "covariates", "categorical", "trend", "spread", "keep"), list),
    **dict.fromkeys(("level", "noise_df", "noise_scale", "hyperprior_scale"), float),
    **dict.fromkeys(("null_penalty", "mode", "threshold"), float),
    **dict.fromkeys(("fit_mode", "fit_correlation", "predict"), bool),
    "components": str,
    "principal_components": int,
}


def require_types(values: Mapping[str, Any], types: Mapping[str, type], place: object) -> None:
    """Raise for a setting in a file that is unknown, or of the wrong type."""
    for name, value in values.items():
        kind = types[choose(name, types, f"setting in {place}")]
        if type(value) is not kind and (type(value), kind) != (int, float):
            raise ValueError(f"{name} in {place} must be of type {kind.__name__}, but got {value!r}")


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
