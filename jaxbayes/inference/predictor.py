"""What a fit has learned, without its rows. This is exactly what is saved."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from jaxbayes import likelihoods
from jaxbayes.core import xp
from jaxbayes.core.layout import align
from jaxbayes.core.loops import select
from jaxbayes.core.precision import public, uncompiled
from jaxbayes.core.records import Node, describe, events, integers, is_traced, map_numbers, static
from jaxbayes.core.status import Status
from jaxbayes.distributions import Distribution, MultivariateNormal, Normal
from jaxbayes.inference.bayes.line_predictive import LinePredictive, hyper_on_line
from jaxbayes.inference.bayes.recognition import posterior_counted_once
from jaxbayes.inference.engines.choose import posterior_after_fit, require_likelihood
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.inference.marginal.covariates import Basis, encode, require_known_values, row_shape
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.elementary import safe_sqrt
from jaxbayes.numerics.linear import diagonal, matmul
lazy from jaxbayes.inference.learned.extrapolation import Coverage, posterior_of_new_rows


class Line(Node):
    """The prior of a plug-in fit with covariates, which needs a row's design to be a distribution."""

    coefficients: jax.Array = events(1)
    squared_spread: jax.Array
    model: Any = static()
    """The class of the likelihood."""

    def for_rows(self, design: jax.Array) -> Distribution:
        """The prior of each row."""
        form, predictor = self.model.form, matmul(design, self.coefficients)
        return form.from_hyper(hyper_on_line(form, predictor, self._squared_spreads(design)))

    def _squared_spreads(self, design: jax.Array) -> jax.Array:
        return self.squared_spread


class SpreadLine(Line):
    """The log of the squared spread is linear in the design too."""

    spread_coefficients: jax.Array = events(1)

    def _squared_spreads(self, design: jax.Array) -> jax.Array:
        return self.squared_spread * xp.exp(xp.clip(matmul(design, self.spread_coefficients), -40, 40))


class Predictor(Node):
    """A fitted prior, and all else that new rows need. A field that a kind of fit lacks is None."""

    prior: Any
    """The fitted prior."""
    status: jax.Array = integers()
    """The fit's `Status` flags."""
    method: str = static()
    basis: Basis | None
    line: Line | LinePredictive | None
    """With covariates, what gives a prior to the columns of the basis."""
    noise_scale: jax.Array | None
    """The scale of `Location` noise, if that was fitted too. It replaces the scale of new data."""
    noise_shape: jax.Array | None
    """The shape of one observation, with which a table's rows became gamma or negative binomial data."""
    noise_correlation: jax.Array | None
    """The correlation of a vector's errors, if that was fitted too. New data get it as well."""
    mean_covariance: jax.Array | None
    """The error matrix of a plug-in normal prior's mean, or of its coefficients in the basis."""
    coverage: Coverage | None
    """The rows that a prior was learned from."""
    conservative: jax.Array | None
    """1 if the error rates are upper bounds, and 0 or None if they are the prior's own probabilities."""
    testing_prior: Any
    """A mixture that favours the null. The error rates are at least those that it gives."""
    digest: jax.Array | None = integers()
    """What `apply` knows the rows of a two-stage fit by."""

    documented = (
        "apply batch_shape coefficient_names coefficients conservative coverage method noise_correlation "
        "noise_scale noise_shape params predict predictor prior spread_coefficient_names status "
        "testing_prior"
    )

    @classmethod
    def of(cls, **fields: Any) -> Self:
        """From the fields that are not None."""
        return cls.unchecked(**dict.fromkeys(field.name for field in dataclasses.fields(cls)) | fields)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of a batch of fits that `vmap` returned, and () for one fit."""
        return np.shape(self.status)

    @property
    def predictor(self) -> Predictor:
        """The same without any rows."""
        fields = {field.name: vars(self)[field.name] for field in dataclasses.fields(Predictor)}
        return Predictor.of(**fields | {"prior": self.prior if self.line is None else self.line})

    def apply(self, new_data: likelihoods.Likelihood, covariates: Any = None) -> Posterior:
        """The posterior of other rows, under everything that was learned."""
        require_likelihood(new_data)
        data = new_data.with_noise_scale(self.noise_scale)
        if self.noise_correlation is not None and isinstance(data, likelihoods.MultivariateNormal):
            data.require_uncorrelated()
            if data.event_shape == self.prior.event_shape:  # else the engine names the mismatch
                data = public(type(data).with_noise_correlation)(data, self.noise_correlation)
        prior: Any = self.prior_for(data, covariates)
        if self.coverage is not None:
            return posterior_of_new_rows(data, self)
        if (digest := self.predictor.digest) is not None:
            return posterior_counted_once(data, prior, self.status, digest)
        return posterior_after_fit(data, prior, self.status)

    def predict(self, covariates: Any = None) -> Distribution:
        """The distribution of a new group's value, or of one for each row of covariates.

        This is `prior`, except that a plug-in normal prior is widened by the error of its fitted mean.
        """
        rows = likelihoods.Normal(np.zeros(row_shape(covariates)), 1.0)  # which say only how many there are
        prior = self.prior_for(rows, covariates)
        if self.mean_covariance is None or type(prior) not in (Normal, MultivariateNormal):
            return prior
        return _widened(prior, self.mean_covariance, self._design_for(rows, covariates))

    def prior_for(self, data: likelihoods.Likelihood, covariates: Any) -> Distribution:
        """The prior of rows with these covariates."""
        if (design := self._design_for(data, covariates)) is None:
            return self.prior
        return public(over_fits(_on_line, self.status))(self.line, design, self.status)

    def blup_se_of(self, rows: Posterior, covariates: Any = None) -> jax.Array:
        """The sd of what `apply` gave, widened by the error of a plug-in normal prior's mean."""
        return blup_se(rows, self.mean_covariance, self._design_for(rows.data, covariates))

    @property
    def coefficient_names(self) -> list[str]:
        """The intercept, then each covariate, or each level but the first of a categorical one."""
        return self._basis().names

    @property
    def spread_coefficient_names(self) -> list[str]:
        """Those of `params["spread_coefficients"]`, the slopes of the log of the prior's squared spread."""
        basis = self._basis()
        return [name for name, moves in zip(basis.names[1:], basis.spread_columns, strict=True) if moves]

    @property
    def coefficients(self) -> jax.Array:
        """Of the mean, its log (Poisson) or its logit (binomial). For other data, of the centre's log."""
        self._basis()
        return self.params["coefficients"]

    @property
    def params(self) -> Any:
        """The fitted parameters, by name."""
        if (line := self.line) is None:
            return self.prior.parameters()
        mean = line.coefficients if isinstance(line, Line) else matmul(line.weights, line.coefficients)
        return {"coefficients": self._basis().to_covariates(mean)}

    def __getattr__(self, name: str) -> Any:
        if name in ("posterior", "log_likelihood", "standard_errors") and type(self) is Predictor:
            raise AttributeError("a saved fit has no rows of its own; use apply")
        return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        status = Status(int(self.status)).words
        return describe("SavedFit", {"prior": self.prior, "method": self.method, "status": status})

    def _basis(self) -> Basis:
        if self.basis is None:
            raise AttributeError("this fit has no covariates")
        return self.basis

    def _design_for(self, data: likelihoods.Likelihood, covariates: Any) -> jax.Array | None:
        if self.basis is None:
            if covariates is not None:
                raise ValueError("this fit has no covariates")
            return None
        require_likelihood(data)
        if covariates is None:
            names = ", ".join(term.name for term in self.basis.terms)
            raise ValueError(f"this fit needs the new rows' covariates: {names}")
        matrix, absent = encode(covariates, data.batch_shape, self.basis.terms), absent_rows(data)
        if not is_traced(data):
            require_known_values(matrix, self.basis.terms, ~absent)
        return public(over_fits(_design, self.status))(self.basis, matrix, absent)


def over_fits[T](function: Callable[..., T], status: jax.Array) -> Callable[..., T]:
    """The function, mapped over the axes that a batch of fits has in front."""
    if not np.ndim(status):
        return function
    return jax.jit(functools.reduce(lambda f, _: jax.vmap(f), range(np.ndim(status)), function))


def nan_if_invalid[T](status: jax.Array, tree: T) -> T:
    """NaN in every array wherever the status, which covers its leading axes, says so."""
    invalid = status & Status.INVALID
    if not isinstance(invalid, jax.Array) and not np.any(invalid):
        return tree
    return map_numbers(lambda x, _: select(invalid, xp.full_like(x, np.nan), x), tree)


@uncompiled
def absent_rows(data: likelihoods.Likelihood) -> jax.Array:
    """Which rows need no covariates."""
    return xp.broadcast_to(data.absent, data.batch_shape)


def _design(basis: Basis, matrix: jax.Array, absent: jax.Array) -> jax.Array:
    """A row that has neither data nor covariates counts as an average one."""
    return basis.design(xp.where(~xp.isfinite(matrix) & (absent[..., None] > 0), basis.centre, matrix))


def _on_line(line: Line | LinePredictive, design: jax.Array, status: Any) -> Distribution:
    return align(nan_if_invalid(status.astype(np.int32), line.for_rows(design)), design.ndim - 1)


def _mean_variance(covariance: jax.Array, design: jax.Array | None) -> jax.Array:
    """xᵀ C x for each row x of the design."""
    if design is None:
        return covariance[..., 0, 0]
    return xp.sum(matmul(design, covariance) * design, axis=-1)


@uncompiled
def _widened(prior: Any, covariance: jax.Array, design: jax.Array | None) -> Distribution:
    if prior.event_shape:
        return prior.replace(covariance=prior.covariance + covariance)
    return prior.replace(scale=xp.sqrt(prior.scale**2 + _mean_variance(covariance, design)))


@uncompiled
def blup_se(rows: Posterior, covariance: Any, design: jax.Array | None) -> jax.Array:
    """The root of the posterior variance plus (I - Z) C (I - Z)ᵀ, where C is that of the fitted mean."""
    if rows.event_shape:
        added = diagonal(cov.sandwich(cov.identity_like(covariance) - rows.credibility, covariance))
    else:
        added = (1 - rows.credibility) ** 2 * _mean_variance(covariance, design)
    return safe_sqrt(rows.variance + added)
