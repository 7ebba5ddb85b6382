"""How the command line runs JAX."""

import atexit
import contextlib
import gc
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import jaxbayes

_FEW_ROWS = 1024


@contextlib.contextmanager
def running_jax(rows: int, by: str | None) -> Iterator[None]:
    """Use the code that earlier runs compiled. If the job is one fit of few rows, compile it hastily."""
    gc.set_threshold(100_000)  # tracing makes many objects and little garbage
    atexit.register(gc.freeze)  # and the last collection would visit them all
    from jaxbayes.numerics import programs

    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxbayes"
    folder = Path(os.environ.get("JAX_COMPILATION_CACHE_DIR") or default)
    with warnings.catch_warnings(), programs.kept_in(folder, quick=by is None and rows <= _FEW_ROWS):
        warnings.simplefilter("ignore", jaxbayes.NumericalWarning)  # the summary says it
        warnings.filterwarnings("ignore", message="Error (reading|writing) persistent compilation cache")
        yield
