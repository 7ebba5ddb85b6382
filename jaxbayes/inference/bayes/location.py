"""The hierarchy of a location-scale prior that needs quadrature, and perhaps of the noise's scale."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.kernels import kernel
from jaxbayes.core.layout import flatten, per_event
from jaxbayes.core.loops import branch
from jaxbayes.core.precision import epsilon
from jaxbayes.core.programs import jit_on_device, to_host
from jaxbayes.core.records import Node, map_numbers
from jaxbayes.distributions import Distribution
from jaxbayes.inference.bayes.hierarchy import Hierarchy, Hyperprior, log_standard_normal
from jaxbayes.inference.engines.choose import uncomputed_posterior
from jaxbayes.inference.marginal.location import LocationParametrisation
from jaxbayes.inference.marginal.objective import Objective
from jaxbayes.numerics import newton
from jaxbayes.numerics.covariance import eigh
from jaxbayes.numerics.elementary import ratio, softplus
from jaxbayes.numerics.linear import matmul
from jaxbayes.numerics.special import LOG_2PI

type Values = dict[str, jax.Array]

_NOISE_SD = 30.0  # of the log of the noise's scale: as good as flat, but proper


class Quadratic(Node):
    """What stands in for the log likelihood of many rows: its expansion at the maximum."""

    peak: jax.Array
    local: newton.Expansion
    """Of minus the log likelihood."""

    @classmethod
    def at(cls, objective: Objective, found: newton.Minimum) -> Quadratic:
        """At a bound the Hessian need not be positive, so a coordinate there keeps only its own curvature."""
        value, gradient, hessian = objective.expand(found.point).scaled(objective.parametrisation.size)
        kept = (found.free[:, None] & found.free[None]) | np.eye(len(gradient), dtype=bool)
        bends, axes = eigh(xp.where(kept, hessian, 0))
        hessian = matmul(axes * xp.maximum(bends, 0)[None], axes.T)
        return cls(found.point, newton.Expansion(value, xp.where(found.free, 0, gradient), hessian))

    def log_ratio(self, points: jax.Array) -> jax.Array:
        """The log likelihood at points on the last axis, less that at the maximum."""
        return -self.local._replace(value=0 * self.local.value).polynomial(self.peak)(points)


class LocationHierarchy(Hierarchy):
    """The coordinates are the free ones among the shapes' logs or logits, the loc, the log of the noise's
    scale, and log scale².
    """

    parametrisation: LocationParametrisation
    mean_error: jax.Array
    """The mean, over the rows, of roughly their standard error. A prior of this scale has a Z of a half."""

    is_sparse: ClassVar[bool] = True

    @classmethod
    def of(cls, objective: Objective[LocationParametrisation], hyperprior: Hyperprior) -> LocationHierarchy:
        """Find the scale of the default hyperprior."""
        return cls(objective.parametrisation, objective, hyperprior, to_host(_mean_error(objective)))

    @property
    def names(self) -> list[str]:
        """The free parameters, with the scale last."""
        return sorted(self.parametrisation.free, key=lambda name: name == "scale")

    @property
    def has_spread(self) -> bool:
        return "scale" in self.names

    @property
    def laplace(self) -> bool:
        return True

    @property
    def max_step(self) -> jax.Array:
        return xp.ones_like(self.mean_error, shape=len(self.names) - 1)

    def parameters(self, inner: jax.Array, t: jax.Array) -> Values:
        return self._transform(inner, t)[0]

    def spread(self, t: jax.Array) -> jax.Array:
        return self.parameters(t[..., None] * 0 * self.max_step, t)[self.names[-1]]

    def priors(self, inner: jax.Array, t: jax.Array) -> Distribution:
        return self.prior_with(self.parameters(inner, t))

    def prior_with(self, values: Values) -> Distribution:
        """The prior at one axis of nodes, which becomes its last batch axis."""
        model, nodes = self.parametrisation, next(iter(values.values())).shape
        model = model.replace(template=map_numbers(lambda x, _: x[..., None], model.template))
        prior = _with_values(model, values)
        return map_numbers(lambda x, _: xp.broadcast_to(x, np.broadcast_shapes(x.shape, nodes)), prior)

    def log_joint(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        def joint() -> jax.Array:
            values, log_volume = self._transform(inner, t)
            return self._log_likelihood(values) + self._log_hyperprior(values) + log_volume

        return branch(self.is_void, lambda: log_standard_normal(inner, t), joint)

    def expand(self, inner: jax.Array, t: jax.Array) -> newton.Expansion:
        """Steps of about half an sd see past kinks, and longer ones past the bumps of a sharp prior."""
        length = 1.0 if self.parametrisation.has_cauchy_tails else 0.3
        step = xp.clip(length * xp.rsqrt(self.parametrisation.size), epsilon(t) ** 0.25, 0.5)
        return newton.differences(lambda x: -self.log_joint(x, t[..., None] + 0 * x[..., 0]), inner, step)

    def _transform(self, inner: jax.Array, t: jax.Array) -> tuple[Values, jax.Array]:
        """The free parameters, and the log of the volume that a unit of the coordinates has in them."""
        model = xp.stop_gradient(self.parametrisation)
        start = model.template.parameters()
        values, log_volume = {}, xp.zeros_like(t)
        for name, x in zip(self.names, [*xp.moveaxis(inner, -1, 0), t], strict=True):
            if name == "loc":  # whose sd grows with the scale
                unit = model.spread * (xp.exp(softplus(t) / 2) if self.has_spread else 1)
                values[name], log_stretch = start[name] + x * unit, xp.log(unit)
            elif name == "scale":
                values[name] = model.spread * xp.exp(x / 2)
                log_stretch = xp.log(values[name] / 2)
            elif name == "noise_scale":  # which keeps to the bounds of a plug-in fit
                place = model.names.index(name)
                x, log_stretch = (
                    xp.clip(x, model.box.lower[place], model.box.upper[place]),
                    _log_noise_density(x, model, place),
                )
                values[name] = model.noise_start * xp.exp(x)
            else:
                values[name] = (support := model.shapes[name].support).move(start[name], x)
                log_stretch = support.log_stretch(values[name])
            log_volume = log_volume + log_stretch
        return values, log_volume

    def _log_likelihood(self, values: Values) -> jax.Array:
        if isinstance(self.likelihood, Quadratic):
            return self.likelihood.log_ratio(self.parametrisation.point_of(values))
        return self.likelihood.sum(_block_log_likelihood, self.parametrisation, values, compiled=False)

    def _log_hyperprior(self, values: Values) -> Any:
        """Of the prior's free parameters."""
        model = self.parametrisation
        if self.hyperprior.function is not None:
            return _log_own_density(values, model=model, function=self.hyperprior.function)
        total = sum(x.log_hyperprior(values[name]) for name, x in model.shapes.items() if name in values)
        if not self.has_spread:
            return total
        scale, error = values["scale"], self.mean_error * _noise_factor(model, values)
        return total + self.hyperprior.log_density(scale, 2 * xp.log(scale / error)) - xp.log(scale / 2)


def _log_noise_density(offset: jax.Array, model: LocationParametrisation, place: int) -> jax.Array:
    """Where the data leave the noise as given, its coordinate is idle, and a standard normal will do."""
    sd = xp.where(model.box.lower[place] < model.box.upper[place], _NOISE_SD, xp.ones_like(model.size))
    return -((offset / sd) ** 2 + LOG_2PI) / 2 - xp.log(sd)


def _noise_factor(model: LocationParametrisation, values: Values) -> Any:
    return values["noise_scale"] / model.noise_start if "noise_scale" in values else 1.0


def _with_values(model: LocationParametrisation, values: Values) -> Distribution:
    return model.template_with(**{name: x for name, x in values.items() if name != "noise_scale"})


def _at_start(data: Any, model: LocationParametrisation) -> Any:
    return data.with_noise_scale(model.noise_start if "noise_scale" in model.free else None)


def _block_log_likelihood(
    data: Any, counts: jax.Array, model: LocationParametrisation, values: Values
) -> jax.Array:
    """The nodes' axes are in front of the rows'."""
    values = {name: per_event(x, counts.ndim) for name, x in values.items()}
    data = _at_start(data.only(counts != 0), model)
    if "noise_scale" in values:
        data = data.with_noise_times(_noise_factor(model, values))
    logs = uncomputed_posterior(data, _with_values(model, values)).marginal_alone()[0]
    return (counts * xp.where(counts != 0, logs, 0)).sum(axis=tuple(range(-counts.ndim, 0)))


def _own_density(values: Values, *, model: LocationParametrisation, function: Any) -> jax.Array:
    def at(*node: jax.Array) -> jax.Array:
        return function(_with_values(model, dict(zip(values, node, strict=True))))

    return jnp.vectorize(at)(*values.values())


_log_own_density = kernel(_own_density, ("function",))


@jit_on_device
def _mean_error(objective: Objective[LocationParametrisation]) -> jax.Array:
    model = objective.parametrisation
    counts = objective.rows.counts.ravel()
    data = _at_start(objective.rows.columns, model)
    widths = flatten(data, objective.rows.counts.shape).factor(model.template.support).landmarks()[1]
    errors = xp.rsqrt(xp.sum(xp.where(counts > 0, widths, 1) ** -2, axis=0))
    return ratio(xp.sum(counts * errors), counts.sum(), 1)
