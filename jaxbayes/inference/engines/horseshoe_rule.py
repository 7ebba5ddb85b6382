"""A fast rule for a normal estimate under the horseshoe: integrate over the local scale λ instead.

Given λ the posterior is normal. In log λ the integrand is smooth within a strip of fixed width and
has exponential tails, so the trapezoid rule's error follows from its spacing alone.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.numerics.elementary import log, reciprocal
from jaxbayes.numerics.quadrature.integrand import Integrand, Lift, Sums, negligible, sum_down
from jaxbayes.numerics.roots import with_slope
from jaxbayes.numerics.special import LOG_2PI

_NODES = 104  # taken at a time; the second attempt takes four times as many
_LEFT, _RIGHT = 8.0, 6.0  # past the last feature, to where a tail is a geometric series
_FAR = 6.0  # in standard errors: beyond this the posterior gathers at the estimate


def horseshoe_rule(integrand: Integrand, lift: Lift, attempt: jax.Array) -> Sums:
    """Integrate a block whose factors are a horseshoe prior and one normal observation."""
    loc, scale, estimate, se = lax.stop_gradient(_parameters(integrand))
    far = abs(estimate - loc) > _FAR * se
    origin = jnp.where(far, estimate, loc)
    low = jnp.minimum(0, log(se / scale)) - _LEFT
    high = jnp.maximum(0, log(jnp.maximum(abs(estimate - loc), se) / scale)) + _RIGHT
    chunks = 1 + 3 * attempt.astype(jnp.int32)
    last = chunks * _NODES - 1
    spacing = (high - low) / last
    left_series, right_series = (1 / (1 - jnp.exp(-rate * spacing)) for rate in (1, 2))

    def chunk(index: jax.Array) -> jax.Array:
        node = index * _NODES + np.arange(_NODES, dtype=np.int32)[:, None]
        local = jnp.exp(low + spacing * node)
        # Each end stands for the geometric series beyond it.
        weights = spacing * jnp.where(node == 0, left_series, jnp.where(node == last, right_series, 1))

        def measure(moved: Integrand) -> tuple[jax.Array, None]:
            centre, width, value, error = _parameters(moved)
            moving, score = moved.moving(origin), (value - centre) / error
            mass, first, second, noise = _node_sums((width / error) ** 2, score**2, local, weights, far)
            start = (jnp.where(far, value, centre) - moving) / error
            sums = (
                mass,
                start * mass + score * first,
                start * (start * mass + 2 * score * first) + score**2 * second + noise,
            )
            log_factor = (
                math.log(2 / math.pi)
                - LOG_2PI / 2
                - log(error * se)
                - moved.total(lambda f: f.log_reference(moving) + f.log_normaliser())
            )
            return jnp.concatenate(
                [x * (error / se) ** k for k, x in enumerate(sums[: moved.order + 1])]
            ) * jnp.exp(log_factor), None

        return lift(measure, integrand)[0]

    zero = jnp.zeros_like(jax.eval_shape(chunk, chunks))
    values = lax.fori_loop(jnp.int32(0), chunks, lambda index, total: total + chunk(index), zero)
    error = 10 * jnp.exp(-(math.pi**2) / 2 / spacing) + negligible(se)
    error = jnp.where(error < 50 * negligible(se), error, jnp.inf)
    return Sums(origin, se, error, error, values)


@jax.custom_jvp
def _node_sums(
    variance: jax.Array, square: jax.Array, local: jax.Array, weights: jax.Array, far: jax.Array
) -> Any:
    """From the prior's squared scale and the estimate's squared distance, both in standard errors."""
    spread = variance * local * local
    shrinkage = reciprocal(1 + spread)
    masses = weights * local / (1 + local * local) * jnp.sqrt(shrinkage) * jnp.exp(-square / 2 * shrinkage)
    # Given λ, the posterior mean is this share of the way from the origin to the other end.
    share = jnp.where(far, -shrinkage, spread * shrinkage)
    return tuple(map(sum_down, (masses, masses * share, masses * share * share, masses * spread * shrinkage)))


@_node_sums.defjvp
def _through_two_numbers(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Two forward passes over the nodes cost less than a backward one for each moment."""
    variance, square, *nodes = primals
    sums, by_variance = with_slope(lambda x: _node_sums.fun(x, square, *nodes))(variance)
    _, by_square = with_slope(lambda x: _node_sums.fun(variance, x, *nodes))(square)
    return sums, jax.tree.map(lambda a, b: a * tangents[0] + b * tangents[1], by_variance, by_square)


def _parameters(integrand: Any) -> tuple[jax.Array, ...]:
    prior, noise = (factor.density for factor in integrand.factors)
    return prior.loc, prior.scale, noise.loc, noise.scale
