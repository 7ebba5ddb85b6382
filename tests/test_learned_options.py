"""Uniform components, learned covariances, and the errors' correlation and degrees of freedom."""

import jax
import mpmath
import numpy as np
import polars as pl
import pytest
from reference import CASES, load
from scipy import integrate, stats

import jaxbayes as jb
from jaxbayes import Status, likelihoods
from jaxbayes import distributions as dist

MASH = load("mash_learned_simulated")
ESTIMATE, SE, DF = (MASH.columns[role].reshape(-1, 3) for role in ("estimate", "se", "df"))
VECTORS = likelihoods.MultivariateNormal(ESTIMATE, SE[..., None] ** 2 * np.eye(3))
LEARNING = {"principal_components": 2, "fit_correlation": True}


@pytest.mark.parametrize("reach", [1e-7, 0.003, 0.1, 0.3, 2, 500])
def test_a_uniform_prior_keeps_its_digits_when_narrow_or_far(reach):
    def exact(estimate):
        low, high = (mpmath.mpf(end) - abs(estimate) for end in (-reach, reach))
        mass, edges = mpmath.ncdf(high) - mpmath.ncdf(low), (mpmath.npdf(low), mpmath.npdf(high))
        shift = (edges[0] - edges[1]) / mass
        variance = 1 + (low * edges[0] - high * edges[1]) / mass - shift**2
        wrong = (mpmath.ncdf(-abs(estimate)) - mpmath.ncdf(low)) / mass
        return (
            mpmath.log(mass / 2 / reach),
            np.sign(estimate) * (abs(estimate) + shift),
            variance,
            mpmath.log(wrong),
        )

    estimates = [0.2, -1.5, 5, 35.5, -37, 80]
    post = jb.posterior(likelihoods.Normal(estimates, 1), dist.Uniform(0, reach))
    with mpmath.workdps(60):
        expected = np.array([exact(x) for x in estimates], float).T
    np.testing.assert_allclose(
        [post.log_marginal, post.mean, post.variance, post.log_lfsr], expected, rtol=1e-9
    )


def test_a_uniform_prior_has_quantiles_and_takes_exact_and_missing_rows():
    post = jb.posterior(likelihoods.Normal([0.5, 9, 2, np.nan], [2, 1, 0, 1]), dist.Uniform(1, 2))
    noisy = stats.truncnorm([-0.75, -10], [1.25, -6], [0.5, 9], [2, 1])
    np.testing.assert_allclose(post.quantile(0.1), [*noisy.ppf(0.1), 2, -0.6])
    np.testing.assert_allclose(post.log_prob(2.5), [*noisy.logpdf(2.5), -np.inf, -np.log(4)])
    np.testing.assert_allclose(post.sd, [*noisy.std(), 0, 4 / 12**0.5])
    assert post.status.tolist() == [0, 0, Status.EXACT, Status.NO_DATA]


def test_intervals_under_half_uniforms_are_quantiles_of_truncated_normals():
    x = load("ash_uniform_simulated").columns["estimate"]
    fit = jb.fit(likelihoods.Normal(x, 1), dist.AdaptiveShrinkage(components="half-uniform"))
    post, (low, high) = fit.posterior(), fit.prior.components.interval(1)
    parts = stats.truncnorm(low[1:] - x[:, None], high[1:] - x[:, None], x[:, None])
    for end, share in zip(post.interval(), (0.025, 0.975), strict=True):
        smooth = (post.weights[:, 1:] * parts.cdf(end[:, None])).sum(axis=1)
        assert (smooth + post.weights[:, 0] * (end > 0) < share + 1e-7).all()
        assert (smooth + post.weights[:, 0] * (end >= 0) > share - 1e-7).all()


@pytest.mark.end_to_end
def test_uniform_components_under_student_noise():
    y = np.array([0.1, -0.6, 1.2, 4, 7, -0.2])
    layout = dist.AdaptiveShrinkage([2, 8], components="half-uniform")
    fit = jb.fit(likelihoods.Location(y[:, None], dist.StudentT(4)), layout)

    def moment(value, power):
        ends = (-2, 0), (-8, 0), (0, 2), (0, 8)
        slabs = [
            integrate.quad(lambda t: t**power * stats.t.pdf(value - t, 4), a, b)[0] / (b - a) for a, b in ends
        ]
        return fit.prior.weights @ [0**power * stats.t.pdf(value, 4), *slabs]

    np.testing.assert_allclose(fit.posterior().mean, [moment(x, 1) / moment(x, 0) for x in y], rtol=1e-6)


def test_degrees_of_freedom_keep_each_p_value_and_the_correlation():
    t, df = np.meshgrid([-25, 0.01, 1, 4], [0.5, 3, 199, 200, 1e4, np.inf])
    correlation = 0.3 + 0.7 * np.eye(4)
    covariance = likelihoods.MultivariateNormal(2 * t, 4 * correlation, df).covariance
    se = np.sqrt(covariance.diagonal(0, 1, 2))
    np.testing.assert_allclose(stats.norm.logsf(abs(2 * t) / se), stats.t.logsf(abs(t), df), rtol=1e-8)
    np.testing.assert_allclose(covariance, se[..., None] * correlation * se[:, None])
    zero = likelihoods.MultivariateNormal([0, 1], np.eye(2), [5, np.nan])
    np.testing.assert_allclose(zero.covariance[0, 0], (stats.norm.pdf(0) / stats.t.pdf(0, 5)) ** 2, rtol=1e-6)
    assert zero.observed.tolist() == [True, False]


@pytest.mark.end_to_end
def test_the_default_correlation_is_not_drawn_towards_zero():
    noise = np.array([[1, 0.6], [0.6, 1]])
    x = np.random.default_rng(0).multivariate_normal([0, 0], noise, 8000)
    x[:400] *= 10
    data, layout = (
        likelihoods.MultivariateNormal(x, np.eye(2)),
        dist.AdaptiveShrinkage([4], fit_correlation=True),
    )
    np.testing.assert_allclose(jb.fit(data, layout).noise_correlation, noise, atol=0.025)
    assert jb.fit(data, layout, method="ml").noise_correlation[0, 1] < 0.55


@pytest.mark.end_to_end
def test_the_command_line_learns_saves_and_applies(command, tmp_path):
    rows = pl.read_csv(CASES / "mash_learned_simulated/data.csv")
    rows.with_columns(group=np.arange(720) // 3, outcome=np.arange(720) % 3).write_csv(
        path := tmp_path / "a.csv"
    )
    flags = "--model multivariate --prior adaptive --principal-components 2 --fit-correlation --column df=df"
    table, summary = command("fit", path, *flags.split(), "--save", tmp_path / "fit.json")
    data = likelihoods.MultivariateNormal(ESTIMATE, VECTORS.covariance, DF)
    post = jb.fit(data, dist.AdaptiveShrinkage(**LEARNING)).posterior()
    assert "correlation = " in summary
    for result in table, command("apply", tmp_path / "fit.json", path)[0]:
        np.testing.assert_allclose(result["posterior_mean"], post.mean.ravel(), atol=1e-8)
        np.testing.assert_allclose(result["lfsr"], post.lfsr.ravel(), atol=1e-8)


def test_shrink_takes_uniform_components_and_applies_them():
    case, rows = load("ash_uniform_simulated"), pl.read_csv(CASES / "ash_uniform_simulated/data.csv")
    shrunk = jb.shrink(rows, "normal", prior="adaptive", components="half-uniform", method="ml")
    for table in shrunk.table, shrunk.apply(rows):
        for column in "posterior_mean", "lfsr":
            case.check(table[column], case.values["half-uniform"][column])


@pytest.mark.slow
def test_a_batch_of_fits_learns_what_each_learns_alone(x64):
    def summaries(estimate):
        data = likelihoods.MultivariateNormal(estimate, VECTORS.covariance, DF)
        fit = jb.fit(data, dist.AdaptiveShrinkage([1, 4], **LEARNING))
        return fit.noise_correlation, fit.posterior().mean

    batch = np.stack([ESTIMATE, 1.2 * ESTIMATE])
    for lane, estimate in zip(zip(*jax.jit(jax.vmap(summaries))(batch), strict=True), batch, strict=True):
        for found, expected in zip(lane, summaries(estimate), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-6)


SCALARS = likelihoods.Normal([0, 1], 1)
TABLE = pl.DataFrame({"group": [1, 1], "outcome": [1, 2], "estimate": [0, 1], "se": 1, "n": [4, 0]})


def adaptive(data, **options):
    return lambda: jb.fit(data, dist.AdaptiveShrinkage(**options))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (adaptive(SCALARS, components="halfuniform"), "components must be one of"),
        (adaptive(SCALARS, fit_correlation=True), "fit_correlation is for vectors"),
        (adaptive(VECTORS, components="uniform"), "uniform components are for scalar data"),
        (adaptive(VECTORS, principal_components=1.5), "principal_components must be a count"),
        (adaptive(VECTORS, principal_components=4), "at most the 3 outcomes"),
        (adaptive(VECTORS, fit_correlation=True, mode=50), "too few rows look null"),
        (adaptive(likelihoods.MultivariateNormal(ESTIMATE, 1 + np.eye(3)), **LEARNING), "have covariances"),
        (lambda: likelihoods.MultivariateNormal(ESTIMATE, np.eye(3), 0), "df must be positive"),
        (lambda: likelihoods.MultivariateNormal(ESTIMATE, np.eye(3), [4, 5]), "do not match estimates"),
        (lambda: jb.shrink(TABLE, "multivariate", columns={"df": "n"}), "column 'n': df must be positive"),
        (lambda: jb.shrink(TABLE, "multivariate", fit_correlation=True), 'is for prior="adaptive"'),
        (lambda: jb.shrink(TABLE, "normal", principal_components=1), "takes no `principal_components`"),
        (lambda: jb.shrink(TABLE, "normal", prior="adaptive", components="flat"), "not a choice for"),
        (lambda: jb.shrink(TABLE, "normal", prior="adaptive", hyperprior="flat"), "takes no `hyperprior`"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
