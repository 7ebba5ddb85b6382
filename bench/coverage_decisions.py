"""Totals, ranks and hits against the truth: `python -m bench.coverage_decisions [DATA_SETS [CASE ...]]`.

The winners are the groups whose raw estimates are in the top fifth. Intervals are at 95%, and lists of hits
at 5%. One list is against the true population's mean, and the other of values above a threshold.
"""

import sys
import warnings

import numpy as np

import jaxbayes as jb
from jaxbayes import credibility, likelihoods
from jaxbayes import distributions as dist

RATE = 0.05
RANKED = 10  # one data set in so many, as each gives many ranks
EFFECTS = {
    "normal": lambda rng, groups: rng.normal(size=groups),
    "t3": lambda rng, groups: rng.standard_t(3, groups),
    "sparse": lambda rng, groups: rng.normal(0, 3, groups) * (rng.random(groups) < 0.2),
}


def estimates(effects, prior, groups, method="bayes"):
    def simulate(rng):
        truth, se = EFFECTS[effects](rng, groups), rng.uniform(0.5, 1.5, groups)
        raw = rng.normal(truth, se)
        return truth, raw, jb.fit(likelihoods.Normal(raw, se), prior, method=method).posterior(), 0, 0.5

    return simulate


def rates(rng, groups=50):
    truth, exposure = rng.gamma(2, 0.5, groups), rng.uniform(1, 10, groups)
    counts = rng.poisson(truth * exposure)
    return (
        truth,
        counts / exposure,
        jb.fit(likelihoods.Poisson(counts, exposure), dist.Gamma).posterior(),
        1,
        1.2,
    )


def panel(rng, groups=50):
    truth, weights = rng.normal(size=groups), rng.uniform(0.1, 0.5, (groups, 5))
    premiums = credibility.buhlmann_straub(rng.normal(truth[:, None], weights**-0.5), weights).posterior()
    return truth, premiums.raw, premiums, 0, 0.5


def crossed(has_counts):
    """The effects of 30 levels, which 6 others cross unevenly."""

    def simulate(rng, rows=150):
        truth, a = rng.normal(0, 0.6, 30), np.arange(rows) % 30
        columns = {"a": a, "b": (a // 5 + rng.integers(0, 3, rows)) % 6, "x": rng.normal(size=rows)}
        eta = truth[a] + rng.normal(0, 0.6, 6)[columns["b"]] + 0.3 * columns["x"]
        y = rng.poisson(np.exp(eta)) if has_counts else rng.normal(eta)
        data, formula = (
            likelihoods.Poisson(y) if has_counts else likelihoods.Normal(y, 1),
            "x + (1|a) + (1|b)",
        )
        fit = jb.fit(data, dist.Normal, formula=formula, covariates=columns, fit_noise=not has_counts)
        return truth, fit.own_estimates("a")[0][:, 0], fit.posterior("a"), 0, 0.3

    return simulate


CASES = {
    "normal-20": estimates("normal", dist.Normal, 20),
    "normal-100": estimates("normal", dist.Normal, 100),
    "normal-1000": estimates("normal", dist.Normal, 1000),
    "normal-100-ml": estimates("normal", dist.Normal, 100, "ml"),
    "t3-100": estimates("t3", dist.StudentT, 100),
    "t3-100-normal-prior": estimates("t3", dist.Normal, 100),
    "t3-1000-normal-prior": estimates("t3", dist.Normal, 1000),
    "sparse-200-point-normal": estimates("sparse", dist.PointNormal, 200),
    "poisson-50": rates,
    "credibility-50": panel,
    "mixed-normal-30": crossed(False),
    "mixed-poisson-30": crossed(True),
}


def _wrong_share(listed, gaps):
    listed = listed.ravel()
    return np.sum(listed * gaps <= 0, where=listed != 0) / max(np.count_nonzero(listed), 1)


def _trial(simulate, seed):
    rng = np.random.default_rng(seed)
    truth, raw, post, mean, threshold = simulate(rng)
    winners = raw > np.quantile(raw, 0.8)
    low, high = post.total(winners).interval()
    ranks_cover = np.nan
    if seed % RANKED == 0:
        first, last = map(np.ravel, post.ranks.interval())
        rank = 1 + np.argsort(np.lexsort([rng.random(len(truth)), -truth]))
        ranks_cover = np.mean((first <= rank) & (rank <= last))
    return (
        bool(low <= truth[winners].sum() <= high),
        ranks_cover,
        _wrong_share(post.hits().at(RATE), truth - mean),
        _wrong_share(post.hits(threshold, "above").at(RATE), truth - threshold),
    )


def main(data_sets=1000, *names):
    warnings.simplefilter("ignore", jb.NumericalWarning)
    print("| Case | Total covers | Ranks cover | Wrong, mean | Wrong, threshold |\n|---|--:|--:|--:|--:|")
    for name in names or CASES:
        found = np.ma.masked_invalid([_trial(CASES[name], seed) for seed in range(int(data_sets))])
        cells = (f"{100 * x.mean():.1f} ± {100 * x.std() / x.count() ** 0.5:.1f}%" for x in found.T)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
