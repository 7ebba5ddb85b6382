"""How often 95% intervals hold the true value: `python -m bench.coverage [GROUPS_PER_CELL [MODEL...]]`.

Each group's noise varies about a typical size. The true values come from the conjugate prior whose sd
is the given multiple of that noise.
"""

import functools
import sys

import jax
import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

GROUPS = (5, 10, 30, 300)
RATIOS = (0.25, 0.5, 1, 2, 4)
BATCH = 6000  # groups in one call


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


MODELS = {
    "normal": (_normal, likelihoods.Normal, dist.Normal, ("bayes", "ml", "reml")),
    "Poisson": (_poisson, likelihoods.Poisson, dist.Gamma, ("bayes", "ml")),
    "binomial": (_binomial, likelihoods.Binomial, dist.Beta, ("bayes", "ml")),
}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _score(model, method, truth, *columns):
    """Each data set's coverage, and whether its fit is unreliable."""
    _, likelihood, prior, _ = MODELS[model]

    def one(truth, *columns):
        fit = jb.fit(likelihood(*columns), prior, method=method)
        post = fit.posterior()
        below = post.cdf(truth)  # an interval holds the truth if this is central, and costs far more
        if method == "reml":  # with the error of the fitted mean, as meta-analysts use it
            below = dist.Normal(post.mean, fit.blup_se).cdf(truth)
        unreliable = fit.status & (jb.Status.NOT_CONVERGED | jb.Status.INACCURATE | jb.Status.INVALID) != 0
        return (abs(below - 0.5) <= 0.475).mean(), unreliable

    return jax.vmap(one)(truth, *columns)


def _cell(model, groups, ratio, total):
    """For each method, the scores of all the data sets."""
    rng, (simulate, _, _, methods) = np.random.default_rng([groups, int(4 * ratio)]), MODELS[model]
    shape = (BATCH // groups, groups)
    batches = [simulate(rng, np.exp(rng.uniform(-1, 1, shape)), ratio) for _ in range(max(1, total // BATCH))]
    return {
        method: np.concatenate([_score(model, method, *np.array(batch, float)) for batch in batches], axis=1)
        for method in methods
    }


def _widening(model):
    """The width of bayes intervals over that of plug-in ones, at 300 groups with sd equal to the noise."""
    rng, (simulate, likelihood, prior, _) = np.random.default_rng(0), MODELS[model]
    sets = [likelihood(*simulate(rng, np.exp(rng.uniform(-1, 1, 300)), 1)[1:]) for _ in range(20)]
    bayes, plug_in = (
        np.mean([np.subtract(*jb.fit(data, prior, method=method).posterior().interval()) for data in sets])
        for method in ("bayes", "ml")
    )
    return bayes / plug_in


def main(total=30_000, *models):
    jax.config.update("jax_enable_x64", True)
    print(
        f"| Model | Groups | {' | '.join(f'sd {ratio:g}×' for ratio in RATIOS)} |",
        f"|---|--:|{'---|' * len(RATIOS)}",
        sep="\n",
    )
    widths, worst_error, unreliable = [], 0, 0
    for model in models or MODELS:
        for groups in GROUPS:
            cells = {ratio: _cell(model, groups, ratio, int(total)) for ratio in RATIOS}
            shown = [" / ".join(f"{100 * x[0].mean():.1f}" for x in cell.values()) for cell in cells.values()]
            print(f"| {model} | {groups} | {' | '.join(shown)} |", flush=True)
            for covered, failed in (cell["bayes"] for cell in cells.values()):
                worst_error = max(worst_error, covered.std() / len(covered) ** 0.5)
                unreliable += int(failed.sum())
        widths.append(f"{model} {_widening(model):.4f}")
    print(f"\nCells are bayes / ml / reml. Largest standard error for bayes: {100 * worst_error:.2f} points.")
    print(f"Width of bayes over ml at 300 groups and sd 1×: {', '.join(widths)}. Unreliable: {unreliable}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
