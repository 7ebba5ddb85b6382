"""Results for each row of the input, with predictive intervals."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal
from scipy import stats

import jaxbayes as jb
from jaxbayes import cli, likelihoods
from jaxbayes.tables.input import files
from jaxbayes.tables.models import predictive

CONFIGS = Path(__file__).parents[1] / "configs"
PREDICTED = ["expected", "predictive_lower", "predictive_upper"]
ROWS = pl.DataFrame(
    {
        "group": list("abcabdec"),
        "count": [3, 0, 14, 5, 1, 40, 9, 11],
        "exposure": [10, 4, 20, 12, 9, 45, 30, 15],
        "status": list("stuvwxyz"),
    }
)


def predicted(table):
    return table[PREDICTED].to_numpy().T


def test_rows_get_their_groups_estimates_and_scipys_predictions():
    table, fit = jb.shrink(ROWS, "poisson", method="ml", per_row=True, level=0.9)
    assert_frame_equal(table[:, :4], ROWS.rename({"status": "input_status"}))
    totals = ROWS.select(pl.col("count", "exposure").sum().over("group"))
    shape, rate = fit.prior.shape + totals["count"].to_numpy(), fit.prior.rate + totals["exposure"].to_numpy()
    counts = stats.nbinom(shape, rate / (rate + ROWS["exposure"].to_numpy()))
    np.testing.assert_allclose(table["posterior_mean"], shape / rate)
    np.testing.assert_allclose(predicted(table), [counts.mean(), *counts.interval(0.9)])


@pytest.mark.parametrize("size", [1, 7, 60, 3000, 10**5])
@pytest.mark.parametrize(("a", "b"), [(0.2, 0.3), (0.5, 40), (30, 2), (400, 900), (6, 8)])
@pytest.mark.parametrize("model", ["binomial", "poisson", "negative-binomial"])
def test_counts_are_scipys_quantiles_or_within_a_hundredth_of_their_sd(model, a, b, size):
    prior, counts, likelihood = {
        "binomial": (stats.beta(a, b), stats.betabinom(size, a, b), None),
        "poisson": (stats.gamma(a, scale=1 / b), stats.nbinom(a, b / (b + size)), likelihoods.Poisson),
        "negative-binomial": (
            stats.betaprime(a, b + 4),
            stats.betanbinom(size, b + 4, a),
            likelihoods.NegativeBinomial,
        ),
    }[model]
    rows = pl.DataFrame({"n": float(size), "posterior_mean": prior.mean(), "posterior_sd": prior.std()})
    with np.errstate(all="ignore"):
        if likelihood is None:
            found = predictive.of_successes(rows, "n", 0.95)
        else:
            found = predictive.of_counts(likelihood, *rows.to_numpy().T, 0.95)
    below = np.cumsum(counts.pmf(np.arange(int(counts.mean() + 8 * counts.std()) + 5)))
    slack = 0 if counts.std() < 16 else 1 + counts.std() / 100
    np.testing.assert_allclose(np.ravel(found[1:]), np.searchsorted(below, [0.025, 0.975]), 0, slack)


def test_amounts_have_the_beta_prime_interval():
    claims = ROWS.select("group", value=pl.col("count") + 1.5, weight="exposure")
    table, fit = jb.shrink(claims, "gamma", method="ml", shape=0.5, per_row=True)
    sums = claims.select(
        size=(pl.col("weight") / 2).sum().over("group"),
        total=(pl.col("weight") * pl.col("value") / 2).sum().over("group"),
    )
    size, total = sums.to_numpy().T
    amounts = stats.betaprime(
        claims["weight"] / 2, fit.prior.shape + size, scale=2 * (fit.prior.scale + total)
    )
    np.testing.assert_allclose(predicted(table), [amounts.mean(), *amounts.interval(0.95)], rtol=1e-8)


def test_estimates_have_the_normal_interval():
    estimates = ROWS.select(estimate="count", se=pl.col("exposure").sqrt())
    table = jb.shrink(estimates, "normal", method="ml", per_row=True).table
    repeats = stats.norm(table["posterior_mean"], np.hypot(table["posterior_sd"], estimates["se"]))
    np.testing.assert_allclose(predicted(table), [repeats.mean(), *repeats.interval(0.95)])


@pytest.mark.parametrize(
    ("config", "observed"),
    [
        ("binomial", "tumours"),
        ("multinomial", "count"),
        ("multivariate", "estimate"),
        ("variance", "variance"),
        ("credibility", "amount"),
        ("credibility_trend", "amount"),
        pytest.param("location", "weight", marks=pytest.mark.end_to_end),
    ],
)
def test_most_rows_of_each_model_lie_in_their_intervals(tmp_path, config, observed):
    job = cli._job({"config": CONFIGS / f"{config}.toml"})
    data, columns = pl.read_csv(job.data), job.settings.get("columns", {})
    result = jb.shrink(data, **job.settings | {"per_row": True, "at": None})
    roles = {"tumours": "successes", "weight": "value", "amount": "value"}
    name = columns.get(role := roles.get(observed, observed), role)
    values = data[name] * (data[columns.get("weight", "weight")] if observed == "amount" else 1)
    assert values.is_between(result.table["predictive_lower"], result.table["predictive_upper"]).mean() > 0.88
    assert np.corrcoef(values, result.table["expected"])[0, 1] > 0.6
    assert_frame_equal(result.apply(data, per_row=True), result.table, rel_tol=1e-6)


def test_a_regression_gives_each_row_its_own_groups_line():
    rows = pl.DataFrame({"group": [0, 1, 2] * 4, "t": np.repeat([1, 2, 3, 4], 3)})
    rows = rows.with_columns(value=np.random.default_rng(0).normal(rows["group"] * rows["t"], 0.3))
    table, fit = jb.shrink(rows, "credibility", covariates="t", per_row=True)
    lines = fit.predict(np.array([1.0, 2, 3, 4]))
    np.testing.assert_allclose(
        table["posterior_mean", "posterior_sd"].to_numpy().T, [lines.mean.T.ravel(), lines.sd.T.ravel()]
    )


@pytest.mark.parametrize("kind", ["pandas", "arrow", "batch", "lazy"])
def test_a_frame_comes_back_whole_with_its_blank_rows(kind):
    rows = pl.concat([ROWS[:2], ROWS.clear(1), ROWS[2:]])
    given = {
        "pandas": rows.to_pandas().set_axis([5, 5, 3, 9, 1, 0, 2, 2, 7]),
        "arrow": rows.to_arrow(),
        "batch": rows.rechunk().to_arrow().to_batches()[0],
        "lazy": rows.lazy(),
    }[kind]
    found = jb.shrink(given, "poisson", method="ml", per_row=True).table
    assert isinstance(found, {"pandas": pd.DataFrame, "lazy": pl.LazyFrame}.get(kind, pa.Table))
    assert kind != "pandas" or found.index.equals(given.index)
    found = found.collect() if kind == "lazy" else pl.DataFrame(found)
    assert found["expected"].is_null().arg_true().to_list() == [2]
    expected = jb.shrink(ROWS, "poisson", method="ml", per_row=True).table
    assert_frame_equal(found.drop_nulls(), expected, check_dtypes=False)


@pytest.mark.parametrize("batch_rows", [3, 100])
def test_a_forecast_from_a_history_keeps_the_files_rows_and_text(command, tmp_path, monkeypatch, batch_rows):
    monkeypatch.setattr(files, "BATCH_ROWS", batch_rows)
    ROWS.write_csv(past := tmp_path / "past.csv")
    (new := tmp_path / "new.csv").write_text("group,code,exposure\nc,x07,2\nnew,,5\na,x1,0\nc,x2,4\nb,x3,1\n")
    groups, _ = command("fit", past, "--model", "poisson", "--save", tmp_path / "fit.json")
    flags = ["--history", past, "--column", "count=NA", "--per-row"]
    table, summary = command("apply", tmp_path / "fit.json", new, *flags)
    assert_frame_equal(table[:, :3], pl.read_csv(new))
    assert "4 groups" in summary
    assert "Wrote 5 rows" in summary
    rates = dict(groups["group", "posterior_mean"].iter_rows())
    np.testing.assert_allclose(table["expected"][[0, 2, 3]], [2 * rates["c"], 0, 4 * rates["c"]], rtol=1e-6)


def test_a_slice_without_a_fit_keeps_its_rows():
    rows = pl.concat([ROWS.with_columns(part=0), ROWS.with_columns(part=1, count=-pl.col("count"))])
    table = jb.shrink(rows, "poisson", method="ml", by="part", per_row=True).table
    assert table["status"].to_list() == ["ok"] * 8 + ["invalid"] * 8
    assert table["expected"].is_null().to_list() == [False] * 8 + [True] * 8


@pytest.mark.parametrize("method", ["bayes", "ml"])
def test_a_result_can_be_pickled_and_plotted_whole(method):
    result = jb.shrink(ROWS.to_pandas(), "poisson", method=method, per_row=True)
    copy = pickle.loads(pickle.dumps(result))
    assert repr(copy) == repr(result)
    assert_frame_equal(copy.apply(ROWS), result.apply(ROWS))
    np.testing.assert_array_equal(copy.fit.posterior().sd, result.fit.posterior().sd)
    assert len(jb.plot(copy, "shrinkage").axes[0].collections[0].get_offsets()) == 5
