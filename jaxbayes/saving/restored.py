"""A fit without its rows, as it is read from a file."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxbayes import likelihoods
from jaxbayes.core.precision import compiled
from jaxbayes.core.records import Node, describe, events, integers, static
from jaxbayes.core.status import Status
from jaxbayes.distributions import Distribution
from jaxbayes.inference.bayes.predictive import hyper_on_line
from jaxbayes.inference.bayes.recognition import posterior_counted_once
from jaxbayes.inference.engines.choose import posterior_after_fit, require_likelihood
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.inference.learned.extrapolation import Coverage, posterior_of_new_rows
from jaxbayes.inference.marginal.regression_fit import WithCovariates
from jaxbayes.inference.result import Fit
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.elementary import safe_sqrt
from jaxbayes.numerics.linear import diagonal, matmul


class Line(Node):
    """The prior of a plug-in fit with covariates, which needs a row's design to be a distribution."""

    coefficients: jax.Array = events(1)
    squared_spread: jax.Array
    model: Any = static()
    """The class of the likelihood."""


class SavedFit(Fit):
    """A fit that was read from a file. It has no rows, and is only for `apply`."""

    noise_scale: jax.Array | None
    coverage: Coverage | None
    conservative: jax.Array | None
    digest: jax.Array | None = integers()
    """Of the rows of a two-stage fit."""
    mean_covariance: jax.Array | None
    """For normal priors, the error matrix of the plug-in mean or coefficients."""

    def apply(self, new_data: likelihoods.Likelihood, covariates: Any = None) -> Posterior:
        require_likelihood(new_data)
        data = new_data.with_noise_scale(self.noise_scale)
        prior: Any = self.prior_for(data, covariates)
        if self.coverage is not None:
            return posterior_of_new_rows(data, prior, self.status, self.coverage, self.conservative)
        if self.digest is not None:
            return posterior_counted_once(data, prior, self.status, self.digest)
        return posterior_after_fit(data, prior, self.status)

    def blup_se_of(self, rows: Posterior, covariates: Any = None) -> jax.Array:
        """`blup_se` for what `apply` gave."""
        return _blup_se(rows, self.mean_covariance, self._design(rows.data, covariates))

    def posterior(self) -> Posterior:
        raise self._needs_rows()

    @property
    def log_likelihood(self) -> jax.Array:
        """Not kept."""
        raise self._needs_rows()

    def __repr__(self) -> str:
        status = Status(int(self.status)).words
        return describe("SavedFit", {"prior": self.prior, "method": self.method, "status": status})

    def mean_error_matrix(self) -> jax.Array | None:
        return self.mean_covariance

    def _params(self) -> Any:
        return self.prior.parameters()

    def _standard_errors(self) -> Any:
        raise self._needs_rows()

    def _needs_rows(self) -> Exception:
        return AttributeError("a saved fit has no rows of its own; use apply")


class SavedRegression(WithCovariates, SavedFit):
    """A saved fit with covariates."""

    prior: Any

    def _prior_at(self, design: jax.Array) -> Distribution:
        if not isinstance(self.prior, Line):
            return self.prior.replace(design=design)
        form, predictors = self.prior.model.form, matmul(design, self.prior.coefficients)
        return form.from_hyper(hyper_on_line(form, predictors, self.prior.squared_spread))

    def _params(self) -> Any:
        line = self.prior
        mean = line.coefficients if isinstance(line, Line) else matmul(line.weights, line.coefficients)
        return {"coefficients": self.basis.to_covariates(mean)}


@compiled
def _blup_se(rows: Posterior, covariance: Any, design: jax.Array) -> jax.Array:
    if rows.event_shape:
        added = diagonal(cov.sandwich(cov.identity_like(covariance) - rows.credibility, covariance))
    else:
        added = (1 - rows.credibility) ** 2 * jnp.sum(matmul(design, covariance) * design, axis=-1)
    return safe_sqrt(rows.variance + added)
