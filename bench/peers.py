"""What a user waits for, beside a peer: a whole process, from a CSV file to a CSV file of estimates.

`python -m bench.peers [JOB ...]` prints a Markdown table. The R peers need `Rscript` with their package and
data.table. Ours is the command line: at first with no compiled code, and then with its cache.
"""

import compileall
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from bench import cases, mixed
from bench.models import long_table
from bench.processes import ROOT, bare, in_turns, measured, once, with_cache

SCIPY = """
import sys, numpy as np, polars as pl
from scipy import optimize, special
table = pl.read_csv(sys.argv[1])
k, n = table.select("successes", "trials").cast(float).to_numpy().T
def loss(logs):
    a, b = np.exp(logs)
    value = special.betaln(a, b) - special.betaln(a + k, b + n - k).mean()
    common = special.digamma(a + b) - special.digamma(a + b + n).mean()
    slopes = [special.digamma(x + y).mean() - special.digamma(x) + common for x, y in ((a, k), (b, n - k))]
    return value, -np.exp(logs) * slopes
share = k.sum() / n.sum()
a, b = np.exp(optimize.minimize(loss, np.log([10 * share, 10 - 10 * share]), jac=True, method="L-BFGS-B").x)
a, b = a + k, b + n - k
lower, upper = special.betaincinv(a, b, [[0.025], [0.975]])
sd = np.sqrt(a * b / (a + b + 1)) / (a + b)
table.with_columns(posterior_mean=a / (a + b), sd=sd, lower=lower, upper=upper).write_csv(sys.argv[2])
"""


def _in_r(script):
    """The script takes `d`, and ends in a table."""
    ends = "a <- commandArgs(TRUE); d <- data.table::fread(a[1]); data.table::fwrite({%s}, a[2])"
    return partial(measured, "Rscript", "-e", ends % script)


class Job(NamedTuple):
    title: str
    table: Callable
    flags: str
    peer_name: str
    peer: Callable
    """From the paths of the input and the output to the cost."""


JOBS = {
    "scipy": Job(
        "1e6 binomial groups",
        lambda rng: long_table(cases.binomial(rng, 10**6)),
        "--model=binomial --method=ml",
        "SciPy",
        partial(once, "-c", SCIPY),
    ),
    "ashr": Job(
        "Adaptive shrinkage of 2e5 estimates",
        lambda rng: long_table(cases.normal(rng, 2 * 10**5)),
        "--model=normal --prior=adaptive --method=ml",
        "ashr",
        _in_r(
            "r <- ashr::ash(d$estimate, d$se, mixcompdist = 'normal')$result; "
            "cbind(r, posterior_mean = r$PosteriorMean)"
        ),
    ),
    "actuar": Job(
        "Credibility of 2e5 groups × 5",
        lambda rng: long_table(cases.credibility(rng, 2 * 10**5)),
        "--model=credibility",
        "actuar",
        _in_r(
            "wide <- function(x) matrix(x, ncol = 5, byrow = TRUE); "
            "w <- data.frame(g = unique(d$group), r = wide(d$value), w = wide(d$weight)); "
            "data.frame(posterior_mean = predict(actuar::cm(~g, w, ratios = r.1:r.5, weights = w.1:w.5)))"
        ),
    ),
    "metafor": Job(
        "A meta-analysis of 70 studies",
        lambda rng: long_table(cases.normal(rng, 70)),
        "--model=normal --method=reml",
        "metafor",
        _in_r("data.frame(posterior_mean = metafor::blup(metafor::rma(d$estimate, sei = d$se))$pred)"),
    ),
    "lme4": Job(
        "A mixed model of 1e5 rows, 5,000 × 1,000 levels",
        lambda rng: mixed.crossed(10**5, 5000, 1000).sort("a"),
        f"--model=normal --formula={mixed.CROSSED.replace(' ', '')} --method=ml",
        "lme4",
        _in_r(
            f"f <- lme4::lmer({mixed.CROSSED}, d, REML = FALSE); "
            "data.frame(posterior_mean = lme4::ranef(f, condVar = FALSE)$a[, 1])"
        ),
    ),
}


def row(job, folder):
    data, ours, theirs = (f"{folder}/{name}.csv" for name in ("data", "ours", "theirs"))
    job.table(np.random.default_rng(1)).write_csv(data)
    run = partial(once, "-m", "jaxbayes", "fit", data, *job.flags.split(), f"--out={ours}")
    (again := partial(run, **with_cache(folder)))()
    peer, first, later = in_turns(partial(job.peer, data, theirs), lambda: run(**with_cache(folder)), again)
    found, expected = (pl.read_csv(path)["posterior_mean"].to_numpy() for path in (ours, theirs))
    difference = abs(found[: len(expected)] - expected).max() / abs(expected).max()
    ratios = " / ".join(f"{peer.seconds / cost.seconds:.2g}×" for cost in (first, later))
    cells = job.title, first, f"{later.seconds:.1f} s", job.peer_name, peer, ratios, f"{difference:.0e}"
    return f"| {' | '.join(map(str, cells))} |"


def main(names):
    if unknown := set(names) - set(JOBS):
        sys.exit(f"unknown: {', '.join(unknown)}; choose from {', '.join(JOBS)}")
    compileall.compile_dir(ROOT / "jaxbayes", quiet=1)  # as installing does
    print(f"A bare JAX process: {in_turns(bare)[0]}\n")
    print("| Job | First run | Later runs | Peer | Peer's run | Ratios | Difference |")
    print("|---|--:|--:|---|--:|--:|--:|")
    for name in names or JOBS:
        with tempfile.TemporaryDirectory() as folder:
            print(row(JOBS[name], folder), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
