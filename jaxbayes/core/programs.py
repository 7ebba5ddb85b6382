"""`jax.jit`, for a user who waits for the compiler as well as for the result."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxbayes.core.records import on_host
from jaxbayes.core.snapshots import from_device

FEW_ROWS = 2**14
"""Up to this many host rows, compiling takes longer than running."""

UNOPTIMISED_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}
"""On a CPU these compile up to five times sooner, for code that runs up to four times slower."""

_unoptimised = jax.make_user_context(False)  # which is part of the key of every trace


def is_unoptimised() -> bool:
    """Whether the code being traced had better be short than fast."""
    return bool(_unoptimised.value)


class Program:
    """A function that is compiled for host arrays. Its results are JAX arrays that may not be ready yet."""

    def __init__(self, function: Callable[..., Any], static: tuple[str, ...] = ()) -> None:
        self.jitted = jax.jit(function, static_argnames=static or None)
        self._unoptimised = jax.jit(
            function, static_argnames=static or None, compiler_options=UNOPTIMISED_OPTIONS
        )

    def run(self, calls: Any, *, optimised: bool, **named: Any) -> list[Any]:
        """The result for each tuple of arguments, outside any enclosing trace."""
        optimised = optimised or jax.default_backend() != "cpu"
        function = self.jitted if optimised else self._unoptimised
        with jax.core.eval_context(), _unoptimised(not optimised):
            return [function(*arguments, **named) for arguments in calls]


def jit[**P, T](function: Callable[P, T], static: tuple[str, ...] = ()) -> Callable[P, T]:
    """`jax.jit`, with the names of the static arguments. Host arguments give host results.

    Each shape compiles anew, so this is for arrays that do not grow with the rows.
    """
    program = Program(function, static)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not on_host(leaves := jax.tree.leaves((args, kwargs))):
            return program.jitted(*args, **kwargs)
        is_large = any(getattr(leaf, "size", 0) > FEW_ROWS for leaf in leaves)
        return to_host(program.run([args], optimised=is_large, **kwargs)[0])

    return call


def jit_on_device[**P, T](function: Callable[P, T], static: tuple[str, ...] = ()) -> Callable[P, T]:
    """`jax.jit` for JAX arrays only. The function is written with `xp`, and takes host arrays as it is."""
    jitted = jax.jit(function, static_argnames=static or None)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return (function if on_host((args, kwargs)) else jitted)(*args, **kwargs)

    return call


def static_in[**P, T](
    compiler: Callable[..., Any], *static: str
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`jit` or `jit_on_device` as a decorator that names the static arguments."""
    return lambda function: compiler(function, static)


def to_host[T](tree: T) -> T:
    """The same, with NumPy arrays for the concrete JAX arrays."""

    def fetch(leaf: Any) -> Any:
        is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        return from_device(leaf) if is_concrete else leaf

    return jax.tree.map(fetch, tree)


def with_dtype[T](tree: T, dtype: np.dtype[Any]) -> T:
    """The same, with every floating-point number in this dtype. NumPy is apt to widen float32."""

    def cast(leaf: Any) -> Any:
        if isinstance(leaf, float):
            return np.asarray(leaf, dtype)
        own = getattr(leaf, "dtype", dtype)
        return leaf.astype(dtype) if own != dtype and getattr(own, "kind", "") == "f" else leaf

    return jax.tree.map(cast, tree)
