"""The command line's use of JAX's persistent cache."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import polars as pl
import pytest

from jaxbayes.tables.pipeline.startup import compile_cache

RATS = pl.read_csv(Path(__file__).parents[1] / "configs/data/rat_tumours.csv")
ROLES = ["--model", "binomial", "--column", "successes=tumours", "--column", "trials=rats"]


@pytest.fixture
def run(tmp_path):
    """Fit the first rows in a process of its own. Gives the result, and the files in the default cache."""
    clean = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}

    def run(rows, **environment):
        RATS.head(rows).write_csv(tmp_path / "rats.csv")
        done = subprocess.run(
            [sys.executable, "-m", "jaxbayes", "fit", tmp_path / "rats.csv", *ROLES, "--out", "-"],
            env=clean | {"XDG_CACHE_HOME": str(tmp_path)} | environment,
            capture_output=True,
            check=True,
        )
        return done.stdout, set(tmp_path.glob("jaxbayes/*/*-cache"))

    return run


@pytest.mark.end_to_end
def test_the_cache_serves_another_length_and_survives_damage(run):
    result, programs = run(71)
    assert programs
    assert run(66)[1] == programs
    for path in programs:
        content = bytearray(path.read_bytes())
        content[len(content) // 2 : len(content) // 2 + 64] = bytes(64)
        path.write_bytes(content)
    assert run(71)[0] == result


@pytest.mark.end_to_end
def test_jax_settings_are_honoured(run, tmp_path):
    assert not run(8, JAX_ENABLE_COMPILATION_CACHE="false")[1]
    assert not run(8, JAX_COMPILATION_CACHE_DIR=str(tmp_path / "own"))[1]
    assert list(tmp_path.glob("own/*-cache"))
    assert sum(path.stat().st_size for path in run(8, JAX_COMPILATION_CACHE_MAX_SIZE="30000")[1]) <= 30000


@pytest.mark.parametrize(("mode", "is_used"), [(0o700, True), (0o777, False)])
def test_only_a_private_folder_is_used_and_the_settings_come_back(tmp_path, monkeypatch, mode, is_used):
    if jax.config.jax_compilation_cache_dir:
        pytest.skip("a cache is set already")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (folder := tmp_path / "jaxbayes/jax").mkdir(parents=True)
    folder.chmod(mode)
    before = dict(jax.config.values)
    with compile_cache():
        assert jax.config.jax_compilation_cache_dir == (str(folder) if is_used else None)
        assert 0 < jax.config.jax_compilation_cache_max_size <= 2**28
    assert jax.config.values == before
