"""Fits on data that break simpler optimisers."""

import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pairs import PAIRS
from scipy import optimize, special, stats

import jaxbayes as jb
from jaxbayes import Status, likelihoods
from jaxbayes import distributions as dist

NO_SPREAD = Status.BOUNDARY | Status.UNIDENTIFIED
seeds = st.integers(0, 2**32 - 1)


def fit_ml(data, prior, **options):
    return jb.fit(data, prior, method="ml", **options)


def normal_profile(estimate, se, between, restricted=False):
    """The log likelihood at each between-group variance, with the mean at its best."""
    weight = 1 / (se**2 + between[:, None])
    mean = (weight @ estimate / weight.sum(axis=1))[:, None]
    value = stats.norm.logpdf(estimate, mean, weight**-0.5).sum(axis=1)
    return value + restricted * np.log(2 * np.pi / weight.sum(axis=1)) / 2


@pytest.mark.parametrize("method", ["ml", "reml"])
@pytest.mark.end_to_end
def test_the_normal_maximum_is_global(method):
    rng, grid, several = np.random.default_rng(0), np.append(0, np.logspace(-7, 7, 1500)), 0
    for _ in range(300):
        se = 10 ** rng.uniform(-2, 2, rng.integers(2, 12))
        estimate = se * rng.standard_t(2, len(se))
        profile = normal_profile(estimate, se, grid, method == "reml")
        several += (np.diff(np.sign(np.diff(profile))) > 0).any()
        fit = jb.fit(likelihoods.Normal(estimate, se), dist.Normal, method=method)
        found = normal_profile(estimate, se, np.array([fit.prior.scale**2]), method == "reml")[0]
        assert found >= profile.max() - 1e-10
    assert several > 20


def best_on_grid(log_probability, centres, dispersions):
    return max(log_probability(centres[:, None], dispersion).sum(axis=1).max() for dispersion in dispersions)


@given(seeds)
@pytest.mark.end_to_end
def test_the_count_maxima_are_global(seed):
    rng = np.random.default_rng(seed)
    trials = np.ceil(10 ** rng.uniform(0.2, 4, 6))
    counts = rng.binomial(trials.astype(int), np.where(trials > 100, 0.3, rng.beta(0.5, 0.5, 6)))
    centres, dispersions = np.linspace(0.002, 0.998, 300), np.logspace(-6, 2, 60)
    binomial = fit_ml(likelihoods.Binomial(counts, trials), dist.Beta)
    best = best_on_grid(
        lambda m, d: stats.betabinom.logpmf(counts, trials, m / d, (1 - m) / d), centres, dispersions
    )
    assert binomial.log_likelihood >= best - 1e-7
    poisson = fit_ml(likelihoods.Poisson(counts, trials), dist.Gamma)
    best = best_on_grid(
        lambda m, d: stats.nbinom.logpmf(counts, m / d, 1 / (1 + d * trials)), centres, dispersions
    )
    assert poisson.log_likelihood >= best - 1e-7


def test_many_distinct_exposures_have_the_negative_binomials_maximum():
    rng = np.random.default_rng(0)
    exposure = 10 ** rng.uniform(-3, 4, 3000)
    count = rng.poisson(exposure * rng.gamma(3, 0.1, 3000))

    def loss(logs):
        shape, rate = np.exp(logs)
        return -stats.nbinom.logpmf(count, shape, rate / (rate + exposure)).sum()

    best = optimize.minimize(loss, [1, 2], method="Nelder-Mead", options={"xatol": 1e-9})
    fit = fit_ml(likelihoods.Poisson(count, exposure), dist.Gamma)
    np.testing.assert_allclose([fit.prior.shape, fit.prior.rate], np.exp(best.x), rtol=1e-5)
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-6)


@pytest.mark.parametrize("spread", [1e-4, 2e-3])
def test_large_counts_on_skewed_exposures_keep_their_digits(spread):
    rng = np.random.default_rng(1)
    exposure = rng.lognormal(0, 2.5, 1000)
    exposure *= 5e4 / exposure.mean()
    count = rng.poisson(exposure * rng.gamma(spread**-2, spread**2, 1000))

    def slope(log_shape):
        """Of the negative binomial's log likelihood, at the fitted mean."""
        a, pairs = mp.exp(log_shape), zip(count.tolist(), exposure * fit.prior.mean, strict=True)
        return a * sum(
            mp.psi(0, a + k) - mp.psi(0, a) - mp.log1p(m / a) + (m - k) / (a + m) for k, m in pairs
        )

    fit = fit_ml(likelihoods.Poisson(count, exposure), dist.Gamma)
    assert fit.status == Status.OK
    with mp.workdps(30):
        assert slope(np.log(fit.prior.shape) - 1e-4) > 0 > slope(np.log(fit.prior.shape) + 1e-4)


def test_counts_of_1e9_with_an_optimum_near_1e7():
    rng = np.random.default_rng(1)
    trials = rng.integers(10**8, 10**9, 25)
    successes = rng.binomial(trials, rng.beta(3e6, 7e6, 25))
    fit = fit_ml(likelihoods.Binomial(successes, trials), dist.Beta)
    rows = list(zip(successes.tolist(), trials.tolist(), strict=True))

    def score(a, b):
        common = sum(mp.digamma(a + b) - mp.digamma(a + b + n) for _, n in rows)
        in_a = sum(mp.digamma(a + s) - mp.digamma(a) for s, _ in rows)
        return in_a + common, sum(mp.digamma(b + n - s) - mp.digamma(b) for s, n in rows) + common

    with mp.workdps(50):
        a, b = mp.findroot(score, (3e6, 7e6))
        value = sum(mp.log(mp.binomial(n, s) * mp.beta(a + s, b + n - s) / mp.beta(a, b)) for s, n in rows)
    assert fit.status == Status.OK
    np.testing.assert_allclose([fit.prior.alpha, fit.prior.beta], [float(a), float(b)], rtol=1e-9)
    assert fit.log_likelihood == pytest.approx(float(value), abs=1e-9)


@pytest.mark.parametrize(
    ("data", "prior", "mean", "status"),
    [
        (likelihoods.Binomial([5, 5, 6, 4], 20), dist.Beta, 0.25, Status.BOUNDARY),
        (likelihoods.Poisson([10, 20, 31], [1, 2, 3]), dist.Gamma, 61 / 6, Status.BOUNDARY),
        (likelihoods.Variance([1.0, 1.1, 0.9], 4), dist.InverseGamma, 1, Status.BOUNDARY),
        (likelihoods.Normal([2, 2, 2], 1), dist.Normal, 2, Status.BOUNDARY),
        (likelihoods.Binomial([0, 0, 0], [5, 9, 2]), dist.Beta, 0, NO_SPREAD),
        (likelihoods.Binomial([5, 9, 2], [5, 9, 2]), dist.Beta, 1, NO_SPREAD),
        (likelihoods.Binomial([1, 0, 0, 0], 1), dist.Beta, 0.25, NO_SPREAD),
        (likelihoods.Poisson([0, 0, 0], [5, 9, 2]), dist.Gamma, 0, NO_SPREAD),
        (likelihoods.Binomial([3], [10]), dist.Beta, 0.3, NO_SPREAD),
        (likelihoods.Poisson(3, 10), dist.Gamma, 0.3, NO_SPREAD),
        (likelihoods.Normal([7, np.nan], 2), dist.Normal, 7, NO_SPREAD),
    ],
)
def test_no_heterogeneity_is_an_ordinary_result(data, prior, mean, status):
    fit = fit_ml(data, prior)
    assert fit.status == status
    assert np.isfinite(fit.log_likelihood)
    np.testing.assert_allclose(fit.posterior().mean, mean, rtol=1e-14)
    assert not np.any(fit.posterior().sd)


def test_all_or_nothing_groups_keep_their_own_rates():
    fit = fit_ml(likelihoods.Binomial([0, 9, 0, 4], [5, 9, 7, 4]), dist.Beta)
    assert fit.status == Status.UNIDENTIFIED
    np.testing.assert_allclose(fit.posterior().mean, [0, 1, 0, 1], atol=1e-6)


def test_an_unseen_category_gets_no_mass():
    counts = np.array([[10.0, 2, 8], [1, 14, 5], [7, 7, 6], [3, 1, 16]])
    fit = fit_ml(likelihoods.Multinomial(np.insert(counts, 1, 0, axis=1)), dist.Dirichlet)
    best = optimize.minimize(
        lambda logs: -stats.dirichlet_multinomial.logpmf(counts, np.exp(logs), 20).sum(),
        np.zeros(3),
        tol=1e-9,
        jac="3-point",
    )
    assert fit.status == Status.OK
    np.testing.assert_allclose(fit.prior.alpha, np.insert(np.exp(best.x), 1, 0), rtol=1e-6)


def test_one_table_with_a_fixed_mean():
    counts, mean = np.array([30.0, 2, 11, 7]), np.array([0.25, 0.25, 0.3, 0.2])
    fit = fit_ml(likelihoods.Multinomial(counts), dist.Dirichlet(mean), fixed=("mean",))
    weight = optimize.brentq(
        lambda k: (
            mean @ (special.digamma(k * mean + counts) - special.digamma(k * mean))
            + special.digamma(k)
            - special.digamma(k + 50)
        ),
        0.1,
        100,
    )
    assert fit.status == Status.OK
    np.testing.assert_allclose(fit.posterior().mean, (counts + weight * mean) / (50 + weight), rtol=1e-10)


@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: pair.name)
def test_weights_are_frequencies_and_missing_rows_add_nothing(pair):
    weights = np.array([2, 1, 0, 3, 1, 1])
    repeated = (np.append(np.repeat(x, weights), np.nan) for x in (pair.first, pair.second))
    weighted = fit_ml(pair.data, pair.kind, weights=weights)
    plain = fit_ml(pair.likelihood(*repeated), pair.kind, weights=1.0)
    assert weighted.status == Status.OK
    np.testing.assert_allclose(weighted.prior.hyper, plain.prior.hyper, rtol=1e-8)


def test_a_zero_variance_is_moderated_and_left_out():
    variances = np.array([0.1, 3, 0.5, 9, 0.02, 0])
    fit = fit_ml(likelihoods.Variance(variances, 6), dist.InverseGamma)
    np.testing.assert_allclose(
        fit.prior.hyper, fit_ml(likelihoods.Variance(variances[:5], 6), dist.InverseGamma).prior.hyper
    )
    assert fit.posterior().status[5] == Status.LEFT_OUT
    assert fit.posterior().mean[5] > 0


def test_log_moments_floor_a_zero_at_the_median():
    variances = np.array([0.1, 3, 0.5, 9, 0.02, 0])
    fit = jb.fit(likelihoods.Variance(variances, 6), dist.InverseGamma, method="moments")
    excess = np.log(np.maximum(variances, 1e-5 * np.median(variances))).var(ddof=1) - special.polygamma(1, 3)
    assert special.polygamma(1, fit.prior.shape) == pytest.approx(excess, rel=1e-12)


@pytest.mark.parametrize(("scale", "shift"), [(1e8, 0), (1e-8, 0), (1, 1e9)])
def test_other_units_give_the_same_answer(scale, shift):
    values, sizes = np.array([0.5, 3, 19, 7, 1, 12]), np.array([4.0, 25, 21, 30, 9, 12])
    for build, prior in [
        (lambda s, t: likelihoods.Normal(values * s + t, sizes / 8 * s), dist.Normal),
        (lambda s, _: likelihoods.Poisson(values, sizes / s), dist.Gamma),
        (lambda s, _: likelihoods.Variance(values * s, sizes), dist.InverseGamma),
    ][: 1 if shift else 3]:
        plain, moved = (fit_ml(build(*units), prior).posterior() for units in [(1, 0), (scale, shift)])
        np.testing.assert_allclose(moved.mean, plain.mean * scale + shift, rtol=3e-16 if shift else 1e-11)
        np.testing.assert_allclose(moved.sd, plain.sd * scale, rtol=1e-11)


def score_is_zero(fit, log_probability):
    """Whether a Newton step in each log parameter, by SciPy's density, is negligible."""
    point = np.log(list(fit.prior.parameters().values()))
    for step in 1e-4 * np.eye(2):
        low, middle, high = (log_probability(*np.exp(point + k * step)).mean() for k in (-1, 0, 1))
        if abs(1e-4 * (high - low) / (high - 2 * middle + low)) > 1e-6:
            return False
    return fit.status == Status.OK


@pytest.mark.end_to_end
def test_shortcuts_for_many_rows_find_the_same_maximum():
    rng, rows = np.random.default_rng(2), 70_001
    size = rng.integers(1, 300, rows)
    count = rng.binomial(size, rng.beta(2, 9, rows))
    fit = fit_ml(likelihoods.Binomial(count, size), dist.Beta)
    assert score_is_zero(fit, lambda a, b: stats.betabinom.logpmf(count, size, a, b))
    exposure = size * rng.uniform(0.5, 1, rows)
    fit = fit_ml(likelihoods.Poisson(np.append(count, np.nan), np.append(exposure, 1)), dist.Gamma)
    assert score_is_zero(fit, lambda a, b: stats.nbinom.logpmf(count, a, b / (b + exposure)))
    variance = 3 * rng.f(size, 7)
    fit = fit_ml(likelihoods.Variance(variance, size), dist.InverseGamma)
    assert score_is_zero(fit, lambda a, b: stats.f.logpdf(variance, size, 2 * a, scale=b / a))


@pytest.mark.end_to_end
@pytest.mark.parametrize("rare", [False, True])
def test_many_vectors_of_counts_reach_the_maximum(rare):
    rng, rows = np.random.default_rng(4), 70_001
    counts = rng.multinomial(rng.integers(1, 90, rows), rng.dirichlet([2, 5, 1], rows))
    if rare:  # too rare for a sample to hold
        counts[:, 2] = np.arange(rows) == 77
    fit = fit_ml(likelihoods.Multinomial(counts), dist.Dirichlet)
    alpha, psi = fit.prior.alpha, special.digamma
    gained = (psi(counts + alpha) - psi(alpha)).sum(axis=0)
    np.testing.assert_allclose(
        gained, (psi(counts.sum(axis=1) + alpha.sum()) - psi(alpha.sum())).sum(), rtol=1e-6
    )


@pytest.mark.end_to_end
@pytest.mark.parametrize("spreads", [[1, 2], [1, 0], [0, 0]])
def test_many_vectors_of_equal_precision_have_the_clipped_sample_covariance(spreads):
    estimate = np.random.default_rng(5).normal(size=(70_001, 2)) * np.hypot(1, spreads)
    values, vectors = np.linalg.eigh(np.cov(estimate.T, bias=True) - np.eye(2))
    fit = fit_ml(likelihoods.MultivariateNormal(estimate, np.eye(2)), dist.MultivariateNormal)
    np.testing.assert_allclose(fit.prior.covariance, vectors * np.maximum(values, 0) @ vectors.T, atol=1e-8)


@pytest.mark.parametrize("hidden", [False, True])
def test_a_maximum_that_a_sample_would_miss(hidden):
    rng, rows = np.random.default_rng(3), 200_000
    se = rng.uniform(0.5, 1, rows)
    estimate = rng.normal(0, np.hypot(se, 1))
    if hidden:  # one imprecise row, very far out, makes a second and higher maximum
        estimate[77], se[77] = 1e8, 1e3
    fit = fit_ml(likelihoods.Normal(estimate, se), dist.Normal)
    grid = np.append(np.logspace(-1, 12, 27), fit.prior.variance * np.array([0.9999, 1.0001]))
    assert fit.log_likelihood >= normal_profile(estimate, se, grid).max()
    assert (fit.prior.scale > 1e4) == hidden
