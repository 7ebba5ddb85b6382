"""Fitting priors that need quadrature."""

import functools

import jax
import numpy as np
import pytest
from location_reference import log_density
from scipy import optimize, special, stats

import jaxbayes as jb
from jaxbayes import Status, likelihoods
from jaxbayes import distributions as dist

fit_ml = functools.partial(jb.fit, method="ml")
RNG = np.random.default_rng(0)
SE = RNG.uniform(0.5, 1.5, 32)
ESTIMATE = RNG.normal(1 + 1.5 * RNG.standard_t(2.5, 32), SE)
GRID = np.linspace(-45, 45, 3001)


def maximum(log_likelihood, start):
    best = optimize.minimize(lambda p: -log_likelihood(*p), start, method="Nelder-Mead", tol=1e-9)
    return best.x, -best.fun


def by_trapezoid(row_logs, prior_logs, grid=GRID):
    return (special.logsumexp(row_logs + prior_logs, axis=1) + np.log(grid[1] - grid[0])).sum()


def test_the_loc_scale_and_df_of_a_student_prior():
    rows = stats.norm.logpdf(ESTIMATE[:, None], GRID, SE[:, None])
    best, value = maximum(
        lambda df, loc, scale: by_trapezoid(rows, stats.t.logpdf(GRID, df, loc, scale)), [3, 1, 1.5]
    )
    fit = fit_ml(likelihoods.Normal(ESTIMATE, SE), dist.StudentT)
    assert fit.status == Status.OK
    np.testing.assert_allclose([fit.prior.df, fit.prior.loc, fit.prior.scale], best, rtol=1e-5)
    assert fit.log_likelihood == pytest.approx(value, abs=1e-8)

    moved = fit_ml(likelihoods.Normal(1e-8 * ESTIMATE + 1e-3, 1e-8 * SE), dist.StudentT)
    np.testing.assert_allclose([moved.prior.df, moved.prior.scale * 1e8], best[::2], rtol=1e-5)
    null = fit_ml(likelihoods.Normal(2 + 0.1 * SE, SE), dist.StudentT)
    assert (null.status, null.prior.scale) == (Status.BOUNDARY, 0)
    assert null.log_likelihood == pytest.approx(
        stats.norm.logpdf(2 + 0.1 * SE, null.prior.loc, SE).sum(), abs=1e-10
    )
    np.testing.assert_allclose(null.posterior().mean, np.average(2 + 0.1 * SE, weights=SE**-2), rtol=1e-6)


@pytest.mark.parametrize("spread", [0.8, 6], ids=["doubtful samples", "decisive samples"])
def test_a_fit_from_a_sample_ends_at_the_maximum_for_all_rows(monkeypatch, spread):
    monkeypatch.setattr("jaxbayes.inference.marginal.location.LocationParametrisation.least_sample", 16)
    rng = np.random.default_rng(3)
    se, weights = rng.uniform(0.5, 1.5, 70), rng.integers(0, 4, 70)
    estimate = rng.normal(spread * rng.standard_t(3, 70).clip(-6, 6), se)
    rows = stats.norm.logpdf(estimate[:, None], GRID, se[:, None]).repeat(weights, axis=0)
    fit = fit_ml(likelihoods.Normal(estimate, se), dist.StudentT, weights=weights)
    best = np.array([fit.prior.df, fit.prior.loc, fit.prior.scale])

    def log_likelihood(parameters):
        return by_trapezoid(rows, stats.t.logpdf(GRID, *parameters))

    assert (fit.status, fit.log_likelihood) == (Status.OK, pytest.approx(log_likelihood(best), abs=1e-8))
    for step in 1e-4 * np.eye(3):
        assert (log_likelihood(best + step) - log_likelihood(best - step)) / 2e-4 == pytest.approx(
            0, abs=1e-5
        )


@pytest.mark.usefixtures("x64")
@pytest.mark.end_to_end
def test_a_fixed_loc_and_the_implicit_derivative():
    def log_likelihood(scale, factor):
        """The Laplace convolved with a normal, in closed form."""
        y = factor * ESTIMATE
        halves = [-sign * y / scale + special.log_ndtr(sign * y / SE - SE / scale) for sign in (1, -1)]
        return np.sum(np.logaddexp(*halves) + (SE / scale) ** 2 / 2 - np.log(2 * scale))

    def exact(factor):
        return optimize.brentq(
            lambda s: log_likelihood(s + 1e-4, factor) - log_likelihood(s - 1e-4, factor), 0.5, 9
        )

    def ours(factor):
        return fit_ml(likelihoods.Normal(factor * ESTIMATE, SE), dist.Laplace(), fixed="loc").prior.scale

    scale, slope = jax.jit(jax.value_and_grad(ours))(1.0)
    np.testing.assert_allclose([scale, slope], [exact(1), (exact(1.001) - exact(0.999)) / 0.002], rtol=1e-6)


def test_the_noise_scale_where_rows_repeat():
    rng = np.random.default_rng(1)
    y = rng.normal(3, 2, (25, 1)) + 0.7 * rng.laplace(size=(25, 3))
    y[::4, 2] = np.nan
    edges = np.unique([-25, *np.linspace(-12, 18, 31), *y[~np.isnan(y)], 30])
    roots, weights = np.polynomial.legendre.leggauss(12)
    theta = (edges[:-1, None] + np.diff(edges)[:, None] * (roots + 1) / 2).ravel()
    log_weights = np.log(np.diff(edges)[:, None] * weights / 2).ravel()

    def log_likelihood(loc, scale, noise):
        rows = np.nansum(log_density(y[..., None] - theta, "laplace", noise), axis=1)
        return special.logsumexp(rows + stats.norm.logpdf(theta, loc, scale) + log_weights, axis=1).sum()

    best, value = maximum(log_likelihood, [3, 2, 0.7])
    data = likelihoods.Location(y, dist.Laplace(scale=100.0))
    fit = fit_ml(data, dist.Normal, fit_noise=True)
    np.testing.assert_allclose([fit.prior.loc, fit.prior.scale, fit.noise_scale], best, rtol=1e-6)
    assert fit.log_likelihood == pytest.approx(value, abs=1e-8)
    np.testing.assert_array_equal(fit.apply(data).mean, fit.posterior().mean)

    single = fit_ml(
        likelihoods.Location(y * [1, np.nan, np.nan], dist.Laplace(scale=0.7)), dist.Normal, fit_noise=True
    )
    assert (single.status, single.noise_scale) == (Status.UNIDENTIFIED, 0.7)
    with pytest.raises(ValueError, match="one row per group"):
        fit_ml(likelihoods.Location(y[:, 0], dist.Laplace()), dist.Normal)


def test_a_log_normal_prior_for_counts():
    counts = np.random.default_rng(2).poisson(np.exp(ESTIMATE / 3))
    grid = np.linspace(-12, 12, 2001)
    rows = stats.poisson.logpmf(counts[:, None], np.exp(grid))
    best, _ = maximum(
        lambda loc, scale: by_trapezoid(rows, stats.norm.logpdf(grid, loc, scale), grid), [0.3, 0.8]
    )
    fit = fit_ml(likelihoods.Poisson(counts), dist.Transformed(dist.Normal(), "log"))
    np.testing.assert_allclose([fit.params["loc"], fit.params["scale"]], best, rtol=1e-6)


class TiltedLogistic(dist.LocationScale):
    """The logit of a beta variable, whose two shapes have different supports."""

    weight: float = dist.shape(2.0, (0.5, 50))
    balance: float = dist.shape(0.5, (0.02, 0.98), support=(0, 1))

    def _log_standard(self, z):
        left, right = self.weight * self.balance, self.weight * (1 - self.balance)
        return left * z - self.weight * jax.nn.softplus(z) - jax.scipy.special.betaln(left, right)


def tilted_logistic(theta, weight, balance, loc, scale):
    z, left, right = (theta - loc) / scale, weight * balance, weight * (1 - balance)
    return left * z - weight * np.logaddexp(0, z) - special.betaln(left, right) - np.log(scale)


@pytest.mark.end_to_end
def test_a_new_prior_is_one_class_whose_fields_are_fitted_saved_and_applied(tmp_path):
    rng = np.random.default_rng(5)
    estimate = rng.normal(special.logit(rng.beta(0.6, 1.8, 200)), 0.3)
    data, grid = likelihoods.Normal(estimate, 0.3), np.linspace(-25, 12, 741)
    rows = stats.norm.logpdf(estimate[:, None], grid, 0.3)

    def log_likelihood(parameters):
        return by_trapezoid(rows, tilted_logistic(grid, *parameters), grid)

    fit = fit_ml(data, TiltedLogistic)
    best = np.array([fit.params[name] for name in ("weight", "balance", "loc", "scale")])
    assert (fit.status, fit.log_likelihood) == (Status.OK, pytest.approx(log_likelihood(best), abs=1e-6))
    for step in 1e-5 * np.eye(4):
        assert log_likelihood(best + step) - log_likelihood(best - step) == pytest.approx(0, abs=1e-9)

    jb.save(fit, path := tmp_path / "fit.json")
    loaded = jb.load(path)
    assert type(loaded.prior) is TiltedLogistic
    masses = special.softmax(rows + tilted_logistic(grid, *best), axis=1)
    np.testing.assert_allclose(loaded.apply(data).mean, masses @ grid, atol=1e-8)

    text = path.read_text()
    path.write_text(text.replace('"tilted-logistic"', '"os.system"'))
    with pytest.raises(ValueError, match="family must be one of"):
        jb.load(path)
    path.write_text(text.replace('"balance": 0.', '"balance": 1.'))
    with pytest.raises(ValueError, match=r"balance must lie in \(0, 1\)"):
        jb.load(path)


@pytest.mark.end_to_end
def test_a_declared_prior_has_a_constructor_moments_and_a_hyperprior():
    prior = TiltedLogistic([2.0, 6.0], balance=0.25, scale=2)
    left, right = np.array([0.5, 1.5]), np.array([1.5, 4.5])
    np.testing.assert_allclose(prior.mean, 2 * (special.digamma(left) - special.digamma(right)), rtol=1e-9)
    with pytest.raises(ValueError, match="weight must be positive"):
        TiltedLogistic(-1, 0.5)
    with pytest.raises(TypeError, match="balance"):
        TiltedLogistic(1)
    with pytest.raises(ValueError, match="must lie in the bounds"):
        dist.shape(3, (0.1, 2))
    values = special.expit(np.linspace(-20, 20, 40_001))
    density = np.exp(TiltedLogistic.shapes["balance"].log_hyperprior(values))
    assert np.trapezoid(density, values) == pytest.approx(1, abs=1e-6)
