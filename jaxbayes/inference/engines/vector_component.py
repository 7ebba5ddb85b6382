"""A normal vector under one of a mixture's many normal components."""

from typing import Self

import jax

from jaxbayes import distributions, likelihoods
from jaxbayes.core import xp
from jaxbayes.core.precision import epsilon
from jaxbayes.inference.engines.conjugate import NormalVectorPosterior
from jaxbayes.numerics.covariance import diagonal_matrix, independent
from jaxbayes.numerics.elementary import safe_sqrt
from jaxbayes.numerics.gaussian import condition
from jaxbayes.numerics.linear import diagonal, restrict
from jaxbayes.numerics.tails import Sides


class VectorComponent(NormalVectorPosterior):
    """Its marginal is finite even where both covariances are singular, so that components compare."""

    @property
    def invalid(self) -> jax.Array:
        # The mixture marks its invalid rows itself, and each check of a covariance is slow to compile.
        return xp.zeros(self.batch_shape, bool)

    @property
    def distribution(self) -> Self:
        return self  # whose summaries need no posterior covariance

    def _valid(self) -> tuple[likelihoods.MultivariateNormal, jax.Array, jax.Array]:
        return self.data.only(self.data.usable), self.prior.loc, self.prior.covariance

    def _regular(self) -> condition:
        """The update, with a trace of noise in each direction that has none."""
        data, loc, covariance = self._valid()
        seen = data.observed
        noise = restrict(data.covariance, seen)
        residual = xp.where(seen, data.estimate - loc[:1], 0)
        size = xp.where(seen, diagonal(noise) + residual**2, 0).sum(axis=-1)
        trace = xp.stop_gradient(epsilon(noise) ** 0.75 * xp.where(size > 0, size, 1))
        noise = noise + diagonal_matrix(xp.where(independent(noise), 0, trace[..., None]))
        return condition(loc, covariance, data.estimate, noise, seen, definite=True)

    def _log_marginal(self) -> jax.Array:
        return self._regular().log_density

    def _mean(self) -> jax.Array:
        return xp.where(self._exact(), self.data.estimate, self._regular().moments[0])

    def _variance(self) -> jax.Array:
        return xp.where(self._exact(), 0, self._regular().moments[1])

    def _exact(self) -> jax.Array:
        return self.data.observed & (diagonal(self.data.covariance) == 0)

    def _marginals(self) -> distributions.Normal:
        return distributions.Normal.unchecked(loc=self._mean(), scale=safe_sqrt(self._variance()))

    def _cdf(self, value: jax.Array) -> jax.Array:
        return self._marginals()._cdf(value)

    def _sides(self, value: jax.Array) -> Sides:
        return self._marginals()._sides(value)
