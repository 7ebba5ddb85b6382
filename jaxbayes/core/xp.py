"""`jax.numpy` for JAX arrays and tracers, and NumPy for host arrays, chosen at each call.

Code that is written with it compiles nothing for host data, and is an ordinary JAX function under a
trace. NumPy arrays have no `.at`, and `x += y` would change them in place, so such code uses neither.
"""

import builtins
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, cast

import jax
import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    from jax.numpy import *  # noqa: F403
    from jax.numpy.linalg import cholesky as cholesky
    from jax.numpy.linalg import eigh as eigh
    from jax.numpy.linalg import eigvalsh as eigvalsh
    from jax.numpy.linalg import inv as inv
    from jax.numpy.linalg import slogdet as slogdet
    from jax.numpy.linalg import solve as solve


_HOST = frozenset({np.ndarray, np.float64, np.bool_, float, int, bool})  # quicker to test than a JAX array


def any_jax(values: Iterable[Any]) -> builtins.bool:
    """Whether a JAX array or a tracer is among the values, or in their lists and tuples."""
    for value in values:
        if type(value) not in _HOST and (
            any_jax(value) if isinstance(value, list | tuple) else isinstance(value, jax.Array)
        ):
            return True
    return False


def either[F: Callable[..., Any]](on_host: Callable[..., Any], on_device: F) -> F:
    """One function from its NumPy and JAX versions."""

    def call(*args: Any, **kwargs: Any) -> Any:
        is_jax = any_jax(args) or (kwargs and any_jax(kwargs.values()))
        return (on_device if is_jax else on_host)(*args, **kwargs)

    return cast(F, call)


def stop_gradient[T](tree: T) -> T:
    """`lax.stop_gradient` for the JAX arrays in a tree."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if any_jax([x]) else x, tree)


rsqrt = either(lambda x: 1 / np.sqrt(x), jax.lax.rsqrt)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        home = (np, jnp) if hasattr(jnp, name) else (np.linalg, jnp.linalg)
        on_host, on_device = (getattr(module, name) for module in home)
        globals()[name] = either(on_host, on_device) if callable(on_host) else on_host
        return globals()[name]
