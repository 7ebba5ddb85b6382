"""Robust posterior means, beside a Numba rule without error control and beside quadax."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

import jaxbayes as jb
from bench.harness import Race, benchmark, paced
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

PROBLEMS = 10**5
PEER_PROBLEMS = 500  # quadax gets the first of them, and its time is scaled up
NUMBA = "Numba, 64 nodes, no error control"
NOISES = {
    "normal": dist.Normal(),
    "t₃": dist.StudentT(3.0),
    "Cauchy": dist.Cauchy(),
    "Laplace": dist.Laplace(),
    "logistic": dist.Logistic(),
}
PRIORS = {
    "normal": dist.Normal(0.0, 2.0),
    "t₃": dist.StudentT(3.0, 0.0, 2.0),
    "Cauchy": dist.Cauchy(0.0, 2.0),
    "Laplace": dist.Laplace(0.0, 2.0),
    "logistic": dist.Logistic(0.0, 2.0),
    "exponential power": dist.ExponentialPower(0.8, 0.0, 2.0),
    "horseshoe": dist.Horseshoe(0.0, 2.0),
}


def moments(data, prior):
    posterior = jb.posterior(data, prior)
    return posterior.mean, posterior.variance


def simulate(noise, n, problems=PROBLEMS, outliers=0.0):
    rng = np.random.default_rng(n)
    y = rng.normal(0, 2, (problems, 1)) + noise.sample(jax.random.key(n), (problems, n))
    return y + (rng.random(y.shape) < outliers) * rng.normal(0, 50, y.shape)


@functools.cache
def numba_rules():
    import numba

    grid = np.linspace(-2.3, 2.3, 64)
    nodes, weights = 4 * np.sinh(grid), np.cosh(grid)

    @numba.njit(parallel=True, fastmath=True)
    def student(y, df, tau):
        mean, variance = np.empty(len(y)), np.empty(len(y))
        for row in numba.prange(len(y)):
            centre, precision = np.median(y[row]), 1.0
            for _ in range(5):
                pull, precision = -centre / tau**2, 1 / tau**2
                for value in y[row]:
                    weight = (df + 1) / (df + (value - centre) ** 2)
                    pull, precision = pull + weight * (value - centre), precision + weight
                centre += pull / precision
            width, mass, first, second = min(precision**-0.5, 0.5), 0.0, 0.0, 0.0
            for k in range(64):
                step = width * nodes[k]
                log_height = -(((centre + step) / tau) ** 2) / 2
                for value in y[row]:
                    log_height -= (df + 1) / 2 * math.log1p((value - centre - step) ** 2 / df)
                height = weights[k] * math.exp(log_height)
                mass, first, second = mass + height, first + height * step, second + height * step**2
            mean[row], variance[row] = centre + first / mass, second / mass - (first / mass) ** 2
        return mean, variance

    scales = np.exp(np.linspace(-14, 9, 64))

    @numba.njit(parallel=True, fastmath=True)
    def horseshoe(estimate, se):
        mean, variance = np.empty(len(se)), np.empty(len(se))
        for row in numba.prange(len(se)):
            mass, first, second = 0.0, 0.0, 0.0
            for scale in scales:
                total = se[row] ** 2 + scale**2
                height = (
                    scale / (1 + scale**2) * math.exp(-(estimate[row] ** 2) / (2 * total)) / math.sqrt(total)
                )
                share = scale**2 / total
                mass, first = mass + height, first + height * share * estimate[row]
                second += height * ((share * estimate[row]) ** 2 + share * se[row] ** 2)
            mean[row], variance[row] = first / mass, second / mass - (first / mass) ** 2
        return mean, variance

    return student, horseshoe


def quadax_moments(noise, prior):
    """Adaptive Gauss-Kronrod under vmap, split at the observations and the prior's centre."""
    from quadax import quadgk

    @jax.jit
    @jax.vmap
    def solve(y):
        centre = jnp.median(y)

        def log_height(theta):
            return prior.log_prob(theta) + noise.log_prob(y - theta).sum()

        peak = log_height(centre)

        def integrand(theta):
            return jnp.exp(log_height(theta) - peak) * (theta - centre) ** jnp.arange(3)

        kinks = y if noise.kinks else centre[None]
        breaks = jnp.sort(jnp.concatenate([kinks, jnp.array([-jnp.inf, 0, jnp.inf])]))
        (mass, first, second), _ = quadgk(integrand, breaks, epsabs=0, epsrel=1e-8, max_ninter=80)
        return centre + first / mass, second / mass - (first / mass) ** 2

    return solve


def against_quadax(name, y, noise, prior, target):
    peer = quadax_moments(noise, prior)
    return Race(
        name,
        lambda: moments(likelihoods.Location(y, noise), prior),
        "quadax",
        lambda: peer(y[:PEER_PROBLEMS]),
        target,
        peer_seconds=lambda seconds: seconds * len(y) / PEER_PROBLEMS,
    )


@benchmark
def robust_means():
    student, horseshoe = numba_rules()
    prior, t3 = PRIORS["normal"], NOISES["t₃"]
    clean, dirty = simulate(t3, 10), simulate(t3, 10, outliers=0.05)

    def against_numba(name, y, noise, ours=None):
        ours = ours or (lambda: moments(likelihoods.Location(y, noise), prior))
        return Race(name, ours, NUMBA, lambda: student(y, float(getattr(noise, "df", 1)), 2.0), 4, math.inf)

    yield against_numba("1e5 problems, n = 10, t₃ noise", clean, t3)
    yield against_quadax("The same", clean, t3, prior, 80)
    yield against_numba("With 5% gross outliers", dirty, t3)
    mapped = jax.jit(jax.vmap(lambda y: moments(likelihoods.Location(y, t3), prior)))
    yield against_numba("With outliers, under an outer vmap", dirty, t3, lambda: mapped(dirty))
    yield against_numba("1e5 problems, n = 3, Cauchy noise", simulate(NOISES["Cauchy"], 3), NOISES["Cauchy"])

    rng = np.random.default_rng(0)
    se = rng.lognormal(0, 0.5, 10**6)
    estimate = rng.normal(rng.normal(0, 3, 10**6) * (rng.random(10**6) < 0.1), se)
    yield Race(
        "Horseshoe, 1e6 rows with unequal se",
        lambda: moments(likelihoods.Normal(estimate, se), dist.Horseshoe()),
        NUMBA,
        lambda: horseshoe(estimate, se),
        4,
        math.inf,
    )


@benchmark
def robust_gradients():
    """The value with its gradient in the data and in both scales may cost four times the value."""
    for noise_name, prior_name in ("t₃", "normal"), ("Laplace", "Laplace"), ("normal", "horseshoe"):
        noise, prior = NOISES[noise_name], PRIORS[prior_name]

        def total(y, noise_scale, scale, noise=noise, prior=prior):
            data = likelihoods.Location(y, noise.replace(scale=noise_scale))
            return jb.posterior(data, prior.replace(scale=scale)).mean.sum()

        point = jnp.asarray(simulate(noise, 10, 20_000)), 1.0, 2.0
        yield Race(
            f"Mean and gradient, {noise_name} noise, {prior_name} prior, 2e4 problems",
            functools.partial(jax.jit(jax.value_and_grad(total, (0, 1, 2))), *point),
            "the mean alone",
            functools.partial(jax.jit(total), *point),
            1 / 4,
            None,
        )


@benchmark
def every_pair():
    for (noise_name, noise), (prior_name, prior) in itertools.product(NOISES.items(), PRIORS.items()):
        name = f"{noise_name} noise, {prior_name} prior, 2e4 problems, n = 10"
        yield against_quadax(name, simulate(noise, 10, 20_000), noise, prior, 5)


@benchmark
def long_rows():
    for name in ("t₃", "Cauchy", "Laplace", "logistic"):
        data = likelihoods.Location(simulate(NOISES[name], 10_000, 1), NOISES[name])
        yield paced(
            f"One problem, n = 10,000, {name} noise", functools.partial(moments, data, PRIORS["normal"]), 0.1
        )
