"""Simulations of mixed models for counts and amounts: `python -m bench.coverage_generalised [DATA_SETS]`."""

import sys
import warnings

import jax
import numpy as np
import polars as pl
from scipy import special

import jaxbayes as jb
from bench.generalised import drifting
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

CROSSED, DRIFT = "y ~ x + (1 | a) + (1 | b)", "y ~ x + (1 | a) + ar1(b | a)"
DRAWS = {
    "normal": lambda rng, mean: rng.normal(mean),
    "binomial": lambda rng, mean: rng.binomial(1, mean),
    "poisson": lambda rng, mean: rng.poisson(mean),
    "negative-binomial": lambda rng, mean: rng.poisson(rng.gamma(2, mean / 2)),
    "gamma": lambda rng, mean: rng.gamma(2, mean / 2),
    "tweedie": lambda rng, mean: rng.gamma(2 * rng.poisson(mean**0.667), mean**0.333 / 2),
}
LIKELIHOODS = {
    "normal": likelihoods.Normal,
    "binomial": likelihoods.Binomial,
    "poisson": likelihoods.Poisson,
    "negative-binomial": likelihoods.NegativeBinomial,
    "gamma": likelihoods.Gamma,
    "tweedie": likelihoods.Tweedie,
}
SDS = (0.3, 1)
# The model, the formula, the levels of a and b, the rows, and the intercept.
DESIGNS = {
    "binary, 5 rows a level": ("binomial", CROSSED, 100, 100, 500, 0),
    "rare counts, 5 rows a level": ("poisson", CROSSED, 100, 100, 500, -2),
    "binary, one factor of 5 levels": ("binomial", "y ~ x + (1 | a)", 5, 1, 100, 0),
    **{f"{model}, 5 × 8": (model, CROSSED, 5, 8, 100, 0) for model in list(DRAWS)[1:]},
    **{f"{model} drift, 20 × 6": (model, DRIFT, 20, 6, 240, 0) for model in ("normal", "poisson")},
}


def simulate(rng, sd, model, formula, first, second, rows, intercept, fixed=None):
    """A table with each row's true mean, and the effects of a. `fixed` draws the design."""
    fixed = fixed or np.random.default_rng(0)
    a, b, x = fixed.permutation(rows) % first, fixed.permutation(rows) % second, fixed.normal(size=rows)
    effects, paths = rng.normal(0, sd, first), rng.normal(0, sd, (second, first))
    for period in range(1, second):
        paths[period] = 0.6 * paths[period - 1] + 0.8 * paths[period]
    other = paths[b, a] if formula == DRIFT else (formula == CROSSED) * rng.normal(0, sd, second)[b]
    eta = intercept + 0.3 * x + effects[a] + other
    mean = eta if model == "normal" else special.expit(eta) if model == "binomial" else np.exp(eta)
    return pl.DataFrame({"a": a, "b": b, "x": x, "mean": mean, "y": DRAWS[model](rng, mean)}), effects


def coverage(design, data_sets):
    """The default's at each sd: of the effects of a, and of the worse coefficient."""
    rng, (model, formula, *_, intercept) = np.random.default_rng(0), DESIGNS[design]
    columns = simulate(rng, 1, *DESIGNS[design])[0]
    options = {"formula": formula, "fit_noise": model in ("normal", "negative-binomial", "gamma")}

    @jax.jit
    def held(y, effects):
        fit = jb.fit(LIKELIHOODS[model](y, 1.0), dist.Normal, covariates=columns, **options)
        own = fit.posterior("a").cdf(effects[:, None])
        shares = own, *fit.coefficient_posterior.cdf(np.array([intercept, 0.3]))
        return [(abs(x - 0.5) <= 0.475).mean() for x in shares]

    for sd in SDS:
        drawn = (simulate(rng, sd, *DESIGNS[design]) for _ in range(data_sets))
        with jax.enable_x64(True):
            found = [held(table["y"].cast(float).to_numpy(), effects) for table, effects in drawn]
        effects, *coefficients = 100 * np.mean(found, axis=0)
        yield effects, min(coefficients)


def coverage_of_rows(design, data_sets):
    """Of each row's mean, with effects of sd 1."""
    rng, (model, formula, *_) = np.random.default_rng(0), DESIGNS[design]
    tables = (simulate(rng, 1, *DESIGNS[design])[0] for _ in range(data_sets))
    inside = pl.col("mean").is_between("lower", "upper").mean()
    return 100 * np.mean(
        [jb.shrink(x, model, formula=formula, per_row=True).table.select(inside).item() for x in tables]
    )


def variances(model, intercept, data_sets, levels=1000):
    """The average estimate of two crossed variances of 1, with five rows a level, by each method."""
    rng = np.random.default_rng(0)
    tables = [
        simulate(rng, 1, model, CROSSED, levels, levels, 5 * levels, intercept, rng)[0]
        for _ in range(data_sets)
    ]
    return {
        method: np.mean(
            [[*jb.shrink(x, model, formula=CROSSED, method=method).fit.covariances.values()] for x in tables]
        )
        for method in ("laplace", "ml", "bayes")
    }


def forecast_errors(drift, groups=1000, periods=8, data_sets=5):
    """A drift's squared error on the rows of a held-out period, over static credibility's."""
    errors = np.zeros((2, 2))
    for seed in range(data_sets):
        table = drifting(groups, periods + 1, drift=drift, seed=seed)
        past, new = table.filter(pl.col("period") < periods), table.filter(period=periods)
        for k, (model, y) in enumerate([("normal", "y"), ("poisson", "count")]):
            for j, term in enumerate([" + ar1(period | group)", ""]):
                fit = jb.shrink(past, model, formula=f"{y} ~ (1 | group){term}").fit
                errors[k, j] += np.mean((fit.predict(new).mean - new[y].to_numpy()) ** 2)
    return errors[:, 0] / errors[:, 1]


if __name__ == "__main__":
    warnings.simplefilter("ignore", jb.NumericalWarning)
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 500
    print("| Design |", *(f"sd {x:g} |" for x in SDS), "Rows' means |\n|---|--:|--:|--:|")
    for name in DESIGNS:
        cells = [f"{a:.1f} / {b:.1f} |" for a, b in coverage(name, count)]
        print(f"| {name} |", *cells, f"{coverage_of_rows(name, count // 12):.1f} |", flush=True)
    for model, intercept in (("binomial", 0), ("poisson", -3)):
        print(f"Variances, {model}:", variances(model, intercept, count // 25), flush=True)
    for drift in (0, 0.25, 0.5):
        print(f"Drift of sd {drift}: normal and Poisson errors", forecast_errors(drift).round(3), flush=True)
