"""Coverage of the models that fit a shape: `python -m bench.coverage_shapes`.

The shape is 1. True means are log-normal, which is not the models' prior, and their relative sd is a multiple
of a typical group's noise. A cell is the default's coverage of those, and then of a new row in each group.
"""

import warnings

import numpy as np
import polars as pl

import jaxbayes as jb

RATIOS = (0.25, 1, 2, 4)
DESIGNS = {(5, 1): 150, (5, 3): 150, (30, 1): 150, (30, 3): 25}  # data sets, by groups and their rows
MEAN, WEIGHT = 2.0, 60


def _rows(rng, model, truth, periods):
    group = np.repeat(np.arange(len(truth)), periods)
    weight, mean = np.rint(WEIGHT / periods * np.exp(rng.uniform(-1, 1, len(group)))), truth[group]
    if model == "gamma":
        return pl.DataFrame({"group": group, "value": rng.gamma(weight, mean / weight), "weight": weight})
    return pl.DataFrame(
        {"group": group, "count": rng.negative_binomial(weight, 1 / (1 + mean)), "exposure": weight}
    )


def coverage(model, groups, periods, ratio, data_sets):
    """For each data set, the shares of true means and of new rows that lie in their intervals."""
    rng = np.random.default_rng([groups, periods, int(4 * ratio)])
    noise = np.sqrt((1 + (model != "gamma") / MEAN) / WEIGHT)

    def one():
        truth = MEAN * np.exp(ratio * noise * rng.normal(size=groups))
        past, new = (_rows(rng, model, truth, periods) for _ in range(2))
        unknown = new.with_columns(pl.nth(1) * np.nan)
        found = jb.shrink(pl.concat([past, unknown], how="vertical_relaxed"), model, per_row=True).table[
            past.height :
        ]
        observed = new[:, 1] * (new["weight"] if model == "gamma" else 1)
        return (
            pl.Series(truth[new["group"]]).is_between(found["lower"], found["upper"]).mean(),
            observed.is_between(found["predictive_lower"], found["predictive_upper"]).mean(),
        )

    with warnings.catch_warnings(action="ignore", category=jb.NumericalWarning):
        return np.array([one() for _ in range(data_sets)])


if __name__ == "__main__":
    print("| Model | Groups × rows |", *(f"sd {x:g}× |" for x in RATIOS))
    print("|---|---|" + "---|" * len(RATIOS))
    for model in ("gamma", "negative-binomial"):
        for (groups, periods), data_sets in DESIGNS.items():
            cells = (100 * coverage(model, groups, periods, x, data_sets).mean(axis=0) for x in RATIOS)
            print(
                f"| {model} | {groups} × {periods} | {' | '.join(f'{a:.1f} / {b:.1f}' for a, b in cells)} |",
                flush=True,
            )
