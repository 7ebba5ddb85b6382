"""Credibility's sd and intervals, which include the uncertainty of the estimated variances."""

import jax
import numpy as np
import pytest
from scipy import stats

from jaxbayes import credibility

PERIODS = 4


def balanced(groups, spread, seed=0):
    rng = np.random.default_rng(seed)
    return spread * rng.normal(size=(groups, 1)) + 2 * rng.normal(size=(groups, PERIODS))


@pytest.mark.parametrize(("groups", "spread"), [(6, 0), (6, 3), (25_000, 0)])
def test_a_balanced_portfolio_against_the_analysis_of_variance(groups, spread):
    value = balanced(groups, spread, seed=1)
    average, df, within_df = value.mean(axis=1), groups - 1, groups * (PERIODS - 1)
    noise = value.var(axis=1, ddof=1).mean() / PERIODS
    between = max(average.var(ddof=1) - noise, 0)
    error = np.sqrt(2 / df) * between + np.sqrt(2 / df + 2 / within_df) * noise
    raised = between + error**2 / (error + between)
    classical, share = between / (between + noise), raised / (raised + noise)
    mse = noise * (share + (1 - share) / groups) + ((share - classical) * (average - average.mean())) ** 2
    t = stats.t(1 / ((1 - share**2) / df + share**2 / within_df)).ppf(0.95)

    fit = credibility.buhlmann(value)
    own = fit.posterior()
    np.testing.assert_allclose(fit.adjusted.between, [raised], rtol=1e-10)
    np.testing.assert_allclose(own.sd**2, mse, rtol=1e-10)
    np.testing.assert_allclose(
        (own.interval(0.9) - own.mean) / own.sd / t, [[-1] * groups, [1] * groups], rtol=2e-3
    )
    new = fit.apply([[np.nan]])
    np.testing.assert_allclose(new.sd**2, raised + (raised + noise) / groups, rtol=1e-10)
    np.testing.assert_allclose(new.df, df)


def test_one_outcome_is_the_scalar_model():
    value, weight = balanced(7, 0.5) + 6, np.random.default_rng(1).lognormal(size=(7, 1))
    scalar = credibility.buhlmann_straub(value, weight).posterior()
    vector = credibility.multivariate_buhlmann_straub(value[..., None], weight).posterior()
    assert np.all(scalar.sd > 1.01 * scalar.plugin_sd)
    np.testing.assert_allclose(np.squeeze([vector.sd, *vector.interval()]), [scalar.sd, *scalar.interval()])


def test_a_dominant_group_keeps_its_precision_at_the_boundary():
    value, weight = balanced(5, 0), np.array([[1e6], [1], [1], [1], [1]])
    fit = credibility.buhlmann_straub((value - value.mean(axis=1, keepdims=True)) / weight**0.5, weight)
    assert fit.between == 0
    assert fit.posterior().sd[0] == pytest.approx(np.sqrt(fit.within / 4e6), rel=1e-3)
    assert np.all(fit.posterior().sd[1:] > 100 * fit.posterior().plugin_sd[1:])


def test_losses_get_the_interval_of_a_gamma():
    rng = np.random.default_rng(0)
    value = rng.exponential(rng.gamma(4, size=(2000, 1)), (2000, PERIODS))
    own = credibility.buhlmann(value).posterior()
    (lower, upper), symmetric = own.interval(), own.interval(nonnegative=False)
    assert symmetric[0].min() < 0 < lower.min()
    np.testing.assert_allclose(upper - lower, symmetric[1] - symmetric[0])
    exact = stats.gamma((own.mean / own.sd) ** 2, scale=own.sd**2 / own.mean).interval(0.95)
    assert np.max(abs(np.array([lower, upper]) - exact) / own.sd) < 0.2


def test_only_negative_values_that_count_make_an_interval_symmetric():
    value, weight = np.exp(balanced(5, 1)), np.ones((5, PERIODS))
    value[0, 0] = -1

    def lowest():
        lines = credibility.hachemeister(value, weight, covariates=np.arange(PERIODS))
        scalar = credibility.buhlmann_straub(value, weight)
        vector = credibility.multivariate_buhlmann_straub(value[..., None], weight)
        found = scalar.posterior(), scalar.apply([[0]]), lines.predict(2), vector.posterior()
        assert lines.posterior().interval()[0][:, 1].min() < 0  # a slope can always be negative
        return np.array([x.interval()[0].min() for x in found])

    assert np.all(lowest() < 0)
    weight[0, 0] = 0
    assert np.all(lowest() >= 0)


def test_james_stein_stays_above_zero_only_if_asked():
    own = credibility.james_stein([0.1, 0.5, 0.2, 0.9, 0.4]).posterior()
    assert own.interval()[0].max() < 0 < own.interval(nonnegative=True)[0].min()


@pytest.mark.parametrize(
    ("level", "message"), [(95, "level must lie between"), ([0.5, 0.9], "level must broad")]
)
def test_a_bad_level_is_named(level, message):
    with pytest.raises(ValueError, match=message):
        credibility.buhlmann(balanced(5, 1)).posterior().interval(level)


@pytest.mark.parametrize(
    "estimate",
    [
        pytest.param(lambda x, w: credibility.buhlmann_straub(x, w).posterior(), id="flat"),
        *(
            pytest.param(function, id=name, marks=pytest.mark.end_to_end)
            for name, function in {
                "nested": lambda x, w: credibility.hierarchical(x, w, nest=[[0, 1, 0, 1, 0]]).posterior(),
                "lines": lambda x, w: credibility.hachemeister(
                    x, w, covariates=np.arange(PERIODS), method="unbiased"
                ).predict(PERIODS),
            }.items()
        ),
    ],
)
def test_intervals_cover_at_five_groups(estimate, x64):
    rng, shape = np.random.default_rng(0), (2000, 5, 1)
    intervals = jax.jit(jax.vmap(lambda x, w: estimate(x, w).interval()))
    for spread, skewed in [(0.25, False), (1, False), (4, False), (0.25, True), (1, True), (4, True)]:
        weight, sd = rng.lognormal(size=shape), min(0.5, 0.5 * spread)
        truth, noise = rng.gamma(sd**-2, sd**2, shape), sd / spread * np.sqrt(PERIODS / weight)
        size = (*shape[:2], PERIODS)
        value = rng.gamma(noise**-2, truth * noise**2, size) if skewed else rng.normal(truth, noise, size)
        lower, upper = intervals(value, weight)
        assert np.mean((lower <= truth[..., 0]) & (truth[..., 0] <= upper)) >= 0.92, (spread, skewed)


@pytest.mark.parametrize("spread", [1, 4])
def test_a_thousand_groups_have_the_plug_in_width(spread):
    own = credibility.buhlmann(balanced(1000, spread)).posterior()
    lower, upper = own.interval()
    assert 1 <= np.mean((upper - lower) / own.plugin_sd) / (2 * stats.norm.ppf(0.975)) < 1.03


@pytest.mark.end_to_end
def test_gradients_of_vector_fits_need_no_rank_promotion():
    def total(value):
        return credibility.multivariate_buhlmann_straub(value).posterior().interval()[0].sum()

    value = np.stack([balanced(5, 1), balanced(5, 1, seed=1)], axis=-1)
    with jax.numpy_rank_promotion("raise"):
        assert jax.eval_shape(jax.grad(jax.jit(total)), value).shape == value.shape
