"""The distributions that `--prior` and `--noise` name."""

from typing import Any

from jaxbayes import distributions
from jaxbayes.saving.priors import KINDS
from jaxbayes.tables.result import numbers
from jaxbayes.tables.settings import CENTRED, LAYOUT_OPTIONS, Settings, Structure

# By the name, or by the model's and the prior's where the name alone is not enough.
NAMED: dict[str | tuple[str, str], Any] = {
    **KINDS,
    "point-normal": distributions.PointNormal,
    "point-laplace": distributions.PointLaplace,
    "adaptive": distributions.AdaptiveShrinkage,
    "nonparametric": distributions.Nonparametric,
    ("multivariate", "normal"): distributions.MultivariateNormal,
}


def prior(settings: Settings) -> Any:
    """What `fit` takes for `--prior`."""
    kind = NAMED.get((settings.model, settings.prior)) or NAMED[settings.prior]
    if settings.prior not in CENTRED:
        return kind
    given = settings.structure.given
    return kind(**{name: given[name] for name in given.keys() & LAYOUT_OPTIONS})


def hyperprior(structure: Structure) -> Any:
    """What `fit` takes for `--hyperprior`."""
    if structure.hyperprior_scale is None:
        return structure.hyperprior
    return NAMED[structure.hyperprior.removeprefix("half-")](scale=structure.hyperprior_scale)


def in_words(distribution: distributions.Distribution, omit: str = "") -> str:
    """Its parameters, such as `loc = 0, scale = 2`."""
    shown = {name: value for name, value in distribution.parameters().items() if name != omit}
    return ", ".join(f"{name} = {numbers(value)}" for name, value in shown.items())
