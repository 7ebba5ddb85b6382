"""A row with se 0 keeps its estimate, and informs a fit as a row with a small se does."""

import bayes_reference as brute
import jax
import numpy as np
import pytest
from scipy import optimize, stats

import jaxbayes as jb
from jaxbayes import Status, likelihoods
from jaxbayes import distributions as dist

Y = np.array([0, 10, -10, 5, 5.1])


def with_se(small, exact=3, y=Y):
    return likelihoods.Normal(y, np.where(np.arange(5) < exact, small, 1.0))


def test_known_values_show_the_spread():
    data = with_se(0.0)
    fit = jb.fit(data, dist.Normal)
    evidence, mean, sd, _ = brute.normal(Y, data.se, t=np.linspace(-6, 30, 2001))
    post = fit.posterior()
    np.testing.assert_allclose([post.mean, post.sd], [mean, sd], rtol=1e-7, atol=1e-12)
    np.testing.assert_allclose(fit.log_evidence, evidence, rtol=1e-7)
    assert fit.hyperposterior.spread.quantile(0.025) > 3
    assert post.status.tolist() == [Status.EXACT] * 3 + [0, 0]
    assert post.quantile(0.975)[:3].tolist() == Y[:3].tolist()


@pytest.mark.parametrize("exact", [1, 3, 5])
def test_maximum_likelihood_counts_them(exact):
    data = with_se(0.0, exact)
    best = optimize.minimize(
        lambda x: -stats.norm.logpdf(Y, x[0], np.hypot(x[1], data.se)).sum(),
        [2, 6],
        method="Nelder-Mead",
        tol=1e-12,
    )
    fit = jb.fit(data, dist.Normal, method="ml")
    np.testing.assert_allclose(
        [fit.prior.loc, fit.prior.scale, -fit.log_likelihood], [*best.x, best.fun], rtol=1e-6
    )
    precisions = 1 / (best.x[1] ** 2 + data.se**2)
    np.testing.assert_allclose(fit.mean_covariance, [[1 / precisions.sum()]], rtol=1e-6)


@pytest.mark.parametrize("method", ["ml", "reml", "bayes"])
def test_equal_values_that_the_prior_would_collapse_onto_are_left_out(method):
    y = np.array([2, 2, 2, 1, 4.0])
    fit = jb.fit(with_se(0.0, y=y), dist.Normal, method=method)
    without = jb.fit(with_se(np.inf, y=y), dist.Normal, method=method)
    assert fit.noise_floor == 0
    np.testing.assert_allclose(fit.posterior().mean, [2, 2, 2, *without.posterior().mean[3:]], rtol=1e-12)


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    ("prior", "options"),
    [
        (dist.Normal, {"method": "reml", "covariates": np.array([0, 1, 3, 2, 4.0])}),
        (dist.Normal, {"covariates": np.array([1, 2, 0, 2, 4.0]), "hyperprior": dist.Cauchy()}),
        (dist.Normal(1.0), {"method": "ml", "fixed": "loc"}),
        (dist.StudentT, {}),
        (dist.AdaptiveShrinkage, {}),
        (dist.PointNormal, {}),
        (dist.Nonparametric, {}),
    ],
)
def test_every_prior_gives_the_limit(prior, options):
    exact, nearly = (jb.fit(with_se(se, 2), prior, **options).posterior() for se in (0.0, 1e-9))
    np.testing.assert_allclose([exact.mean, exact.sd], [nearly.mean, nearly.sd], atol=1e-5)
    assert exact.sd[:2].tolist() == [0, 0]


def test_vectors_that_vary_in_every_direction_count():
    y = np.random.default_rng(0).normal(0, 3, (5, 2))
    noise = np.eye(2) * np.array([0, 0, 0, 0, np.inf])[:, None, None].clip(0, 1e30)
    fit = jb.fit(likelihoods.MultivariateNormal(y, noise), dist.MultivariateNormal, method="ml")
    np.testing.assert_allclose(fit.prior.loc, y[:4].mean(axis=0), rtol=1e-6)
    np.testing.assert_allclose(fit.prior.covariance, np.cov(y[:4].T, bias=True), rtol=1e-6)
    np.testing.assert_allclose(fit.posterior().mean[:4], y[:4], rtol=1e-12)


@pytest.mark.end_to_end
def test_a_trace_gives_the_same_with_finite_gradients():
    def scale(y, se):
        return jb.fit(likelihoods.Normal(y, se), dist.Normal, method="ml").prior.scale

    value, slopes = jax.jit(jax.value_and_grad(scale, (0, 1)))(Y, np.zeros(5))
    np.testing.assert_allclose(value, Y.std(), rtol=1e-4)
    np.testing.assert_allclose(slopes, [(Y - Y.mean()) / 5 / Y.std(), 0 * Y], atol=1e-4)
