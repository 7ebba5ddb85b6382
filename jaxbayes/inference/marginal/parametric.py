"""The marginal likelihood of any prior that is a function of some parameters."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxbayes.core.records import static
from jaxbayes.core.status import Status, flag
from jaxbayes.distributions import Distribution
from jaxbayes.inference.evidence import census, log_likelihood
from jaxbayes.inference.marginal.fit import from_minimum
from jaxbayes.inference.marginal.objective import Objective
from jaxbayes.inference.result import Fit
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics import newton

MAX_PARAMETERS = 512


class _FromFunction(NamedTuple):
    """A user's function from unconstrained parameters to a prior."""

    function: Callable[[Any], Distribution]

    def parameters(self, free: Any, given: Any) -> Any:
        """The parameters are the coordinates themselves."""
        return free

    def prior(self, parameters: Any) -> Distribution:
        """Call the function."""
        return self.function(parameters)


class _FromInstance(NamedTuple):
    """A distribution's own parameters, each free one as an offset from its given value."""

    kind: type[Distribution]

    def parameters(self, free: dict[str, jax.Array], given: dict[str, jax.Array]) -> dict[str, jax.Array]:
        """The given parameters, with the free ones moved."""
        ranges = self.kind.parameter_ranges
        return given | {
            name: ranges[name].move(lax.stop_gradient(given[name]), x) for name, x in free.items()
        }

    def prior(self, parameters: dict[str, jax.Array]) -> Distribution:
        """Call the constructor."""
        return self.kind(**parameters)


class ParametricObjective(Objective):
    """The objective for the parameters of a recipe. Only the nearest maximum is found."""

    start: Any
    given: Any
    recipe: _FromFunction | _FromInstance = static()

    def value(self, point: jax.Array) -> jax.Array:
        return -log_likelihood(self.data, self.weights, self.prior(point)) / self.size

    def parameters(self, point: jax.Array) -> Any:
        return self.recipe.parameters(ravel_pytree(self.start)[1](point), self.given)

    def prior(self, point: jax.Array) -> Distribution:
        return self.recipe.prior(self.parameters(point))


def fit_nearest(objective: ParametricObjective, optimizer: newton.Optimizer) -> Fit:
    """`fit`, at the maximum that is nearest to the start."""
    return from_minimum(objective.data, objective.weights, "ml", objective, _minimise(objective, optimizer))


@functools.partial(jax.jit, static_argnames="optimizer")
def _minimise(objective: ParametricObjective, optimizer: newton.Optimizer) -> newton.Minimum:
    return objective.minimise(ravel_pytree(objective.start)[0], optimizer)


def function_objective(
    data: Likelihood, weights: jax.Array | None, function: Callable[[Any], Distribution], params: Any
) -> ParametricObjective:
    """For a function from parameters to a prior."""
    return _set_up(data, weights, params, None, _FromFunction(function))


def instance_objective(
    data: Likelihood, weights: jax.Array | None, start: Distribution, fixed: tuple[str, ...]
) -> ParametricObjective:
    """For the parameters of a distribution's constructor."""
    require_known(start, fixed, start.parameter_ranges)
    values = start.parameters()
    free = {name: jnp.zeros_like(values[name]) for name in start.parameter_ranges if name not in fixed}
    return _set_up(data, weights, free, values, _FromInstance(type(start)))


def require_known(prior: Distribution, fixed: Iterable[str], known: Iterable[str]) -> None:
    """Raise if a name to hold is not one of the prior's."""
    if unknown := sorted(set(fixed) - set(known)):
        raise ValueError(
            f"{type(prior).__name__} cannot hold {unknown[0]!r}; choose from {', '.join(sorted(known))}"
        )


@functools.partial(jax.jit, static_argnames="recipe")
def _set_up(
    data: Likelihood,
    weights: jax.Array | None,
    start: Any,
    given: Any,
    recipe: _FromFunction | _FromInstance,
) -> ParametricObjective:
    point = ravel_pytree(start)[0]
    if not 0 < len(point) <= MAX_PARAMETERS:
        raise ValueError(
            f"fit takes 1 to {MAX_PARAMETERS} free parameters, but got {len(point)}; "
            "to train more, give log_marginal to an optimiser"
        )
    size, invalid = census(data, weights)
    status = flag(invalid, Status.INVALID) | flag(size == 0, Status.NO_DATA | Status.UNIDENTIFIED)
    size = lax.stop_gradient(jnp.where(size > 0, size, 1))
    return ParametricObjective(
        data, weights, size, newton.Box.unbounded(point, 2.0), status, start, given, recipe
    )
