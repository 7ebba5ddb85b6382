"""The share of wrong signs in a 5% list, and its length: `python -m bench.error_rates [DATA_SETS]`.

Each data set has 2,000 estimates with errors from 0.5 to 1.5. A null on the list counts as wrong.
"""

import sys

import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

ROWS, RATE = 2000, 0.05
SCALES = 2 ** np.arange(-4.5, 5, 0.5)  # one grid, and so one compilation
LAYOUTS = {
    "nonparametric": dist.Nonparametric,
    "adaptive": dist.AdaptiveShrinkage(SCALES),
    "point-normal": dist.PointNormal,
    "point-laplace": dist.PointLaplace,
}
EFFECTS = {
    "N(0, 3²)": lambda rng: rng.normal(0, 3, ROWS),
    "±3": lambda rng: rng.choice([-3.0, 3.0], ROWS),
    "+2": lambda rng: np.full(ROWS, 2.0),
}


def _list(layout, share, effects, seed):
    """The share of wrong signs, which is 0 for an empty list, and the length."""
    rng = np.random.default_rng(seed)
    se, truth = rng.uniform(0.5, 1.5, ROWS), EFFECTS[effects](rng) * (rng.random(ROWS) < share)
    post = jb.fit(likelihoods.Normal(rng.normal(truth, se), se), layout).posterior()
    wrong = (truth * post.mean <= 0)[post.s_value <= RATE]
    return wrong.sum() / max(len(wrong), 1), len(wrong)


def main(data_sets=100):
    print(f"| Effects | {' | '.join(LAYOUTS)} |\n|---|{'--:|' * len(LAYOUTS)}")
    worst_error = 0
    for share, effects in [(0, "±3"), *((share, name) for share in (0.02, 0.2, 0.5) for name in EFFECTS)]:
        cells = [
            np.transpose([_list(layout, share, effects, seed) for seed in range(int(data_sets))])
            for layout in LAYOUTS.values()
        ]
        shown = " | ".join(f"{100 * wrong.mean():.1f}% of {length.mean():.0f}" for wrong, length in cells)
        print(f"| {f'{share:.0%} {effects}' if share else 'none'} | {shown} |", flush=True)
        worst_error = max(worst_error, *(wrong.std() / len(wrong) ** 0.5 for wrong, _ in cells))
    print(f"\nLargest standard error: {100 * worst_error:.1f} points.")


if __name__ == "__main__":
    main(*sys.argv[1:])
