"""The wrong share of a hit list is at most its rate, in simulation."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

ROWS, RATE = 2000, 0.05
SCALES = 2.0 ** np.arange(-3, 4)
LAYOUTS = {
    "nonparametric": dist.Nonparametric,
    "adaptive": dist.AdaptiveShrinkage(SCALES),
    "adaptive, mode fitted": dist.AdaptiveShrinkage(SCALES, fit_mode=True),
    "point-normal": dist.PointNormal,
    "point-laplace": dist.PointLaplace,
}
EFFECTS = {
    "normal": lambda rng: rng.normal(0, 3, ROWS),
    "two-sided": lambda rng: rng.choice([-3.0, 3.0], ROWS),
    "one-sided": lambda rng: np.full(ROWS, 2.5),
}


def simulate(seed, share, effects="normal"):
    rng = np.random.default_rng(seed)
    se, truth = rng.uniform(0.5, 1.5, ROWS), EFFECTS[effects](rng) * (rng.random(ROWS) < share)
    return truth, likelihoods.Normal(rng.normal(truth, se), se)


@pytest.mark.end_to_end
@pytest.mark.parametrize("name", LAYOUTS)
def test_lists_keep_their_rate_with_no_few_and_many_effects(name):
    for share, effects in (0, "normal"), (0.05, "normal"), *((s, e) for s in (0.2, 0.5) for e in EFFECTS):
        listed, wrong_signs, nulls, benjamini_hochberg = np.zeros(2), 0, 0, 0
        for seed in range(4):
            truth, data = simulate(seed, share, effects)
            post = jb.fit(data, LAYOUTS[name]).posterior()
            by_sign, by_null = post.s_value <= RATE, post.q_value <= RATE
            listed += by_sign.sum(), by_null.sum()
            wrong_signs += np.sum(by_sign & (truth * post.mean <= 0))
            nulls += np.sum(by_null & (truth == 0))
            p_values = 2 * stats.norm.sf(abs(data.estimate) / data.se)
            benjamini_hochberg += np.sum(stats.false_discovery_control(p_values) <= RATE)
        # A list that keeps its rate exactly exceeds these counts once in a thousand times.
        assert ([wrong_signs, nulls] <= stats.binom.ppf(0.999, listed, RATE)).all(), (share, effects)
        assert listed[0] >= 0.85 * benjamini_hochberg - 1, (share, effects)
        assert share or listed.max() <= 1


@pytest.mark.parametrize("method", ["bayes", "ml"])
def test_noise_has_no_hits_under_a_nonparametric_prior_even_when_saved(tmp_path, method):
    data = simulate(0, 0)[1]
    fit = jb.fit(data, dist.Nonparametric, method=method)
    jb.save(fit, tmp_path / "fit.json")
    parts = fit.prior.components
    density = stats.norm.pdf(data.estimate[:, None], parts.mean, np.hypot(data.se[:, None], parts.sd))
    bound = np.minimum(stats.norm.pdf(data.estimate, 0, data.se) / (density @ fit.prior.weights), 1)
    for post in fit.posterior(), jb.load(tmp_path / "fit.json").apply(data):
        np.testing.assert_allclose(post.lfdr, bound, rtol=1e-9)
        assert post.s_value.min() > 0.2


def test_adaptive_shrinkage_is_bounded_only_where_its_shape_is_wrong():
    assert not jb.fit(simulate(0, 0.5)[1], LAYOUTS["adaptive"]).conservative
    assert jb.fit(simulate(0, 0.5, "two-sided")[1], LAYOUTS["adaptive"]).conservative


def wrong_and_listed(truth, data, method=None):
    post = jb.fit(data, dist.AdaptiveShrinkage, method=method).posterior()
    listed = post.s_value <= RATE
    return np.array([np.sum(listed & (truth * post.mean <= 0)), listed.sum()])


def test_bayes_keeps_the_list_of_a_prior_that_suits_the_data():
    truth, data = simulate(0, 0.2)
    bayes, ml = (wrong_and_listed(truth, data, method)[1] for method in ("bayes", "ml"))
    assert 0.98 * ml <= bayes <= ml


@pytest.mark.end_to_end
def test_small_effects_of_one_size_keep_the_rate():
    def counts(rng):
        se, truth = rng.uniform(0.5, 1.5, ROWS), rng.choice([-2, 0, 2], ROWS, p=[0.1, 0.8, 0.1])
        return wrong_and_listed(truth, likelihoods.Normal(rng.normal(truth, se), se))

    wrong, listed = sum(map(counts, np.random.default_rng(0).spawn(30)))
    assert wrong <= RATE * listed
    assert listed > 30 * 90


@pytest.mark.end_to_end
@pytest.mark.parametrize("effects", ["normal", "two-sided"])
def test_effects_on_any_subset_of_the_outcomes_keep_the_rate(effects):
    rng = np.random.default_rng(0)
    truth = np.column_stack([EFFECTS[effects](rng) * (rng.random(ROWS) < 0.3) for _ in range(3)])
    wrong, listed = wrong_and_listed(truth, likelihoods.MultivariateNormal(rng.normal(truth), np.eye(3)))
    assert wrong <= RATE * listed
    assert listed > 600


@pytest.mark.end_to_end
@pytest.mark.parametrize("effects", EFFECTS)
def test_lists_of_correlated_outcomes_keep_their_rate(effects):
    rng, noise = np.random.default_rng(0), np.array([[1, 0.4], [0.4, 1]])
    truth = np.column_stack([EFFECTS[effects](rng) * (rng.random(ROWS) < 0.4) for _ in range(2)])
    data = likelihoods.MultivariateNormal(truth + rng.multivariate_normal([0, 0], noise, ROWS), noise)
    post = jb.fit(data, LAYOUTS["adaptive"]).posterior()
    listed = post.s_value <= RATE
    assert np.sum(listed & (truth * post.mean <= 0)) <= stats.binom.ppf(0.999, listed.sum(), RATE)
    assert listed.sum() > 500


@pytest.mark.end_to_end
@pytest.mark.parametrize("options", [["--prior", "nonparametric"], ["--prior", "adaptive", "--fit-mode"]])
def test_the_command_line_lists_no_noise(command, tmp_path, options):
    data = simulate(1, 0)[1]
    pl.DataFrame({"estimate": data.estimate, "se": data.se}).write_csv(tmp_path / "noise.csv")
    hits, printed = command("fit", tmp_path / "noise.csv", "--model", "normal", "--hits", RATE, *options)
    assert hits.is_empty()
    assert "upper bounds" in printed
