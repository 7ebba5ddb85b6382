"""The rule for a normal variable plus a scale mixture of normals, given their sum.

Let the normal have variance 1, and the other have variance `ratio` exp(u) with a known density of u.
Given u all is normal, so one integral over u is left. The trapezoid rule in u replaces the mixture by
a finite one whose density has the same small relative error everywhere. So the spacing and the ends
follow from the mixing density in advance, and rows that share that density share their nodes.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxbayes.core import xp
from jaxbayes.core.blocks import map_rows
from jaxbayes.core.loops import while_loop
from jaxbayes.core.records import Node, on_host
from jaxbayes.numerics.elementary import log_sum_exp, polynomial, reciprocal
from jaxbayes.numerics.quadrature.integrand import negligible
from jaxbayes.numerics.special import LOG_2PI, stirling_error
from jaxbayes.numerics.tails import Sides, normal_sides

_CHUNK = 16  # nodes at a time
_MOST_NODES = 2**14


class Mixing(Node):
    """The density of u, the log of the variance."""

    def log_density(self, u: jax.Array) -> jax.Array:
        """Less `log_normaliser`."""
        raise NotImplementedError

    def log_normaliser(self) -> Any:
        """The term that is free of u."""
        raise NotImplementedError

    def decay(self) -> tuple[Any, Any]:
        """The rates in u at which the integrand falls far to the left and to the right."""
        raise NotImplementedError

    def ends(self, ratio: jax.Array, square: jax.Array, depth: float) -> tuple[jax.Array, jax.Array]:
        """The u past which geometric series are right to exp(-depth), for a sum with this square."""
        raise NotImplementedError


class GammaPrecision(Mixing):
    """exp(-u) is gamma with mean 1, which gives Student's t with twice `shape` degrees of freedom."""

    shape: jax.Array

    def log_density(self, u: jax.Array) -> jax.Array:
        near = abs(u) < (0.1 if u.dtype == np.float64 else 0.5)
        series = polynomial([(-1) ** k / math.factorial(k) for k in range(2, 10)], xp.where(near, u, 0))
        return -self.shape * xp.where(near, u * u * series, xp.exp(-u) - 1 + u)

    def log_normaliser(self) -> jax.Array:
        return (xp.log(self.shape) - LOG_2PI) / 2 - stirling_error(1 / self.shape)

    def decay(self) -> tuple[Any, Any]:
        return None, self.shape + 0.5

    def ends(self, ratio: jax.Array, square: jax.Array, depth: float) -> tuple[jax.Array, jax.Array]:
        def fallen(by: jax.Array) -> jax.Array:
            """A u at which u + exp(-u) - 1 exceeds this."""
            return by + xp.minimum(xp.sqrt(2 * by), 1)

        shape, left = self.shape, depth / (self.shape + 0.5)
        low = -xp.log1p(0.5 / shape) - xp.log1p(xp.sqrt(2 * left) + left)
        # Past the u at which the mixture explains the sum; or sooner, if that cannot repay its rarity.
        explained = xp.log1p((square + 1) / (2 * shape * ratio)) + fallen(depth / (shape + 1.5))
        too_rare = fallen((depth + square / (2 + 2 * ratio)) / xp.maximum(shape - 1, 1e-9))
        return low, xp.minimum(explained, too_rare)


class HalfCauchyScale(Mixing):
    """exp(u / 2) is half-Cauchy, which gives the horseshoe."""

    def log_density(self, u: jax.Array) -> jax.Array:
        return -abs(u) / 2 - xp.log(1 + xp.exp(-abs(u)))

    def log_normaliser(self) -> float:
        return -math.log(math.pi)

    def decay(self) -> tuple[Any, Any]:
        return 0.5, 1.0

    def ends(self, ratio: jax.Array, square: jax.Array, depth: float) -> tuple[jax.Array, jax.Array]:
        return -xp.log1p(ratio.max(keepdims=True)) - depth / 1.5, xp.log1p((square + 1) / ratio) + depth / 2


class VarianceShares(NamedTuple):
    """Posterior moments of w, the mixture's share of the variance of the sum."""

    log_marginal: jax.Array
    """The log density of the sum."""
    error: jax.Array
    """The relative error from the nodes: infinite where the rule would need too many."""
    mixture: jax.Array
    """E w."""
    normal: jax.Array
    """E (1 - w), to its own precision."""
    variance: jax.Array


def log_marginal(mixing: Mixing, ratio: jax.Array, total: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The log density of the sum at `total`, and its error."""
    log_mass, error = _by_blocks(functools.partial(_means, lambda *_: ()), mixing, ratio, total * total)
    return log_mass + (mixing.log_normaliser() - LOG_2PI / 2), error


def shares(mixing: Mixing, ratio: jax.Array, total: jax.Array) -> VarianceShares:
    """Given the sum `total`, the mixture has mean w total and variance w, and the normal is the rest."""
    means = functools.partial(_means, lambda w, rest: (w, rest, w * rest))
    log_mass, error, mixture, normal, product = _by_blocks(means, mixing, ratio, total * total)
    log_mass = log_mass + (mixing.log_normaliser() - LOG_2PI / 2)
    return VarianceShares(log_mass, error, mixture, normal, mixture * normal - product)


def normal_part_sides(mixing: Mixing, ratio: jax.Array, total: jax.Array, value: jax.Array) -> Sides:
    """The probabilities that the normal variable lies on each side of a value, given the sum."""
    below, above = _by_blocks(_log_masses, mixing, ratio, total, value)
    whole = log_sum_exp(xp.stack([below, above]), 0)
    return Sides(below - whole, xp.full_like(below, -np.inf), above - whole)


def _means(terms: Callable[..., Any], mixing: Mixing, ratio: jax.Array, square: jax.Array) -> Any:
    """The log of the whole mass, its error, and the mean of each of `terms(w, 1 - w)`."""

    def add(state: Any, logs: jax.Array, weights: jax.Array, mixture: jax.Array, normal: jax.Array) -> Any:
        top = xp.maximum(state[0], xp.stop_gradient(logs).max(axis=0, keepdims=True))
        masses, rescale = xp.exp(logs - top) * (weights * xp.sqrt(normal)), xp.exp(state[0] - top)
        parts = masses, *(masses * x for x in terms(mixture, normal))
        return top, *(
            old * rescale + x.sum(0, keepdims=True) for old, x in zip(state[1:], parts, strict=True)
        )

    zero = xp.zeros_like(square)
    start = zero - np.inf, zero, *terms(zero, zero)
    (top, mass, *sums), error = _over_nodes(add, start, mixing, ratio, square, square)
    return top + xp.log(mass), error, *(x * reciprocal(mass) for x in sums)


def _log_masses(mixing: Mixing, ratio: jax.Array, total: jax.Array, value: jax.Array) -> Any:
    def add(state: Any, logs: jax.Array, weights: jax.Array, mixture: jax.Array, normal: jax.Array) -> Any:
        below, _, above = normal_sides((value - total * normal) * xp.rsqrt(mixture))
        logs = logs + xp.log(weights * weights * normal) / 2
        pairs = zip(state, (below, above), strict=True)
        return tuple(log_sum_exp(xp.concatenate([old, logs + side]), 0)[None] for old, side in pairs)

    nothing, reach = xp.full_like(total, -np.inf), (abs(total) + xp.minimum(abs(value), 40)) ** 2
    return _over_nodes(add, (nothing, nothing), mixing, ratio, total * total, xp.nan_to_num(reach))[0]


def _over_nodes[T](
    add: Callable[..., T], state: T, mixing: Mixing, ratio: jax.Array, square: jax.Array, reach: jax.Array
) -> tuple[T, jax.Array]:
    """Fold `add(state, logs, weights, w, 1 - w)` over chunks of nodes, and give each row's error.

    A node's mass is exp(logs) weights √(1 - w). All rows take as many nodes as any of them needs.
    """
    depth, limit = 0.5 - math.log(negligible(square)), math.log(np.finfo(square.dtype).max) / 2
    ratio, frozen = xp.clip(ratio, math.exp(-1.5 * limit), math.exp(limit - 3)), xp.stop_gradient(mixing)
    low, high = frozen.ends(*xp.stop_gradient((ratio, reach)), depth)
    # The error is the Fourier transform of a gamma's log at the sampling frequency, |Γ(b + iω)| / Γ(b).
    step = 2 * math.pi / (depth * (2.2 * frozen.decay()[1] + 0.45 * depth)) ** 0.5
    needed = (xp.minimum(high, limit) - low) / step + 1
    count = xp.where(needed <= _MOST_NODES, needed, 1).max()
    first, last = (1 if x is None else 1 / (1 - math.e ** (-x * step)) for x in mixing.decay())

    def advance(carry: tuple[Any, T]) -> tuple[Any, T]:
        node = carry[0] + np.arange(_CHUNK, dtype=square.dtype)[:, None]
        u, weights = low + step * node, xp.ones_like(node) * step
        weights = xp.where(node == 0, first * weights, weights)
        weights = xp.where((node == carry[0] + (_CHUNK - 1)) & (node >= count - 1), last * weights, weights)
        spread = ratio * xp.exp(xp.minimum(u, limit))
        normal = reciprocal(1 + spread)
        logs = mixing.log_density(u) - square / 2 * normal
        return carry[0] + _CHUNK, add(carry[1], logs, weights, spread * normal, normal)

    _, state = while_loop(lambda carry: carry[0] < count, advance, (xp.zeros_like(count), state))
    covered = (needed <= _MOST_NODES) & (high <= limit) & (ratio < math.exp(limit - 4))
    return state, xp.where(covered, xp.full_like(square, 5 * negligible(square)), np.inf)


def _by_blocks[T](function: Callable[..., T], mixing: Mixing, ratio: jax.Array, *rows: jax.Array) -> T:
    def on_block(block: Any) -> T:
        mixing, ratio, *rows = block
        leaves, structure = jax.tree.flatten(
            (mixing, ratio, *xp.broadcast_arrays(*rows, *jax.tree.leaves(block))[: len(rows)])
        )

        def of_leaves(*leaves: jax.Array) -> T:
            found = function(*jax.tree.unflatten(structure, [x[None] for x in leaves]))  # nodes come first
            return jax.tree.map(lambda x: x[0], found)

        return (of_leaves if on_host(leaves) else _with_reverse_mode(of_leaves))(*leaves)

    return map_rows(on_block, (mixing, ratio, *rows), _CHUNK, keep_shared=True)


def _with_reverse_mode[T](function: Callable[..., T], shielded: bool = False) -> Callable[..., T]:
    """An elementwise function of a few arrays, whose loops have only a forward mode, to any order."""

    def rule(primals: tuple[jax.Array, ...], tangents: tuple[Any, ...]) -> tuple[T, T]:
        moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)}

        def with_partials(*point: jax.Array) -> tuple[T, T]:
            def of_moving(moved: dict[int, jax.Array]) -> T:
                return function(*(moved.get(i, x) for i, x in enumerate(point)))

            def along(direction: Any) -> tuple[T, T]:
                steps = {i: xp.broadcast_to(direction[k], point[i].shape) for k, i in enumerate(moving)}
                return jax.jvp(of_moving, ({i: point[i] for i in moving},), (steps,))

            return jax.vmap(along, out_axes=(None, 0))(np.eye(len(moving), dtype=point[0].dtype))

        values, partials = _with_reverse_mode(with_partials, shielded=True)(*primals)
        return values, jax.tree.map(lambda x: sum(x[k] * t for k, t in enumerate(moving.values())), partials)

    # As in `derivatives`, a checkpoint keeps a scan from stripping the rule for the next derivative.
    wrapped = jax.custom_jvp(jax.checkpoint(_with_reverse_mode(function)) if shielded else function)
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped
