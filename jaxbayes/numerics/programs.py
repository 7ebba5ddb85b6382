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
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import serialize_executable

from jaxbayes.numerics.pytree import is_traced

P = ParamSpec("P")
T = TypeVar("T")

QUICK_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
}
"""These halve the time to compile, for code that runs a few times slower."""
if jax.__version_info__ < (0, 11):
    QUICK_OPTIONS["xla_cpu_use_fusion_emitters"] = False


class _Store(NamedTuple):
    folder: Path
    options: dict[str, Any]
    loaded: dict[str, Any]

    def program(self, name: str, function: Callable[..., Any], leaves: list[Any]) -> Any:
        if name not in self.loaded:
            try:
                self.loaded[name] = _load(self.folder / name)
            except Exception:  # whatever is wrong with the file, compiling replaces it
                self.loaded[name] = jax.jit(function).lower(*leaves).compile(self.options)
                with contextlib.suppress(OSError, ValueError, AttributeError, pickle.PicklingError):
                    _save(self.loaded[name], self.folder / name)
        return self.loaded[name]


_store: _Store | None = None


@contextlib.contextmanager
def kept_in(folder: Path, *, quick: bool = False) -> Iterator[None]:
    """Keep programs on disk. They are told apart by name, so this is not for users' own functions."""
    global _store
    jax.config.update("jax_traceback_in_locations_limit", 0)  # nobody debugs these, and they load sooner
    if jax.device_count() > 1:  # only JAX's own cache can place a program on several devices
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    else:
        jax.config.update("jax_enable_compilation_cache", False)  # what it gives cannot be stored again
        sources = [
            (path, path.stat().st_mtime_ns) for path in sorted(Path(__file__).parents[1].rglob("*.py"))
        ]
        options = QUICK_OPTIONS if quick and jax.default_backend() == "cpu" else {}
        device = jax.devices()[0].device_kind, platform.node(), os.environ.get("XLA_FLAGS")
        _store = _Store(folder / _digest(sources, device, options, jax.__version__), options, {})
    try:
        yield
    finally:
        _store = None


def is_quick() -> bool:
    """Whether the code being traced had better be short than fast."""
    return _store is not None and bool(_store.options)


def jit(function: Callable[P, T], static: tuple[str, ...] = ()) -> Callable[P, T]:
    """`jax.jit`, with the names of the static arguments."""
    jitted = jax.jit(function, static_argnames=static or None)
    code = inspect.unwrap(function).__code__
    named = set(code.co_freevars) <= {"__class__"}  # a closure is more than its name says

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if _store is None or not named or is_traced((args, kwargs)):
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
        return _store.program(name, of_leaves, leaves)(*leaves)

    return call


def jit_with(*static: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`jit` as a decorator that names the static arguments."""
    return lambda function: jit(function, static)


def _load(path: Path) -> Any:
    if b"lapack" in (content := path.read_bytes()):
        _prepare_linear_algebra()
    return serialize_executable.deserialize_and_load(*pickle.loads(content))


@functools.cache
def _prepare_linear_algebra() -> None:
    """JAX loads LAPACK when it first lowers a call to it, which a stored program skips."""
    jax.jit(jnp.linalg.cholesky).lower(jax.ShapeDtypeStruct((2, 2), jnp.float32))


def _save(program: Any, path: Path) -> None:
    content = pickle.dumps(serialize_executable.serialize(program))
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(content)
    os.replace(file.name, path)


def _digest(*parts: Any) -> str:
    text = re.sub(r" at 0x\w+", "", repr(parts))  # a function's address differs from run to run
    return hashlib.sha256(text.encode()).hexdigest()[:32]
