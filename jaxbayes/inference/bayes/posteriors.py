"""The posterior that a two-stage fit gives the groups that it was fitted to, whose data count only once."""

import math
from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.blocks import checkpoint, map_rows
from jaxbayes.core.layout import flatten, per_event
from jaxbayes.core.loops import select
from jaxbayes.core.precision import public
from jaxbayes.core.programs import FEW_ROWS
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions import Distribution
from jaxbayes.distributions.mixture_block import MixtureBlock
from jaxbayes.inference.bayes.line_predictive import LinePredictive
from jaxbayes.inference.bayes.predictive import Predictive, WidenedPredictive, joint_draws
from jaxbayes.inference.engines.choose import posterior_after_fit
from jaxbayes.inference.engines.mixture import MixturePosterior, Summary
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.inference.engines.shared_quantiles import quantiles_of_totals
from jaxbayes.likelihoods import Binomial, Likelihood, Multinomial
from jaxbayes.numerics.linear import diagonal, restrict, solve_consistent
lazy from jaxbayes.inference.bayes.vector_predictive import DirichletPredictive


@uses_xp
class FittedPosterior(MixturePosterior):
    """The nodes' weights already reflect these rows, so they are not reweighted (F3.1)."""

    prior: Predictive
    smooth_prior: LinePredictive | None
    """For draws, if the prior has been thinned: a sum over many rows would show its few nodes."""

    def updates(self) -> tuple[MixtureBlock, MixtureBlock]:
        prior = self.prior.at_modes() if isinstance(self.prior, WidenedPredictive) else self.prior.blend()
        return self._component_posteriors(prior), prior

    def blend(self) -> MixtureBlock:
        if isinstance(self.prior, WidenedPredictive):
            return _updated(self.prior, self.data)
        return super().blend()

    def _inputs(self) -> MixturePosterior:
        return super()._inputs().replace(smooth_prior=None)

    def _shared_quantiles(self, probabilities: np.ndarray) -> Any:
        """A share's posterior is that of a proportion: its category against the rest."""
        data, prior = self.data, self.prior
        if not isinstance(data, Multinomial) or not isinstance(prior, DirichletPredictive):
            return super()._shared_quantiles(probabilities)
        if math.prod(prior.batch_shape) > 1 or math.prod(self.batch_shape) <= FEW_ROWS:
            return None
        prior, counts = flatten(prior, prior.batch_shape), flatten(data, self.batch_shape).counts
        trials, levels = counts.sum(axis=1), probabilities[:, None, None]

        def of_category(k: int) -> np.ndarray:
            share = prior.means[..., k]
            pair = self._inputs().replace(prior=prior.replace(means=xp.stack([share, 1 - share], axis=-1)))

            def quantiles(rows: Binomial) -> Any:
                both = xp.stack([rows.successes, xp.maximum(rows.trials - rows.successes, 0)], axis=-1)
                return pair.replace(data=Multinomial(both))._quantile(xp.asarray(levels))[..., 0]

            return quantiles_of_totals(Binomial(counts[:, k], trials), quantiles)

        found = np.stack([of_category(k) for k in range(counts.shape[1])], axis=-1)
        return found.reshape(len(levels), *self.batch_shape, -1)

    def _sample(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        prior = self.prior
        if self.smooth_prior is not None:
            prior = self.smooth_prior.replace(design=getattr(prior, "design", self.smooth_prior.design))
        return joint_draws(self, prior, key, shape, reweighted=False)


@uses_xp
class SharpPosterior(FittedPosterior):
    """The hyperparameters are known so well that a conjugate prior with the mixture's moments has its shape.

    Quantiles then differ by less than 1e-4 sd (0.04 for vectors), and cost no more than plug-in ones.
    """

    prior: WidenedPredictive

    @property
    def approximate(self) -> bool:
        return False

    @property
    def _matching(self) -> Distribution:
        return self.prior.with_tail(self.prior.matching(self.summary.mean, self.summary.variance), self.data)

    def _block_summary(self) -> Summary:
        mean, variance = self._block_moments()
        return Summary(mean, variance, xp.zeros_like(mean, shape=len(mean)), len(self.event_shape))

    def _cdf(self, value: jax.Array) -> jax.Array:
        return map_rows(lambda pair: pair[0].cdf(pair[1]), (self._matching, value))

    def _quantile(self, probability: jax.Array) -> jax.Array:
        return map_rows(checkpoint(lambda pair: pair[0].quantile(pair[1])), (self._matching, probability))

    def _shared_quantiles(self, probabilities: np.ndarray) -> jax.Array | None:
        return self._matching._shared_quantiles(probabilities)

    def _ends(self) -> tuple[Any, Any]:
        return self._matching._ends()


@uses_xp
class PartlyFittedPosterior(MixturePosterior):
    """Each row pools data that the fit has counted with fresh data. Only the latter reweight the nodes."""

    counted: Likelihood
    fresh: Likelihood

    def _shared_quantiles(self, probabilities: np.ndarray) -> None:
        """A row's depend on both of its parts."""

    def updates(self) -> tuple[MixtureBlock, MixtureBlock]:
        prior = self.prior.blend()
        if isinstance(self.prior, WidenedPredictive):
            prior = prior._replace(
                parts=select(self.counted.absent[None], prior.parts, self.prior.at_modes().parts)
            )
            return self.blend()._replace(parts=self._component_posteriors(prior).parts), prior
        posteriors = self._component_posteriors(prior)
        logs = (
            posteriors.each(lambda part: part.log_marginal) - self.component_marginals(self.counted, prior)[0]
        )
        return posteriors.reweighted(logs)[0], prior

    def blend(self) -> MixtureBlock:
        if not isinstance(self.prior, WidenedPredictive):
            return super().blend()
        after = self.replace(data=self.fresh)._component_posteriors(_updated(self.prior, self.counted))
        after = after.reweighted(after.each(lambda part: part.log_marginal))[0]
        return after._replace(parts=tuple(part.distribution for part in after.parts))

    def _linear_form(self) -> tuple[jax.Array, jax.Array]:
        # Fresh data move a node's coefficients too, which shows in the mean alone.
        credibility, prior_mean = super()._linear_form()
        if not isinstance(self.prior, WidenedPredictive):
            return credibility, prior_mean
        shift = self.blend().moments()[0] - self._updates[0].moments()[0]
        if credibility.ndim == 3:
            shrinkage = np.eye(shift.shape[-1], dtype=shift.dtype) - credibility
            shrunk = diagonal(shrinkage) > 1e-6
            shift = solve_consistent(restrict(shrinkage, shrunk), xp.where(shrunk, shift, 0))
            return credibility, prior_mean + shift
        shrinkage = per_event(1 - credibility, len(self.event_shape))
        shrunk = shrinkage > 1e-6
        return credibility, prior_mean + xp.where(shrunk, shift / xp.where(shrunk, shrinkage, 1), 0)


def fitted_posterior(
    data: Likelihood, prior: Distribution, status: jax.Array, smooth_prior: LinePredictive | None = None
) -> Posterior:
    """The posterior of the rows that gave this prior."""
    sharp = isinstance(prior, WidenedPredictive) and prior.is_sharp
    kind = SharpPosterior if sharp else FittedPosterior
    return posterior_after_fit(data, prior, status, kind, smooth_prior=smooth_prior)


def partly_fitted_posterior(
    data: Likelihood, counted: Likelihood, fresh: Likelihood, prior: Distribution, status: jax.Array
) -> Posterior:
    """The posterior of data that pool what helped to give this prior with what did not."""
    counted, fresh = public(lambda *parts: parts)(counted, fresh)
    return posterior_after_fit(data, prior, status, PartlyFittedPosterior, counted=counted, fresh=fresh)


def _updated(prior: WidenedPredictive, counted: Likelihood) -> MixtureBlock:
    data: Any = jax.tree.map(lambda x: x[None], counted)
    return prior.updated(data)
