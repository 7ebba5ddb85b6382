"""The distributions that `--prior` and `--noise` name."""

import math
from typing import Any

from jaxbayes import distributions
from jaxbayes.saving.priors import KINDS
from jaxbayes.tables.models.record import LAYOUT_OPTIONS, VECTOR_LAYOUT_OPTIONS, Model
from jaxbayes.tables.options.schema import CENTRED, Settings
from jaxbayes.tables.wording import numbers

NAMED: dict[str, Any] = {
    **KINDS,
    "point-normal": distributions.PointNormal,
    "point-laplace": distributions.PointLaplace,
    "adaptive": distributions.AdaptiveShrinkage,
    "nonparametric": distributions.Nonparametric,
}


def prior(model: Model, settings: Settings) -> Any:
    """What `fit` takes for `--prior`."""
    kind = NAMED[model.prior_names.get(settings.prior, settings.prior)]
    if settings.prior not in CENTRED:
        return kind
    layout = {name: x for name, x in settings.given.items() if name in LAYOUT_OPTIONS + VECTOR_LAYOUT_OPTIONS}
    if settings.log and "mode" in layout:
        layout["mode"] = math.log(layout["mode"])
    return kind(**layout)


def hyperprior(settings: Settings) -> Any:
    """What `fit` takes for `--hyperprior`."""
    if settings.hyperprior is None or settings.hyperprior_scale is None:
        return settings.hyperprior
    return NAMED[settings.hyperprior.removeprefix("half-")](scale=settings.hyperprior_scale)


def in_words(distribution: distributions.Distribution, omit: str = "") -> str:
    """Its parameters, such as `loc = 0, scale = 2`."""
    shown = {name: value for name, value in distribution.parameters().items() if name != omit}
    return ", ".join(f"{name} = {numbers(value)}" for name, value in shown.items())
