"""How often `check` raises an alarm, how often `compare` finds the right prior, and what they cost.

Usage: python -m bench.checks alarms|choices [DATA_SETS [KIND...]], or python -m bench checks
"""

import sys
import warnings

import numpy as np

import jaxbayes as jb
from bench.harness import Race, benchmark
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

EFFECTS = {
    "normal": lambda random, size: 1.5 * random.normal(size=size),
    "equal": lambda random, size: np.zeros(size),
    "t3": lambda random, size: 1.5 * random.standard_t(3, size),
    "Laplace": lambda random, size: 1.5 * random.laplace(size=size),
    "80% null": lambda random, size: 3 * random.normal(size=size) * (random.random(size) < 0.2),
    "two clusters": lambda random, size: random.choice([-2.0, 2.0], size),
    "one outlier": lambda random, size: (
        random.normal(size=size) + 10 * (np.arange(size) == random.integers(size))
    ),
}
FAMILIES = {
    "normal": dist.Normal,
    "t3": dist.StudentT,
    "Laplace": dist.Laplace,
    "80% null": dist.PointNormal(fit_mode=True),  # as the others are not told the centre either
    "two clusters": dist.Nonparametric,
}


def simulate(kind, random, size):
    if kind == "beta-binomial":
        trials = random.integers(5, 60, size)
        return likelihoods.Binomial(random.binomial(trials, random.beta(2, 12, size)), trials)
    if kind == "gamma-Poisson":
        exposure = random.uniform(0.2, 5, size)
        return likelihoods.Poisson(random.poisson(exposure * random.gamma(1.5, 0.5, size)), exposure)
    if kind == "variances":
        return likelihoods.Variance(random.f(4, 10, size), 4)
    se = random.uniform(0.5, 1.5, size)
    return likelihoods.Normal(EFFECTS[kind](random, size) + se * random.normal(size=size), se)


def alarms(count, kinds):
    """The first cases fit a prior that suits the data, and the last three a wrong one."""
    cases = [
        ("normal", dist.Normal, "bayes"),
        ("normal", dist.Normal, "reml"),
        ("equal", dist.Normal, "bayes"),
        ("beta-binomial", dist.Beta, "bayes"),
        ("gamma-Poisson", dist.Gamma, "bayes"),
        ("variances", dist.InverseGamma, "bayes"),
        ("t3", dist.StudentT, "bayes"),
        ("80% null", dist.AdaptiveShrinkage, "bayes"),
        ("two clusters", dist.Nonparametric, "bayes"),
        *((kind, dist.Normal, "bayes") for kind in ("t3", "two clusters", "one outlier")),
    ]
    sizes = 10, 100, 3000
    print(
        "| Data | Prior | Method |", *(f"{size:,} groups |" for size in sizes), "\n|---|---|---|--:|--:|--:|"
    )
    for kind, prior, method in (case for case in cases if not kinds or case[0] in kinds):
        random, rates = np.random.default_rng(1), []
        for size in sizes:
            fits = (jb.fit(simulate(kind, random, size), prior, method=method) for _ in range(count))
            rates.append(np.mean([bool(jb.check(fit).findings) for fit in fits]))
        print(f"| {kind} | `{prior.__name__}` | `{method}` |", *(f"{x:.1%} |" for x in rates), flush=True)


def choices(count, kinds):
    print("| Effects | Groups | Their family is best | Within two se | `close` |\n|---|--:|--:|--:|--:|")
    for size, sets in (50, count), (1000, count // 2):
        for place, kind in (pair for pair in enumerate(FAMILIES) if not kinds or pair[1] in kinds):
            random = np.random.default_rng(2)
            found = [jb.compare(simulate(kind, random, size), [*FAMILIES.values()]) for _ in range(sets)]
            best = np.mean([x.best == place for x in found])
            within = np.mean([x.difference[place] >= -2 * x.se[place] for x in found])
            close = np.mean([x.close[place] for x in found])
            print(f"| {kind} | {size:,} | {best:.0%} | {within:.0%} | {close:.0%} |", flush=True)


@benchmark
def checks():
    """Each against a fit with its posterior means."""
    for size in 100, 10**5:
        data = simulate("t3", np.random.default_rng(0), size)
        for prior in dist.Normal, dist.StudentT, dist.AdaptiveShrinkage:
            yield Race(
                f"compare, {prior.__name__}, {size:,} rows",
                lambda data=data, prior=prior: jb.compare(data, [prior]).score,
                "three fits",
                lambda data=data, prior=prior: [jb.fit(data, prior).posterior().mean for _ in range(3)],
                1,
                None,
            )
    for kind, prior in ("normal", dist.Normal), ("beta-binomial", dist.Beta):
        fit = jb.fit(data := simulate(kind, np.random.default_rng(0), 10**6), prior)
        yield Race(
            f"check, {kind}, 1e6 rows",
            lambda fit=fit: jb.check(fit).scores,
            "the fit and its intervals",
            lambda data=data, prior=prior: jb.fit(data, prior).posterior().interval(0.95),
            5,
            None,
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore", jb.NumericalWarning)
    {"alarms": alarms, "choices": choices}[sys.argv[1]](
        int(sys.argv[2]) if sys.argv[2:] else 200, sys.argv[3:]
    )
