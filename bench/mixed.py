"""Mixed models from a data frame by `ml`, beside glmm and GPBoost, and whole processes beside lme4.

InstEval is exported from lme4, so those benchmarks need `Rscript` with that package.
"""

import functools
import resource
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np
import polars as pl

import jaxbayes as jb
from bench.harness import Race, benchmark
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

INSTEVAL = "y ~ service + (1 | s) + (1 | d) + (1 | dept)"
CROSSED = "y ~ x0 + x1 + x2 + x3 + (1 | a) + (1 | b)"


def crossed(rows, first, second, binary=False):
    """Two factors whose levels have log-normal sizes, and five coefficients."""
    rng = np.random.default_rng(0)
    table = pl.DataFrame({"y": rng.logistic(size=rows) if binary else rng.normal(size=rows)})
    for name, levels, sd in (("a", first, 0.5), ("b", second, 0.7)):
        codes = rng.choice(levels, rows, p=(sizes := rng.lognormal(size=levels)) / sizes.sum()).astype(
            np.int32
        )
        table = table.with_columns(pl.Series(name, codes), y=table["y"] + rng.normal(0, sd, levels)[codes])
    for name in ("x0", "x1", "x2", "x3"):
        table = table.with_columns(x := pl.Series(name, rng.normal(size=rows)), y=table["y"] + x)
    return table.with_columns(y=(table["y"] > 0).cast(float)) if binary else table


def _shrunk(table, formula, method="ml"):
    return jb.shrink(table, "normal", formula=formula, method=method)


def _glmm(columns, formula):
    import glmm

    return glmm.fit(columns, formula, reml=False, satterthwaite=False)


def _process(*command):
    return lambda: subprocess.run(command, check=True, capture_output=True).returncode


@benchmark
def insteval():
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/data.csv"
        _process("Rscript", "-e", f"write.csv(lme4::InstEval, '{path}', row.names = FALSE)")()
        table = pl.read_csv(path)
        labelled = table.with_columns(pl.col("s", "d", "dept").cast(pl.String)).to_pandas()

        def ours():
            return [np.atleast_1d(_shrunk(labelled, INSTEVAL).fit.log_likelihood)]

        yield Race("InstEval", ours, "glmm", lambda: [np.atleast_1d(_glmm(labelled, INSTEVAL).loglik)], 2)
        yield Race(
            "The same by `bayes`",
            lambda: _shrunk(labelled, INSTEVAL, "bayes").fit.status,
            "`ml`",
            ours,
            0.2,
            None,
        )
        flags = ["fit", path, "--model", "normal", "--formula", INSTEVAL, "--method", "ml"]
        script = f"lme4::lmer({INSTEVAL}, read.csv('{path}'), REML = FALSE)"
        ours_whole, peer = (
            _process(sys.executable, "-m", "jaxbayes", *flags),
            _process("Rscript", "-e", script),
        )
        yield Race("InstEval, a whole process", ours_whole, "R with lme4", peer, 1, None)


@benchmark
def crossed_million():
    import gpboost

    table = crossed(10**6, 50_000, 20_000)

    def ours(method="ml"):
        fit = _shrunk(table, CROSSED, method).fit
        return [np.array([fit.residual_sd**2, *(x.item() for x in fit.covariances.values())])]

    def peer():
        model = gpboost.GPModel(group_data=table["a", "b"].to_numpy(), likelihood="gaussian")
        model.fit(y=table["y"].to_numpy(), X=table.select(pl.lit(1.0), pl.col("^x.$")).to_numpy())
        return [model.get_cov_pars().to_numpy()[0]]

    yield Race("1e6 rows, 50,000 × 20,000 levels", ours, "GPBoost, without sds", peer, 5, 1e-2)
    yield Race("The same by `bayes`", functools.partial(ours, "bayes"), "`ml`", ours, 0.2, None)


@benchmark
def many_responses():
    rng, count, timed = np.random.default_rng(0), 10_000, 500
    columns = {"a": np.arange(200) // 10, "b": np.arange(200) % 10, "x": rng.normal(size=200)}
    ys = sum(rng.normal(size=(count, 20))[:, columns[x]] for x in "ab") + rng.normal(size=(count, 200))
    formula, labels = "y ~ x + (1 | a) + (1 | b)", {x: columns[x].astype(str) for x in "ab"}

    def one(y):
        data = likelihoods.Normal(y, 1.0)
        fit = jb.fit(data, dist.Normal, formula=formula, covariates=columns, method="ml", fit_noise=True)
        return fit.log_likelihood, fit.coefficients, fit.standard_errors, fit.covariances, fit.effects

    together = jax.jit(lambda ys: jax.lax.map(one, ys, batch_size=250))

    def loop():
        return [np.array([_glmm(columns | labels | {"y": y}, formula).loglik for y in ys[:timed]])]

    name = "10,000 responses on 200 rows"
    yield Race(
        name, lambda: [together(ys)[0]], "a loop over glmm", loop, 10, 1e-6, lambda s: s * count / timed
    )


@benchmark
def small_mixed_model():
    table = pl.read_csv("configs/data/jaw_growth.csv")
    ml, bayes = (
        functools.partial(_shrunk, table, "distance ~ age * Sex + (age | Subject)", x)
        for x in ("ml", "bayes")
    )
    yield Race("108 rows by `bayes`", lambda: bayes().fit.status, "`ml`", lambda: ml().fit.status, 0.2, None)
    bare = _process(sys.executable, "-c", "import jax; jax.jit(lambda x: x + 1)(1.0)")
    ours = _process(sys.executable, "-m", "jaxbayes", "fit", "--config", "configs/mixed.toml")
    yield Race("The same, a whole process", ours, "a bare JAX process", bare, 1 / 6, None)


if __name__ == "__main__":  # too long to repeat
    rows = crossed(3 * 10**7, 200_000, 85_000)
    start = time.perf_counter()
    print(_shrunk(rows, CROSSED).summary)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{time.perf_counter() - start:.0f} s, {gigabytes:.1f} GB")
