"""The quadrature engine: any scalar likelihood with any scalar prior density."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes import distributions, likelihoods
from jaxbayes.distributions import Distribution
from jaxbayes.inference.horseshoe_rule import horseshoe_rule
from jaxbayes.inference.posterior import Posterior
from jaxbayes.numerics.blocks import map_rows
from jaxbayes.numerics.precision import compiled
from jaxbayes.numerics.pytree import map_numbers
from jaxbayes.numerics.quadrature import summaries
from jaxbayes.numerics.quadrature.integrand import Factor
from jaxbayes.numerics.quadrature.summaries import Moments
from jaxbayes.numerics.rows import flatten, per_event
from jaxbayes.numerics.status import Status, flag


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
        return self.replace(moments=_integrate(self))

    @compiled
    def marginal_alone(self) -> tuple[jax.Array, jax.Array]:
        found = self._integrate(order=0)
        return found.log_integral, jnp.where(self.invalid, 0, _accuracy(found))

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

    def _log_evidence(self, found: jax.Array) -> jax.Array:
        """The log marginal of all the data, from the integral."""
        pinned = self._pinned()
        # The other rows may sit on a pole here, and their NaN derivatives must not get through.
        gated = map_numbers(
            lambda x, ndim: jnp.where(per_event(pinned.rows, ndim), x, lax.stop_gradient(x)),
            (self, pinned.value),
        )
        constant = sum(data.log_constant for data in self._history()[1])
        return jnp.where(pinned.rows, gated[0]._log_joint(gated[1]), found + constant)

    def _integrate(self, order: int) -> Moments:
        shape, pinned = self.batch_shape, self._pinned()
        found = self._raw_moments(order)
        log_marginal = self._log_evidence(found.log_integral)
        if isinstance(self.prior, QuadraturePosterior):
            log_marginal -= self.prior._log_evidence(self.prior._raw_moments(0).log_integral)
        results = Moments(
            jnp.where(self.data.absent, 0, log_marginal),
            jnp.where(pinned.rows, pinned.value, found.mean),
            jnp.where(pinned.rows, 0, found.variance),
            jnp.where(pinned.rows, 0, found.error),
        )
        return jax.tree.map(lambda x: jnp.broadcast_to(self._unless_invalid(x), shape), results)

    def _raw_moments(self, order: int) -> Moments:
        shape = self.batch_shape
        shortcut = isinstance(self.prior, distributions.Horseshoe) and isinstance(
            self.data, likelihoods.Normal
        )
        factors = flatten(self._inputs(), shape, keep_shared=True)._factors()
        found = summaries.moments(factors, self.support, order, horseshoe_rule if shortcut else None)
        return jax.tree.map(lambda x: x.reshape(shape), found)

    def _on_line(
        self, summary: Callable[[tuple[Factor, ...], jax.Array], jax.Array], argument: jax.Array
    ) -> jax.Array:
        return map_rows(lambda rows: summary(rows[0]._factors(), rows[1]), (self._inputs(), argument), 16)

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
        density = self._log_joint(value) - self._log_evidence(self._raw_moments(0).log_integral)
        return jnp.where(pinned.rows, jnp.where(value == pinned.value, jnp.inf, -jnp.inf), density)

    def _cdf(self, value: jax.Array) -> jax.Array:
        pinned = self._pinned()
        return jnp.where(
            pinned.rows, value >= pinned.value, self._on_line(summaries.cdf, self.support.to_line(value))
        )

    def _quantile(self, probability: jax.Array) -> jax.Array:
        pinned = self._pinned()
        return jnp.where(
            pinned.rows, pinned.value, self.support.from_line(self._on_line(summaries.quantile, probability))
        )


def _accuracy(moments: Moments) -> jax.Array:
    return flag(~(moments.error <= summaries.tolerance(moments.error)), Status.INACCURATE)


@compiled
def _integrate(posterior: QuadraturePosterior) -> Moments:
    return posterior._integrate(order=2)
