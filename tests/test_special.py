"""The special functions, against mpmath."""

import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy.special import betaincinv

from jaxbayes import distributions as dist
from jaxbayes.numerics import elementary, special, tails

mp.mp.dps = 60
pytestmark = pytest.mark.usefixtures("x64")

POSITIVE = np.concatenate([10.0 ** np.linspace(-300, 308, 77), np.linspace(0.5, 2, 61)])
SMALL = np.concatenate([np.linspace(-0.99, 3, 60), 10.0 ** np.arange(-18, 2), -(10.0 ** np.arange(-18, 0))])


@pytest.mark.parametrize(
    ("ours", "exact", "points"),
    [
        (elementary.log1p_quotient, lambda x: mp.log1p(x) / x, SMALL),
        (lambda x: elementary.log1p_remainder(x, 1 + x), lambda x: (x - mp.log1p(x)) / x**2, SMALL),
        (elementary.softplus, lambda x: mp.log1p(mp.exp(x)), np.linspace(-100, 100, 41)),
    ],
)
def test_elementary_functions(ours, exact, points):
    np.testing.assert_allclose(
        ours(jnp.asarray(points)), [float(exact(mp.mpf(x))) for x in points], rtol=2e-15
    )


def test_second_derivatives_survive_a_scan():
    """A scan drops custom derivative rules, so the functions must be differentiable as written."""

    def total(x):
        return jax.lax.map(lambda k: k * x * elementary.log1p_quotient(k * x), jnp.array([0.1, 3.0])).sum()

    assert jax.hessian(total)(2.0) == pytest.approx(-((0.1 / 1.2) ** 2) - (3 / 7) ** 2, rel=1e-13)


def test_log_gamma_moments():
    shapes = 10.0 ** np.linspace(-3, 9, 49)
    mean, variance = special.log_gamma_moments(jnp.asarray(1 / shapes))
    np.testing.assert_allclose(mean, [float(mp.digamma(a) - mp.log(a)) for a in shapes], rtol=2e-13)
    np.testing.assert_allclose(variance, [float(mp.polygamma(1, a)) for a in shapes], rtol=2e-13)


def exact_negative_binomial(y, mean, k):
    if k == 0:
        return y * mp.log(mean) - mean - mp.loggamma(y + 1)
    arrangements = mp.loggamma(y + 1 / k) - mp.loggamma(1 / k) - mp.loggamma(y + 1)
    return arrangements + y * mp.log(k * mean) - (y + 1 / k) * mp.log1p(k * mean)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 2e-14), (np.float32, 5e-6)])
def test_negative_binomial_holds_its_digits_up_to_counts_of_1e9(dtype, rtol):
    grid = itertools.product(
        [0, 1, 2.5, 40, 1e4, 1e9], [1e-3, 0.5, 1.0001, 30], [0, 1e-12, 1e-7, 0.02, 1, 1e4]
    )
    points = np.array([(y, factor * (y + 1), k) for y, factor, k in grid], dtype)
    exact = np.array([float(exact_negative_binomial(*map(mp.mpf, point.tolist()))) for point in points])
    # Rounding the mean alone moves the result by about this much.
    sensitivity = abs(points[:, 0] - points[:, 1]) / (1 + points[:, 1] * points[:, 2])
    error = abs(special.log_negative_binomial(*points.T) - exact)
    assert (error <= rtol * (1 + abs(exact) + sensitivity)).all()


@pytest.mark.parametrize("point", [(0.0, 2.0, 0.5), (7.0, 3.0, 1e-9), (1e6, 9e5, 0.01), (3.0, 50.0, 20.0)])
def test_negative_binomial_derivatives(point):
    def ours(x):
        return special.log_negative_binomial(*x)

    orders = np.eye(3, dtype=int)
    exact = mp.mpf(1) * np.array(point)
    gradient = [float(mp.diff(exact_negative_binomial, exact, order)) for order in orders]
    hessian = [[float(mp.diff(exact_negative_binomial, exact, a + b)) for a in orders] for b in orders]
    np.testing.assert_allclose(jax.grad(ours)(jnp.array(point)), gradient, rtol=1e-10)
    np.testing.assert_allclose(jax.hessian(ours)(jnp.array(point)), hessian, rtol=1e-7)


def exact_tail(log_density, point, width):
    """The mass below a point on the log or logit scale."""
    steps = [0, 0.1, 0.3, 1, 2, 4, 8, 16, 50, 150, 400]
    with mp.workdps(30):
        cuts = sorted({point - mp.mpf(k) * w for k in steps for w in (width, min(width, 1), width**2)})
        peak = log_density(point)
        return float(mp.exp(peak) * mp.quad(lambda z: mp.exp(log_density(z) - peak), cuts))


def test_a_normal_overshoots_a_cut_by_the_right_amount():
    cuts = np.array([-50, -3, 0, 2, 3.99, 4.01, 9, 40, 1e6])
    hazards = [mp.npdf(cut) / mp.ncdf(-cut) for cut in cuts]
    exact = [(h - cut, 1 - h * (h - cut)) for h, cut in zip(hazards, cuts, strict=True)]
    np.testing.assert_allclose(jax.jit(tails.overshoot)(cuts), np.array(exact, float).T, rtol=2e-12)


PROBABILITIES = np.array([1e-12, 0.025, 0.6, 0.999])


@pytest.mark.parametrize("a", [0.05, 1.0, 7.5, 3e4, 1e9])
def test_gamma_quantile_and_cdf(a):
    gamma = dist.Gamma(a, 1.0)
    points = gamma.quantile(PROBABILITIES)
    constant = mp.loggamma(a)
    exact = [exact_tail(lambda z: a * z - mp.exp(z) - constant, mp.log(x), a**-0.5) for x in points]
    np.testing.assert_allclose(exact, PROBABILITIES, rtol=2e-10)
    np.testing.assert_allclose(gamma.cdf(points), exact, rtol=2e-10)


@pytest.mark.parametrize(("a", "b"), [(0.05, 0.4), (0.5, 1e9), (3.0, 8.0), (40.0, 2.0), (1e9, 1e9)])
def test_beta_quantile_and_cdf(a, b):
    beta = dist.Beta(a, b)
    points = beta.quantile(PROBABILITIES)
    constant = mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(mp.mpf(a) + b)

    def log_density(z):
        return a * z - (mp.mpf(a) + b) * mp.log1p(mp.exp(z)) - constant

    exact = [exact_tail(log_density, mp.log(x / (1 - mp.mpf(x))), (1 / a + 1 / b) ** 0.5) for x in points]
    np.testing.assert_allclose(exact, PROBABILITIES, rtol=2e-10)
    np.testing.assert_allclose(beta.cdf(points), exact, rtol=2e-10)


@pytest.mark.end_to_end
@pytest.mark.parametrize("summary", ["interval", "quantile"])
def test_a_quantile_within_a_loop_has_its_second_derivative(summary, monkeypatch):
    monkeypatch.setattr("jaxbayes.core.blocks.block_size", lambda rows, _, host: min(rows, 2))

    def upper(a):
        beta = dist.Beta(a * jnp.ones(1 if summary == "interval" else 5), 11.0)
        return (beta.interval(0.9)[1] if summary == "interval" else beta.quantile(0.95))[0]

    low, middle, high = betaincinv(5.5 + np.array([-1e-3, 0, 1e-3]), 11, 0.95)
    assert jax.jit(jax.grad(jax.grad(upper)))(5.5) == pytest.approx(
        (low - 2 * middle + high) / 1e-6, rel=1e-5
    )


@pytest.mark.end_to_end
def test_cdf_and_quantile_are_differentiable_in_the_shapes():
    slope = float(mp.diff(lambda a: mp.betainc(a, 8, 0, 0.2, regularized=True), 3))
    assert jax.grad(lambda a: dist.Beta(a, 8.0).cdf(0.2))(3.0) == pytest.approx(slope, rel=1e-10)
    probability, density = float(mp.betainc(3, 8, 0, 0.2, regularized=True)), 360 * 0.2**2 * 0.8**7
    assert jax.grad(lambda a: dist.Beta(a, 8.0).quantile(probability))(3.0) == pytest.approx(
        -slope / density, rel=1e-9
    )
