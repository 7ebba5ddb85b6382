"""Learned priors where other tools go wrong: exact rows, far tails, rare signals and new rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import central_difference, load
from scipy import integrate, optimize, special, stats

import jaxbayes as jb
from jaxbayes import Status, likelihoods
from jaxbayes import distributions as dist

ROWS = 2000
SCALES = 2.0 ** np.arange(-3, 4)
ASH = dist.AdaptiveShrinkage(SCALES)  # a fixed grid and a fixed number of rows, so that tests share code
COLUMNS = load("ash_simulated").columns
X, SE = COLUMNS["estimate"], COLUMNS["se"]
fit_ml = functools.partial(jb.fit, method="ml")


def normal(estimate, se):
    """These rows first, and then missing ones."""
    rows = np.broadcast_arrays(np.array(estimate, float), np.array(se, float))
    return likelihoods.Normal(*(np.pad(x, (0, ROWS - len(x)), constant_values=np.nan) for x in rows))


def ideal_sample(rows):
    return stats.norm.ppf((np.arange(rows) + 0.5) / rows)


def true_gap(table, weights, penalty=0):
    """Jensen's bound on the distance from the maximum, from a table of (rows, components)."""
    slopes = (table / (table @ weights)[:, None]).sum(axis=0)
    slopes[0] += penalty and penalty / weights[0]
    return (len(table) + penalty) * np.log(slopes.max() / (len(table) + penalty))


def normal_table(x, se, scales, mode=0.0):
    return stats.norm.pdf(x[:, None], mode, np.hypot(np.reshape(se, (-1, 1)), scales))


@pytest.fixture(scope="module")
def fitted():
    return fit_ml(normal(X, SE), ASH)


def test_exact_rows_are_returned_and_count():
    fit = fit_ml(normal([1, 2, 3, 4], [0, 0, 1, 1]), ASH)
    post = fit.posterior()
    assert post.mean[:2].tolist() == [1, 2]
    assert post.sd[:2].tolist() == post.lfsr[:2].tolist() == [0, 0]
    assert post.status[:5].tolist() == [Status.EXACT, Status.EXACT, 0, 0, Status.NO_DATA]
    table = normal_table(np.arange(1.0, 5), [1e-12, 1e-12, 1, 1], np.append(0, SCALES))
    assert true_gap(table, fit.prior.weights, 9) < 1e-7


def test_far_tails_are_symmetric_and_still_rank(fitted):
    z = np.array([12, 59, 60.0])
    post = jb.posterior(normal(np.append(z, -z), 1), fitted.prior)
    np.testing.assert_array_equal(post.log_lfsr[:3], post.log_lfsr[3:6])
    assert post.lfsr[0] == post.lfsr[3] > 0
    assert post.log_lfsr[0] > post.log_lfsr[1] > post.log_lfsr[2] > -np.inf

    live = fitted.prior.weights > 0
    scales = fitted.prior.components.scale[live]
    joint = np.log(fitted.prior.weights[live]) + stats.norm.logpdf(z[:, None], 0, np.hypot(1, scales))
    wrong = np.where(scales > 0, special.log_ndtr(-z[:, None] * scales / np.hypot(1, scales)), 0)
    expected = special.logsumexp(joint + wrong, axis=1) - special.logsumexp(joint, axis=1)
    np.testing.assert_allclose(post.log_lfsr[:3], expected, rtol=1e-12)


def test_error_rates_are_ordered_and_accumulate(fitted):
    x = np.concatenate([X[:1500], X[:100], [0, 0, 1e-9]])
    post = jb.posterior(normal(x, np.concatenate([SE[:1500], SE[:100], [0, np.inf, 1e3]])), fitted.prior)
    assert (post.lfsr >= post.lfdr).all()
    null = fitted.prior.weights[0]
    np.testing.assert_allclose([post.lfdr[-1], post.lfsr[-1], post.lfdr[1600]], [null, (1 + null) / 2, 1])
    for rates, averages in (post.lfsr, post.s_value), (post.lfdr, post.q_value):
        np.testing.assert_allclose(averages, [rates[rates <= rate].mean() for rate in rates], rtol=1e-12)


def test_exceeding_a_threshold_keeps_a_small_tail(fitted):
    scales = fitted.prior.components.scale
    joint = fitted.prior.weights * normal_table(X, SE, scales)
    shrunk = scales[1:] ** 2 / (scales[1:] ** 2 + SE[:, None] ** 2)
    for threshold in -0.5, 0.0, 9.0:
        tails = stats.norm.sf(threshold, shrunk * X[:, None], shrunk**0.5 * SE[:, None])
        expected = (joint[:, 0] * (threshold < 0) + (joint[:, 1:] * tails).sum(axis=1)) / joint.sum(axis=1)
        np.testing.assert_allclose(fitted.posterior().exceeds(threshold), expected, rtol=1e-9, atol=1e-280)


def test_a_start_with_zero_weights_reaches_the_optimum():
    x, scales = np.append(X[1:], 500), np.append(0, SCALES)
    fit = fit_ml(normal(x, SE), dist.Mixture(np.eye(8)[0], dist.Normal(np.zeros(8), scales)))
    logs = stats.norm.logpdf(x[:, None], 0, np.hypot(SE[:, None], scales))
    gap = true_gap(special.softmax(logs, axis=1), fit.prior.weights)
    assert fit.status == 0
    assert gap < 1e-7
    np.testing.assert_allclose(fit.gap, gap, atol=1e-10)


def test_null_data_are_an_ordinary_result_and_a_far_new_row_is_no_null():
    fit = fit_ml(normal(ideal_sample(ROWS), 1), ASH)
    post = fit.posterior()
    assert fit.status == Status.BOUNDARY
    assert not post.mean.any()
    assert not post.sd.any()
    assert (post.lfsr == 1).all()
    new = fit.apply(normal([60, -8, 3, 60, 60], [1, 1, 1, 100, 0]))
    assert (new.status[:6] & Status.OUTSIDE > 0).tolist() == [True, True, False, False, False, False]
    joint = normal_table(np.array([-8]), 1, np.append(0, SCALES))[0] * np.append(ROWS + 1, np.ones(7))
    shrunk = -8 * joint[1:] @ (SCALES**2 / (1 + SCALES**2)) / joint.sum()
    np.testing.assert_allclose(new.mean[:5], [60 * 64 / 65, shrunk, 0, 0, 60])
    assert (new.lfsr[:2] < 1e-5).all()


def test_new_rows_within_reach_get_the_plain_posterior(fitted):
    again = fitted.apply(fitted.data)
    np.testing.assert_allclose(again.mean, fitted.posterior().mean, rtol=1e-12, atol=1e-15)
    assert not again.status.any()
    assert fitted.apply(normal([40], 1)).status[0] == Status.OUTSIDE


def test_other_units_give_the_same_answer():
    expected = fit_ml(normal(X, SE), dist.AdaptiveShrinkage).posterior().mean
    for unit, origin in (1e-8, 0), (1e8, 0), (1, 1e9):
        fit = fit_ml(normal(X * unit + origin, SE * unit), dist.AdaptiveShrinkage(mode=origin))
        np.testing.assert_allclose((fit.posterior().mean - origin) / unit, expected, atol=1e-6)


def test_no_rows_with_information():
    fit = fit_ml(normal([np.nan], 1), ASH)
    assert fit.status & Status.NO_DATA
    assert np.isfinite(fit.posterior().mean).all()


@pytest.mark.parametrize("layout", [ASH, dist.PointNormal])
@pytest.mark.end_to_end
def test_a_rare_signal_does_not_collapse_to_the_null(layout, monkeypatch):
    monkeypatch.setattr("jaxbayes.inference.learned.table._STORED_ON_HOST", 2**22)  # so that they stream
    x = np.random.default_rng(0).permutation(
        np.append(ideal_sample(999_500), np.hypot(1, 4) * ideal_sample(500))
    )
    fit = fit_ml(likelihoods.Normal(x, 1.0), layout)
    assert fit.status == 0
    if layout is ASH:
        assert true_gap(normal_table(x, 1, np.append(0, SCALES)), fit.prior.weights, 9) < 1e-4
        assert 4.5e-4 < fit.prior.weights[1:].sum() < 5.5e-4
    else:
        np.testing.assert_allclose(
            [fit.prior.weights[1], fit.prior.components[1].scale], [5e-4, 4], rtol=0.02
        )


def laplace_marginal(x, se, scale):
    halves = (np.exp(-y / scale + special.log_ndtr(y / se - se / scale)) for y in (x, -x))
    return np.exp((se / scale) ** 2 / 2) * sum(halves) / (2 * scale)


@pytest.mark.parametrize(
    ("layout", "slab", "shift"),
    [
        (dist.PointNormal(fit_mode=True), lambda x, se, scale: stats.norm.pdf(x, 0, np.hypot(se, scale)), 3),
        (dist.PointLaplace(), laplace_marginal, 0),
    ],
)
def test_spike_and_slab_match_scipy(layout, slab, shift):
    def loss(point):
        share, scale, mode = *point[:2], point[2] if shift else 0
        return -np.log((1 - share) * stats.norm.pdf(X, mode, SE) + share * slab(X - mode, SE, scale)).sum()

    best = optimize.minimize(loss, [0.3, 1, 0.1], method="Nelder-Mead", tol=1e-10)
    fit = fit_ml(normal(X + shift, SE), layout)
    found = fit.prior.weights[1], fit.prior.components[1].scale, fit.prior.components[0].loc - shift
    np.testing.assert_allclose(found, best.x * [1, 1, bool(shift)], atol=1e-6)
    np.testing.assert_allclose(loss(found), best.fun, atol=1e-8)
    null = fit_ml(normal(ideal_sample(ROWS), 1), layout)
    assert null.status == Status.BOUNDARY
    assert null.prior.weights.tolist() == [1, 0]


def test_a_laplace_slab_has_both_far_tails():
    prior = dist.Mixture([0.7, 0.3], [dist.PointMass(), dist.Laplace(0.0, 2.0)])
    post = jb.posterior(likelihoods.Normal([60, -60, 1, np.nan, 2], [1, 1, 1.5, 1, 0]), prior)
    wrong, right = (np.log(0.3 / 4) + 1 / 8 - z / 2 + special.log_ndtr(z - 0.5) for z in (-60, 60))
    expected = np.logaddexp(wrong, np.log(0.7) + stats.norm.logpdf(60)) - right
    np.testing.assert_allclose(post.log_lfsr[[0, 1, 3, 4]], [expected, expected, np.log(0.85), -np.inf])
    slab = integrate.quad(lambda t: stats.laplace.pdf(t, 0, 2) * stats.norm.pdf(1, t, 1.5), -40, -0.4)[0]
    total = 0.7 * stats.norm.pdf(1, 0, 1.5) + 0.3 * laplace_marginal(1, 1.5, 2)
    np.testing.assert_allclose(post.exceeds(-0.4)[2], 1 - 0.3 * slab / total, rtol=1e-9)


def test_the_estimated_mode_maximises_the_profile():
    def profile(mode):
        weights = fit_ml(normal(X + 5, SE), dist.AdaptiveShrinkage(SCALES, mode=mode)).prior.weights
        return np.log(normal_table(X + 5, SE, np.append(0, SCALES), mode) @ weights).sum() + 9 * np.log(
            weights[0]
        )

    best = optimize.minimize_scalar(lambda mode: -profile(mode), bracket=(4.9, 5.1), tol=1e-10)
    fit = fit_ml(normal(X + 5, SE), dist.AdaptiveShrinkage(SCALES, fit_mode=True))
    np.testing.assert_allclose(fit.prior.components.loc, best.x, atol=1e-6)


@pytest.mark.parametrize("origin", [0, 500, 1e6])
def test_the_mode_is_found_far_from_zero_and_beside_empty_rows(origin):
    """These rows differ no more than their noise explains, so the mode is their weighted mean."""
    se = np.linspace(0.6, 1.5, 20)
    x = se * np.random.default_rng(0).permutation(ideal_sample(20))
    fit = fit_ml(normal(x + origin, se), dist.AdaptiveShrinkage(SCALES, fit_mode=True))
    mode = np.average(x, weights=se**-2)
    np.testing.assert_allclose(fit.posterior().mean - origin, mode, atol=1e-6)
    np.testing.assert_allclose(fit.log_likelihood, stats.norm.logpdf(x, mode, se).sum(), rtol=1e-8)


@pytest.mark.end_to_end
def test_student_noise_with_its_own_df_in_each_row():
    y, se = np.append(X[:14], [25, -25]), np.append(SE[:14], [0.5, 0.5])
    df = np.append(np.arange(3, 16), [np.inf, 30, 30])
    data = likelihoods.Location(y[:, None], dist.StudentT(df, scale=se))
    fit = fit_ml(data, dist.AdaptiveShrinkage([1, 8]))

    def mass(i, scale, top=80):
        def joint(t):
            return stats.t.pdf(y[i], df[i], t, se[i]) * stats.norm.pdf(t, 0, scale)

        return integrate.quad(joint, -80, top, points=[-1, min(y[i], top)], epsabs=0, epsrel=1e-10)[0]

    table = np.array([[stats.t.pdf(y[i], df[i], 0, se[i]), mass(i, 1), mass(i, 8)] for i in range(16)])
    assert true_gap(table, fit.prior.weights, 9) < 1e-6
    lfsr = (
        fit.prior.weights @ [table[14, 0], mass(14, 1, 0), mass(14, 8, 0)] / (table[14] @ fit.prior.weights)
    )
    np.testing.assert_allclose(fit.posterior().lfsr[14:], lfsr, rtol=1e-6)
    np.testing.assert_allclose(fit.posterior().cdf(0)[14], lfsr, rtol=1e-6)  # with the atom


def test_an_automatic_grid_serves_both_the_bulk_and_precise_outliers():
    rng = np.random.default_rng(0)
    x = np.concatenate([ideal_sample(850) - 2, ideal_sample(850) + 2, rng.uniform(-1e4, 1e4, 300)])
    fit = fit_ml(normal(x, 1), dist.Nonparametric)
    mean = fit.posterior().mean
    assert fit.status == 0
    assert np.sqrt(np.mean((mean - 2 * np.tanh(2 * x))[:-300] ** 2)) < 0.02
    np.testing.assert_allclose(mean[abs(x) > 100], x[abs(x) > 100], atol=0.5)


def test_the_bins_of_many_rows_do_not_depend_on_their_units():
    """The errors are wider than the estimates' range, which then sets the width of the bins."""
    x = np.random.default_rng(0).uniform(size=9000)
    grids = [
        fit_ml(likelihoods.Normal(x * unit, 5 * unit), dist.Nonparametric(size=20)).prior.components.loc
        / unit
        for unit in (2.0**-20, 2.0**20)
    ]
    np.testing.assert_array_equal(*grids)


def test_many_vectors_reach_the_optimum():
    x = np.random.default_rng(0).normal(size=(17_000, 2)) * np.resize([[1, 1], [1, 3], [3, 3]], (17_000, 2))
    fit = fit_ml(likelihoods.MultivariateNormal(x, np.eye(2)), dist.AdaptiveShrinkage(SCALES))
    covariances = fit.prior.components.covariance + np.eye(2)
    table = np.transpose([stats.multivariate_normal.pdf(x, cov=total) for total in covariances])
    assert true_gap(table, fit.prior.weights, 9) < 1e-5


def test_a_grid_serves_a_users_family_and_frequencies_repeat_rows():
    family = jb.ExponentialFamily(
        log_normalizer=jnp.exp, log_base_measure=lambda x, _: -jax.lax.lgamma(x + 1)
    )
    counts, frequencies, grid = np.arange(8.0), np.array([50, 30, 9, 4, 5, 6, 0, 2]), np.array([0.3, 1, 2, 5])
    fit = fit_ml(family.observe(counts), dist.Nonparametric(grid), weights=frequencies)
    table = stats.poisson.pmf(np.repeat(counts, frequencies)[:, None], grid)
    assert true_gap(table, fit.prior.weights) < 1e-8
    np.testing.assert_allclose(fit.log_likelihood, np.log(table @ fit.prior.weights).sum(), rtol=1e-10)


def test_vectors_with_correlated_noise_missing_outcomes_and_a_singular_pattern():
    rng = np.random.default_rng(0)
    noise, pattern = np.array([[1, 0.6], [0.6, 2]]), np.array([[4.0, -2], [-2, 1]])
    x = rng.multivariate_normal([0, 0], noise, 64) + np.outer(
        rng.normal(size=64) * (np.arange(64) % 2), [4, -2]
    )
    x[::5, 0] = x[::7, 1] = np.nan
    layout = dist.AdaptiveShrinkage([1, 4], covariances=[pattern, np.diag([0, 1])], canonical=False)
    fit = fit_ml(likelihoods.MultivariateNormal(x, noise), layout)
    priors = [0 * noise] + [scale**2 * u for scale in (1, 4) for u in (pattern / 4, np.diag([0, 1]))]
    table, means = np.ones((64, 5)), np.zeros((64, 5, 2))
    for (i, k), _ in np.ndenumerate(table):
        if (seen := ~np.isnan(x[i])).any():
            total = (priors[k] + noise)[np.ix_(seen, seen)]
            table[i, k] = stats.multivariate_normal.pdf(x[i, seen], cov=total)
            means[i, k] = priors[k][:, seen] @ np.linalg.solve(total, x[i, seen])
    assert true_gap(table[~np.isnan(x).all(axis=1)], fit.prior.weights, 9) < 1e-8
    shares = table * fit.prior.weights / (table @ fit.prior.weights)[:, None]
    np.testing.assert_allclose(fit.posterior().mean, np.einsum("ik,ikj->ij", shares, means), atol=1e-12)
    np.testing.assert_allclose(fit.posterior().lfdr.T, [shares[:, ::2].sum(axis=1), shares[:, 0]], atol=1e-12)


@pytest.mark.end_to_end
def test_a_batch_of_fits_in_single_precision_keeps_its_lanes_apart():
    """Under a trace the grid has a fixed capacity, of which the smallest scales go unused."""
    eager = fit_ml(normal(X, SE), dist.AdaptiveShrinkage)
    errors = jnp.stack([SE, np.append(SE[1:], -1)])
    fits = jax.jit(jax.vmap(lambda se: fit_ml(likelihoods.Normal(X, se), dist.AdaptiveShrinkage)))(errors)
    assert fits.status.tolist() == [0, Status.INVALID]
    assert fits.prior.weights.dtype == np.float32
    assert not fits.prior.weights[0, 1:-22].any()
    means = fits.apply(fits.data).mean
    np.testing.assert_allclose(means[0], eager.posterior().mean, atol=1e-3)
    assert np.isnan(means[1]).all()


@pytest.mark.end_to_end
def test_weights_differentiate_twice(x64):
    def null_share(stretch):
        return fit_ml(normal(X, SE).replace(estimate=X * stretch), ASH).prior.weights[0]

    slope, bend = jax.jit(lambda x: jax.jvp(jax.grad(null_share), (x,), (1.0,)))(1.0)
    np.testing.assert_allclose(slope, central_difference(null_share, 1.0, 1e-4), rtol=1e-6)
    second = (null_share(1.0005) - 2 * null_share(1.0) + null_share(0.9995)) / 0.0005**2
    np.testing.assert_allclose(bend, second, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "summary",
    [
        lambda x: fit_ml(normal(X, SE), dist.AdaptiveShrinkage(SCALES, null_penalty=9 * x)).prior.weights[0],
        lambda x: fit_ml(normal(X, SE), dist.PointNormal(mode=x - 0.9)).prior.weights[0],
        lambda x: (
            fit_ml(
                likelihoods.Normal(X + x * X**2 / 9, SE), dist.AdaptiveShrinkage(SCALES, fit_mode=True)
            ).prior.mean
        ),
    ],
    ids=["penalty", "given mode", "fitted mode"],
)
def test_options_and_a_fitted_mode_differentiate(summary, x64):
    np.testing.assert_allclose(
        jax.jit(jax.grad(summary))(1.0), central_difference(summary, 1.0, 1e-4), rtol=1e-5
    )


COUNTS = likelihoods.Poisson([0, 3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dist.AdaptiveShrinkage([1, 0]), "scales must be positive"),
        (lambda: dist.AdaptiveShrinkage(null_penalty=-1), "null_penalty must be non-negative"),
        (lambda: dist.AdaptiveShrinkage(covariances=[[[1, 2], [2, 1]]]), "no negative eigenvalue"),
        (lambda: dist.Nonparametric([]), "grid must be a list of numbers"),
        (lambda: jb.fit(COUNTS, dist.Nonparametric([-1, 1])), "grid must lie between 0 and inf"),
        (lambda: jb.fit(COUNTS, dist.Nonparametric(np.arange(3000))), "at most 2048 components"),
        (lambda: jb.fit(COUNTS, dist.Nonparametric([0])), "impossible under every component"),
        (lambda: jb.fit(COUNTS, dist.PointNormal), "on the whole line"),
        (lambda: jb.fit(normal(X, SE), ASH, method="reml"), "cannot take this method"),
        (lambda: jb.fit(likelihoods.Multinomial([[1, 2]]), dist.Nonparametric), "vectors of Multinomial"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
