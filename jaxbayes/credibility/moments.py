"""The three moments that linear Bayes needs, derived from a family and a prior (F2.3 to F2.5)."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.kernels import kernel
from jaxbayes.core.precision import epsilon, public
from jaxbayes.core.programs import jit_on_device, static_in
from jaxbayes.distributions import Conjugate, Distribution, Enriched
from jaxbayes.distributions.enriched import one_each
from jaxbayes.families import ExponentialFamily
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.linear import matvec
from jaxbayes.numerics.tails import ndtr

_NODES = 129


class Moments(NamedTuple):
    """m*, E and D, in the order that `ericson` and `linear_estimate` take them.

    Attributes:
        mean: m*, the mean of the groups' means.
        within: E, the expected variance of one observation about its group's mean.
        between: D, the variance of the groups' means.

    Example:
        >>> moments = credibility.moments(families.poisson, dist.Gamma(shape=6, rate=2))
        >>> print(credibility.ericson(6, *moments).estimate)
        4.0
    """

    mean: jax.Array
    within: jax.Array
    between: jax.Array

    def drop(self, component: int = -1) -> Moments:
        """The moments of a vector without one component, such as a multinomial's redundant category."""
        within, between = (xp.delete(xp.delete(x, component, -1), component, -2) for x in self[1:])
        return Moments(xp.delete(self.mean, component, -1), within, between)


def moments(family: ExponentialFamily | Sequence[ExponentialFamily], prior: Distribution) -> Moments:
    """The moments of one observation from a family whose mean has this prior, conjugate or not.

    A moment that does not exist is infinite. An `Enriched` prior takes one family per component.
    E is exact where the variance is quadratic in the mean. Otherwise it comes from quadrature
    for a scalar family, and a vector family is refused.

    Args:
        family: an `ExponentialFamily`, or a list of them.
        prior: the distribution of its mean.

    Example:
        >>> print(*credibility.moments(families.poisson, dist.Gamma(shape=6, rate=2)))
        3.0 3.0 1.5
    """
    if not isinstance(prior, Distribution):
        raise TypeError(f"prior must be a distribution, but got {prior!r}")
    if isinstance(prior, Enriched):
        families = one_each(family, len(prior.components))
        return public(functools.partial(_enriched, families=families))(prior)
    if not isinstance(family, ExponentialFamily):
        raise TypeError(f"family must be an ExponentialFamily, such as families.poisson, but got {family!r}")
    return public(functools.partial(_vector if family.event_ndim else _scalar, family=family))(prior)


@static_in(jit_on_device, "families")
def _enriched(prior: Enriched, families: tuple[ExponentialFamily, ...]) -> Moments:
    parts = [_scalar(component, family) for component, family in zip(prior.components, families, strict=True)]
    mean, within, between = (xp.stack(xp.broadcast_arrays(*x), axis=-1) for x in zip(*parts, strict=True))
    return Moments(
        matvec(prior.matrix, mean),
        *(cov.sandwich(prior.matrix, cov.diagonal_matrix(x)) for x in (within, between)),
    )


@static_in(jit_on_device, "family")
def _scalar(prior: Distribution, family: ExponentialFamily) -> Moments:
    if isinstance(prior, Conjugate) and prior.family is None:
        prior = prior.replace(family=family)
    if prior.event_shape or not family.support.covers(prior.support):
        raise ValueError(
            f"the prior must be scalar and lie in {family.support}, where the family's mean lies"
        )
    constant, linear, quadratic = family.variance_coefficients
    mean, between = xp.broadcast_arrays(prior.mean, prior.variance)

    def polynomial(m: jax.Array) -> jax.Array:
        """A zero coefficient must not multiply an infinite moment."""
        return constant + m * (linear + quadratic * m) if quadratic else constant + linear * m

    within = polynomial(mean) + quadratic * between if quadratic else polynomial(mean)
    if not _is_quadratic(family):
        # The trapezoid rule in the normal score of the prior's quantile, over the range that rounding allows.
        reach = float(np.sqrt(-2 * np.log(20 * epsilon(mean))))
        scores = np.linspace(-reach, reach, _NODES).reshape(-1, *[1] * mean.ndim)
        masses = np.exp(-(scores**2) / 2) / np.exp(-(scores**2) / 2).sum()
        values = prior.quantile(ndtr(xp.asarray(scores)).astype(mean.dtype))
        excess = family.variance(family.natural(values)) - polynomial(values)
        within = within + xp.sum(masses.astype(mean.dtype) * excess, axis=0)
    return Moments(mean, within, between)


@functools.partial(kernel, static=("family",))
def _vector(prior: Distribution, family: ExponentialFamily) -> Moments:
    if isinstance(prior, Conjugate):
        form = prior.family or family
        prior = form.from_hyper(prior.replace(family=form).hyper)
    if not hasattr(prior, "covariance"):
        raise ValueError(
            f"a vector family needs a prior with a covariance, but {type(prior).__name__} has none"
        )
    if not _is_quadratic(family, prior.event_shape):
        raise ValueError("a vector family's variance must be quadratic in its mean")
    mean, between = prior.mean, prior.covariance
    eta = family.natural(mean)
    bend = family.batched(family.variance_derivative(2), 4)(eta)
    return Moments(
        mean, family.variance(eta) + xp.sum(bend * between[..., None, None, :, :], (-2, -1)) / 2, between
    )


@functools.cache
def _is_quadratic(family: ExponentialFamily, shape: tuple[int, ...] = ()) -> bool:
    """Whether the variance has the same curvature in the mean at three natural parameters."""
    offsets = np.multiply.outer([-0.7, 0.2, 0.9], np.linspace(1, 2, shape[0]) if shape else 1.0)
    with jax.core.eval_context(), jax.enable_x64(True):
        curvature = jax.vmap(
            lambda x: family.variance_derivative(2)(family.domain.move(family.domain.middle, x))
        )
        bends = np.asarray(jax.jit(curvature)(offsets))
    return bool(np.allclose(bends, bends[0], rtol=1e-8, atol=1e-8))
