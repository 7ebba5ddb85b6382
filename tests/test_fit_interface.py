"""`fit` under JAX's transformations, and its options."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pairs import BY_NAME
from reference import central_difference, load
from scipy import optimize, special, stats

import jaxbayes as jb
from jaxbayes import Status, likelihoods
from jaxbayes import distributions as dist

BCG = load("normal_bcg")
ESTIMATE, SE = BCG.columns["estimate"], BCG.columns["se"]
NORMAL = likelihoods.Normal(ESTIMATE, SE)
PUMPS = load("gamma_poisson_pumps")
POISSON = likelihoods.Poisson(PUMPS.columns["count"], PUMPS.columns["exposure"])


@pytest.mark.usefixtures("x64")
def test_ragged_fits_under_vmap_each_have_their_status():
    estimate, se = np.tile(ESTIMATE, (5, 1)), np.tile(SE, (5, 1))
    estimate[1, 6:], estimate[2], se[3, 0], estimate[4, 1:] = np.nan, 0.5, -1, np.nan
    fits = jax.jit(jax.vmap(lambda y, s: jb.fit(likelihoods.Normal(y, s), dist.Normal, method="reml")))(
        estimate, se
    )
    assert fits.status.tolist() == [
        0,
        0,
        Status.BOUNDARY,
        Status.INVALID,
        Status.BOUNDARY | Status.UNIDENTIFIED,
    ]
    alone = jb.fit(likelihoods.Normal(ESTIMATE[:6], SE[:6]), dist.Normal, method="reml")
    means = fits.posterior().mean
    BCG.check(means[0], BCG.values["reml"]["posterior_mean"])
    np.testing.assert_allclose(means[1, :6], alone.posterior().mean, rtol=1e-10)
    assert fits.log_likelihood[1] == pytest.approx(alone.log_likelihood, rel=1e-12)
    assert np.isnan(means[3]).all()


@pytest.mark.parametrize(
    ("name", "unit"), [("normal", 1e-8), ("poisson", 1e8), ("binomial", 1), ("variance", 1e-8)]
)
def test_float32_fits_are_accurate_to_float32(name, unit):
    pair = BY_NAME[name]
    first = pair.first * (unit if name in ("normal", "variance") else 1)
    second = pair.second * (unit if name in ("normal", "poisson") else 1)
    exact = jb.fit(pair.likelihood(first, second), pair.kind, method="ml")
    single = jb.fit(pair.likelihood(jnp.asarray(first), jnp.asarray(second)), pair.kind, method="ml")
    assert single.status == Status.OK
    chex.assert_type(list(single.prior.hyper), jnp.float32)
    np.testing.assert_allclose(single.prior.hyper, exact.prior.hyper, rtol=5e-5)


@pytest.mark.usefixtures("x64")
@pytest.mark.end_to_end
def test_a_gradient_through_a_count_fit():
    pair = BY_NAME["binomial"]

    def loss(t):
        data = likelihoods.Binomial(pair.first + t, pair.second + 3 * t)
        return (jb.fit(data, dist.Beta, method="ml").posterior().mean ** 2).sum()

    assert jax.jit(jax.grad(loss))(0.1) == pytest.approx(central_difference(loss, 0.1, 1e-3), rel=1e-7)


def test_standard_errors_invert_the_observed_information():
    columns = load("beta_binomial_rats").columns
    successes, trials = columns["successes"], columns["trials"]
    fit = jb.fit(likelihoods.Binomial(successes, trials), dist.Beta, method="ml")

    a, b = fit.prior.alpha, fit.prior.beta

    def gain(shape, counts):
        return np.sum(special.polygamma(1, shape) - special.polygamma(1, shape + counts))

    information = np.diag([gain(a, successes), gain(b, trials - successes)]) - gain(a + b, trials)
    errors = [fit.standard_errors[name] for name in ("alpha", "beta")]
    np.testing.assert_allclose(errors, np.sqrt(np.diag(np.linalg.inv(information))), rtol=1e-10)


def best_of(loss):
    return optimize.minimize_scalar(loss, bounds=(1e-3, 20), options={"xatol": 1e-10}).x


@pytest.mark.parametrize("loc", [0.2, np.linspace(-1, 0, 13)])
def test_a_fixed_mean(loc):
    fit = jb.fit(NORMAL, dist.Normal(loc, 1.0), method="ml", fixed=("loc",))
    np.testing.assert_array_equal(fit.prior.loc, loc)
    assert fit.prior.scale == pytest.approx(
        best_of(lambda s: -stats.norm.logpdf(ESTIMATE, loc, np.hypot(s, SE)).sum())
    )


def test_a_fixed_scale():
    fit = jb.fit(NORMAL, dist.Normal(0.0, 2.0), method="ml", fixed="scale")
    assert (fit.prior.loc, fit.prior.scale) == pytest.approx(
        (np.average(ESTIMATE, weights=1 / (4 + SE**2)), 2)
    )
    assert np.isnan(fit.standard_errors["scale"])


def test_a_fixed_textbook_parameter():
    fit = jb.fit(POISSON, dist.Gamma(2.0, 1.0), method="ml", fixed=("shape",))
    rate = best_of(lambda b: -stats.nbinom.logpmf(POISSON.count, 2, b / (b + POISSON.exposure)).sum())
    assert (fit.prior.shape, fit.prior.rate) == pytest.approx((2, rate))


def test_a_fixed_mean_that_is_not_the_centre():
    pair = BY_NAME["variance"]
    fit = jb.fit(pair.data, dist.Conjugate(6.0, 1.0), fixed="mean")
    weight = best_of(
        lambda n: -stats.f.logpdf(pair.first, pair.second, 2 * n + 2, scale=6 * n / (n + 1)).sum()
    )
    assert (fit.prior.mean, fit.prior.dispersion) == pytest.approx((6, 1 / weight))


def test_a_prior_that_is_a_function():
    def prior(params):
        return dist.Gamma(jnp.exp(params["log_shape"]), jnp.exp(params["log_rate"]))

    fit = jb.fit(POISSON, prior, params={"log_shape": 3.0, "log_rate": -2.0})
    PUMPS.check(
        [fit.prior.shape, np.exp(fit.params["log_rate"])], [PUMPS.values["shape"], PUMPS.values["rate"]]
    )


@pytest.mark.parametrize("optimizer", [optax.lbfgs(), optax.sgd(1.0)], ids=["lbfgs", "sgd"])
def test_any_optax_optimizer(optimizer):
    fit = jb.fit(NORMAL, dist.Normal, method="ml", optimizer=optimizer)
    BCG.check(fit.prior.variance, BCG.values["ml"]["tau2"])


def test_a_fit_that_does_not_converge_says_so_and_warns():
    with pytest.warns(jb.NumericalWarning, match="not_converged") as caught:
        fit = jb.fit(NORMAL, dist.Normal, method="ml", optimizer=optax.set_to_zero())
    assert caught[0].filename == __file__
    assert (fit.posterior().status == Status.NOT_CONVERGED).all()


def test_all_group_axes_are_pooled_and_new_rows_can_be_scored():
    fit = jb.fit(
        likelihoods.Poisson(POISSON.count.reshape(2, 5), POISSON.exposure.reshape(2, 5)),
        dist.Gamma,
        method="ml",
    )
    PUMPS.check(fit.posterior().mean, np.reshape(PUMPS.values["posterior_mean"], (2, 5)))
    PUMPS.check(
        fit.apply(likelihoods.Poisson(3, 2)).mean, (PUMPS.values["shape"] + 3) / (PUMPS.values["rate"] + 2)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jb.fit(POISSON, dist.Gamma, method="mle"), "method must be one of"),
        (lambda: jb.fit(POISSON, dist.Gamma, method="reml"), "reml needs Normal data"),
        (lambda: jb.fit(POISSON, dist.Gamma, method="moments"), "moments fits an InverseGamma"),
        (lambda: jb.fit(POISSON, dist.Gamma, fixed="shape"), "fixed needs a prior that is an instance"),
        (lambda: jb.fit(POISSON, dist.Gamma(1, 1), fixed="loc"), "cannot hold 'loc'"),
        (
            lambda: jb.fit(POISSON, dist.Gamma, weights=-np.ones(10)),
            "weights must be non-negative .* row 0 has -1",
        ),
        (lambda: jb.fit(POISSON, dist.Gamma, weights=np.ones(3)), r"weights of shape \(3,\)"),
        (lambda: jb.fit(likelihoods.Poisson([], []), dist.Gamma), "no rows"),
        (lambda: jb.fit(POISSON, dist.Normal), "Normal .* Poisson"),
        (
            lambda: jb.fit(likelihoods.Multinomial(np.ones((2, 5000))), dist.Dirichlet),
            "at most 2000 categories",
        ),
        (lambda: jb.posterior(POISSON, dist.Normal()), "Normal .* Poisson"),
        (lambda: jb.posterior(POISSON, dist.Gamma([1, 2], 1)), "do not broadcast"),
        (lambda: jb.posterior(POISSON, dist.Conjugate(-1.0, 1.0)), "mean must lie between 0 and inf"),
        (lambda: likelihoods.Binomial([1, 9], [5, 5]), "successes must not exceed trials, but row 1 has 9"),
        (lambda: likelihoods.Poisson([1, 9], [5, 0]), "count must be 0 where exposure is 0"),
        (lambda: likelihoods.Normal([1, 2, 3], [1, 2]), "shapes do not broadcast"),
        (lambda: dist.Beta(np.nan, 1), "alpha must be positive and finite, but got nan"),
        (lambda: dist.Beta(1, 1).interval(95), "level must lie between 0 and 1"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
