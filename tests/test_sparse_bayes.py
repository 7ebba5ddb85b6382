"""`bayes` for the priors that need quadrature, and for variances."""

import warnings

import hierarchy_reference as brute
import jax
import numpy as np
import polars as pl
import pytest
from bayes_reference import log_strawderman
from scipy import special, stats

import jaxbayes as jb
from jaxbayes import Status, likelihoods
from jaxbayes import distributions as dist
from jaxbayes.inference.bayes import sparse

RNG = np.random.default_rng(1)
SE = RNG.uniform(0.6, 1.4, 8)
ESTIMATE = RNG.normal(0.8 * RNG.standard_t(4, 8), SE)
VALUES = 0.5 * RNG.normal(size=(8, 1)) + RNG.standard_t(4, (8, 4))


def errors(post, expected):
    """The largest in the mean, the sd and each end of the interval, in sds."""
    found = post.mean, post.sd, *post.interval()
    return np.array([abs((a - b) / expected[1]).max() for a, b in zip(found, expected, strict=False)])


@pytest.mark.end_to_end
def test_a_student_prior_agrees_with_brute_force():
    fit = jb.fit(likelihoods.Normal(ESTIMATE, SE), dist.StudentT)
    assert (fit.method, fit.status) == ("bayes", Status.OK)
    np.testing.assert_array_less(
        errors(fit.posterior(), brute.student_prior(ESTIMATE, SE)), [0.03, 0.03, 0.1, 0.1]
    )


@pytest.mark.end_to_end
def test_a_fitted_noise_agrees_with_brute_force_and_is_saved(tmp_path):
    fit = jb.fit(likelihoods.Location(VALUES, dist.StudentT(4.0)), dist.Normal, fit_noise=True)
    np.testing.assert_array_less(
        errors(fit.posterior(), brute.repeats(VALUES, 4, 0.5)), [0.03, 0.03, 0.1, 0.1]
    )
    jb.save(fit, path := tmp_path / "fit.json")
    for values in VALUES, VALUES[:2] + 1:
        data = likelihoods.Location(values, dist.StudentT(4.0))
        np.testing.assert_allclose(jb.load(path).apply(data).sd, fit.apply(data).sd)
    np.testing.assert_allclose(
        fit.apply(likelihoods.Location(VALUES, dist.StudentT(4.0))).sd, fit.posterior().sd
    )


def test_normal_noise_of_unknown_scale_widens_the_intervals():
    """With groups far apart, the hyperprior takes two of the eight pooled degrees of freedom."""
    values = VALUES[:, :2] + 1e3 * np.arange(8)[:, None]
    post = jb.fit(likelihoods.Location(values, dist.Normal()), dist.Normal, fit_noise=True).posterior()
    reach = np.diff(post.interval(), axis=0) / 2 / np.sqrt(values.var(axis=1, ddof=1).mean() / 2)
    assert stats.t.ppf(0.975, 8) < reach.min() <= reach.max() < stats.t.ppf(0.975, 6) * np.sqrt(8 / 6)


@pytest.mark.parametrize(
    "values", [VALUES[:1], VALUES[:, :1], np.ones((4, 3)), VALUES * [[np.nan], *[[1]] * 7]]
)
def test_thin_data_get_finite_intervals(values):
    fit = jb.fit(likelihoods.Location(values, dist.StudentT(4.0)), dist.Normal, fit_noise=True)
    low, high = fit.posterior().interval()
    assert np.isfinite([low, high]).all()
    assert (low <= high).all()


@pytest.mark.parametrize("spread", [0, 1])
def test_the_one_prior_of_many_groups_gives_what_their_nodes_give(spread, monkeypatch):
    rng = np.random.default_rng(0)
    data = likelihoods.Normal(rng.normal(rng.laplace(3, spread, 600), 1), 1)
    merged = jb.fit(data, dist.Laplace)
    monkeypatch.setattr(sparse, "_MANY_GROUPS", 1000)
    whole = jb.fit(data, dist.Laplace)
    assert merged.prior.size == 1 < whole.prior.size
    assert merged.log_evidence == pytest.approx(whole.log_evidence, abs=0.1)
    ours, theirs = merged.posterior(), whole.posterior()
    assert abs((ours.mean - theirs.mean) / theirs.sd).max() < 0.1
    assert np.median(ours.sd / theirs.sd) == pytest.approx(1, abs=0.05)


@pytest.mark.end_to_end
def test_a_trace_has_the_slope_of_the_eager_fit(x64):
    def mean(estimate):
        return jb.fit(likelihoods.Normal(estimate, SE), dist.Laplace).posterior().mean[0]

    slopes = [(mean(ESTIMATE + step) - mean(ESTIMATE - step)) / 0.02 for step in 0.01 * np.eye(8)]
    value, gradient = jax.jit(jax.value_and_grad(mean))(ESTIMATE)
    assert value == pytest.approx(mean(ESTIMATE), abs=1e-6)
    np.testing.assert_allclose(gradient, slopes, atol=0.01)


@pytest.mark.parametrize("groups", [6, 300])
def test_variances_agree_with_brute_force(groups):
    rng = np.random.default_rng(groups)
    df = rng.integers(8, 20, groups)
    variance = 3e-9 / rng.gamma(5, 1, groups) * rng.chisquare(df) / df
    reach = 12 / groups**0.5
    centres = variance.mean() * np.exp(np.linspace(-reach, reach, 121) - 0.2)[:, None, None]
    t = np.linspace(-4 * reach, 1.5 * reach, 101)[:, None] - 1.6  # the log of 1 / shape
    shape, weight = np.exp(-t), np.mean((df / 2) ** -0.5) ** -2
    logs = stats.f.logpdf(variance, df, 2 * shape, scale=centres).sum(axis=-1, keepdims=True)
    weights = special.softmax(logs + log_strawderman(t + np.log(weight)))
    a, b = shape + df / 2, shape * centres + df * variance / 2

    def average(values):
        return (weights * values).sum(axis=(0, 1))

    post = jb.fit(likelihoods.Variance(variance, df), dist.InverseGamma).posterior()
    mean, precision = average(b / (a - 1)), average(a / b)
    np.testing.assert_allclose(post.mean, mean, rtol=1e-5)
    np.testing.assert_allclose(post.sd**2, average(b * b / (a - 1) / (a - 2)) - mean**2, rtol=1e-4)
    np.testing.assert_allclose(average(special.gammaincc(a, b / post.quantile(0.975))), 0.975, atol=1e-4)
    np.testing.assert_allclose(post.moderated.centre, 1 / precision, rtol=1e-5)
    np.testing.assert_allclose(
        2 / post.moderated.df, average(a * (a + 1) / b**2) / precision**2 - 1, rtol=1e-4
    )
    np.testing.assert_allclose(
        post.credibility * variance + (1 - post.credibility) * post.prior_mean, post.mean
    )


def test_only_variances_are_moderated():
    with pytest.raises(TypeError, match="only variances"):
        jb.fit(likelihoods.Normal(ESTIMATE, SE), dist.Normal).posterior().moderated  # noqa: B018


@pytest.mark.end_to_end
@pytest.mark.parametrize("most", [4096, 600])
def test_a_few_signals_among_many_nulls_keep_their_size(most, monkeypatch):
    """By brute force, the first row's posterior is 5.47 ± 1.06."""
    monkeypatch.setattr(sparse, "_MOST_GROUPS", most)
    estimate = np.random.default_rng(1).normal(size=1000)
    estimate[:3], estimate[-1] = 6, 3
    with warnings.catch_warnings(action="ignore", category=jb.NumericalWarning):
        post = jb.fit(likelihoods.Normal(estimate, 1), dist.StudentT).posterior()
    np.testing.assert_allclose([post.mean[0], post.sd[0]], [5.47, 1.06], atol=0.2)


@pytest.mark.end_to_end
def test_one_far_row_rules_out_a_point_mass():
    estimate = np.append(30, np.random.default_rng(2).normal(size=600)[1:])
    post = jb.fit(likelihoods.Normal(estimate, 1), dist.StudentT, method="ml").posterior()
    np.testing.assert_allclose([post.mean[0], post.sd[0]], [30, 1], atol=0.1)


def test_quantiles_beside_a_variance_that_barely_exists():
    prior = dist.Mixture([0.5, 0.5], dist.InverseGamma([2 + 1e-12, 1.9], [2, 30]))
    ends = np.array(prior.interval())[:, None]
    np.testing.assert_allclose(stats.invgamma.cdf(ends, [2, 1.9], scale=[2, 30]).mean(axis=1), [0.025, 0.975])


def test_new_values_beside_the_fitted_ones_meet_the_fitted_noise():
    rows = pl.DataFrame({"group": np.repeat(np.arange(8), 4), "value": 100 * VALUES.ravel()})
    more = pl.DataFrame({"group": [0], "value": [20.0]})
    applied = jb.shrink(rows, "location").apply(more, history=rows)
    refitted = jb.shrink(pl.concat([rows, more]), "location").table[:1]
    np.testing.assert_allclose(applied["posterior_sd"], refitted["posterior_sd"], rtol=0.03)
