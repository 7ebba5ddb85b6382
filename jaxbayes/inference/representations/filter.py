"""A Kalman filter for noise of any shape, from Masreliez's update (X3)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes import likelihoods
from jaxbayes.core import xp
from jaxbayes.core.kernels import fill
from jaxbayes.core.loops import select
from jaxbayes.core.precision import ArrayLike, as_array, public
from jaxbayes.core.programs import to_host
from jaxbayes.core.records import events, map_numbers, on_host
from jaxbayes.core.rules import Checked, Rule, finite
from jaxbayes.core.status import Status, flag, warn_if_unreliable
from jaxbayes.distributions.location_scale import LocationScale
from jaxbayes.distributions.multivariate_normal import MultivariateNormal, covariance_rules
from jaxbayes.inference.engines.choose import posterior
from jaxbayes.inference.representations.projection import masreliez_update, project
from jaxbayes.numerics.covariance import symmetric

_STRETCH = 256  # times


class Filtered(NamedTuple):
    """The state at each time, given the observations up to and including that time."""

    mean: jax.Array
    covariance: jax.Array
    log_predictive: jax.Array
    """The log density of each time's observations, given the earlier ones."""
    status: jax.Array

    @property
    def log_likelihood(self) -> jax.Array:
        """The log density of all the observations."""
        return self.log_predictive.sum(axis=-1)


class _System(Checked):
    """The matrices of a state-space model, for all times or for each."""

    transition: jax.Array = events(2)
    process_covariance: jax.Array = events(2)
    design: jax.Array = events(2)

    def __init__(self, **matrices: ArrayLike) -> None:
        self._store(**matrices)

    def rules(self) -> list[Rule]:
        return [
            *(finite(name, matrix) for name, matrix in vars(self).items()),
            *covariance_rules(self.process_covariance, "process_covariance"),
        ]


def robust_filter(
    y: ArrayLike,
    noise: LocationScale,
    initial: MultivariateNormal,
    *,
    transition: ArrayLike,
    process_covariance: ArrayLike,
    design: ArrayLike,
) -> Filtered:
    """Track a state x = transition · x + N(0, process_covariance) from y = design · x + noise.

    Each observation gives the exact mean and covariance under a normal prediction, and the next
    prediction is normal with those moments. With `Normal` noise this is the Kalman filter.

    Args:
        y: of shape (times,) or (times, sensors), with NaN for a missing value.
        noise: independent for every value. Its parameters broadcast against `y`.
        initial: the state one step before the first observation.
        transition: of shape (states, states). Like the next two, it may have a time axis in front.
        process_covariance: of shape (states, states). It may be singular.
        design: of shape (states,), or (sensors, states) if `y` has an axis for sensors.

    Example:
        >>> start = dist.MultivariateNormal([0], [[1]])
        >>> level = dict(transition=[[1]], process_covariance=[[0.1]], design=[1])
        >>> track = jb.robust_filter([2.0, 900.0, 2.0], dist.StudentT(3), start, **level)
        >>> track.mean[:, 0].round(1)
        array([0.9, 0.9, 1.4])
    """
    if not isinstance(initial, MultivariateNormal) or initial.batch_shape:
        raise ValueError("initial must be one MultivariateNormal; for many series, use jax.vmap")
    given = map(as_array, (transition, process_covariance, design))
    result = public(_check_and_run)(as_array(y), noise, initial, *given)
    warn_if_unreliable(result.status)
    return result


def _check_and_run(
    y: jax.Array,
    noise: LocationScale,
    initial: MultivariateNormal,
    transition: jax.Array,
    process_covariance: jax.Array,
    design: jax.Array,
) -> Filtered:
    if y.ndim not in (1, 2) or not y.size:
        raise ValueError(f"y must have the shape (times,) or (times, sensors), but has {y.shape}")
    square = initial.event_shape * 2
    for name, matrix, shape in (
        ("transition", transition, square),
        ("process_covariance", process_covariance, square),
        ("design", design, y.shape[1:] + initial.event_shape),
    ):
        if matrix.shape not in (shape, (len(y), *shape)):
            raise ValueError(
                f"{name} must have the shape {shape} or {(len(y), *shape)}, but has {matrix.shape}"
            )
    data = likelihoods.Location(y[..., None], map_numbers(lambda x, _: x[..., None], noise))
    design = design if y.ndim == 2 else design[..., None, :]
    system = _System(transition=transition, process_covariance=process_covariance, design=design)
    data = jax.tree.map(lambda x: xp.broadcast_to(x, (*y.shape, 1)).reshape(len(y), -1, 1), data)
    if on_host((data, initial, system)):
        return _run_in_stretches(data, initial, system)
    return _run(data, initial, system, _invalid(initial, system))


def _run_in_stretches(data: likelihoods.Location, state: MultivariateNormal, system: _System) -> Filtered:
    """Host series go in stretches of one length, so that one program serves them all."""
    parts, invalid = [], state.invalid | system.invalid.any()
    for start in range(0, len(data.y), _STRETCH):

        def cut(array: Any, start: int = start) -> Any:
            return fill(array[start : start + _STRETCH], _STRETCH) if array.ndim == 3 else array

        parts.append(to_host(_run(jax.tree.map(cut, data), state, jax.tree.map(cut, system), invalid)))
        state = state.replace(loc=parts[-1].mean[-1], covariance=parts[-1].covariance[-1])
    return jax.tree.map(lambda *x: np.concatenate(x)[: len(data.y)], *parts)


@jax.jit
def _invalid(initial: MultivariateNormal, system: _System) -> jax.Array:
    return system.invalid | initial.invalid


@jax.jit
def _run(data: likelihoods.Location, initial: MultivariateNormal, system: _System, invalid: Any) -> Filtered:
    times = len(data.y)

    def step(
        state: MultivariateNormal, now: tuple[jax.Array, jax.Array, likelihoods.Location]
    ) -> tuple[MultivariateNormal, Filtered]:
        time, invalid, sensors = now
        matrices = jax.tree.map(lambda x: x[time] if x.ndim == 3 else x, system)
        moved = project(state, matrices.transition)
        predicted = moved.replace(
            loc=jnp.where(invalid, jnp.nan, moved.loc),
            covariance=symmetric(moved.covariance + matrices.process_covariance),
        )
        state, (logs, flags) = lax.scan(_observe, predicted, (sensors, matrices.design))
        trouble = flags & np.int32(Status.INVALID | Status.INACCURATE)
        status = jnp.bitwise_or.reduce(trouble) | flag(sensors.absent.all(), Status.NO_DATA)
        return state, Filtered(state.loc, state.covariance, logs.sum(), status)

    return lax.scan(step, initial, (jnp.arange(times), jnp.broadcast_to(invalid, times), data))[1]


def _observe(
    state: MultivariateNormal, sensor: tuple[likelihoods.Location, jax.Array]
) -> tuple[MultivariateNormal, Any]:
    """The state after one sensor's reading, and that reading's log density and status."""
    updated, seen = masreliez_update(sensor[0], state, sensor[1], posterior)
    return select(sensor[0].absent & ~seen.invalid, state, updated), (seen.log_marginal, seen.status)
