"""Data for every model and prior, and the call that takes them to means, sds and intervals.

A model's function draws its columns, with a row per group. `spread` multiplies the groups' differences, and
`rate` the expected counts.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

FORMULA = "y ~ x + (1 | a) + (1 | b)"


def _about(mean, values, spread):
    return mean + spread * (values - mean)


def binomial(rng, n, spread=1, rate=1):
    trials = 1 + rng.negative_binomial(2, 0.02, n)
    shares = rate * _about(0.16, rng.beta(4, 21, n), spread)
    return {"successes": rng.binomial(trials, shares), "trials": trials}


def poisson(rng, n, spread=1, rate=1):
    exposure = rng.lognormal(2, 1, n)
    rates = rate * _about(0.6, rng.gamma(3, 0.2, n), spread)
    return {"count": rng.poisson(exposure * rates), "exposure": exposure}


def negative_binomial(rng, n, spread=1, rate=1):
    size = rng.integers(1, 50, n)
    odds = rate * _about(0.5, rng.gamma(10, 1 / rng.gamma(21, 1, n)), spread)
    return {"count": rng.negative_binomial(size, 1 / (1 + odds)), "exposure": size}


def normal(rng, n, spread=1):
    se = rng.lognormal(0, 0.4, n)
    return {"estimate": spread * rng.standard_t(4, n) + se * rng.normal(size=n), "se": se}


def variance(rng, n, spread=1):
    df = rng.integers(3, 12, n)
    return {"variance": _about(1, 6 / rng.chisquare(8, n), spread) * rng.chisquare(df) / df, "df": df}


def gamma(rng, n, spread=1):
    claims = rng.integers(1, 50, n)
    return {
        "value": _about(1, 4 / rng.gamma(5, 1, n), spread) * rng.gamma(claims, 1 / claims),
        "weight": claims,
    }


def location(rng, n, spread=1):
    return {"value": 2 * spread * rng.normal(size=(n, 1)) + rng.standard_t(3, (n, 5))}


def multinomial(rng, n, spread=1, rate=1):
    alpha = np.array([2, 5, 9, 3])
    shares = _about(alpha / alpha.sum(), rng.dirichlet(alpha, n), spread) * [rate, 1, 1, 1]
    counts = rng.multinomial(rng.integers(5, 200, n), shares / shares.sum(axis=1, keepdims=True))
    return {"count": counts, "category": np.broadcast_to(np.arange(4), (n, 4))}


def multivariate(rng, n, spread=1):
    se = rng.uniform(0.5, 1.5, (n, 3))
    estimate = spread * rng.normal(size=(n, 1)) + rng.normal(size=(n, 3)) * np.hypot(se, 0.7 * spread)
    return {"estimate": estimate, "se": se, "outcome": np.broadcast_to(np.arange(3), (n, 3))}


def credibility(rng, n, spread=1):
    weight = rng.gamma(2, 10, (n, 5))
    value = _about(100, rng.gamma(20, 5, (n, 1)), spread) + rng.normal(0, 120 / weight**0.5)
    return {"value": value, "weight": weight}


def sliced(rng, n, spread=1, rate=1):
    """Ten groups a slice."""
    return binomial(rng, n, spread, rate) | {"slice": np.arange(n) // 10}


def with_levels(rng, n, spread=1):
    """A covariate of up to 100 levels."""
    columns, levels = normal(rng, n, spread), rng.integers(0, min(n // 5, 100), n)
    return columns | {
        "estimate": columns["estimate"] + rng.normal(size=100)[levels],
        "x": np.char.add("x", levels.astype(str)),
    }


def _crossed(rng, n, spread):
    """Ten rows for each level of the larger factor."""
    a, b, x = rng.integers(0, n, 10 * n), rng.integers(0, 5 + n // 5, 10 * n), rng.normal(size=10 * n)
    return 0.3 * x + spread * (rng.normal(0, 0.5, n)[a] + rng.normal(0, 0.4, n)[b]), {"x": x, "a": a, "b": b}


def mixed_normal(rng, n, spread=1):
    line, columns = _crossed(rng, n, spread)
    return {"y": rng.normal(line)} | columns


def mixed_poisson(rng, n, spread=1, rate=1):
    line, columns = _crossed(rng, n, spread)
    return {"y": rng.poisson(rate * np.exp(line))} | columns


def fitting(likelihood, prior, **options):
    def run(columns):
        post = jb.fit(likelihood(**columns), prior, **options).posterior()
        return post.mean, post.sd, post.interval(0.95)

    return run


def fitting_formula(likelihood, **options):
    def run(columns):
        data = likelihood(columns["y"], 1.0)
        fit = jb.fit(data, dist.Normal, formula=FORMULA, covariates=columns, **options)
        return [fit.posterior(factor).interval(0.95) for factor in fit.effects]

    return run


def fitting_slices(columns):
    """As a user would batch them."""

    def one(successes, trials):
        return fitting(likelihoods.Binomial, dist.Beta)({"successes": successes, "trials": trials})

    rows = [columns[name].reshape(-1, 10).astype(float) for name in ("successes", "trials")]
    with jax.enable_x64(True):
        return jax.block_until_ready(jax.lax.map(lambda x: one(*x), rows, batch_size=50))


def fitting_covariate(columns):
    rest = dict(columns)
    return fitting(likelihoods.Normal, dist.Normal, covariates={"x": rest.pop("x")})(rest)


def premiums(columns):
    post = jb.credibility.buhlmann_straub(**columns).posterior()
    return post.mean, *post.interval()


def lumpy(count, exposure):
    return likelihoods.NegativeBinomial(count, exposure)


def averages(value, weight):
    return likelihoods.Gamma(value * weight, weight)


def repeats(value):
    return likelihoods.Location(value, dist.StudentT(4.0))


def shares(category, count):
    return likelihoods.Multinomial(count)


def vectors(outcome, estimate, se):
    return likelihoods.MultivariateNormal(estimate, se[..., None] ** 2 * np.eye(3))


class Case(NamedTuple):
    draw: Callable
    in_python: Callable
    settings: dict
    """For `shrink` and the command line."""


def _case(draw, in_python, **settings):
    model = draw.__name__.removeprefix("mixed_").replace("_", "-")
    return Case(draw, in_python, {"model": model} | settings)


CASES = {
    "binomial": _case(binomial, fitting(likelihoods.Binomial, dist.Beta)),
    "poisson": _case(poisson, fitting(likelihoods.Poisson, dist.Gamma)),
    "normal": _case(normal, fitting(likelihoods.Normal, dist.Normal)),
    "variance": _case(variance, fitting(likelihoods.Variance, dist.InverseGamma)),
    "gamma": _case(gamma, fitting(averages, dist.InverseGamma), shape=1),
    "negative-binomial": _case(negative_binomial, fitting(lumpy, dist.BetaPrime), shape=1),
    "multinomial": _case(multinomial, fitting(shares, dist.Dirichlet)),
    "multivariate": _case(multivariate, fitting(vectors, dist.MultivariateNormal)),
    "credibility": _case(credibility, premiums),
    "location": _case(location, fitting(repeats, dist.Normal, fit_noise=True)),
    "student-t": _case(normal, fitting(likelihoods.Normal, dist.StudentT), prior="student-t"),
    "horseshoe": _case(normal, fitting(likelihoods.Normal, dist.Horseshoe), prior="horseshoe"),
    "point-laplace": _case(normal, fitting(likelihoods.Normal, dist.PointLaplace), prior="point-laplace"),
    "adaptive": _case(normal, fitting(likelihoods.Normal, dist.AdaptiveShrinkage), prior="adaptive"),
    "nonparametric": _case(poisson, fitting(likelihoods.Poisson, dist.Nonparametric), prior="nonparametric"),
    "covariate": _case(with_levels, fitting_covariate, model="normal", covariates=["x"]),
    "slices": _case(sliced, fitting_slices, model="binomial", by="slice"),
    "mixed-normal": _case(mixed_normal, fitting_formula(likelihoods.Normal, fit_noise=True), formula=FORMULA),
    "mixed-poisson": _case(mixed_poisson, fitting_formula(likelihoods.Poisson), formula=FORMULA),
}
