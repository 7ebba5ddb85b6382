"""Every model through Python, `shrink` and the command line, cold and warm, with intervals.

`python -m bench.models [WORD ...]` prints a Markdown table. A word chooses models, sizes or interfaces.
Each cell is a new process that starts with no compiled code.
"""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import polars as pl

import jaxbayes as jb
from bench.cases import CASES
from bench.harness import duration, median_time, timed

SIZES = {"10": 10, "1e4": 10**4, "1e6": 10**6}
INTERFACES = ("python", "shrink", "cli")
PATIENCE = 300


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
