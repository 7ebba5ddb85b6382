"""The credibility and multivariate models, from a table to a result."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from reference import CASES, load

import jaxbayes as jb
from jaxbayes import cli


def read(name):
    return pl.read_csv(CASES / name / "data.csv")


CLAIMS, BERKEY = read("hierarchical_hachemeister"), read("multivariate_berkey")


def test_shuffled_rows_with_text_labels_and_rows_of_no_weight():
    case = load("buhlmann_straub_hachemeister")
    empty = CLAIMS.head(3).with_columns(group=pl.Series([1, 2, 6]), weight=pl.lit(0, pl.Int64))
    table = pl.concat([CLAIMS, empty]).sample(fraction=1, shuffle=True, seed=0).cast({"group": pl.String})
    result, fit = jb.shrink(table, "credibility")
    assert result["group"].equals(table["group"].unique(maintain_order=True))
    np.testing.assert_array_equal(fit.posterior().mean, result["posterior_mean"])
    result, expected = result.sort("group"), case.values["unbiased"]
    case.check(result["posterior_mean"], [*expected["premium"], expected["collective_mean"]])
    case.check(result["plugin_sd"][:5] ** 2, expected["mse_estimated_mean"])
    assert result["status"].to_list() == ["ok"] * 5 + ["no_data"]


def test_a_file_without_adjusted_variances_gives_plug_in_intervals():
    case, columns = (
        load("buhlmann_straub_hachemeister"),
        {role: role for role in ("group", "value", "weight")},
    )
    result = jb.load(Path(__file__).parent / "saved/credibility.json").apply(CLAIMS, columns=columns)
    case.check(result["posterior_sd"] ** 2, case.values["unbiased"]["mse_estimated_mean"])
    case.check((result["upper"] - result["lower"]) / result["posterior_sd"], 2 * 1.959963984540054)
    case.check((result["upper"] + result["lower"]) / 2, case.values["unbiased"]["premium"])


@pytest.mark.parametrize(
    "options", [{}, {"nest": "sector"}, {"covariates": "period", "at": {"period": 13}}], ids=str
)
def test_a_saved_fit_keeps_its_intervals(options, tmp_path):
    result = jb.shrink(CLAIMS, "credibility", level=0.9, **options)
    jb.save(result, tmp_path / "fit.json")
    assert_frame_equal(jb.load(tmp_path / "fit.json").apply(CLAIMS), result.table, rel_tol=1e-10)
    own, rows = (
        (result.fit.predict(13), slice(2, None, 3))
        if "at" in options
        else (result.fit.posterior(), slice(None))
    )
    np.testing.assert_allclose(result.table["lower", "upper"][rows].to_numpy().T, own.interval(0.9))

    document = json.loads((tmp_path / "fit.json").read_text())
    document["fit"]["adjusted"]["within_df"] = 0
    (tmp_path / "fit.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match=r"fit\.adjusted\.within_df must be at least"):
        jb.load(tmp_path / "fit.json")


def test_a_label_counts_only_within_its_parent():
    case = load("hierarchical_hachemeister")
    table = CLAIMS.with_columns(
        group=pl.col("group").replace_strict({1: "a", 2: "a", 3: "b", 4: "b", 5: "c"})
    )
    result, _ = jb.shrink(table, "credibility", nest="sector")
    expected = case.values["buhlmann_gisler"]["premium"]
    assert result.columns[:3] == ["sector", "group", "raw"]
    case.check(result["posterior_mean"], expected["group"])
    case.check(result["prior_mean"], np.array(expected["sector"])[[0, 1, 0, 1, 1]])
    case.check(result["sector_level_premium"], result["prior_mean"])


def test_a_regression_has_a_row_per_term():
    case = load("regression_hachemeister")
    result, _ = jb.shrink(
        CLAIMS, "credibility", covariates=["period"], intercept="barycentre", at={"period": 13}
    )
    expected = case.values["barycentre_unbiased"]
    assert result["term"].to_list() == ["intercept", "period", "prediction"] * 5
    case.check(
        result["posterior_mean"], np.column_stack([expected["coefficients"], expected["prediction"]]).ravel()
    )


def test_totals_are_divided_by_their_weights():
    case = load("buhlmann_straub_hachemeister")
    totals = CLAIMS.select("group", "weight", paid=pl.col("value") * pl.col("weight"))
    result = jb.shrink(totals, "credibility", columns={"total": "paid"})
    case.check(result.table["posterior_mean"], case.values["unbiased"]["premium"])
    for again in (result.apply(totals), result.apply(CLAIMS, columns={"value": "value"})):
        case.check(again["posterior_mean"], case.values["unbiased"]["premium"])


def test_a_tariff_column_is_the_prior_mean():
    result, _ = jb.shrink(CLAIMS.with_columns(tariff=1000 * pl.col("sector")), "credibility")
    assert result["prior_mean"].to_list() == [1000, 2000, 1000, 2000, 2000]


def test_the_summary_shows_the_variance_before_truncation(tmp_path, capsys, monkeypatch):
    (tmp_path / "data.csv").write_text("group,value\na,0\na,4\nb,1\nb,5\n")
    assert cli.main(["fit", str(tmp_path / "data.csv"), "--model", "credibility"]) == 0
    summary = capsys.readouterr().out
    assert "group: variance 0 (before truncation -3.5)" in summary
    assert "There is no weight column" in summary


@pytest.mark.parametrize(
    "table",
    [
        BERKEY,
        BERKEY.reverse(),
        BERKEY.with_columns(outcome=pl.col("outcome").replace_strict({1: "x", 2: "y"})),
        BERKEY.with_columns(outcome=pl.col("outcome").replace_strict({1: "X", 2: "y"}))
        .rename({"cov_1": "cov_X", "cov_2": "cov_y"})
        .reverse(),
    ],
    ids=["numbered", "reversed", "by_place", "by_name"],
)
def test_covariance_columns_find_their_outcomes(table):
    case, result = (
        load("multivariate_berkey"),
        jb.shrink(table, "multivariate", method="ml").table.sort("group", "outcome"),
    )
    case.check(result["posterior_mean"], np.ravel(case.values["posterior_mean"]))
    case.check(result["posterior_sd"], np.ravel(case.values["posterior_sd"]))
    case.check(result["credibility"], np.diagonal(case.values["credibility_matrix"], 0, 1, 2).ravel())


def test_an_outcome_without_a_row_still_gets_a_posterior():
    result, fit = jb.shrink(
        BERKEY[:-1].drop("cov_1", "cov_2"), "multivariate", method="ml", columns={"se": 0.05}
    )
    (mean, other), between = fit.prior.loc, fit.prior.covariance
    assert (result["raw"][-1], result["weight"][-1]) == (None, 0)
    assert result["posterior_mean"][-1] == pytest.approx(
        other + between[0, 1] / (between[0, 0] + 0.05**2) * (0.56 - mean)
    )


@pytest.mark.parametrize(
    ("table", "model", "options", "message"),
    [
        (
            CLAIMS.with_columns(weight=-pl.col("weight")),
            "credibility",
            {},
            "row 1, column 'weight': weight must",
        ),
        (CLAIMS.with_columns(tariff="period"), "credibility", {}, "row 2, column 'tariff': 2.0 differs"),
        (CLAIMS.drop("weight"), "credibility", {"columns": {"total": "value"}}, "no column 'weight'"),
        (CLAIMS, "credibility", {"columns": {"total": "value", "weight": 0}}, "but its weight is 0"),
        (CLAIMS, "credibility", {"nest": "sectr"}, "did you mean 'sector'.*nest=NAME"),
        (CLAIMS, "credibility", {"nest": "sector", "covariates": "period"}, "takes no `nest`"),
        (
            CLAIMS,
            "credibility",
            {"covariates": "sector", "intercept": "barycentre"},
            "must vary within groups",
        ),
        (CLAIMS, "credibility", {"covariates": "period", "at": {"period": "x"}}, "must be a finite number"),
        (CLAIMS, "credibility", {"intercept": "origin"}, "`intercept` needs `covariates`"),
        (CLAIMS, "credibility", {"method": "ml"}, "not a method for the credibility model"),
        (BERKEY, "multivariate", {"nest": "group"}, "takes no `nest`"),
        (BERKEY.drop("cov_2"), "multivariate", {}, "need the columns cov_1, cov_2"),
        (BERKEY.drop("cov_1", "cov_2"), "multivariate", {}, "has neither"),
        (pl.concat([BERKEY, BERKEY[:1]]), "multivariate", {}, "row 11, column 'outcome': its group already"),
        (
            BERKEY.with_columns(cov_1=pl.col("cov_1") * 2),
            "multivariate",
            {},
            "group 1: the covariance must be symmetric",
        ),
    ],
)
def test_mistakes_are_named(table, model, options, message):
    with pytest.raises(ValueError, match=message):
        jb.shrink(table, model, **options)
