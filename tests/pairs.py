"""One list of conjugate pairs, each with SciPy's account of it. Laws are tested over all of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods


class Pair(NamedTuple):
    name: str
    likelihood: Callable
    first: np.ndarray
    second: np.ndarray
    prior: dist.Distribution
    scipy_prior: Any
    log_likelihood: Callable
    """Of (first, second, parameter)."""
    pool: Callable = lambda a, b, c, d: (a + c, b + d)
    """The data of two batches as one."""

    @property
    def data(self):
        return self.likelihood(self.first, self.second)

    @property
    def kind(self):
        return type(self.prior)


def _pool_normal(a, b, c, d):
    variance = 1 / (b**-2 + d**-2)
    return variance * (a / b**2 + c / d**2), np.sqrt(variance)


users_poisson = jb.ExponentialFamily(
    jnp.exp, lambda count, weight: count * jnp.log(weight) - gammaln(count + 1)
)

_COUNTS = np.array([0.0, 3, 19, 7, 1, 12])
_SIZES = np.array([4.0, 25, 21, 30, 9, 12])
PAIRS = [
    Pair(
        "normal",
        likelihoods.Normal,
        _COUNTS - 5,
        _SIZES / 10,
        dist.Normal(1.0, 2.0),
        stats.norm(1, 2),
        lambda y, se, mean: stats.norm.logpdf(y, mean, se),
        _pool_normal,
    ),
    Pair(
        "poisson",
        likelihoods.Poisson,
        _COUNTS,
        _SIZES / 3,
        dist.Gamma(2.5, 1.5),
        stats.gamma(2.5, scale=1 / 1.5),
        lambda y, exposure, rate: stats.poisson.logpmf(y, exposure * rate),
    ),
    Pair(
        "binomial",
        likelihoods.Binomial,
        _COUNTS,
        _SIZES,
        dist.Beta(2.0, 3.5),
        stats.beta(2, 3.5),
        stats.binom.logpmf,
    ),
    Pair(
        "gamma",
        likelihoods.Gamma,
        _COUNTS + 0.5,
        _SIZES / 4,
        dist.InverseGamma(5.0, 6.0),
        stats.invgamma(5, scale=6),
        lambda total, shape, mean: stats.gamma.logpdf(total, shape, scale=mean),
    ),
    Pair(
        "variance",
        likelihoods.Variance,
        _COUNTS + 0.5,
        _SIZES,
        dist.InverseGamma(4.0, 9.0),
        stats.invgamma(4, scale=9),
        lambda s2, df, variance: stats.chi2.logpdf(s2, df, scale=variance / df),
        lambda a, b, c, d: ((a * b + c * d) / (b + d), b + d),
    ),
    Pair(
        "negative_binomial",
        likelihoods.NegativeBinomial,
        _COUNTS,
        _SIZES / 2,
        dist.BetaPrime(3.0, 6.0),
        stats.betaprime(3, 6),
        lambda y, size, odds: stats.nbinom.logpmf(y, size, 1 / (1 + odds)),
    ),
    Pair(
        "users_poisson",
        users_poisson.observe,
        _COUNTS,
        _SIZES / 3,
        dist.Conjugate(2.5 / 1.5, 1 / 1.5, users_poisson),
        stats.gamma(2.5, scale=1 / 1.5),
        lambda y, exposure, rate: stats.poisson.logpmf(y, exposure * rate),
    ),
]
BY_NAME = {pair.name: pair for pair in PAIRS}
