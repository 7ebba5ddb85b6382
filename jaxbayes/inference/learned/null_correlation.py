"""The correlation of a vector's errors, from the z-scores of the rows that look null."""

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.loops import fori_loop
from jaxbayes.core.precision import epsilon
from jaxbayes.core.records import is_traced
from jaxbayes.inference.learned.estimates import RoughEstimates
from jaxbayes.numerics.covariance import outer
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.linear import diagonal, matmul

_BOX = 2.0
_PASSES = 20


def null_correlation(estimates: RoughEstimates, mode: jax.Array, *, unbiased: bool) -> jax.Array:
    """That of the complete rows whose z-scores all lie within ±2.

    This box draws each correlation towards zero. An ellipsoid of the correlation's own shape does not, so
    the `unbiased` estimate goes on to iterate that. It holds about 85% of the null rows.
    """
    z, outcomes = (estimates.centre - mode) / estimates.width, estimates.centre.shape[1]
    counts = xp.where(estimates.known.all(axis=1), estimates.counts, 0)
    null = xp.where((abs(z) < _BOX).all(axis=1), counts, 0)
    correlation = _correlation(z, null)
    usable = (null.sum() > outcomes) & (xp.eigvalsh(correlation)[0] > epsilon(z) ** 0.5)
    if not is_traced(usable) and not usable:
        raise ValueError(
            f"too few rows look null to fit the errors' correlation: {float(null.sum()):g} lie within "
            f"{_BOX:g} errors of the mode, and they must vary in all {outcomes} directions"
        )

    def refine(_: int, correlation: jax.Array) -> jax.Array:
        distances = (matmul(z, xp.inv(correlation)) * z).sum(axis=1)
        found = _correlation(z, xp.where(distances < outcomes + (2 * outcomes) ** 0.5, counts, 0))
        return xp.where(xp.eigvalsh(found)[0] > epsilon(z) ** 0.5, found, correlation)

    return xp.where(usable, fori_loop(_PASSES * unbiased, refine, correlation), np.nan)


def _correlation(z: jax.Array, counts: jax.Array) -> jax.Array:
    centred = z - ratio(matmul(counts, z), counts.sum(), 0)
    products = matmul(centred.T * counts, centred)
    scales = xp.rsqrt(xp.where(diagonal(products) > 0, diagonal(products), 1))
    return (products + products.T) / 2 * outer(scales)
