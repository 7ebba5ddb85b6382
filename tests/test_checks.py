"""Rows that are left out: the check of a fit, and the comparison of priors."""

import jax
import numpy as np
import polars as pl
import pytest
from compilations import no_compiling
from scipy import stats

import jaxbayes as jb
from jaxbayes import cli, likelihoods
from jaxbayes import distributions as dist
from jaxbayes.core.layout import flatten
from jaxbayes.inference.checks.comparison import Comparison
from jaxbayes.inference.checks.leave_one_out import as_block
from jaxbayes.inference.checks.replicates import replicate, scalar_rows

RANDOM = np.random.default_rng(1)
SE, X = RANDOM.uniform(0.5, 1.5, 12), RANDOM.normal(size=(12, 1))
Y = RANDOM.normal(0, np.hypot(1.5, SE))
NORMAL, COUNTS = likelihoods.Normal(Y, SE), likelihoods.Poisson(RANDOM.poisson(RANDOM.gamma(3, 2, 12)), SE)


def refitted(data, prior, **options):
    """Each row's prior from a fit without it."""
    rows = np.arange(data.batch_shape[0])
    return [jb.fit(data, prior, weights=rows != i, **options).prior for i in rows]


def brute_force(data, prior, **options):
    return np.array([jb.log_marginal(data, x)[i] for i, x in enumerate(refitted(data, prior, **options))])


def normal_rows(effects, seed=0):
    random = np.random.default_rng([seed, 7])
    se = random.uniform(0.5, 1.5, len(effects))
    return likelihoods.Normal(random.normal(effects, se), se)


@pytest.mark.parametrize("design", [np.ones((12, 1)), np.c_[np.ones(12), X]])
def test_scores_are_the_deleted_residuals_when_the_spread_is_known(design):
    fit = jb.fit(NORMAL, dist.Normal(0, 1.5), fixed="scale", covariates=X if design.shape[1] > 1 else None)
    weights, expected = 1 / (SE**2 + 1.5**2), []
    for i in range(12):
        x, w, y = (np.delete(a, i, 0) for a in (design, weights, Y))
        error = np.linalg.inv(x.T * w @ x)
        sd = np.sqrt(1 / weights[i] + design[i] @ error @ design[i])
        expected.append(stats.norm.cdf(Y[i], design[i] @ error @ (w * y @ x), sd))
    np.testing.assert_allclose(jb.check(fit, 12 * 10**5).quantiles, expected, atol=4 * 0.5 / 10**2.5)


def test_quantiles_of_counts_fall_within_the_step_of_a_fit_without_the_row():
    found = jb.check(jb.fit(COUNTS, dist.Gamma), 12 * 10**5).quantiles
    for i, prior in enumerate(refitted(COUNTS, dist.Gamma)):
        shape, rate = prior.components.shape, prior.components.rate
        below, upto = (
            stats.nbinom.cdf(COUNTS.count[i] - [[1], [0]], shape, rate / (rate + SE[i])) @ prior.weights
        )
        assert below - 4 * 0.5 / 10**2.5 < found[i] < upto + 4 * 0.5 / 10**2.5


@pytest.mark.parametrize(
    ("data", "prior", "exact"),
    [
        (likelihoods.Binomial([0], 9), dist.Beta(2, 5), stats.betabinom(9, 2, 5)),
        (likelihoods.Binomial([0], 9), dist.Beta.from_centre(0.3, 0), stats.binom(9, 0.3)),
        (likelihoods.NegativeBinomial([0], 4), dist.BetaPrime(3, 5), stats.betanbinom(4, 5, 3)),
        (likelihoods.Variance([1], 6), dist.InverseGamma(4, 4), stats.f(6, 8)),
        (likelihoods.Location([[0, 0, np.nan]], dist.Cauchy()), dist.Cauchy(1, 2), stats.cauchy(1, 3)),
        (likelihoods.Normal([0], 0), dist.StudentT(3, 1, 2), stats.t(3, 1, 2)),
        (likelihoods.Normal([0], 0), dist.Laplace(1, 2), stats.laplace(1, 2)),
        (likelihoods.Normal([0], 0), dist.Logistic(1, 2), stats.logistic(1, 2)),
        (likelihoods.Normal([0], 0), dist.Uniform(1, 2), stats.uniform(-1, 4)),
    ],
)
def test_replicates_follow_the_marginal(data, prior, exact):
    rows, priors = scalar_rows(flatten(data, (1,))), as_block(flatten(prior, (1,)))
    with np.errstate(divide="ignore"):
        draws = replicate(rows, priors, 10**5, np.random.default_rng(0)).ravel()
    if hasattr(exact, "pmf"):
        draws = np.round(draws * data.statistics()[1])
    points = exact.ppf([0.05, 0.3, 0.6, 0.95])
    np.testing.assert_allclose((draws[:, None] <= points).mean(0), exact.cdf(points), atol=4 * 0.5 / 10**2.5)


@pytest.mark.parametrize(
    ("effects", "finding"),
    [
        (lambda random: np.append(random.normal(size=11), 15), "1 of 12 estimates lies farther out"),
        (lambda random: random.choice([-3.0, 3.0], 300), "form clusters"),
        (lambda random: random.exponential(3, 300), "skewed to the right"),
        (lambda random: 2 * random.standard_t(3, 5000), "of 2,048 sampled estimates lie farther out"),
    ],
)
@pytest.mark.parametrize("method", ["bayes", "reml"])
def test_a_wrong_prior_is_found(effects, finding, method):
    fit = jb.fit(normal_rows(effects(np.random.default_rng(0))), dist.Normal, method=method)
    assert finding in "; ".join(jb.check(fit).findings)


@pytest.mark.end_to_end
def test_false_alarms_are_rare():
    random = np.random.default_rng(0)
    fits = (jb.fit(normal_rows(random.normal(size=(8, 60)[k % 2]), k), dist.Normal) for k in range(100))
    assert sum(bool(jb.check(fit).findings) for fit in fits) <= 3


def test_a_check_compiles_nothing_and_counts_rows_as_the_fit_does():
    fit = jb.fit(likelihoods.Normal([*Y[:3], np.nan, 1], 1), dist.Normal, weights=[2, 0, 1, 1, 3])
    with no_compiling():
        assert jb.check(fit).rows.tolist() == [0, 0, 2, 4, 4, 4]


def test_the_summary_speaks_only_of_a_misfit():
    rows = pl.DataFrame({"estimate": Y, "se": SE})
    assert "Check" not in jb.shrink(rows, "normal").summary
    rows[0, "estimate"] = 40
    assert "does not suit these data: 1 of 12 estimates" in jb.shrink(rows, "normal").summary


def test_what_cannot_be_checked_or_compared_is_refused():
    with pytest.raises(ValueError, match="not whole numbers"):
        jb.check(jb.fit(likelihoods.Poisson(abs(Y), SE), dist.Gamma))
    with pytest.raises(ValueError, match="fewer than 3 groups"):
        jb.check(jb.fit(likelihoods.Normal([1, 2, np.nan], 1), dist.Normal))
    with pytest.raises(ValueError, match="needs 6 groups with data, but got 5"):
        jb.compare(likelihoods.Normal(Y[:5], 1), [dist.Normal])
    with pytest.raises(ValueError, match="has covariates; pass them again"):
        jb.compare(jb.fit(NORMAL, dist.Normal, covariates=X), [dist.Normal])
    with pytest.raises(TypeError, match="must be a list"):
        jb.compare(NORMAL, dist.Normal)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda y: jb.compare(likelihoods.Normal(y, 1), [dist.Normal]))(Y)


def test_scores_and_errors_equal_those_of_a_fit_without_each_row():
    priors = {"wide": dist.Normal(0, 4), "narrow": dist.Normal(0, 1.5)}
    wide, narrow = (brute_force(NORMAL, prior, fixed="scale") for prior in priors.values())
    found = jb.compare(NORMAL, priors, fixed="scale")
    assert (found.names, found.best) == (("wide", "narrow"), 1)
    np.testing.assert_allclose(found.score, [wide.sum(), narrow.sum()], rtol=1e-9)
    np.testing.assert_allclose(found.se, [12 * stats.sem(wide - narrow), 0], rtol=1e-9)


@pytest.mark.parametrize(
    ("data", "prior", "options"),
    [(NORMAL, dist.Normal, {}), (NORMAL, dist.Normal, {"covariates": X}), (COUNTS, dist.Gamma, {})],
)
def test_reweighting_is_within_a_hundredth_a_row_of_refitting(data, prior, options):
    # The default hyperprior depends a little on the rows, so the two are not the same number.
    expected = brute_force(data, prior, **options).sum()
    assert jb.compare(data, [prior], **options).score[0] == pytest.approx(expected, abs=0.12)


def test_an_outlier_gets_a_fit_of_its_own():
    data = likelihoods.Normal([30, *Y[1:]], SE)
    expected = brute_force(data, dist.Normal, method="reml")
    assert expected[0] < -50
    assert jb.compare(data, [dist.Normal], method="reml").score[0] == pytest.approx(expected.sum(), rel=0.01)


def test_many_rows_pay_for_each_parameter():
    fit = jb.fit(normal_rows(np.random.default_rng(0).normal(size=5000)), dist.Normal, method="ml")
    assert jb.compare(fit, [dist.Normal], method="ml").score[0] == pytest.approx(fit.log_likelihood - 2)


def test_the_npmle_wins_the_likelihood_but_not_the_comparison_in_any_order():
    data, priors = normal_rows(np.random.default_rng(0).normal(0, 3, 200)), [dist.Normal, dist.Nonparametric]
    normal, npmle = (jb.fit(data, prior, method="ml").log_likelihood for prior in priors)
    found = jb.compare(data, priors, method="ml")
    assert (npmle > normal, found.best, found.held_out) == (True, 0, ("each row", "3 folds"))
    backwards = likelihoods.Normal(data.estimate[::-1], data.se[::-1])
    np.testing.assert_allclose(jb.compare(backwards, priors, method="ml").score, found.score, rtol=1e-6)


def test_a_gap_is_close_if_it_is_small_or_within_its_error():
    gaps, errors = np.array([0, -1, -9, -9, -np.inf]), np.array([0, 0.1, 5, 4, np.nan])
    assert Comparison(tuple("abcde"), gaps, gaps, errors, ()).close.tolist() == [1, 1, 1, 0, 0]


def test_folds_split_the_copies_of_a_row():
    """A mixture of one component has nothing to fit, so each copy scores its log marginal once."""
    prior, counts = dist.Mixture([1.0], [dist.Normal(0, 2)]), np.arange(12)
    expected = counts @ stats.norm.logpdf(Y, 0, np.hypot(2, SE))
    assert jb.compare(NORMAL, [prior], weights=counts).score[0] == pytest.approx(expected)


@pytest.mark.end_to_end
def test_vectors_are_checked_by_component_and_compared_by_folds():
    random = np.random.default_rng(3)
    effects = np.column_stack([random.normal(size=300), random.choice([-4, 4], 300)])
    data = likelihoods.MultivariateNormal(random.normal(effects), np.eye(2))
    found = jb.check(jb.fit(data, dist.MultivariateNormal))
    assert "form clusters" in found.findings[0]
    assert [stats.kstest(x, "uniform").pvalue < 0.01 for x in found.quantiles.T] == [False, True]
    assert jb.compare(data, [dist.MultivariateNormal], method="ml").held_out == ("3 folds",)


def test_the_command_line_compares_priors(tmp_path, capsys):
    data = normal_rows(np.random.default_rng(0).choice([-4.0, 4.0], 60))
    pl.DataFrame({"estimate": data.estimate, "se": data.se}).write_csv(path := tmp_path / "rows.csv")
    flags = ["compare", str(path), "--model", "normal", "--prior", "normal"]
    assert cli.main([*flags, "--prior", "nonparametric"]) == 0
    printed = capsys.readouterr().out
    assert f"{jb.compare(data, [dist.Normal]).score[0]:.2f}" in printed
    assert "The nonparametric prior predicts best, by more than 2 standard errors." in printed
    assert cli.main(flags) == 2
    assert "needs two priors or more" in capsys.readouterr().err
