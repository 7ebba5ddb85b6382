"""What quadrature needs to know about the function that it integrates.

Arrays are (anything, rows): with the rows last, loops over a few observations or nodes vectorise.
The last axis has length one if all rows share the value.
A point is `origin + base + offset`, kept in parts so that distances to nearby data stay exact.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.loops import fori_loop
from jaxbayes.core.records import Node, static
from jaxbayes.numerics.support import POSITIVE, REAL, Support

_CENTRING_STEPS = 4
_UNROLLED = 12  # a sum this short is cheaper written out, since it then fuses with its terms


class Landmarks(NamedTuple):
    """The peaks of a factor, each described as a Student t. An absent one has infinite width."""

    centre: jax.Array
    width: jax.Array
    inverse_df: jax.Array

    @property
    def smoothness(self) -> jax.Array:
        """The distance over which the factor is smooth: for a t, that to its complex poles."""
        return self.width * xp.rsqrt(xp.maximum(self.inverse_df, 0.3))

    def weights(self, point: jax.Array, heavy: jax.Array | bool = True) -> jax.Array:
        """Each one's pull on a point, per unit of distance. It bounds the curvature of its log there."""
        excess = xp.where(heavy, self.inverse_df * (self.centre - point) ** 2, 0)
        return (1 + self.inverse_df) / (self.width**2 + excess)


class Kinks(NamedTuple):
    """The points at which a factor is not smooth. An absent one is NaN."""

    position: jax.Array
    singular: bool
    """Whether the factor may have a pole or an infinite slope there."""


class Factor(Node):
    """A function that rises and falls only at its landmarks: a prior, or a row's likelihood."""

    trusted: ClassVar[bool] = True
    """Whether it is known to be analytic apart from its kinks, which justifies a looser test."""

    @property
    def regular(self) -> bool:
        """Whether it is smooth, and so well described by its few landmarks that the fast rule applies."""
        return False

    def landmarks(self) -> Landmarks:
        """Its peaks, of shape (peaks, rows)."""
        raise NotImplementedError

    def kinks(self) -> Kinks | None:
        """Where it is not smooth."""
        return None

    def tail_exponent(self) -> jax.Array | float:
        """The power of the distance by which it falls far away; infinite for light tails."""
        return np.inf

    def log_normaliser(self) -> jax.Array | float:
        """The log of a constant that the other methods leave out, so that no rule has to compile it."""
        return 0.0

    def log_reference(self, origin: jax.Array) -> jax.Array:
        """The log of its value at the origin, or of a finite stand-in. `origin` is (1, rows)."""
        raise NotImplementedError

    def log_ratio(self, origin: jax.Array, base: jax.Array, offset: jax.Array) -> jax.Array:
        """Its log at (nodes, rows) points, less `log_reference`."""
        raise NotImplementedError

    def log_ratio_between_kinks(self, origin: jax.Array, base: jax.Array, offset: jax.Array) -> jax.Array:
        """`log_ratio`, given that no kink separates a row's points."""
        return self.log_ratio(origin, base, offset)

    def ceiling(self, origin: jax.Array, edge: jax.Array, direction: jax.Array) -> jax.Array:
        """A bound on `log_ratio` everywhere beyond `origin + edge`, in the direction of 1 or -1."""
        raise NotImplementedError

    def kink_terms(self, origin: jax.Array) -> tuple[jax.Array, jax.Array] | None:
        """Nodes at the kinks, with weights that are zero but supply the second derivative.

        Fixed nodes never see a kink move past them. That costs nothing to first order.
        """
        return None

    @property
    def anchor(self) -> jax.Array | None:
        """A kink that the nodes move with when differentiated, so that it needs no such terms."""
        return None


class Integrand(Node):
    """A product of factors, the first of which is the prior, and what to measure of it."""

    factors: tuple[Factor, ...]
    order: int = static(default=0)
    """The highest moment to measure."""
    support: Support = static(default=REAL)
    """Moments are of the parameter on this support, whose log or logit is the variable of integration."""
    threshold: jax.Array | None = None
    """If given, measure the mass on each side of it instead of moments."""
    probabilities: jax.Array | None = None
    """If given, find the quantiles at all of these instead."""
    unwanted: jax.Array | None = None
    """Rows that may be left undone."""

    @property
    def rows(self) -> int:
        """How many integrals there are."""
        return max(leaf.shape[1] for leaf in jax.tree.leaves(self))

    @property
    def measured(self) -> int:
        """How many numbers are wanted for each row."""
        if self.probabilities is not None:
            return len(self.probabilities)
        return self.order + 1 if self.threshold is None else 2

    def total(self, term: Callable[[Factor], Any]) -> jax.Array:
        """The sum of a term over the factors."""
        return functools.reduce(operator.add, map(term, self.factors))

    def moving(self, origin: jax.Array) -> jax.Array:
        """The origin, made to follow the prior's kink under differentiation."""
        anchor = self.factors[0].anchor
        return origin if anchor is None else origin + (anchor - xp.stop_gradient(anchor))

    def tail_exponent(self) -> jax.Array:
        """The power of the distance by which the integrand falls far away."""
        return self.total(lambda factor: factor.tail_exponent()) + xp.zeros_like(
            jax.tree.leaves(self)[0], shape=(1, 1)
        )

    def smallest_tail(self) -> jax.Array | float:
        """The least share of the mass that lies beyond a wanted quantile."""
        if self.probabilities is None:
            return 1.0
        return xp.minimum(self.probabilities, 1 - self.probabilities).min(axis=0, keepdims=True)

    def existing_moments(self) -> jax.Array:
        """How many of the moments to be measured are finite. On a log scale only integrating tells."""
        return xp.clip(
            xp.ceil(self.tail_exponent() - 2), 0 if self.support == REAL else self.order, self.order
        )

    def centre(self) -> tuple[jax.Array, jax.Array]:
        """A local mode and the width around it, both rough, from reweighted means of the landmarks."""
        landmarks = [factor.landmarks() for factor in self.factors]

        def reweigh(step: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            centre, _ = state
            pull, precision = xp.zeros_like(centre), xp.zeros_like(centre)
            for marks in landmarks:
                weight = marks.weights(centre, heavy=step > 0)
                pull = pull + sum_down(weight * (marks.centre - centre))
                precision = precision + sum_down(weight)
            return centre + pull / precision, xp.rsqrt(precision)

        start = xp.broadcast_to(landmarks[0].centre[:1], (1, self.rows))
        return fori_loop(_CENTRING_STEPS + 1, reweigh, (start, xp.ones_like(start)))


def deviation(support: Support, origin: jax.Array, offset: jax.Array) -> jax.Array:
    """The parameter at an offset along the line less that at the origin, over its slope at the origin."""
    if support == REAL:
        return offset
    if support == POSITIVE:
        return xp.expm1(offset)
    sign = 2 * (offset > 0).astype(offset.dtype) - 1
    rise = -xp.expm1(-sign * offset)
    return sign * rise / (rise / (1 + xp.exp(-sign * origin)) + xp.exp(-sign * offset))


def lay_out[T](rows: T) -> T:
    """Flat rows, with at most one axis of their own, in the layout that quadrature uses."""
    return jax.tree.map(lambda x: x[None] if x.ndim == 1 else x.T, rows)


def sum_down(values: jax.Array) -> jax.Array:
    """The sum over the first axis, which is kept."""
    if len(values) > _UNROLLED or not isinstance(values, jax.Array):
        return values.sum(axis=0, keepdims=True)
    return functools.reduce(operator.add, xp.split(values, len(values)))


class QuadratureSums(NamedTuple):
    """What a rule gives for each row. Each has the shape (1, rows), except `values`."""

    origin: jax.Array
    unit: jax.Array
    mass_error: jax.Array
    moment_error: jax.Array
    """Relative to the highest moment that exists."""
    values: jax.Array
    """The moments about the origin in units of `unit`, the two masses or the quantiles; and derivatives."""


Measure = Callable[[Integrand], tuple[jax.Array, Any]]
"""Gives sums for each row, and anything else that was computed on the way."""


class RequestedDerivatives(NamedTuple):
    """The derivatives that a rule is to sum beside its values, as its loop has no reverse mode."""

    leaves: tuple[tuple[bool, ...], ...] = ()
    """For each order, which leaves of the integrand the derivative is taken in."""

    def width(self, integrand: Integrand) -> int:
        """How many numbers a sum and its derivatives are."""
        lengths = [len(leaf) for leaf in jax.tree.leaves(integrand)]
        return math.prod(1 + sum(itertools.compress(lengths, moving)) for moving in self.leaves)

    def of(self, measure: Measure, integrand: Integrand) -> tuple[jax.Array, Any]:
        """Each of a measure's sums, followed by its gradient in each row; and so on for higher orders."""
        if not self.leaves:
            return measure(integrand)
        leaves, structure = jax.tree.flatten(integrand)
        chosen = [index for index, moves in enumerate(self.leaves[-1]) if moves]

        def of_chosen(*arrays: jax.Array) -> tuple[jax.Array, Any]:
            replaced = dict(zip(chosen, arrays, strict=True))
            moved = jax.tree.unflatten(structure, [replaced.get(i, x) for i, x in enumerate(leaves)])
            return RequestedDerivatives(self.leaves[:-1]).of(measure, moved)

        # Each row needs its own copy of a shared parameter, to get its own derivative in it.
        copies = (xp.broadcast_to(leaves[index], (len(leaves[index]), integrand.rows)) for index in chosen)
        values, pull_back, extras = jax.vjp(of_chosen, *copies, has_aux=True)

        def gradient(selector: jax.Array) -> jax.Array:  # rows are independent, so one pass serves them all
            return xp.concatenate(pull_back(xp.broadcast_to(selector[:, None], values.shape)))

        jacobian = jax.vmap(gradient)(xp.eye(len(values), dtype=values.dtype))
        return xp.concatenate([values[:, None], jacobian], axis=1).reshape(-1, integrand.rows), extras


def negligible(like: jax.Array) -> float:
    """The share of an integral that a rule may lose in one place."""
    return 2e-11 if like.dtype == np.float64 else 1e-7
