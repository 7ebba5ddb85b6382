"""Integrals, tail probabilities and quantiles of a smooth density with one mode.

One rule serves the incomplete beta and gamma functions and a user's conjugate prior. Unlike
`betainc` it holds for shapes from 1e-3 to 1e12, and it is differentiable in them.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxbayes.core import xp
from jaxbayes.core.loops import fori_loop
from jaxbayes.core.precision import epsilon
from jaxbayes.core.records import on_host
from jaxbayes.numerics.roots import Elementwise, find_root, with_slope
from jaxbayes.numerics.tails import ndtri

_BISECTIONS = 9


def reach(log_ratio: Elementwise, width: jax.Array) -> jax.Array:
    """The distance at which a falling log density ratio becomes negligible, or stops being finite."""
    depth = 1.25 * float(np.log(epsilon(width)))

    def bisect(_: int, bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        near, factor = bracket
        value = xp.stop_gradient(log_ratio(near * factor))
        return xp.where((value > depth) & (value < np.inf), near * factor, near), xp.sqrt(factor)

    width = xp.stop_gradient(width)
    near = 0.01 * xp.minimum(width, 1)
    return fori_loop(_BISECTIONS, bisect, (near, xp.maximum(width, 1) * xp.sqrt(200 / near)))[0]


@functools.cache
def _legendre(nodes: int) -> np.ndarray:
    """The nodes and the weights on (0, 1)."""
    points, weights = np.polynomial.legendre.leggauss(nodes)
    return np.stack([points + 1, weights], axis=1) / 2


def integrate_outward[T](
    integrand: Callable[[jax.Array], T], end: jax.Array, knee: jax.Array | float, nodes: int
) -> T:
    """Gauss-Legendre over (0, end), spaced evenly up to `knee` and geometrically beyond it.

    Nodes are visited in turn, so memory does not grow with their number.
    """
    knee = xp.stop_gradient(xp.minimum(knee, 4 * end))
    span = xp.log1p(end / knee)

    def term(node: Any) -> T:
        growth = xp.exp(span * node[0])
        weight = node[1] * growth
        return jax.tree.map(lambda x: weight * x, integrand(knee * (growth - 1)))

    def add(total: T, node: Any) -> T:
        return jax.tree.map(operator.add, total, term(node))

    rule = _legendre(nodes).astype(end.dtype)
    if on_host(end):
        total = functools.reduce(add, rule[1:], term(rule[0]))
    else:
        zero = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), jax.eval_shape(term, rule[0]))
        unroll = 5 if end.size >= 2**14 else 1
        total = lax.scan(jax.checkpoint(lambda a, b: (add(a, b), None)), zero, rule, unroll=unroll)[0]
    return jax.tree.map(lambda x: x * (span * knee), total)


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
    slope: Elementwise | None = None
    """The kernel's derivative in closed form, which host data need."""

    def cdf(self, z: jax.Array) -> jax.Array:
        """The probability below z."""
        tail = xp.exp(self._log_tail(z))
        return xp.where(z < self.pivot, tail, 1 - tail)

    def quantile(self, probability: jax.Array) -> jax.Array:
        """The inverse of `cdf`, for probabilities strictly between 0 and 1."""
        lower = probability < 0.5
        target = xp.log(xp.where(lower, probability, 1 - probability))
        sign = _sign(lower, probability)

        # The log of a tail is concave, or nearly so, which suits Halley's method.
        def halley(z: jax.Array, log_mass: jax.Array) -> jax.Array:
            log_kernel, descent = self._with_slope(z)
            slope = xp.exp(self.log_peak + log_kernel - log_mass)
            bend = (log_mass - target) * (sign * descent - slope) / 2
            return sign * (target - log_mass) / (slope - xp.clip(bend, -slope / 2, slope / 2))

        def mismatch(z: jax.Array) -> tuple[jax.Array, jax.Array]:
            log_tail, same = self._log_tail(z), (z < self.pivot) == lower
            log_mass = xp.where(same, log_tail, xp.log1p(-xp.exp(xp.where(same, -1, log_tail))))
            # The mass within a short step needs few nodes, so each tail integral gives two steps.
            step = halley(z, log_mass)
            gained = step * integrate_outward(
                lambda t: xp.exp(self.log_peak + self.log_kernel(z + t * step) - log_mass),
                xp.ones_like(z),
                4.0,
                5,
            )
            second = halley(z + step, log_mass + xp.log1p(sign * gained))
            step = step + xp.where(abs(second) < abs(step) / 4, second, 0)
            return sign * (log_mass - target), sign * (target - log_mass) / step

        start = xp.stop_gradient(self.guess(probability))
        return find_root(mismatch, start, xp.minimum(self.width, 1), order=7)

    def guess(self, probability: jax.Array) -> jax.Array:
        """The quantile of the saddle-point approximation, which needs no integral."""
        width = xp.minimum(self.width, 1)
        skew = self.log_kernel(width) - self.log_kernel(-width)
        score = ndtri(probability)

        def improve(_: int, z: jax.Array) -> jax.Array:
            log_kernel, slope = self._with_slope(z)
            root = xp.sign(z) * xp.sqrt(-2 * log_kernel)
            shift = xp.where(abs(root) > 0.1, xp.log(root / (-slope * self.width)) / root, skew)
            step = (score + shift - root) * xp.where(abs(root) > 0.1, root / -slope, width)
            return z + xp.where(xp.isfinite(step), xp.clip(step, -width - abs(z), width + abs(z)), 0)

        return fori_loop(4, improve, width * xp.clip(score, -3, 3))

    def _with_slope(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (self.log_kernel(z), self.slope(z)) if self.slope else with_slope(self.log_kernel)(z)

    def _log_tail(self, z: jax.Array) -> jax.Array:
        direction = -_sign(z < self.pivot, z)
        height = self.log_kernel(z)
        # Out here the tail underflows, and differences of the kernel are mostly rounding.
        remote = ~(height > -(epsilon(z) ** -0.5))
        z = xp.where(remote, 0, z)
        start = self.log_kernel(z)

        def log_ratio(distance: jax.Array) -> jax.Array:
            return self.log_kernel(z + direction * distance) - start

        end = reach(log_ratio, xp.broadcast_to(self.width, start.shape))
        area = integrate_outward(lambda t: xp.exp(log_ratio(t)), end, self.knee, self.nodes)
        return xp.where(remote, -np.inf, self.log_peak + start + xp.log(area))


def _sign(positive: jax.Array, like: jax.Array) -> jax.Array:
    return 2 * positive.astype(like.dtype) - 1
