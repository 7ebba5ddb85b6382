"""Covariates in the prior's mean, against metafor's figures, statsmodels and SciPy."""

import bayes_reference as brute
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from bayes_reference import log_strawderman
from reference import central_difference, load
from scipy import optimize, special, stats

import jaxbayes as jb
from jaxbayes import Status, likelihoods
from jaxbayes import distributions as dist
from jaxbayes.inference.bayes import choose
from jaxbayes.inference.bayes.surrogate import follow

BCG = load("normal_bcg_latitude")
TRIALS, LATITUDE = likelihoods.Normal(BCG.columns["estimate"], BCG.columns["se"]), BCG.columns["x"]

RNG = np.random.default_rng(5)
YEAR, REGION = RNG.uniform(1990, 2020, 60), RNG.choice(["north", "007", "7"], 60)
REGION[:3] = "north", "007", "7"
COVARIATES = {"year": YEAR, "region": REGION}
DESIGN = np.column_stack([YEAR**0, YEAR - 2000, REGION == "007", REGION == "7"])
PREDICTOR, SIZE = DESIGN @ [-2, 0.08, 0.7, -0.5], RNG.integers(20, 200, 60).astype(float)
COUNTS = RNG.poisson(SIZE * np.exp(PREDICTOR) * RNG.gamma(4, 1 / 4, 60)).astype(float)
SUCCESSES = RNG.binomial(
    SIZE.astype(int), RNG.beta(12 * special.expit(PREDICTOR), 12 * special.expit(-PREDICTOR))
)


def from_2000(coefficients):
    return coefficients + np.eye(4)[0] * 2000 * coefficients[1]


@pytest.mark.parametrize("method", ["ml", "reml"])
def test_bcg_trials_by_latitude(method):
    fit, expected = jb.fit(TRIALS, dist.Normal, method=method, covariates=LATITUDE), BCG.values[method]
    post = fit.posterior()
    found = {
        "tau2": fit.params["scale"] ** 2,
        "coefficients": fit.coefficients,
        "coefficient_se": fit.standard_errors["coefficients"],
        "credibility": post.credibility,
        "posterior_mean": fit.apply(TRIALS, LATITUDE).mean,
        "posterior_sd": post.sd,
        "blup_se": fit.blup_se,
    }
    for key, value in found.items():
        BCG.check(value, expected[key])
    BCG.check_log_likelihood(fit.log_likelihood, expected["log_marginal_likelihood"])
    if method == "reml":
        BCG.check_log_likelihood(fit.restricted_log_likelihood, expected["restricted_log_likelihood"])


def test_normal_coefficients_integrate_exactly():
    fit = jb.fit(TRIALS, dist.Normal, covariates=LATITUDE)
    design = np.column_stack([LATITUDE**0, LATITUDE])
    evidence, mean, sd, cdf = brute.normal(TRIALS.estimate, TRIALS.se, design=design)
    post = fit.posterior()
    np.testing.assert_allclose([post.mean, post.sd], [mean, sd], rtol=1e-8)
    np.testing.assert_allclose(fit.log_evidence, evidence, rtol=1e-9)
    np.testing.assert_allclose(cdf(post.quantile(0.025)), 0.025, rtol=1e-7)
    # A row with no data at latitude 0 is the intercept plus the spread.
    new = fit.apply(likelihoods.Normal(np.full(13, np.nan), 1.0), np.zeros(13))
    variance = (
        fit.standard_errors["coefficients"][0] ** 2
        + fit.hyperposterior.weights @ fit.hyperposterior.params["scale"] ** 2
    )
    np.testing.assert_allclose([new.mean[0], new.variance[0]], [fit.coefficients[0], variance], rtol=1e-9)


def test_poisson_is_negative_binomial_regression():
    peer = sm.NegativeBinomial(COUNTS, DESIGN, exposure=SIZE)
    peer = peer.fit(peer.fit(disp=0, maxiter=200).params, method="newton", disp=0, tol=1e-12)
    fit = jb.fit(likelihoods.Poisson(COUNTS, SIZE), dist.Gamma, method="ml", covariates=COVARIATES)
    assert fit.coefficient_names == ["intercept", "year", "region=007", "region=7"]
    np.testing.assert_allclose(
        [*from_2000(fit.coefficients), fit.params["spread"] ** 2], peer.params, rtol=1e-7
    )
    np.testing.assert_allclose(fit.standard_errors["coefficients"][1:], peer.bse[1:4], rtol=1e-6)
    np.testing.assert_allclose(fit.log_likelihood, peer.llf, rtol=1e-11)


def test_binomial_is_beta_binomial_regression():
    def cost(x):
        shapes = special.expit([DESIGN @ x[:4], -DESIGN @ x[:4]]) * np.exp(x[4])
        return -stats.betabinom.logpmf(SUCCESSES, SIZE, *shapes).sum()

    peer = optimize.minimize(cost, [-2, 0.08, 0.7, -0.5, 2.5], jac="3-point", tol=1e-8)
    fit = jb.fit(likelihoods.Binomial(SUCCESSES, SIZE), dist.Beta, method="ml", covariates=COVARIATES)
    np.testing.assert_allclose(
        [*from_2000(fit.coefficients), -2 * np.log(fit.params["spread"])], peer.x, rtol=1e-5
    )
    np.testing.assert_allclose(fit.log_likelihood, -peer.fun, rtol=1e-11)


def test_the_laplace_step_is_close_to_importance_sampling():
    fit = jb.fit(likelihoods.Poisson(COUNTS, SIZE), dist.Gamma, covariates=COVARIATES)
    peer = sm.NegativeBinomial(COUNTS, DESIGN, exposure=SIZE).fit(disp=0, maxiter=200)
    stretch = np.append(np.ones(4), 1 / peer.params[4])
    proposal = stats.multivariate_t(
        np.append(peer.params[:4], np.log(peer.params[4]) + 0.1),
        peer.cov_params() * np.outer(stretch, stretch),
        8,
        seed=0,
    )
    draws = proposal.rvs(60_000)
    line, shape = draws[:, :4] @ DESIGN.T, np.exp(-draws[:, 4:])
    rate = shape * np.exp(-line)
    leverages = np.diag(DESIGN @ np.linalg.pinv(DESIGN))
    logs = stats.nbinom.logpmf(COUNTS, shape, rate / (rate + SIZE)).sum(axis=1) - proposal.logpdf(draws)
    logs += (line / 2 - np.exp(line) / (4 * np.max((COUNTS + 1) / SIZE))) @ leverages
    typical = np.mean(SIZE**-0.5) ** -2
    events, pooled = typical * np.exp(line.mean(axis=1)), typical * COUNTS.sum() / SIZE.sum()
    weights = special.softmax(logs + log_strawderman(np.log(np.hypot(events, 0.1) / shape[:, 0]), pooled))
    means = (shape + COUNTS) / (rate + SIZE)
    mean = weights @ means
    sd = np.sqrt(weights @ (means / (rate + SIZE) + (means - mean) ** 2))
    np.testing.assert_allclose((fit.posterior().mean - mean) / sd, 0, atol=0.02)
    np.testing.assert_allclose(fit.posterior().sd, sd, rtol=0.02)
    assert abs((fit.posterior().mean - mean) / sd).max() < fit.hyperposterior.error < 0.2
    np.testing.assert_allclose(
        fit.standard_errors["coefficients"][1:],
        np.sqrt(np.cov(draws.T, aweights=weights).diagonal()[1:4]),
        rtol=0.03,
    )


@pytest.mark.parametrize("method", ["ml", "bayes"])
def test_a_category_without_events(method):
    empty = REGION == "7"
    fit = jb.fit(
        likelihoods.Poisson(np.where(empty, 0, COUNTS), SIZE),
        dist.Gamma,
        method=method,
        covariates=COVARIATES,
    )
    post = fit.posterior()
    assert fit.status == Status.OK
    assert 0 < (post.mean * SIZE)[empty].sum() < (1e-6 if method == "ml" else 1)
    assert np.isfinite(post.sd).all()


@pytest.mark.parametrize("method", ["reml", "bayes"])
@pytest.mark.end_to_end
def test_gradients_in_the_covariates(method, x64):
    def mean(x):
        return jb.fit(TRIALS, dist.Normal, method=method, covariates=x).posterior().mean[0]

    direction = np.sin(np.arange(13.0))
    slopes = jax.jit(jax.vmap(jax.grad(mean)))(jnp.array([LATITUDE, np.ones(13)]))
    expected = central_difference(lambda step: mean(LATITUDE + step * direction), 0, 1e-2)
    np.testing.assert_allclose(slopes[0] @ direction, expected, rtol=1e-6)


@pytest.mark.parametrize("method", ["ml", "bayes"])
@pytest.mark.end_to_end
def test_a_batch_of_fits(method, x64):
    def fit(x):
        return jb.fit(TRIALS, dist.Normal, method=method, covariates=x)

    both = np.array([LATITUDE, LATITUDE**2])
    fits, last = jax.vmap(fit)(both), fit(both[1])
    np.testing.assert_allclose(fits.posterior().mean[1], last.posterior().mean, rtol=1e-9)
    np.testing.assert_allclose(fits.prior.sd[1], last.prior.sd, rtol=1e-9)
    new = likelihoods.Normal(np.array([TRIALS.estimate] * 2), TRIALS.se)
    np.testing.assert_allclose(fits.apply(new, both).mean[1], last.apply(TRIALS, both[1]).mean, rtol=1e-9)


@pytest.mark.parametrize(
    ("covariates", "message"),
    [
        ({"a": LATITUDE, "b": LATITUDE**2, "c": 1 + LATITUDE / 3}, "collinear: c follows from a;"),
        ({"a": np.full(13, 0.1)}, "covariate a is the same in every row"),
        ({"a": np.where(LATITUDE == 55, np.nan, LATITUDE)}, "covariate a must be finite, but row 1"),
        ({"a": [*LATITUDE[:12], None]}, "covariate a must be finite, but row 12"),
        ({"a": ["north", None, *["south"] * 11]}, "covariate a holds labels, but row 1 has None"),
        (LATITUDE[:5], r"shape \(5,\) do not match rows"),
        (np.ones((13, 300)), "at most 200 coefficients"),
    ],
)
def test_mistakes_are_named(covariates, message):
    with pytest.raises(ValueError, match=message):
        jb.fit(TRIALS, dist.Normal, method="ml", covariates=covariates)


@pytest.mark.end_to_end
@pytest.mark.parametrize(("model", "spread"), [("normal", 0.5), ("poisson", 0.5), ("poisson", 1e-3)])
def test_many_rows_get_the_answer_of_a_pass_at_every_node(model, spread, monkeypatch):
    rng, rows = np.random.default_rng(1), 2000
    covariates = {"x": rng.normal(size=rows), "kind": np.where(np.arange(rows) < 3, "barren", "usual")}
    line, size = 0.3 * covariates["x"] + spread * rng.normal(size=rows), rng.uniform(1, 20, rows)
    data = likelihoods.Normal(rng.normal(line, size**-0.5), size**-0.5)
    if model == "poisson":
        data = likelihoods.Poisson(rng.poisson(size * np.exp(line)) * (np.arange(rows) >= 3), size)
    surrogates = []
    monkeypatch.setattr(choose, "follow", lambda *x: surrogates.append(follow(*x)) or surrogates[-1])
    quick = jb.fit(data, data.form, covariates=covariates)
    monkeypatch.setattr(choose, "_WORTH_A_SURROGATE", rows)
    slow = jb.fit(data, data.form, covariates=covariates)
    assert [x is not None for x in surrogates] == [True]
    np.testing.assert_allclose(quick.log_evidence, slow.log_evidence, rtol=0, atol=1e-4)
    errors, exact = slow.standard_errors["coefficients"], slow.posterior()
    np.testing.assert_allclose((quick.coefficients - slow.coefficients) / errors, 0, atol=1e-5)
    np.testing.assert_allclose((quick.posterior().mean - exact.mean) / exact.sd, 0, atol=1e-4)
    np.testing.assert_allclose(quick.posterior().sd, exact.sd, rtol=1e-4)


@pytest.mark.end_to_end
def test_a_category_that_a_sample_misses_gets_its_coefficient():
    rng, rows = np.random.default_rng(2), 40_000
    x, rare = rng.normal(size=rows), np.arange(rows) == 77
    y = 1 + x + 9 * rare + 2 * rng.normal(size=rows)
    fit = jb.fit(likelihoods.Normal(y, 1.0), dist.Normal, method="ml", covariates={"x": x, "rare": rare})
    reference = sm.OLS(y, np.column_stack([np.ones(rows), x, rare])).fit()
    np.testing.assert_allclose(fit.coefficients, reference.params, rtol=1e-8)
    np.testing.assert_allclose(fit.params["scale"] ** 2, reference.ssr / rows - 1, rtol=1e-8)


def test_new_rows_need_known_covariates():
    data = likelihoods.Poisson(COUNTS, SIZE)
    fit = jb.fit(data, dist.Gamma, method="ml", covariates=COVARIATES)
    with pytest.raises(ValueError, match="needs the new rows' covariates: year, region"):
        fit.apply(data)
    with pytest.raises(ValueError, match="level 'south', which the fit has not seen"):
        fit.apply(data, COVARIATES | {"region": ["south"] * 60})
