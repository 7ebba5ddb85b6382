"""The marginal likelihood of any prior that is a function of some parameters."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
from jax.flatten_util import ravel_pytree

from jaxbayes import likelihoods
from jaxbayes.core import xp
from jaxbayes.core.programs import to_host
from jaxbayes.core.records import static
from jaxbayes.core.status import Status, flag
from jaxbayes.distributions import Distribution
from jaxbayes.inference.evidence import fitted_rows
from jaxbayes.inference.marginal.objective import Objective, Parametrisation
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
        return given | {name: ranges[name].move(xp.stop_gradient(given[name]), x) for name, x in free.items()}

    def prior(self, parameters: dict[str, jax.Array]) -> Distribution:
        """Call the constructor."""
        return self.kind(**parameters)


class FreeParametrisation(Parametrisation):
    """The parameters of a recipe. Only the nearest maximum is found."""

    start: Any
    given: Any
    recipe: _FromFunction | _FromInstance = static()

    def parameters(self, point: jax.Array) -> Any:
        return self.recipe.parameters(ravel_pytree(self.start)[1](point), self.given)

    def prior(self, point: jax.Array) -> Distribution:
        return self.recipe.prior(self.parameters(point))

    def mean_covariance(self, rows: Objective, point: jax.Array) -> jax.Array | None:
        prior, data = self.prior(point), rows.rows.columns
        if not isinstance(data, likelihoods.Normal) or data.conjugate(prior) is None:
            return None
        return 1 / rows.sum(_block_precision, prior.variance).reshape(1, 1)


def _block_precision(data: likelihoods.Normal, counts: jax.Array, variance: jax.Array) -> jax.Array:
    return (counts / (data.only(counts != 0).se ** 2 + variance)).sum()


def function_objective(
    data: Likelihood, weights: jax.Array | None, function: Callable[[Any], Distribution], params: Any
) -> Objective:
    """For a function from parameters to a prior."""
    return _initialise(data, weights, params, None, _FromFunction(function))


def instance_objective(
    data: Likelihood, weights: jax.Array | None, start: Distribution, fixed: tuple[str, ...]
) -> Objective:
    """For the parameters of a distribution's constructor."""
    require_known(start, fixed, start.parameter_ranges)
    values = start.parameters()
    free = {name: xp.zeros_like(values[name]) for name in start.parameter_ranges if name not in fixed}
    return _initialise(data, weights, free, values, _FromInstance(type(start)))


def require_known(prior: Distribution, fixed: Iterable[str], known: Iterable[str]) -> None:
    """Raise if a name to hold is not one of the prior's."""
    if unknown := sorted(set(fixed) - set(known)):
        raise ValueError(
            f"{type(prior).__name__} cannot hold {unknown[0]!r}; choose from {', '.join(sorted(known))}"
        )


def _initialise(
    data: Likelihood, weights: jax.Array | None, start: Any, given: Any, recipe: _FromFunction | _FromInstance
) -> Objective:
    point = to_host(ravel_pytree(start)[0])
    if not 0 < len(point) <= MAX_PARAMETERS:
        raise ValueError(
            f"fit takes 1 to {MAX_PARAMETERS} free parameters, but got {len(point)}; "
            "to train more, give log_marginal to an optimiser"
        )
    _, size, invalid = fitted_rows(data, weights)
    model = FreeParametrisation(
        size=xp.stop_gradient(xp.where(size > 0, size, 1)),
        box=newton.Box.unbounded(point, 2.0),
        starts=point[None],
        top=None,
        status=flag(invalid, Status.INVALID) | flag(size == 0, Status.NO_DATA | Status.UNIDENTIFIED),
        per_row=bool(recipe.prior(recipe.parameters(start, given)).batch_shape),
        start=start,
        given=given,
        recipe=recipe,
    )
    return Objective.of(model, model.rows(data, weights))
