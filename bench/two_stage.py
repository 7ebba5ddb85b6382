"""Two-stage fits, beside NUTS and beside the plug-in fit."""

import jax
import numpy as np

import jaxbayes as jb
from bench.harness import Race, benchmark
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
HALF_CAUCHY = dist.Cauchy(scale=5.0)


def _schools(effects):
    post = jb.fit(likelihoods.Normal(effects, ERRORS), dist.Normal, hyperprior=HALF_CAUCHY).posterior()
    return post.mean, post.sd


def _nuts():
    """A non-centred model, with 1,000 steps of warm-up and 4,000 draws."""
    import numpyro
    from numpyro import distributions as densities
    from numpyro.infer import MCMC, NUTS

    def model(effects):
        loc = numpyro.sample("loc", densities.ImproperUniform(densities.constraints.real, (), ()))
        scale = numpyro.sample("scale", densities.HalfCauchy(5.0))
        offsets = numpyro.sample("offsets", densities.Normal().expand([8]).to_event(1))
        means = numpyro.deterministic("means", loc + scale * offsets)
        numpyro.sample("effects", densities.Normal(means, ERRORS).to_event(1), obs=effects)

    sampler = MCMC(NUTS(model), num_warmup=1000, num_samples=4000, progress_bar=False)

    def run(effects):
        sampler.run(jax.random.key(0), effects)
        means = sampler.get_samples()["means"]
        return means.mean(axis=0), means.std(axis=0)

    return run


@benchmark
def eight_schools():
    nuts = _nuts()
    yield Race("Eight schools", lambda: _schools(EFFECTS), "NumPyro NUTS", lambda: nuts(EFFECTS), 1000, 0.1)
    compiled = jax.jit(_schools)
    yield Race("The same under `jit`", lambda: compiled(EFFECTS), "NUTS", lambda: nuts(EFFECTS), 1000, 0.1)
    many = np.vstack([EFFECTS, np.random.default_rng(0).normal(8, np.hypot(5, ERRORS), (9999, 8))])
    batched = jax.jit(jax.vmap(_schools))
    yield Race("10,000 such problems", lambda: batched(many), "NUTS on one", lambda: nuts(EFFECTS), 1, None)


@benchmark
def million_groups():
    rng, rows = np.random.default_rng(0), 10**6
    se, exposure, trials = rng.uniform(0.5, 2, rows), rng.uniform(1, 50, rows), rng.integers(10, 500, rows)
    problems = {
        "normal": (likelihoods.Normal(rng.normal(1, np.hypot(1, se)), se), dist.Normal),
        "Poisson": (
            likelihoods.Poisson(rng.poisson(exposure * rng.gamma(4, 0.1, rows)), exposure),
            dist.Gamma,
        ),
        "binomial": (likelihoods.Binomial(rng.binomial(trials, rng.beta(4, 16, rows)), trials), dist.Beta),
    }
    for name, (data, prior) in problems.items():

        def run(method, data=data, prior=prior):
            post = jb.fit(data, prior, method=method).posterior()
            return post.mean, post.sd, *post.interval()

        yield Race(
            f"`bayes` with intervals, 1e6 {name} groups",
            lambda: run("bayes"),
            "`ml`",
            lambda: run("ml"),
            1 / 3,
            1e-3,
        )
