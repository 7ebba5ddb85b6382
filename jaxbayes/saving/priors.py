"""Distributions in a document."""

from typing import Any

import numpy as np

from jaxbayes import distributions as dist
from jaxbayes.core.rules import InvalidValueError
from jaxbayes.distributions.centred import Centred
from jaxbayes.saving.fields import Fields, plain

_CONJUGATE, _LOCATION = ("centre", "dispersion"), ("loc", "scale")
KINDS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "beta": (dist.Beta, _CONJUGATE),
    "beta-prime": (dist.BetaPrime, _CONJUGATE),
    "gamma": (dist.Gamma, _CONJUGATE),
    "inverse-gamma": (dist.InverseGamma, _CONJUGATE),
    "dirichlet": (dist.Dirichlet, _CONJUGATE),
    "conjugate": (dist.Conjugate, ("mean", "dispersion")),
    "normal": (dist.Normal, _LOCATION),
    "student-t": (dist.StudentT, ("df", *_LOCATION)),
    "cauchy": (dist.Cauchy, _LOCATION),
    "laplace": (dist.Laplace, _LOCATION),
    "logistic": (dist.Logistic, _LOCATION),
    "exponential-power": (dist.ExponentialPower, ("power", *_LOCATION)),
    "horseshoe": (dist.Horseshoe, _LOCATION),
    "multivariate-normal": (dist.MultivariateNormal, ("loc", "covariance")),
    "point-mass": (dist.PointMass, ("loc",)),
}


def prior_document(prior: Any) -> dict[str, Any]:
    """The family's name and its parameters."""
    if isinstance(prior, dist.Mixture):
        parts: Any = prior.components
        components = list(map(prior_document, parts)) if isinstance(parts, tuple) else prior_document(parts)
        return {"family": "mixture", "weights": plain(prior.weights), "components": components}
    if type(prior) is dist.Transformed:
        return {"family": "transformed", "link": prior.link, "base": prior_document(prior.base)}
    for name, (kind, parameters) in KINDS.items():
        if type(prior) is kind:
            return {"family": name} | {
                parameter: plain(getattr(prior, parameter)) for parameter in parameters
            }
    raise ValueError(f"a {type(prior).__name__} prior cannot be saved; docs/saving.md lists those that can")


def read_prior(document: Fields) -> Any:
    """The inverse of `prior_document`. The constructors check the values."""
    try:
        return _built(document)
    except InvalidValueError as error:
        raise ValueError(f"{document.place}.{error}") from None


def _built(document: Fields) -> Any:
    name = document.field("family").one_of([*KINDS, "mixture", "transformed"])
    if name == "mixture":
        parts = document.field("components")
        components = (
            list(map(read_prior, parts.entries())) if type(parts.value) is list else read_prior(parts)
        )
        return dist.Mixture(document.field("weights").numbers(), components)
    if name == "transformed":
        return dist.Transformed(read_prior(document.field("base")), document.field("link").of_type(str))
    kind, parameters = KINDS[name]
    build = kind.from_centre if issubclass(kind, Centred) else kind
    return build(*(np.asarray(document.field(parameter).numbers()) for parameter in parameters))
