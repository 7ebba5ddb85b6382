"""Linear mixed models from arrays."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
import pytest
from mixed_reference import Dense, crossed, fit, indicators, two_factors
from reference import CASES, central_difference, load
from scipy import optimize, stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods
from jaxbayes.inference.mixed.pattern import Pattern

CROSSED = "x + (1 | a) + (1 | b)"


@pytest.mark.parametrize("method", ["ml", "reml"])
@pytest.mark.parametrize("name", ["dyestuff_boundary", "konstantopoulos", "orthodont", "penicillin"])
def test_the_cases_of_lme4_and_metafor(name, method):
    case = json.loads((CASES / f"mixed_{name}" / "expected.json").read_text())
    table = pl.read_csv(
        CASES / f"mixed_{name}" / "data.csv", schema_overrides={"Sex": pl.Enum(["Male", "Female"])}
    )
    se = table["vi"].sqrt() if case["columns"] else None
    found, values = (
        fit(table[case["formula"].split()[0]], case["formula"], table, method, se),
        case["values"][method],
    )
    assert found.status == (jb.Status.BOUNDARY if "boundary" in name else 0)
    assert found.log_likelihood == pytest.approx(values["log_likelihood"], abs=1e-7)
    assert found.residual_sd == pytest.approx(values.get("residual_sd", 1), rel=1e-6)
    for key, got in (
        ("coefficients", found.coefficients),
        ("standard_errors", found.standard_errors["coefficients"]),
    ):
        assert dict(zip(found.coefficient_names, got, strict=True)) == pytest.approx(values[key], rel=1e-5)
    assert found.covariances.keys() == values["covariances"].keys()
    for factor, covariance in values["covariances"].items():
        np.testing.assert_allclose(found.covariances[factor], covariance, rtol=1e-4)
    for factor, effects in values.get("effects", {}).items():
        assert (found.levels[factor], found.terms[factor]) == (effects["levels"], effects["terms"])
        np.testing.assert_allclose(found.effects[factor], effects["values"], atol=1e-5)


@pytest.fixture(scope="module")
def three_factors():
    rng = np.random.default_rng(5)
    a, b, c = (rng.integers(0, count, 300) for count in (25, 10, 8))
    t, se = rng.normal(2, 1, 300), rng.uniform(0.5, 2, 300)
    z = [indicators(a, t**0, t), indicators(b, t**0, t), indicators(c)]
    y = sum(part @ rng.normal(size=part.shape[1]) for part in z) + t + rng.normal(0, se / 2)
    return Dense(y, np.stack([t**0, t], 1), z, se**2), {"a": a, "b": b, "c": c, "t": t}


@pytest.mark.parametrize("way", ["dense", "pairs"])
@pytest.mark.parametrize(("method", "fit_noise"), [("ml", True), ("reml", True), ("reml", False)])
def test_slopes_weights_and_three_factors_match_dense_algebra(
    three_factors, monkeypatch, way, method, fit_noise
):
    monkeypatch.setattr(Pattern, "method", way)
    dense, columns = three_factors
    found = fit(
        dense.y, "t + (t | a) + (t || b) + (1 | c)", columns, method, dense.noise**0.5, fit_noise=fit_noise
    )
    covariances, scale = list(found.covariances.values()), found.residual_sd**2
    assert (found.status, covariances[1][0, 1]) == (0, 0)
    assert found.log_likelihood == pytest.approx(
        dense.log_likelihood(covariances, scale, method == "reml"), abs=1e-7
    )
    rng = np.random.default_rng(0)
    moves = [x * (lambda r: r + r.T)(rng.normal(size=x.shape)) for x in covariances]

    def along(step):
        moved = [x + step * move for x, move in zip(covariances, moves, strict=True)]
        return dense.log_likelihood(moved, scale * (1 + step * fit_noise), method == "reml")

    assert abs(central_difference(along, 0, 1e-3)) < 1e-4
    mean, covariance = dense.posterior(covariances, scale)
    flat = [
        np.concatenate([x, *map(np.ravel, parts.values())])
        for x, parts in (
            (found.coefficients, found.effects),
            (found.standard_errors["coefficients"], found.effect_sds),
        )
    ]
    np.testing.assert_allclose(flat, [mean, np.sqrt(covariance.diagonal())], atol=1e-7)
    whole, rows = np.hstack([dense.x, *dense.z]), found.predict(columns)
    np.testing.assert_allclose(rows.mean, whole @ mean, atol=1e-7)
    np.testing.assert_allclose(rows.variance, np.sum(whole @ covariance * whole, axis=1), rtol=1e-6)


def test_a_chain_of_nested_factors_matches_dense_algebra():
    rng = np.random.default_rng(2)
    d, t = rng.permutation(400) % 97, rng.normal(size=400)
    columns = {"a": d // 16, "b": d // 8, "c": d // 3 + (d // 8) * 100, "d": d, "t": t}
    columns["c"] = np.unique(columns["c"], return_inverse=True)[1]
    z = [indicators(columns[x], *[t**0, t][: 1 + (x in "bd")]) for x in "abcd"]
    y = (
        sum(part @ rng.normal(size=part.shape[1]) for part in z)
        + 3 * np.sin(2 * columns["a"])
        + rng.normal(0, 0.5, 400)
    )
    dense, found = (
        Dense(y, np.stack([t**0, t], 1), z, t**0),
        fit(y, "t + (1 | a) + (t | b) + (1 | c) + (t | d)", columns),
    )
    covariances, scale = list(found.covariances.values()), found.residual_sd**2
    assert (found.pattern.method, found.status) == ("chain", 0)
    assert found.log_likelihood == pytest.approx(dense.log_likelihood(covariances, scale, True), abs=1e-6)
    (mean, covariance), whole, rows = (
        dense.posterior(covariances, scale),
        np.hstack([dense.x, *z]),
        found.predict(columns),
    )
    np.testing.assert_allclose(
        np.concatenate([*map(np.ravel, found.effect_sds.values())]), covariance.diagonal()[2:] ** 0.5
    )
    np.testing.assert_allclose(
        [rows.mean, rows.variance], [whole @ mean, np.sum(whole @ covariance * whole, axis=1)], atol=1e-7
    )


def test_an_unseen_level_gets_the_prior():
    y, columns = crossed()
    found = fit(y, CROSSED, columns)
    dense = Dense(y, np.stack([y**0, columns["x"]], 1), [indicators(columns[x]) for x in "ab"], y**0)
    mean, covariance = dense.posterior(found.covariances.values(), found.residual_sd**2)
    row, new = np.r_[1, 2, np.eye(19)[3]], found.predict({"x": [2.0], "a": [3], "b": [99]})
    np.testing.assert_allclose(
        [new.mean, new.variance], [[row @ mean], row @ covariance @ row + found.covariances["b"][0]]
    )


@pytest.mark.parametrize("method", ["ml", "reml", "bayes"])
@pytest.mark.parametrize("name", ["normal_bcg", "normal_eight_schools"])
def test_one_factor_with_known_errors_is_the_normal_model(name, method):
    estimate, se = (load(name).columns[x] for x in ("estimate", "se"))
    jeffreys = {"hyperprior": lambda prior: jnp.log(prior.scale / (se.mean() ** 2 + prior.scale**2))}
    plain = jb.fit(
        likelihoods.Normal(estimate, se), dist.Normal, method=method, **jeffreys if method == "bayes" else {}
    )
    rows = fit(estimate, "(1 | study)", columns := {"study": np.arange(len(se))}, method, se).predict(columns)
    sd = plain.posterior().sd if method == "bayes" else plain.blup_se
    tolerance = 2e-3 if method == "bayes" else 1e-6
    np.testing.assert_allclose((rows.mean - plain.posterior().mean) / sd, 0, atol=tolerance)
    np.testing.assert_allclose(rows.sd, sd, rtol=tolerance)


def test_bayes_matches_a_fine_grid():
    y, columns = crossed(rows=48, levels=(8, 6))
    dense, found = (
        Dense(y, np.stack([y**0, columns["x"]], 1), [indicators(columns[x]) for x in "ab"], y**0),
        fit(y, CROSSED, columns, "bayes"),
    )
    logs, means, sds = [], [], []
    for u, v in np.stack(np.meshgrid(*[np.linspace(-6, 8, 22)] * 2), -1).reshape(-1, 2):
        ratios = [np.exp([[u]]) / 6, np.exp([[v]]) / 8]  # each over the rows in a level
        mean, covariance = dense.posterior(ratios, 1)
        for scale in np.exp(np.linspace(-1.2, 1.2, 9)):
            prior = u + v - np.logaddexp(0, u) - np.logaddexp(0, v)
            logs.append(dense.log_likelihood([scale * x for x in ratios], scale, True) + prior)
            means.append(mean[[0, 2]])
            sds.append(np.sqrt(scale * covariance.diagonal()[[0, 2]]))
    weights = np.exp(logs - np.max(logs))
    for k, ends in enumerate(
        [
            np.array(found.coefficient_posterior.interval())[:, 0],
            np.array(found.posterior("a").interval())[:, 0, 0],
        ]
    ):
        below = [
            np.average(stats.norm.cdf(x, np.array(means)[:, k], np.array(sds)[:, k]), weights=weights)
            for x in ends
        ]
        np.testing.assert_allclose(below, [0.025, 0.975], atol=1.5e-3)


@pytest.mark.parametrize("method", ["reml", "bayes"])
def test_years_units_order_and_empty_rows_change_nothing(method):
    y, columns = crossed()
    y = y + columns["x"] * np.sin(columns["a"])
    formula, order = "x + (x | a) + (1 | b)", np.random.default_rng(0).permutation(len(y) + 1)
    plain = fit(y, formula, columns, method).predict(columns)
    moved = columns | {"x": 2020 + 1e-2 * columns["x"]}
    shuffled = {name: np.append(x, x[0])[order] for name, x in moved.items()}
    other = fit(np.append(1e9 + 1e3 * y, np.nan)[order], formula, shuffled, method)
    assert other.status == 0
    np.testing.assert_allclose((other.predict(moved).mean - 1e9) / 1e3, plain.mean, atol=1e-6)
    np.testing.assert_allclose(other.predict(moved).sd / 1e3, plain.sd, rtol=1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_small_slope_models_reach_scipys_maximum_without_false_alarms(seed):
    rng, g, t = np.random.default_rng(seed), np.arange(24) // 4, np.arange(24.0) % 4
    z = indicators(g, t**0, t)
    y = z @ np.outer(rng.normal(size=6), rng.normal(size=2) * (seed % 3)).ravel() + rng.normal(size=24)
    dense, found = Dense(y, np.stack([t**0, t], 1), [z], t**0), fit(y, "t + (t | g)", {"g": g, "t": t}, "ml")

    def loss(x):
        root = np.array([[x[0], 0], x[1:3]])
        return -dense.log_likelihood([root @ root.T], np.exp(x[3]), False)

    assert found.log_likelihood == pytest.approx(-optimize.minimize(loss, [1, 0, 1, 0]).fun, abs=1e-5)
    is_singular = np.linalg.eigvalsh(found.covariances["g"])[0] < 1e-12
    assert found.status == (jb.Status.BOUNDARY if is_singular else 0)


@pytest.mark.parametrize("kind", ["random", "clustered", "nearly nested", "disconnected"])
def test_the_two_solvers_agree(kind):
    y, columns = two_factors(kind, 9000)
    exact, sampled = (fit(y, CROSSED, columns, solver=solver) for solver in ("exact", "iterative"))
    assert (exact.status, sampled.status, exact.sampling_error) == (0, 0, None)
    assert sampled.log_likelihood == pytest.approx(exact.log_likelihood, abs=0.5)
    assert 0 < sampled.sampling_error.log_likelihood < 0.5
    for factor in "ab":
        np.testing.assert_allclose(sampled.covariances[factor], exact.covariances[factor], rtol=0.01)
        np.testing.assert_allclose(sampled.effect_sds[factor], exact.effect_sds[factor], rtol=0.02)
    np.testing.assert_allclose(sampled.predict(columns).sd, exact.predict(columns).sd, rtol=0.1)


def test_the_iterative_solver_takes_slopes_and_three_factors(three_factors):
    dense, columns = three_factors
    exact, sampled = (
        fit(dense.y, "t + (t | a) + (t | b) + (1 | c)", columns, solver=x) for x in ("exact", "iterative")
    )
    for factor in "abc":
        np.testing.assert_allclose(
            sampled.covariances[factor].diagonal(), exact.covariances[factor].diagonal(), rtol=0.01
        )
        np.testing.assert_allclose(sampled.effect_sds[factor], exact.effect_sds[factor], rtol=0.02)


@pytest.mark.parametrize("method", ["ml", pytest.param("bayes", marks=pytest.mark.end_to_end)])
def test_many_responses_under_jit_and_vmap(x64, method):
    y, columns = crossed()
    responses = np.array([y, y[::-1], np.where(columns["a"] == 3, np.nan, y)])
    fits = jax.jit(jax.vmap(lambda y: fit(y, CROSSED, columns, method)))(jnp.asarray(responses))
    for k, one in enumerate(fit(y, CROSSED, columns, method) for y in responses):
        assert fits.status[k] == one.status
        np.testing.assert_allclose(fits.covariances["a"][k], one.covariances["a"], rtol=1e-5)
        np.testing.assert_allclose(fits.posterior("b").sd[k], one.posterior("b").sd, rtol=1e-5)


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    ("method", "order"), [("reml", 1), ("bayes", 1), pytest.param("reml", 2, marks=pytest.mark.slow)]
)
def test_derivatives_in_the_response_and_its_errors(x64, method, order):
    (y, columns), (dy, dse) = crossed(), np.random.default_rng(1).normal(size=(2, 120))

    def summary(step):
        found = fit(y + step * dy, CROSSED, columns, method, 1 + step * dse / 4)
        return found.effects["a"][0, 0] + found.effect_sds["b"][1, 0] + found.covariances["a"][0, 0]

    slope = jax.grad(summary)
    assert jax.jit(slope)(0.0) == pytest.approx(
        central_difference(summary, 0, 1e-2), rel=1e-4 if method == "reml" else 0.02
    )
    if order == 2:
        bend = (summary(0.01) - 2 * summary(0) + summary(-0.01)) / 1e-4
        assert jax.jit(jax.jacfwd(slope))(0.0) == pytest.approx(bend, rel=5e-3)


@pytest.mark.end_to_end
def test_float32_and_an_invalid_row_under_jit():
    y, columns = crossed()
    traced = jax.jit(lambda y, se: fit(y, CROSSED, columns, "reml", se, fit_noise=True))
    found = traced(jnp.asarray(y), jnp.ones(len(y)))
    assert (found.status, found.coefficients.dtype) == (0, np.float32)
    np.testing.assert_allclose(found.effects["a"], fit(y, CROSSED, columns).effects["a"], atol=1e-3)
    broken = traced(jnp.asarray(y), jnp.ones(len(y)).at[3].set(-1))
    assert broken.status == jb.Status.INVALID
    assert np.isnan(broken.coefficients).all()


@pytest.mark.parametrize(
    ("formula", "names"),
    [
        ("x * f + (1 | a)", "(Intercept) x fq fr x:fq x:fr"),
        ("0 + f + x + (1 | a)", "fp fq fr x"),
        ("x + f - 1 + (1 | a)", "x fp fq fr"),
        ("f / x + (1 | a)", "(Intercept) fq fr fp:x fq:x fr:x"),
        ("x:f + I(x^2) + (1 | a)", "(Intercept) I(x^2) x:fp x:fq x:fr"),
        ("log(`my w`) + offset(x) + factor(k) + (0 + f | a)", "(Intercept) log(`my_w`) factor(k)10"),
        ("0 + (1 | a)", ""),
    ],
)
def test_columns_are_named_and_coded_as_in_r(formula, names):
    y, columns = crossed()
    more = {"f": np.resize(["r", "p", "q"], 120), "my w": np.arange(1, 121), "k": np.resize([10, 9], 120)}
    assert [x.replace(" ", "_") for x in fit(y, formula, columns | more).coefficient_names] == names.split()


def test_an_offset_is_taken_off_the_response():
    y, columns = crossed()
    found, plain = fit(y, "offset(x) + (1 | a)", columns), fit(y - columns["x"], "(1 | a)", columns)
    np.testing.assert_allclose(found.predict(columns).mean, plain.predict(columns).mean + columns["x"])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("x", "no random effect"),
        ("x + twice + (1 | a)", "the term twice is collinear with x"),
        ("x + (x + twice | a)", "among the effects of a, the term twice is collinear with x"),
        ("(1 | row)", "row has 120 effects for 120 rows, so it cannot be told from the residual"),
        ("(1 | one)", "one has only one level"),
        ("(1 | a) + (1 | a:one)", "a and a:one group the rows in the same way"),
        ("factor(a) + (1 | a)", "the fixed terms tell every level of a apart"),
        ("(1 | a) + (x | a)", "the effect .Intercept. twice"),
        ("log(x) + (1 | a)", r"log\(x\) must be finite"),
        ("z + (1 | a)", "needs a column 'z'"),
        ("x + (1 | a", r"at its end: expected \)"),
        ("x:(1 | a)", "can only be added"),
        ("print(x) + (1 | a)", r"print\(\) is not among"),
        ("factor(row) * factor(a) + (1 | b)", "over 500 coefficients"),
    ],
)
def test_mistakes_are_named(formula, message):
    y, columns = crossed()
    with pytest.raises(ValueError, match=message):
        fit(y, formula, columns | {"twice": 2 * columns["x"], "row": np.arange(120), "one": 0 * y})
