"""Enriched and Normal-Wishart priors, and the fit of a multivariate normal."""

import contextlib

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from reference import central_difference, load
from scipy import optimize, stats

import jaxbayes as jb
from jaxbayes import Status, credibility, families, likelihoods
from jaxbayes import distributions as dist

MATRIX = np.array([[1.0, 0.3, 0.0], [0.1, 1.0, 0.7], [0.2, 0.0, 1.0]])
FAMILIES = [families.poisson, families.binomial, families.normal]
COMPONENTS = [dist.Gamma(3, 2), dist.Beta(2, 5), dist.Normal(1, 0.5)]


def test_an_enriched_posterior_is_linear_with_a_full_matrix():
    prior, own, n = dist.Enriched(MATRIX, COMPONENTS), np.array([[0, 4, -2.5], [0, 0, 0]]), np.array([4, 0])
    posterior = jb.posterior(likelihoods.Combined(MATRIX, FAMILIES, own @ MATRIX.T, n), prior)
    constant = MATRIX @ np.diag([2, 7, 4]) @ np.linalg.inv(MATRIX)
    inverse, total = np.linalg.inv(constant + 4 * np.eye(3)), MATRIX @ own[0]
    np.testing.assert_allclose(prior.time_constant, constant)
    np.testing.assert_allclose(posterior.mean, [inverse @ (MATRIX @ [3, 2, 4] + total), prior.mean])
    np.testing.assert_allclose(posterior.credibility, [4 * inverse, np.zeros((3, 3))])
    np.testing.assert_allclose(
        credibility.linear_estimate(total / 4, *credibility.moments(FAMILIES, prior), 4), posterior.mean[0]
    )

    exact = [stats.gamma(3, scale=1 / 6), stats.beta(6, 5), stats.norm(1.5 / 8, 8**-0.5)]
    np.testing.assert_allclose(posterior.variance[0], MATRIX**2 @ [part.var() for part in exact])
    density = sum(part.logpdf(0.4) for part in exact) - np.log(np.linalg.det(MATRIX))
    assert posterior.log_prob(MATRIX @ np.full(3, 0.4))[0] == pytest.approx(density)
    marginal = (
        stats.nbinom.logpmf(0, 3, 1 / 3)
        + stats.betabinom.logpmf(4, 4, 2, 5)
        + stats.norm.logpdf(-2.5, 4, 8**0.5)
    )
    np.testing.assert_allclose(posterior.log_marginal, [marginal, 0])
    assert posterior.status.tolist() == [Status.OK, Status.NO_DATA]


def test_the_multivariate_normal_is_an_enriched_prior():
    noise, total = np.array([[2, 0.5], [0.5, 1]]), np.array([6.0, -3.0])
    normal = dist.MultivariateNormal([1, 2], [[1, 1], [1, 1]])
    prior = dist.Enriched.from_normal(normal, noise)
    got = jb.posterior(likelihoods.Combined(prior.matrix, families.normal, total, 3), prior)
    expected = jb.posterior(likelihoods.MultivariateNormal(total / 3, noise / 3), normal)
    np.testing.assert_allclose(got.mean, expected.mean)
    np.testing.assert_allclose(got.distribution.covariance, expected.distribution.covariance)
    draws = prior.sample(jax.random.key(0), 20_000)
    np.testing.assert_allclose(np.cov(draws.T), normal.covariance, atol=0.05)


def test_an_enriched_prior_over_a_users_family_has_gradients(x64):
    own, matrix = jb.ExponentialFamily(jnp.exp, link=jnp.log), MATRIX[:2, :2]

    def mean(total):
        prior = dist.Enriched.from_totals(matrix, [5, 3], [1, 3])
        return jb.posterior(likelihoods.Combined(matrix, own, total, 2), prior).mean

    expected = matrix @ np.diag([1 / 3, 1 / 5]) @ np.linalg.inv(matrix)
    np.testing.assert_allclose(jax.jit(jax.jacfwd(mean))(jnp.array([4.0, 2.0])), expected)


def test_enriched_mistakes_are_named():
    with pytest.raises(ValueError, match="determinant other than 0"):
        dist.Enriched(np.ones((3, 3)), COMPONENTS)
    with pytest.raises(ValueError, match="component 1 of matrix⁻¹ total is impossible: successes"):
        likelihoods.Combined(MATRIX, FAMILIES, MATRIX @ [1, 9, 0], 2)
    with pytest.raises(ValueError, match="the same matrix"):
        jb.posterior(
            likelihoods.Combined(np.eye(3), FAMILIES, [1, 1, 1], 2), dist.Enriched(MATRIX, COMPONENTS)
        )


LOC, SCALE = np.array([1.0, -1.0]), np.array([[2.0, 0.5], [0.5, 1.0]])


def test_the_normal_wishart_against_scipy():
    prior, point, noise = dist.NormalWishart(LOC, 2, 7, SCALE), np.array([0.3, -2.0]), SCALE / 3 + 0.1
    assert prior.log_prob(point) == pytest.approx(stats.multivariate_t(LOC, SCALE / 12, 6).logpdf(point))
    joint = stats.invwishart(7, SCALE).logpdf(noise) + stats.multivariate_normal(LOC, noise / 2).logpdf(point)
    assert prior.joint_log_prob(point, noise) == pytest.approx(joint)
    each = stats.t(6, LOC, np.sqrt(np.diag(SCALE) / 12))
    np.testing.assert_allclose([prior.cdf(point), prior.variance], [each.cdf(point), each.var()])
    means, noises = prior.joint_sample(jax.random.key(0), 4000)
    assert stats.kstest(means[:, 1], stats.t(6, -1, 12**-0.5).cdf).pvalue > 0.01
    assert stats.kstest(noises[:, 0, 0], stats.invgamma(3, scale=1).cdf).pvalue > 0.01


def test_the_normal_wishart_update_is_bayes_rule_and_linear_at_one_df():
    x = np.random.default_rng(0).normal(size=(5, 2))
    prior = dist.NormalWishart(LOC, 2, 2 + 2 + 2, SCALE)
    posterior = jb.posterior(likelihoods.NormalSample(np.vstack([x, [[np.nan, 1]]])), prior)
    point, noise = np.array([0.3, -2.0]), SCALE / 3 + 0.1
    joint = prior.joint_log_prob(point, noise) + stats.multivariate_normal(point, noise).logpdf(x).sum()
    assert posterior.distribution.joint_log_prob(point, noise) + posterior.log_marginal == pytest.approx(
        joint
    )
    z = 5 / 7
    np.testing.assert_allclose(posterior.credibility, z * np.eye(2))
    np.testing.assert_allclose(posterior.mean, z * x.mean(axis=0) + (1 - z) * LOC)
    np.testing.assert_allclose(
        posterior.distribution.second_moment, z * x.T @ x / 5 + (1 - z) * prior.second_moment
    )


def test_the_normal_wishart_is_not_linear_at_other_df():
    data = likelihoods.NormalSample(np.array([[1, 1], [-1, -1], [1, -1]])[..., None])
    moments = jb.posterior(data, dist.NormalWishart([0], 1, 8, [[1]])).distribution.second_moment
    np.testing.assert_allclose(moments.ravel(), [13 / 18, 13 / 18, 1 / 2])


BERKEY = load("multivariate_berkey")
ESTIMATE = BERKEY.columns["estimate"].reshape(5, 2)
COVARIANCE = np.stack([BERKEY.columns["cov_1"], BERKEY.columns["cov_2"]], axis=-1).reshape(5, 2, 2)


def fit(estimate, covariance, **options):
    data = likelihoods.MultivariateNormal(estimate, covariance)
    return jb.fit(data, dist.MultivariateNormal, method="ml", **options)


@pytest.mark.parametrize(("unit", "origin"), [(np.ones(2), 0), (np.array([1e8, 1e-8]), 0), (np.ones(2), 1e6)])
def test_the_multivariate_case(unit, origin):
    fitted, expected = fit(origin + unit * ESTIMATE, np.outer(unit, unit) * COVARIANCE), BERKEY.values
    assert fitted.status == Status.OK
    BERKEY.check((fitted.prior.loc - origin) / unit, expected["mean"])
    BERKEY.check(fitted.mean_se / unit, expected["mean_se"])
    BERKEY.check(fitted.prior.covariance / np.outer(unit, unit), expected["between_covariance"])
    BERKEY.check_log_likelihood(fitted.log_likelihood, expected["log_marginal_likelihood"])
    BERKEY.check(fitted.posterior().credibility * unit / unit[:, None], expected["credibility_matrix"])
    BERKEY.check((fitted.posterior().mean - origin) / unit, expected["posterior_mean"])
    BERKEY.check(fitted.posterior().sd / unit, expected["posterior_sd"])


@pytest.mark.parametrize(("seed", "rank"), [(0, 3), (1, 2), (2, 1), (3, 1), (4, 0)])
def test_missing_outcomes_and_singular_optima_against_scipy(seed, rank):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(14, 3, 5)) / 3
    covariance = root @ root.mT
    estimate = (
        rng.normal(size=(14, rank)) @ rng.normal(size=(rank, 3))
        + (root @ rng.normal(size=(14, 5, 1)))[..., 0]
    )
    seen = rng.random((14, 3)) < 0.8
    pairs = seen[:, None] & seen[..., None]

    def loss(x):
        factor = x[3:].reshape(3, 3)
        total, residual = (
            np.where(pairs, covariance + factor @ factor.T, np.eye(3)),
            seen * (estimate - x[:3]),
        )
        squares = np.sum(residual * np.linalg.solve(total, residual[..., None])[..., 0])
        return (squares + np.linalg.slogdet(total)[1].sum() + seen.sum() * np.log(2 * np.pi)) / 2

    best = min(
        (optimize.minimize(loss, rng.normal(size=12), jac="3-point") for _ in range(2)), key=lambda r: r.fun
    )
    fitted, factor = fit(np.where(seen, estimate, np.nan), covariance), best.x[3:].reshape(3, 3)
    assert fitted.log_likelihood == pytest.approx(-best.fun, abs=1e-8)
    np.testing.assert_allclose(fitted.prior.covariance, factor @ factor.T, atol=1e-4)
    assert fitted.status == Status.BOUNDARY * (np.linalg.svd(factor)[1][-1] < 1e-3)


def test_degenerate_outcomes_are_finite_and_say_so():
    alike = fit(ESTIMATE / 100, COVARIANCE)
    assert alike.status == Status.BOUNDARY
    assert not alike.prior.covariance.any()
    one_flat = fit(ESTIMATE * [0, 1], COVARIANCE * np.eye(2))
    scalar = jb.fit(likelihoods.Normal(ESTIMATE[:, 1], COVARIANCE[:, 1, 1] ** 0.5), dist.Normal, method="ml")
    np.testing.assert_allclose(one_flat.prior.covariance, np.diag([0, scalar.prior.variance]), atol=1e-12)
    for seen in ([[1, 1]] + [[0, 0]] * 4, [[1, 0]] * 5, [[1, 0]] * 3 + [[0, 1]] * 2):
        sparse = fit(np.where(seen, ESTIMATE, np.nan), COVARIANCE)
        assert sparse.status & ~Status.BOUNDARY == Status.UNIDENTIFIED
        assert np.isfinite(sparse.posterior().sd).all()
    exact = fit(ESTIMATE, COVARIANCE * (np.arange(5) > 0)[:, None, None])
    np.testing.assert_allclose(exact.posterior().mean[0], ESTIMATE[0])
    np.testing.assert_allclose(exact.prior.loc, fit(ESTIMATE, COVARIANCE, weights=[0, 1, 1, 1, 1]).prior.loc)


@pytest.mark.end_to_end
def test_the_multivariate_fit_has_the_derivatives_of_its_objective(x64):
    fitted = fit(jnp.asarray(ESTIMATE), COVARIANCE)
    objective, point = fitted.objective, jnp.array([0.1, -0.2, 0.7, 0.3, 0.5])
    np.testing.assert_allclose(objective.expand(point).hessian, jax.jit(jax.hessian(objective.value))(point))

    def total(t):
        return fit(ESTIMATE + t * ESTIMATE**2, COVARIANCE * (1 + t)).posterior().mean.sum()

    assert jax.jit(jax.grad(total))(0.0) == pytest.approx(central_difference(total, 0.0), rel=1e-7)


def monotone_posterior(estimate, lacking):
    """For unit noise, where the first rows lack their second outcome. The ML fit is then a regression."""
    with mpmath.workdps(60):
        x, y = (np.array([mpmath.mpf(v) for v in column]) for column in estimate.T)
        dx, dy = x[lacking:] - x[lacking:].mean(), y[lacking:] - y[lacking:].mean()
        slope, spread = dx @ dy / (dx @ dx), ((x - x.mean()) ** 2).mean()
        mean = mpmath.matrix([x.mean(), y[lacking:].mean() + slope * (x.mean() - x[lacking:].mean())])
        rest = ((dy - slope * dx) ** 2).mean()
        total = mpmath.matrix([[spread, slope * spread], [slope * spread, rest + slope**2 * spread]])
        shrinkage = total**-1
        rows = [mpmath.matrix(row) for row in estimate[lacking:]]
        means = [list(row - shrinkage * (row - mean)) for row in rows]
        return np.array(means, float), np.array([mpmath.sqrt(1 - shrinkage[j, j]) for j in (0, 1)], float)


def with_a_far_group(distance, lacking):
    estimate = np.random.default_rng(0).normal(0, 1.5, (50, 2))
    estimate[-1], estimate[:lacking, 1] = distance, np.nan
    return estimate


@pytest.mark.parametrize("lacking", [0, 10])
@pytest.mark.parametrize(("distance", "tolerance"), [(1e4, 1e-8), (1e6, 1e-5), (1e8, 5e-2)])
def test_a_far_group_leaves_the_others_their_shrinkage(distance, tolerance, lacking):
    """The tolerances are those of rounding the fitted covariance, whose entries are distance² / 50."""
    estimate = with_a_far_group(distance, lacking)
    with (
        pytest.warns(jb.NumericalWarning, match="inaccurate") if distance > 1e7 else contextlib.nullcontext()
    ):
        fitted = fit(estimate, np.eye(2))
    assert fitted.status == Status.INACCURATE * (distance > 1e7)
    mean, sd = monotone_posterior(estimate, lacking)
    np.testing.assert_allclose(fitted.posterior().mean[lacking:], mean, atol=tolerance, rtol=1e-15)
    np.testing.assert_allclose(fitted.posterior().sd[lacking:], [sd] * len(mean), rtol=tolerance)


@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.parametrize("spread", [1e6, 1e14, 1e17, 1e24])
def test_a_posterior_is_no_wider_than_its_noise_however_vague_the_prior(spread, size, x64):
    estimate = np.arange(size)

    def moments(covariance):
        data = likelihoods.MultivariateNormal(estimate, np.eye(size))
        found = jb.posterior(data, dist.MultivariateNormal(np.zeros(size), covariance))
        return found.mean, found.sd

    # The common level is all but free. Contrasts are halved, or are left alone once rounding has lost them.
    exact, rounding = np.sqrt(0.5 + 0.5 / size), 1e-6 + 1e-15 * spread
    for mean, sd in (moments(spread + np.eye(size)), jax.jit(moments)(spread + np.eye(size))):
        assert np.all((sd > exact - min(rounding, 0.05)) & (sd <= min(exact + rounding, 1)))
        assert np.all(abs(mean - estimate) <= abs(estimate - estimate.mean()) / 2 + 0.1)


def test_a_time_constant_needs_conjugate_components():
    with pytest.raises(ValueError, match="conjugate components, but got Laplace"):
        _ = dist.Enriched(np.eye(2), [dist.Gamma(1, 1), dist.Laplace()]).time_constant


@pytest.mark.parametrize(
    ("prior", "ends"),
    [
        (dist.MultivariateNormal([0, 1], np.diag([1, 0])), [[-np.inf, 1], [np.inf, 1]]),
        (dist.Conjugate(2, [0, 1], dist.Gamma), [[2, 0], [2, np.inf]]),
        (dist.Transformed(dist.Uniform(0, 1), "log"), np.exp([-1, 1])),
        (dist.Transformed(dist.Normal(0, [0, 1]), "logit"), [[0.5, 0], [0.5, 1]]),
    ],
)
def test_the_quantiles_at_0_and_1_are_the_ends_of_the_values_that_occur(prior, ends):
    np.testing.assert_allclose(prior.interval(1), ends, rtol=1e-14)
