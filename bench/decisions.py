"""Ranks, top lists, totals and hits for a million groups."""

import numpy as np

import jaxbayes as jb
from bench.harness import benchmark, paced
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

GROUPS = 10**6


def _league_table(post):
    ranks = post[:].ranks  # a fresh posterior, which has none cached
    return ranks.mean, ranks.interval(), ranks.best, ranks.top(0.01)


@benchmark
def decisions():
    rng = np.random.default_rng(0)
    se, trials = rng.uniform(0.5, 1.5, GROUPS), rng.integers(10, 200, GROUPS)
    estimates = likelihoods.Normal(rng.normal(rng.normal(size=GROUPS), se), se)
    counts = likelihoods.Binomial(rng.binomial(trials, rng.beta(3, 20, GROUPS)), trials)
    for name, data, prior in ("normal", estimates, dist.Normal), ("binomial", counts, dist.Beta):
        post = jb.fit(data, prior).posterior()
        winners = post.mean > np.quantile(post.mean, 0.9)
        yield paced(f"ranks, intervals, best and top 1%, 1e6 {name}", lambda p=post: _league_table(p), 2)
        yield paced(f"total of the top tenth, 1e6 {name}", lambda p=post, w=winners: p.total(w).interval(), 2)
        yield paced(f"hits, 1e6 {name}", lambda p=post: p.hits().at(0.05), 2)
