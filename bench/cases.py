"""Data for every model and prior, and the call that takes them to means, sds and intervals."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods


def binomial(rng, n):
    trials = 1 + rng.negative_binomial(2, 0.02, n)
    return {"successes": rng.binomial(trials, rng.beta(4, 21, n)), "trials": trials}


def poisson(rng, n):
    exposure = rng.lognormal(2, 1, n)
    return {"count": rng.poisson(exposure * rng.gamma(3, 0.2, n)), "exposure": exposure}


def normal(rng, n):
    se = rng.lognormal(0, 0.4, n)
    return {"estimate": rng.standard_t(4, n) + se * rng.normal(size=n), "se": se}


def variance(rng, n):
    df = rng.integers(3, 12, n)
    return {"variance": 6 / rng.chisquare(8, n) * rng.chisquare(df) / df, "df": df}


def location(rng, n):
    return {"value": 2 * rng.normal(size=(n, 1)) + rng.standard_t(3, (n, 5))}


def multinomial(rng, n):
    counts = rng.multinomial(rng.integers(5, 200, n), rng.dirichlet([2, 5, 9, 3], n))
    return {"category": np.broadcast_to(np.arange(4), (n, 4)), "count": counts}


def multivariate(rng, n):
    se = rng.uniform(0.5, 1.5, (n, 3))
    estimate = rng.normal(size=(n, 1)) + rng.normal(size=(n, 3)) * np.hypot(se, 0.7)
    return {"outcome": np.broadcast_to(np.arange(3), (n, 3)), "estimate": estimate, "se": se}


def credibility(rng, n):
    weight = rng.gamma(2, 10, (n, 5))
    return {"value": rng.gamma(20, 5, (n, 1)) + rng.normal(0, 120 / weight**0.5), "weight": weight}


def fitting(likelihood, prior, **options):
    def run(columns):
        post = jb.fit(likelihood(**columns), prior, **options).posterior()
        return post.mean, post.sd, post.interval(0.95)

    return run


def premiums(columns):
    post = jb.credibility.buhlmann_straub(**columns).posterior()
    return post.mean, *post.interval()


def repeats(value):
    return likelihoods.Location(value, dist.StudentT(4.0))


def shares(category, count):
    return likelihoods.Multinomial(count)


def vectors(outcome, estimate, se):
    return likelihoods.MultivariateNormal(estimate, se[..., None] ** 2 * np.eye(3))


class Case(NamedTuple):
    draw: Callable
    """Named like the model. It gives each column with a row per group."""
    prior: str
    in_python: Callable


CASES = {
    "binomial": Case(binomial, "beta", fitting(likelihoods.Binomial, dist.Beta)),
    "poisson": Case(poisson, "gamma", fitting(likelihoods.Poisson, dist.Gamma)),
    "normal": Case(normal, "normal", fitting(likelihoods.Normal, dist.Normal)),
    "variance": Case(variance, "inverse-gamma", fitting(likelihoods.Variance, dist.InverseGamma)),
    "multinomial": Case(multinomial, "dirichlet", fitting(shares, dist.Dirichlet)),
    "multivariate": Case(multivariate, "normal", fitting(vectors, dist.MultivariateNormal)),
    "credibility": Case(credibility, "none", premiums),
    "location": Case(location, "normal", fitting(repeats, dist.Normal, fit_noise=True)),
    "student-t": Case(normal, "student-t", fitting(likelihoods.Normal, dist.StudentT)),
    "horseshoe": Case(normal, "horseshoe", fitting(likelihoods.Normal, dist.Horseshoe)),
    "point-laplace": Case(normal, "point-laplace", fitting(likelihoods.Normal, dist.PointLaplace)),
    "adaptive": Case(normal, "adaptive", fitting(likelihoods.Normal, dist.AdaptiveShrinkage)),
    "nonparametric": Case(poisson, "nonparametric", fitting(likelihoods.Poisson, dist.Nonparametric)),
}
