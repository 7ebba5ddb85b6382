"""Sharded rows give the answer of one device, and no device gathers them. `sharded.py` does the checks."""

import socket
import subprocess
import sys

import numpy as np
import pytest
import sharded

from jaxbayes import likelihoods
from jaxbayes.numerics.devices import spread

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
