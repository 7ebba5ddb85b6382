"""Running the rules over many rows, and differentiating the result.

Each rule sees only the rows that those before it gave up on, so hard rows do not slow easy ones.
Loops of unknown length have no reverse mode; instead a rule sums each row's Jacobian beside its value.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from jaxbayes.numerics.blocks import block_size
from jaxbayes.numerics.quadrature.integrand import Integrand, Lift, Sums
from jaxbayes.numerics.quadrature.sweep import sweep
from jaxbayes.numerics.quadrature.trapezoid import trapezoid
from jaxbayes.numerics.support import REAL

FastRule = Callable[[Integrand, Lift, jax.Array], Sums]
"""A rule that gets two attempts, and gives an infinite error for a row that it cannot do."""

Perturbed = tuple[tuple[bool, ...], ...]
"""For each derivative being taken, which leaves of the integrand it is taken in."""


@functools.partial(jax.jit, static_argnames="fast_rule")
def integrate(integrand: Integrand, fast_rule: FastRule | None = None) -> Sums:
    """The sums for every row. Only `values` has derivatives."""
    if (
        fast_rule is None
        and integrand.threshold is None
        and integrand.support == REAL
        and all(f.regular for f in integrand.factors)
    ):
        fast_rule = trapezoid
    return _differentiable(fast_rule, (), integrand)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _differentiable(fast_rule: FastRule | None, perturbed: Perturbed, integrand: Integrand) -> Sums:
    @custom_vmap
    def run(integrand: Integrand) -> Sums:
        return _run(integrand, fast_rule, perturbed)

    @run.def_vmap
    def as_more_rows(size: int, batched: list[Any], integrand: Integrand) -> tuple[Sums, Sums]:
        # Left to itself, vmap would make every lane wait for the hardest row in any.
        lanes = jax.tree.map(lambda x, mapped: x if mapped else x[None], integrand, batched[0])
        rows = max(leaf.shape[1] for leaf in jax.tree.leaves(lanes))

        def fold(x: jax.Array) -> jax.Array:
            shared = x.shape[:2] == (1, 1)
            return (
                x[0] if shared else jnp.broadcast_to(x, (size, rows, *x.shape[2:])).reshape(-1, *x.shape[2:])
            )

        sums = jax.tree.map(lambda x: x.reshape(size, rows, -1), run(jax.tree.map(fold, lanes)))
        return sums, jax.tree.map(lambda _: True, sums)

    return run(integrand)


@functools.partial(_differentiable.defjvp, symbolic_zeros=True)
def _through_jacobians(
    fast_rule: FastRule | None, perturbed: Perturbed, primals: tuple[Integrand], tangents: tuple[Integrand]
) -> tuple[Sums, Sums]:
    (integrand,), leaves = primals, jax.tree.leaves(tangents)
    moving = tuple(not isinstance(leaf, SymbolicZero) for leaf in leaves)
    if len(perturbed) > 1 and _has_moving_edges(integrand):
        raise NotImplementedError(
            "a third derivative through a kinked density, or of a cdf, is not available"
        )
    sums = _differentiable(fast_rule, (*perturbed, moving), integrand)
    rows = len(sums.values)
    tangent = _side_by_side([leaf for leaf, moves in zip(leaves, moving, strict=True) if moves], rows)
    count = sums.values.shape[1] // (1 + tangent.shape[1])
    jacobian = sums.values[:, count:].reshape(rows, count, -1)
    unmoved = jax.tree.map(jnp.zeros_like, sums)
    return sums._replace(values=sums.values[:, :count]), unmoved._replace(
        values=jnp.sum(jacobian * tangent[:, None], axis=2)
    )


def _has_moving_edges(integrand: Integrand) -> bool:
    origin = jnp.zeros((1, 1), jax.tree.leaves(integrand)[0].dtype)
    kinked = jax.eval_shape(lambda f: [factor.kink_terms(origin) for factor in f.factors], integrand)
    return integrand.threshold is not None or any(kinked)


def _side_by_side(arrays: list[jax.Array], rows: int) -> jax.Array:
    return jnp.concatenate(
        [jnp.broadcast_to(x, (rows, *x.shape[1:])).reshape(rows, -1) for x in arrays], axis=1
    )


def _lift(
    perturbed: Perturbed, function: Callable[[Integrand], jax.Array], integrand: Integrand
) -> jax.Array:
    """A function's columns, followed by each row's Jacobian of them; and so on for higher derivatives."""
    if not perturbed:
        return function(integrand)
    leaves, structure = jax.tree.flatten(integrand)
    chosen = [index for index, moves in enumerate(perturbed[-1]) if moves]

    def of_chosen(*arrays: jax.Array) -> jax.Array:
        replaced = dict(zip(chosen, arrays, strict=True))
        return _lift(
            perturbed[:-1],
            function,
            jax.tree.unflatten(structure, [replaced.get(i, x) for i, x in enumerate(leaves)]),
        )

    values, pull_back = jax.vjp(of_chosen, *(leaves[index] for index in chosen))
    rows, count = values.shape

    def gradient(column: jax.Array) -> jax.Array:  # rows are independent, so one pass serves them all
        return _side_by_side(list(pull_back(jnp.broadcast_to(column, values.shape))), rows)

    jacobian = jax.vmap(gradient, out_axes=1)(jnp.eye(count, dtype=values.dtype))
    return jnp.concatenate([values, jacobian.reshape(rows, -1)], axis=1)


def _run(integrand: Integrand, fast_rule: FastRule | None, perturbed: Perturbed) -> Sums:
    leaves = jax.tree.leaves(integrand)
    rows, widths = max(map(len, leaves)), [math.prod(leaf.shape[1:]) for leaf in leaves]
    columns = integrand.order + 1 if integrand.threshold is None else 2
    columns *= math.prod(1 + sum(itertools.compress(widths, moving)) for moving in perturbed)
    table = jnp.full((rows, len(Sums._fields) - 1 + columns), jnp.inf, leaves[0].dtype)
    size, lift = block_size(rows, 32 * -(-max(widths) // 16)), functools.partial(_lift, perturbed)

    if fast_rule is not None:

        def attempt(number: jax.Array, table: jax.Array) -> jax.Array:
            return _fill_in(table, lambda chosen: fast_rule(_block(integrand, chosen), lift, number), size)

        table = lax.fori_loop(0, 2, attempt, table)
        size = -(-size // 8)
    table = _fill_in(table, lambda chosen: sweep(_block(integrand, chosen), lift, len(perturbed)), size)
    return _unpack(table)


def _unpack(table: jax.Array) -> Sums:
    return Sums(*jnp.split(table, list(range(1, len(Sums._fields))), axis=1))


def _fill_in(table: jax.Array, rule: Callable[[jax.Array], Sums], size: int) -> jax.Array:
    """Apply a rule, a block at a time, to the rows of the table of results that have no finite error."""
    pending = ~(_unpack(table).mass_error[:, 0] < jnp.inf)
    places = jnp.cumsum(pending, dtype=jnp.int32)
    count, room = places[-1], len(table)
    order = (
        jnp.zeros(room, jnp.int32)
        .at[jnp.where(pending, places - 1, room)]
        .set(jnp.arange(len(table), dtype=jnp.int32))
    )

    def fill(index: jax.Array, table: jax.Array) -> jax.Array:
        # The last block is filled up with copies of the last pending row.
        chosen = order[jnp.minimum(index * size + jnp.arange(size, dtype=jnp.int32), count - 1)]
        return table.at[chosen].set(jnp.concatenate(rule(chosen), axis=1), mode="promise_in_bounds")

    return lax.fori_loop(jnp.int32(0), -(-count // size), fill, table)


def _block(integrand: Integrand, chosen: jax.Array) -> Integrand:
    def take(x: jax.Array) -> jax.Array:
        return (
            jnp.broadcast_to(x, (len(chosen), *x.shape[1:]))
            if len(x) == 1
            else x.at[chosen].get(mode="promise_in_bounds")
        )

    return jax.tree.map(take, integrand)
