"""The score representations, against the direct integral."""

import jax
import numpy as np
import pytest
from location_reference import log_density, solve
from reference import central_difference
from scipy import optimize, special, stats
from test_quadrature import Y, build, on_a_grid, problem

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods
from jaxbayes.core.layout import flatten
from jaxbayes.core.precision import compiled
from jaxbayes.inference.representations import polson, scores


@pytest.fixture
def by_score(monkeypatch):
    """Where a score fails, the plain posterior answers in its place. Here that is an error."""

    def refuse(*_):
        raise AssertionError("the score was not used")

    monkeypatch.setattr(scores, "posterior", refuse)


def reference_score(case):
    return central_difference(lambda t: solve(case | {"y": np.add(case["y"], t)}).log_marginal, 0.0, 1e-3)


@pytest.mark.parametrize("noise", ["normal", "student_t", "laplace"])
def test_masreliez(noise, by_score):
    case = problem(noise, "normal")
    np.testing.assert_allclose(jb.masreliez(*build(case)), solve(case)[:2], rtol=1e-8)


def test_masreliez_through_the_fast_rule(by_score):
    case = problem("logistic", "normal")
    np.testing.assert_allclose(
        np.transpose(jb.masreliez(*build(case, 257))), [solve(case)[:2]] * 257, rtol=1e-8
    )


def test_masreliez_keeps_its_digits_under_a_flat_prior():
    case = problem("student_t", "normal")
    case["prior"]["scale"] = 1e9
    np.testing.assert_allclose(jb.masreliez(*build(case)), solve(case)[:2], rtol=1e-8)


def test_masreliez_for_a_vector(by_score):
    loc, covariance, design = np.array([1.0, -1]), np.array([[2.0, 1], [1, 1]]), np.array([1.0, 0.5])
    prior, variance = dist.MultivariateNormal(loc, covariance), design @ covariance @ design
    case = problem("laplace", "normal") | {
        "prior": {"family": "normal", "loc": design @ loc, "scale": variance**0.5}
    }
    gain, answer = covariance @ design / variance, solve(case)
    mean, spread = jb.masreliez(build(case)[0], prior, design)
    np.testing.assert_allclose(mean, loc + gain * (answer.mean - design @ loc), rtol=1e-8)
    np.testing.assert_allclose(
        spread, covariance + np.outer(gain, gain) * (answer.variance - variance), rtol=1e-8
    )

    mean, spread = jb.masreliez(likelihoods.MultivariateNormal([4.0, 2.0], np.diag([1.0, 2])), prior)
    credibility = np.array([[5, 1], [2, 2]]) / 8
    np.testing.assert_allclose(mean, loc + credibility @ [3, 3], rtol=1e-12)
    np.testing.assert_allclose(spread, covariance - credibility @ covariance, rtol=1e-12)


@pytest.mark.parametrize(
    ("noise", "prior"),
    [("student_t", "student_t"), ("laplace", "horseshoe")],
)
def test_polson(noise, prior):
    case = problem(noise, prior)
    terms, mean = jb.polson(*build(case)), solve(case).mean
    found, sound, _ = compiled(polson._by_score)(*flatten((terms.data, terms.prior), ()))
    assert sound.all()
    np.testing.assert_allclose([terms.mean, *found], mean, rtol=0, atol=1e-7)
    if noise == "student_t":
        assert terms.score == pytest.approx(reference_score(case), rel=1e-8)
        assert terms.d == pytest.approx((0.5 - mean) / reference_score(case), rel=1e-7)
        case["prior"]["scale"] = 1e9
        assert jb.polson(*build(case)).mean == pytest.approx(solve(case).mean, abs=1e-7)


def test_polson_needs_a_scale_mixture():
    with pytest.raises(ValueError, match="power must be at most 2"):
        jb.polson(likelihoods.Normal(1, 1), dist.ExponentialPower(4))


def test_the_mle_the_ancillary_and_their_conditional_density():
    y = np.array([-8.0, -7.5, 0.0, 6.0, 6.1, 6.3])
    terms = jb.polson(likelihoods.Location(y, dist.Cauchy()), dist.Normal())
    mle = optimize.brentq(lambda t: np.sum((y - t) / (1 + (y - t) ** 2)), 5.5, 6.5, xtol=1e-14)
    np.testing.assert_allclose(terms.ancillary, y - mle, rtol=1e-11)

    def log_likelihood(theta):
        return stats.cauchy.logpdf(y[:, None] - theta).sum(axis=0)

    total = on_a_grid(log_likelihood, lambda t: t, -200, 200)[2]
    assert terms.log_conditional(2.0, theta=1.5) == pytest.approx(
        log_likelihood(mle - 0.5)[0] - total, rel=1e-9
    )
    assert jb.polson(likelihoods.Location([1, 2, 5, 9], dist.Laplace()), dist.Normal()).mle == 3.5


@pytest.mark.end_to_end
def test_the_laplace_approximation_is_good_for_one_mode_and_bad_for_two():
    y = np.full((2, 200), np.nan)
    y[0, :2], y[1] = (-5, 5), 2 + np.random.default_rng(0).standard_t(7, 200)
    two = likelihoods.Location(y, dist.StudentT([[1.0], [7.0]]))
    found = np.array(jb.laplace_approximation(two, dist.Normal(0.1, 10)))
    assert found[0, 0] == pytest.approx(4.67, abs=5e-3)  # the true mean is 0.022
    noise, prior = {"family": "student_t", "scale": 1, "df": 7}, {"family": "normal", "loc": 0.1, "scale": 10}
    np.testing.assert_allclose(
        found[:3, 1], solve({"y": y[1], "noise": noise, "prior": prior})[:3], rtol=1e-4
    )
    with pytest.raises(ValueError, match="smooth"):
        jb.laplace_approximation(two, dist.Laplace())


@pytest.mark.parametrize("noise", ["student_t", "laplace"])
def test_influence(noise):
    case = problem(noise, "laplace", [*Y, np.nan])
    exact = [
        central_difference(lambda t, k=k: solve(case | {"y": Y + t * np.eye(5)[k]}).mean, 0.0, 1e-5)
        for k in range(5)
    ]
    np.testing.assert_allclose(jb.influence(*build(case)), [*exact, 0], atol=2e-6)


@pytest.mark.usefixtures("x64")
def test_tweedie():
    """With normal noise of variance v and any prior, the mean is y + v h′ and the variance v + v² h″."""
    case = problem("normal", "laplace", [3.0])
    slope, bend = jax.jit(
        jax.value_and_grad(lambda y: jb.score(likelihoods.Normal(y, 1.3), dist.Laplace(0.5, 2.0)))
    )(3.0)
    np.testing.assert_allclose([3 + 1.3**2 * slope, 1.3**2 + 1.3**4 * bend], solve(case)[:2], rtol=1e-9)


def test_a_scale_parameter(by_score):
    """With a normal prior on the log of the scale, Masreliez's formulas hold for that log."""
    found = jb.masreliez(likelihoods.Variance(2.5, 4), dist.Transformed(dist.Normal(0.0, 0.8), "log"))
    exact = on_a_grid(
        lambda u: stats.chi2.logpdf(2.5, 4, scale=np.exp(u) / 4) + stats.norm.logpdf(u, 0, 0.8),
        lambda u: u,
        -9,
        9,
    )
    np.testing.assert_allclose(found, exact[:2], rtol=1e-8)


def test_a_location_mixture():
    """If θ given μ is N(μ, τ²), the mean is E[μ | y] - τ² h′."""
    centres, shares, data = (
        np.array([-2.0, 3.0]),
        np.array([0.3, 0.7]),
        likelihoods.Location(Y, dist.Laplace()),
    )
    components = dist.Normal(centres, 1.5)
    given_y = special.softmax(np.log(shares) + jb.log_marginal(data, components))
    slope = given_y @ jb.score(data, components)

    def log_joint(theta):
        prior = shares @ stats.norm.pdf(theta, centres[:, None], 1.5)
        return np.log(prior) + log_density(theta[:, None] - Y, "laplace", 1.0).sum(axis=1)

    assert given_y @ centres - 1.5**2 * slope == pytest.approx(
        on_a_grid(log_joint, lambda t: t, -10, 10)[0], rel=1e-7
    )
