"""Two-stage priors, covariates and learned priors, from a table."""

from unittest.mock import Mock

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from matplotlib.figure import Figure
from reference import CASES, load

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes.tables.estimators import posteriors

BCG = pl.read_csv(CASES / "normal_bcg_latitude/data.csv")


def test_a_half_cauchy_hyperprior(command):
    case = load("bayes_normal_eight_schools")
    values = case.values["half_cauchy"]
    flags = ["--model", "normal", "--hyperprior", "half-cauchy", "--hyperprior-scale", "5"]
    result, summary = command("fit", CASES / "bayes_normal_eight_schools/data.csv", *flags)
    for column in ("posterior_mean", "posterior_sd"):
        case.check(result[column], values[column])
    weight = result["credibility"]
    case.check(weight * result["raw"] + (1 - weight) * result["prior_mean"], values["posterior_mean"])
    assert "blup_se" not in result.columns
    for figure in (f"{values['log_marginal_likelihood']:.4f}", f"median {values['tau_median']:.5g}"):
        assert figure in summary
    assert f" {values['mu_mean']:.5g}  ({values['mu_sd']:.5g})" in summary


def test_meta_regression(command):
    case = load("normal_bcg_latitude")
    values, flags = case.values["reml"], ["--model", "normal", "--method", "reml", "--covariate", "x"]
    result, summary = command("fit", CASES / "normal_bcg_latitude/data.csv", *flags)
    for column in ("posterior_mean", "blup_se"):
        case.check(result[column], values[column])
    case.check(result["prior_mean"], np.polyval(values["coefficients"][::-1], BCG["x"].to_numpy()))
    assert f"{values['coefficients'][1]:.5g}  ({values['coefficient_se'][1]:.5g})" in summary


def test_a_prediction_is_metafors(command):
    """The figures are from rma(yi, vi, mods = ~ablat) and its predict(newmods = 30), in metafor 4.8.0."""
    flags = ["--model", "normal", "--method", "reml", "--covariate", "x", "--at", "x=30"]
    result, summary = command("fit", CASES / "normal_bcg_latitude/data.csv", *flags)
    assert (result.height, result["group"][-1]) == (14, "(new)")
    np.testing.assert_allclose(
        result[-1]["posterior_mean", "lower", "upper"],
        [[-0.62158354034, -1.202277959, -0.04088912172]],
        rtol=1e-6,
    )
    assert "-0.043204 to -0.014999" in summary
    assert "13 groups" in summary


def test_bayes_is_the_default_and_can_be_plotted():
    for covariates, panels in (((), 4), ("x", 3)):
        table, fit = jb.shrink(BCG, "normal", covariates=covariates)
        assert fit.method == "bayes"
        np.testing.assert_allclose(fit.posterior().mean, table["posterior_mean"])
        assert len(jb.plot(table, fit, figure=Figure()).axes) == panels


def test_categories_are_words_or_declared_and_pooled_rows_share_them():
    zones = BCG.with_columns(zone=pl.when(pl.col("x") > 35).then(7).otherwise(3))
    halves = pl.concat([zones.with_columns(se=pl.col("se") * 2**0.5)] * 2)
    worded = zones.with_columns(zone=pl.format("z{}", "zone"))
    declared = jb.shrink(halves, "normal", method="reml", categorical="zone")
    np.testing.assert_allclose(declared.apply(zones[::-1])["prior_mean"], declared.table["prior_mean"][::-1])
    fits = [declared.fit, jb.shrink(worded, "normal", method="reml", covariates="zone").fit]
    assert [fit.coefficient_names[1] for fit in fits] == ["zone=3", "zone=z3"]
    for fit in fits:
        weights = 1 / (BCG["se"].to_numpy() ** 2 + fit.params["scale"] ** 2)
        design = sm.add_constant((zones["zone"] == 3).to_numpy() * 1.0)
        np.testing.assert_allclose(
            fit.coefficients, sm.WLS(BCG["estimate"].to_numpy(), design, weights).fit().params
        )


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ("a,1,1,5\nb,2,1,6\na,3,1,7", "--covariate x", "row 4, column 'x': 7.0 differs"),
        ("a,1,1,5\nb,2,1,NA", "--covariate x", "row 3, column 'x': a covariate must be a finite"),
        ('a,1,1,5\nb,2,1,"1,5"', "--covariate x", "'1,5' is not a number"),
        ("a,1,1,5\nb,2,1,1O", "--covariate x", "row 3, column 'x': '1O' is not a number, unlike others"),
        ("a,1,1,u\nb,2,1,6", "--covariate x", "use --categorical x"),
        ("a,1,1,5", "--covariate x --predict", "--at needs one value for each covariate: x"),
        ("a,1,1,5\na,1,1,6", "--keep x", "row 3, column 'x': '6' differs"),
        ("a,1,1,-5", "--column variance=x", "row 2, column 'x': variance must be non-negative"),
        ("a,1,1,-5", "--column t=x", "-5.0 and the estimate differ in sign"),
        ("a,1,1,5", "--column t=x --column se=se", "for se or for t, not both"),
        ("a,1,1,5", "--covariate x --prior cauchy", "needs the normal prior"),
        ("a,1,1,5", "--hyperprior half-normal", "--hyperprior-scale goes with"),
        ("a,1,1,5", "--hyperprior flat --hyperprior-scale 2", "--hyperprior-scale goes with"),
        ("a,1,1,5", "--hyperprior flat --method ml", "is for --method bayes"),
        ("a,1,1,u\nb,2,1,u", "--covariate x", "covariate x is the same in every row"),
        ("a,1,1,5", "--mode 1", "--mode is for --prior point-normal or"),
        ("a,1,1,0.5", "--column frequency=x", "row 2, column 'x': 0.5 is not a count"),
        ("a,1,1,5\na,1,1,5", "--column df=x", "row 3, column 'group': rows that have a df cannot be pooled"),
        ("a,1,1,5", "--column df=x --method reml", "reml needs normal noise"),
    ],
)
def test_mistakes(command, tmp_path, rows, flags, message):
    (tmp_path / "a.csv").write_text(f"group,estimate,se,x\n{rows}\n")
    assert message in command("fit", tmp_path / "a.csv", "--model", "normal", *flags.split())[1]


def test_adaptive_shrinkage_ranks_only_the_real_rows(command):
    case = load("ash_simulated")
    values, flags = case.values["uniform"], ["--prior", "adaptive", "--null-penalty", "0", "--threshold", "0"]
    result, _ = command(
        "fit", CASES / "ash_simulated/data.csv", "--model", "normal", "--method", "ml", *flags
    )
    for column in ("posterior_mean", "lfsr", "lfdr"):
        case.check(result[column], values[column])
    for column, rate in (("s_value", "lfsr"), ("q_value", "lfdr")):
        rates = np.array(values[rate])
        case.check(result[column], [rates[rates <= x].mean() for x in rates])
    positive = result.filter(pl.col("posterior_mean") > 0)
    case.check(positive["exceeds"], 1 - positive["lfsr"])


def test_a_frequency_is_a_repeated_row():
    counts = np.arange(13) % 3 + 1
    once, _ = jb.shrink(BCG.with_columns(n=counts), "normal", prior="adaptive", columns={"frequency": "n"})
    repeated, _ = jb.shrink(BCG[np.repeat(np.arange(13), counts)].drop("group"), "normal", prior="adaptive")
    shown = ["posterior_mean", "s_value", "q_value"]
    np.testing.assert_allclose(once[shown], repeated[np.cumsum(counts) - 1][shown], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "method", "prior"),
    [
        ({}, "bayes", dist.Normal),
        ({"method": "ml"}, "ml", dist.Normal),
        ({"prior": "point-laplace", "mode": 2}, "bayes", dist.PointLaplace(mode=2)),
        ({"prior": "point-normal", "fit_mode": True}, "bayes", dist.PointNormal(fit_mode=True)),
    ],
)
def test_student_noise_and_layouts_reach_the_fit(monkeypatch, options, method, prior):
    """Each of these is slow to compile, and the fits have tests of their own."""
    monkeypatch.setattr(posteriors, "fit", fit := Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        jb.shrink(BCG, "normal", columns={"df": "x"}, **options)
    (data, asked), keywords = fit.call_args
    assert (repr(asked), keywords["method"]) == (repr(prior), method)
    found = np.hstack([data.y, data.noise.scale, data.noise.df])
    np.testing.assert_array_equal(found[:13], BCG["estimate", "se", "x"])
