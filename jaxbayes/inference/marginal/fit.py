"""The fit at the minimum of an objective."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxbayes import likelihoods
from jaxbayes.core.layout import align
from jaxbayes.core.programs import jit_with
from jaxbayes.core.records import integers, is_traced
from jaxbayes.core.status import Status, flag
from jaxbayes.distributions import Distribution
from jaxbayes.inference.engines.choose import require_likelihood
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.inference.marginal.objective import Objective
from jaxbayes.inference.result import Fit, nan_if_invalid
from jaxbayes.numerics import newton


class LikelihoodFit(Fit):
    """A fit that maximises a marginal likelihood."""

    objective: Objective
    minimum: newton.Minimum = integers()
    noise_scale: jax.Array | None
    """The scale of `Location` noise, if that was fitted too. It replaces the scale of new data."""

    def apply(self, new_data: likelihoods.Likelihood, covariates: Any = None) -> Posterior:
        require_likelihood(new_data)
        return super().apply(new_data.with_noise_scale(self.noise_scale), covariates)

    def _params(self) -> Any:
        return self.objective.parameters(self.minimum.point)

    def _standard_errors(self) -> Any:
        return self.objective.standard_errors(self.minimum)


@jit_with("differentiable")
def conclude(
    objective: Objective, found: newton.Minimum, differentiable: bool
) -> tuple[Distribution, jax.Array | None, jax.Array, newton.Minimum]:
    """What a minimum gives. The implicit derivative is optional, as tracing it is slow."""
    if differentiable:
        found = found._replace(point=newton.implicit(objective.value, found.point, found.free))
    status = objective.status_at(found.point) | flag(~found.converged, Status.NOT_CONVERGED)
    status = jnp.where(status & Status.INVALID, jnp.int32(Status.INVALID), status)
    prior, noise_scale = nan_if_invalid(
        status, (objective.prior(found.point), objective.noise_scale(found.point))
    )
    return prior, noise_scale, status, found


def from_minimum(
    data: likelihoods.Likelihood,
    weights: jax.Array | None,
    method: str,
    objective: Objective,
    found: newton.Minimum,
    kind: type[LikelihoodFit] = LikelihoodFit,
) -> Fit:
    """The fit at a minimum of its objective."""
    prior, noise_scale, status, found = conclude(objective, found, is_traced((objective, found)))
    data, weights = align((data.with_noise_scale(noise_scale), weights), len(data.batch_shape))
    return kind(
        prior, data, weights, found.gradient_norm, status, method, None, objective, found, noise_scale
    )
