"""What `fit` learned, without its rows: to a document, and back to something that can be applied."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import distributions, likelihoods
from jaxbayes.distributions import Distribution
from jaxbayes.inference.bayes.predictive import GridPredictive, LinePredictive
from jaxbayes.inference.engines.choose import posterior_after_fit, require_likelihood
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.inference.learned.extrapolation import Coverage, posterior_of_new_rows
from jaxbayes.inference.marginal.covariates import Basis, Term, column_names, encode
from jaxbayes.inference.marginal.regression import WithCovariates, design_for, hyper_on_line
from jaxbayes.inference.result import Fit
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.elementary import safe_sqrt
from jaxbayes.numerics.linear import diagonal, matmul
from jaxbayes.numerics.precision import compiled
from jaxbayes.numerics.pytree import Node, describe, events, static
from jaxbayes.numerics.status import Status
from jaxbayes.saving.fields import Fields, header, plain
from jaxbayes.saving.priors import prior_document, read_prior

_LINKS = {"identity": likelihoods.Normal, "log": likelihoods.Poisson, "logit": likelihoods.Binomial}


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
    mean_covariance: jax.Array | None
    """For normal priors, the error matrix of the plug-in mean or coefficients."""

    def apply(self, new_data: likelihoods.Likelihood, covariates: Any = None) -> Posterior:
        require_likelihood(new_data)
        data = new_data.with_noise_scale(self.noise_scale)
        prior: Any = self.prior_for(data, covariates)
        if self.coverage is not None:
            return posterior_of_new_rows(data, prior, self.status, self.coverage)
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

    def _design(self, data: likelihoods.Likelihood, covariates: Any) -> Any:
        return np.ones(1)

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

    def _design(self, data: likelihoods.Likelihood, covariates: Any) -> Any:
        return _design_for(self.basis, encode(covariates, data.batch_shape, self.basis.terms)[0], data)

    def _params(self) -> Any:
        line = self.prior
        mean = line.coefficients if isinstance(line, Line) else matmul(line.weights, line.coefficients)
        return {"coefficients": self.basis.to_covariates(mean)}


_design_for = compiled(lambda basis, matrix, data: design_for(basis, matrix, data.absent))


@compiled
def _blup_se(rows: Posterior, covariance: Any, design: jax.Array) -> jax.Array:
    if rows.event_shape:
        added = diagonal(cov.sandwich(cov.identity_like(covariance) - rows.credibility, covariance))
    else:
        added = (1 - rows.credibility) ** 2 * jnp.sum(matmul(design, covariance) * design, axis=-1)
    return safe_sqrt(rows.variance + added)


def fit_document(fit: Any) -> dict[str, Any]:
    """All that `apply` needs. Coefficients are those of the covariates less their centres."""
    document = header(fit)
    basis, coverage, covariance = getattr(fit, "basis", None), getattr(fit, "coverage", None), _errors(fit)
    turn = np.eye(1 if covariance is None else len(covariance))
    if basis is not None:
        turn = np.eye(len(basis.centre) + 1)
        turn[1:, 1:] = basis.rotation
    elif np.prod(fit.prior.batch_shape) > 1:
        raise ValueError("this prior differs from row to row, so it cannot be saved for other rows")
    return document | {
        "prior": _prior_document(fit, turn),
        "covariates": basis
        and {
            "terms": [{"name": name, "levels": levels and list(levels)} for name, levels in basis.terms],
            "centre": plain(basis.centre),
        },
        "mean_covariance": None if covariance is None else plain(turn @ np.asarray(covariance) @ turn.T),
        "noise_scale": plain(getattr(fit, "noise_scale", None)),
        "coverage": coverage and {"rows": plain(coverage.rows), "span": plain(coverage.span)},
    }


def _errors(fit: Any) -> Any:
    if isinstance(fit, SavedFit):
        return fit.mean_covariance
    normal = isinstance(fit.data, likelihoods.Normal) and type(fit.prior) is distributions.Normal
    vectors = type(fit.prior) is distributions.MultivariateNormal and hasattr(fit, "mean_se")
    return _mean_covariance(fit) if normal or vectors else None


_mean_covariance = compiled(lambda fit: fit._mean_covariance())
_line = compiled(lambda fit: fit.objective.line(fit.minimum.point))


def _prior_document(fit: Any, turn: np.ndarray) -> dict[str, Any]:
    prior = fit.prior
    if isinstance(fit, WithCovariates) and not isinstance(prior, Line | LinePredictive):
        coefficients, squared_spread = _line(fit)
        prior = Line(coefficients, squared_spread, type(fit.data))
    if isinstance(prior, LinePredictive):
        prior = prior.for_rows(prior.design)
    if isinstance(prior, Line | LinePredictive):
        document = {
            "family": "line" if isinstance(prior, Line) else "two-stage-line",
            "link": next(link for link, model in _LINKS.items() if issubclass(prior.model, model)),
            "coefficients": plain(np.asarray(prior.coefficients) @ turn.T),
        }
        if isinstance(prior, Line):
            return document | {"squared_spread": plain(prior.squared_spread)}
        document |= {
            "weights": plain(prior.weights),
            "covariances": plain(turn @ np.asarray(prior.covariances) @ turn.T),
            "squared_spreads": plain(prior.squared_spreads),
        }
    elif isinstance(prior, GridPredictive):
        document = prior_document(prior) | {"family": "two-stage"}
    else:
        return prior_document(prior)
    return document | {"finite_variance": bool(prior.excess_variance == 0)}


def read_fit(document: Fields) -> SavedFit:
    """The inverse of `fit_document`."""
    basis = (found := document.optional("covariates")) and _read_basis(found)
    size = len(basis.centre) + 1 if basis else 1
    prior = _read_prior(document.field("prior"), size)
    if (basis is not None) > isinstance(prior, Line | LinePredictive) or (
        basis is None and type(prior) is Line
    ):
        raise document.field("prior").complain("a line if there are covariates, and only then")
    if prior.batch_shape:
        raise document.field("prior").complain("one distribution")
    event = getattr(prior, "event_shape", ())
    coverage = (found := document.optional("coverage")) and Coverage(
        found.field("rows").numbers((), 0), found.field("span").numbers((*event, 2))
    )
    if (coverage is not None) > (type(prior) is distributions.Mixture):
        raise document.field("coverage").complain("null, unless the prior is a mixture")
    fields = {
        "prior": prior,
        "status": document.field("status").status(),
        "method": document.field("method").of_type(str),
        "noise_scale": (found := document.optional("noise_scale")) and found.numbers((), 0),
        "mean_covariance": (found := document.optional("mean_covariance"))
        and found.numbers((event or (size,)) * 2),
        "coverage": coverage,
        **dict.fromkeys(("data", "weights", "gradient_norm")),
    }
    return SavedRegression.unchecked(**fields, basis=basis) if basis else SavedFit.unchecked(**fields)


def _read_basis(document: Fields) -> Basis:
    terms = tuple(
        Term(term.field("name").of_type(str), tuple(x.labels()) if (x := term.optional("levels")) else None)
        for term in document.field("terms").entries()
    )
    count = len(column_names(terms))
    return Basis.unchecked(
        centre=document.field("centre").numbers((count,)), rotation=np.eye(count), terms=terms
    )


def _read_prior(document: Fields, size: int) -> Any:
    family = document.field("family").value
    if family not in ("line", "two-stage", "two-stage-line"):
        return read_prior(document)
    if family == "line":
        coefficients = document.field("coefficients").numbers((size,))
        return Line(coefficients, document.field("squared_spread").numbers((), 0), _read_model(document))
    weights = document.field("weights").numbers((len(document.field("weights").entries()),), 0)
    if abs(weights.sum() - 1) > 1e-3:
        raise document.field("weights").complain("probabilities that sum to one")
    excess = np.float64(0 if document.field("finite_variance").of_type(bool) else np.inf)
    if family == "two-stage":
        mixture = distributions.Mixture(weights, read_prior(document.field("components")))
        return GridPredictive.unchecked(
            weights=weights, components=mixture.components, excess_variance=excess
        )
    return LinePredictive.unchecked(
        weights=weights,
        design=np.ones(size),
        coefficients=document.field("coefficients").numbers((len(weights), size)),
        covariances=document.field("covariances").numbers((len(weights), size, size)),
        squared_spreads=document.field("squared_spreads").numbers(weights.shape, 0),
        model=_read_model(document),
        excess_variance=excess,
    )


def _read_model(document: Fields) -> Any:
    return _LINKS[document.field("link").one_of(_LINKS)]
