"""Under a two-stage prior, the rows of one draw share its hyperparameters."""

import jax
import numpy as np
import pytest
from bayes_reference import log_strawderman
from scipy import special, stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

KEY, DRAWS = jax.random.key(0), 20_000  # an sd from so many draws is good to 0.5%
Y, X = np.array([0.5, -0.5] * 10), np.linspace(-1, 1, 20) ** 3
SE = np.geomspace(0.3, 3, 20)


def draws(post):
    """They must also agree with each row's own summaries."""
    found = post.sample(KEY, DRAWS)
    np.testing.assert_allclose((found.mean(axis=0) - post.mean) / post.sd, 0, atol=0.035)
    np.testing.assert_allclose(found.std(axis=0), post.sd, rtol=0.04)
    return found


def exact_covariance(y, se, design):
    """Of all the true values, by the law of total covariance over log τ²."""
    t = np.linspace(-15, 15, 301)
    logs, means, covariances = log_strawderman(t - 2 * np.log(se.mean())), [], []
    for k, variance in enumerate(np.exp(t)):
        precision = np.diag(1 / (variance + se**2))
        error = np.linalg.inv(design.T @ precision @ design)
        residual, shrinkage = y - design @ error @ design.T @ precision @ y, se**2 * precision
        logs[k] += (np.linalg.slogdet(precision)[1] + np.linalg.slogdet(error)[1]) / 2
        logs[k] -= residual @ precision @ residual / 2
        means.append(y - shrinkage @ residual)
        covariances.append(variance * shrinkage + shrinkage @ design @ error @ design.T @ shrinkage)
    weights = special.softmax(logs)
    return np.tensordot(weights, covariances, 1) + np.cov(np.transpose(means), aweights=weights, bias=True)


def test_a_total_is_as_uncertain_as_the_total_of_the_data():
    fit = jb.fit(likelihoods.Normal(Y, np.ones(20)), dist.Normal)
    assert draws(fit.posterior()).sum(axis=1).std() == pytest.approx(20**0.5, rel=0.02)

    spread = fit.hyperposterior.weights @ fit.hyperposterior.params["scale"] ** 2
    unseen = draws(fit.apply(likelihoods.Normal(np.full(20, np.nan), np.ones(20))))
    assert unseen.sum(axis=1).var() == pytest.approx(400 * (1 + spread) / 20 + 20 * spread, rel=0.04)
    assert draws(fit.apply(likelihoods.Normal(Y + X, np.ones(20)))).sum(axis=1).std() > 4


def test_covariates_correlate_the_rows():
    y = Y * SE + X
    found = draws(jb.fit(likelihoods.Normal(y, SE), dist.Normal, covariates=X).posterior())
    expected = exact_covariance(y, SE, np.column_stack([X**0, X]))
    sds = np.sqrt(expected.diagonal())
    np.testing.assert_allclose((np.cov(found.T) - expected) / np.outer(sds, sds), 0, atol=0.04)


@pytest.mark.parametrize("covariates", [None, np.linspace(-1, 1, 200)])
@pytest.mark.end_to_end
def test_a_total_of_many_rates_has_the_distribution_of_a_pooled_rate(covariates):
    """Counts that hardly differ leave little but the shared mean, of which a thinned grid has few values."""
    counts = stats.poisson.ppf((np.arange(200) * 0.618 + 0.3001) % 1, 5)
    post = jb.fit(likelihoods.Poisson(counts, 1.0), dist.Gamma, covariates=covariates).posterior()
    pseudo_events = 0.5 if covariates is None else 1  # half of one for each coefficient
    assert (
        stats.kstest(draws(post).sum(axis=1), stats.gamma(counts.sum() + pseudo_events).cdf).statistic < 0.015
    )


@pytest.mark.end_to_end
def test_successes_and_a_prior_that_needs_quadrature():
    successes = stats.binom.ppf((np.arange(12) + 0.5) / 12, 400, 0.3)
    total = draws(jb.fit(likelihoods.Binomial(successes, 400.0), dist.Beta).posterior()).mean(axis=1)
    assert total.std() == pytest.approx((0.3 * 0.7 / 4800) ** 0.5, rel=0.03)

    # Under a flat prior on the location, the posterior mean of a total is the data's.
    post = jb.fit(likelihoods.Normal(Y[:6], 1.0), dist.Laplace, method="bayes").posterior()
    assert post.sample(KEY, 4000).sum(axis=1).std() == pytest.approx(6**0.5, rel=0.04)


@pytest.mark.end_to_end
def test_a_batch_of_fits_shares_nothing_between_fits():
    fits = jax.jit(jax.vmap(lambda y: jb.fit(likelihoods.Normal(y, 1.0), dist.Normal)))(np.stack([Y, Y]))
    totals = np.asarray(fits.posterior().sample(KEY, DRAWS).sum(axis=2))
    np.testing.assert_allclose(np.cov(totals.T), 20 * np.eye(2), atol=0.8)
