"""How often 95% intervals hold the true value: `python -m bench.coverage [GROUPS_PER_CELL [MODEL...]]`.

Each group's noise varies about a typical size. The true values come from the model's own prior, whose sd or
scale is the given multiple of that noise. A second table is for rare events.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

RATIOS = (0.25, 0.5, 1, 2, 4)
BATCH = 3000  # groups in one call
RARE_GROUPS, EVENTS, SHAPES = (1000, 100_000), (1, 5, 30), (100, 1, 0.1)


def _similar(rng, shape):
    return np.exp(rng.uniform(-1, 1, shape))


def _spanning(_, shape):
    """The noise falls in equal ratios, from the typical one to a hundredth of it."""
    return np.broadcast_to(np.geomspace(1, 1e4, shape[1]), shape)


def _two_precise(_, shape):
    """Two groups have a hundredth of the others' noise."""
    return np.broadcast_to(np.where(np.arange(shape[1]) < 2, 1e4, 1), shape)


DESIGNS = {
    **{str(groups): (groups, _similar) for groups in (5, 10, 30, 300)},
    "5, spanning": (5, _spanning),
    "5, two precise": (5, _two_precise),
}


def _normal(rng, sizes, ratio):
    truth = rng.normal(0, ratio, sizes.shape)
    return truth, rng.normal(truth, sizes**-0.5), sizes**-0.5


def _poisson(rng, sizes, ratio):
    """About 25 events a group."""
    truth = rng.gamma(25 / ratio**2, ratio**2 / 25, sizes.shape)
    return truth, rng.poisson(25 * sizes * truth), 25 * sizes


def _binomial(rng, sizes, ratio):
    """About 100 trials a group, of which a fifth succeed."""
    trials, concentration = np.rint(100 * sizes).astype(int), 100 / ratio**2 - 1
    truth = rng.beta(0.2 * concentration, 0.8 * concentration, sizes.shape)
    return truth, rng.binomial(trials, truth), trials


def _variance(rng, sizes, ratio):
    """About 8 degrees of freedom a group. The precisions have `ratio` times the noise's relative sd."""
    shape, df = 4 / ratio**2, 8 * sizes
    truth = shape / rng.gamma(shape, 1, sizes.shape)
    return truth, truth * rng.chisquare(df) / df, df


def _with_spread(rng, sizes, ratio):
    """The sd between groups changes fourfold along the covariate."""
    return _normal(rng, sizes, ratio * 2 ** np.linspace(-1, 1, sizes.shape[-1]))


def _with_trend(rng, sizes, ratio):
    truth, variance, df = _variance(rng, sizes, ratio)
    trend = np.exp(np.linspace(-1, 1, sizes.shape[-1]) ** 2)
    return trend * truth, trend * variance, df


def _along_a_line(use):
    return lambda groups: {"covariates": {"x": np.linspace(-1, 1, groups)}, use: "x"}


def _heavy_tailed(draw):
    def simulate(rng, sizes, ratio):
        truth = ratio * draw(rng, sizes.shape)
        return truth, rng.normal(truth, sizes**-0.5), sizes**-0.5

    return simulate


def _location(rng, sizes, ratio):
    """Two to four values a group, with Student t noise whose scale is fitted too."""
    truth = rng.normal(0, ratio / 2, sizes.shape)
    return truth, *(np.where(sizes > k - 2, truth + rng.standard_t(4, sizes.shape), np.nan) for k in range(4))


def _repeats(*columns):
    return likelihoods.Location(jax.numpy.stack(columns, axis=-1), dist.StudentT(4.0))


class Model(NamedTuple):
    simulate: Callable
    likelihood: Callable
    prior: type
    methods: tuple = ("bayes", "ml")
    designs: tuple = tuple(DESIGNS)
    options: Callable = lambda groups: {}


FEW = ("5", "10", "30")
MODELS = {
    "normal": Model(_normal, likelihoods.Normal, dist.Normal, ("bayes", "ml", "reml")),
    "Poisson": Model(_poisson, likelihoods.Poisson, dist.Gamma),
    "binomial": Model(_binomial, likelihoods.Binomial, dist.Beta),
    "variance": Model(_variance, likelihoods.Variance, dist.InverseGamma, designs=(*FEW, "300")),
    "spread": Model(
        _with_spread, likelihoods.Normal, dist.Normal, designs=FEW, options=_along_a_line("spread")
    ),
    "trend": Model(
        _with_trend, likelihoods.Variance, dist.InverseGamma, designs=FEW[1:], options=_along_a_line("trend")
    ),
    "location": Model(_location, _repeats, dist.Normal, designs=FEW, options=lambda _: {"fit_noise": True}),
    "student-t": Model(
        _heavy_tailed(lambda rng, shape: rng.standard_t(3, shape)),
        likelihoods.Normal,
        dist.StudentT,
        designs=FEW,
    ),
    "horseshoe": Model(
        _heavy_tailed(lambda rng, shape: rng.normal(size=shape) * rng.standard_cauchy(shape)),
        likelihoods.Normal,
        dist.Horseshoe,
        designs=FEW,
    ),
}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _score(model, method, truth, *columns):
    """Each data set's coverage, whether its fit is unreliable, and its mean squared error."""
    _, likelihood, prior, *_, options = MODELS[model]

    def one(truth, *columns):
        fit = jb.fit(likelihood(*columns), prior, method=method, **options(len(truth)))
        post = fit.posterior()
        below = post.cdf(truth)  # an interval holds the truth if this is central, and costs far more
        if method == "reml":  # with the error of the fitted mean, as meta-analysts use it
            below = dist.Normal(post.mean, fit.blup_se).cdf(truth)
        unreliable = fit.status & (jb.Status.NOT_CONVERGED | jb.Status.INACCURATE | jb.Status.INVALID) != 0
        errors = (
            jax.numpy.log(post.moderated.centre / truth) if prior is dist.InverseGamma else post.mean - truth
        )
        return (abs(below - 0.5) <= 0.475).mean(), unreliable, (errors**2).mean()

    # In a batch, every data set waits for the hardest.
    return jax.lax.map(lambda x: one(*x), (truth, *columns), batch_size=max(1, 150 // truth.shape[1]))


def _cell(model, design, ratio, total):
    """For each method, the scores of all the data sets."""
    groups, sizes = DESIGNS[design]
    rng, (simulate, _, _, methods, *_) = np.random.default_rng([groups, int(4 * ratio)]), MODELS[model]
    shape = (BATCH // groups, groups)
    batches = [simulate(rng, sizes(rng, shape), ratio) for _ in range(max(1, total // BATCH))]
    return {
        method: np.concatenate([_score(model, method, *np.array(batch, float)) for batch in batches], axis=1)
        for method in methods
    }


def rare_events(model, groups, events, shape, data_sets):
    """The coverage in each data set, where `events` are expected in all and rates are gamma of this shape."""
    rng, (_, likelihood, prior, *_) = np.random.default_rng([groups, events]), MODELS[model]
    sizes = np.resize([50, 200], groups)

    @functools.cache
    def intervals(frequencies):
        counts, trials = np.divmod(np.arange(len(frequencies)), 2)
        seen = np.resize(np.flatnonzero(frequencies), 16)  # one shape, and so one compilation
        weights = np.take(frequencies, seen) * (np.arange(16) < np.count_nonzero(frequencies))
        ends = np.zeros((2, len(frequencies)))
        fit = jb.fit(likelihood(counts[seen], sizes[trials[seen]]), prior, weights=weights)
        ends[:, seen] = fit.posterior().interval()
        return ends

    def coverage():
        truth = rng.gamma(shape, events / shape / sizes.sum(), groups)
        counts = rng.poisson(sizes * truth) if model == "Poisson" else rng.binomial(sizes, truth)
        kinds = 2 * counts + np.arange(groups) % 2
        low, high = intervals(tuple(np.bincount(kinds)))[:, kinds]
        return np.mean((low <= truth) & (truth <= high))

    return np.array([coverage() for _ in range(data_sets)])


def _widening(model):
    """The median ratio of bayes to plug-in widths, at 1,000 groups with sd equal to the noise."""
    rng, (simulate, likelihood, prior, *_, options) = np.random.default_rng(0), MODELS[model]
    sets = [likelihood(*simulate(rng, _similar(rng, 1000), 1)[1:]) for _ in range(5)]
    bayes, plug_in = (
        [np.subtract(*jb.fit(data, prior, method=x, **options(1000)).posterior().interval()) for data in sets]
        for x in ("bayes", "ml")
    )
    return np.median(np.divide(bayes, plug_in))


def _header(*titles):
    print(f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}")


def _ordinary(models, total):
    _header("Model", "Groups", *(f"sd {ratio:g}×" for ratio in RATIOS))
    widths, losses, worst_error, unreliable = [], {}, 0, 0
    for model in models:
        for design in MODELS[model].designs:
            cells = {ratio: _cell(model, design, ratio, total) for ratio in RATIOS}
            shown = [" / ".join(f"{100 * x[0].mean():.1f}" for x in cell.values()) for cell in cells.values()]
            print(f"| {model} | {design} | {' | '.join(shown)} |", flush=True)
            losses.setdefault(model, []).extend(
                x["bayes"][2].mean() / x["ml"][2].mean() for x in cells.values()
            )
            for covered, failed, _ in (cell["bayes"] for cell in cells.values()):
                worst_error = max(worst_error, covered.std() / len(covered) ** 0.5)
                unreliable += int(failed.sum())
        widths.append(f"{model} {_widening(model):.4f}")
    print(f"\nCells are bayes / ml / reml. Largest standard error for bayes: {100 * worst_error:.2f} points.")
    print(f"Width of bayes over ml at 1,000 groups and sd 1×: {', '.join(widths)}. Unreliable: {unreliable}.")
    ranges = (f"{model} {min(x):.2f} to {max(x):.2f}" for model, x in losses.items())
    print(f"Mean squared error of bayes over ml, in the best and the worst cell: {', '.join(ranges)}.")


def _rare(models, data_sets):
    _header("Model", "Groups", "Events", *(f"shape {shape:g}" for shape in SHAPES))
    worst_error = 0
    for model, groups, events in itertools.product(models, RARE_GROUPS, EVENTS):
        cells = [100 * rare_events(model, groups, events, shape, data_sets) for shape in SHAPES]
        print(
            f"| {model} | {groups:,} | {events} | {' | '.join(f'{x.mean():.1f}' for x in cells)} |",
            flush=True,
        )
        worst_error = max(worst_error, *(x.std() / len(x) ** 0.5 for x in cells))
    print(f"\nLargest standard error: {worst_error:.2f} points.")


def main(total=30_000, *models):
    jax.config.update("jax_enable_x64", True)
    _ordinary(models or MODELS, int(total))
    if counts := [model for model in models or MODELS if model in ("Poisson", "binomial")]:
        _rare(counts, int(total) // 200)


if __name__ == "__main__":
    main(*sys.argv[1:])
