"""The precision rule."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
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


def test_constructors_keep_arrays_as_given():
    counts = np.arange(3)
    assert likelihoods.Poisson(counts, 1).count is counts


def test_a_result_does_not_change_when_its_input_does():
    estimate = np.ones(10_000)
    posterior = jb.posterior(likelihoods.Normal(estimate, 1), dist.Normal(0, 1))
    estimate[:] = 7
    np.testing.assert_array_equal(posterior.mean, 0.5)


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
