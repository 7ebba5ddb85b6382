"""Sharded rows against the same rows on one device. JAX counts its devices once, so this is a script.

    python sharded.py AXES CALL CASE,CASE... [PORT PROCESS]

AXES is Auto or Explicit, and CALL is eager, jit, or compile, which only looks for gathered rows.
With a port there are two processes, with two devices each.
"""

import math
import os
import re
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods
from jaxbayes.core.devices import spread
from jaxbayes.inference.mixed import generalised

MANY, SOME = 4 * 17_011, 4 * 1_031  # past the shortcuts; no other array has such a length


def normal(y, se):
    return likelihoods.Normal(y, se)


def counts(y, se):
    return likelihoods.Poisson(jnp.floor(y**2), se)


def vectors(y, se):
    return likelihoods.MultivariateNormal(
        jnp.stack([y, y + jnp.sin(99 * y)], -1), se[:, None, None] * np.eye(2)
    )


def known(prior, make=normal):
    def run(y, se):
        rows = jb.posterior(make(y, se), prior)
        return rows.mean, rows.sd, rows.status

    return run


def fitted(prior, make=normal, **options):
    def run(y, se):
        given = {name: x(y, se) if callable(x) else x for name, x in options.items()}
        fit = jb.fit(make(y, se), prior, **given)
        return fit.posterior().mean, fit.log_likelihood, fit.status

    return run


def interval(y, se):
    return jb.posterior(counts(y, se), dist.Gamma(2.0, 1.0)).interval(0.9)


def gradient(run):
    return jax.jit(jax.grad(lambda y, se: jnp.sum(run(y, se)[0] ** 2)))


def mixed(y, se):
    columns = {"a": np.arange(SOME) % 40, "b": np.arange(SOME) % 7}
    y = y + np.sin(columns["a"]) + np.sin(columns["b"])
    fit = jb.fit(normal(y, se), dist.Normal, formula="(1 | a) + (1 | b)", covariates=columns, method="reml")
    return fit.log_likelihood, fit.effects["a"][0, 0], fit.effect_sds["b"][0, 0], fit.status


def mixed_counts(y, se):
    generalised._SAMPLED_ROWS = (
        256  # the sample is gathered, and by default it would be all of these few rows
    )
    columns = {"a": np.arange(SOME) % 40, "b": np.arange(SOME) % 7}
    data = counts(y + np.sin(columns["a"]) + np.sin(columns["b"]), se)
    fit = jb.fit(data, dist.Normal, formula="(1 | a) + (1 | b)", covariates=columns, method="ml")
    return fit.log_likelihood, fit.effects["a"][0, 0], fit.effect_sds["b"][0, 0], fit.status


CASES = {
    "mixed": (SOME, mixed),
    "mixed_counts": (SOME, mixed_counts),
    "conjugate": (SOME, interval),
    "quadrature": (SOME, known(dist.StudentT(3.0, 0.0, 1.0))),
    "mixture": (SOME, known(dist.Mixture([0.5, 0.5], dist.Normal([0.0, 1.0], [0.1, 2.0])))),
    "ml": (MANY, fitted(dist.Gamma, counts, method="ml", weights=lambda y, se: jnp.ceil(2 * se))),
    "reml": (SOME, fitted(dist.Normal, method="reml")),
    "one_se": (SOME, fitted(dist.Normal, lambda y, se: normal(y, 0.7), method="ml")),
    "grid_of_rows": (
        SOME,
        fitted(dist.Normal, lambda y, se: normal(y[:, None] * np.array([1, 2, 3]), se[:, None]), method="ml"),
    ),
    "repeats": (
        SOME,
        known(
            dist.Normal(0, 1), lambda y, se: likelihoods.Location(jnp.stack([y, se], -1), dist.StudentT(3))
        ),
    ),
    "moments": (
        SOME,
        fitted(dist.InverseGamma, lambda y, se: likelihoods.Variance(y**2, 4 * se), method="moments"),
    ),
    "bayes": (SOME, fitted(dist.Normal)),
    "bayes_counts": (SOME, fitted(dist.Gamma, counts)),
    "covariates": (SOME, fitted(dist.Normal, method="reml", covariates=lambda y, se: se)),
    "bayes_covariates": (SOME, fitted(dist.Normal, covariates=lambda y, se: se)),
    "location": (4 * 4_099, fitted(dist.Logistic, method="ml")),
    "sparse_bayes": (4 * 4_099, fitted(dist.Laplace)),
    "function": (SOME, fitted(lambda x: dist.Normal(x[0], jnp.exp(x[1])), params=np.zeros(2))),
    "adaptive": (MANY, fitted(dist.AdaptiveShrinkage)),
    "nonparametric": (4 * 4_099, fitted(dist.Nonparametric(size=40))),
    "slab": (SOME, fitted(dist.PointNormal)),
    "multivariate": (SOME, fitted(dist.MultivariateNormal, vectors, method="ml")),
    "bayes_vectors": (SOME, fitted(dist.MultivariateNormal, vectors)),
    "bayes_shares": (
        SOME,
        fitted(dist.Dirichlet, lambda y, se: likelihoods.Multinomial(jnp.stack([y**2, 5 * se], -1))),
    ),
    "mash": (SOME, fitted(dist.AdaptiveShrinkage(scales=[1.0, 3.0]), vectors)),
    "gradient": (SOME, gradient(fitted(dist.Normal, method="ml"))),
    "adaptive_gradient": (SOME, gradient(fitted(dist.AdaptiveShrinkage(scales=[1.0, 3.0])))),
    "quadrature_gradient": (SOME, gradient(known(dist.StudentT(3.0, 0.0, 1.0)))),
}


def gathered(program, rows, *, constants=False):
    """The instructions of one device's program that have an axis for all the rows, or gather that much.

    With `constants`, such as a design, every device may have such axes.
    """
    for line in program.splitlines():
        instruction = line.split("metadata")[0]
        for shape in re.findall(r"\w\[([\d,]+)\]", instruction):
            lengths = list(map(int, shape.split(",")))
            if (rows in lengths and not constants) or (
                " all-gather(" in instruction and math.prod(lengths) > 0.9 * rows
            ):
                yield line


def check(name, sharding, call, dumps):
    rows, run = CASES[name]
    rng = np.random.default_rng(0)
    se = rng.uniform(0.5, 2, rows)
    y = rng.normal(1 + rng.logistic(size=rows) * (rng.random(rows) < 0.7), se)
    y[5 :: rows // 7] = np.nan
    run = run if call == "eager" else jax.jit(run)
    seen = set(dumps.iterdir())
    sharded = [jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in (y, se)]
    found = run.lower(*sharded).compile() if call == "compile" else jax.block_until_ready(run(*sharded))
    programs = [path for path in set(dumps.iterdir()) - seen if path.name.endswith("after_optimizations.txt")]
    assert programs
    for path in programs:
        assert not (whole := list(gathered(path.read_text(), rows, constants="mixed" in name))), (
            f"{path.name}: {whole[0][:600]}"
        )
    if call == "compile":
        return
    expected = run(jnp.asarray(y), jnp.asarray(se))
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        for shard in ours.addressable_shards:
            assert not ours.ndim or len(shard.data) == rows // 4
            np.testing.assert_allclose(shard.data, np.asarray(theirs)[shard.index], rtol=1e-6, atol=1e-7)


def refuses_an_impossible_row(sharding):
    se = np.where(np.arange(SOME) == SOME - 2, -1.0, 1.0)
    se = jax.make_array_from_callback(se.shape, sharding, se.__getitem__)
    with pytest.raises(ValueError, match=f"se must .* row {SOME - 2} has -1"):
        likelihoods.Normal(se, se)


def spreads_host_rows():
    y = np.arange(float(MANY))
    rows = jb.posterior(spread(likelihoods.Normal(y, 1)), dist.Normal(0, 1))
    assert [len(shard.data) for shard in rows.mean.addressable_shards] == [MANY // 4] * 4
    np.testing.assert_allclose(rows.mean, y / 2, rtol=1e-14)


def notices_gathered_rows(sharding):
    """A sort does gather them."""
    rows = jax.ShapeDtypeStruct((SOME,), float, sharding=sharding)
    assert list(gathered(jax.jit(jnp.sort).lower(rows).compile().as_text(), SOME))


def main(axes, call, names, port=None, process=None):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_enable_compilation_cache", False)
    jax.config.update("jax_num_cpu_devices", 2 if port else 4)
    with tempfile.TemporaryDirectory() as dumps:
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_dump_to={dumps} --xla_dump_hlo_as_text"
        if port:
            address = f"127.0.0.1:{port}"
            jax.distributed.initialize(
                address,
                2,
                int(process),
                cluster_detection_method="deactivate",
                coordinator_bind_address=address,
            )
        mesh = jax.make_mesh((4,), ("rows",), (getattr(jax.sharding.AxisType, axes),))
        sharding = jax.NamedSharding(mesh, jax.P("rows"))
        refuses_an_impossible_row(sharding)
        if axes == "Auto" and not port:
            notices_gathered_rows(sharding)
            spreads_host_rows()
        for name in names.split(","):
            check(name, sharding, call, Path(dumps))
            print(name, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
