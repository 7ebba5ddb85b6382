"""The hierarchy of a prior that is a function of a few parameters. JAX derives it from one node."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxbayes.core.blocks import block_size, map_blocks
from jaxbayes.core.records import map_numbers
from jaxbayes.distributions import Distribution
from jaxbayes.inference.bayes.hierarchy import Hierarchy, log_standard_normal, log_volume
from jaxbayes.inference.evidence import log_likelihood
from jaxbayes.inference.marginal.parametric import FreeParametrisation
from jaxbayes.numerics import newton


class FreeHierarchy(Hierarchy):
    """The coordinates are those of a `FreeParametrisation`, from its start."""

    parametrisation: FreeParametrisation

    needs_jit: ClassVar[bool] = True

    @property
    def max_step(self) -> jax.Array:
        return self.parametrisation.box.max_step[:-1]

    def priors(self, inner: jax.Array, t: jax.Array) -> Distribution:
        priors = jax.vmap(self._prior)(inner, t)
        return map_numbers(lambda x, event_ndim: jnp.moveaxis(x, 0, x.ndim - 1 - event_ndim), priors)

    def parameters(self, inner: jax.Array, t: jax.Array) -> Any:
        return at_each_node(self._parameters, inner, t)

    def spread(self, t: jax.Array) -> jax.Array:
        return jax.vmap(self._spread)(t)

    def log_joint(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        return at_each_node(self._log_joint, inner, t, self._cells)

    def expand(self, inner: jax.Array, t: jax.Array) -> newton.Expansion:
        return at_each_node(
            lambda x, t: newton.expand(lambda x: -self._log_joint(x, t), x), inner, t, self._cells
        )

    @property
    def _cells(self) -> int:
        return self.likelihood.rows.counts.size

    def _log_joint(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        volume = log_volume(lambda x: ravel_pytree(self._parameters(x[:-1], x[-1]))[0], jnp.append(inner, t))
        joint = (
            self.likelihood.sum(log_likelihood, self._prior(inner, t)) + self._log_density(inner, t) + volume
        )
        return jnp.where(self.is_void, log_standard_normal(inner, t), joint)

    def _point(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        return jnp.append(inner, t) + lax.stop_gradient(self.parametrisation.starts[0])

    def _prior(self, inner: jax.Array, t: jax.Array) -> Distribution:
        return self.parametrisation.prior(self._point(inner, t))

    def _parameters(self, inner: jax.Array, t: jax.Array) -> Any:
        model = self.parametrisation
        values = model.parameters(self._point(inner, t))
        return values if model.given is None else {name: values[name] for name in model.start}

    def _spread(self, t: jax.Array) -> jax.Array:
        return ravel_pytree(self._parameters(jnp.zeros_like(self.max_step), t))[0][-1]

    def _log_density(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        is_function = self.parametrisation.given is None
        return self.hyperprior.function((self._parameters if is_function else self._prior)(inner, t))


def at_each_node(function: Callable[..., Any], inner: jax.Array, t: jax.Array, cells: int = 1) -> Any:
    """Map a function of one traced node, whose arrays have this many cells, in blocks."""
    count, evaluate = math.prod(t.shape), jax.checkpoint(lambda block: jax.vmap(function)(*block))
    nodes = inner.reshape(count, inner.shape[-1]), t.reshape(count)
    found = map_blocks(evaluate, nodes, count, block_size(count, cells))
    return jax.tree.map(lambda x: x.reshape(t.shape + x.shape[1:]), found)
