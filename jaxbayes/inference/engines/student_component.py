"""One estimate with Student t noise, under a mixture's normal component.

Given the noise's precision, which is gamma, all is normal. A fixed trapezoid rule in the log of
that precision is far cheaper than a search for the posterior's modes.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes import distributions, likelihoods
from jaxbayes.core.blocks import map_rows
from jaxbayes.core.status import Status, flag
from jaxbayes.inference.engines.quadrature import QuadraturePosterior
from jaxbayes.numerics.elementary import log, log1p, polynomial
from jaxbayes.numerics.quadrature.summaries import Moments, tolerance
from jaxbayes.numerics.special import stirling_error
from jaxbayes.numerics.tails import Sides, log_sum, normal_sides

T = TypeVar("T")

_NODES = 112
_DEPTH = 24.0  # how far the gamma's log density has fallen at the ends of the rule


class StudentComponent(QuadraturePosterior):
    """Only its quantiles and draws are left to the general rule."""

    data: likelihoods.Location
    prior: distributions.Normal

    def completed(self) -> "StudentComponent":
        def summarise(logs: jax.Array, means: jax.Array, variances: jax.Array, _: jax.Array) -> Moments:
            total = log_sum(logs)
            shares = jnp.exp(logs - total)
            mean = jnp.sum(shares * means, axis=0)
            # Halving the step at least squares the error.
            error = lax.stop_gradient(2 * shares[::2].sum(axis=0) - 1) ** 2
            return Moments(total, mean, jnp.sum(shares * (variances + (means - mean) ** 2), axis=0), error)

        found = self._over_nodes(summarise, self.prior.loc)
        return self.replace(moments=found._replace(mean=self.prior.loc + found.mean))

    def marginal_alone(self) -> tuple[jax.Array, jax.Array]:
        done = self.completed()
        return done.log_marginal, flag(done.error > tolerance(done.error), Status.INACCURATE)

    def _log_prob(self, value: jax.Array) -> jax.Array:
        return self.prior._log_prob(value) + self.data.log_prob(value) - self.log_marginal

    def _cdf(self, value: jax.Array) -> jax.Array:
        return self._sides(value).cdf

    def _sides(self, value: jax.Array) -> Sides:
        def split(logs: jax.Array, means: jax.Array, variances: jax.Array, offset: jax.Array) -> Sides:
            sides = normal_sides((offset - means) * lax.rsqrt(jnp.where(variances > 0, variances, 1)))
            return Sides(*(log_sum(logs + side) - log_sum(logs) for side in sides))

        return self._over_nodes(split, value).pinned(self.prior.scale == 0, self.prior.loc - value)

    def _over_nodes(self, summary: Callable[..., T], value: jax.Array) -> T:
        """`summary(log joint, mean, variance, value)`, with nodes first, measured from the prior's loc."""
        usable, loc = self.data.usable, self.prior.loc
        data = self.data.only(usable)
        y, scale, df = (x[..., 0] for x in (data.y - data.noise.loc, data.noise.scale, data.noise.df))  # type: ignore[attr-defined]
        rule = _Rule.of(jnp.where(usable, y - loc, 0), scale**2, df / 2, self.prior.scale**2, usable)
        evaluate = jax.checkpoint(lambda cells: summary(*cells[0].nodes(), cells[1]))
        return map_rows(evaluate, (rule, value - loc), _NODES)


class _Rule(NamedTuple):
    """What the nodes of each row and component share."""

    residual: jax.Array
    noise: jax.Array
    shape: jax.Array
    spread: jax.Array
    seen: jax.Array
    low: jax.Array
    step: jax.Array
    constant: jax.Array

    @classmethod
    def of(
        cls, residual: jax.Array, noise: jax.Array, shape: jax.Array, spread: jax.Array, seen: jax.Array
    ) -> "_Rule":
        # The precision peaks at 1, or lower down, where the noise alone explains the residual. With
        # few df, the variance has mass down to where the noise is as wide as the prior.
        peak = jnp.maximum(
            log1p(residual**2 / (2 * shape * noise)), log1p(spread / noise) / (1 + shape**3 / 16)
        )
        left, right = _DEPTH / (shape + 0.5), _DEPTH / shape
        low = -peak - jnp.minimum(jnp.sqrt(2 * left) + left / 2, 1 + left)
        low, high = lax.stop_gradient((low, log1p(jnp.sqrt(2 * right) + right)))
        step = (high - low) / (_NODES - 1)
        constant = log(step * jnp.sqrt(shape) / (2 * math.pi)) - stirling_error(1 / shape)
        return cls(residual, noise, shape, spread, seen.astype(low.dtype), low, step, constant)

    def nodes(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """At each node: the log of its weight times the marginal, and the posterior's mean and variance."""
        u = self.low + self.step * jnp.arange(_NODES, dtype=self.step.dtype)[:, None]
        precision = jnp.exp(u)
        series = u**2 * polynomial([1 / math.factorial(k) for k in range(2, 10)], u)
        fall = jnp.where(abs(u) < 0.1, series, precision - 1 - u)
        damping = 1 / (self.noise + self.spread * precision)
        inverse = precision * damping
        # The division makes XLA store the logs, where it would otherwise compute them for each sum.
        logs = (2 * (self.constant - self.shape * fall) + log(inverse) - self.residual**2 * inverse) / (
            2 + 0 * u
        )
        variance = self.spread * jnp.where(self.seen > 0, self.noise * damping, 1)
        return logs, self.spread * inverse * self.residual, variance
