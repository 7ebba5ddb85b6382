"""Fits against the reference cases."""

import numpy as np
import pytest
from reference import load

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods


def check_rows(case, fit, values):
    posterior = fit.posterior()
    case.check(posterior.credibility, values["credibility"])
    case.check(posterior.mean, values["posterior_mean"])
    case.check(posterior.sd, values["posterior_sd"])
    case.check_log_likelihood(fit.log_likelihood, values["log_marginal_likelihood"])
    assert fit.status == (jb.Status.BOUNDARY if values.get("on_boundary") else jb.Status.OK)
    assert fit.gradient_norm < 1e-6


@pytest.mark.parametrize("name", ["beta_binomial_rats", "beta_binomial_efron_morris"])
def test_beta_binomial(name):
    case = load(name)
    fit = jb.fit(
        likelihoods.Binomial(case.columns["successes"], case.columns["trials"]), dist.Beta, method="ml"
    )
    case.check([fit.prior.alpha, fit.prior.beta], [case.values["alpha"], case.values["beta"]])
    check_rows(case, fit, case.values)


def test_gamma_poisson():
    case = load("gamma_poisson_pumps")
    fit = jb.fit(
        likelihoods.Poisson(case.columns["count"], case.columns["exposure"]), dist.Gamma, method="ml"
    )
    case.check([fit.prior.shape, fit.prior.rate], [case.values["shape"], case.values["rate"]])
    check_rows(case, fit, case.values)


def test_dirichlet_multinomial():
    case = load("dirichlet_multinomial_alleles")
    fit = jb.fit(likelihoods.Multinomial(case.columns["count"].reshape(6, 9)), dist.Dirichlet, method="ml")
    case.check(fit.prior.alpha, case.values["alpha"])
    check_rows(case, fit, case.values)


@pytest.mark.parametrize("method", ["ml", "reml"])
@pytest.mark.parametrize("name", ["normal_bcg", "normal_eight_schools"])
def test_normal(name, method):
    case = load(name)
    values = case.values[method]
    fit = jb.fit(likelihoods.Normal(case.columns["estimate"], case.columns["se"]), dist.Normal, method=method)
    case.check([fit.prior.loc, fit.prior.variance], [*values["coefficients"], values["tau2"]])
    case.check([fit.standard_errors["loc"]], values["coefficient_se"])
    case.check(fit.blup_se, values["blup_se"])
    check_rows(case, fit, values)
    if method == "reml":
        case.check_log_likelihood(fit.restricted_log_likelihood, values["restricted_log_likelihood"])


@pytest.mark.parametrize(("method", "rtol"), [("ml", "ml_rtol"), ("moments", "rtol")])
def test_variance(method, rtol):
    case = load("variance_simulated")
    values = case.values[method]
    fit = jb.fit(
        likelihoods.Variance(case.columns["variance"], case.columns["df"]), dist.InverseGamma, method=method
    )
    case.check([fit.prior.df, fit.prior.centre], [values["prior_df"], values["prior_variance"]], rtol)
    case.check(fit.posterior().distribution.centre, values["moderated_variance"], rtol)
    case.check_log_likelihood(fit.log_likelihood, values["log_marginal_likelihood"])
    assert np.isfinite(fit.standard_errors["shape"])
