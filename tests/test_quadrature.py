"""The quadrature engine: other likelihoods, users' densities, tails, rules and derivatives."""

import copy

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from location_reference import FAMILIES, as_batch, log_density, solve
from reference import central_difference
from scipy import special, stats

import jaxbayes as jb
from jaxbayes import Status, likelihoods
from jaxbayes import distributions as dist
from jaxbayes.numerics.roots import with_slope

Y = [0.3, -1.1, 2.4, 2.4, 9.0]


def problem(noise, prior, y=Y):
    shapes = {"student_t": {"df": 3.0}, "exponential_power": {"power": 0.8}}
    return {
        "y": y,
        "noise": {"family": noise, "scale": 1.3, **shapes.get(noise, {})},
        "prior": {"family": prior, "loc": 0.5, "scale": 2.0, **shapes.get(prior, {})},
    }


def build(problem, rows=None):
    """With more than 256 rows, a fast rule goes before the sweep."""
    noise, prior = (
        FAMILIES[p["family"]](**{k: v for k, v in p.items() if k != "family"})
        for p in (problem["noise"], problem["prior"])
    )
    return likelihoods.Location([problem["y"]] * rows if rows else problem["y"], noise), prior


def summary(posterior):
    return posterior.mean, posterior.variance, posterior.log_marginal


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (dist.StudentT(3.5, 1, 2), stats.t(3.5, 1, 2)),
        (dist.Laplace(1, 2), stats.laplace(1, 2)),
        (dist.Logistic(1, 2), stats.logistic(1, 2)),
        (dist.ExponentialPower(0.7, 1, 2), stats.gennorm(0.7, 1, 2)),
        (dist.Transformed(dist.Normal(1, 2), "log"), stats.lognorm(2, scale=np.e)),
    ],
    ids=lambda d: type(d).__name__,
)
def test_distributions_match_scipy(ours, theirs):
    probabilities = np.array([1e-12, 0.03, 0.6, 0.99])
    points = theirs.ppf(probabilities)
    np.testing.assert_allclose(ours.log_prob(points), theirs.logpdf(points), rtol=1e-13)
    np.testing.assert_allclose(ours.quantile(probabilities), points, rtol=1e-9)
    np.testing.assert_allclose([ours.mean, ours.variance], theirs.stats(), rtol=1e-9)
    assert stats.kstest(ours.sample(jax.random.key(0), 5000), theirs.cdf).pvalue > 0.01


def test_a_quantile_out_of_reach_is_nan_and_leaves_the_others():
    probabilities = np.array([1e-300, 1e-30, 0.6, 0.99])
    exact = [np.nan, *stats.cauchy.ppf(probabilities[1:])]
    np.testing.assert_allclose(dist.StudentT(1.0).quantile(probabilities), exact, rtol=1e-9)


def test_the_horseshoe_density():
    z = np.concatenate([10.0 ** np.arange(-12, 9), np.linspace(2, 4, 21)])
    np.testing.assert_allclose(dist.Horseshoe().log_prob(z), log_density(z, "horseshoe", 1.0), rtol=1e-12)


def test_cdf_and_quantile():
    case = problem("laplace", "horseshoe", [-6.0, 7.0])
    posterior = jb.posterior(*build(case))
    points = np.array([-9, 0.5, 0.6, 7])
    exact = np.array([solve(case, point).cdf for point in points])
    np.testing.assert_allclose(posterior.cdf(points), exact, rtol=1e-9)
    np.testing.assert_allclose(posterior.quantile(exact), points, rtol=1e-7)


def on_a_grid(log_joint, to_parameter, low, high):
    line = np.linspace(low, high, 200_001)
    logs, parameter = log_joint(line), to_parameter(line)
    mass = special.softmax(logs)
    mean = mass @ parameter
    return mean, mass @ (parameter - mean) ** 2, special.logsumexp(logs) + np.log(line[1] - line[0])


def test_poisson_with_a_log_normal_prior():
    counts, exposures = [0, 3, 4000], [2.0, 0.1, 7.0]
    posterior = jb.posterior(
        likelihoods.Poisson(counts, exposures), dist.Transformed(dist.Normal(0.5, 2.0), "log")
    )
    exact = [
        on_a_grid(
            lambda u, y=y, e=e: stats.poisson.logpmf(y, e * np.exp(u)) + stats.norm.logpdf(u, 0.5, 2),
            np.exp,
            -30,
            10,
        )
        for y, e in zip(counts, exposures, strict=True)
    ]
    np.testing.assert_allclose(summary(posterior), np.transpose(exact), rtol=1e-9)


@pytest.mark.end_to_end
def test_binomial_with_a_logit_normal_prior():
    successes, trials = [0, 12, 700], [5, 12, 2000]
    posterior = jb.posterior(
        likelihoods.Binomial(successes, trials), dist.Transformed(dist.Normal(-1.0, 1.5), "logit")
    )
    exact = [
        on_a_grid(
            lambda u, s=s, n=n: stats.binom.logpmf(s, n, special.expit(u)) + stats.norm.logpdf(u, -1, 1.5),
            special.expit,
            -20,
            20,
        )
        for s, n in zip(successes, trials, strict=True)
    ]
    np.testing.assert_allclose(summary(posterior), np.transpose(exact), rtol=1e-9)
    line = np.linspace(-12, 6, 4001)
    mass = special.softmax(stats.binom.logpmf(0, 5, special.expit(line)) + stats.norm.logpdf(line, -1, 1.5))
    draws = special.logit(posterior.sample(jax.random.key(0), 300)[:, 0])
    assert stats.kstest(draws, lambda u: np.interp(u, line, mass.cumsum())).pvalue > 0.01


def test_normal_data_with_a_positive_prior():
    posterior = jb.posterior(likelihoods.Normal([-2.0, 30.0], 0.5), dist.Gamma(0.7, 0.4))
    exact = [
        on_a_grid(
            lambda u, y=y: (
                stats.norm.logpdf(y, np.exp(u), 0.5) + stats.gamma.logpdf(np.exp(u), 0.7, scale=2.5) + u
            ),
            np.exp,
            -60,
            5,
        )
        for y in (-2, 30)
    ]
    np.testing.assert_allclose(summary(posterior), np.transpose(exact), rtol=1e-9)


def two_peaks(z):
    return jnp.logaddexp(jax.scipy.stats.norm.logpdf(z, -40), jax.scipy.stats.norm.logpdf(z, 40)) - jnp.log(2)


def test_a_users_prior_with_declared_modes():
    y = np.array([0.0, 3.0])
    posterior = jb.posterior(likelihoods.Normal(y, 20.0), dist.Custom(two_peaks, modes=(-40, 40)))
    np.testing.assert_allclose(posterior.mean, y / 401 + 400 / 401 * 40 * np.tanh(40 * y / 401), atol=1e-8)


@pytest.mark.end_to_end
def test_a_users_noise_with_declared_kinks():
    """Uniform noise under a normal prior leaves a truncated normal."""
    uniform = dist.Custom(lambda z: jnp.where(abs(z) <= 1, -jnp.log(2), -jnp.inf), kinks=(-1, 1))
    posterior = jb.posterior(likelihoods.Location([2.0, 2.9, 3.5], uniform), dist.Normal())
    np.testing.assert_allclose(
        [posterior.mean, posterior.variance], stats.truncnorm(2.5, 3).stats(), rtol=1e-9
    )
    slope = jax.jit(jax.grad(lambda y: jb.log_marginal(likelihoods.Location(y, uniform), dist.Normal())))
    assert np.isnan(slope(jnp.array([2.0, 3.5]))).all()  # refused: fixed nodes cannot see a jump move


def test_a_users_asymmetric_noise_has_the_right_sign():
    gumbel = dist.Custom(lambda z: -z - jnp.exp(-z))
    exact = on_a_grid(
        lambda t: stats.gumbel_r.logpdf(1.5 - t) + stats.norm.logpdf(t, 0, 2), lambda t: t, -20, 8
    )
    np.testing.assert_allclose(
        summary(jb.posterior(likelihoods.Location([1.5], gumbel), dist.Normal(0, 2))), exact, rtol=1e-9
    )


def test_a_prior_from_its_mixing_density():
    """Rayleigh mixing gives the Laplace distribution."""
    case = problem("student_t", "laplace")
    mixture = dist.ScaleMixture(lambda tau: jnp.log(tau) - tau**2 / 2, 0.5, 2.0)
    np.testing.assert_allclose(summary(jb.posterior(build(case)[0], mixture)), solve(case)[:3], rtol=1e-8)


def test_noise_parameters_by_row_and_by_observation():
    y = np.array([Y, Y[::-1]])
    by_observation = dist.StudentT([1.0, 2, 3, 4, 5], scale=[[0.5], [2]])
    posterior = jb.posterior(likelihoods.Location(y, by_observation), dist.Normal(0.5, 2.0))
    for row, scale in enumerate([0.5, 2]):
        case = problem("student_t", "normal", y[row]) | {
            "noise": {"family": "student_t", "scale": scale, "df": np.arange(1.0, 6)}
        }
        np.testing.assert_allclose(np.array(summary(posterior))[:, row], solve(case)[:3], rtol=1e-9)
    ragged = likelihoods.Location(
        [[1, np.nan, 3], [4, 5, 6]], dist.Cauchy(), scale=[[2, 0, 3], [np.nan, 1, 2]]
    )
    np.testing.assert_allclose(
        ragged.log_prob(0.0), stats.cauchy.logpdf([[1, 3], [5, 6]], 0, [[2, 3], [1, 2]]).sum(axis=1)
    )
    by_row = likelihoods.Location(y, dist.Cauchy(scale=[0.5, 2]))
    np.testing.assert_allclose(by_row.log_prob(0.0), stats.cauchy.logpdf(y.T, scale=[0.5, 2]).sum(axis=0))
    with pytest.raises(ValueError, match="per row or per observation"):
        likelihoods.Location(np.ones((2, 2)), dist.Cauchy(scale=[1, 2]))


def test_updating_twice_and_prediction():
    whole, first = problem("student_t", "normal"), problem("student_t", "normal", Y[:2])
    data, prior = build(first)
    earlier, later = jb.posterior(data, prior), likelihoods.Location(Y[2:], data.noise)
    chain = solve(whole).log_marginal - solve(first).log_marginal
    np.testing.assert_allclose(summary(jb.posterior(later, earlier)), (*solve(whole)[:2], chain), rtol=1e-9)
    assert earlier.log_predictive(later) == pytest.approx(chain, rel=1e-9)
    assert earlier.predictive_moments(data.noise) == pytest.approx(
        (solve(first).mean, solve(first).variance + 3 * 1.3**2)
    )


@pytest.mark.usefixtures("x64")
def test_the_rules_for_special_rows():
    estimate = jnp.array([1.0, np.nan, 3.0, 4.0, 2.0, 0.0])
    se, scale = jnp.array([1.0, 1, 0, -1, 1, 1]), jnp.array([1.0, 1, 1, 1, 0, 1])

    def total(estimate, loc):
        posterior = jb.posterior(likelihoods.Normal(estimate, se + 0 * loc), dist.Horseshoe(loc, scale))
        values = jnp.array(summary(posterior))
        return values[:, [0, 2, 4, 5]].sum(), (values, posterior.status)

    gradients, (values, status) = jax.jit(jax.grad(total, (0, 1), has_aux=True))(estimate, 0.0)
    chex.assert_tree_all_finite(gradients)
    assert status.tolist() == [
        0,
        Status.NO_DATA | Status.NO_MOMENT,
        Status.EXACT,
        Status.INVALID,
        Status.BOUNDARY,
        0,
    ]
    expected = [
        [np.nan, np.nan, 0],
        [3, 0, log_density(3.0, "horseshoe", 1)],
        [np.nan] * 3,
        [0, 0, stats.norm.logpdf(2)],
    ]
    np.testing.assert_allclose(values.T[1:5], expected, rtol=1e-12)


def test_no_rows():
    data = likelihoods.Location(np.ones((0, 3)), dist.Cauchy())
    assert jb.posterior(data, dist.Normal()).mean.shape == jb.log_marginal(data, dist.Normal()).shape == (0,)


def test_an_infinite_variance_is_no_artefact():
    posterior = jb.posterior(likelihoods.Location([3.0], dist.StudentT(0.5)), dist.StudentT(0.5))
    assert posterior.mean == pytest.approx(1.5)
    assert (posterior.variance, posterior.status) == (np.inf, Status.NO_MOMENT)


def test_a_missed_tolerance_is_flagged_and_warned_about():
    """The variance is finite, but much of it lies beyond the range of float64."""
    with pytest.warns(jb.NumericalWarning, match="inaccurate"):
        posterior = jb.posterior(likelihoods.Location([3.0], dist.StudentT(0.501)), dist.StudentT(0.5))
    assert posterior.status & Status.INACCURATE
    assert np.isnan(posterior.variance)


@pytest.mark.parametrize(("noise", "prior"), [("student_t", "normal"), ("laplace", "horseshoe")])
def test_float32_and_an_outer_vmap(noise, prior):
    cases = [problem(noise, prior, (unit * np.array(Y)).tolist()) for unit in (1, -1, 30)]
    data, priors = jax.tree.map(lambda x: jnp.asarray(x if np.ndim(x) else [[x]] * 3), as_batch(cases))
    posterior = jax.jit(jax.vmap(jb.posterior))(data, priors)
    chex.assert_type(list(summary(posterior)), jnp.float32)
    np.testing.assert_allclose(
        summary(posterior), np.transpose([solve(case)[:3] for case in cases]), rtol=3e-5
    )
    assert not posterior.status.any()


def moved(case, t):
    """The problem with every number shifted by a different multiple of t."""
    case = copy.deepcopy(case)
    case["y"] = [y + t * k for y, k in zip(case["y"], [1, -2, 0.5, 1.5, 3], strict=True)]
    for rate, (part, name) in enumerate((p, n) for p in ("noise", "prior") for n in case[p] if n != "family"):
        case[part][name] += t * 0.1 * (rate + 1)
    return case


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("noise", "prior", "rows"),
    [("student_t", "student_t", 257), ("laplace", "exponential_power", 1), ("normal", "horseshoe", 257)],
)
@pytest.mark.end_to_end
def test_gradients_match_the_reference(noise, prior, rows):
    case = moved(problem(noise, prior), 0.1)
    ours = jax.jit(
        jax.jacrev(lambda t: jnp.array(summary(jb.posterior(*build(moved(case, t), rows))))[:, 0])
    )(0.0)
    np.testing.assert_allclose(
        ours, central_difference(lambda t: np.array(solve(moved(case, t))[:3]), 0.0, 1e-3), rtol=1e-7
    )


@pytest.mark.usefixtures("x64")
@pytest.mark.end_to_end
def test_a_second_derivative_through_kinks_is_right_and_a_third_is_refused():
    case = moved(problem("laplace", "laplace"), 0.1)

    def mean(t):
        """In a scan, which strips a custom derivative from the function that it differentiates."""
        return jax.lax.map(lambda s: jb.posterior(*build(moved(case, s))).mean, jnp.array([t]))[0]

    def slope(t):
        return central_difference(lambda s: solve(moved(case, s)).mean, t, 1e-3)

    assert jax.jit(jax.hessian(mean))(0.0) == pytest.approx(central_difference(slope, 0.0, 1e-3), rel=1e-6)
    with pytest.raises(NotImplementedError, match="third derivative"):
        jax.eval_shape(jax.grad(jax.hessian(mean)), 0.0)


@pytest.mark.usefixtures("x64")
def test_the_gradient_of_the_cdf():
    case = problem("student_t", "laplace")
    ours = jax.jit(jax.grad(lambda t: jb.posterior(*build(moved(case, t))).cdf(1.0 + t)))(0.0)
    assert ours == pytest.approx(
        central_difference(lambda t: solve(moved(case, t), 1.0 + t).cdf, 0.0, 1e-3), rel=1e-7
    )


@pytest.mark.usefixtures("x64")
@pytest.mark.end_to_end
def test_the_gradient_of_quantiles():
    """Along with a quantile, the reference's cdf must stay at the probability."""
    case, probabilities = problem("student_t", "laplace"), np.array([0.025, 0.9])
    points, slopes = jax.jit(
        with_slope(lambda t: jb.posterior(*build(moved(case, t))).quantile(probabilities))
    )(0.0)
    for point, slope, probability in zip(points.tolist(), slopes.tolist(), probabilities, strict=True):
        path = [solve(moved(case, t), point + slope * t).cdf for t in (-1e-5, 0, 1e-5)]
        assert path[1] == pytest.approx(probability, rel=1e-10)
        assert (path[2] - path[0]) / 2e-5 == pytest.approx(0, abs=1e-7)
