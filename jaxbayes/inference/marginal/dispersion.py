"""The marginal likelihood of a conjugate prior, in coordinates that reach zero dispersion.

A point is the centre's offset followed by u = log(1 + dispersion / unit). Near zero u is linear in
the dispersion, so no heterogeneity is the ordinary bound u = 0; further out it is logarithmic.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes import likelihoods
from jaxbayes.core.blocks import sum_rows
from jaxbayes.core.layout import per_event
from jaxbayes.core.precision import epsilon
from jaxbayes.core.programs import jit_with
from jaxbayes.core.records import static
from jaxbayes.core.status import Status, flag
from jaxbayes.distributions import Conjugate, Distribution, Gamma
from jaxbayes.distributions.centred import Hyper, to_mean
from jaxbayes.families.likelihood import Chart, ExponentialLikelihood, Part
from jaxbayes.inference.evidence import census, frequencies
from jaxbayes.inference.marginal.objective import ScannedObjective
from jaxbayes.numerics import newton
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.roots import with_slope
from jaxbayes.numerics.support import REAL

Sums = tuple[jax.Array, ...]
Rows = tuple[Any, jax.Array | None, jax.Array | None]
"""Data, their weights, and their centres if each row has its own."""

_HEADROOM = 14.0  # in u: a million times the largest dispersion that the data suggest
_LARGEST_WITH_MEAN = 1 - 1e-4


class Options(NamedTuple):
    """The choices that shape the objective."""

    restricted: bool
    as_conjugate: bool
    """Report the prior as a `Conjugate`, which rules out those with no finite mean."""


class Fixed(NamedTuple):
    """The hyperparameters that are not fitted: the paper's ψ₂."""

    centre: jax.Array | None = None
    dispersion: jax.Array | None = None


class DispersionObjective(ScannedObjective):
    """The objective for a conjugate prior's centre and dispersion."""

    data: ExponentialLikelihood
    chart: Chart
    held: Fixed
    condensed: list[Part]
    """If not empty, what to sum in place of the data."""
    options: Options = static()

    def value(self, point: jax.Array) -> jax.Array:
        def sums(offset: jax.Array, u: jax.Array) -> Sums:
            return _add([tuple(x.sum() for x in self._terms(rows, offset, u)) for rows in self._row_sets()])

        return self._combine(sums, point)

    def expand(self, point: jax.Array) -> newton.Expansion:
        """One pass over the rows gives the Taylor polynomial of their sum, which stands in for it.

        Each component of the offset meets only its own terms, so one direction differentiates them
        all, and the cost does not grow with the square of the number of categories.
        """
        if not self.data.separable:
            return super().expand(point)
        here = self._split(point)

        def of_rows(rows: Rows) -> tuple[Sums, ...]:
            return derivatives(functools.partial(self._terms, rows), *here)

        coefficients = _add([sum_rows(of_rows, rows, short=rows[0].short_terms) for rows in self._row_sets()])

        def sums(offset: jax.Array, u: jax.Array) -> Sums:
            return tuple(x.sum() for x in taylor(coefficients, here)(offset, u))

        return newton.expand(functools.partial(self._combine, sums), point)

    def information(self, point: jax.Array) -> jax.Array:
        if isinstance(self.data, likelihoods.Normal):
            # The mean and the variance are orthogonal; this gives the usual least-squares error.
            return jnp.diag(jnp.diagonal(super().information(point)))
        return super().information(point)

    def hyper(self, point: jax.Array) -> Hyper:
        """The centre and the dispersion at a point."""
        offset, u = self._split(point)
        dispersion = self._dispersion(u)
        chart = self._chart(self.chart.origin, dispersion)
        centre = self.data.centre_at(chart, offset) if self.held.centre is None else chart.origin
        return Hyper(
            centre, chart.unit * dispersion if self.held.dispersion is None else self.held.dispersion
        )

    @property
    def offset_unit(self) -> jax.Array:
        """How far a unit offset moves the centre, its log or its logit."""
        return jnp.sqrt(self.chart.unit) if self.data.support == REAL else jnp.ones_like(self.chart.unit)

    def squared_spread(self, hyper: Hyper) -> jax.Array:
        """The dispersion; for a gamma prior, whose dispersion has units, the inverse of its shape."""
        if self.data.form is not Gamma:
            return hyper.dispersion
        return ratio(hyper.dispersion, hyper.centre.mean(), 0)

    def prior(self, point: jax.Array) -> Distribution:
        return self.member(self.hyper(point))

    def member(self, hyper: Hyper) -> Distribution:
        """The prior with this centre and dispersion."""
        form = self.data.form
        if not self.options.as_conjugate:
            return form.from_hyper(hyper)
        mean, dispersion = to_mean(hyper, form.extra_weight)
        return Conjugate.unchecked(mean=mean, dispersion=dispersion, family=form)

    def parameters(self, point: jax.Array) -> dict[str, Any]:
        named = self.prior(point).parameters()
        if self.options.as_conjugate:
            return named
        centre, dispersion = self.hyper(point)
        return {"centre" if self.data.form.extra_weight else "mean": centre, "dispersion": dispersion} | named

    def status_at(self, point: jax.Array) -> jax.Array:
        runaway = (point[-1] >= self.box.upper[-1]) & (self.box.upper[-1] > self.box.lower[-1])
        boundary = self.hyper(point).dispersion == 0
        return self.status | flag(boundary, Status.BOUNDARY) | flag(runaway, Status.UNIDENTIFIED)

    def _row_sets(self) -> list[Rows]:
        origin, event_shape = self.chart.origin, self.data.event_shape
        origins = origin.reshape(-1, *event_shape) if origin.ndim > len(event_shape) else None
        return [(*part, None) for part in self.condensed] or [(self.data, self.weights, origins)]

    def _split(self, point: jax.Array) -> tuple[jax.Array, jax.Array]:
        offset = point[:-1].reshape(self.data.event_shape)
        return offset if self.held.centre is not None else self.data.balance(self.chart, offset), point[-1]

    def _dispersion(self, u: jax.Array) -> jax.Array:
        return jnp.expm1(u) if self.held.dispersion is None else self.held.dispersion / self.chart.unit

    def _chart(self, origin: jax.Array, dispersion: jax.Array) -> Chart:
        if self.options.as_conjugate and self.held.centre is not None:  # then it is the mean that is held
            origin = origin * (1 - self.data.form.extra_weight * self.chart.unit * dispersion)
        return Chart(origin, self.chart.unit)

    def _terms(self, rows: Rows, offset: jax.Array, u: jax.Array) -> Sums:
        data, weights, origin = rows
        counts = frequencies(data, weights)
        data, dispersion = data.only(counts != 0), self._dispersion(u)
        chart = self._chart(self.chart.origin if origin is None else origin, dispersion)
        terms = [data.fit_terms(chart, offset, dispersion)]
        if self.options.restricted:
            terms.append(data.precision_terms(chart, dispersion))
        counts = per_event(counts, terms[0].ndim - 1)
        return tuple(counts * jnp.where(counts != 0, values, 0) for values in terms)

    def _combine(self, sums: Callable[[jax.Array, jax.Array], Sums], point: jax.Array) -> jax.Array:
        log_likelihood, *precision = sums(*self._split(point))
        if precision:
            log_likelihood -= jnp.log(jnp.where(precision[0] > 0, precision[0], 1)) / 2
        return -log_likelihood / self.size


def _add(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *parts: sum(parts[1:], parts[0]), *trees)


def derivatives(
    function: Callable[[jax.Array, jax.Array], Sums], a: jax.Array, b: jax.Array
) -> tuple[Sums, ...]:
    """An elementwise function and its derivatives in a, b, (a, a), (a, b) and (b, b)."""

    def in_a(f: Any) -> Any:
        return lambda a, b: jax.jvp(lambda x: f(x, b), (a,), (jnp.ones(a.shape, a.dtype),))

    def in_b(f: Any) -> Any:
        return lambda a, b: jax.jvp(lambda x: f(a, x), (b,), (jnp.ones(b.shape, b.dtype),))

    (f, fa), (fb, fab) = in_b(in_a(function))(a, b)
    return f, fa, fb, in_a(in_a(function))(a, b)[1][1], fab, in_b(in_b(function))(a, b)[1][1]


def taylor(coefficients: tuple[Sums, ...], here: Sums) -> Callable[[jax.Array, jax.Array], Sums]:
    """The quadratics that have these `derivatives` at a point."""

    def polynomials(x: jax.Array, y: jax.Array) -> Sums:
        a, b = x - here[0], y - here[1]
        return tuple(
            f + a * (fa + a * faa / 2 + b * fab) + b * (fb + b * fbb / 2)
            for f, fa, fb, faa, fab, fbb in zip(*coefficients, strict=True)
        )

    return polynomials


@jit_with("options")
def survey(
    data: ExponentialLikelihood, weights: jax.Array | None, held: Fixed, options: Options
) -> DispersionObjective:
    """Set up the objective for flat rows: start from the pooled mean, and find the data's scales."""
    size, invalid = census(data, weights)
    counts = lax.stop_gradient(frequencies(data, weights))
    used = counts > 0
    total, weight = lax.stop_gradient(data.only(used).statistics())

    exposure = jnp.sum(counts * weight)
    pooled = jnp.sum(data.per_event(counts) * total, axis=0) / exposure
    fallback = jnp.mean(total / data.per_event(weight), axis=0) if data.event_shape else data.support.middle
    origin = jnp.where(exposure > 0, pooled, fallback) if held.centre is None else held.centre

    centre = lax.stop_gradient(origin.reshape(-1, *data.event_shape))
    variance, slope = with_slope(data.unit_variance)(centre)
    certain = variance <= 100 * epsilon(variance) * abs(centre * slope)
    precision = jnp.where(certain, 0, ratio(1, variance, 0))
    deviation = jnp.where(data.per_event(used), abs(total / data.per_event(weight) - centre), 0)
    # The likelihood has no features at dispersions below the unit or above the top.
    sharpest = data.per_event(jnp.where(used, weight, 0)) * jnp.maximum(1, deviation * abs(slope) * precision)
    unit = ratio(0.5, jnp.max(sharpest), 1)
    top = jnp.log1p(1 + 4 * jnp.max(deviation**2 * precision) / unit)

    informative = jnp.sum(counts * data.informs_dispersion)
    unidentified = certain.all() | (informative == 0) | ((size <= 1) & (held.centre is None))
    largest = top + _HEADROOM
    if options.as_conjugate and data.form.extra_weight:
        largest = jnp.minimum(largest, jnp.log1p(_LARGEST_WITH_MEAN / unit))
    largest = jnp.where(unidentified | invalid | (held.dispersion is not None), 0, largest)

    pinned = (
        (certain | (exposure == 0) | invalid).ravel()
        if held.centre is None
        else jnp.ones(math.prod(data.event_shape), bool)
    )
    if isinstance(data, likelihoods.Multinomial):  # probabilities have one coordinate to spare
        pinned = pinned.at[jnp.argmax(centre) if held.centre is None else 0].set(True)
    reach = jnp.where(pinned, 0, jnp.inf).astype(unit.dtype)
    box = newton.Box(
        lower=jnp.append(-reach, 0),
        upper=jnp.append(reach, largest),
        max_step=jnp.append(jnp.full_like(reach, data.centre_step), 1),
    )
    unidentified = unidentified & (held.dispersion is None)
    status = (
        flag(unidentified, Status.UNIDENTIFIED)
        | flag(size == 0, Status.NO_DATA)
        | flag(invalid, Status.INVALID)
    )
    size = lax.stop_gradient(jnp.where(size > 0, size, 1))
    return DispersionObjective(
        data, weights, size, box, status, jnp.minimum(top, largest), Chart(origin, unit), held, [], options
    )
