"""Throughput on arrays that are already on the device. The targets are set for an H100."""

import jax
import jax.numpy as jnp

import jaxbayes as jb
from bench.harness import Race, benchmark, paced
from jaxbayes import distributions as dist
from jaxbayes import likelihoods


@jax.jit
def _robust_means(y):
    post = jb.posterior(likelihoods.Location(y, dist.StudentT(3.0)), dist.Normal(0.0, 2.0))
    return post.mean, post.sd, post.status


@jax.jit
def _conjugate(successes, trials):
    post = jb.posterior(likelihoods.Binomial(successes, trials), dist.Beta(2.0, 14.0))
    return post.mean, post.sd


def _adaptive(estimate, se):
    post = jb.fit(likelihoods.Normal(estimate, se), dist.AdaptiveShrinkage).posterior()
    return post.mean, post.sd, post.lfsr


@benchmark
def throughput():
    keys = iter(jax.random.split(jax.random.key(0), 8))
    rows = 10**6 if jax.default_backend() == "cpu" else 10**8
    y = 2 * jax.random.normal(next(keys), (rows // 10, 1)) + jax.random.t(next(keys), 3, (rows // 10, 10))
    for dtype in jnp.float64, jnp.float32:
        data, name = y.astype(dtype), f"Robust means, {len(y):,} × 10, t₃, {dtype.dtype}"
        yield paced(name, lambda data=data: _robust_means(data), len(y) / 1e8)
    del y, data

    trials = jax.random.randint(next(keys), rows, 1, 200).astype(float)
    counts = jnp.floor(trials * jax.random.uniform(next(keys), rows)), trials
    plain = jax.jit(lambda a, b: (a + b, a * b))
    name = f"Binomial posterior under jit, known prior, {rows:,} rows"
    yield Race(name, lambda: _conjugate(*counts), "a plain pass", lambda: plain(*counts), 0.5, None)

    se = jax.random.uniform(next(keys), rows, minval=0.5, maxval=2)
    effects = jnp.where(
        jax.random.bernoulli(next(keys), 0.2, rows), 3 * jax.random.normal(next(keys), rows), 0
    )
    estimate = effects + se * jax.random.normal(next(keys), rows)
    yield paced(f"Adaptive shrinkage, {rows:,} rows", lambda: _adaptive(estimate, se), rows / 2e7)
