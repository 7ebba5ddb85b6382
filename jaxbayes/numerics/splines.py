"""Natural cubic splines, which are straight beyond their outer knots."""

from typing import Any

import numpy as np

from jaxbayes.core import xp

_LEAST_GAP = 1e-3  # of the range: knots that lie closer give columns that are collinear
_ROWS_FOR_KNOTS = (6, 30)  # a third knot, and a fourth


def spline_knots(values: np.ndarray, counts: np.ndarray) -> tuple[float, ...]:
    """Up to four, at even quantiles of host values that each count so often. A line needs none."""
    used = (counts > 0) & np.isfinite(values)
    distinct, positions = np.unique(values[used], return_inverse=True)
    ends = np.cumsum(np.bincount(positions, counts[used]))
    number = min(2 + sum(counts[used].sum() >= least for least in _ROWS_FOR_KNOTS), len(distinct))
    if number < 3:
        return ()
    below, share = np.divmod(np.linspace(0, ends[-1] - 1, number), 1)
    low, high = (
        distinct[np.minimum(np.searchsorted(ends, below + k, "right"), len(ends) - 1)] for k in (0, 1)
    )
    knots = low + share * (high - low)
    knots = knots[np.append(True, np.diff(knots) > _LEAST_GAP * np.ptp(knots))]
    return tuple(knots.tolist()) if len(knots) > 2 else ()


def natural_spline(values: Any, knots: tuple[float, ...]) -> Any:
    """On a new last axis: x itself, and for each inner knot a truncated cubic, in the units of x."""

    def bend(knot: float) -> Any:
        span = knots[-1] - knots[0]
        cubes = xp.maximum((values - knot) / span, 0) ** 3 - xp.maximum((values - knots[-1]) / span, 0) ** 3
        return cubes * (span * span / (knots[-1] - knot))

    return xp.stack([xp.asarray(values), *(bend(knot) - bend(knots[-2]) for knot in knots[:-2])], axis=-1)
