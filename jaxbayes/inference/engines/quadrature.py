"""The quadrature engine: any scalar likelihood with any scalar prior density."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jaxbayes import likelihoods
from jaxbayes.core import xp
from jaxbayes.core.blocks import block_size
from jaxbayes.core.kernels import kernel
from jaxbayes.core.layout import flatten, per_event
from jaxbayes.core.precision import public
from jaxbayes.core.programs import FEW_ROWS
from jaxbayes.core.records import batch_shape, map_numbers, on_host
from jaxbayes.core.status import Status, flag
from jaxbayes.core.summaries import all_use_xp, uses_xp
from jaxbayes.distributions import Distribution
from jaxbayes.distributions.location_scale import LocationScale
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.inference.engines.shared_quantiles import interpolated_quantiles
from jaxbayes.numerics.quadrature import summaries
from jaxbayes.numerics.quadrature.driver import SWEEP_ONLY
from jaxbayes.numerics.quadrature.integrand import Factor, Integrand
from jaxbayes.numerics.quadrature.summaries import Integral
from jaxbayes.numerics.support import REAL, Support
from jaxbayes.numerics.tails import Sides

_LONG_ROW = 32  # observations; each may be a kink, and in NumPy each panel costs a millisecond


class _Pinned(NamedTuple):
    """The rows whose posterior is a point mass, because the prior is one or an observation is exact."""

    by_prior: jax.Array
    by_data: jax.Array
    value: jax.Array

    @property
    def rows(self) -> jax.Array:
        return self.by_prior | self.by_data


@uses_xp
class QuadraturePosterior(Posterior):
    """A posterior that is known through integrals of the prior times the likelihood."""

    moments: Integral
    """One integration gives them all, so they are computed together, by `completed`."""

    calls_kernels: ClassVar[bool] = True

    documented = "error"

    @property
    def approximate(self) -> bool:
        return True

    @property
    def error(self) -> jax.Array:
        """Each row's estimated relative error from quadrature, in the marginal or the variance."""
        return self.moments.error

    def completed(self) -> QuadraturePosterior:
        return self.replace(moments=_moments(self._inputs()))

    def marginal_alone(self) -> tuple[jax.Array, jax.Array]:
        return _marginal(self._inputs())

    @public
    def moments_on_line(self) -> tuple[jax.Array, jax.Array]:
        """The mean and variance of the log or the logit of a parameter that is bounded."""
        return _moments_on_line(self._inputs())

    def _inputs(self) -> QuadraturePosterior:
        earlier = self.prior._inputs() if isinstance(self.prior, QuadraturePosterior) else self.prior
        return self.replace(prior=earlier, fit_status=None, moments=None)

    def _history(self) -> tuple[Distribution, list[likelihoods.Likelihood]]:
        """The first prior, and all the data that have updated it."""
        if not isinstance(self.prior, QuadraturePosterior):
            return self.prior, [self.data]
        prior, earlier = self.prior._history()
        return prior, [*earlier, self.data]

    def _factors(self) -> tuple[Factor, ...]:
        """Of a posterior whose rows are flat."""
        prior, batches = self._history()
        return prior.factor(), *(data.factor(prior.support) for data in batches)

    def _pinned(self) -> _Pinned:
        prior, batches = self._history()
        by_prior, value = prior.point_mass()
        by_data: Any = np.False_
        for data in batches:
            if isinstance(data, likelihoods.Normal):
                by_data, value = by_data | data.exact, xp.where(data.exact, data.estimate, value)
        return _Pinned(by_prior, by_data, value)

    def _integral(self, order: int, unwanted: jax.Array | None) -> Integral:
        """Of the first prior times all the likelihoods. It may be anything in a pinned or invalid row."""
        return self._by_general_rule(order, unwanted, self.support)

    def _by_general_rule(self, order: int, unwanted: jax.Array | None, support: Support) -> Integral:
        shape = self.batch_shape
        factors = flatten(self, shape, keep_shared=True)._factors()
        if unwanted is not None:
            unwanted = xp.broadcast_to(unwanted, shape).reshape(1, -1)
        integrand = Integrand(factors, order, support, unwanted=unwanted)
        return jax.tree.map(lambda x: x.reshape(shape), summaries.moments(integrand))

    def _log_sides(self, value: jax.Array) -> Sides:
        """`_sides`, which may be anything in a pinned or invalid row."""
        return Sides.of(*summaries.shares(QuadraturePosterior._factors, self, self.support.to_line(value)))

    def _log_joint(self, value: jax.Array) -> jax.Array:
        """The log of the prior times the likelihood, less the parts that pin the value."""
        prior, batches = self._history()
        total = xp.where(prior.point_mass()[0], 0, prior.log_prob(value))
        for data in batches:
            pins = data.exact & ~prior.point_mass()[0] if isinstance(data, likelihoods.Normal) else False
            total = total + xp.where(pins, data.log_constant, data.log_prob(value))
        return total

    def _log_evidence(self, log_integral: jax.Array | None = None) -> jax.Array:
        """The log marginal of all the data."""
        found = self._integral(0, None).log_integral if log_integral is None else log_integral
        found, pinned = found + sum(data.log_constant for data in self._history()[1]), self._pinned()
        if on_host(pinned) and not pinned.rows.any():
            return found
        return xp.where(pinned.rows, self._log_joint_if_pinned(pinned), found)

    def _known_log_evidence(self) -> jax.Array:
        """`_log_evidence`, from the integrals that `completed` took."""
        earlier = self.prior._known_log_evidence() if isinstance(self.prior, QuadraturePosterior) else 0
        return self.moments.log_integral + earlier

    def _log_joint_if_pinned(self, pinned: _Pinned) -> jax.Array:
        """The other rows may sit on a pole here, and their NaN derivatives must not get through."""
        gated, value = map_numbers(
            lambda x, ndim: xp.where(per_event(pinned.rows, ndim), x, xp.stop_gradient(x)),
            (self, pinned.value),
        )
        return gated._log_joint(value)

    def _summary(self, order: int, unwanted: jax.Array | None) -> Integral:
        """With the log marginal of the latest data, and with the rules for special rows applied."""
        if 0 in self.batch_shape:
            return Integral(*[xp.zeros_like(jax.tree.leaves(self)[0], shape=self.batch_shape)] * 4)
        found, pinned = self._integral(order, unwanted), self._pinned()
        log_marginal = self._log_evidence(found.log_integral)
        if isinstance(self.prior, QuadraturePosterior):
            log_marginal = log_marginal - self.prior._log_evidence()
        results = Integral(
            xp.where(self.data.absent, 0, log_marginal),
            xp.where(pinned.rows, pinned.value, found.mean),
            xp.where(pinned.rows, 0, found.variance),
            xp.where(pinned.rows, 0, found.error),
        )
        invalid = self.invalid
        return Integral(*(xp.where(invalid, np.nan, x) for x in results))

    def _mean(self) -> jax.Array:
        return self.moments.mean

    def _variance(self) -> jax.Array:
        return self.moments.variance

    def _log_marginal(self) -> jax.Array:
        return self.moments.log_integral

    def _status(self) -> jax.Array:
        undefined = flag(~xp.isfinite(self.moments.variance), Status.NO_MOMENT)
        return flag(self._pinned().by_prior, Status.BOUNDARY) | undefined | _accuracy(self.moments)

    def _log_prob(self, value: jax.Array) -> jax.Array:
        return _log_prob(self._inputs(), value, self._known_log_evidence())

    def _cdf(self, value: jax.Array) -> jax.Array:
        return xp.minimum(self._sides(value).cdf, 1)

    def _sides(self, value: jax.Array) -> Sides:
        return _sides(self._inputs(), value)

    def _quantile(self, probability: jax.Array) -> jax.Array:
        return _quantile(self._inputs(), probability)

    def _quantiles(self, probabilities: jax.Array) -> jax.Array:
        return xp.stack(_several_quantiles(self._inputs(), *probabilities))

    def _shared_quantiles(self, probabilities: np.ndarray) -> Any:
        return interpolated_quantiles(self, probabilities) if self.support == REAL else None


class SpecialPairPosterior(QuadraturePosterior):
    """One observation under a built-in prior, with formulas of its own for `_integral` and `_log_sides`."""

    prior: LocationScale

    def _prior_if_absent(self, found: Integral, order: int) -> Integral:
        absent, zero = self.data.absent, xp.zeros_like(found.error)
        prior = (self.prior._mean(), self.prior._variance()) if order else (zero, zero)
        return Integral(*(xp.where(absent, *pair) for pair in zip((zero, *prior, zero), found, strict=True)))

    def _prior_sides_if_absent(self, found: Sides, value: jax.Array) -> Sides:
        pairs = zip(self.prior._sides(value), found, strict=True)
        return Sides(*(xp.where(self.data.absent, *pair) for pair in pairs))

    def _log_joint_if_pinned(self, pinned: _Pinned) -> jax.Array:
        prior = self.prior.harmless()  # whose only pole is at its loc
        return self._log_joint(xp.where(pinned.rows, pinned.value, prior.loc + prior.scale))


def _is_large(count: int, cells: int) -> bool:
    return count > FEW_ROWS or count * cells > 16 * FEW_ROWS


def _blocks(count: int, cells: int, skips_filler: bool) -> int:
    """The rows in a kernel's block."""
    if not _is_large(count, cells):
        return block_size(SWEEP_ONLY // 2, 4 * cells)
    # Where filling it is free, a block is many of the rules' own, so that its hard rows can share one.
    least = min(2**15, 2**19 // cells) if skips_filler else 0
    return max(least, block_size(2**22, max(cells, 16)))


def _by_rows[T](function: Callable[..., T], skips_filler: bool = False) -> Callable[..., T]:
    """For a function of a posterior's inputs and of values for its rows.

    Few host rows go through NumPy if their classes allow it, and other host rows through a kernel. A
    function that `skips_filler` is then also told which rows merely fill up the block.
    """

    def on_block(index: Any, *rows: Any) -> T:
        filler = xp.concatenate([np.zeros(1, bool), index[1:] == index[:-1]])
        return function(*rows, filler) if skips_filler else function(*rows)

    on_block.__name__ = function.__name__
    on_device = jax.jit(function)

    @functools.cache
    def in_blocks(cells: int) -> Callable[..., T]:  # a kernel would take a single row's cells as shared
        return kernel(on_block, blocks=lambda count, _: _blocks(count, cells, skips_filler))

    @functools.wraps(function)
    def call(posterior: QuadraturePosterior, *values: jax.Array) -> T:
        if not on_host((posterior, values)):
            return on_device(posterior, *values)
        count = math.prod(shape := batch_shape((posterior, *values)))
        cells = max(
            x.shape[-1] if x.ndim > len(posterior.batch_shape) else 1 for x in jax.tree.leaves(posterior.data)
        )
        # The densities of bounded parameters are kernels, which would be called anew for every panel.
        is_plain = posterior.support == REAL and all_use_xp(posterior)
        if is_plain and cells <= _LONG_ROW and not _is_large(count, cells):
            return function(posterior, *values)
        return in_blocks(cells)(np.arange(count, dtype=float).reshape(shape), posterior, *values)

    return call


def _accuracy(found: Integral) -> jax.Array:
    return flag(~(found.error <= summaries.tolerance(found.error)), Status.INACCURATE)


@public
@functools.partial(_by_rows, skips_filler=True)
def _moments(posterior: QuadraturePosterior, filler: jax.Array | None = None) -> Integral:
    return posterior._summary(2, filler)


@public
@functools.partial(_by_rows, skips_filler=True)
def _marginal(posterior: QuadraturePosterior, filler: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
    absent = posterior.data.absent
    found = posterior._summary(0, absent if filler is None else absent | filler)
    return found.log_integral, xp.where(posterior.invalid, 0, _accuracy(found))


@_by_rows
def _moments_on_line(posterior: QuadraturePosterior) -> tuple[jax.Array, jax.Array]:
    found, pinned = posterior._by_general_rule(2, None, REAL), posterior._pinned()
    mean = xp.where(pinned.rows, posterior.support.to_line(pinned.value), found.mean)
    return posterior._unless_invalid(mean), posterior._unless_invalid(
        xp.where(pinned.rows, 0, found.variance)
    )


@_by_rows
def _log_prob(posterior: QuadraturePosterior, value: jax.Array, log_evidence: jax.Array) -> jax.Array:
    pinned, density = posterior._pinned(), posterior._log_joint(value) - log_evidence
    return xp.where(
        pinned.rows, xp.where(value == pinned.value, xp.full_like(density, np.inf), -np.inf), density
    )


@_by_rows
def _sides(posterior: QuadraturePosterior, value: jax.Array) -> Sides:
    pinned = posterior._pinned()
    return posterior._log_sides(value).pinned(pinned.rows, pinned.value - value)


def _find_quantile(posterior: QuadraturePosterior, probability: jax.Array) -> jax.Array:
    pinned, on_line = (
        posterior._pinned(),
        summaries.quantile(QuadraturePosterior._factors, posterior, probability),
    )
    return xp.where(pinned.rows, pinned.value, posterior.support.from_line(on_line))


_quantile = _by_rows(_find_quantile)


@_by_rows
def _several_quantiles(posterior: QuadraturePosterior, *probabilities: jax.Array) -> tuple[jax.Array, ...]:
    """They share one sweep."""
    return tuple(_find_quantile(posterior, xp.stack(probabilities)))
