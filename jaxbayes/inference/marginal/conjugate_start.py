"""Setting up the objective of a conjugate prior: where to start, and the data's scales."""

import math
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxbayes import likelihoods
from jaxbayes.core import xp
from jaxbayes.core.precision import epsilon
from jaxbayes.core.programs import jit_on_device, static_in, to_host
from jaxbayes.core.rows import Rows
from jaxbayes.core.status import Status, flag
from jaxbayes.distributions import Gamma
from jaxbayes.families.likelihood import Chart, ExponentialLikelihood
from jaxbayes.inference.evidence import fitted_rows, near_host
from jaxbayes.inference.marginal.conjugate import (
    COUNT_MODELS,
    SCALAR_MODELS,
    ConjugateParametrisation,
    Options,
    Scales,
    with_columns,
)
from jaxbayes.inference.marginal.covariates import Basis, Terms
from jaxbayes.inference.marginal.objective import Objective
from jaxbayes.inference.marginal.terms import Columns, PseudoData
from jaxbayes.numerics import newton
from jaxbayes.numerics.elementary import ratio

_HEADROOM = 14.0  # in u: a million times the largest dispersion that the data suggest
_STEEPEST = 8.0  # change in the log of the squared spread, over one sd of a covariate
_LARGEST_WITH_MEAN = 1 - 1e-4


class Fixed(NamedTuple):
    """The hyperparameters that are not fitted: the paper's ψ₂."""

    centre: jax.Array | None = None
    dispersion: jax.Array | None = None


def conjugate_objective(
    data: ExponentialLikelihood, weights: jax.Array | None, fixed: Fixed, restricted: bool, as_conjugate: bool
) -> Objective[ConjugateParametrisation]:
    """The objective without covariates. It starts from the pooled mean."""
    rows, size, invalid = fitted_rows(data, weights)
    origin, centres = fixed.centre, None
    if origin is not None and origin.ndim > len(data.event_shape):
        origin, centres = origin.reshape(-1, *data.event_shape).mean(axis=0), origin
    rows, (origin, dispersion) = with_columns(rows, None, centres), to_host((origin, fixed.dispersion))
    options = Options(restricted, as_conjugate, fixed_centre=origin is not None)
    example = to_host(jax.tree.map(lambda x: x[:1], xp.stop_gradient(rows.columns.data)))

    sums, errors = rows.sum(_totals)
    exposure, total, informative = xp.stop_gradient(sums)
    if origin is None:
        own_total, own_weight = example.statistics()  # which are harmless values if no row counts
        fallback = own_total[0] / own_weight[0] if data.event_shape else data.support.middle
        origin = xp.where(exposure > 0, total / exposure, fallback)
    (sharpest, farthest, varies), largest_rate = rows.max(_extremes, xp.stop_gradient(origin))
    # The likelihood has no features at dispersions below the unit or above the top.
    unit = ratio(0.5, sharpest, 1)
    top = xp.log1p(1 + 4 * farthest / unit)

    unidentified = ~varies.any() | (informative == 0) | ((size <= 1) & (not options.fixed_centre))
    largest = top + _HEADROOM
    if as_conjugate and data.form.extra_weight:
        largest = xp.minimum(largest, xp.log1p(_LARGEST_WITH_MEAN / unit))
    largest = xp.where(unidentified | invalid | (dispersion is not None), 0, largest)
    pinned = (~varies | (exposure == 0) | invalid | options.fixed_centre).reshape(math.prod(data.event_shape))
    if isinstance(data, likelihoods.Multinomial):  # probabilities have one coordinate to spare
        pinned = pinned | (np.arange(len(pinned)) == xp.argmax(origin))
    reach = xp.where(pinned, 0, xp.full_like(unit, np.inf))
    status = flag(unidentified & (dispersion is None), Status.UNIDENTIFIED) | flag(size == 0, Status.NO_DATA)
    model = ConjugateParametrisation(
        size=xp.stop_gradient(xp.where(size > 0, size, 1)),
        **_bounds(reach, xp.full_like(reach, data.centre_step), largest, top),
        status=status | flag(invalid, Status.INVALID),
        per_row=False,
        example=example,
        chart=Chart(origin, unit),
        scales=Scales(exposure, ratio(errors, size, 1), largest_rate, ratio(sums[1], sums[0], 0)),
        centres=near_host(centres),
        fixed_dispersion=dispersion,
        basis=None,
        spread_axes=None,
        pseudo_data=None,
        options=options,
    )
    return Objective.of(model, rows)


def require_regression(data: ExponentialLikelihood, fixed: Fixed | None, terms: Terms, method: str) -> None:
    """Raise unless such a fit can have these covariates."""
    if not isinstance(data, SCALAR_MODELS):
        models = ", ".join(model.__name__ for model in SCALAR_MODELS)
        raise ValueError(f"covariates need a conjugate prior, and data that are one of {models}")
    if not fixed or fixed.centre is not None or (fixed.dispersion is not None and data.form is Gamma):
        raise ValueError("with covariates, only the dispersion can be fixed, and not that of a Gamma")
    if any(term.moves_spread for term in terms) and (
        fixed.dispersion is not None or method not in ("bayes", "ml")
    ):
        raise ValueError("covariates can move the spread only if it is fitted, by bayes or ml")


def with_covariates(
    plain: Objective[ConjugateParametrisation], matrix: jax.Array, terms: Terms
) -> Objective[ConjugateParametrisation]:
    """The objective in which flat, independent covariates move the centre, its log or its logit."""
    model = plain.parametrisation
    matrix, counts = near_host(matrix), xp.stop_gradient(plain.rows.counts)
    design, basis, largest, invalid = design_of(matrix, counts, terms=terms)
    basis, largest, invalid = to_host((basis, largest, invalid))
    basis.require_independent(matrix, counts)
    saturated = (model.size <= design.shape[1]) & (model.fixed_dispersion is None)
    reach = xp.where(invalid, 0, xp.full_like(largest, model.box.upper[0]))
    max_step = model.example.centre_step / xp.maximum(largest, 1)
    # A trace of an event keeps the coefficient of a category that has none finite.
    trace = xp.where(reach[0] > 0, epsilon(reach) ** 0.6, xp.zeros_like(model.size))
    axes = basis.spread_axes() if basis.spread_columns.any() else None
    if axes is not None:  # with few rows, a spread that vanishes for some can gain likelihood without end
        own = xp.ones_like(reach, shape=len(axes))
        reach, max_step = (
            xp.append(reach, xp.where(invalid, 0, _STEEPEST * own)),
            xp.append(max_step, own / 2),
        )
    model = model.replace(
        spread_axes=axes,
        **_bounds(
            reach, max_step, xp.where(saturated | invalid, 0, model.box.upper[-1]), cast(jax.Array, model.top)
        ),
        status=model.status | flag(saturated, Status.UNIDENTIFIED) | flag(invalid, Status.INVALID),
        basis=basis,
        pseudo_data=PseudoData(trace, 0 * trace) if isinstance(model.example, COUNT_MODELS) else None,
    )
    return Objective.of(model, Rows(plain.rows.columns._replace(design=design), plain.rows.counts))


@static_in(jit_on_device, "terms")
def design_of(
    matrix: jax.Array, counts: jax.Array, terms: Terms
) -> tuple[jax.Array, Basis, jax.Array, jax.Array]:
    """The design, its basis, the size of each column, and whether the covariates are unusable."""
    known = xp.isfinite(matrix).all(axis=1)
    basis = Basis.of(xp.stop_gradient(matrix), xp.stop_gradient(xp.where(known, counts, 0)), terms)
    design = basis.design(xp.where(known[:, None], matrix, basis.centre))
    largest = xp.stop_gradient(xp.max(abs(design), axis=0, where=counts[:, None] > 0, initial=1))
    return design, basis, largest, ((counts > 0) & ~known).any() | (basis.redundant.any() & counts.any())


def _bounds(reach: jax.Array, max_step: jax.Array, largest: jax.Array, top: jax.Array) -> dict[str, Any]:
    """The fields that bound a search, from the reach of each offset and the largest u."""
    zero = xp.zeros_like(reach[:1])
    box = newton.Box(
        *(xp.concatenate(parts) for parts in ([-reach, zero], [reach, zero + largest], [max_step, zero + 1]))
    )
    return {"box": box, "starts": xp.zeros_like(box.lower)[None], "top": xp.minimum(top, largest)}


def _totals(columns: Columns, counts: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    """What places the chart, and the sum of the errors, which a hyperprior needs."""
    data = columns.data
    total, weight = data.statistics()
    parts = counts * weight, data.per_event(counts) * total, counts * data.informs_dispersion
    return [x.sum(axis=0) for x in parts], (counts * xp.rsqrt(weight)).sum()


def _extremes(columns: Columns, counts: jax.Array, origin: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    """The largest weight and squared deviation in sds, where the data can vary, and the largest rate."""
    data, centre = (
        columns.data,
        origin[None] if columns.centres is None else xp.stop_gradient(columns.centres),
    )
    (total, weight), used = data.statistics(), data.per_event(counts > 0)
    rate = xp.where(used, (total + 1) / data.per_event(weight), 0)
    total, weight = xp.stop_gradient((total, data.per_event(weight)))
    variance, slope = data.unit_variance_and_slope(centre)
    varies = ~(variance <= 100 * epsilon(variance) * abs(centre * slope))
    precision = xp.where(varies, ratio(1, variance, 0), 0)
    deviation = xp.where(used, abs(total / weight - centre), 0)
    sharpest = xp.where(used, weight, 0) * xp.maximum(1, deviation * abs(slope) * precision)
    return [sharpest.max(), (deviation**2 * precision).max(), varies.any(axis=0)], rate.max()
