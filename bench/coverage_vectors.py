"""Coverage for the vector models: `python -m bench.coverage_vectors [GROUPS_PER_CELL [MODEL...]]`.

Each group's noise varies about a typical size, and the true values spread by the given multiple of that
noise. A cell has the coverage of 95% intervals under `bayes` and `ml`, and the ratio of their mean
squared errors. Many categories come in five groups only, and get a quarter of the simulations.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

GROUPS, RATIOS = (5, 10, 50), (0.25, 0.5, 1, 2, 4)
BATCH = 500  # groups in one call
TINY = 4 * np.finfo(float).tiny


def multinomial(rng, shape, ratio, shares=(0.5, 0.3, 0.15, 0.05)):
    """About 100 trials a group."""
    trials = np.rint(100 * np.exp(rng.uniform(-1, 1, shape))).astype(int)
    truth = rng.dirichlet((100 / ratio**2 - 1) * np.array(shares), shape)
    return truth, likelihoods.Multinomial(rng.multinomial(trials, truth))


def multivariate(rng, shape, ratio, sds=(1, 1, 1), correlation=0.5, missing=0.0):
    """The errors have the correlation 0.3. The first two groups have every outcome."""
    size = len(sds)
    alike = np.eye(size) + correlation * (1 - np.eye(size))
    truth = ratio * np.array(sds) * rng.multivariate_normal(np.zeros(size), alike, shape)
    se, noise = np.exp(rng.uniform(-0.5, 0.5, truth.shape)), 0.7 * np.eye(size) + 0.3
    estimate = truth + se * rng.multivariate_normal(np.zeros(size), noise, shape)
    estimate[..., 2:, :][rng.random(truth.shape)[..., 2:, :] < missing] = np.nan
    return truth, likelihoods.MultivariateNormal(estimate, se[..., None] * noise * se[..., None, :])


def categories(count, power):
    """The shares fall as a power of their rank."""
    shares = np.arange(1.0, count + 1) ** -power
    return functools.partial(multinomial, shares=shares / shares.sum()), dist.Dirichlet


MANY_CATEGORIES = {
    "150 equal categories": categories(150, 0),
    "300 categories": categories(300, 1),
    "300 steep categories": categories(300, 3),
}
MODELS = {
    "4 categories": (multinomial, dist.Dirichlet),
    "30 categories": categories(30, 1),
    "3 outcomes": (multivariate, dist.MultivariateNormal),
    "3 outcomes, a fifth missing": (functools.partial(multivariate, missing=0.2), dist.MultivariateNormal),
    "3 unlike outcomes": (
        functools.partial(multivariate, sds=(0.25, 1, 2), correlation=0.9),
        dist.MultivariateNormal,
    ),
    "6 outcomes": (functools.partial(multivariate, sds=(1,) * 6), dist.MultivariateNormal),
} | MANY_CATEGORIES


@functools.partial(jax.jit, static_argnums=(0, 1))
def _score(prior, method, truth, data):
    def one(truth, data):
        post = jb.fit(data, prior, method=method).posterior()
        # An interval holds the truth if this is central, and costs far more. A share may underflow to 0.
        is_zero = abs(truth) < TINY
        below = post.cdf(jnp.where(is_zero, TINY, truth))
        return ((below > 0.025) & ((below < 0.975) | is_zero)).mean(), ((post.mean - truth) ** 2).mean()

    return jax.vmap(one)(truth, data)


def cell(model, groups, ratio, total):
    """The coverage and the mean squared error of each method, on the same data."""
    (draw, prior), rng = MODELS[model], np.random.default_rng(0)
    batches = [draw(rng, (BATCH // groups, groups), ratio) for _ in range(-(-total // BATCH))]
    return [np.mean([_score(prior, m, *batch) for batch in batches], axis=(0, 2)) for m in ("bayes", "ml")]


def main(total=2000, *models):
    jax.config.update("jax_enable_x64", True)
    print("| Model | Groups |", " | ".join(f"{ratio:g}" for ratio in RATIOS), "|")
    print("|---|--:|" + "--:|" * len(RATIOS))
    for model in models or MODELS:
        for groups in GROUPS[:1] if model in MANY_CATEGORIES else GROUPS:
            found = (
                cell(model, groups, ratio, int(total) // (4 if model in MANY_CATEGORIES else 1))
                for ratio in RATIOS
            )
            cells = (f"{100 * b[0]:.1f} ({100 * m[0]:.0f}), {b[1] / m[1]:.2f}" for b, m in found)
            print(f"| {model} | {groups} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
