"""Posterior moments as derivatives of the log marginal: Masreliez's representation, and influence."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import distributions, likelihoods
from jaxbayes.core import xp
from jaxbayes.core.kernels import kernel
from jaxbayes.core.layout import per_event
from jaxbayes.core.loops import select
from jaxbayes.core.precision import ArrayLike, epsilon, public
from jaxbayes.core.records import batch_shape, is_traced
from jaxbayes.core.status import Status
from jaxbayes.distributions import Distribution
from jaxbayes.inference.engines.choose import posterior, require_likelihood, uncomputed_posterior
from jaxbayes.inference.engines.quadrature import QuadraturePosterior
from jaxbayes.inference.representations.projection import masreliez_update
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics.covariance import identity_like, sandwich
from jaxbayes.numerics.linear import diagonal, matvec
from jaxbayes.numerics.roots import with_slope


class Masreliez(NamedTuple):
    """Posterior moments from the first two derivatives of the log marginal."""

    mean: jax.Array
    variance: jax.Array
    """For a vector, the covariance matrix."""


@public
@kernel
def score(data: Likelihood, prior: Distribution) -> jax.Array:
    """h′: the slope of each row's log marginal as all its observations shift together.

    Under a normal prior the posterior mean is loc - scale² h′ (P4). With normal noise of variance v
    it is estimate + v h′, for any prior (Tweedie, X2). For counts under a `Transformed` prior, the
    opposite shift of the prior takes the place of a shift of the data.

    Args:
        data: the rows, with their sampling model.
        prior: a distribution, whose batch broadcasts against the rows.

    Example:
        >>> print(jb.score(likelihoods.Normal(3, se=1), dist.Normal(0, 1)))
        -1.5
    """
    return marginal_and_score(data, prior)[1]


def marginal_and_score(data: Likelihood, prior: Distribution) -> tuple[jax.Array, jax.Array]:
    """h and h′, from one integration."""
    require_likelihood(data)
    zero = jnp.zeros(batch_shape((data, prior)) + data.event_shape, jax.tree.leaves(data)[0].dtype)
    return _with_gradient(lambda shift: _log_marginal(*_shifted(data, prior, shift)), zero)


@public
def masreliez(data: Likelihood, prior: Distribution, design: ArrayLike | None = None) -> Masreliez:
    """The posterior under a normal prior N(m, P), for any likelihood (P1, P4, X1, X3).

    The mean is m + P ∇ log p and the variance P + P (∇² log p) P, with derivatives in m. These
    cancel for a prior that is wide or far from the data; such rows get their moments from `posterior`.

    Args:
        data: the rows, with their sampling model.
        prior: `Normal`, `MultivariateNormal`, or a `Transformed` normal, for which the moments are
            those of the log or the logit.
        design: H, if the data measure H θ: a vector for scalar data, or a matrix for vector data.

    Example:
        >>> print(*jb.masreliez(likelihoods.Normal(3, se=1), dist.Normal(0, 1)))
        1.5 0.5
    """
    require_likelihood(data)
    if design is not None:
        return _through_design(data, prior, xp.asarray(design))
    if not isinstance(_base(prior), distributions.Normal | distributions.MultivariateNormal):
        name = type(_base(prior)).__name__
        raise ValueError(f"masreliez needs a normal prior, but got {name}; for scale mixtures use polson")
    found, sound = _by_score(data, prior)
    if not is_traced(sound) and sound.all():
        return found
    exact = posterior(data, prior)
    if isinstance(prior, distributions.Transformed):
        return select(sound, found, Masreliez(*cast(QuadraturePosterior, exact).moments_on_line()))
    spread = cast(Any, exact.distribution).covariance if data.event_shape else exact.variance
    ndim = len(data.event_shape)
    return Masreliez(
        xp.where(per_event(sound, ndim), found.mean, exact.mean),
        xp.where(per_event(sound, 2 * ndim), found.variance, spread),
    )


def keeps_digits(weight: jax.Array, shift: jax.Array, variance: jax.Array) -> jax.Array:
    """Whether `shift`, which is `weight` times a score, is free of serious cancellation."""
    return weight + shift**2 <= epsilon(variance) ** -0.2 * variance


@kernel
def _by_score(data: Likelihood, prior: Distribution) -> tuple[Masreliez, jax.Array]:
    base = _base(prior)
    loc = jnp.broadcast_to(base.loc, batch_shape((data, prior)) + prior.event_shape)

    def gradient(at: jax.Array) -> jax.Array:
        return _with_gradient(lambda m: _log_marginal(data, _relocated(prior, m)), at)[1]

    if not prior.event_shape:
        slope, bend = with_slope(gradient)(loc)
        shift, variance = base.variance * slope, base.variance * (1 + base.variance * bend)
        return Masreliez(loc + shift, variance), keeps_digits(base.variance, shift, variance)
    slope, along = jax.linearize(gradient, loc)
    bend = jax.vmap(lambda x: along(jnp.broadcast_to(x, loc.shape)), out_axes=-1)(
        identity_like(base.covariance)
    )
    shift, covariance = matvec(base.covariance, slope), base.covariance + sandwich(base.covariance, bend)
    sound = keeps_digits(base.variance, shift, diagonal(covariance)).all(axis=-1)
    return Masreliez(loc + shift, covariance), sound


def _through_design(data: Likelihood, prior: Distribution, design: jax.Array) -> Masreliez:
    if not isinstance(prior, distributions.MultivariateNormal):
        raise ValueError(f"a design needs a MultivariateNormal prior, but got {type(prior).__name__}")
    if design.shape[-1 - len(data.event_shape) :] != data.event_shape + prior.event_shape:
        raise ValueError(
            f"the design does not map {prior.event_shape[0]} parameters to data of shape {data.event_shape}"
        )
    valid = prior.replace(loc=xp.where(prior.invalid[..., None], np.nan, prior.loc))
    found, _ = masreliez_update(data, valid, design, masreliez)
    return Masreliez(found.loc, found.covariance)


@public
@kernel
def influence(data: Likelihood, prior: Distribution) -> jax.Array:
    """The derivative of each row's posterior mean in each of its observations.

    It has the shape of the observations, and is near zero for one that was discounted as an outlier.

    Args:
        data: normal or location data.
        prior: any prior for them.

    Example:
        >>> noisy = likelihoods.Location([0.1, -0.3, 40.0], dist.StudentT(3))
        >>> jb.influence(noisy, dist.Normal(0, 10)).round(1)
        array([ 0.5,  0.5, -0. ])
    """
    require_likelihood(data)
    if data.event_shape:
        raise ValueError("influence is for a scalar parameter; for vectors, see the credibility matrix")
    observations, structure = jax.tree.flatten(data)
    extra = observations[0].shape[-1:] if isinstance(data, likelihoods.Location) else ()
    start = jnp.broadcast_to(observations[0], batch_shape((data, prior)) + extra)

    def mean(values: jax.Array) -> tuple[jax.Array, jax.Array]:
        found = posterior(jax.tree.unflatten(structure, [values, *observations[1:]]), prior)
        return found.mean, found.status

    return _with_gradient(mean, start)[1]


def _with_gradient(
    function: Callable[[jax.Array], tuple[jax.Array, jax.Array]], at: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each row's value and gradient, from a function that also gives a status. NaN if it failed."""
    values, pull_back, status = jax.vjp(function, at, has_aux=True)
    (slopes,) = pull_back(jnp.ones_like(values))  # rows are independent, so one pass serves them all
    failed = jnp.isnan(values) | (status & np.int32(Status.INACCURATE) != 0)
    return values, jnp.where(per_event(failed, slopes.ndim - values.ndim), jnp.nan, slopes)


def _log_marginal(data: Likelihood, prior: Distribution) -> tuple[jax.Array, jax.Array]:
    return uncomputed_posterior(data, prior, np.int32(0)).marginal_alone()


def _shifted(data: Likelihood, prior: Distribution, shift: jax.Array) -> tuple[Likelihood, Distribution]:
    if isinstance(data, likelihoods.Location):
        return data.replace(y=data.y + shift[..., None]), prior
    if isinstance(data, likelihoods.Normal | likelihoods.MultivariateNormal):
        return data.replace(estimate=data.estimate + shift), prior
    if isinstance(prior, distributions.Transformed):
        return data, _relocated(prior, prior.base.loc - shift)
    raise ValueError(
        f"the score of {type(data).__name__} data needs a Transformed prior, which can be shifted"
    )


def _relocated(prior: Distribution, loc: jax.Array) -> Distribution:
    if isinstance(prior, distributions.Transformed):
        return prior.replace(base=prior.base.replace(loc=loc))
    return prior.replace(loc=loc)


def _base(prior: Distribution) -> Any:
    return prior.base if isinstance(prior, distributions.Transformed) else prior
