"""Mixtures as distributions and as priors, against SciPy and direct sums."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import central_difference
from scipy import integrate, stats

import jaxbayes as jb
from jaxbayes import Status, likelihoods
from jaxbayes import distributions as dist
from jaxbayes.inference.engines.choose import uncomputed_posterior
from jaxbayes.inference.engines.quadrature import QuadraturePosterior

TWO_BUMPS = dist.Mixture([0.5, 0.5], dist.Normal([-2.0, 2.0], 1.0))
X = np.array([-30.0, -1.0, 0.0, 0.3, 4.0])
LEVELS = np.array([1e-9, 0.025, 0.4, 0.5, 0.99])


def test_a_mixture_is_only_quasi_linear():
    """Fienberg's closing remark has mixtures stay linear; the mean is x / 2 + tanh(x)."""
    post = jb.posterior(likelihoods.Normal(X, 1.0), TWO_BUMPS)
    np.testing.assert_allclose(post.mean, X / 2 + np.tanh(X), atol=1e-14)
    np.testing.assert_allclose(post.variance, 0.5 + np.cosh(X) ** -2.0, rtol=1e-13)
    np.testing.assert_allclose(post.credibility, 0.5)
    np.testing.assert_allclose(post.prior_mean, 2 * np.tanh(X), atol=1e-14)
    np.testing.assert_allclose(post.weights[:, 1], (1 + np.tanh(X)) / 2, atol=1e-15)
    marginal = np.logaddexp(*(stats.norm.logpdf(X, m, 2**0.5) for m in (-2, 2))) - np.log(2)
    np.testing.assert_allclose(post.log_marginal, marginal, rtol=1e-13)
    np.testing.assert_allclose(post.cdf(post.quantile(LEVELS)), LEVELS, rtol=1e-9)
    assert not post.status.any()


def test_rows_without_information_noise_or_sense(x64):
    data = likelihoods.Normal(np.array([np.nan, 0.7, 0.0, 1.0, 1.0]), np.array([1, 0, 0, np.inf, 1]))
    spike = dist.Mixture([0.5, 0.5], dist.Normal([0.0, 2.0], [0.0, 1.0]))
    post = jb.posterior(data, spike)
    np.testing.assert_array_equal(post.mean[:4], [1, 0.7, 0, 1])
    np.testing.assert_array_equal(post.variance[:4], [1.5, 0, 0, 1.5])
    np.testing.assert_array_equal(post.quantile(0.3)[:4], [0, 0.7, 0, 0])
    assert list(post.status) == [Status.NO_DATA, Status.EXACT, Status.EXACT, Status.NO_DATA, 0]

    def total(se, weights):
        post = jb.posterior(likelihoods.Normal(data.estimate, se), dist.Mixture(weights, spike.components))
        return jnp.nansum(post.mean + post.sd), post

    (_, traced), slopes = jax.jit(jax.value_and_grad(total, (0, 1), has_aux=True))(
        jnp.array([1, 0, 0, -1.0, 1]), jnp.array([0.5, 0.5])
    )
    assert traced.status[3] == Status.INVALID
    assert all(np.isfinite(slope).all() for slope in slopes)


def test_quantiles_land_on_atoms():
    spike = dist.Mixture([0.6, 0.4], dist.Normal([0.0, 0.0], [0.0, 2.0]))
    expected = [2 * stats.norm.ppf(0.1 / 0.4), 0, 0, 0, 2 * stats.norm.ppf(0.3 / 0.4)]
    np.testing.assert_allclose(spike.quantile([0.1, 0.21, 0.5, 0.8, 0.9]), expected, rtol=1e-10)
    grid = dist.Mixture([1, 0, 2, 3, 4], dist.Normal([5.0, 9.0, -1.0, 3.0, 0.5], 0.0))
    np.testing.assert_array_equal(grid.quantile([0, 0.2, 0.21, 0.85, 1]), [-1, -1, 0.5, 3, 5])


def test_betas_match_scipy():
    shapes, weights = (
        np.array([[0.05, 4.0], [30.0, 12.0], [2e4, 1e5], [1.0, 1.0]]),
        np.array([1, 2, 3, 4]) / 10,
    )
    successes, trials = np.array([0.0, 3, 20, 170, 0]), np.array([9.0, 4, 20, 1000, 0])
    post = jb.posterior(likelihoods.Binomial(successes, trials), dist.Mixture(weights, dist.Beta(*shapes.T)))
    a, b = shapes.T[:, None] + np.array([successes, trials - successes])[..., None]
    joint = weights * stats.betabinom.pmf(successes[:, None], trials[:, None], *shapes.T)
    shares = joint / joint.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(post.mean, (shares * a / (a + b)).sum(axis=1), rtol=1e-9)
    reached = (shares * stats.beta.cdf(post.quantile(LEVELS[:, None])[..., None], a, b)).sum(axis=-1)
    np.testing.assert_allclose(reached, np.tile(LEVELS, (5, 1)).T, rtol=1e-7)
    draws = post.sample(jax.random.key(0), 4000)
    assert (abs(draws.mean(axis=0) - post.mean) < 4 * post.sd / 4000**0.5).all()


@pytest.mark.end_to_end
def test_conjugate_components_of_no_width_give_the_same_answer_among_many_rows():
    rng, rows = np.random.default_rng(0), 2**15
    counts = rng.poisson(
        4 * np.where(rng.random(rows) < 0.3, rng.gamma(9, 1 / 3, rows), rng.choice([0.5, 6], rows))
    )
    start = dist.Mixture(np.ones(4), dist.Gamma.from_centre([0.5, 3, 6, 90], [0, 1 / 3, 0, 0]))
    values, frequencies = np.unique(counts, return_counts=True)
    many = jb.fit(likelihoods.Poisson(counts, 4), start)
    few = jb.fit(likelihoods.Poisson(values, 4), start, weights=frequencies)
    np.testing.assert_allclose(many.prior.weights, few.prior.weights, atol=1e-8)
    np.testing.assert_allclose(many.prior.weights, [0.35, 0.3, 0.35, 0], atol=0.01)
    long, short = ((p.mean, p.sd, p.credibility, *p.interval()) for p in (many.posterior(), few.posterior()))
    np.testing.assert_allclose(
        long, np.array(short)[:, np.searchsorted(values, counts)], rtol=1e-6, atol=1e-9
    )


def test_components_of_different_kinds():
    prior = dist.Mixture([0.7, 0.3], [dist.Normal(0.0, 0.0), dist.Laplace(0.5, 2.0)])
    post = jb.posterior(likelihoods.Normal(X, 1.5), prior)

    def moment(x, k):
        def slab(t):
            return 0.3 * t**k * stats.laplace.pdf(t, 0.5, 2) * stats.norm.pdf(x, t, 1.5)

        spike = 0.7 * stats.norm.pdf(x, 0, 1.5) * (k == 0)
        return spike + integrate.quad(slab, -60, 60, points=[0.5, x], epsabs=0, epsrel=1e-12)[0]

    np.testing.assert_allclose(post.mean, [moment(x, 1) / moment(x, 0) for x in X], rtol=1e-8)
    np.testing.assert_allclose(post.log_marginal, [np.log(moment(x, 0)) for x in X], rtol=1e-8)
    assert np.isnan(post.credibility).all()
    variances = [moment(x, 2) / moment(x, 0) - (moment(x, 1) / moment(x, 0)) ** 2 for x in X]
    np.testing.assert_allclose(post.variance, variances, rtol=1e-8)


@pytest.mark.parametrize("scale", [1e-6, 0.3, 1e4])
def test_a_laplace_component_agrees_with_quadrature(scale):
    data, slab = likelihoods.Normal([-40, 0.1, 2, np.nan, 3], [1, 1, 1.5, 1, 0]), dist.Laplace(0.5, scale)
    closed = jb.posterior(data, dist.Mixture([1.0], [slab]))
    plain = QuadraturePosterior.unchecked(**vars(uncomputed_posterior(data, slab, np.int32(0)))).completed()
    np.testing.assert_allclose(closed.sd, plain.sd, rtol=1e-7)
    for own, other in zip((closed.mean, *closed.interval()), (plain.mean, *plain.interval()), strict=True):
        assert (abs(own - other) <= 1e-6 * plain.sd).all()


def test_vectors_have_matrix_weights():
    rng = np.random.default_rng(1)
    locs, covariances = rng.normal(size=(2, 2)), np.array([[[2.0, 1], [1, 1]], [[0.3, 0], [0, 4]]])
    noise, estimates = np.diag([1.0, 2.0]), rng.normal(size=(3, 2))
    prior = dist.Mixture([0.4, 0.6], dist.MultivariateNormal(locs, covariances))
    post = jb.posterior(likelihoods.MultivariateNormal(estimates, noise), prior)
    for i, x in enumerate(estimates):
        joint = [0.4, 0.6] * np.array(
            [stats.multivariate_normal.pdf(x, m, d + noise) for m, d in zip(locs, covariances, strict=True)]
        )
        shares, z = joint / joint.sum(), covariances @ np.linalg.inv(covariances + noise)
        mean = shares @ (locs + np.einsum("kij,kj->ki", z, x - locs))
        w = np.tensordot(shares, z, 1)
        np.testing.assert_allclose(post.mean[i], mean, rtol=1e-12)
        np.testing.assert_allclose(post.credibility[i], w, rtol=1e-12)
        np.testing.assert_allclose(w @ x + (np.eye(2) - w) @ post.prior_mean[i], mean, rtol=1e-11)
    np.testing.assert_allclose(post.cdf(post.quantile(0.9)), 0.9, rtol=1e-9)
    assert post.sample(jax.random.key(0), 7).shape == (7, 3, 2)


@pytest.mark.end_to_end
def test_vectors_too_long_to_unroll():
    rng = np.random.default_rng(2)
    estimates = rng.normal(size=(40, 1)) * (rng.random((40, 1)) < 0.5) * 4 + rng.normal(size=(40, 7))
    fit = jb.fit(
        likelihoods.MultivariateNormal(estimates, np.eye(7)),
        dist.AdaptiveShrinkage([1, 4], null_penalty=0),
        method="ml",
    )
    covariances, post = fit.prior.components.covariance, fit.posterior()
    table = np.array([stats.multivariate_normal.pdf(estimates, cov=d + np.eye(7)) for d in covariances])
    ratios = table / (fit.prior.weights @ table)
    assert ratios.mean(axis=1).max() < 1 + 1e-8  # no component could raise the likelihood
    shares, z = fit.prior.weights[:, None] * ratios, covariances @ np.linalg.inv(covariances + np.eye(7))
    means = np.einsum("kij,nj->kni", z, estimates)
    squares = means**2 + z.diagonal(0, 1, 2)[:, None]
    expected = [np.einsum("kn,kni->ni", shares, x) for x in (means, squares)]
    np.testing.assert_allclose([post.mean, post.variance + post.mean**2], expected, rtol=1e-9, atol=1e-14)


def test_updating_twice_equals_updating_once():
    first = jb.posterior(likelihoods.Normal(X, 1.0), TWO_BUMPS)
    twice = jb.posterior(likelihoods.Normal(X + 1, 1.0), first)
    once = jb.posterior(likelihoods.Normal(X + 0.5, np.sqrt(0.5)), TWO_BUMPS)
    np.testing.assert_allclose([twice.mean, twice.sd], [once.mean, once.sd], rtol=1e-12)


@pytest.mark.end_to_end
def test_many_rows_with_their_own_weights_and_gradients(x64):
    rng = np.random.default_rng(0)
    x, first = rng.normal(size=40_001), rng.random(40_001)

    def upper(shift):
        prior = dist.Mixture(
            np.stack([first, 1 - first], axis=1), dist.Normal(shift + jnp.array([-2, 2.0]), 1)
        )
        return jb.posterior(likelihoods.Normal(x, 1.0), prior)

    odds = (1 - first) / first * np.exp(2 * x)
    np.testing.assert_allclose(upper(0.0).mean, x / 2 + (odds - 1) / (odds + 1), atol=1e-13)
    total = jax.jit(lambda shift: upper(shift).quantile(0.9)[-50:].sum())
    np.testing.assert_allclose(jax.grad(total)(0.1), central_difference(total, 0.1, 1e-3), rtol=1e-6)


@pytest.mark.parametrize(
    ("weights", "components", "message"),
    [
        ([0.5, 0.5], dist.Normal([0, 1, 2], 1), "do not match 3 components"),
        ([0.5, -0.1], dist.Normal([0, 1], 1), "weights must be non-negative"),
        ([0, 0], dist.Normal([0, 1], 1), "not all be 0"),
        ([1, 1], [dist.Normal(), dist.Dirichlet([1, 1])], "one shape"),
    ],
)
def test_mistakes_are_named(weights, components, message):
    with pytest.raises(ValueError, match=message):
        dist.Mixture(weights, components)
