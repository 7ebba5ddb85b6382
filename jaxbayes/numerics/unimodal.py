"""Integrals, tail probabilities and quantiles of a smooth density with one mode.

One rule serves the incomplete beta and gamma functions and a user's conjugate prior. Unlike
`betainc` it holds for shapes from 1e-3 to 1e12, and it is differentiable in them.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri

from jaxbayes.core.precision import epsilon
from jaxbayes.core.programs import is_unoptimised
from jaxbayes.numerics.elementary import log, log1p
from jaxbayes.numerics.roots import Elementwise, find_root, with_slope

T = TypeVar("T")

_BISECTIONS = 9


def reach(log_ratio: Elementwise, width: jax.Array) -> jax.Array:
    """The distance at which a falling log density ratio becomes negligible, or stops being finite."""
    depth = 1.25 * float(np.log(epsilon(width)))

    def bisect(_: int, bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        near, far = bracket
        middle = jnp.sqrt(near) * jnp.sqrt(far)
        value = lax.stop_gradient(log_ratio(middle))
        matters = (value > depth) & (value < jnp.inf)
        return jnp.where(matters, middle, near), jnp.where(matters, far, middle)

    width = lax.stop_gradient(width)
    bracket = 0.01 * jnp.minimum(width, 1), 200 * jnp.maximum(width, 1) ** 2
    near, _ = lax.fori_loop(0, _BISECTIONS, bisect, bracket)
    return near


def integrate_outward(
    integrand: Callable[[jax.Array], T], end: jax.Array, knee: jax.Array | float, nodes: int
) -> T:
    """Gauss-Legendre over (0, end), spaced evenly up to `knee` and geometrically beyond it.

    Nodes are visited in turn, so memory does not grow with their number.
    """
    knee = lax.stop_gradient(jnp.minimum(knee, 4 * end))
    span = log1p(end / knee)

    @jax.checkpoint
    def add(total: T, node: tuple[jax.Array, jax.Array]) -> tuple[T, None]:
        distance = knee * (jnp.exp(span * (node[0] + 1) / 2) - 1)
        weight = node[1] / 2 * span * (distance + knee)
        return jax.tree.map(lambda a, b: a + weight * b, total, integrand(distance)), None

    zero = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), jax.eval_shape(integrand, end))
    rule = tuple(jnp.asarray(part, end.dtype) for part in np.polynomial.legendre.leggauss(nodes))
    is_heavy = end.size >= 2**14 and not is_unoptimised()
    return lax.scan(add, zero, rule, unroll=5 if is_heavy else 1)[0]


class Unimodal(NamedTuple):
    """The density exp(log_peak + log_kernel(z)), whose mode is at z = 0."""

    log_kernel: Elementwise
    log_peak: jax.Array
    width: jax.Array
    """The standard deviation of the normal that fits at the mode."""
    pivot: jax.Array
    """Points below it integrate the lower tail, the others the upper one."""
    knee: jax.Array | float = 4.0
    """The scale of the kernel's own features; see `integrate_outward`."""
    nodes: int = 30

    def cdf(self, z: jax.Array) -> jax.Array:
        """The probability below z."""
        tail = jnp.exp(self._log_tail(z))
        return jnp.where(z < self.pivot, tail, 1 - tail)

    def quantile(self, probability: jax.Array) -> jax.Array:
        """The inverse of `cdf`, for probabilities strictly between 0 and 1."""
        lower = probability < 0.5
        target = log(jnp.where(lower, probability, 1 - probability))
        sign = jnp.where(lower, 1, -1)

        # The log of a tail is concave, or nearly so, which suits Halley's method.
        def halley(z: jax.Array, log_mass: jax.Array) -> jax.Array:
            log_kernel, descent = with_slope(self.log_kernel)(z)
            slope = jnp.exp(self.log_peak + log_kernel - log_mass)
            bend = (log_mass - target) * (sign * descent - slope) / 2
            return sign * (target - log_mass) / (slope - jnp.clip(bend, -slope / 2, slope / 2))

        def mismatch(z: jax.Array) -> tuple[jax.Array, jax.Array]:
            log_tail, same = self._log_tail(z), (z < self.pivot) == lower
            log_mass = jnp.where(same, log_tail, log1p(-jnp.exp(jnp.where(same, -1, log_tail))))
            # The mass within a short step is cheap, so each tail integral pays for two steps.
            step = halley(z, log_mass)
            gained = step * integrate_outward(
                lambda t: jnp.exp(self.log_peak + self.log_kernel(z + t * step) - log_mass),
                jnp.ones_like(z),
                4.0,
                5,
            )
            second = halley(z + step, log_mass + log1p(sign * gained))
            step += jnp.where(abs(second) < abs(step) / 4, second, 0)
            return sign * (log_mass - target), sign * (target - log_mass) / step

        start = lax.stop_gradient(self.guess(probability))
        return find_root(mismatch, start, jnp.minimum(self.width, 1), order=7)

    def guess(self, probability: jax.Array) -> jax.Array:
        """The quantile of the saddle-point approximation, which needs no integral."""
        width = jnp.minimum(self.width, 1)
        skew = self.log_kernel(width) - self.log_kernel(-width)
        score = ndtri(probability)

        def improve(_: int, z: jax.Array) -> jax.Array:
            log_kernel, slope = with_slope(self.log_kernel)(z)
            root = jnp.sign(z) * jnp.sqrt(-2 * log_kernel)
            shift = jnp.where(abs(root) > 0.1, log(root / (-slope * self.width)) / root, skew)
            step = (score + shift - root) * jnp.where(abs(root) > 0.1, root / -slope, width)
            return z + jnp.where(jnp.isfinite(step), jnp.clip(step, -width - abs(z), width + abs(z)), 0)

        return lax.fori_loop(0, 4, improve, width * jnp.clip(score, -3, 3))

    def _log_tail(self, z: jax.Array) -> jax.Array:
        direction = jnp.where(z < self.pivot, -1, 1)
        height = self.log_kernel(z)
        # Out here the tail underflows, and differences of the kernel are mostly rounding.
        remote = ~(height > -(epsilon(z) ** -0.5))
        z = jnp.where(remote, 0, z)
        start = self.log_kernel(z)

        def log_ratio(distance: jax.Array) -> jax.Array:
            return self.log_kernel(z + direction * distance) - start

        end = reach(log_ratio, jnp.broadcast_to(self.width, start.shape))
        area = integrate_outward(lambda t: jnp.exp(log_ratio(t)), end, self.knee, self.nodes)
        return jnp.where(remote, -jnp.inf, self.log_peak + start + log(area))
