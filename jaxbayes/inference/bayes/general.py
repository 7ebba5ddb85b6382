"""The hierarchy of any prior with a few parameters. JAX derives it from the prior at one node."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxbayes.core import xp
from jaxbayes.core.blocks import block_size, map_blocks
from jaxbayes.core.layout import flatten
from jaxbayes.core.records import map_numbers
from jaxbayes.distributions import Distribution
from jaxbayes.inference.bayes.hierarchy import Hierarchy, Hyperprior, log_standard_normal, log_volume
from jaxbayes.inference.evidence import log_likelihood
from jaxbayes.inference.marginal.location import LocationParametrisation
from jaxbayes.inference.marginal.objective import Objective
from jaxbayes.inference.marginal.parametric import FreeParametrisation
from jaxbayes.numerics import newton
from jaxbayes.numerics.elementary import ratio


class GeneralHierarchy(Hierarchy):
    """A subclass writes the methods with a leading underscore, for one node."""

    needs_jit: ClassVar[bool] = True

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

    def _prior(self, inner: jax.Array, t: jax.Array) -> Distribution:
        raise NotImplementedError

    def _parameters(self, inner: jax.Array, t: jax.Array) -> Any:
        raise NotImplementedError

    def _spread(self, t: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _log_density(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        """The hyperprior's, of `parameters`."""
        raise NotImplementedError


def at_each_node(function: Callable[..., Any], inner: jax.Array, t: jax.Array, cells: int = 1) -> Any:
    """Map a function of one traced node, whose arrays have this many cells, in blocks."""
    count, evaluate = math.prod(t.shape), jax.checkpoint(lambda block: jax.vmap(function)(*block))
    nodes = inner.reshape(count, inner.shape[-1]), t.reshape(count)
    found = map_blocks(evaluate, nodes, count, block_size(count, cells))
    return jax.tree.map(lambda x: x.reshape(t.shape + x.shape[1:]), found)


class LocationHierarchy(GeneralHierarchy):
    """The coordinates are the free ones among the shapes' logs or logits, the loc, and log scale²."""

    parametrisation: LocationParametrisation
    noise: jax.Array
    """The scale at which a typical row's Z would be a half."""

    @classmethod
    def of(cls, objective: Objective, hyperprior: Hyperprior) -> LocationHierarchy:
        """The default hyperprior is scaled by the mean, over the rows, of roughly their standard error."""
        model: Any = objective.parametrisation
        return cls(model, objective, hyperprior, _mean_error(objective))

    @property
    def names(self) -> list[str]:
        """The free parameters, with the scale last."""
        return sorted(self.parametrisation.free, key=lambda name: name == "scale")

    @property
    def has_spread(self) -> bool:
        return "scale" in self.names

    @property
    def max_step(self) -> jax.Array:
        return jnp.ones(len(self.names) - 1, self.noise.dtype)

    def _prior(self, inner: jax.Array, t: jax.Array) -> Distribution:
        return self.parametrisation.template_with(**self._parameters(inner, t))

    def _parameters(self, inner: jax.Array, t: jax.Array) -> Any:
        model = self.parametrisation
        start, spread = lax.stop_gradient((model.template.parameters(), model.spread))

        def value(name: str, x: jax.Array) -> jax.Array:
            if name == "loc":
                return start[name] + x * spread
            return (
                spread * jnp.exp(x / 2)
                if name == "scale"
                else model.shapes[name].support.move(start[name], x)
            )

        return {name: value(name, x) for name, x in zip(self.names, [*inner, t], strict=True)}

    def _spread(self, t: jax.Array) -> jax.Array:
        return self._parameters(jnp.zeros_like(self.max_step), t)[self.names[-1]]

    def _log_density(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        if self.hyperprior.function is not None:
            return self.hyperprior.function(self._prior(inner, t))
        free = self._parameters(inner, t)
        shapes = (
            x.log_hyperprior(free[name]) for name, x in self.parametrisation.shapes.items() if name in free
        )
        total = sum(shapes, jnp.zeros_like(t))
        if not self.has_spread:
            return total
        scale = free["scale"]
        return total + self.hyperprior.log_density(scale, 2 * xp.log(scale / self.noise)) - xp.log(scale / 2)


@jax.jit
def _mean_error(objective: Objective) -> jax.Array:
    model: Any = objective.parametrisation
    data, counts = objective.rows.columns, objective.rows.counts.ravel()
    widths = flatten(data, data.batch_shape).factor(model.template.support).landmarks()[1]
    errors = lax.rsqrt(jnp.sum(jnp.where(counts > 0, widths, 1) ** -2, axis=0))
    return ratio(jnp.sum(counts * errors), counts.sum(), 1)


class FreeHierarchy(GeneralHierarchy):
    """The coordinates are those of a `FreeParametrisation`, from its start."""

    parametrisation: FreeParametrisation

    @property
    def max_step(self) -> jax.Array:
        return self.parametrisation.box.max_step[:-1]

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
