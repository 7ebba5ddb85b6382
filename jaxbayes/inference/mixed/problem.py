"""From normal data and a design to the problem to solve."""

from typing import Any

from jaxbayes import likelihoods
from jaxbayes.core import xp
from jaxbayes.core.precision import epsilon
from jaxbayes.inference.mixed.chain import Chain
from jaxbayes.inference.mixed.exact import Exact
from jaxbayes.inference.mixed.iterative import Draws
from jaxbayes.inference.mixed.likelihood import Problem
from jaxbayes.inference.mixed.pattern import Pattern
from jaxbayes.inference.mixed.statistics import cross_products
from jaxbayes.numerics.elementary import ratio


def problem_of(pattern: Pattern, data: likelihoods.Normal, restricted: bool, fit_noise: bool) -> Problem:
    """An se of zero counts as a far smaller one than the mean."""
    design = pattern.design
    usable = data.usable & design.complete
    se = xp.where(usable, data.se, 0)
    floor = ratio(se.sum(), usable.sum().astype(se.dtype), 1) * epsilon(se) ** 0.25
    weights = xp.where(usable, xp.where(se > 0, se, xp.where(floor > 0, floor, 1)) ** -2, 0)
    response = xp.where(usable, data.estimate - xp.asarray(design.offset, se.dtype), 0)
    statistics = cross_products(pattern, response, weights)
    solver: Any = Chain if pattern.method == "chain" else Exact
    if pattern.method == "iterative":
        solver = Draws(pattern, weights, statistics.units)
    return Problem(pattern, statistics, solver, restricted, fit_noise)
