"""`ShrinkageEncoder` beside scikit-learn's `TargetEncoder`. Run as a module, it prints their held-out losses.

InstEval is exported from lme4, so both need `Rscript` with that package.
"""

import functools
import subprocess
import sys
import time

import numpy as np
import polars as pl
lazy from sklearn import ensemble, linear_model, metrics, model_selection, pipeline, preprocessing

from bench.harness import Race, benchmark
lazy from jaxbayes.sklearn import ShrinkageEncoder


def insteval():
    """Ratings from 1 to 5, with six columns of labels."""
    script = "write.csv(lme4::InstEval, row.names = FALSE)"
    table = pl.read_csv(subprocess.run(["Rscript", "-e", script], check=True, capture_output=True).stdout)
    return table.drop("y"), table["y"].to_numpy().astype(float)


def crossed(rows, sizes=(4000, 1000, 50)):
    """Independent factors whose levels have log-normal sizes, and the sum of their effects with noise."""
    rng, columns, y = np.random.default_rng(0), {}, 0
    for name, levels, sd in zip("abc", sizes, (0.5, 0.7, 0.3), strict=True):
        columns[name] = rng.choice(levels, rows, p=(shares := rng.lognormal(size=levels)) / shares.sum())
        y += rng.normal(0, sd, levels)[columns[name]]
    return pl.DataFrame(columns), y + rng.normal(size=rows)


def encoders(kind):
    """TargetEncoder, and ours by column and jointly, all on the same folds."""
    splitter = model_selection.KFold if kind == "continuous" else model_selection.StratifiedKFold
    options = {"target_type": kind, "cv": splitter(shuffle=True, random_state=0)}
    return preprocessing.TargetEncoder(**options), *(
        ShrinkageEncoder(joint=x, **options) for x in (False, True)
    )


@benchmark
def encoder():
    (table, y), (large, values) = insteval(), crossed(10**6, (50_000, 20_000, 50))
    for name, features, target, kind in (
        ("InstEval", table, y, "continuous"),
        ("InstEval as strings", table.cast(pl.String), y, "continuous"),
        ("InstEval, binary", table, y > 3, "binary"),
        ("InstEval, 5 classes", table, y, "multiclass"),
        ("1e6 rows, 3 columns", large, values, "continuous"),
    ):
        peer, ours, _ = (functools.partial(x.fit_transform, features, target) for x in encoders(kind))
        yield Race(f"Encoding by column: {name}", ours, "TargetEncoder", peer, 1 / 3, None)


def losses(table, y, kind):
    """For each encoder, the held-out losses of a linear model and of boosted trees, and its CPU time."""
    train, test, known, wanted = model_selection.train_test_split(table, y, test_size=0.25, random_state=0)
    for step in encoders(kind):
        start = time.process_time()
        fitted, held_out = step.fit_transform(train, known), step.transform(test)
        seconds = time.process_time() - start
        if kind == "continuous":
            models = linear_model.LinearRegression(), ensemble.HistGradientBoostingRegressor(random_state=0)
            found = [
                metrics.mean_squared_error(wanted, x.fit(fitted, known).predict(held_out)) for x in models
            ]
        else:
            linear = pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression())
            models = linear, ensemble.HistGradientBoostingClassifier(random_state=0)
            found = [metrics.log_loss(wanted, x.fit(fitted, known).predict_proba(held_out)) for x in models]
        yield *found, seconds


if __name__ == "__main__":
    (ratings, y), (simulated, values) = insteval(), crossed(20_000)
    print("| Data | Target | TargetEncoder | By column | Joint | Its CPU time |\n|---|---|--:|--:|--:|--:|")
    for name, table, target, kind in (
        ("InstEval", ratings, y, "continuous"),
        ("InstEval", ratings, y > 3, "binary"),
        ("InstEval", ratings, y, "multiclass"),
        ("simulated", simulated, values, "continuous"),
        ("simulated", simulated, values > 1, "binary"),
        ("simulated", simulated, np.digitize(values, [-1, 1]), "multiclass"),
    ):
        if {*sys.argv[1:]} <= {name, kind}:
            rows = list(losses(table, target, kind))
            cells = [f"{linear:.4f} / {trees:.4f}" for linear, trees, _ in rows]
            print(f"| {name} | {kind} | {' | '.join(cells)} | {rows[-1][-1]:.0f} s |", flush=True)
