"""`posterior` and `log_marginal`, which choose the engine that suits a likelihood and a prior."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import numpy as np

from jaxbayes import distributions, likelihoods
from jaxbayes.core.layout import align
from jaxbayes.core.precision import public
from jaxbayes.core.records import is_traced, row_shapes
from jaxbayes.core.shapes import explained, require_broadcastable
from jaxbayes.core.status import warn_if_unreliable
from jaxbayes.distributions import Conjugate, Distribution, PointMass
from jaxbayes.distributions.abstract_mixture import AbstractMixture
from jaxbayes.distributions.mixture_block import MixtureBlock
from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.inference.engines.conjugate import ConjugatePosterior, NormalVectorPosterior, PointPosterior
from jaxbayes.inference.engines.laplace import LaplacePosterior
from jaxbayes.inference.engines.mixture import MixturePosterior
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.inference.engines.quadrature import QuadraturePosterior
from jaxbayes.inference.engines.scale_mixture import ScaleMixturePosterior
from jaxbayes.inference.engines.uniform import UniformPosterior
from jaxbayes.inference.engines.updated import UpdatedPosterior
from jaxbayes.inference.engines.vector_component import VectorComponent
from jaxbayes.likelihoods import Likelihood
from jaxbayes.likelihoods.updating import SelfUpdating

_OK = np.int32(0)


class FastPair(NamedTuple):
    """An engine for particular likelihoods and priors."""

    suits: Callable[[Likelihood, Distribution], bool]
    engine: type[Posterior]
    only_in_mixtures: bool = False


def _pair(likelihood: type, density: type) -> Callable[[Likelihood, Distribution], bool]:
    """A subclass of the prior may have another density, so it does not count."""
    return lambda data, prior: isinstance(data, likelihood) and type(prior) is density


FAST_PAIRS = (
    FastPair(_pair(likelihoods.Normal, distributions.Laplace), LaplacePosterior),
    FastPair(_pair(likelihoods.Normal, distributions.Uniform), UniformPosterior),
    FastPair(ScaleMixturePosterior.suits, ScaleMixturePosterior),
    FastPair(_pair(likelihoods.MultivariateNormal, distributions.MultivariateNormal), VectorComponent, True),
)
"""The first that suits a pair replaces the general engine."""


def posterior(data: Likelihood, prior: Distribution) -> Posterior:
    """The posterior of each row's parameter under a known prior. Rows are independent.

    Args:
        data: the rows, with their sampling model.
        prior: a distribution, whose batch broadcasts against the rows.

    Example:
        >>> jb.posterior(likelihoods.Binomial([0, 7], [8, 8]), dist.Beta(1, 1)).mean
        array([0.1, 0.8])
    """
    return posterior_after_fit(data, prior, _OK)


def log_marginal(data: Likelihood, prior: Distribution) -> jax.Array:
    """The log density of each row's data, with its parameter integrated out over the prior.

    Args:
        data: the rows, with their sampling model.
        prior: a distribution, whose batch broadcasts against the rows.

    Example:
        >>> np.exp(jb.log_marginal(likelihoods.Binomial([0, 1, 4], 4), dist.Beta(1, 1))).round(3)
        array([0.2, 0.2, 0.2])
    """
    values, status = uncomputed_posterior(data, prior).marginal_alone()
    warn_if_unreliable(status)
    return values


def posterior_after_fit(
    data: Likelihood,
    prior: Distribution,
    status: jax.Array | np.int32,
    kind: type[Posterior] | None = None,
    **fields: Any,
) -> Posterior:
    """`posterior`, for a prior that a fit gave. A batch of fits has its axes in front.

    `fields` are the further ones of this `kind` of engine.
    """
    result = uncomputed_posterior(data, prior, status, kind)
    if fields:
        result = result.replace(**align(fields, len(result.batch_shape), np.ndim(status)))
    result = result.completed()
    if result.approximate and not is_traced(result):
        warn_if_unreliable(result.status & ~result.fit_status)
    return result


def require_likelihood(data: Likelihood) -> None:
    """Raise unless the data come with their sampling model."""
    if not isinstance(data, Likelihood):
        raise TypeError(f"data must come from jaxbayes.likelihoods, but got {_full_name(data)}")


def refuse_likelihood_as_prior(prior: object) -> None:
    """Some names, such as `Normal` and `Gamma`, are in both modules."""
    if issubclass(prior if isinstance(prior, type) else type(prior), Likelihood):
        raise TypeError(f"prior must come from jaxbayes.distributions, but got {_full_name(prior)}")


def _full_name(value: object) -> str:
    """That of its class, under the module that users import it from."""
    if isinstance(value, type):
        return f"the class {_class_name(value)} itself"
    return "a posterior" if isinstance(value, Posterior) else _class_name(type(value))


def _class_name(kind: type) -> str:
    homes = (x.__name__ for x in (distributions, likelihoods) if vars(x).get(kind.__name__) is kind)
    return f"{next(homes, kind.__module__)}.{kind.__name__}".removeprefix("builtins.")


def require_quadrature(data: Likelihood, prior: Distribution) -> None:
    """Raise unless a pair that is not conjugate can be integrated."""
    names = type(prior).__name__, type(data).__name__
    if data.event_shape or prior.event_shape or isinstance(prior, Conjugate):
        raise ValueError("{} is not the conjugate prior of {} data".format(*names))
    if not data.support.covers(prior.support):
        raise ValueError(
            f"a {names[0]} prior lies on {prior.support}, but the parameter of {names[1]} data lies in "
            f"{data.support}; for a prior on its log or logit, use Transformed"
        )


def uncomputed_posterior(
    data: Likelihood,
    prior: Distribution,
    status: Any = _OK,
    kind: type[Posterior] | None = None,
    *,
    component: bool = False,
) -> Posterior:
    """The data and the prior, lined up in the engine that suits them, or in this `kind` of engine.

    `component` says that the prior is part of a mixture.
    """
    require_likelihood(data)
    if not isinstance(prior, Distribution):
        refuse_likelihood_as_prior(prior)
        hint = "; to estimate its parameters, use fit" if isinstance(prior, type) else ""
        raise TypeError(f"prior must be a distribution, such as Beta(1, 1), but got {prior!r}{hint}")
    if isinstance(prior, Posterior):
        prior = prior.distribution
    assemble = functools.partial(_assemble, fit_ndim=np.ndim(status), kind=kind, component=component)
    result = public(assemble)(data, prior)
    require_broadcastable(
        row_shapes(result),
        lambda: f"data of shape {data.batch_shape} do not broadcast with priors of shape {prior.batch_shape}",
    )
    padding = (1,) * (len(result.batch_shape) - np.ndim(status))
    return result.replace(fit_status=status.reshape(np.shape(status) + padding))


def component_marginals(data: Likelihood, prior: MixtureBlock) -> list[jax.Array]:
    """For flat rows, the log marginal under each of a mixture's components, and its flags."""
    return MixturePosterior.unchecked(prior=None, engine_for=uncomputed_posterior).component_marginals(
        data, prior
    )


def _assemble(
    data: Likelihood, prior: Distribution, fit_ndim: int, kind: type[Posterior] | None, component: bool
) -> Posterior:
    data = data.reduced()
    if isinstance(prior, AbstractMixture):
        kind = kind or MixturePosterior
    elif isinstance(prior, PointMass):
        kind = PointPosterior
    elif (conjugate := data.conjugate(prior)) is not None:
        vector = UpdatedPosterior if isinstance(data, SelfUpdating) else NormalVectorPosterior
        kind, prior = ConjugatePosterior if isinstance(data, ExponentialLikelihood) else vector, conjugate
    else:
        require_quadrature(data, prior)
        kind = QuadraturePosterior
    if kind is not ConjugatePosterior:
        pairs = (pair for pair in FAST_PAIRS if component or not pair.only_in_mixtures)
        kind = next((pair.engine for pair in pairs if pair.suits(data, prior)), kind)
    shapes = data.event_shape, prior.event_shape
    with explained(lambda: "a row of data has shape {}, but the prior's has {}".format(*shapes)):
        chex.assert_equal(*shapes)
    ndim = max(len(data.batch_shape), len(prior.batch_shape))
    fields = {
        "data": align(data, ndim),
        "prior": align(prior, ndim, fit_ndim),
        "engine_for": uncomputed_posterior,
    }
    return kind.unchecked(**dict.fromkeys(field.name for field in dataclasses.fields(kind)) | fields)
