"""Tables of a million rows: whole runs of the command line, and `shrink` beside the same call on arrays."""

import compileall
import os
import subprocess
import sys
import tempfile

import numpy as np
import polars as pl

import jaxbayes as jb
from bench.harness import Race, benchmark, paced
from jaxbayes import likelihoods

ROWS = 10**6


def _tables():
    """For each model: its rows, its further settings, and the same data for `fit`."""
    rng = np.random.default_rng(0)
    size = rng.integers(1, 2000, ROWS)
    se, df, claims = size**-0.5, 4 + size % 20, 1 + size % 50
    successes, count = rng.binomial(size, rng.beta(3, 30, ROWS)), rng.poisson(size * rng.gamma(3, 0.03, ROWS))
    estimate, variance = (
        rng.normal(rng.normal(0, 0.1, ROWS), se),
        rng.chisquare(df) / df / rng.gamma(5, 0.2, ROWS),
    )
    value = rng.gamma(claims, 1 / claims) / rng.gamma(5, 0.2, ROWS)
    lumpy = rng.negative_binomial(claims, rng.beta(20, 10, ROWS))
    given = {"shape": 1}
    return {
        "binomial": (
            {"successes": successes, "trials": size},
            {},
            lambda: likelihoods.Binomial(successes, size),
        ),
        "poisson": ({"count": count, "exposure": size}, {}, lambda: likelihoods.Poisson(count, size)),
        "normal": ({"estimate": estimate, "se": se}, {}, lambda: likelihoods.Normal(estimate, se)),
        "variance": ({"variance": variance, "df": df}, {}, lambda: likelihoods.Variance(variance, df)),
        "gamma": (
            {"value": value, "weight": claims},
            given,
            lambda: likelihoods.Gamma(value * claims, claims),
        ),
        "negative-binomial": (
            {"count": lumpy, "exposure": claims},
            given,
            lambda: likelihoods.NegativeBinomial(lumpy, claims),
        ),
    }


@benchmark
def command_line():
    """Each run is a new process. The first has no compiled code."""
    compileall.compile_dir(jb.__path__[0], quiet=1)  # as installing does
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"XDG_CACHE_HOME": folder}

        def run(*arguments):
            command = [sys.executable, "-m", "jaxbayes", *arguments]
            return lambda: (
                subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True).returncode
            )

        yield paced("`--help`", run("--help"), 0.1)
        for model, (columns, settings, _) in _tables().items():
            pl.DataFrame(columns).with_row_index("group").write_csv(data := f"{folder}/data.csv")
            flags = ["fit", data, "--model", model, "--out", f"{folder}/result.csv"]
            yield paced(f"{model}, CSV to CSV", run(*flags, *(f"--{k}={v}" for k, v in settings.items())), 3)
            if settings:
                yield paced("The same, with the shape fitted", run(*flags), 3)


@benchmark
def shrink():
    """The peer gives the same columns."""
    for model, (columns, settings, data) in _tables().items():
        table = pl.DataFrame(columns).with_row_index("group")

        def ours(model=model, table=table, settings=settings):
            return list(
                jb.shrink(table, model, **settings).table["posterior_mean", "lower", "upper"].to_numpy().T
            )

        def on_arrays(data=data):
            post = jb.fit(rows := data(), rows.form).posterior()
            _ = post.sd, post.status, post.linear_form()
            return [post.mean, *post.interval()]

        yield Race(f"`shrink`, {model}", ours, "arrays", on_arrays, 1 / 1.5)
