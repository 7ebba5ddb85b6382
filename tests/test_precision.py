"""The precision rule."""

import subprocess
import sys
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

ESTIMATE = 1e9 + np.array([-3.0, 0, 3])


def results(data, prior):
    posterior = jb.posterior(data, prior)
    return [
        posterior.mean,
        posterior.sd,
        posterior.log_marginal,
        *posterior.interval(),
        posterior.sample(jax.random.key(0)),
    ]


def test_importing_changes_no_setting_and_starts_no_backend():
    script = """
import jax
from jax._src import xla_bridge
before = dict(jax.config.values)
import sys, jaxbayes
jaxbayes.fit, jaxbayes.likelihoods.Poisson([1], [2]), jaxbayes.distributions.Gamma(1, 2)
assert {name: jax.config.values[name] for name in before} == before
assert not xla_bridge.backends_are_initialized()
assert "polars" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_host_data_give_float64_numpy_arrays():
    found = results(likelihoods.Normal(ESTIMATE.tolist(), 1), dist.Normal(1e9, 1))
    assert all(type(x) is np.ndarray and x.dtype == np.float64 for x in found)
    np.testing.assert_array_equal(found[0] - 1e9, [-1.5, 0, 1.5])
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(("enabled", "dtype"), [(False, np.float32), (True, np.float32), (True, np.float64)])
def test_jax_arrays_keep_their_dtype(enabled, dtype):
    with jax.enable_x64(enabled):
        found = results(likelihoods.Normal(jnp.arange(3, dtype=dtype), np.ones(3)), dist.Normal(0, 1))
    assert all(isinstance(x, jax.Array) and x.dtype == dtype for x in found)


def test_host_data_closed_over_in_a_transformation():
    def scaled(factor):
        fit = jb.fit(likelihoods.Normal(ESTIMATE, 1), dist.Normal, method="ml")
        return factor * (fit.posterior().mean[2] - 1e9)

    assert jax.grad(jax.jit(scaled))(1.0) == pytest.approx(2.5)


def test_constructors_keep_dtypes_and_jax_arrays():
    counts, exposure = np.arange(3), jnp.ones(3)
    data = likelihoods.Poisson(counts, exposure)
    assert data.count.dtype == counts.dtype
    assert data.exposure is exposure


def aligned_ones(dtype=np.float64):
    """An array that JAX can read in place."""
    spare = np.ones(10_016, dtype)
    return spare[-spare.ctypes.data % 64 // spare.itemsize :][:10_000]


VIEWS = {
    "numpy": lambda x: x,
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "pandas": lambda x: pd.Series(x, copy=False),
    "polars": pl.Series,
    "arrow": pa.array,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_result_does_not_change_when_its_input_does(view):
    ones = aligned_ones()
    data, prior = likelihoods.Normal(view(ones), 1), dist.Normal(0, view(ones))
    posterior = jb.posterior(data, prior)
    stein = jb.credibility.james_stein(view(ones), target=view(ones))
    ones[:] = 7
    np.testing.assert_array_equal(posterior.mean, 0.5)
    np.testing.assert_array_equal([data.estimate, prior.scale, stein.posterior().mean], 1)


def test_a_result_on_the_device_does_not_share_memory_with_a_numpy_input():
    ones = aligned_ones(np.float32)
    posterior = jb.posterior(likelihoods.Normal(ones, 1), dist.Normal(0, jnp.ones(())))
    ones[:] = 7
    np.testing.assert_array_equal(posterior.mean, 0.5)


def test_a_large_array_is_copied_once():
    data = likelihoods.Normal(np.ones(10_000), 1)
    posterior = jb.posterior(data, dist.Normal(0, 1))
    assert np.shares_memory(posterior.data.estimate, data.estimate)
    assert np.shares_memory(likelihoods.Normal(posterior.mean, 1).estimate, posterior.mean)


def test_objects_keep_their_values_and_a_word_is_refused_with_its_row():
    mixed = pd.Series([np.int64(1), 2.7, None, Decimal("-3.9")])
    np.testing.assert_array_equal(likelihoods.Normal(mixed, 1).estimate, [1, 2.7, np.nan, -3.9])
    with pytest.raises(ValueError, match=r"estimate .* row 2 has 'two'"):
        likelihoods.Normal(mixed.fillna("two"), 1)


def test_a_posterior_can_leave_jit_and_vmap():
    @jax.jit
    @jax.vmap
    def build(loc):
        return jb.posterior(likelihoods.Normal(jnp.array([0.0, 2.0]), 1.0), dist.Normal(loc, 1.0))

    np.testing.assert_allclose(build(jnp.array([0.0, 10.0])).mean, [[0, 1], [5, 6]])


def test_a_missing_moment_is_infinite_and_flagged():
    posterior = jb.posterior(likelihoods.Variance(1.0, [0.5, 2, 20]), dist.InverseGamma(0.5, 1.0))
    np.testing.assert_array_equal(np.isinf([posterior.mean, posterior.sd]), [[1, 0, 0], [1, 1, 0]])
    assert posterior.status.tolist() == [jb.Status.NO_MOMENT, jb.Status.NO_MOMENT, 0]
