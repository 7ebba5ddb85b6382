"""What a user waits for: a whole process, from its imports to each group's mean, sd and interval.

`python -m bench.first_answer [SECTION ...]` prints Markdown tables. Nothing is compiled beforehand but
Python's bytecode, which pip compiles when it installs the package.
"""

import compileall
import sys
import tempfile
from functools import partial

import numpy as np
import polars as pl

from bench import cases
from bench.processes import ROOT, bare, in_turns, once, with_cache

QUICKEST = ("binomial", "poisson", "normal", "variance", "credibility")
OURS = """
import sys, numpy as np
from bench.cases import CASES
CASES[sys.argv[1]].in_python(dict(np.load(sys.argv[2])))
"""
WITH_COVARIATES = """
import sys, numpy as np, jaxbayes as jb
from jaxbayes import likelihoods
columns = dict(np.load(sys.argv[2]))
covariates, data = {"x": columns.pop("x")}, getattr(likelihoods, sys.argv[1].title())(**columns)
post = jb.fit(data, data.form, covariates=covariates).posterior()
post.mean, post.sd, post.interval(0.95)
"""
SCIPY = """
import sys, numpy as np
from scipy import optimize, special
columns = np.load(sys.argv[1])
k, n = columns["successes"].astype(float), columns["trials"].astype(float)
def loss(logs):
    a, b = np.exp(logs)
    value = special.betaln(a, b) - special.betaln(a + k, b + n - k).mean()
    common = special.digamma(a + b) - special.digamma(a + b + n).mean()
    slopes = [special.digamma(x + y).mean() - special.digamma(x) + common for x, y in ((a, k), (b, n - k))]
    return value, -np.exp(logs) * slopes
share = k.sum() / n.sum()
a, b = np.exp(optimize.minimize(loss, np.log([10 * share, 10 - 10 * share]), jac=True, method="L-BFGS-B").x)
a, b = a + k, b + n - k
a / (a + b), np.sqrt(a * b / (a + b + 1)) / (a + b), [special.betaincinv(a, b, p) for p in (0.025, 0.975)]
"""


def saved(folder, columns):
    np.savez(path := f"{folder}/data.npz", **columns)
    return path


def against(cost, base, target):
    ratio = cost.seconds / base.seconds
    return f"{cost} | {ratio:.1f}×" if ratio <= target else f"{cost} | **{ratio:.1f}×**"


def models(folder):
    yield "| Model or prior | Target | 70 groups | Ratio | 1e4 groups | Ratio |\n|---|--:|--:|--:|--:|--:|"
    jobs = [(name, name, OURS) for name in cases.CASES]
    jobs += [(f"{name}, with a covariate", name, WITH_COVARIATES) for name in ("normal", "binomial")]
    for title, name, script in jobs:
        target, cells = 3 if title in QUICKEST else 6, []
        for size in 70, 10**4:
            columns = cases.CASES[name].draw(rng := np.random.default_rng(size), size)
            if script is WITH_COVARIATES:
                columns["x"] = rng.normal(size=size)
            cells.append(
                against(*in_turns(partial(once, "-c", script, name, saved(folder, columns)), bare), target)
            )
        yield f"| {title} | {target}× | {' | '.join(cells)} |"


def command_line(folder):
    yield "| Small file | First run | Ratio (4×) | Later runs | Ratio (2.5×) |\n|---|--:|--:|--:|--:|"
    for name in "binomial", "poisson", "normal":
        run = partial(once, "-m", "jaxbayes", "fit", "--config", f"configs/{name}.toml")
        (again := partial(run, **with_cache(folder)))()
        first, later, base = in_turns(lambda run=run: run(**with_cache(folder)), again, bare)
        yield f"| {name} | {against(first, base, 4)} | {against(later, base, 2.5)} |"


def million(folder):
    yield "| A million binomial groups | Process | SciPy's time over ours | Target |\n|---|--:|--:|--:|"
    data = saved(folder, cases.binomial(np.random.default_rng(1), 10**6))
    run = partial(once, "-c", OURS, "binomial", data)
    (again := partial(run, **with_cache(folder)))()
    peer, first, later = in_turns(partial(once, "-c", SCIPY, data), run, again)
    yield f"| SciPy: L-BFGS-B, then `betaincinv` | {peer} | | |"
    for title, cost, target in ("nothing cached", first, 1.3), ("with JAX's cache", later, 2):
        yield f"| jaxbayes, {title} | {cost} | {peer.seconds / cost.seconds:.2f}× | {target}× |"


def hard_data(folder):
    yield "| Data | Groups | Process | Ordinary data | Ratio (3×) |\n|---|--:|--:|--:|--:|"
    changes = {
        "no successes": lambda rng, c: {"successes": 0 * c["trials"]},
        "no spread": lambda rng, c: {"successes": rng.binomial(c["trials"], 0.16)},
        "20 events": lambda rng, c: {"count": rng.poisson(20 * c["exposure"] / c["exposure"].sum())},
        "no effects": lambda rng, c: {"estimate": rng.normal(0, c["se"])},
    }
    for name, change, size in (
        ("binomial", "no successes", 100),
        ("binomial", "no successes", 1100),
        ("binomial", "no spread", 10**5),
        ("poisson", "20 events", 10**5),
        ("student-t", "no effects", 10**5),
    ):
        columns = cases.CASES[name].draw(rng := np.random.default_rng(size), size)
        usual = once("-c", OURS, name, saved(folder, columns))
        hard = once("-c", OURS, name, saved(folder, columns | changes[change](rng, columns)))
        yield f"| {name}, {change} | {size:,} | {hard} | {usual} | {hard.seconds / usual.seconds:.1f}× |"


def wide(folder):
    yield "| Job | Process | Target |\n|---|--:|--:|"
    columns = cases.normal(rng := np.random.default_rng(2), 10**5)
    levels = rng.integers(0, 100, 10**5)
    columns |= {"estimate": columns["estimate"] + rng.normal(size=100)[levels], "x": levels.astype(str)}
    (cost,) = in_turns(partial(once, "-c", WITH_COVARIATES, "normal", saved(folder, columns)))
    yield f"| 1e5 normal groups, a covariate of 100 levels | {cost} | 3 s, 1 GB |"
    pl.DataFrame(cases.binomial(rng, 50_000) | {"slice": np.arange(50_000) // 10}).write_csv(
        data := f"{folder}/a.csv"
    )
    cost = once(
        "-m", "jaxbayes", "fit", data, "--model", "binomial", "--by", "slice", "--out", f"{folder}/b.csv"
    )
    yield f"| 5,000 binomial slices of 10 groups | {cost} | 20 s |"


def main(words):
    sections = {section.__name__: section for section in (models, command_line, million, hard_data, wide)}
    if unknown := set(words) - set(sections):
        sys.exit(f"unknown: {', '.join(unknown)}; choose from {', '.join(sections)}")
    compileall.compile_dir(ROOT / "jaxbayes", quiet=1)
    print(f"A bare JAX process: {in_turns(bare)[0]}")
    with tempfile.TemporaryDirectory() as folder:
        for name in words or sections:
            print()
            for line in sections[name](folder):
                print(line, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
