"""A value with its gradient may cost four times the value. `location` has the quadrature engine's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxbayes as jb
from bench.harness import Race, benchmark
from jaxbayes import distributions as dist
from jaxbayes import likelihoods


def simulate(rows):
    """For each model, its likelihood and its two columns."""
    rng = np.random.default_rng(0)
    se, size = rng.uniform(0.5, 2, rows), rng.integers(1, 60, rows).astype(float)
    return {
        "normal": (likelihoods.Normal, rng.normal(rng.standard_t(4, rows), se), se),
        "Poisson": (likelihoods.Poisson, rng.poisson(size * rng.gamma(3, 0.1, rows)), size),
        "binomial": (likelihoods.Binomial, rng.binomial(size.astype(int), rng.beta(3, 7, rows)), size),
    }


def race(name, total, *point):
    """The gradient is in every argument."""
    point = [jnp.asarray(x, float) for x in point]
    both = jax.jit(jax.value_and_grad(total, tuple(range(len(point)))))
    ours, alone = (functools.partial(function, *point) for function in (both, jax.jit(total)))
    return Race(f"Value and gradient, {name}", ours, "the value alone", alone, 1 / 4, None)


def scale_mixture(weights, scales):
    return dist.Mixture(weights, dist.Normal(0.0, scales))


@benchmark
def engine_gradients():
    """In the data and in the parameters of the prior."""
    models = simulate(10**6)
    priors = [
        ("normal", "normal", dist.Normal, 0.0, 1.5),
        ("Poisson", "gamma", dist.Gamma, 3.0, 10.0),
        ("binomial", "beta", dist.Beta, 3.0, 7.0),
        ("normal", "16-component", scale_mixture, np.full(16, 1 / 16), np.geomspace(0.05, 10, 16)),
    ]
    for model, name, prior, *parameters in priors:
        likelihood, first, second = models[model]
        for summary in "log_marginal", "mean":

            def total(first, second, *parameters, likelihood=likelihood, prior=prior, summary=summary):
                return getattr(jb.posterior(likelihood(first, second), prior(*parameters)), summary).sum()

            yield race(f"{summary}, {model} data, {name} prior, 1e6 rows", total, first, second, *parameters)


@benchmark
def fit_gradients():
    fits = [
        ("normal", dist.Normal, "reml", 10**5),
        ("Poisson", dist.Gamma, "ml", 10**5),
        ("binomial", dist.Beta, "ml", 10**5),
        ("normal", dist.Normal, "bayes", 10**3),
        ("Poisson", dist.Gamma, "bayes", 10**3),
        ("normal", dist.AdaptiveShrinkage, "ml", 10**5),
        ("normal", dist.Logistic, "ml", 10**3),
    ]
    for model, prior, method, rows in fits:
        likelihood, *columns = simulate(rows)[model]

        def total(*columns, likelihood=likelihood, prior=prior, method=method):
            return (jb.fit(likelihood(*columns), prior, method=method).posterior().mean ** 2).sum()

        yield race(f"{method} fit, {model} data, {prior.__name__} prior, {rows:,} rows", total, *columns)
