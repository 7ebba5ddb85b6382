"""From normal rows and a design to the problem to solve."""

import dataclasses
import functools
from typing import Any

import jax

from jaxbayes import likelihoods
from jaxbayes.core import xp
from jaxbayes.core.precision import epsilon
from jaxbayes.inference.mixed.chain import Chain
from jaxbayes.inference.mixed.elimination import Effects, Solver
from jaxbayes.inference.mixed.exact import Exact
from jaxbayes.inference.mixed.iterative import Draws
from jaxbayes.inference.mixed.pattern import Pattern
from jaxbayes.inference.mixed.statistics import NormalRows, Statistics, cross_products
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.linear import diagonal
from jaxbayes.numerics.sparse import segment_sum


@dataclasses.dataclass(eq=False)
class Problem:
    """Normal rows with their pattern, and which likelihood to fit them by."""

    pattern: Pattern
    rows: NormalRows
    units: list[jax.Array]
    """The mean standard error of each factor's levels, and then of the drift's cells."""
    restricted: bool
    """Whether the coefficients are integrated out, as in REML."""
    fit_noise: bool
    batches: int = 1
    """How many batches of draws the iterative solver takes."""

    @classmethod
    def of(cls, pattern: Pattern, response: Any, weights: Any, restricted: bool, fit_noise: bool) -> Problem:
        """From a finite response and weights. A row of weight zero adds nothing."""
        design, histories = pattern.design, pattern.histories
        groupings = [(codes, levels) for codes, (levels, _) in zip(design.codes, pattern.shapes, strict=True)]
        groupings += [(histories.of_row, len(histories.groups))] if histories else []
        units = [_mean_error(segment_sum(weights, *grouping)) for grouping in groupings]
        fixed, *slopes = (x.astype(weights.dtype, copy=False) for x in (design.fixed, *design.slopes))
        return cls(pattern, NormalRows(response, weights, fixed, tuple(slopes)), units, restricted, fit_noise)

    @classmethod
    def of_normal(
        cls, pattern: Pattern, data: likelihoods.Normal, restricted: bool, fit_noise: bool
    ) -> Problem:
        """From normal data. An se of zero counts as a small fraction of the mean se."""
        usable = data.usable & pattern.design.complete
        se = xp.where(usable, data.se, 0)
        floor = ratio(se.sum(), usable.sum().astype(se.dtype), 1) * epsilon(se) ** 0.25
        weights = xp.where(usable, xp.where(se > 0, se, xp.where(floor > 0, floor, 1)) ** -2, 0)
        response = xp.where(usable, data.estimate - xp.asarray(pattern.design.offset, se.dtype), 0)
        return cls.of(pattern, response, weights, restricted, fit_noise)

    def __post_init__(self) -> None:
        # If a traced loop's body were the first to ask for them, the cache would keep its tracers.
        if xp.any_jax(self.rows[:2]):
            self.statistics  # noqa: B018

    def with_rows(self, rows: NormalRows) -> Problem:
        """The problem of other rows, in the same units."""
        return dataclasses.replace(self, rows=rows)

    def constant(self) -> Problem:
        """The same without derivatives."""
        if not xp.any_jax(self.rows[:2]):
            return self
        return dataclasses.replace(self, rows=xp.stop_gradient(self.rows), units=xp.stop_gradient(self.units))

    @functools.cached_property
    def statistics(self) -> Statistics:
        """All that the likelihood needs of the rows."""
        return cross_products(self.pattern, self.rows, self.units[: len(self.pattern.shapes)])

    @property
    def solver(self) -> Solver:
        """The solver for the Schur complement."""
        if self.pattern.method != "iterative":
            return Chain if self.pattern.method == "chain" else Exact
        self._draws.grow_to(self.batches)
        return self._draws

    @property
    def df(self) -> jax.Array:
        """The degrees of freedom of the residual variance."""
        return self.statistics.rows - self.restricted * (len(self.statistics.gram) - 1)

    @property
    def precisions(self) -> Effects:
        """The precision of each term's own estimate, in an average level."""
        return [diagonal(blocks).mean(axis=0) for blocks in self.statistics.blocks]

    @functools.cached_property
    def _draws(self) -> Draws:
        return Draws(self.pattern, self.rows, self.statistics.units)


def _mean_error(sizes: jax.Array) -> jax.Array:
    errors = xp.where(sizes > 0, xp.rsqrt(xp.where(sizes > 0, sizes, 1)), 0)
    return ratio(errors.sum(), (sizes > 0).sum().astype(sizes.dtype), 1)
