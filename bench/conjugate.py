"""Conjugate fits and posteriors, beside SciPy and PyMARE."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

import jaxbayes as jb
from bench.harness import Race, benchmark, paced
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

GROUPS = 10**6
LBFGS = "SciPy L-BFGS-B, analytic gradient"


def shrunk(likelihood, prior, *arrays):
    """From NumPy arrays to the posterior mean and sd."""
    posterior = jb.fit(likelihood(*arrays), prior, method="ml").posterior()
    return posterior.mean, posterior.sd


def lbfgs(loss_and_gradient, start):
    """Stop as soon as the parameters are good to about six digits."""
    options = {"ftol": 1e-14, "gtol": 1e-7}
    return optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options).x


def scipy_beta_binomial(successes, trials):
    failures = trials - successes

    def loss(logs):
        a, b = np.exp(logs)
        value = special.betaln(a + successes, b + failures).mean() - special.betaln(a, b)
        common = special.digamma(a + b) - special.digamma(a + b + trials).mean()
        in_a = special.digamma(a + successes).mean() - special.digamma(a) + common
        in_b = special.digamma(b + failures).mean() - special.digamma(b) + common
        return -value, -np.array([a * in_a, b * in_b])

    raw = successes / trials
    mean = raw.mean()
    size = max(mean * (1 - mean) / raw.var() - 1, 1)
    a, b = np.exp(lbfgs(loss, np.log([mean * size, (1 - mean) * size])))
    posterior = (a + successes) / (a + b + trials)
    return posterior, np.sqrt(posterior * (1 - posterior) / (a + b + trials + 1))


def scipy_gamma_poisson(count, exposure):
    def loss(logs):
        shape, rate = np.exp(logs)
        shapes, rates = shape + count, rate + exposure
        log_rates = np.log(rates)
        value = (
            (special.gammaln(shapes) - shapes * log_rates).mean() - special.gammaln(shape) + shape * logs[1]
        )
        in_shape = (special.digamma(shapes) - log_rates).mean() - special.digamma(shape) + logs[1]
        return -value, -np.array([shape * in_shape, shape - rate * (shapes / rates).mean()])

    raw = count / exposure
    shape, rate = np.exp(lbfgs(loss, np.log([raw.mean() ** 2 / raw.var(), raw.mean() / raw.var()])))
    return (shape + count) / (rate + exposure), np.sqrt(shape + count) / (rate + exposure)


def scipy_normal(estimate, se):
    noise = se**2

    def loss(parameters):
        between = np.exp(parameters[1])
        total, residual = noise + between, estimate - parameters[0]
        pull = residual / total
        value = (np.log(total).sum() + residual @ pull) / 2
        gradient = np.array([-pull.sum(), between * ((1 / total).sum() - pull @ pull) / 2])
        return value / len(se), gradient / len(se)

    mean, log_between = lbfgs(loss, [estimate.mean(), np.log(estimate.var())])
    credibility = 1 / (1 + noise * np.exp(-log_between))
    return mean + credibility * (estimate - mean), np.sqrt(credibility * noise)


@benchmark
def beta_binomial():
    rng = np.random.default_rng(1)
    sizes = {
        "10 to 1,000 trials": rng.integers(10, 1000, GROUPS),
        "log-normal trials up to 1e8": np.ceil(rng.lognormal(6, 2.5, GROUPS)).astype(int),
    }
    for name, trials in sizes.items():
        data = rng.binomial(trials, rng.beta(4, 20, GROUPS)), trials
        yield Race(
            f"Beta-binomial fit, 1e6 groups, {name}",
            lambda data=data: shrunk(likelihoods.Binomial, dist.Beta, *data),
            LBFGS,
            lambda data=data: scipy_beta_binomial(*data),
            target=20,
        )


@benchmark
def gamma_poisson():
    rng = np.random.default_rng(2)
    exposure = rng.lognormal(1, 1, GROUPS)
    data = rng.poisson(exposure * rng.gamma(3, 0.5, GROUPS)), exposure
    yield Race(
        "Gamma-Poisson fit, 1e6 groups",
        lambda: shrunk(likelihoods.Poisson, dist.Gamma, *data),
        LBFGS,
        lambda: scipy_gamma_poisson(*data),
        target=5,
    )


@benchmark
def normal():
    rng = np.random.default_rng(3)
    se = rng.lognormal(0, 0.5, GROUPS)
    data = rng.normal(2, np.hypot(0.8, se)), se
    yield Race(
        "Normal fit, 1e6 groups",
        lambda: shrunk(likelihoods.Normal, dist.Normal, *data),
        LBFGS,
        lambda: scipy_normal(*data),
        target=5,
    )


@benchmark
def many_reml():
    from pymare.estimators import VarianceBasedLikelihoodEstimator

    rng = np.random.default_rng(4)
    se = rng.uniform(0.1, 0.6, (20_000, 20))
    estimate = rng.normal(0.3, np.hypot(0.25, se))

    @jax.jit
    @jax.vmap
    def ours(estimate, se):
        posterior = jb.fit(likelihoods.Normal(estimate, se), dist.Normal, method="reml").posterior()
        return posterior.mean, posterior.sd

    def pymare():
        fitted = (
            VarianceBasedLikelihoodEstimator(method="reml").fit(estimate.T, se.T**2, np.ones((20, 1))).params_
        )
        mean, between = (fitted[name].reshape(-1, 1) for name in ("fe_params", "tau2"))
        credibility = between / (between + se**2)
        return mean + credibility * (estimate - mean), se * np.sqrt(credibility)

    yield Race(
        "20,000 REML fits of 20 studies",
        lambda: ours(estimate, se),
        "PyMARE",
        pymare,
        target=3,
        tolerance=1e-4,
    )


@benchmark
def known_prior():
    rng = np.random.default_rng(5)
    weight = jnp.asarray(rng.integers(1, 200, 10**7), float)
    total = jnp.floor(weight * rng.random(10**7))
    plain = jax.jit(lambda a, b: (a + b, a * b))
    for likelihood, prior in [
        (likelihoods.Binomial, dist.Beta(2, 14)),
        (likelihoods.Poisson, dist.Gamma(2, 3)),
        (likelihoods.Normal, dist.Normal(50, 20)),
    ]:

        def ours(likelihood=likelihood, prior=prior):
            posterior = jb.posterior(likelihood(total, weight), prior)
            return posterior.mean, posterior.sd

        name = f"{likelihood.__name__} posterior, known prior, 1e7 rows on the device"
        yield Race(
            name, ours, "a plain pass over the same bytes", lambda: plain(total, weight), 0.5, tolerance=None
        )


@benchmark
def intervals():
    rng = np.random.default_rng(6)
    trials = rng.integers(1, 500, GROUPS)
    successes = rng.binomial(trials, rng.beta(2, 14, GROUPS))
    tails = np.array([[0.025], [0.975]])
    yield Race(
        "Beta intervals, 1e6 groups",
        lambda: jb.posterior(likelihoods.Binomial(successes, trials), dist.Beta(2.3, 14.1)).interval(),
        "SciPy betaincinv",
        lambda: tuple(special.betaincinv(2.3 + successes, 14.1 + trials - successes, tails)),
        target=3,
        tolerance=1e-10,
    )
    yield Race(
        "Gamma intervals, 1e6 groups",
        lambda: jb.posterior(likelihoods.Poisson(successes, trials), dist.Gamma(2.3, 14.1)).interval(),
        "SciPy gammaincinv",
        lambda: tuple(special.gammaincinv(2.3 + successes, tails) / (14.1 + trials)),
        target=3,
        tolerance=1e-10,
    )


@benchmark
def small_calls():
    rng = np.random.default_rng(7)
    trials, se = rng.integers(10, 500, 100), rng.uniform(0.5, 2, 100)
    problems = {
        "normal": (likelihoods.Normal(rng.normal(0, np.hypot(1, se)), se), dist.Normal(0, 1)),
        "binomial": (
            likelihoods.Binomial(rng.binomial(trials, rng.beta(4, 16, 100)), trials),
            dist.Beta(4, 16),
        ),
    }
    for name, (data, prior) in problems.items():
        yield paced(f"`posterior`, 100 {name} groups", lambda d=data, p=prior: jb.posterior(d, p).mean, 3e-4)
        for method in "ml", "bayes":
            call = functools.partial(jb.fit, data, type(prior), method=method)
            yield paced(f"`fit` by `{method}`, 100 {name} groups", call, 5e-3)
