"""`jax.jit`, with compiled programs that can be kept on disk between runs.

JAX's own cache still traces and lowers each function, which is most of the time that a small file takes.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import pickle
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import serialize_executable

from jaxbayes.numerics.pytree import is_traced

P = ParamSpec("P")
T = TypeVar("T")

_folder: Path | None = None


def keep_in(folder: Path) -> None:
    """Keep programs from now on. They are told apart by name, so this is not for users' own functions."""
    global _folder
    sources = [
        (str(path), path.stat().st_mtime_ns) for path in sorted(Path(__file__).parents[1].rglob("*.py"))
    ]
    device = jax.devices()[0].device_kind, platform.node(), os.environ.get("XLA_FLAGS")
    _folder = folder / _digest(sources, device, jax.__version__) if jax.device_count() == 1 else None


def jit(function: Callable[P, T], static: tuple[str, ...] = ()) -> Callable[P, T]:
    """`jax.jit`, with the names of the static arguments."""
    jitted = jax.jit(function, static_argnames=static or None)
    code = inspect.unwrap(function).__code__
    named = set(code.co_freevars) <= {"__class__"}  # a closure is more than its name says

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if _folder is None or not named or is_traced((args, kwargs)):
            return jitted(*args, **kwargs)
        bound = inspect.signature(function).bind(*args, **kwargs)
        fixed = {name: value for name, value in bound.arguments.items() if name in static}
        leaves, structure = jax.tree.flatten({k: v for k, v in bound.arguments.items() if k not in static})

        def of_leaves(*arrays: Any) -> T:
            bound.arguments.update(jax.tree.unflatten(structure, arrays))
            return jitted(*bound.args, **bound.kwargs)

        of_leaves.__name__ = function.__name__
        types = [jax.typeof(leaf) for leaf in leaves]
        name = _digest(code.co_filename, code.co_firstlineno, fixed, structure, types, jnp.result_type(float))
        return _program(_folder / name, of_leaves, leaves)(*leaves)

    return call


def jit_with(*static: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`jit` as a decorator that names the static arguments."""
    return lambda function: jit(function, static)


_loaded: dict[Path, Any] = {}


def _program(path: Path, function: Callable[..., Any], leaves: list[Any]) -> Any:
    if path not in _loaded:
        try:
            if b"lapack" in (content := path.read_bytes()):
                _prepare_linear_algebra()
            _loaded[path] = serialize_executable.deserialize_and_load(*pickle.loads(content))
        except Exception:  # whatever is wrong with the file, compiling replaces it
            _loaded[path] = _compile(function, leaves)
            with contextlib.suppress(OSError, ValueError, AttributeError, pickle.PicklingError):
                _store(path, pickle.dumps(serialize_executable.serialize(_loaded[path])))
    return _loaded[path]


def _compile(function: Callable[..., Any], leaves: list[Any]) -> Any:
    """Keep the program out of JAX's own cache: one that comes from there is saved without its code."""
    setting = "jax_persistent_cache_min_compile_time_secs"
    threshold = getattr(jax.config, setting)
    jax.config.update(setting, float("inf"))
    try:
        return jax.jit(function).lower(*leaves).compile()
    finally:
        jax.config.update(setting, threshold)


@functools.cache
def _prepare_linear_algebra() -> None:
    """JAX loads LAPACK when it first lowers a call to it, which a stored program skips."""
    jax.jit(jnp.linalg.cholesky).lower(jax.ShapeDtypeStruct((2, 2), jnp.float32))


def _store(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(content)
    os.replace(file.name, path)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
