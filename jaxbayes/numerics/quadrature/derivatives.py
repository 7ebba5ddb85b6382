"""`integrate`, with its rules for differentiation and for vmap.

Loops of unknown length have no reverse mode; instead a rule sums each row's Jacobian beside its value.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from jaxbayes.core.records import on_host
from jaxbayes.numerics.quadrature.driver import RowSums, run_rules
from jaxbayes.numerics.quadrature.integrand import Integrand, RequestedDerivatives


def integrate(integrand: Integrand) -> RowSums:
    """The sums for every row. Only `values` and `log_reference` have derivatives."""
    return (run_rules if on_host(integrand) else _on_device)(RequestedDerivatives(), integrand)


def _folding_vmap(derivatives: RequestedDerivatives, integrand: Integrand) -> RowSums:
    @custom_vmap
    def run(integrand: Integrand) -> RowSums:
        return run_rules(derivatives, integrand)

    @run.def_vmap
    def as_more_rows(size: int, batched: list[Any], integrand: Integrand) -> tuple[RowSums, RowSums]:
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
    derivatives: RequestedDerivatives, primals: tuple[Integrand], tangents: tuple[Integrand]
) -> tuple[RowSums, RowSums]:
    (integrand,), leaves = primals, jax.tree.leaves(tangents)
    moving = tuple(not isinstance(leaf, SymbolicZero) for leaf in leaves)
    if len(derivatives.leaves) > 1 and _has_moving_edges(integrand):
        raise NotImplementedError(
            "a third derivative through a kinked density, or of a cdf, is not available"
        )
    sums = _differentiable(RequestedDerivatives((*derivatives.leaves, moving)), integrand)
    rows = sums.origin.shape[1]
    tangent = jnp.concatenate(
        [jnp.broadcast_to(x, (len(x), rows)) for x in itertools.compress(leaves, moving)]
    )

    def contract(columns: jax.Array) -> tuple[jax.Array, jax.Array]:
        columns = columns.reshape(-1, 1 + len(tangent), rows)
        return columns[:, 0], jnp.sum(columns[:, 1:] * tangent, axis=1)

    (reference, reference_change), (values, change) = contract(sums.log_reference), contract(sums.values)
    unmoved = jax.tree.map(jnp.zeros_like, sums)
    return sums._replace(log_reference=reference, values=values), unmoved._replace(
        log_reference=reference_change, values=change
    )


def _has_moving_edges(integrand: Integrand) -> bool:
    origin = jnp.zeros((1, 1), jax.tree.leaves(integrand)[0].dtype)
    kinked = jax.eval_shape(lambda f: [factor.kink_terms(origin) for factor in f.factors], integrand)
    return integrand.threshold is not None or any(kinked)


def _shielded(derivatives: RequestedDerivatives, integrand: Integrand) -> RowSums:
    """Differentiating a scan strips the rule for the next derivative, except from inside a checkpoint."""
    if not derivatives.leaves:
        return _folding_vmap(derivatives, integrand)
    return jax.checkpoint(functools.partial(_spare, derivatives))(integrand)


_differentiable, _spare = (jax.custom_jvp(f, nondiff_argnums=(0,)) for f in (_shielded, _folding_vmap))
_differentiable.defjvp(_through_jacobians, symbolic_zeros=True)
_spare.defjvp(_through_jacobians, symbolic_zeros=True)
_on_device = jax.jit(_differentiable, static_argnums=0)
