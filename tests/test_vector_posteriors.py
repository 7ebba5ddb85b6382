"""The multinomial and the multivariate normal, under known priors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

ALPHA = np.array([0.5, 2.0, 4.0])
COUNTS = np.array([[0.0, 3, 9], [40, 1, 0], [0, 0, 0]])
PRECISIONS = pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-11), (np.float32, 2e-5)])
TRANSFORMS = pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])


@PRECISIONS
@TRANSFORMS
def test_multinomial(dtype, rtol, transform):
    def summaries(counts):
        posterior = jb.posterior(likelihoods.Multinomial(counts), dist.Dirichlet(ALPHA))
        return posterior.mean, posterior.variance, posterior.quantile(0.9), posterior.log_marginal

    with jax.enable_x64(dtype == np.float64):
        got = transform(summaries)(jnp.asarray(COUNTS, dtype))
    shapes = ALPHA + COUNTS
    marginals = stats.beta(shapes, shapes.sum(axis=1, keepdims=True) - shapes)
    log_marginal = stats.dirichlet_multinomial.logpmf(COUNTS, ALPHA, COUNTS.sum(axis=1))
    for ours, expected in zip(got, [*marginals.stats(), marginals.ppf(0.9), log_marginal], strict=True):
        np.testing.assert_allclose(ours, expected, rtol=rtol)


def test_dirichlet():
    ours, theirs = dist.Dirichlet(ALPHA), stats.dirichlet(ALPHA)
    assert ours.log_prob([0.1, 0.3, 0.6]) == pytest.approx(theirs.logpdf([0.1, 0.3, 0.6]), rel=1e-13)
    np.testing.assert_allclose(ours.covariance, theirs.cov(), rtol=1e-13)
    np.testing.assert_allclose(np.cov(ours.sample(jax.random.key(1), 40_000).T), theirs.cov(), rtol=0.05)


def test_multinomial_updates_chain():
    first = jb.posterior(likelihoods.Multinomial(COUNTS), dist.Dirichlet(ALPHA))
    second = jb.posterior(likelihoods.Multinomial(COUNTS[::-1]), first)
    np.testing.assert_allclose(second.distribution.alpha, ALPHA + COUNTS + COUNTS[::-1], rtol=1e-14)


def test_a_variance_near_probability_one_keeps_its_digits():
    posterior = jb.posterior(likelihoods.Binomial(jnp.float32(1e7), jnp.float32(1e7)), dist.Beta(1.0, 1.0))
    assert posterior.variance == pytest.approx(stats.beta(1e7 + 1, 1).var(), rel=1e-5, abs=0)


BETWEEN = np.array([[2.0, 1], [1, 1]])
WITHIN = np.diag([1.0, 2])


@PRECISIONS
@TRANSFORMS
def test_multivariate_normal(dtype, rtol, transform):
    def summaries(estimate):
        data = likelihoods.MultivariateNormal(estimate, WITHIN)
        posterior = jb.posterior(data, dist.MultivariateNormal([1.0, -1.0], BETWEEN))
        return (
            posterior.mean,
            posterior.distribution.covariance,
            posterior.credibility,
            posterior.log_marginal,
        )

    with jax.enable_x64(dtype == np.float64):
        mean, covariance, credibility, log_marginal = transform(summaries)(
            jnp.array([[4, 2], [4, np.nan]], dtype)
        )
    exact = np.linalg.inv(np.linalg.inv(BETWEEN) + np.linalg.inv(WITHIN))
    np.testing.assert_allclose(covariance[0], exact, rtol=rtol)
    np.testing.assert_allclose(
        mean,
        [exact @ (np.linalg.solve(WITHIN, [4, 2]) + np.linalg.solve(BETWEEN, [1, -1])), [3, 0]],
        rtol=rtol,
        atol=rtol,
    )
    np.testing.assert_allclose(credibility[0], np.array([[5, 1], [2, 2]]) / 8, rtol=rtol)
    expected = (
        stats.multivariate_normal.logpdf([4, 2], [1, -1], BETWEEN + WITHIN),
        stats.norm.logpdf(4, 1, 3**0.5),
    )
    np.testing.assert_allclose(log_marginal, expected, rtol=rtol)


def test_a_mixture_is_linear_in_an_estimate_with_singular_noise():
    parts = [dist.MultivariateNormal([x, x], 2 * np.eye(2)) for x in (0, 1)]
    estimate = np.array([1.0, 1.0])
    post = jb.posterior(
        likelihoods.MultivariateNormal(estimate, np.ones((2, 2))), dist.Mixture([0.5, 0.5], parts)
    )
    np.testing.assert_allclose(post.credibility, [[0.75, -0.25], [-0.25, 0.75]])
    np.testing.assert_allclose(post.prior_mean + post.credibility @ (estimate - post.prior_mean), post.mean)
    np.testing.assert_allclose(*post.prior_mean, rtol=1e-4)


def test_a_singular_normal_can_be_sampled():
    singular = np.array([[4.0, 2], [2, 1]])
    draws = dist.MultivariateNormal([0, 0], singular).sample(jax.random.key(2), 20_000)
    np.testing.assert_allclose(draws[:, 0], 2 * draws[:, 1], rtol=1e-12)
    np.testing.assert_allclose(np.cov(draws.T), singular, rtol=0.03)


def test_an_impossible_covariance_is_named():
    with pytest.raises(ValueError, match="covariance must have no negative eigenvalue"):
        likelihoods.MultivariateNormal([0, 0], [[1, 2], [2, 1]])
