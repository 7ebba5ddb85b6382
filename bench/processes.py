"""The time and the peak memory of a whole process."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
REPEATS = 3
BARE = "import jax; jax.jit(lambda x: x + 1)(1.0).block_until_ready()"
# A child's peak memory starts from its parent's, so a small process stands between.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
output = subprocess.check_output(sys.argv[1:], text=True, timeout=600)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
print(output, end="")
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    output: str

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.megabytes:.0f} MB"


def measured(*command, **environment):
    launch, environment = [sys.executable, "-S", "-c", LAUNCHER, *command], os.environ | environment
    figures, output = subprocess.check_output(launch, cwd=ROOT, env=environment, text=True).split("\n", 1)
    return Cost(*map(float, figures.split()), output)


def once(*arguments, **environment):
    """Python with these arguments. Unless the environment is `with_cache`, it has no compiled code."""
    return measured(sys.executable, *arguments, **{"JAX_ENABLE_COMPILATION_CACHE": "false"} | environment)


def bare():
    return once("-c", BARE)


def in_turns(*runs):
    """Each run's median cost. They take turns, since a shared machine's speed drifts."""
    rounds = [[run() for run in runs] for _ in range(REPEATS)]
    return [sorted(costs)[REPEATS // 2] for costs in zip(*rounds, strict=True)]


def with_cache(folder):
    """An environment with an empty cache for compiled code."""
    return {
        "JAX_ENABLE_COMPILATION_CACHE": "true",
        "JAX_COMPILATION_CACHE_DIR": tempfile.mkdtemp(dir=folder),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
