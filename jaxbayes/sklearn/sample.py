"""The rows that encodings are learned from."""

from typing import NamedTuple

import numpy as np


class Sample(NamedTuple):
    """A row of weight w is the mean of w observations. Weights are positive."""

    codes: list[np.ndarray]
    """For each column, each row's level."""
    sizes: list[int]
    """How many levels each column has, of which these rows may lack some."""
    target: np.ndarray
    weight: np.ndarray
    is_indicator: bool
    """Whether the target marks a class, so that the weights are trials."""

    def columns(self, chosen: list[int]) -> Sample:
        """With only these."""
        return self._replace(codes=[self.codes[k] for k in chosen], sizes=[self.sizes[k] for k in chosen])
