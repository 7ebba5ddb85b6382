"""The prior that a two-stage fit gives a group, and joint draws under it."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxbayes.core import xp
from jaxbayes.core.blocks import map_rows
from jaxbayes.core.layout import align, per_event
from jaxbayes.core.records import Node, describe, events, map_numbers
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions import Distribution, Mixture
from jaxbayes.distributions.abstract_mixture import AbstractMixture
from jaxbayes.distributions.mixture_block import MixtureBlock, pick, take


class Predictive(AbstractMixture):
    """The prior of a new group: a mixture over the posterior of the hyperparameters."""

    weights: jax.Array = events(1)
    excess_variance: jax.Array
    """Infinite if that posterior's tail is too heavy for a variance, which no nodes can show; else zero."""

    documented = "weights"

    @property
    def has_atoms(self) -> bool:
        return False

    @property
    def compiles_whole(self) -> bool:
        return False  # the number of nodes follows the data

    def capacity_for(self, rows: int) -> None:
        """Few weights are zero."""

    def event_ndim_of(self, name: str) -> int:
        return 0 if name == "excess_variance" else super().event_ndim_of(name)

    @property
    def coefficient_count(self) -> int:
        """How many hyperparameters are normal about each node."""
        return 0

    def with_known_coefficients(self) -> Self:
        """The same nodes, with no error in those."""
        return self

    def given(self, widened: Distribution, known: Distribution, normals: jax.Array) -> Distribution:
        """Flat rows' distributions at a draw of the coefficients, from those with and without their error."""
        return known

    def in_order(self) -> Self:
        """Sorted so that rows whose weights differ still pick similar nodes by the same uniform."""
        return self

    def at(self, uniforms: jax.Array) -> Self:
        """The node that each uniform on the last axis falls in."""
        bounds = xp.cumsum(self.weights, axis=-1)
        return self._take(xp.sum(bounds[..., None, :-1] < (uniforms * bounds[..., -1:])[..., None], axis=-1))

    def _take(self, index: jax.Array) -> Self:
        return map_numbers(lambda x, ndim: take(x, per_event(index, ndim - 1), -ndim) if ndim else x, self)

    def _sample_rows(self, rows: AbstractMixture, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return joint_draws(rows, self, key, shape, reweighted=rows is not self)

    def _excess_variance(self) -> jax.Array:
        return self.excess_variance

    def __repr__(self) -> str:
        return describe("Mixture", {"components": self.size, "mean": self.mean, "sd": self.sd})


class WidenedPredictive(Predictive):
    """At each node, a conjugate prior whose uncertain mean widens it, or a fitted row's posterior."""

    @property
    def is_sharp(self) -> bool:
        """Whether `matching` gives the fitted rows' quantiles."""
        return self.size == 2

    def blend(self) -> MixtureBlock:
        return self.updated(None)

    def at_modes(self) -> MixtureBlock:
        """The nodes' priors, with their means taken as known."""
        raise NotImplementedError

    def updated(self, data: Any) -> MixtureBlock:
        """The nodes' priors or, given data, posteriors, with the variance that the mean's error adds."""
        raise NotImplementedError

    def matching(self, mean: jax.Array, variance: jax.Array) -> Distribution:
        """The conjugate prior, or its marginals, with this mean and variance."""
        raise NotImplementedError

    def with_tail(self, matching: Distribution, data: Any) -> Distribution:
        """Those for these rows, with any tail that two moments miss."""
        return matching


@uses_xp
class GridPredictive(Predictive, Mixture, init=False):
    """One prior for each node of a grid."""

    def in_order(self) -> Self:
        means = xp.broadcast_to(self.components.mean, self.components.batch_shape + self.event_shape)
        return self._take(xp.argsort(means, axis=-1)) if means.shape == self.weights.shape else self


@uses_xp
class NoisyPredictive(GridPredictive, init=False):
    """Each node also has a scale for the noise."""

    noise_factors: jax.Array = events(1)
    """They multiply the scale that the data come with."""

    def data_at_components(self, data: Any) -> Any:
        return data.with_noise_times(self.noise_factors.T)


class _Block(Node):
    rows: AbstractMixture
    nodes: Predictive
    """One for each draw."""
    uniforms: jax.Array = events(1)
    normals: jax.Array = events(2)
    seeds: jax.Array = events(1)


def joint_draws(
    rows: AbstractMixture, prior: Predictive, key: jax.Array, shape: tuple[int, ...], *, reweighted: bool
) -> jax.Array:
    """Draws from rows whose source is this prior, and whose data may have `reweighted` its nodes.

    The rows of one draw share the uniform that picks a node, and the normals that move its coefficients.
    Each row's own distribution stays what its summaries describe.
    """
    batch, keys = rows.batch_shape, jax.random.split(key, 4)
    count = math.prod(shape) // math.prod(batch + rows.event_shape)
    prior = align(prior, len(batch)).in_order()
    uniforms = prior._uniform(keys[0], (*prior.weights.shape[:-1], count))
    nodes = prior.at(uniforms)
    normals = jax.random.normal(keys[1], (*uniforms.shape, prior.coefficient_count), uniforms.dtype)
    rows = rows.with_source(prior if reweighted else nodes)._inputs()

    def draw(block: _Block) -> jax.Array:
        blend, known = (
            block.rows.blend(),
            block.rows.with_source(block.rows.source.with_known_coefficients()).blend(),
        )
        parts = [blend.parts[0], known.parts[0]]
        if reweighted:
            parts = [pick(part, blend.choose(block.uniforms.T)) for part in parts]
        # A block does not know its place, so its own seeds make its key.
        own = keys[2]
        for column in jax.lax.bitcast_convert_type(block.seeds, jnp.uint32).swapaxes(0, 1):
            own = jax.random.fold_in(own, column.sum(dtype=jnp.uint32))
        given = block.nodes.given(parts[0], parts[1], block.normals)
        return given._sample(own, (count, len(block.seeds), *rows.event_shape)).swapaxes(0, 1)

    block = _Block(rows, nodes, uniforms, normals, prior._uniform(keys[3], (*batch, 2)))
    cells = count * (prior.size if reweighted else 1) * math.prod(rows.event_shape)
    return jnp.moveaxis(map_rows(draw, block, cells, keep_shared=True), len(batch), 0).reshape(shape)
