"""What every fit asks of the rows: which of them count, and their log likelihood."""

import jax
import jax.numpy as jnp

from jaxbayes.core.programs import jit
from jaxbayes.core.rules import non_negative
from jaxbayes.distributions import Distribution
from jaxbayes.inference.engines.choose import log_marginal
from jaxbayes.likelihoods import Likelihood


def frequencies(data: Likelihood, weights: jax.Array | None) -> jax.Array:
    """How often each row counts in a fit: its weight, or zero if it takes no part."""
    return jnp.where(data.fittable, 1.0 if weights is None else weights, 0).astype(
        jax.tree.leaves(data)[0].dtype
    )


def log_likelihood(
    data: Likelihood, weights: jax.Array | None, prior: Distribution, *, skip: bool = False
) -> jax.Array:
    """The log marginal likelihood of the rows that take part in a fit.

    With `skip`, scalar data are NaN in the other rows, so that quadrature spends no time on those.
    """
    counts = frequencies(data, weights)
    data = data.only(counts != 0)
    rows = log_marginal(data.blanked(counts == 0) if skip else data, prior)
    if rows.shape != counts.shape:
        raise ValueError(
            f"the prior must have at most the data's shape {counts.shape}, but gives {rows.shape}"
        )
    return jnp.sum(counts * jnp.where(counts != 0, rows, 0))


@jit
def census(data: Likelihood, weights: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """How many rows take part in a fit, and whether any row that should is impossible."""
    invalid = data.invalid
    if weights is not None:
        invalid = (invalid & (weights != 0)) | non_negative("weights", weights).broken
    return frequencies(data, weights).sum(), invalid.any()
