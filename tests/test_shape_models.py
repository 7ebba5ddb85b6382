"""The gamma and negative-binomial models of tables, whose shape is given or fitted."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import optimize, special, stats

import jaxbayes as jb

MODELS = ["gamma", "negative-binomial"]


def simulated(model, groups=40, periods=3, shape=2.0, spread=0.4, seed=0):
    rng = np.random.default_rng(seed)
    x, group = rng.normal(size=groups), np.repeat(np.arange(groups), periods)
    truth, weight = (
        5 * np.exp(spread * rng.normal(size=groups)),
        rng.integers(1, 30, len(group)).astype(float),
    )
    if model == "gamma":
        numbers = {"value": rng.gamma(shape * weight, truth[group] / (shape * weight)), "weight": weight}
    else:
        numbers = {
            "count": rng.negative_binomial(shape * weight, shape / (shape + truth[group])),
            "exposure": weight,
        }
    return pl.DataFrame({"group": group, **numbers, "x": x[group]}), truth


def log_likelihood(model, table, shape, centre, prior_shape):
    """Of all rows. `centre` has a value for each group."""
    group, value, weight = table[:, :3].to_numpy().T
    size, group = shape * weight, group.astype(int)
    sizes = np.bincount(group, size)
    if model == "gamma":
        rows = size * np.log(size * value) - np.log(value) - special.gammaln(size)
        scale, totals = centre * prior_shape, np.bincount(group, size * value)
        groups = special.gammaln(prior_shape + sizes) - (prior_shape + sizes) * np.log(scale + totals)
        return rows.sum() + (groups + prior_shape * np.log(scale) - special.gammaln(prior_shape)).sum()
    rows = special.gammaln(value + size) - special.gammaln(size) - special.gammaln(value + 1)
    alpha, counts = centre / shape * prior_shape, np.bincount(group, value)
    return (
        rows.sum()
        + (special.betaln(alpha + counts, prior_shape + sizes) - special.betaln(alpha, prior_shape)).sum()
    )


def posterior(model, table, shape, centre, prior_shape):
    group, value, weight = table[:, :3].to_numpy().T
    sizes = np.bincount(group.astype(int), shape * weight)
    totals = np.bincount(group.astype(int), shape * weight * value if model == "gamma" else value)
    if model == "gamma":
        return stats.invgamma(prior_shape + sizes, scale=centre * prior_shape + totals)
    return stats.betaprime(centre / shape * prior_shape + totals, prior_shape + sizes, scale=shape)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("options", "periods"), [({"shape": 2}, 3), ({}, 3), ({}, 1), ({"covariates": "x"}, 3)], ids=str
)
def test_ml_finds_scipys_maximum_and_its_posteriors(model, options, periods):
    table, _ = simulated(model, 120 // periods, periods, spread=0.4 if periods > 1 else 0.2)
    x = table["x"].gather_every(periods).to_numpy() * ("covariates" in options)

    def parameters(point):
        return options.get("shape", np.exp(point[0])), np.exp(point[1] + point[3] * x), np.exp(point[2])

    best = optimize.minimize(
        lambda point: -log_likelihood(model, table, *parameters(point)), [0.5, 1.5, 2, 0], jac="3-point"
    )
    found, fit = jb.shrink(table, model, method="ml", threshold=5, **options)
    exact = posterior(model, table, *parameters(best.x))
    np.testing.assert_allclose(fit.noise_shape, parameters(best.x)[0], rtol=1e-4)
    expected = [exact.mean(), exact.std(), *exact.interval(0.95)]
    np.testing.assert_allclose(
        found["posterior_mean", "posterior_sd", "lower", "upper"].to_numpy().T, expected, 1e-4
    )
    np.testing.assert_allclose(found["exceeds"], exact.sf(5), atol=1e-4)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("flags", [[], ["--covariate", "x"], ["--method", "ml", "--shape", "2"]], ids=str)
def test_a_saved_fit_gives_its_own_rows_their_result(command, tmp_path, model, flags):
    simulated(model, 12)[0].write_csv(data := tmp_path / "data.csv")
    saved, plot = tmp_path / "fit.json", tmp_path / "fit.png"
    table, summary = command("fit", data, "--model", model, "--save", saved, "--plot", plot, *flags)
    assert ("(given)" if "--shape" in flags else "(fitted)") in summary
    assert plot.stat().st_size
    assert_frame_equal(command("apply", saved, data)[0], table)


@pytest.mark.parametrize("model", MODELS)
def test_plots_are_in_the_tables_units(model):
    result = jb.shrink(simulated(model)[0], model, method="ml")
    curve = jb.plot(result, "influence").axes[0].lines[1]
    row = result.table.row(by_predicate=pl.col("weight") == float(curve.get_label().split()[1]), named=True)
    assert np.interp(row["raw"], *curve.get_data()) == pytest.approx(row["posterior_mean"])


@pytest.mark.parametrize("model", MODELS)
def test_other_units_order_and_empty_rows_change_nothing(model):
    table = simulated(model, 10)[0]
    unit = pl.col("value") * 1e6 if model == "gamma" else pl.col("exposure") / 1e6
    empty = table[:1].with_columns(pl.nth(1, 2) * 0)
    other = jb.shrink(pl.concat([table, empty]).with_columns(unit).reverse(), model).table.sort("group")
    for name in ("posterior_mean", "posterior_sd"):
        np.testing.assert_allclose(other[name] / 1e6, jb.shrink(table, model).table[name], rtol=1e-5)


def test_poisson_counts_get_nearly_the_poisson_models_estimates():
    rng = np.random.default_rng(3)
    rates, exposure = np.repeat(rng.gamma(9, 0.1, 200), 4), rng.integers(5, 50, 800)
    table = pl.DataFrame(
        {"group": np.arange(800) // 4, "count": rng.poisson(rates * exposure), "exposure": exposure}
    )
    result, poisson = jb.shrink(table, "negative-binomial"), jb.shrink(table, "poisson").table
    assert "may vary no more than Poisson counts" in result.summary
    assert (
        (result.table["posterior_mean"] - poisson["posterior_mean"]).abs() / poisson["posterior_sd"]
    ).max() < 0.2


@pytest.mark.parametrize(
    ("model", "numbers", "message"),
    [
        ("gamma", {"value": [1, 0, 2], "weight": 1}, "row 2, column 'value': an amount must be positive"),
        ("gamma", {"value": [1, -1, 2], "weight": 1}, "row 2, column 'value': value must be"),
        ("gamma", {"value": [3, 3, 3], "weight": 1}, "all equal, so the shape cannot be fitted"),
        ("gamma", {"value": [1, 2]}, "for single amounts"),
        ("negative-binomial", {"count": [0, 0], "exposure": 1}, "without any event; give `shape`"),
        ("negative-binomial", {"count": [0.5, 2], "exposure": 1}, "0.5 is not a whole number"),
    ],
)
def test_mistakes_are_named(model, numbers, message):
    with pytest.raises(ValueError, match=message):
        jb.shrink(pl.DataFrame(numbers), model)


@pytest.mark.parametrize("model", MODELS)
def test_a_frequency_is_so_many_groups(model):
    table = simulated(model, 8)[0].with_columns(times=1 + (pl.col("group") < 3))
    copies = pl.concat([table, table.filter(times=2).with_columns(pl.col("group") + 8)])
    found = jb.shrink(table, model, columns={"frequency": "times"}).table.drop("frequency")
    assert_frame_equal(found, jb.shrink(copies, model).table[:8], rel_tol=1e-4)
