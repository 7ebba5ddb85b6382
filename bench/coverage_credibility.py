"""How often credibility's 95% intervals hold the true value.

    python -m bench.coverage_credibility [GROUPS_PER_CELL [ESTIMATOR...]]

The spread is the sd of the groups' true means over the noise in the average of a group of unit weight.
A cell gives the lowest and highest coverage over the spreads, and in brackets the plug-in interval's lowest.
A second table compares their widths for many groups.
"""

import functools
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes import credibility

SPREADS = (0.25, 0.5, 1, 2, 4)
GROUPS, MANY_GROUPS, PERIODS = (5, 10, 50, 200), 1000, 5
WEIGHTS = {
    "equal": lambda rng, shape: np.ones(shape),
    "unequal": lambda rng, shape: rng.lognormal(0, 1, shape),
}


def normal(rng, mean, weight, noise):
    return rng.normal(mean, noise / np.sqrt(weight))


def gamma(rng, mean, weight, noise):
    """Severities, whose sd is proportional to their mean."""
    shape = weight * np.mean(mean**2) / noise**2
    return rng.gamma(shape, mean / shape)


def compound(rng, mean, weight, noise):
    """A Poisson number of exponential claims, which is often none."""
    rate = 2 * weight / noise**2
    return rng.gamma(rng.poisson(rate * mean)) / rate


LOSSES = {"normal": normal, "gamma": gamma, "compound Poisson": compound}


def _factors(rng, losses, sd, shape):
    """Random effects with mean one. Skewed losses have skewed ones."""
    return rng.normal(1, sd, shape) if losses is normal else rng.gamma(sd**-2, sd**2, shape)


def _sectors(groups):
    """About five groups a sector, and at least two sectors."""
    return np.arange(groups) % max(2, groups // 5)


def _flat(draw, shape):
    truth = draw(1, shape)
    return truth, truth[..., None]


def _nested(draw, shape):
    truth = draw(0.7, shape)[:, _sectors(shape[1])] * draw(0.7, shape)
    return truth, truth[..., None]


def _lines(draw, shape):
    """Each line joins a mean in period 0 to one in the period to predict, and the two are correlated."""
    common, time = draw(0.7, shape), np.arange(PERIODS) / PERIODS
    start, end = common * draw(0.7, shape), common * draw(0.7, shape)
    return end, start[..., None] * (1 - time) + end[..., None] * time


def _outcomes(draw, shape):
    truth = draw(0.7, (*shape, 1)) * draw(0.7, (*shape, 2))
    return truth, truth[:, :, None]


def _stein(value, weight, noise):
    return credibility.james_stein(value.mean(axis=1), noise**2 / weight.sum(axis=1)).posterior()


def _new_group(value, weight, _):
    """The first group is withheld from the fit, and comes without data."""
    return credibility.buhlmann_straub(value[1:], weight[1:]).apply(value[:1], 0)


def _regression(value, weight, _, **options):
    return credibility.hachemeister(value, weight, covariates=np.arange(PERIODS), **options).predict(PERIODS)


ESTIMATORS = {
    "Bühlmann-Straub": (_flat, lambda x, w, _: credibility.buhlmann_straub(x, w).posterior()),
    "new group": (_flat, _new_group),
    "hierarchy": (
        _nested,
        lambda x, w, _: credibility.hierarchical(x, w, nest=[_sectors(len(x))]).posterior(),
    ),
    "James-Stein": (_flat, _stein),
    "regression": (_lines, _regression),
    "barycentre": (_lines, functools.partial(_regression, intercept="barycentre")),
    "multivariate": (_outcomes, lambda x, w, _: credibility.multivariate_buhlmann_straub(x, w).posterior()),
}


def simulate(estimator, losses, weights, groups, spread, portfolios, seed=0):
    """True values, rows, their weights, and the noise at unit weight. A true sd is at most the mean."""
    rng, noise = np.random.default_rng(seed), min(0.5, 1 / spread)
    groups += estimator == "new group"

    def draw(share, shape):
        return _factors(rng, LOSSES[losses], share * spread * noise, shape)

    truth, mean = ESTIMATORS[estimator][0](draw, (portfolios, groups))
    weight = np.repeat(WEIGHTS[weights](rng, (portfolios, groups, 1)), PERIODS, axis=2) / PERIODS
    of_values = weight if mean.ndim == 3 else weight[..., None]
    value = LOSSES[losses](rng, *np.broadcast_arrays(mean, of_values), noise)
    return truth, value, weight, np.full(portfolios, noise)


def score(estimator, truth, *portfolio):
    """For one portfolio: the coverage and mean width of the default intervals, then of the plug-in ones."""
    found = ESTIMATORS[estimator][1](*portfolio)
    truth, reach, scores = truth[: len(found.mean)], 1.959964 * found.plugin_sd, []
    for lower, upper in (found.interval(), (found.mean - reach, found.mean + reach)):
        scores += [((lower <= truth) & (truth <= upper)).mean(), (upper - lower).mean()]
    return scores


@functools.partial(jax.jit, static_argnums=0)
def _mean_scores(estimator, *portfolios):
    return jnp.array(jax.vmap(functools.partial(score, estimator))(*portfolios)).mean(axis=1)


def _over_spreads(estimator, losses, weights, groups, budget):
    # A portfolio has only one new group.
    portfolios = max(20, budget // (min(groups, 10) if estimator == "new group" else groups))
    cells = (simulate(estimator, losses, weights, groups, spread, portfolios) for spread in SPREADS)
    return np.array([_mean_scores(estimator, *cell) for cell in cells]).T


def _print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main(budget=10_000, *estimators):
    jax.config.update("jax_enable_x64", True)
    estimators, budget = estimators or ESTIMATORS, int(budget)
    _print_row("Estimator", "Losses", "Weights", *(f"{groups} groups" for groups in GROUPS))
    _print_row(*["---"] * 3, *["--:"] * len(GROUPS))
    for row in itertools.product(estimators, LOSSES, WEIGHTS):
        cells = (100 * _over_spreads(*row, groups, budget) for groups in GROUPS)
        _print_row(
            *row, *(f"{own.min():.1f} to {own.max():.1f} ({plain.min():.0f})" for own, _, plain, _ in cells)
        )
    print(
        f"\nWidth over the plug-in width, for {MANY_GROUPS:,} groups and normal losses (plug-in coverage):\n"
    )
    _print_row("Estimator", "Weights", *(f"spread {spread}" for spread in SPREADS))
    _print_row(*["---"] * 2, *["--:"] * len(SPREADS))
    for estimator, weights in itertools.product(estimators, WEIGHTS):
        _, own, covered, plain = _over_spreads(estimator, "normal", weights, MANY_GROUPS, 5 * budget)
        _print_row(
            estimator,
            weights,
            *(f"{x:.3f} ({100 * share:.0f})" for x, share in zip(own / plain, covered, strict=True)),
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
