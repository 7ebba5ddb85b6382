import os

import jax
import pytest
from hypothesis import settings

# Compiling is nearly all of the suite's time, and these flags halve it. Set XLA_FLAGS to do without them.
OLD_EMITTERS = " --xla_cpu_use_fusion_emitters=false" if jax.__version_info__ < (0, 11) else ""
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0" + OLD_EMITTERS)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture
def x64():
    """Float64 for JAX arrays. Tests without it run as users do by default, with it switched off."""
    with jax.enable_x64(True):
        yield


@pytest.fixture
def unoptimised():
    """Compile faster, for a test whose time is all compilation."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keep the command line's compiled code out of the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
