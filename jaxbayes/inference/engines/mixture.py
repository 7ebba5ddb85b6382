"""The mixture engine: run the components' own engine, then reweight them."""

import functools
import math
from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.layout import per_event
from jaxbayes.core.precision import ArrayLike
from jaxbayes.core.records import Node, static
from jaxbayes.core.status import Status, flag
from jaxbayes.core.summaries import row_method, row_property, uses_xp
from jaxbayes.distributions import Distribution, InverseGamma
from jaxbayes.distributions.abstract_mixture import AbstractMixture, Capacity
from jaxbayes.distributions.centred import Hyper
from jaxbayes.distributions.mixture_block import MixtureBlock
from jaxbayes.inference.engines.posterior import Posterior, inverse_gamma
from jaxbayes.inference.engines.shared_quantiles import interpolated_quantiles
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics.linear import diagonal, matvec, restrict, solve_consistent


class Summary(Node):
    """What one pass over a mixture's components gives."""

    mean: jax.Array
    variance: jax.Array
    flags: jax.Array
    """As floats, so that they are reshaped with the rows."""
    event_ndim: int = static()

    def event_ndim_of(self, name: str) -> int:
        return 0 if name == "flags" else self.event_ndim


@uses_xp
class MixturePosterior(AbstractMixture, Posterior):
    """The posterior under a mixture: a mixture of the components' posteriors (F3.1)."""

    prior: AbstractMixture
    summary: Summary
    """One pass gives these, so they are computed together, by `completed`."""
    capacity: Capacity | None = static()
    """From the prior's `capacity_for`."""

    documented = "weights"

    @row_property
    def weights(self) -> jax.Array:
        """The posterior probability of each component, on the last axis."""
        return self._for_valid_rows(self.replace(capacity=None).by_block(MixturePosterior._block_weights))

    @row_property
    def credibility(self) -> jax.Array:
        """W: the posterior mean of the components' Z (F3.2)."""
        return self.linear_form()[0]

    @row_property
    def prior_mean(self) -> jax.Array:
        """λ: the mean is W x̄ + (I - W) λ (F3.3). Where that does not define λ, the prior's mean."""
        return self.linear_form()[1]

    @row_method
    def linear_form(self) -> tuple[jax.Array, jax.Array]:
        capacity = self.capacity and self.capacity._replace(points=0)  # a `PointMass` has no Z
        conjugate = self.replace(capacity=capacity)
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

    def with_source(self, source: AbstractMixture) -> MixturePosterior:
        return self.replace(prior=self.prior.with_source(source))

    def completed(self) -> MixturePosterior:
        posterior = self.replace(capacity=self._capacity())
        return posterior.replace(summary=_summarise(posterior))

    @row_method
    def marginal_alone(self) -> tuple[jax.Array, jax.Array]:
        total, flags = self.by_block(MixturePosterior._block_marginal)
        return self._for_valid_rows(xp.where(self.data.absent, 0, total)), flags

    def _shared_quantiles(self, probabilities: np.ndarray) -> Any:
        return None if self.has_atoms else interpolated_quantiles(self, probabilities)

    def updates(self) -> tuple[MixtureBlock, MixtureBlock]:
        """For flat rows, the components' posteriors with their new weights, and the prior."""
        prior = self.prior.blend()
        posteriors = self._component_posteriors(prior)
        return posteriors.reweighted(posteriors.each(lambda part: part.log_marginal))[0], prior

    def blend(self) -> MixtureBlock:
        posteriors = self._updates[0]
        return posteriors._replace(parts=tuple(part.distribution for part in posteriors.parts))

    def marginal_blend(self) -> MixtureBlock:
        return self.prior.marginals_of(self.blend(), self.data)

    @functools.cached_property
    def _updates(self) -> tuple[MixtureBlock, MixtureBlock]:
        return self.updates()

    def _component_posteriors(self, prior: MixtureBlock) -> MixtureBlock:
        data = self.prior.data_at_components(self.data)
        engines = (self.engine_for(data, part, component=True) for part in prior.parts)
        return prior._replace(parts=tuple(engine.completed() for engine in engines))

    def component_marginals(self, data: Likelihood, prior: MixtureBlock) -> list[jax.Array]:
        """For flat rows, the log marginal under each component, and its flags."""
        data = data if self.prior is None else self.prior.data_at_components(data)
        return prior.several(
            lambda part: xp.broadcast_arrays(*self.engine_for(data, part, component=True).marginal_alone())
        )

    def _inputs(self) -> MixturePosterior:
        prior = self.prior.compacted(self.capacity) if self.capacity else self.prior._inputs()  # type: ignore[attr-defined]
        return self.replace(prior=prior, fit_status=None, summary=None, capacity=None)

    def _capacity(self) -> Capacity | None:
        return self.prior.capacity_for(math.prod(self.batch_shape))

    def _excess_variance(self) -> jax.Array:
        return xp.where(self.data.absent, self.prior._excess_variance(), 0)

    @row_method
    def log_error_rates(self, null: ArrayLike) -> tuple[jax.Array, jax.Array]:
        # Finishing within each block spares holding the three sides of every row.
        return self.by_block(Posterior.log_error_rates, xp.asarray(null))

    def _for_valid_rows(self, values: jax.Array) -> jax.Array:
        return xp.where(per_event(self.invalid, values.ndim - len(self.batch_shape)), np.nan, values)

    def _block_weights(self) -> jax.Array:
        return self._updates[0].weights.T

    def _block_marginal(self) -> tuple[jax.Array, jax.Array]:
        prior = self.prior.blend()
        logs, flags = self.component_marginals(self.data, prior)
        weighted, total = prior.reweighted(logs)
        return total, _flags_that_matter(weighted, flags)

    def _block_flags(self) -> jax.Array:
        return xp.zeros((), np.int32)

    def _block_summary(self) -> Summary:
        (posteriors, prior), (mean, variance) = self._updates, self._block_moments()
        events = tuple(range(1, variance.ndim))
        flags = self._block_flags() | flag(~xp.isfinite(variance).all(axis=events), Status.NO_MOMENT)
        flags = flags | flag((prior.moments()[1] == 0).all(axis=events), Status.BOUNDARY)
        if any(part.approximate for part in posteriors.parts):  # the rest add nothing to the data's
            flags = flags | _flags_that_matter(posteriors, posteriors.each(lambda part: part.status))
        return Summary(mean, variance, flags.astype(mean.dtype), len(events))

    def _linear_form(self) -> tuple[jax.Array, jax.Array]:
        posteriors, prior = self.updates()
        credibilities, means = (
            posteriors.each(lambda part: part.credibility),
            prior.each(lambda part: part.mean),
        )
        credibility, fallback = posteriors.average(credibilities), prior.average(means)
        if credibilities.ndim == 4:
            shrinkages = np.eye(means.shape[-1], dtype=means.dtype) - credibilities
            shrinkage = posteriors.average(shrinkages)
            defined = diagonal(shrinkage) > 0
            pull = xp.where(defined, posteriors.average(matvec(shrinkages, means - fallback)), 0)
            # Singular noise leaves a direction that is not shrunk, in which any mean would do.
            return credibility, fallback + solve_consistent(restrict(shrinkage, defined), pull)
        shrinkages = per_event(xp.where(xp.isnan(credibilities), 0, 1 - credibilities), means.ndim - 2)
        pulls = shrinkages * means
        if getattr(getattr(self.data, "form", None), "extra_weight", 0):  # a prior mean may be infinite
            own = posteriors.each(lambda part: part.mean) - credibilities * self.data.rough()[0]
            pulls = xp.where(xp.isinf(means), own, pulls)
        shrinkage, pull = posteriors.average(shrinkages), posteriors.average(pulls)
        defined = (shrinkage > 0) & per_event(~xp.isnan(credibility), means.ndim - 2)
        return credibility, xp.where(defined, pull / xp.where(defined, shrinkage, 1), fallback)

    def _moderated(self) -> Distribution:
        return InverseGamma.from_hyper(self.by_block(MixturePosterior._block_moderated))

    def _block_moderated(self) -> Hyper:
        blend = self.blend()
        centres, dispersions = blend.several(lambda part: inverse_gamma(part).hyper)
        precision = blend.average(1 / centres)
        ratios = 1 / (centres * precision)
        return Hyper(1 / precision, blend.average(ratios**2 * dispersions + (ratios - 1) ** 2))

    def _mean(self) -> jax.Array:
        return self.summary.mean

    def _variance(self) -> jax.Array:
        return self.summary.variance

    def _log_marginal(self) -> jax.Array:
        return self.marginal_alone()[0]

    def _status(self) -> jax.Array:
        return self.summary.flags.astype(np.int32)


def _flags_that_matter(blend: MixtureBlock, flags: jax.Array) -> jax.Array:
    missed = (flags & np.int32(Status.INACCURATE) != 0) & (blend.weights > np.finfo(blend.weights.dtype).eps)
    return flag(missed.any(axis=0), Status.INACCURATE) | (flags[0] & np.int32(Status.EXACT))


@row_method
def _summarise(posterior: MixturePosterior) -> Summary:
    return posterior.by_block(type(posterior)._block_summary)
