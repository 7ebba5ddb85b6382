"""A fitted prior, with what the fit says about itself."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import likelihoods
from jaxbayes.core.precision import compiled, derived
from jaxbayes.core.records import Node, describe, integers, is_traced, map_numbers, static
from jaxbayes.core.status import Status
from jaxbayes.distributions import Distribution, MultivariateNormal, Normal
from jaxbayes.inference.engines.choose import posterior_after_fit
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.inference.evidence import frequencies, log_likelihood
from jaxbayes.inference.marginal.covariates import row_shape
from jaxbayes.numerics.elementary import safe_sqrt
from jaxbayes.numerics.linear import matmul
from jaxbayes.numerics.special import LOG_2PI

T = TypeVar("T")


def per_fit(function: Callable[[Any], T]) -> derived[T]:
    """A derived property that also works on the batch of fits that vmap returns."""

    @functools.wraps(function)
    def mapped(fit: "Fit") -> T:
        return over_fits(function, fit)(fit)

    return derived(mapped)


def over_fits(function: Callable[..., T], fit: "Fit") -> Callable[..., T]:
    """The function, mapped over the axes that a batch of fits has in front."""
    return functools.reduce(lambda f, _: jax.vmap(f), range(fit.status.ndim), function)


class Fit(Node):
    """What `fit` returns. Summaries that cost a pass over the data are computed on first use."""

    prior: Distribution
    """The fitted prior."""
    data: likelihoods.Likelihood
    weights: jax.Array | None
    gradient_norm: jax.Array
    """The length of the log likelihood's gradient per row, in the fit's unit-free coordinates."""
    status: jax.Array = integers()
    """The fit's `Status` flags."""
    method: str = static()
    noise_floor: jax.Array | None
    """The variance with which rows without noise took part, which is 0 if they were left out."""

    @property
    def fitted_data(self) -> Any:
        """The rows as the fit saw them."""
        return self.data.with_noise_floor(self.noise_floor)

    def posterior(self) -> Posterior:
        """The posterior of the rows that were fitted."""
        return self.apply(self.data)

    def apply(self, new_data: likelihoods.Likelihood, covariates: Any = None) -> Posterior:
        """The posterior of other rows, under everything that was learned."""
        return posterior_after_fit(new_data, self.prior_for(new_data, covariates), self.status)

    def predict(self, covariates: Any = None) -> Distribution:
        """The distribution of a new group's value, or of one for each row of covariates.

        This is `prior`, except that a plug-in normal prior is widened by the error of its fitted mean.
        """
        rows = likelihoods.Normal(np.zeros(row_shape(covariates)), 1.0)  # which say only how many there are
        prior, error = self.prior_for(rows, covariates), self.mean_error_matrix()
        return prior if error is None else _widened(prior, error, self._design(rows, covariates))

    def mean_error_matrix(self) -> jax.Array | None:
        """Of the mean or the coefficients of a plug-in normal prior. Other priors have none."""
        normal = isinstance(self.data, likelihoods.Normal) and type(self.prior) is Normal
        vectors = type(self.prior) is MultivariateNormal and hasattr(type(self), "mean_se")
        return _mean_covariance(self) if normal or vectors else None

    def prior_for(self, data: likelihoods.Likelihood, covariates: Any) -> Distribution:
        """The prior of rows with these covariates."""
        if covariates is not None:
            raise ValueError("this fit has no covariates")
        return self.prior

    @per_fit
    def log_likelihood(self) -> jax.Array:
        """The log marginal likelihood at the fitted prior, with all constants."""
        return nan_if_invalid(self.status, log_likelihood(self.fitted_data, self.weights, self.prior))

    @per_fit
    def params(self) -> Any:
        """The fitted parameters: by name, or shaped like the `params` that `fit` was given."""
        return nan_if_invalid(self.status, self._params())

    @per_fit
    def standard_errors(self) -> Any:
        """The standard error of each of `params`; NaN for one that is fixed or on its boundary."""
        return nan_if_invalid(self.status, self._standard_errors())

    @per_fit
    def restricted_log_likelihood(self) -> jax.Array:
        """For normal data and a normal prior, the log likelihood with the mean integrated out."""
        return self.log_likelihood + self._mean_error()[1] / 2

    @per_fit
    def log_design_volume(self) -> jax.Array:
        """½ log det XᵀX, which some packages add to the restricted log likelihood."""
        return self._log_design_determinant(frequencies(self.fitted_data, self.weights)) / 2

    @per_fit
    def blup_se(self) -> jax.Array:
        """For normal data and a normal prior, the posterior sd widened by the fitted mean's error."""
        rows = self.posterior()
        return safe_sqrt(rows.variance + (1 - rows.credibility) ** 2 * self._mean_error()[0])

    def __repr__(self) -> str:
        readable = not is_traced(self) and np.ndim(self.status) == 0
        status = Status(int(self.status)).words if readable else self.status
        rest = {"method": self.method, "log_likelihood": self.log_likelihood, "status": status}
        return describe("Fit", self._shown() | rest)

    def _shown(self) -> dict[str, Any]:
        return {"prior": self.prior}

    def _design(self, data: likelihoods.Likelihood, covariates: Any) -> Any:
        return np.ones(1)

    def _params(self) -> Any:
        raise NotImplementedError

    def _standard_errors(self) -> Any:
        raise NotImplementedError

    def _mean_error(self) -> tuple[jax.Array, jax.Array]:
        """The variance of each row's least-squares mean, and log det(2π × the coefficients' covariance)."""
        variance = self._mean_covariance()[0, 0]
        return variance, LOG_2PI + jnp.log(variance)

    def _log_design_determinant(self, counts: jax.Array) -> jax.Array:
        return jnp.log(counts.sum())

    def _mean_covariance(self) -> jax.Array:
        return 1 / self._precisions().sum().reshape(1, 1)

    def _precisions(self) -> jax.Array:
        if not isinstance(self.data, likelihoods.Normal) or self.data.conjugate(self.prior) is None:
            raise AttributeError("this is defined for plug-in fits of a normal prior to normal data only")
        counts = frequencies(self.fitted_data, self.weights)
        return counts / (self.fitted_data.only(counts != 0).se ** 2 + self.prior.variance)


_mean_covariance = compiled(lambda fit: over_fits(type(fit)._mean_covariance, fit)(fit))


@compiled
def _widened(prior: Any, error: jax.Array, design: jax.Array) -> Distribution:
    if prior.event_shape:
        return prior.replace(covariance=prior.covariance + error)
    added = jnp.sum(matmul(design[..., None, :], error)[..., 0, :] * design, axis=-1)
    return prior.replace(scale=jnp.sqrt(prior.scale**2 + added))


def nan_if_invalid(status: jax.Array, tree: T) -> T:
    """NaN in every array, if the status says so."""
    return map_numbers(lambda x, _: jnp.where(status & Status.INVALID, jnp.nan, x), tree)
