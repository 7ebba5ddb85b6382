"""Telling the rows that a two-stage prior was fitted to from new ones, which would update it again."""

import functools
import math

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.blocks import map_rows
from jaxbayes.core.layout import align, flatten, per_event
from jaxbayes.core.precision import public, uncompiled
from jaxbayes.core.records import is_traced, on_host
from jaxbayes.core.summaries import by_rows
from jaxbayes.distributions import Distribution
from jaxbayes.inference.bayes.posteriors import fitted_posterior, partly_fitted_posterior
from jaxbayes.inference.engines.choose import posterior_after_fit
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics.digest import row_hashes


def digest_of(data: Likelihood, fit_ndim: int = 0) -> jax.Array:
    """The digest of the rows with data, in any order. A batch of fits has its axes in front."""
    return public(functools.partial(_digest, fit_ndim=fit_ndim))(data)


def posterior_counted_once(
    data: Likelihood, prior: Distribution, status: jax.Array, fitted: jax.Array
) -> Posterior:
    """The fit's own posterior if the data have the digest of the `fitted` rows, and else that of new rows."""
    if len(data.batch_shape) < np.ndim(status):
        return posterior_after_fit(data, prior, status)
    is_own = (digest_of(data, np.ndim(status)) == fitted).all(axis=-1)
    if is_traced(is_own) or is_own.any() != is_own.all():
        return partly_fitted_posterior(data, *_split(data, is_own.astype(float)), prior, status)
    return (fitted_posterior if is_own.all() else posterior_after_fit)(data, prior, status)


def _digest(data: Likelihood, fit_ndim: int) -> jax.Array:
    hashes = map_rows(_hashes, data) if on_host(data) else _hashes(data)
    return hashes.reshape(*data.batch_shape[:fit_ndim], -1, 2).sum(axis=-2, dtype=np.uint32)


@by_rows
def _hashes(data: Likelihood) -> jax.Array:
    rows = flatten(jax.tree.map(xp.stop_gradient, data.reduced()), data.batch_shape)
    leaves = [x.reshape(len(x), math.prod(x.shape[1:])) for x in jax.tree.leaves(rows)]
    return xp.where(rows.absent[:, None], 0, row_hashes(xp.concatenate(leaves, axis=1)))


@uncompiled
def _split(data: Likelihood, is_own: jax.Array) -> tuple[Likelihood, Likelihood]:
    ndim = len(data.batch_shape)
    data, own = align(data.reduced(), ndim), per_event(is_own > 0, ndim - is_own.ndim)
    return data.blanked(~own), data.blanked(own)
