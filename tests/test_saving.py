"""Saved fits, `apply` and `by`."""

import copy
import functools
import json
import operator
import sys
import tomllib
from pathlib import Path

import bayes_reference as brute
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from reference import CASES

import jaxbayes as jb
from jaxbayes import cli, likelihoods
from jaxbayes import distributions as dist
from jaxbayes.tables.estimators import batched_fits
from jaxbayes.tables.input import files
from jaxbayes.tables.pipeline.saved import SavedTableFit

SAVED = Path(__file__).parent / "saved"
RESULTS = tomllib.loads((SAVED / "0.2/results.toml").read_text())
BCG = pl.read_csv(CASES / "normal_bcg_latitude/data.csv")
TRIALS = likelihoods.Normal(BCG["estimate"], BCG["se"])


@pytest.mark.parametrize("method", ["bayes", "ml"])
def test_a_plain_fit_applies_as_it_did_before_it_was_saved(tmp_path, method):
    known = {"x": BCG["x"].to_numpy() + 1e9}
    fit = jb.fit(TRIALS, dist.Normal, method=method, covariates=known)
    jb.save(fit, tmp_path / "a.json")
    loaded = jb.load(tmp_path / "a.json")
    np.testing.assert_allclose(loaded.apply(TRIALS, known).sd, fit.apply(TRIALS, known).sd, rtol=1e-10)
    np.testing.assert_allclose(loaded.apply(TRIALS, known).mean, fit.apply(TRIALS, known).mean, rtol=1e-10)
    np.testing.assert_allclose(loaded.coefficients, fit.coefficients, rtol=1e-10)
    jb.save(loaded, tmp_path / "b.json")
    assert (tmp_path / "a.json").read_text() == (tmp_path / "b.json").read_text()
    assert "0.88931" not in (tmp_path / "a.json").read_text()


def test_a_two_stage_file_of_format_1_gives_a_new_row_its_posterior():
    path = SAVED / "two_stage/meta_regression.json"
    row = pl.DataFrame({"trial": "new", "log_risk_ratio": -1.0, "se": 0.3, "latitude": 20})
    found = jb.load(path).apply(row)["posterior_mean", "posterior_sd"]
    # From the version that wrote the file, whose default hyperprior was another.
    np.testing.assert_allclose(found, [[-0.6850625819007, 0.2513521887419]], rtol=1e-9)


@pytest.mark.parametrize("name", RESULTS)
def test_a_file_from_version_0_2_gives_the_numbers_that_it_gave_then(name):
    rows, expected = (pl.read_csv(RESULTS[name][part].encode()) for part in ("rows", "result"))
    found = jb.load(SAVED / f"0.2/{name}.json").apply(rows)
    np.testing.assert_allclose(found[expected.columns], expected, rtol=1e-6)


def test_a_fit_of_arrays_from_version_0_2_knows_its_own_rows():
    y, se = np.array([0, 0.5, -0.5, 0.2, 4]), np.ones(5)
    found = jb.load(SAVED / "0.2/arrays.json").apply(likelihoods.Normal(y, se))
    np.testing.assert_allclose(found.mean, brute.normal(y, se)[1], rtol=1e-6)


def test_a_hierarchy_keeps_its_parents_premiums():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(12), 3)
    value = groups // 3 * 4.0 + rng.normal(size=12)[groups] + rng.normal(size=36)
    rows = pl.DataFrame({"region": groups // 3, "group": groups % 3, "value": value, "tariff": groups / 5})
    result = jb.shrink(rows, "credibility", nest="region")
    assert_frame_equal(result.apply(rows), result.table, rel_tol=1e-12)
    new = result.apply(pl.DataFrame({"region": [3, 9], "group": 5, "value": np.nan, "tariff": 7.0}))
    effect = result.table["region_level_premium"][-1] - 11 / 5
    np.testing.assert_allclose(new["posterior_mean", "region_level_premium"], [[7 + effect] * 2, [7, 7]])


def test_a_history_counts_towards_the_groups_that_stay(command, tmp_path, monkeypatch):
    saved = jb.load(SAVED / "poisson.json")
    past = pl.DataFrame({"pump": [*"abcabc"], "failures": [1, 2, 3, 4, 5, 6], "thousand_hours": 10.0})
    new = pl.DataFrame(
        {"pump": [*"cda"], "failures": [None, 7, 2], "thousand_hours": [8, 4, 5], "site": [*"xyz"]}
    )
    result = saved.apply(new, history=past, keep="site")
    prior = saved.document["fit"]["prior"]
    shape, rate = prior["centre"] / prior["dispersion"], 1 / prior["dispersion"]
    expected = (shape + np.array([9, 7, 7])) / (rate + np.array([20, 4, 25]))
    np.testing.assert_allclose(result["posterior_mean"], expected)
    assert result["pump", "site"].equals(new["pump", "site"])

    monkeypatch.setattr(files, "BATCH_ROWS", 2)
    new.write_csv(tmp_path / "new.csv")
    past.write_parquet(tmp_path / "past.parquet")
    flags = [SAVED / "poisson.json", tmp_path / "new.csv", "--keep", "site", "--history"]
    streamed, summary = command("apply", *flags, tmp_path / "past.parquet")
    assert_frame_equal(streamed, result)
    assert "1 of the history's groups have no new rows" in summary
    assert "would count twice" in command("apply", *flags, f"{tmp_path}/./new.csv")[1]
    past.with_columns(failures=-pl.col("failures")).write_csv(tmp_path / "past.csv")
    assert "row 2 of the history, column 'failures'" in command("apply", *flags, tmp_path / "past.csv")[1]


def test_standard_errors_are_moderated_as_their_squares():
    saved, rows = jb.load(SAVED / "variance.json"), pl.DataFrame({"school": [1], "s": [3.0], "df": [4]})
    prior = saved.document["fit"]["prior"]
    df = 2 / prior["dispersion"]
    moderated = saved.apply(rows, columns={"se": "s"})["moderated_se"].item()
    assert moderated**2 == pytest.approx((df * prior["centre"] + 4 * 9) / (df + 4))


def test_categories_are_matched_by_label():
    saved = jb.load(SAVED / "multinomial.json")
    prior, labels = (saved.document["fit"][name] for name in ("prior", "components"))
    rows = pl.DataFrame({"population": ["new"], "allele": [int(labels[2])], "count": [4]})
    alpha = np.array(prior["centre"]) / prior["dispersion"] + 4 * (np.arange(len(labels)) == 2)
    np.testing.assert_allclose(saved.apply(rows)["posterior_mean"], alpha / alpha.sum())
    with pytest.raises(ValueError, match="row 1, column 'allele': the saved fit has no category 99"):
        saved.apply(rows.with_columns(allele=99))


def damaged(document):
    """Copies that each lack one field of the fit, or have nonsense in it."""
    for name, value in document.items():
        yield {key: x for key, x in document.items() if key != name}
        if value is not None and name != "method":
            yield document | {name: [[1, 2], "x"]}
        if isinstance(value, dict):
            yield from (document | {name: inner} for inner in damaged(value))


@pytest.mark.parametrize(
    "name", ["location", "adaptive", "credibility", "credibility_trend", "two_stage/meta_regression"]
)
def test_damage_is_refused(tmp_path, name):
    document = json.loads((SAVED / f"{name}.json").read_text())
    for fit in damaged(document["fit"]):
        (tmp_path / "a.json").write_text(json.dumps(document | {"fit": fit}))
        with pytest.raises(ValueError, match=r"a\.json is damaged"):
            jb.load(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        ("credibility_trend", ["between", 1, 1], -1.0, "fit.between must be free of negative variances"),
        ("credibility_trend", ["between"], [[1, 2], [2, 1]], "fit.between must be symmetric and positive"),
        ("credibility_trend", ["collective_mse", 0, 1], 900, "fit.collective_mse must be symmetric"),
        ("credibility_trend", ["whitening", 1, 1], 0, "fit.whitening must be invertible"),
        ("normal", ["mean_covariance"], [[-1e-30]], "fit.mean_covariance must be free of negative"),
        ("multivariate", ["mean_covariance"], [[1e-20, 2], [2, 1e20]], "mean_covariance must be symmetric"),
        ("multivariate", ["mean_covariance"], [[0, 1e9], [1e9, 0]], "mean_covariance must be symmetric"),
        ("multivariate", ["prior", "covariance", 0, 0], -1, "fit.prior.covariance must have no negative"),
        ("two_stage/meta_regression", ["prior", "covariances", 0, 1, 1], -1e-9, "prior.covariances must"),
        ("adaptive", ["coverage", "span"], [5, -7], "fit.coverage.span must be in rising order"),
        ("location", ["noise_scale"], 0, "fit.noise_scale must be positive"),
        ("normal", ["noise_shape"], -2, "fit.noise_shape must be positive"),
        ("normal", ["prior", "loc"], np.nan, "fit.prior.loc must be finite"),
        ("normal", ["prior"], {"family": "normal", "loc": 0}, "fit.prior.scale is missing"),
        ("normal", ["status"], "ok|fine", "fit.status must be one of ok, boundary"),
        ("credibility", ["within"], True, "fit.within must be of type float, got bool"),
        ("adaptive", ["prior", "weights"], [1], r"fit.prior is wrong: weights of shape \(1,\)"),
    ],
)
def test_an_impossible_value_is_refused_with_its_field(tmp_path, name, path, value, message):
    document = json.loads((SAVED / f"{name}.json").read_text())
    functools.reduce(operator.getitem, path[:-1], document["fit"])[path[-1]] = value
    (tmp_path / "a.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match=message):
        jb.load(tmp_path / "a.json")


def test_a_credibility_above_one_is_refused(tmp_path):
    document = json.loads((SAVED / "credibility.json").read_text())
    document["settings"]["nest"] = ["region"]
    parent = {"labels": ["north"], "premium": [1], "mse": [1], "credibility": [1.01]}
    document["fit"] |= {"between": [1, 1], "parents": [parent]}
    (tmp_path / "a.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match=r"fit.parents\[0\].credibility\[0\] must be at most 1"):
        jb.load(tmp_path / "a.json")


@pytest.mark.parametrize("between", [[[0, 0], [0, 0]], [[9, 1e-9], [1e-9, -1e-16]], [[1, 3], [3, 9 - 1e-14]]])
def test_a_covariance_that_is_singular_but_for_rounding_loads(tmp_path, between):
    document = json.loads((SAVED / "credibility_trend.json").read_text())
    document["fit"]["between"] = between
    (tmp_path / "a.json").write_text(json.dumps(document))
    assert jb.load(tmp_path / "a.json").document == document


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "has format 2, but this jaxbayes reads format 1"),
        ("}\n}", "", "is damaged"),
        ('"scale": ', '"scale": -', "scale must be non-negative"),
        ('"model": "normal"', '"model": "multivariate"', "is damaged"),
    ],
)
def test_a_bad_file_is_one_line(command, tmp_path, old, new, message):
    (tmp_path / "a.json").write_text((SAVED / "normal.json").read_text().replace(old, new))
    assert message in command("apply", tmp_path / "a.json", CASES / "normal_bcg/data.csv")[1]


@pytest.mark.parametrize(
    ("name", "suffix", "grouped"),
    [("normal", "csv", False), ("by", "csv", True), ("adaptive", "parquet", True)],
)
def test_batches_give_the_result_of_the_whole_file(tmp_path, monkeypatch, capsys, name, suffix, grouped):
    rng = np.random.default_rng(1)
    rows = pl.DataFrame(
        {
            "sector": ["Unknown"] * 25 + ["Public", "Catholic"] * 20,
            "label": rng.integers(0, 20, 65).astype(str) if grouped else np.arange(65).astype(str),
            "value": np.append(rng.normal(size=64), np.nan),
            "se": rng.uniform(1, 2, 65),
        }
    )
    document = copy.deepcopy(jb.load(SAVED / f"{name}.json").document)
    document["settings"]["columns"] = {"estimate": "value"} | ({"group": "label"} if grouped else {})
    saved, data, out = tmp_path / "fit.json", tmp_path / f"data.{suffix}", tmp_path / "out.parquet"
    saved.write_text(json.dumps(document))
    getattr(rows, f"write_{suffix}")(data)
    monkeypatch.setattr(files, "BATCH_ROWS", 16)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert cli.main(["apply", str(saved), str(data), "--out", str(out)]) == 0
    assert_frame_equal(pl.read_parquet(out), jb.load(saved).apply(rows), rel_tol=1e-10)
    printed = capsys.readouterr()
    assert "Applying [######" in printed.err
    assert "1 of the input's rows had a missing value" in printed.out

    out.unlink()
    getattr(rows.with_columns(se=np.append(np.ones(64), -1)), f"write_{suffix}")(data)
    assert cli.main(["apply", str(saved), str(data), "--out", str(out)]) == 2
    assert f"row {65 + (suffix == 'csv')}, column 'se'" in capsys.readouterr().err
    assert {*tmp_path.iterdir()} == {saved, data}


@pytest.mark.parametrize("options", [{}, {"covariates": "x"}], ids=["together", "one by one"])
def test_slices_are_independent_and_a_bad_one_spoils_nothing(options, monkeypatch):
    monkeypatch.setattr(batched_fits, "_FEWEST_SLICES", 2)
    slices = {
        "a": BCG,
        "impossible": BCG.with_columns(se=-pl.col("se")),
        "b": pl.concat([BCG[3:], BCG[5:7]]).with_columns(pl.col("estimate") * 3),
        "empty": BCG[:2].with_columns(estimate=np.nan),
    }
    rows = pl.concat([x.with_columns(metric=pl.lit(name)) for name, x in slices.items()]).sort(
        "x", maintain_order=True
    )
    result = jb.shrink(rows, "normal", method="reml", by="metric", **options)
    assert result.table[:, :2].equals(rows["metric", "group"].unique(maintain_order=True))
    assert result.fit.keys() == {"a", "b"}
    for name, fit in result.fit.items():
        alone = jb.shrink(rows.filter(metric=name), "normal", method="reml", **options)
        assert_frame_equal(result.table.filter(metric=name).drop("metric"), alone.table, rel_tol=1e-6)
        assert fit.params["scale"] == pytest.approx(alone.fit.params["scale"])
    failed = result.table.filter(~pl.col("metric").is_in(["a", "b"]))
    assert failed["posterior_mean", "status"].unique().rows() == [(None, "invalid")]
    assert_frame_equal(result.apply(rows), result.table, rel_tol=1e-9)


def test_a_two_stage_conjugate_prior_keeps_its_family(tmp_path):
    fit = jb.fit(likelihoods.Poisson([1, 5, 2, 9, 0, 3]), dist.Conjugate, method="bayes")
    jb.save(fit, path := tmp_path / "fit.json")
    new = likelihoods.Poisson([4, 0])
    np.testing.assert_allclose(jb.load(path).apply(new).interval(), fit.apply(new).interval())


def test_a_learned_prior_that_never_saw_an_outcome_is_saved(tmp_path):
    estimates = np.random.default_rng(0).normal(0, 2, (40, 2))
    fit = jb.fit(likelihoods.MultivariateNormal(estimates * [1, np.nan], np.eye(2)), dist.AdaptiveShrinkage)
    jb.save(fit, path := tmp_path / "fit.json")
    ours, saved = (
        x.apply(likelihoods.MultivariateNormal(estimates, np.eye(2))) for x in (fit, jb.load(path))
    )
    np.testing.assert_allclose(saved.mean, ours.mean)
    np.testing.assert_array_equal(saved.status, ours.status)


def test_many_saved_slices_share_a_call_and_give_what_each_gives_alone():
    document = copy.deepcopy(jb.load(SAVED / "by.json").document)
    fit = document["fits"]["Public"]
    document["fits"] = {str(k): fit | {"prior": fit["prior"] | {"loc": k, "scale": 2}} for k in range(40)}
    k = np.append(np.arange(41), [3, 3])[::-1]
    rows = pl.DataFrame({"sector": k, "school": np.arange(43), "gap": 1.0, "se": 1.0})
    result = SavedTableFit(document).apply(rows, threshold=0)
    np.testing.assert_allclose(result["posterior_mean"], np.where(k < 40, (4 + k) / 5, np.nan))
    assert_frame_equal(result[:5], SavedTableFit(document).apply(rows[:5], threshold=0))


def test_the_summary_says_why_a_slice_has_no_fit(command, tmp_path):
    pl.concat([BCG, BCG[:1].with_columns(se=-1.0)]).with_columns(m=np.arange(14) // 13).write_csv(
        tmp_path / "a.csv"
    )
    flags = [tmp_path / "a.csv", "--model", "normal", "--method", "reml", "--by", "m"]
    assert "m '1' has no fit: row 15, column 'se': se must be non-negative" in command("fit", *flags)[1]
    assert "m '0' has no fit" in command("fit", *flags, "--column", "se=-1")[1]


@pytest.mark.parametrize("batch_rows", [2**19, 3])
def test_a_file_that_has_grown_counts_its_fitted_rows_once(command, tmp_path, monkeypatch, batch_rows):
    y, se = np.array([0, 0.5, -0.5, 0.2, 4]), np.ones(5)
    fitted = pl.DataFrame({"group": [*"abcde"], "estimate": y, "se": se})
    later = pl.DataFrame({"group": ["e", "z"], "estimate": [1.0, 3.0], "se": 1.0})
    jb.save(jb.shrink(fitted, "normal"), tmp_path / "fit.json")
    pl.concat([fitted, later]).write_csv(tmp_path / "grown.csv")
    pl.DataFrame({"group": ["e"], "estimate": None, "se": None}).write_csv(tmp_path / "renewal.csv")
    monkeypatch.setattr(files, "BATCH_ROWS", batch_rows)

    grown = command("apply", tmp_path / "fit.json", tmp_path / "grown.csv")[0]
    assert grown["group"].to_list() == [*"abcdez"]
    np.testing.assert_allclose(grown["posterior_mean"][:4], brute.normal(y, se)[1][:4], rtol=1e-6)
    # The hyperprior stays that of the fitted rows, whose se are all 1.
    pooled = brute.normal(np.append(y[:4], 2.5), np.append(se[:4], 0.5**0.5), brute.log_strawderman)[1][4]
    flags = "--history", tmp_path / "grown.csv"
    renewed = command("apply", tmp_path / "fit.json", tmp_path / "renewal.csv", *flags)[0]
    np.testing.assert_allclose([grown["posterior_mean"][4], *renewed["posterior_mean"]], pooled, rtol=1e-6)
