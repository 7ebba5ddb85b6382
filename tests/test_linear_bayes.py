"""Linear Bayes from known moments, and the corrections to Fienberg's printed formulas."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import central_difference
from scipy import integrate, special, stats

import jaxbayes as jb
from jaxbayes import credibility, families, likelihoods
from jaxbayes import distributions as dist

WITHIN, BETWEEN = np.diag([1.0, 2.0]), np.array([[2.0, 1.0], [1.0, 1.0]])


def test_the_worked_example_of_the_time_constant():
    z, n = credibility.credibility_matrix(WITHIN, BETWEEN), credibility.time_constant(WITHIN, BETWEEN)
    np.testing.assert_allclose(z, np.array([[5, 1], [2, 2]]) / 8)
    np.testing.assert_allclose(np.linalg.inv(n + np.eye(2)), z)
    assert np.isnan(credibility.time_constant(WITHIN, np.ones((2, 2)))).all()


@given(st.integers(0, 1000), st.integers(0, 3), st.sampled_from([0, 0.5, 7, 1e4]))
def test_the_estimate_is_the_normal_equations_solution_at_any_rank(seed, rank, n):
    rng = np.random.default_rng(seed)
    noise, factor, (average, mean) = (
        rng.normal(size=(3, 6)),
        rng.normal(size=(3, rank)),
        rng.normal(size=(2, 3)),
    )
    within, between = noise @ noise.T, factor @ factor.T
    z = n * between @ np.linalg.inv(within + n * between)
    rest = np.eye(3) - z
    for got, expected in [
        (credibility.credibility_matrix(within, between, n), z),
        (credibility.linear_estimate(average, mean, within, between, n), z @ average + rest @ mean),
        (credibility.error_matrix(within, between, n), rest @ between),
        (credibility.prediction_error(within, between, n), within + rest @ between),
    ]:
        np.testing.assert_allclose(got, expected, atol=1e-9)


def test_a_batch_of_several_blocks_with_absent_components():
    rng = np.random.default_rng(0)
    average, n = rng.normal(size=(3, 3000, 2)), rng.uniform(1, 9, 3000)
    expected = np.linalg.solve(WITHIN / n[:, None, None] + BETWEEN, average[..., None])[..., 0] @ BETWEEN
    average[2, -1, 1] = np.nan
    expected[2, -1] = BETWEEN[0] * average[2, -1, 0] / (2 + 1 / n[-1])
    np.testing.assert_allclose(credibility.linear_estimate(average, [0, 0], WITHIN, BETWEEN, n), expected)


def test_dependent_observations_match_conditioning_on_their_average():
    joint = np.kron(0.6 ** abs(np.subtract.outer(range(4), range(4))), WITHIN + 0.5)
    averaging = np.kron(np.ones(4) / 4, np.eye(2))
    spread = averaging @ (joint + np.kron(np.ones((4, 4)), BETWEEN)) @ averaging.T
    z = credibility.credibility_matrix(credibility.within_of_average(joint.reshape(4, 2, 4, 2)), BETWEEN)
    np.testing.assert_allclose(z, BETWEEN @ np.linalg.inv(spread))


@pytest.mark.parametrize(
    ("within", "between", "message"),
    [
        (WITHIN, [[1, 2], [2, 1]], "between must have no negative eigenvalue"),
        ([[1, 1], [0, 1]], BETWEEN, "within must be symmetric"),
        (np.ones((2, 2)), np.ones((2, 2)), "drop a category"),
        (4, 1, "for scalars use ericson"),
    ],
)
def test_mistakes_are_named(within, between, message):
    with pytest.raises(ValueError, match=message):
        credibility.credibility_matrix(within, between)


def test_transforms_keep_a_bad_row_to_itself(x64):
    def estimate(n):
        return credibility.linear_estimate([3.0, 1.0], [0, 0], WITHIN, np.ones((2, 2)), n)[0]

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(estimate)))(jnp.array([2.0, -1.0, 0.0]))
    np.testing.assert_allclose(values, [2 * 3.5 / (1 + 2 * 1.5), np.nan, 0])
    assert slopes[0] == pytest.approx(central_difference(estimate, 2.0))
    assert np.isfinite(slopes).all()


@pytest.mark.parametrize(
    ("family", "prior", "data"),
    [
        (families.normal, dist.Normal(1, 2), lambda total, n: likelihoods.Normal(total / n, n**-0.5)),
        (families.poisson, dist.Gamma(3, 2), likelihoods.Poisson),
        (families.binomial, dist.Beta(2, 5), likelihoods.Binomial),
        (families.gamma, dist.InverseGamma(4, 3), likelihoods.Gamma),
        (families.sample_variance, dist.InverseGamma(4, 3), lambda x, n: likelihoods.Variance(x / n, n)),
        (families.negative_binomial, dist.BetaPrime(3, 5), likelihoods.NegativeBinomial),
    ],
    ids=["normal", "poisson", "binomial", "gamma", "variance", "negative_binomial"],
)
def test_credibility_is_exact_for_each_conjugate_pair(family, prior, data):
    total, n = np.array([1.0, 4.0, 30.0]), np.array([2.0, 4.0, 50.0])
    linear = credibility.ericson(total / n, *credibility.moments(family, prior), n)
    exact = jb.posterior(data(total, n), prior)
    np.testing.assert_allclose(
        [linear.estimate, linear.credibility], [exact.mean, exact.credibility], rtol=1e-12
    )


def test_credibility_is_exact_for_vectors():
    counts, prior = np.array([5.0, 0.0, 2.0]), dist.Dirichlet([1, 2, 4])
    linear = credibility.linear_estimate(
        counts[:2] / 7, *credibility.moments(families.multinomial, prior).drop(), 7
    )
    np.testing.assert_allclose(linear, jb.posterior(likelihoods.Multinomial(counts), prior).mean[:2])
    prior = dist.MultivariateNormal([1, -1], BETWEEN)
    linear = credibility.linear_estimate([3, 4], *credibility.moments(families.multivariate_normal, prior), 7)
    np.testing.assert_allclose(
        linear, jb.posterior(likelihoods.MultivariateNormal([3, 4], np.eye(2) / 7), prior).mean
    )


def test_moments_of_a_pair_that_is_neither_conjugate_nor_quadratic():
    inverse_gaussian = jb.ExponentialFamily(lambda eta: -jnp.sqrt(-2 * eta), domain=(-np.inf, 0))
    got = credibility.moments(inverse_gaussian, dist.Gamma(3, 2))  # the variance is m³
    np.testing.assert_allclose(got, [1.5, stats.gamma(3, scale=0.5).moment(3), 0.75], rtol=1e-9)
    with pytest.raises(ValueError, match="must be scalar and lie in"):
        credibility.moments(families.poisson, dist.Normal())


def test_the_mean_can_be_linear_where_the_between_variance_is_infinite():
    prior = dist.InverseGamma(1.5, 1)
    assert credibility.moments(families.gamma, prior) == (pytest.approx(2), np.inf, np.inf)
    assert jb.posterior(likelihoods.Gamma(5, 2), prior).mean == pytest.approx((1 + 5) / (0.5 + 2))


@pytest.mark.parametrize(
    ("family", "prior", "conditional", "expected"),
    [
        # E[xᵏ | μ] = Σ a(k, j) μʲ: Stirling numbers for a Poisson count, and k! μᵏ for a waiting time.
        (
            families.poisson,
            dist.Gamma(3, 2),
            lambda k, j: special.stirling2(k, j, exact=True),
            lambda k: special.poch(3, k) / 2**k,
        ),
        (
            families.gamma,
            dist.InverseGamma(9, 4),
            lambda k, j: special.factorial(k, exact=True) * (k == j),
            lambda k: 4**k * special.poch(9, -k),
        ),
    ],
    ids=["poisson", "gamma"],
)
def test_a_linear_posterior_mean_determines_the_priors_moments(family, prior, conditional, expected):
    linear = credibility.ericson(0, *credibility.moments(family, prior))
    slope, intercept, found, a = Fraction(linear.credibility), Fraction(linear.estimate), [1], conditional
    for k in range(6):
        known = sum((slope * a(k + 1, j) + intercept * a(k, j)) * found[j] for j in range(k + 1))
        known -= sum(a(k, j) * found[j + 1] for j in range(k))
        found.append(known / (a(k, k) - slope * a(k + 1, k + 1)))
    np.testing.assert_allclose(np.array(found, float), [expected(k) for k in range(7)], rtol=1e-10)


def test_poisson_responses_against_the_closed_form():
    design, counts = np.array([[1, -1], [1, 0.5], [1, 2], [1, 2]]), np.array([0, 3, 9, np.nan])
    mean, covariance = np.array([0.3, 0.2]), np.array([[1, 0.2], [0.2, 2.5]])
    prior = dist.MultivariateNormal(mean, covariance)
    got = credibility.response_estimate(families.poisson, counts, design, prior)
    design, counts = design[:3], counts[:3]
    joint = design @ covariance @ design.T
    rates = np.exp(design @ mean + np.diag(joint) / 2)
    cross = covariance @ design.T * rates
    gain = cross @ np.linalg.inv(np.outer(rates, rates) * np.expm1(joint) + np.diag(rates))
    np.testing.assert_allclose(got.estimate, mean + gain @ (counts - rates), rtol=1e-9)
    np.testing.assert_allclose(got.mse, covariance - gain @ cross.T, rtol=1e-9)
    with pytest.raises(ValueError, match="prior sd of design times β must be at most 4"):
        credibility.response_estimate(families.poisson, [0, 3, 9, 1], 9 * np.ones((4, 2)), prior)
    with pytest.raises(TypeError, match="family must be an ExponentialFamily"):
        credibility.response_estimate("poisson", counts, design, prior)


@pytest.mark.parametrize(
    ("model", "sd", "n", "ratio", "digits"),
    [
        ("binomial", 1, 100, 1.22, 2),
        ("binomial", 2, 10, 1.07, 2),
        ("binomial", 2, 100, 2.76, 2),
        ("poisson", 0.5, 10, 1.13, 2),
        ("poisson", 0.5, 100, 3.43, 2),
    ],
)
def test_the_response_estimate_falls_behind_the_posterior_mean(model, sd, n, ratio, digits):
    beta, totals = np.linspace(-8 * sd, 8 * sd, 1001), np.arange(2000)[:, None]
    chance = (
        stats.binom.pmf(totals, n, special.expit(beta))
        if model == "binomial"
        else stats.poisson.pmf(totals, n * np.exp(beta))
    )
    joint = chance * stats.norm.pdf(beta, 0, sd) * (beta[1] - beta[0])
    best = sd**2 - np.sum((joint @ beta) ** 2 / (joint.sum(axis=1) + 1e-300))
    prior = dist.MultivariateNormal([0], [[sd**2]])
    linear = credibility.response_estimate(getattr(families, model), [1], [[1]], prior, n).mse[0, 0]
    assert round(linear / best, digits) == ratio


# Each test below is a counterexample to a formula as the paper prints it.


def test_f2_4_is_the_within_variance():
    assert credibility.ericson(0, 0, within=4, between=1).credibility == pytest.approx(0.2)


def test_f2_7_estimates_the_mean_and_not_the_natural_parameter():
    linear = credibility.ericson(4, *credibility.moments(families.poisson, dist.Gamma(3, 2))).estimate
    posterior = stats.gamma(3 + 4, scale=1 / 3)
    assert linear == pytest.approx(posterior.mean())
    assert abs(-np.log(linear) - posterior.expect(lambda m: -np.log(m))) > 0.07


def test_f3_1_and_f3_5_apply_the_complement_of_z_once():
    assert credibility.ericson(0, mean=4, within=1, between=1) == (2, 0.5, 0.5)
    fit = jb.fit(likelihoods.Normal([0, 8], 8**0.5), dist.Normal, method="ml")
    np.testing.assert_allclose(
        [fit.prior.mean, fit.posterior().credibility[0], fit.posterior().mean[0]], [4, 0.5, 2]
    )


@pytest.mark.parametrize(("data", "expected"), [([2, 2], 1.257), ([-8, 12], 0.039), (None, 0.835)])
def test_f3_1_needs_a_sufficient_average(data, expected):
    noise = np.array([1.0, 100.0])
    rows = likelihoods.Normal(2, np.sqrt(noise / 2))
    weights = np.exp(jb.log_marginal(rows, dist.Normal()))
    if data is not None:
        weights *= stats.norm.pdf(data[0] - data[1], 0, np.sqrt(2 * noise))
    assert round(np.average(credibility.ericson(2, 0, noise, 1, 2).estimate, weights=weights), 3) == expected


def test_f4_3_and_example_1_have_the_signs_of_f4_1():
    n = 2
    family = jb.ExponentialFamily.from_log_c(lambda theta: theta**2 / (2 * n) + jnp.log(2 * np.pi / n) / 2)
    theta = -n * 1.0
    assert (family.mean(-theta), family.variance(-theta)) == (pytest.approx(1), pytest.approx(1 / n))


@pytest.mark.parametrize(
    ("log_c", "low", "weight", "mean", "expected"),
    [
        (lambda t: -jnp.log(t), 1, 2, lambda t: 1 / t, 0.6),
        (lambda t: -jnp.sqrt(2 * t), 0, 1, lambda t: (2 * t) ** -0.5, 0.777),
    ],
    ids=["exponential", "inverse_gaussian"],
)
def test_f4_5_has_a_boundary_term(log_c, low, weight, mean, expected):
    family = jb.ExponentialFamily.from_log_c(log_c, domain=(low, np.inf))
    got = jb.posterior(family.observe(0.0, 0.0), dist.Conjugate(1.0, 1 / weight)).mean

    def kernel(t):
        return t**2 * np.exp(-2 * t) if low else np.exp(np.sqrt(2 * t) - t)

    integrals = [integrate.quad(f, low, np.inf)[0] for f in (lambda t: mean(t) * kernel(t), kernel)]
    assert got == pytest.approx(integrals[0] / integrals[1], rel=1e-7)
    assert round(got, 3) == expected


def test_f4_7_and_f4_8_mix_by_the_matrix_itself():
    prior = dist.Enriched.from_totals([[1, 1], [0, 1]], total=[5, 3], weight=[1, 3])
    mean, within, between = credibility.moments(families.normal, prior)
    np.testing.assert_allclose(mean, [3, 1])
    np.testing.assert_allclose(
        [prior.time_constant, credibility.time_constant(within, between)], [[[1, 2], [0, 3]]] * 2, atol=1e-14
    )


def test_a_mixture_of_conjugate_priors_is_only_quasi_linear():
    x = np.linspace(-3, 3, 7)
    parts = jb.posterior(likelihoods.Normal(x[:, None], 1), dist.Normal([-2, 2], 1))
    mean = np.sum(special.softmax(parts.log_marginal, axis=1) * parts.mean, axis=1)
    np.testing.assert_allclose(mean, x / 2 + np.tanh(x), atol=1e-14)
    assert np.abs(mean - credibility.ericson(x, 0, 1, 5).estimate).max() > 0.4
