"""The adaptive rule: panels laid outwards from a mode, first one way, then the other.

A panel is shortened until its Legendre series has converged. A side is finished once a bound on all
that lies beyond is negligible. Meeting a much higher point restarts the sweep from there, which is
how the mode is found.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxbayes.core import xp
from jaxbayes.core.loops import select, while_loop
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.quadrature.integrand import (
    Integrand,
    QuadratureSums,
    RequestedDerivatives,
    deviation,
    negligible,
    sum_down,
)
from jaxbayes.numerics.quadrature.panels import Panel, next_panel, sum_and_last_terms

_HIGHER = 6.0  # a rise in the log density that restarts the sweep
# The limits on a panel's length keep poles far enough away for the series' terms to fall by
# this factor again, between the last one seen and the first that the rule gets wrong.
_FURTHER_DECAY = 1e-4


class _Totals(NamedTuple):
    mass: jax.Array
    moment: jax.Array
    outer_mass: jax.Array
    """That beyond the threshold, which is measured to its own relative accuracy."""
    lost: jax.Array
    """A bound on the mass that was out of reach, or underflowed."""
    mass_error: jax.Array
    moment_error: jax.Array
    values: jax.Array


class _State(NamedTuple):
    origin: jax.Array
    direction: jax.Array
    distance: jax.Array
    """How far from the origin this side has been integrated."""
    step: jax.Array
    sides_done: jax.Array
    totals: _Totals


class Trail(NamedTuple):
    """The panels that were tried, in order, each with its mass if it was accepted."""

    panels: Panel
    masses: jax.Array
    length: Any
    first: jax.Array
    """The index of each row's first panel since its last restart."""
    lost: jax.Array

    def extended(self, panel: Panel, mass: jax.Array, restarted: jax.Array) -> Trail:
        """With one more panel."""
        panels, masses = jax.tree.map(
            lambda whole, x: _stored(whole, x, self.length), self[:2], (panel, mass)
        )
        first = xp.where(restarted, self.length + 1, self.first)
        return self._replace(panels=panels, masses=masses, length=self.length + 1, first=first)


def _store_in_place(whole: Any, part: Any, index: Any) -> Any:
    whole[min(index, len(whole) - 1)] = part
    return whole


_zeros: Callable[..., jax.Array] = xp.either(
    lambda _, shape, dtype: np.zeros(shape, dtype), lambda _, *form: jax.numpy.zeros(*form)
)
_stored = xp.either(_store_in_place, functools.partial(lax.dynamic_update_index_in_dim, axis=0))


def sweep(integrand: Integrand, derivatives: RequestedDerivatives) -> tuple[QuadratureSums, Trail]:
    """Integrate every row of a block. The panels are kept only if quantiles are wanted."""
    frozen = xp.stop_gradient(integrand)
    origin, unit = frozen.centre()
    if frozen.factors[0].trusted and (anchor := frozen.factors[0].anchor) is not None:
        # Next to a kink, panels are short.
        origin = xp.where(abs(origin - anchor) < 2 * unit, anchor, origin)
    zero, keeps = xp.zeros_like(origin), integrand.probabilities is not None
    width = 1 if keeps else integrand.measured * derivatives.width(integrand)
    totals = _Totals(zero, zero, zero, zero, zero, zero, xp.zeros_like(zero, shape=(width, integrand.rows)))
    most = 500 + 4 * sum(k.position.shape[0] for factor in frozen.factors if (k := factor.kinks()))
    base, span, masses, crowded = (
        _zeros(zero, (most if keeps else 1, *zero.shape), dtype) for dtype in (*[zero.dtype] * 3, bool)
    )
    trail = Trail(Panel(base, span, crowded), masses, np.int32(0), zero.astype(np.int32), zero)

    def advance(carry: tuple[_State, Trail]) -> tuple[_State, Trail]:
        state, panel, mass = _advance(carry[0], integrand, unit, derivatives)
        return state, carry[1].extended(panel, mass, state.origin != carry[0].origin)

    last, trail = while_loop(
        lambda carry: (carry[1].length < most) & (carry[0].sides_done.min() < 2),
        advance,
        (_State(origin, zero + 1, zero, 6 * unit, zero, totals), trail),
    )
    totals, failed = last.totals, xp.where(last.sides_done == 2, zero, np.inf)
    values = totals.values
    if order := len(derivatives.leaves):
        values += derivatives.of(lambda f: (_moving_edges(f, last.origin, unit, order), None), integrand)[0]
    errors = totals.mass_error / totals.mass + failed, totals.moment_error / totals.moment
    return QuadratureSums(last.origin, unit, *errors, values), trail._replace(lost=totals.lost)


def _advance(
    state: _State, integrand: Integrand, unit: jax.Array, derivatives: RequestedDerivatives
) -> tuple[_State, Panel, jax.Array]:
    """Try one panel in each row. Its mass is zero unless it is accepted."""
    frozen, origin = xp.stop_gradient(integrand), state.origin
    panel, end = next_panel(frozen, origin, state.direction, state.distance, state.step)
    threshold = np.inf if frozen.threshold is None else state.direction * (frozen.threshold - origin)
    outer = (threshold >= 0) & (state.distance >= threshold)
    own, logs = _panel_totals(integrand, origin, unit, panel, outer, derivatives)
    grown = jax.tree.map(operator.add, state.totals, own)

    spare_mass, spare_moment = _allowances(frozen, grown, outer)
    mass_excess = own.mass_error / xp.maximum(spare_mass, negligible(unit) * own.mass)
    excess = xp.maximum(mass_excess, own.moment_error / spare_moment) / 5
    accept = excess <= 1

    far_mass, far_moment = _beyond(frozen, state, end, unit)
    short_of_threshold = (threshold >= 0) & (threshold < np.inf) & ~outer & (far_mass > 0)
    exhausted = (far_mass <= spare_mass) & (far_moment <= spare_moment) & ~short_of_threshold
    limits = np.finfo(unit.dtype)
    overflows = ~(_power(frozen, origin, unit, 8 * state.direction * end, 2) < limits.max**0.6)
    finished = accept & (exhausted | overflows)
    grown = grown._replace(
        lost=grown.lost + xp.where(finished, far_mass + limits.tiny * (end / unit), 0),
        mass_error=grown.mass_error + xp.where(finished, far_mass, 0),
        moment_error=grown.moment_error + xp.where(finished, far_moment, 0),
    )

    top = logs.max(axis=0, keepdims=True)
    factor = xp.clip(0.85 * xp.rsqrt(xp.sqrt(xp.sqrt(xp.sqrt(excess)))), 0.25, 7)
    # A panel that a kink cut short says little about how long the next can be.
    step = xp.where(
        accept & (factor > 2), xp.maximum(state.step, panel.effort * factor), panel.effort * factor
    )
    # Falling steeply from the start, the peak is more likely on the other side.
    turn = ~accept & (state.sides_done == 0) & (state.distance == 0) & (top < -_HIGHER)
    following = _State(
        origin,
        xp.where(finished | turn, -state.direction, state.direction),
        xp.where(finished, 0, xp.where(accept, end, state.distance)),
        xp.where(finished, xp.minimum(step, 6 * unit), step),
        xp.where(xp.isnan(top), 3, state.sides_done + finished.astype(top.dtype)),
        select(accept, grown, state.totals),
    )
    # XLA may compute the logs again and round them differently, so none need equal the top.
    restarted = _restart(state, frozen, panel, logs >= 0.999 * top)
    following = select((top > _HIGHER) & (restarted.origin != origin), restarted, following)
    active = state.sides_done < 2
    return select(active, following, state), panel, xp.where(active & accept, own.mass, 0)


def _panel_totals(
    integrand: Integrand,
    origin: jax.Array,
    unit: jax.Array,
    panel: Panel,
    outer: jax.Array,
    derivatives: RequestedDerivatives,
) -> tuple[_Totals, jax.Array]:
    """What a panel would add, and the log density at its nodes."""
    frozen, (offsets, weights) = xp.stop_gradient(integrand), panel.nodes()
    values, (logs, masses) = derivatives.of(
        lambda f: _measure(f, origin, unit, panel.base, offsets, weights), integrand
    )
    mass, mass_terms = moment, moment_terms = sum_and_last_terms(masses)
    if frozen.order:
        powers = _power(frozen, origin, unit, panel.base + offsets, frozen.existing_moments())
        moment, moment_terms = sum_and_last_terms(masses * powers)
    decay = _FURTHER_DECAY if all(factor.trusted for factor in frozen.factors) else 1e-2
    error = xp.maximum(decay * mass_terms, xp.exp(panel.hidden_peak(logs)) * panel.effort / unit)
    outer_mass, lost = xp.where(outer, mass, 0), xp.zeros_like(mass)
    return _Totals(mass, moment, outer_mass, lost, error, decay * moment_terms, values), logs


def _allowances(integrand: Integrand, totals: _Totals, outer: jax.Array) -> list[jax.Array]:
    """How much of the mass, and of the moment, is negligible."""
    mass, moment = xp.where(outer, totals.outer_mass, totals.mass * integrand.smallest_tail()), totals.moment
    if integrand.order == 2:
        # The variance is smaller than the moment about the origin, if most of the mass lies to one side.
        first = xp.split(totals.values, 3)[1][:1]
        central = xp.maximum(moment - ratio(first**2, totals.mass, 0), 1e-4 * moment)
        moment = xp.where(integrand.existing_moments() == 2, central, moment)
    return [negligible(x) * x + np.finfo(x.dtype).tiny for x in (mass, moment)]


def _restart(state: _State, integrand: Integrand, panel: Panel, highest: jax.Array) -> _State:
    offset = xp.max(xp.where(highest, panel.nodes()[0], -np.inf), axis=0, keepdims=True)
    origin, arriving = state.origin + (panel.base + offset), panel.span * state.direction < 0
    if (anchor := integrand.factors[0].anchor) is not None:  # next to a pole is a poor place to start
        origin = xp.where(arriving & (abs(origin - anchor) < 1e-3 * panel.effort), anchor, origin)
    step = xp.where(highest[-1:] & ~arriving, 4 * panel.effort, panel.effort / 4)
    zero = xp.zeros_like(origin)
    return _State(origin, state.direction, zero, step, zero, jax.tree.map(xp.zeros_like, state.totals))


def _power(
    integrand: Integrand, origin: jax.Array, unit: jax.Array, offset: jax.Array, order: jax.Array | int
) -> jax.Array:
    size = abs(deviation(integrand.support, origin, offset) / unit)
    return xp.where(order > 0, size, 1) * xp.where(order > 1, size, 1)


def _beyond(
    integrand: Integrand, state: _State, end: jax.Array, unit: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Bounds on the mass and on the moment that lie past the end of the panel."""
    origin, direction, order = state.origin, state.direction, integrand.existing_moments()
    extents = (
        xp.where(
            marks.width < np.inf, xp.maximum(direction * (marks.centre - origin), 0) + marks.width, 0
        ).max(axis=0, keepdims=True)
        for marks in (factor.landmarks() for factor in integrand.factors)
    )
    extent = functools.reduce(xp.maximum, extents, end)
    slack = xp.clip(integrand.tail_exponent() - 1 - order, 1e-3, 1)
    log_height = integrand.total(lambda f: f.ceiling(origin, direction * end, direction))
    # In two halves, since the height can underflow where its product with the size does not.
    root = xp.exp(log_height / 2)
    size = xp.minimum(_power(integrand, origin, unit, direction * extent, order), np.finfo(unit.dtype).max)
    length = root * (extent / unit / slack)
    return length * root, length * (root * size)


def _measure(
    integrand: Integrand,
    origin: jax.Array,
    unit: jax.Array,
    base: jax.Array,
    offsets: jax.Array,
    weights: jax.Array,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """The wanted sums over one panel, with the log density and the mass at each node."""
    moving = integrand.moving(origin)
    logs = integrand.total(lambda f: f.log_ratio_between_kinks(moving, base, offsets))
    masses = xp.exp(logs) * (weights / unit)
    return _sums(integrand, origin, unit, base + offsets, masses), (logs, masses)


def _sums(
    integrand: Integrand, origin: jax.Array, unit: jax.Array, points: jax.Array, masses: jax.Array
) -> jax.Array:
    if integrand.threshold is not None:
        below = points < xp.stop_gradient(integrand.threshold) - origin
        columns = [xp.where(below, masses, 0), xp.where(below, 0, masses)]
    else:
        scaled = deviation(integrand.support, integrand.moving(origin), points) / unit
        existing = integrand.existing_moments()
        columns = [masses * xp.where(existing >= k, scaled, 0) ** k for k in range(1, integrand.order + 1)]
        columns.insert(0, masses)
    return xp.concatenate([sum_down(column) for column in columns], axis=0)


def _moving_edges(integrand: Integrand, origin: jax.Array, unit: jax.Array, derivatives: int) -> jax.Array:
    """Terms of value zero that carry the derivatives which fixed nodes miss: see `Factor.kink_terms`."""
    moving, zero = integrand.moving(origin), xp.zeros_like(origin)

    def masses(points: jax.Array, weights: jax.Array) -> jax.Array:
        return xp.exp(integrand.total(lambda f: f.log_ratio(moving, zero, points))) * (weights / unit)

    total = _sums(integrand, origin, unit, zero, zero)
    for factor in integrand.factors:
        if (derivatives > 1 or not factor.trusted) and (terms := factor.kink_terms(moving)):
            total += _sums(integrand, origin, unit, terms[0], masses(*terms))
    if integrand.threshold is not None:
        edge = integrand.threshold - moving
        shift = edge - xp.stop_gradient(edge)
        total += masses(edge - shift / 2, shift) * xp.array([[1], [-1]], unit.dtype)
    return total
