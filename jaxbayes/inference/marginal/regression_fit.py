"""Fits whose prior moves with covariates."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxbayes import likelihoods
from jaxbayes.core.layout import align
from jaxbayes.core.precision import compiled, public
from jaxbayes.core.programs import jit
from jaxbayes.core.records import describe, is_traced
from jaxbayes.distributions import Distribution
from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.inference.engines.choose import posterior_after_fit, require_likelihood
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.inference.marginal.covariates import Basis, encode, require_known_values
from jaxbayes.inference.marginal.fit import LikelihoodFit, conclude
from jaxbayes.inference.marginal.regression import (
    RegressionObjective,
    design_for,
    information_matrix,
    is_present,
    search_regression,
)
from jaxbayes.inference.result import Fit, nan_if_invalid, over_fits
from jaxbayes.numerics import newton
from jaxbayes.numerics.linear import matmul


class WithCovariates(Fit):
    """A fit whose prior differs from row to row."""

    basis: Basis

    @property
    def coefficient_names(self) -> list[str]:
        """The intercept, then each covariate, or each level but the first of a categorical one."""
        return self.basis.names

    @property
    def coefficients(self) -> jax.Array:
        """On the scale of the mean, its log (Poisson) or its logit (binomial)."""
        return self.params["coefficients"]

    def prior_for(self, data: likelihoods.Likelihood, covariates: Any) -> Distribution:
        """The prior of rows with these covariates."""
        require_likelihood(data)
        if covariates is None:
            raise ValueError(
                f"this fit needs the new rows' covariates: {', '.join(t.name for t in self.basis.terms)}"
            )
        matrix, _ = encode(covariates, data.batch_shape, self.basis.terms)
        if not is_traced(data):
            require_known_values(matrix, self.basis.terms, public(is_present)(data))
        return _prior_for(self.replace(data=None, weights=None), data, matrix)

    def _design(self, data: likelihoods.Likelihood, covariates: Any) -> Any:
        return _design_for(self.basis, encode(covariates, data.batch_shape, self.basis.terms)[0], data)

    def _shown(self) -> dict[str, Any]:
        coefficients = dict(zip(self.coefficient_names, self.coefficients.T, strict=True))
        return self.params | {"coefficients": describe("", coefficients)}

    def _prior_at(self, design: jax.Array) -> Distribution:
        raise NotImplementedError


_design_for = compiled(lambda basis, matrix, data: design_for(basis, matrix, data.absent))


@compiled
def _prior_for(fit: WithCovariates, data: likelihoods.Likelihood, matrix: jax.Array) -> Distribution:
    def prior(fit: WithCovariates, matrix: jax.Array, absent: jax.Array) -> Distribution:
        design = design_for(fit.basis, matrix, absent)
        return align(nan_if_invalid(fit.status, fit._prior_at(design)), design.ndim - 1)

    return over_fits(prior, fit)(fit, matrix, jnp.broadcast_to(data.absent, matrix.shape[:-1]))


class CovariateFit(WithCovariates, LikelihoodFit):
    """Coefficients and a spread that maximise the marginal likelihood."""

    objective: RegressionObjective

    def posterior(self) -> Posterior:
        return posterior_after_fit(self.data, self.prior, self.status)

    def _prior_at(self, design: jax.Array) -> Distribution:
        return self.objective.replace(design=design).prior(self.minimum.point)

    def _mean_covariance(self) -> jax.Array:
        precisions = self._precisions().ravel()
        return jnp.linalg.inv(information_matrix(self.objective.design[: len(precisions)], precisions))

    def _log_design_determinant(self, counts: jax.Array) -> jax.Array:
        products = information_matrix(self.objective.design[: counts.size], counts.ravel())
        return jnp.linalg.slogdet(products)[1] - 2 * jnp.log(jnp.diagonal(self.basis.rotation)).sum()

    def _mean_error(self) -> tuple[jax.Array, jax.Array]:
        covariance, design = self._mean_covariance(), unpadded(self.objective.design, self.data.batch_shape)
        units = 2 * jnp.log(jnp.diagonal(self.basis.rotation)).sum()
        log_volume = jnp.linalg.slogdet(2 * jnp.pi * covariance)[1] + units
        return jnp.sum(matmul(design, covariance) * design, axis=-1), log_volume


def unpadded(design: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """An objective's design, in the shape of the rows that were given."""
    return design[: math.prod(shape)].reshape(*shape, -1)


def fit_regression(
    data: ExponentialLikelihood,
    weights: jax.Array | None,
    objective: RegressionObjective,
    method: str,
    optimizer: newton.Optimizer,
) -> CovariateFit:
    """`fit` by maximum likelihood, restricted or not."""
    found = search_regression(objective, optimizer)[0]
    shaped = objective.replace(design=unpadded(objective.design, data.batch_shape))
    _, _, status, found = conclude(objective, found, is_traced((objective, found)))
    data, weights = align((data, weights), len(data.batch_shape))
    return CovariateFit.unchecked(
        prior=_fitted_prior(shaped, found.point, status),
        data=data,
        weights=weights,
        gradient_norm=found.gradient_norm,
        status=status,
        method=method,
        objective=objective,
        minimum=found,
        noise_scale=None,
        noise_floor=None,
        basis=objective.basis,
    )


@jit
def _fitted_prior(objective: RegressionObjective, point: jax.Array, status: jax.Array) -> Distribution:
    return align(nan_if_invalid(status, objective.prior(point)), objective.design.ndim - 1)
