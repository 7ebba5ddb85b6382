"""Run the benchmarks named on the command line, or all of them, and print a Markdown table."""

import sys

import jax

from bench import (  # noqa: F401 - importing registers the benchmarks
    bulk,
    checks,
    command_line,
    conjugate,
    credibility,
    decisions,
    encoder,
    generalised,
    gradients,
    learned,
    location,
    mixed,
    two_stage,
)
from bench.harness import BENCHMARKS, HEADER

if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
    sys.exit(f"no benchmark is named {', '.join(unknown)}; choose from {', '.join(BENCHMARKS)}")
jax.config.update("jax_enable_x64", True)
print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n\n{HEADER}")
for name in sys.argv[1:] or BENCHMARKS:
    for race in BENCHMARKS[name]():
        print(race.run(), flush=True)
