"""Every model, and the settings that each accepts."""

from collections.abc import Mapping
from typing import Any

from jaxbayes.tables.models import (
    amounts,
    counts,
    credibility,
    location,
    mixed,
    multinomial,
    multivariate,
    normal,
)
from jaxbayes.tables.models.record import LAYOUT_OPTIONS, VECTOR_LAYOUT_OPTIONS, Model
from jaxbayes.tables.options.fields import checked, options
from jaxbayes.tables.options.schema import CENTRED, DECISION_OPTIONS, LEARNED, Settings
from jaxbayes.tables.wording import choose

MODELS = {
    "binomial": counts.BINOMIAL,
    "poisson": counts.POISSON,
    "negative-binomial": counts.NEGATIVE_BINOMIAL,
    "normal": normal.NORMAL,
    "gamma": amounts.GAMMA,
    "variance": amounts.VARIANCE,
    "location": location.LOCATION,
    "multinomial": multinomial.MULTINOMIAL,
    "multivariate": multivariate.MULTIVARIATE,
    "credibility": credibility.CREDIBILITY,
}
MODELS |= {name: model for name, model in mixed.MODELS.items() if name not in MODELS}
_COMMON = {"model", "prior", "method", "columns", "level", "by", "keep", "per_row", "missing", "all_rows"}


def model_of(settings: Settings) -> Model:
    """With a formula, the model's mixed form, if it has one."""
    model = MODELS[choose(settings.model, MODELS, "model")]
    return model if settings.formula is None else mixed.MODELS.get(settings.model, model)


def checked_settings(values: Mapping[str, Any], place: str | None = None) -> Settings:
    """Fill in the defaults, and raise for a setting that makes no sense."""
    values = dict(values)
    if values.get("model") is None:
        raise ValueError(f"name a model with --model: {', '.join(MODELS)}")
    # In Python, a hyperprior may also be anything that `fit` takes.
    own = {} if isinstance(values.get("hyperprior", ""), str) else {"hyperprior": values.pop("hyperprior")}
    settings = Settings(**checked(options(Settings), values, place), **own)
    model = model_of(settings)
    if foreign := settings.given.keys() - {*_COMMON, *DECISION_OPTIONS, *model.options}:
        form = " with a formula" * ("formula" in model.options)
        raise ValueError(f"the {settings.model} model{form} takes no {_flag(min(foreign))}")
    settings = _with_prior_and_method(model, model.complete(_with_covariates(model, settings)))
    _require_consistent(settings)
    settings = _with_decisions(settings)
    for role in settings.columns:
        if not model.wildcard_covers(role):
            choose(role, [*model.roles, *model.stand_in_roles], f"role in the {settings.model} model")
    return settings.replace(columns={role: "" if x is None else x for role, x in settings.columns.items()})


def _with_covariates(model: Model, settings: Settings) -> Settings:
    named = settings.covariates + settings.categorical + settings.trend + settings.spread
    covariates = tuple(dict.fromkeys(named))
    if not covariates and (needless := settings.given.keys() & {"intercept", "at"}):
        raise ValueError(f"--{min(needless)} needs --covariate")
    if (settings.at or settings.predict) and set(settings.at) != set(covariates):
        raise ValueError(f"--at needs one value for each covariate: {', '.join(covariates)}")
    if settings.per_row and (settings.at or settings.predict):
        raise ValueError("--per-row gives only the input's rows; to predict another, add it without data")
    predict = settings.predict or (bool(settings.at) and "predict" in model.options)
    return settings.replace(covariates=covariates, predict=predict)


def _with_prior_and_method(model: Model, settings: Settings) -> Settings:
    prior = choose(settings.prior or None, model.priors, f"prior for the {settings.model} model")
    if settings.hyperprior is not None and prior in LEARNED:
        raise ValueError(f"the {prior} prior takes no --hyperprior")
    if settings.hyperprior is not None and settings.method not in ("", "bayes"):
        raise ValueError(f"--hyperprior is for --method bayes, not {settings.method}")
    owner = f"{settings.model} model" if prior == "none" else f"{prior} prior"
    method = choose(settings.method or None, model.priors[prior], f"method for the {owner}")
    if settings.covariates and prior != (usual := next(iter(model.priors))):
        raise ValueError(f"--covariate needs the {usual} prior, not {prior}")
    return settings.replace(prior=prior, method=method)


def _with_decisions(settings: Settings) -> Settings:
    has_hits, ranks = settings.hits is not None, settings.ranks or settings.top is not None
    if settings.formula and settings.per_row and (has_hits or ranks or settings.loss):
        raise ValueError(
            "with a formula, --hits, --loss and --ranks are for a fit's effects, not for --per-row or apply"
        )
    if has_hits and settings.per_row:
        raise ValueError("--hits lists groups, and --per-row all the input's rows; give one of them")
    if settings.against_mean and not (has_hits or settings.loss):
        raise ValueError("--against-mean needs --hits or --loss")
    if settings.side and not (has_hits or settings.loss or ranks):
        raise ValueError("--side needs --hits, --loss or --ranks")
    if "hits" in settings.total and not has_hits:
        raise ValueError("a total of the hits needs --hits")
    if settings.top and settings.top > 1 and not settings.top.is_integer():
        raise ValueError(f"--top must be a whole number or a share below 1, but got {settings.top:g}")
    return settings.replace(ranks=ranks)


def _require_consistent(settings: Settings) -> None:
    given = settings.given
    if {"mode", "fit_mode"} <= given.keys():
        raise ValueError("give --mode or --fit-mode, not both")
    for name in ("threshold", "mode") if settings.log else ():
        if given.get(name, 1) <= 0:
            raise ValueError(f"with --log, --{name} is a ratio and must be positive, but got {given[name]:g}")
    if (settings.hyperprior in ("half-cauchy", "half-normal")) != (settings.hyperprior_scale is not None):
        raise ValueError(
            "--hyperprior-scale goes with --hyperprior half-cauchy or half-normal, which need it"
        )
    for name in given.keys() & {*LAYOUT_OPTIONS, *VECTOR_LAYOUT_OPTIONS}:
        if settings.prior not in (suited := CENTRED if name in ("mode", "fit_mode") else ("adaptive",)):
            raise ValueError(f"{_flag(name)} is for --prior {' or '.join(suited)}, not {settings.prior}")


def _flag(name: str) -> str:
    return options(Settings)[name].flag
