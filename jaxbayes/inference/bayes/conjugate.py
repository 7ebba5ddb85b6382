"""The hierarchy of a conjugate prior, with or without covariates."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxbayes import distributions, likelihoods
from jaxbayes.core import xp
from jaxbayes.core.kernels import kernel
from jaxbayes.core.loops import branch
from jaxbayes.core.precision import epsilon
from jaxbayes.core.records import Node, events, map_numbers, on_host
from jaxbayes.distributions import Distribution
from jaxbayes.inference.bayes.hierarchy import (
    MANY_EVENTS,
    Hierarchy,
    Hyperprior,
    log_standard_normal,
    log_volume,
)
from jaxbayes.inference.marginal.conjugate import (
    COUNT_MODELS,
    LINEAR_MODELS,
    SCALAR_MODELS,
    ConjugateParametrisation,
)
from jaxbayes.inference.marginal.objective import Objective
from jaxbayes.inference.marginal.terms import PseudoData, log_information
from jaxbayes.numerics import newton
from jaxbayes.numerics.elementary import ratio, softplus
from jaxbayes.numerics.linear import diagonal, matmul
from jaxbayes.numerics.roots import with_slope
from jaxbayes.numerics.special import LOG_2PI
from jaxbayes.numerics.support import REAL, UNIT

_LEAST_EVENTS = 0.1
_SPREAD_SD = 1.5  # of the change in the log of the squared spread, over one sd of a covariate


class ConjugateHierarchy(Hierarchy):
    """The inner coordinates are the offset of the centre, or the coefficients of a basis."""

    parametrisation: ConjugateParametrisation
    log_weight: jax.Array
    """The log of the weight of a row whose standard error is the mean one, in the chart's unit.

    A geometric mean would follow the most precise rows, and leave the others' intervals too short.
    """
    pseudo_data: PseudoData
    """Jeffreys' prior for a mean of counts. For a rate it is cut off far above the data, to be proper."""

    @classmethod
    def of(cls, objective: Objective[ConjugateParametrisation], hyperprior: Hyperprior) -> ConjugateHierarchy:
        """Find the scales of the default hyperprior."""
        model = objective.parametrisation
        model = model.replace(options=model.options._replace(two_stage=True))
        (origin, unit), scales, data = model.chart, model.scales, model.example
        log_weight = xp.log(unit) - 2 * xp.log(scales.mean_error)
        exposure = ratio(0.25, scales.largest_rate, 0.25) * (data.form is distributions.Gamma)
        pseudo_data = PseudoData(xp.ones_like(unit), exposure)
        if not model.options.fixed_centre and data.support != REAL:
            # With nothing but zeros, the pooled mean is at an end.
            half, (low, high) = 0.5 / (scales.exposure + 1e-30), data.support
            half = xp.minimum(half, 0.5) if data.support == UNIT else half
            origin = xp.where(origin == low, low + half, xp.where(origin == high, high - half, origin))
            model = model.replace(chart=model.chart._replace(origin=origin))
        if model.pseudo_data is not None and hyperprior.function is None:
            model = model.replace(pseudo_data=pseudo_data)
        return cls(model, objective.replace(parametrisation=model), hyperprior, log_weight, pseudo_data)

    @property
    def max_step(self) -> jax.Array:
        return self.parametrisation.box.max_step[: 0 if self.parametrisation.options.fixed_centre else -1]

    @property
    def reach(self) -> float:
        is_log = self.parametrisation.example.support != REAL
        return 0.4 * math.log(np.finfo(self.log_weight.dtype).max) if is_log else math.inf

    @property
    def laplace(self) -> bool:
        model = self.parametrisation
        is_quadratic = model.is_normal and self.hyperprior.function is None and not model.options.fixed_centre
        return is_quadratic or model.basis is not None

    @property
    def has_spread(self) -> bool:
        return self.parametrisation.fixed_dispersion is None

    @property
    def has_free_centre(self) -> bool:
        """Whether the centre of a built-in scalar model is fitted."""
        model = self.parametrisation
        return isinstance(model.example, SCALAR_MODELS) and not model.options.fixed_centre

    @property
    def has_line(self) -> bool:
        """Whether the centre is fitted on the scale of a link: a canonical one, or that of covariates."""
        return self.has_free_centre and (
            self.laplace or isinstance(self.parametrisation.example, LINEAR_MODELS)
        )

    @property
    def extent(self) -> tuple[jax.Array, jax.Array]:
        top: Any = self.parametrisation.top
        return xp.zeros_like(self.log_weight), xp.maximum(top, 2 - self.log_weight)

    def point(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        """The parametrisation's coordinates."""
        if not inner.shape[-1]:
            inner = xp.zeros_like(t, shape=(*t.shape, len(self.parametrisation.box.lower) - 1))
        return xp.concatenate([inner, softplus(t)[..., None]], axis=-1)

    def log_dispersion(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        is_gamma = self.parametrisation.example.form is distributions.Gamma
        return t + inner[..., 0] if is_gamma and inner.shape[-1] else t

    def priors(self, inner: jax.Array, t: jax.Array) -> Distribution:
        model = self.parametrisation
        if model.centres is not None:
            model = model.replace(centres=xp.expand_dims(model.centres, -1 - len(model.example.event_shape)))
        prior = model.prior(self.point(inner, t))

        def for_each_node(array: jax.Array, event_ndim: int) -> jax.Array:
            return xp.broadcast_to(array, np.broadcast_shapes(array.shape, t.shape + (1,) * event_ndim))

        return map_numbers(for_each_node, prior)

    def spread(self, t: jax.Array) -> jax.Array:
        return xp.sqrt(self.parametrisation.squared_spread(self.point(t[..., None][..., :0], t)))

    def parameters(self, inner: jax.Array, t: jax.Array) -> Any:
        model = self.parametrisation
        spread = {"scale" if model.is_normal else "spread": self.spread(t)}
        if model.basis is not None:
            return model.named_coefficients(inner) | spread
        name = "loc" if model.is_normal else "centre" if model.example.form.extra_weight else "mean"
        return ({name: model.hyper(self.point(inner, t)).centre} if inner.shape[-1] else {}) | spread

    def variances(self, covariances: jax.Array) -> Any:
        model = self.parametrisation
        if model.basis is None:
            return {"loc": covariances[..., 0, 0] * model.offset_unit**2} if self.laplace else {}
        identity: Any = np.eye(covariances.shape[-1], dtype=covariances.dtype)
        # With the origin at 0 on the scale of the link, the coefficients are linear in the coordinates.
        chart = model.chart._replace(origin=xp.full_like(model.size, model.example.support.middle))
        turns = model.replace(chart=chart).named_coefficients(identity)
        return {name: (matmul(covariances, turn) * turn).sum(axis=-2) for name, turn in turns.items()}

    def log_joint(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        def joint() -> jax.Array:
            value = self.likelihood.value(self.point(inner, t))
            prior = self._log_hyperprior(inner[..., :1], t) - self._spread_penalty(inner).value
            return prior - self.parametrisation.size * value

        return branch(self.is_void, lambda: log_standard_normal(inner, t), joint)

    def expand(self, inner: jax.Array, t: jax.Array) -> newton.Expansion:
        identity = np.eye(inner.shape[-1], dtype=inner.dtype)

        def by_differences(log_density: Callable[[jax.Array, jax.Array], jax.Array]) -> newton.Expansion:
            """Of minus a function of the first inner coordinate."""
            value, slope, bend = newton.differences(
                lambda x: -log_density(x, t[..., None] + 0 * x[..., 0]), inner[..., :1], epsilon(t) ** 0.25
            )
            return newton.Expansion(value, slope * identity[0], bend * np.outer(identity[0], identity[0]))

        def joint() -> newton.Expansion:
            # Differences need no compiling. They have digits enough for a hyperprior, or to place a grid.
            model = self.parametrisation
            if on_host((self, t)) and t.dtype == np.float64 and not (self.laplace or model.is_normal):
                return by_differences(self.log_joint)
            local = self.likelihood.expand(self.point(inner, t)).without_last().scaled(model.size)
            parts = local, by_differences(self._log_hyperprior), self._spread_penalty(inner)
            return jax.tree.map(lambda a, b, c: a + b + c, *parts)

        def void() -> newton.Expansion:
            return newton.Expansion(-log_standard_normal(inner, t), inner, identity + 0 * inner[..., None])

        return branch(self.is_void, void, joint)

    @property
    def typical_events(self) -> Any:
        """What a typical row expects at the pooled mean. A node's mean could leave a line without a mode."""
        model = self.parametrisation
        if not isinstance(model.example, COUNT_MODELS):
            return MANY_EVENTS
        variance = model.example.unit_variance(model.scales.pooled_mean)
        return xp.maximum(variance, 0) * xp.exp(self.log_weight) / model.chart.unit

    def log_typical_odds(self, inner: jax.Array, t: jax.Array) -> jax.Array:
        """Of the Z that the default hyperprior is on. Its row expects at least a tenth of an event.

        The prior's median shape is about that row's expected count, and a far smaller shape would put nearly
        every group's rate at zero.
        """
        model, log_odds = self.parametrisation, self.log_dispersion(inner, t) + self.log_weight
        if not isinstance(data := model.example, likelihoods.Binomial | likelihoods.Poisson):
            return log_odds
        if inner.shape[-1]:
            log_unit_variance = log_information(data, model.coefficients(inner)[..., 0])
        else:
            variance = data.unit_variance(model.chart.origin)
            log_unit_variance = xp.log(xp.where(variance > 0, variance, 1))
        shortfall = xp.log(_LEAST_EVENTS * model.chart.unit) - log_unit_variance - self.log_weight
        return log_odds + softplus(2 * shortfall) / 2

    def laplace_error(self, rows: Objective, inner: jax.Array, t: jax.Array, covariance: jax.Array) -> Any:
        """What taking the coefficients as normal, with these typical moments, may cost a row in sds."""
        model = self.parametrisation
        if model.spread_axes is not None:  # whose few nodes give no bound
            return np.nan * t
        if model.basis is None or model.is_normal:
            return xp.zeros_like(t)
        return rows.rows.max(_block_laplace_error, model, self.point(inner, t), covariance)

    def _spread_penalty(self, inner: jax.Array) -> newton.Expansion:
        """Minus the log of the normal density of the spread's coefficients, if there are any."""
        is_own = np.arange(inner.shape[-1]) >= self.parametrisation.mean_size
        precisions, constant = (
            (is_own / _SPREAD_SD**2).astype(inner.dtype),
            LOG_2PI / 2 + math.log(_SPREAD_SD),
        )
        value = (precisions * inner**2).sum(axis=-1) / 2 + int(is_own.sum()) * constant
        return newton.Expansion(value, precisions * inner, xp.diag(precisions))

    def _log_hyperprior(self, centre: jax.Array, t: jax.Array) -> jax.Array:
        """The log density of the coordinates, given the first inner one, if any. The others' is flat."""
        model = self.parametrisation
        slopes = (
            0 if model.basis is None else xp.log(model.offset_unit * diagonal(model.basis.rotation)).sum()
        )
        # A fixed dispersion leaves t idle, and any proper density will do for it.
        idle = 0 if self.has_spread else -(t * t + LOG_2PI) / 2
        if self.hyperprior.function is not None:
            return _log_own_density(_Nodes(centre, t), model=self.replace(likelihood=None)) + slopes + idle
        typical = self.log_typical_odds(centre, t), self.typical_events
        spread = self.hyperprior.log_density(self.spread(t), *typical) if self.has_spread else idle
        return xp.asarray(spread) + slopes + (self._log_centre_density(centre) if centre.shape[-1] else 0)

    def _log_centre_density(self, centre: jax.Array) -> jax.Array:
        """Jeffreys' prior. With covariates the rows share it by leverage, and only constants are left."""
        model, data = self.parametrisation, self.parametrisation.example
        if model.is_normal:
            return xp.log(model.offset_unit)
        if not isinstance(data, LINEAR_MODELS):
            is_shared = model.pseudo_data is not None
            return xp.zeros_like(model.size) if is_shared else _log_jeffreys(centre[..., 0], model=model)
        is_gamma = data.form is distributions.Gamma
        constant = (xp.log(math.pi * self.pseudo_data.exposure) / 2 if is_gamma else 0) - math.log(math.pi)
        if model.basis is not None:
            return constant * xp.ones_like(model.size) * model.mean_size
        return constant + self.pseudo_data.log_density(data, model.coefficients(centre)[..., 0])


class _Nodes(Node):
    centre: jax.Array = events(1)
    t: jax.Array


@kernel
def _log_jeffreys(offset: jax.Array, *, model: ConjugateParametrisation) -> jax.Array:
    centre, slope = with_slope(lambda x: model.example.centre_at(model.chart, x))(offset)
    return xp.log(abs(slope)) - xp.log(model.example.unit_variance(centre)) / 2


@kernel
def _log_own_density(nodes: _Nodes, *, model: ConjugateHierarchy) -> jax.Array:
    """A user's density is of the prior's own parameters, or of the one that is not fixed."""
    parametrisation = model.parametrisation

    def prior(free: jax.Array) -> Distribution:
        return parametrisation.prior(model.point(free[:-1], free[-1]))

    def measured(free: jax.Array) -> jax.Array:
        if not model.has_spread:
            return jnp.append(parametrisation.hyper(model.point(free[:-1], free[-1])).centre, free[-1])
        return ravel_pytree(prior(free).parameters())[0] if len(free) > 1 else model.spread(free)

    def at(free: jax.Array) -> jax.Array:
        return model.hyperprior.function(prior(free)) + log_volume(measured, free)

    shape = nodes.batch_shape
    columns = (
        jnp.broadcast_to(nodes.centre, shape + nodes.centre.shape[-1:]),
        jnp.broadcast_to(nodes.t, shape)[..., None],
    )
    return jnp.vectorize(at, signature="(k)->()")(jnp.concatenate(columns, axis=-1))


def _block_laplace_error(
    columns: Any,
    counts: jax.Array,
    model: ConjugateParametrisation,
    point: jax.Array,
    covariance: jax.Array,
) -> jax.Array:
    """A predictor of variance v is off by less than v, in a prior whose link has variance v + s²."""
    data, design, cells = columns.data, columns.design, model.cells(columns, point)
    errors = (matmul(design, covariance) * design).sum(axis=1)
    mean, dispersion = data.hyper_at(cells.chart, cells.offset, cells.dispersion)
    if data.form.extra_weight:  # whose link is the log
        dispersion = ratio(dispersion * data.unit_variance(mean), mean**2, 1)
    else:
        damping = 1 - data.family.variance_coefficients[2] * dispersion
        dispersion = ratio(dispersion / damping, data.unit_variance(mean), 1)
    spreads = xp.minimum(dispersion, 1)
    return xp.where(counts > 0, errors * xp.rsqrt(errors + spreads), 0).max()
