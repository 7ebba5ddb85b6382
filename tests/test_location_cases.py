"""Location posteriors against the reference cases, and against seeded problems of the same kinds."""

import itertools
import json

import numpy as np
import pytest
from location_reference import FAMILIES, NOISES, as_batch, errors, random_problem, solve
from reference import CASES, load

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

PROBLEMS = json.loads((CASES / "location.json").read_text())
PAIRS = list(itertools.product(NOISES, FAMILIES))
LIMITS = np.array([[1e-8], [1e-7], [1e-8]])  # the mean in sd, the variance, the log marginal


def expected(problem):
    return problem["mean"], problem["variance"], problem["log_marginal"]


@pytest.mark.parametrize(("noise", "prior"), PAIRS)
def test_every_pair(noise, prior):
    cases = [p for p in PROBLEMS if (p["noise"]["family"], p["prior"]["family"]) == (noise, prior)]
    rng = np.random.default_rng(PAIRS.index((noise, prior)))
    seeded = [random_problem(rng, noise, prior) for _ in range(8 - len(cases))]
    posterior = jb.posterior(*as_batch(cases + seeded, width=200))
    assert (errors(posterior, [*map(expected, cases), *map(solve, seeded)]) < LIMITS).all()
    assert not posterior.status.any()


def test_the_slow_reference_agrees_with_the_cases():
    for problem in PROBLEMS:
        if len(problem["y"]) <= 6:
            mean, variance, log_marginal, _ = solve(problem)
            assert mean == pytest.approx(problem["mean"], rel=1e-15, abs=1e-9 * variance**0.5)
            assert (variance, log_marginal) == pytest.approx(expected(problem)[1:], rel=1e-9)


@pytest.mark.parametrize(
    ("name", "prior"),
    [("laplace", dist.Laplace()), ("cauchy", dist.Cauchy()), ("student_t3", dist.StudentT(3))],
)
def test_robust_normal_mean(name, prior):
    case = load("robust_normal_mean")
    posterior = jb.posterior(likelihoods.Normal(case.columns["estimate"], case.columns["se"]), prior)
    case.check(posterior.mean, case.values[name]["posterior_mean"])
    case.check(posterior.sd, case.values[name]["posterior_sd"])
    case.check(posterior.log_marginal, case.values[name]["log_marginal_density"])
    assert np.isnan(posterior.credibility).all()


def test_the_fast_rule_and_its_fallbacks_agree_over_many_blocks():
    """Up to 32 columns the trapezoid rule goes first; with more, every row is swept."""
    rng = np.random.default_rng(0)
    y = rng.standard_t(2, (3001, 7)) + rng.normal(0, 3, (3001, 1))
    y[::3, :3] += 10 ** rng.uniform(0, 3, (1001, 1))
    prior = dist.Normal(0.0, 10 ** rng.uniform(-1, 2, 3001))
    fast, swept = (
        jb.posterior(
            likelihoods.Location(np.pad(y, [(0, 0), (0, extra)], constant_values=np.nan), dist.StudentT(2)),
            prior,
        )
        for extra in (0, 26)
    )
    assert (errors(fast, np.transpose([swept.mean, swept.variance, swept.log_marginal])) < LIMITS).all()
    assert not (fast.status | swept.status).any()


def test_a_long_row_of_laplace_noise():
    """The log likelihood is piecewise linear, so the integral is a sum of Gauss rules between the kinks."""
    y = np.sort(np.random.default_rng(1).laplace(0.3, 1, 2001))
    roots, weights = np.polynomial.legendre.leggauss(6)
    edges = y[700:1300]
    theta = (edges[:-1, None] + np.diff(edges)[:, None] * (roots + 1) / 2).ravel()
    logs = -abs(theta[:, None] - y).sum(axis=1) - theta**2 / 2
    mass = np.exp(logs - logs.max()) * (np.diff(edges)[:, None] * weights).ravel()
    mean = np.average(theta, weights=mass)
    posterior = jb.posterior(likelihoods.Location(y, dist.Laplace()), dist.Normal())
    np.testing.assert_allclose(
        [posterior.mean, posterior.variance], [mean, np.average((theta - mean) ** 2, weights=mass)], rtol=1e-9
    )
