"""Every public estimator under JAX's transformations, against eager calls and their differences.

Each is a function of a table of values and one of positive sizes, both of shape (groups, periods).
Compiling second derivatives takes long, so most estimators have their numbers checked as slow tests.
"""

import contextlib
import functools

import jax
import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes import credibility, families, likelihoods
from jaxbayes import distributions as dist
from jaxbayes.core import xp

RNG = np.random.default_rng(3)
VALUE = RNG.normal(0, 0.5, (9, 4)) + np.array([-3, 0.1, 2, 4, -0.2, 1, 6, -1, 3])[:, None]
SIZE = RNG.uniform(0.7, 1.5, VALUE.shape)
PUSH = RNG.uniform(-1, 1, (2, *VALUE.shape))
VALUE[2], VALUE[5, 1] = np.nan, np.nan  # a group without data, and a gap
ALIKE = np.where(np.isnan(VALUE), np.nan, 1 + 0.02 * PUSH[0] + np.array([0.1, 0.5, -0.5, -0.1]))
AGE = np.linspace(0, 1, 9) ** 2
STUDENT, STANDARD = dist.StudentT(3.0, 0.0, 2.0), dist.Normal(0.0, 2.0)


def normal(y, size):
    return likelihoods.Normal(y[:, 0], size[:, 0])


def events(y, size):
    """Positive where y is known. A product with NaN would itself spoil the gradient."""
    return xp.where(xp.isnan(y), np.nan, xp.nan_to_num(y) ** 2 * size + 0.2)


def poisson(y, size):
    return likelihoods.Poisson(events(y, size)[:, 0], size[:, 0])


def binomial(y, size):
    return likelihoods.Binomial(events(y, size)[:, 0], 50 * size[:, 0])


def variance(y, size):
    return likelihoods.Variance(events(y, 1)[:, 0] + 15, 60 * size[:, 0])


def multinomial(y, size):
    return likelihoods.Multinomial(events(y[:, ::2] + np.array([0, 4], y.dtype), size[:, :1]))


def vectors(y, size):
    return likelihoods.MultivariateNormal(y[:, :2], size[:, :2, None] * np.eye(2, dtype=size.dtype))


def location(y, size):
    return likelihoods.Location(y, dist.StudentT(4.0, 0.0, size))


def moments_of(rows):
    return rows.mean, rows.sd


def known(data, prior, summary=moments_of):
    return lambda y, size: summary(jb.posterior(data(y, size), prior))


def fitted(data, prior, **options):
    def estimator(y, size):
        fit = jb.fit(data(y, size), prior, **options)
        return *moments_of(fit.posterior()), fit.log_likelihood

    return estimator


def rated(function, **options):
    return lambda y, size: moments_of(function(y, size, **options).posterior())


def rated_vectors(y, size):
    # Without the swings, the two outcomes of `ALIKE` are collinear, which float32 cannot resolve.
    swings = np.cos(np.arange(9.0))[:, None, None] * np.array([[0.5, -0.5], [-0.5, 0.5]])
    outcomes = y.reshape(9, 2, 2) + swings.astype(y.dtype)
    return moments_of(credibility.multivariate_buhlmann_straub(outcomes, size[:, :2]).posterior())


def matrices(y, size):
    """A within and a between covariance."""
    identity = np.eye(2, dtype=size.dtype)
    return size[0, :2] * identity, y[0, :2] * y[0, :2, None] + identity


def tracked(y, size):
    initial, noise = dist.MultivariateNormal([0.0], [[9.0]]), dist.StudentT(4.0, 0.0, size[:, 0])
    track = jb.robust_filter(y[:, 0], noise, initial, transition=[[1]], process_covariance=[[4]], design=[1])
    return track.mean, track.log_likelihood


def response(y, size):
    design, prior = np.vander(AGE, 2), dist.MultivariateNormal([0, 0], 0.1 * np.eye(2))
    return credibility.response_estimate(families.poisson, events(y, 1)[:, 0], design, prior, size[:, 0])


def shifted(params):
    return dist.Normal(params[0] + params[1] * AGE.astype(params.dtype), 1.5)


ESTIMATORS = {
    "posterior-normal": known(normal, STANDARD),
    "posterior-point": known(normal, dist.Normal(1.0, 0.0)),
    "posterior-interval": known(poisson, dist.Gamma(2.0, 1.0), lambda rows: rows.interval(0.9)),
    "posterior-vectors": known(vectors, dist.MultivariateNormal([0, 0], [[2, 1], [1, 2]])),
    "posterior-quadrature": known(location, STUDENT),
    "posterior-scale-mixture": known(normal, STUDENT),
    "posterior-student-noise": known(
        lambda y, size: location(y[:, :1], size[:, :1]), STANDARD, lambda rows: (rows.mean, rows.cdf(0.5))
    ),
    "posterior-mixture": known(normal, dist.Mixture([0.3, 0.7], dist.Normal(0.0, [0.0, 3.0]))),
    "posterior-lfsr": known(normal, dist.Mixture([0.3, 0.7], dist.Normal(0.0, [0.0, 3.0])), lambda r: r.lfsr),
    "log_marginal": lambda *table: jb.log_marginal(binomial(*table), dist.Beta(2.0, 5.0)),
    "fit-reml": fitted(normal, dist.Normal, method="reml"),
    "fit-poisson": fitted(poisson, dist.Gamma, method="ml"),
    "fit-binomial": fitted(binomial, dist.Beta, method="ml"),
    "fit-multinomial": fitted(multinomial, dist.Dirichlet, method="ml"),
    "fit-bayes-multinomial": fitted(multinomial, dist.Dirichlet),
    "fit-moments": fitted(variance, dist.InverseGamma, method="moments"),
    "fit-bayes": fitted(normal, dist.Normal),
    "fit-bayes-counts": fitted(poisson, dist.Gamma),
    "fit-covariates": fitted(normal, dist.Normal, method="reml", covariates=AGE),
    "fit-bayes-covariates": fitted(normal, dist.Normal, covariates=AGE),
    "fit-location": fitted(normal, dist.Logistic, method="ml"),
    "fit-function": fitted(normal, shifted, params=np.zeros(2)),
    "fit-adaptive": fitted(normal, dist.AdaptiveShrinkage([1.0, 4.0], null_penalty=1)),
    "fit-nonparametric": fitted(normal, dist.Nonparametric([-3.0, 1.0, 5.0])),
    "fit-uniform": fitted(normal, dist.AdaptiveShrinkage([1.0, 4.0], components="half-uniform")),
    "fit-sieve": fitted(normal, dist.Nonparametric),
    "fit-slab-ml": fitted(normal, dist.PointNormal, method="ml"),
    "fit-slab": fitted(normal, dist.PointNormal),
    "fit-multivariate": fitted(vectors, dist.MultivariateNormal, method="ml"),
    "fit-bayes-multivariate": fitted(vectors, dist.MultivariateNormal),
    "score": lambda *table: jb.score(normal(*table), STUDENT),
    "influence": lambda *table: jb.influence(location(*table), STANDARD),
    "masreliez": lambda *table: jb.masreliez(location(*table), STANDARD).mean,
    "polson": lambda *table: jb.polson(normal(*table), STANDARD).mean,
    "laplace_approximation": lambda *table: jb.laplace_approximation(location(*table), STANDARD).mean,
    "robust_filter": tracked,
    "buhlmann": lambda y, size: moments_of(credibility.buhlmann(y + size / 100).posterior()),
    "buhlmann_straub": rated(credibility.buhlmann_straub, method="iterative"),
    "hierarchical": rated(credibility.hierarchical, nest=[[0, 0, 0, 1, 0, 0, 1, 0, 1]]),
    "hachemeister": rated(credibility.hachemeister, covariates=np.arange(4.0), method="unbiased"),
    "multivariate_buhlmann_straub": rated_vectors,
    "james_stein": lambda y, size: credibility.james_stein(y[:, 0], size[:, 0]).posterior().mean,
    "ericson": lambda y, size: credibility.ericson(y[:, 0], 1.0, size[:, 0], 2.0),
    "linear_estimate": lambda y, size: credibility.linear_estimate(y[:, :2], [0, 1], *matrices(y, size)),
    "credibility_matrix": lambda *table: credibility.credibility_matrix(*matrices(*table)),
    "error_matrix": lambda *table: credibility.error_matrix(*matrices(*table)),
    "prediction_error": lambda *table: credibility.prediction_error(*matrices(*table)),
    "time_constant": lambda *table: credibility.time_constant(*matrices(*table)),
    "within_of_average": lambda *table: credibility.within_of_average(
        matrices(*table)[1].reshape(2, 1, 2, 1)
    ),
    "moments": lambda y, size: credibility.moments(families.poisson, dist.Gamma(y[0] ** 2, size[0])),
    "response_estimate": response,
}
QUICK = {"posterior-normal", "posterior-point", "fit-reml", "buhlmann_straub"}


def test_every_public_function_is_listed():
    names = {
        name for module in (jb, credibility) for name in module.__all__ if callable(getattr(module, name))
    }
    eager = {"check", "compare", "load", "meta_analysis", "plot", "save", "shrink"}
    functions = {name for name in names if name.islower()} - eager
    assert functions == {name.split("-")[0] for name in ESTIMATORS}


def total(estimator, value, point):
    """One number from all the results, at a table whose values and sizes have each been pushed."""
    dtype = point.dtype
    value, size, push = (xp.asarray(x, dtype) for x in (value, SIZE, PUSH))
    results = jax.tree.leaves(estimator(value + point[0] * push[0], size + point[1] * push[1]))
    assert all(x.dtype == dtype for x in results)
    return sum((x * np.cos(np.arange(x.size), dtype=dtype).reshape(x.shape)).sum() for x in results)


@contextlib.contextmanager
def traces():
    """The functions that are traced meanwhile."""
    seen = []

    def listen(event, _, **details):
        if event.endswith("jaxpr_trace_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@functools.cache
def differences(name):
    """For each table: the total, its gradient and its Hessian, from eager calls on the host."""

    def of(value, step=2e-3):
        def at(*point):
            return total(ESTIMATORS[name], value, step * np.array(point, float))

        here = at(0, 0)
        with traces() as seen:
            lines = np.array(
                [[at(*k * np.array(d)) for k in (-2, -1, 1, 2)] for d in ([1, 0], [0, 1], [1, 1])]
            )
        assert not seen
        slopes = lines @ [1, -8, 8, -1] / (12 * step)
        a, b, both = (lines @ [-1, 16, 16, -1] - 30 * here) / (12 * step**2)
        return here, slopes[:2], [[a, (both - a - b) / 2], [(both - a - b) / 2, b]]

    return [np.array(x) for x in zip(of(VALUE), of(ALIKE), strict=True)]


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.end_to_end
def test_float32_stays_float32_and_on_the_device(name):
    function = functools.partial(total, ESTIMATORS[name], VALUE)
    program = str(jax.make_jaxpr(function)(np.zeros(2, np.float32)))
    assert "callback" not in program


@pytest.mark.end_to_end
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in ESTIMATORS]
)
def test_values_and_two_derivatives_with_masked_and_boundary_rows(name, dtype):
    """The first table has groups that differ, and the second has none that do."""
    function = jax.jit(functools.partial(total, ESTIMATORS[name]))

    def gradient(value, point):
        found = jax.value_and_grad(function, 1)(value, point)
        return found, found

    with jax.enable_x64(dtype == np.float64):
        arguments = np.stack([VALUE, ALIKE]).astype(dtype), np.zeros((2, 2), dtype)
        traced = jax.jit(jax.vmap(jax.jacfwd(gradient, 1, has_aux=True))).trace(*arguments)
        assert "callback" not in str(traced.jaxpr)
        (forward, hessian), (value, reverse) = traced.lower().compile()(*arguments)
        summed = jax.grad(lambda points: jax.vmap(function)(arguments[0], points).sum())
        twice_in_reverse = jax.eval_shape(jax.jacrev(summed), arguments[1])
    assert twice_in_reverse.dtype == hessian.dtype == dtype
    values, slopes, bends = differences(name)
    tolerances = (1e-7, 1e-5, 1e-5, 1e-3) if dtype == np.float64 else (1e-4, 1e-3, 1e-3, 1e-2)
    pairs = (value, values), (forward, slopes), (reverse, slopes), (hessian, bends)
    for (found, expected), tolerance in zip(pairs, tolerances, strict=True):
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


@pytest.mark.end_to_end
def test_reverse_mode_goes_twice_through_quadrature_in_a_scan():
    def scanned(scales):
        return jax.lax.map(lambda s: jb.log_marginal(likelihoods.Normal(1.0, s), STUDENT), scales).sum()

    assert jax.eval_shape(jax.jacrev(jax.grad(scanned)), np.ones(2)).shape == (2, 2)
