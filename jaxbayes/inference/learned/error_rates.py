"""Error rates that hold although a learned prior has too little weight at zero.

The data say little about that weight: mass near zero explains them as well as mass at it. But they do
determine the marginal density f, and P(θ = 0 | y) is at most f(y | 0) / f(y). For normal noise, so is the
chance that θ and y differ in sign. In large samples, this bound gives Benjamini and Hochberg's lists.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core.layout import per_event
from jaxbayes.core.precision import compiled
from jaxbayes.core.programs import jit
from jaxbayes.distributions import Mixture
from jaxbayes.distributions.mixture_block import MixtureBlock
from jaxbayes.inference.engines.choose import component_marginals
from jaxbayes.inference.engines.mixture import MixturePosterior
from jaxbayes.inference.learned.weights import Rows
from jaxbayes.likelihoods import Likelihood, Normal
from jaxbayes.numerics.covariance import outer
from jaxbayes.numerics.elementary import ratio

_SHIFTS = 2 ** np.linspace(0.6, 2.6, 7)  # from the mode, in typical errors
_SIGNIFICANT = 4.0  # chance gives up to 3, as many directions are tried


class LearnedPosterior(MixturePosterior):
    """The posterior under a learned prior."""

    conservative: jax.Array | None
    """1 if the error rates are raised to their bound, and 0 or None if not."""

    @compiled
    def log_error_rates(self) -> tuple[jax.Array, jax.Array]:
        def rates(rows: LearnedPosterior) -> tuple[jax.Array, jax.Array]:
            lfdr, lfsr = super(MixturePosterior, rows).log_error_rates()
            if rows.conservative is None:
                return lfdr, lfsr
            posteriors, prior = rows.updates()
            marginal = prior.reweighted(posteriors.each(lambda part: part.log_marginal))[1]
            bound = _log_null_density(rows.data, prior) - per_event(marginal, len(rows.event_shape))
            bound = jnp.where(rows.conservative > 0, jnp.where(bound < 0, bound, 0), -jnp.inf)
            return jnp.maximum(lfdr, bound), jnp.maximum(lfsr, bound)

        return self.by_block(rates)


def _log_null_density(data: Likelihood, prior: MixtureBlock) -> jax.Array:
    """log f(y | 0) for flat rows. For vectors, each outcome in turn is 0 and the others follow the prior."""
    if not data.event_shape:
        return data.log_prob(jnp.zeros(1, prior.weights.dtype))
    (part,) = prior.parts

    def without(kept: jax.Array) -> jax.Array:
        zeroed = part.replace(loc=part.loc * kept, covariance=part.covariance * outer(kept))
        return prior.reweighted(component_marginals(data, prior._replace(parts=(zeroed,)))[0])[1]

    return jax.lax.map(without, 1 - jnp.eye(data.event_shape[0], dtype=prior.weights.dtype)).T


@jit
def lacks_fit(rows: Rows, prior: Mixture) -> jax.Array:
    """1 if effects cluster away from the mode, which a unimodal prior imitates with too few nulls.

    This is a score test. If the rows follow the marginal f, then f(y | θ) / f(y) has mean 1 for any θ. It
    tries a few θ on either side, and each pair.
    """

    rows, prior = jax.lax.stop_gradient((rows, prior))
    if rows.data.event_shape:
        return jax.lax.map(
            lambda j: lacks_fit(*_outcome(rows, prior, j)), jnp.arange(rows.data.event_shape[0])
        ).max()
    values = prior.mean + rows.typical_error * np.outer([-1, 1], _SHIFTS).reshape(-1, 1).astype(
        rows.counts.dtype
    )

    def terms(block: Rows, counts: jax.Array) -> jax.Array:
        counted = block.counts != 0
        marginal = MixtureBlock(prior.weights[:, None], ()).reweighted(block.log_likelihoods(prior))[1]
        logs = jax.vmap(block.data.log_prob)(values) - marginal
        excess = jnp.where(counted, jnp.expm1(jnp.minimum(logs, 20)), 0)
        excess = jnp.concatenate([excess, sum(jnp.split(excess, 2))])
        return jnp.stack([counts * excess, counts * excess**2]).sum(axis=-1)

    total, squares = rows.tally(prior.size).sum(terms)
    return (ratio(total, jnp.sqrt(squares), 0) > _SIGNIFICANT).any().astype(total.dtype)


def _outcome(rows: Rows, prior: Mixture, index: jax.Array) -> tuple[Rows, Mixture]:
    """One outcome of vectors on its own."""
    centres, widths = (x[:, index] for x in rows.estimates)
    components = jax.tree.map(lambda x: x[:, index], prior.components._marginals())
    data = Normal.unchecked(estimate=centres, se=widths)
    return Rows(data, rows.counts * data.fittable), prior.replace(components=components)
