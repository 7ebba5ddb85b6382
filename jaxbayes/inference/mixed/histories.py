"""The periods of each group, laid out so that a recursion over time takes one step for all groups at once."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core import xp
from jaxbayes.numerics.sparse import distinct

_MOST_PADDED = 10**8


@dataclasses.dataclass(frozen=True, eq=False)
class Histories:
    """A cell is a group in a period. Every group also has a cell for its forecast, with no weight.

    Cells are in order of their place in their group's history, and then from the longest history down.
    """

    of_row: np.ndarray
    """Each row's cell."""
    counts: np.ndarray
    """How many groups have a first cell, a second one, and so on."""
    groups: np.ndarray
    periods: np.ndarray
    in_order: np.ndarray
    """The cells, by group and then by period."""
    step: float
    """The median gap between neighbouring periods."""
    gaps: np.ndarray
    """The distinct gaps since a group's last period, in steps. The last is infinite, for a first cell."""
    gap_of_cell: np.ndarray

    @classmethod
    def of(cls, codes: np.ndarray, periods: np.ndarray, levels: int) -> Histories:
        """From each row's group and period. A row whose period is NaN goes to the forecast's cell."""
        times = np.unique(periods[~np.isnan(periods)])
        width = len(times) + 1
        keys = np.append(
            codes.astype(np.int64) * width + times.searchsorted(periods), np.arange(1, levels + 1) * width - 1
        )
        of_key, firsts = distinct(keys)
        groups, places = np.divmod(keys[firsts], width)
        lengths = np.bincount(groups)
        position = np.arange(len(groups)) - (np.cumsum(lengths) - lengths)[groups]

        gaps = np.diff(np.append(times, np.nan)[places])[position[1:] > 0]
        gaps = np.sort(gaps[~np.isnan(gaps)])
        if not len(gaps):
            raise ValueError("drift needs a group with rows in two periods")
        step = float(gaps[len(gaps) // 2])
        times = np.append(times, times[-1] + step)[places]
        gaps = np.where(position > 0, np.diff(times, prepend=0) / step, np.inf)
        unique_gaps = np.unique(gaps)

        counts, longest_first = np.bincount(position), np.argsort(-lengths, stable=True)
        in_order = (np.cumsum(counts) - counts)[position] + np.argsort(longest_first)[groups]
        of_cell = np.empty_like(in_order)
        of_cell[in_order] = np.arange(len(groups))
        of_row, which = in_order[of_key[: len(codes)]], unique_gaps.searchsorted(gaps)[of_cell]
        return cls(of_row, counts, groups[of_cell], times[of_cell], in_order, step, unique_gaps, which)

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """For each cell, a row of its group."""
        found = np.empty(self.counts[0], np.intp)
        found[self.groups[self.of_row]] = np.arange(len(self.of_row))
        return found[self.groups]

    def scan(self, step: Callable[..., tuple[Any, Any]], *inputs: Any, reverse: bool = False) -> Any:
        """`lax.scan` along each history, from a carry of zero. In reverse, zeros must leave it zero."""
        if xp.any_jax(inputs):
            padded = [jnp.append(x, jnp.zeros(1, x.dtype))[self._padded] for x in inputs]
            found = jax.lax.scan(lambda x, now: step(x, *now), 0 * padded[0][0], padded, reverse=reverse)[1]
            return found[self._padded < len(self.groups)]
        result, carry = np.empty(len(self.groups)), np.zeros(self.counts[0])
        spans = list(itertools.pairwise([0, *np.cumsum(self.counts).tolist()]))
        for start, end in reversed(spans) if reverse else spans:
            carry[: end - start], result[start:end] = step(
                carry[: end - start], *(x[start:end] for x in inputs)
            )
        return result

    def half_life(self, correlation: Any) -> Any:
        """The number of periods in which this correlation over one step falls to a half."""
        with np.errstate(divide="ignore"):
            return self.step * math.log(2) / abs(xp.log(abs(correlation)))

    def previous(self, values: Any) -> Any:
        """Each cell gets the value of the one before it, or zero."""
        return self.scan(lambda last, now: (now, last + 0), values)

    @functools.cached_property
    def _padded(self) -> np.ndarray:
        if len(self.counts) * self.counts[0] > _MOST_PADDED:
            raise ValueError(
                f"under a trace, groups times the longest history may be {_MOST_PADDED:.0e} at most"
            )
        ranks, ends = np.arange(self.counts[0]), np.cumsum(self.counts)[:, None]
        return np.where(ranks < self.counts[:, None], ends - self.counts[:, None] + ranks, ends[-1])
