"""The part of Tweedie's density that does not depend on the mean, for powers between 1 and 2."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from jaxbayes.numerics.elementary import log_sum_exp
from jaxbayes.numerics.special import LOG_2PI

_TERMS, _MOST_CLAIMS, _TABLE = 24, 200, 512


def log_base_measure(amount: jax.Array, dispersion: jax.Array, power: jax.Array) -> jax.Array:
    """log h in the density h(y) exp((y θ - A(θ)) / φ), for a vector of amounts and one power.

    An amount is a Poisson number j of gamma claims of shape a, so y h(y) = Σ zʲ / (j! Γ(j a)). The sum takes
    strides about its largest term. Beyond 200 claims it is the saddle-point form with its first correction.
    """
    logs, shape = jnp.log(jnp.where(amount > 0, amount, 1)), (2 - power) / (power - 1)
    log_claims = (2 - power) * logs - jnp.log(dispersion * (2 - power))
    claims, counts = jnp.exp(log_claims), np.arange(1, _TABLE + 1, dtype=logs.dtype)
    divisors = gammaln(counts + 1) + gammaln(counts * shape)

    middle = jax.lax.stop_gradient(jnp.minimum(claims, _MOST_CLAIMS))
    stride = jnp.maximum(jnp.floor(jnp.sqrt(middle * jax.lax.stop_gradient(power - 1)) * 0.6 + 0.5), 1)
    first = jnp.maximum(jnp.round(middle) - stride * (_TERMS // 2 - 2), 1)
    chosen = first + stride * np.arange(_TERMS, dtype=logs.dtype)[:, None]
    log_z = (1 + shape) * log_claims + shape * jnp.log(shape)
    terms = chosen * log_z - divisors.at[chosen.astype(int) - 1].get(mode="promise_in_bounds")
    series = log_sum_exp(terms, 0) + jnp.log(stride)

    skew = 1 / (claims * (2 - power))
    saddle = (1 + shape) * claims - (LOG_2PI + jnp.log(skew)) / 2 + power * (power - 3) * skew / 24
    return jnp.where(amount > 0, jnp.where(claims < _MOST_CLAIMS, series, saddle) - logs, 0)
