"""What a fit minimises."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxbayes.core.records import Node, integers
from jaxbayes.distributions import Distribution
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics import newton
from jaxbayes.numerics.linear import matmul, restrict


class Objective(Node):
    """Minus the log marginal likelihood per row, as a function of unit-free coordinates."""

    data: Likelihood
    weights: jax.Array | None
    size: jax.Array
    """The number of rows to divide by."""
    box: newton.Box
    status: jax.Array = integers()
    """What the data alone say about the fit."""

    def value(self, point: jax.Array) -> jax.Array:
        """The objective."""
        raise NotImplementedError

    def prior(self, point: jax.Array) -> Distribution:
        """The prior at a point."""
        raise NotImplementedError

    def noise_scale(self, point: jax.Array) -> jax.Array | None:
        """The scale of the noise, if it is being fitted too."""
        return None

    def status_at(self, point: jax.Array) -> jax.Array:
        """The status of a fit that ends at this point."""
        return self.status

    def parameters(self, point: jax.Array) -> Any:
        """What to report, with standard errors."""
        return self.prior(point).parameters()

    def expand(self, point: jax.Array) -> newton.Expansion:
        """The objective and its derivatives."""
        return newton.expand(self.value, point)

    def information(self, point: jax.Array) -> jax.Array:
        """The observed information per row."""
        return jax.hessian(self.value)(point)

    def minimise(self, start: jax.Array, optimizer: newton.Optimizer) -> newton.Minimum:
        """The nearest minimum. The result is not differentiable."""
        frozen = jax.lax.stop_gradient(self)
        return newton.minimise(frozen.value, frozen.expand, start, frozen.box, optimizer)

    def standard_errors(self, found: newton.Minimum) -> Any:
        """By the delta method; NaN for a parameter that was fixed or is on its boundary."""
        covariance = jnp.linalg.inv(restrict(self.size * self.information(found.point), found.free))

        def error(value: jax.Array, jacobian: jax.Array) -> jax.Array:
            jacobian = jnp.where(found.free, jacobian, 0)
            variance = jnp.sum(matmul(jacobian, covariance) * jacobian, axis=-1)
            known = (variance > 0) & jnp.isfinite(value)
            return jnp.where(known, jnp.sqrt(jnp.where(known, variance, 1)), jnp.nan)

        return jax.tree.map(error, self.parameters(found.point), jax.jacfwd(self.parameters)(found.point))


class ScannedObjective(Objective):
    """An objective whose last coordinate u measures the prior's spread, from none at u = 0."""

    top: jax.Array
    """The u beyond which no second maximum is looked for."""

    patience: ClassVar[int] = 0
    """How many steps the other coordinates may take before the scan sets off."""
