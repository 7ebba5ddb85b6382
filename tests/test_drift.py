"""The term ar1(period | group)."""

import json
from pathlib import Path

import jax
import numpy as np
import polars as pl
import pytest
from mixed_reference import Dense, fit
from polars.testing import assert_frame_equal
from reference import CASES, central_difference
from scipy import linalg

import jaxbayes as jb

TABLE = pl.read_csv(CASES / "mixed_drift" / "data.csv")
FORMULA = "y ~ x + (1 | g) + ar1(t | g)"


@pytest.mark.parametrize("case", json.loads((CASES / "mixed_drift" / "expected.json").read_text())["fits"])
def test_the_cases_of_glmmtmb(case):
    found = jb.shrink(TABLE, case["model"], formula=case["formula"], method=case["method"]).fit
    assert found.status in (0, jb.Status.BOUNDARY)
    assert found.log_likelihood == pytest.approx(case["log_likelihood"], abs=1e-3)
    np.testing.assert_allclose(found.coefficients, case["coefficients"], rtol=2e-3)
    np.testing.assert_allclose([*found.covariances.values()][-1], case["variance"], rtol=5e-3)
    assert found.parameters["correlation"] == pytest.approx(case["correlation"], abs=1e-3)
    assert case["correlation"] ** found.half_life == pytest.approx(0.5, abs=5e-3)


def test_gaps_forecasts_and_unseen_groups_match_dense_algebra():
    rows = TABLE.filter(pl.col("g") < 25, ~pl.col("t").is_in([2013, 2014]))
    found = jb.shrink(rows, "normal", formula=FORMULA, method="reml").fit
    grid = pl.DataFrame({"g": np.repeat(range(26), 14), "t": np.tile(range(2008, 2022), 26), "x": 0.7})

    def design(table):
        g, t, x = (table[name].to_numpy() for name in "gtx")
        return [np.stack([x**0, x], 1), np.eye(26)[g], np.eye(26 * 14)[14 * g + t - 2008]]

    x, *z = design(rows)
    dense = Dense(rows["y"].to_numpy(), x, z, np.ones(rows.height))
    level, drift = found.covariances.values()
    covariances = [level, drift * linalg.toeplitz(found.parameters["correlation"] ** np.arange(14))]
    assert found.log_likelihood == pytest.approx(
        dense.log_likelihood(covariances, found.residual_sd**2, True)
    )
    mean, covariance = dense.posterior(covariances, found.residual_sd**2)
    new, predicted = np.hstack(design(grid)), found.predict(grid)
    np.testing.assert_allclose(predicted.mean, new @ mean, atol=1e-8)
    np.testing.assert_allclose(predicted.sd**2, np.diag(new @ covariance @ new.T), rtol=1e-6)
    name = [*found.levels][-1]
    cells = [28 + 14 * int(g) + int(t) - 2008 for g, t in (x.split(":") for x in found.levels[name])]
    np.testing.assert_allclose(found.effects[name][:, 0], mean[cells], atol=1e-8)
    np.testing.assert_allclose(found.effect_sds[name][:, 0] ** 2, covariance.diagonal()[cells], rtol=1e-6)


def test_the_unit_of_the_periods_scales_only_the_half_life():
    years, months = (
        jb.shrink(TABLE.with_columns(pl.col("t") * scale), "normal", formula=FORMULA).fit for scale in (1, 12)
    )
    assert months.half_life == pytest.approx(12 * years.half_life)
    np.testing.assert_allclose(months.effects["g"], years.effects["g"])


@pytest.mark.parametrize(("model", "y"), [("normal", "y"), ("poisson", "k")])
def test_the_table_forecasts_and_a_saved_fit_agrees(command, tmp_path, model, y):
    data, saved = CASES / "mixed_drift" / "data.csv", tmp_path / "fit.json"
    flags = "--model", model, "--formula", y + FORMULA[1:], "--save", saved
    effects, summary = command("fit", data, *flags, "--plot", tmp_path / "a.png")
    assert "half-life" in summary
    assert effects.filter(term="2019").height == TABLE["g"].n_unique()
    own, _ = command("fit", data, *flags, "--per-row")
    assert_frame_equal(command("apply", saved, data)[0], own)
    later = jb.load(saved).apply(pl.DataFrame({"g": 3, "t": [2019, 2021, 2050], "x": 0.0}))
    assert (later["posterior_sd"] / (later["posterior_mean"] if model == "poisson" else 1)).is_sorted()


@pytest.mark.parametrize(("drift", "most"), [(0.0, 1.01), (0.7, 0.9)])
def test_a_forecast_beats_static_credibility_only_where_risks_drift(drift, most):
    rng, (group, period) = np.random.default_rng(0), np.divmod(np.arange(4500), 9)
    paths = rng.multivariate_normal(np.zeros(9), linalg.toeplitz(0.8 ** np.arange(9)), 500).ravel()
    y = rng.normal(drift * paths + rng.normal(0, 0.4, 500)[group], 0.5)
    rows = pl.DataFrame({"y": y, "g": group, "t": period})
    past, new = rows.filter(pl.col("t") < 8), rows.filter(t=8)
    drifting, static = (
        (jb.shrink(past, "normal", formula=x).apply(new)["posterior_mean"] - new["y"]).pow(2).mean()
        for x in ("y ~ (1 | g) + ar1(t | g)", "y ~ (1 | g)")
    )
    assert drifting / static < most


@pytest.mark.parametrize(
    ("table", "formula", "message"),
    [
        (TABLE, FORMULA + " + ar1(t | r)", "ar1"),
        (TABLE.with_columns(pl.col("v").shuffle(0)), FORMULA + " + (1 | v)", "keep one level of v"),
        (TABLE.with_columns(t=2010), FORMULA, "period"),
        (TABLE.with_columns(t=pl.format("Q{}", "t")), FORMULA, "number"),
    ],
)
def test_mistakes_are_named(table, formula, message):
    with pytest.raises(ValueError, match=message):
        jb.shrink(table, "normal", formula=formula)


@pytest.mark.end_to_end
def test_gradients_pass_through_the_fit(x64):
    rows = TABLE.filter(pl.col("g") < 15)
    y, direction = rows["y"].to_numpy(), np.random.default_rng(0).normal(size=rows.height)

    def memory(y):
        return fit(y, "x + ar1(t | g)", rows, "ml").parameters["correlation"]

    expected = central_difference(lambda x: memory(y + x * direction), 0, 0.01)
    assert jax.jit(jax.grad(memory))(y) @ direction == pytest.approx(expected, rel=0.01)


def test_a_saved_file_of_counts_keeps_its_numbers():
    """This file must never be written anew."""
    rows, saved = (
        TABLE.filter(pl.col("g") < 12),
        jb.load(Path(__file__).parent / "saved" / "mixed" / "drift.json"),
    )
    fresh = jb.shrink(rows, "negative-binomial", formula="k" + FORMULA[1:], method="ml", shape=5)
    assert_frame_equal(saved.apply(TABLE), fresh.apply(TABLE), rel_tol=5e-3)
