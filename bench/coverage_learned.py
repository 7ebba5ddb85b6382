"""How often 95% intervals hold the true value under learned priors.

`python -m bench.coverage_learned [ROWS_PER_CELL [PRIOR...]]`. Each row's noise varies about a typical size.
The true values are normal, gamma or beta, with an sd of the given multiple of that noise. In the last column,
80% of them are equal.
"""

import sys

import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

GROUPS = (20, 100, 1000)
SPREADS = (0.25, 0.5, 1, 2, 4)
SPARSE = 3
OUTCOMES = 3
FEWEST_DATA_SETS = 15


def _sizes(rng, shape):
    return np.exp(rng.uniform(-1, 1, shape))


def _effects(rng, shape, spread, share):
    se, truth = _sizes(rng, shape) ** -0.5, rng.normal(0, spread, shape) * (rng.random(shape) < share)
    return truth, rng.normal(truth, se), se


def _normal(rng, groups, spread, share):
    truth, *columns = _effects(rng, groups, spread, share)
    return truth, likelihoods.Normal(*columns)


def _vectors(rng, groups, spread, share):
    truth, estimate, se = _effects(rng, (groups, OUTCOMES), spread, share)
    return truth, likelihoods.MultivariateNormal(estimate, se[..., None] ** 2 * np.eye(OUTCOMES))


def _poisson(rng, groups, spread, share):
    """About 25 events a group."""
    exposure, rates = 25 * _sizes(rng, groups), rng.gamma(25 / spread**2, spread**2 / 25, groups)
    truth = np.where(rng.random(groups) < share, rates, 1)
    return truth, likelihoods.Poisson(rng.poisson(exposure * truth), exposure)


def _binomial(rng, groups, spread, share):
    """About 100 trials a group, of which a fifth succeed."""
    trials, concentration = np.rint(100 * _sizes(rng, groups)).astype(int), 100 / spread**2 - 1
    truth = np.where(
        rng.random(groups) < share, rng.beta(0.2 * concentration, 0.8 * concentration, groups), 0.2
    )
    return truth, likelihoods.Binomial(rng.binomial(trials, truth), trials)


PRIORS = {
    "adaptive": (_normal, dist.AdaptiveShrinkage),
    "adaptive-uniform": (_normal, dist.AdaptiveShrinkage(components="uniform")),
    "adaptive-half-uniform": (_normal, dist.AdaptiveShrinkage(components="half-uniform")),
    "adaptive-vectors": (_vectors, dist.AdaptiveShrinkage),
    "point-normal": (_normal, dist.PointNormal),
    "point-laplace": (_normal, dist.PointLaplace),
    "nonparametric": (_normal, dist.Nonparametric),
    "nonparametric-poisson": (_poisson, dist.Nonparametric),
    "nonparametric-binomial": (_binomial, dist.Nonparametric),
}


def scores(name, groups, spread, data_sets, share=1.0, method=None):
    """The coverage and the mean squared error of each data set."""
    rng, (simulate, layout) = np.random.default_rng([groups, int(4 * spread)]), PRIORS[name]

    def score():
        truth, data = simulate(rng, groups, spread, share)
        post = jb.fit(data, layout, method=method).posterior()
        # An interval holds the truth if neither side of it has more than 97.5%, and costs far more.
        inside = (post.cdf(truth) >= 0.025) & (post.cdf(truth - 1e-12) <= 0.975)
        return inside.mean(), np.mean((post.mean - truth) ** 2)

    return np.transpose([score() for _ in range(data_sets)])


def main(rows=2000, *names):
    cells = [*((spread, 1.0) for spread in SPREADS), (SPARSE, 0.2)]
    print(f"| Prior | Groups | {' | '.join(f'sd {x:g}×' for x in SPREADS)} | 20% sd {SPARSE}× |")
    print(f"|---|{'--:|' * (len(cells) + 1)}")
    worst_error = 0
    for name in names or PRIORS:
        for groups in GROUPS:
            shown, data_sets = [], max(int(rows) // groups, FEWEST_DATA_SETS)
            for spread, share in cells:
                bayes, ml = (
                    scores(name, groups, spread, data_sets, share, method) for method in (None, "ml")
                )
                errors = bayes[1].mean() / ml[1].mean()
                shown.append(f"{100 * bayes[0].mean():.1f} / {100 * ml[0].mean():.0f} ({errors:.2f})")
                worst_error = max(worst_error, bayes[0].std() / data_sets**0.5)
            print(f"| {name} | {groups:,} | {' | '.join(shown)} |", flush=True)
    print("\nCells are the coverage of bayes / ml, and in brackets the ratio of their mean squared errors.")
    print(f"Largest standard error for bayes: {100 * worst_error:.1f} points.")


if __name__ == "__main__":
    main(*sys.argv[1:])
