"""Hits, losses, ranks and totals in `shrink` and on the command line."""

import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import jaxbayes as jb
from jaxbayes.tables.input import files

_RNG = np.random.default_rng(0)
TESTS = pl.DataFrame(
    {"group": [f"t{i}" for i in range(40)], "estimate": _RNG.normal(1, 3, 40), "se": _RNG.uniform(0.5, 2, 40)}
).with_columns(shipped=pl.col("estimate") > 2 * pl.col("se"), team=pl.int_range(40) % 2)


def normals(table):
    return stats.norm(*table["posterior_mean", "posterior_sd"].to_numpy().T)


def test_totals_for_each_slice():
    shrunk = jb.shrink(TESTS, "normal", method="ml", by="team", total=["shipped", "all"], threshold=30)
    rows = shrunk.table.filter(TESTS["shipped"], team=1)
    exact = stats.norm(rows["posterior_mean"].sum(), np.linalg.norm(rows["posterior_sd"]))
    found = shrunk.totals.filter(by=1, total="shipped").drop("by", "total").row(0)
    np.testing.assert_allclose(found, [exact.mean(), exact.std(), *exact.interval(0.95), exact.sf(30)])
    assert shrunk.summary.count("\nTotal ") == 4
    assert pickle.loads(pickle.dumps(shrunk)).totals.equals(shrunk.totals)


def test_a_total_weighted_by_exposure_pools_it():
    claims = pl.DataFrame({"group": [*"abcab"], "count": [1, 9, 30, 2, 5], "exposure": [2.0, 3, 4, 1, 1]})
    shrunk = jb.shrink(claims, "poisson", method="ml", total="exposure")
    np.testing.assert_allclose(
        shrunk.totals["posterior_mean"], shrunk.table["posterior_mean"].dot([3.0, 4, 4])
    )


@pytest.mark.parametrize("side", ["above", "below"])
def test_hits_losses_and_ranks(command, tmp_path, side):
    TESTS.write_csv(tmp_path / "a.csv")
    flags = f"--model normal --method ml --hits 0.05 --side {side} --loss --top 0.25 --total hits"
    hits, printed = command("fit", tmp_path / "a.csv", *flags.split())
    whole, fit = jb.shrink(TESTS, "normal", method="ml")
    sign = 1 if side == "above" else -1
    draws = sign * (normals(whole).rvs((20_000, 40), random_state=0) - fit.prior.mean)
    wrong = (normals(whole).cdf if side == "above" else normals(whole).sf)(fit.prior.mean)
    listed = np.argsort(wrong)[np.sort(wrong).cumsum() / np.arange(1, 41) <= 0.05]
    assert hits["group"].to_list() == whole["group"][listed].to_list()
    assert f"{len(listed)} of 40 rows have an s-value of at most 0.05 for lying {side} the pop" in printed
    assert f"hits: {whole['posterior_mean'][listed].sum():.5g}," in printed
    np.testing.assert_allclose(hits["expected_loss"], np.maximum(-draws, 0).mean(axis=0)[listed], atol=0.01)
    np.testing.assert_allclose(
        hits["rank"], stats.rankdata(-sign * draws, axis=1).mean(axis=0)[listed], atol=0.2
    )
    in_top = (stats.rankdata(-draws, axis=1) <= 10).mean(axis=0)
    np.testing.assert_allclose(hits["in_top"], in_top[listed], atol=0.02)


def test_hits_among_ratios_keep_a_pandas_frame():
    ratios = pd.DataFrame({"estimate": np.exp(TESTS["estimate"]), "lower": np.exp(TESTS["estimate"] - 2)})
    ratios["upper"], ratios.index = ratios["estimate"] * np.exp(2), TESTS["group"].to_list()
    roles = {"lower": "lower", "upper": "upper"}
    hits = jb.shrink(ratios, "normal", method="ml", log=True, columns=roles, hits=0.01, threshold=2).table
    scores = (hits["log_mean"] - np.log(2)) / hits["log_sd"]
    np.testing.assert_allclose(hits["lfsr"], stats.norm.sf(abs(scores)))
    np.testing.assert_allclose(hits["raw"], ratios["estimate"][hits.index])
    assert list(hits["side"]) == ["above" if x > 0 else "below" for x in scores]


def test_a_learned_prior_lists_hits_against_zero():
    whole = jb.shrink(TESTS, "normal", prior="point-normal").table
    hits = jb.shrink(TESTS, "normal", prior="point-normal", hits=0.05).table
    assert hits.drop("side").equals(whole.filter(pl.col("s_value") <= 0.05).sort("log_lfsr"))


def test_a_saved_fit_lists_the_hits_of_a_long_file(command, tmp_path, monkeypatch):
    TESTS.drop("group").write_parquet(tmp_path / "a.parquet")
    jb.save(shrunk := jb.shrink(TESTS, "normal", method="ml", hits=0.05, ranks=True), tmp_path / "fit.json")
    np.testing.assert_allclose(shrunk.apply(TESTS, ranks=True, hits=0.05)["rank"], shrunk.table["rank"])
    monkeypatch.setattr(files, "BATCH_ROWS", 16)
    arguments = "apply", tmp_path / "fit.json", tmp_path / "a.parquet"
    np.testing.assert_allclose(command(*arguments, "--hits", 0.05)[0]["s_value"], shrunk.table["s_value"])
    assert "--ranks needs all the rows at once" in command(*arguments, "--ranks")[1]


def test_credibility():
    states = pl.DataFrame({"group": np.arange(40) % 5, "value": TESTS["estimate"] + 3 * (np.arange(40) % 5)})
    shrunk = jb.shrink(states, "credibility", ranks=True, total="all", threshold=7)
    table = shrunk.table
    exact = stats.t(shrunk.fit.posterior().df, table["posterior_mean"], table["posterior_sd"])
    np.testing.assert_allclose(table["exceeds"], exact.sf(7), atol=0.002)
    np.testing.assert_allclose(shrunk.totals["posterior_mean"], states["value"].sum() / 8)
    assert table["rank"].arg_sort().to_list() == table["raw"].arg_sort(descending=True).to_list()


@pytest.mark.end_to_end
def test_many_slices_list_the_same_hits_together_as_in_turn():
    rows = pl.DataFrame({"by": np.arange(192) % 32, "estimate": _RNG.normal(0, 4, 192), "se": 1.0})
    options = {"hits": 0.05, "side": "above", "loss": True}
    in_turn = jb.shrink(rows, "normal", method="ml", by="by", **options)
    shown = ["expected_loss", "s_value"]
    np.testing.assert_allclose(in_turn.apply(rows, **options)[shown], in_turn.table[shown], atol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hits": 0.05, "per_row": True}, "give one of them"),
        ({"side": "above"}, "`side` needs `hits`"),
        ({"against_mean": True}, "needs `hits` or"),
        ({"total": "hits"}, "a total of the hits needs `hits`"),
        ({"top": 2.5}, "a whole number or a share below 1"),
        ({"total": "shiped"}, "name the right one with total=NAME"),
        ({"total": "group"}, "row 1, column 'group': 't0' is not a number"),
        ({"ranks": True, "columns": {"frequency": 2}}, "takes no frequency column"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        jb.shrink(TESTS, "normal", method="ml", **options)


@pytest.mark.parametrize("weights", [[True, False, False], [Decimal(1), Decimal(0), Decimal(0)]])
def test_a_totals_weights_may_be_python_objects(weights):
    rows = pd.DataFrame({"estimate": [3.0, 0, -3], "se": 1.0, "shipped": pd.Series(weights, dtype=object)})
    totals = jb.shrink(rows, "normal", method="ml", total="shipped").totals
    assert totals["posterior_mean"].item() == pytest.approx(3 * 5 / 6)
