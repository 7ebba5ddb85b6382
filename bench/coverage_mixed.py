"""Coverage of mixed models: `python -m bench.coverage_mixed [DATA_SETS]`.

Every effect's sd is a multiple of the error of its level's own estimate. A cell is the default's coverage of
the effects of the factor with the fewest levels, and then that of the worst coefficient.
"""

import sys

import jax
import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

RATIOS = (0.25, 1, 2, 4, 10)
# The levels of a, the rows, the formula, and whether the errors are known.
DESIGNS = {
    "one factor, 5 levels": (5, 25, "x + (1 | a)", False),
    "crossed, 5 × 8": (5, 60, "x + (1 | a) + (1 | b)", False),
    "nested, 5 × 3": (5, 45, "x + (1 | a/c)", False),
    "slopes, 5 levels": (5, 40, "x + (x | a)", False),
    "slopes, 15 levels": (15, 90, "x + (x | a)", False),
    "known se, 5 × 3": (5, 15, "(1 | a/c)", True),
    "known se, 5 levels": (5, 5, "(1 | a)", True),
}


def coverage(design, data_sets):
    """For each ratio, the two percentages."""
    levels, rows, formula, is_known = DESIGNS[design]
    rng, order = np.random.default_rng(rows), np.arange(rows)
    columns = {
        "a": order % levels,
        "b": rng.permutation(rows) % 8,
        "c": order // levels % 3,
        "x": rng.normal(size=rows),
    }
    se = np.exp(rng.uniform(-0.5, 0.5, rows)) if is_known else np.ones(rows)
    slopes = np.stack([se**0, columns["x"]], axis=1)[:, : 1 + ("(x" in formula)]
    other = columns["b"] if "b" in formula else order % (3 * levels)

    def one(y, effects):
        fit = jb.fit(
            likelihoods.Normal(y, se),
            dist.Normal,
            formula=formula,
            covariates=columns,
            fit_noise=not is_known,
        )
        shares = fit.posterior("a").cdf(effects), fit.coefficient_posterior.cdf(0.0)
        return [abs(x - 0.5) <= 0.475 for x in shares]

    def cell(ratio):
        effects = rng.normal(0, ratio * np.sqrt(levels / rows), (data_sets, levels, slopes.shape[1]))
        y = (effects[:, columns["a"]] * slopes).sum(axis=-1) + rng.normal(0, se, (data_sets, rows))
        if "b" in formula or "c" in formula:
            y += rng.normal(0, ratio * np.sqrt((other.max() + 1) / rows), (data_sets, other.max() + 1))[
                :, other
            ]
        held, coefficients = score(y, effects)
        return 100 * held.mean(), 100 * coefficients.mean(axis=0).min()

    score = jax.jit(lambda *arrays: jax.lax.map(lambda x: one(*x), arrays, batch_size=250))
    with jax.enable_x64(True):
        return [cell(ratio) for ratio in RATIOS]


if __name__ == "__main__":
    print("| Design |", *(f"sd {x:g}× |" for x in RATIOS))
    print("|---|" + "---|" * len(RATIOS))
    for name in DESIGNS:
        cells = coverage(name, int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
        print(f"| {name} |", *(f"{a:.1f} / {b:.1f} |" for a, b in cells), flush=True)
