import contextlib

import jax
import pytest
from hypothesis import settings

from jaxbayes.tables.pipeline import startup

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture
def x64():
    """Float64 for JAX arrays. Tests without it run as users do by default, with it switched off."""
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keep the command line's programs out of the user's home, and write none from this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(startup, "compile_cache", contextlib.nullcontext)
        yield


@pytest.fixture
def command(tmp_path, capsys):
    """Run the command line. Gives the result, or None after a mistake, and what was printed."""
    import polars as pl

    from jaxbayes import cli

    def run(verb, *arguments):
        out = tmp_path / "out.csv"
        out.unlink(missing_ok=True)
        status = cli.main([verb, "--out", str(out), *map(str, arguments)])
        printed = capsys.readouterr()
        assert (status, out.exists()) in [(0, True), (2, False)]
        assert not list(tmp_path.glob(".*"))
        if status:
            assert printed.err.count("\n") == 1
            return None, printed.err
        return pl.read_csv(out, schema_overrides={"group": pl.String}), printed.out

    return run


@pytest.fixture(scope="module", autouse=True)
def _release_compiled_code():
    """Each program holds memory maps, and a process crashes at Linux's limit of 65,530."""
    yield
    jax.clear_caches()
