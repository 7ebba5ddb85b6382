"""The mixture engine: run the components' own engine, then reweight them."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.distributions.blend import Blend
from jaxbayes.distributions.mixture import Mixed
from jaxbayes.inference.posterior import Posterior
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics.linear import diagonal, matvec, restrict
from jaxbayes.numerics.precision import compiled, derived
from jaxbayes.numerics.pytree import Node, static
from jaxbayes.numerics.rows import per_event
from jaxbayes.numerics.status import Status, flag


class _Summary(Node):
    mean: jax.Array
    variance: jax.Array
    flags: jax.Array
    """As floats, so that they are reshaped with the rows."""
    event_ndim: int = static()

    def event_ndim_of(self, name: str) -> int:
        return 0 if name == "flags" else self.event_ndim


class MixturePosterior(Mixed, Posterior):
    """The posterior under a mixture: a mixture of the components' posteriors (F3.1)."""

    prior: Mixed
    summary: _Summary
    """One pass gives these, so they are computed together, by `completed`."""

    @derived
    def weights(self) -> jax.Array:
        """The posterior probability of each component, on the last axis."""
        weights = self.by_block(lambda rows: rows.updates()[0].weights.T)
        return jnp.where(self.invalid[..., None], jnp.nan, weights)

    @derived
    def credibility(self) -> jax.Array:
        """W: the posterior mean of the components' Z (F3.2)."""
        return self._for_valid_rows(self.by_block(lambda rows: rows._linear_form()[0]))

    @derived
    def prior_mean(self) -> jax.Array:
        """λ: the mean is W x̄ + (I - W) λ (F3.3). Where that does not define λ, the prior's mean."""
        return self._for_valid_rows(self.by_block(lambda rows: rows._linear_form()[1]))

    @property
    def size(self) -> int:
        return self.prior.size

    @property
    def approximate(self) -> bool:
        return True

    def completed(self) -> "MixturePosterior":
        return self.replace(summary=_summarise(self))

    @compiled
    def marginal_alone(self) -> tuple[jax.Array, jax.Array]:
        def marginal(rows: MixturePosterior) -> tuple[jax.Array, jax.Array]:
            engines = _engines(rows.data, rows.prior.blend())
            results = engines._replace(parts=tuple(part.marginal_alone() for part in engines.parts))
            weighted, total = results.reweighted(results.each(lambda result: result[0]))
            flags = results.each(lambda result: jnp.broadcast_to(result[1], result[0].shape))
            return total, _flags_that_matter(weighted, flags)

        total, flags = self.by_block(marginal)
        return self._for_valid_rows(jnp.where(self.data.absent, 0, total)), flags

    def updates(self) -> tuple[Blend, Blend]:
        """For flat rows, the components' posteriors with their new weights, and the prior."""
        prior = self.prior.blend()
        posteriors = self._component_posteriors(prior)
        return posteriors.reweighted(posteriors.each(lambda part: part.log_marginal))[0], prior

    def blend(self) -> Blend:
        posteriors = self.updates()[0]
        return posteriors._replace(parts=tuple(part.distribution for part in posteriors.parts))

    def _component_posteriors(self, prior: Blend) -> Blend:
        engines = _engines(self.data, prior)
        return engines._replace(parts=tuple(part.completed() for part in engines.parts))

    def _inputs(self) -> "MixturePosterior":
        return self.replace(prior=self.prior._inputs(), fit_status=None, summary=None)

    def _for_valid_rows(self, values: jax.Array) -> jax.Array:
        return jnp.where(per_event(self.invalid, values.ndim - len(self.batch_shape)), jnp.nan, values)

    def _block_summary(self) -> _Summary:
        (posteriors, prior), (mean, variance) = self.updates(), self.blend().moments()
        flags = _flags_that_matter(posteriors, posteriors.each(lambda part: part.status))
        events = tuple(range(1, variance.ndim))
        flags |= flag((prior.moments()[1] == 0).all(axis=events), Status.BOUNDARY)
        flags |= flag(~jnp.isfinite(variance).all(axis=events), Status.NO_MOMENT)
        return _Summary(mean, variance, flags.astype(mean.dtype), len(events))

    def _linear_form(self) -> tuple[jax.Array, jax.Array]:
        posteriors, prior = self.updates()
        credibilities, means = (
            posteriors.each(lambda part: part.credibility),
            prior.each(lambda part: part.mean),
        )
        credibility, fallback = posteriors.average(credibilities), prior.average(means)
        if credibilities.ndim == 4:
            shrinkages = jnp.eye(means.shape[-1], dtype=means.dtype) - credibilities
            shrinkage = posteriors.average(shrinkages)
            defined = diagonal(shrinkage) > 0
            pull = posteriors.average(matvec(shrinkages, means - fallback))
            shift = jnp.linalg.solve(restrict(shrinkage, defined), jnp.where(defined, pull, 0)[..., None])
            return credibility, fallback + shift[..., 0]
        shrinkages = per_event(jnp.where(jnp.isnan(credibilities), 0, 1 - credibilities), means.ndim - 2)
        shrinkage, pull = posteriors.average(shrinkages), posteriors.average(shrinkages * means)
        defined = (shrinkage > 0) & per_event(~jnp.isnan(credibility), means.ndim - 2)
        return credibility, jnp.where(defined, pull / jnp.where(defined, shrinkage, 1), fallback)

    def _mean(self) -> jax.Array:
        return self.summary.mean

    def _variance(self) -> jax.Array:
        return self.summary.variance

    def _log_marginal(self) -> jax.Array:
        return self.marginal_alone()[0]

    def _status(self) -> jax.Array:
        return self.summary.flags.astype(np.int32)


def _engines(data: Likelihood, prior: Blend) -> Blend:
    from jaxbayes.inference.engines import uncomputed_posterior

    return prior._replace(parts=tuple(uncomputed_posterior(data, part, np.int32(0)) for part in prior.parts))


def _flags_that_matter(blend: Blend, flags: jax.Array) -> jax.Array:
    missed = (flags & Status.INACCURATE != 0) & (blend.weights > jnp.finfo(blend.weights.dtype).eps)
    return flag(missed.any(axis=0), Status.INACCURATE)


@compiled
def _summarise(posterior: MixturePosterior) -> _Summary:
    return posterior.by_block(type(posterior)._block_summary)
