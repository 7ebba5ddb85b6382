"""Timing jaxbayes beside a peer, in one process, after checking that their answers agree."""

import ctypes
import dataclasses
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

HEADER = (
    "| Benchmark | jaxbayes | Peer | Peer's time | Ratio | Target | Met "
    "| First call | Peak memory | Difference |\n"
    "|---|--:|---|--:|--:|--:|---|--:|--:|--:|"
)
BENCHMARKS: dict[str, Callable] = {}


def benchmark(function):
    """Register a generator of `Race`s under its name."""
    BENCHMARKS[function.__name__] = function
    return function


@dataclasses.dataclass
class Race:
    """Two ways to the same arrays. `target` is the least ratio of the peer's time to ours."""

    name: str
    ours: Callable
    peer_name: str
    peer: Callable
    target: float
    tolerance: float | None = 1e-6
    """The largest difference allowed, relative to each array's largest entry."""
    peer_seconds: Callable | None = None
    """For a peer that times itself, or that runs on a part of the input: its time from ours of it."""

    def run(self) -> str:
        """A row of the table."""
        first, answer = timed(self.ours)
        _, expected = timed(self.peer)
        difference = self._difference(answer, expected)
        del answer, expected
        memory = _peak_memory(self.ours)
        ours, peer = median_time(self.ours), median_time(self.peer)
        if self.peer_seconds is not None:
            peer = self.peer_seconds(peer)
        met = "yes" if peer / ours >= self.target else "**no**"
        cells = (
            self.name,
            duration(ours),
            self.peer_name,
            duration(peer),
            f"{peer / ours:.3g}×",
            f"{self.target:g}×",
        )
        return f"| {' | '.join(cells)} | {met} | {first:.1f} s | {memory} | {difference} |"

    def _difference(self, answer, expected) -> str:
        if self.tolerance is None:
            return ""
        pairs = zip(jax.tree.leaves(answer), jax.tree.leaves(expected), strict=True)
        difference = max(np.abs(np.asarray(a)[: len(b)] - b).max() / np.abs(b).max() for a, b in pairs)
        if not difference <= self.tolerance:
            raise AssertionError(f"{self.name}: the answers differ by {difference:.1e}")
        return f"{difference:.0e}"


def paced(name: str, ours: Callable, seconds: float) -> Race:
    """A race against a time limit."""
    return Race(name, ours, "the target", lambda: None, 1, None, lambda _: seconds)


def timed(function):
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def median_time(function) -> float:
    """The median of 3 to 25 calls, as many as fit in about two seconds."""
    times: list[float] = []
    while len(times) < 3 or (len(times) < 25 and sum(times) < 2):
        times.append(timed(function)[0])
    return statistics.median(times)


def _peak_memory(function) -> str:
    """How far a warm call raises the process's resident memory. Only Linux can reset the peak."""

    def megabytes(field: str) -> float:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024

    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except OSError, AttributeError:
        return ""
    before = megabytes("VmRSS")
    timed(function)
    return f"{megabytes('VmHWM') - before:.0f} MB"


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"
