"""A normal vector under one of a mixture's many normal components."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes import distributions, likelihoods
from jaxbayes.core.precision import epsilon
from jaxbayes.inference.engines.conjugate import NormalVectorPosterior
from jaxbayes.numerics import unrolled
from jaxbayes.numerics.covariance import diagonal_matrix, independent
from jaxbayes.numerics.elementary import log, safe_sqrt
from jaxbayes.numerics.linear import diagonal, restrict
from jaxbayes.numerics.special import LOG_2PI
from jaxbayes.numerics.tails import Sides


class VectorComponent(NormalVectorPosterior):
    """Its marginal is finite even where both covariances are singular, so that components compare."""

    @property
    def invalid(self) -> jax.Array:
        # The mixture marks its invalid rows itself, and each check of a covariance is slow to compile.
        return jnp.zeros(self.batch_shape, bool)

    def _valid(self) -> tuple[likelihoods.MultivariateNormal, jax.Array, jax.Array]:
        return self.data.only(self.data.usable), self.prior.loc, self.prior.covariance

    def _log_marginal(self) -> jax.Array:
        data, loc, covariance = self._regular()
        return data.log_marginal(loc, covariance)

    def _regular(self) -> tuple[likelihoods.MultivariateNormal, jax.Array, jax.Array]:
        """The inputs, with a trace of noise in each direction that has none."""
        data, loc, covariance = self._valid()
        seen = data.observed
        noise = restrict(data.covariance, seen)
        size = jnp.where(seen, diagonal(noise) + data._residual(loc[:1]) ** 2, 0).sum(axis=-1)
        trace = lax.stop_gradient(epsilon(noise) ** 0.75 * jnp.where(size > 0, size, 1))
        noise += diagonal_matrix(jnp.where(independent(noise), 0, trace[..., None]))
        return data.replace(covariance=noise), loc, covariance


class SmallVectorComponent(VectorComponent):
    """The same, entry by entry, and without the posterior's covariances unless they are needed."""

    @property
    def distribution(self) -> "SmallVectorComponent":
        return self

    def _reduced(self, *, moments: bool) -> tuple[unrolled.Entries, list[jax.Array], list[jax.Array]]:
        """The marginal covariance T eliminated from [residual, prior's columns, noise's columns].

        For any two such columns, a·T⁻¹b is then the sum of their products over the pivots.
        """
        data, loc, covariance = self._regular()
        seen, estimate, loc = (_apart(x, 1) for x in (data.observed, jnp.nan_to_num(data.estimate), loc))
        noise, prior = _apart(data.covariance, 2), _apart(covariance, 2)
        outcomes, rows = range(len(seen)), []
        for i in outcomes:
            known = [jnp.where(seen[i], prior[i, j], 0) for j in outcomes]
            total = [noise[i, j] + jnp.where(seen[j], known[j], 0) for j in outcomes]
            rest = [jnp.where(seen[j], noise[i, j], -known[j]) for j in outcomes]
            rows.append([*total, jnp.where(seen[i], estimate[i] - loc[i], 0), *(known + rest) * moments])
        inverses = unrolled.eliminate(rows)
        unseen = [jnp.where(seen[j], 0, prior[j, j]) for j in outcomes]
        return [row[len(rows) :] for row in rows], inverses, unseen

    def _log_marginal(self) -> jax.Array:
        rows, inverses, _ = self._reduced(moments=False)
        distance = sum(row[0] ** 2 * inverse for row, inverse in zip(rows, inverses, strict=True))
        # A product of pivots would overflow in single precision.
        logs = log(math.prod(inverses)) if inverses[0].dtype == jnp.float64 else sum(map(log, inverses))
        return (logs - distance - self.data.observed.sum(axis=-1).astype(inverses[0].dtype) * LOG_2PI) / 2

    def _moments(self) -> tuple[jax.Array, jax.Array]:
        rows, inverses, unseen = self._reduced(moments=True)
        size = len(rows)

        def inner(a: int, b: int) -> jax.Array:
            return sum(row[a] * inverse * row[b] for row, inverse in zip(rows, inverses, strict=True))  # type: ignore[return-value]

        shift = _together([inner(1 + j, 0) for j in range(size)])
        variance = _together([unseen[j] + inner(1 + j, 1 + size + j) for j in range(size)])
        exact = self.data.observed & (diagonal(self.data.covariance) == 0)
        mean = jnp.where(exact, self.data.estimate, self.prior.loc + shift)
        return mean, jnp.where(exact, 0, jnp.maximum(variance, 0))

    def _mean(self) -> jax.Array:
        return self._moments()[0]

    def _variance(self) -> jax.Array:
        return self._moments()[1]

    def _marginals(self) -> distributions.Normal:
        mean, variance = self._moments()
        return distributions.Normal.unchecked(loc=mean, scale=safe_sqrt(variance))

    def _cdf(self, value: jax.Array) -> jax.Array:
        return self._marginals()._cdf(value)

    def _sides(self, value: jax.Array) -> Sides:
        return self._marginals()._sides(value)


def _together(entries: list[jax.Array]) -> jax.Array:
    """A vector. The division makes XLA compute each entry in a loop of its own, which vectorises."""
    return jnp.stack([x / (1 + 0 * x) for x in entries], axis=-1)


def _apart(array: jax.Array, event_ndim: int) -> jax.Array:
    """The event axes first. Stored so, each entry is contiguous, and loops over the rows vectorise."""
    return lax.optimization_barrier(jnp.moveaxis(array, range(-event_ndim, 0), range(event_ndim)))
