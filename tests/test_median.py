import jax.numpy as jnp
import numpy as np
import pytest

from jaxbayes.numerics.median import weighted_median


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("counts", [[1, 1, 1, 1, 1], [1, 1, 0, 1, 1], [0, 3, 1, 0, 2], [9, 0, 0, 1, 1]])
def test_counts_repeat_values(array, counts):
    values = np.array([4.0, 0.0, 2.5, 2.5, 7.0])
    found = weighted_median(array(values), array(np.array(counts, float)))
    assert found == np.median(np.repeat(values, counts))
    assert type(found) is type(array(values))
