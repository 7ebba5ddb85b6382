"""Posterior moments as derivatives of the log marginal: Masreliez's representation, and influence."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxbayes import distributions, likelihoods
from jaxbayes.distributions import Distribution
from jaxbayes.inference.engines import log_marginal, posterior, require_likelihood
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics.linear import matmul, matvec
from jaxbayes.numerics.precision import ArrayLike, compiled
from jaxbayes.numerics.pytree import batch_shape
from jaxbayes.numerics.roots import with_slope
from jaxbayes.numerics.rows import per_event


class Masreliez(NamedTuple):
    """Posterior moments from the first two derivatives of the log marginal."""

    mean: jax.Array
    variance: jax.Array
    """For a vector, the covariance matrix."""


@compiled
def score(data: Likelihood, prior: Distribution) -> jax.Array:
    """h′: the slope of each row's log marginal as all its observations shift together.

    Under a normal prior the posterior mean is loc - scale² h′ (P4). With normal noise of variance v
    it is estimate + v h′, for any prior (Tweedie, X2). For counts under a `Transformed` prior, the
    opposite shift of the prior takes the place of a shift of the data.

    Example:
        >>> score(likelihoods.Normal(3, se=1), distributions.Normal(0, 1))
        np.float64(-1.5)
    """
    zero = jnp.zeros(batch_shape((data, prior)) + data.event_shape, jax.tree.leaves(data)[0].dtype)
    slope = _rowwise_gradient(lambda shift: log_marginal(*_shifted(data, prior, shift)))(zero)
    return _unless_invalid(data, prior, slope)


@compiled
def masreliez(data: Likelihood, prior: Distribution, design: ArrayLike | None = None) -> Masreliez:
    """The posterior under a normal prior N(m, P), for any likelihood (P1, P4, X1, X3).

    The mean is m + P ∇ log p and the variance P + P (∇² log p) P, with derivatives in m. The
    variance cancels when the prior is far wider than the likelihood; `posterior` does not.

    Args:
        data: the rows, with their sampling model.
        prior: `Normal`, `MultivariateNormal`, or a `Transformed` normal, for which the moments are
            those of the log or the logit.
        design: H, if the data measure H θ: a vector for scalar data, or a matrix for vector data.
    """
    base = prior.base if isinstance(prior, distributions.Transformed) else prior
    if isinstance(base, distributions.Normal) and design is None:
        loc = jnp.broadcast_to(base.loc, batch_shape((data, prior)))
        slope, bend = with_slope(_rowwise_gradient(lambda m: log_marginal(data, _relocated(prior, m))))(loc)
        results = loc + base.variance * slope, base.variance * (1 + base.variance * bend)
        return Masreliez(*(_unless_invalid(data, prior, x) for x in results))
    if not isinstance(prior, distributions.MultivariateNormal):
        needed = (
            "a normal prior; for scale mixtures use polson"
            if design is None
            else "a MultivariateNormal with a design"
        )
        raise ValueError(f"masreliez needs {needed}, but got {type(prior).__name__}")

    identity = jnp.eye(prior.event_shape[0], dtype=prior.loc.dtype)
    matrix = identity if design is None else jnp.asarray(design)
    matrix = matrix if data.event_shape else matrix[..., None, :]
    if matrix.shape[-2:] != (*(data.event_shape or (1,)), len(identity)):
        raise ValueError(
            f"the design does not map {len(identity)} parameters to data of shape {data.event_shape}"
        )
    covariance = matmul(matmul(matrix, prior.covariance), matrix.mT)

    def marginal(loc: jax.Array) -> jax.Array:
        mean = matvec(matrix, loc)
        if data.event_shape:
            return log_marginal(data, prior.replace(loc=mean, covariance=covariance))
        return log_marginal(data, distributions.Normal(mean[..., 0], jnp.sqrt(covariance[..., 0, 0])))

    shape = jnp.broadcast_shapes(batch_shape((data, prior)), matrix.shape[:-2])
    loc = jnp.broadcast_to(prior.loc, (*shape, len(identity)))
    slope, along = jax.linearize(_rowwise_gradient(marginal), loc)
    bend = jax.vmap(lambda direction: along(jnp.broadcast_to(direction, loc.shape)), out_axes=-1)(identity)
    moments = (
        loc + matvec(prior.covariance, slope),
        prior.covariance + matmul(matmul(prior.covariance, bend), prior.covariance),
    )
    invalid = jnp.broadcast_to(data.invalid | prior.invalid, shape)
    return Masreliez(*(jnp.where(per_event(invalid, x.ndim - len(shape)), jnp.nan, x) for x in moments))


@compiled
def influence(data: Likelihood, prior: Distribution) -> jax.Array:
    """The derivative of each row's posterior mean in each of its observations.

    It has the shape of the observations, and is near zero for one that was discounted as an outlier.

    Example:
        >>> noisy = likelihoods.Location([0.1, -0.3, 40.0], distributions.StudentT(3))
        >>> influence(noisy, distributions.Normal(0, 10)).round(2)
        array([ 0.5,  0.5, -0. ])
    """
    require_likelihood(data)
    if data.event_shape:
        raise ValueError("influence is for a scalar parameter; for vectors, see the credibility matrix")
    observations, structure = jax.tree.flatten(data)
    extra = observations[0].shape[-1:] if isinstance(data, likelihoods.Location) else ()
    start = jnp.broadcast_to(observations[0], batch_shape((data, prior)) + extra)
    slopes = _rowwise_gradient(
        lambda x: posterior(jax.tree.unflatten(structure, [x, *observations[1:]]), prior).mean
    )(start)
    return _unless_invalid(data, prior, slopes)


def _rowwise_gradient(function: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """Rows are independent, so the gradient of their sum holds each one's own."""
    return jax.grad(lambda x: function(x).sum())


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


def _unless_invalid(data: Likelihood, prior: Distribution, values: jax.Array) -> jax.Array:
    invalid = data.invalid | prior.invalid
    return jnp.where(per_event(invalid, values.ndim - invalid.ndim), jnp.nan, values)
