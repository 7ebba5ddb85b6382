"""Learned priors with the uncertainty of their weights: against NUTS and brute force, and in simulation."""

import json

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

SCALES = np.array([0, 0.25, 0.5, 1, 2, 4])


def simulate(seed, groups, spread):
    rng = np.random.default_rng(seed)
    truth, se = rng.normal(0, spread, groups), np.exp(rng.uniform(-0.5, 0.5, groups))
    return truth, likelihoods.Normal(rng.normal(truth, se), se)


def table_of(data, scales):
    return stats.norm.pdf(data.estimate[:, None], 0, np.hypot(data.se[:, None], scales))


def moments(data, scales, shares):
    """The mean and sd of rows that have these probabilities of normal components."""
    z = scales**2 / (scales**2 + data.se[:, None] ** 2)
    means = z * data.estimate[:, None]
    mean = (shares * means).sum(axis=1)
    return mean, np.sqrt((shares * (means**2 + z * data.se[:, None] ** 2)).sum(axis=1) - mean**2)


def concentrations(data):
    """As the manual states them."""
    u = (2 * SCALES[1:] / np.median(np.hypot(data.estimate, data.se))) ** 2
    return np.append(0.2, 3 * u / (1 + u) ** 2 / np.sum(u / (1 + u) ** 2))


def test_the_weights_are_the_dirichlet_mean_at_their_own_expected_counts():
    data = simulate(0, 30, 1)[1]
    mixture = dist.Mixture(np.ones(6), dist.Normal(np.zeros(6), SCALES))
    for prior, alpha in (dist.AdaptiveShrinkage(SCALES[1:]), concentrations(data)), (mixture, np.ones(6)):
        fit = jb.fit(data, prior)
        joint = table_of(data, SCALES) * fit.prior.weights
        counts = (joint / joint.sum(axis=1, keepdims=True)).sum(axis=0)
        assert (fit.method, fit.status, type(fit.prior)) == ("bayes", 0, dist.Mixture)
        np.testing.assert_allclose(fit.prior.weights, (alpha + counts) / (alpha.sum() + 30), rtol=1e-8)


@pytest.mark.end_to_end
def test_adaptive_shrinkage_is_close_to_nuts(x64):
    import numpyro

    data = simulate(1, 30, 1)[1]
    table = table_of(data, SCALES)

    def model():
        weights = numpyro.sample("weights", numpyro.distributions.Dirichlet(concentrations(data)))
        numpyro.factor("rows", jax.numpy.log(table @ weights).sum())

    sampler = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model), num_warmup=500, num_samples=8000, progress_bar=False
    )
    sampler.run(jax.random.key(0))
    joint = np.asarray(sampler.get_samples()["weights"])[:, None] * table
    mean, sd = moments(data, SCALES, (joint / joint.sum(axis=-1, keepdims=True)).mean(axis=0))
    post = jb.fit(data, dist.AdaptiveShrinkage(SCALES[1:])).posterior()
    assert np.max(abs(post.mean - mean) / sd) < 0.15
    np.testing.assert_allclose(post.sd, sd, rtol=0.1)


@pytest.mark.parametrize(("groups", "spread"), [(30, 0.25), (30, 2), (400, 2)])
def test_a_slab_is_close_to_the_brute_force_prior_of_a_new_row(groups, spread):
    data = simulate(2, groups, spread)[1]
    share, u = stats.beta.ppf((np.arange(100) + 0.5) / 100, 2.5, 0.5), np.geomspace(1e-3, 1e3, 200)
    scales = np.append(0, np.median(data.se) * u**0.5)
    table = table_of(data, scales)
    marginals = share[:, None, None] * table[:, 1:] + (1 - share[:, None, None]) * table[:, :1]
    logs = np.log(marginals).sum(axis=1) + np.log(u / (1 + u) ** 2)
    slabs = share @ special.softmax(logs)
    joint = table * np.append(1 - slabs.sum(), slabs)
    mean, sd = moments(data, scales, joint / joint.sum(axis=1, keepdims=True))
    post = jb.fit(data, dist.PointNormal).posterior()
    assert np.max(abs(post.mean - mean) / sd) < 0.1
    np.testing.assert_allclose(post.sd, sd, rtol=0.1)


@pytest.mark.parametrize(
    "layout",
    [
        dist.AdaptiveShrinkage,
        dist.Nonparametric,
        pytest.param(dist.PointNormal, marks=pytest.mark.end_to_end),
    ],
)
def test_intervals_cover_with_twenty_groups(layout):
    for spread in 0.25, 4:
        below = [
            jb.fit(data, layout).posterior().cdf(truth)
            for truth, data in (simulate(seed, 20, spread) for seed in range(30))
        ]
        assert np.mean(abs(np.array(below) - 0.5) <= 0.475) >= 0.92, spread


def test_one_event_in_ten_groups_leaves_the_rates_uncertain():
    """Even if the rates were known to be equal, Jeffreys's interval would be this wide."""
    low, high = jb.fit(likelihoods.Poisson(np.eye(10)[0]), dist.Nonparametric).posterior().interval()
    pooled = stats.gamma.interval(0.95, 1.5, scale=0.1)
    assert (high - low > pooled[1] - pooled[0]).all()
    assert (low < 0.1).all()


def test_rare_events_in_many_groups_keep_their_rate():
    fit = jb.fit(likelihoods.Poisson([0, 1]), dist.Nonparametric, weights=[100_000, 30])
    low, high = fit.posterior().interval()
    assert low[0] < 3e-4 < high[0] < 2e-3
    assert abs(fit.prior.mean - 3e-4) < 30**0.5 / 100_030  # the standard error of the pooled rate


def test_error_rates_are_the_greater_of_two_priors_and_are_saved(tmp_path):
    data = simulate(3, 300, 1)[1]
    fit, path = jb.fit(data, dist.AdaptiveShrinkage), tmp_path / "fit.json"
    own, ml = jb.posterior(data, fit.prior), jb.fit(data, dist.AdaptiveShrinkage, method="ml").posterior()
    jb.save(fit, path)
    for post in fit.posterior(), jb.load(path).apply(data):
        np.testing.assert_allclose([post.mean, post.sd], [own.mean, own.sd], rtol=1e-12)
        np.testing.assert_allclose(
            [post.lfsr, post.lfdr], np.maximum([own.lfsr, own.lfdr], [ml.lfsr, ml.lfdr])
        )
    document = json.loads(path.read_text())
    document["fit"]["testing_weights"].pop()
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=r"fit\.testing_weights"):
        jb.load(path)


@pytest.mark.parametrize("model", ["poisson", "binomial"])
def test_many_counts_have_the_quantiles_of_their_mixtures(model):
    rng = np.random.default_rng(0)
    sizes, rates = np.ceil(np.exp(rng.uniform(0, 6, 600))), rng.beta(0.5, 2, 600)
    sizes[0] = 1e9  # too precise for the shared panels
    counts = np.append(rng.binomial(sizes.astype(int), rates)[:-1], np.nan)
    data = (likelihoods.Poisson if model == "poisson" else likelihoods.Binomial)(counts, sizes)
    fit = jb.fit(data, dist.Nonparametric)
    centre, dispersion = fit.prior.components.hyper
    total, weight = np.nan_to_num([counts, sizes + 0 * counts])[..., None] + [
        [centre / dispersion],
        [1 / dispersion],
    ]
    parts = stats.gamma(total, scale=1 / weight) if model == "poisson" else stats.beta(total, weight - total)
    for post in fit.posterior(), fit.apply(data):
        for end, share in zip(post.interval(), (0.025, 0.975), strict=True):
            np.testing.assert_allclose((post.weights * parts.cdf(end[:, None])).sum(axis=1), share, rtol=1e-7)


def test_many_poisson_rows_reach_the_maximum_of_the_rows_themselves():
    rng, grid = np.random.default_rng(0), np.linspace(0.05, 5, 12)
    exposure = np.exp(rng.normal(0, 0.7, 40_000))
    count = rng.poisson(exposure * rng.gamma(2, 0.5, 40_000))
    fit = jb.fit(likelihoods.Poisson(count, exposure), dist.Nonparametric(grid), method="ml")
    table = stats.poisson.pmf(count[:, None], exposure[:, None] * grid)
    assert (table / (table @ fit.prior.weights)[:, None]).mean(axis=0).max() < 1 + 1e-8


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    "layout", [dist.AdaptiveShrinkage, pytest.param(dist.Nonparametric, marks=pytest.mark.slow)]
)
def test_a_batch_of_fits_in_single_precision(layout):
    data = simulate(4, 40, 2)[1]
    rows = jax.numpy.stack([data.estimate, -2 * data.estimate])
    fits = jax.jit(jax.vmap(lambda x: jb.fit(likelihoods.Normal(x, data.se), layout)))(rows)
    eager, post = jb.fit(data, layout).posterior(), fits.apply(fits.data)
    assert not fits.status.any()
    np.testing.assert_allclose([post.sd[0], post.lfsr[0]], [eager.sd, eager.lfsr], atol=1e-3)
