"""`fit` by maximum marginal likelihood."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import likelihoods
from jaxbayes.core import xp
from jaxbayes.core.layout import align
from jaxbayes.core.programs import jit
from jaxbayes.core.records import integers, is_traced
from jaxbayes.core.status import Status, flag
from jaxbayes.inference.marginal.objective import Objective, Parametrisation
from jaxbayes.inference.marginal.search import solve
from jaxbayes.inference.predictor import nan_if_invalid
from jaxbayes.inference.result import Fit
from jaxbayes.numerics import newton
from jaxbayes.numerics.linear import matmul, restrict


class LikelihoodFit(Fit):
    """A fit that maximises a marginal likelihood."""

    parametrisation: Parametrisation
    minimum: newton.Minimum = integers()

    @property
    def objective(self) -> Objective:
        """What was minimised."""
        return Objective.of(
            self.parametrisation, self.parametrisation.rows(self.fitted_data, self.weights, self.design)
        )

    def _params(self) -> Any:
        return self.parametrisation.parameters(self.minimum.point)

    def _standard_errors(self) -> Any:
        information = jit(_information) if self.parametrisation.per_row else _information
        return _delta_method(
            self.parametrisation, self.minimum, information(self.objective, self.minimum.point)
        )


def fit_ml(
    data: likelihoods.Likelihood,
    weights: jax.Array | None,
    objective: Objective,
    optimizer: newton.Optimizer = None,
    method: str = "ml",
) -> LikelihoodFit:
    """The fit at the global minimum of an objective for these data."""
    model, found = objective.parametrisation, solve(objective, optimizer).found
    found = found._replace(point=model.settled(xp.stop_gradient(objective), found))
    if is_traced(objective):
        found = found._replace(point=newton.implicit(objective.value, found.point, found.free))
    status = model.status_at(found.point) | flag(~found.converged, Status.NOT_CONVERGED)
    status = xp.where(status & Status.INVALID, np.int32(Status.INVALID), status)
    fitted = (
        model.prior(found.point),
        model.noise_scale(found.point),
        model.mean_covariance(objective, found.point),
    )
    prior, noise_scale, mean_covariance = nan_if_invalid(status, fitted)
    data, weights = align((data.with_noise_scale(noise_scale), weights), len(data.batch_shape))
    return LikelihoodFit.of(
        prior=prior,
        status=status,
        method=method,
        noise_scale=noise_scale,
        mean_covariance=mean_covariance,
        data=data,
        weights=weights,
        gradient_norm=found.gradient_norm,
        parametrisation=model,
        minimum=found,
    )


def _information(objective: Objective, point: jax.Array) -> jax.Array:
    return objective.parametrisation.information(objective, point)


@jit
def _delta_method(model: Parametrisation, found: newton.Minimum, information: jax.Array) -> Any:
    """The parameters' standard errors; NaN for one that was fixed or is on its boundary."""
    covariance = jnp.linalg.inv(restrict(information, found.free))

    def error(value: jax.Array, jacobian: jax.Array) -> jax.Array:
        jacobian = jnp.where(found.free, jacobian, 0)
        variance = jnp.sum(matmul(jacobian, covariance) * jacobian, axis=-1)
        known = (variance > 0) & jnp.isfinite(value)
        return jnp.where(known, jnp.sqrt(jnp.where(known, variance, 1)), jnp.nan)

    return jax.tree.map(error, model.parameters(found.point), jax.jacfwd(model.parameters)(found.point))
