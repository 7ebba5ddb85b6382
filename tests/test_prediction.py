"""Intervals for true values, old and new: their coverage, and one convention in every interface."""

import jax
import numpy as np
import polars as pl
import pytest
from reference import load
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

pytestmark = pytest.mark.end_to_end


def test_intervals_cover_where_errors_differ_widely(x64):
    rng, se = np.random.default_rng(0), np.array([0.03, 0.03, 1, 1, 1])
    truth = rng.normal(0, 0.7, (4000, 5))

    def cdf(y, value):
        return jb.fit(likelihoods.Normal(y, se), dist.Normal).posterior().cdf(value)

    assert np.mean(abs(jax.jit(jax.vmap(cdf))(rng.normal(truth, se), truth) - 0.5) < 0.475) > 0.92


@pytest.mark.parametrize("events", [1, 5])
def test_intervals_for_rare_events_hold_a_rate_that_all_groups_share(events):
    fit = jb.fit(likelihoods.Poisson([1, 0], 1), dist.Gamma, weights=[events, 10_000 - events])
    low, high = fit.posterior().interval()
    assert low[1] < events / 10_000 < high[1]


@pytest.mark.parametrize("name", ["normal_bcg", "normal_bcg_latitude"])
def test_reml_has_one_prediction_interval_and_names_its_likelihood(name):
    case = load(name)
    values, at = case.values["reml"], {"x": 30.0} if "x" in case.columns else None
    result = jb.shrink(
        pl.DataFrame(case.columns),
        "normal",
        method="reml",
        covariates=list(at or ()),
        at=at,
        predict=True,
        threshold=0,
    )
    design = np.column_stack([np.ones(13), *(case.columns[x] for x in at or ())])
    row = np.array([1, *(at or {}).values()])
    error = np.linalg.inv(design.T / (values["tau2"] + case.columns["se"] ** 2) @ design)
    new = stats.norm(row @ values["coefficients"], np.sqrt(values["tau2"] + row @ error @ row))
    found = result.table[-1]["lower", "upper", "exceeds"].row(0)
    np.testing.assert_allclose(found, [*new.interval(0.95), new.sf(0)], rtol=1e-6)
    np.testing.assert_allclose(
        np.ravel(result.fit.predict(at and {"x": [30.0]}).interval()), found[:2], rtol=1e-9
    )
    assert f"{values['restricted_log_likelihood_with_logdet_xtx']:.4f} with log det" in result.summary
