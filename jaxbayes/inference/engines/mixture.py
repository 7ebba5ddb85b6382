"""The mixture engine: run the components' own engine, then reweight them."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core.layout import per_event
from jaxbayes.core.precision import compiled, derived
from jaxbayes.core.records import Node, static
from jaxbayes.core.status import Status, flag
from jaxbayes.distributions.abstract_mixture import AbstractMixture, Capacity
from jaxbayes.distributions.mixture_block import MixtureBlock
from jaxbayes.inference.engines.conjugate import NormalVectorPosterior
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.inference.engines.vector_component import VectorComponent
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics.linear import diagonal, matvec, restrict


class _Summary(Node):
    mean: jax.Array
    variance: jax.Array
    flags: jax.Array
    """As floats, so that they are reshaped with the rows."""
    event_ndim: int = static()

    def event_ndim_of(self, name: str) -> int:
        return 0 if name == "flags" else self.event_ndim


class MixturePosterior(AbstractMixture, Posterior):
    """The posterior under a mixture: a mixture of the components' posteriors (F3.1)."""

    prior: AbstractMixture
    summary: _Summary
    """One pass gives these, so they are computed together, by `completed`."""
    capacity: Capacity | None = static()
    """From the prior's `capacity_for`."""

    @derived
    def weights(self) -> jax.Array:
        """The posterior probability of each component, on the last axis."""
        weights = self.replace(capacity=None).by_block(lambda rows: rows.updates()[0].weights.T)
        return jnp.where(self.invalid[..., None], jnp.nan, weights)

    @derived
    def credibility(self) -> jax.Array:
        """W: the posterior mean of the components' Z (F3.2)."""
        return self.linear_form()[0]

    @derived
    def prior_mean(self) -> jax.Array:
        """λ: the mean is W x̄ + (I - W) λ (F3.3). Where that does not define λ, the prior's mean."""
        return self.linear_form()[1]

    @compiled
    def linear_form(self) -> tuple[jax.Array, jax.Array]:
        conjugate = self.replace(
            capacity=self.capacity and self.capacity._replace(points=0)
        )  # these have a Z
        return jax.tree.map(self._for_valid_rows, conjugate.by_block(type(self)._linear_form))

    @property
    def size(self) -> int:
        return self.capacity.components if self.capacity else self.prior.size

    @property
    def has_atoms(self) -> bool:
        return self.prior.has_atoms

    @property
    def approximate(self) -> bool:
        return True

    @property
    def source(self) -> AbstractMixture:
        return self.prior.source

    def with_source(self, source: AbstractMixture) -> "MixturePosterior":
        return self.replace(prior=self.prior.with_source(source))

    def completed(self) -> "MixturePosterior":
        posterior = self.replace(capacity=self._capacity())
        return posterior.replace(summary=_summarise(posterior))

    @compiled
    def marginal_alone(self) -> tuple[jax.Array, jax.Array]:
        def marginal(rows: MixturePosterior) -> tuple[jax.Array, jax.Array]:
            prior = rows.prior.blend()
            logs, flags = component_marginals(rows.data, prior)
            weighted, total = prior.reweighted(logs)
            return total, _flags_that_matter(weighted, flags)

        total, flags = self.by_block(marginal)
        return self._for_valid_rows(jnp.where(self.data.absent, 0, total)), flags

    def updates(self) -> tuple[MixtureBlock, MixtureBlock]:
        """For flat rows, the components' posteriors with their new weights, and the prior."""
        prior = self.prior.blend()
        posteriors = self._component_posteriors(prior)
        return posteriors.reweighted(posteriors.each(lambda part: part.log_marginal))[0], prior

    def blend(self) -> MixtureBlock:
        posteriors = self.updates()[0]
        return posteriors._replace(parts=tuple(part.distribution for part in posteriors.parts))

    def _component_posteriors(self, prior: MixtureBlock) -> MixtureBlock:
        engines = _engines(self.data, prior)
        return engines._replace(parts=tuple(part.completed() for part in engines.parts))

    def _inputs(self) -> "MixturePosterior":
        prior = self.prior.compacted(self.capacity) if self.capacity else self.prior._inputs()  # type: ignore[attr-defined]
        return self.replace(prior=prior, fit_status=None, summary=None, capacity=None)

    def _capacity(self) -> Capacity | None:
        return self.prior.capacity_for(math.prod(self.batch_shape))

    def _excess_variance(self) -> jax.Array:
        return jnp.where(self.data.absent, self.prior._excess_variance(), 0)

    @compiled
    def log_error_rates(self) -> tuple[jax.Array, jax.Array]:
        # Finishing within each block spares holding the three sides of every row.
        return self.by_block(Posterior.log_error_rates)

    def _block_flags(self) -> jax.Array:
        return jnp.zeros((), np.int32)

    def _for_valid_rows(self, values: jax.Array) -> jax.Array:
        return jnp.where(per_event(self.invalid, values.ndim - len(self.batch_shape)), jnp.nan, values)

    def _block_summary(self) -> _Summary:
        (posteriors, prior), (mean, variance) = self.updates(), self._moments()
        flags = (
            _flags_that_matter(posteriors, posteriors.each(lambda part: part.status)) | self._block_flags()
        )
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


def component_marginals(data: Likelihood, prior: MixtureBlock) -> tuple[jax.Array, jax.Array]:
    """For flat rows, the log marginal under each component, and its flags."""
    results = prior._replace(parts=tuple(part.marginal_alone() for part in _engines(data, prior).parts))
    return results.each(lambda pair: pair[0]), results.each(
        lambda pair: jnp.broadcast_to(pair[1], pair[0].shape)
    )


def _engines(data: Likelihood, prior: MixtureBlock) -> MixtureBlock:
    from jaxbayes.inference.engines.choose import uncomputed_posterior

    engines = (uncomputed_posterior(data, part, np.int32(0)) for part in prior.parts)
    return prior._replace(parts=tuple(map(_as_component, engines)))


def _as_component(engine: Posterior) -> Posterior:
    """The engine, or a version of it that suits a mixture better."""
    if type(engine) is NormalVectorPosterior:
        return VectorComponent.unchecked(**vars(engine))
    return engine


def _flags_that_matter(blend: MixtureBlock, flags: jax.Array) -> jax.Array:
    missed = (flags & Status.INACCURATE != 0) & (blend.weights > jnp.finfo(blend.weights.dtype).eps)
    return flag(missed.any(axis=0), Status.INACCURATE) | (flags[0] & np.int32(Status.EXACT))


@compiled
def _summarise(posterior: MixturePosterior) -> _Summary:
    return posterior.by_block(type(posterior)._block_summary)
