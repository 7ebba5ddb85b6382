"""The distributions that `--prior` and `--noise` name."""

from typing import Any

from jaxbayes import distributions
from jaxbayes.tables.result import numbers
from jaxbayes.tables.settings import Structure

# By the name, or by the model's and the prior's where the name alone is not enough.
NAMED: dict[str | tuple[str, str], Any] = {
    "beta": distributions.Beta,
    "gamma": distributions.Gamma,
    "normal": distributions.Normal,
    "student-t": distributions.StudentT,
    "cauchy": distributions.Cauchy,
    "laplace": distributions.Laplace,
    "logistic": distributions.Logistic,
    "horseshoe": distributions.Horseshoe,
    "dirichlet": distributions.Dirichlet,
    "inverse-gamma": distributions.InverseGamma,
    ("multivariate", "normal"): distributions.MultivariateNormal,
}


def hyperprior(structure: Structure) -> Any:
    """What `fit` takes for `--hyperprior`."""
    if structure.hyperprior_scale is None:
        return structure.hyperprior
    return NAMED[structure.hyperprior.removeprefix("half-")](scale=structure.hyperprior_scale)


def in_words(distribution: distributions.Distribution, omit: str = "") -> str:
    """Its parameters, such as `loc = 0, scale = 2`."""
    shown = {name: value for name, value in distribution.parameters().items() if name != omit}
    return ", ".join(f"{name} = {numbers(value)}" for name, value in shown.items())
