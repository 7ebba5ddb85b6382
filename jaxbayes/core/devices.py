"""Rows that are sharded over a mesh of devices.

XLA partitions arithmetic and sums by itself. It would gather the rows for a loop over blocks of
them, so each device runs such a loop on its own share.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaxbayes.core.records import batch_shape, is_traced, map_numbers

_WORTH_SPREADING = 2**16  # rows


def mesh_of(tree: Any) -> AbstractMesh | None:
    """The mesh that the arrays are on, if they are on one."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    return next((mesh for mesh in meshes if not mesh.empty), None)


class Shares(NamedTuple):
    """Equal, consecutive shares of some flat rows, one for each device along some axes of a mesh."""

    rows: int
    mesh: AbstractMesh | None = None
    axes: tuple[str, ...] = ()
    devices: int = 1

    @classmethod
    def of(cls, tree: Any, rows: int) -> Shares:
        """A traced array does not say how automatic axes split it, so all that divide the rows are used."""
        mesh, shares = mesh_of(tree), cls(rows)
        if mesh is None or not rows or jax.sharding.get_abstract_mesh().manual_axes:
            return shares
        for name in mesh.auto_axes:
            if shares.length % mesh.shape[name] == 0:
                shares = cls(rows, mesh, (*shares.axes, name), shares.devices * mesh.shape[name])
        return shares

    @property
    def length(self) -> int:
        """The number of rows in a share."""
        return self.rows // self.devices

    def map[R](
        self, function: Callable[..., R], tree: Any, axis: int = 0, *, whole: tuple[Any, ...] = ()
    ) -> R:
        """`function(share, *whole)` for each share, joined. Arrays of another length go whole too."""
        if self.devices == 1:
            return function(tree, *whole)
        split = PartitionSpec(*[None] * axis, self.axes)
        specs = jax.tree.map(
            lambda x: split if x.shape[axis : axis + 1] == (self.rows,) else PartitionSpec(), tree
        )
        every = specs, *[PartitionSpec()] * len(whole)
        return jax.shard_map(function, mesh=self.mesh, in_specs=every, out_specs=split, check_vma=False)(
            tree, *whole
        )

    def sum[T, R](self, function: Callable[[T], R], tree: T) -> R:
        """Apply a function to each share, and add up the results."""
        if self.devices == 1:
            return function(tree)
        parts = self.map(lambda own: jax.tree.map(lambda x: x[None], function(own)), tree)
        return jax.tree.map(lambda x: x.sum(axis=0), parts)


def broadcast_beside(tree: Any, array: Any, rows: tuple[int, ...], event: tuple[int, ...]) -> jax.Array:
    """An array for all the rows, sharded like the tree's. Left to itself, it would fill one device."""
    if mesh_of(tree) is not None and not is_traced((tree, array)):
        for leaf in jax.tree.leaves(tree):
            if mesh_of(leaf) is not None and leaf.shape[: len(rows)] == rows:
                sharding = leaf.sharding.update(spec=PartitionSpec(*leaf.sharding.spec[: len(rows)]))
                return jax.jit(jnp.broadcast_to, static_argnums=1, out_shardings=sharding)(
                    array, rows + event
                )
    return jnp.broadcast_to(array, rows + event)


def running_total(values: jax.Array) -> jax.Array:
    """`cumsum` of flat rows."""
    shares = Shares.of(values, len(values))
    if shares.devices == 1:
        return values.cumsum()
    totals = shares.map(lambda own: own.sum(keepdims=True), values)
    own = shares.map(jnp.cumsum, values).reshape(shares.devices, -1)
    return (own + (totals.cumsum() - totals)[:, None]).ravel()


def with_automatic_axes[T, R](function: Callable[[T], R], tree: T) -> R:
    """`function(tree)`, with explicit mesh axes made automatic, since they forbid loops and indexing.

    Unlike `jax.sharding.auto_axes`, this needs no shardings in advance: an axis of a result is
    sharded like the inputs' axis of the same length.
    """
    mesh = mesh_of(tree)
    if mesh is None or not mesh.explicit_axes:
        return function(tree)
    automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    splits: dict[int, Any] = {}
    for array in jax.tree.leaves(tree):
        spec = jax.typeof(array).sharding.spec if isinstance(array, jax.Array) else ()
        for axis, names in enumerate(spec):
            if names:  # later axes may be flattened into this one
                splits |= dict.fromkeys(itertools.accumulate(array.shape[axis:], operator.mul), names)

    def spec_for(array: jax.Array) -> PartitionSpec:
        axis = next((axis for axis, length in enumerate(array.shape) if length in splits), None)
        return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, splits[array.shape[axis]])

    ambient = not jax.sharding.get_abstract_mesh().empty
    with jax.sharding.use_abstract_mesh(automatic) if ambient else contextlib.nullcontext():
        result = function(jax.tree.map(lambda x: _retyped(x, automatic), tree))
    return jax.tree.map(lambda x: _retyped(x, mesh, spec_for), result)


def _retyped(array: Any, mesh: AbstractMesh, spec_for: Callable[[Any], PartitionSpec] | None = None) -> Any:
    """An array on the same devices, whose mesh has other types of axis."""
    if mesh_of(array) is None:
        return array
    if is_traced(array):
        return jax.sharding.reshard(
            array, NamedSharding(mesh, spec_for(array) if spec_for else PartitionSpec())
        )
    concrete = array.sharding.mesh.update(axis_types=mesh.axis_types)
    with jax.core.eval_context():
        return jax.device_put(
            array, NamedSharding(concrete, spec_for(array) if spec_for else array.sharding.spec)
        )


def spread[T](tree: T) -> T:
    """Flat host rows, sharded over this process's devices, in float64 if that is switched on.

    The number of devices must divide the rows. With one device or few rows, the rows stay as they are.
    """
    devices, (rows,) = jax.local_devices(), batch_shape(tree)
    if len(devices) == 1 or rows < _WORTH_SPREADING:
        return tree
    sharding = NamedSharding(jax.sharding.Mesh(devices, "rows"), PartitionSpec("rows"))

    def place(array: Any, event_ndim: int) -> Any:
        if np.ndim(array) <= event_ndim or len(array) == 1:
            return array
        return jax.device_put(np.asarray(array, float), sharding)

    return map_numbers(place, tree)
