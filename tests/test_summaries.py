"""Row-wise summaries of host data: what they compile, and that each route gives the same numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compilations import no_compiling, programs
from scipy import special, stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods
from jaxbayes.core.programs import FEW_ROWS
from jaxbayes.distributions import mixture_quantile
from jaxbayes.inference.bayes.line_predictive import LinePredictive
from jaxbayes.inference.bayes.posteriors import fitted_posterior
from jaxbayes.inference.bayes.predictive import GridPredictive
from jaxbayes.inference.bayes.recognition import digest_of
from jaxbayes.numerics.chebyshev import interpolate, interpolatory_rule
from jaxbayes.numerics.polynomials import sparse_rule

MANY = FEW_ROWS + 1000
TAILS = np.array([[0.025], [0.975]])


def binomial(rows):
    rng = np.random.default_rng(rows)
    trials = rng.integers(10, 500, rows)
    return likelihoods.Binomial(rng.binomial(trials, rng.beta(5, 35, rows)), trials)


def grid(nodes):
    components = dist.Beta(np.linspace(4, 6, nodes), 35.0)
    return GridPredictive.unchecked(
        weights=np.full(nodes, 1 / nodes), components=components, excess_variance=np.zeros(())
    )


def line(nodes):
    return LinePredictive.unchecked(
        weights=np.full(nodes, 1 / nodes),
        excess_variance=np.zeros(()),
        design=np.ones(1),
        coefficients=np.full((nodes, 1), -2.0),
        covariances=np.full((nodes, 1, 1), 1e-5),
        squared_spreads=np.linspace(0.0249, 0.0251, nodes),
        model=likelihoods.Binomial,
    )


def summarise(post):
    rest = post.status, post.log_marginal, post.credibility, post.cdf(0.1), post.exceeds(0.1)
    return post.mean, post.sd, *post.interval(), post.log_prob(0.1), post.q_value, *rest


@pytest.mark.end_to_end
def test_a_conjugate_posterior_compiles_for_two_row_counts_only():
    for rows in 10, MANY:
        summarise(jb.posterior(binomial(rows), dist.Beta(5, 35)))
    with no_compiling():
        for rows in 1, 11, 700, MANY + 1:
            summarise(jb.posterior(binomial(rows), dist.Beta(5, 35)))


@pytest.mark.parametrize("prior", [grid, line])
@pytest.mark.end_to_end
def test_a_two_stage_posterior_compiles_nothing_for_its_nodes_or_rows(prior):
    def both(rows, nodes):
        summarise(fitted_posterior(binomial(rows), prior(nodes), np.int32(0)))
        summarise(jb.posterior(binomial(rows), prior(nodes)))

    both(10, 3)
    both(MANY, 3)
    with no_compiling():
        for rows, nodes in (7, 2), (30, 200), (MANY + 1, 2), (MANY + 2, 4):
            both(rows, nodes)


class Doubled(dist.PointMass, init=False):
    def _mean(self):
        return jnp.asarray(self.loc).at[...].multiply(2)


def test_a_subclass_that_uses_jax_numpy_is_one_kernel():
    with programs() as compiled:
        for rows in 3, 4, 600:
            np.testing.assert_array_equal(Doubled(np.arange(rows)).mean, 2 * np.arange(rows))
    assert len(compiled) <= 1


@pytest.mark.parametrize("prior", [grid, line])
def test_host_rows_and_traced_rows_get_the_same_two_stage_posterior(prior, x64):
    def some(data, prior):
        post = fitted_posterior(data, prior, np.int32(0))
        return post.mean, post.sd, post.quantile(0.1), post.credibility

    arguments = binomial(9), prior(5)
    np.testing.assert_allclose(some(*arguments), jax.jit(some)(*arguments), rtol=1e-10)


@pytest.mark.parametrize(("low", "high"), [(2, 500), (0.05, 50), (1e3, 1e8)])
def test_quantiles_that_many_rows_share_keep_their_digits(low, high):
    a, b = np.exp(np.random.default_rng(0).uniform(np.log(low), np.log(high), (2, 3 * FEW_ROWS)))
    some = slice(None, None, 50)
    for family, arguments in (dist.Beta, (a, b)), (dist.Gamma, (a, b)), (dist.InverseGamma, (a, b)):
        one_by_one = family(*(x[some] for x in arguments)).interval()
        np.testing.assert_allclose(np.array(family(*arguments).interval())[:, some], one_by_one, rtol=1e-12)
    exact = special.gammaincinv(a[some], TAILS)
    np.testing.assert_allclose(np.array(dist.Gamma(a, 1).interval())[:, some], exact, rtol=1e-11)


def test_many_rows_keep_their_point_masses_and_shape():
    dispersion = np.where(np.arange(2 * MANY) % 7, 0.1, 0).reshape(2, -1)
    found = dist.Beta.from_centre(0.3, dispersion).quantile(0.9)
    np.testing.assert_allclose(found, np.where(dispersion, stats.beta.ppf(0.9, 3, 7), 0.3), rtol=1e-13)


def test_interpolation_evaluates_a_function_itself_near_a_kink():
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 50_000))
    sizes = []

    def function(x, y):
        sizes.append(len(x))
        return np.stack([abs(x - 0.3) * np.cos(y), np.exp(x * y)])

    found = interpolate(function, x, y)
    assert sum(sizes) < len(x) / 2
    np.testing.assert_allclose(found, function(x, y), atol=1e-13)


def test_an_interpolatory_rule_keeps_the_sums_of_smooth_functions():
    x, *weights = np.random.default_rng(0).normal(0, 4, (3, 40_000))
    nodes, moved = interpolatory_rule(x, weights)
    assert len(nodes) < 700
    for function in np.ones_like, special.expit, lambda x: np.logaddexp(0, x - 3):
        np.testing.assert_allclose(moved @ function(nodes), weights @ function(x), rtol=1e-11)


@pytest.mark.parametrize("rate", [1e-3, 0.2])
@pytest.mark.parametrize("model", ["binomial", "poisson"])
def test_interpolated_quantiles_of_a_mixture_have_their_probabilities(model, rate):
    rng, shapes, shares = np.random.default_rng(0), np.array([0.5, 4, 60]), [0.2, 0.5, 0.3]
    sizes = rng.integers(0, 40, 20_000)
    events = rng.binomial(sizes, rate)
    a, n, k = shapes, sizes[:, None], events[:, None]
    if model == "binomial":
        data, parts = likelihoods.Binomial(events, sizes), dist.Beta(a, b := a / rate - a)
        evidence, updated = (
            special.betaln(a + k, b + n - k) - special.betaln(a, b),
            stats.beta(a + k, b + n - k),
        )
    else:
        data, parts = likelihoods.Poisson(events, sizes), dist.Gamma(a, b := a / rate)
        evidence, updated = stats.nbinom.logpmf(k, a, b / (b + n)), stats.gamma(a + k, scale=1 / (b + n))
    weights = special.softmax(np.log(shares) + evidence, axis=1)
    ends = jb.posterior(data, dist.Mixture(shares, parts)).interval()
    for end, tail in zip(ends, TAILS.ravel(), strict=True):
        np.testing.assert_allclose((weights * updated.cdf(end[:, None])).sum(axis=1), tail, atol=1e-7)


@pytest.mark.parametrize(
    "prior", [dist.StudentT(3, 5, 0.5), dist.Mixture([0.7, 0.3], dist.Normal(5, [1, 3]))]
)
def test_interpolated_quantiles_of_estimates_have_their_probabilities(prior):
    rng = np.random.default_rng(0)
    se = np.append(rng.uniform(0.8, 1.2, 4000), [0, np.inf])
    estimate = rng.uniform(3, 7, len(se))
    ends = np.array(jb.posterior(likelihoods.Normal(estimate, se), prior).interval())
    np.testing.assert_allclose(ends[:, -2:].T, [[estimate[-2]] * 2, prior.interval()], rtol=1e-7)
    places, weights = special.roots_legendre(400)
    for row in range(0, 4000, 400):
        edges = np.array([-10, *ends[:, row], 20])[:, None]
        theta = edges[:-1] + np.diff(edges, axis=0) * (1 + places) / 2
        density = np.exp(prior.log_prob(theta)) * stats.norm.pdf(theta, estimate[row], se[row])
        masses = density * np.diff(edges, axis=0) @ weights
        np.testing.assert_allclose(masses / masses.sum(), [0.025, 0.95, 0.025], atol=1e-8)


@pytest.mark.parametrize("traced", [False, True])
def test_the_lightest_of_many_components_still_give_a_far_quantile(traced, x64):
    centres, tails = np.linspace(-12, 12, 1000), np.array([1e-20, 1e-6, 0.025, 0.6])
    weights = special.softmax(-(centres**2) / 2)
    mixture = dist.Mixture(weights, dist.Normal(centres, 0.5))

    def quantiles(p):
        return np.asarray(jax.jit(mixture.quantile)(p)) if traced else mixture.quantile(p)

    found = np.concatenate([quantiles(x) for x in np.split(tails, 2)])
    np.testing.assert_allclose(stats.norm.cdf(found[:, None], centres, 0.5) @ weights, tails, rtol=1e-6)


def test_a_cauchy_cdf_keeps_the_digits_of_its_tails():
    z = np.array([-1e200, -1e12, -3, 0, 1e-20, 0.5, 1e12, np.inf])
    np.testing.assert_allclose(dist.Cauchy(0, 2).cdf(z), stats.cauchy.cdf(z, scale=2), rtol=1e-14)


def test_no_rows_give_empty_summaries():
    nothing, learned = (
        likelihoods.Normal([], 1),
        jb.fit(likelihoods.Normal([0, 3, -4], 1), dist.AdaptiveShrinkage),
    )
    repeats = likelihoods.Location(np.zeros((0, 3)), dist.StudentT(3))
    for post in (
        jb.posterior(nothing, dist.StudentT(3)),
        jb.posterior(repeats, dist.Normal()),
        learned.apply(nothing),
    ):
        assert np.shape([post.mean, post.sd, post.status, *post.interval()]) == (5, 0)


def test_a_sparse_rule_keeps_the_averages_with_few_positive_weights():
    x = np.linspace(-4, 4, 1500)
    features, weights = (
        special.expit(3 * (x[:, None] - np.linspace(-3, 3, 200))),
        special.softmax(-(x**2) / 2),
    )
    few = sparse_rule(features, weights, 1e-7)
    assert few.min() >= 0
    assert np.count_nonzero(few) < 80
    np.testing.assert_allclose(few @ features, weights @ features, atol=1e-7)


def test_a_quantile_that_underflows_ends_the_search(monkeypatch):
    steps, locate = [], mixture_quantile.locate_root

    def counted(function, *args, **kwargs):
        return locate(lambda x: steps.append(x) or function(x), *args, **kwargs)

    monkeypatch.setattr(mixture_quantile, "locate_root", counted)
    assert dist.Mixture([0.5, 0.5], dist.Beta([1e-3, 2e-3], 50)).quantile(0.025) < 1e-306
    assert len(steps) < 10


def test_draws_of_similar_row_counts_share_a_program():
    def draw(rows):
        return dist.Normal(np.arange(rows), 1e-3).sample(jax.random.key(0), 2)

    draw(33)
    with no_compiling():
        for rows in 34, 50, 64:
            np.testing.assert_allclose(draw(rows), [np.arange(rows)] * 2, atol=0.01)


def test_a_digest_of_host_rows_compiles_nothing_and_is_the_traced_one(x64):
    with no_compiling():
        digests = [digest_of(binomial(rows)) for rows in (5, MANY)]
    np.testing.assert_array_equal(digests[1], jax.jit(digest_of)(binomial(MANY)))


@pytest.mark.parametrize("shapes", [[(2,), (3,)], [(0,), (2,)], [(4, 1), (3, 5)]])
def test_shapes_that_do_not_broadcast_are_named(shapes):
    first, second = map(np.ones, shapes)
    with pytest.raises(ValueError, match=r"do not broadcast together: loc \("):
        dist.Normal(first, second)
    with pytest.raises(ValueError, match="do not broadcast with priors of shape"):
        jb.log_marginal(likelihoods.Normal(first, 1), dist.Normal(second, 1))
    with pytest.raises(ValueError, match=r"values of shape \(.* do not broadcast with rows"):
        dist.Normal(first, 1).cdf(second)
    assert dist.Normal(first[..., None], second.ravel()).batch_shape == (*first.shape, second.size)


def test_a_callers_strict_settings_do_not_reach_the_summaries():
    def some(successes):
        post = jb.posterior(likelihoods.Binomial(successes, 9.0), grid(3))
        return post.mean, post.cdf(0.2), post.log_marginal

    successes = np.array([0, 3, np.nan])
    expected = some(successes)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.debug_nans(True):
        np.testing.assert_array_equal(some(successes), expected)
        assert jax.eval_shape(some, successes.astype(np.float32))[1].dtype == np.float32
