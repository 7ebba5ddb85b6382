"""Mixed models for counts and amounts, and drift, from a data frame.

The verbal aggression data need `Rscript` with lme4, and the tariff needs it with glmmTMB.
"""

import functools
import subprocess
import tempfile

import numpy as np
import polars as pl

import jaxbayes as jb
from bench.harness import Race, benchmark
from bench.mixed import CROSSED, crossed

AGGRESSION = "r2 ~ Anger + Gender + btype + situ + (1 | id) + (1 | item)"
TARIFF = "rate ~ age + fuel + power + (1 | region/postcode) + (1 | vehicle)"
DRIFT = "y ~ (1 | group) + ar1(period | group)"


def policies(count):
    """A tenth of them have a claim. There is a postcode for each 200, and a vehicle for each 500."""
    rng = np.random.default_rng(0)
    postcode, vehicle = (rng.integers(0, count // each, count) for each in (200, 500))
    age, fuel, power = rng.uniform(18, 85, count), rng.integers(0, 2, count), rng.integers(0, 6, count)
    effects = [
        rng.normal(0, sd, x.max() + 1)[x] for x, sd in ((postcode % 20, 0.2), (postcode, 0.3), (vehicle, 0.4))
    ]
    years = rng.uniform(0.1, 1, count)
    claims = rng.poisson(years * np.exp(-1.6 - 0.01 * age + 0.2 * fuel + 0.05 * power + sum(effects)))
    return pl.DataFrame(
        {
            "rate": rng.gamma(1.5 * claims, 1000) / years,
            "years": years,
            "age": age,
            "fuel": np.array(["diesel", "petrol"])[fuel],
            "power": np.array(list("abcdef"))[power],
            "region": postcode % 20,
            "postcode": postcode,
            "vehicle": vehicle,
        }
    )


def drifting(groups, periods, correlation=0.8, drift=0.5, seed=0):
    """Each group's true value in each period, and normal and Poisson rows."""
    rng = np.random.default_rng(seed)
    paths = rng.normal(size=(periods, groups))
    for period in range(1, periods):
        paths[period] = correlation * paths[period - 1] + np.sqrt(1 - correlation**2) * paths[period]
    truth = (drift * paths + rng.normal(0, 0.4, groups)).T.ravel()
    group, period = np.divmod(np.arange(groups * periods), periods)
    rows = {"y": rng.normal(truth, 0.7), "count": rng.poisson(2 * np.exp(truth)), "truth": truth}
    return pl.DataFrame({"group": group, "period": period, **rows})


def _in_r(table, package, call):
    """The seconds that the call takes within R, and its log likelihood."""
    with tempfile.TemporaryDirectory() as folder:
        table.write_csv(f"{folder}/data.csv")
        script = (
            f"library({package}); d = read.csv('{folder}/data.csv'); "
            f"cat(system.time(m <- {call})[3], format(logLik(m), digits = 12))"
        )
        printed = subprocess.run(["Rscript", "-e", script], check=True, capture_output=True, text=True).stdout
    return tuple(map(float, printed.split()))


def _log_likelihood(table, model, formula, method, **options):
    return [
        np.atleast_1d(jb.shrink(table, model, formula=formula, method=method, **options).fit.log_likelihood)
    ]


def _against_r(name, ours, peer, target, tolerance, *call):
    seconds, value = _in_r(*call)
    return Race(name, ours, peer, lambda: [np.array([value])], target, tolerance, lambda _: seconds)


@benchmark
def verbal_aggression():
    import glmm

    table = pl.read_csv("tests/cases/mixed_verbal_aggression/data.csv")
    frame = table.with_columns(pl.col("id").cast(pl.String)).to_pandas()
    laplace, ml = (
        functools.partial(_log_likelihood, frame, "binomial", AGGRESSION, x) for x in ("laplace", "ml")
    )

    def peer():
        return [np.atleast_1d(glmm.fit(frame, AGGRESSION, family="binomial").loglik)]

    yield Race("Verbal aggression by `laplace`", laplace, "glmm", peer, 1, 1e-4)
    yield _against_r(
        "The same by `ml`", ml, "lme4", 10, None, table, "lme4", f"glmer({AGGRESSION}, d, binomial)"
    )


@benchmark
def binary_million():
    import gpboost

    table = crossed(10**6, 50_000, 20_000, binary=True)

    def ours():
        fit = jb.shrink(table, "binomial", formula=CROSSED, method="ml").fit
        return [np.array([x.item() for x in fit.covariances.values()])]

    def peer():
        model = gpboost.GPModel(group_data=table["a", "b"].to_numpy(), likelihood="bernoulli_logit")
        model.fit(y=table["y"].to_numpy(), X=table.select(pl.lit(1.0), pl.col("^x.$")).to_numpy())
        return [model.get_cov_pars().to_numpy()[0]]

    yield Race("1e6 binary rows, 50,000 × 20,000 levels", ours, "GPBoost, by Laplace", peer, 5, None)


@benchmark
def tweedie_tariff():
    table = policies(10**5)
    ours = functools.partial(_log_likelihood, table, "tweedie", TARIFF, "ml", columns={"weight": "years"})
    call = f"glmmTMB({TARIFF}, d, tweedie, dispformula = ~offset(-log(years)))"
    yield _against_r("A Tweedie tariff of 1e5 policies", ours, "glmmTMB", 20, 1e-5, table, "glmmTMB", call)


if __name__ == "__main__":  # these have a time to meet, and no peer
    import time

    histories, tariff = drifting(10**5, 20), policies(10**6)
    jobs = {
        "Drift, 1e5 groups × 20 periods, normal": (histories, "normal", DRIFT, {}),
        "The same, Poisson": (histories, "poisson", DRIFT.replace("y", "count", 1), {}),
        "A Tweedie tariff of 1e6 policies": (tariff, "tweedie", TARIFF, {"weight": "years"}),
    }
    for name, (table, model, formula, columns) in jobs.items():
        for method in ("ml", "bayes"):
            start = time.perf_counter()
            fit = jb.shrink(table, model, formula=formula, method=method, columns=columns).fit
            print(f"{name}, by {method}: {time.perf_counter() - start:.1f} s", fit, flush=True)
