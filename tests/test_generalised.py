"""Mixed models for counts, binary data and amounts."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
import pytest
from mixed_reference import crossed, fit, indicators, two_factors
from polars.testing import assert_frame_equal
from reference import CASES, central_difference
from scipy import optimize, special, stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods
from jaxbayes.numerics import tweedie

CROSSED = "y ~ x + (1 | a) + (1 | b)"
ETA, COLUMNS = crossed(rows=240, sds=(1.5, 1.5))
ETA, RNG = (ETA - ETA.mean()) / 3, np.random.default_rng(0)
RESPONSES = {
    "binomial": RNG.binomial(1, special.expit(2 * ETA)),
    "poisson": RNG.poisson(np.exp(ETA)),
    "negative-binomial": RNG.poisson(RNG.gamma(2, np.exp(ETA))),
    "gamma": RNG.gamma(2, 100 * np.exp(ETA)),
    "tweedie": RNG.gamma(2 * RNG.poisson(np.exp(ETA)), 100),
}
COUNTS = RESPONSES["poisson"].astype(float)


def table(y):
    return pl.DataFrame(COLUMNS | {"y": y, "f": np.resize(["p", "q", "r"], len(y))})


def fitted(data, formula=CROSSED, method="ml", columns=COLUMNS, **options):
    return jb.fit(data, dist.Normal, formula=formula, covariates=columns, method=method, **options)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *((f"claims_{x}", "laplace") for x in ("poisson", "negative_binomial", "gamma", "tweedie")),
        ("verbal_aggression", "laplace"),
        ("toenail", "laplace"),
        ("toenail", "ml"),
    ],
)
def test_the_cases_of_lme4_and_glmmtmb(name, method):
    case = json.loads((CASES / f"mixed_{name}" / "expected.json").read_text())
    rows, values = pl.read_csv(CASES / f"mixed_{name}" / "data.csv"), case["values"][method]
    found = jb.shrink(
        rows, case["model"], formula=case["formula"], method=method, columns=case["columns"]
    ).fit
    assert found.status == 0
    assert found.log_likelihood == pytest.approx(values["log_likelihood"], abs=1e-4)
    coefficients = dict(zip(found.coefficient_names, found.coefficients, strict=True))
    assert coefficients == pytest.approx(values["coefficients"], rel=1e-3, abs=1e-6)
    assert found.covariances.keys() == values["covariances"].keys()
    for factor, covariance in values["covariances"].items():
        np.testing.assert_allclose(found.covariances[factor], covariance, rtol=1e-3)
    assert found.parameters == pytest.approx(
        {x: values[x] for x in ("shape", "dispersion", "power") if x in values}, rel=1e-3
    )


def tweedie_density(y, mean, dispersion, power):
    """As a Poisson number of gamma amounts."""
    rate, shape = mean ** (2 - power) / (dispersion * (2 - power)), (2 - power) / (power - 1)
    claims = np.arange(1, 40).reshape(-1, *[1] * np.ndim(mean))
    terms = stats.poisson.logpmf(claims, rate) + stats.gamma.logpdf(y, claims * shape, 0, mean / rate / shape)
    return np.where(y > 0, special.logsumexp(terms, axis=0), -rate)


DENSITIES = {
    "binomial": lambda y, eta: stats.bernoulli.logpmf(y, special.expit(eta)),
    "poisson": lambda y, eta: stats.poisson.logpmf(y, np.exp(eta)),
    "negative-binomial": lambda y, eta, shape: stats.nbinom.logpmf(y, shape, shape / (shape + np.exp(eta))),
    "gamma": lambda y, eta, shape: stats.gamma.logpdf(y, shape, 0, np.exp(eta) / shape),
    "tweedie": lambda y, eta, **rest: tweedie_density(y, np.exp(eta), **rest),
}


@pytest.mark.parametrize("model", RESPONSES)
def test_one_factor_maximises_the_exact_likelihood(model):
    y, grid = RESPONSES[model], np.linspace(-7, 7, 141)[:, None]
    found = jb.shrink(table(y), model, formula="y ~ x + (1 | a)", method="ml").fit

    def joint(values):
        intercept, slope, variance, *rest = values
        eta = intercept + slope * COLUMNS["x"] + grid * variance**0.5
        rows = DENSITIES[model](y, eta, **dict(zip(found.parameters, rest, strict=True)))
        return rows @ indicators(COLUMNS["a"]) + stats.norm.logpdf(grid) + np.log(0.1)

    def total(values):
        return special.logsumexp(joint(values), axis=0).sum()

    best = np.array([*found.coefficients, found.covariances["a"].item(), *found.parameters.values()])
    assert found.log_likelihood == pytest.approx(total(best), abs=1e-4)
    assert np.abs(optimize.approx_fprime(0 * best, lambda x: total(best * (1 + x)), 1e-7)).max() < 0.01
    means = (special.softmax(joint(best), axis=0) * grid).sum(axis=0) * best[2] ** 0.5
    np.testing.assert_allclose(found.effects["a"][:, 0], means, atol=1e-4)
    eta = best[0] + best[1] * COLUMNS["x"] + grid * best[2] ** 0.5
    eta += found.predictor.balance  # which a canonical link hardly needs
    assert abs(found.predictor.balance) < (1e-3 if model in ("binomial", "poisson") else 0.02)
    shares = special.softmax(joint(best), axis=0)[:, COLUMNS["a"]]
    rows = (shares * (special.expit(eta) if model == "binomial" else np.exp(eta))).sum(axis=0)
    np.testing.assert_allclose(found.predict(COLUMNS).mean, rows, rtol=2e-4)


@pytest.mark.parametrize(("amount", "dispersion", "power"), [(0.01, 2, 1.1), (1, 0.3, 1.5), (4, 1, 1.85)])
def test_the_tweedie_density_is_a_poisson_sum_of_gammas(x64, amount, dispersion, power):
    kernel = (amount / (1 - power) - 1 / (2 - power)) / dispersion
    found = tweedie.log_base_measure(*jnp.array([[amount], [dispersion], [power]])) + kernel
    np.testing.assert_allclose(found, tweedie_density(amount, np.ones(1), dispersion, power), rtol=1e-7)


def test_a_users_family_needs_only_its_log_normaliser():
    own = fitted(jb.ExponentialFamily(jnp.exp).observe(COUNTS, 1))
    built_in = fitted(likelihoods.Poisson(COUNTS, 1))
    np.testing.assert_allclose(own.effects["a"], built_in.effects["a"], atol=1e-4)
    np.testing.assert_allclose(own.predict(COLUMNS).mean, built_in.predict(COLUMNS).mean, rtol=1e-4)
    gaussian = fitted(jb.ExponentialFamily(lambda eta: eta**2 / 2).observe(30 * ETA, 1))
    exact = fit(30 * ETA, CROSSED, COLUMNS, "ml", se=1.0)
    np.testing.assert_allclose(gaussian.effects["b"], exact.effects["b"], rtol=1e-3)
    np.testing.assert_allclose(gaussian.effect_sds["b"], exact.effect_sds["b"], rtol=1e-3)


def test_an_exposure_is_an_offset_and_trials_are_repeated_rows():
    years = np.linspace(0.5, 2, len(ETA))
    exposed = fitted(likelihoods.Poisson(COUNTS, years))
    offset = fitted(
        likelihoods.Poisson(COUNTS, 1), CROSSED + " + offset(log(t))", columns=COLUMNS | {"t": years}
    )
    np.testing.assert_allclose(exposed.effects["a"], offset.effects["a"], atol=1e-4)
    rows = table(RESPONSES["binomial"])
    pooled = rows.group_by("a", "b").agg(pl.sum("y"), trials=pl.len())
    single, together = (
        jb.shrink(x, "binomial", formula="y ~ (1 | a)", method="ml").table for x in (rows, pooled)
    )
    assert_frame_equal(single, together, rel_tol=1e-3, abs_tol=1e-4)


@pytest.mark.parametrize(
    ("model", "role"), [("normal", "weight"), ("tweedie", "weight"), ("poisson", "exposure")]
)
def test_a_total_over_its_weight_is_an_average(model, role):
    rows = table(COUNTS * (weights := np.arange(len(ETA)) % 4)).with_columns(w=weights)
    averages = rows.with_columns(y=COUNTS) if role == "weight" else rows
    options = {"method": "ml"} | ({"power": 1.5} if model == "tweedie" else {})
    assert_frame_equal(
        jb.shrink(rows, model, formula="y / w ~ (1 | a)", **options).table,
        jb.shrink(averages, model, formula="y ~ (1 | a)", columns={role: "w"}, **options).table,
    )


@pytest.mark.end_to_end
@pytest.mark.parametrize("model", ["binomial", "poisson"])
def test_the_default_agrees_with_nuts(x64, model):
    import numpyro
    from numpyro import distributions as npd
    from numpyro.infer import MCMC, NUTS

    y = RESPONSES[model]
    found = jb.shrink(table(y), model, formula=CROSSED).fit
    units = dict(zip((x.name for x in found.layout.random), found.maximum.units, strict=True))

    def sample():
        beta = numpyro.sample("beta", npd.Normal(0, 100).expand([2]))
        eta = beta[0] + beta[1] * COLUMNS["x"]
        for name, unit in units.items():
            sd = numpyro.sample(f"sd_{name}", npd.HalfNormal(5 if model == "binomial" else 2.5))
            numpyro.factor(f"prior_{name}", jnp.log(sd) - jnp.log1p((sd / unit) ** 2))
            scores = numpyro.sample(f"z_{name}", npd.Normal().expand([COLUMNS[name].max() + 1]))
            eta += numpyro.deterministic(name, sd * scores)[COLUMNS[name]]
        rows = npd.Bernoulli(logits=eta) if model == "binomial" else npd.Poisson(jnp.exp(eta))
        numpyro.deterministic("mean", numpyro.sample("y", rows, obs=y) * 0 + rows.mean)

    chain = MCMC(NUTS(sample), num_warmup=500, num_samples=6000, progress_bar=False)
    chain.run(jax.random.key(0))
    draws, rows = chain.get_samples(), found.predict(COLUMNS)
    pairs = {name: (found.effects[name][:, 0], found.effect_sds[name][:, 0]) for name in units}
    pairs |= {
        "beta": (found.coefficients, found.standard_errors["coefficients"]),
        "mean": (rows.mean, rows.sd),
    }
    for name, (mean, sd) in pairs.items():
        assert np.abs((draws[name].mean(axis=0) - mean) / sd).max() < 0.15
        np.testing.assert_allclose(sd, draws[name].std(axis=0), rtol=0.1)


@pytest.mark.end_to_end
def test_propagation_finds_the_variance_that_laplace_misses():
    rng = np.random.default_rng(1)
    a, b = (rng.permutation(100_000) % 20_000 for _ in "ab")
    y = rng.binomial(1, special.expit(rng.normal(size=20_000)[a] + rng.normal(size=20_000)[b]))
    laplace, propagated = (
        np.mean(
            [
                *fitted(
                    likelihoods.Binomial(y, 1), "(1 | a) + (1 | b)", x, {"a": a, "b": b}
                ).covariances.values()
            ]
        )
        for x in ("laplace", "ml")
    )
    assert laplace < 0.8
    assert propagated == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("method", ["laplace", "ml"])
def test_the_solvers_agree(method):
    eta, columns = two_factors("random", 6000)
    data = likelihoods.Poisson(np.random.default_rng(0).poisson(np.exp(eta / 2)), 1)
    exact, iterative = (fitted(data, CROSSED, method, columns, solver=x) for x in ("exact", "iterative"))
    for factor in "ab":
        np.testing.assert_allclose(iterative.covariances[factor], exact.covariances[factor], rtol=0.01)
        np.testing.assert_allclose(iterative.effect_sds[factor], exact.effect_sds[factor], rtol=0.02)


@pytest.mark.parametrize("method", ["laplace", "ml", "bayes"])
@pytest.mark.parametrize("model", ["binomial", "poisson", "tweedie"])
def test_a_category_without_events_gets_a_finite_coefficient(model, method):
    rows = table(RESPONSES[model]).with_columns(pl.col("y") * ((pl.col("f") != "q") & (pl.col("a") != 0)))
    result = jb.shrink(rows, model, formula="y ~ f + (1 | a) + (1 | b)", method=method, per_row=True)
    assert result.fit.status == jb.Status.BOUNDARY
    assert -9 < result.fit.coefficients[1] < -3
    assert -6 < result.fit.effects["a"][0, 0] < 0
    assert "separate 80 rows" in result.summary
    assert result.table["expected"].sum() == pytest.approx(rows["y"].sum(), rel=1e-6)


def test_levels_whose_rows_are_all_alike_give_finite_answers():
    y = COLUMNS["a"] % 2
    result = jb.shrink(table(y), "binomial", formula="y ~ x + (1 | a)", per_row=True)
    assert result.fit.status == 0
    np.testing.assert_allclose(result.table["expected"], y, atol=0.05)


def test_overdispersion_is_reported_with_the_model_for_it():
    calm, wild = (
        jb.shrink(table(y), "poisson", formula=CROSSED, method="ml")
        for y in (
            np.random.default_rng(2).poisson(np.exp(COLUMNS["x"] / 3 + 1)),
            RESPONSES["negative-binomial"],
        )
    )
    assert calm.fit.overdispersion == pytest.approx(1, abs=0.2)
    assert wild.fit.overdispersion > 1.5
    assert ["negative-binomial" in x.summary for x in (calm, wild)] == [False, True]


@pytest.mark.parametrize("model", RESPONSES)
def test_a_saved_fit_predicts_as_the_fit_does(command, tmp_path, model):
    (rows := table(RESPONSES[model])).write_csv(data := tmp_path / "data.csv")
    saved = tmp_path / "fit.json"
    own, _ = command("fit", data, "--model", model, "--formula", CROSSED, "--per-row", "--save", saved)
    assert_frame_equal(command("apply", saved, data)[0], own)
    assert own["expected"].sum() == pytest.approx(rows["y"].sum(), rel=1e-6)
    assert own.select(pl.col("y").is_between("predictive_lower", "predictive_upper")).mean().item() > 0.93
    new = jb.load(saved).apply(pl.DataFrame({"a": [3, 99, 99], "b": [2, 2, 77], "x": 0.5}))
    assert (new["upper"] / new["lower"]).is_sorted()


def test_slices_truth_values_and_plots():
    rows = table(RESPONSES["binomial"] == 1)
    options = {"formula": "y ~ x + (1 | a)", "method": "ml"}
    sliced, alone = (
        jb.shrink(rows, "binomial", by="f", **options),
        jb.shrink(rows.filter(f="q").cast({"y": int}), "binomial", **options),
    )
    assert_frame_equal(sliced.table.filter(f="q").drop("f"), alone.table)
    assert jb.plot(alone).axes


@pytest.mark.parametrize(
    ("model", "y", "options", "message"),
    [
        ("binomial", COUNTS, {}, "more than the trials; name them with"),
        ("poisson", COUNTS + 0.5, {}, "whole"),
        ("poisson", -COUNTS, {}, "negative"),
        ("poisson", COUNTS, {"method": "reml"}, "laplace"),
        ("poisson", COUNTS + 1, {"formula": "log(y) ~ (1 | a)"}, "a link of its own"),
        ("binomial", COUNTS, {"formula": "cbind(y, x) ~ (1 | a)"}, "trials"),
        ("tweedie", COUNTS, {"formula": "y / a ~ (1 | b)"}, "where the weight is 0"),
        ("tweedie", COUNTS, {"formula": "y / a ~ (1 | b)", "columns": {"weight": 1}}, "names the weight"),
        ("gamma", COUNTS, {}, "leave zeros out"),
        ("tweedie", 0 * COUNTS, {}, "every amount is 0"),
        ("tweedie", COUNTS, {"power": 2.5}, "power"),
        ("tweedie", COUNTS, {"formula": None}, "needs `formula`"),
    ],
)
def test_mistakes_are_named(model, y, options, message):
    with pytest.raises(ValueError, match=message):
        jb.shrink(table(y), model, **{"formula": CROSSED} | options)


def _summary(exposure, method):
    found = fitted(likelihoods.Poisson(COUNTS.astype(exposure.dtype), exposure), method=method)
    return found.coefficients[1] + found.effects["a"][0, 0] + found.covariances["b"][0, 0]


@pytest.mark.end_to_end
def test_float32_under_jit_and_vmap():
    exposures = np.random.default_rng(0).uniform(0.5, 2, (2, len(ETA)))
    found = jax.jit(jax.vmap(lambda x: _summary(x, "ml")))(jnp.asarray(exposures))
    np.testing.assert_allclose(found, [_summary(x, "ml") for x in exposures], atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["laplace", "ml"])
def test_gradients_pass_through_the_fit(x64, method):
    ones, direction = np.ones(len(ETA)), np.random.default_rng(0).normal(size=len(ETA))
    expected = central_difference(lambda x: _summary(ones + x * direction, method), 0, 0.02)
    found = jax.jit(jax.grad(lambda x: _summary(x, method)))(ones) @ direction
    assert found == pytest.approx(expected, rel=0.01)


def test_rare_counts_in_many_levels_have_the_errors_of_the_exact_likelihood():
    """The intercept and the variance are strongly tied, so the nodes must have the right spread."""
    rng, a = np.random.default_rng(1), np.arange(9000) // 3
    y = rng.poisson(np.exp(-1.5 + rng.normal(size=3000)[a]))
    found = jb.fit(likelihoods.Poisson(y), dist.Normal, formula="1 + (1 | a)", covariates={"a": a})
    totals, repeats = np.unique(np.bincount(a, y), return_counts=True)
    scores = np.linspace(-7, 7, 141)
    intercepts, logs = np.meshgrid(np.linspace(-1.8, -1.2, 31), np.linspace(-0.2, 0.2, 31))
    means = 3 * np.exp(intercepts[..., None] + np.exp(logs)[..., None] * scores)
    marginals = stats.poisson.pmf(totals, means[..., None]).mT @ stats.norm.pdf(scores)
    shares = special.softmax(np.log(marginals) @ repeats).ravel()
    exact = np.sqrt(np.cov([intercepts.ravel(), logs.ravel()], aweights=shares, ddof=0).diagonal())

    assert found.coefficients[0] == pytest.approx(shares @ intercepts.ravel(), abs=0.05 * exact[0])
    assert found.standard_errors["coefficients"][0] == pytest.approx(exact[0], rel=0.02)
    assert np.log(found.variance_draws()[1]["a"]).std() / 2 == pytest.approx(exact[1], rel=0.05)
    np.testing.assert_array_equal(found.predict({"a": [0, 0, 0]}).cdf([-1, np.inf, np.nan]), [0, 1, np.nan])


def test_a_sharp_shape_at_its_limit_gives_the_poisson_fit():
    """Half of the nodes then lie beyond the limit, so there must be more than the narrow axes need."""
    rng, a = np.random.default_rng(0), np.arange(8000) // 8
    rows = pl.DataFrame({"a": a, "y": rng.poisson(np.exp(5 + 0.3 * rng.normal(size=1000)[a]))})
    found, poisson = (jb.shrink(rows, x, formula="y ~ (1 | a)").fit for x in ("negative-binomial", "poisson"))
    assert np.sum(found.weights > 0.01) >= 3
    assert found.covariances["a"] == pytest.approx(poisson.covariances["a"], rel=0.01)
    np.testing.assert_allclose(found.effect_sds["a"], poisson.effect_sds["a"], 0.02)


@pytest.mark.end_to_end
def test_a_fit_converges_where_nearly_all_levels_have_no_event():
    rng, rows = np.random.default_rng(0), 30_000
    a, b, x = rng.integers(0, 3000, rows), rng.integers(0, 200, rows), rng.normal(size=rows)
    y = rng.poisson(0.0015 * np.exp(0.3 * x + rng.normal(0, 1, 3000)[a] + rng.normal(0, 0.4, 200)[b]))
    columns = {"x": x, "a": a, "b": b}
    fit = jb.fit(likelihoods.Poisson(y, 1.0), dist.Normal, formula="x + (1|a) + (1|b)", covariates=columns)
    assert fit.status == jb.Status.OK
    assert abs(fit.coefficients - [np.log(0.0015), 0.3]).max() < 2 * fit.standard_errors["coefficients"].max()
