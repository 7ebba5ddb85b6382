"""Structure parameters for vectors: Hachemeister's regression and multivariate Bühlmann-Straub."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import central_difference, load

from jaxbayes import Status, credibility

CASE = load("regression_hachemeister")
VALUE, WEIGHT, PERIOD = (CASE.columns[name].reshape(5, 12, 1) for name in ("value", "weight", "period"))
VALUE, WEIGHT = VALUE[..., 0], WEIGHT[..., 0]
ORIGIN = {"intercept": "origin", "method": "iterative"}
BARYCENTRE = {"intercept": "barycentre"}


def lines(seed, slope_sd):
    """Unbalanced groups with their own covariates, in the shape of the case."""
    rng = np.random.default_rng(seed)
    weight = 10 ** rng.uniform(-1, 1, (5, 12)) * (np.arange(12) < [[12], [9], [5], [3], [7]])
    x = rng.normal(size=(5, 12)) + rng.normal(size=(5, 1))
    noise = rng.normal(size=(5, 12)) / np.sqrt(weight + 1e-9)
    return rng.normal(size=(5, 1)) + slope_sd * rng.normal(size=(5, 1)) * x + noise, weight, x[..., None]


def least_squares(value, weight, x):
    design = np.concatenate([np.ones_like(x), x], axis=-1)
    inverse = np.linalg.inv(np.einsum("gt,gti,gtj->gij", weight, design, design))
    own = np.einsum("gij,gt,gtj,gt->gi", inverse, weight, design, value)
    squares = np.sum(weight * (value - np.einsum("gti,gi->gt", design, own)) ** 2, axis=1)
    return own, np.mean(squares / ((weight > 0).sum(axis=1) - 2)) * inverse


def plain_iteration(own, noise, steps=3000):
    """Hachemeister's iteration as published. Gives the covariance and the credibility estimates."""
    between = np.atleast_2d(np.cov(own.T))
    for _ in range(steps):
        precision = np.linalg.inv(between + noise)
        residual = own - np.linalg.solve(precision.sum(axis=0), np.einsum("gij,gj->i", precision, own))
        moves = np.einsum("ij,gjk,gk->gi", between, precision, residual)
        between = (moves.T @ residual + residual.T @ moves) / 2 / (len(own) - 1)
    return between, own - residual + moves


def test_the_regression_case_at_the_origin():
    fit, expected = (
        credibility.hachemeister(VALUE, WEIGHT, covariates=PERIOD),
        CASE.values["origin"],
    )
    assert fit.status == Status.BOUNDARY  # the covariance has rank one
    CASE.check(fit.within, CASE.values["within_variance"])
    CASE.check(fit.between, expected["between_covariance"])
    CASE.check(fit.collective_mean, expected["collective_coefficients"])
    CASE.check(fit.posterior().raw, CASE.values["individual_coefficients"])
    CASE.check(fit.posterior().credibility, expected["credibility_matrix"])
    CASE.check(fit.posterior().mean, expected["coefficients"])
    CASE.check(fit.predict(13).mean, expected["prediction"])


@pytest.mark.parametrize("method", ["unbiased", "iterative"])
@pytest.mark.parametrize("offset", [0, 1e9])
def test_the_regression_case_at_the_barycentre(method, offset):
    fit = credibility.hachemeister(
        VALUE + offset, WEIGHT, covariates=PERIOD + offset / 1e6, method=method, intercept="barycentre"
    )
    expected, own = CASE.values[f"barycentre_{method}"], fit.posterior()
    for got, wanted in [
        (fit.barycentre, CASE.values["barycentre"] + offset / 1e6),
        (fit.between, np.diag(expected["between_variances"])),
        (fit.collective_mean, np.add(expected["collective_coefficients"], [offset, 0])),
        (own.credibility.diagonal(0, 1, 2), expected["credibility"]),
        (own.mean, np.add(expected["coefficients"], [offset, 0])),
        (fit.predict(13 + offset / 1e6).mean, np.add(expected["prediction"], offset)),
    ]:
        np.testing.assert_allclose(got, wanted, rtol=1e-10)


@pytest.mark.parametrize(("seed", "slope_sd"), [(0, 1), (1, 1), (2, 0), (3, 0), (4, 0.3), (5, 0.3)])
def test_the_limit_is_that_of_the_plain_iteration(seed, slope_sd):
    value, weight, x = lines(seed, slope_sd)
    fit = credibility.hachemeister(value, weight, covariates=x, **ORIGIN)
    between, coefficients = plain_iteration(*least_squares(value, weight, x))
    np.testing.assert_allclose(fit.between, between, atol=1e-9)
    np.testing.assert_allclose(fit.posterior().mean, coefficients, atol=1e-9)


def test_the_covariance_moves_on_where_the_mean_is_settled_from_the_start():
    """In a balanced design the collective mean is the plain mean, and the limit has a closed form."""
    value, _, _ = lines(0, 2)
    value, weight = (
        np.clip(value, -9, 9) + np.arange(5)[:, None] ** 2 * (3 - PERIOD[..., 0] % 5),
        np.ones((5, 12)),
    )
    value += 20 * np.array([[1], [-1], [0], [1], [-1]]) * PERIOD[..., 0]
    own, noise = least_squares(value, weight, PERIOD)
    fit = credibility.hachemeister(value, weight, covariates=PERIOD, **ORIGIN)
    root = np.linalg.cholesky(noise[0])
    sizes, directions = np.linalg.eigh(np.linalg.solve(root, np.linalg.solve(root, np.cov(own.T)).T))
    expected = root @ directions @ np.diag(np.maximum(sizes - 1, 0)) @ directions.T @ root.T
    np.testing.assert_allclose(fit.between, expected, rtol=1e-9)
    moments = credibility.hachemeister(value, weight, covariates=PERIOD, method="unbiased")
    np.testing.assert_allclose(moments.between, expected, rtol=1e-9)
    np.testing.assert_allclose(moments.untruncated, np.cov(own.T) - noise[0], rtol=1e-9)


@pytest.mark.filterwarnings("ignore::jaxbayes.NumericalWarning")
def test_the_default_is_sound_where_groups_cover_different_periods():
    """The true slopes are 0. Shrinking each coefficient alone takes the noise of short spells for signal."""
    rng, errors = np.random.default_rng(0), []
    weight = 1.0 * (abs(PERIOD[..., 0] - [[2], [4], [6], [9], [11]]) < 2)
    for draw in range(40):
        value = 3 * rng.normal(size=(5, 1)) + rng.normal(size=(5, 12))
        default, moments, barycentre = (
            credibility.hachemeister(value, weight, covariates=PERIOD, **options)
            for options in ({}, {"method": "unbiased"}, BARYCENTRE)
        )
        errors.append([np.mean(fit.posterior().mean[:, 1] ** 2) for fit in (default, barycentre)])
        if draw == 6:  # the published iteration wanders for ever here
            assert default.status & Status.NOT_CONVERGED
            np.testing.assert_allclose(default.between, moments.between)
    default, barycentre = np.mean(errors, axis=0)
    assert default < 0.8 * barycentre


def test_lines_and_errors_are_the_mixed_models_even_for_groups_of_one_row_or_none():
    value, weight, x = lines(0, 1)
    weight[2], weight[3, 1:] = 0, 0
    fit = credibility.hachemeister(value, weight, covariates=x, **ORIGIN)
    own, seen = fit.posterior(), weight.ravel() > 0
    assert (own.status & ~Status.BOUNDARY).tolist() == [0, 0, Status.NO_DATA, Status.LEFT_OUT, 0]
    assert np.isnan(own.raw[2:4]).all()

    common = np.concatenate([np.ones_like(x), x], axis=-1)
    apart = np.einsum("gti,gh->gthi", common, np.eye(5)).reshape(60, 10)[seen]
    common, prior = common.reshape(60, 2)[seen], np.kron(np.eye(5), fit.between)
    precision = np.linalg.inv(apart @ prior @ apart.T + np.diag(fit.within / weight.flat[seen]))
    mean_error, gain = np.linalg.inv(common.T @ precision @ common), prior @ apart.T @ precision
    rest = np.tile(np.eye(2), (5, 1)) - gain @ common
    estimate = (gain + rest @ mean_error @ common.T @ precision) @ value.flat[seen]
    error = prior - gain @ apart @ prior + rest @ mean_error @ rest.T
    np.testing.assert_allclose(own.mean.ravel(), estimate, rtol=1e-9)
    np.testing.assert_allclose(own.mse, np.einsum("gigj->gij", error.reshape(5, 2, 5, 2)), rtol=1e-9)
    np.testing.assert_allclose(fit.predict(2).plugin_sd ** 2, own.mse @ [1, 2] @ [1, 2])
    again = fit.apply(value, weight, covariates=x)
    np.testing.assert_allclose([again.mean, again.sd], [own.mean, own.sd])


def test_any_design_in_long_rows():
    """A quadratic trend with an intercept gives the same lines as a mixture of its columns without one."""
    rows = np.random.default_rng(0).permutation(60)
    t = PERIOD.ravel()[rows]
    data = {"value": VALUE.ravel()[rows], "weight": WEIGHT.ravel()[rows], "group": rows // 12}
    mixing = np.array([[1, 2, 0], [0, 1e3, 1], [1, 0, 1e-3]])
    design = t[:, None] ** [0, 1, 2]
    with_intercept = credibility.hachemeister(**data, covariates=design[:, 1:], method="unbiased")
    without = credibility.hachemeister(**data, covariates=design @ mixing, intercept=None, method="unbiased")
    np.testing.assert_allclose(
        without.posterior().mean @ mixing.T, with_intercept.posterior().mean, rtol=1e-7
    )
    own = [np.polyfit(PERIOD[0, :, 0], x, 2, w=w**0.5)[::-1] for x, w in zip(VALUE, WEIGHT, strict=True)]
    np.testing.assert_allclose(with_intercept.posterior().raw, own, rtol=1e-9)


@pytest.mark.parametrize("options", [BARYCENTRE, ORIGIN])
def test_degenerate_lines_are_finite_and_say_so(options):
    def fit(value, weight=WEIGHT, x=PERIOD):
        result = credibility.hachemeister(value, weight, covariates=x, **options)
        assert np.isfinite([result.posterior().mean, result.posterior().sd]).all()
        return result

    t, groups = PERIOD[..., 0], np.arange(5)[:, None]
    np.testing.assert_allclose(fit(groups + 2 * t).predict(13).mean, 26 + groups[:, 0], rtol=1e-9)
    constant = fit(np.full((5, 12), 0.1)).predict(13)
    np.testing.assert_allclose([constant.mean, constant.sd], [[0.1] * 5, [0] * 5], atol=1e-15)
    assert fit(VALUE, WEIGHT * (t < 3)).status & Status.UNIDENTIFIED
    assert fit(VALUE, WEIGHT * (groups == 0)).status & Status.UNIDENTIFIED
    assert fit(VALUE, x=np.full_like(PERIOD, 0.1)).status & Status.UNIDENTIFIED


@pytest.mark.end_to_end
def test_gradients_pass_through_a_singular_limit(x64):
    push = np.random.default_rng(0).normal(size=VALUE.shape)

    def total(t):
        line = credibility.hachemeister(VALUE + t * push, WEIGHT, covariates=PERIOD, **ORIGIN).predict(13)
        return (line.mean + line.plugin_sd + line.interval()[0]).sum()

    assert jax.jit(jax.grad(total))(0.0) == pytest.approx(central_difference(total, 0.0, 1e-2), rel=1e-6)


def outcomes(seed):
    rng = np.random.default_rng(seed)
    weight = rng.uniform(0.5, 4, (30, 4))
    effects = rng.multivariate_normal([0, 0], [[2, 1], [1, 1]], (30, 1))
    return effects + rng.multivariate_normal([0, 0], [[1, -1], [-1, 3]], (30, 4)) / weight[
        ..., None
    ] ** 0.5, weight


def test_multivariate_moments_by_polarising_the_scalar_estimator():
    value, weight = outcomes(0)
    fit = credibility.multivariate_buhlmann_straub(value + 1e6, weight)
    for direction in np.array([[1, 0], [0, 1], [1, 1]]):
        scalar = credibility.buhlmann_straub(value @ direction, weight)
        assert direction @ fit.within @ direction == pytest.approx(scalar.within, rel=1e-9)
        assert direction @ fit.between @ direction == pytest.approx(scalar.between, rel=1e-9)
    expected = fit.between @ np.linalg.inv(fit.between + fit.within / weight.sum(axis=1)[:, None, None])
    np.testing.assert_allclose(fit.posterior().credibility, expected)
    np.testing.assert_allclose(fit.apply(value + 1e6, weight).mean, fit.posterior().mean, rtol=1e-14)


def test_multivariate_iteration():
    value, weight = outcomes(1)
    fit = credibility.multivariate_buhlmann_straub(value, weight, method="iterative")
    own = np.einsum("gt,gti->gi", weight, value) / weight.sum(axis=1, keepdims=True)
    between, premiums = plain_iteration(own, fit.within / weight.sum(axis=1)[:, None, None])
    np.testing.assert_allclose(fit.between, between, rtol=1e-9)
    np.testing.assert_allclose(fit.posterior().mean, premiums, rtol=1e-9)


def test_an_outcome_that_is_a_multiple_of_another_adds_nothing():
    value, weight = outcomes(1)
    value, mixing = value[..., :1], np.array([[1, -3]])
    fit = credibility.multivariate_buhlmann_straub(value @ mixing, weight, method="iterative")
    own = np.average(value[..., 0], 1, weight)[:, None]
    between, premiums = plain_iteration(own, fit.within[0, 0] / weight.sum(axis=1)[:, None, None])
    np.testing.assert_allclose(fit.between, mixing.T @ between @ mixing, rtol=1e-9)
    np.testing.assert_allclose(fit.posterior().mean, premiums @ mixing, rtol=1e-9)


@pytest.mark.end_to_end
def test_a_negative_direction_is_removed_whatever_the_units(x64):
    value, weight = outcomes(2)
    value[..., 1] -= 0.9 * np.average(value[..., 1], 1, weight)[:, None]
    units = np.array([1e8, 1e-8])
    fit, scaled = (credibility.multivariate_buhlmann_straub(x, weight) for x in (value, value * units))
    assert fit.status == Status.BOUNDARY
    assert np.linalg.eigvalsh(fit.untruncated)[0] < 0
    assert np.linalg.eigvalsh(fit.between)[0] == pytest.approx(0, abs=1e-14)
    np.testing.assert_allclose(scaled.posterior().mean / units, fit.posterior().mean, rtol=1e-10)

    def total(t):
        return credibility.multivariate_buhlmann_straub(value + t * value**2, weight).posterior().sd.sum()

    slopes = jax.jit(jax.vmap(jax.grad(total)))(jnp.array([0.0, jnp.inf]))
    assert slopes[0] == pytest.approx(central_difference(total, 0.0), rel=1e-7)


def test_a_point_is_predicted_on_its_own_groups_line():
    fit = credibility.hachemeister([[1, 2, 4], [5, 5, 6], [2, 6, 9]], covariates=[1, 2, 3], method="unbiased")
    intercept, slope = fit.posterior().mean[[2, 0]].T
    np.testing.assert_allclose(fit.predict([4, 5], group=[2, 0]).mean, intercept + slope * [4, 5])
    for group, message in ([0, -1], "between 0 and 2"), ([0, 1.5], "integers"), ([0], "for each point"):
        with pytest.raises(ValueError, match=message):
            fit.predict([4, 5], group=group)
