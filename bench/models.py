"""Every model through Python, `shrink` and the command line, cold and warm, with intervals.

`python -m bench.models [WORD ...]` prints a Markdown table. A word chooses models, sizes or interfaces.
Each cell is a new process that starts with no compiled code.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl

import jaxbayes as jb
from bench.harness import duration, median_time, timed
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

SIZES = {"10": 10, "1e4": 10**4, "1e6": 10**6}
INTERFACES = ("python", "shrink", "cli")
PATIENCE = 300


def binomial(rng, n):
    trials = 1 + rng.negative_binomial(2, 0.02, n)
    return {"successes": rng.binomial(trials, rng.beta(4, 21, n)), "trials": trials}


def poisson(rng, n):
    exposure = rng.lognormal(2, 1, n)
    return {"count": rng.poisson(exposure * rng.gamma(3, 0.2, n)), "exposure": exposure}


def normal(rng, n):
    se = rng.lognormal(0, 0.4, n)
    return {"estimate": rng.standard_t(4, n) + se * rng.normal(size=n), "se": se}


def variance(rng, n):
    df = rng.integers(3, 12, n)
    return {"variance": 6 / rng.chisquare(8, n) * rng.chisquare(df) / df, "df": df}


def location(rng, n):
    return {"value": 2 * rng.normal(size=(n, 1)) + rng.standard_t(3, (n, 5))}


def multinomial(rng, n):
    counts = rng.multinomial(rng.integers(5, 200, n), rng.dirichlet([2, 5, 9, 3], n))
    return {"category": np.broadcast_to(np.arange(4), (n, 4)), "count": counts}


def multivariate(rng, n):
    se = rng.uniform(0.5, 1.5, (n, 3))
    estimate = rng.normal(size=(n, 1)) + rng.normal(size=(n, 3)) * np.hypot(se, 0.7)
    return {"outcome": np.broadcast_to(np.arange(3), (n, 3)), "estimate": estimate, "se": se}


def credibility(rng, n):
    weight = rng.gamma(2, 10, (n, 5))
    return {"value": rng.gamma(20, 5, (n, 1)) + rng.normal(0, 120 / weight**0.5), "weight": weight}


def fitting(likelihood, prior, **options):
    def run(columns):
        post = jb.fit(likelihood(**columns), prior, **options).posterior()
        return post.mean, post.sd, post.interval(0.95)

    return run


def premiums(columns):
    post = jb.credibility.buhlmann_straub(**columns).posterior()
    return post.mean, post.mean - 1.96 * post.sd, post.mean + 1.96 * post.sd


def repeats(value):
    return likelihoods.Location(value, dist.StudentT(4.0))


def shares(category, count):
    return likelihoods.Multinomial(count)


def vectors(outcome, estimate, se):
    return likelihoods.MultivariateNormal(estimate, se[..., None] ** 2 * np.eye(3))


class Case(NamedTuple):
    draw: Callable
    """Named like the model. It gives each column with a row per group."""
    prior: str
    in_python: Callable


CASES = {
    "binomial": Case(binomial, "beta", fitting(likelihoods.Binomial, dist.Beta)),
    "poisson": Case(poisson, "gamma", fitting(likelihoods.Poisson, dist.Gamma)),
    "normal": Case(normal, "normal", fitting(likelihoods.Normal, dist.Normal)),
    "variance": Case(variance, "inverse-gamma", fitting(likelihoods.Variance, dist.InverseGamma)),
    "multinomial": Case(multinomial, "dirichlet", fitting(shares, dist.Dirichlet)),
    "multivariate": Case(multivariate, "normal", fitting(vectors, dist.MultivariateNormal)),
    "credibility": Case(credibility, "none", premiums),
    "location": Case(location, "normal", fitting(repeats, dist.Normal, fit_noise=True)),
    "student-t": Case(normal, "student-t", fitting(likelihoods.Normal, dist.StudentT)),
    "horseshoe": Case(normal, "horseshoe", fitting(likelihoods.Normal, dist.Horseshoe)),
    "point-laplace": Case(normal, "point-laplace", fitting(likelihoods.Normal, dist.PointLaplace)),
    "adaptive": Case(normal, "adaptive", fitting(likelihoods.Normal, dist.AdaptiveShrinkage)),
    "nonparametric": Case(poisson, "nonparametric", fitting(likelihoods.Poisson, dist.Nonparametric)),
}


def columns_of(case, size):
    return case.draw(np.random.default_rng(7), SIZES[size])


def as_table(columns):
    shape = next(iter(columns.values())).shape
    group = "g" + pl.Series(np.indices(shape)[0].ravel()).cast(pl.String)
    return pl.DataFrame({"group": group} | {name: x.ravel() for name, x in columns.items()})


def print_times(name, size, interface):
    """The first call in this process, and the second, or the median of several if they are short."""
    case = CASES[name]
    columns = columns_of(case, size)
    table = as_table(columns)
    run = {
        "python": lambda: case.in_python(columns),
        "shrink": lambda: jb.shrink(table, case.draw.__name__, prior=case.prior),
    }[interface]
    first, second = timed(run)[0], timed(run)[0]
    print(first, median_time(run) if second < 0.5 else second)


def cold_and_warm(name, size, interface, folder):
    def run(*arguments, **environment):
        start, command = time.perf_counter(), [sys.executable, *arguments]
        output = subprocess.check_output(command, env=os.environ | environment, timeout=PATIENCE)
        return time.perf_counter() - start, output

    if interface != "cli":
        code = f"from bench.models import print_times; print_times{name, size, interface}"
        return map(float, run("-c", code)[1].split())
    case = CASES[name]
    as_table(columns_of(case, size)).write_csv(data := f"{folder}/data.csv")
    flags = "--model", case.draw.__name__, "--prior", case.prior, "--out", f"{folder}/result.csv"
    return [run("-m", "jaxbayes", "fit", data, *flags, JAX_COMPILATION_CACHE_DIR=folder)[0] for _ in range(2)]


def cell(name, size, interface):
    with tempfile.TemporaryDirectory() as folder:
        try:
            cold, warm = cold_and_warm(name, size, interface, folder)
        except subprocess.TimeoutExpired:
            return f"over {PATIENCE} s"
    return f"{cold:.1f} s / {duration(warm)}"


def main(words):
    if unknown := set(words) - {*CASES, *SIZES, *INTERFACES}:
        sys.exit(f"unknown: {', '.join(unknown)}; choose from {', '.join([*CASES, *SIZES, *INTERFACES])}")
    names, sizes, interfaces = (
        [word for word in known if word in words] or known for known in (CASES, SIZES, INTERFACES)
    )
    print(f"| Model or prior | Groups | {' | '.join(interfaces)} |\n|---|--:|{'--:|' * len(interfaces)}")
    for name in names:
        for size in sizes:
            print(f"| {name} | {size} | {' | '.join(cell(name, size, x) for x in interfaces)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
