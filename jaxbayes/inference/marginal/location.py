"""The marginal likelihood of a location-scale prior that needs quadrature.

A point holds a coordinate for each free one among the prior's shapes, its loc and the log of the noise's
scale. Last comes a coordinate u for the prior's scale that reaches zero, as in `conjugate`.
"""

import dataclasses
from typing import Any, ClassVar

import jax
import numpy as np

from jaxbayes import distributions, likelihoods
from jaxbayes.core import xp
from jaxbayes.core.blocks import map_blocks
from jaxbayes.core.devices import running_total
from jaxbayes.core.layout import flatten
from jaxbayes.core.loops import branch
from jaxbayes.core.precision import epsilon
from jaxbayes.core.programs import jit_on_device, static_in, to_host
from jaxbayes.core.records import static
from jaxbayes.core.status import Status, flag
from jaxbayes.distributions import Distribution
from jaxbayes.distributions.location_scale import LocationScale, Shape
from jaxbayes.inference.engines.choose import require_quadrature
from jaxbayes.inference.evidence import census, frequencies, log_likelihood, near_host
from jaxbayes.inference.marginal.objective import Objective, Parametrisation
from jaxbayes.inference.marginal.parametric import require_known
from jaxbayes.numerics import newton
from jaxbayes.numerics.elementary import safe_sqrt
from jaxbayes.numerics.linear import matmul
from jaxbayes.numerics.support import Support

_SUMMARISED_ROWS = 255
_HEADROOM = 5.0


class LocationParametrisation(Parametrisation):
    """The free parameters of a prior, and perhaps the scale of the noise."""

    template: Distribution
    """The prior at the start, which holds the fixed parameters."""
    spread: jax.Array
    """The unit of the loc."""
    unit: jax.Array
    """The unit of the scale."""
    noise_start: jax.Array
    free: tuple[str, ...] = static()

    patience: ClassVar[int] = 6
    least_sample: ClassVar[int] = 2**10
    costly_hessian: ClassVar[bool] = True

    @property
    def names(self) -> list[str]:
        """What each coordinate moves."""
        return _coordinate_names(self.free)

    @property
    def shapes(self) -> dict[str, Shape]:
        """What the prior declares."""
        return _base(self.template).shapes

    @property
    def has_cauchy_tails(self) -> bool:
        """Whether the marginal density of a far row is linear in the scale."""
        return _base(self.template).linear_in_scale

    def settled(self, rows: Objective, found: newton.Minimum) -> jax.Array:
        """The floor stands for a scale of zero, unless an outlier makes a point mass less likely."""
        if "scale" not in self.free:
            return found.point

        def refutes_zero() -> jax.Array:
            at_zero = rows.sum(_block_at_zero, self, found.point, compiled=False)
            return (found.point[-1] == 0) & (at_zero < -found.value * self.size - 1)

        lifted = branch(found.point[-1] == 0, refutes_zero, lambda: found.point[-1] < 0)
        is_u = np.arange(len(found.point)) == len(found.point) - 1
        return xp.where(lifted & is_u, epsilon(found.point) ** 2, found.point)

    def block_log_likelihood(self, data: Any, counts: jax.Array, point: jax.Array) -> jax.Array:
        data, prior = data.with_noise_scale(self.noise_scale(point)), self._prior(point, _floor(point))
        return log_likelihood(data, counts, prior, skip=True)

    def expand(self, rows: Objective, point: jax.Array) -> newton.Expansion:
        """The Hessian is from the gradient's changes over short steps, at half the cost of the exact one."""
        moves = [self.names.index(name) for name in self.free]
        directions, step = np.eye(len(point), dtype=point.dtype)[moves], epsilon(point) ** 0.3

        def gradient(block: jax.Array) -> Any:
            return jax.tree.map(lambda x: x[None], self.gradient(rows, block[0]))

        values, gradients = map_blocks(
            gradient, xp.vstack([point, point + step * directions]), len(moves) + 1, 1
        )
        hessian = matmul(directions.T, gradients[1:] - gradients[0]) / step
        return newton.Expansion(values[0], gradients[0], (hessian + hessian.T) / 2)

    def information(self, rows: Objective, point: jax.Array) -> jax.Array:
        return -super().expand(rows, point).hessian

    def prior(self, point: jax.Array) -> Distribution:
        return self._prior(point, xp.where(point[-1] > 0, _floor(point), 0 * point[-1]))

    def noise_scale(self, point: jax.Array) -> jax.Array | None:
        return self.noise_start * xp.exp(point[-2]) if "noise_scale" in self.free else None

    def parameters(self, point: jax.Array) -> dict[str, Any]:
        noise = {"noise_scale": self.noise_scale(point)} if "noise_scale" in self.free else {}
        return self.prior(point).parameters() | noise

    def status_at(self, point: jax.Array) -> jax.Array:
        return self.status | flag(self.prior(point).point_mass()[0].all(), Status.BOUNDARY)

    def template_with(self, **values: jax.Array) -> Distribution:
        """The prior at the start, with other values for some parameters."""
        return _with_base(self.template, _base(self.template).replace(**values))

    def point_of(self, values: dict[str, jax.Array]) -> jax.Array:
        """The points, on the last axis, at which the free parameters have these values."""
        base, zeros = _base(self.template), xp.zeros_like(next(iter(values.values())))

        def coordinate(name: str, value: jax.Array) -> jax.Array:
            if name == "scale":
                return xp.log1p((value / self.unit) ** (1 if base.linear_in_scale else 2))
            if name in base.shapes:
                return base.shapes[name].offset(getattr(base, name), value)
            return (value - base.loc) / self.spread if name == "loc" else xp.log(value / self.noise_start)

        return xp.stack([coordinate(x, values[x]) if x in values else zeros for x in self.names], axis=-1)

    def _prior(self, point: jax.Array, floor: jax.Array | float) -> Distribution:
        base = _base(self.template)
        growth, offsets = xp.expm1(point[-1]) + floor, dict(zip(self.names, point, strict=True))
        values = {
            "loc": base.loc + offsets.get("loc", 0) * self.spread,
            "scale": self.unit * (growth if base.linear_in_scale else safe_sqrt(growth)),
        }
        for name in base.shapes.keys() & offsets:
            values[name] = base.shapes[name].move(getattr(base, name), offsets[name])
        return self.template_with(**{name: values[name] for name in values if name in self.free})


def _block_at_zero(
    data: Any, counts: jax.Array, model: LocationParametrisation, point: jax.Array
) -> jax.Array:
    prior, data = model.prior(point), data.only(counts != 0).with_noise_scale(model.noise_scale(point))
    return (counts * xp.where(counts != 0, data.log_prob(prior.point_mass()[1]), 0)).sum()


def default_start(kind: type[Distribution]) -> Distribution:
    """The instance of a class that has its declared starts, if it has no other fields."""
    fields = {field.name for field in dataclasses.fields(kind)}
    if not issubclass(kind, LocationScale) or fields != set(kind.parameter_ranges):
        raise ValueError(f"to fit a {kind.__name__} prior, pass an instance of it")
    return kind.unchecked(loc=0.0, scale=1.0, **{name: shape.start for name, shape in kind.shapes.items()})


def location_objective(
    data: likelihoods.Likelihood,
    weights: jax.Array | None,
    start: Distribution,
    fixed: tuple[str, ...],
    fit_noise: bool,
) -> Objective[LocationParametrisation]:
    """The objective for the parameters of the start that are not fixed."""
    require_quadrature(data, start)
    names = _base(start).parameter_ranges
    require_known(start, fixed, names)
    free = (*(name for name in names if name not in fixed), *["noise_scale"] * fit_noise)
    dtype = jax.tree.leaves(data)[0].dtype
    inputs: tuple[Any, Any, Any] = near_host(
        (data, weights, jax.tree.map(lambda x: xp.asarray(x, dtype), start))
    )
    model = to_host(_initialise(*inputs, free))
    return Objective.of(model, model.rows(data, weights))


@static_in(jit_on_device, "free")
def _initialise(
    data: likelihoods.Likelihood, weights: jax.Array | None, template: Distribution, free: tuple[str, ...]
) -> LocationParametrisation:
    """Starts and units from the medians of a few rows."""
    size, invalid = census(data, weights)
    base, frozen = _base(template), xp.stop_gradient(data)
    centres, origin, deviation, noise = _outline(frozen, xp.stop_gradient(weights), template.support)

    noise_start, repeated = xp.ones_like(noise), xp.zeros_like(invalid)
    if "noise_scale" in free and isinstance(frozen, likelihoods.Location):
        given = frozen.noise.scale.reshape(())
        noise_start, repeated = _noise_start(centres, given)
        noise = noise * noise_start / given
    noise = xp.where((noise > 0) & (noise < np.inf), noise, 1)

    starts = {"loc": origin} | {
        name: xp.clip(xp.stop_gradient(getattr(base, name)).ravel()[0], *shape.bounds)
        for name, shape in base.shapes.items()
    }
    base = base.replace(**{name: x for name, x in starts.items() if name in free})
    locs = xp.broadcast_to(xp.stop_gradient(base.loc), data.batch_shape).reshape(-1, 1)
    unit, farthest = noise / 2, _greatest(abs(centres - locs))
    top = xp.log1p(1 + (2 * farthest / unit) ** (1 if base.linear_in_scale else 2))

    # One row says nothing of the prior but its loc.
    lone, informed = (size <= 1) & ("loc" in free) & ("scale" in free), ~invalid & (size != 0)
    limits = {
        "loc": (informed, -np.inf, np.inf, 1.0),
        "noise_scale": (informed & repeated, -3 * _HEADROOM, np.inf, 1.0),
        "scale": (informed & ~lone & ("scale" in free), 0.0, top + _HEADROOM, 1.0),
    }
    for name, shape in base.shapes.items():
        low, high = shape.offsets(starts[name])
        limits[name] = informed & ~lone, low, high, (high - low) / 7
    moves, *columns = zip(*(limits[name] for name in _coordinate_names(free)), strict=True)
    lower, upper, max_step = (xp.stack([x + xp.zeros_like(top) for x in column]) for column in columns)
    box = newton.Box(xp.where(xp.stack(moves), lower, 0), xp.where(xp.stack(moves), upper, 0), max_step)

    unidentified = lone | (size == 0) | (("noise_scale" in free) & ~repeated)
    status = flag(unidentified, Status.UNIDENTIFIED) | flag(size == 0, Status.NO_DATA)
    return LocationParametrisation(
        starts=xp.zeros_like(box.lower)[None],
        per_row=bool(template.batch_shape),
        size=xp.stop_gradient(xp.where(size > 0, size, 1)),
        box=box,
        status=status | flag(invalid, Status.INVALID),
        top=xp.minimum(top, box.upper[-1]),
        template=_with_base(template, base),
        spread=noise + deviation,
        unit=unit,
        noise_start=noise_start,
        free=free,
    )


def _coordinate_names(free: tuple[str, ...]) -> list[str]:
    return [*(name for name in free if name != "scale"), "scale"]


def _outline(
    data: likelihoods.Likelihood, weights: jax.Array | None, support: Support
) -> tuple[jax.Array, ...]:
    """Where each row's likelihood peaks; and a few rows' median, absolute deviation and median error."""
    counts = frequencies(data, weights).ravel()
    centres, widths = (x.T for x in flatten(data, data.batch_shape).factor(support).landmarks()[:2])
    centres = xp.where((widths < np.inf) & (counts > 0)[:, None], centres, np.nan)
    peaks, totals = centres, counts
    if len(counts) > _SUMMARISED_ROWS:
        places = (np.arange(_SUMMARISED_ROWS, dtype=counts.dtype) + 0.5) / _SUMMARISED_ROWS * counts.sum()
        chosen = xp.minimum(
            xp.searchsorted(xp.either(np.cumsum, running_total)(counts), places), len(counts) - 1
        )
        peaks, widths, totals = centres[chosen], widths[chosen], xp.ones_like(places)

    def median(values: jax.Array) -> jax.Array:
        """The lower one, which does not depend on the rows' order or form."""
        order = xp.argsort(xp.where(totals > 0, values, np.inf))
        return values[order[xp.argmax(xp.cumsum(totals[order]) >= totals.sum() / 2)]]

    middles = xp.nanmedian(xp.where(xp.isnan(peaks).all(axis=1, keepdims=True), 0, peaks), axis=1)
    origin, errors = median(middles), xp.sum(widths**-2, axis=1) ** -0.5
    return centres, origin, median(abs(middles - origin)), median(errors)


def _noise_start(values: jax.Array, given: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A typical distance between two observations of a row, and whether there is any."""
    seen = ~xp.isnan(values)
    count = xp.cumsum(seen, axis=1)
    first, second = (xp.where(seen & (count == k), values, 0).sum(axis=1) for k in (1, 2))
    differ = (count[:, -1] > 1) & (first != second)
    logs = xp.log(xp.where(differ, abs(first - second), 1))
    typical, widest = (
        xp.exp(logs.sum() / differ.sum(dtype=logs.dtype)),
        _greatest(abs(values - first[:, None])),
    )
    return xp.where(typical > 0, typical, xp.where(widest > 0, widest, given)), widest > 0


def _greatest(sizes: jax.Array) -> jax.Array:
    return xp.where(xp.isnan(sizes), 0, sizes).max()


def _floor(point: jax.Array) -> float:
    """Quadrature cannot differentiate at a scale of zero, so the objective stays this far above it."""
    return 1e-6 if point.dtype == np.float64 else 1e-3


def _base(prior: Any) -> LocationScale:
    return prior.base if isinstance(prior, distributions.Transformed) else prior


def _with_base(prior: Distribution, base: LocationScale) -> Distribution:
    return prior.replace(base=base) if isinstance(prior, distributions.Transformed) else base
