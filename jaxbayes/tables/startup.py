"""Settings for a process that runs one job and ends."""

import gc
import os
import warnings
from pathlib import Path

import jaxbayes


def start_jax() -> None:
    """Load JAX, with the code that earlier runs compiled."""
    gc.set_threshold(100_000)  # tracing makes many objects and little garbage
    _keep_compiled_code()
    warnings.simplefilter("ignore", jaxbayes.NumericalWarning)  # the summary says it


def _keep_compiled_code() -> None:
    """Compiling is most of the time that a small file takes, so reuse it between runs."""
    import jax

    from jaxbayes.numerics import programs

    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxbayes"
    cache = Path(jax.config.jax_compilation_cache_dir or default)  # type: ignore[attr-defined]
    programs.keep_in(cache / "programs")
    jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    warnings.filterwarnings("ignore", message="Error (reading|writing) persistent compilation cache")
