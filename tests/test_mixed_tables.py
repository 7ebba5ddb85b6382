"""Mixed models through `shrink` and the command line."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from mixed_reference import crossed, fit
from polars.testing import assert_frame_equal
from reference import CASES
from scipy import stats

import jaxbayes as jb
from jaxbayes.tables.input import files

Y, COLUMNS = crossed()
TABLE = pl.DataFrame({"y": Y} | COLUMNS | {"f": np.resize(["r", "p", "q"], len(Y))})
FORMULA = "y ~ x + f + (1 | a) + (1 | b)"
ESTIMATES = ["posterior_mean", "posterior_sd"]


def shrunk(table=TABLE, formula=FORMULA, **options):
    return jb.shrink(table, "normal", formula=formula, **{"method": "reml"} | options)


@pytest.mark.parametrize("name", ["dyestuff_boundary", "konstantopoulos", "penicillin"])
def test_the_cases_from_their_files(command, name):
    case = json.loads((CASES / f"mixed_{name}" / "expected.json").read_text())
    flags = [f"--column={role}={column}" for role, column in case["columns"].items()]
    data, values = CASES / f"mixed_{name}" / "data.csv", case["values"]["reml"]
    table, summary = command(
        "fit", data, "--model", "normal", "--formula", case["formula"], "--method", "reml", *flags
    )
    assert f"{values['log_likelihood']:.4f}" in summary
    assert ("a variance is 0" in summary) == ("boundary" in name)
    assert table.columns[:4] == ["factor", "level", "term", "raw"]
    for factor, effects in values.get("effects", {}).items():
        own = table.filter(factor=factor)
        assert own["level"].to_list() == effects["levels"]
        np.testing.assert_allclose(own["posterior_mean"], np.ravel(effects["values"]), atol=1e-5)


def test_a_categorical_sets_the_reference_level():
    frame = pd.read_csv(CASES / "mixed_orthodont" / "data.csv")
    frame["Sex"] = pd.Categorical(frame["Sex"], ["Male", "Female"])
    table, found = shrunk(frame, "distance ~ age * Sex + (1 + age | Subject)")
    assert found.coefficient_names == ["(Intercept)", "age", "SexFemale", "age:SexFemale"]
    assert found.coefficients[2] == pytest.approx(1.03210227273)
    assert table["term"].tolist() == ["(Intercept)", "age"] * 27


def test_an_effect_is_its_raw_estimate_times_its_credibility():
    table, found = shrunk(formula="y ~ x + (1 | a)")
    gaps = TABLE.select("a", gap=pl.col("y") - found.coefficients[0] - found.coefficients[1] * pl.col("x"))
    np.testing.assert_allclose(table["raw"], gaps.group_by("a").mean().sort("a")["gap"])
    np.testing.assert_allclose(table["raw"] * table["credibility"], table["posterior_mean"])
    assert table["weight"].to_list() == [10] * 12


def test_weights_a_log_response_and_incomplete_rows():
    weights = np.resize([1, 4, 0, 2], len(Y))
    table = TABLE.with_columns(pl.col("y").exp(), w=weights, x=pl.when(pl.int_range(120) != 1).then("x"))
    result = shrunk(table, "log(y) ~ x + (1 | a)", columns={"weight": "w"})
    kept = (weights > 0) & (np.arange(120) != 1)
    expected = fit(Y[kept], "x + (1 | a)", TABLE.filter(kept), se=weights[kept] ** -0.5, fit_noise=True)
    assert result.fit.log_likelihood == pytest.approx(expected.log_likelihood)
    assert "89 rows" in result.summary
    assert "1 of the input's rows had a missing value" in result.summary


@pytest.mark.parametrize("method", ["reml", "bayes"])
def test_a_saved_fit_predicts_known_and_unseen_levels(command, tmp_path, monkeypatch, method):
    TABLE.write_csv(data := tmp_path / "data.csv")
    flags = ["--model", "normal", "--formula", FORMULA, "--method", method, "--per-row"]
    own, _ = command(
        "fit", data, *flags, "--save", saved := tmp_path / "fit.json", "--plot", tmp_path / "a.png"
    )
    monkeypatch.setattr(files, "BATCH_ROWS", 50)
    assert_frame_equal(command("apply", saved, data)[0], own)
    new = pl.DataFrame({"a": [3.0, 99, 99], "b": [2, 2, 77], "x": 0.5, "f": "q"})
    found, whole = jb.load(saved).apply(new), shrunk(method=method).fit
    rows = whole.predict(new)
    np.testing.assert_allclose(found[ESTIMATES].to_numpy().T, [rows.mean, rows.sd])
    assert found["posterior_sd"].is_sorted()
    repeats = stats.norm(rows.mean, np.hypot(rows.sd, whole.residual_sd))
    np.testing.assert_allclose(
        found["predictive_lower", "predictive_upper"].to_numpy().T, repeats.interval(0.95)
    )
    with pytest.raises(ValueError, match="the fit has no level 'z' of f"):
        jb.load(saved).apply(new.with_columns(f=pl.lit("z")))


def test_a_nested_level_is_known_only_under_its_parent():
    table = TABLE.with_columns(pl.col("b") % 2)
    result = shrunk(table, "y ~ (1 | a/b)")
    found = result.apply(pl.DataFrame({"a": [0, 0], "b": [1, 5]}))["posterior_mean"]
    effects = dict(result.table["level", "posterior_mean"].iter_rows())
    np.testing.assert_allclose(
        found - result.fit.coefficients[0] - effects["0"], [effects["1:0"], 0], atol=1e-12
    )


def test_a_fit_of_arrays_can_be_saved_and_a_result_pickled(tmp_path):
    result = pickle.loads(pickle.dumps(shrunk(formula="y ~ x + (x | a) + (1 | b)")))
    jb.save(result.fit, tmp_path / "fit.json")
    np.testing.assert_allclose(
        jb.load(tmp_path / "fit.json").predict(TABLE).sd, result.apply(TABLE)["posterior_sd"]
    )
    assert len(jb.plot(result).axes) == 9


def test_a_file_of_format_1_keeps_its_numbers():
    """This file must never be written anew."""
    growth = pl.read_csv(CASES / "mixed_orthodont" / "data.csv")
    saved = jb.load(Path(__file__).parent / "saved" / "mixed" / "orthodont.json")
    fresh = shrunk(growth, "distance ~ age * Sex + (1 + age | Subject)").apply(growth)
    assert_frame_equal(saved.apply(growth), fresh, rel_tol=1e-5)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("factors", 0, "prior"), [-1.0], r"factors\[0\].prior must be free of negative variances"),
        (("factors", 1, "means"), [0.0], r"factors\[1\].means must be 7 numbers"),
        (("factors", 0, "name"), "c", "a factor of the formula"),
        (("ties", 0, "factors"), [0, 2], "two rising places"),
        (("residual_variance",), -1, "must be positive"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, path, value, message):
    document = part = shrunk().document
    for key in ("fit", *path[:-1]):
        part = part[key]
    part[path[-1]] = value
    (tmp_path / "fit.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match=message):
        jb.load(tmp_path / "fit.json")


def test_each_slice_gets_its_own_fit():
    parts = [
        TABLE.with_columns(part=0),
        TABLE.with_columns(part=1, a=0 * pl.col("a")),
        TABLE.with_columns(-pl.col("y"), part=2),
    ]
    result, alone = shrunk(table := pl.concat(parts), by="part"), shrunk()
    assert_frame_equal(result.table.filter(part=0).drop("part"), alone.table)
    assert result.table.filter(part=1)["status"].to_list() == ["invalid"]
    assert "part 1 has no fit: a has only one level" in result.summary
    rows = result.apply(table)
    assert_frame_equal(shrunk(table, by="part", per_row=True).table, rows)
    np.testing.assert_allclose(rows["expected"][240:], -alone.apply(TABLE)["expected"])
    assert len(jb.plot(result).axes) == 6


def test_an_empty_cell_costs_an_interaction_one_column():
    result = shrunk(
        TABLE.filter((pl.col("f") != "r") | (pl.col("b") % 2 == 0)).with_columns(pl.col("b") % 2),
        "y ~ f * factor(b) + (1 | a)",
    )
    assert "were left out: fr:factor(b)1" in result.summary


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TABLE, {"formula": "~ (1 | a)"}, "needs a response"),
        (TABLE, {"formula": "y ~ xx + (1 | a)"}, "no column 'xx' .did you mean 'x'.*correct the formula"),
        (TABLE, {"formula": "f ~ (1 | a)"}, "row 1, column 'f': 'r' is not a number"),
        (TABLE, {"formula": "x ~ I(x) + (1 | a)"}, "fit the response exactly"),
        (TABLE, {"formula": "y ~ (x - 1) + (1 | a)"}, "drop the intercept outside the brackets"),
        (TABLE, {"formula": "y ~ (0 + x) + (1 | a)"}, "drop the intercept outside the brackets"),
        (TABLE, {"formula": "y ~ (1 | a) - (1 | b)"}, "can only be added"),
        (TABLE, {"formula": "y ~ (1 | a) - offset(x)"}, "can only be added"),
        (TABLE.with_columns(x=pl.col("b").cast(pl.Date)), {}, r"'x' holds dates.*factor\(x\)"),
        (TABLE.with_columns(x=pl.duration(days="b")), {}, "'x' holds dates or times"),
        (TABLE, {"prior": "adaptive"}, "is not a prior"),
        (TABLE, {"hyperprior": "flat"}, "with a formula takes no `hyperprior`"),
        (TABLE, {"covariates": "a"}, "must be one of its terms"),
        (TABLE.with_columns(weight=70), {}, "column 'weight' is ambiguous"),
        (TABLE.with_columns(se=1), {"columns": {"weight": 2}}, "a weight or a known se, not both"),
        (TABLE.with_columns(se=-1), {}, "row 1, column 'se': se must be non-negative"),
        (TABLE.with_columns(a=pl.lit("")), {}, "row 1, column 'a': the label is empty"),
    ],
)
def test_mistakes_are_named(table, options, message):
    with pytest.raises(ValueError, match=message):
        shrunk(table, **options)


@pytest.mark.parametrize("cell", [("p", 0), ("q", 1), ("r", 1)])
def test_a_row_in_an_empty_cell_gets_no_prediction(command, tmp_path, cell):
    table = TABLE.with_columns(k=pl.col("b") % 2)
    is_empty = (table["f"] == cell[0]) & (table["k"] == cell[1])
    result = shrunk(table.filter(~is_empty), "y ~ x + f * factor(k) + (1 | a)")
    jb.save(result, tmp_path / "fit.json")
    table.write_csv(tmp_path / "new.csv")
    rows, summary = command("apply", tmp_path / "fit.json", tmp_path / "new.csv")
    assert rows["posterior_mean"].is_null().to_list() == is_empty.to_list()
    assert (rows["status"] == "no_data").to_list() == is_empty.to_list()
    assert "that had no data get no estimate" in summary
    assert "missing value" not in summary


def test_a_category_without_data_is_not_the_reference():
    result = shrunk(TABLE.with_columns(y=pl.when(pl.col("f") != "p").then("y")), per_row=True)
    expected = shrunk(TABLE.filter(pl.col("f") != "p")).fit
    assert result.fit.coefficient_names == ["(Intercept)", "x", "fr"]
    np.testing.assert_allclose(result.fit.coefficients, expected.coefficients)
    assert result.table["posterior_mean"].is_null().to_list() == (TABLE["f"] == "p").to_list()


def test_an_offset_counts_once():
    found = shrunk(formula="y ~ offset(x) + offset(x) + (1 | a)").fit
    assert found.coefficients[0] == pytest.approx((TABLE["y"] - TABLE["x"]).mean())  # as a is balanced


def test_truth_values_are_labels():
    table = TABLE.with_columns(late=pl.col("x") > 0)
    result = shrunk(table, "y ~ 0 + late + (1 | a)")
    words = shrunk(table.with_columns(late=pl.col("late").cast(pl.String)), "y ~ 0 + late + (1 | a)")
    assert result.fit.coefficient_names == ["lateFALSE", "lateTRUE"]
    np.testing.assert_allclose(result.fit.coefficients, words.fit.coefficients)
    np.testing.assert_allclose(result.fit.predict(table).mean, words.apply(table)["posterior_mean"])
    np.testing.assert_allclose(result.apply(table)["posterior_mean"], words.apply(table)["posterior_mean"])


@pytest.mark.parametrize("kind", [pl.Date, pl.Datetime("ms"), pl.Datetime("ns")])
def test_dates_name_the_same_levels_in_any_type(kind):
    dates = TABLE.with_columns(pl.col("a").cast(pl.Date))
    times, expected = dates.with_columns(pl.col("a").cast(pl.Datetime("us"))), shrunk().apply(TABLE)
    for found in (shrunk(times).fit, fit(Y, FORMULA, times, fit_noise=True)):
        rows = found.predict(dates.with_columns(pl.col("a").cast(kind)))
        np.testing.assert_allclose(rows.sd, expected["posterior_sd"], rtol=1e-6)
    with pytest.raises(ValueError, match="'a' holds dates or times"):
        fit(Y, "a + (1 | b)", times)


def test_categories_that_are_floats_keep_their_order():
    frame = TABLE.to_pandas().assign(k=pd.Categorical(np.resize([1.0, 2.0, 3.0], len(Y)), [3.0, 1.0, 2.0]))
    formula = "y ~ factor(k) + (1 | a)"
    for found in (shrunk(frame, formula).fit, fit(Y, formula, frame)):
        assert found.coefficient_names == ["(Intercept)", "factor(k)1", "factor(k)2"]


def test_a_label_that_may_mean_missing_is_pointed_out():
    assert (
        "In column 'f', NA counts as a label"
        in shrunk(TABLE.with_columns(pl.col("f").replace("q", "NA"))).summary
    )
    assert "counts as a label" not in shrunk().summary
    assert "'P ' and 'p' look alike" in shrunk(TABLE.with_columns(pl.col("f").replace("q", "P "))).summary


def test_effects_that_stand_in_for_the_intercept_converge():
    growth = pl.read_csv(CASES / "mixed_orthodont" / "data.csv").with_columns(pl.col("distance") + 100)
    found = shrunk(growth, "distance ~ 0 + age + (age | Subject)").fit
    assert found.status == 0
    assert found.log_likelihood == pytest.approx(-313.401400836, abs=1e-5)  # lme4's


def test_effects_as_ratios_and_their_threshold_stay_out_of_a_saved_fit():
    """The logs are a balanced ANOVA with the mean 6, and effects of 0 and ±4 that keep 15/16."""
    rows = pl.DataFrame({"y": np.exp([1.0, 3, 5, 7, 9, 11]), "g": [*"aabbcc"]})
    options = {"formula": "log(y) ~ (1 | g)", "method": "reml"}
    result = jb.shrink(rows, "normal", log=True, threshold=1, **options)
    np.testing.assert_allclose(result.table["posterior_mean"], np.exp([-3.75, 0, 3.75]), rtol=1e-5)
    assert result.table["exceeds"][1] == pytest.approx(0.5)
    assert f"{np.exp(6):.5g}" in result.summary
    assert result.apply(rows).equals(jb.shrink(rows, "normal", **options).apply(rows))
    with pytest.raises(ValueError, match=r"needs log\(y\) ~"):
        jb.shrink(rows, "normal", log=True, formula="y ~ (1 | g)")
    with pytest.raises(ValueError, match="are not logs"):
        jb.shrink(rows, "normal", log=True, per_row=True, **options)
