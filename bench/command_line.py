"""Whole runs of the command line, each in a new process. The first call starts with no compiled code."""

import os
import subprocess
import sys
import tempfile

import numpy as np
import polars as pl

from bench.harness import benchmark, paced


@benchmark
def command_line():
    rng = np.random.default_rng(0)
    trials = rng.integers(1, 2000, 10**6)
    rows = pl.DataFrame({"successes": rng.binomial(trials, rng.beta(3, 30, len(trials))), "trials": trials})
    with tempfile.TemporaryDirectory() as folder:
        rows.with_row_index("group").write_csv(data := f"{folder}/data.csv")
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
        for name, arguments, seconds in (
            ("--help", ["--help"], 0.3),
            (
                "1e6 binomial rows, CSV to CSV",
                ["fit", data, "--model", "binomial", "--out", f"{folder}/a.csv"],
                5,
            ),
        ):

            def run(arguments=arguments):
                command = [sys.executable, "-m", "jaxbayes", *arguments]
                subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)

            yield paced(name, run, seconds)
