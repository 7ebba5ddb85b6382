"""Sharded rows give the answer of one device, and no device gathers them. `sharded.py` does the checks."""

import os
import socket
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import sharded

from jaxbayes import likelihoods
from jaxbayes.core.devices import spread

pytestmark = pytest.mark.end_to_end
slow = pytest.mark.slow


def run(axes, call, names, processes=1):
    """Run the checks in fresh processes, which count their devices anew."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, sharded.__file__, axes, call, ",".join(names)]
    commands = [command] if processes == 1 else [[*command, str(port), str(i)] for i in range(processes)]
    children = [subprocess.Popen(c, stdout=subprocess.PIPE, text=True) for c in commands]
    try:
        for child in children:
            printed = child.communicate(timeout=900)[0].splitlines()
            assert child.returncode == 0
            assert [line for line in printed if line in names] == names
    finally:
        for child in children:
            child.kill()


@pytest.mark.parametrize(
    ("axes", "call", "names"),
    [
        ("Auto", "jit", ["nonparametric"]),
        ("Explicit", "jit", ["quadrature", "gradient"]),
        *(
            pytest.param(axes, call, list(sharded.CASES), marks=slow)
            for axes in ("Auto", "Explicit")
            for call in ("eager", "jit")
        ),
    ],
)
def test_four_devices(axes, call, names):
    run(axes, call, names)


@pytest.mark.parametrize(
    ("axes", "names"), [("Explicit", ["reml"]), pytest.param("Auto", list(sharded.CASES), marks=slow)]
)
def test_two_processes(axes, names):
    run(axes, "eager", names, processes=2)


def test_one_device_leaves_host_rows_alone():
    data = likelihoods.Normal(np.zeros(2**17), 1)
    assert spread(data) is data


def test_the_command_line_spreads_its_rows(tmp_path):
    rng = np.random.default_rng(0)
    estimate = rng.normal(1e9, 2, 70_001)
    pl.DataFrame({"estimate": estimate, "se": 1.0}).write_parquet(data := tmp_path / "data.parquet")
    out, saved = tmp_path / "out.parquet", tmp_path / "fit.json"
    mean, variance = estimate.mean(), estimate.var()
    for arguments in (
        ["fit", data, "--model", "normal", "--method", "ml", "--save", saved],
        ["apply", saved, data],
    ):
        command = [sys.executable, "-m", "jaxbayes", *arguments, "--out", out]
        subprocess.run(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}, check=True)
        found = pl.read_parquet(out)["posterior_mean"]
        np.testing.assert_allclose(found, estimate - (estimate - mean) / variance, rtol=0, atol=1e-5)
