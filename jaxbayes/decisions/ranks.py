"""Where each value stands among all of them."""

import math
import numbers
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.precision import ArrayLike, as_array, cached_as_is, epsilon, public
from jaxbayes.core.programs import FEW_ROWS
from jaxbayes.core.records import Node, describe, on_host, static
from jaxbayes.core.rules import Rule, enforce
from jaxbayes.decisions.knots import knots_of, scores
from jaxbayes.decisions.leagues import FEW, Counted, Drawn
from jaxbayes.distributions import Distribution
from jaxbayes.numerics.tails import ndtr


class Ranks(Node):
    """The distribution of each value's rank, where 1 is the largest. Ties are broken at random.

    Example:
        >>> from jaxbayes.distributions import Normal
        >>> Ranks.of(Normal([0, 9, 0], 1)).mean.round(1)
        array([2.5, 1. , 2.5])
    """

    leagues: tuple[Drawn | Counted, ...]
    """One for each component."""
    unless_invalid: jax.Array
    """For each component, 0, or NaN if one of its rows is."""
    rows: tuple[int, ...] = static()

    documented = "best interval mean reversed top"

    @classmethod
    def of(cls, marginals: Distribution, ndim: int = 1, joint: Callable[[int], Any] | None = None) -> Self:
        """The first `ndim` axes are the rows, and each place on the others is ranked apart.

        The rows count as independent, unless they are at most `FEW` and `joint` gives draws of shape
        (rows, DRAWS) for each place. Only the copula of those is used.
        """
        shape = marginals.batch_shape + marginals.event_shape
        if not (count := math.prod(rows := shape[:ndim])):
            raise ValueError("there are no rows to rank")
        has_atoms = getattr(marginals, "has_atoms", False)
        steps = (128 if has_atoms else 16) if count <= FEW_ROWS else (32 if has_atoms else 8)

        def build(marginals: Distribution) -> Any:
            knots = knots_of(xp.stop_gradient(marginals), steps + 1).reshape(count, -1, steps + 1)
            lists = (_untied(knots[:, j]) for j in range(knots.shape[1]))
            leagues = tuple(
                Counted.of(x) if count > FEW else Drawn.of(x, joint and joint(j)) for j, x in enumerate(lists)
            )
            return cls(leagues, 0 * knots[..., steps // 2].sum(axis=0).reshape(shape[ndim:]), rows)

        return public(build)(marginals)

    @classmethod
    def of_draws(cls, draws: Any) -> Self:
        """From joint draws of shape (components, rows, DRAWS)."""
        return cls(tuple(map(Drawn.of_draws, draws)), 0 * draws[:, 0, 0], draws.shape[1:2])

    @property
    def mean(self) -> jax.Array:
        """1 + Σⱼ P(θⱼ > θᵢ), over the other rows j."""
        return self._each(lambda league: league.mean)

    def interval(self, level: ArrayLike = 0.95) -> tuple[jax.Array, jax.Array]:
        """The least and the greatest rank of an interval with equal tails. They are whole numbers."""
        level = as_array(level)
        if np.ndim(level):
            raise ValueError(f"level must be one number, but has shape {np.shape(level)}")
        enforce(Rule("level", "lie between 0 and 1", level, ((level > 0) & (level < 1)) ^ True))
        low, high = (self._each(lambda x, p: x.quantile(p), (1 + sign * level) / 2) for sign in (-1, 1))
        return low, high

    @property
    def best(self) -> jax.Array:
        """The probability of being the largest."""
        return self.top(1)

    def top(self, size: float) -> jax.Array:
        """The probability of being among this many of the largest or, below 1, among this share of them."""
        count = math.prod(self.rows)
        if not (isinstance(size, numbers.Real) and 0 < size < math.inf and (size < 1 or size == int(size))):
            raise ValueError(f"the top must be a whole number of rows or a share below 1, but got {size!r}")
        places = max(1, round(size * count)) if size < 1 else int(size)
        return self._each(lambda x: x.top(places) if places < count else xp.ones_like(x.mean))

    @cached_as_is
    def reversed(self) -> Ranks:
        """The same, where 1 is the smallest."""
        return self.replace(leagues=public(lambda all_: tuple(x.reversed() for x in all_))(self.leagues))

    def __repr__(self) -> str:
        return describe("Ranks", {"mean": self.mean})

    def _each(self, summary: Callable[..., jax.Array], *arguments: Any) -> jax.Array:
        def stacked(ranks: Ranks, *arguments: Any) -> jax.Array:
            found = xp.stack([summary(league, *arguments) for league in ranks.leagues], axis=-1)
            return found.reshape(self.rows + ranks.unless_invalid.shape) + ranks.unless_invalid

        return public(stacked)(self, *arguments)


def _untied(knots: jax.Array) -> jax.Array:
    """Spread all point masses very slightly and equally, which breaks ties at random."""
    size = knots.shape[1]
    knots = knots - xp.median(knots[:, size // 2])
    knots = xp.where(xp.isfinite(knots), knots, 0)
    is_tied = knots[:, 1:] == knots[:, :-1]
    if on_host(knots) and not is_tied.any():
        return knots
    middles: Any = (scores(size)[1:] + scores(size)[:-1]) / 2
    edges = np.concatenate([[0], ndtr(middles), [1]]).astype(knots.dtype)
    breaks = xp.pad(~is_tied, [(0, 0), (1, 1)], constant_values=True)
    before = _accumulate(xp.where(breaks, edges, 0))[:, :-1]
    after = -_accumulate(-xp.where(breaks, edges, 1)[:, ::-1])[:, ::-1][:, 1:]
    own = (edges[1:] + edges[:-1]) / 2
    return knots + xp.log((own - before) / (after - own)) * (epsilon(knots) ** 0.6 * abs(knots) + 1e-25)


_accumulate: Callable[[Any], Any] = xp.either(
    lambda x: np.maximum.accumulate(x, axis=1), lambda x: jax.lax.cummax(x, axis=1)
)
