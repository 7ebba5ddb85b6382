"""Running the rules over many rows.

Each rule sees only the rows that those before it gave up on, so hard rows do not slow easy ones.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes.core.blocks import block_size
from jaxbayes.core.devices import Shares
from jaxbayes.core.programs import jit, jit_with
from jaxbayes.core.records import is_traced
from jaxbayes.numerics.quadrature.integrand import Integrand, Lift, Measure, Sums, negligible
from jaxbayes.numerics.quadrature.inversion import invert
from jaxbayes.numerics.quadrature.sweep import sweep

_FEW_ROWS = 256  # for these, a fast rule would not repay the time that it takes to compile
_SMALL_BLOCK = 32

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


_ERROR = Integrals._fields.index("mass_error")


def _lift(perturbed: Perturbed, measure: Measure, integrand: Integrand) -> tuple[jax.Array, Any]:
    """Each of a measure's sums, followed by its gradient in each row; and so on for higher derivatives."""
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

    # Each row needs its own copy of a shared parameter, to get its own derivative in it.
    copies = (jnp.broadcast_to(leaves[index], (len(leaves[index]), integrand.rows)) for index in chosen)
    values, pull_back, extras = jax.vjp(of_chosen, *copies, has_aux=True)

    def gradient(selector: jax.Array) -> jax.Array:  # rows are independent, so one pass serves them all
        return jnp.concatenate(pull_back(jnp.broadcast_to(selector[:, None], values.shape)))

    jacobian = jax.vmap(gradient)(jnp.eye(len(values), dtype=values.dtype))
    return jnp.concatenate([values[:, None], jacobian], axis=1).reshape(-1, integrand.rows), extras


def run_rules(fast_rule: FastRule | None, perturbed: Perturbed, integrand: Integrand) -> Integrals:
    """Rows are gathered and scattered whole, so the rules fill in a table that has them first."""
    if Shares.of(integrand, integrand.rows).devices > 1:
        return _run_on_each_device(fast_rule, perturbed, integrand)
    table = None
    if fast_rule is not None and integrand.rows > _FEW_ROWS:
        table = _try_fast_rule(fast_rule, perturbed, integrand)
    # An eager call compiles the sweep only when a row needs it.
    if table is None or is_traced(table) or _any_pending(table):
        table = _sweep_rest(perturbed, integrand, table)
    return _split(table, _widths(perturbed, integrand))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_on_each_device(fast_rule: FastRule | None, perturbed: Perturbed, integrand: Integrand) -> Integrals:
    return Shares.of(integrand, integrand.rows).map(
        functools.partial(run_rules, fast_rule, perturbed), integrand, 1
    )


@jit_with("fast_rule", "perturbed")
def _try_fast_rule(fast_rule: FastRule, perturbed: Perturbed, integrand: Integrand) -> jax.Array:
    def checked(block: Integrand, lift: Lift, number: jax.Array) -> Sums:
        sums = fast_rule(block, lift, number)
        if block.order < 2:
            return sums
        # With the origin at a lesser mode, the variance is the small difference of two moments.
        mass, first, second = (x[:1] for x in jnp.split(sums.values, 3))
        sound = sums.moment_error * second < 400 * negligible(mass) * (second - first * (first / mass))
        return sums._replace(mass_error=jnp.where(sound, sums.mass_error, jnp.inf))

    def attempt(number: jax.Array, table: jax.Array) -> jax.Array:
        rule = functools.partial(_apply, checked, number, perturbed)
        return _fill_in(table, integrand, rule, _block_size(integrand))

    return lax.fori_loop(0, 2, attempt, _blank(perturbed, integrand))


@jit_with("perturbed")
def _sweep_rest(perturbed: Perturbed, integrand: Integrand, table: jax.Array | None) -> jax.Array:
    adaptive = sweep if integrand.probabilities is None else invert
    rule, size = functools.partial(_apply, adaptive, len(perturbed), perturbed), _block_size(integrand)
    if table is not None:
        return _fill_in(table, integrand, rule, -(-size // 8))
    if integrand.rows <= _FEW_ROWS:  # most of them may be padding
        size = min(size, _SMALL_BLOCK)
    if size == integrand.rows:
        return rule(integrand)
    return _fill_in(_blank(perturbed, integrand), integrand, rule, size)


@jit_with("widths")
def _split(table: jax.Array, widths: tuple[int, ...]) -> Integrals:
    return Integrals(*lax.split(table.T, widths))


def _apply(rule: Callable[..., Sums], argument: Any, perturbed: Perturbed, block: Integrand) -> jax.Array:
    """A block's rows of the table."""
    lift = functools.partial(_lift, perturbed)
    sums = rule(block, lift, argument)
    reference, _ = lift(
        lambda f: (f.total(lambda factor: factor.log_reference(f.moving(sums.origin))), None), block
    )
    found = *sums, block.existing_moments(), reference
    return jnp.concatenate([jnp.broadcast_to(x, (len(x), block.rows)) for x in found]).T


def _block_size(integrand: Integrand) -> int:
    # Every node reads the terms again, so on a GPU too a block must stay in cache.
    cells = 32 if jax.default_backend() == "cpu" else 256
    size = block_size(integrand.rows, cells * -(-max(map(len, jax.tree.leaves(integrand))) // 16))
    # Terms that lay a power of two apart would all compete for one set of the CPU's cache.
    return min(integrand.rows, size + size // 64 * 2)


def _widths(perturbed: Perturbed, integrand: Integrand) -> tuple[int, ...]:
    """How many columns each field of `Integrals` takes."""
    leaves = jax.tree.leaves(integrand)
    lifted = math.prod(1 + sum(map(len, itertools.compress(leaves, moving))) for moving in perturbed)
    measured = integrand.order + 1 if integrand.threshold is None else 2
    if integrand.probabilities is not None:
        measured = len(integrand.probabilities)
    return 1, 1, 1, 1, measured * lifted, 1, lifted


def _blank(perturbed: Perturbed, integrand: Integrand) -> jax.Array:
    """The wanted rows are pending. The others hold numbers that do no harm, and have no error."""
    table = jnp.ones(
        (integrand.rows, sum(_widths(perturbed, integrand))), jax.tree.leaves(integrand)[0].dtype
    )
    errors = jnp.inf if integrand.unwanted is None else jnp.where(integrand.unwanted.T, 0, jnp.inf)
    return jnp.where(jnp.arange(table.shape[1]) == _ERROR, errors, table)


def _pending(table: jax.Array) -> jax.Array:
    """Which rows have no finite error yet."""
    return ~(table[:, _ERROR] < jnp.inf)


@jit
def _any_pending(table: jax.Array) -> jax.Array:
    return _pending(table).any()


def _fill_in(
    table: jax.Array, integrand: Integrand, rule: Callable[[Integrand], jax.Array], size: int
) -> jax.Array:
    """Apply a rule to the pending rows, a block at a time."""
    pending, rows = _pending(table), len(table)
    order = lax.sort(jnp.where(pending, jnp.arange(rows, dtype=jnp.int32), rows), is_stable=False)
    count, by_row = pending.sum(dtype=jnp.int32), jax.tree.map(jnp.transpose, integrand)

    def fill(index: jax.Array, table: jax.Array) -> jax.Array:
        # The last block is filled up with copies of the last pending row.
        chosen = _take(order, jnp.minimum(index * size + jnp.arange(size, dtype=jnp.int32), count - 1))
        found = rule(jax.tree.map(lambda x: (x if len(x) == 1 else _take(x, chosen)).T, by_row))
        return table.at[chosen].set(found, mode="promise_in_bounds", wrap_negative_indices=False)

    return lax.fori_loop(jnp.int32(0), -(-count // size), fill, table)


def _take(array: jax.Array, indices: jax.Array) -> jax.Array:
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
