"""Covariates as splines, on the prior's spread, and for variances."""

import jax
import numpy as np
import polars as pl
import pytest
from bayes_reference import log_strawderman
from reference import CASES, load
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_hess

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

GENES = pl.read_csv(CASES / "variance_trend/data.csv")
RNG = np.random.default_rng(0)
W, Z, SIZE = *RNG.normal(size=(2, 150)), RNG.integers(20, 200, 150)
KNOWN = {"w": W, "z": 50 + 10 * Z}


def test_the_trend_is_limmas(command, tmp_path):
    expected = load("variance_trend").values
    flags = ["--model", "variance", "--method", "moments", "--trend", "mean_expression", "--save"]
    table, summary = command("fit", CASES / "variance_trend/data.csv", *flags, saved := tmp_path / "fit.json")
    np.testing.assert_allclose(table["moderated_variance"], expected["moderated_variance"], rtol=1e-9)
    np.testing.assert_allclose(table["moderated_df"] - GENES["df"], expected["prior_df"], rtol=1e-9)
    assert "mean_expression is a natural spline" in summary
    some = jb.load(saved).apply(GENES[:3])
    np.testing.assert_allclose(some["moderated_variance"], expected["moderated_variance"][:3], rtol=1e-9)


def test_knots_count_frequencies_and_skip_empty_rows():
    x, counts = GENES["mean_expression"].to_numpy(), np.arange(len(GENES)) % 3
    data = likelihoods.Variance(np.where(x > 11, np.nan, GENES["variance"]), GENES["df"])
    fit = jb.fit(data, dist.InverseGamma, method="moments", covariates={"x": x}, trend="x", weights=counts)
    expected = np.quantile(np.repeat(x, counts * (x <= 11)), [0, 1 / 3, 2 / 3, 1])
    np.testing.assert_allclose(fit.basis.terms[0].knots, expected)


def test_a_skewed_covariate_loses_knots_that_crowd():
    x = np.exp(4 * W)
    fit = jb.fit(likelihoods.Normal(Z, 0.5), dist.Normal, method="ml", covariates={"x": x}, trend="x")
    assert len(fit.basis.terms[0].knots) < 4


def normal(line, spread):
    return stats.norm(line, np.sqrt(spread + 1 / SIZE))


def poisson(line, spread):
    return stats.nbinom(1 / spread, 1 / (1 + spread * SIZE * np.exp(line)))


def binomial(line, spread):
    return stats.betabinom(SIZE, special.expit(line) / spread, special.expit(-line) / spread)


def variance(line, spread):
    return stats.f(SIZE, 2 / spread, scale=np.exp(line))


@pytest.mark.parametrize(
    ("marginal", "likelihood"),
    [
        (normal, lambda y: likelihoods.Normal(y, SIZE**-0.5)),
        pytest.param(poisson, lambda y: likelihoods.Poisson(y, SIZE), marks=pytest.mark.end_to_end),
        pytest.param(binomial, lambda y: likelihoods.Binomial(y, SIZE), marks=pytest.mark.end_to_end),
        pytest.param(variance, lambda y: likelihoods.Variance(y, SIZE), marks=pytest.mark.end_to_end),
    ],
)
def test_a_spread_has_scipys_maximum_and_bayes_is_near_it(marginal, likelihood, tmp_path):
    def at(x):
        return marginal(x[0] + x[1] * W + x[2] * Z, np.exp(x[3] + x[4] * Z))

    def loss(x):
        return -getattr(at(x), "logpdf" if y.dtype == float else "logpmf")(y).sum()

    y = at(truth := [-0.5, 0.4, 0, -3, 0.8]).rvs(random_state=1)
    best = optimize.minimize(loss, truth)
    data = likelihood(y)
    fit, bayes = (jb.fit(data, data.form, method=x, covariates=KNOWN, spread="z") for x in ("ml", "bayes"))
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-6)
    assert fit.spread_coefficient_names == ["z"]
    np.testing.assert_allclose(fit.params["spread_coefficients"], best.x[4] / 10, rtol=1e-3)
    error = fit.standard_errors["spread_coefficients"]
    np.testing.assert_allclose(
        error, np.linalg.inv(approx_hess(best.x, loss, 1e-3))[4, 4] ** 0.5 / 10, rtol=0.02
    )
    assert abs(bayes.params["spread_coefficients"] - best.x[4] / 10) < 0.3 * error
    np.testing.assert_allclose(bayes.standard_errors["spread_coefficients"], error, rtol=0.1)
    for each in fit, bayes:
        jb.save(each, path := tmp_path / "fit.json")
        np.testing.assert_allclose(jb.load(path).apply(data, KNOWN).sd, each.posterior().sd, rtol=1e-9)


def test_bayes_with_a_spread_agrees_with_brute_force():
    z, y = np.linspace(-1, 1, 20), RNG.normal(0, np.hypot(1, 3 ** np.linspace(-1, 1, 20)))
    t, slope = np.linspace(-12, 8, 81)[:, None, None], np.linspace(-7, 7, 57)[:, None]
    between, design = np.exp(t + slope * z / z.std()), np.vander(z, 2)
    precision = 1 / (1 + between)
    errors = np.linalg.inv(design.T * precision[..., None, :] @ design)
    line = np.matvec(design @ errors @ design.T, precision * y)
    logs = stats.norm.logpdf(y, line, precision**-0.5).sum(axis=-1) + np.linalg.slogdet(errors)[1] / 2
    weights = special.softmax(logs[..., None] + log_strawderman(t) + stats.norm.logpdf(slope, 0, 1.5))
    means = y - precision * (y - line)
    variances = between * precision + precision**2 * (design @ errors * design).sum(axis=-1)
    mean = (weights * means).sum(axis=(0, 1))
    sd = np.sqrt((weights * (variances + (means - mean) ** 2)).sum(axis=(0, 1)))
    post = jb.fit(likelihoods.Normal(y, 1), dist.Normal, covariates=z, spread="x1").posterior()
    assert abs((post.mean - mean) / sd).max() < 0.1
    np.testing.assert_allclose(post.sd, sd, rtol=0.1)


@pytest.mark.end_to_end
def test_a_spread_is_traced_and_differentiated(x64):
    def slope(y):
        fit = jb.fit(likelihoods.Normal(y, 0.3), dist.Normal, method="ml", covariates=KNOWN, spread="z")
        return fit.params["spread_coefficients"][0]

    y = np.random.default_rng(1).normal(0, np.exp(Z / 2))
    value, gradient = jax.jit(jax.value_and_grad(slope))(y)
    assert value == pytest.approx(slope(y))
    assert gradient @ W**3 == pytest.approx(
        (slope(y + 1e-4 * W**3) - slope(y - 1e-4 * W**3)) / 2e-4, abs=1e-6
    )


def test_a_table_predicts_a_new_groups_spread():
    rows = pl.DataFrame(
        KNOWN | {"estimate": np.random.default_rng(1).normal(0, np.exp(Z / 2)), "se": np.full(150, 0.1)}
    )
    narrow, wide = (jb.shrink(rows, "normal", spread="z", at={"z": z}) for z in (40, 60))
    assert wide.table["posterior_sd"][-1] / narrow.table["posterior_sd"][-1] == pytest.approx(np.e, rel=0.25)
    assert "slopes of the log of its square" in wide.summary


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trend": "z"}, "there are none"),
        ({"covariates": KNOWN, "spread": "v"}, "'v' is not among the covariates, which are w, z"),
        ({"covariates": KNOWN, "spread": "z", "method": "reml"}, "by bayes or ml"),
        ({"covariates": {"g": np.where(W > 0, "a", "b")}, "trend": "g"}, "needs a number for each row"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jb.fit(likelihoods.Normal(W + Z, 1), dist.Normal, **options)
