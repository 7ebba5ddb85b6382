"""What a meta-analysis reports about normal estimates under a normal prior."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes import distributions as dist
from jaxbayes import likelihoods
from jaxbayes.inference.bayes.line_predictive import LinePredictive
from jaxbayes.inference.checks.leave_one_out import flat_rows
from jaxbayes.inference.fit import fit as fit_prior
from jaxbayes.inference.marginal.conjugate import ConjugateParametrisation
from jaxbayes.inference.result import Fit, require_single_fit
from jaxbayes.numerics.roots import locate_root

_MOST_REFITS = 2000
_FULL_LEVERAGE = 1 - 1e-9


class Estimate(NamedTuple):
    """A value with the ends of its interval."""

    value: Any
    lower: Any
    upper: Any


class Influence(NamedTuple):
    """What each study does to the fit. Each field has the shape of the rows, and is NaN without data."""

    weight_share: np.ndarray
    """Its share of the sum of 1 / (se² + τ²)."""
    leverage: np.ndarray
    """The diagonal of the hat matrix."""
    deleted_residual: np.ndarray
    """Its distance from what the other studies predict, over the standard error of that."""
    cooks_distance: np.ndarray
    """(b - b₋ᵢ)ᵀ Var(b)⁻¹ (b - b₋ᵢ), for the coefficients b."""
    pooled_without: np.ndarray
    tau_without: np.ndarray


class _Regression(NamedTuple):
    """Weighted least squares at a given τ²."""

    weights: np.ndarray
    coefficients: np.ndarray
    covariance: np.ndarray
    residuals: np.ndarray

    @property
    def q(self) -> Any:
        return self.weights @ self.residuals**2


class _Studies(NamedTuple):
    """The rows that have data. The first coefficient is the effect at the average covariates."""

    estimate: np.ndarray
    variance: np.ndarray
    counts: np.ndarray
    design: np.ndarray

    @classmethod
    def of(cls, fit: Fit) -> _Studies:
        data, counts = flat_rows(fit)
        design = np.ones((len(counts), 1)) if fit.design is None else fit.design.reshape(len(counts), -1)
        return cls(*(np.asarray(x, float)[counts > 0] for x in (data.estimate, data.se**2, counts, design)))

    def at(self, squared_tau: Any) -> _Regression:
        weights = self.counts / (self.variance + squared_tau)
        covariance = np.linalg.inv(self.design.T * weights @ self.design)
        coefficients = covariance @ (weights * self.estimate @ self.design)
        return _Regression(weights, coefficients, covariance, self.estimate - self.design @ coefficients)

    def leverages(self, line: _Regression) -> np.ndarray:
        return np.sum(self.design @ line.covariance * self.design, axis=1) * line.weights / self.counts


@dataclasses.dataclass(frozen=True)
class MetaAnalysis:
    """What `meta_analysis` returns. With covariates, the heterogeneity is what they leave."""

    pooled: Estimate
    """The mean effect. With covariates, at their average."""
    prediction: Estimate
    """The true effect in a new study there."""
    coefficients: Estimate
    standard_errors: np.ndarray
    tau: Estimate
    i_squared: Estimate
    """τ² / (τ² + s²), for the typical variance s² of Higgins and Thompson."""
    q: float
    """Cochran's Σ (residual / se)², about the fit with τ = 0."""
    df: float
    p_value: float
    """Of `q`, as a χ² with `df` degrees of freedom."""
    fit: Fit = dataclasses.field(repr=False)

    @functools.cached_property
    def influence(self) -> Influence:
        """From a fit without each study in turn: by `ml` if this one is, and else by `reml`."""
        return _influence(self.fit)


def meta_analysis(fit: Fit, level: float = 0.95, *, knapp_hartung: bool = False) -> MetaAnalysis:
    """The pooled effect, the heterogeneity and a prediction interval, for a `Normal` prior on `Normal` data.

    Under `bayes` the intervals are the posterior's, and τ is its median. Otherwise they are Wald's, and
    the Q-profile for τ.

    Args:
        fit: of the studies.
        level: the probability that each interval holds.
        knapp_hartung: scale the variance of Wald's intervals by Q(τ) / df, and take Student's t.

    Example:
        >>> data = likelihoods.Normal([-3, 0, 3], 1)
        >>> report = jb.meta_analysis(jb.fit(data, dist.Normal, method="reml"))
        >>> print(f"{report.tau.value**2:.2f} {report.i_squared.value:.3f} {report.q:.1f}")
        8.00 0.889 18.0
    """
    require_single_fit(fit, "meta_analysis")
    if reason := why_no_meta_analysis(fit):
        raise ValueError(f"a meta-analysis needs {reason}")
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, but got {level}")
    if knapp_hartung and fit.method == "bayes":
        raise ValueError("knapp_hartung is for ml and reml, as bayes allows for the error in τ already")
    fit = jax.device_get(fit)
    studies = _Studies.of(fit)
    df, common = studies.counts.sum() - studies.design.shape[1], studies.at(0)
    typical = df / (common.weights @ (1 - studies.leverages(common)))
    if fit.method == "bayes":
        found = _from_posterior(fit, level)
    else:
        found = _from_maximum(fit, studies, df, level, knapp_hartung)
    i_squared = Estimate(*(x**2 / (x**2 + typical) for x in found["tau"]))
    p_value = 1 - dist.Gamma(df / 2, 0.5).cdf(common.q)
    return MetaAnalysis(**found, i_squared=i_squared, q=common.q, df=df, p_value=float(p_value), fit=fit)


def why_no_meta_analysis(fit: Any) -> str:
    """What the fit lacks for a meta-analysis, or an empty string."""
    model = _parametrisation(fit)
    if type(fit.data) is not likelihoods.Normal or not isinstance(model, ConjugateParametrisation):
        return "normal estimates and the normal prior"
    if model.options.fixed_centre or model.spread_axes is not None:
        return "a fitted mean, and one τ for all studies"
    if fit.method == "bayes" and not isinstance(fit.prior, LinePredictive):
        return "a hyperprior on τ alone"
    return "more studies than coefficients" if flat_rows(fit)[1].sum() <= model.mean_size else ""


def credible_coefficients(fit: Any, level: float) -> tuple[Any, Any]:
    """The intervals of a two-stage fit's coefficients, whose posteriors are mixtures of normals."""
    prior, turn = fit.prior, _to_covariates(fit)
    means = np.reshape(prior.coefficients, (-1, len(turn))) @ turn.T
    variances = np.sum(turn @ np.reshape(prior.covariances, (-1, *turn.shape)) * turn, axis=-1)
    return dist.Mixture(np.ravel(prior.weights), dist.Normal(means.T, np.sqrt(variances.T))).interval(level)


def _parametrisation(fit: Any) -> Any:
    return getattr(getattr(fit, "model", fit), "parametrisation", None)


def _to_covariates(fit: Any) -> Any:
    """`Basis.to_covariates`, as a matrix."""
    return np.eye(1) if fit.basis is None else fit.basis.to_covariates(np.eye(len(fit.basis.names))).T


def _from_posterior(fit: Any, level: float) -> dict[str, Any]:
    key, size = "loc" if fit.basis is None else "coefficients", fit.prior.coefficient_count
    new = fit.prior.for_rows(np.eye(size)[0])
    mean = new.replace(squared_spreads=0 * new.squared_spreads)
    centre = new.weights @ new.coefficients[:, 0]
    model = _parametrisation(fit)
    if model.fixed_dispersion is None:
        tau = fit.hyperposterior.spread.quantile((1 + level * np.array([0, -1, 1])) / 2)
    else:
        tau = np.full(3, model.fixed_dispersion**0.5)
    return {
        "pooled": Estimate(centre, *mean.interval(level)),
        "prediction": Estimate(centre, *new.interval(level)),
        "coefficients": Estimate(np.atleast_1d(fit.params[key]), *credible_coefficients(fit, level)),
        "standard_errors": np.atleast_1d(fit.standard_errors[key]),
        "tau": Estimate(*tau),
    }


def _from_maximum(fit: Any, studies: _Studies, df: float, level: float, is_scaled: bool) -> dict[str, Any]:
    tau = _tau(fit)
    line, turn = studies.at(tau**2), _to_covariates(fit)
    covariance = line.covariance * (line.q / df if is_scaled else 1)
    reach = (dist.StudentT(df) if is_scaled else dist.Normal()).quantile((1 + level) / 2)

    def wald(value: Any, variance: Any) -> Estimate:
        return Estimate(value, value - reach * variance**0.5, value + reach * variance**0.5)

    variances = np.sum(turn @ covariance * turn, axis=1)
    low, high = dist.Gamma(df / 2, 0.5).interval(level)
    return {
        "pooled": wald(line.coefficients[0], covariance[0, 0]),
        "prediction": wald(line.coefficients[0], covariance[0, 0] + tau**2),
        "coefficients": wald(turn @ line.coefficients, variances),
        "standard_errors": variances**0.5,
        "tau": Estimate(tau, _tau_where(studies, high), _tau_where(studies, low)),
    }


def _tau(fit: Any) -> Any:
    return np.sqrt(np.float64(fit.parametrisation.squared_spread(fit.minimum.point)))


def _tau_where(studies: _Studies, q: Any) -> Any:
    """The τ at which the weighted sum of squared residuals falls to q, or 0 if it starts below."""
    if (common := studies.at(0)).q <= q:
        return np.float64(0)

    def shortfall(log_square: Any) -> tuple[Any, Any]:
        line = studies.at(square := np.exp(log_square))
        slope = square * np.sum((line.weights * line.residuals) ** 2 / studies.counts) / line.q
        return np.log(q / line.q), slope

    with np.errstate(all="ignore"):
        return np.exp(locate_root(shortfall, np.log(studies.counts @ common.residuals**2 / q), 2.0) / 2)


def _influence(fit: Any) -> Influence:
    studies, used = _Studies.of(fit), flat_rows(fit)[1] > 0
    if len(studies.counts) > _MOST_REFITS:
        raise ValueError(f"influence takes {_MOST_REFITS:,} studies at most, but got {len(studies.counts):,}")
    data = likelihoods.Normal(studies.estimate, studies.variance**0.5)
    fixed = _parametrisation(fit).fixed_dispersion
    options: dict[str, Any] = {
        "method": "ml" if fit.method == "ml" else "reml",
        "covariates": fit.basis and studies.design[:, 1:],
    }

    def refit(counts: Any) -> tuple[Any, _Regression]:
        tau = _tau(fit_prior(data, dist.Normal, weights=counts, **options)) if fixed is None else fixed**0.5
        return tau, studies._replace(counts=counts).at(tau**2)

    whole = refit(studies.counts)[1]
    leverages, deleted = studies.leverages(whole), np.full((len(studies.counts), 4), np.nan)
    for i in np.flatnonzero(leverages < _FULL_LEVERAGE):  # the others each have a coefficient to themselves
        tau, line = refit(np.maximum(studies.counts - (np.arange(len(deleted)) == i), 0))
        variance = studies.variance[i] + tau**2 + studies.design[i] @ line.covariance @ studies.design[i]
        shift = whole.coefficients - line.coefficients
        distance = shift @ np.linalg.solve(whole.covariance, shift)
        deleted[i] = line.residuals[i] / variance**0.5, distance, line.coefficients[0], tau
    columns = np.full((len(Influence._fields), len(used)), np.nan)
    columns[:, used] = whole.weights / whole.weights.sum(), leverages, *deleted.T
    return Influence(*columns.reshape(-1, *fit.data.batch_shape))
