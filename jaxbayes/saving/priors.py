"""Distributions in a document."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from jaxbayes import distributions as dist
from jaxbayes.distributions.centred import Centred
from jaxbayes.saving.fields import Document, Numbers, array, inside, one_of, parse, plain


def _name(kind: type) -> str:
    """Such as `student-t`."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", kind.__name__).lower()


def _parameters(kind: type[dist.Distribution]) -> tuple[str, ...]:
    """The fields that a document holds. There are none for a class that cannot be saved."""
    if issubclass(kind, dist.LocationScale):
        declared = {field.name for field in dataclasses.fields(kind)} == set(kind.parameter_ranges)
        return tuple(kind.parameter_ranges) if declared else ()
    if issubclass(kind, Centred):
        return "centre", "dispersion"
    return _OTHER_PARAMETERS.get(kind, ())


def _descendants(kind: type[dist.Distribution]) -> Iterator[type[dist.Distribution]]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


_OTHER_PARAMETERS: dict[type, tuple[str, ...]] = {
    dist.Conjugate: ("mean", "dispersion"),
    dist.MultivariateNormal: ("loc", "covariance"),
    dist.PointMass: ("loc",),
}
KINDS: dict[Any, Any] = {
    _name(kind): kind
    for kind in _descendants(dist.Distribution)
    if vars(dist).get(kind.__name__) is kind and kind is not dist.LocationScale and _parameters(kind)
}
"""The built-in priors that a document describes by their parameters."""

_RESERVED = {
    *KINDS,
    "mixture",
    "transformed",
    "two-stage",
    "line",
    "two-stage-line",
    "two-stage-dirichlet",
    "two-stage-multivariate-normal",
}


def _own_kinds() -> dict[str, type[dist.Distribution]]:
    """The program's own priors. A file can only choose among those that are defined: nothing is imported."""
    kinds = (kind for kind in _descendants(dist.LocationScale) if not kind.__module__.startswith("jaxbayes."))
    return {_name(kind): kind for kind in kinds if _parameters(kind) and _name(kind) not in _RESERVED}


def prior_document(prior: dist.Distribution) -> Document:
    """The family's name and its parameters."""
    if isinstance(prior, dist.Mixture):
        parts: Any = prior.components
        components = list(map(prior_document, parts)) if isinstance(parts, tuple) else prior_document(parts)
        return {"family": "mixture", "weights": plain(prior.weights), "components": components}
    if type(prior) is dist.Transformed:
        return {"family": "transformed", "link": prior.link, "base": prior_document(prior.base)}
    kind, name = type(prior), _name(type(prior))
    if KINDS.get(name) is kind or (name in _own_kinds() and _parameters(kind)):
        return {"family": name} | {field: plain(getattr(prior, field)) for field in _parameters(kind)}
    raise ValueError(f"a {type(prior).__name__} prior cannot be saved; docs/saving.md lists those that can")


class _Family(msgspec.Struct):
    family: str


class _Mixture(msgspec.Struct):
    weights: Numbers
    components: list[Document] | Document


class _Transformed(msgspec.Struct):
    link: str
    base: Document


@functools.cache
def _struct(names: tuple[str, ...]) -> type[msgspec.Struct]:
    return msgspec.defstruct("Parameters", [(name, Numbers) for name in names])


def read_prior(document: Document, place: str) -> dist.Distribution:
    """The inverse of `prior_document`. The values are checked as a constructor's are."""
    family = parse(document, _Family, place).family
    if family == "mixture":
        mixture = parse(document, _Mixture, place)
        with inside(place):
            return dist.Mixture(array("weights", mixture.weights), _read_components(mixture.components))
    if family == "transformed":
        transformed = parse(document, _Transformed, place)
        with inside(place):
            base: Any = read_prior(transformed.base, "base")  # whose class the constructor checks
            return dist.Transformed(base, transformed.link)
    kinds = KINDS if family in KINDS else KINDS | _own_kinds()
    kind: Any = kinds[one_of(f"{place}.family", family, [*kinds, "mixture", "transformed"])]
    saved = msgspec.structs.asdict(parse(document, _struct(_parameters(kind)), place))
    with inside(place):
        values = {name: np.asarray(array(name, numbers)) for name, numbers in saved.items()}
        if not issubclass(kind, dist.LocationScale):
            return (kind.from_centre if issubclass(kind, Centred) else kind)(*values.values())
        prior = kind.unchecked()  # its constructor may take other arguments than its fields
        prior._store(**values)
        return prior


def _read_components(parts: list[Document] | Document) -> list[dist.Distribution] | dist.Distribution:
    if isinstance(parts, list):
        return [read_prior(part, f"components[{i}]") for i, part in enumerate(parts)]
    return read_prior(parts, "components")
