"""Every model by its default method, with intervals: through each interface, at each size, on hard data too.

`python -m bench.models [WORD ...]` prints a Markdown table. A word chooses a model, a size, an interface, a
kind of data, or `warm`. Each cell is a whole process that starts with no compiled code, with its peak memory.
`warm` adds a second call in that process, or a second run of the command line.
"""

import compileall
import inspect
import itertools
import subprocess
import sys
import tempfile

import numpy as np
import polars as pl

from bench.cases import CASES
from bench.processes import ROOT, once, with_cache

SIZES = {"30": 30, "1e3": 10**3, "1e4": 10**4, "1e5": 10**5, "1e6": 10**6}
INTERFACES = ("python", "shrink", "cli")
DATA = ("ordinary", "null", "rare", "outlier")
DEFAULTS = CASES, ("1e4",), ("python",), ("ordinary",)
CALLS = {
    "python": "columns = dict(np.load(path)); call = lambda: CASES[name].in_python(columns)",
    "shrink": "import polars as pl; table = pl.read_parquet(path)\n"
    "call = lambda: jb.shrink(table, **CASES[name].settings)",
}
SCRIPT = """
import sys, time, numpy as np, jaxbayes as jb
from bench.cases import CASES
name, path, warm = sys.argv[1:]
{}
call()
if warm:
    start = time.perf_counter()
    call()
    print(time.perf_counter() - start)
"""


def columns_of(case, size, data):
    """None if the model has no such data. Rare events are a thousandth as common as ordinary ones."""
    rng, options = np.random.default_rng(11), {"null": {"spread": 0}, "rare": {"rate": 1e-3}}.get(data, {})
    if not set(options) <= set(inspect.signature(case.draw).parameters):
        return None
    columns = case.draw(rng, size, **options)
    if data == "outlier":
        values = next(iter(columns.values()))
        values.flat[0] = columns["trials"][0] if "trials" in columns else 30 * values.max()
    return columns


def long_table(columns):
    """A row for each cell of the arrays, with the number of its group."""
    groups = np.indices(next(iter(columns.values())).shape)[0]
    return pl.DataFrame({"group": groups.ravel()} | {name: x.ravel() for name, x in columns.items()})


def as_table(columns, case):
    if "formula" in case.settings:
        return pl.DataFrame(columns)
    return long_table(columns).with_columns(group="g" + pl.col("group").cast(pl.String))


def cell(name, size, interface, data, warm, folder):
    if (columns := columns_of(case := CASES[name], SIZES[size], data)) is None:
        return ""
    if interface == "cli":
        as_table(columns, case).write_csv(path := f"{folder}/data.csv")
        flags = [f"--{key}={value}" for key, value in case.settings.items() if key != "covariates"]
        flags += [f"--covariate={name}" for name in case.settings.get("covariates", ())]
        command, cache = (
            ["-m", "jaxbayes", "fit", path, *flags, f"--out={folder}/out.csv"],
            with_cache(folder),
        )
        return f"{once(*command, **cache)}" + (f"; {once(*command, **cache).seconds:.2f} s" if warm else "")
    if interface == "python":
        np.savez(path := f"{folder}/data.npz", **columns)
    else:
        as_table(columns, case).write_parquet(path := f"{folder}/data.parquet")
    cost = once("-c", SCRIPT.format(CALLS[interface]), name, path, "yes" * warm)
    again = float(cost.output or 0)
    return f"{cost._replace(seconds=cost.seconds - again)}" + (f"; {again:.2g} s" if warm else "")


def main(words):
    compileall.compile_dir(ROOT / "jaxbayes", quiet=1)  # as installing does
    choices = CASES, SIZES, INTERFACES, DATA
    if unknown := set(words) - set(known := [*itertools.chain(*choices), "warm"]):
        sys.exit(f"unknown: {', '.join(unknown)}; choose from {', '.join(known)}")
    names, *axes = (
        [word for word in offered if word in words] or default
        for offered, default in zip(choices, DEFAULTS, strict=True)
    )
    columns = list(itertools.product(*axes))
    print(f"| Model or prior | {' | '.join(map(', '.join, columns))} |\n|---|{'--:|' * len(columns)}")
    for name in names:
        cells = []
        for column in columns:
            with tempfile.TemporaryDirectory() as folder:
                try:
                    cells.append(cell(name, *column, "warm" in words, folder))
                except subprocess.CalledProcessError:
                    cells.append("failed")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
