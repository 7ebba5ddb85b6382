"""Everything that follows from a log-normaliser by differentiation."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.core.precision import ArrayLike, compiled
from jaxbayes.core.programs import jit
from jaxbayes.core.records import Node, static
from jaxbayes.numerics.linear import matvec
from jaxbayes.numerics.newton import Box, Expansion, expand, minimise
from jaxbayes.numerics.roots import find_root, with_slope
from jaxbayes.numerics.support import REAL, Support

type Function = Callable[[jax.Array], jax.Array]


class LogNormalizer(Node):
    """A convex function A(η), whose gradient is a mean and whose Hessian is a variance."""

    log_normalizer: Function = static()
    domain: Support = static()
    event_ndim: int = static()
    link: Function | None = static()

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(self.log_normalizer)

    def value(self, eta: jax.Array) -> jax.Array:
        """A(η), for each parameter in a batch."""
        return self.batched(self.log_normalizer, 0)(eta)

    @compiled
    def mean(self, eta: ArrayLike) -> jax.Array:
        """The mean of one observation: the gradient of A (F4.2)."""
        return self.batched(jax.grad(self.log_normalizer), 1)(jnp.asarray(eta))

    @compiled
    def variance(self, eta: ArrayLike) -> jax.Array:
        """The variance of one observation, a matrix for vectors: the Hessian of A (F4.3)."""
        return self.batched(jax.hessian(self.log_normalizer), 2)(jnp.asarray(eta))

    @compiled
    def natural(self, mean: ArrayLike) -> jax.Array:
        """The natural parameter at which the family has this mean."""
        target = jnp.asarray(mean)
        if self.link is not None:
            return self.link(target)
        if self.event_ndim:
            return self.batched(self._natural_vector, 1)(target)

        def mismatch(z: jax.Array) -> tuple[jax.Array, jax.Array]:
            eta = self.domain.move(self.domain.middle, z)
            return self.mean(eta) - target, self.variance(eta) * jnp.exp(self.domain.log_stretch(eta))

        return self.domain.move(self.domain.middle, find_root(mismatch, jnp.zeros_like(target), 1.0))

    def batched(self, function: Function, order: int) -> Function:
        """Map a function of one parameter, which returns a tensor of this order, over a batch."""
        if not self.event_ndim:
            return jnp.vectorize(function)
        return jnp.vectorize(function, signature=f"(k)->({','.join('k' * order)})")

    def variance_derivative(self, order: int) -> Function:
        """The variance's derivative in the mean, as a function of one natural parameter."""
        if order == 0:
            return jax.hessian(self.log_normalizer)
        in_eta, variance = jax.jacfwd(self.variance_derivative(order - 1)), self.variance_derivative(0)
        if self.event_ndim:
            return lambda eta: matvec(jnp.linalg.pinv(variance(eta)), in_eta(eta))
        return lambda eta: in_eta(eta) / variance(eta)

    @property
    def support(self) -> Support:
        """The means that a scalar family can have."""
        return REAL if self.event_ndim else _mean_range(self)

    @property
    def variance_coefficients(self) -> tuple[float, ...]:
        """v₀, v₁ and v₂, for a scalar family whose variance is v₀ + v₁ m + v₂ m²."""
        return _variance_coefficients(self)

    @property
    def data_range(self) -> Support:
        """Where an average of the data must lie. At a finite end of the domain it is not known."""
        ends = zip(self.support, self.domain, strict=True)
        return Support(
            *(mean if math.isinf(eta) else far for (mean, eta), far in zip(ends, REAL, strict=True))
        )

    def _natural_vector(self, mean: jax.Array) -> jax.Array:
        def loss(eta: jax.Array) -> jax.Array:
            return self.log_normalizer(eta) - jnp.sum(eta * lax.stop_gradient(mean))

        def ridged(eta: jax.Array) -> Expansion:
            # A redundant parameter, such as a softmax has, leaves the Hessian singular.
            local = expand(loss, eta)
            return local._replace(hessian=local.hessian * (1 + 1e-6 * jnp.eye(len(eta), dtype=eta.dtype)))

        start = jnp.full_like(mean, self.domain.middle)
        eta = minimise(ridged, start, Box.unbounded(start, 4.0))[0].point
        # Two Newton steps from the solution carry its first three derivatives.
        for _ in range(2):
            eta += matvec(jnp.linalg.pinv(self.variance(eta)), mean - self.mean(eta))
        return eta


@functools.cache
def _variance_coefficients(family: LogNormalizer) -> tuple[float, ...]:
    """The parabola through three pairs of a mean A′ and a variance A″."""
    with jax.core.eval_context(), jax.enable_x64(True):
        offsets: Any = np.arange(-1.0, 2)
        means, variances = _mean_and_variance(family, family.domain.move(family.domain.middle, offsets))
    # Rounded, so that a variance that should vanish at an end of the support does.
    return tuple((np.linalg.solve(np.vander(means, increasing=True), variances).round(10) + 0.0).tolist())


@jit
def _mean_and_variance(family: LogNormalizer, eta: jax.Array) -> tuple[jax.Array, jax.Array]:
    return with_slope(lambda x: with_slope(family.value)(x)[1])(eta)


@functools.cache
def _mean_range(family: LogNormalizer) -> Support:
    """Follow the mean towards each end of the domain, to see whether it settles."""
    ends = []
    for sign in (-1, 1):
        with jax.core.eval_context(), jax.enable_x64(True):
            path = np.asarray(_mean_along(family, sign * 2.0 ** np.arange(-2, 9, 0.25)))
        path = path[np.logical_and.accumulate(np.isfinite(path))]
        resolution = 1e-9 * abs(path[-1] - path[0]) if len(path) else 0
        if resolution and abs(path[-1] - path[-2]) <= resolution:
            ends.append(round(float(path[-1]), -math.ceil(math.log10(resolution))) + 0.0)
        else:
            ends.append(sign * math.inf)
    return Support(*ends)


@jax.jit
def _mean_along(family: LogNormalizer, offsets: jax.Array) -> jax.Array:
    return family.mean(family.domain.move(family.domain.middle, offsets))
