"""Families from log-normalisers: the built-in ones, and users' own."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from scipy import optimize, special, stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import families, likelihoods

SCALARS = {
    "normal": (0.7, lambda eta, n: stats.norm(n * eta, n**0.5)),
    "poisson": (0.7, lambda eta, n: stats.poisson(n * np.exp(eta))),
    "binomial": (0.7, lambda eta, n: stats.binom(n, special.expit(eta))),
    "gamma": (-0.7, lambda eta, n: stats.gamma(n, scale=-1 / eta)),
    "sample_variance": (-0.7, lambda eta, n: stats.chi2(n, scale=-0.5 / eta)),
    "negative_binomial": (-0.7, lambda eta, n: stats.nbinom(n, -np.expm1(eta))),
}


@pytest.mark.parametrize("name", SCALARS)
def test_scalar_families_match_scipy(name):
    family, (eta, total_of) = getattr(families, name), SCALARS[name]
    mean, variance = total_of(eta, 1).stats()
    np.testing.assert_allclose([family.mean(eta), family.variance(eta)], [mean, variance], rtol=1e-14)
    single = jax.jit(lambda x: (family.mean(x), family.variance(x)))(jnp.float32(eta))
    np.testing.assert_allclose(single, [mean, variance], rtol=1e-6)
    assert family.natural(mean) == pytest.approx(eta, rel=1e-14)
    assert np.polyval(family.variance_coefficients[::-1], mean) == pytest.approx(variance, rel=1e-14)
    total = total_of(eta, 5)
    expected = total.logpmf(3) if hasattr(total, "logpmf") else total.logpdf(3)
    assert family.observe(3.0, 5.0).log_prob(mean) == pytest.approx(expected, rel=1e-13)


def test_vector_families_match_scipy():
    eta = np.array([0.3, -1.0, 2.0])
    np.testing.assert_allclose(families.multivariate_normal.mean(eta), eta)
    np.testing.assert_allclose(families.multivariate_normal.variance([eta, eta]), [np.eye(3)] * 2)
    one = stats.multinomial(1, special.softmax(eta))
    np.testing.assert_allclose(families.multinomial.mean(eta), one.mean(), rtol=1e-14)
    np.testing.assert_allclose(families.multinomial.variance(eta), one.cov(), rtol=1e-13)


def test_the_binomial_variance_keeps_both_tails():
    np.testing.assert_allclose(families.binomial.variance([-40.0, 40.0]), np.exp(-40), rtol=1e-14)


@pytest.mark.parametrize("name", ["Binomial", "Gamma", "NegativeBinomial"])
def test_closed_forms_equal_what_the_log_normaliser_gives(name):
    total, weight = np.array([1.0, 4, 70]), np.array([9.0, 5, 300])
    closed = getattr(likelihoods, name)(total, weight)
    prior = dist.Conjugate(0.4, np.array([[1e-9], [1e-3], [0.3], [20.0]]))
    ours, derived = (jb.posterior(data, prior) for data in (closed, closed.family.observe(total, weight)))
    np.testing.assert_allclose(ours.mean, derived.mean, rtol=1e-12)
    np.testing.assert_allclose(ours.variance, derived.variance, rtol=1e-9)
    np.testing.assert_allclose(ours.log_marginal, derived.log_marginal, rtol=1e-9)
    np.testing.assert_allclose(ours.variance, ours.distribution.variance, rtol=1e-12)
    assert not derived.status.any()


def test_the_papers_sign():
    """Example 1 with n = 2 and μ = 1, so θ = -2; and the exponential, whose θ is its rate."""
    normal = jb.ExponentialFamily.from_log_c(lambda theta: jnp.log(jnp.pi) / 2 + theta**2 / 4)
    assert (normal.mean(2.0), normal.variance(2.0)) == pytest.approx((1, 0.5))
    exponential = jb.ExponentialFamily.from_log_c(lambda theta: -jnp.log(theta), domain=(0, np.inf))
    assert exponential.natural(0.25) == pytest.approx(-4)


truncated_poisson = jb.ExponentialFamily(
    lambda eta: jnp.exp(eta) + jnp.log(-jnp.expm1(-jnp.exp(eta))), lambda count, _: -gammaln(count + 1)
)


def truncated_marginals(counts, mean, dispersion, power=0):
    """∫ mᵖ p(count | η) p(η) dη for each count, by the trapezoid rule."""
    eta = np.linspace(-200, 6, 20001)
    rate = np.exp(eta)
    log_normalizer = np.log(np.expm1(rate))
    prior = special.softmax((mean * eta - log_normalizer) / dispersion)
    likelihood = np.exp(np.outer(counts, eta) - log_normalizer - special.gammaln(counts + 1)[:, None])
    return likelihood @ (prior * (rate / -np.expm1(-rate)) ** power)


def test_a_users_family_gets_a_posterior():
    counts = np.array([1.0, 2, 9])
    posterior = jb.posterior(truncated_poisson.observe(counts), dist.Conjugate(2.5, 0.8))
    marginal, first, second = (truncated_marginals(counts, 2.5, 0.8, power) for power in range(3))
    np.testing.assert_allclose(posterior.log_marginal, np.log(marginal), rtol=1e-11)
    np.testing.assert_allclose(posterior.mean, first / marginal, rtol=1e-11)
    np.testing.assert_allclose(posterior.variance, second / marginal - (first / marginal) ** 2, rtol=1e-10)
    np.testing.assert_allclose(posterior.cdf(posterior.quantile(0.05)), 0.05, rtol=1e-9)
    with pytest.raises(ValueError, match=r"total must have an average in \(1, inf\), but row 1 has 0"):
        truncated_poisson.observe([2, 0])


def test_a_users_family_gets_a_fit():
    counts, frequency = np.arange(1.0, 10), np.array([60.0, 35, 22, 14, 8, 5, 3, 1, 2])
    fit = jb.fit(truncated_poisson.observe(counts), dist.Conjugate, weights=frequency)
    best = optimize.minimize(
        lambda p: -frequency @ np.log(truncated_marginals(counts, *p)),
        [2.5, 0.7],
        method="Nelder-Mead",
        options={"xatol": 1e-8, "fatol": 1e-12},
    )
    assert fit.status == 0
    np.testing.assert_allclose([fit.prior.mean, fit.prior.dispersion], best.x, rtol=1e-6)
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-9)


def test_the_inverse_gaussian_mean_has_its_boundary_term():
    family = jb.ExponentialFamily(lambda eta: -jnp.sqrt(-2 * eta), domain=(-np.inf, 0))

    def exact(total, weight):
        """With s = 1 / m, the prior is proportional to s exp(weight s - total s² / 2)."""
        moment = [
            mp.quad(lambda s, k=k: s**k * mp.exp(weight * s - total * s * s / 2), [0, 1, 3, 30])
            for k in (0, 1)
        ]
        return float(moment[0] / moment[1])

    posterior = jb.posterior(family.observe([0, 3, 400], [0, 2, 500]), dist.Conjugate(1.0, 1.0))
    assert posterior.mean[0] == pytest.approx(0.777, abs=5e-4)
    np.testing.assert_allclose(posterior.mean, [exact(1, 1), exact(4, 3), exact(401, 501)], rtol=1e-10)
    assert np.isinf(posterior.variance).all()
    assert (posterior.status & jb.Status.NO_MOMENT).all()


def test_a_truncated_domain_has_its_boundary_term():
    """Exponential data whose rate is at least 1, with n₀ = x₀ = 2: the mean is 0.6, not 1."""
    family = jb.ExponentialFamily.from_log_c(lambda rate: -jnp.log(rate), domain=(1, np.inf))
    prior = jb.posterior(family.observe(0.0, 0.0), dist.Conjugate(1.0, 0.5))
    assert (prior.mean, prior.variance) == pytest.approx((0.6, 0.4 - 0.36), rel=1e-10)


def log_dirichlet_normalizer(total, weight):
    return gammaln(total).sum() + gammaln(weight - total.sum()) - gammaln(weight)


def two_of_three_cells(eta):
    return jnp.log1p(jnp.exp(eta).sum())


COUNTS = np.array([[10.0, 2, 8], [1, 14, 5], [7, 7, 6], [3, 1, 16], [9, 9, 2]])


def test_a_users_vector_family_gets_moments_and_the_linear_mean():
    data = jb.ExponentialFamily(two_of_three_cells).observe(COUNTS[:, :2], 20.0)
    posterior = jb.posterior(data, dist.Conjugate([0.2, 0.5], 0.1))
    exact = [stats.dirichlet(shapes) for shapes in COUNTS + np.array([2, 5, 3])]
    np.testing.assert_allclose(posterior.mean, [d.mean()[:2] for d in exact], rtol=1e-13)
    np.testing.assert_allclose(posterior.variance, [d.var()[:2] for d in exact], rtol=1e-10)
    with pytest.raises(ValueError, match="log_prior_normalizer"):
        _ = posterior.log_marginal


@pytest.mark.end_to_end
def test_a_users_vector_family_gets_a_fit_once_it_states_its_normaliser():
    family = jb.ExponentialFamily(
        two_of_three_cells,
        lambda total, n: gammaln(n + 1) - gammaln(total + 1).sum() - gammaln(n - total.sum() + 1),
        log_prior_normalizer=log_dirichlet_normalizer,
    )
    fit = jb.fit(family.observe(COUNTS[:, :2], 20.0), dist.Conjugate)
    best = optimize.minimize(
        lambda logs: -stats.dirichlet_multinomial.logpmf(COUNTS, np.exp(logs), 20).sum(),
        np.zeros(3),
        tol=1e-9,
        jac="3-point",
    )
    alpha = np.exp(best.x)
    np.testing.assert_allclose(fit.prior.mean, alpha[:2] / alpha.sum(), rtol=1e-6)
    assert fit.prior.dispersion == pytest.approx(1 / alpha.sum(), rel=1e-6)
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-10)
