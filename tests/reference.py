"""Loading the reference cases. Each one's `expected.json` credits its data and states its tolerance."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

CASES = Path(__file__).parent / "cases"


class Case(NamedTuple):
    columns: dict
    values: dict
    tolerance: dict

    def check(self, got, expected, rtol="rtol"):
        np.testing.assert_allclose(got, expected, rtol=self.tolerance[rtol], atol=self.tolerance["atol"])

    def check_log_likelihood(self, got, expected):
        np.testing.assert_allclose(got, expected, rtol=0, atol=self.tolerance["log_likelihood_atol"])


def load(name):
    table = np.genfromtxt(CASES / name / "data.csv", delimiter=",", names=True)
    expected = json.loads((CASES / name / "expected.json").read_text())
    return Case(
        {column: table[column] for column in table.dtype.names}, expected["values"], expected["tolerance"]
    )


def central_difference(function, x, step=1e-5):
    """The derivative of a host function of one number, with an error of order step⁴."""
    near, far = (function(x + h) - function(x - h) for h in (step, 2 * step))
    return (8 * near - far) / (12 * step)
