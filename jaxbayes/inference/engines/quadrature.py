"""The quadrature engine: any scalar likelihood with any scalar prior density."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes import distributions, likelihoods
from jaxbayes.core.layout import flatten, per_event
from jaxbayes.core.precision import compiled, public
from jaxbayes.core.programs import jit_with
from jaxbayes.core.records import is_traced, map_numbers, on_host
from jaxbayes.core.status import Status, flag
from jaxbayes.distributions import Distribution
from jaxbayes.inference.engines.horseshoe_rule import horseshoe_rule
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.numerics.quadrature import summaries
from jaxbayes.numerics.quadrature.integrand import Factor, Integrand
from jaxbayes.numerics.quadrature.summaries import Moments
from jaxbayes.numerics.tails import Sides

T = TypeVar("T")

_CHUNK_CELLS = 2**20


class _Pinned(NamedTuple):
    """The rows whose posterior is a point mass, because the prior is one or an observation is exact."""

    by_prior: jax.Array
    by_data: jax.Array
    value: jax.Array

    @property
    def rows(self) -> jax.Array:
        return self.by_prior | self.by_data


class QuadraturePosterior(Posterior):
    """A posterior that is known through integrals of the prior times the likelihood."""

    moments: Moments
    """One integration gives them all, so they are computed together, by `completed`."""

    @property
    def approximate(self) -> bool:
        return True

    @property
    def error(self) -> jax.Array:
        """Each row's estimated relative error from quadrature, in the marginal or the variance."""
        return self.moments.error

    def completed(self) -> "QuadraturePosterior":
        return self.replace(moments=_integrate(self, order=2)[0])

    def marginal_alone(self) -> tuple[jax.Array, jax.Array]:
        found, status = _integrate(self, order=0)
        return found.log_integral, status

    @compiled
    def moments_on_line(self) -> tuple[jax.Array, jax.Array]:
        """The mean and variance of the log or the logit of a parameter that is bounded."""
        found, pinned = summaries.moments(Integrand(self._flat()._factors(), 2)), self._pinned()
        mean, variance = (x.reshape(self.batch_shape) for x in (found.mean, found.variance))
        mean = jnp.where(pinned.rows, self.support.to_line(pinned.value), mean)
        return self._unless_invalid(mean), self._unless_invalid(jnp.where(pinned.rows, 0, variance))

    def _inputs(self) -> "QuadraturePosterior":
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
        by_data = jnp.zeros((), bool)
        for data in batches:
            if isinstance(data, likelihoods.Normal):
                by_data |= data.exact
                value = jnp.where(data.exact, data.estimate, value)
        return _Pinned(by_prior, by_data, value)

    def _log_joint(self, value: jax.Array) -> jax.Array:
        """The log of the prior times the likelihood, less the parts that pin the value."""
        prior, batches = self._history()
        total = jnp.where(prior.point_mass()[0], 0, prior.log_prob(value))
        for data in batches:
            pins = data.exact & ~prior.point_mass()[0] if isinstance(data, likelihoods.Normal) else False
            total += jnp.where(pins, data.log_constant, data.log_prob(value))
        return total

    def _log_evidence(self, found: jax.Array, any_pinned: bool = True) -> jax.Array:
        """The log marginal of all the data, from the integral."""
        found += sum(data.log_constant for data in self._history()[1])
        if not any_pinned:
            return found
        pinned = self._pinned()
        # The other rows may sit on a pole here, and their NaN derivatives must not get through.
        gated = map_numbers(
            lambda x, ndim: jnp.where(per_event(pinned.rows, ndim), x, lax.stop_gradient(x)),
            (self, pinned.value),
        )
        return jnp.where(pinned.rows, gated[0]._log_joint(gated[1]), found)

    def _flat(self) -> "QuadraturePosterior":
        return flatten(self._inputs(), self.batch_shape, keep_shared=True)

    def _integrate(self, order: int) -> tuple[Moments, jax.Array]:
        """Of flat rows. It is compiled in stages, so that an eager call can skip what no row needs."""
        integrand, any_pinned = _prepare(self, order)
        shortcut = isinstance(self.prior, distributions.Horseshoe) and isinstance(
            self.data, likelihoods.Normal
        )
        found = summaries.moments(integrand, horseshoe_rule if shortcut else None)
        return _finish(self, found, is_traced(any_pinned) or bool(any_pinned))

    def _whole_log_evidence(self) -> jax.Array:
        found = summaries.moments(Integrand(self._flat()._factors(), 0, self.support))
        return self._log_evidence(found.log_integral.reshape(self.batch_shape))

    def _shares(self, value: jax.Array) -> tuple[jax.Array, jax.Array]:
        return summaries.shares(QuadraturePosterior._factors, self._inputs(), self.support.to_line(value))

    def _mean(self) -> jax.Array:
        return self.moments.mean

    def _variance(self) -> jax.Array:
        return self.moments.variance

    def _log_marginal(self) -> jax.Array:
        return self.moments.log_integral

    def _status(self) -> jax.Array:
        undefined = flag(~jnp.isfinite(self.moments.variance), Status.NO_MOMENT)
        return flag(self._pinned().by_prior, Status.BOUNDARY) | undefined | _accuracy(self.moments)

    def _log_prob(self, value: jax.Array) -> jax.Array:
        pinned = self._pinned()
        density = self._log_joint(value) - self._whole_log_evidence()
        return jnp.where(pinned.rows, jnp.where(value == pinned.value, jnp.inf, -jnp.inf), density)

    def _cdf(self, value: jax.Array) -> jax.Array:
        pinned = self._pinned()
        return jnp.where(pinned.rows, value >= pinned.value, self._shares(value)[0])

    def _sides(self, value: jax.Array) -> Sides:
        pinned = self._pinned()
        return Sides.of(*self._shares(value)).pinned(pinned.rows, pinned.value - value)

    def _quantile(self, probability: jax.Array) -> jax.Array:
        pinned = self._pinned()
        on_line = summaries.quantile(QuadraturePosterior._factors, self._inputs(), probability)
        return jnp.where(pinned.rows, pinned.value, self.support.from_line(on_line))

    def _quantiles(self, probabilities: jax.Array) -> jax.Array:
        return self._quantile(probabilities)


def _accuracy(moments: Moments) -> jax.Array:
    return flag(~(moments.error <= summaries.tolerance(moments.error)), Status.INACCURATE)


def _integrate(posterior: QuadraturePosterior, order: int) -> tuple[Moments, jax.Array]:
    """The moments, and the flags that concern their accuracy."""

    @public
    def integrate(posterior: QuadraturePosterior) -> tuple[Moments, jax.Array]:
        if 0 in posterior.batch_shape:
            nothing = jnp.zeros(posterior.batch_shape, jax.tree.leaves(posterior.data)[0].dtype)
            return Moments(nothing, nothing, nothing, nothing), nothing.astype(jnp.int32)
        results = _in_chunks(lambda rows: rows._integrate(order), posterior._flat())
        return jax.tree.map(lambda x: x.reshape(posterior.batch_shape), results)

    return integrate(posterior)


def _in_chunks(function: Callable[[QuadraturePosterior], T], rows: QuadraturePosterior) -> T:
    """Take host data a chunk at a time, so that no copy grows with them. Chunks overlap to be equal."""
    if not on_host(rows):
        return function(rows)
    (count,) = rows.batch_shape
    chunks = max(1, min(count, -(-max(x.size for x in jax.tree.leaves(rows)) // _CHUNK_CELLS)))
    size, results = -(-count // chunks), None
    for start in np.minimum(np.arange(chunks) * size, count - size):
        part = slice(start, start + size)
        found = function(jax.tree.map(lambda x, part=part: x if len(x) == 1 else x[part], rows))
        results = results or jax.tree.map(lambda x: np.empty(count, x.dtype), found)
        for whole, values in zip(*map(jax.tree.leaves, (results, found)), strict=True):
            whole[part] = values
    return cast(T, results)


@jit_with("order")
def _prepare(rows: QuadraturePosterior, order: int) -> tuple[Integrand, jax.Array]:
    unwanted = None if order else rows.data.absent[None]
    return Integrand(rows._factors(), order, rows.support, unwanted=unwanted), rows._pinned().rows.any()


@jit_with("any_pinned")
def _finish(rows: QuadraturePosterior, found: Moments, any_pinned: bool) -> tuple[Moments, jax.Array]:
    pinned, log_marginal = rows._pinned(), rows._log_evidence(found.log_integral, any_pinned)
    if isinstance(rows.prior, QuadraturePosterior):
        log_marginal -= rows.prior._whole_log_evidence()
    results = Moments(
        jnp.where(rows.data.absent, 0, log_marginal),
        jnp.where(pinned.rows, pinned.value, found.mean),
        jnp.where(pinned.rows, 0, found.variance),
        jnp.where(pinned.rows, 0, found.error),
    )
    return jax.tree.map(rows._unless_invalid, results), jnp.where(rows.invalid, 0, _accuracy(results))
