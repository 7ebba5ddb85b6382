"""A fitted prior with its rows, and what the fit says about itself."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxbayes import likelihoods
from jaxbayes.core import xp
from jaxbayes.core.precision import cached, derived
from jaxbayes.core.records import describe, is_traced
from jaxbayes.core.status import Status
from jaxbayes.distributions import Distribution
from jaxbayes.inference.engines.choose import posterior_after_fit
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.inference.evidence import frequencies, log_likelihood
from jaxbayes.inference.predictor import Predictor, blup_se, nan_if_invalid, over_fits
from jaxbayes.numerics.elementary import safe_sqrt
from jaxbayes.numerics.linear import diagonal


def per_fit[T](function: Callable[[Any], T]) -> derived[T]:
    """A cached property that is NaN for an invalid fit, and works on the batch of fits that vmap returns."""

    def checked(fit: Fit) -> T:
        return nan_if_invalid(fit.status, function(fit))

    @functools.wraps(function)
    def mapped(fit: Fit) -> T:
        return over_fits(checked, fit.status)(fit)

    return cached(mapped)


class Fit(Predictor):
    """What `fit` returns. Summaries that cost a pass over the data are computed on first use.

    Attributes:
        data: the rows that were fitted.
        weights: how many identical rows each stands for, if that was given.
        method: how the prior was fitted.

    Example:
        >>> fitted = jb.fit(likelihoods.Normal([-3, 0, 3], 1), dist.Normal, method="ml")
        >>> fitted.apply(likelihoods.Normal([6], 1)).mean.round(3)
        array([5.])
    """

    prior: Distribution
    data: likelihoods.Likelihood
    weights: jax.Array | None
    design: jax.Array | None
    """The rows' covariates in the basis."""
    gradient_norm: jax.Array
    """The length of the log likelihood's gradient per row, in the fit's unit-free coordinates."""
    noise_floor: jax.Array | None
    """The variance with which rows without noise took part, which is 0 if they were left out."""

    documented = (
        "blup_se data gradient_norm log_design_volume log_likelihood mean_se noise_floor posterior "
        "restricted_log_likelihood standard_errors weights"
    )

    @property
    def fitted_data(self) -> Any:
        """The rows as the fit saw them."""
        return self.data.with_noise_floor(self.noise_floor)

    def posterior(self) -> Posterior:
        """The posterior of the rows that were fitted."""
        return posterior_after_fit(self.data, self.prior, self.status)

    @per_fit
    def log_likelihood(self) -> jax.Array:
        """The log marginal likelihood at the fitted prior, with all constants."""
        return log_likelihood(self.fitted_data, self.weights, self.prior)

    @per_fit
    def params(self) -> Any:
        """The fitted parameters: by name, or shaped like the `params` that `fit` was given."""
        return self._params()

    @per_fit
    def standard_errors(self) -> Any:
        """The standard error of each of `params`; NaN for one that is fixed or on its boundary."""
        return self._standard_errors()

    @per_fit
    def restricted_log_likelihood(self) -> jax.Array:
        """For normal data and a normal prior, the log likelihood with the mean integrated out."""
        return (
            self.log_likelihood + xp.slogdet(2 * np.pi * self._mean_covariance())[1] / 2 + self._log_scale()
        )

    @per_fit
    def log_design_volume(self) -> jax.Array:
        """½ log det XᵀX, which some packages add to the restricted log likelihood."""
        columns = 1 if self.design is None else self.design.shape[-1]  # whose mean products are the identity
        return columns * xp.log(frequencies(self.fitted_data, self.weights).sum()) / 2 - self._log_scale()

    @per_fit
    def mean_se(self) -> jax.Array:
        """The standard errors of a normal prior's mean, with its covariance taken as known."""
        if self.basis is not None:
            raise AttributeError("with covariates, use standard_errors")
        return safe_sqrt(diagonal(self._mean_covariance())).reshape(self.data.event_shape)

    @per_fit
    def blup_se(self) -> jax.Array:
        """For normal data and a normal prior, the posterior sd widened by the fitted mean's error."""
        return blup_se(self.posterior(), self._mean_covariance(), self.design)

    def __repr__(self) -> str:
        readable = not is_traced(self) and np.ndim(self.status) == 0
        status = Status(int(self.status)).words if readable else self.status
        shown: dict[str, Any] = {"prior": self.prior}
        if self.basis is not None:
            named = dict(zip(self.coefficient_names, self.coefficients.T, strict=True))
            shown = self.params | {"coefficients": describe("", named)}
        rest = {"method": self.method, "log_likelihood": self.log_likelihood, "status": status}
        return describe("Fit", shown | rest)

    def _params(self) -> Any:
        raise NotImplementedError

    def _standard_errors(self) -> Any:
        raise NotImplementedError

    def _mean_covariance(self) -> jax.Array:
        if self.mean_covariance is None:
            raise AttributeError("this is defined for plug-in fits of a normal prior to normal data only")
        return self.mean_covariance

    def _log_scale(self) -> jax.Array | float:
        """The log determinant of the map from the covariates to the basis."""
        return 0.0 if self.basis is None else xp.log(diagonal(self.basis.rotation)).sum()


def require_single_fit(fit: Any, caller: str) -> None:
    """Raise unless this is one concrete fit, with its rows."""
    if not isinstance(fit, Fit):
        raise TypeError(f"{caller} takes a Fit of one prior with its rows, but got a {type(fit).__name__}")
    if is_traced(fit) or fit.batch_shape:
        raise TypeError(f"{caller} takes one concrete fit, so call it outside jit, vmap and grad")
    if fit.status & Status.INVALID:
        raise ValueError(f"{caller} got a fit whose status is invalid")
