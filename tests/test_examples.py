"""Each example beats its baseline on held-out data."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
SHARES = {"collapsed_sampling": 0.8, "network_prior": 0.8, "through_fit": 0.7, "tracking": 0.6}


@pytest.mark.end_to_end
@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_the_error_falls_below_a_share_of_the_baselines(name):
    baseline, error = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]()
    assert error < SHARES[name] * baseline
