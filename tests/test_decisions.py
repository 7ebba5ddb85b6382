"""Totals, ranks, hits and losses, against closed forms, integrals and joint draws made with SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compilations import no_compiling
from scipy import integrate, stats

import jaxbayes as jb
from jaxbayes import credibility, likelihoods
from jaxbayes import distributions as dist
from jaxbayes.decisions import Hits, Ranks, Total, expected_loss

ESTIMATES = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
SCHOOLS = likelihoods.Normal(ESTIMATES, ERRORS)
DRAWS = 200_000


def ranks_in(draws, seed=0):
    """For (draws, rows), with ties in a random order."""
    order = np.lexsort([np.random.default_rng(seed).random(draws.shape), -draws], axis=1)
    return 1 + np.argsort(order, axis=1)


def two_stage_draws(design):
    """Exact joint draws for the eight schools, with flat coefficients and a half-normal τ of scale 10."""
    rng, taus = np.random.default_rng(0), (np.arange(2000) + 0.5) / 40
    precisions = 1 / (ERRORS**2 + taus[:, None] ** 2)
    covariances = np.linalg.inv(np.einsum("ti,ia,ib->tab", precisions, design, design))
    fitted = np.einsum("tab,ti,ib->ta", covariances, precisions * ESTIMATES, design)
    misfit = (precisions * (ESTIMATES - fitted @ design.T) ** 2).sum(axis=1)
    logs = np.log(precisions).sum(axis=1) + np.linalg.slogdet(covariances)[1] - misfit - (taus / 10) ** 2
    k = rng.choice(len(taus), DRAWS, p=np.exp(logs / 2) / np.exp(logs / 2).sum())
    noise = np.einsum("dab,db->da", np.linalg.cholesky(covariances)[k], rng.normal(size=fitted[k].shape))
    means, shares = (fitted[k] + noise) @ design.T, taus[k, None] ** 2 * precisions[k]
    return rng.normal(means + shares * (ESTIMATES - means), np.sqrt(shares) * ERRORS)


def assert_total_like(total, sums, error):
    """`error` is in probability. The moments have only the reference's sampling error."""
    sd = sums.std()
    assert abs(total.mean - sums.mean()) < 4 * sd / len(sums) ** 0.5
    np.testing.assert_allclose(total.sd, sd, rtol=0.01)
    points = np.quantile(sums, [0.025, 0.3, 0.5, 0.9, 0.975])
    np.testing.assert_allclose(total.exceeds(points), (sums[:, None] > points).mean(axis=0), atol=error)


def test_a_plug_in_normal_total_is_exact():
    weights, shares = np.arange(8.0) - 3, 25 / (25 + ERRORS**2)
    exact = stats.norm(weights @ (4 + shares * (ESTIMATES - 4)), np.sqrt(weights**2 @ (shares * ERRORS**2)))
    post = jb.posterior(SCHOOLS, dist.Normal(4, 5))
    np.testing.assert_allclose(post.sd**2, shares * ERRORS**2)
    with no_compiling():
        total = post.total(weights)
        found = total.mean, total.sd, *total.interval(0.9), total.exceeds(exact.isf(1e-12))
    np.testing.assert_allclose(found, [exact.mean(), exact.std(), *exact.interval(0.9), 1e-12], rtol=1e-9)


@pytest.mark.parametrize("covariate", [None, np.arange(8.0)])
def test_a_two_stage_fit_correlates_its_rows(covariate):
    draws = two_stage_draws(np.ones((8, 1)) if covariate is None else np.c_[np.ones(8), covariate])
    post = jb.fit(SCHOOLS, dist.Normal, covariates=covariate, hyperprior=dist.Normal(0, 10)).posterior()
    for weights in np.ones(8), np.eye(8)[0] - np.eye(8)[2], ESTIMATES > 10:
        assert_total_like(post.total(weights), draws @ weights, 0.005)
    ranks = ranks_in(draws)
    np.testing.assert_allclose(post.ranks.mean, ranks.mean(axis=0), atol=0.1)
    np.testing.assert_allclose(post.ranks.best, (ranks == 1).mean(axis=0), atol=0.02)


def test_one_rate_against_another():
    post = jb.posterior(likelihoods.Binomial([0, 2, 5], [9, 12, 30]), dist.Beta(0.5, 2))
    first, second = stats.beta(0.5, 11), stats.beta(2.5, 12)
    exact = integrate.quad(lambda x: first.sf(x) * second.pdf(x), 0, 1)[0]
    assert abs(post.total([1, -1, 0]).exceeds(0) - exact) < 0.005
    np.testing.assert_allclose(post.total([0, -2, 0]).interval(), -2 * second.ppf([0.975, 0.025]), rtol=0.01)
    assert post.total([1, 0, 0]).interval(0.9999)[0] >= 0


def test_point_masses_tie():
    estimates, rng = np.array([0.5, 1.5, -1, 2.5]), np.random.default_rng(0)
    post = jb.posterior(likelihoods.Normal(estimates, 1), dist.Mixture([0.7, 0.3], dist.Normal(0, [0, 2])))
    slab, spike = 0.3 * stats.norm.pdf(estimates, 0, 5**0.5), 0.7 * stats.norm.pdf(estimates)
    draws = rng.normal(0.8 * estimates, 0.8**0.5, (DRAWS, 4)) * (
        rng.random((DRAWS, 4)) < slab / (slab + spike)
    )
    assert abs(post.total([1, -1, 0, 0]).exceeds(0) - np.mean(draws[:, 0] > draws[:, 1])) < 0.015
    np.testing.assert_allclose(post.ranks.top(2), (ranks_in(draws) <= 2).mean(axis=0), atol=0.015)
    np.testing.assert_allclose(post.expected_loss(1), np.maximum(1 - draws, 0).mean(axis=0), atol=0.005)


def test_vectors_go_by_component():
    estimates = np.c_[ESTIMATES, -ESTIMATES] / 10
    post = jb.posterior(
        likelihoods.MultivariateNormal(estimates, np.eye(2)), dist.MultivariateNormal([0, 0], np.eye(2))
    )
    total = post.total(np.arange(8))
    np.testing.assert_allclose([total.mean, total.sd], [np.arange(8) @ estimates / 2, [70**0.5] * 2])
    exact = 0.5 + stats.norm.cdf((estimates[None] - estimates[:, None]) / 2).sum(axis=1)
    np.testing.assert_allclose(post.ranks.mean, exact, atol=0.03)
    np.testing.assert_allclose(post.hits().lfsr, stats.norm.sf(abs(estimates) / 2**0.5))


def test_a_row_without_weight_needs_no_moments():
    post = jb.posterior(likelihoods.Normal([1, np.nan], 1), dist.Cauchy())
    np.testing.assert_allclose(post.total([1, 0]).sd, post.sd[0])
    assert np.isnan(post.total().interval()).all()
    assert post.hits().direction[0] == 1  # from the median, as there is no mean


def test_a_total_from_nodes():
    total = Total.of_nodes([0.2, 0.8], [-1, 2], [0.5, 3])
    ends = np.array(total.interval())
    np.testing.assert_allclose(stats.norm.cdf(ends[:, None], [-1, 2], [0.5, 3]) @ [0.2, 0.8], [0.025, 0.975])


@pytest.mark.parametrize("count", [30, 300])
def test_ranks_against_draws(count):
    rng = np.random.default_rng(count)
    loc, scale = rng.normal(size=count), rng.uniform(0, 1, count) * (np.arange(count) % 5 > 0)
    drawn, ranks = ranks_in(rng.normal(loc, scale, (20_000, count))), Ranks.of(dist.Normal(loc, scale))
    gaps = stats.norm.cdf((loc - loc[:, None]) / np.hypot(scale, scale[:, None] + 1e-300))
    np.testing.assert_allclose(ranks.mean, 0.5 + gaps.sum(axis=1), atol=0.002 * count)
    exact = np.quantile(drawn, [0.05, 0.95], axis=0, method="inverted_cdf")
    np.testing.assert_allclose(ranks.interval(0.9), exact, atol=1 + 0.02 * count)
    for size, places in (1, 1), (5, 5), (0.2, count // 5):
        np.testing.assert_allclose(ranks.top(size), (drawn <= places).mean(axis=0), atol=0.03)
    np.testing.assert_allclose(ranks.reversed.best, (drawn == count).mean(axis=0), atol=0.02)


@pytest.mark.parametrize("count", [10, 1000])
def test_ranks_that_are_certain_or_unknown(count):
    values = np.random.default_rng(0).permutation(count)
    known = Ranks.of(dist.Normal(1e9 + values, 0))
    np.testing.assert_allclose(known.mean, count - values)
    np.testing.assert_array_equal(known.interval(), [count - values] * 2)
    np.testing.assert_allclose(known.top(3), values >= count - 3, atol=1e-9)
    alike = Ranks.of(dist.Normal(np.full(count, 3.0), 0))
    np.testing.assert_allclose(alike.mean, (count + 1) / 2, rtol=0.01)
    np.testing.assert_allclose(alike.top(0.3), 0.3, atol=0.015)


@pytest.mark.end_to_end
def test_the_leaders_among_very_many():
    rng, count = np.random.default_rng(0), 40_000
    loc, scale = rng.normal(size=count) * 0.7, rng.uniform(0.5, 0.9, count)
    ranks, grid = Ranks.of(dist.Normal(loc, scale)), np.linspace(2, 8, 200)[:, None]
    logs = stats.norm.logcdf(grid, loc, scale)
    best = (np.exp(logs.sum(axis=1, keepdims=True) - logs) * stats.norm.pdf(grid, loc, scale)).sum(axis=0)
    np.testing.assert_allclose(ranks.best, best * 6 / 199, atol=0.005)
    exact = 0.5 + stats.norm.cdf((loc - loc[:50, None]) / np.hypot(scale, scale[:50, None])).sum(axis=1)
    np.testing.assert_allclose(ranks.mean[:50], exact, atol=0.005 * count)


def test_order_and_units_do_not_matter():
    order, weights = np.array([3, 1, 7, 0, 2, 6, 5, 4]), np.arange(8.0)
    first, second = (
        jb.posterior(likelihoods.Poisson(abs(ESTIMATES)[rows], unit * ERRORS[rows]), dist.Gamma(1, unit))
        for rows, unit in ((np.arange(8), 1), (order, 1e8))
    )
    np.testing.assert_allclose(first.ranks.mean[order], second.ranks.mean)
    np.testing.assert_allclose(first.total(weights).interval(), second.total(1e8 * weights[order]).interval())


@pytest.mark.parametrize(
    ("ours", "exact", "rtol"),
    [
        (dist.Normal(0.2, 0.3), stats.norm(0.2, 0.3), 1e-7),
        (dist.Beta(0.5, 3), stats.beta(0.5, 3), 1e-7),
        (dist.Gamma(2, 5), stats.gamma(2, scale=0.2), 1e-7),
        (dist.InverseGamma(3, 1), stats.invgamma(3), 1e-7),
        (dist.BetaPrime(2, 6), stats.betaprime(2, 6), 1e-7),
        (dist.Laplace(0.5, 1), stats.laplace(0.5, 1), 1e-4),
        (dist.StudentT(3), stats.t(3), 1e-3),
    ],
)
def test_expected_loss(ours, exact, rtol):
    found = [expected_loss(ours, 0.3, side) for side in ("above", "below")]
    wanted = exact.expect(lambda x: 0.3 - x, ub=0.3), exact.expect(lambda x: x - 0.3, lb=0.3)
    np.testing.assert_allclose(found, wanted, rtol=rtol)


def test_losses_outside_the_support_and_without_a_mean():
    np.testing.assert_allclose(expected_loss(dist.Beta(1, 3), [-1, 0, 1, 2]), [0, 0, 0.75, 1.75])
    heavy = dist.InverseGamma(0.8, 1)
    exact = integrate.quad(stats.invgamma(0.8).cdf, 0, 2)[0]
    np.testing.assert_allclose(
        [expected_loss(heavy, 2, x) for x in ("above", "below")], [exact, np.inf], 1e-3
    )


@pytest.mark.parametrize("side", ["both", "above", "below"])
def test_hits_are_the_longest_list_that_keeps_the_rate(side):
    loc = np.random.default_rng(0).normal(1, 4, 60)
    below = stats.norm.cdf(1, loc)
    wrong = {"above": below, "below": 1 - below, "both": np.minimum(below, 1 - below)}[side]
    listed = np.array([wrong[wrong <= x].mean() <= 0.1 and x <= 0.5 for x in wrong])
    np.testing.assert_array_equal(Hits.of(dist.Normal(loc, 1), 1, side).at(0.1), np.sign(loc - 1) * listed)


def test_identical_groups_give_no_hits():
    noise = likelihoods.Normal(np.random.default_rng(1).normal(3, 1, 300), 1)
    for post in jb.posterior(noise, dist.Normal(3, 0)), jb.fit(noise, dist.Nonparametric).posterior():
        assert not post.hits().at(0.1).any()
        assert not post.hits(3, "above").at(0.1).any()


def test_credibility_totals_share_their_parents_errors():
    """With the variances known, the error matrix is that of a normal model with a flat mean."""
    rng, parents = np.random.default_rng(0), np.arange(600) % 40
    values = rng.normal(rng.normal(size=40)[parents, None] + rng.normal(size=(600, 1)), 3, (600, 4))
    fit, weights = credibility.hierarchical(values, nest=[parents]), 1.0 * (parents < 3) - (parents == 3)
    top, own = fit.adjusted.between
    precision = np.linalg.inv(1e6 + top * (parents == parents[:, None]) + own * np.eye(600))
    error = np.linalg.inv(precision + np.eye(600) * 4 / fit.within)
    np.testing.assert_allclose(fit.total(weights).sd, np.sqrt(weights @ error @ weights), rtol=0.01)
    with pytest.raises(ValueError, match="use the fit's total"):
        fit.posterior().total()


def test_credibility_decisions_follow_its_intervals():
    values = np.random.default_rng(0).normal(np.arange(-4, 4.0)[:, None], 2, (8, 5))
    quarters = np.broadcast_to(np.arange(5.0)[:, None], (8, 5, 1))
    for fit in credibility.buhlmann_straub(values), credibility.hachemeister(values, covariates=quarters):
        premiums = fit.posterior()
        low, high = premiums.interval()
        np.testing.assert_allclose(fit.total(np.eye(8)[2]).interval(), [low[2], high[2]], rtol=1e-4)
        np.testing.assert_allclose(premiums.hits(low, "above").lfsr, 0.025)
        np.testing.assert_allclose(premiums.ranks.best.sum(axis=0), 1)


@pytest.mark.end_to_end
def test_a_two_stage_posterior_under_jit():
    def decide(post):
        total = post.total(ESTIMATES > 10)
        return *total.interval(), post.ranks.best, post.hits().s_value, post.expected_loss()

    post = jb.fit(SCHOOLS, dist.Normal).posterior()
    for found, wanted in zip(jax.jit(decide)(post), decide(post), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.end_to_end
def test_many_rows_under_jit_and_vmap():
    def decide(estimates):
        ranks = jb.posterior(likelihoods.Normal(estimates, 1.0), dist.Normal(0, 2)).ranks
        return ranks.mean / 300, ranks.best

    estimates = np.random.default_rng(0).normal(0, 2, (2, 300))
    traced = jax.jit(jax.vmap(decide))(jnp.array(estimates))
    for found, wanted in zip(traced, decide(estimates[1]), strict=True):
        np.testing.assert_allclose(found[1], wanted, atol=1e-3)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda post: post.total([1, 2]), r"weights of shape \(2,\) do not match values of shape \(8,\)"),
        (lambda post: post.total(np.full(8, np.nan)), "weights must be finite, but row 0 has nan"),
        (lambda post: post.ranks.top(2.5), "a whole number of rows or a share below 1"),
        (lambda post: post.ranks.interval(95), "level must lie between 0 and 1"),
        (lambda post: post[:0].ranks, "no rows to rank"),
        (lambda post: post.hits(0, "up"), "side must be one of"),
        (lambda post: post.hits().at(5), "rate must lie between 0 and 1"),
        (lambda post: post.expected_loss(np.inf), "threshold must be finite"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(jb.posterior(SCHOOLS, dist.Normal(4, 5)))


@pytest.mark.parametrize("atom", [0.0, 0.3, -1e9])
def test_a_quantile_within_a_point_mass_of_a_total_is_not_below_it(atom):
    total = Total.of_nodes([0.6, 0.4], [atom, atom + 0.1], [0, 1])
    found = total.quantile(np.array([0.3, 0.5, 0.7]))
    assert np.all(found >= atom)
    np.testing.assert_allclose(found, atom, rtol=1e-14, atol=1e-14)
