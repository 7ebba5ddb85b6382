"""The marginal likelihood of a location-scale prior that needs quadrature.

A point holds the prior's loc, 1 / df or 1 / power, the log of the noise's scale, and last a
coordinate u for the prior's scale that reaches zero, as in `conjugate`.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes import distributions, likelihoods
from jaxbayes.core import xp
from jaxbayes.core.blocks import map_blocks
from jaxbayes.core.devices import running_total
from jaxbayes.core.layout import flatten
from jaxbayes.core.precision import epsilon
from jaxbayes.core.programs import jit_with, to_host
from jaxbayes.core.records import static
from jaxbayes.core.status import Status, flag
from jaxbayes.distributions import Distribution
from jaxbayes.distributions.location_scale import LocationScale
from jaxbayes.inference.engines.choose import require_quadrature
from jaxbayes.inference.evidence import census, frequencies, log_likelihood
from jaxbayes.inference.marginal.objective import Objective, Parametrisation
from jaxbayes.inference.marginal.parametric import require_known
from jaxbayes.numerics import newton
from jaxbayes.numerics.elementary import safe_sqrt
from jaxbayes.numerics.linear import matmul
from jaxbayes.numerics.support import Support

_SUMMARISED_ROWS = 255
_HEADROOM = 5.0
_INVERSE_SHAPES = {"df": (1e-3, 2.0), "power": (0.1, 4.0)}
_DEFAULT_SHAPES = {"df": 4.0, "power": 1.5}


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

    def block_log_likelihood(self, data: Any, counts: jax.Array, point: jax.Array) -> jax.Array:
        data, prior = data.with_noise_scale(self.noise_scale(point)), self._prior(point, _floor(point))
        return log_likelihood(data, counts, prior, skip=True)

    def expand(self, rows: Objective, point: jax.Array) -> newton.Expansion:
        """The Hessian is from the gradient's changes over short steps, at half the cost of the exact one."""
        moves = [{"loc": 0, "noise_scale": 2, "scale": 3}.get(name, 1) for name in self.free]
        directions, step = np.eye(4, dtype=point.dtype)[moves], epsilon(point) ** 0.3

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
        return self.noise_start * xp.exp(point[2]) if "noise_scale" in self.free else None

    def parameters(self, point: jax.Array) -> dict[str, Any]:
        noise = {"noise_scale": self.noise_scale(point)} if "noise_scale" in self.free else {}
        return self.prior(point).parameters() | noise

    def status_at(self, point: jax.Array) -> jax.Array:
        return self.status | flag(self.prior(point).point_mass()[0].all(), Status.BOUNDARY)

    def template_with(self, **values: jax.Array) -> Distribution:
        """The prior at the start, with other values for some parameters."""
        return _with_base(self.template, _base(self.template).replace(**values))

    def _prior(self, point: jax.Array, floor: jax.Array | float) -> Distribution:
        base = _base(self.template)
        growth = xp.expm1(point[3]) + floor
        values = {
            "loc": base.loc + point[0] * self.spread,
            "scale": self.unit * (growth if _is_spiky(base) else safe_sqrt(growth)),
        }
        values |= {name: 1 / (1 / getattr(base, name) + point[1]) for name in _shape_names(base)}
        return self.template_with(**{name: values[name] for name in values if name in self.free})


def default_start(kind: type[Distribution]) -> Distribution:
    """An instance of a class whose constructor needs only numbers."""
    if issubclass(kind, distributions.Transformed | distributions.Custom | distributions.ScaleMixture):
        raise ValueError(f"to fit a {kind.__name__} prior, pass an instance of it")
    return kind(**{name: value for name, value in _DEFAULT_SHAPES.items() if name in kind.parameter_ranges})


def location_objective(
    data: likelihoods.Likelihood,
    weights: jax.Array | None,
    start: Distribution,
    fixed: tuple[str, ...],
    fit_noise: bool,
) -> Objective:
    """The objective for the parameters of the start that are not fixed."""
    require_quadrature(data, start)
    names = _base(start).parameter_ranges
    require_known(start, fixed, names)
    free = (*(name for name in names if name not in fixed), *["noise_scale"] * fit_noise)
    dtype = jax.tree.leaves(data)[0].dtype
    model = to_host(_initialise(data, weights, jax.tree.map(lambda x: xp.asarray(x, dtype), start), free))
    return Objective.of(model, model.rows(data, weights))


@jit_with("free")
def _initialise(
    data: likelihoods.Likelihood, weights: jax.Array | None, template: Distribution, free: tuple[str, ...]
) -> LocationParametrisation:
    """Starts and units from the medians of a few rows."""
    size, invalid = census(data, weights)
    base, frozen = _base(template), lax.stop_gradient(data)
    centres, middles, noise = _outline(frozen, lax.stop_gradient(weights), template.support)
    origin = jnp.nan_to_num(jnp.median(middles))

    noise_start, repeated = jnp.ones_like(noise), jnp.array(False)
    if "noise_scale" in free and isinstance(frozen, likelihoods.Location):
        given = frozen.noise.scale.reshape(())
        noise_start, repeated = _noise_start(centres, given)
        noise *= noise_start / given
    noise = jnp.where((noise > 0) & (noise < jnp.inf), noise, 1)

    shapes = {name: lax.stop_gradient(getattr(base, name)).ravel()[0] for name in _shape_names(base)}
    base = base.replace(**{name: x for name, x in (shapes | {"loc": origin}).items() if name in free})
    locs = jnp.broadcast_to(lax.stop_gradient(base.loc), data.batch_shape).reshape(-1, 1)
    unit, farthest = noise / 2, jnp.nan_to_num(jnp.nanmax(abs(centres - locs)))
    top = jnp.log1p(1 + (2 * farthest / unit) ** (1 if _is_spiky(base) else 2))

    lone = (size <= 1) & ("loc" in free) & ("scale" in free)
    moves = jnp.array(
        ["loc" in free, any(name in free for name in shapes) & ~lone, repeated, ("scale" in free) & ~lone]
    )
    box = _box(moves & ~invalid & (size != 0), shapes, top)
    unidentified = lone | (size == 0) | (("noise_scale" in free) & ~repeated)
    status = flag(unidentified, Status.UNIDENTIFIED) | flag(size == 0, Status.NO_DATA)
    return LocationParametrisation(
        starts=jnp.zeros_like(box.lower)[None],
        per_row=bool(template.batch_shape),
        size=lax.stop_gradient(jnp.where(size > 0, size, 1)),
        box=box,
        status=status | flag(invalid, Status.INVALID),
        top=jnp.minimum(top, box.upper[-1]),
        template=_with_base(template, base),
        spread=noise + jnp.nan_to_num(jnp.median(abs(middles - origin))),
        unit=unit,
        noise_start=noise_start,
        free=free,
    )


def _outline(
    data: likelihoods.Likelihood, weights: jax.Array | None, support: Support
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Where every row's likelihood peaks, the middles of a few rows, and their median standard error."""
    counts = frequencies(data, weights).ravel()
    centres, widths = (x.T for x in flatten(data, data.batch_shape).factor(support).landmarks()[:2])
    centres = jnp.where((widths < jnp.inf) & (counts > 0)[:, None], centres, jnp.nan)
    places = (jnp.arange(_SUMMARISED_ROWS) + 0.5) / _SUMMARISED_ROWS * counts.sum()
    chosen = jnp.minimum(jnp.searchsorted(running_total(counts), places, method="scan"), len(counts) - 1)
    errors = jnp.sum(widths[chosen] ** -2, axis=1) ** -0.5
    return centres, jnp.nanmedian(centres[chosen], axis=1), jnp.median(errors)


def _box(moves: jax.Array, shapes: dict[str, jax.Array], top: jax.Array) -> newton.Box:
    """The bounds of the coordinates that move. A prior has one shape at most."""
    low, high = [bound - 1 / x for name, x in shapes.items() for bound in _INVERSE_SHAPES[name]] or (0, 0)
    return newton.Box(
        lower=jnp.where(moves, jnp.array([-jnp.inf, low, -_HEADROOM * 3, 0], top.dtype), 0),
        upper=jnp.where(moves, jnp.array([jnp.inf, high, jnp.inf, top + _HEADROOM], top.dtype), 0),
        max_step=jnp.array([1, 0.3, 1, 1], top.dtype),
    )


def _noise_start(values: jax.Array, given: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A typical distance between two observations of a row, and whether there is any."""
    count = jnp.cumsum(~jnp.isnan(values), axis=1)
    first, second = (jnp.nansum(jnp.where(count == k, values, jnp.nan), axis=1) for k in (1, 2))
    gaps = jnp.where((count[:, -1] > 1) & (first != second), abs(first - second), jnp.nan)
    typical = jnp.exp(jnp.nanmean(jnp.log(gaps)))
    widest = jnp.nanmax(jnp.nanmax(values, axis=1) - jnp.nanmin(values, axis=1))
    return jnp.where(typical > 0, typical, jnp.where(widest > 0, widest, given)), widest > 0


def _floor(point: jax.Array) -> float:
    """Quadrature cannot differentiate at a scale of zero, so the objective stays this far above it."""
    return 1e-6 if point.dtype == jnp.float64 else 1e-3


def _base(prior: Any) -> LocationScale:
    return prior.base if isinstance(prior, distributions.Transformed) else prior


def _with_base(prior: Distribution, base: LocationScale) -> Distribution:
    return prior.replace(base=base) if isinstance(prior, distributions.Transformed) else base


def _shape_names(base: LocationScale) -> list[str]:
    return [name for name in _INVERSE_SHAPES if name in base.parameter_ranges]


def _is_spiky(base: LocationScale) -> bool:
    """Whether the likelihood changes in proportion to a small scale, rather than to its square."""
    return isinstance(base, distributions.Cauchy | distributions.Horseshoe)
