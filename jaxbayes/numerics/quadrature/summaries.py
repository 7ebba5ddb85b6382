"""Moments, tail probabilities and quantiles from the sums that the rules give."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.scipy.special import logit

from jaxbayes.core import xp
from jaxbayes.core.blocks import map_rows
from jaxbayes.core.layout import align, flatten
from jaxbayes.core.precision import epsilon
from jaxbayes.core.records import batch_shape, map_numbers, on_host
from jaxbayes.numerics.quadrature.derivatives import integrate
from jaxbayes.numerics.quadrature.driver import RowSums
from jaxbayes.numerics.quadrature.integrand import Factor, Integrand

Factors = tuple[Factor, ...]


class Integral(NamedTuple):
    """The integral of a product of factors, and its moments once normalised; one entry per row."""

    log_integral: jax.Array
    mean: jax.Array
    variance: jax.Array
    error: jax.Array
    """The estimated relative error of the integral or of the variance, whichever is larger."""


def tolerance(like: jax.Array) -> float:
    """The largest estimated error that counts as accurate."""
    return 1e-8 if like.dtype == np.float64 else 1e-4


def moments(integrand: Integrand) -> Integral:
    """The integral, with the mean and variance if the order is 2: NaN or inf where they do not exist."""
    sums = integrate(integrand)
    support, order = integrand.support, integrand.order
    origin = integrand.moving(sums.origin)
    mass, *powers = xp.split(sums.values, order + 1, axis=0)
    log_integral = (
        integrand.total(lambda f: f.log_normaliser()) + sums.log_reference + xp.log(mass * sums.unit)
    )
    if not order:
        nothing = xp.full_like(mass, np.nan)
        return Integral(*(x[0] for x in (log_integral, nothing, nothing, sums.mass_error)))

    # About the mode the moments neither cancel nor meet a kink, as derivatives in the prior's loc would.
    existing, shift = sums.existing_moments, powers[0] / mass
    spread = powers[1] / mass - shift**2
    centre = support.from_line(origin)
    slope = xp.exp(support.log_stretch(centre))
    cancellation = xp.where(existing > 1, 1 + shift**2 / abs(spread), 1)
    error = xp.stop_gradient(xp.maximum(sums.mass_error, (sums.moment_error + epsilon(mass)) * cancellation))
    # A tail that never became negligible would leave an artefact of where it was cut off.
    mean = xp.where((existing > 0) & (sums.moment_error < 1e-3), centre + slope * sums.unit * shift, np.nan)
    variance = xp.where(sums.moment_error < 1e-3, (slope * sums.unit) ** 2 * spread, np.nan)
    variance = xp.where(existing > 1, variance, xp.where(existing > 0, xp.full_like(mass, np.inf), np.nan))
    return Integral(*(x[0] for x in (log_integral, mean, variance, error)))


def shares[T](factors: Callable[[T], Factors], source: T, point: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The shares of each integral below and above a point on the line, each to full precision.

    `factors` gets flat rows of the source, against which the point broadcasts.
    """
    finite = xp.isfinite(point)
    below, above, _ = map_rows(
        lambda rows: _split(factors(rows[0]), rows[1]), (source, xp.where(finite, point, 0)), 16
    )
    end = xp.where(xp.isnan(point), point, (point > 0).astype(point.dtype))
    total = below + above
    return xp.where(finite, below / total, end), xp.where(finite, above / total, 1 - end)


def quantile[T](factors: Callable[[T], Factors], source: T, probability: jax.Array) -> jax.Array:
    """The inverse of `shares`. Leading axes that only the probabilities have share one integration."""
    shape = np.broadcast_shapes(batch_shape(source), probability.shape)
    if 0 in shape:
        return xp.zeros_like(probability, shape=shape)
    source, probability = align((source, probability), len(shape))
    leading = len(list(itertools.takewhile(lambda length: length == 1, batch_shape(source))))
    rows = flatten(
        map_numbers(lambda x, _: x.reshape(x.shape[leading:]), source), shape[leading:], keep_shared=True
    )
    if math.prod(probability.shape[leading:]) > 1:
        probability = xp.broadcast_to(probability, shape)
    inputs = factors(rows), probability.reshape(math.prod(shape[:leading]), -1)
    return (_quantiles.fun if on_host(inputs) else _quantiles)(*inputs).reshape(shape)


@jax.custom_jvp
def _quantiles(factors: Factors, probabilities: jax.Array) -> jax.Array:
    return _unless_failed(integrate(Integrand(factors, probabilities=probabilities)))


# As in `derivatives`, a checkpoint keeps a scan from stripping the rule for the next derivative.
_shielded_quantiles = jax.custom_jvp(jax.checkpoint(_quantiles))


def _implicitly(primals: tuple[Factors, jax.Array], tangents: Any) -> tuple[jax.Array, jax.Array]:
    """A quantile moves so that the log odds of lying below it stay those of its probability."""
    points, (leaves, structure) = _shielded_quantiles(*primals), jax.tree.flatten(primals)
    moving = {i: x for i, x in enumerate(jax.tree.leaves(tangents)) if not isinstance(x, SymbolicZero)}

    def mismatch(moved: dict[int, jax.Array]) -> tuple[jax.Array, jax.Array]:
        factors, probabilities = jax.tree.unflatten(
            structure, [moved.get(i, x) for i, x in enumerate(leaves)]
        )
        below, above, density = jax.vmap(_split, (None, 0))(factors, points)
        return xp.log(below / above) - logit(probabilities), density / below + density / above

    _, change, slope = jax.jvp(mismatch, ({i: leaves[i] for i in moving},), (moving,), has_aux=True)
    return points, -change / slope


_quantiles.defjvp(_implicitly, symbolic_zeros=True)
_shielded_quantiles.defjvp(_implicitly, symbolic_zeros=True)


def _split(factors: Factors, point: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The mass below a point, the mass above it, and the density there, on a common scale."""
    integrand = Integrand(factors, threshold=point[None])
    sums = integrate(integrand)
    offset = point[None] - sums.origin
    density = (
        xp.exp(integrand.total(lambda f: f.log_ratio(sums.origin, offset, xp.zeros_like(offset)))) / sums.unit
    )
    below, above = _unless_failed(sums)
    return below, above, density[0]


def _unless_failed(sums: RowSums) -> jax.Array:
    return xp.where(sums.mass_error < 1e3 * tolerance(sums.values), sums.values, np.nan)
