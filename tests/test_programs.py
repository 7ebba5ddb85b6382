"""Compiled programs on disk."""

import subprocess
import sys

import numpy as np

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
