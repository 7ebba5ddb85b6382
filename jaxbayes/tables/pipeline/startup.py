"""How the command line runs JAX."""

import atexit
import contextlib
import gc
import os
import stat
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

lazy import jax
lazy from jax.experimental.compilation_cache.compilation_cache import reset_cache

lazy from jaxbayes.core.status import NumericalWarning

_MOST_CACHED_BYTES = 2**28


@contextlib.contextmanager
def running_jax() -> Iterator[None]:
    """Use the code that earlier runs compiled."""
    gc.set_threshold(100_000)  # tracing makes many objects and little garbage
    atexit.register(gc.freeze)  # and the last collection would visit them all
    with warnings.catch_warnings(), compile_cache():
        warnings.simplefilter("ignore", NumericalWarning)  # the summary says it
        warnings.filterwarnings("ignore", message="Error (reading|writing) persistent compilation cache")
        yield


@contextlib.contextmanager
def compile_cache() -> Iterator[None]:
    """Switch JAX's persistent cache on for a while. A setting in the environment has the last word."""
    wanted: dict[str, Any] = {"jax_persistent_cache_min_compile_time_secs": 0}
    if (
        jax.config.values["jax_enable_compilation_cache"]
        and not jax.config.values["jax_compilation_cache_dir"]
    ):
        wanted["jax_compilation_cache_dir"] = _private_folder()
        wanted["jax_compilation_cache_max_size"] = _MOST_CACHED_BYTES
    before = {name: jax.config.values[name] for name in wanted if name.upper() not in os.environ}

    def use(settings: dict[str, Any]) -> None:
        for name in before:
            jax.config.update(name, settings[name])
        reset_cache()

    use(wanted)
    try:
        yield
    finally:
        use(before)


def _private_folder() -> str | None:
    """The cache holds machine code, so a folder that others can write to is not used."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxbayes" / "jax"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = folder.stat()
    except OSError, RuntimeError:  # no home, or one that is read-only
        return None
    if os.name == "posix" and (found.st_uid != os.getuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
        return None
    return str(folder)
