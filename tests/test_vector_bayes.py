"""Two-stage fits of a Dirichlet and of a multivariate normal."""

import json

import jax
import numpy as np
import polars as pl
import pytest
from compilations import no_compiling
from matplotlib.figure import Figure
from scipy import stats
from vector_reference import three_categories, two_outcomes

import jaxbayes as jb
from jaxbayes import Status, likelihoods
from jaxbayes import distributions as dist
from jaxbayes.inference.bayes.compound_beta import CompoundBeta
from jaxbayes.inference.bayes.covariance import PenalisedCovariance
from jaxbayes.inference.marginal.multivariate import covariance_objective

COUNTS = np.array([[30, 14, 6], [52, 40, 8], [11, 12, 7], [70, 25, 25], [20, 19, 1]], float)
ESTIMATE = np.array([[0.5, -1.3], [-2.0, -2.6], [1.4, 1.1], [0.3, -0.3], [2.6, 0.9]])
NOISE = np.array([[1, 0.3], [0.3, 0.8]]) * np.array([1, 0.5, 2, 0.7, 1.5])[:, None, None]
SHARES, OUTCOMES = likelihoods.Multinomial(COUNTS), likelihoods.MultivariateNormal(ESTIMATE, NOISE)
both = pytest.mark.parametrize("data", [SHARES, OUTCOMES], ids=["multinomial", "multivariate"])


def fit(data, **options):
    is_counts = isinstance(data, likelihoods.Multinomial)
    return jb.fit(data, dist.Dirichlet if is_counts else dist.MultivariateNormal, **options)


def shares(rng, groups, ratio, trials=100):
    truth = rng.dirichlet((trials / ratio**2 - 1) * np.array([0.5, 0.3, 0.2]), groups)
    return truth, likelihoods.Multinomial(
        rng.multinomial(rng.integers(trials // 2, 2 * trials, groups), truth)
    )


def outcomes(rng, groups, ratio):
    truth = ratio * rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], groups)
    se = rng.uniform(0.6, 1.5, truth.shape)
    return truth, likelihoods.MultivariateNormal(rng.normal(truth, se), se[..., None] ** 2 * np.eye(2))


def check(posterior, reference, mean_error, sd_error, tail_error):
    mean, sd, cdf = reference
    np.testing.assert_allclose(posterior.mean / sd, mean / sd, atol=mean_error)
    np.testing.assert_allclose(posterior.sd, sd, rtol=sd_error)
    for end, tail in zip(posterior.interval(0.95), (0.025, 0.975), strict=True):
        np.testing.assert_allclose(cdf(end), tail, atol=tail_error)


@pytest.mark.end_to_end
def test_shares_against_brute_force():
    fitted, (*reference, log_evidence) = fit(SHARES), three_categories(COUNTS)
    assert (fitted.method, fitted.status) == ("bayes", Status.OK)
    check(fitted.posterior(), reference, 0.03, 0.03, 0.01)
    assert fitted.log_evidence == pytest.approx(log_evidence, abs=0.03)


@pytest.mark.end_to_end
def test_outcomes_against_brute_force():
    fitted = fit(OUTCOMES)
    assert (fitted.method, fitted.status) == ("bayes", Status.OK)
    check(fitted.posterior(), two_outcomes(ESTIMATE, NOISE), 0.2, 0.1, 0.015)


def test_one_outcome_is_the_scalar_model():
    vector = fit(likelihoods.MultivariateNormal(ESTIMATE[:, :1], NOISE[:, :1, :1]))
    scalar = jb.fit(likelihoods.Normal(ESTIMATE[:, 0], NOISE[:, 0, 0] ** 0.5), dist.Normal)
    found, expected = (
        np.ravel([x.mean, x.sd, *x.interval()]) for x in (vector.posterior(), scalar.posterior())
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert vector.log_evidence == pytest.approx(scalar.log_evidence, abs=1e-4)


@pytest.mark.end_to_end
@pytest.mark.parametrize("draw", [shares, outcomes])
@pytest.mark.parametrize("ratio", [0.25, 2])
def test_intervals_cover_with_five_groups(draw, ratio):
    rng, covered = np.random.default_rng(0), []
    for _ in range(60):
        truth, data = draw(rng, 5, ratio)
        covered.append(abs(fit(data).posterior().cdf(truth) - 0.5) < 0.475)
    assert np.mean(covered) > 0.92


def coverage(draws):
    ends = [(truth, *fit(data).posterior().interval(0.95)) for truth, data in draws]
    return np.mean([(low <= truth) & (truth <= high) for truth, low, high in ends])


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    ("count", "power", "ratio", "runs"),
    [(30, 1, 4, 20), (300, 0, 2, 3), (300, 1, 0.5, 3), (300, 3, 1, 3)],
    ids=["wide", "equal", "falling", "steep"],
)
def test_intervals_cover_many_categories_in_five_groups(count, power, ratio, runs):
    rng, means = np.random.default_rng(7), np.arange(1.0, count + 1) ** -power
    truths = rng.dirichlet((100 / ratio**2 - 1) * means / means.sum(), (runs, 5))
    assert coverage((x, likelihoods.Multinomial(rng.multinomial(100, x))) for x in truths) > 0.93


@pytest.mark.end_to_end
def test_intervals_cover_many_outcomes_with_correlated_errors_in_five_groups():
    rng, noise = np.random.default_rng(7), 0.4 * np.eye(12) + 0.6
    truths, errors = (
        rng.multivariate_normal(np.zeros(12), x, (20, 5)) for x in (4 * (0.2 * np.eye(12) + 0.8), noise)
    )
    assert (
        coverage(
            (x, likelihoods.MultivariateNormal(x + e, noise)) for x, e in zip(truths, errors, strict=True)
        )
        > 0.92
    )


@pytest.mark.end_to_end
def test_the_lower_end_of_a_rare_share_leaves_out_no_more_than_its_tail():
    counts = np.array([[40, 9, 2], [12, 35, 0], [30, 22, 0], [8, 41, 0], [44, 10, 0]], float)
    posterior, cdf = fit(likelihoods.Multinomial(counts)).posterior(), three_categories(counts)[2]
    below = cdf(posterior.quantile(0.025))[:, 2]
    assert ((below > 0) & (below < 0.03)).all()


@pytest.mark.end_to_end
def test_interpolated_quantiles_of_many_shares_have_their_probabilities():
    rng = np.random.default_rng(0)
    counts = rng.multinomial(rng.integers(0, 60, 20_000), [0.02, 0.28, 0.7])
    posterior = fit(likelihoods.Multinomial(counts)).posterior()
    for end, tail in zip(posterior.interval(), (0.025, 0.975), strict=True):
        np.testing.assert_allclose(posterior[:300].cdf(end[:300]), tail, atol=1e-5)


@pytest.mark.parametrize(("shape", "scale"), [(0.5, 1), (1, 0.1), (5, 0.01)])
def test_a_compound_beta_has_the_quantiles_of_a_beta_with_a_gamma_shape(x64, shape, scale):
    a, levels = stats.gamma(shape, scale=scale).ppf(np.arange(0.5, 4000) / 4000), np.array([0.1, 0.5, 0.9])
    exact, matched = stats.beta(a, 1000 - a), shape * scale / (1 + scale)
    compound = CompoundBeta.of(dist.Beta(matched, 1000 / (1 + scale) - matched), np.array(1 / shape))
    quantiles = compound.quantile(levels)
    np.testing.assert_allclose(exact.cdf(quantiles[:, None]).mean(axis=1), levels, atol=0.02)
    np.testing.assert_allclose(compound.cdf(quantiles), levels, rtol=1e-6)
    slopes = (compound.cdf(1.0001 * quantiles) - compound.cdf(0.9999 * quantiles)) / (2e-4 * quantiles)
    np.testing.assert_allclose(compound.log_prob(quantiles), np.log(slopes), atol=1e-4)


@pytest.mark.end_to_end
def test_lower_ends_that_underflow_are_zero_and_leave_the_gradient_finite(x64):
    def lower(counts):
        return fit(likelihoods.Multinomial(counts)).posterior().interval()[0]

    counts = np.array([[40, 9, 2, 0], [12, 35, 0, 0], [30, 22, 0, 0], [8, 41, 0, 0], [44, 10, 0, 0]], float)
    step, gradient = 1e-3 * (counts == 40), jax.jit(jax.grad(lambda x: lower(x).sum()))(counts)
    assert (lower(counts)[:, 3] == 0).all()
    assert gradient[0, 0] == pytest.approx(
        (lower(counts + step) - lower(counts - step)).sum() / 2e-3, rel=1e-3
    )


def test_unseen_categories_share_the_missing_mass_of_good_and_turing():
    """Of 200 counts, 30 are the only ones of their categories."""
    counts = np.zeros((5, 200))
    counts[:, :2], counts[np.arange(30) % 5, 2 + np.arange(30)] = 17, 1
    mean = fit(likelihoods.Multinomial(counts), hyperprior=dist.Normal(scale=1e-4)).prior.mean
    assert mean[32:].sum() == pytest.approx(30 / (200 + 201**0.5), rel=1e-3)


@pytest.mark.end_to_end
@pytest.mark.parametrize("draw", [shares, outcomes])
def test_many_groups_need_two_nodes_and_get_the_plug_in_width(draw):
    data = draw(np.random.default_rng(0), 1000, 1)[1]
    fitted, plug_in = fit(data), fit(data, method="ml").posterior()
    assert fitted.prior.size == 2
    widths = [np.subtract(*x.interval()).mean() for x in (fitted.posterior(), plug_in)]
    assert 1 < widths[0] / widths[1] < 1.03


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    ("draw", "groups", "ratio", "options"),
    [(shares, 600, 1, {"trials": 10**5}), (outcomes, 200, 0.3, {})],
)
def test_the_shortcuts_of_an_eager_fit_lose_little(x64, draw, groups, ratio, options):
    """A trace keeps every node, and interpolates no counts."""

    def summaries(data):
        posterior = fit(data).posterior()
        return posterior.mean, posterior.sd, posterior.quantile(0.975)

    data = draw(np.random.default_rng(0), groups, ratio, **options)[1]
    eager, traced = np.array(summaries(data)), np.array(jax.jit(summaries)(data))
    np.testing.assert_allclose(eager[:2] / traced[1], traced[:2] / traced[1], atol=2e-4, rtol=0)
    np.testing.assert_allclose(eager[2] / traced[1], traced[2] / traced[1], atol=0.03, rtol=0)


def test_an_unseen_category_gets_an_interval():
    """Where the groups are alike, its share is about Gamma(½) over the total count."""
    low, high = fit(likelihoods.Multinomial([[60, 40, 0]] * 8)).posterior().interval()
    assert (low[:, 2] < 1e-6).all()
    np.testing.assert_allclose(high[:, 2], stats.gamma(0.5).ppf(0.975) / 800, rtol=0.3)


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (likelihoods.Multinomial([[3, 4, 0]]), Status.UNIDENTIFIED),
        (likelihoods.Multinomial(np.eye(3)), Status.UNIDENTIFIED),
        (likelihoods.Multinomial([[9, 0], [5, 0]]), Status.UNIDENTIFIED),
        (likelihoods.Multinomial(np.zeros((2, 3))), Status.UNIDENTIFIED | Status.NO_DATA),
        (likelihoods.Multinomial(50 * np.eye(3)), Status.OK),
        (likelihoods.Multinomial(1e9 * COUNTS), Status.OK),
        (likelihoods.MultivariateNormal(ESTIMATE[:1], np.eye(2)), Status.UNIDENTIFIED),
        (likelihoods.MultivariateNormal(ESTIMATE * [1, np.nan], NOISE), Status.UNIDENTIFIED),
        (likelihoods.MultivariateNormal(ESTIMATE * np.nan, NOISE), Status.UNIDENTIFIED | Status.NO_DATA),
        (likelihoods.MultivariateNormal(0 * ESTIMATE, NOISE), Status.OK),
        (likelihoods.MultivariateNormal(1e6 * ESTIMATE, NOISE), Status.OK),
        (likelihoods.MultivariateNormal(np.vstack([ESTIMATE, [1e6, 1e6]]), np.eye(2)), Status.OK),
    ],
)
def test_degenerate_data_get_intervals_with_width(data, status):
    fitted = fit(data)
    low, high = fitted.posterior().interval()
    assert fitted.status == status
    assert np.isfinite([low, high]).all()
    assert (low < high).all()


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    ("data", "prior"),
    [
        (likelihoods.Normal([3.0], 1.0), dist.Normal),
        (likelihoods.MultivariateNormal([[3.0, 1.0]], np.eye(2)), dist.MultivariateNormal),
    ],
)
def test_one_row_in_float32_has_a_proper_posterior_at_its_estimate(data, prior):
    fitted = jb.fit(jax.tree.map(lambda x: jax.numpy.asarray(x, np.float32), data), prior)
    assert fitted.status == Status.UNIDENTIFIED
    np.testing.assert_allclose(fitted.posterior().mean, data.estimate, rtol=1e-4)
    np.testing.assert_allclose(fitted.posterior().sd, 1, rtol=0.05)


@pytest.mark.parametrize("exact", [1, 4])
def test_rows_without_noise_keep_their_estimates(exact):
    noise = NOISE * (np.arange(5) >= exact)[:, None, None]
    posterior = fit(likelihoods.MultivariateNormal(ESTIMATE, noise)).posterior()
    np.testing.assert_allclose(posterior.mean[:exact], ESTIMATE[:exact], rtol=1e-12)
    np.testing.assert_allclose(posterior.sd[:exact], 0, atol=1e-7)
    assert (posterior.status & Status.EXACT != 0).tolist() == [True] * exact + [False] * (5 - exact)


def test_units_origins_and_the_order_of_outcomes_do_not_matter():
    unit, expected = np.array([1e8, 1e-8]), fit(OUTCOMES).posterior()
    moved = (unit * (ESTIMATE + 1e3))[:, ::-1], (np.outer(unit, unit) * NOISE)[:, ::-1, ::-1]
    with no_compiling():
        found = fit(likelihoods.MultivariateNormal(*moved)).posterior()
    np.testing.assert_allclose(found.mean[:, ::-1] / unit - 1e3, expected.mean, atol=1e-8)
    np.testing.assert_allclose(found.sd[:, ::-1] / unit, expected.sd, rtol=1e-8)


def test_the_hyperprior_of_a_covariance_has_the_derivatives_that_newton_is_given(x64):
    plain = covariance_objective(OUTCOMES, None)
    changes = {"typical_root": np.array([[0.7, 0], [-0.5, 1.2]]), "axes": np.array([[1.3, 0], [0.4, 0.8]])}
    objective = plain.replace(
        parametrisation=PenalisedCovariance.unchecked(**vars(plain.parametrisation) | changes)
    )
    point, steps = np.array([0.1, -0.2, 0.7, 0.3, 0.5]), 1e-5 * np.eye(5)
    here, pairs = objective.expand(point), [(point + step, point - step) for step in steps]
    slopes = [(objective.value(a) - objective.value(b)) / 2e-5 for a, b in pairs]
    bends = [(objective.expand(a).gradient - objective.expand(b).gradient) / 2e-5 for a, b in pairs]
    np.testing.assert_allclose(here.gradient, slopes, rtol=1e-6)
    np.testing.assert_allclose(here.hessian, bends, rtol=1e-6)


@pytest.mark.end_to_end
@both
def test_draws_follow_the_summaries_and_share_the_mean(data):
    posterior = fit(data).posterior()
    draws = posterior.sample(jax.random.key(0), 20_000)
    np.testing.assert_allclose((draws.mean(axis=0) - posterior.mean) / posterior.sd, 0, atol=0.04)
    np.testing.assert_allclose(draws.std(axis=0), posterior.sd, rtol=0.04)
    assert (draws.sum(axis=1).var(axis=0) > 1.2 * posterior.variance.sum(axis=0)).all()


@both
def test_a_saved_fit_knows_its_own_rows_and_serves_new_ones(data, tmp_path):
    jb.save(fitted := fit(data), path := tmp_path / "fit.json")
    saved, new = jb.load(path), jax.tree.map(lambda x: x[:2], data)
    np.testing.assert_allclose(saved.apply(data).sd, fitted.posterior().sd, rtol=1e-12)
    np.testing.assert_allclose(saved.apply(new).mean, fitted.apply(new).mean, rtol=1e-12)
    assert (saved.apply(new).sd < fitted.posterior().sd[:2]).all()  # as those rows now count twice

    document = json.loads(path.read_text())
    for name, value in (("means", [[0.5]]), ("means", 1), ("mean_errors", [-1])):
        damaged = document | {"fit": document["fit"] | {"prior": document["fit"]["prior"] | {name: value}}}
        path.write_text(json.dumps(damaged))
        with pytest.raises(ValueError, match=rf"fit.prior.{name}(\[\d+\])* must be"):
            jb.load(path)


def table_of(data):
    group, part = np.indices(data.batch_shape + data.event_shape).reshape(2, -1)
    if data is SHARES:
        return "multinomial", pl.DataFrame({"group": group, "category": part, "count": COUNTS.ravel()})
    cells = {"estimate": ESTIMATE.ravel(), "cov_0": NOISE[..., 0].ravel(), "cov_1": NOISE[..., 1].ravel()}
    return "multivariate", pl.DataFrame({"group": group, "outcome": part} | cells)


@pytest.mark.end_to_end
@both
def test_the_command_line_counts_the_fitted_rows_once(data, command, tmp_path):
    (model, table), expected = table_of(data), fit(data)
    rows, saved = tmp_path / "rows.csv", tmp_path / "fit.json"
    table.write_csv(rows)
    result, printed = command("fit", rows, "--model", model, "--save", saved)
    assert "integrated out" in printed
    np.testing.assert_allclose(result["posterior_sd"], expected.posterior().sd.ravel(), rtol=1e-8)

    pl.concat([table, table.filter(group=0).with_columns(group=pl.lit(5, pl.Int64))]).write_csv(rows)
    grown, new = command("apply", saved, rows)[0], expected.apply(jax.tree.map(lambda x: x[:1], data))
    for name in ("posterior_mean", "posterior_sd", "upper", "credibility", "prior_mean"):
        np.testing.assert_allclose(grown[name][: len(result)], result[name], rtol=1e-6)
    np.testing.assert_allclose(grown["posterior_mean"][len(result) :], new.mean[0], rtol=1e-8)

    pl.concat(table.with_columns(part=part) for part in range(2)).write_csv(rows)
    sliced = command("fit", rows, "--model", model, "--by", "part", "--save", saved)[0]
    for found in (sliced, command("apply", saved, rows)[0]):
        np.testing.assert_allclose(found["upper"], np.tile(result["upper"], 2), rtol=1e-8)


@pytest.mark.end_to_end
def test_further_counts_for_a_fitted_group_give_about_what_a_new_fit_does(command, tmp_path):
    (model, table), (rows, more, saved) = (
        table_of(SHARES),
        (tmp_path / x for x in ("a.csv", "b.csv", "f.json")),
    )
    table.write_csv(rows)
    table.filter(group=0).write_csv(more)
    command("fit", rows, "--model", model, "--save", saved)
    result = command("apply", saved, more, "--history", rows)[0]
    expected = fit(likelihoods.Multinomial(COUNTS * [[2], [1], [1], [1], [1]])).posterior()
    np.testing.assert_allclose(result["posterior_mean"], expected.mean[0], rtol=0.02)
    np.testing.assert_allclose(result["posterior_sd"], expected.sd[0], rtol=0.03)


@pytest.mark.end_to_end
@both
def test_a_trace_knows_the_fitted_rows(x64, data):
    fitted = fit(data)
    np.testing.assert_allclose(jax.jit(lambda x: fitted.apply(x).sd)(data), fitted.posterior().sd, rtol=1e-9)


@pytest.mark.end_to_end
@both
def test_the_plot_draws_the_prior_of_a_new_group(data):
    model, table = table_of(data)
    result = jb.shrink(table, model)
    assert len(jb.plot(*result, figure=Figure()).axes) == 4 * data.event_shape[0]
    (axes,) = jb.plot(*result, "prior", components=[1], figure=Figure()).axes
    x, share = next(line for line in axes.lines if line.get_label() == "fitted prior").get_data()
    assert x[share.argmax()] == pytest.approx(result.fit.prior.mean[1], abs=result.fit.prior.sd[1] / 3)


def test_a_hyperprior_on_the_spread_of_shares():
    narrow = fit(SHARES, hyperprior=dist.Normal(scale=1e-4)).posterior()
    pooled = stats.dirichlet(COUNTS.sum(axis=0) + 0.5)
    np.testing.assert_allclose([narrow.mean[0], narrow.variance[0]], [pooled.mean(), pooled.var()], rtol=1e-4)
    with pytest.raises(ValueError, match="no proper posterior"):
        fit(likelihoods.Multinomial(np.eye(3)), hyperprior="flat")
    with pytest.raises(ValueError, match="not a function"):
        fit(SHARES, hyperprior=lambda prior: 0.0)
    with pytest.raises(ValueError, match="only the hyperprior strawderman"):
        fit(OUTCOMES, hyperprior="flat")
