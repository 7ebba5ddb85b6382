"""The precision rule, applied once at the public boundary.

Given JAX arrays or tracers, a call follows their dtype and stays on the device. Given only host
data, it computes in float64 whatever `jax_enable_x64` says, and returns NumPy arrays.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing

from jaxbayes.core.devices import with_automatic_axes
from jaxbayes.core.programs import jit, jit_on_device, with_dtype
from jaxbayes.core.records import Node, is_traced, map_numbers
from jaxbayes.core.snapshots import from_device, read_only, snapshot

type ArrayLike = jax.Array | numpy.typing.ArrayLike

_HOST = (np.ndarray, np.generic, float)  # testing for these is far quicker than for a JAX array


def as_array(value: Any) -> Any:
    """Host data as a read-only copy, in their own dtype. JAX arrays and Python floats stay as they are."""
    if isinstance(value, np.ma.MaskedArray):
        return snapshot(np.ma.filled(value.astype(float), np.nan))
    if isinstance(value, jax.Array | float):
        return value
    if isinstance(value, int):
        return float(value)
    if isinstance(value, list | tuple) and is_traced(value):
        return jnp.asarray(value)
    array = np.asarray(value)
    return snapshot(array if array.dtype.kind in "fiub" else _as_floats(array))


def _as_floats(array: np.ndarray) -> np.ndarray:
    """Objects or text as numbers. NumPy's own error does not say where it stumbled."""
    try:
        return array.astype(float)
    except TypeError, ValueError:
        for index, cell in np.ndenumerate(array.astype(object)):
            try:
                np.float64(cell)
            except TypeError, ValueError:
                place = f"row {index[0] if len(index) == 1 else index} has" if index else "got"
                raise ValueError(f"{place} {cell!r}, which is not a number") from None
        raise


def public[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Apply the precision rule to a function whose arguments are arrays and records."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        inputs = tuple(map(_numeric, (*args, *kwargs.values())))

        def run(given: tuple[Any, ...]) -> T:
            named = dict(zip(kwargs, given[len(args) :], strict=True))
            return function(*given[: len(args)], **named)

        dtype = _device_dtype(inputs)
        if dtype is not None:
            with _usual_arithmetic():
                result = with_automatic_axes(run, map_numbers(lambda x, _: _to_device(x, dtype), inputs))
            return jax.tree.map(_from_host, with_dtype(result, dtype))
        # Stepping out of any enclosing trace makes it safe to switch on float64.
        with jax.core.eval_context(), jax.enable_x64(True), jax.debug_nans(False), _usual_arithmetic():
            return jax.tree.map(_to_host, run(map_numbers(lambda x, _: _in_float64(x), inputs)))

    return call


@contextlib.contextmanager
def _usual_arithmetic() -> Iterator[None]:
    """A caller's stricter settings are for the caller's code. Ours broadcasts, and masks NaN and inf."""
    with np.errstate(all="ignore"), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def compiled[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`public`, with the body under `jax.jit`."""
    return public(jit(function))


def uncompiled[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`public`, for a body that is written with `xp`. It is under `jax.jit` only for JAX arrays."""
    return public(jit_on_device(function))


class derived[T]:  # noqa: N801 - reads like `property`
    """A property that is computed on first use, through a boundary such as `compiled`, and then kept."""

    def __init__(self, function: Callable[[Any], T], boundary: Callable[[Any], Any] = compiled) -> None:
        self._compute: Callable[[Any], T] = boundary(function)
        self._name = function.__name__
        self.__doc__ = inspect.getdoc(function)

    @overload
    def __get__(self, node: None, owner: type) -> derived[T]: ...
    @overload
    def __get__(self, node: Node, owner: type) -> T: ...
    def __get__(self, node: Node | None, owner: type) -> T | derived[T]:
        if node is None:
            return self
        value = self._compute(node)
        if not is_traced(value):
            vars(node)[self._name] = value
        return value


def cached[T](function: Callable[[Any], T]) -> derived[T]:
    """A `derived` property that is `uncompiled`."""
    return derived(function, uncompiled)


def cached_as_is[T](function: Callable[[Any], T]) -> derived[T]:
    """A `derived` property that applies the precision rule itself."""
    return derived(function, lambda method: method)


def epsilon(like: jax.Array) -> float:
    """The relative spacing of the array's dtype."""
    return float(jnp.finfo(jnp.result_type(like)).eps)


def _numeric(argument: Any) -> Any:
    is_array = isinstance(argument, list) or hasattr(argument, "__array__")
    return as_array(argument) if is_array and not isinstance(argument, Node) else argument


def _is_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _device_dtype(inputs: Any) -> np.dtype[Any] | None:
    """The dtype to compute in on the device, or None if all the data are on the host."""
    arrays = [x for x in jax.tree.leaves(inputs) if not isinstance(x, _HOST) and isinstance(x, jax.Array)]
    if all(_is_key(array) and not is_traced(array) for array in arrays):
        return None
    floats = [array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
    return jnp.promote_types(jnp.result_type(*floats, float), jnp.float32)


def _to_device(array: Any, dtype: np.dtype[Any]) -> Any:
    if _is_key(array) or (isinstance(array, jax.Array) and array.dtype == dtype and not array.weak_type):
        return array
    # On a CPU, JAX may go on reading a NumPy array in place.
    return jnp.asarray(snapshot(array, dtype) if isinstance(array, np.ndarray) else array, dtype)


def _in_float64(array: Any) -> Any:
    return array if not isinstance(array, _HOST) and _is_key(array) else snapshot(array, np.float64)


def _from_host(array: Any) -> Any:
    return jnp.asarray(array) if isinstance(array, np.ndarray | np.generic) else array


def _to_host(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return read_only(array)[()] if array.ndim else array[()]
    return from_device(array)[()] if isinstance(array, jax.Array) else array
