"""The highest point of a product of factors, and the Laplace approximation around it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes.core.blocks import map_rows
from jaxbayes.core.kernels import kernel
from jaxbayes.core.precision import public
from jaxbayes.distributions import Distribution
from jaxbayes.inference.engines.choose import require_likelihood, require_quadrature
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics.quadrature.integrand import Factor, Integrand
from jaxbayes.numerics.roots import Elementwise, find_root, locate_root, with_slope
from jaxbayes.numerics.special import LOG_2PI

_MOST_STARTS = 32


class Approximation(NamedTuple):
    """The Laplace approximation to each row's posterior."""

    mean: jax.Array
    variance: jax.Array
    log_marginal: jax.Array
    mode: jax.Array


@public
@kernel
def laplace_approximation(data: Likelihood, prior: Distribution) -> Approximation:
    """Tierney and Kadane's approximation about the highest mode (X6). It has no error control.

    It needs smooth densities and one dominant mode, and can be wrong by several sd otherwise. Under
    a `Transformed` prior the moments are those of the log or the logit.

    Args:
        data: rows with a scalar parameter.
        prior: one with a smooth density.

    Example:
        >>> jb.laplace_approximation(likelihoods.Normal([2, 4], se=1), dist.Normal()).mean.round(3)
        array([1., 2.])
    """
    require_likelihood(data)
    require_quadrature(data, prior)

    def approximate(rows: tuple[Likelihood, Distribution]) -> Approximation:
        factors = rows[1].factor(), rows[0].factor(prior.support)
        if any(factor.kinks() for factor in factors):
            raise ValueError("the Laplace approximation needs smooth densities; use posterior")
        mode = highest_point(factors)
        second, third, fourth = (
            _derivative(_log_height(factors, mode), k)(jnp.zeros_like(mode)) for k in (2, 3, 4)
        )
        spread = -1 / second
        results = (
            mode + third * spread**2 / 2,
            spread + fourth * spread**3 / 2 + third**2 * spread**4,
            sum(f.log_reference(mode) + f.log_normaliser() for f in factors)
            + (LOG_2PI + jnp.log(spread)) / 2,
            mode,
        )
        return Approximation(*(x[0] for x in results))

    defined = ~(data.invalid | prior.invalid | prior.point_mass()[0]) & (data.fittable | data.absent)
    return jax.tree.map(
        lambda x: jnp.where(defined, x, jnp.nan), map_rows(approximate, (data, prior), _MOST_STARTS)
    )


def highest_point(factors: tuple[Factor, ...]) -> jax.Array:
    """The global mode of flat rows, of shape (1, rows): climb from their landmarks and keep the best."""
    frozen = lax.stop_gradient(factors)
    origin, width = Integrand(frozen).centre()
    centres = jnp.concatenate(
        [jnp.where((m := f.landmarks()).width < jnp.inf, m.centre - origin, jnp.nan) for f in frozen], axis=0
    )
    if centres.shape[0] > _MOST_STARTS:
        centres = jnp.nanquantile(centres, jnp.linspace(0, 1, _MOST_STARTS), axis=0).astype(origin.dtype)
    starts = jnp.concatenate([jnp.zeros_like(origin), jnp.nan_to_num(centres)], axis=0)

    def descent(log_height: Elementwise) -> Elementwise:
        return lambda x: -_derivative(log_height, 1)(x)

    peaks = locate_root(with_slope(descent(_log_height(frozen, origin))), starts, width)
    best = jnp.take_along_axis(
        peaks, jnp.nanargmax(_log_height(frozen, origin)(peaks), axis=0, keepdims=True), axis=0
    )
    return origin + find_root(with_slope(descent(_log_height(factors, origin))), best, width)


def _log_height(factors: tuple[Factor, ...], origin: jax.Array) -> Elementwise:
    return lambda offset: sum(factor.log_ratio(origin, jnp.zeros_like(origin), offset) for factor in factors)  # type: ignore[return-value]


def _derivative(function: Elementwise, order: int) -> Elementwise:
    return function if order == 0 else lambda x: with_slope(_derivative(function, order - 1))(x)[1]
