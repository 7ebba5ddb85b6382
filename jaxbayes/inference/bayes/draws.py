"""Joint draws under a two-stage prior: the rows of one draw share its hyperparameters.

They share the uniform that picks a node, and the normals that move its coefficients. Each row's own
distribution stays what its summaries describe.
"""

import math
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxbayes.core.blocks import map_rows
from jaxbayes.core.layout import align
from jaxbayes.core.records import Node, events
from jaxbayes.distributions.abstract_mixture import AbstractMixture
from jaxbayes.distributions.mixture_block import pick

if TYPE_CHECKING:
    from jaxbayes.inference.bayes.predictive import Predictive


class _Block(Node):
    rows: AbstractMixture
    nodes: "Predictive"
    """One for each draw."""
    uniforms: jax.Array = events(1)
    normals: jax.Array = events(2)
    seeds: jax.Array = events(1)


def joint_draws(
    rows: AbstractMixture, prior: "Predictive", key: jax.Array, shape: tuple[int, ...], *, reweighted: bool
) -> jax.Array:
    """Draws from rows whose source is this prior, and whose data may have `reweighted` its nodes."""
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
