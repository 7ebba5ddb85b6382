"""Negative binomial data with covariates, against SciPy and statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm
from bayes_reference import log_strawderman
from scipy import optimize, special, stats

import jaxbayes as jb
from jaxbayes import Status, likelihoods
from jaxbayes import distributions as dist

RNG = np.random.default_rng(0)
W, Z, SIZE = *RNG.normal(size=(2, 120)), RNG.integers(5, 60, 120)
KNOWN, DESIGN = {"w": W, "z": Z}, np.column_stack([W**0, W, Z])


def marginal(line, dispersion):
    return stats.betanbinom(SIZE, 1 / dispersion, np.exp(line) / dispersion)


COUNTS = marginal(DESIGN @ [0.3, 0.5, 0], np.exp(-2.5 + 0.6 * Z)).rvs(random_state=1)
DATA = likelihoods.NegativeBinomial(COUNTS, SIZE)


@pytest.mark.parametrize("spread", [(), ("z",)])
def test_ml_has_scipys_maximum(spread):
    def loss(x):
        return -marginal(DESIGN @ x[:3], np.exp(x[3] + x[4:].sum() * Z)).logpmf(COUNTS).sum()

    best = optimize.minimize(loss, [0, 0, 0, -2] + [0] * len(spread), jac="3-point", tol=1e-8)
    fit = jb.fit(DATA, dist.BetaPrime, method="ml", covariates=KNOWN, spread=spread)
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-7)
    np.testing.assert_allclose(fit.coefficients, best.x[:3], atol=1e-5)
    beta = np.exp(-best.x[3] - best.x[4:].sum() * Z)
    expected = stats.betaprime(np.exp(DESIGN @ best.x[:3]) * beta + COUNTS, beta + SIZE)
    np.testing.assert_allclose(fit.posterior().mean, expected.mean(), rtol=1e-5)


def test_bayes_is_close_to_importance_sampling():
    fit, ml = (jb.fit(DATA, dist.BetaPrime, method=x, covariates=KNOWN) for x in ("bayes", "ml"))
    errors = np.append(ml.standard_errors["coefficients"], 0.25)
    middle = np.append(ml.coefficients, 2 * np.log(ml.params["spread"]))
    proposal = stats.multivariate_t(middle, np.diag(errors**2), 6, seed=0)
    draws = proposal.rvs(20_000)
    line, beta = draws[:, :3] @ DESIGN.T, np.exp(-draws[:, 3:])
    logs = marginal(line, 1 / beta).logpmf(COUNTS).sum(axis=1) - proposal.logpdf(draws)
    logs += special.log_expit(line) / 2 @ np.diag(DESIGN @ np.linalg.pinv(DESIGN))
    typical, pooled = np.mean(SIZE**-0.5) ** -2, COUNTS.sum() / SIZE.sum()
    events = typical * pooled * (1 + pooled)
    weights = special.softmax(logs + log_strawderman(draws[:, 3] + np.log(typical), events))
    means, variances = stats.betaprime(np.exp(line) * beta + COUNTS, beta + SIZE).stats()
    mean = weights @ means
    sd = np.sqrt(weights @ (variances + (means - mean) ** 2))
    assert abs((fit.posterior().mean - mean) / sd).max() < min(0.02, fit.hyperposterior.error)
    np.testing.assert_allclose(fit.posterior().sd, sd, rtol=0.02)


@pytest.mark.parametrize("shape", [1e6, 1e9])
def test_the_poisson_limit_is_a_regression_whose_gamma_rate_is_shared(shape):
    counts = stats.nbinom(4 * np.exp(DESIGN @ [1, 0.5, 0]), 0.4).rvs(random_state=2)
    peer = sm.NegativeBinomial(counts, DESIGN, loglike_method="nb1").fit(disp=0, maxiter=200)
    data = likelihoods.NegativeBinomial(counts, shape)
    fit, bayes = (jb.fit(data, dist.BetaPrime, method=x, covariates=KNOWN) for x in ("ml", "bayes"))
    assert fit.status == bayes.status == Status.OK
    found = [*fit.coefficients + np.log([shape, 1, 1]), fit.params["spread"] ** 2 * shape]
    np.testing.assert_allclose(found, peer.params, rtol=1e-4, atol=1e-5)
    assert abs((bayes.coefficients - fit.coefficients) / peer.bse[:3]).max() < 0.2
    np.testing.assert_allclose(bayes.standard_errors["coefficients"], peer.bse[:3], rtol=0.05)


@pytest.mark.parametrize("method", ["ml", "bayes"])
def test_a_category_without_events_stays_finite(method):
    data = likelihoods.NegativeBinomial(np.where(Z > 1, 0, COUNTS), SIZE)
    fit = jb.fit(data, dist.BetaPrime, method=method, covariates={"kind": np.where(Z > 1, "a", "b")})
    assert fit.status == Status.OK
    assert (fit.posterior().mean[Z > 1] * SIZE[Z > 1]).sum() < 1  # Jeffreys' prior adds half an event


@pytest.mark.parametrize("method", ["ml", "bayes"])
def test_a_trend_and_a_spread_are_saved_with_the_noise_shape(method, tmp_path):
    fit = jb.fit(DATA, dist.BetaPrime, method=method, covariates=KNOWN, trend="w", spread="z")
    jb.save(fit.replace(noise_shape=np.float64(2.5)), path := tmp_path / "fit.json")
    assert '"link": "log-centre-odds"' in path.read_text()
    loaded = jb.load(path)
    assert loaded.noise_shape == 2.5
    np.testing.assert_allclose(loaded.apply(DATA, KNOWN).sd, fit.posterior().sd, rtol=1e-9)


def test_many_rows_reach_scipys_maximum():
    rng = np.random.default_rng(0)
    size = rng.lognormal(1, 1, 5000)
    count = rng.negative_binomial(size, rng.beta(20, 10, len(size)))

    def loss(logs):
        a, b = np.exp(logs)
        return -np.mean(special.betaln(a + count, b + size) - special.betaln(a, b))

    best = optimize.minimize(loss, [2, 3], method="Nelder-Mead", options={"xatol": 1e-8, "fatol": 1e-14})
    prior = jb.fit(likelihoods.NegativeBinomial(count, size), dist.BetaPrime, method="ml").prior
    np.testing.assert_allclose([prior.alpha, prior.beta], np.exp(best.x), rtol=1e-5)
