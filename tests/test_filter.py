"""The robust filter, against a textbook Kalman filter and a brute-force update."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import central_difference
from scipy import special, stats

import jaxbayes as jb
from jaxbayes import Status
from jaxbayes import distributions as dist

START = dist.MultivariateNormal([0.5, -0.2], [[2.0, 0.3], [0.3, 1.0]])
MODEL = {
    "transition": np.array([[1.0, 1.0], [0.0, 0.9]]),
    "process_covariance": np.array([[0.3, 0.1], [0.1, 0.2]]),
    "design": np.array([1.0, 0.5]),
}
Y = np.array([0.4, 1.1, 30.0, np.nan, -2.0, 2.2])


def textbook(y, update, transition, process_covariance, design):
    mean, covariance, steps = START.loc, START.covariance, []
    for time, values in enumerate(y):
        move = transition[time] if transition.ndim == 3 else transition
        mean, covariance, log = move @ mean, move @ covariance @ move.T + process_covariance, 0.0
        if not np.isnan(values).all():
            mean, covariance, log = update(mean, covariance, design, values)
        steps.append((mean, covariance, log))
    return [np.array(part) for part in zip(*steps, strict=True)]


def on_the_plane(noise):
    """Bayes' rule on a grid over both states."""
    line = np.linspace(-10, 10, 301)
    standard = np.stack(np.meshgrid(line, line), axis=-1).reshape(-1, 2)

    def update(mean, covariance, design, value):
        states = mean + standard @ np.linalg.cholesky(covariance).T
        logs = stats.norm.logpdf(standard).sum(axis=1) + noise.logpdf(value - states @ design)
        mass = special.softmax(logs)
        log = special.logsumexp(logs) + 2 * np.log(line[1] - line[0])
        return mass @ states, np.cov(states.T, aweights=mass, bias=True), log

    return update


def test_with_normal_noise_it_is_the_kalman_filter():
    rng = np.random.default_rng(0)
    y, scale = rng.normal(size=(7, 3)), np.array([0.5, 1.0, 2.0])
    y[2], y[4, 1] = np.nan, np.nan
    model = MODEL | {"transition": rng.normal(size=(7, 2, 2)), "design": rng.normal(size=(3, 2))}

    def kalman(mean, covariance, design, values):
        seen = ~np.isnan(values)
        design, values = design[seen], values[seen]
        spread = design @ covariance @ design.T + np.diag(scale[seen] ** 2)
        gain = covariance @ design.T @ np.linalg.inv(spread)
        log = stats.multivariate_normal.logpdf(values, design @ mean, spread)
        return mean + gain @ (values - design @ mean), covariance - gain @ spread @ gain.T, log

    track, expected = (
        jb.robust_filter(y, dist.Normal(0.0, scale), START, **model),
        textbook(y, kalman, **model),
    )
    chex.assert_trees_all_close(list(track[:3]), expected, rtol=1e-11)
    assert track.log_likelihood == pytest.approx(expected[2].sum(), rel=1e-12)
    assert track.status.tolist() == [0, 0, Status.NO_DATA, 0, 0, 0, 0]
    assert isinstance(track.mean, np.ndarray)


def test_each_update_is_bayes_rule():
    track = jb.robust_filter(Y, dist.StudentT(3.0, 0.0, 1.2), START, **MODEL)
    expected = textbook(Y, on_the_plane(stats.t(3, 0, 1.2)), **MODEL)
    chex.assert_trees_all_close(list(track[:3]), expected, rtol=1e-8)


@pytest.mark.parametrize("variance", [0.0, 1e20])
def test_the_covariance_survives_a_known_or_a_diffuse_start(variance):
    start = dist.MultivariateNormal([0.0, 0.0], np.diag([variance, 0.0]))
    model = MODEL | {"process_covariance": np.zeros((2, 2))}
    track = jb.robust_filter(Y, dist.StudentT(3.0, 0.0, 1.2), start, **model)
    # One observation under a flat prior leaves the noise's own distribution.
    expected = [Y[0], 3 * 1.2**2] if variance else [0, 0]
    np.testing.assert_allclose([track.mean[0, 0], track.covariance[0, 0, 0]], expected, rtol=1e-7)
    assert (np.linalg.eigvalsh(track.covariance) >= 0).all()
    assert not (track.status & ~Status.NO_DATA).any()


@pytest.mark.end_to_end
def test_float32_gradients_under_vmap_with_an_invalid_lane():
    def run(scale, drift):
        model = MODEL | {"process_covariance": drift * MODEL["process_covariance"]}
        track = jb.robust_filter(Y, dist.StudentT(3.0, 0.0, scale), START, **model)
        return track.log_likelihood + track.mean[-1, 0], track.status

    def exact(scale, drift):
        model = MODEL | {"process_covariance": drift * MODEL["process_covariance"]}
        mean, _, logs = textbook(Y, on_the_plane(stats.t(3, 0, scale)), **model)
        return logs.sum() + mean[-1, 0]

    lanes = jax.jit(jax.vmap(jax.value_and_grad(run, (0, 1), has_aux=True), (None, 0)))
    (value, status), slopes = lanes(1.2, jnp.array([1.0, -1.0]))
    chex.assert_type(value, jnp.float32)
    expected = central_difference(lambda s: exact(s, 1), 1.2), central_difference(lambda d: exact(1.2, d), 1)
    np.testing.assert_allclose(np.array([value, *slopes])[:, 0], [exact(1.2, 1), *expected], rtol=1e-4)
    assert np.isnan(value[1])
    assert (status[1] & Status.INVALID).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"design": [1.0, 0, 0]}, r"design must have the shape \(2,\) or \(6, 2\)"),
        ({"transition": [[1, np.nan], [0, 1]]}, "transition must be finite"),
        ({"process_covariance": [[1, 2], [2, 1]]}, "process_covariance must have no negative eigenvalue"),
        ({"y": Y * np.inf}, "y must be finite"),
        ({"y": []}, r"y must have the shape \(times,\)"),
        ({"initial": dist.Normal()}, "one MultivariateNormal"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        jb.robust_filter(**{"y": Y, "noise": dist.Cauchy(), "initial": START, **MODEL, **change})
