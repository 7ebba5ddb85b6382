"""New rows under a learned prior, with a flag on those that lie far outside the fitted ones."""

from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.records import Node
from jaxbayes.core.status import Status, flag
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions.mixture_block import MixtureBlock
from jaxbayes.inference.engines.choose import posterior_after_fit
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.inference.learned.estimates import RoughEstimates
from jaxbayes.inference.learned.posterior import LearnedPosterior
from jaxbayes.likelihoods import Likelihood

_SURPRISE = 1000.0
_ERRORS = 5.0


class Coverage(Node):
    """How many rows were fitted, and the least and greatest of their estimates, on the last axis."""

    rows: jax.Array
    span: jax.Array

    documented = "rows span"

    def event_ndim_of(self, name: str) -> int:
        return np.ndim(self.span) - np.ndim(self.rows) if name == "span" else 0


@uses_xp
class _NewRows(LearnedPosterior):
    """The posterior of rows that the fit did not see.

    At the maximum, no component explains any of n fitted rows n times better than the prior does.
    A new row that goes far past this would have changed the prior, and may look null for that
    reason alone. It gets a prior in which each component has gained the weight of one row.
    """

    coverage: Coverage

    def updates(self) -> tuple[MixtureBlock, MixtureBlock]:
        return self._guarded()[:2]

    def _capacity(self) -> None:
        return None

    def _guarded(self) -> tuple[MixtureBlock, MixtureBlock, jax.Array]:
        """`updates`, and which rows got a prior of their own."""
        prior, rows = self.prior.blend(), xp.maximum(self.coverage.rows, 1)
        posteriors = self._component_posteriors(prior)
        logs = posteriors.each(lambda part: part.log_marginal)
        surprised = logs.max(axis=0) > posteriors.reweighted(logs)[1] + xp.log(_SURPRISE * rows)
        extra = xp.where(surprised & self.data.fittable, 1 / rows, 0)
        weights = (prior.weights + extra) / (1 + self.size * extra)
        return (
            posteriors._replace(weights=weights).reweighted(logs)[0],
            prior._replace(weights=weights),
            extra > 0,
        )

    def _block_flags(self) -> jax.Array:
        centre, width, _ = RoughEstimates.of(self.data.only(self.data.fittable), self.data.fittable)
        low, high = self.coverage.span[..., 0], self.coverage.span[..., 1]
        beyond = xp.maximum(low - centre, centre - high) > (high - low) / 2 + _ERRORS * width
        return flag(self._guarded()[2] | beyond.any(axis=tuple(range(1, beyond.ndim))), Status.OUTSIDE)


def posterior_of_new_rows(data: Likelihood, fit: Any) -> Posterior:
    """`posterior` under a `Predictor`, with the rows flagged that lie far outside its coverage."""
    learned = {name: getattr(fit, name) for name in ("coverage", "conservative", "testing_prior")}
    return posterior_after_fit(data, fit.prior, fit.status, _NewRows, **learned)
