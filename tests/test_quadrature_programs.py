"""How many programs quadrature compiles for host data."""

import jax
import numpy as np
import pytest
from compilations import no_compiling

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

pytestmark = pytest.mark.end_to_end


def estimates(rows):
    rng = np.random.default_rng(rows)
    return likelihoods.Normal(rng.standard_t(3, rows) * 2, rng.uniform(0.5, 1.5, rows))


def repeats(rows):
    rng = np.random.default_rng(rows)
    return likelihoods.Location(rng.normal(size=(rows, 1)) + rng.standard_t(3, (rows, 4)), dist.StudentT(3))


def counts(rows):
    return likelihoods.Poisson(np.random.default_rng(rows).poisson(4, rows))


def summarise(posterior):
    return posterior.mean, posterior.sd, posterior.status, posterior.interval()


@pytest.mark.parametrize(
    ("data", "prior"),
    [
        (estimates, dist.StudentT(4)),
        (estimates, dist.Cauchy()),
        (estimates, dist.Horseshoe()),
        (estimates, dist.Laplace()),
        (repeats, dist.Normal()),
        (repeats, dist.Logistic()),
    ],
    ids=lambda x: getattr(x, "__name__", type(x).__name__),
)
def test_few_rows_under_a_built_in_prior_compile_nothing(data, prior):
    with no_compiling():
        posterior = jb.posterior(data(300), prior)
        assert np.isfinite([*summarise(posterior)[:3], posterior.lfsr, posterior.log_prob(0.3)]).all()


def test_no_other_small_row_count_compiles():
    prior = dist.Transformed(dist.Normal(), "log")
    summarise(jb.posterior(counts(5), prior))
    with no_compiling():
        for rows in 6, 300:
            summarise(jb.posterior(counts(rows), prior))


def test_no_other_large_row_count_compiles():
    few = jb.posterior(estimates(20_000), dist.Horseshoe())
    with no_compiling():
        assert not jb.posterior(estimates(40_001), dist.Horseshoe()).status.any()
    part = jb.posterior(jax.tree.map(lambda x: x[-50:], estimates(20_000)), dist.Horseshoe())
    np.testing.assert_allclose(few.mean[-50:], part.mean, atol=1e-9)
