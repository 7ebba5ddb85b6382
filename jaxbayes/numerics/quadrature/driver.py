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
from jaxbayes.numerics.devices import Shares
from jaxbayes.numerics.programs import jit, jit_with
from jaxbayes.numerics.pytree import is_traced
from jaxbayes.numerics.quadrature.integrand import Integrand, Lift, Measure, Sums, negligible
from jaxbayes.numerics.quadrature.inversion import invert
from jaxbayes.numerics.quadrature.sweep import sweep
from jaxbayes.numerics.quadrature.trapezoid import trapezoid
from jaxbayes.numerics.support import REAL

FEW_ROWS = 256
"""For these, a fast rule would not repay the time that it takes to compile."""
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


def integrate(integrand: Integrand, fast_rule: FastRule | None = None) -> Integrals:
    """The sums for every row. Only `values` and `log_reference` have derivatives."""
    if (
        fast_rule is None
        and integrand.threshold is None
        and integrand.probabilities is None
        and integrand.support == REAL
        and all(f.regular for f in integrand.factors)
    ):
        fast_rule = trapezoid
    return (_traced if is_traced(integrand) else _run)(fast_rule, (), integrand)


def _folding_vmap(fast_rule: FastRule | None, perturbed: Perturbed, integrand: Integrand) -> Integrals:
    @custom_vmap
    def run(integrand: Integrand) -> Integrals:
        return _run(fast_rule, perturbed, integrand)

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
        lifted = lifted.reshape(-1, 1 + len(tangent), rows)
        return lifted[:, 0], jnp.sum(lifted[:, 1:] * tangent, axis=1)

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


def _run(fast_rule: FastRule | None, perturbed: Perturbed, integrand: Integrand) -> Integrals:
    """Rows are gathered and scattered whole, so the rules fill in a table that has them first."""
    if Shares.of(integrand, integrand.rows).devices > 1:
        return _run_on_each_device(fast_rule, perturbed, integrand)
    table = None
    if fast_rule is not None and integrand.rows > FEW_ROWS:
        table = _try_fast_rule(fast_rule, perturbed, integrand)
    # An eager call compiles the sweep only when a row needs it.
    if table is None or is_traced(table) or _any_pending(table):
        table = _sweep_rest(perturbed, integrand, table)
    return _split(table, _widths(perturbed, integrand))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_on_each_device(fast_rule: FastRule | None, perturbed: Perturbed, integrand: Integrand) -> Integrals:
    return Shares.of(integrand, integrand.rows).map(
        functools.partial(_run, fast_rule, perturbed), integrand, 1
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
    if integrand.rows <= FEW_ROWS:  # most of them may be padding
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


def _shielded(fast_rule: FastRule | None, perturbed: Perturbed, integrand: Integrand) -> Integrals:
    """Differentiating a scan strips the rule for the next derivative, except from inside a checkpoint."""
    if not perturbed:
        return _folding_vmap(fast_rule, perturbed, integrand)
    return jax.checkpoint(functools.partial(_spare, fast_rule, perturbed))(integrand)


_differentiable, _spare = (jax.custom_jvp(f, nondiff_argnums=(0, 1)) for f in (_shielded, _folding_vmap))
_differentiable.defjvp(_through_jacobians, symbolic_zeros=True)
_spare.defjvp(_through_jacobians, symbolic_zeros=True)
_traced = jax.jit(_differentiable, static_argnums=(0, 1))
