"""Learned priors compile nothing for a new number of rows, or for the components that follow from it."""

import numpy as np
import pytest
from compilations import no_compiling

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods
from jaxbayes.core.programs import FEW_ROWS

pytestmark = pytest.mark.end_to_end


def effects(*shape):
    """Their range grows with the rows, and so does the number of scales."""
    rng = np.random.default_rng(shape)
    se = rng.uniform(0.5, 1.5, shape)
    return rng.normal(2 * rng.standard_t(3, shape) * (rng.random(shape) < 0.3), se), se


def normal(rows):
    return likelihoods.Normal(*effects(rows))


def vectors(rows):
    return likelihoods.MultivariateNormal(effects(rows, 2)[0], np.eye(2))


def counts(rows):
    return likelihoods.Poisson(np.floor(effects(rows)[0] ** 2) % 20)


@pytest.mark.parametrize(
    ("make", "layout"),
    [(normal, dist.AdaptiveShrinkage), (normal, dist.Nonparametric), (vectors, dist.AdaptiveShrinkage)],
)
def test_one_small_input_compiles_all_that_few_rows_need(make, layout):
    def run(rows):
        fit = jb.fit(make(rows), layout)
        for post in fit.posterior(), fit.apply(make(rows + 2)):
            assert np.isfinite([post.mean, post.sd, *post.interval(), post.lfsr]).all()

    assert normal(1).unit_variance(0.0) == 1  # a family is differentiated once, on first use
    run(30)
    with no_compiling():
        run(7)
        run(300)


@pytest.mark.parametrize(
    ("make", "layout"),
    [
        (normal, dist.AdaptiveShrinkage(fit_mode=True)),
        (normal, dist.PointNormal),
        pytest.param(normal, dist.PointLaplace, marks=pytest.mark.slow),
        pytest.param(vectors, dist.AdaptiveShrinkage, marks=pytest.mark.slow),
        (counts, dist.Nonparametric(np.linspace(0.1, 20, 30))),
    ],
)
def test_a_small_and_a_large_fit_compile_all_that_any_needs(make, layout):
    for rows in 70, FEW_ROWS + 5000:
        jb.fit(make(rows), layout)
    with no_compiling():
        statuses = [jb.fit(make(rows), layout).status for rows in (5, 700, 5000, 2 * FEW_ROWS + 1)]
    assert not any(status & ~jb.Status.BOUNDARY for status in statuses)
