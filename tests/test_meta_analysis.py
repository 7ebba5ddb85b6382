"""The meta-analyst's report, against metafor and brute force."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy import optimize, stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

PATH = Path(__file__).parents[1] / "configs/data/bcg_escalc.csv"
BCG = pl.read_csv(PATH)
Y, V = BCG["yi", "vi"].to_numpy().T
METAFOR = json.loads((Path(__file__).parent / "cases/meta_analysis.json").read_text())
FLAGS = "--model", "normal", "--column", "estimate=yi", "--column", "variance=vi"


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("case", ["reml", "latitude", "ml", "boundary"])
def test_the_report_equals_metafors(case):
    fit = jb.fit(
        likelihoods.Normal(Y, np.sqrt(V + 0.6 * (case == "boundary"))),
        dist.Normal,
        method="ml" if case == "ml" else "reml",
        covariates={"ablat": BCG["ablat"]} if case == "latitude" else None,
    )
    for kind in "wald", "knapp_hartung":
        report = jb.meta_analysis(fit, knapp_hartung=kind != "wald")
        for name, expected in (METAFOR[case][kind] | METAFOR[case]["both"]).items():
            close(getattr(report, name), expected)
    for name, expected in METAFOR[case]["influence"].items():
        close(getattr(report.influence, name), expected)


def test_bayes_reports_the_posterior():
    report = jb.meta_analysis(jb.fit(likelihoods.Normal(Y, V**0.5), dist.Normal, hyperprior="flat"), 0.9)
    tau = np.arange(0.0005, 12, 0.001)
    weights = 1 / (V + tau[:, None] ** 2)
    mean, error = weights @ Y / weights.sum(1), weights.sum(1) ** -0.5
    masses = error * stats.norm.pdf(Y, mean[:, None], weights**-0.5).prod(1)
    masses /= masses.sum()

    def quantile(probability, sd):
        return optimize.brentq(lambda x: masses @ stats.norm.cdf(x, mean, sd) - probability, -9, 9)

    for found, sd in (report.pooled, error), (report.prediction, np.hypot(error, tau)):
        np.testing.assert_allclose(found, [masses @ mean, quantile(0.05, sd), quantile(0.95, sd)], atol=1e-5)
    np.testing.assert_allclose(
        report.tau, np.interp([0.5, 0.05, 0.95], masses.cumsum(), tau + 0.0005), atol=1e-4
    )


def test_frequencies_empty_rows_and_units_change_nothing():
    repeated = jb.meta_analysis(
        jb.fit(likelihoods.Normal([*Y, Y[0]], np.sqrt([*V, V[0]])), dist.Normal, method="reml")
    )
    data = likelihoods.Normal(1e-8 * np.append(Y, np.nan), 1e-8 * np.append(V, 1) ** 0.5)
    counted = jb.meta_analysis(jb.fit(data, dist.Normal, method="reml", weights=[2] + [1] * 13))
    close(1e8 * np.array([counted.tau, counted.prediction]), [repeated.tau, repeated.prediction])
    close([counted.q, *counted.i_squared], [repeated.q, *repeated.i_squared])
    close(counted.influence.deleted_residual, [*repeated.influence.deleted_residual[:-1], np.nan])


def test_the_command_line_gives_the_report_and_the_influence(command):
    table, summary = command("fit", PATH, *FLAGS, "--method", "reml", "--influence")
    for text in "-1.1084 to -0.32062", "0.346 to 1.0543", "I^2 = 92.22%", "Q = 152.23", "-1.8667 to 0.43763":
        assert text in summary
    for name, expected in METAFOR["reml"]["influence"].items():
        close(table[name], expected)
    assert "needs the normal prior" in command("fit", PATH, *FLAGS, "--prior", "laplace", "--influence")[1]


def test_ratios_and_slices_get_their_influence():
    rows = pl.concat(BCG.select(estimate=pl.col("yi").exp(), se=V**0.5, outcome=pl.lit(x)) for x in "ab")
    table = jb.shrink(rows, "normal", log=True, by="outcome", influence=True).table
    close(table["pooled_without"], np.exp(METAFOR["reml"]["influence"]["pooled_without"] * 2))


def test_other_fits_are_refused():
    data = likelihoods.Normal(Y, V**0.5)
    with pytest.raises(ValueError, match="needs a fitted mean"):
        jb.meta_analysis(jb.fit(data, dist.Normal(), fixed="loc", method="ml"))
    with pytest.raises(ValueError, match="more studies than coefficients"):
        jb.meta_analysis(jb.fit(likelihoods.Normal([1.0], 1), dist.Normal, method="ml"))
    with pytest.raises(ValueError, match="is for ml and reml"):
        jb.meta_analysis(fit := jb.fit(data, dist.Normal), knapp_hartung=True)
    with pytest.raises(TypeError, match="with its rows"):
        jb.meta_analysis(fit.predictor)
