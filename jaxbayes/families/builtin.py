"""The log-normalisers of the built-in families. Each is written here and nowhere else."""

import math

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln, xlogy

from jaxbayes.core import xp
from jaxbayes.families.exponential import ExponentialFamily
from jaxbayes.numerics.elementary import minus_log1mexp, softplus
from jaxbayes.numerics.special import LOG_2PI

_NEGATIVE = (-math.inf, 0.0)


def _log_normal_measure(total: jax.Array, weight: jax.Array) -> jax.Array:
    return -jnp.sum(total**2 / weight + jnp.log(weight) + LOG_2PI) / 2


def _log_arrangements(*counts: jax.Array) -> jax.Array:
    return gammaln(sum(counts) + 1) - sum(gammaln(count + 1) for count in counts)


normal = ExponentialFamily(lambda eta: eta**2 / 2, _log_normal_measure, event_ndim=0, link=lambda mean: mean)

multivariate_normal = ExponentialFamily(
    lambda eta: jnp.sum(normal.log_normalizer(eta)),
    _log_normal_measure,
    event_ndim=1,
    link=normal.link,
    log_prior_normalizer=lambda total, weight: jnp.sum(total**2 / weight - jnp.log(weight) + LOG_2PI) / 2,
)

poisson = ExponentialFamily(
    xp.exp, lambda count, exposure: xlogy(count, exposure) - gammaln(count + 1), event_ndim=0, link=xp.log
)

binomial = ExponentialFamily(
    softplus,
    lambda successes, trials: _log_arrangements(successes, trials - successes),
    event_ndim=0,
    link=lambda mean: xp.log(mean / (1 - mean)),
)

multinomial = ExponentialFamily(
    jax.nn.logsumexp,
    lambda counts, trials: gammaln(trials + 1) - gammaln(counts + 1).sum(),
    event_ndim=1,
    link=xp.log,
)

gamma = ExponentialFamily(
    lambda eta: -xp.log(-eta),
    lambda total, shape: xlogy(shape - 1, total) - gammaln(shape),
    _NEGATIVE,
    event_ndim=0,
    link=lambda mean: -1 / mean,
)

sample_variance = ExponentialFamily(
    lambda eta: gamma.log_normalizer(2 * eta) / 2,
    lambda squares, df: xlogy(df / 2 - 1, squares / 2) - gammaln(df / 2) - math.log(2),
    _NEGATIVE,
    event_ndim=0,
    link=lambda mean: -0.5 / mean,
)

negative_binomial = ExponentialFamily(
    minus_log1mexp,
    lambda count, size: _log_arrangements(count, size - 1),
    _NEGATIVE,
    event_ndim=0,
    link=lambda mean: -jnp.log1p(1 / mean),
)
