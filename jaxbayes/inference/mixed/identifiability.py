"""Designs whose variances no data could tell apart."""

import itertools

import numpy as np

from jaxbayes import likelihoods
from jaxbayes.inference.mixed.design import Design
from jaxbayes.inference.mixed.problem import Problem


def require_identified(design: Design, present: np.ndarray, fit_noise: bool) -> None:
    """Raise for a factor that is one level, the residual, a fixed term or another factor."""
    rows, factors, size = int(present.sum()), design.layout.factors, len(design.fixed)
    if rows <= size:
        raise ValueError(f"{rows:,} rows are too few for {size} coefficients and a variance")
    chosen = slice(None) if present.all() else present
    codes = [x[chosen] for x in design.codes]
    levels = [np.count_nonzero(np.bincount(x)) for x in codes]
    for k, factor in enumerate(factors):
        if levels[k] < 2:
            raise ValueError(
                f"{factor.name} has only one level with data, so it has no variance; leave it out"
            )
        if fit_noise and levels[k] * max(factor.sizes) >= rows:
            raise ValueError(
                f"{factor.name} has {levels[k] * max(factor.sizes):,} effects for {rows:,} rows, "
                "so it cannot be told from the residual; leave it out, simplify it, or give a known se"
            )
        if levels[k] <= size and _is_fixed(design.fixed[:, chosen], design.slopes[k][0, chosen], codes[k]):
            raise ValueError(
                f"the fixed terms tell every level of {factor.name} apart; leave one of them out"
            )
    for j, k in itertools.combinations(range(len(factors)), 2):
        shares_a_term = {*factors[j].basis.names} & {*factors[k].basis.names}
        if shares_a_term and levels[j] == levels[k] and _is_function(codes[j], codes[k]):
            raise ValueError(
                f"{factors[j].name} and {factors[k].name} group the rows in the same way; keep one of them"
            )
    for factor, own in zip(factors, design.codes, strict=True):
        if (drift := design.layout.drift) and not _is_function(design.histories[0], own):
            raise ValueError(
                f"with {drift.name}, each group must keep one level of {factor.name}; make it part of the "
                f"group, as in a:b, or give it as the fixed term factor({factor.blocks[0].factor[0]})"
            )


def require_scatter(problem: Problem, data: likelihoods.Normal) -> None:
    """Raise if the fixed terms leave only rounding error."""
    squares = np.nansum(np.where(data.se > 0, data.estimate / data.se, 0) ** 2)
    if problem.statistics.gram[-1, -1] <= 1e-28 * squares:
        raise ValueError("the fixed terms fit the response exactly, so there is no variance to estimate")


def _is_fixed(fixed: np.ndarray, slope: np.ndarray, codes: np.ndarray) -> bool:
    """Whether the fixed columns, which are orthogonal, span each level's effect."""
    projected = sum(np.bincount(codes, column * slope) ** 2 for column in fixed) / len(codes)
    return bool(np.sum(projected) > (1 - 1e-9) * np.sum(slope**2))


def _is_function(keys: np.ndarray, values: np.ndarray) -> bool:
    """Whether each key has only one value."""
    table = np.zeros(keys.max() + 1, values.dtype)
    table[keys] = values
    return np.array_equal(table[keys], values)
