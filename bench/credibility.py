"""Credibility and the multivariate fit, beside NumPy and R's actuar and metafor."""

import functools
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import polars as pl

import jaxbayes as jb
from bench.harness import Race, benchmark
from jaxbayes import credibility, likelihoods
from jaxbayes import distributions as dist

PERIODS = 10

# R times itself, so that neither its start nor reading the data counts.
R_PROGRAM = """
suppressMessages(library({package}))
data <- read.csv("data.csv")
run <- function() {{ {body} }}
times <- c()
while (length(times) < 5 && sum(times) < 2) times <- c(times, system.time(answer <- run())[["elapsed"]])
cat(jsonlite::toJSON(list(seconds = median(times), answer = as.vector(answer)), digits = NA))
"""


def against_r(name, ours, package, body, columns, target, tolerance=1e-6):
    """A race with an R expression, or none if R is absent."""
    if shutil.which("Rscript") is None:
        print(f"Skipped {name}: it needs Rscript on PATH, with {package} and jsonlite.", file=sys.stderr)
        return
    with tempfile.TemporaryDirectory() as folder:
        pl.DataFrame(columns).write_csv(Path(folder) / "data.csv")
        (Path(folder) / "peer.R").write_text(R_PROGRAM.format(package=package, body=body))
        done = subprocess.run(["Rscript", "peer.R"], cwd=folder, stdout=subprocess.PIPE, check=True)
    peer = json.loads(done.stdout)
    answer = np.array(peer["answer"])
    yield Race(name, ours, package, lambda: answer, target, tolerance, lambda _: peer["seconds"][0])


def against_actuar(
    name, ours, panel, target, formula="~group", options="", premiums="predict(fit)", **labels
):
    value, weight = panel
    columns = {"group": np.arange(len(value)) + 1, **labels}
    columns |= {
        f"{letter}{t}": x[:, t] for letter, x in (("r", value), ("w", weight)) for t in range(PERIODS)
    }
    body = f"fit <- cm({formula}, data, ratios = r0:r9, weights = w0:w9{options}); {premiums}"
    return against_r(name, ours, "actuar", body, columns, target)


def portfolio(groups, means=0.0):
    rng = np.random.default_rng(1)
    weight = rng.uniform(1, 20, (groups, PERIODS))
    return 100 + means + rng.normal(size=(groups, 1)) + 8 * rng.normal(
        size=weight.shape
    ) / weight**0.5, weight


def plain_sums(value, weight):
    total = weight.sum(axis=1)
    mean = (weight * value).sum(axis=1) / total
    return total, mean, (weight * (value - mean[:, None]) ** 2).sum()


def tuned_sums(value, weight):
    total = weight @ np.ones(PERIODS)
    mean = np.einsum("gt,gt->g", weight, value) / total
    residual = value - mean[:, None]
    return total, mean, np.einsum("gt,gt,gt->", weight, residual, residual)


def numpy_buhlmann_straub(value, weight, sums):
    total, mean, squares = sums(value, weight)
    within = squares / (value.size - len(value))
    gap = mean - total @ mean / total.sum()
    between = (total @ gap**2 - (len(value) - 1) * within) / (total.sum() - total @ total / total.sum())
    share = total / (total + within / between)
    collective = share @ mean / share.sum()
    return collective + share * (mean - collective)


def premiums(*panel, **options):
    return lambda: credibility.hierarchical(*panel, **options).posterior().mean


@benchmark
def buhlmann_straub():
    panel = portfolio(10**6)
    for place, arrays, target in (("on the device", [*map(jnp.asarray, panel)], 3), ("from NumPy", panel, 1)):
        for peer_name, sums in (("NumPy", plain_sums), ("NumPy with einsum and BLAS", tuned_sums)):
            peer = functools.partial(numpy_buhlmann_straub, *panel, sums)
            yield Race(
                f"Bühlmann-Straub, 1e6 groups × 10, {place}",
                premiums(*arrays),
                peer_name,
                peer,
                target,
                1e-12,
            )
    small = portfolio(10**5)
    yield from against_actuar("Bühlmann-Straub, 1e5 groups × 10, from NumPy", premiums(*small), small, 10)


@benchmark
def hierarchical():
    sector = np.arange(10**4) // 100
    panel = portfolio(10**4, np.random.default_rng(2).normal(size=(100, 1))[sector])
    for method, theirs in (("unbiased", "Buhlmann-Gisler"), ("iterative", "iterative")):
        yield from against_actuar(
            f"Hierarchy, 1e4 groups in 100 sectors, {method}",
            premiums(*panel, nest=[sector], method=method),
            panel,
            20,
            "~sector + sector:group",
            f', method = "{theirs}"',
            "predict(fit)$group",
            sector=sector + 1,
        )


@benchmark
def regression():
    periods = np.arange(1.0, PERIODS + 1)
    panel = portfolio(10**4, np.random.default_rng(2).normal(0, 0.5, (10**4, 1)) * periods)
    for intercept, method, adjusted in (("barycentre", "unbiased", "TRUE"), ("origin", "iterative", "FALSE")):

        def ours(intercept=intercept, method=method):
            fit = credibility.hachemeister(*panel, covariates=periods, intercept=intercept, method=method)
            return fit.predict(PERIODS + 1).mean

        yield from against_actuar(
            f"Regression, 1e4 groups, {intercept}, {method}",
            ours,
            panel,
            20,
            options=f", regformula = ~time, regdata = data.frame(time = 1:10), adj.intercept = {adjusted}",
            premiums="predict(fit, newdata = data.frame(time = 11))",
        )


@benchmark
def linear_estimates():
    rng = np.random.default_rng(1)
    roots = rng.normal(size=(10**6, 4, 6))
    noises, average, mean = roots @ roots.mT, rng.normal(size=(10**6, 4)), np.arange(4.0)
    between, counts = noises[0], rng.uniform(1, 50, 10**6)
    for own, within, n in (("n", noises[1], counts), ("E", noises, np.array(1.0))):

        def peer(within=within, n=n):
            total = between + (within / n[:, None, None] if n.ndim else within)
            return mean + np.linalg.solve(total, (average - mean)[..., None])[..., 0] @ between

        arrays = average, mean, within, between, n
        for place, given in (("on the device", [*map(jnp.asarray, arrays)]), ("from NumPy", arrays)):
            name = f"1e6 estimates, p = 4, each with its own {own}, {place}"
            yield Race(
                name,
                lambda given=given: credibility.linear_estimate(*given),
                "numpy.linalg.solve",
                peer,
                5,
                1e-10,
            )


@benchmark
def long_table():
    """Ten times the rows should take about ten times as long, where quadratic growth would take 100."""

    def table(rows, groups):
        rng = np.random.default_rng(3)
        group = rng.integers(groups, size=rows)
        value = rng.normal(size=groups)[group] + rng.normal(size=rows)
        frame = pl.DataFrame({"group": group, "value": value, "weight": rng.uniform(1, 20, rows)})
        return frame.with_columns(group=pl.format("policy-{}", "group"))

    small = table(10**6, 10**5)
    for name, groups in (("1e5", 10**5), ("1e6", 10**6)):
        large = table(10**7, groups)
        yield Race(
            f"`shrink`, 1e7 shuffled rows with {name} text labels",
            lambda large=large: jb.shrink(large, "credibility"),
            "10 × its own time on 1e6 rows with 1e5 labels",
            lambda: jb.shrink(small, "credibility"),
            0.8,
            None,
            lambda seconds: 10 * seconds,
        )


@benchmark
def multivariate():
    rng = np.random.default_rng(1)
    se = rng.uniform(0.5, 1.5, (200, 3))
    estimate = rng.multivariate_normal([0, 1, 2], np.eye(3) + 0.5, 200) + se * rng.normal(size=se.shape)
    covariance = se[..., None] ** 2 * np.eye(3)
    group, outcome = np.indices(se.shape).reshape(2, -1)
    yield from against_r(
        "Multivariate normal fit, 200 groups × 3 outcomes",
        lambda: jb.fit(
            likelihoods.MultivariateNormal(estimate, covariance), dist.MultivariateNormal, method="ml"
        ).prior.covariance.ravel(),
        "metafor",
        "rma.mv(y, v, mods = ~factor(outcome) - 1, random = ~factor(outcome) | group, "
        'struct = "UN", method = "ML", data = data, sparse = TRUE)$G',
        {"y": estimate.ravel(), "v": se.ravel() ** 2, "group": group, "outcome": outcome},
        2,
        1e-4,
    )
