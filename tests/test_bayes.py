"""Two-stage priors, against the reference cases and brute-force integration."""

import bayes_reference as brute
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import central_difference, load
from scipy import integrate, special, stats

import jaxbayes as jb
from jaxbayes import Status, likelihoods
from jaxbayes import distributions as dist

SCHOOLS, RATS = load("bayes_normal_eight_schools"), load("bayes_beta_binomial_rats")
Y, SE = SCHOOLS.columns["estimate"], SCHOOLS.columns["se"]
COUNT_MODELS = {"poisson": (likelihoods.Poisson, dist.Gamma), "binomial": (likelihoods.Binomial, dist.Beta)}


def eight_rows(*columns):
    """Ragged data in one shape, so that they share compiled code."""
    return [np.append(column, np.full(8 - len(column), np.nan)) for column in columns]


def check(fit, reference, tolerance):
    (evidence, mean, sd, _), post = reference, fit.posterior()
    assert not fit.status & Status.INACCURATE
    np.testing.assert_allclose(fit.log_evidence, evidence, rtol=0, atol=tolerance)
    np.testing.assert_allclose((post.mean[: len(mean)] - mean) / sd, 0, atol=tolerance)
    np.testing.assert_allclose(post.sd[: len(sd)], sd, rtol=tolerance)


@pytest.mark.parametrize(("name", "hyperprior"), [("flat", "flat"), ("half_cauchy", dist.Cauchy(scale=5.0))])
def test_eight_schools(name, hyperprior):
    fit, expected = (
        jb.fit(likelihoods.Normal(Y, SE), dist.Normal, hyperprior=hyperprior),
        SCHOOLS.values[name],
    )
    post, hyper = fit.posterior(), fit.hyperposterior
    SCHOOLS.check_log_likelihood(fit.log_evidence, expected["log_marginal_likelihood"])
    found = {
        "tau_mean": hyper.spread.mean,
        "tau_sd": hyper.sd["scale"],
        "tau_median": hyper.spread.quantile(0.5),
        "mu_mean": hyper.mean["loc"],
        "mu_sd": hyper.sd["loc"],
        "new_group_sd": fit.prior.sd,
        "credibility_mean": post.credibility,
        "posterior_mean": post.mean,
        "posterior_sd": post.sd,
    }
    for key, value in found.items():
        SCHOOLS.check(value, expected[key])
    # F3.1 with its brackets restored, and F3.3.
    SCHOOLS.check(post.credibility * Y + (1 - post.credibility) * post.prior_mean, expected["posterior_mean"])


def test_rats():
    data = likelihoods.Binomial(RATS.columns["successes"], RATS.columns["trials"])
    fit = jb.fit(data, dist.Beta, hyperprior=lambda prior: -2.5 * jnp.log(prior.alpha + prior.beta))
    post, hyper = fit.posterior(), fit.hyperposterior
    RATS.check_log_likelihood(fit.log_evidence, RATS.values["log_marginal_likelihood"])
    found = {
        "prior_mean_mean": hyper.mean["mean"],
        "prior_mean_sd": hyper.sd["mean"],
        "logit_prior_mean_mean": hyper.weights @ special.logit(hyper.params["mean"]),
        "log_concentration_mean": hyper.weights @ np.log(hyper.params["spread"] ** -2),
        "new_group_sd": fit.prior.sd,
        "posterior_mean": post.mean,
        "posterior_sd": post.sd,
    }
    for key, value in found.items():
        RATS.check(value, RATS.values[key])


@given(
    st.integers(0, 2**32), st.integers(2, 8), st.sampled_from([0, 0.03, 1, 1e3]), st.sampled_from([0, 1, 4])
)
def test_normal_means_of_any_spread(seed, groups, spread, inequality):
    rng = np.random.default_rng(seed)
    se = np.exp(inequality * rng.normal(size=groups))
    y = np.hypot(se, spread) * rng.normal(size=groups)
    fit, reference = jb.fit(likelihoods.Normal(*eight_rows(y, se)), dist.Normal), brute.normal(y, se)
    check(fit, reference, 1e-6)
    np.testing.assert_allclose(reference[3](fit.posterior().quantile(0.975)[:groups]), 0.975, atol=1e-7)


def test_two_modes():
    y, se = np.array([0.01, -0.01, 0.02, 0, 70, -47, 19, -35]), np.repeat([0.01, 15], 4)
    fit = jb.fit(likelihoods.Normal(y, se), dist.Normal)
    assert 0.05 < fit.hyperposterior.spread.cdf(3.0) < 0.95
    check(fit, brute.normal(y, se), 1e-6)


@pytest.mark.parametrize("model", COUNT_MODELS)
@pytest.mark.parametrize(
    ("events", "size"), [([0, 0], [10, 20]), ([3, 9], [10, 20]), ([0, 1, 0, 40], [5, 50, 9, 41])]
)
def test_counts_from_two_groups_up(model, events, size):
    likelihood, prior = COUNT_MODELS[model]
    events, size = np.array(events, float), np.array(size, float)
    fit = jb.fit(likelihood(*eight_rows(events, size)), prior)
    reference = brute.counts(model, events, size, (-10, 14) if events.any() else (-36, 14), (-18, 24), 201)
    check(fit, reference, 1e-4)
    assert bool(fit.status & Status.UNIDENTIFIED) == (not events.any())
    np.testing.assert_allclose(reference[3](fit.posterior().quantile(0.9)[: len(size)]), 0.9, atol=1e-3)


def test_a_new_row_gets_what_it_would_have_got_in_the_fit():
    """So no row counts twice. The hyperprior must not depend on the data for this to be exact."""
    everyone = jb.fit(likelihoods.Normal(Y, SE), dist.Normal, hyperprior="flat")
    others = jb.fit(
        likelihoods.Normal(np.where(np.arange(8) == 0, np.nan, Y), SE), dist.Normal, hyperprior="flat"
    )
    new, fitted = others.apply(likelihoods.Normal(Y, SE)), everyone.posterior()
    np.testing.assert_allclose([new.mean[0], new.sd[0]], [fitted.mean[0], fitted.sd[0]], rtol=1e-8)
    np.testing.assert_allclose(new.log_marginal[0], everyone.log_evidence - others.log_evidence, rtol=1e-8)


def test_other_units_weights_and_special_rows():
    plain = jb.fit(likelihoods.Normal(Y, SE), dist.Normal).posterior()
    for unit, origin in (1e-8, 0), (1e8, 0), (1, 1e9):
        post = jb.fit(likelihoods.Normal(origin + unit * Y, unit * SE), dist.Normal).posterior()
        np.testing.assert_allclose(
            [(post.mean - origin) / unit, post.sd / unit], [plain.mean, plain.sd], rtol=1e-6
        )

    se, weights = np.array([15, 10, 16, 11, 0, np.inf, 9, 9]), np.array([1, 2, 1, 1, 1, 1, 0, 0])
    fit = jb.fit(likelihoods.Normal(Y, se), dist.Normal, weights=weights)
    _, mean, sd, _ = brute.normal(Y[[0, 1, 1, 2, 3, 4]], se[[0, 1, 1, 2, 3, 4]], t=np.linspace(-24, 60, 4001))
    post = fit.posterior()
    np.testing.assert_allclose([post.mean[:2], post.sd[:2]], [mean[:2], sd[:2]], rtol=1e-8)
    assert (post.mean[4], post.sd[4], post.quantile(0.975)[4], post.status[4]) == (
        Y[4],
        0,
        Y[4],
        Status.EXACT,
    )
    np.testing.assert_allclose([post.mean[5], post.sd[5]], [fit.prior.mean, fit.prior.sd], rtol=1e-10)


def test_heavy_tails_are_not_cut_off():
    with pytest.raises(ValueError, match="no proper posterior"):
        jb.fit(likelihoods.Normal(*eight_rows(Y[:2], SE[:2])), dist.Normal, hyperprior="flat")
    fit = jb.fit(likelihoods.Normal(*eight_rows(Y[:4], SE[:4])), dist.Normal, hyperprior="flat")
    check(fit, brute.normal(Y[:4], SE[:4], lambda t: t / 2 - np.log(2)), 1e-7)
    assert np.isfinite(fit.params["scale"])
    assert fit.standard_errors["scale"] == fit.prior.sd == fit.posterior().sd[-1] == np.inf
    assert fit.posterior().status[-1] & Status.NO_MOMENT
    new = jb.posterior(fit.data, fit.prior)
    assert (
        np.isinf(new.sd).tolist() == (new.status & Status.NO_MOMENT > 0).tolist() == [False] * 4 + [True] * 4
    )


@pytest.mark.parametrize("spread", [0, 1])
def test_many_groups_need_few_nodes(spread):
    rng = np.random.default_rng(spread)
    se = rng.uniform(0.5, 2, 2000)
    y = np.hypot(se, spread) * rng.normal(size=2000)
    fit = jb.fit(likelihoods.Normal(y, se), dist.Normal)
    check(fit, brute.normal(y, se, t=np.linspace(-1, 1, 101) if spread else np.linspace(-30, 0, 201)), 1e-6)
    assert fit.prior.size <= (4 if spread else 16)


@pytest.mark.parametrize("model", ["normal", "poisson"])
def test_a_million_groups_need_two_nodes(model):
    values, size = np.array([0.0, 1, 2, 3, 5, 9]), np.full(6, 4.0)
    repeats = np.array([30, 25, 20, 10, 10, 5]) * 10**4
    if model == "normal":
        fit = jb.fit(likelihoods.Normal(np.repeat(values, repeats), 1.0), dist.Normal)
        t = np.log(fit.params["scale"] ** 2) + np.linspace(-0.02, 0.02, 41)
        _, mean, sd, cdf = brute.normal(values, size / 4, t=t, repeats=repeats)
    else:
        fit = jb.fit(likelihoods.Poisson(np.repeat(values, repeats), 4.0), dist.Gamma)
        centre, spread = fit.params["mean"], fit.params["spread"]
        ranges = (np.log(x) + np.array([-0.03, 0.03]) for x in (centre, 4 * centre * spread**2))
        _, mean, sd, cdf = brute.counts(model, values, size, *ranges, 81, repeats)
    post, lasts = fit.posterior(), np.cumsum(repeats) - 1
    assert fit.prior.size == 2
    np.testing.assert_allclose([post.mean[lasts], post.sd[lasts]], [mean, sd], rtol=1e-6)
    np.testing.assert_allclose(cdf(post.quantile(0.975)[lasts]), 0.975, atol=1e-6)


@pytest.mark.end_to_end
def test_a_million_counts_that_do_not_differ_need_few_nodes():
    events, size = np.arange(13.0), np.full(13, 20.0)
    repeats = np.round(10**6 * stats.binom.pmf(events, 20, 0.2)).astype(int)
    fit = jb.fit(likelihoods.Binomial(np.repeat(events, repeats), 20.0), dist.Beta)
    line = np.log(1 / 4) + np.array([-0.004, 0.004])
    _, mean, sd, cdf = brute.counts("binomial", events, size, line, (-18, -3), 61, repeats)
    assert fit.prior.size == 16
    post = fit.replace(data=likelihoods.Binomial(events, size)).posterior()
    assert (abs(np.array([post.mean - mean, post.sd - sd])) < 1e-4 * sd).all()
    np.testing.assert_allclose(cdf(post.quantile(0.975)), 0.975, atol=1e-5)


def test_a_sharp_peak_from_counts():
    events, size = np.array([0.0, 1, 2, 3, 5, 9]), np.full(6, 20.0)
    repeats = np.array([100, 200, 150, 100, 40, 10])
    fit = jb.fit(likelihoods.Binomial(np.repeat(events, repeats), 20.0), dist.Beta)
    reference = brute.counts("binomial", events, size, (-2.7, -1.9), (-2.5, 1.5), 81, repeats)
    post, firsts = fit.posterior(), np.cumsum(repeats) - 1
    np.testing.assert_allclose([post.mean[firsts], post.sd[firsts]], reference[1:3], rtol=1e-6)
    np.testing.assert_allclose(fit.log_evidence, reference[0], rtol=0, atol=1e-6)
    assert fit.prior.size <= 64


@pytest.mark.parametrize("events", [0, 4])
def test_rare_events_in_many_groups(events):
    repeats = np.array([600 - events, events])
    fit = jb.fit(likelihoods.Binomial(np.repeat([0, 1], repeats), 20.0), dist.Beta)
    seen = repeats > 0
    _, mean, sd, _ = brute.counts(
        "binomial", np.arange(2.0)[seen], np.full(2, 20.0)[seen], (-44, 0), (-44, 24), 301, repeats[seen]
    )
    post = fit.posterior()
    np.testing.assert_allclose([post.mean[0], post.sd[0]], [mean[0], sd[0]], rtol=1e-4)
    assert fit.prior.size < 800


@pytest.mark.parametrize(
    ("events", "repeats"), [([1, 0], [1, 2999]), ([40, 0], [1, 2999]), ([2, 1, 0], [1, 3, 2996])]
)
def test_the_reported_error_bounds_the_real_one_for_rows_and_for_frequencies(events, repeats):
    events, size, firsts = np.array(events, float), np.full(len(events), 100.0), np.cumsum(repeats) - 1
    _, mean, sd, cdf = brute.counts("poisson", events, size, (-32, 4), (-34, 26), 361, np.array(repeats))
    by_row = jb.fit(likelihoods.Poisson(np.repeat(events, repeats), 100.0), dist.Gamma)
    weights = np.pad(repeats, (0, 8 - len(repeats)))
    by_frequency = jb.fit(likelihoods.Poisson(*eight_rows(events, size)), dist.Gamma, weights=weights)
    for fit, rows in (by_row, firsts), (by_frequency, np.arange(len(events))):
        post = fit.posterior()
        error = max(abs((post.mean[rows] - mean) / sd).max(), abs(post.sd[rows] / sd - 1).max())
        assert error < fit.hyperposterior.error < 1e-3
    assert by_row.prior.size <= 128
    few = by_row.replace(data=likelihoods.Poisson(*eight_rows(events, size))).posterior()
    np.testing.assert_allclose(cdf(few.quantile(0.975)[: len(events)]), 0.975, atol=3e-4)


@pytest.mark.parametrize(("events", "size"), [([0] * 7 + [1000], 1000), ([0, 20, 20], 20), ([20] * 4, 20)])
def test_groups_with_nothing_but_successes(events, size):
    events, size = np.array(events, float), np.full(len(events), size, float)
    fit = jb.fit(likelihoods.Binomial(*eight_rows(events, size)), dist.Beta)
    flipped = events.min() > 0  # the reference keeps its digits near 0, but not near 1
    evidence, mean, sd, cdf = brute.counts(
        "binomial", abs(flipped * size - events), size, (-36, 14), (-36, 28)
    )
    check(fit, (evidence, abs(flipped - mean), sd, cdf), 1e-4)
    assert not (fit.posterior().status & Status.NO_MOMENT).any()
    assert np.isfinite(fit.posterior().interval()).all()


@pytest.mark.end_to_end
def test_transforms(x64):
    def total(y, se):
        fit = jb.fit(likelihoods.Normal(y, se), dist.Normal)
        post = fit.posterior()
        return post.mean[0] + post.sd[1] + fit.log_evidence, fit.status

    def reference(step):
        evidence, mean, sd, _ = brute.normal(Y + step * direction, SE + step * direction)
        return mean[0] + sd[1] + evidence

    direction = np.linspace(-1, 2, 8)
    y, se = jnp.array([Y, Y, np.full(8, np.nan)]), jnp.array([SE, -SE, SE])
    (values, status), slopes = jax.jit(jax.vmap(jax.value_and_grad(total, (0, 1), has_aux=True)))(y, se)
    np.testing.assert_allclose(values[0], reference(0), rtol=1e-9)
    np.testing.assert_allclose(sum(slopes)[0] @ direction, central_difference(reference, 0, 1e-2), rtol=1e-6)
    assert np.isnan(values[1])
    assert status[1] == Status.INVALID
    assert status[2] & Status.NO_DATA
    assert np.isfinite(slopes[0][2]).all()


@pytest.mark.end_to_end
def test_gradients_and_float32_for_counts():
    events, size = np.array([0.0, 1, 7, 12]), np.array([5.0, 50, 9, 41])

    def reference(step):
        return brute.counts("poisson", events, size + step * size**0.5, (-20, 8), (-14, 18), 151)[1][2]

    def mean(exposure):
        return jb.fit(likelihoods.Poisson(events, exposure), dist.Gamma).posterior().mean[2]

    value, slope = jax.jit(jax.value_and_grad(mean))(jnp.asarray(size))
    assert value.dtype == jnp.float32
    np.testing.assert_allclose(value, reference(0), rtol=1e-4)
    np.testing.assert_allclose(slope @ size**0.5, central_difference(reference, 0, 1e-2), rtol=1e-3)


def test_one_table_with_a_fixed_mean():
    counts, shares = np.array([30.0, 2, 11, 7]), np.full(4, 0.25)
    post = jb.fit(
        likelihoods.Multinomial(counts), dist.Dirichlet(np.ones(4)), fixed="mean", method="bayes"
    ).posterior()

    def density(z, power):  # the default hyperprior is uniform in Z
        return z**power * stats.dirichlet_multinomial.pmf(counts, shares * 50 * (1 - z) / z, 50)

    weight = integrate.quad(density, 0, 1, (1,))[0] / integrate.quad(density, 0, 1, (0,))[0]
    np.testing.assert_allclose(post.credibility, weight, rtol=1e-7)
    np.testing.assert_allclose(post.mean, weight * counts / 50 + (1 - weight) * shares, rtol=1e-7)


def test_a_function_of_three_parameters():
    """A regression written by hand, with its coefficients on a grid, must match the closed form."""
    x = np.linspace(-1, 1, 8)

    def prior(params):
        return dist.Normal(params[0] + params[1] * x, jnp.exp(params[2] / 2))

    fit = jb.fit(
        likelihoods.Normal(Y / 10, SE / 10), prior, params=np.zeros(3), hyperprior=lambda p: -(p[2] ** 2) / 2
    )
    check(fit, brute.normal(Y / 10, SE / 10, lambda t: -t * t / 2, np.column_stack([x**0, x])), 1e-5)


def test_a_prior_that_needs_quadrature():
    fit = jb.fit(likelihoods.Normal(Y, SE), dist.Laplace(), fixed="loc", method="bayes")
    t = np.linspace(-16, 16, 129)[:, None] + 2 * np.log(SE.mean())
    rate, variance = np.exp(-t / 2), SE**2

    def log_marginal(y):
        sides = [s * rate * y + special.log_ndtr(-(s * y + rate * variance) / SE) for s in (1, -1)]
        return np.log(rate / 2) + rate**2 * variance / 2 + np.logaddexp(*sides)

    z = special.expit(t[:, 0] - t.mean())
    hyperprior = stats.beta.logpdf(z, 1, 0.25) + np.log(z * (1 - z))
    weights = special.softmax(log_marginal(Y).sum(axis=1) + hyperprior)
    tweedie = Y + variance * central_difference(log_marginal, Y, 1e-1)
    np.testing.assert_allclose(fit.posterior().mean, weights @ tweedie, rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hyperprior": "jeffreys"}, "hyperprior must be"),
        ({"hyperprior": "flat", "method": "ml"}, "takes no hyperprior"),
        ({"prior": lambda p: dist.Normal(p.sum(), 1), "params": np.zeros(4)}, "at most 3 .* method='ml'"),
        ({"prior": lambda p: dist.Normal(p, 1), "params": 0.0}, "no default hyperprior"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        jb.fit(likelihoods.Normal(Y, SE), **({"prior": dist.Normal, "method": "bayes"} | arguments))


@pytest.mark.end_to_end
def test_five_groups_that_differ_widely_cover_their_mean_their_spread_and_a_new_group(x64):
    y, new = np.random.default_rng(0).normal(0, 6, (2, 4000, 5))
    y = y + np.random.default_rng(1).normal(size=y.shape)

    def shares(y, new):
        fit = jb.fit(likelihoods.Normal(y, 1.0), dist.Normal)
        found = fit.hyperposterior
        means = dist.Normal(found.params["loc"], ((found.params["scale"] ** 2 + 1) / 5) ** 0.5)
        return jnp.stack([found.weights @ means.cdf(0.0), found.spread.cdf(6.0), fit.prior.cdf(new)])

    held = (
        abs(jax.jit(lambda *x: jax.lax.map(lambda z: shares(*z), x, batch_size=200))(y, new[:, 0]) - 0.5)
        < 0.475
    )
    assert held.mean(axis=0).min() > 0.92
