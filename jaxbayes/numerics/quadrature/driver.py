"""Running the rules over many rows.

Each rule sees only the rows that those before it gave up on, so hard rows do not slow easy ones.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxbayes.core import xp
from jaxbayes.core.blocks import block_size
from jaxbayes.core.devices import Shares
from jaxbayes.core.records import on_host
from jaxbayes.numerics.quadrature.integrand import Integrand, QuadratureSums, RequestedDerivatives
from jaxbayes.numerics.quadrature.inversion import invert
from jaxbayes.numerics.quadrature.sweep import sweep
from jaxbayes.numerics.quadrature.trapezoid import trapezoid
from jaxbayes.numerics.support import REAL

SWEEP_ONLY = 512
"""For up to this many rows the trapezoid rule would not repay its compiling."""

_SMALL_BLOCK = 32


class RowSums(NamedTuple):
    """A rule's `QuadratureSums`, and what else is best computed while its block of rows is at hand."""

    origin: jax.Array
    unit: jax.Array
    mass_error: jax.Array
    moment_error: jax.Array
    values: jax.Array
    existing_moments: jax.Array
    log_reference: jax.Array
    """The log of the factor that `values` lack."""


_ERROR = RowSums._fields.index("mass_error")


def run_rules(derivatives: RequestedDerivatives, integrand: Integrand) -> RowSums:
    """Rows are gathered and scattered whole, so the rules fill in a table that has them first."""
    if (shares := Shares.of(integrand, integrand.rows)).devices > 1:
        return shares.map(functools.partial(run_rules, derivatives), integrand, 1)
    width, size, compiles = derivatives.width(integrand), _block_size(integrand), not on_host(integrand)
    ends = np.cumsum([1, 1, 1, 1, integrand.measured * width, 1, width])
    table = _blank(integrand, ends[-1])

    def fill_in(table: jax.Array, rule: Callable[[Integrand], QuadratureSums], size: int) -> jax.Array:
        return _fill_in(table, integrand, functools.partial(_table_rows, rule, derivatives), size)

    def attempt(number: Any, table: jax.Array) -> jax.Array:
        return fill_in(table, lambda block: trapezoid(block, derivatives, number), size)

    def adaptive(block: Integrand) -> QuadratureSums:
        return sweep(block, derivatives)[0] if block.probabilities is None else invert(block, derivatives)

    if compiles and integrand.rows <= SWEEP_ONLY:  # most rows may be padding
        size = min(size, _SMALL_BLOCK)
    elif _suits_trapezoid(integrand):
        table = lax.fori_loop(0, 2, attempt, table) if compiles else attempt(1, attempt(0, table))
        size = -(-size // 8) if compiles else size
    if compiles and size == integrand.rows:
        table = _table_rows(adaptive, derivatives, integrand)
    else:
        table = fill_in(table, adaptive, size)
    return RowSums(*xp.split(table.T, ends[:-1].tolist()))


def _suits_trapezoid(integrand: Integrand) -> bool:
    moments = integrand.threshold is None and integrand.probabilities is None
    return moments and integrand.support == REAL and all(factor.regular for factor in integrand.factors)


def _block_size(integrand: Integrand) -> int:
    # Every node reads the terms again, so on a GPU too a block must stay in cache.
    cells = 16 if on_host(integrand) else 32 if jax.default_backend() == "cpu" else 256
    cells *= -(-max(map(len, jax.tree.leaves(integrand))) // 16)
    size = block_size(integrand.rows, cells, host=on_host(integrand))
    # Terms that lay a power of two apart would all compete for one set of the CPU's cache.
    return min(integrand.rows, size + size // 64 * 2)


def _table_rows(
    rule: Callable[[Integrand], QuadratureSums], derivatives: RequestedDerivatives, block: Integrand
) -> jax.Array:
    sums = rule(block)
    reference, _ = derivatives.of(
        lambda f: (f.total(lambda factor: factor.log_reference(f.moving(sums.origin))), None), block
    )
    found = *sums, block.existing_moments(), reference
    return xp.concatenate([xp.broadcast_to(x, (len(x), block.rows)) for x in found]).T


def _blank(integrand: Integrand, columns: int) -> jax.Array:
    """An infinite error marks a row as pending. Unwanted rows keep numbers that do no harm."""
    table = xp.ones_like(jax.tree.leaves(integrand)[0], shape=(integrand.rows, columns))
    is_error = np.arange(columns)[None] == _ERROR
    table = xp.where(is_error, np.inf, table)
    return table if integrand.unwanted is None else xp.where(is_error & integrand.unwanted.T, 0, table)


_BlockRule = Callable[[Integrand], jax.Array]


def _fill_in_on_host(table: Any, integrand: Integrand, rule: _BlockRule, size: int) -> Any:
    (pending,) = np.nonzero(~(table[:, _ERROR] < np.inf))
    for start in range(0, len(pending), max(size, 1)):
        chosen = pending[start : start + size]
        table[chosen] = rule(jax.tree.map(lambda x: x.take(chosen, 1) if x.shape[1] > 1 else x, integrand))  # noqa: B023
    return table


def _fill_in_on_device(table: jax.Array, integrand: Integrand, rule: _BlockRule, size: int) -> jax.Array:
    pending, rows = ~(table[:, _ERROR] < np.inf), len(table)
    order = lax.sort(xp.where(pending, lax.iota(np.int32, rows), rows), is_stable=False)
    count, by_row = pending.sum(dtype=np.int32), jax.tree.map(xp.transpose, integrand)

    def fill(index: jax.Array, table: jax.Array) -> jax.Array:
        # The last block is filled up with copies of the last pending row.
        chosen = _take(order, xp.minimum(index * size + lax.iota(np.int32, size), count - 1))
        found = rule(jax.tree.map(lambda x: (x if len(x) == 1 else _take(x, chosen)).T, by_row))
        return table.at[chosen].set(found, mode="promise_in_bounds", wrap_negative_indices=False)

    return lax.fori_loop(np.int32(0), -(-count // size), fill, table)


_fill_in = xp.either(_fill_in_on_host, _fill_in_on_device)
"""Apply a rule to the table's pending rows, a block at a time."""


def _take(array: jax.Array, indices: jax.Array) -> jax.Array:
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
