"""Credibility, normal vectors and the scores compile nothing for a new number of host rows."""

import jax
import numpy as np
import pytest
from compilations import no_compiling

import jaxbayes as jb
from jaxbayes import credibility, likelihoods
from jaxbayes import distributions as dist
from jaxbayes.core.programs import FEW_ROWS

pytestmark = pytest.mark.end_to_end

PRIOR = dist.MultivariateNormal([0, 1], [[2, 1], [1, 1]])


def estimate_everything(groups):
    rng = np.random.default_rng(groups)
    value, weight = (
        rng.normal(size=(groups, 4)) + rng.normal(size=(groups, 1)),
        rng.uniform(1, 2, (groups, 4)),
    )
    value[0, 0] = np.nan
    index, pairs = np.arange(groups), np.stack([value, weight], axis=-1)
    nested = credibility.hierarchical(value, weight, nest=[index % 2], method="iterative")
    lines = credibility.hachemeister(value, weight, covariates=np.arange(4))
    for premiums in (
        nested.posterior(),
        nested.apply(value, weight, nest=[index % 3]),
        credibility.buhlmann(value.ravel(), group=np.repeat(index, 4)).posterior(),
        credibility.james_stein(value[:, 1]).posterior(),
        credibility.multivariate_buhlmann_straub(pairs, weight).posterior(),
        lines.predict(5),
    ):
        assert np.isfinite([premiums.mean, premiums.sd]).all()
    credibility.ericson(value[:, 1], 0, 1, 1, weight[:, 1])
    credibility.linear_estimate(pairs[:, 0], PRIOR.loc, np.eye(2), PRIOR.covariance, weight[:, 0])


def test_credibility_compiles_nothing_for_few_groups():
    with no_compiling():
        estimate_everything(37)


def test_the_multivariate_fit_compiles_nothing_for_few_groups():
    estimate = np.random.default_rng(0).normal(0, 2, (40, 3))
    with no_compiling():
        fit = jb.fit(
            likelihoods.MultivariateNormal(estimate, np.eye(3)), dist.MultivariateNormal, method="ml"
        )
        assert np.isfinite([*fit.posterior().interval(), fit.posterior().sd, fit.blup_se]).all()
    np.testing.assert_allclose(fit.prior.covariance, np.cov(estimate.T, ddof=0) - np.eye(3), atol=1e-10)


def test_one_large_portfolio_compiles_for_all():
    estimate_everything(FEW_ROWS + 1)
    with no_compiling():
        estimate_everything(FEW_ROWS + 777)


def test_a_panel_in_blocks_gives_the_answer_of_long_rows():
    rng = np.random.default_rng(0)
    value = 1e3 * rng.normal(size=(3000, 1)) + rng.normal(size=(3000, 100))
    value[-1, 1:] = np.nan
    wide = credibility.buhlmann(value)
    long = credibility.buhlmann(value.ravel(), group=np.arange(value.size) // 100)
    np.testing.assert_allclose(wide.within, value[:-1].var(axis=1, ddof=1).mean(), rtol=1e-12)
    np.testing.assert_allclose(wide.posterior().mean, long.posterior().mean, atol=1e-10)


def test_borrowed_rows_stay_the_callers():
    value = np.random.default_rng(0).normal(size=(5000, 1)) + np.arange(2)
    fit, expected = credibility.buhlmann(value), value.mean(axis=1)
    value[:] = 0
    np.testing.assert_allclose(fit.posterior().raw, expected, atol=1e-14)


def scores(y):
    data = likelihoods.Normal(y, 1.0)
    return jb.score(data, dist.Normal(0, 1)), jb.influence(data, dist.Normal(0, 1))


def track(y):
    system = {"transition": np.eye(2), "process_covariance": np.eye(2), "design": [1, 0]}
    return jb.robust_filter(y, dist.Normal(0, 1), PRIOR, **system)


@pytest.mark.parametrize(
    "run",
    [
        scores,
        track,
        lambda y: jb.masreliez(likelihoods.Normal(y, 1.0), PRIOR, design=[1, 1]),
        lambda y: jb.posterior(
            likelihoods.MultivariateNormal(y[:, None] * [1, 2], np.eye(2)), PRIOR
        ).interval(),
    ],
    ids=["scores", "filter", "masreliez", "posterior"],
)
def test_other_row_counts_compile_nothing(run):
    run(np.linspace(-1, 1, 5))
    with no_compiling():
        run(np.linspace(-1, 1, 600))


def test_a_series_of_several_stretches_gives_the_traced_answer(x64):
    y = np.random.default_rng(0).normal(size=600)
    for eager, traced in zip(track(y), jax.jit(track)(y), strict=True):
        np.testing.assert_allclose(eager, traced, atol=1e-12)
