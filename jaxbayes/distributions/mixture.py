"""A mixture of given components."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.precision import ArrayLike, as_array
from jaxbayes.core.programs import FEW_ROWS
from jaxbayes.core.records import batch_shape, describe, events, is_traced, map_numbers, on_host, static
from jaxbayes.core.rules import Rule, non_negative
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions.abstract_mixture import AbstractMixture, Capacity
from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.centred import Centred
from jaxbayes.distributions.mixture_block import MixtureBlock, hull
from jaxbayes.distributions.point_mass import PointMass
from jaxbayes.numerics.support import Support


@uses_xp
class Mixture(AbstractMixture):
    """A mixture of any distributions. A component of no width is a point mass.

    Args:
        weights: with the components on the last axis. They need not sum to one.
        components: a list, or one distribution whose last batch axis runs over them.

    Example:
        >>> print(dist.Mixture([0.5, 0.5], dist.Normal([-2, 2], 1)).variance)
        5.0
    """

    weights: jax.Array = events(1)
    components: Any

    documented = "components weights"

    def __init__(self, weights: ArrayLike, components: Distribution | Sequence[Distribution]) -> None:
        listed = not isinstance(components, Distribution)
        parts = tuple(components) if isinstance(components, Sequence) else (components,)
        if not parts or not all(isinstance(part, Distribution) for part in parts):
            raise TypeError(f"components must be a distribution or a list of them, but got {components!r}")
        if len({part.event_shape for part in parts}) > 1:
            raise ValueError("the components must all have values of one shape")
        count = (len(parts),) if listed else batch_shape(components)[-1:]
        if np.shape(as_array(weights))[-1:] != count or count in ((), (0,)):
            raise ValueError(
                f"weights of shape {np.shape(as_array(weights))} do not match {math.prod(count)} components"
            )
        parts = tuple(getattr(part, "distribution", part) for part in parts)
        vars(self)["components"] = parts if listed else parts[0]
        self._store(weights=weights)

    def event_ndim_of(self, name: str) -> int:
        return int(name != "components" or isinstance(self.components, Distribution))

    def rules(self) -> list[Rule]:
        total = self.weights.sum(axis=-1, keepdims=True)
        return [non_negative("weights", self.weights), Rule("weights", "not all be 0", total, total == 0)]

    def parameters(self) -> dict[str, Any]:
        if isinstance(self.components, Distribution):
            return {"weights": self.weights} | self.components.parameters()
        return {"weights": self.weights, "components": [part.parameters() for part in self.components]}

    @property
    def invalid(self) -> jax.Array:
        if isinstance(self.components, Distribution):
            return super().invalid | xp.atleast_1d(self.components.invalid).any(axis=-1)
        return jax.tree.reduce(xp.logical_or, [part.invalid for part in self.components], super().invalid)

    @property
    def size(self) -> int:
        return self.weights.shape[-1]

    @property
    def has_atoms(self) -> bool:
        if isinstance(self.components, tuple) or self.event_shape or not on_host(self.components):
            return True
        return not (hasattr(self.components, "hyper") and np.all(self.components.hyper.dispersion > 0))

    @property
    def support(self) -> Support:
        return hull(self._listed)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self._listed[0].event_shape

    def blend(self) -> MixtureBlock:
        weights = xp.where(self.invalid[:, None], 1, self.weights).T
        if isinstance(self.components, Distribution):
            parts = (map_numbers(lambda x, _: x.swapaxes(0, 1), self.components),)
        else:  # neighbours of one kind are compiled as one
            runs = itertools.groupby(self.components, jax.tree.structure)
            parts = tuple(jax.tree.map(_stack, *run) for _, run in runs)
        return MixtureBlock(weights / weights.sum(axis=0), parts)

    def capacity_for(self, rows: int) -> Capacity | None:
        """A fitted prior leaves most components empty. For few rows, few sizes are used, to reuse code."""
        if isinstance(self.components, tuple) or is_traced(self.weights) or math.prod(self.batch_shape) > 1:
            return None
        live, step = np.asarray(self.weights) != 0, 4 if rows <= FEW_ROWS else 1
        count, points = -(-int(live.sum()) // step) * step, 0
        # A beta or a gamma of no width costs as much as any other, and many times a `PointMass`.
        costly = isinstance(self.components, Centred) and not self.event_shape
        if rows > FEW_ROWS and costly and not is_traced(self.components):
            points = int(np.sum(live & (np.asarray(self.components.dispersion) == 0)))
        return Capacity(count, points) if count < self.size or points else None

    def compacted(self, capacity: Capacity) -> Mixture:
        """The same distribution, with fewer components. "clip" serves a parameter that they share."""
        spread = self.components.dispersion != 0 if capacity.points else 0
        chosen = xp.argsort(xp.where(self.weights == 0, 2, spread).ravel(), stable=True)[
            : capacity.components
        ]
        kept = map_numbers(lambda x, ndim: xp.take(x, chosen, axis=-ndim, mode="clip") if ndim else x, self)
        return _PointsFirst.unchecked(**vars(kept), points=capacity.points) if capacity.points else kept

    def __repr__(self) -> str:
        return describe("Mixture", {"weights": self.weights, "components": self.components})

    @property
    def _listed(self) -> tuple[Distribution, ...]:
        return (self.components,) if isinstance(self.components, Distribution) else self.components


@uses_xp
class _PointsFirst(Mixture, init=False):
    """A mixture of conjugate priors, the first few of which are point masses."""

    points: int = static()

    def blend(self) -> MixtureBlock:
        whole = super().blend()
        points = PointMass.unchecked(loc=whole.parts[0].centre[: self.points])
        rest = map_numbers(lambda x, _: x[self.points :], whole.parts[0])
        return whole._replace(parts=(points, rest) if self.points < self.size else (points,))


def _stack(*arrays: jax.Array) -> jax.Array:
    return xp.stack(xp.broadcast_arrays(*arrays))
