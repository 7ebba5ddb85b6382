"""Running the rules over many rows, and differentiating the result.

Each rule sees only the rows that those before it gave up on, so hard rows do not slow easy ones.
Loops of unknown length have no reverse mode; instead a rule sums each row's Jacobian beside its value.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from jaxbayes.numerics.blocks import block_size
from jaxbayes.numerics.quadrature.integrand import Integrand, Lift, Measure, Sums
from jaxbayes.numerics.quadrature.sweep import sweep
from jaxbayes.numerics.quadrature.trapezoid import trapezoid
from jaxbayes.numerics.support import REAL

FastRule = Callable[[Integrand, Lift, jax.Array], Sums]
"""A rule that gets two attempts, and gives an infinite error for a row that it cannot do."""

Perturbed = tuple[tuple[bool, ...], ...]
"""For each derivative being taken, which leaves of the integrand it is taken in."""


class Integrals(NamedTuple):
    """A rule's `Sums`, and what else is best computed while its block of rows is at hand."""

    origin: jax.Array
    unit: jax.Array
    mass_error: jax.Array
    moment_error: jax.Array
    values: jax.Array
    existing_moments: jax.Array
    log_reference: jax.Array
    """The log of the factor that `values` lack."""


@functools.partial(jax.jit, static_argnames="fast_rule")
def integrate(integrand: Integrand, fast_rule: FastRule | None = None) -> Integrals:
    """The sums for every row. Only `values` and `log_reference` have derivatives."""
    if (
        fast_rule is None
        and integrand.threshold is None
        and integrand.support == REAL
        and all(f.regular for f in integrand.factors)
    ):
        fast_rule = trapezoid
    return _differentiable(fast_rule, (), integrand)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _differentiable(fast_rule: FastRule | None, perturbed: Perturbed, integrand: Integrand) -> Integrals:
    @custom_vmap
    def run(integrand: Integrand) -> Integrals:
        return _run(integrand, fast_rule, perturbed)

    @run.def_vmap
    def as_more_rows(size: int, batched: list[Any], integrand: Integrand) -> tuple[Integrals, Integrals]:
        # Left to itself, vmap would make every lane wait for the hardest row in any.
        lanes = jax.tree.map(lambda x, mapped: x if mapped else x[None], integrand, batched[0])
        rows = max(leaf.shape[2] for leaf in jax.tree.leaves(lanes))

        def fold(x: jax.Array) -> jax.Array:
            if x.shape[::2] == (1, 1):
                return x[0]
            return jnp.broadcast_to(x, (size, x.shape[1], rows)).swapaxes(0, 1).reshape(x.shape[1], -1)

        sums = jax.tree.map(
            lambda x: x.reshape(-1, size, rows).swapaxes(0, 1), run(jax.tree.map(fold, lanes))
        )
        return sums, jax.tree.map(lambda _: True, sums)

    return run(integrand)


@functools.partial(_differentiable.defjvp, symbolic_zeros=True)
def _through_jacobians(
    fast_rule: FastRule | None, perturbed: Perturbed, primals: tuple[Integrand], tangents: tuple[Integrand]
) -> tuple[Integrals, Integrals]:
    (integrand,), leaves = primals, jax.tree.leaves(tangents)
    moving = tuple(not isinstance(leaf, SymbolicZero) for leaf in leaves)
    if len(perturbed) > 1 and _has_moving_edges(integrand):
        raise NotImplementedError(
            "a third derivative through a kinked density, or of a cdf, is not available"
        )
    sums = _differentiable(fast_rule, (*perturbed, moving), integrand)
    rows = sums.origin.shape[1]
    tangent = jnp.concatenate(
        [jnp.broadcast_to(x, (len(x), rows)) for x in itertools.compress(leaves, moving)]
    )

    def unlift(lifted: jax.Array) -> tuple[jax.Array, jax.Array]:
        count = len(lifted) // (1 + len(tangent))
        return lifted[:count], jnp.sum(lifted[count:].reshape(count, -1, rows) * tangent, axis=1)

    (reference, reference_change), (values, change) = unlift(sums.log_reference), unlift(sums.values)
    unmoved = jax.tree.map(jnp.zeros_like, sums)
    return sums._replace(log_reference=reference, values=values), unmoved._replace(
        log_reference=reference_change, values=change
    )


def _has_moving_edges(integrand: Integrand) -> bool:
    origin = jnp.zeros((1, 1), jax.tree.leaves(integrand)[0].dtype)
    kinked = jax.eval_shape(lambda f: [factor.kink_terms(origin) for factor in f.factors], integrand)
    return integrand.threshold is not None or any(kinked)


def _lift(perturbed: Perturbed, measure: Measure, integrand: Integrand) -> tuple[jax.Array, Any]:
    """A measure's sums, followed by each row's Jacobian of them; and so on for higher derivatives."""
    if not perturbed:
        return measure(integrand)
    leaves, structure = jax.tree.flatten(integrand)
    chosen = [index for index, moves in enumerate(perturbed[-1]) if moves]

    def of_chosen(*arrays: jax.Array) -> tuple[jax.Array, Any]:
        replaced = dict(zip(chosen, arrays, strict=True))
        return _lift(
            perturbed[:-1],
            measure,
            jax.tree.unflatten(structure, [replaced.get(i, x) for i, x in enumerate(leaves)]),
        )

    values, pull_back, extras = jax.vjp(of_chosen, *(leaves[index] for index in chosen), has_aux=True)

    def gradient(selector: jax.Array) -> jax.Array:  # rows are independent, so one pass serves them all
        return jnp.concatenate(pull_back(jnp.broadcast_to(selector[:, None], values.shape)))

    jacobian = jax.vmap(gradient)(jnp.eye(len(values), dtype=values.dtype))
    return jnp.concatenate([values, *jacobian]), extras


def _run(integrand: Integrand, fast_rule: FastRule | None, perturbed: Perturbed) -> Integrals:
    leaves = jax.tree.leaves(integrand)
    rows, lengths = max(leaf.shape[1] for leaf in leaves), [len(leaf) for leaf in leaves]
    size, lift = block_size(rows, 32 * -(-max(lengths) // 16)), functools.partial(_lift, perturbed)
    lifted = math.prod(1 + sum(itertools.compress(lengths, moving)) for moving in perturbed)
    measured = integrand.order + 1 if integrand.threshold is None else 2
    # Rows are gathered and scattered whole, so here they come first.
    results = Integrals(
        *(jnp.full((rows, n), jnp.inf, leaves[0].dtype) for n in (1, 1, 1, 1, measured * lifted, 1, lifted))
    )
    by_row = jax.tree.map(jnp.transpose, integrand)

    def completed(rule: Callable[..., Sums], argument: jax.Array | int, block: Integrand) -> Integrals:
        sums = rule(block, lift, argument)
        reference, _ = lift(
            lambda f: (f.total(lambda factor: factor.log_reference(f.moving(sums.origin))), None), block
        )
        return Integrals(*sums, block.existing_moments(), reference)

    if fast_rule is not None:
        results = lax.fori_loop(
            0,
            2,
            lambda attempt, done: _fill_in(
                done, by_row, functools.partial(completed, fast_rule, attempt), size
            ),
            results,
        )
        size = -(-size // 8)
    results = _fill_in(results, by_row, functools.partial(completed, sweep, len(perturbed)), size)
    return jax.tree.map(jnp.transpose, results)


def _fill_in(
    results: Integrals, by_row: Integrand, rule: Callable[[Integrand], Integrals], size: int
) -> Integrals:
    """Apply a rule, a block at a time, to the rows whose results have no finite error yet."""
    pending, rows = ~(results.mass_error[:, 0] < jnp.inf), len(results.origin)
    places = jnp.cumsum(pending, dtype=jnp.int32)
    order = (
        jnp.zeros(rows, jnp.int32)
        .at[jnp.where(pending, places - 1, rows)]
        .set(jnp.arange(rows, dtype=jnp.int32))
    )

    def fill(index: jax.Array, results: Integrals) -> Integrals:
        # The last block is filled up with copies of the last pending row.
        chosen = order[jnp.minimum(index * size + jnp.arange(size, dtype=jnp.int32), places[-1] - 1)]

        def take(x: jax.Array) -> jax.Array:
            block = x if len(x) == 1 else x.at[chosen].get(mode="promise_in_bounds")
            return jnp.broadcast_to(block.T, (x.shape[1], size))

        found = rule(jax.tree.map(take, by_row))
        return jax.tree.map(
            lambda old, new: old.at[chosen].set(new.T, mode="promise_in_bounds"), results, found
        )

    return lax.fori_loop(jnp.int32(0), -(-places[-1] // size), fill, results)
