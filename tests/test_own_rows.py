"""A two-stage fit knows the rows that it was fitted to, and never counts them twice."""

import json

import bayes_reference as brute
import jax
import numpy as np
import polars as pl
import pytest

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods
from jaxbayes.tables.input import files

Y, SE = np.array([0, 0.5, -0.5, 0.2, 4]), np.ones(5)
MEAN, SD = brute.normal(Y, SE)[1:3]
TABLE = pl.DataFrame({"group": list("abcde"), "estimate": Y, "se": SE})
COLUMNS = ["prior_mean", "credibility", "posterior_mean", "posterior_sd", "lower", "upper"]


@pytest.fixture(scope="module")
def shrunk():
    return jb.shrink(TABLE, "normal")


def test_arrays_in_any_order_saved_or_traced(tmp_path):
    fit = jb.fit(likelihoods.Normal(Y, SE), dist.Normal)
    jb.save(fit, tmp_path / "once.json")
    jb.save(jb.load(tmp_path / "once.json"), tmp_path / "twice.json")
    saved, shuffled = jb.load(tmp_path / "twice.json"), likelihoods.Normal([np.nan, *Y[::-1]], 1.0)
    for post in fit.apply(shuffled), saved.apply(shuffled):
        np.testing.assert_allclose([post.mean[:0:-1], post.sd[:0:-1]], [MEAN, SD], rtol=1e-7)

    other = Y + np.eye(5)[0] / 1000
    as_new = fit.apply(likelihoods.Normal(other, SE))
    assert as_new.mean[4] > 3.1
    with jax.enable_x64(True):
        traced = jax.jit(lambda y: (post := saved.apply(likelihoods.Normal(y, SE))).mean + post.prior_mean)
        np.testing.assert_allclose(traced(Y), MEAN + fit.posterior().prior_mean, rtol=1e-7)
        np.testing.assert_allclose(traced(other), as_new.mean + as_new.prior_mean, rtol=1e-9)


def test_a_table_gets_the_fits_own_result(shrunk):
    np.testing.assert_allclose(shrunk.table["posterior_mean"], MEAN, rtol=1e-7)
    again = shrunk.apply(TABLE.reverse()).reverse()
    renewed = shrunk.apply(TABLE["group", "se"], columns={"estimate": "NA"}, history=TABLE)
    for found in again, renewed:
        np.testing.assert_allclose(found[COLUMNS], shrunk.table[COLUMNS], rtol=1e-9)
    with pytest.raises(ValueError, match="both hold the rows that were fitted"):
        shrunk.apply(TABLE, history=TABLE)


def test_only_the_new_part_of_a_group_moves_the_hyperparameters(shrunk):
    new = pl.DataFrame({"group": ["e", "z"], "estimate": [1.0, 3.0], "se": 1.0})
    found = shrunk.apply(new, history=TABLE)
    _, mean, sd, _ = brute.normal(np.append(Y[:4], 2.5), np.append(SE[:4], 0.5**0.5), brute.log_strawderman)
    np.testing.assert_allclose(found[0, ["posterior_mean", "posterior_sd"]], [[mean[4], sd[4]]], rtol=1e-7)
    np.testing.assert_allclose(found[1, COLUMNS], shrunk.apply(new[1])[COLUMNS], rtol=1e-9)
    linear = found["credibility"] * found["raw"] + (1 - found["credibility"]) * found["prior_mean"]
    np.testing.assert_allclose(linear, found["posterior_mean"], rtol=1e-9)


@pytest.mark.end_to_end
def test_counts_with_a_history():
    table = pl.DataFrame({"group": list("abcd"), "count": [0, 3, 9, 30], "exposure": 4})
    found = jb.shrink(table, "poisson").apply(table[3].with_columns(count=2), history=table)
    mean, sd = brute.counts(
        "poisson", table["count"].to_numpy(), np.full(4, 4.0), (-8, 10), (-14, 14), 121, later=(2, 4)
    )[1:3]
    np.testing.assert_allclose(found["posterior_mean", "posterior_sd"], [[mean[3], sd[3]]], rtol=1e-5)


@pytest.mark.end_to_end
@pytest.mark.parametrize("batch_rows", [2**19, 4])
def test_each_slice_of_a_file_is_recognised_on_its_own(command, tmp_path, monkeypatch, batch_rows):
    both = pl.concat([TABLE.with_columns(kind=1), TABLE.with_columns(kind=2, estimate=-Y)])
    both.write_csv(tmp_path / "fitted.csv")
    both.with_columns(estimate=np.append(Y, 0.001 - Y)).write_csv(tmp_path / "half.csv")
    both["kind", "group"].write_csv(tmp_path / "labels.csv")
    fit = tmp_path / "fit.json"
    command("fit", tmp_path / "fitted.csv", "--model", "normal", "--by", "kind", "--save", fit)
    monkeypatch.setattr(files, "BATCH_ROWS", batch_rows)

    half = command("apply", fit, tmp_path / "half.csv")[0]["posterior_mean"]
    np.testing.assert_allclose(half[:5], MEAN, rtol=1e-6)
    assert half[9] < -3.1
    blank = "--column", "estimate=NA", "--column", "se=NA"
    renewed = command("apply", fit, tmp_path / "labels.csv", "--history", tmp_path / "fitted.csv", *blank)[0]
    np.testing.assert_allclose(renewed["posterior_mean"], np.append(MEAN, -MEAN), rtol=1e-6)


def test_a_damaged_digest_is_refused(shrunk, tmp_path):
    (tmp_path / "fit.json").write_text(json.dumps(shrunk.document | {"digests": {"": [5, 1]}}))
    with pytest.raises(ValueError, match=r"digests.* must be of type array of length >= 3"):
        jb.load(tmp_path / "fit.json")
