"""Laws that hold for every conjugate pair."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pairs import PAIRS
from reference import central_difference
from scipy import integrate, stats

import jaxbayes as jb
from jaxbayes import distributions as dist

pytestmark = pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: pair.name)


@functools.cache
def bayes_rule(name):
    """The log marginal, mean, variance and cdf at the mean, by integrating SciPy's densities."""
    pair = next(pair for pair in PAIRS if pair.name == name)
    low, high = pair.scipy_prior.support()

    def integral(function, upper=high):
        def integrand(x, first, second):
            return function(x) * np.exp(pair.log_likelihood(first, second, x) + pair.scipy_prior.logpdf(x))

        return integrate.tanhsinh(integrand, low, upper, args=(pair.first, pair.second), minlevel=8).integral

    marginal, first, second = (integral(lambda x, k=k: x**k) for k in range(3))
    mean = first / marginal
    return np.log(marginal), mean, second / marginal - mean**2, integral(np.ones_like, mean) / marginal


def summaries(data, prior, at):
    posterior = jb.posterior(data, prior)
    return posterior.log_marginal, posterior.mean, posterior.variance, posterior.cdf(at)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-10), (np.float32, 2e-5)])
def test_the_update_is_bayes_rule(pair, dtype, rtol, transform):
    expected = bayes_rule(pair.name)
    with jax.enable_x64(dtype == np.float64):
        data = pair.likelihood(jnp.asarray(pair.first, dtype), jnp.asarray(pair.second, dtype))
        got = transform(summaries)(data, pair.prior, jnp.asarray(expected[1], dtype))
    chex.assert_type(list(got), dtype)
    np.testing.assert_allclose(got, expected, rtol=rtol)


def test_the_likelihood_matches_scipy(pair):
    at = pair.scipy_prior.mean()
    np.testing.assert_allclose(
        pair.data.log_prob(at), pair.log_likelihood(pair.first, pair.second, at), rtol=1e-12
    )


def test_the_prior_matches_scipy(pair):
    prior, scipy_prior = pair.prior, pair.scipy_prior
    probabilities = np.array([0, 1e-9, 0.03, 0.5, 0.99, 1])
    points = scipy_prior.ppf(probabilities)
    np.testing.assert_allclose(prior.quantile(probabilities), points, rtol=1e-10)
    np.testing.assert_allclose(prior.cdf(points), probabilities, rtol=1e-10)
    np.testing.assert_allclose(prior.log_prob(points[1:-1]), scipy_prior.logpdf(points[1:-1]), rtol=1e-10)
    np.testing.assert_allclose([prior.mean, prior.variance], scipy_prior.stats(), rtol=1e-10)


def test_samples_follow_the_posterior(pair):
    posterior = jb.posterior(pair.data, pair.prior)
    draws = posterior.sample(jax.random.key(0), 2000)
    assert draws.shape == (2000, 6)
    assert stats.kstest(posterior.cdf(draws).ravel(), "uniform").pvalue > 0.01


@given(shift=st.integers(1, 5), share=st.integers(1, 1000))
def test_two_updates_equal_one_and_prediction_chains(pair, shift, share):
    more = np.roll(pair.first, shift) * share, np.roll(pair.second, shift) * share
    first = jb.posterior(pair.data, pair.prior)
    twice = jb.posterior(pair.likelihood(*more), first)
    once = jb.posterior(pair.likelihood(*pair.pool(pair.first, pair.second, *more)), pair.prior)
    np.testing.assert_allclose([twice.mean, twice.variance], [once.mean, once.variance], rtol=1e-9)

    other_order = jb.posterior(pair.likelihood(*more), pair.prior)
    np.testing.assert_allclose(
        first.log_marginal + first.log_predictive(pair.likelihood(*more)),
        other_order.log_marginal + other_order.log_predictive(pair.data),
        rtol=1e-10,
    )


def test_the_mean_is_linear_with_weight_credibility(pair):
    posterior = jb.posterior(pair.data, pair.prior)
    raw = pair.first if pair.name in ("normal", "variance") else pair.first / pair.second
    z = posterior.credibility
    np.testing.assert_allclose(
        z * raw + (1 - z) * pair.scipy_prior.mean(), bayes_rule(pair.name)[1], rtol=1e-10
    )


def test_conjugate_is_the_same_prior_in_the_papers_parameters(pair):
    z = jb.posterior(pair.data, pair.prior).credibility[0]
    dispersion = z / (1 - z) / pair.data.statistics()[1][0]
    posterior = jb.posterior(pair.data, dist.Conjugate(pair.scipy_prior.mean(), dispersion))
    np.testing.assert_allclose([posterior.mean, posterior.variance], bayes_rule(pair.name)[1:3], rtol=1e-10)


def test_zero_dispersion_is_the_limit(pair):
    mean = pair.scipy_prior.mean()
    point = jb.posterior(pair.data, dist.Conjugate(mean, 0.0))
    expected = pair.log_likelihood(pair.first, pair.second, mean)
    np.testing.assert_allclose(point.log_marginal, expected, rtol=1e-12)
    np.testing.assert_allclose(jb.log_marginal(pair.data, dist.Conjugate(mean, 1e-13)), expected, rtol=1e-10)
    np.testing.assert_allclose(point.mean, mean, rtol=1e-15)
    assert not point.sd.any()
    assert (point.status == jb.Status.BOUNDARY).all()


@pytest.mark.usefixtures("x64")
def test_gradients_match_finite_differences(pair):
    def summary(t):
        data = pair.likelihood(pair.first + t / 2, pair.second + t)
        posterior = jb.posterior(data, dist.Conjugate(0.3 + t / 10, 0.2 + t / 10))
        return (posterior.mean + posterior.sd + posterior.log_marginal).sum()

    assert jax.grad(summary)(0.01) == pytest.approx(central_difference(summary, 0.01, 1e-3), rel=1e-8)


@pytest.mark.usefixtures("x64")
def test_missing_and_impossible_rows_touch_no_other(pair):
    first, second = pair.first.copy(), pair.second.copy()
    first[1], second[4] = np.nan, -1

    def summary(first, second, mean):
        posterior = jb.posterior(pair.likelihood(first, second), dist.Conjugate(mean, 0.2))
        values = jnp.stack([posterior.mean, posterior.sd, posterior.log_marginal, posterior.credibility])
        return jnp.delete(values, 4, axis=1).sum(), (values, posterior.status)

    gradients, (values, status) = jax.jit(jax.grad(summary, (0, 1, 2), has_aux=True))(first, second, 0.3)
    chex.assert_tree_all_finite(gradients)
    assert status.tolist() == [0, jb.Status.NO_DATA, 0, 0, jb.Status.INVALID, 0]
    assert np.isnan(values[:, 4]).all()
    prior = dist.Conjugate(0.3, 0.2, pair.data.form)
    np.testing.assert_allclose(values[:, 1], [0.3, prior.sd, 0, 0], rtol=1e-10)
    clean = jb.posterior(pair.data, prior).mean
    np.testing.assert_allclose(np.delete(values[0], [1, 4]), np.delete(clean, [1, 4]), rtol=1e-12)


def test_a_concrete_impossible_value_raises(pair):
    second = pair.second.copy()
    second[4] = -1.5
    for convert in (np.asarray, jnp.asarray):
        with pytest.raises(
            ValueError, match=r"^(se|exposure|trials|shape|df|size|weight) must .* row 4 has -1.5$"
        ):
            pair.likelihood(convert(pair.first), convert(second))
