"""Learned priors against the recorded optima, which agree with ashr, mixsqp and mashr."""

import numpy as np
import pytest
from reference import load

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods


def check(case, fit, expected, summaries):
    assert fit.status == 0
    assert 0 <= fit.gap < 1e-6
    assert type(fit.prior) is dist.Mixture
    np.testing.assert_allclose(fit.prior.weights, expected["weights"], atol=case.tolerance["weights_atol"])
    case.check_log_likelihood(fit.log_likelihood, expected["log_marginal_likelihood"])
    post = fit.posterior()
    for ours, theirs in {"mean": "posterior_mean", "sd": "posterior_sd", **summaries}.items():
        case.check(getattr(post, ours), expected[theirs])


@pytest.mark.parametrize(
    ("name", "layout"),
    [("nullbiased", dist.AdaptiveShrinkage), ("uniform", dist.AdaptiveShrinkage(null_penalty=0))],
)
def test_ash(name, layout):
    case = load("ash_simulated")
    fit = jb.fit(likelihoods.Normal(case.columns["estimate"], case.columns["se"]), layout, method="ml")
    np.testing.assert_allclose(fit.prior.components.scale, case.values["grid_sd"], rtol=1e-12)
    check(case, fit, case.values[name], {"lfsr": "lfsr", "lfdr": "lfdr"})


@pytest.mark.parametrize(
    ("name", "model", "roles"),
    [
        ("npmle_normal_simulated", likelihoods.Normal, ("estimate", "se")),
        ("npmle_binomial_surgery", likelihoods.Binomial, ("successes", "trials")),
        ("npmle_poisson_thyrion", likelihoods.Poisson, ("count", "exposure")),
    ],
)
def test_npmle(name, model, roles):
    case = load(name)
    data = model(*(case.columns[role] for role in roles))
    fit = jb.fit(
        data, dist.Nonparametric(case.values["grid"]), weights=case.columns.get("frequency"), method="ml"
    )
    check(case, fit, case.values, {"log_marginal": "log_marginal_density"})


def test_mash():
    case = load("mash_simulated")
    estimate, se = (case.columns[role].reshape(-1, 4) for role in ("estimate", "se"))
    data = likelihoods.MultivariateNormal(estimate, se[..., None] ** 2 * np.eye(4))
    fit = jb.fit(data, dist.AdaptiveShrinkage(case.values["grid"]), method="ml")
    check(case, fit, case.values, {"lfsr": "lfsr", "lfdr": "lfdr"})


@pytest.mark.parametrize("components", ["uniform", "half-uniform"])
def test_ash_with_uniform_components(components):
    case = load("ash_uniform_simulated")
    data, values = likelihoods.Normal(case.columns["estimate"], case.columns["se"]), case.values[components]
    fit = jb.fit(data, dist.AdaptiveShrinkage(components=components), method="ml")
    np.testing.assert_allclose(fit.prior.components.interval(1), [values["low"], values["high"]], rtol=1e-8)
    check(case, fit, values, {"lfsr": "lfsr", "lfdr": "lfdr"})


def test_mash_with_learned_covariances_and_correlation():
    case = load("mash_learned_simulated")
    estimate, se = (case.columns[role].reshape(-1, 3) for role in ("estimate", "se"))
    data = likelihoods.MultivariateNormal(estimate, se[..., None] ** 2 * np.eye(3))
    layout = dist.AdaptiveShrinkage(case.values["grid"], principal_components=2, fit_correlation=True)
    fit = jb.fit(data, layout, method="ml")
    case.check(fit.noise_correlation, case.values["correlation"])
    patterns = [np.divide(pattern, np.max(pattern)) for pattern in case.values["covariances"]]
    case.check(fit.prior.components.covariance[-3:] / case.values["grid"][-1] ** 2, patterns)
    check(case, fit, case.values, {"lfsr": "lfsr", "lfdr": "lfdr"})


def test_mash_errors_with_degrees_of_freedom():
    case = load("mash_learned_simulated")
    estimate, se, df = (case.columns[role].reshape(-1, 3) for role in ("estimate", "se", "df"))
    data = likelihoods.MultivariateNormal(estimate, se[..., None] ** 2 * np.eye(3), df)
    case.check(data.covariance, np.square(case.values["se_for_df"])[..., None] * np.eye(3))
