"""The same data in another form give the same answer, in every model and under every prior."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jaxbayes as jb
from jaxbayes import credibility, likelihoods
from jaxbayes import distributions as dist

GROUPS, LENGTH, FAR = 7, 32, 1e6
TOLERANCE = 2e-4  # of a row's sd and the spread of the means


def successes(rng):
    trials = rng.choice([1, 20, 1000], GROUPS)
    rates = np.append([0, 1], rng.beta(*rng.choice([0.2, 5], 2), GROUPS - 2))
    return {"successes": rng.binomial(trials, rates), "trials": trials}


def events(rng):
    exposure = rng.choice([1, 30], GROUPS)
    rates = np.append(0, rng.gamma(rng.choice([0.3, 9]), rng.choice([0.02, 1]), GROUPS - 1))
    return {"count": rng.poisson(exposure * rates) + np.eye(GROUPS)[1], "exposure": exposure}


def estimates(rng):
    se = rng.choice([0.3, 1, 2], GROUPS)
    return {"estimate": rng.normal(np.append([0, 0, 9], rng.normal(0, 3, GROUPS - 3)), se).round(2), "se": se}


def variances(rng):
    return {
        "variance": np.append(0, np.exp(2 * rng.normal(size=GROUPS - 1))),
        "df": rng.choice([8, 30], GROUPS),
    }


def shares(rng):
    return {
        "count": np.vstack(
            [[9, 0, 0], [rng.multinomial(20, p) for p in rng.dirichlet([1, 2, 3], GROUPS - 1)]]
        )
    }


def vectors(rng):
    return {"estimate": rng.normal(0, 3, (GROUPS, 2)), "se": rng.choice([0.5, 1], (GROUPS, 2))}


def repeats(rng):
    return {"value": rng.normal(0, 3, (GROUPS, 1)) + rng.standard_t(4, (GROUPS, 4))}


def covariate(simulate):
    return lambda rng: simulate(rng) | {"x": np.linspace(-1, 1, GROUPS)}


class Case(NamedTuple):
    simulate: Callable
    likelihood: Any
    prior: Any
    command: str
    options: dict = {}  # noqa: RUF012
    shifts: bool = False


def normal(prior, flags, **options):
    return Case(estimates, likelihoods.Normal, prior, f"normal {flags}", options, shifts=True)


def centred(layout):
    """Its mode moves with the data."""
    return lambda origin: layout(mode=origin)


def noisy_vectors(estimate, se):
    return likelihoods.MultivariateNormal(estimate, se[..., None] ** 2 * np.eye(2))


ML = {"method": "ml"}
CASES = {
    "binomial": Case(successes, likelihoods.Binomial, dist.Beta, "binomial"),
    "binomial ml": Case(successes, likelihoods.Binomial, dist.Beta, "binomial --method ml", ML),
    "binomial npmle": Case(
        successes, likelihoods.Binomial, dist.Nonparametric, "binomial --prior nonparametric"
    ),
    "binomial covariate": Case(
        covariate(successes), likelihoods.Binomial, dist.Beta, "binomial --covariate x"
    ),
    "poisson": Case(events, likelihoods.Poisson, dist.Gamma, "poisson"),
    "poisson ml": Case(events, likelihoods.Poisson, dist.Gamma, "poisson --method ml", ML),
    "poisson npmle": Case(events, likelihoods.Poisson, dist.Nonparametric, "poisson --prior nonparametric"),
    "poisson covariate": Case(covariate(events), likelihoods.Poisson, dist.Gamma, "poisson --covariate x"),
    "normal": normal(dist.Normal, ""),
    "normal reml": normal(dist.Normal, "--method reml", method="reml"),
    "normal covariate": normal(dist.Normal, "--covariate x")._replace(simulate=covariate(estimates)),
    "normal spread": normal(dist.Normal, "--spread x", spread="x1")._replace(simulate=covariate(estimates)),
    "student-t": normal(dist.StudentT, "--prior student-t"),
    "student-t ml": normal(dist.StudentT, "--prior student-t --method ml", **ML),
    "cauchy": normal(dist.Cauchy, "--prior cauchy"),
    "laplace": normal(dist.Laplace, "--prior laplace"),
    "horseshoe": normal(dist.Horseshoe, "--prior horseshoe"),
    "adaptive": normal(centred(dist.AdaptiveShrinkage), "--prior adaptive"),
    "half-uniform": normal(
        centred(functools.partial(dist.AdaptiveShrinkage, components="half-uniform")),
        "--prior adaptive --components half-uniform",
    ),
    "adaptive mode": normal(dist.AdaptiveShrinkage(fit_mode=True), "--prior adaptive --fit-mode"),
    "point-normal mode": normal(dist.PointNormal(fit_mode=True), "--prior point-normal --fit-mode"),
    "point-laplace": normal(centred(dist.PointLaplace), "--prior point-laplace"),
    "normal npmle": normal(dist.Nonparametric, "--prior nonparametric"),
    "variance": Case(variances, likelihoods.Variance, dist.InverseGamma, "variance"),
    "moments": Case(
        variances, likelihoods.Variance, dist.InverseGamma, "variance --method moments", {"method": "moments"}
    ),
    "multinomial": Case(shares, likelihoods.Multinomial, dist.Dirichlet, "multinomial"),
    "multivariate": Case(vectors, noisy_vectors, dist.MultivariateNormal, "multivariate", shifts=True),
    "multinomial ml": Case(shares, likelihoods.Multinomial, dist.Dirichlet, "multinomial --method ml", ML),
    "multivariate ml": Case(
        vectors, noisy_vectors, dist.MultivariateNormal, "multivariate --method ml", ML, True
    ),
    "mash": Case(
        vectors, noisy_vectors, centred(dist.AdaptiveShrinkage), "multivariate --prior adaptive", shifts=True
    ),
    "location": Case(
        repeats,
        lambda y: likelihoods.Location(y, dist.StudentT(4)),
        dist.Normal,
        "location",
        {"fit_noise": True},
        True,
    ),
    "credibility": Case(repeats, None, None, "credibility", shifts=True),
}


def estimate(name, columns, weights, origin=0.0):
    """Each row's posterior mean and sd."""
    case, columns = CASES[name], dict(columns)
    covariates = {"covariates": columns.pop("x")} if "x" in columns else {}
    first, *others = (columns[role] for role in ROLES if role in columns)
    if case.likelihood is None:
        post = credibility.buhlmann(first + origin).posterior()
    else:
        prior = case.prior(origin) if isinstance(case.prior, type(centred)) else case.prior
        data = case.likelihood(first + origin, *others)
        post = jb.fit(data, prior, weights=weights, **case.options, **covariates).posterior()
    return post.mean - origin, post.sd


ROLES = ("successes", "count", "estimate", "variance", "value", "trials", "exposure", "se", "df")
traced = functools.cache(lambda name: jax.jit(functools.partial(estimate, name)))


def laid_out(columns, groups):
    """A row for each of these groups, where -1 gives one without data."""
    return {role: np.concatenate([x, np.nan * x[:1]])[groups] for role, x in columns.items()}


def as_table(columns):
    """Vectors and repeated values take a row for each component."""
    shape = next(iter(columns.values())).shape
    cells = {role: x.ravel() for role, x in columns.items()} | {"group": np.indices(shape)[0].ravel()}
    parts = dict.fromkeys(("category", "outcome"), np.indices(shape)[-1].ravel()) if len(shape) > 1 else {}
    return pl.DataFrame(cells | parts)


@pytest.mark.forms
@pytest.mark.parametrize("name", CASES)
@settings(max_examples=4, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(seed=st.integers(0, 2**32))
def test_every_form_gives_the_same_answer(name, seed, command, tmp_path):
    case, rng = CASES[name], np.random.default_rng(seed)
    columns = {role: np.array(x, float) for role, x in case.simulate(rng).items()}
    frequencies = rng.integers(1, 5, GROUPS)
    rows = np.repeat(np.arange(GROUPS), frequencies)
    padded = np.append(rows, np.full(LENGTH - len(rows), -1))
    ones, shuffled = np.ones(LENGTH), rng.permutation(padded)

    def by_group(results, groups):
        return np.array(results)[:, [np.argmax(groups == group) for group in range(GROUPS)]]

    expected = by_group(estimate(name, laid_out(columns, padded), ones), padded)
    assert np.isfinite(expected).all()
    found = {"reordered": by_group(estimate(name, laid_out(columns, shuffled), ones), shuffled)}
    if case.likelihood:
        distinct = np.where(np.arange(LENGTH) < GROUPS, np.arange(LENGTH), -1)
        weighted = estimate(name, laid_out(columns, distinct), np.resize(frequencies, LENGTH).astype(float))
        found["frequencies"] = by_group(weighted, distinct)
    if case.shifts:
        found["shifted"] = by_group(estimate(name, laid_out(columns, padded), ones, FAR), padded)
    with jax.enable_x64(True):
        found["traced"] = by_group(traced(name)(laid_out(columns, shuffled), ones), shuffled)
    as_table(laid_out(columns, rows)).write_csv(tmp_path / "rows.csv")
    table, printed = command("fit", tmp_path / "rows.csv", "--model", *case.command.split())
    assert table is not None, printed
    results = table["posterior_mean", "posterior_sd"].to_numpy().T.reshape(2, len(rows), *expected.shape[2:])
    found["command line"] = by_group(results, rows)

    scale = expected[1] + np.ptp(expected[0]) / 100 + 1e-8
    errors = {form: np.max(abs(values - expected) / scale) for form, values in found.items()}
    assert all(error < TOLERANCE for error in errors.values()), errors
