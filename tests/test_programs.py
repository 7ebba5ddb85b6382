"""Compiled programs on disk."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

SCRIPT = """
import sys
from pathlib import Path
import numpy as np
from jaxbayes.numerics import programs

@programs.jit_with("power")
def solve(matrix, power):
    print("traced")
    return {"x": programs.jnp.linalg.inv(matrix).sum() ** power}

calls = [(2, 2, 1), (4, 2, 1), (2, 3, 1), (2, 3, 2)]
with programs.kept_in(Path(sys.argv[1]), quick=True):
    print(*(solve(k * np.eye(size), power)["x"] for k, size, power in calls))
"""


def test_a_second_run_traces_nothing_and_a_damaged_program_is_replaced(tmp_path):
    def traces():
        lines = subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path], text=True).splitlines()
        np.testing.assert_array_equal(np.array(lines[-1].split(), float), [1, 0.5, 1.5, 2.25])
        return lines.count("traced")

    assert traces() == 3
    next(tmp_path.glob("*/*")).write_bytes(b"damaged")
    assert traces() == 1
    assert traces() == 0


@pytest.mark.end_to_end
def test_hasty_programs_give_the_same_result_and_serve_a_file_of_another_length(tmp_path, command):
    rats = pl.read_csv(Path(__file__).parents[1] / "configs/data/rat_tumours.csv")
    arguments = [
        data := tmp_path / "rats.csv",
        "--model",
        "binomial",
        "--column",
        "successes=tumours",
        "--column",
        "trials=rats",
    ]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), "JAX_LOG_COMPILES": "1"}
    for rows in 71, 66:
        rats.head(rows).write_csv(data)
        run = [sys.executable, "-m", "jaxbayes", "fit", *arguments, "--out", "-"]
        done = subprocess.run(run, env=environment, capture_output=True, check=True)
        assert (b"XLA compilation" in done.stderr) == (rows == 71)
        assert_frame_equal(
            pl.read_csv(done.stdout), command("fit", *arguments)[0].cast({"group": int}), rel_tol=1e-9
        )
