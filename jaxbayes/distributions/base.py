"""What every distribution offers."""

import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.layout import per_event
from jaxbayes.core.precision import ArrayLike, as_array, public
from jaxbayes.core.programs import FEW_ROWS
from jaxbayes.core.records import describe, is_traced, map_numbers, on_host
from jaxbayes.core.rules import Checked, enforce, positive, within
from jaxbayes.core.summaries import by_rows, row_method, row_property
from jaxbayes.numerics.elementary import safe_sqrt
from jaxbayes.numerics.quadrature.integrand import Factor
from jaxbayes.numerics.support import REAL, UNIT, Support
from jaxbayes.numerics.tails import Sides

_WORTH_SHARING = 256  # rows

Names = tuple[str, ...]


class Distribution(Checked):
    """A batch of distributions: a prior, a noise model or a posterior.

    For vectors, `variance`, `cdf`, `quantile` and `interval` describe each component.
    Subclasses write the methods with a leading underscore. These receive JAX arrays, unless the class
    `uses_xp`.

    Example:
        >>> batch = dist.Normal([0, 10], scale=2)
        >>> batch.batch_shape, batch.quantile(0.975).round(2)
        ((2,), array([ 3.92, 13.92]))
    """

    parameter_ranges: ClassVar[dict[str, Support]] = {}
    """The constructor's arguments, which `fit` can estimate, and the range of each."""

    centre_names: ClassVar[Names] = ()
    dispersion_names: ClassVar[Names] = ()
    """For a conjugate prior, the parameters that each determine its centre or its dispersion."""

    documented = "batch_shape cdf event_shape interval log_prob mean quantile sample sd support variance"

    @property
    def support(self) -> Support:
        """Where the values, or each of their components, lie."""
        return REAL

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one value."""
        return ()

    @row_method
    def log_prob(self, value: ArrayLike) -> jax.Array:
        """The log density."""
        return xp.where(self.invalid, np.nan, self._log_prob(xp.asarray(value)))

    @row_method
    def cdf(self, value: ArrayLike) -> jax.Array:
        """The probability of a value at most this large."""
        return self._unless_invalid(self._cdf(xp.asarray(value)))

    def quantile(self, probability: ArrayLike) -> jax.Array:
        """The inverse of `cdf`. Probabilities broadcast against the batch."""
        enforce(within("probability", as_array(probability), UNIT))
        return _quantile(self, as_array(probability))

    def interval(self, level: ArrayLike = 0.95) -> tuple[jax.Array, jax.Array]:
        """The ends of the interval that holds `level` of the mass, with equal tails."""
        enforce(within("level", as_array(level), UNIT))
        return _interval(self, as_array(level))

    def sample(self, key: jax.Array | int, shape: int | tuple[int, ...] = ()) -> jax.Array:
        """Draws of shape `(*shape, *batch, *event)`, from a JAX key or an integer seed."""
        key, draws = key_and_shape(key, shape)
        return public(functools.partial(_sample, draws=draws))(self, key)

    @row_property
    def mean(self) -> jax.Array:
        """The mean: infinite or NaN where there is none."""
        return self._unless_invalid(self._mean())

    @row_property
    def variance(self) -> jax.Array:
        """The variance: infinite or NaN where there is none."""
        return self._unless_invalid(self._variance())

    @row_property
    def sd(self) -> jax.Array:
        """The standard deviation."""
        return safe_sqrt(self.variance)

    def parameters(self) -> dict[str, Any]:
        """The textbook parameters, by name."""
        return {name: getattr(self, name) for name in self.parameter_ranges}

    def point_mass(self) -> tuple[jax.Array, jax.Array]:
        """Which rows are point masses, and where."""
        raise self._lacks("density for quadrature")

    def factor(self) -> Factor:
        """Flat rows as the density of the value, its log or its logit, for quadrature.

        Invalid rows and point masses get a harmless stand-in.
        """
        raise self._lacks("density for quadrature")

    def __repr__(self) -> str:
        shown = self.parameters()
        return describe(type(self).__name__, shown) if shown else super().__repr__()

    def _unless_invalid(self, values: jax.Array) -> jax.Array:
        return xp.where(per_event(self.invalid, len(self.event_shape)), np.nan, values)

    def _log_prob(self, value: jax.Array) -> jax.Array:
        raise self._lacks("log_prob")

    def _cdf(self, value: jax.Array) -> jax.Array:
        raise self._lacks("cdf")

    def _quantile(self, probability: jax.Array) -> jax.Array:
        """Quantiles at probabilities strictly between 0 and 1."""
        raise self._lacks("quantile")

    def _quantiles(self, probabilities: jax.Array) -> jax.Array:
        """`_quantile` at each entry of the first axis, which an override may share work across."""
        if on_host((self, probabilities)):
            return self._quantile(probabilities)
        # Without the checkpoint, the loop would strip the rule that a root's second derivative needs.
        return jax.lax.map(jax.checkpoint(lambda p: self._quantile(p)), probabilities)

    def _shared_quantiles(self, probabilities: np.ndarray) -> jax.Array | None:
        """For many host rows, the quantiles at a few probabilities that they share, if that is quicker."""
        return None

    def _sides(self, value: jax.Array) -> Sides:
        """The mass on each side of a value. An override can keep the digits of a small upper tail."""
        below = self._cdf(value)
        return Sides.of(below, 1 - below).pinned(self._variance() == 0, self._mean() - value)

    def _marginals(self) -> Distribution:
        """Each component of a vector as a scalar distribution."""
        if self.event_shape:
            raise self._lacks("marginals")
        return self

    def _ends(self) -> tuple[jax.Array | float, jax.Array | float]:
        """The quantiles at 0 and 1."""
        return self.support

    def _sample(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Draws of the given shape, which includes the batch and the event."""
        return self._quantile(self._uniform(key, shape))

    def _uniform(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        dtype = jax.tree.leaves(self)[0].dtype
        return jax.random.uniform(key, shape, dtype, minval=np.finfo(dtype).epsneg / 2)

    def _mean(self) -> jax.Array:
        raise self._lacks("mean")

    def _variance(self) -> jax.Array:
        raise self._lacks("variance")

    def _lacks(self, feature: str) -> Exception:
        return NotImplementedError(f"{type(self).__name__} has no {feature}")


def key_and_shape(key: jax.Array | int, shape: int | tuple[int, ...]) -> tuple[jax.Array, tuple[int, ...]]:
    """A sampler's arguments, as a typed key and a tuple."""
    return _typed_key(key), (int(shape),) if isinstance(shape, int | np.integer) else tuple(shape)


def _typed_key(key: jax.Array | int) -> jax.Array:
    given: Any = key if isinstance(key, jax.Array) else np.asarray(key)
    if jnp.issubdtype(given.dtype, jax.dtypes.prng_key):
        return given
    if given.ndim and given.dtype == np.uint32:
        return jax.random.wrap_key_data(given)
    if not given.ndim and jnp.issubdtype(given.dtype, np.integer):
        return jax.random.key(key)
    raise TypeError(f"key must be a JAX key or an integer seed, but got {key!r}")


def positive_arguments(**arguments: ArrayLike) -> list[Any]:
    """A constructor's arguments as arrays, checked before any arithmetic is done on them."""
    arrays = {name: as_array(value) for name, value in arguments.items()}
    with jax.core.eval_context():
        enforce(*(positive(name, x) for name, x in arrays.items() if not is_traced(x)))
    return list(arrays.values())


def quantiles_at(distribution: Distribution, probabilities: np.ndarray) -> jax.Array:
    """Every row's quantiles at these probabilities, strictly between 0 and 1, on a new first axis."""
    shared: Any = probabilities
    if (found := _at_shared(distribution, *shared)) is not None:
        return found
    return distribution.quantile(per_event(shared, len(distribution.batch_shape + distribution.event_shape)))


@public
def _quantile(distribution: Distribution, probability: jax.Array) -> jax.Array:
    found = _at_shared(distribution, probability)
    return _quantile_by_rows(distribution, probability) if found is None else found[0]


@public
def _interval(distribution: Distribution, level: jax.Array) -> tuple[jax.Array, jax.Array]:
    found = _at_shared(distribution, (1 - level) / 2, (1 + level) / 2) if on_host(level) else None
    return _interval_by_rows(distribution, level) if found is None else (found[0], found[1])


def _at_shared(distribution: Distribution, *probabilities: jax.Array) -> jax.Array | None:
    if not on_host((distribution, probabilities)) or math.prod(distribution.batch_shape) <= _WORTH_SHARING:
        return None
    if any(p.ndim or not 0 < p < 1 for p in probabilities):
        return None
    found = distribution._shared_quantiles(np.array(probabilities))
    return None if found is None else distribution._unless_invalid(found)


@by_rows
def _quantile_by_rows(distribution: Distribution, probability: jax.Array) -> jax.Array:
    return _with_ends(distribution, probability, distribution._quantile(_inside(probability)))


@by_rows
def _interval_by_rows(distribution: Distribution, level: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each probability has the axes of the batch, so that their stack broadcasts against it."""
    tail = (
        (1 - level)
        / 2
        * np.ones((1,) * len(distribution.batch_shape + distribution.event_shape), level.dtype)
    )
    low, high = distribution._quantiles(_inside(xp.stack([tail, 1 - tail])))
    return _with_ends(distribution, tail, low), _with_ends(distribution, 1 - tail, high)


def _inside(probability: jax.Array) -> jax.Array:
    return xp.where((probability > 0) & (probability < 1), probability, 0.5)


def _with_ends(distribution: Distribution, probability: jax.Array, values: jax.Array) -> jax.Array:
    inside = (probability > 0) & (probability < 1)
    if not on_host(inside) or not inside.all():  # a mixture's ends cost a pass over its components
        low, high = distribution._ends()
        ends = xp.where(probability == 0, low, xp.where(probability == 1, high, np.nan))
        values = xp.where(inside, values, ends)
    return distribution._unless_invalid(values)


def _sample(distribution: Distribution, key: jax.Array, draws: tuple[int, ...]) -> jax.Array:
    """Rows may share parts of a draw, so they cannot go in blocks. Host rows are padded to a few lengths."""
    rows = distribution.batch_shape[-1:]
    if not on_host(distribution) or rows in ((), (0,), (1,)):
        return _draws(distribution, key, draws)
    (count,) = rows
    step = 1 << (count - 1).bit_length() - (4 if count > FEW_ROWS else 0)
    index = np.minimum(np.arange(-(-count // step) * step), count - 1)

    def padded(array: Any, event_ndim: int) -> Any:
        axis = np.ndim(array) - event_ndim - 1
        return np.take(array, index, axis) if axis >= 0 and array.shape[axis] == count else array

    found: Any = np.asarray(_draws(map_numbers(padded, distribution, integers=True), key, draws))
    return found[(..., slice(count), *[slice(None)] * len(distribution.event_shape))]


@functools.partial(jax.jit, static_argnames="draws")
def _draws(distribution: Distribution, key: jax.Array, draws: tuple[int, ...]) -> jax.Array:
    shape = draws + distribution.batch_shape + distribution.event_shape
    return distribution._unless_invalid(distribution._sample(key, shape))
