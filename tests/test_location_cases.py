"""Location posteriors against the reference cases, and against seeded problems of the same kinds."""

import itertools
import json

import jax
import numpy as np
import pytest
from location_reference import FAMILIES, NOISES, as_batch, errors, random_problem, solve
from reference import CASES, load
from scipy import integrate

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods
from jaxbayes.core.precision import compiled
from jaxbayes.inference.engines.scale_mixture import ScaleMixturePosterior
from jaxbayes.numerics.quadrature.integrand import Integrand, RequestedDerivatives
from jaxbayes.numerics.quadrature.trapezoid import trapezoid
from jaxbayes.numerics.support import REAL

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
    problems, answers = cases + seeded, [*map(expected, cases), *map(solve, seeded)]
    for width in 200, 32, 1:  # long rows are compiled, short ones are not, and single ones may be mixtures
        if rows := [i for i, problem in enumerate(problems) if len(problem["y"]) <= width]:
            posterior = jb.posterior(*as_batch([problems[i] for i in rows], width))
            assert (errors(posterior, [answers[i] for i in rows]) < LIMITS).all()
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


@pytest.mark.parametrize(
    ("noise", "prior", "width"),
    [("student_t", "student_t", 20), ("logistic", "normal", 4)],
)
def test_what_the_trapezoid_rule_accepts_is_right(noise, prior, width):
    """A few rows, or long ones, go straight to the sweep; so here the fast rule is tried by itself."""
    rng = np.random.default_rng(width)
    problems = [random_problem(rng, noise, prior, min(width, 6)) for _ in range(40)]
    if width == 20:  # a lesser cluster makes a peak that is far sharper than any one observation's
        for gap in np.linspace(5, 12, 8):
            cluster = {"y": [0.0] * 9 + [gap] * 8, "noise": {"family": noise, "scale": 0.52, "df": 2.5}}
            problems.append(cluster | {"prior": {"family": prior, "loc": 0.0, "scale": 15.0, "df": 7.0}})

    @compiled
    def both_grids(data, prior):
        integrand = Integrand((prior.factor(), data.factor(REAL)), order=2)
        sums = jax.lax.map(lambda k: trapezoid(integrand, RequestedDerivatives(), k), np.arange(2))
        mass, first, second = sums.values.swapaxes(0, 1)
        origin, unit = sums.origin[:, 0], sums.unit[:, 0]
        return (
            sums.mass_error[:, 0],
            origin + unit * first / mass,
            unit**2 * (second / mass - (first / mass) ** 2),
        )

    error, mean, variance = both_grids(*as_batch(problems, width))
    exact_mean, exact_variance = np.transpose([solve(problem)[:2] for problem in problems])
    accepted = error < np.inf
    assert accepted[1].mean() > 0.25
    assert (abs(mean - exact_mean) < 1e-8 * exact_variance**0.5 + 4 * np.spacing(abs(mean)))[accepted].all()
    assert (abs(variance / exact_variance - 1) < 1e-7)[accepted].all()


@pytest.mark.parametrize(
    ("noise", "prior"),
    [("normal", "horseshoe"), ("normal", "student_t"), ("normal", "cauchy"), ("student_t", "normal")],
)
def test_the_scale_mixture_rule_errs_by_no_more_than_it_reports(noise, prior):
    rng = np.random.default_rng(0)
    problems = [random_problem(rng, noise, prior, 1) for _ in range(64)]
    for problem, df in zip(problems, itertools.cycle([0.5, 1.2, 2.0, 4.0, 9.0, 40.0, 1000.0])):
        for part in problem["noise"], problem["prior"]:
            part.update({"df": df} if "df" in part else {})
    answers = [*map(solve, problems)]
    # Rows that are taken together all get the nodes that the hardest needs.
    for rows in slice(None), *(slice(i, i + 1) for i in range(len(problems))):
        posterior = jb.posterior(*as_batch(problems[rows]))
        assert type(posterior) is ScaleMixturePosterior
        assert (errors(posterior, answers[rows]) < posterior.error).all()
        assert not posterior.status.any()


def test_the_scale_mixture_rule_reaches_the_normal_and_flags_what_it_cannot_reach():
    with pytest.warns(jb.NumericalWarning, match="inaccurate"):
        posterior = jb.posterior(likelihoods.Normal([0.3, 900, 1e8], 1), dist.StudentT(np.inf, 0, 1))
    np.testing.assert_allclose([posterior.mean[:2], posterior.variance[:2]], [[0.15, 450], [0.5, 0.5]], 1e-9)
    assert (posterior.status & jb.Status.INACCURATE != 0).tolist() == [False, False, True]
    assert np.isnan(posterior.mean[2])


@pytest.mark.end_to_end
def test_easy_and_hard_rows_keep_their_places_over_blocks():
    rng = np.random.default_rng(0)
    y = rng.standard_t(2, (40_001, 7)) + rng.normal(0, 3, (40_001, 1))
    y[::3, :3] += 10 ** rng.uniform(0, 3, (13_334, 1))
    scale = 10 ** rng.uniform(-1, 2, len(y))
    posterior = jb.posterior(likelihoods.Location(y, dist.StudentT(2)), dist.Normal(0.0, scale))
    assert not posterior.status.any()
    noise = {"family": "student_t", "scale": 1.0, "df": 2.0}
    for row in [*range(0, len(y), 1000), 32_767, 32_768]:
        answer = solve(
            {"y": y[row], "noise": noise, "prior": {"family": "normal", "loc": 0, "scale": scale[row]}}
        )
        found = posterior.mean[row], posterior.variance[row], posterior.log_marginal[row]
        assert found == pytest.approx(answer[:3], rel=1e-8, abs=1e-9)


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


@pytest.mark.parametrize("gap", [3.0, 40.0])
def test_a_cliff_beside_a_plateau(gap):
    """Between equal clusters the likelihood is flat. Past them it falls before a long panel's first node."""
    y = np.array([0.0] * 1000 + [gap] * 1000 + [np.nan])
    theta = np.linspace([-0.02, 0, gap], [0, gap, gap + 0.02], 4001)
    heights = np.exp(-1000 * (abs(theta) + abs(theta - gap) - gap) - (theta - 1) ** 2 / 50)
    mass, first = (integrate.simpson(heights * theta**k, x=theta, axis=0).sum() for k in (0, 1))
    posterior = jb.posterior(likelihoods.Location(y, dist.Laplace()), dist.Normal(1, 5))
    assert (posterior.mean, posterior.status) == (pytest.approx(first / mass, abs=1e-9), 0)
